//! A node's state file, and the proofs with which a node joins: of a certificate's key, and of a TPM.

use std::sync::LazyLock;

use bonafide_attest::{Attempt, Attested, Challenger, Joining, Verifier, chain::fingerprint, tpm};
use bonafide_ca::{Form, SigningKey};
use bonafide_core::{PublicKey, jws, sha256, x509};
use bonafide_proto::{
    invite::Invite,
    x509pop::{Base64, Challenge, EcdsaResponse, Payload, Response, signed_message},
};
use bonafide_server::fuzzing::X509Pop;
use rcgen::{KeyUsagePurpose, SubjectPublicKeyInfo};
use serde_json::{Value, json};
use tonic::Status;

use crate::{
    Parser,
    evidence::{CLOUD_KEY, sized},
    kit::{OWN, STRANGER, Signer, block_on, directory, lasting, parsed, signed_part, with_root_file},
    private::home::{self, Home},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "node-file", check: node_file, seeds: || vec![node_json()] },
    Parser { name: "x509pop", check: certificate, seeds: || vec![signed_part(&leaf(STRANGER.key.public_key()))] },
    Parser { name: "x509pop-answer", check: answer, seeds: answers },
    Parser { name: "tpm-evidence", check: tpm_evidence, seeds: || vec![tpm_parts()] },
];

fn node_json() -> Vec<u8> {
    let (pin, key) = ("ab".repeat(32), jws::encode(OWN.pkcs8()));
    let saved = json!({
        "format": 1, "address": "a:1", "trust_domain": "a.test", "pin": pin, "invited": pin, "key": key, "joined": true,
    });
    saved.to_string().into()
}

/// No error shows the key. A node that has joined keeps its key and its domain, whatever the invite.
fn node_file(data: &[u8]) -> Option<()> {
    let directory = directory(&[(home::FILE, data)]);
    let load = |invite| Home::load(directory.path(), invite, None);
    let json: Value = serde_json::from_slice(data).unwrap_or_default();
    let key = json["key"].as_str().filter(|key| key.len() > 100);
    let mut home =
        load(None).map_err(|error| assert!(key.is_none_or(|key| !format!("{error:#}").contains(key)))).ok()?;
    home.save_as_joined().unwrap();
    let invite: Invite = parsed(&format!("bonafide://b:2/a.test/{}", "cd".repeat(32)));
    let Ok(invited) = load(Some(&invite)) else {
        assert_ne!(*home.domain(), invite.domain);
        return None;
    };
    assert!(invited.domain() == home.domain() && invited.key().spki() == home.key().spki() && invited.key_is_saved());
    assert!(invited.check_invite(|_| false).is_err() || names_pin(data, &invite));
    Some(())
}

fn names_pin(data: &[u8], invite: &Invite) -> bool {
    String::from_utf8_lossy(data).to_lowercase().replace(':', "").contains(&invite.pin.to_string())
}

fn leaf(key: &PublicKey) -> Vec<u8> {
    let mut params = lasting(Signer::params("x509pop://a.test/rack/7"));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    let (subject, issuer) = (SubjectPublicKeyInfo::from_der(key.spki()), rcgen::Issuer::new(OWN.ca_params(), &*OWN));
    params.signed_by(&subject.unwrap(), &issuer).unwrap().der().to_vec()
}

/// For the stranger's key, and for an RSA key.
static LEAVES: LazyLock<[Vec<u8>; 2]> =
    LazyLock::new(|| [&STRANGER.key, &*CLOUD_KEY].map(|key| leaf(key.public_key())));

/// A node that answers each challenge so.
struct Answering<F>(F);

#[tonic::async_trait]
impl<F: FnMut(Vec<u8>) -> Vec<u8> + Send> Challenger for Answering<F> {
    async fn ask(&mut self, challenge: Vec<u8>) -> Result<Vec<u8>, Status> {
        Ok(self.0(challenge))
    }
}

fn verify(
    attestor: &impl Verifier,
    payload: &[u8],
    answer: impl FnMut(Vec<u8>) -> Vec<u8> + Send,
) -> Result<Attested, Status> {
    let joining = Joining { domain: OWN.domain.clone(), node_key: OWN.key.public_key().fingerprint() };
    block_on(attestor.verify(Attempt { payload, joining, from: [127, 0, 0, 1].into(), node: &mut Answering(answer) }))
}

fn attest(leaf: &[u8], mut answer: impl FnMut(Challenge) -> Vec<u8> + Send) -> Result<Attested, Status> {
    static ATTESTOR: LazyLock<X509Pop> =
        LazyLock::new(|| with_root_file(|root| X509Pop::load(&[root.into()]).unwrap().unwrap()));
    let payload = &serde_json::to_vec(&Payload { certificates: vec![Base64(leaf.into())] }).unwrap();
    verify(&*ATTESTOR, payload, |challenge| answer(serde_json::from_slice(&challenge).unwrap()))
}

fn strangers_proof(nonce: &[u8]) -> Vec<u8> {
    let signature = STRANGER.key.sign(&signed_message(nonce, &[1; 32]).unwrap(), Form::Jws).unwrap();
    let [nonce, r, s] = [&[1; 32], &signature[..32], &signature[32..]].map(|bytes| Base64(bytes.into()));
    serde_json::to_vec(&Response { rsa_signature: None, ecdsa_signature: Some(EcdsaResponse { nonce, r, s }) }).unwrap()
}

/// Our CA signs what the fuzzer wrote. Only a certificate for the key that answers is admitted, under its own hash.
fn certificate(body: &[u8]) -> Option<()> {
    let der = OWN.sign_der(body);
    let prove = |asked: Challenge| strangers_proof(&asked.ecdsa_signature.or(asked.rsa_signature).unwrap().nonce.0);
    let attested = attest(&der, prove).ok()?;
    let key = PublicKey::from_spki(x509::parse(&der).unwrap().public_key().raw).unwrap();
    assert_eq!(key.jwk(), STRANGER.key.public_key().jwk());
    assert_eq!(attested.id.as_str(), format!("spiffe://a.test/spire/agent/x509pop/{}", fingerprint(&der)));
    assert!(attested.selectors.iter().all(|selector| selector.parts().0 == "x509pop"));
    Some(())
}

fn answers() -> Vec<Vec<u8>> {
    let rsa = json!({ "rsa_signature": { "nonce": Base64(vec![1; 32]), "signature": Base64(vec![2; 256]) } });
    vec![strangers_proof(&[0; 32]), rsa.to_string().into()]
}

/// No answer that was made beforehand passes. One that is refused only for its signature counts as accepted.
fn answer(data: &[u8]) -> Option<()> {
    let refusals = LEAVES.each_ref().map(|leaf| attest(leaf, |_| data.into()).unwrap_err());
    refusals.iter().all(|refusal| refusal.message().contains("response verification failed")).then_some(())
}

/// Each after its size: the endorsement key up to its modulus, the attestation key, the DevID key, the
/// certification, and the answer to the challenge.
fn tpm_parts() -> Vec<u8> {
    let bytes = |digits: &str| hex::decode(digits.replace(' ', "")).unwrap();
    let area = |signer: &Signer, attributes: &str| {
        let jwk = signer.key.public_key().jwk();
        let [x, y] = [&jwk.x, &jwk.y].map(|number| sized(&jws::decode(number).unwrap()));
        [bytes(&format!("0023 000b {attributes} 0000 0010 0018 000b 0003 0010")), x, y].concat()
    };
    let devid = area(&STRANGER, "00040072");
    let name = sized(&[bytes("000b"), sha256(&devid).into()].concat());
    let certification = [bytes("ff544347 8017"), name.clone(), vec![0; 27], name.clone(), name].concat();
    let endorsement = bytes("0001 000b 000300b2 0000 0006 0080 0043 0010 0800 00000000");
    let answer = json!({ "DevID": "AA==", "CredActivation": Base64(vec![0; 32]) }).to_string().into();
    [endorsement, area(&OWN, "00050072"), devid, certification, answer].map(|part| sized(&part)).concat()
}

/// The certificates are good, and our key signs the certification. Only a DevID key that it names gets a challenge,
/// and no answer that was made beforehand passes.
fn tpm_evidence(mut data: &[u8]) -> Option<()> {
    static ATTESTOR: LazyLock<tpm::Attestor> = LazyLock::new(|| {
        with_root_file(|root| {
            let options = serde_json::from_value(json!({ "manufacturer_roots": [root], "devid_roots": [root] }));
            tpm::Attestor::by_devid(&options.unwrap()).unwrap()
        })
    });
    let mut part = || {
        let (size, rest) = data.split_first_chunk()?;
        let (part, rest) = rest.split_at_checked(u16::from_be_bytes(*size).into())?;
        data = rest;
        Some(part)
    };
    let (endorsement, attestation, devid, certification, answer) = (part()?, part()?, part()?, part()?, part()?);
    let modulus = sized(&jws::decode(&CLOUD_KEY.public_key().jwk().n).unwrap());
    let signed = OWN.key.sign(certification, Form::Jws).unwrap();
    let signature = [vec![0, 0x18, 0, 0x0b], sized(&signed[..32]), sized(&signed[32..])].concat();
    let encoded = |bytes: &[u8]| Base64(bytes.into());
    let request = json!({
        "EKCert": encoded(&LEAVES[1]), "EKPub": encoded(&[endorsement, &modulus].concat()), "AKPub": encoded(attestation),
        "DevIDCert": [encoded(&LEAVES[0])], "DevIDPub": encoded(devid), "CertifiedDevID": encoded(certification),
        "CertificationSignature": encoded(&signature),
    });
    let mut is_challenged = false;
    let respond = |_| {
        is_challenged = true;
        answer.to_vec()
    };
    verify(&*ATTESTOR, request.to_string().as_bytes(), respond).unwrap_err();
    is_challenged.then(|| assert!(certification.windows(32).any(|digest| digest == sha256(devid))))
}

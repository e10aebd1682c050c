//! PEM, keys, bundles, statements and certificate requests.

use std::sync::LazyLock;

use bonafide_ca::{KeyType, MemoryKey, Request, SigningKey, SubjectKey, upstream};
use bonafide_core::{
    Bundle, JwtAuthority, PublicKey, jws,
    key::Fingerprint,
    pem,
    statement::{self, Envelope, Statement},
    succession::{self, Handover},
    x509,
};
use serde_json::json;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::{
    Parser,
    kit::{NOW, OWN, PARTNER, START, STRANGER, Signer, parsed, signed_part},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "pem", check: pem_file, seeds: pem_files },
    Parser { name: "key", check: key, seeds: || keys().map(|key| key.spki().into()).collect() },
    Parser { name: "bundle", check: bundle, seeds: || vec![mixed_bundle().to_json().into()] },
    Parser { name: "envelope", check: envelope, seeds: || vec![serde_json::to_vec(&sealed(&claims())).unwrap()] },
    Parser { name: "statement", check: signed_statement, seeds: || vec![claims()] },
    Parser { name: "csr", check: csr, seeds: || vec![csr_body()] },
    Parser {
        name: "upstream",
        check: intermediate,
        seeds: || vec![signed_part(&OWN.issue(&OWN.ca_params(), &STRANGER))],
    },
];

fn pem_files() -> Vec<Vec<u8>> {
    let (root, key) = (pem::encode("CERTIFICATE", [OWN.root()]), pem::encode("EC PRIVATE KEY", [&OWN.sec1]));
    let short = pem::encode("CERTIFICATE", ["abc"]);
    vec![format!("\u{feff}text\r\n{root}{key}").into(), [short.trim(), &short].concat().into(), key.into()]
}

fn pem_file(data: &[u8]) -> Option<()> {
    let key = pem::private_key(data).ok().map(|key| drop(MemoryKey::from_der(key.secret_der())));
    let Ok(certificates) = pem::certificates(data) else { return key };
    let as_saved = format!("\u{feff}notes\r\n{}", String::from_utf8_lossy(data).replace('\n', "\r\n"));
    assert_eq!(pem::certificates(as_saved.as_bytes()).as_ref(), Ok(&certificates));
    assert_eq!(pem::certificates(pem::encode("CERTIFICATE", &certificates).as_bytes()), Ok(certificates));
    Some(())
}

fn keys() -> impl Iterator<Item = PublicKey> {
    let generate = |kind| MemoryKey::from_der(&MemoryKey::generate(kind).unwrap()).unwrap().public_key().clone();
    KeyType::ALL.into_iter().map(generate)
}

fn key(data: &[u8]) -> Option<()> {
    let key = PublicKey::from_spki(data).ok()?;
    // A key that we take is published, and whoever reads the bundle must take it too.
    assert_eq!(PublicKey::from_jwk(key.jwk()).unwrap().jwk(), key.jwk());
    SubjectKey::from_spki(data).unwrap().fingerprint();
    Some(())
}

fn mixed_bundle() -> Bundle {
    let authority =
        |key: PublicKey| JwtAuthority { key_id: key.algorithm().into(), key, expires_at: None, stamping: false };
    Bundle { jwt_authorities: keys().map(authority).collect(), ..OWN.bundle() }
}

fn bundle(data: &[u8]) -> Option<()> {
    if let Ok(keys) = Bundle::from_jwks(data) {
        assert_eq!(Bundle::from_jwks(keys.to_oidc_jwks().as_bytes()).unwrap().jwt_authorities, keys.jwt_authorities);
    }
    let bundle = Bundle::from_json(data).ok()?;
    assert!(statement::stamping_keys(&bundle).is_empty());
    assert_eq!(x509::split(&bundle.x509_der()).unwrap().len(), bundle.x509_authorities.len());
    assert_eq!(Bundle::from_json(bundle.to_json().as_bytes()), Ok(bundle));
    Some(())
}

/// Without a root, whose signature would differ from run to run.
static PUBLISHED: LazyLock<String> =
    LazyLock::new(|| Bundle { x509_authorities: Vec::new(), ..OWN.bundle() }.to_json());

fn pin(signer: &Signer) -> Fingerprint {
    signer.key.public_key().fingerprint()
}

fn claims() -> Vec<u8> {
    let revocations = json!([
        { "target": { "id": "spiffe://a.test/web" }, "revision": 3 },
        { "target": { "node": 2 }, "revision": 4 },
        { "target": { "credential": { "serial": "0a" } }, "revision": 5 },
    ]);
    let claims = json!({
        "version": 1, "domain": "a.test", "sequence": 9, "bundle_hash": Fingerprint::of(PUBLISHED.as_bytes()),
        "stamping": [pin(&OWN)], "upstream": { "roots": [], "issuers": [jws::encode(OWN.root())] }, "since": 2,
        "revocations": revocations, "nonce": "n", "held_ms": 1, "age_ms": 2, "issued_at_ms": NOW.unix_millis,
        "expires_at": START + 60,
    });
    claims.to_string().into()
}

/// Signed by the successor of the key that is pinned.
fn sealed(claims: &[u8]) -> Envelope {
    static HANDOVER: LazyLock<Handover> = LazyLock::new(|| {
        let claims = json!({ "domain": "a.test", "successor": pin(&OWN) }).to_string();
        Handover { key: PARTNER.encoded_key(), token: PARTNER.sign_as(succession::TYPE, claims.as_bytes()) }
    });
    let (key, statement) = (OWN.encoded_key(), OWN.sign_as(statement::TYPE, claims));
    Envelope { key, statement, bundle: PUBLISHED.clone(), handovers: vec![HANDOVER.clone()] }
}

fn envelope(data: &[u8]) -> Option<()> {
    static SIGNED: LazyLock<Statement> = LazyLock::new(|| serde_json::from_slice(&claims()).unwrap());
    let envelope = Envelope::parse(data).ok()?;
    assert!(envelope.verify(&OWN.domain, pin(&STRANGER), "n", NOW).is_err());
    let (statement, _) = envelope.verify(&OWN.domain, pin(&PARTNER), "n", NOW).ok()?;
    assert_eq!(Statement { upstream: SIGNED.upstream.clone(), ..statement }, *SIGNED);
    assert_eq!(envelope.bundle, *PUBLISHED);
    Some(())
}

fn signed_statement(claims: &[u8]) -> Option<()> {
    let (statement, bundle) = sealed(claims).verify(&OWN.domain, pin(&OWN), "n", NOW).ok()?;
    assert!(statement.domain == OWN.domain && statement.nonce == "n" && statement.expires_at > START - 300);
    assert!(statement::stamping_keys(&bundle).iter().all(|key| statement.stamping.contains(key)));
    assert_eq!(serde_json::from_value::<Statement>(json!(statement)).unwrap(), statement);
    Some(())
}

fn csr_body() -> Vec<u8> {
    let mut params = Signer::params("spiffe://a.test/web");
    params.subject_alt_names.push(rcgen::SanType::DnsName(parsed("*.web.test")));
    let request = params.serialize_request(&*STRANGER).unwrap();
    X509CertificationRequest::from_der(request.der()).unwrap().1.certification_request_info.raw.into()
}

fn csr(body: &[u8]) -> Option<()> {
    let der = STRANGER.sign_der(body);
    let request = Request::verify(&der).ok()?;
    let names = request.names();
    assert_eq!(request.into_key().fingerprint(), pin(&STRANGER), "only the key that signed is certified");
    let (id, hosts) = names.ok()?;
    let is_in_body = |name: &str| body.windows(name.len()).any(|part| part == name.as_bytes());
    assert!(is_in_body(id.as_str()) && hosts.iter().all(|host| is_in_body(host)));
    Some(())
}

/// What an upstream CA answers, for our key.
fn intermediate(body: &[u8]) -> Option<()> {
    static ROOT: LazyLock<Vec<u8>> = LazyLock::new(|| OWN.root());
    let request = upstream::Request::new(OWN.domain.clone(), STRANGER.key.clone()).unwrap();
    let chain = request.accept(&[OWN.sign_der(body), ROOT.clone()], None, START).ok()?;
    let certificate = x509::parse(&chain.certificate).unwrap();
    assert!(chain.root == *ROOT && certificate.is_ca());
    assert_eq!(certificate.public_key().raw, STRANGER.key.public_key().spki());
    Some(())
}

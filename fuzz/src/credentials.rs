//! The verifier. It gets credentials as they travel, and also ones that the fuzzer wrote and a trusted key signed.

use std::sync::LazyLock;

use bonafide_ca::{Claims, JwtIssuer, SigningKey, SubjectKey, Svid, X509Issuer};
use bonafide_core::{
    Peer, PublicKey, Serial, Side, SpiffeId, Stamp, attributes, entry, jws, verify_jwt, verify_x509,
    x509::{self, DESCRIPTION_OID},
};
use rcgen::{DnType, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose};
use serde_json::{Value, json};

use crate::{
    Parser,
    kit::{NOW, OWN, PARTNER, REVOKED, REVOKED_AT, START, STRANGER, Signer, TRUST, signed_part, text, texts},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "jwt", check: jwt, seeds: || vec![token().into()] },
    Parser {
        name: "jwt-signed",
        check: signed_jwt,
        seeds: || both(|signer| [HEADER, b"\n", &claims(signer)].concat()),
    },
    Parser { name: "x509", check: chain, seeds: || vec![leaf(&OWN, &OWN), [leaf(&OWN, &STRANGER), middle()].concat()] },
    Parser { name: "x509-signed", check: signed_leaf, seeds: || both(|signer| signed_part(&leaf(signer, signer))) },
    Parser { name: "x509-intermediate", check: signed_intermediate, seeds: || vec![signed_part(&middle())] },
    Parser { name: "issue", check: issue, seeds: || texts(&["spiffe://a.test/web\n9.2\nweb.test\ntenant=acme"]) },
];

const AUDIENCE: &str = "reports";
const HEADER: &[u8] = br#"{"alg":"ES256","kid":"key","typ":"JWT"}"#;

/// The first byte chooses the signer.
fn both(seed: fn(&Signer) -> Vec<u8>) -> Vec<Vec<u8>> {
    vec![[vec![0], seed(&OWN)].concat(), [vec![1], seed(&PARTNER)].concat()]
}

fn choose_signer(data: &[u8]) -> Option<(&'static Signer, &[u8])> {
    let (choice, rest) = data.split_first()?;
    Some((if choice % 2 == 0 { &OWN } else { &PARTNER }, rest))
}

/// What holds for every peer, whatever was signed.
fn check_peer(peer: &Peer, signer: &Signer) {
    assert!(peer.id().is_in(&signer.domain) && !peer.id().path().is_empty());
    assert!(peer.expires_at() > START);
    assert!(peer.id().as_str() != REVOKED || peer.stamp().revision >= REVOKED_AT);
    peer.attributes().iter().for_each(|(name, value)| attributes::check_pair(name, value).unwrap());
    if signer.domain == PARTNER.domain {
        assert_eq!(peer.id().path().split('/').nth(1), Some("web"));
        assert!(peer.attributes().iter().all(|(name, value)| name == "tenant" && value == "acme"));
    }
    assert_eq!(peer.recheck(&TRUST, NOW).unwrap().attributes(), peer.attributes());
}

fn claims(signer: &Signer) -> Vec<u8> {
    let claims = json!({
        "sub": format!("spiffe://{}/web", signer.domain), "aud": [AUDIENCE, "b"], "iat": START, "nbf": START,
        "exp": START + 300, "stamp": "5.2", "attributes": { "tenant": "acme" },
    });
    claims.to_string().into()
}

pub fn token() -> String {
    OWN.sign_token(HEADER, &claims(&OWN))
}

fn jwt(data: &[u8]) -> Option<()> {
    let token_text = text(data)?;
    check_peer(&verify_jwt(token_text, AUDIENCE, &TRUST, NOW).ok()?, &OWN);
    assert_eq!(jws::fingerprint(token_text), jws::fingerprint(&token()), "nobody signed this");
    Some(())
}

/// A line of header, and then the claims.
fn signed_jwt(data: &[u8]) -> Option<()> {
    let (signer, rest) = choose_signer(data)?;
    let (header, claims) = rest.split_at(rest.iter().position(|byte| *byte == b'\n')?);
    let peer = verify_jwt(&signer.sign_token(header, claims), AUDIENCE, &TRUST, NOW).ok()?;
    check_peer(&peer, signer);
    assert!(verify_jwt(&STRANGER.sign_token(header, claims), AUDIENCE, &TRUST, NOW).is_err());
    // As `ValidateJWTSVID` reads them for its answer.
    let claims: Value = serde_json::from_slice(peer.claims().unwrap()).ok()?;
    assert_eq!(claims["sub"], peer.id().as_str());
    assert!(claims["aud"] == AUDIENCE || claims["aud"].as_array().unwrap().contains(&AUDIENCE.into()));
    assert!(claims["exp"].as_f64().unwrap() > START as f64);
    assert!(claims["nbf"].as_f64().is_none_or(|start| start < (START + 301) as f64));
    Some(())
}

pub fn leaf(of: &Signer, issuer: &Signer) -> Vec<u8> {
    let mut params = Signer::params(&format!("spiffe://{}/web", of.domain));
    params.serial_number = Some(Serial::new(Stamp { revision: 5, node: 2 }, [7; 8]).as_bytes().to_vec().into());
    params.distinguished_name.push(DnType::from_oid(&DESCRIPTION_OID), "tenant=acme");
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    issuer.issue(&params, &PARTNER)
}

/// Makes the stranger an intermediate of our own root.
fn middle() -> Vec<u8> {
    OWN.issue(&STRANGER.ca_params(), &STRANGER)
}

fn chain(data: &[u8]) -> Option<()> {
    static SIGNED: LazyLock<[Vec<u8>; 3]> =
        LazyLock::new(|| [leaf(&OWN, &OWN), leaf(&OWN, &STRANGER), middle()].map(|der| signed_part(&der)));
    let chain = x509::split(data).ok()?;
    assert_eq!(chain.iter().flat_map(|der| der.to_vec()).collect::<Vec<_>>(), data);
    check_peer(&verify_x509(&chain, Side::Client, &TRUST, NOW).ok()?, &OWN);
    let (bodies, [direct, lower, middle]) = (chain.iter().map(|der| signed_part(der)).collect::<Vec<_>>(), &*SIGNED);
    assert!(bodies[0] == *direct || (bodies[0] == *lower && bodies.contains(middle)), "nobody signed this");
    Some(())
}

fn signed_leaf(data: &[u8]) -> Option<()> {
    let (signer, body) = choose_signer(data)?;
    let der = signer.sign_der(body);
    let peer = verify_x509(&[der.as_slice().into()], Side::Server, &TRUST, NOW).ok()?;
    check_peer(&peer, signer);
    assert!(verify_x509(&[STRANGER.sign_der(body).into()], Side::Server, &TRUST, NOW).is_err());
    // TLS checks the handshake against the key that this other parser finds.
    let for_tls = der.as_slice().into();
    let for_tls = webpki::EndEntityCert::try_from(&for_tls).unwrap();
    let key = peer.public_key().unwrap();
    assert!(*key == *for_tls.subject_public_key_info() || PublicKey::from_spki(key).is_err());
    assert_eq!(for_tls.valid_uri_names().collect::<Vec<_>>(), [peer.id().as_str()]);
    Some(())
}

fn signed_intermediate(body: &[u8]) -> Option<()> {
    static LEAF: LazyLock<Vec<u8>> = LazyLock::new(|| leaf(&OWN, &STRANGER));
    let der = OWN.sign_der(body);
    let peer = verify_x509(&[LEAF.as_slice().into(), der.as_slice().into()], Side::Client, &TRUST, NOW).ok()?;
    check_peer(&peer, &OWN);
    let intermediate = x509::parse(&der).unwrap();
    assert!(intermediate.is_ca() && peer.expires_at() <= intermediate.validity().not_after.timestamp());
    Some(())
}

/// Lines with an ID, a stamp, a DNS name and attributes. What an entry may hold is issued, and reads back the same.
fn issue(data: &[u8]) -> Option<()> {
    static ISSUER: LazyLock<X509Issuer> = LazyLock::new(|| X509Issuer::new(&OWN.root(), OWN.key.clone()).unwrap());
    let [id, stamp, host, pairs] = text(data)?.splitn(4, '\n').collect::<Vec<_>>().try_into().ok()?;
    let id = &id.parse::<SpiffeId>().ok().filter(|id| id.as_str() != REVOKED)?;
    let stamp = stamp.parse::<Stamp>().ok().filter(|stamp| i64::try_from(stamp.revision).is_ok())?;
    let attributes = &attributes::decode(pairs).ok()?;
    entry::check_workload_id(id, &OWN.domain).and(entry::check_dns_name(host)).ok()?;
    attributes::check(attributes).ok()?;

    let svid = Svid { id, dns_names: &[host.into()], attributes, stamp, issued_at: START, expires_at: START + 60 };
    let der = ISSUER.sign(svid, &SubjectKey::from_spki(STRANGER.key.public_key().spki()).unwrap()).unwrap().der;
    let claims = Claims { sub: id, aud: &[host.into()], iat: START, exp: START + 60, iss: None, stamp, attributes };
    let issued = JwtIssuer::new(OWN.key.clone()).sign(claims).unwrap();
    // Our bundle has this key under another ID.
    let token = OWN.sign_token(HEADER, &jws::Unverified::parse(&issued).unwrap().payload);
    for peer in [verify_x509(&[der.into()], Side::Client, &TRUST, NOW), verify_jwt(&token, host, &TRUST, NOW)] {
        let peer = peer.unwrap();
        assert_eq!((peer.id(), peer.stamp(), peer.attributes()), (id, stamp, attributes));
    }
    Some(())
}

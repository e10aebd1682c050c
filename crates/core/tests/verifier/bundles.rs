//! Bundle documents.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use bonafide_core::{
    Bundle, Trust,
    bundle::{BundleError, MAX_AUTHORITIES, MAX_DOCUMENT_BYTES},
    jws,
};
use serde_json::{Value, json};

use crate::issuers::*;

/// A domain that doesn't stamp, and its document: the root first, then the JWT key.
fn published() -> (Domain, Value) {
    let domain = Domain { stamping: false, ..Domain::new("a.test") };
    let document = serde_json::from_str(&domain.bundle().to_json()).unwrap();
    (domain, document)
}

fn read(document: &Value) -> Result<Bundle, BundleError> {
    Bundle::from_json(document.to_string().as_bytes())
}

fn with(key: &Value, member: &str, value: Value) -> Value {
    let mut key = key.clone();
    key[member] = value;
    key
}

#[test]
fn every_kind_of_key_survives_the_document_and_no_stamping_mark_does() {
    for (root, signer) in
        [(P256, "ES256"), (&rcgen::PKCS_ECDSA_P384_SHA384, "ES384"), (&rcgen::PKCS_RSA_SHA256, "RS256")]
    {
        let mut domain =
            Domain { ca: Ca::new("root", None, root, |_| {}), signer: Signer::new(signer), ..Domain::new("a.test") };
        let marked = domain.bundle();
        domain.stamping = false;
        assert_eq!(marked.to_json(), domain.bundle().to_json());
        assert_eq!(Bundle::from_json(marked.to_json().as_bytes()), Ok(domain.bundle()));
        assert_eq!(
            Bundle::from_jwks(marked.to_jwks().as_bytes()).unwrap().jwt_authorities,
            domain.bundle().jwt_authorities
        );
    }
}

#[test]
fn a_document_reads_the_same_however_it_was_saved() {
    let (domain, document) = published();
    let saved = format!("\u{feff}\r\n{}\r\n", serde_json::to_string_pretty(&document).unwrap().replace('\n', "\r\n"));
    assert_eq!(Bundle::from_json(saved.as_bytes()), Ok(domain.bundle()));
}

#[test]
fn an_unknown_kty_or_use_skips_that_key_only() {
    let (domain, mut document) = published();
    let (root, key) = (document["keys"][0].clone(), with(&document["keys"][1], "kid", json!("other")));
    let ed25519 = Ca::new("root", None, &rcgen::PKCS_ED25519, |_| {});
    let unknown = [
        with(&key, "use", json!("wit-svid")),
        with(&key, "use", json!("sig")),
        with(&key, "use", json!("JWT-SVID")),
        with(&key, "use", Value::Null),
        with(&key, "crv", json!("secp256k1")),
        with(&root, "kty", json!("OKP")),
        with(&root, "x5c", json!([STANDARD.encode(&ed25519.der)])),
        json!({ "use": "jwt-svid", "kty": "oct", "kid": "secret", "k": "AAAA" }),
        json!({ "use": "jwt-svid", "kty": "AKP", "kid": 7, "x": { "any": "shape" } }),
        json!({ "use": "jwt-svid", "kty": "RSA", "kid": "short", "n": jws::encode([0xff; 128]), "e": "AQAB" }),
    ];
    document["keys"].as_array_mut().unwrap().splice(1..1, unknown);
    document["later_extension"] = json!(true);
    assert_eq!(read(&document), Ok(domain.bundle()));
}

#[test]
fn only_the_first_x5c_value_counts() {
    let (domain, mut document) = published();
    let more = [json!(STANDARD.encode(&Ca::root("second").der)), json!("not a certificate"), json!(7)];
    document["keys"][0]["x5c"].as_array_mut().unwrap().extend(more);
    assert_eq!(read(&document), Ok(domain.bundle()));

    let without_root = Ok(Bundle { x509_authorities: vec![], ..domain.bundle() });
    for none in [json!([]), Value::Null] {
        document["keys"][0]["x5c"] = none;
        assert_eq!(read(&document), without_root);
    }
    document["keys"][0].as_object_mut().unwrap().remove("x5c");
    assert_eq!(read(&document), without_root);
}

#[test]
fn an_empty_key_set_distrusts_the_whole_domain() {
    let domain = Domain::new("a.test");
    let trust = Trust::of_bundle("a.test".parse().unwrap(), Arc::new(read(&json!({ "keys": [] })).unwrap()));
    assert_eq!(outcome(domain.issue(WEB, (1, 1), &[]).verdict(&trust)), "unknown_key");
}

#[test]
fn what_is_no_bundle_is_not_taken_for_an_empty_one() {
    for text in ["", "{}", "null", "[]", "[[]]", "[[], 9, 60]", r#"{"keys":null}"#, r#"{"keys":{}}"#, "<html>"] {
        assert!(matches!(Bundle::from_json(text.as_bytes()), Err(BundleError::Json(_))), "{text}");
    }
}

#[test]
fn a_damaged_key_of_a_known_kind_refuses_the_document() {
    let (_, document) = published();
    let (root, key) = (&document["keys"][0], &document["keys"][1]);
    let refusal = |keys: Value| read(&json!({ "keys": keys })).unwrap_err();
    assert_eq!(refusal(json!([with(root, "x5c", json!(["AAAA"]))])), BundleError::Certificate);
    assert_eq!(refusal(json!([with(key, "kid", json!(""))])), BundleError::KeyId);
    assert_eq!(refusal(json!([key, key])), BundleError::KeyId);
    // The point is not on the curve.
    assert!(matches!(refusal(json!([with(key, "y", key["x"].clone())])), BundleError::Key(_)));
}

#[test]
fn the_sequence_has_all_64_bits_and_a_senseless_hint_counts_as_none() {
    for sequence in [1, (1 << 53) + 1, u64::MAX] {
        let bundle = Bundle { sequence, ..Bundle::default() };
        assert_eq!(Bundle::from_json(bundle.to_json().as_bytes()), Ok(bundle));
    }
    let hint = |seconds: i64| read(&json!({ "keys": [], "spiffe_refresh_hint": seconds })).unwrap().refresh_hint;
    assert_eq!([hint(-1), hint(0), hint(1)], [None, None, Some(Duration::from_secs(1))]);
}

#[test]
fn size_and_key_count_hold_at_their_limits() {
    let (_, document) = published();
    let keys =
        |count| (0..count).map(|n| with(&document["keys"][1], "kid", json!(format!("k{n}")))).collect::<Vec<_>>();
    assert_eq!(read(&json!({ "keys": keys(MAX_AUTHORITIES) })).unwrap().jwt_authorities.len(), MAX_AUTHORITIES);
    assert_eq!(read(&json!({ "keys": keys(MAX_AUTHORITIES + 1) })), Err(BundleError::TooManyKeys));

    let mut padded = document.to_string().into_bytes();
    padded.resize(MAX_DOCUMENT_BYTES, b' ');
    assert!(Bundle::from_json(&padded).is_ok());
    padded.push(b' ');
    assert_eq!(Bundle::from_json(&padded), Err(BundleError::TooLarge));
}

//! The JWT-SVID profile.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD};
use bonafide_core::{Trust, jws, verify::MAX_TOKEN_BYTES, verify_jwt};
use serde_json::{Value, json};

use crate::issuers::*;

fn judge(token: &str, trust: &Trust) -> &'static str {
    judge_at(token, trust, 0)
}

/// Every refusal in this file also shows that none quotes its token.
fn judge_at(token: &str, trust: &Trust, seconds: i64) -> &'static str {
    let verdict = verify_jwt(token, AUDIENCE, trust, at(seconds));
    if let Err(refusal) = &verdict {
        let said = format!("{refusal} {refusal:?}");
        assert!(token.split('.').all(|part| part.len() < 12 || !said.contains(part)), "{said}");
    }
    outcome(verdict)
}

fn good_claims() -> Value {
    claims(WEB, json!({}))
}

#[test]
fn a_good_token_yields_its_id_expiry_and_claims() {
    let domain = Domain::new("a.test");
    for audience in [json!(AUDIENCE), json!([AUDIENCE]), json!(["other", AUDIENCE])] {
        let token = domain.token(WEB, json!({ "aud": audience, "extra": 1 }));
        let peer = verify_jwt(&token, AUDIENCE, &domain.trust(), at(0)).unwrap();
        assert_eq!((peer.id().as_str(), peer.expires_at()), (WEB, START + LIFETIME));
        assert_eq!(serde_json::from_slice::<Value>(peer.claims().unwrap()).unwrap()["extra"], 1);
    }
    for typ in [json!("JOSE"), Value::Null] {
        assert_eq!(
            judge(&domain.signer.sign(&header(json!({ "typ": typ })), &good_claims()), &domain.trust()),
            "accepted"
        );
    }
}

#[test]
fn missing_or_wrong_claims_are_refused() {
    let domain = Domain::new("a.test");
    for (changes, expected) in [
        (json!({ "exp": null }), "malformed"),
        (json!({ "exp": "4000000000" }), "malformed"),
        (json!({ "aud": null }), "malformed"),
        (json!({ "aud": [] }), "malformed"),
        (json!({ "aud": [AUDIENCE, 1] }), "malformed"),
        (json!({ "aud": "other" }), "wrong_audience"),
        (json!({ "aud": ["Reports-API", "reports", "reports-api ", "reports-api,other"] }), "wrong_audience"),
        (json!({ "sub": null }), "malformed"),
        (json!({ "sub": "spiffe://a.test" }), "malformed"),
        (json!({ "sub": "spiffe://a.test/web/../admin" }), "malformed"),
        (json!({ "stamp": "soon" }), "malformed"),
        (json!({ "attributes": { "tenant": ["a", "b"] } }), "malformed"),
        (json!({ "attributes": { "{enant": "acme" } }), "malformed"),
        (json!({ "attributes": { "tenant": "" } }), "malformed"),
        (json!({ "attributes": { "tenant": "a\nb" } }), "malformed"),
    ] {
        assert_eq!(judge(&domain.token(WEB, changes.clone()), &domain.trust()), expected, "{changes}");
    }
}

#[test]
fn claims_that_two_parsers_could_read_differently_are_refused() {
    let domain = Domain::new("a.test");
    let twice = good_claims().to_string().replacen('{', r#"{"sub":"spiffe://a.test/admin","#, 1);
    let as_array = json!([WEB, AUDIENCE, START + 60, null, null, null, null]).to_string();
    for payload in [twice, as_array, format!("{} {{}}", good_claims())] {
        assert_eq!(judge(&domain.signer.sign(&header(json!({})), &payload), &domain.trust()), "malformed", "{payload}");
    }
}

#[test]
fn none_and_hmac_are_refused() {
    let domain = Domain::new("a.test");
    for algorithm in ["none", "None", "ES256", ""] {
        let unsigned = format!("{}.", signed_part(&header(json!({ "alg": algorithm })), &good_claims()));
        assert_eq!(judge(&unsigned, &domain.trust()), "signature");
    }
    // The public key is no secret, so anyone could compute this.
    let signed = signed_part(&header(json!({ "alg": "HS256" })), &good_claims());
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, domain.signer.key().spki()), signed.as_bytes());
    assert_eq!(judge(&format!("{signed}.{}", jws::encode(tag)), &domain.trust()), "signature");

    let zeros = format!("{}.{}", signed_part(&header(json!({})), &good_claims()), jws::encode([0; 64]));
    assert_eq!(judge(&zeros, &domain.trust()), "signature");
}

#[test]
fn each_key_works_with_its_own_algorithms_and_no_others() {
    const RSA: [&str; 6] = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"];
    for own in [&["ES256"][..], &["ES384"], &["ES512"], &RSA] {
        let domain = Domain { signer: Signer::new(own[0]), ..Domain::new("a.test") };
        for algorithm in RSA.into_iter().chain(["ES256", "ES384", "ES512", "EdDSA", "es256"]) {
            let token = domain.signer.sign(&header(json!({ "alg": algorithm })), &good_claims());
            let expected = if own.contains(&algorithm) { "accepted" } else { "signature" };
            assert_eq!(judge(&token, &domain.trust()), expected, "{algorithm} with a key for {own:?}");
        }
    }
}

#[test]
fn only_the_compact_form_is_read() {
    let domain = Domain::new("a.test");
    let token = domain.token(WEB, json!({}));
    let parts: Vec<_> = token.split('.').collect();
    for other in [
        json!({ "protected": parts[0], "payload": parts[1], "signature": parts[2] }).to_string(),
        json!({ "payload": parts[1], "signatures": [{ "protected": parts[0], "signature": parts[2] }] }).to_string(),
        format!("{token}=="),
        format!("{token}.{}", parts[2]),
        format!(" {token}"),
        parts[..2].join("."),
        String::new(),
        domain.signer.sign(&header(json!({ "crit": ["b64"], "b64": false })), &good_claims()),
        domain.token(WEB, json!({ "padding": "x".repeat(MAX_TOKEN_BYTES) })),
    ] {
        assert_eq!(judge(&other, &domain.trust()), "malformed");
    }
}

#[test]
fn the_subjects_domain_and_then_the_kid_choose_the_key() {
    let (ours, theirs, second) = (Domain::new("a.test"), Domain::new("b.test"), Signer::new("ES256"));
    let mut trust = ours.trust_with(&theirs, theirs.whole());
    bundle_mut(&mut trust).jwt_authorities.push(second.authority("second", true));
    assert_eq!(judge(&theirs.token("spiffe://b.test/web", json!({})), &trust), "accepted");
    assert_eq!(judge(&theirs.token(WEB, json!({ "iss": "spiffe://b.test" })), &trust), "signature");
    assert_eq!(judge(&ours.token("spiffe://b.test/web", json!({})), &trust), "signature");
    assert_eq!(judge(&ours.token("spiffe://c.test/web", json!({})), &trust), "unknown_domain");
    for (kid, expected) in [
        (json!("second"), "accepted"),
        (json!("key"), "signature"),
        (json!("third"), "unknown_key"),
        (Value::Null, "accepted"),
    ] {
        assert_eq!(judge(&second.sign(&header(json!({ "kid": kid })), &good_claims()), &trust), expected);
    }
}

#[test]
fn a_token_without_a_kid_is_tried_against_at_most_four_keys_of_its_own_domain() {
    let (ours, theirs) = (Domain::new("a.test"), Domain::new("b.test"));
    let mut trust = ours.trust_with(&theirs, theirs.whole());
    let unnamed = |signer: &Signer| signer.sign(&header(json!({ "kid": null })), &good_claims());
    assert_eq!(judge(&unnamed(&theirs.signer), &trust), "signature");
    for count in 2..=5 {
        let last = Signer::new("ES256");
        bundle_mut(&mut trust).jwt_authorities.push(last.authority(&count.to_string(), true));
        assert_eq!(judge(&unnamed(&last), &trust), if count <= 4 { "accepted" } else { "malformed" }, "{count}");
    }
    assert_eq!(judge(&ours.token(WEB, json!({})), &trust), "accepted");
    bundle_mut(&mut trust).jwt_authorities.clear();
    assert_eq!(judge(&unnamed(&ours.signer), &trust), "unknown_key");
}

#[test]
fn keys_that_a_token_supplies_are_ignored() {
    let (domain, forger) = (Domain::new("a.test"), Domain::new("a.test"));
    let supplied = header(json!({
        "jwk": forger.signer.key().jwk(),
        "jku": "https://forger.test/keys",
        "x5u": "https://forger.test/chain",
        "x5c": [STANDARD.encode(&forger.ca.der)],
    }));
    assert_eq!(judge(&forger.signer.sign(&supplied, &good_claims()), &domain.trust()), "signature");
    assert_eq!(judge(&domain.signer.sign(&supplied, &good_claims()), &domain.trust()), "accepted");
}

#[test]
fn other_kinds_of_token_never_validate_even_under_our_key() {
    let domain = Domain::new("a.test");
    for typ in ["wit+jwt", "wpt+jwt", "at+jwt", bonafide_core::statement::TYPE] {
        let token = domain.signer.sign(&header(json!({ "typ": typ })), &claims(WEB, json!({ "cnf": { "jwk": {} } })));
        assert_eq!(judge(&token, &domain.trust()), "malformed", "{typ}");
    }
    let kubernetes = json!({ "iss": "https://kubernetes.default.svc", "kubernetes.io": { "namespace": "payments" } });
    assert_eq!(judge(&domain.token("system:serviceaccount:payments:worker", kubernetes), &domain.trust()), "malformed");
}

#[test]
fn an_issuers_clock_may_be_five_minutes_ahead_and_an_end_has_no_leeway() {
    let domain = Domain::new("a.test");
    for starts in [json!({}), json!({ "iat": null, "nbf": START }), json!({ "iat": START - 900, "nbf": START })] {
        let token = domain.token(WEB, starts);
        for (seconds, expected) in
            [(-301, "not_yet_valid"), (-300, "accepted"), (LIFETIME - 1, "accepted"), (LIFETIME, "expired")]
        {
            assert_eq!(judge_at(&token, &domain.ageless_trust(), seconds), expected, "{seconds}");
        }
    }
}

#[test]
fn zero_negative_and_overflowing_lifetimes_are_refused() {
    let domain = Domain::new("a.test");
    for (changes, expected) in [
        (json!({ "exp": START }), "expired"),
        (json!({ "exp": START as f64 + 0.9 }), "expired"),
        (json!({ "exp": 0 }), "expired"),
        (json!({ "exp": i64::MIN, "iat": i64::MAX }), "expired"),
        (json!({ "exp": u64::MAX }), "lives_too_long"),
        (json!({ "exp": 1e300, "iat": null }), "lives_too_long"),
        (json!({ "iat": -1e300 }), "lives_too_long"),
        (json!({ "exp": 1e300, "iat": 1e300 }), "not_yet_valid"),
    ] {
        assert_eq!(judge(&domain.token(WEB, changes.clone()), &domain.trust()), expected, "{changes}");
    }
}

#[test]
fn max_svid_ttl_caps_a_token_with_or_without_iat() {
    let domain = Domain::new("a.test");
    let mut trust = domain.trust();
    trust.local.bounds.max_svid_ttl = Duration::from_mins(10);
    for issued in [json!(START), Value::Null] {
        assert_eq!(judge(&domain.token(WEB, json!({ "iat": issued, "exp": START + 900 })), &trust), "accepted");
        assert_eq!(judge(&domain.token(WEB, json!({ "iat": issued, "exp": START + 901 })), &trust), "lives_too_long");
    }
}

#[test]
fn a_key_verifies_nothing_after_its_own_end() {
    let domain = Domain::new("a.test");
    let (token, mut trust) = (domain.token(WEB, json!({})), domain.trust());
    bundle_mut(&mut trust).jwt_authorities[0].expires_at = Some(START + 60);
    assert_eq!([judge_at(&token, &trust, 59), judge_at(&token, &trust, 60)], ["accepted", "unknown_key"]);
}

//! What a verified peer says of itself, whether it showed a certificate, a token or a static secret.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use bonafide_core::{
    Attributes, Confirmed, Edge, Freshness, Refusal, Revocation, Revocations, Stamp, Target, Trust,
    edge::Grant,
    verify::{KnownSecret, Secret, SecretHash, SecretUse, suppose},
    verify_jwt,
};
use serde_json::json;

use crate::issuers::*;

fn tenant() -> Attributes {
    [("tenant".into(), "acme".into())].into()
}

#[test]
fn a_certificate_has_a_root_and_a_token_an_audience() {
    let domain = Domain::new("a.test");
    let [x509, jwt] = domain.issue(WEB, (1, 1), &[]).peers(&domain.trust(), at(0)).map(Result::unwrap);
    assert_eq!((x509.root(), x509.audience()), (Some(domain.ca.authority(true).fingerprint()), None));
    assert_eq!((jwt.root(), jwt.audience()), (None, Some(AUDIENCE)));
    assert_eq!([x509.secret(), jwt.secret()], [None, None]);
}

#[test]
fn a_secret_stands_for_its_principal_until_that_is_revoked() {
    let hash = SecretHash::of(b"right", [7; 16], NonZeroU32::MIN);
    let secret = Secret { hash, audience: AUDIENCE.into(), principal: id(WEB), attributes: tenant(), revision: 5 };
    assert!(KnownSecret::learn(&secret, b"wrong").is_none());
    let (known, mut trust) = (KnownSecret::learn(&secret, b"right").unwrap(), Domain::new("a.test").trust());
    let used = SecretUse { migration: "reports".into(), user: "192.0.2.1".into() };
    assert!(known.verify(b"wrong", &used, &trust, at(0)).is_none());

    let peer = known.verify(b"right", &used, &trust, at(0)).unwrap().unwrap();
    assert_eq!((peer.id(), peer.attributes()), (&id(WEB), &tenant()));
    assert_eq!((peer.audience(), peer.secret()), (Some(AUDIENCE), Some(&used)));
    for (revision, expected) in [(5, "accepted"), (6, "revoked")] {
        revoke(&mut trust.local, Target::Id(id(WEB)), revision);
        assert_eq!(outcome(known.verify(b"right", &used, &trust, at(0)).unwrap()), expected);
    }
}

#[test]
fn a_secrets_hash_never_reaches_a_log() {
    assert_eq!(format!("{:?}", SecretHash::of(b"right", [7; 16], NonZeroU32::MIN)), "SecretHash { .. }");
}

#[test]
fn a_peer_loses_its_stamp_or_its_attributes_when_its_signer_loses_the_mark() {
    let mut domain = Domain::new("a.test");
    let credentials = [domain.issue(WEB, (5, 1), &[]), domain.issue(WEB, (0, 0), &[("tenant", "acme")])];
    let peers = credentials.map(|both| both.peers(&domain.trust(), at(0)));
    domain.stamping = false;
    for peer in peers.into_iter().flatten() {
        let peer = peer.unwrap().recheck(&domain.trust(), at(0)).unwrap();
        assert_eq!((peer.stamp(), peer.attributes()), (Stamp::default(), &Attributes::new()));
    }
}

#[test]
fn a_supposed_peer_is_believed_as_a_real_one_would_be() {
    let (ours, mut theirs) = (Domain::new("a.test"), Domain::new("b.test"));
    let edge = Edge { allowed_attributes: tenant().into_iter().collect(), ..theirs.whole() };
    for (stamping, expected) in [(true, tenant()), (false, Attributes::new())] {
        theirs.stamping = stamping;
        let trust = ours.trust_with(&theirs, edge.clone());
        assert_eq!(suppose(&id("spiffe://b.test/web"), &tenant(), &trust, at(0)), Ok((Freshness::Fresh, expected)));
        assert_eq!(suppose(&id(WEB), &tenant(), &trust, at(300)), Ok((Freshness::Stale, tenant())));
    }
}

#[test]
fn a_grant_is_for_one_action_at_one_audience() {
    let grant = |audience: &str, action: &str| Grant { audience: audience.into(), action: action.into() };
    let edge = Edge { grants: [grant("a", "Read"), grant("b", "Write")].into(), any_audience: true, ..Edge::default() };
    assert!(edge.grants("a", "Read") && edge.grants("b", "Write"));
    assert!(!edge.grants("a", "Write") && !edge.grants("c", "Read"));
}

#[test]
fn a_bundle_alone_caps_no_lifetime() {
    let domain = Domain::new("a.test");
    let token = domain.token(WEB, json!({ "exp": START + 365 * 86_400 }));
    let alone = Trust::of_bundle("a.test".parse().unwrap(), Arc::new(domain.bundle()));
    let verdicts = [alone, domain.trust()].map(|trust| outcome(verify_jwt(&token, AUDIENCE, &trust, at(0))));
    assert_eq!(verdicts, ["accepted", "lives_too_long"]);
}

#[test]
fn a_token_of_128_kib_is_read_and_no_longer_one() {
    let domain = Domain::new("a.test");
    let padded = |bytes: usize| domain.token(WEB, json!({ "padding": "x".repeat(bytes) }));
    let near = (128 * 1024 - padded(0).len()) * 3 / 4;
    let largest = (near - 1..near + 2).map(padded).find(|token| token.len() == 128 * 1024).unwrap();
    let verdicts =
        [format!("{largest}A"), largest].map(|token| verify_jwt(&token, AUDIENCE, &domain.trust(), at(0)).err());
    assert_eq!(verdicts, [Some(Refusal::Malformed("a token is at most 128 KiB long")), None]);
}

#[test]
fn only_trust_that_an_origin_confirmed_has_an_age() {
    let then = at(3).uptime;
    let kinds =
        [Confirmed::At(then), Confirmed::BeforeRestart(then), Confirmed::ByHand { until: None }, Confirmed::Never];
    let age = Some(Duration::from_secs(7));
    assert_eq!(kinds.map(|confirmed| confirmed.age(at(10))), [age, age, None, None]);
}

#[test]
fn lists_of_revocations_are_equal_only_if_they_hold_the_same() {
    let of = |nodes: std::ops::Range<u32>| -> Revocations {
        nodes.map(|node| Revocation { target: Target::Node(node), revision: 1 }).collect()
    };
    assert!(of(0..0).is_empty() && !of(0..1).is_empty());
    for count in [2, 3000] {
        assert_eq!(of(0..count).len(), count as usize);
        assert!(of(0..count) == of(0..count));
        assert!(of(0..count) != of(0..count - 1) && of(0..count) != of(1..count + 1));
    }
}

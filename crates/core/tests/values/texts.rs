//! Names, key files and times, as users and protocols give them.

use std::{collections::HashSet, time::Duration};

use bonafide_core::{
    Freshness, IdPrefix, Selector, SpiffeId, TrustDomain, Uptime,
    id::IdError,
    jws,
    pem::{self, PemError},
    time,
};

use crate::{letters, parse};

#[test]
fn a_trust_domain_has_at_most_255_bytes() {
    assert_eq!([255, 256].map(|n| letters(n).parse::<TrustDomain>().err()), [None, Some(IdError::DomainTooLong)]);
}

#[test]
fn only_their_own_paths_are_a_servers_or_an_agents() {
    for (path, expected) in [
        ("/spire/server", (true, false)),
        ("/spire/agent/x509pop/1", (false, true)),
        ("/spire/server/1", (false, false)),
        ("/spire/agent", (false, false)),
        ("/spire/agents/1", (false, false)),
        ("/web/spire/agent/1", (false, false)),
    ] {
        let id = SpiffeId::from_parts("a.test", path).unwrap();
        assert_eq!((id.is_server(), id.is_agent()), expected, "{path}");
    }
}

#[test]
fn an_id_is_found_in_a_set_by_its_text() {
    assert!(HashSet::from([parse::<SpiffeId>("spiffe://a.test/web")]).contains("spiffe://a.test/web"));
}

#[test]
fn values_are_shown_as_users_write_them() {
    assert_eq!(parse::<IdPrefix>("spiffe://a.test/web").to_string(), "spiffe://a.test/web");
    assert_eq!(parse::<Selector>("unix:uid:1").to_string(), "unix:uid:1");
    let shown = [Freshness::Fresh, Freshness::Stale, Freshness::Expired].map(|freshness| freshness.to_string());
    assert_eq!(shown, ["fresh", "stale", "expired"]);
}

#[test]
fn a_part_of_a_token_is_unpadded_base64url() {
    let mut token = "header.".to_owned();
    jws::encode_onto(&mut token, [0xfb, 0xff]);
    assert_eq!(token, "header.-_8");
}

#[test]
fn a_key_file_that_cannot_be_used_is_refused_with_its_cause() {
    let block = |label: &str, body: &str| format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n");
    let older_form = "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\nAAAA";
    for (text, expected) in [
        (block("ENCRYPTED PRIVATE KEY", "AAAA"), PemError::Encrypted),
        (block("RSA PRIVATE KEY", older_form), PemError::Encrypted),
        (block("CERTIFICATE", "AAAA"), PemError::NoKey),
        (block("PRIVATE KEY", "!!!!"), PemError::Damaged),
    ] {
        assert_eq!(pem::private_key(text.as_bytes()).err(), Some(expected), "{text}");
    }
}

#[test]
fn an_age_survives_the_wire_even_if_it_began_before_boot() {
    let (now, age) = (Uptime::from_millis(500), Duration::from_millis(2500));
    assert_eq!(time::millis(now.since(now - age)), 2500);
    assert_eq!(time::millis(Duration::MAX), u64::MAX);
}

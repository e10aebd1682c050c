//! What a front door reads from a request, and what it tells the caller, the service and the operator.

use std::{iter, sync::Arc};

use bonafide_core::{Refusal, jws};
use bonafide_policy::{DecisionLog, Denial, Policy, Principal, Risk, headers};
use serde_json::json;

use crate::kit::*;

#[test]
fn a_service_is_told_the_callers_id_and_only_the_attributes_that_it_has() {
    let receiver = Receiver::new(PERMIT_ALL);
    let told = |asserted| {
        let set = headers::identity(&receiver.peer(LOCAL, asserted)).into_iter();
        set.map(|(name, value)| format!("{name}: {}", value.as_deref().unwrap_or("-"))).collect::<Vec<_>>()
    };
    let (id, domain) = ("bonafide-id: spiffe://home.test/web", "bonafide-trust-domain: home.test");
    assert_eq!(told(&[]), [id, domain, "bonafide-tenant: -", "bonafide-attributes: -"]);
    let (tenant, all) = ("bonafide-tenant: %C3%A9%20%25", "bonafide-attributes: a=b&tenant=%C3%A9+%25");
    assert_eq!(told(&[("tenant", "é %"), ("a", "b")]), [id, domain, tenant, all]);
}

#[test]
fn a_token_is_read_from_one_bearer_header_only() {
    for (values, expected) in [
        (&["Bearer abc"][..], Ok("abc")),
        (&["bEARER   abc "], Ok("abc")),
        (&[], Err("no_credential")),
        (&["Basic YWJjOmRl"], Err("no_credential")),
        (&["Bearer"], Err("no_credential")),
        (&["Bearer abc", "Bearer abc"], Err("malformed")),
    ] {
        let token = headers::bearer(values.iter().map(|value| value.as_bytes()));
        assert_eq!(token.map_err(|denial| denial.label()), expected.map(str::as_bytes), "{values:?}");
    }
}

#[test]
fn an_svid_is_told_from_a_users_token_by_its_subject() {
    for (subject, expected) in [(LOCAL, true), ("alice", false)] {
        let value = format!("Bearer e30.{}.AA", jws::encode(json!({ "sub": subject }).to_string()));
        assert_eq!(headers::has_svid([b"Bearer opaque", value.as_bytes()].into_iter()), expected);
    }
    assert!(!headers::has_svid(iter::empty()));
}

#[test]
fn the_status_says_whether_the_credential_the_rules_or_the_receiver_is_at_fault() {
    let (id, domain) = (|| FOREIGN.parse().unwrap(), || "away.test".parse().unwrap());
    let (not_admitted, not_granted) = (Refusal::NotAdmitted(id()), Refusal::AudienceNotGranted(domain()));
    for (status, denials) in [
        (401, [Denial::NoCredential, Denial::WrongSecret, Refusal::Expired.into(), Refusal::Revoked(id()).into()]),
        (403, [Denial::NotPermitted, Refusal::Blocked(id()).into(), not_admitted.into(), not_granted.into()]),
        (
            503,
            [
                Denial::NotRecorded,
                Denial::SecretUnchecked,
                Refusal::Stale(domain()).into(),
                Refusal::TrustExpired(domain()).into(),
            ],
        ),
    ] {
        assert_eq!(denials.map(|denial| denial.http_status()), [status; 4]);
    }
}

#[test]
fn leave_to_go_ahead_names_its_call_and_a_cut_is_recorded_as_one() {
    let (receiver, log) = (Receiver::new(PERMIT_ALL), DecisionLog::new(Sink::default()).unwrap());
    let peer = receiver.peer(LOCAL, &[]);
    let decision = receiver.rules.decide(&peer, call("List"), START);
    let allowed = log.enforce(&decision, START).unwrap();
    assert_eq!((allowed.call(), decision.call(), decision.risk()), (&call("List"), &call("List"), Risk::Low));
    assert!(Arc::ptr_eq(allowed.decision(), &decision) && decision.secret_header().is_none());

    let ended = receiver.rules.decide(&peer, call("Read"), after(300));
    let mut expected = record_of(&ended);
    expected["cut"] = json!(true);
    assert_eq!(record_of(&ended.as_cut()), expected);
}

#[test]
fn a_workload_gets_only_the_policies_that_it_serves() {
    let mut receiver = Receiver::new(PERMIT_ALL);
    let policies = receiver.rules.policies.clone();
    assert!(policies.only(|audience| audience == "api").versions().eq([("api", Some(3))]));
    assert_eq!(policies.only(|audience| audience == "other").versions().count(), 0);
    receiver.set_policies(None, Some(PERMIT_ALL));
    assert!(receiver.rules.policies.versions().eq([("api", None)]));
}

#[test]
fn an_explanation_reads_as_a_sentence_with_its_risk() {
    let receiver = Receiver::new(PERMIT_ALL);
    let caller = Principal { id: &FOREIGN.parse().unwrap(), attributes: &attributes(&[]) };
    for (action, is_allowed, expected) in [
        ("List", true, "low: allow (permitted): rule all permits the call"),
        ("Delete", false, "high: deny (not_granted): the edge to away.test does not grant this audience and action"),
    ] {
        let said = receiver.rules.explain(caller, &call(action), START);
        assert_eq!(format!("{}: {}", said.risk, said.outcome), expected);
        assert_eq!(said.outcome.is_allowed(), is_allowed);
    }
}

#[test]
fn of_two_rules_that_permit_the_callers_own_is_named() {
    let receiver = Receiver::new(&format!(
        r#"@id("any") permit (principal, action, resource);
           @id("own") permit (principal == Workload::"{LOCAL}", action, resource);"#
    ));
    let decision = receiver.rules.decide(&receiver.peer(LOCAL, &[]), call("Read"), START);
    assert_eq!(record_of(&decision)["detail"], "rule own permits the call");
}

#[test]
fn a_decision_made_as_another_key_ends_can_be_used_again() {
    let mut receiver = Receiver::new(PERMIT_ALL);
    let peer = receiver.peer(LOCAL, &[]);
    Arc::make_mut(&mut receiver.trust().local.bundle).jwt_authorities[0].expires_at = Some(START.unix());
    assert!(receiver.rules.decide(&peer, call("Read"), START).holds(&receiver.rules, after(1)));
}

#[test]
fn words_that_only_contain_if_or_is_count_towards_no_limit() {
    for name in ["this", "isle", "a_is", "is_a", "motif", "iffy"] {
        let fields = vec![format!("{{{name}: 1}}"); 600];
        Policy::parse(&format!("permit (principal, action, resource) when {{ [{}].isEmpty() }};", fields.join(",")))
            .unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}

#[test]
fn each_rule_has_the_limits_on_operators_to_itself() {
    let rule = "permit (principal is Workload, action, resource) when { 1 < 2 };";
    assert_eq!(Policy::parse(&rule.repeat(400)).unwrap().rules(), 400);
}

#[test]
fn a_policy_of_3_mib_is_taken() {
    assert_eq!([0, 1].map(|over| Policy::normalize(&" ".repeat(3 * 1024 * 1024 + over)).is_ok()), [true, false]);
}

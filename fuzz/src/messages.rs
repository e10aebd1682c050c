//! Protobuf messages, and their conversion to checked values.

use std::{fmt::Debug, sync::Arc};

use bonafide_core::{Entry, migration::Report};
use bonafide_proto::{
    convert::spire,
    entry_page::EntryPage,
    policy_stream::{PolicyReceiver, PolicySender},
    spire::types,
    trust_stream::{TrustReceiver, TrustSender},
    v1::{self, policy_update},
};
use bonafide_server::fuzzing::{BrokerRule, Scope};
use prost::Message;

use crate::{
    Parser,
    kit::{NOW, OWN, TRUST, parsed},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "entry", check: own_entry, seeds: || vec![v1::Entry::from(&entry()).encode_to_vec()] },
    Parser {
        name: "spire-entries",
        check: spire_entries,
        seeds: || vec![EntryPage::to_send([&entry()], None, "1.2".into()).encode_to_vec()],
    },
    Parser {
        name: "spire-bundle",
        check: spire_bundle,
        seeds: || vec![spire::bundle_message(&OWN.domain, &OWN.bundle(), None).encode_to_vec()],
    },
    Parser { name: "trust-update", check: trust_update, seeds: || vec![first_trust().encode_to_vec()] },
    Parser { name: "policy-update", check: policies, seeds: || vec![first_policies().encode_to_vec()] },
    Parser { name: "counts-report", check: counts, seeds: || vec![report().encode_to_vec()] },
    Parser { name: "broker-rule", check: broker_rule, seeds: broker_rules },
    Parser { name: "role-scope", check: role_scope, seeds: || vec![scope().encode_to_vec()] },
];

pub fn entry() -> Entry {
    let selectors = ["unix:uid:1", "k8s:ns:a"].map(parsed);
    Entry {
        id: "web".into(),
        x509_ttl: 60,
        expires_at: 5,
        federates_with: vec![parsed("b.test")].into(),
        dns_names: vec!["web.test".to_owned()].into(),
        serves: vec!["reports".to_owned()].into(),
        attributes: [("tenant".into(), "acme".into())].into(),
        ..Entry::new(parsed("spiffe://a.test/web"), parsed("spiffe://a.test/node"), selectors)
    }
}

fn reads_back<T: PartialEq + Debug, E: Debug>(value: T, again: impl FnOnce(&T) -> Result<T, E>) -> Option<()> {
    assert_eq!(again(&value).unwrap(), value);
    Some(())
}

fn own_entry(data: &[u8]) -> Option<()> {
    let entry = Entry::try_from(v1::Entry::decode(data).ok()?).ok()?;
    entry.check(&OWN.domain).ok()?;
    reads_back(entry, |entry| v1::Entry::from(entry).try_into())
}

fn spire_entries(data: &[u8]) -> Option<()> {
    let entry = spire::new_entry(EntryPage::decode(data).ok()?.entries.pop()?).ok()?;
    entry.check(&OWN.domain).ok()?;
    // What SPIRE's API takes is stored in our own form.
    assert_eq!(Entry::try_from(v1::Entry::from(&entry)).unwrap(), entry);
    let sent = EntryPage::to_send([&entry], None, String::new()).encode_to_vec();
    reads_back(entry, |_| spire::new_entry(EntryPage::decode(&*sent).unwrap().entries.remove(0)))
}

fn spire_bundle(data: &[u8]) -> Option<()> {
    let bundle = spire::bundle(types::Bundle::decode(data).ok()?).ok()?;
    // One key that a reader refuses would cost it the whole bundle.
    bonafide_core::Bundle::from_json(bundle.to_json().as_bytes()).unwrap();
    reads_back(bundle, |bundle| v1::Bundle::from(bundle).try_into())
}

fn first_trust() -> v1::TrustUpdate {
    TrustSender::new(NOW.uptime).update(Arc::new(TRUST.clone()), NOW.uptime)
}

/// Applied on top of a first update. Passing the result on, as an agent does, changes nothing but ages.
fn trust_update(data: &[u8]) -> Option<()> {
    let update = v1::TrustUpdate::decode(data).ok()?;
    let mut receiver = TrustReceiver::new(NOW.uptime);
    receiver.apply(first_trust(), NOW.uptime).unwrap();
    let trust = receiver.apply(update, NOW.uptime).ok()?;
    trust.next_change(NOW);
    let passed_on = TrustSender::new(NOW.uptime).update(trust.clone(), NOW.uptime);
    let again = TrustReceiver::new(NOW.uptime).apply(passed_on, NOW.uptime).unwrap();
    for ((name, ours), (_, theirs)) in trust.domains().zip(again.domains()) {
        assert_eq!(bonafide_core::DomainTrust { confirmed: ours.confirmed, ..theirs.clone() }, *ours);
        assert_eq!(trust.freshness(name.as_str(), NOW), again.freshness(name.as_str(), NOW));
    }
    Some(())
}

fn first_policies() -> v1::PolicyUpdate {
    let hash = Some(v1::SecretHash { salt: vec![1; 16], rounds: 1, digest: vec![2; 32] });
    let secret = v1::migration::Secret { hash, principal: "spiffe://a.test/old".into(), ..Default::default() };
    let members = vec!["spiffe://a.test/web".into()];
    let migration = v1::Migration {
        stage: "dual".into(),
        form: "header:key".into(),
        groups: vec![v1::migration::Group { name: "all".into(), members, percent: 5, rolled_back: true }],
        secret: Some(secret.clone()),
        probe_secret: Some(secret),
        ..Default::default()
    };
    let text = |text: Option<&str>| Some(policy_update::Text { version: 1, text: text.map(String::from) });
    let (active, shadow) = (text(Some("permit")), text(Some("forbid")));
    v1::PolicyUpdate {
        audiences: vec![policy_update::Audience {
            name: "reports".into(),
            active,
            shadow,
            migrations: vec![migration],
        }],
    }
}

fn policies(data: &[u8]) -> Option<()> {
    let update = v1::PolicyUpdate::decode(data).ok()?;
    let mut receiver = PolicyReceiver::default();
    receiver.apply(Some(first_policies())).unwrap();
    let texts = receiver.apply(Some(update)).ok()?;
    reads_back(texts, |texts| PolicyReceiver::default().apply(PolicySender::default().update((**texts).clone())))
}

fn report() -> v1::CountsReport {
    v1::CountsReport {
        migration: "key".into(),
        counts: vec![v1::DecisionCounts { group: "all".into(), allowed: 3, ..Default::default() }],
        users: vec![v1::counts_report::User { name: "10.0.0.1".into(), calls: 1, age_ms: 2 }],
        ..Default::default()
    }
}

fn counts(data: &[u8]) -> Option<()> {
    let sent = v1::CountsReport::from(Report::try_from(v1::CountsReport::decode(data).ok()?).ok()?);
    reads_back(sent, |sent| Report::try_from(sent.clone()).map(Into::into))
}

fn broker_rules() -> Vec<Vec<u8>> {
    let pool = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a/providers/b";
    let clouds = [
        ("aws", "arn:aws:iam::123456789012:role/a", ""),
        ("gcp", "a@b.iam.gserviceaccount.com", pool),
        ("azure", "01234567-89ab-cdef-0123-456789abcdef", ""),
    ];
    let rule = |(cloud, role, audience): (&str, &str, &str)| v1::BrokerRule {
        name: "a".into(),
        ids: vec!["spiffe://a.test/web".into()],
        cloud: cloud.into(),
        role: role.into(),
        audience: audience.into(),
        purpose: "why".into(),
        ttl: 60,
        ..Default::default()
    };
    clouds.map(|cloud| rule(cloud).encode_to_vec()).into()
}

/// Its words go into command lines and clouds' policies unquoted.
fn broker_rule(data: &[u8]) -> Option<()> {
    let rule = v1::BrokerRule::from(&BrokerRule::try_from(v1::BrokerRule::decode(data).ok()?).ok()?);
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !br#""'`$\;&|<>(){}*?#"#.contains(&byte);
    assert!([&rule.role, &rule.audience, &rule.scope, &rule.subject].iter().all(|word| word.bytes().all(is_plain)));
    reads_back(rule, |rule| BrokerRule::try_from(rule.clone()).map(|again| (&again).into()))
}

fn scope() -> v1::RoleScope {
    let one = |text: &str| vec![text.to_owned()];
    v1::RoleScope {
        prefixes: one("spiffe://a.test/web"),
        parents: one("spiffe://a.test/node"),
        selectors: one("k8s:ns:a"),
        audiences: one("reports"),
        attributes: one("tenant=acme"),
        dns_names: one("Web.test"),
        federates_with: one("b.test"),
    }
}

/// A scope includes itself, and what it includes lies below its prefix.
fn role_scope(data: &[u8]) -> Option<()> {
    let read = Scope::try_from(v1::RoleScope::decode(data).ok()?).ok()?;
    let shown = v1::RoleScope::from(&read);
    assert!(read.includes(&read));
    let is_below = |prefix: &String| format!("{prefix}/").starts_with("spiffe://a.test/web/");
    assert!(!Scope::try_from(scope()).unwrap().includes(&read) || shown.prefixes.iter().all(is_below));
    reads_back(shown, |shown| Scope::try_from(shown.clone()).map(|again| (&again).into()))
}

//! Gauges for the trust and the policies that a daemon holds, under the same names in each role.

use std::sync::Arc;

use bonafide_core::{DomainTrust, Freshness, Now, Trust, key::Fingerprint};

use crate::observe::{Observer, Sample};

/// The most audiences whose policy's version one daemon shows. `policies` counts them all.
pub const MAX_AUDIENCES: usize = 200;
/// For each purpose. The server has at most two, but an administrator can add others' to the bundle.
const MAX_KEYS: usize = 16;

/// The sample for a key of the daemon's own domain. Its labels are the same at the server, which knows its version.
pub fn key_sample(purpose: &str, key: Fingerprint, value: f64) -> Sample {
    (vec![("purpose", purpose.to_owned()), ("key", key.to_string())], value)
}

/// Serves `ROLE_trust_*` for each domain of what `held` gives. The edges set the number of domains.
pub fn trust(observer: &Observer, role: &str, held: impl Fn() -> Option<(Arc<Trust>, Now)> + Clone + Send + 'static) {
    type Reading = fn(&DomainTrust, Now) -> Option<f64>;
    let readings: [(&str, &str, Reading); _] = [
        ("age_seconds", "Since the domain's origin confirmed its bundle and revocations", |domain, now| {
            Some(domain.confirmed.age(now)?.as_secs_f64())
        }),
        ("bound_seconds", "The age at which the domain's trust is stale", |domain, _| {
            Some(domain.bounds.revocation_bound.as_secs_f64())
        }),
        ("version", "The revision that last changed the domain's bundle, revocations or edge", |domain, _| {
            Some(domain.version as f64)
        }),
        ("bundle_sequence", "The sequence of the domain's bundle", |domain, _| Some(domain.bundle.sequence as f64)),
        ("revocations", "The domain's revocations that are held", |domain, _| Some(domain.revocations.len() as f64)),
        ("root_expiry_timestamp_seconds", "When the last of the domain's X.509 roots runs out", |domain, _| {
            Some(domain.bundle.anchors().map(|root| root.not_after()).max()? as f64)
        }),
    ];
    for (name, help, read) in readings {
        let held = held.clone();
        observer.gauges(&format!("{role}_trust_{name}"), help, move || {
            let Some((trust, now)) = held() else { return Vec::new() };
            let mut samples = Vec::new();
            for (name, domain) in trust.domains() {
                samples.extend(read(domain, now).map(|value| (vec![("trust_domain", name.to_string())], value)));
            }
            samples
        });
    }
    let for_keys = held.clone();
    observer.gauges(&format!("{role}_trust_key"), "1 for each of its own domain's keys that it holds", move || {
        let Some((trust, _)) = for_keys() else { return Vec::new() };
        let bundle = &trust.local.bundle;
        let x509 = bundle.x509_authorities.iter().rev().map(|one| key_sample("x509", one.fingerprint(), 1.0));
        let jwt = bundle.jwt_authorities.iter().rev().map(|one| key_sample("jwt", one.key.fingerprint(), 1.0));
        x509.take(MAX_KEYS).chain(jwt.take(MAX_KEYS)).collect()
    });
    observer.gauges(&format!("{role}_trust_state"), "1 for the state that the domain's trust is in", move || {
        let Some((trust, now)) = held() else { return Vec::new() };
        let mut samples = Vec::new();
        for (name, _) in trust.domains() {
            for state in [Freshness::Fresh, Freshness::Stale, Freshness::Expired] {
                let labels = vec![("trust_domain", name.to_string()), ("state", state.to_string())];
                samples.push((labels, f64::from(state == trust.freshness(name.as_str(), now))));
            }
        }
        samples
    });
}

/// The active policies of a daemon, as far as they are shown.
#[derive(Default)]
pub struct PolicyVersions {
    shown: Vec<Sample>,
    count: usize,
}

/// Takes audiences in order of name, each with its active version if it has one.
impl<'a> FromIterator<(&'a str, Option<u64>)> for PolicyVersions {
    fn from_iter<I: IntoIterator<Item = (&'a str, Option<u64>)>>(audiences: I) -> Self {
        let mut versions = Self::default();
        for (audience, version) in audiences {
            let Some(version) = version else { continue };
            versions.count += 1;
            if versions.count <= MAX_AUDIENCES {
                versions.shown.push((vec![("audience", audience.to_owned())], version as f64));
            }
        }
        versions
    }
}

/// Serves `ROLE_policies` and `ROLE_policy_version`.
pub fn policies(observer: &Observer, role: &str, held: impl Fn() -> PolicyVersions + Clone + Send + 'static) {
    let counted = held.clone();
    observer.gauge(&format!("{role}_policies"), "Audiences with an active policy", move || counted().count as f64);
    observer.gauges(&format!("{role}_policy_version"), "The audience's active version", move || held().shown);
}

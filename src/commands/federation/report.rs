//! Showing edges.

use bonafide_core::key::Fingerprint;
use bonafide_proto::v1::{self, EdgeStatus, edge_source::Profile};
use serde_json::{Value, json};

use crate::{
    commands::admin::{skew, span_ms},
    output::{fields, headed, moment},
};

/// An edge's lists as text, in the form that their flags take.
struct Parts {
    edge: v1::Edge,
    source: v1::EdgeSource,
    profile: &'static str,
    endpoint_id: String,
    limits: v1::EdgeLimits,
    grants: Vec<String>,
    allowed: Vec<String>,
    assigned: Vec<String>,
    roots: Vec<String>,
    jwt_keys: Vec<String>,
}

impl Parts {
    fn of(status: &EdgeStatus) -> Self {
        let (edge, bundle) = (status.edge.clone().unwrap_or_default(), status.bundle.clone().unwrap_or_default());
        let (source, limits) = (edge.source.clone().unwrap_or_default(), edge.limits.clone().unwrap_or_default());
        let (profile, endpoint_id) = match &source.profile {
            Some(Profile::HttpsSpiffe(id)) => ("https_spiffe", id.clone()),
            Some(Profile::HttpsWeb(_)) => ("https_web", String::new()),
            None => ("by_hand", String::new()),
        };
        Self {
            grants: limits.grants.iter().map(|grant| format!("{}:{}", grant.audience, grant.action)).collect(),
            allowed: limits.allowed_attributes.iter().map(|one| format!("{}={}", one.name, one.value)).collect(),
            assigned: limits
                .assigned_attributes
                .iter()
                .map(|one| format!("{},{}={}", one.prefix, one.name, one.value))
                .collect(),
            roots: bundle.roots.iter().map(|root| Fingerprint::of(&root.der).to_string()).collect(),
            jwt_keys: bundle.jwt_keys.iter().map(|key| Fingerprint::of(&key.spki).to_string()).collect(),
            edge,
            source,
            profile,
            endpoint_id,
            limits,
        }
    }
}

fn or_null(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

fn text<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

fn sequence(status: &EdgeStatus) -> Option<u64> {
    status.bundle.as_ref().map(|bundle| bundle.sequence)
}

pub fn to_json(status: &EdgeStatus) -> Value {
    let parts = Parts::of(status);
    json!({
        "trust_domain": parts.edge.trust_domain,
        "state": status.state,
        "age_ms": status.age_ms,
        "last_poll": status.last_poll_at.map(moment),
        "etag": or_null(&status.etag),
        "sequence": sequence(status),
        "statement_sequence": status.statement_sequence,
        "expires_at": status.expires_at.map(moment),
        "last_error": or_null(&status.last_error),
        "skew_ms": status.skew_ms,
        "version": status.version,
        "revocations": status.revocations,
        "url": or_null(&parts.source.url),
        "profile": parts.profile,
        "endpoint_id": or_null(&parts.endpoint_id),
        "continuity_key": or_null(&parts.source.pin),
        "roots": parts.roots,
        "jwt_keys": parts.jwt_keys,
        "allow": parts.limits.allow,
        "grants": parts.grants,
        "any_audience": parts.limits.any_audience,
        "allowed_attributes": parts.allowed,
        "assigned_attributes": parts.assigned,
        "revocation_bound": status.bounds.map(|bounds| span_ms(bounds.revocation_bound_ms)),
        "max_stale": status.bounds.map(|bounds| span_ms(bounds.max_stale_ms)),
        "max_svid_ttl": status.bounds.map(|bounds| span_ms(bounds.max_svid_ttl_ms)),
    })
}

/// Whether the partner's bundle has a root that its offer named. `None` until there is a bundle.
fn holds_root(status: &EdgeStatus, root: Fingerprint) -> Option<bool> {
    Some(status.bundle.as_ref()?.roots.iter().any(|held| Fingerprint::of(&held.der) == root))
}

pub fn to_json_with_offer(status: &EdgeStatus, offered_roots: &[Fingerprint]) -> Value {
    let mut json = to_json(status);
    if !offered_roots.is_empty() {
        let one = |root: &Fingerprint| json!({ "fingerprint": root, "in_bundle": holds_root(status, *root) });
        json["offered_roots"] = offered_roots.iter().map(one).collect();
    }
    json
}

pub fn to_table(edges: &[EdgeStatus]) -> String {
    let row = |status: &EdgeStatus| {
        [
            text(status.edge.as_ref(), |edge| edge.trust_domain.clone()),
            status.state.clone(),
            text(status.age_ms, span_ms),
            text(status.last_poll_at, moment),
            status.etag.clone(),
            text(sequence(status), |sequence| sequence.to_string()),
            text(status.expires_at, moment),
            skew(status.skew_ms),
            status.last_error.clone(),
        ]
        .map(|cell| if cell.is_empty() { "-".into() } else { cell })
    };
    let head = ["DOMAIN", "STATE", "AGE", "LAST POLL", "ETAG", "SEQUENCE", "EXPIRES", "SKEW", "LAST ERROR"];
    headed(head, edges.iter().map(row))
}

pub fn show(status: &EdgeStatus, offered_roots: &[Fingerprint]) -> String {
    let parts = Parts::of(status);
    let mut lines = vec![
        ("Trust domain", parts.edge.trust_domain),
        ("State", status.state.clone()),
        ("Endpoint", parts.source.url),
        ("Profile", parts.profile.into()),
        ("Endpoint ID", parts.endpoint_id),
        ("Continuity key", parts.source.pin),
    ];
    let any_audience = parts.limits.any_audience.then(|| "any audience, no action".into());
    let offered = |root: &Fingerprint| match holds_root(status, *root) {
        None => root.to_string(),
        Some(true) => format!("{root} (in its bundle)"),
        Some(false) => format!("{root} (not in its bundle: the offer is old, or was altered)"),
    };
    for (name, list) in [
        ("Offered root", offered_roots.iter().map(offered).collect()),
        ("Root", parts.roots),
        ("JWT key", parts.jwt_keys),
        ("Allow", parts.limits.allow),
        ("Grant", parts.grants.into_iter().chain(any_audience).collect()),
        ("Allow attribute", parts.allowed),
        ("Assign attribute", parts.assigned),
    ] {
        lines.extend(list.into_iter().map(|item| (name, item)));
    }
    let bounds = |bounds: v1::Bounds| {
        let [stale, expired, ttl] =
            [bounds.revocation_bound_ms, bounds.max_stale_ms, bounds.max_svid_ttl_ms].map(span_ms);
        format!("stale after {stale}, expired after {expired}, SVIDs up to {ttl}")
    };
    lines.extend([
        ("Bounds", text(status.bounds, bounds)),
        ("Age", text(status.age_ms, span_ms)),
        ("Expires", text(status.expires_at, moment)),
        ("Last poll", text(status.last_poll_at, moment)),
        ("ETag", status.etag.clone()),
        ("Sequence", text(sequence(status), |sequence| sequence.to_string())),
        ("Revocations", text(status.statement_sequence, |_| status.revocations.to_string())),
        ("Clock skew", skew(status.skew_ms)),
        ("Last error", status.last_error.clone()),
    ]);
    fields(lines)
}

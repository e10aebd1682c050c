//! A record's detail for people to read. Most are JSON or text already; the rest are stored records.

use bonafide_core::{Bundle, Entry};
use bonafide_proto::v1;
use prost::Message;
use serde_json::{Value, json};

use crate::state::{Partner, Record, Stored};

fn entry(entry: v1::Entry) -> Value {
    json!({
        "entry_id": entry.id, "parent": entry.parent, "selectors": entry.selectors, "admin": entry.admin,
        "downstream": entry.downstream, "federates_with": entry.federates_with, "audiences": entry.audiences,
        "serves": entry.serves, "attributes": entry.attributes, "dns_names": entry.dns_names, "hint": entry.hint,
        "priority": entry.priority, "x509_ttl": entry.x509_ttl, "jwt_ttl": entry.jwt_ttl,
        "expires_at": entry.expires_at, "disable_x509": entry.disable_x509, "disable_jwt": entry.disable_jwt,
        "unique_jwt": entry.unique_jwt, "no_prefetch": entry.disable_prefetch, "store_svid": entry.store_svid,
    })
}

fn edge(edge: v1::Edge) -> Value {
    let (source, limits) = (edge.source.unwrap_or_default(), edge.limits.unwrap_or_default());
    let attributes = |all: &[v1::edge_limits::Attribute]| -> Value {
        all.iter().map(|one| json!({ "name": one.name, "value": one.value, "prefix": one.prefix })).collect()
    };
    let grants: Value = limits.grants.iter().map(|one| format!("{}:{}", one.audience, one.action)).collect();
    json!({
        "url": source.url, "continuity_key": source.pin, "allow": limits.allow, "grants": grants,
        "any_audience": limits.any_audience, "allowed_attributes": attributes(&limits.allowed_attributes),
        "assigned_attributes": attributes(&limits.assigned_attributes), "expires_at": edge.expires_at,
        "revocation_bound_ms": edge.revocation_bound_ms, "max_stale_ms": edge.max_stale_ms,
        "max_svid_ttl_ms": edge.max_svid_ttl_ms,
    })
}

fn bundle(bundle: &Bundle) -> Value {
    json!({ "sequence": bundle.sequence, "keys": bundle.fingerprints().collect::<Vec<_>>() })
}

fn decode<T: Stored>(detail: &[u8]) -> Option<std::sync::Arc<T>> {
    T::from_record(&Record::decode(T::KIND, "", detail).ok()?).cloned()
}

fn stored(action: &str, detail: &[u8]) -> Option<Value> {
    Some(match action {
        "entry.create" | "entry.update" => entry((&*decode::<Entry>(detail)?).into()),
        "domain.create" | "bundle.update" | "bundle.append" => bundle(&*decode::<Bundle>(detail)?),
        "federated_bundle.set" => bundle(&decode::<Partner>(detail)?.bundle),
        _ if action.starts_with("edge.") => edge(v1::Edge::decode(detail).ok()?),
        _ => return None,
    })
}

pub fn text(action: &str, detail: &[u8]) -> String {
    let is_stored = !detail.is_empty() && !detail.starts_with(b"{");
    match (is_stored.then(|| stored(action, detail)).flatten(), str::from_utf8(detail)) {
        (Some(value), _) => value.to_string(),
        (None, Ok(text)) if !text.contains(char::is_control) => text.into(),
        (None, _) => hex::encode(detail),
    }
}

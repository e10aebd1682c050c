//! Entries in the two JSON forms of `spire-server`: what `entry create -data` reads, and what `entry show` prints.

use std::{collections::BTreeMap, path::Path};

use anyhow::Context;
use bonafide_proto::{spire::types, v1::import_report::Remark};
use bonafide_runtime::files;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

const MAX_FILE_MIB: u64 = 512;

#[derive(Deserialize)]
struct File {
    #[serde(alias = "Entries")]
    entries: Vec<Item>,
}

/// Read as the file is, so that one bad entry costs no other, and no tree of the whole file is built.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct Item {
    entry: Result<types::Entry, String>,
    unknown_fields: Vec<String>,
}

/// Go's reader ignores the case of names, and takes `null` for an absent field.
struct Fields(Map<String, Value>);

impl Fields {
    fn of(value: Value) -> Result<Self, String> {
        let Value::Object(members) = value else { return Err("it is not an object".into()) };
        let members = members.into_iter().filter(|(_, value)| !value.is_null());
        Ok(Self(members.map(|(name, value)| (name.to_lowercase(), value)).collect()))
    }

    fn take<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, String> {
        let read = |value| serde_json::from_value(value).map_err(|error| format!("{name}: {error}"));
        self.0.remove(name).map_or_else(|| Ok(T::default()), read)
    }

    /// `entry show` prints 64-bit numbers as strings.
    fn number(&mut self, name: &str) -> Result<i64, String> {
        match self.take(name)? {
            Value::Null => Some(0),
            Value::String(text) => text.parse().ok(),
            other => other.as_i64(),
        }
        .ok_or_else(|| format!("{name}: it is not a whole number"))
    }

    fn id(&mut self, name: &str) -> Result<types::Spiffeid, String> {
        match self.take(name)? {
            Value::String(text) => {
                let rest =
                    text.strip_prefix("spiffe://").ok_or_else(|| format!("{name}: it must start with spiffe://"))?;
                let (trust_domain, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                Ok(types::Spiffeid { trust_domain: trust_domain.into(), path: path.into() })
            }
            other => {
                let mut parts = Self::of(other).map_err(|_| format!("{name}: it is missing, or no SPIFFE ID"))?;
                Ok(types::Spiffeid { trust_domain: parts.take("trust_domain")?, path: parts.take("path")? })
            }
        }
    }

    fn entry(&mut self) -> Result<types::Entry, String> {
        let selector = |value| {
            let mut parts = Self::of(value).map_err(|why| format!("a selector: {why}"))?;
            Ok(types::Selector { r#type: parts.take("type")?, value: parts.take("value")? })
        };
        let mut additional = Self(self.take("additional_attributes")?);
        Ok(types::Entry {
            id: self.take::<String>("entry_id")?.max(self.take("id")?),
            spiffe_id: Some(self.id("spiffe_id")?),
            parent_id: Some(self.id("parent_id")?),
            selectors: self.take::<Vec<_>>("selectors")?.into_iter().map(selector).collect::<Result<_, String>>()?,
            x509_svid_ttl: self.take("x509_svid_ttl")?,
            jwt_svid_ttl: self.take("jwt_svid_ttl")?,
            federates_with: self.take("federates_with")?,
            admin: self.take("admin")?,
            downstream: self.take("downstream")?,
            expires_at: Some(self.number("entryexpiry")?).filter(|at| *at != 0).unwrap_or(self.number("expires_at")?),
            dns_names: self.take("dns_names")?,
            revision_number: self.number("revision_number")?,
            store_svid: self.take("store_svid")?,
            hint: self.take("hint")?,
            created_at: self.number("created_at")?,
            additional_attributes: Some(types::entry::AdditionalAttributes {
                disable_x509_svid_prefetch: additional.take("disable_x509_svid_prefetch")?,
                jwt_svid_include_jti: additional.take("jwt_svid_include_jti")?,
            }),
        })
    }
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        let read = Fields::of(value).and_then(|mut fields| Ok((fields.entry()?, fields.0)));
        match read {
            Ok((entry, rest)) => {
                Self { entry: Ok(entry), unknown_fields: rest.into_iter().map(|(name, _)| name).collect() }
            }
            Err(why) => Self { entry: Err(why), unknown_fields: Vec::new() },
        }
    }
}

/// Gives `each` the entries that can be read, and returns what is left behind.
pub fn read(path: &Path, mut each: impl FnMut(types::Entry)) -> anyhow::Result<Vec<Remark>> {
    let text = files::read_long_text(path, MAX_FILE_MIB)?;
    let file: File = serde_json::from_str(&text)
        .with_context(|| format!("{} is not a list of SPIRE's entries in JSON", path.display()))?;
    let (mut unread, mut unknown) = (Vec::new(), BTreeMap::<String, usize>::new());
    for (Item { entry, unknown_fields }, number) in file.entries.into_iter().zip(1u64..) {
        match entry {
            Ok(entry) => each(entry),
            Err(reason) => unread.push(Remark { kind: "entry".into(), subject: format!("number {number}"), reason }),
        }
        unknown_fields.into_iter().for_each(|name| *unknown.entry(name).or_default() += 1);
    }
    unread.extend(unknown.into_iter().map(|(subject, count)| Remark {
        kind: "field".into(),
        subject,
        reason: format!("{count} entries have it, and it is not one of SPIRE's"),
    }));
    Ok(unread)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn created() -> Value {
        json!({
            "entry_id": "a", "Spiffe_ID": "spiffe://a.test/web", "parent_id": "spiffe://a.test/node", "entryExpiry": 7,
            "selectors": [{ "type": "unix", "value": "uid:1" }], "dns_names": null, "x509_svid_ttl": 60,
        })
    }

    #[test]
    fn both_forms_give_the_same_entry() {
        let id = |path| json!({ "trust_domain": "a.test", "path": path });
        let shown = json!({
            "id": "a", "spiffe_id": id("/web"), "parent_id": id("/node"), "expires_at": "7", "revision_number": "0",
            "selectors": [{ "type": "unix", "value": "uid:1" }], "dns_names": [], "x509_svid_ttl": 60,
        });
        let [created, shown] = [created(), shown].map(Item::from);
        assert_eq!(created.entry.clone().map(|entry| (entry.expires_at, entry.x509_svid_ttl)), Ok((7, 60)));
        assert_eq!((created.entry, created.unknown_fields), (shown.entry, shown.unknown_fields));
    }

    #[test]
    fn a_field_of_the_wrong_type_is_named() {
        let (mut rng, wrong) = (fastrand::Rng::with_seed(5), [json!(1.5), json!([[true]]), json!(u64::MAX)]);
        let names: Vec<_> = created().as_object().unwrap().keys().cloned().collect();
        for _ in 0..200 {
            let (mut entry, name) = (created(), rng.choice(&names).unwrap());
            entry[name] = rng.choice(&wrong).unwrap().clone();
            let why = Item::from(entry).entry.unwrap_err();
            assert!(why.contains(name.to_lowercase().trim_end_matches('s')), "{name}: {why}");
        }
    }
}

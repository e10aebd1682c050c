//! The limits of a role. What a scope does not list, it does not allow.

use bonafide_core::{
    Entry, IdPrefix, Selector, SpiffeId, TrustDomain, attributes,
    entry::{MAX_ENTRY_BYTES, MAX_LIST_ITEMS, check_audience, check_dns_name},
};
use bonafide_proto::{
    convert::{Invalid, parse_all, strings},
    v1,
};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::federation::EdgeRecord;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    prefixes: Vec<IdPrefix>,
    parents: Vec<IdPrefix>,
    /// Each entry must have all of them.
    selectors: Vec<Selector>,
    audiences: Vec<String>,
    attributes: Vec<(String, String)>,
    /// In lower case. Each stands for the names below it too.
    dns_names: Vec<String>,
    federates_with: Vec<TrustDomain>,
}

/// `Err` names what lies outside.
pub type Fit = Result<(), String>;

pub fn fits(holds: bool, what: impl FnOnce() -> String) -> Fit {
    if holds { Ok(()) } else { Err(what()) }
}

impl Scope {
    pub fn has_id(&self, id: &SpiffeId) -> bool {
        self.prefixes.iter().any(|prefix| prefix.covers(id))
    }

    pub fn has_parent(&self, id: &SpiffeId) -> bool {
        self.parents.iter().any(|prefix| prefix.covers(id))
    }

    pub fn has_audience(&self, audience: &str) -> bool {
        self.audiences.iter().any(|own| own == audience)
    }

    pub fn names_domain(&self, domain: &TrustDomain) -> bool {
        self.federates_with.contains(domain) || self.prefixes.iter().any(|prefix| prefix.as_id().is_in(domain))
    }

    pub fn id(&self, id: &SpiffeId) -> Fit {
        fits(self.has_id(id), || format!("the ID {id}"))
    }

    pub fn audience(&self, audience: &str) -> Fit {
        fits(self.has_audience(audience), || format!("the audience {audience}"))
    }

    fn attribute(&self, name: &str, value: &str) -> Fit {
        let is_listed = self.attributes.iter().any(|own| own.0 == name && own.1 == value);
        fits(is_listed, || format!("the attribute {name}={value}"))
    }

    fn dns_name(&self, name: &str) -> Fit {
        let name = name.to_ascii_lowercase();
        let is_below = |own: &String| name.strip_suffix(own).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        fits(self.dns_names.iter().any(is_below), || format!("the DNS name {name}"))
    }

    /// For an invite or a minted SVID. Either puts the ID on a machine of the caller's choice, so a limit on parents
    /// would mean nothing unless the ID is among them.
    pub fn id_anywhere(&self, id: &SpiffeId, dns_names: &[String]) -> Fit {
        self.id(id)?;
        fits(self.has_parent(id), || format!("{id} as a parent, which an invite or a minted SVID needs"))?;
        dns_names.iter().try_for_each(|name| self.dns_name(name))
    }

    /// A template's placeholders can't match a prefix, so only its fixed start counts.
    pub fn entry(&self, entry: &Entry) -> Fit {
        self.id(&entry.spiffe_id)?;
        fits(self.has_parent(&entry.parent), || format!("the parent {}", entry.parent))?;
        for selector in &self.selectors {
            fits(entry.selectors.contains(selector), || format!("an entry without the selector {selector}"))?;
        }
        self.extras(entry)
    }

    /// What an entry confers beside its ID.
    pub fn extras(&self, entry: &Entry) -> Fit {
        entry.serves.iter().try_for_each(|audience| self.audience(audience))?;
        entry.attributes.iter().try_for_each(|(name, value)| self.attribute(name, value))?;
        entry.dns_names.iter().try_for_each(|name| self.dns_name(name))?;
        let federation = |domain| fits(self.federates_with.contains(domain), || format!("federating with {domain}"));
        entry.federates_with.iter().try_for_each(federation)
    }

    /// Stock SDKs get an edge's bundle without its prefixes, so only the whole domain will do.
    pub fn edge(&self, EdgeRecord { domain, limits, .. }: &EdgeRecord) -> Fit {
        fits(self.has_id(&domain.id()), || format!("the whole domain {domain}"))?;
        fits(!limits.any_audience, || "an edge for any audience".into())?;
        limits.grants.iter().try_for_each(|grant| self.audience(&grant.audience))?;
        limits.allowed_attributes.iter().try_for_each(|(name, value)| self.attribute(name, value))?;
        limits.assigned_attributes.iter().try_for_each(|one| self.attribute(&one.name, &one.value))
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.prefixes.iter().all(|prefix| self.has_id(prefix.as_id()))
            && other.parents.iter().all(|prefix| self.has_parent(prefix.as_id()))
            && self.selectors.iter().all(|selector| other.selectors.contains(selector))
            && other.audiences.iter().all(|audience| self.has_audience(audience))
            && other.attributes.iter().all(|pair| self.attributes.contains(pair))
            && other.dns_names.iter().all(|name| self.dns_name(name).is_ok())
            && other.federates_with.iter().all(|domain| self.federates_with.contains(domain))
    }
}

fn attribute(text: &str) -> Result<(String, String), Invalid> {
    let (name, value) = text.split_once('=').ok_or_else(|| Invalid::new("attribute", "it reads NAME=VALUE"))?;
    attributes::check_pair(name, value).map_err(|error| Invalid::new("attribute", error))?;
    Ok((name.into(), value.into()))
}

impl TryFrom<v1::RoleScope> for Scope {
    type Error = Invalid;

    fn try_from(scope: v1::RoleScope) -> Result<Self, Invalid> {
        let bytes = scope.encoded_len();
        let v1::RoleScope { prefixes, parents, selectors, audiences, attributes, dns_names, federates_with } = scope;
        let lists = [&prefixes, &parents, &selectors, &audiences, &attributes, &dns_names, &federates_with];
        if bytes > MAX_ENTRY_BYTES || lists.iter().any(|list| list.len() > MAX_LIST_ITEMS) {
            let why = format!("it has at most {MAX_LIST_ITEMS} items of a kind, and {MAX_ENTRY_BYTES} bytes in all");
            return Err(Invalid::new("scope", why));
        }
        if prefixes.is_empty() {
            return Err(Invalid::new("scope", "it needs an ID prefix; spiffe://DOMAIN covers a whole domain"));
        }
        audiences.iter().try_for_each(|one| check_audience(one)).map_err(|error| Invalid::new("scope", error))?;
        dns_names.iter().try_for_each(|one| check_dns_name(one)).map_err(|error| Invalid::new("scope", error))?;
        Ok(Self {
            prefixes: parse_all("ID prefix", &prefixes)?,
            parents: parse_all("parent", if parents.is_empty() { &prefixes } else { &parents })?,
            selectors: parse_all("selector", &selectors)?,
            audiences,
            attributes: attributes.iter().map(|one| attribute(one)).collect::<Result<_, _>>()?,
            dns_names: dns_names.iter().map(|name| name.to_ascii_lowercase()).collect(),
            federates_with: parse_all("trust domain", &federates_with)?,
        })
    }
}

impl From<&Scope> for v1::RoleScope {
    fn from(scope: &Scope) -> Self {
        Self {
            prefixes: strings(&scope.prefixes),
            parents: strings(&scope.parents),
            selectors: strings(&scope.selectors),
            audiences: scope.audiences.clone(),
            attributes: scope.attributes.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            dns_names: scope.dns_names.clone(),
            federates_with: strings(&scope.federates_with),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDS: [&str; 4] = ["spiffe://a.test/a", "spiffe://a.test/a/b", "spiffe://a.test/ab", "spiffe://a.test"];
    const NAMES: [&str; 3] = ["a.test", "x.a.test", "xa.test"];

    fn some(rng: &mut fastrand::Rng, of: &[&str]) -> Vec<String> {
        of.iter().filter(|_| rng.bool()).map(ToString::to_string).collect()
    }

    fn random_scope(rng: &mut fastrand::Rng) -> Option<Scope> {
        let scope = v1::RoleScope {
            prefixes: some(rng, &IDS),
            parents: some(rng, &IDS),
            selectors: some(rng, &["a:1"]),
            audiences: some(rng, &["api"]),
            attributes: some(rng, &["tenant=a"]),
            dns_names: some(rng, &NAMES),
            federates_with: some(rng, &["b.test"]),
        };
        scope.try_into().ok()
    }

    fn random_entry(rng: &mut fastrand::Rng) -> Entry {
        let [id, parent] = [(); 2].map(|()| IDS[rng.usize(..3)].parse().unwrap());
        let selectors: Vec<Selector> = parse_all("selector", &some(rng, &["a:1", "a:2"])).unwrap();
        let mut entry = Entry::new(id, parent, selectors);
        match rng.u8(..5) {
            0 => entry.serves = vec!["api".to_owned()].into(),
            1 => _ = entry.attributes.insert("tenant".into(), "a".into()),
            2 => entry.dns_names = some(rng, &NAMES).into(),
            3 => entry.federates_with = vec!["b.test".parse::<TrustDomain>().unwrap()].into(),
            _ => {}
        }
        entry
    }

    #[test]
    fn a_scope_allows_every_entry_that_a_scope_within_it_allows() {
        let (mut rng, mut compared) = (fastrand::Rng::with_seed(12), 0);
        let entries: Vec<_> = (0..200).map(|_| random_entry(&mut rng)).collect();
        for _ in 0..3000 {
            let (Some(wide), Some(narrow)) = (random_scope(&mut rng), random_scope(&mut rng)) else { continue };
            assert!(wide.includes(&wide));
            for entry in entries.iter().filter(|entry| wide.includes(&narrow) && narrow.entry(entry).is_ok()) {
                assert_eq!(wide.entry(entry), Ok(()), "{wide:?} {narrow:?}");
                compared += 1;
            }
        }
        assert!(compared > 1000, "{compared}");
    }
}

//! Revocation records in memory, and the lists that `Trust` carries for each domain.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Bound,
    sync::Arc,
};

use bonafide_core::{Revocation, Revocations, Target, TrustDomain, key::Fingerprint};

use super::RevocationRecord;

/// The most that one domain's revocations may [`weight`] together, so that a statement can hold them all.
pub const MAX_WEIGHT: usize = 40 << 20;

/// An upper bound on a revocation's size in a statement.
pub fn weight(revocation: &Revocation) -> usize {
    match &revocation.target {
        Target::Id(id) | Target::Block(id) => 64 + id.as_str().len(),
        Target::Node(_) | Target::Credential(_) => 128,
    }
}

/// Sorts by domain, and then oldest first.
pub fn key_of(record: &RevocationRecord) -> Arc<str> {
    key(&record.domain, record.revocation.revision, &record.revocation.target).into()
}

fn key(domain: &TrustDomain, revision: u64, target: &Target) -> String {
    let target = Fingerprint::of(&serde_json::to_vec(target).unwrap_or_default());
    format!("{}/{target:.32}", key_before(domain, revision))
}

/// Sorts just before the keys of `revision`.
pub fn key_before(domain: &TrustDomain, revision: u64) -> String {
    format!("{domain}/{revision:016x}")
}

fn is_carried(record: &RevocationRecord) -> bool {
    record.own.as_ref().is_none_or(|own| own.carried)
}

fn is_blocking(record: &RevocationRecord) -> bool {
    record.own.as_ref().is_some_and(|own| own.blocking)
}

#[derive(Default)]
pub struct RevocationIndex {
    records: BTreeMap<Arc<str>, Arc<RevocationRecord>>,
    /// With the revisions of the records that block each.
    blocks: HashMap<Target, Vec<u64>>,
    carried: HashMap<TrustDomain, Carried>,
    /// Domains whose list lost an item, and is built again by [`Self::settle`].
    shrunk: HashSet<TrustDomain>,
}

#[derive(Default)]
struct Carried {
    list: Arc<Revocations>,
    weight: usize,
}

impl Carried {
    fn add(&mut self, revocation: &Revocation) {
        self.weight += weight(revocation);
        Arc::make_mut(&mut self.list).extend([revocation.clone()]);
    }
}

impl RevocationIndex {
    /// Returns the target whose block this may have begun or ended.
    pub fn set(&mut self, key: Arc<str>, new: Option<Arc<RevocationRecord>>) -> Option<Target> {
        let old = match &new {
            Some(record) => self.records.insert(key, record.clone()),
            None => self.records.remove(&key),
        };
        let (was, is) = (old.as_deref(), new.as_deref());
        let record = is.or(was)?;
        match (was.is_some_and(is_carried), is.is_some_and(is_carried)) {
            (false, true) => self.carried.entry(record.domain.clone()).or_default().add(&record.revocation),
            (true, false) => _ = self.shrunk.insert(record.domain.clone()),
            _ => {}
        }
        let (was_blocking, is_blocking) = (was.is_some_and(is_blocking), is.is_some_and(is_blocking));
        if was_blocking == is_blocking {
            return None;
        }
        let target = &record.revocation.target;
        let (revision, mut revisions) = (record.revocation.revision, self.blocks.remove(target).unwrap_or_default());
        revisions.retain(|held| *held != revision);
        revisions.extend(is_blocking.then_some(revision));
        self.blocks.extend((!revisions.is_empty()).then(|| (target.clone(), revisions)));
        Some(target.clone())
    }

    /// Call after a run of [`Self::set`].
    pub fn settle(&mut self) {
        for domain in std::mem::take(&mut self.shrunk) {
            let mut carried = Carried::default();
            self.of(&domain, "")
                .filter(|(_, record)| is_carried(record))
                .for_each(|(_, one)| carried.add(&one.revocation));
            self.carried.insert(domain, carried);
        }
        self.carried.retain(|_, carried| carried.weight > 0);
    }

    pub fn get(&self, key: &str) -> Option<&Arc<RevocationRecord>> {
        self.records.get(key)
    }

    /// One domain's records with their keys, oldest first, from just after the key `start_after`.
    pub fn of<'a>(
        &'a self,
        domain: &TrustDomain,
        start_after: &str,
    ) -> impl DoubleEndedIterator<Item = (&'a Arc<str>, &'a Arc<RevocationRecord>)> + use<'a> {
        // '0' is the character after '/'.
        let (first, end) = (format!("{domain}/"), format!("{domain}0"));
        let start = if start_after.starts_with(&first) { start_after } else { &first };
        self.records.range::<str, _>((Bound::Excluded(start), Bound::Excluded(end.as_str())))
    }

    /// The same, newest first, from just before the key `start_before`.
    pub fn before<'a>(
        &'a self,
        domain: &TrustDomain,
        start_before: &str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Arc<RevocationRecord>)> + use<'a> {
        let (first, end) = (format!("{domain}/"), format!("{domain}0"));
        let end = if start_before.starts_with(&first) { start_before } else { &end };
        self.records.range::<str, _>((Bound::Included(first.as_str()), Bound::Excluded(end))).rev()
    }

    /// Whether a revocation of ours stays in force for the target until it is lifted.
    pub fn blocks(&self, target: &Target) -> bool {
        !self.blocks.is_empty() && self.blocks.contains_key(target)
    }

    /// The records of `own`, our domain, that make [`Self::blocks`] true.
    pub fn blocking(&self, own: &TrustDomain, target: &Target) -> Vec<&Arc<RevocationRecord>> {
        self.blocks.get(target).into_iter().flatten().filter_map(|at| self.get(&key(own, *at, target))).collect()
    }

    pub fn latest_carried(&self, domain: &TrustDomain, target: &Target) -> Option<&Arc<RevocationRecord>> {
        self.get(&key(domain, self.carried.get(domain)?.list.revision_of(target)?, target))
    }

    pub fn carried(&self, domain: &TrustDomain) -> Arc<Revocations> {
        self.carried.get(domain).map(|carried| carried.list.clone()).unwrap_or_default()
    }

    pub fn carried_weight(&self, domain: &TrustDomain) -> usize {
        self.carried.get(domain).map_or(0, |carried| carried.weight)
    }
}

//! Entries in memory, indexed for every question that is asked of them.
//!
//! There may be millions. An index therefore holds little more than a pointer, and entries share the text of their IDs.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::{BuildHasher, Hash, Hasher, RandomState},
    ops::Bound,
    sync::Arc,
};

use bonafide_core::{Entry, Selector, SpiffeId, entry::Position};

/// No two entries agree on all three.
pub type Likeness = (SpiffeId, SpiffeId, Arc<[Selector]>);

pub fn likeness(entry: &Entry) -> Likeness {
    (entry.spiffe_id.clone(), entry.parent.clone(), entry.selectors.clone())
}

struct ById(Arc<Entry>);

impl Borrow<str> for ById {
    fn borrow(&self) -> &str {
        &self.0.id
    }
}

impl Hash for ById {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.id.hash(hasher);
    }
}

impl PartialEq for ById {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for ById {}

struct ByPosition(Arc<Entry>);

impl Borrow<Position> for ByPosition {
    fn borrow(&self) -> &Position {
        &self.0.position
    }
}

impl Ord for ByPosition {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.position.cmp(&other.0.position)
    }
}

impl PartialOrd for ByPosition {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByPosition {
    fn eq(&self, other: &Self) -> bool {
        self.0.position == other.0.position
    }
}

impl Eq for ByPosition {}

type InOrder = BTreeSet<ByPosition>;

/// Hashes of an entry's SPIFFE ID, parent, selectors and own ID. The last keeps two apart that are alike for a moment,
/// while catching up. Entries that only hash alike are told apart by whoever reads a range.
type Name = (u32, u32, u32, u32);

#[derive(Default)]
pub struct Entries {
    by_id: HashSet<ById>,
    in_order: InOrder,
    by_name: BTreeMap<Name, Arc<Entry>>,
    hasher: RandomState,
    by_parent: HashMap<SpiffeId, InOrder>,
    /// Node aliases, each under its first selector.
    aliases: HashMap<Selector, InOrder>,
    by_expiry: BTreeSet<(i64, Arc<str>)>,
    admins: InOrder,
    templates: InOrder,
    by_served: HashMap<String, InOrder>,
    /// How many entries set each X.509 lifetime, and each JWT lifetime.
    lifetimes: [BTreeMap<u32, usize>; 2],
}

fn remove_from<K: Eq + Hash>(index: &mut HashMap<K, InOrder>, key: &K, entry: &Entry) {
    if index.get_mut(key).is_some_and(|entries| entries.remove(&entry.position) && entries.is_empty()) {
        index.remove(key);
    }
}

fn after(entries: &InOrder, position: Option<Position>) -> impl Iterator<Item = &Arc<Entry>> {
    let start = position.map_or(Bound::Unbounded, Bound::Excluded);
    entries.range::<Position, _>((start, Bound::Unbounded)).map(|entry| &entry.0)
}

impl Entries {
    fn hash(&self, value: impl Hash) -> u32 {
        self.hasher.hash_one(value) as u32
    }

    fn name(&self, entry: &Entry) -> Name {
        (self.hash(&entry.spiffe_id), self.hash(&entry.parent), self.hash(&entry.selectors), self.hash(&entry.id))
    }

    /// Several times faster than inserting each, which is mostly waiting for memory. No two may have the same ID.
    pub fn of(mut all: Vec<Arc<Entry>>) -> std::io::Result<Self> {
        let mut entries = Self::default();
        all.sort_by_cached_key(|entry| entry.position);
        let (mut by_name, mut by_id, mut by_parent) = (BTreeMap::new(), HashSet::new(), HashMap::<_, Vec<_>>::new());
        let by_parent = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || {
                by_name = all.iter().map(|entry| (entries.name(entry), entry.clone())).collect();
                by_id = all.iter().cloned().map(ById).collect();
            })?;
            for entry in &all {
                by_parent.entry(entry.parent.clone()).or_default().push(ByPosition(entry.clone()));
            }
            let by_parent = by_parent.into_iter().map(|(parent, children)| (parent, children.into_iter().collect()));
            std::io::Result::Ok(by_parent.collect())
        })?;
        (entries.by_parent, entries.by_name, entries.by_id) = (by_parent, by_name, by_id);
        all.iter().for_each(|entry| entries.index_rare_kinds(entry));
        entries.in_order = all.into_iter().map(ByPosition).collect();
        Ok(entries)
    }

    pub fn insert(&mut self, mut entry: Arc<Entry>) {
        let spiffe_id = self.naming(&entry.spiffe_id, None).next().map(|held| held.spiffe_id.clone());
        let parent =
            self.parent(&entry.parent).filter(|held| !std::ptr::eq(held.as_str(), entry.parent.as_str())).cloned();
        if spiffe_id.is_some() || parent.is_some() {
            let entry = Arc::make_mut(&mut entry);
            spiffe_id.into_iter().for_each(|held| entry.spiffe_id = held);
            parent.into_iter().for_each(|held| entry.parent = held);
        }
        self.in_order.replace(ByPosition(entry.clone()));
        self.by_name.insert(self.name(&entry), entry.clone());
        self.by_parent.entry(entry.parent.clone()).or_default().replace(ByPosition(entry.clone()));
        self.index_rare_kinds(&entry);
        self.by_id.replace(ById(entry));
    }

    fn index_rare_kinds(&mut self, entry: &Arc<Entry>) {
        if let Some(first) = entry.selectors.first().filter(|_| entry.is_node_alias()) {
            self.aliases.entry(first.clone()).or_default().replace(ByPosition(entry.clone()));
        }
        if entry.admin {
            self.admins.replace(ByPosition(entry.clone()));
        }
        if entry.expires_at != 0 {
            self.by_expiry.insert((entry.expires_at, entry.id.clone()));
        }
        if entry.is_template() {
            self.templates.replace(ByPosition(entry.clone()));
        }
        for audience in entry.serves.iter() {
            self.by_served.entry(audience.clone()).or_default().replace(ByPosition(entry.clone()));
        }
        for (counts, ttl) in self.lifetimes_of(entry) {
            *counts.entry(ttl).or_default() += 1;
        }
    }

    fn lifetimes_of(&mut self, entry: &Entry) -> impl Iterator<Item = (&mut BTreeMap<u32, usize>, u32)> {
        self.lifetimes.iter_mut().zip([entry.x509_ttl, entry.jwt_ttl]).filter(|(_, ttl)| *ttl != 0)
    }

    pub fn remove(&mut self, id: &str) {
        let Some(ById(entry)) = self.by_id.take(id) else { return };
        self.in_order.remove(&entry.position);
        self.admins.remove(&entry.position);
        self.by_name.remove(&self.name(&entry));
        remove_from(&mut self.by_parent, &entry.parent, &entry);
        if let Some(first) = entry.selectors.first().filter(|_| entry.is_node_alias()) {
            remove_from(&mut self.aliases, first, &entry);
        }
        self.by_expiry.remove(&(entry.expires_at, entry.id.clone()));
        self.templates.remove(&entry.position);
        entry.serves.iter().for_each(|audience| remove_from(&mut self.by_served, audience, &entry));
        for (counts, ttl) in self.lifetimes_of(&entry) {
            let others = counts.remove(&ttl).filter(|count| *count > 1);
            counts.extend(others.map(|count| (ttl, count - 1)));
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: &str) -> Option<&Arc<Entry>> {
        self.by_id.get(id).map(|entry| &entry.0)
    }

    pub fn similar(&self, (spiffe_id, parent, selectors): &Likeness) -> Option<&Arc<Entry>> {
        let (a, b, c) = (self.hash(spiffe_id), self.hash(parent), self.hash(selectors));
        let mut alike = self.by_name.range((a, b, c, 0)..=(a, b, c, u32::MAX)).map(|(_, entry)| entry);
        alike.find(|entry| (&entry.spiffe_id, &entry.parent, &entry.selectors) == (spiffe_id, parent, selectors))
    }

    /// Oldest first.
    pub fn all(&self, start_after: Option<Position>) -> impl Iterator<Item = &Arc<Entry>> {
        after(&self.in_order, start_after)
    }

    /// Oldest first.
    pub fn children(&self, parent: &SpiffeId, start_after: Option<Position>) -> impl Iterator<Item = &Arc<Entry>> {
        self.by_parent.get(parent).into_iter().flat_map(move |entries| after(entries, start_after))
    }

    pub fn admins(&self) -> impl Iterator<Item = &Arc<Entry>> {
        after(&self.admins, None)
    }

    pub fn templates(&self) -> impl Iterator<Item = &Arc<Entry>> {
        after(&self.templates, None)
    }

    pub fn serving<'a>(&'a self, audience: &str) -> impl Iterator<Item = &'a Arc<Entry>> + use<'a> {
        self.by_served.get(audience).into_iter().flat_map(|entries| after(entries, None))
    }

    /// For X.509 and for JWT. Zero if no entry sets one.
    pub fn longest_lifetimes(&self) -> [u32; 2] {
        self.lifetimes.each_ref().map(|counts| counts.last_key_value().map_or(0, |(ttl, _)| *ttl))
    }

    /// The copy of this ID that its children share.
    pub fn parent(&self, id: &SpiffeId) -> Option<&SpiffeId> {
        self.by_parent.get_key_value(id).map(|(held, _)| held)
    }

    pub fn has_children(&self, parent: &SpiffeId) -> bool {
        self.by_parent.contains_key(parent)
    }

    /// The entries for an ID, in no order: all of them, or those under one parent.
    pub fn naming<'a>(
        &'a self,
        id: &'a SpiffeId,
        parent: Option<&'a SpiffeId>,
    ) -> impl Iterator<Item = &'a Arc<Entry>> {
        let (of_id, of_parent) = (self.hash(id), parent.map(|parent| self.hash(parent)));
        self.by_name
            .range((of_id, of_parent.unwrap_or(0), 0, 0)..=(of_id, of_parent.unwrap_or(u32::MAX), u32::MAX, u32::MAX))
            .map(|(_, entry)| entry)
            .filter(move |entry| entry.spiffe_id == *id && parent.is_none_or(|parent| entry.parent == *parent))
    }

    /// The node aliases that a node with these selectors has.
    pub fn aliases_matching<'a>(&'a self, selectors: &'a [Selector]) -> impl Iterator<Item = &'a Arc<Entry>> {
        let candidates = selectors.iter().filter_map(|selector| self.aliases.get(selector)).flatten();
        candidates.map(|alias| &alias.0).filter(|alias| alias.matches(selectors))
    }

    pub fn expired(&self, unix: i64) -> impl Iterator<Item = &Arc<str>> {
        self.by_expiry.iter().take_while(move |(expires_at, _)| *expires_at <= unix).map(|(_, id)| id)
    }
}

//! Migrations in memory, and which of them each node needs.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::Hash,
    ops::Bound,
    sync::Arc,
};

use bonafide_core::{Entry, SpiffeId, migration::Migration, policy::PolicyTexts};

use super::State;
use crate::{
    followers::{Followers, News},
    migrations::{MigrationRecord, ReceiverRecord, StoredSecret},
};

type Names = BTreeSet<Arc<str>>;

#[derive(Default)]
pub struct Migrations {
    pub records: BTreeMap<Arc<str>, Arc<MigrationRecord>>,
    pub secrets: BTreeMap<Arc<str>, Arc<StoredSecret>>,
    pub receivers: BTreeMap<Arc<str>, Arc<ReceiverRecord>>,
    /// Of all their groups.
    pub member_bytes: usize,
    by_audience: HashMap<String, Names>,
    by_principal: HashMap<SpiffeId, Names>,
    by_member: HashMap<SpiffeId, Names>,
}

fn members(record: &MigrationRecord) -> impl Iterator<Item = &SpiffeId> {
    record.migration.groups.iter().flat_map(|group| &group.members).map(|member| member.as_id())
}

/// An ID, and each shorter one above it.
fn prefixes(id: &SpiffeId) -> impl Iterator<Item = &str> {
    let text = id.as_str();
    text.match_indices('/').skip(2).map(|(at, _)| &text[..at]).chain([text])
}

fn mark<K: Hash + Eq + Clone>(index: &mut HashMap<K, Names>, key: &K, name: &Arc<str>, is_there: bool) {
    if is_there {
        index.entry(key.clone()).or_default().insert(name.clone());
    } else if index.get_mut(key).is_some_and(|names| names.remove(name) && names.is_empty()) {
        index.remove(key);
    }
}

impl Migrations {
    fn named<'a>(&'a self, names: Option<&'a Names>) -> impl Iterator<Item = &'a Arc<MigrationRecord>> {
        names.into_iter().flatten().filter_map(|name| self.records.get(name))
    }

    pub fn of_audience(&self, audience: &str) -> impl Iterator<Item = &Arc<MigrationRecord>> {
        self.named(self.by_audience.get(audience))
    }

    pub fn of_principal(&self, id: &SpiffeId) -> impl Iterator<Item = &Arc<MigrationRecord>> {
        self.named(self.by_principal.get(id))
    }

    pub fn receivers_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Arc<ReceiverRecord>> {
        let from = self.receivers.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(prefix)).map(|(_, receiver)| receiver)
    }

    /// Those that have `id` in a group. For a template's, those that may have one of its instances.
    fn moving(&self, id: &SpiffeId) -> Names {
        if id.as_str().contains('{') {
            let may_cover = |member: &SpiffeId| {
                let mut pattern = id.as_str().split('/');
                member
                    .as_str()
                    .split('/')
                    .all(|part| pattern.next().is_some_and(|one| one == part || one.contains('{')))
            };
            let found = self.by_member.iter().filter(|(member, _)| may_cover(member));
            return found.flat_map(|(_, names)| names).cloned().collect();
        }
        prefixes(id).filter_map(|prefix| self.by_member.get(prefix)).flatten().cloned().collect()
    }

    fn index(&mut self, name: &Arc<str>, record: &MigrationRecord, is_there: bool) {
        mark(&mut self.by_audience, &record.audience, name, is_there);
        mark(&mut self.by_principal, &record.principal, name, is_there);
        members(record).for_each(|member| mark(&mut self.by_member, member, name, is_there));
        let bytes: usize = members(record).map(|member| member.as_str().len()).sum();
        self.member_bytes = if is_there { self.member_bytes + bytes } else { self.member_bytes - bytes };
    }
}

impl State {
    pub(super) fn set_migration(&mut self, name: Arc<str>, new: Option<Arc<MigrationRecord>>, followers: &Followers) {
        let old = self.migrations.records.remove(&name);
        if let Some(old) = &old {
            self.migrations.index(&name, old, false);
        }
        if let Some(new) = &new {
            self.migrations.index(&name, new, true);
            self.migrations.records.insert(name, new.clone());
        }
        if let Some(record) = new.as_ref().or(old.as_ref()) {
            followers.tell_all(News::Policy(&record.audience));
        }
        let [before, after] = [&old, &new]
            .map(|one| one.iter().flat_map(|one| members(one)).map(SpiffeId::as_str).collect::<BTreeSet<_>>());
        let changed = &before ^ &after;
        if !changed.is_empty() && !followers.is_empty() {
            // A stream works out a node's migrations from each entry that it sends.
            let concerned = |entry: &&Arc<Entry>| {
                entry.is_template() || prefixes(&entry.spiffe_id).any(|prefix| changed.contains(prefix))
            };
            self.entries.all(None).filter(concerned).for_each(|entry| self.announce(entry, false, followers));
        }
    }
}

/// The migrations that move one node's callers, kept up entry by entry.
#[derive(Default)]
pub struct Calling {
    /// Only the entries that are in a group.
    entries: HashMap<Arc<str>, Names>,
    audiences: HashSet<String>,
}

impl Calling {
    /// Follows an update to the node's entries. True if its migrations may now be others.
    pub fn update(&mut self, state: &State, entries: &[Arc<Entry>], deleted: &[String]) -> bool {
        if self.entries.is_empty() && state.migrations.by_member.is_empty() {
            return false;
        }
        let mut has_changed = false;
        for entry in entries {
            let names = Some(state.migrations.moving(&entry.spiffe_id)).filter(|names| !names.is_empty());
            has_changed |= self.entries.remove(&entry.id) != names;
            self.entries.extend(names.map(|names| (entry.id.clone(), names)));
        }
        for id in deleted {
            has_changed |= self.entries.remove(id.as_str()).is_some();
        }
        has_changed
    }

    pub fn calls(&self, audience: &str) -> bool {
        self.audiences.contains(audience)
    }

    /// Adds the node's migrations to the policies of the audiences that it serves. Only for those does it get a hash.
    pub fn add_to(&mut self, mut texts: PolicyTexts, state: &State) -> PolicyTexts {
        let all = &state.migrations;
        for (audience, policy) in &mut texts {
            let for_receivers = |record: &Arc<MigrationRecord>| {
                let secret = all.secrets.get(record.name()).map(|stored| record.secret(&stored.hash));
                Arc::new(Migration { secret, ..record.migration.clone() })
            };
            policy.migrations = all.of_audience(audience).map(for_receivers).collect();
        }
        let names: Names = self.entries.values().flatten().cloned().collect();
        let called: Vec<_> = all.named(Some(&names)).filter(|record| !texts.contains_key(&record.audience)).collect();
        self.audiences = called.iter().map(|record| record.audience.clone()).collect();
        for record in called {
            let for_callers = Migration { version: 0, secret: None, probe: None, ..record.migration.clone() };
            texts.entry(record.audience.clone()).or_default().migrations.push(Arc::new(for_callers));
        }
        texts
    }
}

#[cfg(test)]
mod tests {
    use bonafide_core::{Bounds, template::IdPattern, verify::SecretHash};
    use bonafide_proto::v1;
    use bonafide_store::Store;

    use super::*;
    use crate::{log::Log, state::Served};

    #[tokio::test]
    async fn a_node_gets_a_hash_only_if_it_serves_the_audience_and_a_migration_only_if_it_is_concerned() {
        let directory = tempfile::tempdir().unwrap();
        let state = State::new("a.test".parse().unwrap(), Bounds::default());
        let log = Log::open(Store::open(&directory.path().join("store")).unwrap(), state).unwrap();
        let request = v1::CreateMigrationRequest {
            name: "key".into(),
            audience: "api".into(),
            form: "bearer".into(),
            hash: Some((&SecretHash::of(b"secret", [1; 16], std::num::NonZeroU32::MIN)).into()),
            quiet_period_ms: 1000,
            ..Default::default()
        };
        log.write_alone("test", |write, state| crate::migrations::create(write, state, request)).await.unwrap();
        let mut record = (*log.state().migrations.records["key"]).clone();
        let members = vec!["spiffe://a.test/web".parse().unwrap()];
        let group = bonafide_core::migration::Group { name: "web".into(), members, percent: 0, is_rolled_back: false };
        record.migration.groups.push(group);
        log.write("test", move |write| Ok(write.put(record))).await.unwrap();

        let hashes_for = |path: &str, serves: &str| {
            let id: SpiffeId = format!("spiffe://a.test{path}").parse::<IdPattern>().unwrap().into();
            let entry = Entry { serves: vec![serves.into()].into(), ..Entry::new(id.clone(), id, Vec::new()) };
            let texts = Served::default().update(&log.state(), true, &[Arc::new(entry)], &[]).unwrap();
            texts.values().flat_map(|one| &one.migrations).map(|one| one.secret.is_some()).collect::<Vec<_>>()
        };
        assert_eq!(hashes_for("/api", "api"), [true]);
        assert_eq!(hashes_for("/web/a", "other"), [false]);
        assert_eq!(hashes_for("/{k8s.ns}/{k8s.sa}", "other"), [false]);
        assert!(hashes_for("/web2", "other").is_empty() && hashes_for("/db/{k8s.ns}", "other").is_empty());
    }
}

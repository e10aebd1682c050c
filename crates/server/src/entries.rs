//! Creating, changing, deleting and finding entries, for both APIs.

use std::{collections::BTreeSet, sync::Arc};

use bonafide_core::{Entry, Selector, SpiffeId, TrustDomain, entry::Position};
use bonafide_proto::convert::Invalid;
use tonic::Status;

use crate::{
    log::Write,
    nodes::{token_in, without_tokens},
    state::{JoinToken, State, Stored},
};

pub enum Creation {
    New(Arc<Entry>),
    /// One with the same ID, parent and selectors was there already.
    Similar(Arc<Entry>),
}

/// A UUID that begins with the time, so that new records land together in the store.
pub fn new_id(unix_millis: i64) -> String {
    let random: [u8; 10] = std::array::from_fn(|_| fastrand::u8(..));
    let id = uuid::Builder::from_unix_timestamp_millis(unix_millis.unsigned_abs(), &random).into_uuid();
    id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).to_owned()
}

fn check(write: &Write<'_>, entry: &Entry) -> Result<(), Status> {
    entry.check(write.domain()).map_err(|error| Status::invalid_argument(error.0))
}

/// The whole write is judged again at its end. Asking ahead lets one item of a batch fail alone.
fn check_rights(write: &mut Write<'_>, old: Option<&Entry>, new: Option<&Entry>) -> Result<(), Status> {
    write.review().map_or(Ok(()), |review| review.check_entry(old, new))
}

/// Viewers read the audit trail, so it gets no parent that shows an open join token.
fn store(write: &mut Write<'_>, action: &'static str, entry: Entry) -> Arc<Entry> {
    if token_in(&entry.parent).is_none_or(|key| write.get::<JoinToken>(&key).is_none()) {
        return write.put_audited(action, entry.spiffe_id.clone(), entry);
    }
    let parent = without_tokens(entry.parent.as_str()).parse::<SpiffeId>().unwrap_or_else(|_| write.domain().id());
    let selectors = entry.selectors.iter().filter(|one| !one.as_str().contains(entry.parent.as_str())).cloned();
    let shown = Entry { parent, selectors: selectors.collect(), ..entry.clone() };
    write.audit(action, &entry.spiffe_id, Arc::new(shown).into_record().encode());
    write.put(entry)
}

/// Fills in what the server decides of a new entry.
pub fn as_new(write: &mut Write<'_>, entry: Entry) -> Entry {
    let id = if entry.id.is_empty() { new_id(write.now.unix_millis).into() } else { entry.id };
    let (position, created_at, revision) = (write.next_position(), write.now.unix(), write.revision);
    Entry { id, parent: write.shared_parent(entry.parent), position, created_at, updates: 0, revision, ..entry }
}

pub fn create(write: &mut Write<'_>, entry: Entry) -> Result<Creation, Status> {
    check(write, &entry)?;
    check_rights(write, None, Some(&entry))?;
    if let Some(similar) = write.similar(&entry) {
        // The caller is shown it, and knows its parent already.
        check_rights(write, None, Some(&similar))?;
        return Ok(Creation::Similar(similar));
    }
    let entry = as_new(write, entry);
    if write.get::<Entry>(&entry.id).is_some() {
        return Err(Status::already_exists(format!("another entry has the ID {}", entry.id)));
    }
    Ok(Creation::New(store(write, "entry.create", entry)))
}

pub fn update(
    write: &mut Write<'_>,
    id: &str,
    edit: impl FnOnce(&mut Entry) -> Result<(), Status>,
) -> Result<Arc<Entry>, Status> {
    let old = find(id, write.get(id))?;
    let mut entry = (*old).clone();
    edit(&mut entry)?;
    replace(write, &old, entry)
}

/// Stores `entry` with the identity and place of `old`.
pub fn replace(write: &mut Write<'_>, old: &Entry, entry: Entry) -> Result<Arc<Entry>, Status> {
    let (position, created_at) = (old.position, old.created_at);
    let entry =
        Entry { id: old.id.clone(), position, created_at, updates: old.updates + 1, revision: write.revision, ..entry };
    check_rights(write, Some(old), Some(&entry))?;
    check(write, &entry)?;
    if let Some(similar) = write.similar(&entry).filter(|similar| similar.id != entry.id) {
        return Err(too_similar(&similar));
    }
    Ok(store(write, "entry.update", entry))
}

pub fn too_similar(other: &Entry) -> Status {
    Status::already_exists(format!("entry {} has the same ID, parent and selectors", other.id))
}

pub fn delete(write: &mut Write<'_>, id: &str, action: &'static str) -> Result<(), Status> {
    let entry = find(id, write.get(id))?;
    check_rights(write, Some(&entry), None)?;
    write.delete::<Entry>(id);
    write.audit(action, &entry.spiffe_id, id.into());
    Ok(())
}

pub fn find(id: &str, found: Option<Arc<Entry>>) -> Result<Arc<Entry>, Status> {
    match found {
        Some(entry) => Ok(entry),
        None if id.is_empty() => Err(Status::invalid_argument("missing entry ID")),
        None => Err(Status::not_found("entry not found")),
    }
}

/// How a record's set must relate to a given one.
#[derive(Debug, Clone, Copy)]
pub enum Relation {
    Exact,
    Subset,
    Superset,
    Any,
}

pub struct SetMatch<T> {
    relation: Relation,
    given: BTreeSet<T>,
}

impl<T: Ord> SetMatch<T> {
    pub fn new(what: &str, relation: Relation, given: Vec<T>) -> Result<Self, Invalid> {
        if given.is_empty() {
            return Err(Invalid::new(what, "its set is empty"));
        }
        Ok(Self { relation, given: given.into_iter().collect() })
    }

    /// As in SPIRE, a record with an empty set matches nothing.
    pub fn accepts(&self, set: &[T]) -> bool {
        let subset = || set.iter().all(|item| self.given.contains(item));
        let superset = || self.given.len() <= set.len() && self.given.iter().all(|item| set.contains(item));
        !set.is_empty()
            && match self.relation {
                Relation::Exact => subset() && superset(),
                Relation::Subset => subset(),
                Relation::Superset => superset(),
                Relation::Any => set.iter().any(|item| self.given.contains(item)),
            }
    }
}

#[derive(Default)]
pub struct Filter {
    pub spiffe_id: Option<SpiffeId>,
    pub parent: Option<SpiffeId>,
    pub selectors: Option<SetMatch<Selector>>,
    pub federates_with: Option<SetMatch<TrustDomain>>,
    pub hint: Option<String>,
    pub only_downstream: bool,
    pub hides_templates: bool,
}

impl Filter {
    /// How many entries match, if that is known without looking at each.
    pub fn count(&self, state: &State) -> Option<usize> {
        let Self {
            spiffe_id: None,
            parent: None,
            selectors: None,
            federates_with: None,
            hint: None,
            only_downstream: false,
            hides_templates,
        } = self
        else {
            return None;
        };
        Some(state.entries.len() - if *hides_templates { state.entries.templates().count() } else { 0 })
    }

    /// The matching entries, oldest first, from just after `start_after`.
    pub fn apply<'a>(
        &'a self,
        state: &'a State,
        start_after: Option<Position>,
    ) -> impl Iterator<Item = &'a Arc<Entry>> {
        let candidates: Box<dyn Iterator<Item = _>> = match (&self.spiffe_id, &self.parent) {
            (Some(id), parent) => {
                let named = state.entries.naming(id, parent.as_ref());
                let mut named: Vec<_> = named.filter(|entry| Some(entry.position) > start_after).collect();
                named.sort_unstable_by_key(|entry| entry.position);
                Box::new(named.into_iter())
            }
            (None, Some(parent)) => Box::new(state.entries.children(parent, start_after)),
            (None, None) => Box::new(state.entries.all(start_after)),
        };
        candidates.filter(|entry| {
            self.selectors.as_ref().is_none_or(|wanted| wanted.accepts(&entry.selectors))
                && self.federates_with.as_ref().is_none_or(|wanted| wanted.accepts(&entry.federates_with))
                && self.hint.as_ref().is_none_or(|hint| entry.hint == *hint)
                && (entry.downstream || !self.only_downstream)
                && !(self.hides_templates && entry.is_template())
        })
    }
}

pub fn page_token(entry: &Entry) -> String {
    format!("{}.{}", entry.position.revision, entry.position.index)
}

pub fn parse_page_token(token: &str) -> Result<Option<Position>, Invalid> {
    let parse = || {
        let (revision, index) = token.split_once('.')?;
        Some(Position { revision: revision.parse().ok()?, index: index.parse().ok()? })
    };
    (!token.is_empty())
        .then(|| parse().ok_or_else(|| Invalid::new("page token", "it is not from this server")))
        .transpose()
}

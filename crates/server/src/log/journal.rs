//! Keeping the journal: a copy, outside the store, of every record but most entries and the open invites.
//!
//! A change is in it before it is applied or acknowledged, so a store that is put back can be brought up to date.

use std::{
    collections::HashSet,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bonafide_core::Entry;
use bonafide_runtime::files;
use bonafide_store::{Journal, Mirror, Store};
use bonafide_tls::clock;
use parking_lot::RwLock;

use crate::state::{Change, JoinToken, Meta, Node, Record, SealedKey, State, Stored, is_token_alias};

/// Entries are too many, and a restore voids invites anyway.
const LEFT_OUT: [u8; 3] = [Entry::KIND, crate::import::EntryOrigin::KIND, JoinToken::KIND];
/// A node that has to join or renew again has lost little, so these go on while the journal can't be written.
const ROUTINE: &[u8] = &[Meta::KIND, Node::KIND, crate::nodes::FirstUse::KIND, super::Lineage::KIND];
/// The old value of one of these must not stay on the disk.
pub(super) const SECRET: &[u8] = &[SealedKey::KIND, crate::migrations::StoredSecret::KIND];
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// An entry that names an invited node counts as part of that node, and an admin entry as a role.
fn is_kept(entry: &Entry) -> bool {
    entry.admin || is_token_alias(entry)
}

/// What a journal that was begun now would hold.
pub fn mirror_of(store: &mut Store, state: &RwLock<State>) -> anyhow::Result<Mirror> {
    let mut mirror = Mirror { unix_millis: clock::now().unix_millis, ..Mirror::default() };
    let position = store.load_except(&LEFT_OUT, |kind, key, value| {
        mirror.records.insert((kind, key.into()), value.into());
        anyhow::Ok(())
    })?;
    let state = state.read();
    ensure!(position.revision >= state.revision, "the store has gone back");
    let nodes = state.nodes.all().map(|node| &node.id).chain(state.tokens.values().map(|token| &token.node_id));
    let of_nodes = nodes.flat_map(|node| state.entries.children(node, None));
    for entry in of_nodes.chain(state.entries.admins()).filter(|entry| is_kept(entry)) {
        mirror.records.insert((Entry::KIND, entry.id.clone()), entry.clone().into_record().encode());
    }
    Ok(Mirror { revision: position.revision, ..mirror })
}

pub(super) struct Keeper {
    path: PathBuf,
    /// `None` until it has been written anew, after a failure too.
    journal: Option<Journal>,
    /// The IDs of those that it holds.
    entries: HashSet<Arc<str>>,
    /// Those that the file has. Only a change to one of these leaves an old value in it.
    secrets: HashSet<(u8, Arc<str>)>,
    holds_old_secret: bool,
    marked: u64,
    /// Something that matters is in the store, and not in the journal.
    pub owes: bool,
    pub error: Option<(Instant, String)>,
}

impl Keeper {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            journal: None,
            entries: HashSet::new(),
            secrets: HashSet::new(),
            holds_old_secret: false,
            marked: 0,
            owes: true,
            error: None,
        }
    }

    pub fn begin_anew(&mut self) {
        self.journal = None;
    }

    /// Tells the next start that the store has lost `revision`, even if only entries changed with it.
    pub fn mark_lost(&mut self, revision: u64) {
        if self.marked != revision && self.journal.as_mut().is_some_and(|file| file.mark(revision).is_err()) {
            self.journal = None;
        }
        self.marked = revision;
    }

    /// Takes the changes that lead to `revision`, before they are applied.
    pub fn append(&mut self, revision: u64, changes: &[Change]) {
        let mut kept = Vec::new();
        for change @ Change { kind, key, record } in changes {
            let value = match record {
                Some(Record::Entry(entry)) if is_kept(entry) => {
                    self.entries.insert(key.clone());
                    record.as_ref()
                }
                _ if *kind == Entry::KIND && self.entries.remove(key) => None,
                _ if LEFT_OUT.contains(kind) => continue,
                _ => change.record.as_ref(),
            };
            self.holds_old_secret |= SECRET.contains(kind) && !self.secrets.insert((*kind, key.clone()));
            kept.push(bonafide_store::Change { kind: *kind, key: key.clone(), value: value.map(Record::encode) });
        }
        if kept.is_empty() {
            return;
        }
        if let Some(Err(error)) =
            self.journal.as_mut().map(|file| file.append(revision, clock::now().unix_millis, &kept))
        {
            tracing::warn!(%error, "can't append to the journal");
            self.journal = None;
        }
        self.owes |= self.journal.is_none() && kept.iter().any(|change| !ROUTINE.contains(&change.kind));
    }

    /// Writes the journal anew if it is broken or long, or may hold a destroyed key.
    pub fn tend(&mut self, store: &mut Store, state: &RwLock<State>) {
        let is_due = self.holds_old_secret || self.journal.as_ref().is_none_or(Journal::has_grown);
        let has_just_failed = self.error.as_ref().is_some_and(|(at, _)| at.elapsed() < RETRY_AFTER);
        if !is_due || (has_just_failed && !self.owes) {
            return;
        }
        let outcome = mirror_of(store, state).and_then(|mirror| {
            let entries = mirror.records.keys().filter(|(kind, _)| *kind == Entry::KIND).map(|(_, id)| id.clone());
            // The file may have been replaced even if this fails.
            (self.journal, self.entries) = (None, entries.collect());
            self.secrets = mirror.records.keys().filter(|(kind, _)| SECRET.contains(kind)).cloned().collect();
            files::replace(&self.path, 0o600, |file| Ok(Journal::begin(file.try_clone()?, &mirror)?))
        });
        match outcome.context("can't write the journal") {
            Ok(journal) => (self.journal, self.holds_old_secret, self.error) = (Some(journal), false, None),
            Err(error) => {
                let error = format!("{error:#}");
                if self.error.is_none() {
                    tracing::error!(error, "changes are not being journaled");
                }
                self.error = Some((Instant::now(), error));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::migrations::StoredSecret;

    #[test]
    fn a_new_secret_is_only_appended_and_its_removal_has_the_journal_written_anew() {
        let hash =
            bonafide_core::verify::SecretHash { salt: [1; 16], rounds: std::num::NonZeroU32::MIN, digest: [2; 32] };
        let secret = Arc::new(StoredSecret { migration: "m".into(), hash }).into_record();
        let (mut keeper, kind) = (Keeper::new(PathBuf::new()), StoredSecret::KIND);
        keeper.append(1, &[Change { kind, key: "m".into(), record: Some(secret) }]);
        assert!(!keeper.holds_old_secret);
        keeper.append(2, &[Change { kind, key: "m".into(), record: None }]);
        assert!(keeper.holds_old_secret);
    }
}

//! Keeping the journal: a copy, outside the store, of every record but most entries and the open invites.
//!
//! A change is in it before it is applied or acknowledged, so a store that is put back can be brought up to date.

use std::{
    collections::HashSet,
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use bonafide_core::Entry;
use bonafide_store::{Extent, Journal, Mirror, Store};
use bonafide_tls::clock;
use parking_lot::RwLock;
use tonic::Status;

use super::{
    queue::Waiter,
    rewrite::{Draft, Rewrite, sync_directory},
};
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

/// What a start has read from the journal's file.
pub type Found = Box<(Mirror, Extent)>;

/// Goes on with the file, adding what it lacks of `wanted`. `None` if anything about it calls for a new one.
fn resume(path: &Path, (held, extent): &(Mirror, Extent), wanted: &Mirror) -> Option<Journal> {
    let changes = held.changes_to(wanted);
    let replaced = changes.iter().filter(|change| held.records.contains_key(&(change.kind, change.key.clone())));
    let mut outdated = replaced.map(|change| &change.kind).chain(&extent.outdated);
    let file = File::options().append(true).open(path).ok()?;
    let about = file.metadata().ok()?;
    let is_private = about.mode() & 0o777 == 0o600 && about.uid() == rustix::process::geteuid().as_raw();
    if !is_private || about.nlink() != 1 || held.reached > 0 || outdated.any(|kind| SECRET.contains(kind)) {
        return None;
    }
    let mut journal = Journal::resume(file, extent).filter(|_| !changes.is_empty())?;
    journal.append(wanted.revision, wanted.unix_millis, &changes).ok()?;
    sync_directory(path).ok().map(|()| journal)
}

fn answer(waiters: Vec<Waiter>, outcome: &Result<(), Status>) {
    waiters.into_iter().for_each(|waiter| _ = waiter.send(outcome.clone()));
}

pub(super) struct Keeper {
    path: PathBuf,
    found: Option<Found>,
    /// `None` until it has been brought level with the store, after a failure too.
    journal: Option<Journal>,
    /// The IDs of those that it holds.
    entries: HashSet<Arc<str>>,
    /// Those that it holds. Only a change to one of these leaves an old value in the file.
    secrets: HashSet<(u8, Arc<str>)>,
    /// One that the rewrite under way doesn't remove.
    holds_old_secret: bool,
    /// With the writes that are answered when it is done.
    rewrite: Option<(Rewrite, Vec<Waiter>)>,
    /// The writes that have destroyed a secret, and are answered after the next rewrite.
    pub waiting: Vec<Waiter>,
    marked: u64,
    /// Something that matters is in the store, and not in the journal.
    pub owes: bool,
    pub error: Option<(Instant, String)>,
}

impl Keeper {
    pub fn new(path: PathBuf, found: Option<Found>) -> Self {
        Self {
            path,
            found,
            journal: None,
            entries: HashSet::new(),
            secrets: HashSet::new(),
            holds_old_secret: false,
            rewrite: None,
            waiting: Vec::new(),
            marked: 0,
            owes: true,
            error: None,
        }
    }

    pub fn begin_anew(&mut self) {
        self.journal = None;
        self.waiting.extend(self.rewrite.take().into_iter().flat_map(|(_, waiting)| waiting));
    }

    /// Tells the next start that the store has lost `revision`, even if only entries changed with it.
    pub fn mark_lost(&mut self, revision: u64) {
        if self.marked != revision && self.journal.as_mut().is_some_and(|file| file.mark(revision).is_err()) {
            self.begin_anew();
        }
        self.marked = revision;
    }

    /// Takes the changes that lead to `revision`, before they are applied. Returns where they destroy a secret.
    pub fn append(&mut self, revision: u64, changes: &[Change]) -> Vec<usize> {
        let (mut kept, mut destroying) = (Vec::new(), Vec::new());
        for (index, change @ Change { kind, key, record }) in changes.iter().enumerate() {
            let value = match record {
                Some(Record::Entry(entry)) if is_kept(entry) => {
                    self.entries.insert(key.clone());
                    record.as_ref()
                }
                _ if *kind == Entry::KIND && self.entries.remove(key) => None,
                _ if LEFT_OUT.contains(kind) => continue,
                _ => change.record.as_ref(),
            };
            if SECRET.contains(kind) {
                destroying.extend(self.secrets.remove(&(*kind, key.clone())).then_some(index));
                self.secrets.extend(value.map(|_| (*kind, key.clone())));
            }
            kept.push(bonafide_store::Change { kind: *kind, key: key.clone(), value: value.map(Record::encode) });
        }
        self.holds_old_secret |= !destroying.is_empty();
        if kept.is_empty() {
            return destroying;
        }
        if let Some(Err(error)) =
            self.journal.as_mut().map(|file| file.append(revision, clock::now().unix_millis, &kept))
        {
            tracing::warn!(%error, "can't append to the journal");
            self.begin_anew();
        }
        self.owes |= self.journal.is_none() && kept.iter().any(|change| !ROUTINE.contains(&change.kind));
        destroying
    }

    /// Keeps the journal whole, short, and free of destroyed secrets. There is no `store` while that fails. `wake` must
    /// lead to another call.
    pub fn tend(&mut self, store: Option<&mut Store>, state: &RwLock<State>, wake: impl FnOnce() + Send + 'static) {
        if let Err(error) = self.finish_rewrite() {
            tracing::warn!(error = format!("{error:#}"), "can't write the journal anew from its own file");
            self.begin_anew();
        }
        let has_just_failed = self.error.as_ref().is_some_and(|(at, _)| at.elapsed() < RETRY_AFTER);
        let mended = match store {
            Some(store) if self.journal.is_none() && (self.owes || !has_just_failed) => self.mend(store, state),
            _ => Ok(()),
        };
        if let Err(error) = mended.and_then(|()| self.begin_rewrite(wake)).context("can't write the journal") {
            let error = format!("{error:#}");
            if self.error.is_none() {
                tracing::error!(error, "changes are not being journaled");
            }
            self.error = Some((Instant::now(), error));
            self.begin_anew();
        }
        if self.journal.is_none() && !self.waiting.is_empty() {
            let refusal = Status::unavailable(
                "the change is in force, but the journal can't be written, and may still hold the destroyed secret; \
                 `bonafide status` has the cause",
            );
            answer(std::mem::take(&mut self.waiting), &Err(refusal));
        }
    }

    /// From the store, while writes wait: none may be acknowledged without a journal.
    fn mend(&mut self, store: &mut Store, state: &RwLock<State>) -> anyhow::Result<()> {
        let found = self.found.take();
        // This removes a draft that a crash has left, and shows that the file can be replaced.
        let (draft, file) = Draft::create(&self.path)?;
        let mirror = mirror_of(store, state).context("can't read the store")?;
        let journal = match found.and_then(|found| resume(&self.path, &found, &mirror)) {
            Some(journal) => journal,
            None => {
                let named = || format!("can't write {}", self.path.display());
                let journal = Journal::begin(file, &mirror).with_context(named)?;
                draft.replace(&self.path).with_context(named)?;
                journal
            }
        };
        let entries = mirror.records.keys().filter(|(kind, _)| *kind == Entry::KIND);
        self.entries = entries.map(|(_, id)| id.clone()).collect();
        self.secrets = mirror.records.keys().filter(|(kind, _)| SECRET.contains(kind)).cloned().collect();
        (self.journal, self.holds_old_secret, self.error) = (Some(journal), false, None);
        answer(std::mem::take(&mut self.waiting), &Ok(()));
        Ok(())
    }

    fn begin_rewrite(&mut self, wake: impl FnOnce() + Send + 'static) -> anyhow::Result<()> {
        if let (Some(journal), None) = (&mut self.journal, &self.rewrite)
            && (self.holds_old_secret || journal.has_grown())
        {
            self.rewrite = Some((Rewrite::begin(&self.path, journal, wake)?, std::mem::take(&mut self.waiting)));
            self.holds_old_secret = false;
        }
        Ok(())
    }

    fn finish_rewrite(&mut self) -> anyhow::Result<()> {
        let (Some((rewrite, waiting)), Some(journal)) = (&mut self.rewrite, &mut self.journal) else { return Ok(()) };
        let Some(new) = rewrite.finish(&self.path, journal)? else { return Ok(()) };
        let (old, waiting) = (std::mem::replace(journal, new), std::mem::take(waiting));
        self.rewrite = None;
        // Closing the old file frees it, which takes as long as it is large.
        std::thread::Builder::new().name("journal".into()).spawn(move || {
            drop(old);
            answer(waiting, &Ok(()));
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::mpsc};

    use tokio::sync::oneshot;

    use super::*;
    use crate::migrations::StoredSecret;

    fn secret(name: &str, exists: bool) -> [Change; 1] {
        let hash =
            bonafide_core::verify::SecretHash { salt: [1; 16], rounds: std::num::NonZeroU32::MIN, digest: [2; 32] };
        let record = exists.then(|| Arc::new(StoredSecret { migration: name.into(), hash }).into_record());
        [Change { kind: StoredSecret::KIND, key: name.into(), record }]
    }

    #[test]
    fn a_new_secret_is_only_appended_and_its_removal_has_the_journal_written_anew() {
        let mut keeper = Keeper::new(PathBuf::new(), None);
        keeper.append(1, &secret("m", true));
        assert!(!keeper.holds_old_secret);
        keeper.append(2, &secret("m", false));
        assert!(keeper.holds_old_secret);
    }

    /// A keeper beside an empty store, whose journal has two secrets.
    struct Kept {
        keeper: Keeper,
        store: Store,
        state: RwLock<State>,
        _directory: tempfile::TempDir,
    }

    impl Kept {
        fn new() -> Self {
            let directory = tempfile::tempdir().unwrap();
            let mut kept = Self {
                keeper: Keeper::new(directory.path().join("journal"), None),
                store: Store::open(&directory.path().join("store")).unwrap(),
                state: RwLock::new(State::new("a.test".parse().unwrap(), Default::default())),
                _directory: directory,
            };
            kept.tend();
            kept.keeper.append(1, &secret("first", true));
            kept.keeper.append(2, &secret("second", true));
            kept
        }

        /// Gives what tells that a rewrite which this began is ready.
        fn tend(&mut self) -> mpsc::Receiver<()> {
            let (wake, woken) = mpsc::channel();
            self.keeper.tend(Some(&mut self.store), &self.state, move || _ = wake.send(()));
            woken
        }

        fn destroy(&mut self, name: &str) -> oneshot::Receiver<Result<(), Status>> {
            let (waiter, answer) = oneshot::channel();
            assert_eq!(self.keeper.append(3, &secret(name, false)), [0]);
            self.keeper.waiting.push(waiter);
            answer
        }

        fn holds(&self, name: &str) -> bool {
            String::from_utf8_lossy(&fs::read(&self.keeper.path).unwrap()).contains(name)
        }
    }

    #[test]
    fn changes_go_on_during_a_rewrite_and_a_destruction_is_answered_only_once_its_secret_is_gone() {
        let mut kept = Kept::new();
        let mut first = kept.destroy("first");
        let ready = kept.tend();
        kept.keeper.append(3, &secret("meanwhile", true));
        let mut second = kept.destroy("second");
        ready.recv().unwrap();
        assert!(kept.holds("meanwhile") && kept.holds("first") && first.try_recv().is_err());

        let ready = kept.tend();
        first.blocking_recv().unwrap().unwrap();
        assert!(kept.holds("meanwhile") && !kept.holds("first") && kept.holds("second") && second.try_recv().is_err());
        ready.recv().unwrap();
        assert!(kept.tend().recv().is_err(), "a third rewrite began");
        second.blocking_recv().unwrap().unwrap();
        assert!(kept.holds("meanwhile") && !kept.holds("second"));
    }

    #[test]
    fn a_damaged_journal_is_written_from_the_store_and_a_secret_that_stays_fails_its_destruction() {
        let mut kept = Kept::new();
        let answer = kept.destroy("first");
        fs::write(&kept.keeper.path, "first").unwrap();
        kept.tend().recv().unwrap();
        kept.tend();
        assert!(answer.blocking_recv().unwrap().is_ok() && !kept.holds("first"));

        let mut kept = Kept::new();
        let answer = kept.destroy("first");
        fs::create_dir(kept.keeper.path.with_added_extension("being-written")).unwrap();
        kept.tend();
        assert!(answer.blocking_recv().unwrap().unwrap_err().message().contains("may still hold"));
        assert!(kept.keeper.error.is_some() && kept.holds("first"));
    }

    #[test]
    fn a_start_after_a_crash_amid_a_destruction_leaves_the_secret_in_no_file() {
        // The crash came before the journal had the removal, or after.
        for is_journaled in [false, true] {
            let mut kept = Kept::new();
            if is_journaled {
                kept.keeper.append(3, &secret("first", false));
                kept.keeper.append(3, &secret("second", false));
            }
            let other = bonafide_store::Change { kind: Meta::KIND, key: "".into(), value: Some(Vec::new()) };
            kept.keeper.journal.take().unwrap().append(4, 0, &[other]).unwrap();
            let (path, draft) = (kept.keeper.path.clone(), kept.keeper.path.with_added_extension("being-written"));
            fs::copy(&path, &draft).unwrap();
            let found = Mirror::read_with_extent(&fs::read(&path).unwrap()[..]).unwrap();
            kept.keeper = Keeper::new(path, Some(Box::new(found)));
            kept.tend();
            assert!(!kept.holds("first") && !draft.exists());
        }
    }
}

//! Backups, and coming back from a store that was lost or went back.

mod backup;
mod replay;
mod restore;

use std::{fs::File, io::BufReader, path::Path, sync::Arc};

use anyhow::{Context, bail, ensure};
pub use backup::{BackupOptions, Backups, save_backup};
use bonafide_store::{Extent, Mirror};
pub use restore::{Restore, Restored, restore};

use crate::{
    log::{Lineage, Log, SERVER_ACTOR},
    state::{Node, Record, RevocationRecord, Standing, State, Stored},
};

const MAX_LISTED: usize = 100;

/// A journal that has been read, with the store that it is of.
pub struct Journal {
    mirror: Mirror,
    extent: Extent,
    lineage: Lineage,
}

impl Journal {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let (mirror, extent) = Mirror::read_with_extent(BufReader::new(File::open(path)?))?;
            let lineage = mirror.records.get(&(Lineage::KIND, "".into())).context("it names no store")?;
            anyhow::Ok(Self { lineage: read_lineage(lineage)?, mirror, extent })
        };
        read().with_context(|| format!("can't use {}", path.display()))
    }

    /// Its revocations and bans that `state` doesn't have.
    fn lacking_in(&self, state: &State) -> String {
        let lacks = |((kind, key), value): (&(u8, Arc<str>), &Vec<u8>)| {
            let record = Record::decode(*kind, key, value).ok()?;
            if let Some(node) = Node::from_record(&record) {
                let is_banned = |node: &Arc<Node>| node.standing == Standing::Banned;
                let is_lacking = is_banned(node) && !Node::find(state, key).is_some_and(is_banned);
                return is_lacking.then(|| format!("the ban of {}", node.id));
            }
            let held = RevocationRecord::find(state, key).and_then(|held| held.own.as_ref());
            let own = RevocationRecord::from_record(&record)?.own.as_ref()?;
            let is_lacking = held.is_none_or(|held| held.created_at < own.created_at);
            is_lacking.then(|| format!("the revocation of {}", own.subject))
        };
        let lacking: Vec<_> = self.mirror.records.iter().filter_map(lacks).collect();
        if lacking.is_empty() { "no revocation or ban".into() } else { crate::wording::some_of(&lacking, MAX_LISTED) }
    }
}

fn read_lineage(bytes: &[u8]) -> anyhow::Result<Lineage> {
    match Record::decode(Lineage::KIND, "", bytes)? {
        Record::Lineage(lineage) => Ok((*lineage).clone()),
        _ => bail!("it names no store"),
    }
}

/// The journal, if there is one, and not yet checked.
pub type Read = Option<anyhow::Result<Journal>>;

pub fn read_journal(path: &Path) -> Read {
    path.exists().then(|| Journal::read(path))
}

/// It must be whole, and of the store that has `lineage`.
pub fn own_journal(path: &Path, read: Read, lineage: &Lineage) -> anyhow::Result<Option<Journal>> {
    ensure!(!lineage.is_unfinished, "a restore into this store did not finish; run `bonafide restore` again");
    let Some(read) = read else { return Ok(None) };
    let name = path.display();
    let journal = read.context("the journal is not whole; move it away to begin a new one")?;
    ensure!(
        !lineage.id.is_empty(),
        "the store is empty, but {name} is the journal of one. Check --store, or bring it back with `bonafide restore`"
    );
    ensure!(journal.lineage.id == lineage.id, "the journal {name} is of another store; check --store, or move it away");
    Ok(Some(journal))
}

/// Brings a store that has gone back up to date from the journal, and keeps the journal from then on.
pub async fn start(log: &Log, path: &Path, read: Read) -> anyhow::Result<()> {
    let (name, lineage) = (path.display(), log.state().lineage.clone());
    let found = own_journal(path, read, &lineage)?;
    if let Some(journal) = &found {
        let (known, stored) = (journal.mirror.revision, log.state().revision);
        // Another replica may write meanwhile.
        while log.state().revision < known {
            ensure!(
                !journal.lineage.has_left_out(log.state().revision),
                "the journal {name} is of a copy of this store that has gone its own way, and would undo the store's \
                 later changes. The store lacks {}. Check --store, or move the journal away",
                journal.lacking_in(&log.state())
            );
            if !replay::replay(log, SERVER_ACTOR, Some(&journal.mirror), journal.lineage.clone()).await? {
                continue;
            }
            tracing::warn!(
                stored,
                journal = known,
                "the store had gone back, and is up to date from the journal. Changes to entries since then are lost"
            );
        }
        ensure!(
            !log.state().lineage.has_left_out(known),
            "the journal {name} has changes up to revision {known} that the store has lost, and the store has gone on \
             without them. It lacks {}. Make those again, check edges, policies and keys, and move the journal away",
            journal.lacking_in(&log.state())
        );
        // Only entries were lost. Agents that have seen them would otherwise refuse the store.
        while log.state().revision < journal.mirror.reached {
            let lineage = (*log.state().lineage).clone();
            if replay::replay(log, SERVER_ACTOR, None, lineage).await? {
                tracing::warn!(stored, "the store had gone back. Changes to entries since then are lost");
                break;
            }
        }
    }
    log.skip_ahead().await?;
    // Writing it anew must not replace a link to another disk.
    let linked = path.canonicalize().or_else(|_| path.read_link().map(|target| path.with_file_name(target)));
    let found = found.map(|journal| Box::new((journal.mirror, journal.extent)));
    log.keep_journal(linked.unwrap_or_else(|_| path.into()), found).await
}

//! The store's interface, and the rules that hold on every database.

use std::{
    collections::HashSet,
    io::{BufRead, Write},
    ops::{ControlFlow, RangeInclusive},
    path::Path,
    sync::Arc,
};

use aws_lc_rs::hmac;
use tokio::sync::watch;

use crate::{
    Address, AuditHead, AuditRow, Beat, Change, FORMAT_VERSION, Followed, Holders, LedgerRow, Notice, Position,
    Present, Retention, Revision, StoreError, Summary, audit,
    backend::{Backend, Batch, PRUNE_STEP, Reader, Result, Tail},
    backup,
    postgres::Postgres,
    sqlite::Sqlite,
};

/// With what tells readers that the audit trail has grown.
pub struct Store(Box<dyn Backend>, watch::Sender<()>);

impl Store {
    /// Opens the embedded store at `path`, or creates it. One from a newer release is refused untouched.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(Box::new(Sqlite::open(path)?), watch::Sender::new(())))
    }

    /// The same on PostgreSQL, which replicas share. A call that finds the connection lost makes a new one.
    pub fn connect(address: &Address, notify: impl Fn(Notice) + Send + Sync + 'static) -> Result<Self> {
        let appended = watch::Sender::new(());
        let for_notices = appended.clone();
        let notify = move |notice: Notice| match notice {
            Notice::Audit => for_notices.send_replace(()),
            other => notify(other),
        };
        Ok(Self(Box::new(Postgres::open(address.clone(), Arc::new(notify))?), appended))
    }

    /// Whether other servers may write to it.
    pub fn is_shared(&self) -> bool {
        self.0.is_shared()
    }

    /// Hands over every record, in order of kind and key, and returns the position that they belong to.
    pub fn load<E: From<StoreError>>(
        &mut self,
        each: impl FnMut(u8, &str, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Position, E> {
        self.load_except(&[], each)
    }

    /// The same without some kinds, which cost nothing however many records they have.
    pub fn load_except<E: From<StoreError>>(
        &mut self,
        left_out: &[u8],
        mut each: impl FnMut(u8, &str, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Position, E> {
        let all: Vec<_> = (0..=u8::MAX).collect();
        let runs = all.split(|kind| left_out.contains(kind));
        let kinds: Vec<RangeInclusive<u8>> = runs.filter_map(|run| Some(*run.first()?..=*run.last()?)).collect();
        let mut outcome = Ok(());
        let position = self.0.load(&kinds, &mut |kind, key, value| {
            // A break ends only one run of kinds.
            if outcome.is_ok() {
                outcome = each(kind, key, value);
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        outcome.and_then(|()| Ok(position?))
    }

    pub fn follow(&mut self, after: Position) -> Result<Followed> {
        self.record_issued(&[], after)
    }

    /// Adds to the ledger, which takes no revision and wakes nobody, and then follows the log. So a revocation is
    /// either among the changes, or is committed by somebody who can read these rows.
    pub fn record_issued(&mut self, rows: &[LedgerRow], after: Position) -> Result<Followed> {
        followed(self.0.record_and_read(rows, after.revision)?, after)
    }

    /// Takes the log's lock, and follows the log to its end.
    pub fn lock(&mut self, after: Position) -> Result<(Locked<'_>, Followed)> {
        let mut locked =
            Locked { backend: &mut *self.0, appended: &self.1, position: after, audit: AuditHead::default() };
        let (tail, audit) = locked.backend.lock_and_read(after.revision)?;
        let followed = followed(tail, after)?;
        (locked.position, locked.audit) = (followed.position, audit);
        Ok((locked, followed))
    }

    /// Puts a backup, with one more change, in the place of all that the store held at `replaces`: whole or not at all.
    pub fn restore(&mut self, replaces: Position, backup: impl BufRead, last: &Change) -> Result<()> {
        let (locked, followed) = self.lock(replaces)?;
        if followed.position != replaces {
            return Err(StoreError::Changed);
        }
        locked.backend.clear()?;
        let summary = backup::read(backup, |records, issued, audit| {
            locked.backend.write(
                Batch { position: None, changes: records.iter().collect(), audit: &audit, issued: &issued },
                false,
            )
        })?;
        let position = Some(Position { revision: summary.revision, mark: fastrand::i64(..) });
        locked.backend.write(Batch { position, changes: vec![last], ..Batch::default() }, true)
    }

    /// A real write, so its success proves the store.
    pub fn beat(&mut self, beat: &Beat) -> Result<()> {
        self.0.beat(beat)
    }

    /// In order of name.
    pub fn roll(&mut self) -> Result<Vec<Present>> {
        self.0.roll()
    }

    /// Takes a replica off the roll, and frees its leases.
    pub fn leave(&mut self, replica: &str) -> Result<()> {
        self.0.leave(replica)
    }

    /// Gets old values out of the embedded store's write-ahead log. False if a reader still needs them.
    pub fn scrub(&mut self) -> Result<bool> {
        self.0.scrub()
    }

    /// One short step. True if there may be more to remove.
    pub fn prune(&mut self, retention: Retention) -> Result<bool> {
        Ok(self.0.prune(retention)? >= PRUNE_STEP.into())
    }

    /// One short step of removing the audit trail up to the sequence number `through`. True if there may be more.
    pub fn prune_audit(&mut self, through: u64) -> Result<bool> {
        Ok(self.0.prune_audit(through)? >= PRUNE_STEP.into())
    }

    pub fn ledger_reader(&self) -> LedgerReader {
        LedgerReader(self.0.reader(), self.1.subscribe())
    }
}

fn followed(Tail { format, first_revision, mark, last, mut changes }: Tail, after: Position) -> Result<Followed> {
    // A newer replica may have migrated the store since this one opened it.
    if format > FORMAT_VERSION {
        return Err(StoreError::Newer(format));
    }
    if first_revision > after.revision {
        return Err(StoreError::Pruned(after.revision));
    }
    if mark != Some(after.mark) {
        return Err(StoreError::WentBack(after.revision));
    }
    changes.sort_unstable_by(|a, b| (a.value.is_some(), a.kind, &a.key).cmp(&(b.value.is_some(), b.kind, &b.key)));
    Ok(Followed { position: last, changes })
}

/// The log's lock. Dropping it writes nothing.
pub struct Locked<'a> {
    backend: &'a mut dyn Backend,
    appended: &'a watch::Sender<()>,
    position: Position,
    audit: AuditHead,
}

impl Locked<'_> {
    /// Changes with each new connection, which may be to another copy of the database.
    pub fn connection(&self) -> u64 {
        self.backend.connections()
    }

    /// Writes the log's next revisions with their audit records, and the ledger's rows: all of it, or nothing.
    pub fn commit(self, revisions: &[Revision], issued: &[LedgerRow]) -> Result<Position> {
        Ok(self.commit_sealed(revisions, issued, None)?.0)
    }

    /// The same with a seal on each audit record. Also returns the last of those, if there is one.
    pub fn commit_sealed(
        self,
        revisions: &[Revision],
        issued: &[LedgerRow],
        seal: Option<&hmac::Key>,
    ) -> Result<(Position, Option<AuditHead>)> {
        let mut last = self.position.revision;
        for Revision { number, skips, changes, .. } in revisions {
            let next = last + u64::from(!changes.is_empty());
            if *number != next && !(*skips && *number > next && next > last) {
                return Err(StoreError::Gap(*number));
            }
            last = *number;
        }
        let position = (last > self.position.revision).then(|| Position { revision: last, mark: fastrand::i64(..) });

        let newest_first = revisions.iter().flat_map(|one| &one.changes).rev();
        let mut seen = HashSet::with_capacity(revisions.iter().map(|one| one.changes.len()).sum());
        let mut changes: Vec<_> = newest_first.filter(|change| seen.insert((change.kind, &change.key))).collect();
        changes.reverse();
        let audit = &audit::chain(&self.audit, revisions, seal);
        self.backend.write(Batch { position, changes, audit, issued }, true)?;
        if !audit.is_empty() {
            self.appended.send_replace(());
        }
        let head = audit.last().map(|last| AuditHead { sequence: last.sequence, hash: last.hash.clone() });
        Ok((position.unwrap_or(self.position), head))
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.backend.unlock();
    }
}

/// Reads the ledger, the audit trail or the whole store, beside the writer.
#[derive(Clone)]
pub struct LedgerReader(Arc<dyn Reader>, watch::Receiver<()>);

impl LedgerReader {
    pub fn write_backup(&self, out: impl Write, trust_domain: &str, unix_millis: i64) -> Result<Summary> {
        backup::write(&*self.0, out, trust_domain, unix_millis)
    }

    /// Hands over the audit trail in order, from just after the sequence number `after`.
    pub fn audit(&self, after: u64, mut each: impl FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        self.0.audit(after, &mut each)
    }

    /// The same newest first, from just before the sequence number `before`.
    pub fn audit_before(&self, before: u64, mut each: impl FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        self.0.audit_before(before, &mut each)
    }

    /// The records of `node.attest` and `node.import`, newest first, without reading the others.
    pub fn joins(&self, mut each: impl FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        self.0.joins(&mut each)
    }

    /// Fires when any replica has added to the audit trail.
    pub fn audit_appended(&self) -> watch::Receiver<()> {
        self.1.clone()
    }

    pub fn audit_head(&self) -> Result<AuditHead> {
        self.0.audit_head()
    }

    /// Hands over each row that expires after `unix`.
    pub fn unexpired(&self, unix: i64, mut each: impl FnMut(LedgerRow)) -> Result<()> {
        self.0.unexpired(unix, None, &mut each)
    }

    /// The same for some holders, without fetching the others' rows.
    pub fn unexpired_of(&self, unix: i64, holders: &Holders, mut each: impl FnMut(LedgerRow)) -> Result<()> {
        self.0.unexpired(unix, Some(holders), &mut each)
    }
}

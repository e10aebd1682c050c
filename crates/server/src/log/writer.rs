//! The thread that owns the store. Whatever is waiting when it comes round shares one commit.

use std::sync::Arc;

use bonafide_store::{Followed, LedgerRow, Position, Revision, Store, StoreError};
use bonafide_tls::clock;
use tokio::sync::oneshot;
use tonic::Status;

use super::{
    SERVER_ACTOR, Shared,
    journal::{Keeper, SECRET},
    lineage::skip_ahead,
    load,
    queue::{Job, Lane, Task, WriteTask},
    write::{Pending, Write},
};
use crate::state::{Change, Record};

pub(super) struct Writer<'a> {
    pub store: Store,
    /// What memory has applied.
    pub position: Position,
    /// The connection of the last commit.
    pub connection: u64,
    pub journal: Option<Keeper>,
    /// The store's files may still hold a secret's old value.
    pub owes_scrub: bool,
    pub shared: &'a Arc<Shared>,
}

pub(super) fn store_failed() -> Status {
    Status::unavailable(
        "the server's store takes no writes; its log has the cause, as does `bonafide status` if it runs",
    )
}

impl Writer<'_> {
    pub fn run(mut self) {
        while let Some(jobs) = self.shared.queue.next_batch() {
            let (tasks, mut waiters): (Vec<_>, Vec<_>) = jobs.into_iter().map(|job| (job.task, job.done)).unzip();
            let outcome = self.work(tasks).map_err(|error| {
                self.shared.set_store_error(Some(format!("{error:#}")));
                match error.downcast_ref::<StoreError>() {
                    Some(StoreError::Pruned(_)) => self.reload(),
                    Some(StoreError::WentBack(lost)) => self.journal.iter_mut().for_each(|one| one.mark_lost(*lost)),
                    _ => {}
                }
                // Each would wait for the same time-out in turn.
                waiters.extend(self.shared.queue.take_all().map(|job| job.done));
                store_failed()
            });
            if let (Ok(destroyers), Some(journal)) = (&outcome, &mut self.journal) {
                journal.waiting.extend(destroyers.iter().rev().map(|job| waiters.remove(*job)));
            }
            let journaled = self.tend_journal(outcome.is_ok());
            let outcome = outcome.and(journaled);
            waiters.into_iter().for_each(|waiter| _ = waiter.send(outcome.clone()));
            // If the store fails, the next job reports that, and this is tried again.
            self.owes_scrub = self.owes_scrub && !self.store.scrub().unwrap_or(false);
        }
    }

    fn tend_journal(&mut self, has_store: bool) -> Result<(), Status> {
        let Some(journal) = &mut self.journal else { return Ok(()) };
        let shared = Arc::clone(self.shared);
        let wake = move || {
            let job = Job { task: Task::Issued(Vec::new()), done: oneshot::channel().0 };
            let _or_awake_anyway = shared.queue.push(Lane::Urgent, job);
        };
        journal.tend(has_store.then_some(&mut self.store), &self.shared.state, wake);
        *self.shared.journal_error.write() = journal.error.as_ref().map(|(_, error)| error.clone());
        if has_store && std::mem::take(&mut journal.owes) && journal.error.is_some() {
            return Err(Status::unavailable(
                "the change may be in force, but the journal can't be written, so a restore would undo it; \
                 `bonafide status` has the cause",
            ));
        }
        Ok(())
    }

    /// Returns the places of the tasks that have destroyed a secret, in order.
    fn work(&mut self, tasks: Vec<Task>) -> anyhow::Result<Vec<usize>> {
        let (began, mut writes, mut issued, mut confirmed) = (clock::uptime(), Vec::new(), Vec::new(), false);
        for (place, task) in tasks.into_iter().enumerate() {
            match task {
                Task::Write(write) => writes.push((Some(place), write)),
                Task::Issued(rows) => issued.extend(rows),
                Task::KeepJournal(path, found) => self.journal = Some(Keeper::new(path, found)),
                Task::Errand { confirms, run } => {
                    self.shared.transactions.inc();
                    run(&mut self.store)?;
                    confirmed |= confirms;
                }
            }
        }
        self.shared.transactions.inc();
        let destroyers = if writes.is_empty() {
            let followed = self.store.record_issued(&issued, self.position)?;
            catch_up(&mut self.position, followed, &mut self.journal, self.shared)?;
            Vec::new()
        } else {
            self.commit(writes, issued)?
        };
        if confirmed {
            self.shared.update(|state| state.confirm_store(began));
            self.shared.set_store_error(None);
        }
        Ok(destroyers)
    }

    fn commit(
        &mut self,
        mut writes: Vec<(Option<usize>, WriteTask)>,
        mut issued: Vec<LedgerRow>,
    ) -> anyhow::Result<Vec<usize>> {
        let (locked, followed) = self.store.lock(self.position)?;
        catch_up(&mut self.position, followed, &mut self.journal, self.shared)?;
        // The database may have failed over, and lost commits that this replica never heard of. A start jumps by itself.
        let connection = locked.connection();
        if connection != self.connection && self.journal.is_some() {
            let make = Box::new(|write: &mut Write<'_>| skip_ahead(write).is_ok());
            writes.insert(0, (None, WriteTask { actor: SERVER_ACTOR.into(), alone: false, make }));
        }

        let (mut pending, mut revisions, mut last) = (Pending::default(), Vec::new(), self.position.revision);
        let mut makers = Vec::new();
        for (place, WriteTask { actor, make, .. }) in writes {
            let (start, now, state) = (pending.changes.len(), clock::now(), self.shared.state.read());
            let mut write = Write::new(&state, &mut pending, last + 1, actor.clone(), now);
            let keep = make(&mut write);
            let Write { revision, audit, issued: rows, .. } = write;
            drop(state);
            if !keep {
                pending.truncate(start);
                continue;
            }
            let changes = pending.encode_from(start);
            let (number, skips) = (if changes.is_empty() { last } else { revision }, revision > last + 1);
            revisions.push(Revision { number, skips, unix_millis: now.unix_millis, actor, changes, audit });
            makers.resize(pending.changes.len(), place);
            issued.extend(rows);
            last = number;
        }
        let is_secret = |change: &Change| SECRET.contains(&change.kind);
        self.owes_scrub |= self.position.revision > 0 && pending.changes.iter().any(is_secret);
        let seal = self.shared.seals.present_key(&self.shared.state.read());
        let (position, audited) = locked.commit_sealed(&revisions, &issued, seal.as_ref())?;
        self.position = position;
        if let Some(head) = audited {
            self.shared.seals.remember(head);
        }
        self.connection = connection;
        let destroying = self.journal.iter_mut().flat_map(|journal| journal.append(last, &pending.changes));
        let mut destroyers: Vec<_> = destroying.filter_map(|change| makers[change]).collect();
        destroyers.dedup();
        self.shared.apply(last, pending.changes);
        Ok(destroyers)
    }

    /// For a replica that was away for longer than the log reaches back. If it fails, the next job tries again.
    fn reload(&mut self) {
        let mut state = self.shared.state.read().emptied();
        match load(&mut self.store, &mut state) {
            Ok(_) if state.lineage.is_unfinished => self.shared.set_store_error(Some("it is being restored".into())),
            // Taking it would overwrite the journal, which has what it lacks.
            Ok(_) if state.lineage.has_left_out(self.position.revision) => {
                self.shared.set_store_error(Some(StoreError::WentBack(self.position.revision).to_string()));
            }
            Ok(position) => {
                self.journal.iter_mut().for_each(Keeper::begin_anew);
                tracing::info!(revision = position.revision, "read the whole store again");
                self.position = position;
                self.shared.replace(state);
            }
            Err(error) => self.shared.set_store_error(Some(format!("{error:#}"))),
        }
    }
}

/// Applies other replicas' commits, and any of ours that reached the disk but was reported as failed.
fn catch_up(
    applied: &mut Position,
    Followed { position, changes }: Followed,
    journal: &mut Option<Keeper>,
    shared: &Shared,
) -> anyhow::Result<()> {
    let decode = |bonafide_store::Change { kind, key, value }| {
        let record = value.map(|value| Record::decode(kind, &key, &value)).transpose()?;
        anyhow::Ok(Change { kind, key, record })
    };
    let changes = changes.into_iter().map(decode).collect::<anyhow::Result<Vec<_>>>()?;
    journal.iter_mut().for_each(|journal| _ = journal.append(position.revision, &changes));
    shared.apply(position.revision, changes);
    *applied = position;
    Ok(())
}

//! The one way to change anything: a write is validated against memory, committed, and only then applied.

mod actor;
mod changes;
mod journal;
mod lineage;
mod queue;
mod rewrite;
mod write;
mod writer;

use std::{path::PathBuf, sync::Arc, time::Duration};

pub use actor::{Actor, Administrator};
use anyhow::Context;
use bonafide_core::Uptime;
use bonafide_store::{LedgerRow, Mirror, Position, Store, StoreError};
use bonafide_tls::clock;
pub use changes::{Changes, Difference, Mint};
pub use lineage::Lineage;
use parking_lot::{RwLock, RwLockReadGuard};
use prometheus_client::metrics::counter::Counter;
use queue::{Job, Lane, Queue, Task, WriteTask};
use tokio::{
    sync::{oneshot, watch},
    time::Instant,
};
use tonic::Status;
pub use write::Write;
use writer::{Writer, store_failed};

use crate::{
    audit::Seals,
    federation::EdgeRecord,
    followers::{Followers, News},
    state::{Change, State},
};

/// Who asks, for the writes that the server makes by itself.
pub const SERVER_ACTOR: &str = "server";
/// Strangers can make a replica catch up, but no more often than this.
const CATCH_UP_SPACING: Duration = Duration::from_millis(10);

/// What the writer thread shares with everyone else.
struct Shared {
    state: RwLock<State>,
    queue: Queue,
    followers: Followers,
    changes: watch::Sender<()>,
    trust_changes: watch::Sender<()>,
    store_error: watch::Sender<Option<String>>,
    journal_error: RwLock<Option<String>>,
    transactions: Counter,
    seals: Arc<Seals>,
}

impl Shared {
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.write();
        let edges = |state: &State| state.edges.values().map(|edge| edge.revision).collect::<Vec<_>>();
        let edges_before = edges(&state);
        change(&mut state);
        let is_news = state.settle(clock::now());
        if is_news || edges(&state) != edges_before {
            self.trust_changes.send_replace(());
        }
        drop(state);
        if is_news {
            self.followers.tell_all(News::Trust);
        }
    }

    fn apply(&self, revision: u64, changes: Vec<Change>) {
        if !changes.is_empty() {
            self.update(|state| {
                changes.into_iter().for_each(|change| state.apply(change, &self.followers));
                state.revision = revision;
            });
            self.changes.send_replace(());
        }
    }

    fn replace(&self, mut state: State) {
        self.update(|held| {
            std::mem::swap(held, &mut state);
            self.followers.tell_all(News::Everything);
        });
        self.trust_changes.send_replace(());
        self.changes.send_replace(());
    }

    fn set_store_error(&self, error: Option<String>) {
        let has_turned = self.store_error.send_if_modified(|held| {
            let has_turned = held.is_some() != error.is_some();
            match &error {
                Some(error) if Some(error) != held.as_ref() => tracing::error!(error, "the store takes no writes"),
                None if has_turned => tracing::info!("the store takes writes again"),
                _ => {}
            }
            *held = error;
            has_turned
        });
        // Agents leave a replica that has lost its store.
        if has_turned {
            self.followers.tell_all(News::Trust);
        }
    }
}

/// Ends the writer thread when the last [`Log`] has gone.
struct Open {
    shared: Arc<Shared>,
    has_other_writers: bool,
    /// When the last catching up began, and how it ended.
    caught_up: tokio::sync::Mutex<(Instant, Result<(), Status>)>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.shared.queue.close();
    }
}

pub struct Log {
    shared: Arc<Shared>,
    open: Arc<Open>,
    lane: Lane,
}

fn load(store: &mut Store, state: &mut State) -> anyhow::Result<Position> {
    let position = state.load(|each| store.load(each))?;
    state.settle(clock::now());
    Ok(position)
}

impl Log {
    /// Loads the store into `state`, and starts the thread that writes.
    pub fn open(mut store: Store, mut state: State) -> anyhow::Result<Self> {
        let (position, has_other_writers) = (load(&mut store, &mut state)?, store.is_shared());
        let shared = Arc::new(Shared {
            state: RwLock::new(state),
            queue: Queue::default(),
            followers: Followers::default(),
            changes: watch::Sender::new(()),
            trust_changes: watch::Sender::new(()),
            store_error: watch::Sender::new(None),
            journal_error: RwLock::default(),
            transactions: Counter::default(),
            seals: Arc::default(),
        });
        let for_writer = shared.clone();
        std::thread::Builder::new()
            .name("writer".into())
            .spawn(move || {
                Writer { store, position, connection: 0, journal: None, owes_scrub: false, shared: &for_writer }.run()
            })
            .context("can't start the writer thread")?;
        let open = Open { shared: shared.clone(), has_other_writers, caught_up: (Instant::now(), Ok(())).into() };
        Ok(Self { shared, open: Arc::new(open), lane: Lane::Routine })
    }

    /// The same log, for writes that go ahead of the routine ones: renewals and revocations.
    pub fn urgent(&self) -> Self {
        Self { shared: self.shared.clone(), open: self.open.clone(), lane: Lane::Urgent }
    }

    /// Hold it briefly, and never twice: a waiting writer blocks new readers.
    pub fn state(&self) -> RwLockReadGuard<'_, State> {
        self.shared.state.read()
    }

    /// Why the store last failed, until it has taken a heartbeat again.
    pub fn store_error(&self) -> Option<String> {
        self.shared.store_error.borrow().clone()
    }

    /// Brings the journal level with the store, and adds each change to it from now on.
    pub async fn keep_journal(&self, path: PathBuf, found: Option<journal::Found>) -> anyhow::Result<()> {
        let outcome = self.submit(self.lane, Task::KeepJournal(path, found)).await;
        self.journal_error().map_or(outcome.map_err(Into::into), |error| Err(anyhow::anyhow!(error)))
    }

    pub fn journal_error(&self) -> Option<String> {
        self.shared.journal_error.read().clone()
    }

    /// What the journal would hold of the store as it is.
    pub async fn mirror(&self) -> anyhow::Result<Mirror> {
        let shared = self.shared.clone();
        self.errand(move |store| Ok(journal::mirror_of(store, &shared.state))).await?
    }

    /// Counts the writer's turns at the store, reads too.
    pub fn transactions(&self) -> Counter {
        self.shared.transactions.clone()
    }

    /// Fires when the store is lost, and when it is back.
    pub fn store_turns(&self) -> watch::Receiver<Option<String>> {
        self.shared.store_error.subscribe()
    }

    /// Fires after each commit that has been applied, whichever replica made it.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.shared.changes.subscribe()
    }

    pub fn seals(&self) -> &Arc<Seals> {
        &self.shared.seals
    }

    pub fn followers(&self) -> &Followers {
        &self.shared.followers
    }

    /// Fires when an edge, or more of `Trust` than its age, has changed.
    pub fn trust_changes(&self) -> watch::Receiver<()> {
        self.shared.trust_changes.subscribe()
    }

    pub fn confirm_partner(&self, edge: &EdgeRecord, then: Uptime) {
        self.shared.update(|state| state.confirm_partner(edge, then, clock::now()));
    }

    /// Makes one write, in a commit that it may share with others. If `make` fails, nothing of it is kept.
    pub async fn write<T: Send + 'static>(
        &self,
        actor: impl Into<Actor>,
        make: impl FnOnce(&mut Write<'_>) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.submit_write(actor.into(), false, make).await
    }

    /// The same in a commit of its own, for a write that searches the state and so must see all of it.
    pub async fn write_alone<T: Send + 'static>(
        &self,
        actor: impl Into<Actor>,
        make: impl FnOnce(&mut Write<'_>, &State) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        self.submit_write(actor.into(), true, |write| make(write, write.state())).await
    }

    /// Queues a write that nobody waits for, and that is asked for again if it is lost.
    pub fn write_later(&self, actor: impl Into<Arc<str>>, make: impl FnOnce(&mut Write<'_>) + Send + 'static) {
        let make = Box::new(|write: &mut Write<'_>| {
            make(write);
            write.check().is_ok()
        });
        let task = Task::Write(WriteTask { actor: actor.into(), alone: false, make });
        let _lost = self.shared.queue.push(self.lane, Job { task, done: oneshot::channel().0 });
    }

    async fn submit_write<T: Send + 'static>(
        &self,
        actor: Actor,
        alone: bool,
        make: impl FnOnce(&mut Write<'_>) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        // Roles and approvals search the state.
        let is_remote = actor.administrator.as_ref().is_some_and(|caller| caller.peer.is_some());
        let alone = alone || (is_remote && !actor.is_unchecked(&self.state()));
        let ((sender, made), name) = (oneshot::channel(), actor.name());
        let make = Box::new(move |write: &mut Write<'_>| {
            let outcome = write.carry_out(&actor, make);
            let (keep, result) = (outcome.is_ok(), outcome.flatten());
            // A caller that has gone away doesn't undo its write.
            let _ = sender.send(result);
            keep
        });
        // A refusal waits for the commit too: it may rest on an earlier write of the same commit.
        self.submit(self.lane, Task::Write(WriteTask { actor: name, alone, make })).await?;
        made.await.map_err(|_| stopped())?
    }

    /// Returns once the rows are on disk, and every earlier revocation is in memory. It takes no revision.
    pub async fn record_issued(&self, rows: Vec<LedgerRow>) -> Result<(), Status> {
        self.submit(Lane::Urgent, Task::Issued(rows)).await
    }

    /// Applies all that the store has now.
    pub async fn follow(&self) -> Result<(), Status> {
        self.record_issued(Vec::new()).await
    }

    /// The same for a caller who is about to be refused for naming something that another replica may have made.
    pub async fn catch_up(&self) -> Result<(), Status> {
        if !self.open.has_other_writers {
            return Ok(());
        }
        let asked = Instant::now();
        let mut last = self.open.caught_up.lock().await;
        if self.store_error().is_some() {
            return Err(store_failed());
        }
        if last.0 <= asked {
            tokio::time::sleep_until(last.0 + CATCH_UP_SPACING).await;
            *last = (Instant::now(), self.follow().await);
        }
        last.1.clone()
    }

    /// Whether memory has something, if need be after catching up.
    pub async fn finds(&self, has: impl Fn(&State) -> bool) -> Result<bool, Status> {
        if has(&self.state()) {
            return Ok(true);
        }
        self.catch_up().await?;
        Ok(has(&self.state()))
    }

    /// Does something beside the log on the writer's connection, and then catches up.
    pub async fn errand<T: Send + 'static>(
        &self,
        run: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        self.submit_errand(self.lane, false, run).await
    }

    /// An errand that writes, and so proves the store: from then on this server vouches for its memory.
    pub async fn heartbeat<T: Send + 'static>(
        &self,
        run: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        self.submit_errand(Lane::Urgent, true, run).await
    }

    async fn submit_errand<T: Send + 'static>(
        &self,
        lane: Lane,
        confirms: bool,
        run: impl FnOnce(&mut Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        let (sender, result) = oneshot::channel();
        let run = Box::new(|store: &mut Store| run(store).map(|done| _ = sender.send(done)));
        self.submit(lane, Task::Errand { confirms, run }).await?;
        result.await.map_err(|_| stopped())
    }

    async fn submit(&self, lane: Lane, task: Task) -> Result<(), Status> {
        let (done, outcome) = oneshot::channel();
        self.shared.queue.push(lane, Job { task, done })?;
        outcome.await.map_err(|_| stopped())?
    }
}

fn stopped() -> Status {
    Status::unavailable("the server's store is closed")
}

//! The audit trail beyond what each write adds to it: refusals, checkpoints, retention, and reading it.

pub mod checkpoint;
pub(crate) mod detail;
mod holders;
mod refusals;
mod seals;
mod search;
mod timeline;
mod witness;

use std::{
    sync::{Arc, atomic::AtomicI64},
    time::Duration,
};

use anyhow::Context as _;
use bonafide_store::{LedgerReader, StoreError};
pub use refusals::{Refusal, RefusedItems};
pub use seals::Seals;
pub use search::Filter;
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{Context, options::Settings};

/// Each takes a thread and, on PostgreSQL, a connection.
const READS_AT_ONCE: usize = 4;
const MAX_STREAMS: usize = 64;
/// A store that hangs must not hang the exit too.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Trail {
    pub refusals: refusals::Refusals,
    /// Places for `ReadAudit` calls.
    pub streams: Arc<Semaphore>,
    /// When the last break was noticed, in milliseconds since 1970, or zero.
    pub broken_at: AtomicI64,
    reads: Arc<Semaphore>,
    timeline: Arc<timeline::Timeline>,
    /// The last checkpoint that this replica has signed.
    anchor: tokio::sync::Mutex<Option<checkpoint::Opened>>,
}

impl Trail {
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let file = settings.data_dir.join(witness::ANCHOR_FILE);
        let read = || checkpoint::Checkpoint::parse(&bonafide_runtime::files::read_text(&file)?)?.open();
        let anchor = file.exists().then(read).transpose();
        let anchor = anchor.with_context(|| format!("{} is damaged; move it away", file.display()))?;
        Ok(Self {
            refusals: Default::default(),
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            reads: Arc::new(Semaphore::new(READS_AT_ONCE)),
            timeline: Arc::default(),
            broken_at: anchor
                .as_ref()
                .and_then(|one| one.claims.last_break.as_ref())
                .map_or(0, |one| one.noticed)
                .into(),
            anchor: anchor.into(),
        })
    }
}

impl Context {
    async fn read_beside_writer<T: Send + 'static>(
        &self,
        read: impl FnOnce(&LedgerReader) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Status> {
        let failed = |error: &dyn std::error::Error| Status::unavailable(format!("can't read the store: {error}"));
        let turn = self.trail.reads.clone().acquire_owned().await.map_err(|error| failed(&error))?;
        let reader = self.ledger.clone();
        let reading = tokio::task::spawn_blocking(move || {
            let _held_even_if_the_caller_has_gone = turn;
            read(&reader)
        });
        reading.await.map_err(|error| failed(&error))?.map_err(|error| failed(&error))
    }

    /// Records the refusals that were only counted so far, and signs the trail's end.
    pub async fn close_trail(&self) {
        let close = async {
            self.write_refusals(self.trail.refusals.close_window()).await;
            self.checkpoint(witness::Reason::Routine).await
        };
        if self.log.store_error().is_none() {
            let _left_to_the_next_start = tokio::time::timeout(CLOSING_PATIENCE, close).await;
        }
    }
}

//! Where a server keeps its state: records, one ordered log of changes to them, the issuance ledger, the audit trail,
//! and the roll of replicas with their leases. The store gives no meaning to a record; the server reads them all into
//! memory. Every call blocks, and a commit that has returned is on disk.

mod audit;
mod backend;
mod backup;
mod frames;
mod journal;
mod postgres;
mod sqlite;
mod store;

use std::{collections::HashSet, sync::Arc, time::Duration};

pub use audit::{AuditHead, AuditRow};
pub use backup::{Summary, check_backup, is_backup};
pub use journal::{Extent, Journal, Mirror};
pub use postgres::{Address, AddressError, inspect::inspect_database};
pub use sqlite::inspect::inspect_file;
pub use store::{LedgerReader, Locked, Store};

/// Raised whenever a store of this release could be misread by an earlier one.
pub const FORMAT_VERSION: u32 = 1;
/// PostgreSQL indexes nothing much longer.
pub const MAX_KEY_BYTES: usize = 2600;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store has format {0}, from a newer release; this one reads format {FORMAT_VERSION}")]
    Newer(u32),
    #[error("the file is a database of some other program")]
    Foreign,
    #[error("the log no longer reaches back to revision {0}")]
    Pruned(u64),
    #[error(
        "the store has lost revision {0}, which this server has applied: it is an older copy, or a standby that \
         lagged. Restart the server, which then replays its journal"
    )]
    WentBack(u64),
    #[error("revision {0} does not follow the log's last")]
    Gap(u64),
    #[error("the store is damaged: {0}")]
    Damaged(&'static str),
    #[error("the {0} can't be read: {1}")]
    File(&'static str, &'static str),
    #[error("the store was written to meanwhile")]
    Changed,
    #[error("PostgreSQL: {0}")]
    Postgres(String),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A commit's place in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Position {
    pub revision: u64,
    /// Random, so that a log that went back and grew again is not taken for the same.
    mark: i64,
}

/// The log's end, and the present value of each record that changed on the way there. Removals come first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Followed {
    pub position: Position,
    pub changes: Vec<Change>,
}

/// A record's new value, or its removal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub kind: u8,
    pub key: Arc<str>,
    pub value: Option<Vec<u8>>,
}

/// One write: who asked, and the difference. One without changes is audited under the revision before it.
#[derive(Debug, Clone, Default)]
pub struct Revision {
    pub number: u64,
    /// Leaves out the numbers before this one, which is the log's only kind of gap.
    pub skips: bool,
    pub unix_millis: i64,
    pub actor: Arc<str>,
    pub changes: Vec<Change>,
    pub audit: Vec<AuditRecord>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AuditRecord {
    pub action: &'static str,
    pub subject: String,
    /// The record as the action left it, if it holds no secret.
    pub detail: Vec<u8>,
}

/// One X.509-SVID, recorded before it was released.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct LedgerRow {
    #[prost(bytes, tag = "1")]
    pub serial: Vec<u8>,
    #[prost(string, tag = "2")]
    pub id: String,
    /// Zero if no node was involved.
    #[prost(uint32, tag = "3")]
    pub node: u32,
    #[prost(uint32, tag = "4")]
    pub key_version: u32,
    #[prost(int64, tag = "5")]
    pub issued_at: i64,
    #[prost(int64, tag = "6")]
    pub expires_at: i64,
}

/// Selects the ledger's rows with one of these IDs, or from one of these nodes.
#[derive(Debug, Clone, Default)]
pub struct Holders {
    pub ids: HashSet<String>,
    pub nodes: HashSet<u32>,
}

/// A replica's sign of life.
#[derive(Debug, Clone)]
pub struct Beat {
    pub replica: Arc<str>,
    /// For the other replicas.
    pub report: Vec<u8>,
    /// It keeps those of these that it has, and takes those that are free.
    pub leases: Vec<&'static str>,
    /// How long they last without another beat, by the store's clock.
    pub lease_time: Duration,
}

/// A replica that has beaten and not left.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Present {
    pub replica: String,
    /// Since its last beat, by the store's clock.
    pub age: Duration,
    pub report: Vec<u8>,
    pub leases: Vec<String>,
}

/// What to let go of.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// The log keeps this many commits before its last.
    pub commits: u32,
    /// The ledger drops the rows that expired before this time.
    pub expired_before: i64,
    /// The roll drops the replicas that have been silent for this long.
    pub silence: Duration,
}

/// A hint to look at the store. Any of them may be lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// Another replica has committed.
    Log,
    /// Another replica has beaten or left.
    Roll,
    /// Another replica has added to the audit trail, or may have while this one was away. It goes to
    /// [`LedgerReader::audit_appended`] alone.
    Audit,
    Disconnected,
}

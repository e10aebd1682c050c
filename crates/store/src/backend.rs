//! What a database has to do to be a store. The rules that all share are in `store`.

use std::{
    ops::{ControlFlow, RangeInclusive},
    sync::Arc,
};

use crate::{AuditHead, AuditRow, Beat, Change, Holders, LedgerRow, Position, Present, Retention, StoreError};

/// The most rows that one pruning step removes from a table, so that it never holds up a write for long.
pub const PRUNE_STEP: u32 = 2000;

pub type Result<T> = std::result::Result<T, StoreError>;
pub type EachRecord<'a> = &'a mut dyn FnMut(u8, &str, &[u8]) -> ControlFlow<()>;

/// The log from one revision on, as of one moment.
pub struct Tail {
    pub format: u32,
    pub first_revision: u64,
    /// The mark of the revision that was asked for, if the log has it.
    pub mark: Option<i64>,
    pub last: Position,
    /// One for each record that changed after it, in any order.
    pub changes: Vec<Change>,
}

#[derive(Default)]
pub struct Batch<'a> {
    /// The log's new end. `None` if no record changes.
    pub position: Option<Position>,
    /// At most one for each record.
    pub changes: Vec<&'a Change>,
    pub audit: &'a [AuditRow],
    pub issued: &'a [LedgerRow],
}

pub trait Backend: Send {
    fn is_shared(&self) -> bool;
    /// How many connections the writer has made to a database outside this process.
    fn connections(&self) -> u64 {
        0
    }
    /// Hands over the records of these kinds, in order of kind and key, and returns the position that they belong to.
    fn load(&mut self, kinds: &[RangeInclusive<u8>], each: EachRecord<'_>) -> Result<Position>;
    /// Commits the rows, and reads the log no earlier than that.
    fn record_and_read(&mut self, issued: &[LedgerRow], after: u64) -> Result<Tail>;
    /// Takes the log's lock, which a commit or `unlock` gives back.
    fn lock_and_read(&mut self, after: u64) -> Result<(Tail, AuditHead)>;
    /// Under the lock: empties every table.
    fn clear(&mut self) -> Result<()>;
    /// Under the lock. With `commits`, it ends the transaction.
    fn write(&mut self, batch: Batch<'_>, commits: bool) -> Result<()>;
    fn unlock(&mut self);
    fn beat(&mut self, beat: &Beat) -> Result<()>;
    fn roll(&mut self) -> Result<Vec<Present>>;
    fn leave(&mut self, replica: &str) -> Result<()>;
    /// Returns the most rows that it removed from one table.
    fn prune(&mut self, retention: Retention) -> Result<u64>;
    /// Returns how many rows it removed.
    fn prune_audit(&mut self, through: u64) -> Result<u64>;
    /// False if it is to be asked again. A database server's files are beyond our reach.
    fn scrub(&mut self) -> Result<bool> {
        Ok(true)
    }
    fn reader(&self) -> Arc<dyn Reader>;
}

pub enum Item<'a> {
    Record(u8, &'a str, &'a [u8]),
    Issued(LedgerRow),
    Audit(AuditRow),
}

/// Reads beside the writer, on a connection of its own.
pub trait Reader: Send + Sync {
    /// Hands over the records, the ledger and the audit trail as of one moment, and returns its revision.
    fn export(&self, each: &mut dyn FnMut(Item<'_>) -> Result<()>) -> Result<u64>;
    fn audit(&self, after: u64, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()>;
    fn audit_before(&self, before: u64, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()>;
    fn joins(&self, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()>;
    fn audit_head(&self) -> Result<AuditHead>;
    fn unexpired(&self, unix: i64, holders: Option<&Holders>, each: &mut dyn FnMut(LedgerRow)) -> Result<()>;
}

/// The migrations that a store of format `found` lacks. The one at index N leads from format N to the next.
pub fn missing<'a>(migrations: &'a [&'a str], found: u32) -> Result<&'a [&'a str]> {
    migrations.get(found as usize..).ok_or(StoreError::Newer(found))
}

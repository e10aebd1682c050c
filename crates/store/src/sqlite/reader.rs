//! Reading the embedded store's tables.

use std::{
    ops::{ControlFlow, RangeInclusive},
    path::PathBuf,
};

use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row};

use crate::{
    AuditHead, AuditRow, Holders, LedgerRow, Position,
    backend::{EachRecord, Item, Reader, Result},
};

const RECORDS: &str = "SELECT kind, key, value FROM records WHERE kind BETWEEN ? AND ? ORDER BY kind, key";
const LEDGER: &str = "SELECT * FROM ledger WHERE expires_at > ?";
const AUDIT: &str = "SELECT * FROM audit WHERE sequence > ? ORDER BY sequence";
const AUDIT_BEFORE: &str = "SELECT * FROM audit WHERE sequence > 0 AND sequence < ? ORDER BY sequence DESC";
const JOINS: &str = "SELECT * FROM audit WHERE action IN ('node.attest', 'node.import') ORDER BY sequence DESC";
/// A reader passes each page once. With SQLite's default, malloc would keep 2 MB for each thread that has ever read.
const CACHED_PAGES: u32 = 16;

fn stream(
    connection: &Connection,
    sql: &str,
    params: impl Params,
    mut each: impl FnMut(&Row<'_>) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut statement = connection.prepare(sql)?;
    let mut rows = statement.query(params)?;
    while let Some(row) = rows.next()?
        && each(row)?.is_continue()
    {}
    Ok(())
}

fn record<'a>(row: &'a Row<'_>) -> rusqlite::Result<(u8, &'a str, &'a [u8])> {
    Ok((row.get(0)?, row.get_ref(1)?.as_str()?, row.get_ref(2)?.as_blob()?))
}

fn ledger_row(row: &Row<'_>) -> Result<LedgerRow> {
    let (expires_at, serial, id, node, key_version, issued_at) = row.try_into()?;
    Ok(LedgerRow { serial, id, node, key_version, issued_at, expires_at })
}

fn audit_row(row: &Row<'_>) -> Result<AuditRow> {
    let (sequence, revision, unix_millis, actor, action, subject, detail, hash, seal) = row.try_into()?;
    let (sequence, revision) = (i64::cast_unsigned(sequence), i64::cast_unsigned(revision));
    Ok(AuditRow { sequence, revision, unix_millis, actor, action, subject, detail, hash, seal })
}

pub fn records(connection: &Connection, kinds: &RangeInclusive<u8>, each: EachRecord<'_>) -> Result<()> {
    stream(connection, RECORDS, [kinds.start(), kinds.end()], |row| {
        Ok(record(row).map(|(kind, key, value)| each(kind, key, value))?)
    })
}

pub fn last(connection: &Connection) -> Result<Position> {
    let mut last = connection.prepare_cached("SELECT revision, mark FROM log ORDER BY revision DESC")?;
    Ok(last.query_row([], |row| Ok(Position { revision: row.get::<_, i64>(0)?.cast_unsigned(), mark: row.get(1)? }))?)
}

pub fn audit_head(connection: &Connection) -> Result<AuditHead> {
    let mut last = connection.prepare_cached("SELECT sequence, hash FROM audit ORDER BY sequence DESC")?;
    let read = |row: &Row<'_>| Ok(AuditHead { sequence: row.get::<_, i64>(0)?.cast_unsigned(), hash: row.get(1)? });
    Ok(last.query_row([], read).optional()?.unwrap_or_default())
}

pub struct File(pub PathBuf);

impl File {
    fn open(&self) -> Result<Connection> {
        let connection = Connection::open_with_flags(&self.0, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.pragma_update(None, "cache_size", CACHED_PAGES)?;
        Ok(connection)
    }
}

impl Reader for File {
    fn export(&self, each: &mut dyn FnMut(Item<'_>) -> Result<()>) -> Result<u64> {
        let mut connection = self.open()?;
        let (snapshot, mut each) = (connection.transaction()?, |item: Item<'_>| each(item).map(ControlFlow::Continue));
        stream(&snapshot, RECORDS, [0, u8::MAX], |row| {
            let (kind, key, value) = record(row)?;
            each(Item::Record(kind, key, value))
        })?;
        stream(&snapshot, LEDGER, [i64::MIN], |row| each(Item::Issued(ledger_row(row)?)))?;
        stream(&snapshot, AUDIT, [0], |row| each(Item::Audit(audit_row(row)?)))?;
        Ok(last(&snapshot)?.revision)
    }

    fn audit(&self, after: u64, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        stream(&self.open()?, AUDIT, [after.try_into().unwrap_or(i64::MAX)], |row| audit_row(row).map(&mut *each))
    }

    fn audit_before(&self, before: u64, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        let before = before.try_into().unwrap_or(i64::MAX);
        stream(&self.open()?, AUDIT_BEFORE, [before], |row| audit_row(row).map(&mut *each))
    }

    fn joins(&self, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        stream(&self.open()?, JOINS, [], |row| audit_row(row).map(&mut *each))
    }

    fn audit_head(&self) -> Result<AuditHead> {
        audit_head(&self.open()?)
    }

    fn unexpired(&self, unix: i64, holders: Option<&Holders>, each: &mut dyn FnMut(LedgerRow)) -> Result<()> {
        stream(&self.open()?, LEDGER, [unix], |row| {
            let (id, node) = (row.get_ref(2)?.as_str().map_err(rusqlite::Error::from)?, row.get(3)?);
            if holders.is_none_or(|holders| holders.ids.contains(id) || holders.nodes.contains(&node)) {
                each(ledger_row(row)?);
            }
            Ok(ControlFlow::Continue(()))
        })
    }
}

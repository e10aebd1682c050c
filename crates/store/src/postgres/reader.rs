//! Long reads. Those beside the writer each have a connection of their own.

use std::{
    ops::{ControlFlow, RangeInclusive},
    sync::Arc,
};

use tokio_postgres::{Client, Row, types::ToSql};

use super::{
    Address, column,
    connection::{Connection, PATIENCE, wait},
    kind_and_key, position,
    rows::stream,
    statements::AUDIT_HEAD,
};
use crate::{
    AuditHead, AuditRow, Holders, LedgerRow, Position, StoreError,
    backend::{EachRecord, Item, Reader, Result},
};

const RECORDS: &str = "SELECT kind, key, value FROM bonafide_records WHERE kind BETWEEN $1 AND $2 ORDER BY kind, key";
const LEDGER: &str = "SELECT serial, id, node, key_version, issued_at, expires_at FROM bonafide_ledger
                      WHERE expires_at > $1 AND ($2::text[] IS NULL OR id = ANY ($2) OR node = ANY ($3))";
const AUDIT: &str = "SELECT * FROM bonafide_audit WHERE sequence > $1 ORDER BY sequence";
const AUDIT_BEFORE: &str = "SELECT * FROM bonafide_audit WHERE sequence > 0 AND sequence < $1 ORDER BY sequence DESC";
const JOINS: &str = "SELECT * FROM bonafide_audit
                     WHERE sequence > $1 AND action IN ('node.attest', 'node.import') ORDER BY sequence DESC";

/// A slow reader holds no lock, so the writer's limit on an idle transaction doesn't apply.
const SNAPSHOT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL enable_sort = off;
                        SET LOCAL idle_in_transaction_session_timeout TO DEFAULT";

pub fn connect(address: &Address) -> Result<Connection> {
    wait(PATIENCE, Connection::open(address, String::new(), Arc::new(|_| {})))
}

fn ledger_row(row: &Row) -> Result<LedgerRow> {
    let number =
        |index| u32::try_from(row.try_get::<_, i64>(index)?).or(Err(StoreError::Damaged("a ledger row is not valid")));
    Ok(LedgerRow {
        serial: row.try_get(0)?,
        id: row.try_get(1)?,
        node: number(2)?,
        key_version: number(3)?,
        issued_at: row.try_get(4)?,
        expires_at: row.try_get(5)?,
    })
}

fn audit_row(row: &Row) -> Result<AuditRow> {
    // Text that somebody has tampered with is for the chain to show.
    let text = |index| row.try_get(index).map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    Ok(AuditRow {
        sequence: row.try_get::<_, i64>(0)?.cast_unsigned(),
        revision: row.try_get::<_, i64>(1)?.cast_unsigned(),
        unix_millis: row.try_get(2)?,
        actor: text(3)?,
        action: row.try_get(4)?,
        subject: text(5)?,
        detail: row.try_get(6)?,
        hash: row.try_get(7)?,
        seal: row.try_get(8)?,
    })
}

/// Most callers stop early, so the database must not sort the whole trail before it sends the first row.
fn audit_rows(
    address: &Address,
    sql: &str,
    from: u64,
    each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>,
) -> Result<()> {
    let (Connection { client, .. }, from) = (&connect(address)?, from.try_into().unwrap_or(i64::MAX));
    wait(PATIENCE, async { Ok(client.batch_execute("SET enable_sort = off").await?) })?;
    stream(client, sql, &[&from], |row| audit_row(row).map(&mut *each))
}

pub fn audit_head(row: Option<Row>) -> Result<AuditHead> {
    let Some(row) = row else { return Ok(AuditHead::default()) };
    Ok(AuditHead { sequence: row.try_get::<_, i64>(0)?.cast_unsigned(), hash: row.try_get(1)? })
}

pub fn records(client: &Client, kinds: &RangeInclusive<u8>, each: EachRecord<'_>) -> Result<()> {
    stream(client, RECORDS, &[&i16::from(*kinds.start()), &i16::from(*kinds.end())], |row| {
        let (kind, key) = kind_and_key(row.try_get(0)?, row.try_get(1)?)?;
        Ok(each(kind, key, row.try_get(2)?))
    })
}

/// Returns the position as of which `read` has seen the store.
pub fn in_snapshot(client: &Client, read: impl FnOnce(&Client) -> Result<()>) -> Result<Position> {
    let last = wait(PATIENCE, async {
        client.batch_execute(SNAPSHOT).await?;
        position(&client.query_one("SELECT revision, mark FROM bonafide_log ORDER BY 1 DESC LIMIT 1", &[]).await?, 0)
    })?;
    read(client)?;
    wait(PATIENCE, async { Ok(client.batch_execute("COMMIT").await.map(|()| last)?) })
}

impl Reader for Address {
    fn export(&self, each: &mut dyn FnMut(Item<'_>) -> Result<()>) -> Result<u64> {
        let mut each = |item: Item<'_>| each(item).map(ControlFlow::Continue);
        let read = |client: &Client| {
            stream(client, RECORDS, &[&0_i16, &i16::MAX], |row| {
                let (kind, key) = kind_and_key(row.try_get(0)?, row.try_get(1)?)?;
                each(Item::Record(kind, key, row.try_get(2)?))
            })?;
            let everybody: [&(dyn ToSql + Sync); 3] = [&i64::MIN, &None::<&[&str]>, &None::<&[i64]>];
            stream(client, LEDGER, &everybody, |row| each(Item::Issued(ledger_row(row)?)))?;
            stream(client, AUDIT, &[&0_i64], |row| each(Item::Audit(audit_row(row)?)))
        };
        Ok(in_snapshot(&connect(self)?.client, read)?.revision)
    }

    fn audit(&self, after: u64, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        audit_rows(self, AUDIT, after, each)
    }

    fn audit_before(&self, before: u64, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        audit_rows(self, AUDIT_BEFORE, before, each)
    }

    fn joins(&self, each: &mut dyn FnMut(AuditRow) -> ControlFlow<()>) -> Result<()> {
        audit_rows(self, JOINS, 0, each)
    }

    fn audit_head(&self) -> Result<AuditHead> {
        let Connection { client, .. } = &connect(self)?;
        wait(PATIENCE, async { audit_head(client.query_opt(AUDIT_HEAD, &[]).await?) })
    }

    fn unexpired(&self, unix: i64, holders: Option<&Holders>, each: &mut dyn FnMut(LedgerRow)) -> Result<()> {
        let ids = holders.map(|holders| column(&holders.ids, String::as_str));
        let nodes = holders.map(|holders| column(&holders.nodes, |node| i64::from(*node)));
        stream(&connect(self)?.client, LEDGER, &[&unix, &ids, &nodes], |row| {
            ledger_row(row).map(&mut *each).map(ControlFlow::Continue)
        })
    }
}

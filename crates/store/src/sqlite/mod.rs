//! The embedded store.

pub mod inspect;
mod reader;

use std::{
    fs::File,
    ops::RangeInclusive,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use crate::{
    AuditHead, AuditRow, Beat, Change, FORMAT_VERSION, LedgerRow, Position, Present, Retention, StoreError,
    backend::{Backend, Batch, EachRecord, PRUNE_STEP, Reader, Result, Tail, missing},
};

const MIGRATIONS: [&str; FORMAT_VERSION as usize] = [include_str!("1.sql")];
/// "BONA".
const APPLICATION_ID: u32 = 0x424f_4e41;
const LOCK_WAIT: Duration = Duration::from_secs(1);
const WRITE: &str = "BEGIN IMMEDIATE";
const READ: &str = "BEGIN";

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
}

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        // SQLite gives its other files the mode of this one.
        if !path.exists() {
            File::options().create(true).append(true).mode(0o600).open(path)?;
        }
        let mut store = Self { connection: Connection::open(path)?, path: path.into() };
        store.connection.busy_timeout(LOCK_WAIT)?;
        store.connection.set_prepared_statement_cache_capacity(32);
        let is_current = store.within(READ, Self::missing_migrations)?.is_empty();
        store.connection.pragma_update(None, "journal_mode", "WAL")?;
        store.connection.pragma_update(None, "synchronous", "FULL")?;
        // Or a destroyed key would stay in a free page.
        store.connection.pragma_update(None, "secure_delete", "ON")?;
        if !is_current {
            store.within(WRITE, |store| {
                store.missing_migrations()?.iter().try_for_each(|sql| store.connection.execute_batch(sql))?;
                store.connection.pragma_update(None, "application_id", APPLICATION_ID)?;
                Ok(store.connection.pragma_update(None, "user_version", FORMAT_VERSION)?)
            })?;
        }
        Ok(store)
    }

    fn missing_migrations(&self) -> Result<&'static [&'static str]> {
        let pragma = |name| self.connection.pragma_query_value(None, name, |row| row.get::<_, u32>(0));
        let is_empty = !self.connection.prepare("SELECT 1 FROM sqlite_schema")?.exists([])?;
        match (pragma("application_id")?, pragma("user_version")?) {
            (APPLICATION_ID, format) => missing(&MIGRATIONS, format),
            (0, 0) if is_empty => Ok(&MIGRATIONS),
            _ => Err(StoreError::Foreign),
        }
    }

    fn execute(&self, sql: &str, params: impl Params) -> Result<u64> {
        Ok(self.connection.prepare_cached(sql)?.execute(params)? as u64)
    }

    fn rows<T>(&self, sql: &str, params: impl Params, read: fn(&Row<'_>) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        Ok(self.connection.prepare_cached(sql)?.query_map(params, read)?.collect::<rusqlite::Result<_>>()?)
    }

    fn within<T>(&mut self, begin: &str, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.execute(begin, [])?;
        let outcome = work(self).and_then(|done| self.execute("COMMIT", []).map(|_| done));
        self.unlock();
        outcome
    }

    fn tail(&self, after: u64) -> Result<Tail> {
        // Only one server has the file, so its format is still the one that it opened.
        let (format, last) = (FORMAT_VERSION, reader::last(&self.connection)?);
        if last.revision == after {
            return Ok(Tail { format, first_revision: after, mark: Some(last.mark), last, changes: Vec::new() });
        }
        let (connection, after) = (&self.connection, [after.cast_signed()]);
        let first: i64 = connection.query_row("SELECT min(revision) FROM log", [], |row| row.get(0))?;
        let mark =
            connection.query_row("SELECT mark FROM log WHERE revision = ?", after, |row| row.get(0)).optional()?;
        let changes = self.rows(
            "SELECT kind, key, value FROM (
                 SELECT DISTINCT pair.value ->> 0 AS kind, pair.value ->> 1 AS key
                 FROM log, json_each(changed) AS pair WHERE revision > ?
             ) LEFT JOIN records USING (kind, key)",
            after,
            |row| Ok(Change { kind: row.get(0)?, key: row.get(1)?, value: row.get(2)? }),
        )?;
        Ok(Tail { format, first_revision: first.cast_unsigned(), mark, last, changes })
    }

    fn record(&self, issued: &[LedgerRow]) -> Result<()> {
        let mut insert = self.connection.prepare_cached("INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?)")?;
        for row in issued {
            insert.execute(params![row.expires_at, row.serial, row.id, row.node, row.key_version, row.issued_at])?;
        }
        Ok(())
    }
}

impl Backend for Sqlite {
    fn is_shared(&self) -> bool {
        false
    }

    fn load(&mut self, kinds: &[RangeInclusive<u8>], each: EachRecord<'_>) -> Result<Position> {
        self.within(READ, |store| {
            kinds.iter().try_for_each(|kinds| reader::records(&store.connection, kinds, each))?;
            reader::last(&store.connection)
        })
    }

    fn record_and_read(&mut self, issued: &[LedgerRow], after: u64) -> Result<Tail> {
        self.within(if issued.is_empty() { READ } else { WRITE }, |store| {
            store.record(issued)?;
            store.tail(after)
        })
    }

    fn lock_and_read(&mut self, after: u64) -> Result<(Tail, AuditHead)> {
        self.execute(WRITE, [])?;
        Ok((self.tail(after)?, reader::audit_head(&self.connection)?))
    }

    fn clear(&mut self) -> Result<()> {
        let tables = ["records", "log", "ledger", "audit", "replicas", "leases"];
        Ok(self.connection.execute_batch(&tables.map(|table| format!("DELETE FROM {table};")).concat())?)
    }

    fn write(&mut self, Batch { position, changes, audit, issued }: Batch<'_>, commits: bool) -> Result<()> {
        let mut put = self.connection.prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?;
        for Change { kind, key, value } in &changes {
            match value {
                Some(value) => _ = put.execute(params![kind, key, value])?,
                None => _ = self.execute("DELETE FROM records WHERE kind = ? AND key = ?", params![kind, key])?,
            }
        }
        if let Some(Position { revision, mark }) = position {
            let pairs: Vec<_> = changes.iter().map(|change| (change.kind, &*change.key)).collect();
            let changed = serde_json::to_string(&pairs).map_err(std::io::Error::from)?;
            self.execute("INSERT INTO log VALUES (?, ?, ?)", params![revision.cast_signed(), mark, changed])?;
        }
        let mut insert = self.connection.prepare_cached("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        for AuditRow { sequence, revision, unix_millis, actor, action, subject, detail, hash, seal } in audit {
            let (sequence, revision) = (sequence.cast_signed(), revision.cast_signed());
            insert.execute(params![sequence, revision, unix_millis, actor, action, subject, detail, hash, seal])?;
        }
        self.record(issued)?;
        if commits {
            self.execute("COMMIT", [])?;
        }
        Ok(())
    }

    fn unlock(&mut self) {
        if !self.connection.is_autocommit() {
            // If this fails too, so does the next transaction, and the writer reports that.
            let _ = self.connection.execute_batch("ROLLBACK");
        }
    }

    fn beat(&mut self, Beat { replica, report, leases, lease_time }: &Beat) -> Result<()> {
        self.within(WRITE, |store| {
            store.execute("REPLACE INTO replicas VALUES (?, unixepoch('subsec'), ?)", params![replica, report])?;
            for name in leases {
                store.execute(
                    "INSERT INTO leases VALUES (?1, ?2, unixepoch('subsec'), ?3)
                     ON CONFLICT DO UPDATE SET replica = ?2, renewed_at = excluded.renewed_at, seconds = ?3
                     WHERE replica = ?2 OR abs(excluded.renewed_at - renewed_at) >= seconds",
                    params![name, replica, lease_time.as_secs_f64()],
                )?;
            }
            Ok(())
        })
    }

    fn roll(&mut self) -> Result<Vec<Present>> {
        let sql = "SELECT replica, abs(unixepoch('subsec') - beaten_at), report,
                       (SELECT group_concat(name, ' ' ORDER BY name) FROM leases WHERE leases.replica = replicas.replica)
                   FROM replicas ORDER BY replica";
        self.rows(sql, [], |row| {
            let (replica, age, report, leases): (_, f64, _, Option<String>) = row.try_into()?;
            let leases = leases.iter().flat_map(|names| names.split(' ')).map(Into::into).collect();
            Ok(Present { replica, age: Duration::try_from_secs_f64(age).unwrap_or(Duration::MAX), report, leases })
        })
    }

    fn leave(&mut self, replica: &str) -> Result<()> {
        self.within(WRITE, |store| {
            store.execute("DELETE FROM leases WHERE replica = ?", [replica])?;
            store.execute("DELETE FROM replicas WHERE replica = ?", [replica]).map(drop)
        })
    }

    fn prune(&mut self, Retention { commits, expired_before, silence }: Retention) -> Result<u64> {
        self.within(WRITE, |store| {
            store
                .execute("DELETE FROM replicas WHERE unixepoch('subsec') - beaten_at >= ?", [silence.as_secs_f64()])?;
            let log = store.execute(
                "DELETE FROM log WHERE revision IN (
                     SELECT revision FROM log
                     WHERE revision < (SELECT revision FROM log ORDER BY revision DESC LIMIT 1 OFFSET ?)
                     ORDER BY revision LIMIT ?
                 )",
                [commits, PRUNE_STEP],
            )?;
            let ledger = store.execute(
                "DELETE FROM ledger WHERE (expires_at, serial) IN (
                     SELECT expires_at, serial FROM ledger WHERE expires_at < ? LIMIT ?
                 )",
                params![expired_before, PRUNE_STEP],
            )?;
            Ok(log.max(ledger))
        })
    }

    fn prune_audit(&mut self, through: u64) -> Result<u64> {
        let sql = "DELETE FROM audit WHERE sequence IN (
                       SELECT sequence FROM audit WHERE sequence <= ? ORDER BY sequence LIMIT ?
                   )";
        self.within(WRITE, |store| store.execute(sql, params![through.cast_signed(), PRUNE_STEP]))
    }

    fn scrub(&mut self) -> Result<bool> {
        // Writes must not wait for a backup to end.
        self.connection.busy_timeout(Duration::ZERO)?;
        let is_busy = self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
        self.connection.busy_timeout(LOCK_WAIT)?;
        Ok(!is_busy?)
    }

    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(reader::File(self.path.clone()))
    }
}

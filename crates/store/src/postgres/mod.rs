//! The store that replicas share. A write costs two round trips, and a batch for the ledger one.

mod address;
mod connection;
pub mod inspect;
mod reader;
mod rows;
mod statements;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

pub use address::{Address, AddressError};
use connection::{Connection, Notify, PATIENCE, wait};
use futures_util::future::{try_join, try_join3, try_join4};
use statements::{LOCK, SETTINGS, Statements};
use tokio_postgres::{Client, Error, Row, types::ToSql};

use crate::{
    AuditHead, AuditRow, Beat, Change, FORMAT_VERSION, LedgerRow, Notice, Position, Present, Retention, StoreError,
    backend::{Backend, Batch, EachRecord, PRUNE_STEP, Reader, Result, Tail, missing},
};

const MIGRATIONS: [&str; FORMAT_VERSION as usize] = [include_str!("1.sql")];
const MIGRATION_PATIENCE: Duration = Duration::from_hours(1);
/// What a commit may take for each change, on top of [`PATIENCE`].
const PATIENCE_PER_CHANGE: Duration = Duration::from_micros(200);

pub struct Postgres {
    address: Address,
    notify: Notify,
    /// Tells this handle's notifications from the others'.
    name: String,
    session: Option<Session>,
    connections: u64,
    is_locked: bool,
}

struct Session {
    connection: Connection,
    statements: Statements,
}

fn column<'a, I, T>(items: impl IntoIterator<Item = &'a I>, field: impl Fn(&'a I) -> T) -> Vec<T>
where
    I: 'a,
{
    items.into_iter().map(field).collect()
}

fn kind_and_key(kind: i16, key: &[u8]) -> Result<(u8, &str)> {
    kind.try_into().ok().zip(str::from_utf8(key).ok()).ok_or(StoreError::Damaged("a record's kind or key is not valid"))
}

fn position(row: &Row, first_column: usize) -> Result<Position> {
    Ok(Position {
        revision: row.try_get::<_, i64>(first_column)?.cast_unsigned(),
        mark: row.try_get(first_column + 1)?,
    })
}

async fn missing_migrations(client: &Client) -> Result<&'static [&'static str]> {
    // The catalogue's cache could predate the lock, so this asks the catalogue itself.
    let exists = "SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'bonafide_format'";
    if client.query_opt(exists, &[]).await?.is_none() {
        return Ok(&MIGRATIONS);
    }
    let found: i32 = client.query_one("SELECT version FROM bonafide_format", &[]).await?.try_get(0)?;
    missing(&MIGRATIONS, found.cast_unsigned())
}

/// One replica at a time; the others wait for the lock, and then find nothing left to do.
async fn migrate(client: &Client) -> Result<()> {
    client.batch_execute("SET default_transaction_isolation = 'read committed'").await?;
    client.batch_execute(LOCK).await?;
    for migration in missing_migrations(client).await? {
        client.batch_execute(migration).await?;
        client.batch_execute("UPDATE bonafide_format SET version = version + 1").await?;
    }
    Ok(client.batch_execute("COMMIT").await?)
}

impl Postgres {
    pub fn open(address: Address, notify: Notify) -> Result<Self> {
        let name = fastrand::u64(..).to_string();
        let mut store = Self { address, notify, name, session: None, connections: 0, is_locked: false };
        let connection = store.connect()?;
        if !wait(PATIENCE, missing_migrations(&connection.client))?.is_empty() {
            wait(MIGRATION_PATIENCE, migrate(&connection.client))?;
        }
        store.session = Some(store.begin_session(connection)?);
        Ok(store)
    }

    fn connect(&self) -> Result<Connection> {
        wait(PATIENCE, Connection::open(&self.address, self.name.clone(), self.notify.clone()))
    }

    fn begin_session(&mut self, connection: Connection) -> Result<Session> {
        self.connections += 1;
        let client = &connection.client;
        let ((), statements) =
            wait(PATIENCE, async { Ok(try_join(client.batch_execute(SETTINGS), Statements::prepare(client)).await?) })?;
        (self.notify)(Notice::Audit);
        Ok(Session { connection, statements })
    }

    fn run<T>(&mut self, patience: Duration, work: impl AsyncFnOnce(&Session) -> Result<T>) -> Result<T> {
        self.in_session(|session| wait(patience, work(session)))
    }

    /// After any failure the connection is given up, since nobody knows what state it is in.
    fn in_session<T>(&mut self, work: impl FnOnce(&Session) -> Result<T>) -> Result<T> {
        // A lock does not outlive its connection.
        let session = match self.session.take().filter(|held| self.is_locked || !held.connection.client.is_closed()) {
            Some(session) => session,
            None => self.begin_session(self.connect()?)?,
        };
        let outcome = work(&session);
        self.is_locked &= outcome.is_ok();
        self.session = outcome.is_ok().then_some(session);
        outcome
    }
}

// Joined calls go out in order, without waiting for one another's answers.
impl Session {
    fn client(&self) -> &Client {
        &self.connection.client
    }

    async fn tail(&self, after: u64) -> std::result::Result<Vec<Row>, Error> {
        self.client().query(&self.statements.tail, &[&after.cast_signed()]).await
    }

    async fn record(&self, rows: &[LedgerRow]) -> std::result::Result<(), Error> {
        if !rows.is_empty() {
            let columns: [&(dyn ToSql + Sync); 6] = [
                &column(rows, |row| row.expires_at),
                &column(rows, |row| row.issued_at),
                &column(rows, |row| i64::from(row.node)),
                &column(rows, |row| i64::from(row.key_version)),
                &column(rows, |row| &row.serial),
                &column(rows, |row| &row.id),
            ];
            self.client().execute(&self.statements.record, &columns).await?;
        }
        Ok(())
    }

    async fn append(&self, batch: &Batch<'_>, own_name: &str) -> std::result::Result<(), Error> {
        if !batch.changes.is_empty() {
            let parameters: [&(dyn ToSql + Sync); 6] = [
                &batch.position.map(|position| position.revision.cast_signed()),
                &batch.position.map(|position| position.mark),
                &column(&batch.changes, |change| i16::from(change.kind)),
                &column(&batch.changes, |change| change.key.as_bytes()),
                &column(&batch.changes, |change| change.value.as_deref()),
                &own_name,
            ];
            self.client().execute(&self.statements.append, &parameters).await?;
        }
        Ok(())
    }

    async fn audit(&self, rows: &[AuditRow], own_name: &str) -> std::result::Result<(), Error> {
        if !rows.is_empty() {
            let columns: [&(dyn ToSql + Sync); 10] = [
                &column(rows, |row| row.sequence.cast_signed()),
                &column(rows, |row| row.revision.cast_signed()),
                &column(rows, |row| row.unix_millis),
                &column(rows, |row| row.actor.as_bytes()),
                &column(rows, |row| &row.action),
                &column(rows, |row| row.subject.as_bytes()),
                &column(rows, |row| &row.detail),
                &column(rows, |row| &row.hash),
                &column(rows, |row| &row.seal),
                &own_name,
            ];
            self.client().execute(&self.statements.audit, &columns).await?;
        }
        Ok(())
    }
}

fn tail(rows: Vec<Row>) -> Result<Tail> {
    let (head, mut changes) = (rows.first().ok_or(StoreError::Damaged("its log is empty"))?, Vec::new());
    for row in &rows {
        if let Some(kind) = row.try_get(5)? {
            let (kind, key) = kind_and_key(kind, row.try_get(6)?)?;
            changes.push(Change { kind, key: key.into(), value: row.try_get(7)? });
        }
    }
    Ok(Tail {
        format: head.try_get::<_, i32>(0)?.cast_unsigned(),
        first_revision: head.try_get::<_, i64>(1)?.cast_unsigned(),
        mark: head.try_get(2)?,
        last: position(head, 3)?,
        changes,
    })
}

impl Backend for Postgres {
    fn is_shared(&self) -> bool {
        true
    }

    fn connections(&self) -> u64 {
        self.connections
    }

    fn load(&mut self, kinds: &[RangeInclusive<u8>], each: EachRecord<'_>) -> Result<Position> {
        let read = |client: &Client| kinds.iter().try_for_each(|kinds| reader::records(client, kinds, each));
        self.in_session(|session| reader::in_snapshot(session.client(), read))
    }

    fn record_and_read(&mut self, issued: &[LedgerRow], after: u64) -> Result<Tail> {
        self.run(PATIENCE, async |session| tail(try_join(session.record(issued), session.tail(after)).await?.1))
    }

    fn lock_and_read(&mut self, after: u64) -> Result<(Tail, AuditHead)> {
        let outcome = self.run(PATIENCE, async |session| {
            let (lock, head) =
                (session.client().batch_execute(LOCK), session.client().query_opt(&session.statements.audit_head, &[]));
            let ((), rows, head) = try_join3(lock, session.tail(after), head).await?;
            Ok((tail(rows)?, reader::audit_head(head)?))
        });
        self.is_locked = outcome.is_ok();
        outcome
    }

    fn clear(&mut self) -> Result<()> {
        let sql = "TRUNCATE bonafide_records, bonafide_log, bonafide_ledger, bonafide_audit, bonafide_replicas, bonafide_leases";
        self.run(PATIENCE, async |session| Ok(session.client().batch_execute(sql).await?))
    }

    fn write(&mut self, batch: Batch<'_>, commits: bool) -> Result<()> {
        let (changes, name) = (batch.changes.len().try_into().unwrap_or(u32::MAX), self.name.clone());
        self.run(PATIENCE + PATIENCE_PER_CHANGE * changes, async |session| {
            let end = async { if commits { session.client().batch_execute("COMMIT").await } else { Ok(()) } };
            let (changes, audit) = (session.append(&batch, &name), session.audit(batch.audit, &name));
            Ok(try_join4(changes, audit, session.record(batch.issued), end).await?)
        })?;
        self.is_locked = !commits;
        Ok(())
    }

    fn unlock(&mut self) {
        if std::mem::take(&mut self.is_locked) {
            self.session = None;
        }
    }

    fn beat(&mut self, Beat { replica, report, leases, lease_time }: &Beat) -> Result<()> {
        let name = self.name.clone();
        let parameters: [&(dyn ToSql + Sync); 5] = [&&**replica, report, leases, &lease_time.as_secs_f64(), &name];
        self.run(PATIENCE, async |session| {
            Ok(session.client().execute(&session.statements.beat, &parameters).await?)
        })?;
        Ok(())
    }

    fn roll(&mut self) -> Result<Vec<Present>> {
        let rows =
            self.run(PATIENCE, async |session| Ok(session.client().query(&session.statements.roll, &[]).await?))?;
        let present = |row: &Row| {
            let age = Duration::try_from_secs_f64(row.try_get(1)?).unwrap_or(Duration::MAX);
            Ok(Present { replica: row.try_get(0)?, age, report: row.try_get(2)?, leases: row.try_get(3)? })
        };
        rows.iter().map(present).collect()
    }

    fn leave(&mut self, replica: &str) -> Result<()> {
        let name = self.name.clone();
        self.run(PATIENCE, async |session| {
            Ok(session.client().execute(&session.statements.leave, &[&replica, &name]).await.map(drop)?)
        })
    }

    fn prune(&mut self, Retention { commits, expired_before, silence }: Retention) -> Result<u64> {
        let parameters: [&(dyn ToSql + Sync); 4] =
            [&i64::from(commits), &expired_before, &silence.as_secs_f64(), &i64::from(PRUNE_STEP)];
        self.run(PATIENCE, async |session| {
            let removed: i64 = session.client().query_one(&session.statements.prune, &parameters).await?.try_get(0)?;
            Ok(removed.cast_unsigned())
        })
    }

    fn prune_audit(&mut self, through: u64) -> Result<u64> {
        let parameters: [&(dyn ToSql + Sync); 2] = [&through.cast_signed(), &i64::from(PRUNE_STEP)];
        self.run(PATIENCE, async |session| {
            Ok(session.client().execute(&session.statements.prune_audit, &parameters).await?)
        })
    }

    fn reader(&self) -> Arc<dyn Reader> {
        Arc::new(self.address.clone())
    }
}

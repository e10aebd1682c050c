//! Looking at the embedded store without changing it.

use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use super::{MIGRATIONS, READ, Sqlite, reader};
use crate::{
    Position, StoreError,
    backend::{EachRecord, Result},
};

/// Checks the file's pages, and hands over every record. It may be in use.
pub fn inspect_file(path: &Path, each: EachRecord<'_>) -> Result<Position> {
    let absolute = std::path::absolute(path)?;
    let name = absolute.to_string_lossy().replace('%', "%25").replace('?', "%3f").replace('#', "%23");
    // Without a write-ahead log nobody has the store open, and a reader would leave a new log behind.
    let access = if Path::new(&format!("{}-wal", absolute.display())).exists() { "mode=ro" } else { "immutable=1" };
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let connection = Connection::open_with_flags(format!("file://{name}?{access}"), flags)?;
    Sqlite { connection, path: path.into() }.within(READ, |store| {
        if store.missing_migrations()?.len() == MIGRATIONS.len() {
            return Ok(Position::default());
        }
        let verdict: String = store.connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(StoreError::Damaged("SQLite's check of its pages failed"));
        }
        reader::records(&store.connection, &(0..=u8::MAX), each)?;
        reader::last(&store.connection)
    })
}

//! Looking at the shared store without changing it.

use super::{
    Address, MIGRATIONS,
    connection::{PATIENCE, wait},
    missing_migrations, reader,
};
use crate::{
    Position,
    backend::{EachRecord, Result},
};

/// Hands over every record. A database without our tables is left without them.
pub fn inspect_database(address: &Address, each: EachRecord<'_>) -> Result<Position> {
    let connection = reader::connect(address)?;
    if wait(PATIENCE, missing_migrations(&connection.client))?.len() == MIGRATIONS.len() {
        return Ok(Position::default());
    }
    reader::in_snapshot(&connection.client, |client| reader::records(client, &(0..=u8::MAX), each))
}

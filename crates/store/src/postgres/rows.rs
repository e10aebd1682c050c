//! Reading a long answer in batches, so that neither memory nor the wait for an answer grows with its length.

use std::{mem, ops::ControlFlow, pin::pin, time::Duration};

use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_postgres::{Client, Row, RowStream, types::ToSql};

use super::connection::{PATIENCE, block_on, wait, within};
use crate::{StoreError, backend::Result};

const LONGEST_SILENCE: Duration = PATIENCE.saturating_mul(4);
/// The driver yields 8 KiB at a time, and waking the caller's thread for each costs more than reading it.
const BATCH_BYTES: usize = 128 << 10;

struct Batch {
    rows: Vec<Row>,
    is_last: bool,
}

pub fn stream(
    client: &Client,
    sql: &str,
    parameters: &[&(dyn ToSql + Sync)],
    mut each: impl FnMut(&Row) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let (sender, mut batches) = mpsc::channel(2);
    wait(LONGEST_SILENCE, async {
        let rows = client.query_raw(sql, parameters.iter().copied()).await?;
        tokio::spawn(async move {
            let last = gather(rows, &sender).await.map(|rows| Batch { rows, is_last: true });
            let _or_the_caller_has_enough = sender.send(last).await;
        });
        Ok(())
    })?;
    let cut_short = || Err(StoreError::Postgres("an answer was cut short".into()));
    loop {
        let Batch { rows, is_last } = block_on(async { batches.recv().await.unwrap_or_else(cut_short) })?;
        for row in &rows {
            if each(row)?.is_break() {
                return Ok(());
            }
        }
        if is_last {
            return Ok(());
        }
    }
}

/// Sends each full batch, and returns the rows that are left.
async fn gather(rows: RowStream, sender: &mpsc::Sender<Result<Batch>>) -> Result<Vec<Row>> {
    let (mut arrivals, mut rows, mut bytes) = (pin!(rows.ready_chunks(64)), Vec::new(), 0);
    while let Some(arrived) = within(LONGEST_SILENCE, async { Ok(arrivals.next().await) }).await? {
        for row in arrived {
            let row = row?;
            bytes += row.raw_size_bytes();
            rows.push(row);
        }
        if bytes >= BATCH_BYTES {
            bytes = 0;
            if sender.send(Ok(Batch { rows: mem::take(&mut rows), is_last: false })).await.is_err() {
                break;
            }
        }
    }
    Ok(rows)
}

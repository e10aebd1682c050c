//! A backup of the fleet's store while SVIDs are being signed, and its restore into a new store of the same kind.

use std::{process::Command, time::Instant};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::Value;

use super::{
    Scenario,
    fleet::{
        Store,
        postgres::Postgres,
        stage::Stage,
        table::{self, Column},
    },
};
use crate::{
    client::id,
    deployment::{ADMIN_SOCKET, bonafide},
    row::{Kind, Row},
    run::{Run, millis, percentile},
};

const ROWS: [Row; 6] = [
    Row::new("backup-entries", "Entries", Kind::Count),
    Row::new("backup-write", "A backup", Kind::Millis).under(30_000.0),
    Row::new("backup-restore", "A restore", Kind::Millis).under(30_000.0),
    Row::new("backup-signed", "X.509-SVIDs signed during the backup, 1 in flight", Kind::Count),
    Row::new("backup-median", "One of those, p50", Kind::Millis),
    Row::new("backup-slowest", "The slowest of those", Kind::Millis).under(1000.0),
];
pub const SCENARIO: Scenario = Scenario { rows: &ROWS, measure: |run| Box::pin(measure(run)) };

/// What the command prints, and its time in ms.
fn timed(mut command: Command) -> Result<(Value, f64)> {
    let (start, output) = (Instant::now(), command.args(["--output", "json"]).output()?);
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok((serde_json::from_slice(&output.stdout)?, millis(start.elapsed())))
}

async fn measure<'a>(run: &'a Run<'a>) -> Result<()> {
    for &store in &run.fleet.stores {
        for (row, value) in ROWS.iter().zip(back_up_and_restore(run, store).await?) {
            table::record(run, row, Column::Full(store), value);
        }
    }
    Ok(())
}

async fn back_up_and_restore<'a>(run: &'a Run<'a>, store: Store) -> Result<[f64; 6]> {
    let (nodes, each) = (usize::try_from(run.fleet.fleet_size)?, usize::try_from(run.fleet.fleet_entries)?);
    let mut stage = Stage::start(run, store).await?;
    let members = stage.join(stage.tokens(nodes).await?, true).await?;
    stage.fill(&members, each).await?;

    let (file, workload) = (stage.server.file("backup"), id("meanwhile")?);
    let mut command = Command::new(&run.programs.bonafide);
    command.arg("backup").arg(&file).arg("--server").arg(stage.server.file(ADMIN_SOCKET));
    let (backup, mut waits) = (tokio::task::spawn_blocking(move || timed(command)), Vec::new());
    while !backup.is_finished() {
        let start = Instant::now();
        stage.admin.mint_x509(&workload).await?;
        waits.push(millis(start.elapsed()));
    }
    let (_, writing) = backup.await??;
    stage.server.stop(Signal::KILL)?;

    let database = if store == Store::Postgres { Some(Postgres::start().await?) } else { None };
    let mut command = bonafide(run.programs, "restore", &stage.server.file("restored"));
    command.arg(&file).arg("--kek-file").arg(stage.server.file("kek"));
    command.arg("--other-journal").arg(stage.server.file("journal"));
    if let Some(database) = &database {
        command.args(["--store", &database.url()]);
    }
    let (restored, restoring) = tokio::task::spawn_blocking(move || timed(command)).await??;
    let entries = nodes * each;
    ensure!(restored["entries"] == entries && restored["nodes"] == nodes, "something is missing: {restored}");
    Ok([entries as f64, writing, restoring, waits.len() as f64, percentile(&waits, 50)?, percentile(&waits, 100)?])
}

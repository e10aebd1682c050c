//! `import spire` with many entries. A second Bonafide serves SPIRE's API, so that the time is all ours.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use crate::{
    client::{entry, id},
    deployment::{ADMIN_SOCKET, Deployment, Tuning},
    row::{Kind, Row},
    run::{Run, millis},
    scenarios::Scenario,
};

const FIRST: Row = Row::new("import-first", "Import 100,000 entries through SPIRE's API", Kind::Millis).under(10_000.0);
const AGAIN: Row = Row::new("import-again", "Repeat that import", Kind::Millis).under(10_000.0);
pub const SCENARIO: Scenario = Scenario { rows: &[FIRST, AGAIN], measure: |run| Box::pin(measure(run)) };

const ENTRIES: usize = 100_000;
const BATCH: usize = 5000;
const NODES: usize = 1000;

async fn measure(run: &Run<'_>) -> Result<()> {
    let (source, ours) = (Deployment::start(run, Tuning::Load).await?, Deployment::start(run, Tuning::Load).await?);
    let numbered =
        |number| Ok(entry(&id(&format!("ns/default/sa/app-{number}"))?, &id(&format!("node-{}", number % NODES))?));
    for first in (0..ENTRIES).step_by(BATCH) {
        source.admin.create_quietly((first..first + BATCH).map(numbered).collect::<Result<_>>()?).await?;
    }
    for (row, counted_as) in [(&FIRST, "created"), (&AGAIN, "unchanged")] {
        let mut import = Command::new(&run.programs.bonafide);
        import.args(["import", "spire", "--output", "json", "--from"]).arg(source.server.file(ADMIN_SOCKET));
        import.arg("--server").arg(ours.server.file(ADMIN_SOCKET)).env_clear().kill_on_drop(true);
        let start = Instant::now();
        let done = import.output().await?;
        let taken = millis(start.elapsed());
        ensure!(done.status.success(), "the import failed: {}", String::from_utf8_lossy(&done.stderr));
        let report: Value = serde_json::from_slice(&done.stdout)?;
        ensure!(report["imported"]["entry"][counted_as] == ENTRIES, "the import reports {}", report["imported"]);
        run.record_percentile(row, &[taken], 50)?;
    }
    ensure!(ours.admin.list(ENTRIES).await?.len() == ENTRIES, "not every entry has arrived");
    Ok(())
}

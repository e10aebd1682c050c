//! The entry rows again with a large store, to show how their cost grows.

use anyhow::Result;

use super::{
    Scenario,
    entries::{BATCH, Create, List, admins, fill},
    memory::resident,
};
use crate::{
    deployment::{Deployment, Tuning},
    row::{Kind, Row},
    run::Run,
    system::System,
};

const CREATE: Row = Row::new("large-create-single", "100,000 stored: create an entry, singly", Kind::SerialCpu);
const CREATE_BATCH: Row =
    Row::new("large-create-batch", "100,000 stored: create an entry, in batches of 50", Kind::SerialCpu);
const LIST: Row = Row::new("large-list", "100,000 stored: list entries, each", Kind::SerialCpu);
const MEMORY: Row = Row::new("large-memory", "100,000 stored: the server's memory", Kind::Memory);
pub const SCENARIO: Scenario =
    Scenario { rows: &[CREATE, CREATE_BATCH, LIST, MEMORY], measure: |run| Box::pin(measure(run)) };

const STORED: usize = 100_000;

async fn measure(run: &Run<'_>) -> Result<()> {
    // Filling SPIRE would take minutes.
    if run.system != System::Bonafide {
        return Ok(());
    }
    let deployment = Deployment::start(run, Tuning::Load).await?;
    let admins = &admins(&deployment).await?;
    let list = List { admins, stored: fill(&deployment, STORED).await? };
    resident(run, &MEMORY, &deployment, &deployment.server).await?;
    for line in run.lines(&LIST) {
        run.cpu(line, &deployment, &list).await?;
    }
    for (row, batch) in [(&CREATE, 1), (&CREATE_BATCH, BATCH)] {
        for line in run.lines(row) {
            run.cpu(line, &deployment, &Create { admins, batch }).await?;
        }
    }
    Ok(())
}

//! The resident memory of a server and an agent at rest, and of an agent with many streams.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::FutureExt;

use super::Scenario;
use crate::{
    client::{X509Stream, check_fetched},
    daemon::Daemon,
    deployment::{Deployment, Tuning},
    row::{Kind, Row},
    run::Run,
};

const SERVER: Row = Row::new("memory-server", "Memory: idle server", Kind::Memory).times_lower(5.0);
const AGENT: Row = Row::new("memory-agent", "Memory: idle agent", Kind::Memory).times_lower(5.0);
const STREAMS: Row = Row::new("memory-streams", "Memory: agent with 1,000 streams", Kind::Memory).times_lower(4.0);
pub const SCENARIO: Scenario = Scenario { rows: &[SERVER, AGENT, STREAMS], measure: |run| Box::pin(measure(run)) };

const STREAM_COUNT: usize = 1000;

async fn measure(run: &Run<'_>) -> Result<()> {
    let deployment = Deployment::with_agent(run, Tuning::Load).await?;
    let agent = deployment.agent()?;
    resident(run, &SERVER, &deployment, &deployment.server).await?;
    resident(run, &AGENT, &deployment, &agent.daemon).await?;

    let mut streams = Vec::new();
    for _ in 0..STREAM_COUNT {
        let (stream, first) = X509Stream::open(&agent.socket).await?;
        check_fetched(&first, &agent.workload, &deployment.trust)?;
        streams.push(stream);
    }
    resident(run, &STREAMS, &deployment, &agent.daemon).await?;
    let ended = streams.iter_mut().filter_map(|stream| stream.next().now_or_never()?.err()).count();
    ensure!(ended == 0, "the agent ended {ended} of the streams");
    Ok(())
}

/// Records the median of a few readings.
pub async fn resident(run: &Run<'_>, row: &Row, deployment: &Deployment<'_>, daemon: &Daemon) -> Result<()> {
    if run.lines(row).next().is_none() {
        return Ok(());
    }
    let mut readings = Vec::new();
    for _ in run.rounds(deployment, 3, Duration::MAX) {
        tokio::time::sleep(Duration::from_millis(250)).await;
        readings.push(daemon.resident_mebibytes()?);
    }
    run.record_percentile(row, &readings, 50)
}

//! From starting an agent that has never run to its first SVID.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;

use super::Scenario;
use crate::{
    deployment::{Deployment, Tuning},
    row::{Kind, Row},
    run::{Run, millis},
    system::System,
};

const STARTUP: Row = Row::new("startup", "Agent start and join to first SVID, wall", Kind::Wall).times_lower(10.0);
pub const SCENARIO: Scenario = Scenario { rows: &[STARTUP], measure: |run| Box::pin(measure(run)) };

const SAMPLES: usize = 5;

async fn measure(run: &Run<'_>) -> Result<()> {
    let deployment = Deployment::start(run, Tuning::Latency).await?;
    let mut registrations = Vec::new();
    let mut sample = async || {
        if registrations.is_empty() {
            registrations = try_join_all((0..=SAMPLES).map(|_| deployment.register())).await?;
            deployment.let_entries_load().await;
        }
        let agent = deployment.join(registrations.pop().context("no node is registered")?).await?;
        if run.system == System::SpireDefault {
            // It lets one address attest once a second, and that wait is no part of starting an agent.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        anyhow::Ok(millis(agent.startup))
    };
    // The first start reads the binary from disk.
    sample().await?;
    let mut samples = Vec::new();
    for _ in run.rounds(&deployment, SAMPLES, Duration::from_secs(20)) {
        samples.push(sample().await?);
    }
    run.record_percentile(&STARTUP, &samples, 50)
}

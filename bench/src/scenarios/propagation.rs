//! From asking for a new entry to its SVID arriving on a stream that is already open.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Scenario;
use crate::{
    client::{X509Stream, check_fetched, entry, id},
    deployment::{Deployment, Tuning},
    load::unique,
    row::{Kind, Row},
    run::{Run, millis},
};

const P50: Row =
    Row::new("propagation-p50", "New entry to its SVID on an open stream, wall, p50", Kind::Wall).times_lower(25.0);
const P99: Row =
    Row::new("propagation-p99", "New entry to its SVID on an open stream, wall, p99", Kind::Wall).times_lower(20.0);
pub const SCENARIO: Scenario = Scenario { rows: &[P50, P99], measure: |run| Box::pin(measure(run)) };

const SAMPLES: usize = 300;
const SAMPLES_FOR_P99: usize = 100;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A system that doesn't poll gets the pauses of tuned SPIRE, so that its caches are no warmer.
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

async fn measure(run: &Run<'_>) -> Result<()> {
    let deployment = Deployment::with_agent(run, Tuning::Latency).await?;
    let (mut stream, _) = X509Stream::open(&deployment.agent()?.socket).await?;
    // A warm-up on default SPIRE would take seconds, and be lost in them.
    if deployment.interval <= SHORTEST_PERIOD {
        sample(&deployment, &mut stream).await?;
    }
    let mut samples = Vec::new();
    for _ in run.rounds(&deployment, SAMPLES, TIME_LIMIT) {
        // The last sample ended on a tick of SPIRE's timer. This puts the next at a random point between two.
        tokio::time::sleep(deployment.interval.max(SHORTEST_PERIOD).mul_f64(fastrand::f64())).await;
        samples.push(millis(sample(&deployment, &mut stream).await?));
    }
    if samples.len() >= SAMPLES_FOR_P99 {
        run.record_percentile(&P99, &samples, 99)?;
    }
    run.record_percentile(&P50, &samples, 50)
}

pub async fn sample(deployment: &Deployment<'_>, stream: &mut X509Stream) -> Result<Duration> {
    let id = id(&unique("arrival"))?;
    let entries = vec![entry(&id, &deployment.agent()?.node)];
    let start = Instant::now();
    let arrival = async {
        loop {
            let svids = stream.next().await?;
            if svids.iter().any(|svid| svid.spiffe_id == id.as_str()) {
                return Ok((start.elapsed(), svids));
            }
        }
    };
    let (created, (latency, svids)) = tokio::try_join!(deployment.admin.create(entries), arrival)?;
    check_fetched(&svids, &id, &deployment.trust)?;
    // Each response holds all of the caller's SVIDs, and would otherwise grow from sample to sample.
    deployment.admin.delete(created).await?;
    Ok(latency)
}

//! The process: waiting for an identity, following the configuration file, and shutting down.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bonafide_core::Freshness;
use bonafide_policy::{DecisionLog, NextSink};
use bonafide_runtime::{Shutdown, config::ObserveOptions, listen, observe::Observer};
use bonafide_sink::Sink;
use bonafide_tls::clock;
use bonafide_workload::{Canaries, Client, Error, LiveTrust, X509Source, receiver::Gate, retry};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use crate::{
    config::Config, config_file::ConfigFile, connection::Common, metrics::Metrics, proxy::Proxy, workers::Workers,
};

const LOOK_EVERY: Duration = Duration::from_millis(400);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The TOML file with the listeners and routes. It is read again on SIGHUP and when it changes
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// Only check the file, and exit
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub observe: ObserveOptions,
}

/// Serves `config`, which was read from `file`, until the shutdown.
pub async fn run(mut file: ConfigFile, config: Config, observer: Observer, shutdown: Shutdown) -> anyhow::Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    listen::raise_descriptor_limit();
    crate::linux::keep_freed_memory();
    let next_log = NextSink::default();
    next_log.set(Sink::open(&config.decision_log)?);
    let log = DecisionLog::following(next_log.clone())?;
    let client = Client::new(config.agent()?);
    let (identity, trust, canaries, gate) = tokio::select! {
        connected = connect(&client, &config, Arc::new(log)) => connected?,
        () = shutdown.begun() => return Ok(()),
    };
    let (workers, _threads) = Workers::start(config.threads)?;
    let workers = Arc::new(workers);
    let metrics = Metrics::new(&observer, gate.clone(), identity.clone(), workers.clone());
    let id = identity.svid()?.id().clone();
    let common = Arc::new(Common {
        client,
        identity,
        id,
        trust,
        gate,
        canaries,
        workers,
        metrics,
        strangers: Default::default(),
    });
    let mut proxy = match Proxy::start(config, common.clone()) {
        Ok(proxy) => proxy,
        Err(error) => {
            common.gate.close().await;
            return Err(error);
        }
    };
    let checked = common.clone();
    observer.ready_when(move || readiness(&checked));
    tracing::info!(id = %common.identity.svid()?.id(), "the proxy is ready");

    let follow = async {
        let mut is_agent_gone = false;
        loop {
            let is_asked = timeout(LOOK_EVERY, hangups.recv()).await.is_ok();
            if file.is_due(is_asked) {
                match reload(&file.path, &mut proxy, &next_log).await {
                    Ok(()) => {
                        common.metrics.reloaded("ok");
                        tracing::info!("reloaded the configuration");
                    }
                    Err(error) => {
                        common.metrics.reloaded("failed");
                        tracing::error!(reason = format!("{error:#}"), "can't reload; the old configuration stays");
                    }
                }
            }
            proxy.report_unserved();
            proxy.report_ungrouped();
            let problem = common.gate.problem();
            if std::mem::replace(&mut is_agent_gone, problem.is_some()) != problem.is_some() {
                match problem {
                    Some(error) => tracing::warn!(reason = error.to_string(), "no updates come from the agent"),
                    None => tracing::info!("updates come from the agent again"),
                }
            }
        }
    };
    tokio::select! {
        () = follow => {}
        () = shutdown.begun() => {}
    }
    proxy.close().await;
    if !common.gate.close().await {
        tracing::warn!("the last counts did not reach the server; see `migration status`");
    }
    Ok(())
}

/// Waits for the agent, and for an entry, for as long as they may still come.
async fn connect(
    client: &Client,
    config: &Config,
    log: Arc<DecisionLog>,
) -> Result<(X509Source, LiveTrust, Canaries, Gate), Error> {
    let attempt = || async {
        let identity = X509Source::connect(client, config.choice()).await?;
        let (trust, canaries) = (LiveTrust::connect(client).await?, Canaries::connect(client).await?);
        Ok((identity, trust, canaries, Gate::connect(client, log.clone()).await?))
    };
    let mut patience = Duration::ZERO;
    loop {
        match retry(patience, attempt).await {
            Err(error) if error.may_pass() => tracing::warn!(reason = error.to_string(), "waiting for an identity"),
            outcome => return outcome,
        }
        patience = Duration::from_secs(30);
    }
}

/// Stale trust leaves it ready: low-risk calls are still served, and every replica would be stale at once.
fn readiness(common: &Common) -> Result<(), String> {
    common.identity.svid().map_err(|error| error.to_string())?;
    let trust = &common.gate.rules().trust;
    if trust.freshness(trust.domain.as_str(), clock::now()) == Freshness::Expired {
        return Err("trust has expired: it was not confirmed within max_stale".into());
    }
    if common.gate.log().is_failing() {
        return Err("the decision log can't be written".into());
    }
    Ok(())
}

async fn reload(path: &Path, proxy: &mut Proxy, next_log: &NextSink) -> anyhow::Result<()> {
    let (path, present_log, rotated) = (path.to_owned(), proxy.config.decision_log.clone(), next_log.clone());
    // This thread also serves calls, which must not wait for a disk.
    let read = tokio::task::spawn_blocking(move || {
        // The log is rotated even if the configuration is bad.
        let reopened = Sink::open(&present_log).map(|file| rotated.set(file));
        let config = Config::load(&path)?;
        let moved = if config.decision_log == present_log {
            reopened.map(|()| None)
        } else {
            Sink::open(&config.decision_log).map(Some)
        };
        anyhow::Ok((config, moved?))
    });
    let (config, moved_log) = read.await??;
    proxy.apply(config)?;
    if let Some(file) = moved_log {
        next_log.set(file);
    }
    Ok(())
}

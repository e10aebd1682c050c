//! The Bonafide agent: it follows the server for this node's entries, and serves their SVIDs to attested processes.

mod agent;
mod api;
mod attest;
mod bundles;
mod checkup;
mod decisions;
mod entries;
mod fair;
mod held_over;
mod jwt;
mod linux;
mod metrics;
mod options;
mod watchers;
mod x509;

use std::time::Duration;

use bonafide_client::Node;
use bonafide_runtime::{Shutdown, config::required, listen, observe::Observer};
pub use checkup::examine;
pub use options::{Mode, Options, SdsOptions};
use tokio::signal::unix::Signal;

use crate::{agent::Agent, api::Api, attest::Attestor, metrics::Metrics, x509::Lane};

/// How long callers get to read why their streams ended.
const DRAIN: Duration = Duration::from_millis(250);

/// Serves until the shutdown begins, or until the node can't go on without an operator.
///
/// Each of `hangups` opens the decision log again.
pub async fn run(
    options: Options,
    observer: Observer,
    shutdown: Shutdown,
    hangups: Option<Signal>,
) -> anyhow::Result<()> {
    let data_dir = required(options.data_dir.as_ref(), "data-dir")?;
    let path = required(options.socket.as_ref(), "socket")?;
    let (mode, group) = options.socket_access()?;
    let node = Node::open(data_dir, options.invite()?, options.node.source()?)?;
    let node = node.with_servers(options.servers.as_deref())?;
    // Before joining, so that a socket that can't be had doesn't cost the invite.
    let socket = listen::unix(path, mode, group)?;
    tracing::info!(socket = path.to_string_lossy().as_ref(), "serving the Workload API");

    let attestor = Attestor::new(&options)?;
    let agent = Agent::new(node.link(), attestor, Metrics::new(&observer), &options)?;
    let api = Api::new(agent.clone(), listen::raise_descriptor_limit());
    metrics::watch(&observer, api.clone());
    let checked = agent.clone();
    observer.ready_when(move || checked.readiness());
    let for_crl = agent.clone();
    observer.serve_page("/crl.pem", move || {
        let crls = for_crl.state.lock().bundles.crls.clone();
        (!crls.is_empty()).then(|| bonafide_core::pem::encode("X509 CRL", crls))
    });

    let tasks = Shutdown::default();
    tasks.spawn(agent.clone().keep_time());
    tasks.spawn(agent.clone().report_counts());
    if let Some(hangups) = hangups {
        tasks.spawn(decisions::reopen_on(hangups, agent.clone()));
    }
    tasks.spawn(x509::sign_forever(agent.clone(), Lane::Demand));
    tasks.spawn(x509::sign_forever(agent.clone(), Lane::Background));
    tasks.spawn(api.clone().serve(socket, tasks.clone()));
    // While the node still has its connection.
    let stopped = async {
        shutdown.begun().await;
        agent.stop();
        agent.report_last_counts().await;
    };
    let outcome = tokio::select! {
        error = node.run(&*agent) => Err(error),
        () = stopped => Ok(()),
    };
    agent.stop();
    tasks.begin();
    // A caller that doesn't read must not hold up the exit.
    let _ = tokio::time::timeout(DRAIN, api.drained()).await;
    // It fails only if the runtime is going away.
    let _ = tokio::task::spawn_blocking(move || agent.decisions.close()).await;
    outcome
}

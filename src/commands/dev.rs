//! `bonafide dev`: a real server and a real agent in one process, joined over loopback.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use bonafide_core::{Entry, Selector, SpiffeId, TrustDomain};
use bonafide_proto::{
    channel::Channel,
    v1::{self, admin_client::AdminClient},
};
use bonafide_runtime::{
    config::{self, ObserveOptions, Span},
    files, fill_from,
};
use bonafide_server::{ADMIN_SOCKET, Server};
use serde::Deserialize;
use tonic::Code;

use super::daemon;

const AGENT_SOCKET: &str = "agent.sock";

#[derive(clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Args {
    /// TOML file with these options, written with underscores. Flags win
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// The trust domain [default: dev.test]
    #[arg(long, value_name = "TD")]
    trust_domain: Option<TrustDomain>,
    /// Where the state, admin.sock and agent.sock are kept [default: bonafide-dev-UID in the temporary directory]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Lifetime of X.509-SVIDs [default: 15m]
    #[arg(long, value_name = "T")]
    x509_ttl: Option<Span>,
    /// Lifetime of JWT-SVIDs [default: 5m]
    #[arg(long, value_name = "T")]
    jwt_ttl: Option<Span>,
    #[command(flatten)]
    #[serde(default)]
    observe: ObserveOptions,
}

pub async fn run(mut args: Args) -> anyhow::Result<()> {
    if let Some(path) = &args.config {
        let file: Args = config::load(path)?;
        fill_from!(args, file: trust_domain, data_dir, x509_ttl, jwt_ttl);
        args.observe = args.observe.or(file.observe);
    }
    let uid = rustix::process::geteuid().as_raw();
    let domain = args.trust_domain.map_or_else(|| "dev.test".parse(), Ok)?;
    let directory = args.data_dir.unwrap_or_else(|| std::env::temp_dir().join(format!("bonafide-dev-{uid}")));
    // Other users may reach the Workload API. Everything else in here is owner-only by itself.
    files::own_directory(&directory, 0o755)?;
    let directory = std::path::absolute(directory)?;

    let (observer, shutdown) = daemon::start(&args.observe)?;
    // The server's check alone would pass before the agent has added its own.
    let starting = Arc::new(());
    let watched = Arc::downgrade(&starting);
    observer.ready_when(move || if watched.strong_count() == 0 { Ok(()) } else { Err("starting".into()) });
    let options = bonafide_server::Options {
        trust_domain: Some(domain.clone()),
        data_dir: Some(directory.clone()),
        listen: Some(([127, 0, 0, 1], 0).into()),
        x509_ttl: args.x509_ttl,
        jwt_ttl: args.jwt_ttl,
        ..Default::default()
    };
    let server = Server::start(options, &observer, &shutdown).await?;
    let (id, invite) = register(&directory, &domain, uid).await?;
    let options = bonafide_agent::Options {
        join: Some(invite),
        data_dir: Some(directory.join("agent")),
        socket: Some(directory.join(AGENT_SOCKET)),
        ..Default::default()
    };
    let shown = directory.display();
    let welcome = format!(
        "Your user is {id}. In another terminal:\n\n  \
         export SPIFFE_ENDPOINT_SOCKET=unix://{shown}/{AGENT_SOCKET}\n  \
         export BONAFIDE_SERVER=unix://{shown}/{ADMIN_SOCKET}\n  \
         bonafide svid fetch x509\n\n"
    );
    // A closed standard output is no reason to stop serving.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), welcome.as_bytes());
    drop(starting);
    let outcome = bonafide_agent::run(options, observer, shutdown.clone(), None).await;
    shutdown.begin();
    server.stopped().await;
    outcome
}

/// Gives this user an identity on the one node, and returns it with the agent's invite.
async fn register(directory: &Path, domain: &TrustDomain, uid: u32) -> anyhow::Result<(SpiffeId, String)> {
    let mut admin = AdminClient::new(Channel::unix(&directory.join(ADMIN_SOCKET)).await?);
    let (id, node) = (SpiffeId::from_parts(domain.as_str(), "/dev")?, SpiffeId::from_parts(domain.as_str(), "/node")?);
    let entry = Entry::new(id.clone(), node.clone(), [Selector::new("unix", &format!("uid:{uid}"))?]);
    match admin.create_entry(v1::Entry::from(&entry)).await {
        Err(status) if status.code() != Code::AlreadyExists => return Err(status.into()),
        _ => {}
    }
    // Only the agent can tell whether its key still renews. If so, it takes just the new port, and the token expires.
    let request = v1::CreateInviteRequest { id: node.to_string(), ttl: 60, address: String::new() };
    let invite = admin.create_invite(request).await?;
    Ok((id, invite.into_inner().line))
}

//! `bonafide server` and `bonafide agent`.

use bonafide_server::Server;
use tokio::signal::unix::{SignalKind, signal};

pub use crate::startup::start;

pub async fn server(options: bonafide_server::Options) -> anyhow::Result<()> {
    let options = options.with_file()?;
    let (observer, shutdown) = start(&options.observe)?;
    Server::start(options, &observer, &shutdown).await?.stopped().await;
    Ok(())
}

pub async fn agent(options: bonafide_agent::Options) -> anyhow::Result<()> {
    let options = options.with_file()?;
    let (observer, shutdown) = start(&options.observe)?;
    bonafide_agent::run(options, observer, shutdown, Some(signal(SignalKind::hangup())?)).await
}

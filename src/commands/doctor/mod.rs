//! `bonafide doctor`.

mod agent;
mod server;

use anyhow::ensure;
use bonafide_runtime::{
    checkup::{Checkup, Finding, Level},
    config::Usage,
};
use bonafide_workload::{Address, Client, ENDPOINT_VARIABLE};
use serde_json::json;

use super::{admin::ServerArgs, endpoint::Endpoint};
use crate::exit::ExitCode;
use crate::output::{Output, printable};

#[derive(clap::Args)]
pub struct Args {
    /// Without one, it asks the server and the agent that the flags or the environment name
    #[command(subcommand)]
    daemon: Option<Daemon>,
    /// Exit with 1 on a warning too
    #[arg(long, global = true)]
    strict: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoint: Endpoint,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Daemon {
    /// Check the server that these options would start, whether or not it runs
    Server(Box<bonafide_server::Options>),
    /// Check the agent that these options would start, whether or not it runs
    Agent(Box<bonafide_agent::Options>),
    /// Check the proxy that these options would start, whether or not it runs
    Proxy(Box<bonafide_proxy::Options>),
    /// Check the token signer that these options would start, whether or not it runs
    Signer(Box<bonafide_ksa::Options>),
}

impl Daemon {
    async fn examine(self, checkup: &mut Checkup) {
        match self {
            Self::Server(options) => {
                if let Some(socket) = bonafide_server::examine(*options, checkup).await {
                    let channel = bonafide_proto::channel::Channel::unix(&socket).await;
                    server::ask(channel.map_err(Into::into), false, checkup).await;
                }
            }
            Self::Agent(options) => {
                if let Some(socket) = bonafide_agent::examine(*options, checkup).await {
                    agent::ask(&Client::new(Address::Unix(socket)), None, checkup).await;
                }
            }
            Self::Proxy(options) => {
                if let Some((client, choice)) = bonafide_proxy::examine(*options, checkup).await {
                    agent::ask(&client, Some(&choice), checkup).await;
                }
            }
            Self::Signer(options) => bonafide_ksa::examine(*options, checkup).await,
        }
    }
}

async fn ask_running(server: &ServerArgs, endpoint: &Endpoint, checkup: &mut Checkup) -> anyhow::Result<()> {
    let has_agent = endpoint.socket.is_some() || std::env::var(ENDPOINT_VARIABLE).is_ok_and(|value| !value.is_empty());
    let nothing = "name a daemon, as in `bonafide doctor server --config FILE`, or pass --server or --socket";
    ensure!(has_agent || server.address().is_some(), Usage(nothing.into()));
    if let Some(address) = server.address() {
        match server.connect().await {
            Err(error) if error.is::<Usage>() => return Err(error),
            channel => server::ask(channel, address.starts_with("https://"), checkup).await,
        }
    }
    if has_agent {
        agent::ask(&endpoint.client()?, None, checkup).await;
    }
    Ok(())
}

fn describe(finding: &Finding) -> String {
    let level = match finding.level {
        Level::Ok => "ok",
        Level::Warning => "WARNING",
        Level::Failure => "FAILURE",
    };
    let advice = finding.advice.map_or(String::new(), |advice| format!("{:25}-> {advice}\n", ""));
    format!("{level:9}{:16}{}\n{advice}", finding.check, printable(&finding.message))
}

pub async fn run(Args { daemon, strict, output, endpoint, server }: Args) -> anyhow::Result<ExitCode> {
    let mut checkup = Checkup::default();
    match daemon {
        Some(daemon) => daemon.examine(&mut checkup).await,
        None => ask_running(&server, &endpoint, &mut checkup).await?,
    }
    let findings = checkup.findings;
    let count = |level: Level| findings.iter().filter(|finding| finding.level == level).count();
    let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
    output.print(&json!({ "failures": failures, "warnings": warnings, "findings": findings }), || {
        format!("{}\nFailures: {failures}. Warnings: {warnings}.", findings.iter().map(describe).collect::<String>())
    })?;
    Ok(if failures > 0 || (strict && warnings > 0) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

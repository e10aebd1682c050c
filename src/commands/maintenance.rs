//! `bonafide maintenance`: runs a command under a lease that holds off rotations.

use std::{ffi::OsString, path::Path, time::Duration};

use anyhow::Context;
use bonafide_proto::v1::{Maintenance, rotator_client::RotatorClient};
use tokio::process::Command;

use super::{
    admin::{ServerArgs, whole_seconds},
    exec,
};
use crate::exit::ExitCode;
use crate::output::printable;

/// How often a lease is renewed within its lifetime, so that one lost renewal does no harm.
const RENEWALS: u32 = 4;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Hold only this cluster's lock. Scheduled rotations of the domain's keys then go on [default: the whole domain]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    cluster: Option<String>,
    /// How long the lease outlasts this process if that is killed, or can't reach the server
    #[arg(long, value_name = "T", default_value = "30s", value_parser = whole_seconds)]
    lease: u32,
    #[command(flatten)]
    server: ServerArgs,
    /// The program and its arguments, after `--`
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Each call makes its own connection, so that a restarted server or another replica serves as well.
async fn hold(server: &ServerArgs, lease: &Maintenance) -> anyhow::Result<()> {
    RotatorClient::new(server.connect().await?).hold_maintenance(lease.clone()).await?;
    Ok(())
}

async fn release(server: &ServerArgs, lease: &Maintenance) -> anyhow::Result<()> {
    RotatorClient::new(server.connect().await?).end_maintenance(lease.clone()).await?;
    Ok(())
}

fn warn(what: &str, error: &anyhow::Error) {
    let cause = error.downcast_ref::<tonic::Status>().map_or_else(|| format!("{error:#}"), |one| one.message().into());
    eprintln!("warning: {what}: {}", printable(&cause));
}

/// A lost lease never stops the command: half an update is worse than a rotation beside it.
async fn keep_renewed(server: &ServerArgs, lease: &Maintenance) -> ! {
    let (period, mut failing) = (Duration::from_secs(lease.ttl.into()) / RENEWALS, false);
    loop {
        tokio::time::sleep(period).await;
        let renewed = tokio::time::timeout(2 * period, hold(server, lease)).await;
        let renewed = renewed.context("the server does not answer").flatten();
        match (&renewed, std::mem::replace(&mut failing, renewed.is_err())) {
            (Err(error), false) => warn("can't renew the maintenance lease, so a rotation may start", error),
            (Ok(()), true) => eprintln!("the maintenance lease is held again"),
            _ => {}
        }
    }
}

pub async fn run(Args { cluster, lease, server, command }: Args) -> anyhow::Result<ExitCode> {
    let (program, arguments) = command.split_first().context("there is no command to run")?;
    let lease = Maintenance {
        id: format!("{:032x}", fastrand::u128(..)),
        cluster: cluster.unwrap_or_default(),
        // Arguments may hold secrets.
        command: Path::new(program).file_name().unwrap_or(program).to_string_lossy().into(),
        ttl: lease,
    };
    hold(&server, &lease).await?;
    let mut command = Command::new(program);
    let ended = tokio::select! {
        ended = exec::run_to_its_end(command.args(arguments)) => ended,
        never = keep_renewed(&server, &lease) => never,
    };
    let released = tokio::time::timeout(RELEASE_TIMEOUT, release(&server, &lease)).await;
    if let Err(error) = released.context("the server does not answer").flatten() {
        warn("can't release the maintenance lease, which will run out by itself", &error);
    }
    ended
}

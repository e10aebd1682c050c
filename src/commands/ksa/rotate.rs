//! `bonafide ksa rotate`.

use std::time::Duration;

use bonafide_proto::{
    channel::Channel,
    ksa::{ALGORITHMS, DEFAULT_NOTICE_SECONDS, DEFAULT_QUIET_SECONDS},
    v1::{KsaClusterName, KsaHolders, KsaRotateRequest, KsaStatus, ksa_client::KsaClient},
};
use bonafide_runtime::config::Span;
use clap::builder::PossibleValuesParser;
use tonic::Code;

use super::{Cluster, status};
use crate::{
    commands::{
        admin::{ServerArgs, client},
        confirm::confirm,
        rotation_poll::RotationPoll,
    },
    output::{Output, moment},
};

/// How many of each list the question shows.
const SHOWN: usize = 20;
const SLOWEST_POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    of: Cluster,
    /// The key may be stolen: withdraw it at once. Pods are refused until they have new tokens
    #[arg(long)]
    emergency: bool,
    /// Evict the pods that hold old tokens, within their disruption budgets, if a controller makes them again
    #[arg(long)]
    recreate_pods: bool,
    /// Show progress until the rotation has ended
    #[arg(long)]
    wait: bool,
    /// Don't ask first
    #[arg(long)]
    skip_prompt: bool,
    /// How long the new keys are published before they sign, for verifiers that cache the JWKS [default: 15s]
    #[arg(long, value_name = "T")]
    notice: Option<Span>,
    /// How long no API server may have counted a stale token before extended ones are given up [default: 1h]
    #[arg(long, value_name = "T", conflicts_with = "emergency")]
    quiet_period: Option<Span>,
    /// For the new keys [default: the cluster's]
    #[arg(long, value_parser = PossibleValuesParser::new(ALGORITHMS))]
    algorithm: Option<String>,
}

pub async fn run(args: Args, mut ksa: KsaClient<Channel>, output: Output, server: &ServerArgs) -> anyhow::Result<()> {
    let seconds = |span: Span| u32::try_from(span.0.as_secs()).unwrap_or(u32::MAX);
    let request = KsaRotateRequest {
        cluster: args.of.cluster,
        emergency: args.emergency,
        recreate_pods: args.recreate_pods,
        notice_seconds: args.notice.map_or(DEFAULT_NOTICE_SECONDS, seconds),
        quiet_seconds: args.quiet_period.map_or(DEFAULT_QUIET_SECONDS, seconds),
        algorithm: args.algorithm.unwrap_or_default(),
    };
    if !args.skip_prompt {
        confirm(&consequences(&request, ksa.plan_rotation(request.clone()).await?.get_ref())).await?;
    }
    let mut state = ksa.start_rotation(request).await?.into_inner();
    if args.wait {
        state = watch(server, ksa, state).await?;
    }
    status::print(output, &state)
}

fn consequences(request: &KsaRotateRequest, plan: &KsaStatus) -> String {
    let signers: Vec<_> = plan.signers.iter().map(|signer| &*signer.name).collect();
    let mut text = format!(
        "This rotates the token keys of cluster {} to version {}.\n\
         Signers: {}. Each of the cluster's API servers must use one.\n\
         Targets that get the new keys first: {}.\n\
         Token Secrets to be signed again: {}. Each one's old token is refused from that moment.\n",
        plan.cluster,
        plan.version + 1,
        signers.join(", "),
        plan.targets.len(),
        plan.secrets
    );
    text += &status::section("Pods that read those Secrets:", plan.secret_readers.as_ref(), SHOWN);
    let fate =
        if request.emergency { "These are refused at once, until they have new tokens:" } else { "It will wait for:" };
    text += &status::section(fate, plan.holders.as_ref(), SHOWN);
    text.push('\n');
    if request.recreate_pods {
        text += "Pods that hold old tokens are evicted, within their disruption budgets, which ends it sooner.\n";
    }
    text.extend(plan.warnings.iter().map(|warning| format!("{warning}\n")));
    text += &match plan.expected_end {
        0 => "Nobody can tell when it will finish.".into(),
        end => format!("It should finish by {}.", moment(end)),
    };
    text + " It can't be paused or cancelled, and meanwhile cluster updates and other rotations are refused."
}

fn progress(state: &KsaStatus) -> String {
    let count = state.holders.as_ref().map_or(0, KsaHolders::count);
    match state.holders.iter().flat_map(|holders| &holders.named).next().map(status::describe) {
        Some(first) if count > 1 => format!("{}: waiting for {first}, and {} more", state.step, count - 1),
        Some(only) => format!("{}: waiting for {only}", state.step),
        None => state.step.clone(),
    }
}

/// Reports each change until the rotation, or an emergency that pre-empts it, has ended. It outlasts a server's restart.
async fn watch(server: &ServerArgs, mut ksa: KsaClient<Channel>, mut state: KsaStatus) -> anyhow::Result<KsaStatus> {
    let (version, mut shown, mut poll) = (state.version, String::new(), RotationPoll::new(SLOWEST_POLL));
    // A replica that lags may not have heard of it yet.
    while state.version < version || !state.step.is_empty() {
        if shown != progress(&state) {
            shown = progress(&state);
            poll.hurry();
            eprintln!("{shown}");
        }
        poll.wait().await;
        match ksa.get_cluster(KsaClusterName { cluster: state.cluster.clone() }).await {
            Ok(answer) => (state, poll.is_away) = (answer.into_inner(), false),
            Err(status) if poll.is_away && [Code::NotFound, Code::PermissionDenied].contains(&status.code()) => {
                return Err(status.into());
            }
            Err(_) => {
                if let Some(channel) = poll.reconnect(server).await {
                    ksa = client!(KsaClient, channel);
                }
            }
        }
    }
    Ok(state)
}

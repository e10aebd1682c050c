//! `bonafide revoke`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use bonafide_core::{Serial, SpiffeId, jws, pem, time::millis, x509::Leaf};
use bonafide_proto::{
    channel::Channel,
    v1::{
        self, NodeProgress, RevocationInfo, admin_client::AdminClient, revocation_subject::Subject,
        revoker_client::RevokerClient,
    },
};
use bonafide_runtime::{config::Span, files};
use serde_json::{Value, json};

use super::admin::{ServerArgs, all_pages, client};
use crate::output::{Output, fields, headed, moment, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
struct Reason {
    /// Why, for the list and the audit trail. Partners don't see it
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Revoke every credential of an ID, and issue it none until lifted. A foreign ID is blocked here
    Id {
        /// The SPIFFE ID
        id: SpiffeId,
        /// Give the attested workloads new credentials at once, instead of blocking the ID
        #[arg(long)]
        reissue: bool,
        #[command(flatten)]
        reason: Reason,
    },
    /// Revoke all that was issued through a node, and issue it nothing until lifted
    Node {
        /// Its ID, or an alias that no other node has
        id: SpiffeId,
        /// Give the node and its workloads new credentials at once, instead of blocking it
        #[arg(long)]
        reissue: bool,
        #[command(flatten)]
        reason: Reason,
    },
    /// Revoke one credential. Its workload gets a new one
    Svid {
        /// A file with a PEM certificate or a JWT (/dev/stdin works), or a serial number in hexadecimal
        #[arg(value_name = "FILE-OR-SERIAL")]
        svid: String,
        #[command(flatten)]
        reason: Reason,
    },
    /// List the revocations in force, oldest first
    List,
    /// Show which nodes have not yet confirmed a revocation
    Status {
        /// A revoked ID or node [default: the latest revocation]
        id: Option<SpiffeId>,
    },
    /// Allow an ID or a node new credentials. Those that were revoked stay revoked
    Lift {
        /// The SPIFFE ID
        id: SpiffeId,
    },
    /// Issue a throw-away identity, revoke it, and time how long each node takes to confirm
    Drill {
        /// How long to wait for a connected node
        #[arg(long, value_name = "T", default_value = "10s")]
        timeout: Span,
    },
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let channel = server.connect().await?;
    let mut revoker = client!(RevokerClient, channel.clone());
    let (subject, reissue, Reason { reason }) = match command {
        Command::Id { id, reissue, reason } => (Subject::Id(id.to_string()), reissue, reason),
        Command::Node { id, reissue, reason } => (Subject::Node(id.to_string()), reissue, reason),
        Command::Svid { svid, reason } => (credential(channel, &svid).await?, false, reason),
        Command::List => return list(revoker, output).await,
        Command::Status { id } => return status(revoker, id, output).await,
        Command::Lift { id } => {
            as_id_or_node(&id, async |subject| revoker.lift(subject).await).await?;
            return output.print(&json!({ "lifted": id }), || format!("lifted {id}"));
        }
        Command::Drill { timeout } => return drill(revoker, timeout, output).await,
    };
    let subjects = vec![v1::RevocationSubject { subject: Some(subject) }];
    let answer = revoker.revoke(v1::RevokeRequest { subjects, reason, reissue, typed: true }).await?.into_inner();
    answer.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let revoked = answer.revocations.first().context("the server revoked nothing")?;
    output.print(&to_json(revoked), || describe(revoked))
}

/// Names a credential without sending it anywhere.
async fn credential(channel: Channel, argument: &str) -> anyhow::Result<Subject> {
    let path = Path::new(argument);
    if !path.exists() {
        // The argument may be a token that was pasted by mistake, so it is not repeated.
        let serial = argument.trim().trim_start_matches("serial=").parse::<Serial>().ok();
        return Ok(Subject::Serial(
            serial.context("there is no such file, and it is not a serial number in hexadecimal")?.to_string(),
        ));
    }
    let contents = files::read(path)?;
    let token: String = std::str::from_utf8(&contents).unwrap_or_default().split_whitespace().collect();
    let (id, subject): (SpiffeId, _) = if let Ok(parsed) = jws::Unverified::parse(&token) {
        let claims: Value = serde_json::from_slice(&parsed.payload).unwrap_or_default();
        let id = claims["sub"].as_str().and_then(|sub| sub.parse().ok()).context("the token is not a JWT-SVID")?;
        (id, Subject::Token(parsed.fingerprint().to_string()))
    } else {
        let chain = pem::certificates(&contents).ok();
        let chain =
            chain.with_context(|| format!("{} holds neither a bare JWT nor a PEM certificate", path.display()))?;
        let leaf =
            Leaf::parse(&chain[0]).with_context(|| format!("{} does not begin with an X.509-SVID", path.display()))?;
        (leaf.id, Subject::Serial(leaf.serial.to_string()))
    };
    let domain = AdminClient::new(channel).get_status(v1::GetStatusRequest {}).await?.into_inner().trust_domain;
    ensure!(
        id.domain_name() == domain,
        "only {} can revoke this credential; `revoke id {id}` blocks its ID here",
        id.domain_name()
    );
    Ok(subject)
}

/// An operator names an ID and a node alike, so try the one and then the other.
async fn as_id_or_node<T>(
    id: &SpiffeId,
    mut call: impl AsyncFnMut(v1::RevocationSubject) -> Result<T, tonic::Status>,
) -> Result<T, tonic::Status> {
    let subject = |subject| v1::RevocationSubject { subject: Some(subject) };
    if id.is_agent() {
        return call(subject(Subject::Node(id.to_string()))).await;
    }
    match call(subject(Subject::Id(id.to_string()))).await {
        Err(as_id) if as_id.code() == tonic::Code::NotFound => {
            let as_node = call(subject(Subject::Node(id.to_string()))).await;
            as_node.map_err(|as_node| if as_node.code() == tonic::Code::NotFound { as_id } else { as_node })
        }
        settled => settled,
    }
}

async fn list(mut revoker: RevokerClient<Channel>, output: Output) -> anyhow::Result<()> {
    let all = all_pages(async |page_token| {
        let page =
            revoker.list_revocations(v1::ListRevocationsRequest { page_token, browse: None }).await?.into_inner();
        Ok((page.revocations, page.next_page_token))
    })
    .await?;
    let row = |one: &RevocationInfo| {
        [
            one.kind.clone(),
            one.subject.clone(),
            moment(one.created_at),
            until(one),
            one.actor.clone(),
            one.reason.clone(),
        ]
    };
    let head = ["KIND", "SUBJECT", "REVOKED", "UNTIL", "BY", "REASON"];
    output.print_list(&all, to_json, || headed(head, all.iter().map(row)))
}

async fn status(mut revoker: RevokerClient<Channel>, id: Option<SpiffeId>, output: Output) -> anyhow::Result<()> {
    let mut ask = async |subject| revoker.get_progress(v1::GetProgressRequest { subject }).await;
    let progress = match id {
        Some(id) => as_id_or_node(&id, async |subject| ask(Some(subject)).await).await?,
        None => ask(None).await?,
    };
    let v1::Progress { revocation, confirmed, unconfirmed } = progress.into_inner();
    let (revocation, total) = (revocation.unwrap_or_default(), confirmed + unconfirmed.len() as u64);
    let json =
        json!({ "revocation": to_json(&revocation), "confirmed": confirmed, "unconfirmed": nodes_json(&unconfirmed) });
    output.print(&json, || {
        format!(
            "{}\n{confirmed} of {total} nodes have confirmed.\n{}",
            describe(&revocation),
            nodes_table(&unconfirmed)
        )
    })
}

/// Fails, after its report, if some node did not confirm.
async fn drill(mut revoker: RevokerClient<Channel>, timeout: Span, output: Output) -> anyhow::Result<()> {
    let result = revoker.drill(v1::DrillRequest { timeout_ms: millis(timeout.0) }).await?.into_inner();
    let (id, missing) = (
        result.revocation.unwrap_or_default().subject,
        result.nodes.iter().filter(|node| node.micros.is_none()).count(),
    );
    let json = json!({ "id": id, "passed": missing == 0, "server_ms": result.server_micros as f64 / 1e3, "nodes": nodes_json(&result.nodes) });
    output.print(&json, || {
        format!(
            "Revoked {id}. The server refused it after {}.\n{}",
            elapsed(result.server_micros),
            nodes_table(&result.nodes)
        )
    })?;
    if missing > 0 {
        bail!("{missing} of {} nodes did not confirm the revocation", result.nodes.len());
    }
    Ok(())
}

fn elapsed(micros: u64) -> String {
    format!("{:.1} ms", micros as f64 / 1e3)
}

fn until(revocation: &RevocationInfo) -> String {
    if revocation.blocking { "somebody lifts it".into() } else { moment(revocation.carried_until) }
}

fn describe(revocation: &RevocationInfo) -> String {
    fields([
        (if revocation.kind == "block" { "Blocked" } else { "Revoked" }, revocation.subject.clone()),
        ("Kind", revocation.kind.clone()),
        ("At", format!("{}, revision {}", moment(revocation.created_at), revocation.revision)),
        ("Until", until(revocation)),
        ("By", revocation.actor.clone()),
        ("Reason", revocation.reason.clone()),
    ])
}

pub fn to_json(revocation: &RevocationInfo) -> Value {
    json!({
        "kind": revocation.kind,
        "subject": revocation.subject,
        "revision": revocation.revision,
        "reason": revocation.reason,
        "by": revocation.actor,
        "created_at": moment(revocation.created_at),
        "blocking": revocation.blocking,
        "carried_until": moment(revocation.carried_until),
    })
}

fn nodes_json(nodes: &[NodeProgress]) -> Value {
    let one = |node: &NodeProgress| {
        let (waiting, millis) =
            ((!node.waiting.is_empty()).then_some(&node.waiting), node.micros.map(|micros| micros as f64 / 1e3));
        json!({ "id": node.id, "aliases": node.aliases, "waiting": waiting, "confirmed_ms": millis })
    };
    nodes.iter().map(one).collect()
}

fn nodes_table(nodes: &[NodeProgress]) -> String {
    let row = |node: &NodeProgress| {
        [node.id.clone(), node.aliases.join(" "), node.micros.map_or_else(|| format!("no: {}", node.waiting), elapsed)]
    };
    let head = (!nodes.is_empty()).then(|| ["NODE", "ALIASES", "CONFIRMED"].map(String::from));
    table(head.into_iter().chain(nodes.iter().map(row)))
}

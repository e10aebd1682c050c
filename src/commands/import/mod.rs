//! `bonafide import`.

mod file;
mod spire;

use std::path::{Path, PathBuf};

use bonafide_core::{Serial, SpiffeId};
use bonafide_proto::{
    channel::Channel,
    spire::types,
    v1::{
        self, ImportReport, MoveStatus, import_report::Remark, import_request::Finish, importer_client::ImporterClient,
    },
};
use bonafide_runtime::grpc::MAX_REQUEST_BYTES;
use prost::Message;
use serde_json::{Value, json};
use spire::Spire;

use super::admin::{ServerArgs, client};
use crate::output::{Output, fields, headed, moment, table};

/// How many nodes a sentence names. JSON has them all.
const NODES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Take over SPIRE's entries, nodes, federation and keys, and give it ours. Safe to repeat
    Spire(Source),
    /// Show how far the move has come
    Status,
    /// Let in a node that renewed its SVID at SPIRE just before it was sent here
    Admit {
        /// The node's SPIFFE ID
        node: SpiffeId,
        /// In hexadecimal, as the refusal in the agent's log gives it
        #[arg(long)]
        serial: Serial,
    },
    /// End the move: withdraw SPIRE's roots and JWT keys
    Finish {
        /// Even if nodes still have their own SVID from SPIRE, and are shut out
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
struct Source {
    /// SPIRE's admin socket, as unix:///PATH, or https://HOST:PORT with an admin SVID from SPIFFE_ENDPOINT_SOCKET
    #[arg(long, value_name = "URL", required_unless_present = "file")]
    from: Option<String>,
    /// Only entries, from a file for `spire-server entry create -data` or from `entry show -output json`
    #[arg(long, short, conflicts_with_all = ["from", "prune", "restart"])]
    file: Option<PathBuf>,
    /// Print what would happen, and change neither server
    #[arg(long)]
    dry_run: bool,
    /// Also remove what an earlier import brought and SPIRE has no more
    #[arg(long)]
    prune: bool,
    /// Begin another move after `import finish`
    #[arg(long)]
    restart: bool,
}

/// The messages of one import, each within the server's limit.
#[derive(Default)]
struct Parts {
    full: Vec<v1::ImportRequest>,
    open: v1::ImportRequest,
    bytes: usize,
}

impl Parts {
    fn add(&mut self, list: fn(&mut v1::ImportRequest) -> &mut Vec<Vec<u8>>, items: &[impl Message]) {
        for item in items.iter().map(Message::encode_to_vec) {
            if self.bytes + item.len() > MAX_REQUEST_BYTES / 2 {
                self.full.push(std::mem::take(&mut self.open));
                self.bytes = 0;
            }
            self.bytes += item.len() + 4;
            list(&mut self.open).push(item);
        }
    }

    async fn send(self, channel: &Channel, finish: Finish) -> anyhow::Result<ImportReport> {
        let last = v1::ImportRequest { finish: Some(finish), ..Default::default() };
        let parts = futures_util::stream::iter(self.full.into_iter().chain([self.open, last]));
        Ok(client!(ImporterClient, channel.clone()).import(parts).await?.into_inner())
    }
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let channel = server.connect().await?;
    let mut importer = client!(ImporterClient, channel.clone());
    let status = match command {
        Command::Spire(source) => {
            let (report, given) = match &source.file {
                Some(path) => (from_file(path, &channel, source.dry_run).await?, 0),
                None => from_server(&source, &server, &channel).await?,
            };
            return print_report(output, &report, given, source.dry_run);
        }
        Command::Admit { node, serial } => {
            importer
                .admit_serial(v1::AdmitSerialRequest { node_id: node.to_string(), serial: serial.to_string() })
                .await?;
            return output.print(&json!({ "admitted": node, "serial": serial }), || format!("admitted {node}"));
        }
        Command::Status => move_status(&channel).await?,
        Command::Finish { force } => importer.end_move(v1::EndMoveRequest { force }).await?.into_inner(),
    };
    output.print(&status_json(&status), || describe(&status))
}

async fn from_file(path: &Path, ours: &Channel, dry_run: bool) -> anyhow::Result<ImportReport> {
    let mut parts = Parts::default();
    let left_behind = file::read(path, |entry| parts.add(|part| &mut part.entries, &[entry]))?;
    let mut report = parts.send(ours, Finish { dry_run, ..Finish::default() }).await?;
    report.left_behind.extend(left_behind);
    Ok(report)
}

/// Also says how many of our keys SPIRE was given.
async fn from_server(source: &Source, server: &ServerArgs, ours: &Channel) -> anyhow::Result<(ImportReport, usize)> {
    let spire = Spire::connect(ServerArgs { server: source.from.clone(), ..server.clone() }).await?;
    let Source { dry_run, prune, restart, .. } = *source;
    let finish = |bundle: types::Bundle, is_whole| Finish {
        bundle: Some(bundle.encode_to_vec()),
        is_whole,
        prune,
        dry_run,
        restart,
    };
    // The keys go first, both ways: no agent may come here before it trusts our root.
    let keys = Parts::default().send(ours, finish(spire.bundle().await?, false)).await?;
    let missing = types::Bundle::decode(keys.missing_in_spire.as_slice())?;
    let given = missing.x509_authorities.len() + missing.jwt_authorities.len();
    if given > 0 && !dry_run {
        spire.append(missing).await?;
    }
    let parts = spire.read().await?;
    let mut report = parts.send(ours, finish(spire.bundle().await?, true)).await?;
    for first in keys.tallies {
        report.tallies.iter_mut().filter(|tally| tally.kind == first.kind).for_each(|tally| *tally = first.clone());
    }
    Ok((report, given))
}

fn print_report(output: Output, report: &ImportReport, given: usize, dry_run: bool) -> anyhow::Result<()> {
    let remarks = |remarks: &[Remark]| -> Value {
        remarks.iter().map(|one| json!({ "kind": one.kind, "subject": one.subject, "reason": one.reason })).collect()
    };
    let tally = |one: &v1::import_report::Tally| {
        let counts = json!({ "created": one.created, "updated": one.updated, "removed": one.removed, "unchanged": one.unchanged });
        (one.kind.clone(), counts)
    };
    let json = json!({
        "dry_run": dry_run,
        "imported": report.tallies.iter().map(tally).collect::<serde_json::Map<_, _>>(),
        "keys_given_to_spire": given,
        "left_behind": remarks(&report.left_behind),
        "warnings": remarks(&report.warnings),
    });
    output.print(&json, || {
        let head = ["KIND", "CREATED", "UPDATED", "REMOVED", "UNCHANGED"];
        let rows = report.tallies.iter().map(|one| {
            let [created, updated, removed, unchanged] =
                [one.created, one.updated, one.removed, one.unchanged].map(|count| count.to_string());
            [one.kind.clone(), created, updated, removed, unchanged]
        });
        let mut text = headed(head, rows);
        for (title, remarks) in [("Not carried over", &report.left_behind), ("Needs attention", &report.warnings)] {
            if !remarks.is_empty() {
                let rows = remarks.iter().map(|one| [format!("  {} {}: {}", one.kind, one.subject, one.reason)]);
                text += &format!("\n{title}:\n{}", table(rows));
            }
        }
        text + &match (dry_run, given) {
            (true, _) => format!("\nDry run: nothing was changed. SPIRE lacks {given} of our keys."),
            (false, 0) => String::new(),
            (false, _) => {
                format!("\nSPIRE's bundle was given {given} of our keys. Let its agents and partners fetch it.")
            }
        }
    })
}

pub async fn move_status(channel: &Channel) -> anyhow::Result<MoveStatus> {
    Ok(client!(ImporterClient, channel.clone()).get_move(v1::GetMoveRequest {}).await?.into_inner())
}

fn stage(status: &MoveStatus) -> &'static str {
    match (status.started_at, status.ended_at) {
        (None, _) => "not begun",
        (_, None) => "under way",
        _ => "ended",
    }
}

fn status_json(status: &MoveStatus) -> Value {
    json!({
        "move": stage(status),
        "started_at": status.started_at.map(moment),
        "ended_at": status.ended_at.map(moment),
        "external_keys": status.external_keys,
        "keys_missing_in_spire": status.keys_missing_in_spire,
        "nodes_under_spire": status.nodes_under_spire,
        "spire_agents": status.spire_agents,
    })
}

fn some_of(nodes: &[String]) -> impl Iterator<Item = String> {
    let rest = nodes.len().saturating_sub(NODES_SHOWN);
    nodes
        .iter()
        .take(NODES_SHOWN)
        .cloned()
        .chain((rest > 0).then(|| format!("and {rest} more; --output json lists all")))
}

fn describe(status: &MoveStatus) -> String {
    let head = [
        ("Move", stage(status).into()),
        ("Started", status.started_at.map(moment).unwrap_or_default()),
        ("Ended", status.ended_at.map(moment).unwrap_or_default()),
        ("SPIRE's keys here", status.external_keys.to_string()),
        ("Our keys that SPIRE lacks", status.keys_missing_in_spire.to_string()),
    ];
    let under_spire = some_of(&status.nodes_under_spire).map(|node| ("SVID from SPIRE", node));
    fields(head.into_iter().chain(under_spire).chain(some_of(&status.spire_agents).map(|node| ("SPIRE's agent", node))))
}

/// For `bonafide status`.
pub fn notes(status: &MoveStatus) -> Vec<String> {
    let under_way = status
        .started_at
        .filter(|_| status.ended_at.is_none())
        .map(|start| format!("SPIRE's keys have been trusted since {}; `import finish` ends the move.", moment(start)));
    let nodes = some_of(&status.spire_agents).map(|node| format!("Can't enforce revocation: {node}"));
    nodes.chain(under_way).collect()
}

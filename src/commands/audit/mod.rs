//! `bonafide audit`.

mod export;
mod verify;

use std::{
    io::{self, Write},
    time::{SystemTime, UNIX_EPOCH},
};

use bonafide_core::{SpiffeId, time::millis};
use bonafide_proto::{
    channel::Channel,
    v1::{self, audit_client::AuditClient},
};
use bonafide_runtime::config::Span;
use bonafide_server::checkpoint::{Checkpoint, Opened, Point};
use serde_json::{Value, json};

use super::admin::{ServerArgs, client};
use crate::output::{Format, Output, headed, moment, printable};

const SHOWN_DETAIL_CHARACTERS: usize = 160;

type Client = AuditClient<Channel>;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    list: List,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print the trail as JSON lines that `audit verify FILE` can check without a server
    Export {
        /// Only the records after this one, to continue an earlier export
        #[arg(long, value_name = "SEQUENCE")]
        after: Option<u64>,
    },
    /// Check that no record was altered, removed or cut off
    Verify(verify::Args),
    /// Print a signed statement of where the trail ends, to keep somewhere else
    Checkpoint,
    /// Show who held an ID's X.509-SVIDs, on which node, and when
    Holders {
        /// The SPIFFE ID whose holders to list
        #[arg(required_unless_present = "node")]
        id: Option<SpiffeId>,
        /// Only on this node. Without an ID, all that the node held
        #[arg(long, value_name = "ID")]
        node: Option<SpiffeId>,
        #[command(flatten)]
        period: Period,
    },
}

#[derive(clap::Args, Default, PartialEq)]
struct Period {
    /// From this time, such as 2030-01-31T12:00:00Z or 2030-01-31, or from this long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = unix_millis)]
    since: Option<i64>,
    /// Up to this time, in the same forms
    #[arg(long, value_name = "TIME", value_parser = unix_millis)]
    until: Option<i64>,
}

#[derive(clap::Args, Default, PartialEq)]
struct List {
    /// Only what this SPIFFE ID or those below it did. Also uid:N, or server
    #[arg(long)]
    actor: Option<String>,
    /// Only this action, such as entry.create, or this group, such as entry
    #[arg(long)]
    action: Option<String>,
    /// Only what was done to this, or to the IDs below it
    #[arg(long)]
    subject: Option<String>,
    #[command(flatten)]
    period: Period,
    /// Show the newest N records that match [default: 50, or all with --since or --after]
    #[arg(long, value_name = "N", conflicts_with = "after", value_parser = clap::value_parser!(u32).range(..=100_000))]
    last: Option<u32>,
    /// Show every record after this one that matches. 0 begins at the first. With its hash, fail if a restore replaced it
    #[arg(long, value_name = "SEQUENCE[:HASH]", value_parser = place)]
    after: Option<Point>,
    /// Go on to show records as they are written
    #[arg(long, short = 'f')]
    follow: bool,
}

fn place(text: &str) -> Result<Point, &'static str> {
    let point = text.parse().map(|sequence| Point { sequence, hash: Vec::new() }).or_else(|_| text.parse());
    point.map_err(|_| "it is a record's number, or SEQUENCE:HASH")
}

fn unix_millis(text: &str) -> Result<i64, &'static str> {
    let time = match text.parse::<Span>() {
        Ok(ago) => Some(SystemTime::now().checked_sub(ago.0).unwrap_or(UNIX_EPOCH)),
        Err(_) => {
            humantime::parse_rfc3339_weak(text).or_else(|_| humantime::parse_rfc3339(&format!("{text}T00:00:00Z"))).ok()
        }
    };
    let time = time.ok_or("it is a time in UTC, such as 2030-01-31T12:00:00Z or 2030-01-31, or an age, such as 2h")?;
    // Zero would leave the end open.
    Ok(millis(time.duration_since(UNIX_EPOCH).unwrap_or_default()).cast_signed().max(1))
}

/// In RFC 3339.
fn precise_moment(unix_millis: i64) -> String {
    format!("{}.{:03}Z", moment(unix_millis.div_euclid(1000)).trim_end_matches('Z'), unix_millis.rem_euclid(1000))
}

async fn connect(server: &ServerArgs) -> anyhow::Result<Client> {
    Ok(client!(AuditClient, server.connect().await?))
}

async fn present_checkpoint(audit: &mut Client) -> anyhow::Result<Opened> {
    Checkpoint::parse(&audit.get_checkpoint(v1::GetCheckpointRequest {}).await?.into_inner().document)?.open()
}

pub async fn run(Args { command, list, output, server }: Args) -> anyhow::Result<()> {
    if command.is_some() && list != List::default() {
        anyhow::bail!(bonafide_runtime::config::Usage("a command's options go after its name".into()));
    }
    let outcome = match command {
        None => show(connect(&server).await?, list, output.output).await,
        Some(Command::Export { after }) => export::run(connect(&server).await?, after).await,
        Some(Command::Verify(args)) => verify::run(args, &server, output).await,
        Some(Command::Checkpoint) => {
            let line = present_checkpoint(&mut connect(&server).await?).await?.document.to_line();
            writeln!(io::stdout(), "{line}").map_err(Into::into)
        }
        Some(Command::Holders { id, node, period }) => {
            holders(connect(&server).await?, [id, node], period, output).await
        }
    };
    match outcome {
        // The reader, such as `head`, has seen enough.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

pub fn to_json(record: &v1::AuditRecord) -> Value {
    let v1::AuditRecord { sequence, revision, actor, action, subject, detail_text, .. } = record;
    let detail = serde_json::from_str(detail_text).ok().filter(Value::is_object);
    let detail = detail.unwrap_or_else(|| detail_text.as_str().into());
    json!({
        "sequence": sequence, "revision": revision, "time": precise_moment(record.unix_millis), "actor": actor,
        "action": action, "subject": subject, "detail": detail, "hash": hex::encode(&record.hash),
    })
}

fn line(record: &v1::AuditRecord, format: Format) -> String {
    if format == Format::Json {
        return to_json(record).to_string();
    }
    let v1::AuditRecord { sequence, actor, action, subject, detail_text, .. } = record;
    let time = precise_moment(record.unix_millis);
    let mut shown = match serde_json::from_str(detail_text) {
        _ if action == "audit.checkpoint" => String::new(),
        Ok(Value::Object(fields)) => {
            let unset = [Value::Null, json!(false), json!(0), json!(""), json!([]), json!({})];
            let set = fields.iter().filter(|(_, value)| !unset.contains(value));
            set.map(|(name, value)| format!("{name}={value} ")).collect()
        }
        _ => detail_text.clone(),
    };
    if let Some((end, _)) = shown.char_indices().nth(SHOWN_DETAIL_CHARACTERS) {
        shown.replace_range(end.., "...");
    }
    printable(format!("{sequence:>6}  {time}  {actor}  {action}  {subject}  {shown}").trim_end())
}

fn print<'a>(records: impl Iterator<Item = &'a v1::AuditRecord>, format: Format) -> io::Result<()> {
    let lines: String = records.map(|record| line(record, format) + "\n").collect();
    io::stdout().write_all(lines.as_bytes())
}

async fn show(mut audit: Client, list: List, format: Format) -> anyhow::Result<()> {
    let List { actor, action, subject, period, last, after, follow } = list;
    let filter = Some(v1::AuditFilter {
        actor: actor.unwrap_or_default(),
        action: action.unwrap_or_default(),
        subject: subject.unwrap_or_default(),
        since_unix_millis: period.since.unwrap_or(0),
        until_unix_millis: period.until.unwrap_or(0),
        contains: String::new(),
    });
    let last = last.or((after.is_none() && period.since.is_none()).then_some(50));
    let mut reached = after.unwrap_or_default();
    if let Some(last) = last {
        let (mut newest_first, mut before) = (Vec::new(), 0);
        loop {
            let page_size = last.saturating_sub(newest_first.len() as u32).max(1);
            let page = audit
                .list_audit(v1::ListAuditRequest { filter: filter.clone(), before, page_size })
                .await?
                .into_inner();
            if before == 0 {
                reached = Point { sequence: page.newest, hash: page.newest_hash };
            }
            newest_first.extend(page.records);
            before = page.next_before;
            if before == 0 || newest_first.len() >= last as usize {
                break;
            }
        }
        print(newest_first.iter().take(last as usize).rev(), format)?;
        if !follow {
            return Ok(());
        }
    }
    let Point { sequence: after, hash: after_hash } = reached.clone();
    let request = v1::ReadAuditRequest { filter, after, after_hash, follow, raw: false };
    let mut pages = audit.read_audit(request).await?.into_inner();
    loop {
        let mut page = match pages.message().await {
            Ok(Some(page)) => page,
            Ok(None) => return Ok(()),
            Err(status) if status.code() == tonic::Code::FailedPrecondition => anyhow::bail!("{}", status.message()),
            Err(status) => {
                anyhow::bail!("go on with --after {}: {}", reached.to_string().trim_end_matches(':'), status.message())
            }
        };
        print(page.records.iter(), format)?;
        reached = page.records.pop().map_or(reached, |last| Point { sequence: last.sequence, hash: last.hash });
    }
}

async fn holders(
    mut audit: Client,
    names: [Option<SpiffeId>; 2],
    period: Period,
    output: Output,
) -> anyhow::Result<()> {
    let [id, node] = names.map(|name| name.map(|name| name.to_string()).unwrap_or_default());
    let [since_unix, until_unix] = [period.since, period.until].map(|time| time.map_or(0, |time| (time / 1000).max(1)));
    let list = audit.list_holders(v1::ListHoldersRequest { id, node, since_unix, until_unix }).await?.into_inner();
    let node = |one: &v1::Holding| match (one.node.as_str(), one.node_number) {
        (_, 0) => None,
        ("", number) => Some(format!("node number {number}")),
        (name, _) => Some(name.to_owned()),
    };
    let to_json = |one: &v1::Holding| {
        json!({
            "id": one.id, "node": node(one), "from": moment(one.from_unix), "until": moment(one.until_unix),
            "certificates": one.certificates,
        })
    };
    let complete_since = moment(list.complete_since_unix);
    let json =
        json!({ "holdings": list.holdings.iter().map(to_json).collect::<Value>(), "complete_since": complete_since });
    output.print(&json, || {
        let row = |one: &v1::Holding| {
            let node = node(one).unwrap_or("none".into());
            [one.id.clone(), node, moment(one.from_unix), moment(one.until_unix), one.certificates.to_string()]
        };
        let heading = ["ID", "NODE", "FROM", "UNTIL", "CERTIFICATES"];
        let rows = headed(heading, list.holdings.iter().map(row));
        format!("{rows}\nThe ledger reaches back to {complete_since}, and has no JWT-SVIDs.")
    })
}

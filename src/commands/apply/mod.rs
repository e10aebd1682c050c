//! `bonafide apply` and `bonafide export`.

mod file;

use std::{fmt::Write, path::PathBuf, time::Duration};

use anyhow::anyhow;
use bonafide_proto::v1::{
    self, apply_request::Finish, apply_response::Difference, declaration::Item, declarations_client::DeclarationsClient,
};
use bonafide_runtime::grpc::MAX_REQUEST_BYTES;
use file::File;
use prost::Message;
use serde_json::{Value, json};
use similar::TextDiff;

use super::admin::{ServerArgs, client};
use crate::output::{Format, Output, printable, printable_lines};

/// Past this, a diff is still right but may be longer than it need be.
const DIFF_EFFORT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of entries, edges and policies, such as `export` prints
    #[arg(long, short)]
    file: PathBuf,
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also delete the entries, edges and policies that the file lacks. Invites' aliases stay
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct ExportArgs {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn export(ExportArgs { output, server }: ExportArgs) -> anyhow::Result<()> {
    let mut pages = client!(DeclarationsClient, server.connect().await?).export(v1::ExportRequest {}).await?;
    let mut declarations = Vec::new();
    while let Some(page) = pages.get_mut().message().await? {
        declarations.extend(page.declarations);
    }
    let file = File::of(declarations)?;
    let (json, text) = match output.output {
        Format::Json => (serde_json::to_value(file)?, String::new()),
        Format::Text => (Value::Null, toml::to_string(&file)?),
    };
    output.print(&json, || text)
}

pub async fn run(Args { file, dry_run, prune, output, server }: Args) -> anyhow::Result<()> {
    let parts = in_parts(file::read(&file)?, Finish { dry_run, prune });
    let mut client = client!(DeclarationsClient, server.connect().await?);
    let mut pages = client.apply(futures_util::stream::iter(parts)).await.map_err(|status| {
        let has_line = status.message().starts_with("line ");
        if has_line { anyhow!("{}, {}", file.display(), status.message()) } else { status.into() }
    })?;
    let mut changes = Vec::new();
    while let Some(page) = pages.get_mut().message().await? {
        for difference in page.differences {
            changes.push(Change::of(difference, dry_run)?);
        }
    }

    let count = |verb| changes.iter().filter(|change| change.change == verb).count();
    let [created, updated, deleted] = ["create", "update", "delete"].map(count);
    let listed = if output.output == Format::Json { &changes[..] } else { &[] };
    let json =
        json!({ "dry_run": dry_run, "created": created, "updated": updated, "deleted": deleted, "changes": listed });
    output.print(&json, || {
        let mut text = String::new();
        for Change { change, kind, name, diff } in &changes {
            let _ = writeln!(text, "{change} {kind} {}", printable(name));
            text.extend(diff.as_ref().map(|diff| printable_lines(diff) + "\n"));
        }
        text + &match (changes.is_empty(), dry_run) {
            (true, _) => "no changes".into(),
            (false, true) => format!("dry run: {created} to create, {updated} to update, {deleted} to delete"),
            (false, false) => format!("{created} created, {updated} updated, {deleted} deleted"),
        }
    })
}

/// Messages that each fit the server's limit.
fn in_parts(declarations: Vec<v1::Declaration>, finish: Finish) -> Vec<v1::ApplyRequest> {
    let (mut parts, mut part, mut bytes) = (Vec::new(), v1::ApplyRequest::default(), 0);
    for declaration in declarations {
        let size = declaration.encoded_len();
        if bytes + size > MAX_REQUEST_BYTES / 2 {
            parts.push(std::mem::take(&mut part));
            bytes = 0;
        }
        bytes += size;
        part.declarations.push(declaration);
    }
    parts.push(v1::ApplyRequest { finish: Some(finish), ..part });
    parts
}

#[derive(serde::Serialize)]
struct Change {
    change: &'static str,
    kind: &'static str,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    diff: Option<String>,
}

impl Change {
    fn of(Difference { before, after }: Difference, dry_run: bool) -> anyhow::Result<Self> {
        let change = match (&before, &after) {
            (None, _) => "create",
            (_, None) => "delete",
            _ => "update",
        };
        let (kind, name) = match after.as_ref().or(before.as_ref()).and_then(|side| side.item.as_ref()) {
            Some(Item::Entry(entry)) => ("entry", entry.spiffe_id.clone()),
            Some(Item::Edge(set)) => ("edge", set.edge.iter().map(|edge| &*edge.trust_domain).collect()),
            Some(Item::Policy(set)) => (if set.shadow { "shadow policy" } else { "policy" }, set.audience.clone()),
            None => ("item", String::new()),
        };
        // What happens to an edge is always shown, so that no key or pin comes or goes unseen.
        let diff = if dry_run || kind == "edge" { Some(diff(&text_of(before)?, &text_of(after)?)) } else { None };
        Ok(Self { change, kind, name, diff })
    }
}

pub(super) fn text_of(side: Option<v1::Declaration>) -> anyhow::Result<String> {
    if let Some(v1::Declaration { item: Some(Item::Policy(policy)), .. }) = side {
        return Ok(policy.text);
    }
    // The first line only names the kind.
    Ok(toml::to_string(&File::of(side)?)?.split_inclusive('\n').skip(1).collect())
}

pub(super) fn diff(before: &str, after: &str) -> String {
    let diff = TextDiff::configure().timeout(DIFF_EFFORT).diff_lines(before, after);
    let hunk = |steps: &Vec<_>| -> String {
        let lines = steps.iter().flat_map(|step| diff.iter_changes(step));
        lines.map(|line| format!("  {} {}", line.tag(), line.value()).trim_end().to_owned() + "\n").collect()
    };
    diff.grouped_ops(3).iter().map(hunk).collect::<Vec<_>>().join("    ...\n")
}

//! `bonafide explain`: why a process gets the identities that it gets.

use anyhow::anyhow;
use bonafide_proto::v1::{Entry, ExplainResponse, explain_response::Candidate};
use bonafide_workload::Error;
use serde_json::{Value, json};

use super::endpoint::{Endpoint, advise};
use crate::output::{Output, printable};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The process, by its number in the agent's PID namespace
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    pid: i32,
    #[command(flatten)]
    endpoint: Endpoint,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let explained = args.endpoint.client()?.explain(args.pid).await.map_err(|error| match error {
        // The usual advice is to run this very command.
        Error::Denied(_) => anyhow!("{error}; run it as root or as the agent's user"),
        other => advise(other),
    })?;
    let json = json!({
        "pid": args.pid,
        "selectors": explained.selectors,
        "matches": explained.matches.iter().map(as_json).collect::<Vec<_>>(),
        "nearest": explained.nearest.iter().map(as_json).collect::<Vec<_>>(),
        "problems": explained.problems,
    });
    args.output.print(&json, || as_text(args.pid, &explained))
}

fn entry_of(candidate: &Candidate) -> Entry {
    candidate.entry.clone().unwrap_or_default()
}

fn as_json(candidate: &Candidate) -> Value {
    let entry = entry_of(candidate);
    json!({
        "entry_id": entry.id, "id": entry.spiffe_id, "parent": entry.parent, "hint": entry.hint,
        "priority": entry.priority, "selectors": entry.selectors, "missing": candidate.missing, "note": candidate.note,
    })
}

fn as_text(pid: i32, explained: &ExplainResponse) -> String {
    let lines_of = |candidates: &[Candidate]| candidates.iter().flat_map(candidate_lines).collect::<Vec<_>>();
    let verdict = match (explained.matches.is_empty(), explained.nearest.is_empty()) {
        (false, _) => "",
        (true, false) => "No entry matches it, so it gets no identity.\n",
        (true, true) => {
            "No entry matches it or comes near. `bonafide entry list` shows whether one has this node as parent,\n\
             and `bonafide revoke list` whether its ID is revoked.\n"
        }
    };
    let sections = [
        section(&format!("Selectors of process {pid}"), &explained.selectors),
        section("What could not be found out", &explained.problems),
        section("Matching entries, in the order of their SVIDs", &lines_of(&explained.matches)),
        verdict.into(),
        section("Nearest entries that don't match", &lines_of(&explained.nearest)),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn candidate_lines(candidate: &Candidate) -> Vec<String> {
    let entry = entry_of(candidate);
    let hint = if entry.hint.is_empty() { String::new() } else { format!(", hint {:?}", entry.hint) };
    let mut lines = vec![format!("{} (entry {}{hint})", entry.spiffe_id, entry.id)];
    lines.extend(candidate.missing.iter().map(|selector| format!("  the process lacks {selector}")));
    lines.extend((!candidate.note.is_empty()).then(|| format!("  {}", candidate.note)));
    lines
}

fn section(heading: &str, lines: &[String]) -> String {
    let body: String = lines.iter().map(|line| format!("  {}\n", printable(line))).collect();
    if body.is_empty() { body } else { format!("{heading}:\n{body}") }
}

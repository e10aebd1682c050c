//! `bonafide proposal` and `bonafide approvals`.

use std::fmt::Write;

use bonafide_proto::v1::{self, Proposal, ProposedChange, approvals_client::ApprovalsClient, proposed_change::Side};
use serde_json::{Value, json};

use super::{
    admin::{ServerArgs, client, span, whole_seconds},
    apply::{diff, text_of},
};
use crate::output::{Output, fields, headed, moment, printable, printable_lines};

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
    /// List the open proposals that you made or may approve
    List,
    /// Show what a proposal would change
    Show(Name),
    /// Approve another identity's proposal, which applies it
    Approve(Name),
    /// Drop a proposal: your own, or one that you could approve
    Reject(Name),
}

#[derive(clap::Args)]
struct Name {
    /// The proposal's ID
    id: String,
}

#[derive(clap::Args)]
pub struct RuleArgs {
    #[command(subcommand)]
    command: RuleCommand,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum RuleCommand {
    /// Make changes to entries, edges, policies and roles wait for a second identity
    Require {
        /// How long a proposal lasts, up to 168h
        #[arg(long, value_name = "T", default_value = "24h", value_parser = whole_seconds)]
        proposal_ttl: u32,
    },
    /// End the requirement, which needs approval itself
    Waive,
    /// Show whether approvals are required
    Status,
}

pub async fn run_rule(RuleArgs { command, output, server }: RuleArgs) -> anyhow::Result<()> {
    let mut approvals = client!(ApprovalsClient, server.connect().await?);
    let wanted = match command {
        RuleCommand::Require { proposal_ttl } => Some(v1::ApprovalRule { required: true, proposal_ttl }),
        RuleCommand::Waive => Some(v1::ApprovalRule::default()),
        RuleCommand::Status => None,
    };
    let rule = match wanted {
        Some(rule) => {
            let warnings = approvals.set_approvals(rule).await?.into_inner().warnings;
            warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
            rule
        }
        None => approvals.list_proposals(v1::ListProposalsRequest {}).await?.into_inner().rule.unwrap_or_default(),
    };
    let ttl = rule.required.then(|| span(rule.proposal_ttl.into()));
    output.print(&json!({ "required": rule.required, "proposal_ttl": ttl }), || match &ttl {
        Some(ttl) => format!("approvals are required, and a proposal lasts {ttl}"),
        None => "approvals are not required".into(),
    })
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let mut approvals = client!(ApprovalsClient, server.connect().await?);
    let (proposal, outcome) = match command {
        Command::List => {
            let open = approvals.list_proposals(v1::ListProposalsRequest {}).await?.into_inner().proposals;
            let head = ["ID", "PROPOSER", "STATE", "EXPIRES", "CHANGE"];
            let row = |one: &Proposal| {
                [one.id.clone(), one.proposer.clone(), state(one).into(), moment(one.expires_at), one.summary.clone()]
            };
            return output.print_list(&open, to_json, || headed(head, open.iter().map(row)));
        }
        Command::Show(Name { id }) => (approvals.get_proposal(v1::ProposalName { id }).await?.into_inner(), None),
        Command::Approve(Name { id }) => {
            let approved = approvals.approve_proposal(v1::ProposalName { id }).await?.into_inner();
            let outcome = (!approved.needs_repeat).then_some("applied");
            (approved, outcome)
        }
        Command::Reject(Name { id }) => {
            (approvals.reject_proposal(v1::ProposalName { id }).await?.into_inner(), Some("rejected"))
        }
    };
    let (outcome, (mut json, changes)) = (outcome.unwrap_or(state(&proposal)), described(&proposal)?);
    json["state"] = json!(outcome);
    output.print(&json, || show(&proposal, outcome, &changes))
}

fn described(proposal: &Proposal) -> anyhow::Result<(Value, Vec<Change>)> {
    let changes = proposal.changes.iter().cloned().map(Change::of).collect::<anyhow::Result<Vec<_>>>()?;
    let mut json = to_json(proposal);
    json["gives"] = json!(proposal.gives);
    json["changes"] = json!(changes);
    Ok((json, changes))
}

pub fn with_changes(proposal: &Proposal) -> anyhow::Result<Value> {
    Ok(described(proposal)?.0)
}

fn state(proposal: &Proposal) -> &'static str {
    if proposal.approver.is_empty() { "waiting" } else { "approved" }
}

/// Without its changes.
pub fn to_json(proposal: &Proposal) -> Value {
    json!({
        "id": proposal.id,
        "proposer": proposal.proposer,
        "approver": Some(&proposal.approver).filter(|name| !name.is_empty()),
        "state": state(proposal),
        "created_at": moment(proposal.created_at),
        "expires_at": moment(proposal.expires_at),
        "summary": proposal.summary,
        "needs_repeat": proposal.needs_repeat,
    })
}

#[derive(serde::Serialize)]
struct Change {
    change: &'static str,
    kind: String,
    name: String,
    diff: String,
}

impl Change {
    fn of(ProposedChange { kind, name, before, after }: ProposedChange) -> anyhow::Result<Self> {
        let change = match (&before, &after) {
            (None, _) => "create",
            (_, None) => "delete",
            _ => "update",
        };
        let text = |side: Option<Side>| match side.unwrap_or_default() {
            Side { declaration: None, text } => Ok(text),
            Side { declaration, .. } => text_of(declaration),
        };
        Ok(Self { change, kind, name, diff: diff(&text(before)?, &text(after)?) })
    }
}

fn show(proposal: &Proposal, state: &str, changes: &[Change]) -> String {
    let then = if proposal.needs_repeat { "its proposer repeats the command, once" } else { "" };
    let mut text = fields([
        ("Proposal", proposal.id.clone()),
        ("State", state.into()),
        ("Proposer", proposal.proposer.clone()),
        ("Approver", proposal.approver.clone()),
        ("Expires", moment(proposal.expires_at)),
        ("After approval", then.into()),
        ("Gives the roles of", proposal.gives.join(", ")),
    ]);
    for Change { change, kind, name, diff } in changes {
        let _ = write!(text, "\n{change} {} {}\n{}", printable(kind), printable(name), printable_lines(diff));
    }
    text
}

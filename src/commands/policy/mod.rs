//! `bonafide policy`.

mod test;

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use bonafide_policy::Policy;
use bonafide_proto::{
    channel::Channel,
    v1::{self, PolicyStatus, change_policy_request::Change, policies_client::PoliciesClient},
};
use bonafide_runtime::files;
use serde_json::{Value, json};

use super::admin::{ServerArgs, all_pages, client};
use crate::output::{Output, headed, moment, printable, printable_lines};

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
struct Of {
    /// The audience whose policy it is
    #[arg(long)]
    audience: String,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Validate a Cedar file, and make it an audience's policy
    Set {
        #[command(flatten)]
        of: Of,
        /// The policy, in Cedar
        file: PathBuf,
        /// Don't enforce it: receivers only log where it would decide otherwise
        #[arg(long)]
        shadow: bool,
    },
    /// Print a policy's text
    Show {
        #[command(flatten)]
        of: Of,
        /// This version, in place of the active one
        #[arg(long, value_name = "NUMBER")]
        version: Option<u64>,
        /// The shadow version, in place of the active one
        #[arg(long, conflicts_with = "version")]
        shadow: bool,
    },
    /// List the audiences that have a policy
    List,
    /// List the versions that are kept, oldest first
    History(Of),
    /// Make an earlier text the active one, as a new version
    Rollback {
        #[command(flatten)]
        of: Of,
        /// The version to go back to [default: the one that was active before]
        #[arg(long, visible_alias = "version", value_name = "NUMBER")]
        to: Option<u64>,
    },
    /// Make the shadow version the active one
    Promote(Of),
    /// Remove a policy and its shadow, so that every call is denied. The history stays
    Remove {
        #[command(flatten)]
        of: Of,
        /// Remove only the shadow version
        #[arg(long)]
        shadow: bool,
    },
    /// Explain one decision, or check a file of expected ones
    Test(Box<test::Args>),
}

type Client = PoliciesClient<Channel>;

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let connect = async || anyhow::Ok(client!(PoliciesClient, server.connect().await?));
    let (Of { audience }, change, version) = match command {
        Command::Test(args) => return test::run(*args, &server, output).await,
        Command::Set { of, file, shadow } => return set(connect().await?, of, file, shadow, output).await,
        Command::List => return list(connect().await?, output).await,
        Command::History(of) => return history(connect().await?, of, output).await,
        Command::Show { of: Of { audience }, version, shadow } => {
            return show(connect().await?, v1::GetPolicyRequest { audience, version, shadow }, output).await;
        }
        Command::Rollback { of, to } => (of, Change::RollBack, to),
        Command::Promote(of) => (of, Change::PromoteShadow, None),
        Command::Remove { of, shadow } => (of, if shadow { Change::DropShadow } else { Change::Remove }, None),
    };
    let request = v1::ChangePolicyRequest { audience, change: change.into(), version };
    let status = connect().await?.change_policy(request).await?.into_inner();
    output.print(&outcome_json(&status), || outcome(&status))
}

async fn set(mut client: Client, of: Of, file: PathBuf, shadow: bool, output: Output) -> anyhow::Result<()> {
    let (text, name) = (files::read_text(&file)?, file.display());
    let policy = Policy::parse(&text).with_context(|| name.to_string())?;
    let status = match client.set_policy(v1::SetPolicyRequest { audience: of.audience, text, shadow }).await {
        Err(status) if status.code() == tonic::Code::InvalidArgument => Err(anyhow!("{name}: {}", status.message()))?,
        answer => answer?.into_inner(),
    };
    let mut json = outcome_json(&status);
    json["version"] = json!(if shadow { status.shadow } else { status.active });
    json["rules"] = json!(policy.rules());
    json["actions"] = policy.actions().map(|(action, risk)| json!({ "action": action, "risk": risk })).collect();
    output.print(&json, || {
        let rows = policy.actions().map(|(action, risk)| [action.into(), risk.to_string()]);
        let others = ["(any other)", "high"].map(String::from);
        let actions = headed(["ACTION", "RISK"], rows.chain([others]));
        format!("{}\n\n{actions}", outcome(&status))
    })?;
    if status.unserved {
        let audience = printable(&status.audience);
        eprintln!("note: no entry has --serves {audience} yet, so no receiver gets this policy");
    }
    Ok(())
}

async fn show(mut client: Client, request: v1::GetPolicyRequest, output: Output) -> anyhow::Result<()> {
    let (audience, kind) = (&request.audience, if request.shadow { "shadow" } else { "active" });
    let stored = client.get_policy(request.clone()).await?.into_inner().text;
    let stored = stored.with_context(|| format!("the audience {audience} has no {kind} policy"))?;
    output.print(&json!({ "audience": audience, "version": stored.version, "text": stored.text }), || {
        printable_lines(stored.text())
    })
}

async fn list(mut client: Client, output: Output) -> anyhow::Result<()> {
    let policies = all_pages(async |page_token| {
        let page = client.list_policies(v1::ListPoliciesRequest { page_token }).await?.into_inner();
        Ok((page.policies, page.next_page_token))
    })
    .await?;
    let row = |one: &PolicyStatus| [one.audience.clone(), number(one.active), number(one.shadow)];
    output.print_list(&policies, to_json, || headed(["AUDIENCE", "ACTIVE", "SHADOW"], policies.iter().map(row)))
}

async fn history(mut client: Client, Of { audience }: Of, output: Output) -> anyhow::Result<()> {
    use v1::policy_status::Version;
    let stored = client.get_policy(v1::GetPolicyRequest { audience, ..Default::default() }).await?;
    let status = stored.into_inner().status.unwrap_or_default();
    let state = |one: &Version| match Some(one.version) {
        version if version == status.active => Some("active"),
        version if version == status.shadow => Some("shadow"),
        _ => None,
    };
    let json = |one: &Version| {
        let Version { version, created_at, actor, copy_of } = one;
        json!({ "version": version, "state": state(one), "set_at": moment(*created_at), "by": actor, "copy_of": copy_of })
    };
    let row = |one: &Version| {
        let state = state(one).unwrap_or_default().into();
        [one.version.to_string(), state, moment(one.created_at), one.actor.clone(), number(one.copy_of)]
    };
    output.print_list(&status.history, json, || {
        let heading = ["VERSION", "STATE", "SET", "BY", "COPY OF"];
        headed(heading, status.history.iter().map(row))
    })
}

fn number(version: Option<u64>) -> String {
    version.map(|version| version.to_string()).unwrap_or_default()
}

fn to_json(status: &PolicyStatus) -> Value {
    json!({ "audience": status.audience, "active": status.active, "shadow": status.shadow })
}

fn outcome_json(status: &PolicyStatus) -> Value {
    let mut json = to_json(status);
    json["changed"] = status.changed.into();
    json
}

fn outcome(status: &PolicyStatus) -> String {
    let active = status.active.map_or("no version is active, so every call is denied".into(), |version| {
        format!("version {version} is active")
    });
    let shadow = status.shadow.map_or(String::new(), |version| format!("; version {version} is the shadow"));
    format!("{}: {active}{shadow}{}", printable(&status.audience), if status.changed { "" } else { " (unchanged)" })
}

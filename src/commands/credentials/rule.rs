//! `bonafide credentials rule`.

use anyhow::Context;
use bonafide_core::{IdPrefix, SpiffeId};
use bonafide_proto::{
    channel::Channel,
    convert::strings,
    v1::{self, BrokerRule, BrokerRules, broker_client::BrokerClient},
};
use serde_json::{Value, json};

use super::setup::trust_policy;
use crate::{
    commands::admin::{ServerArgs, client, span, whole_seconds},
    output::{Output, fields, headed, printable},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Create a rule or replace it, and print the trust policy that its role needs
    Set(Box<Rule>),
    /// List the rules
    List,
    /// Show a rule and its trust policy
    Show {
        /// The rule's name
        name: String,
    },
    /// Delete a rule. What it has issued stays good until it expires
    Delete {
        /// The rule's name
        name: String,
    },
}

#[derive(clap::Args)]
struct Rule {
    /// The rule's name
    name: String,
    /// Whose role it is
    #[arg(long, value_parser = ["aws", "gcp", "azure", "other"])]
    cloud: String,
    /// An AWS role's ARN, a Google service account's address, or an Azure client ID
    #[arg(long)]
    role: String,
    /// An ID that gets the role. Repeatable
    #[arg(long, value_name = "SPIFFE-ID", required_unless_present = "id_prefix")]
    id: Vec<SpiffeId>,
    /// The same for an ID and all below it. Repeatable
    #[arg(long, value_name = "ID-PREFIX")]
    id_prefix: Vec<IdPrefix>,
    /// What the tokens are for, as they and the audit trail will say
    #[arg(long, value_name = "TEXT")]
    purpose: String,
    /// The tokens' scope [default: the rule's name]
    #[arg(long)]
    scope: Option<String>,
    /// The tokens' audience; for gcp, the provider's name [default for aws and azure: what they expect]
    #[arg(long, required_if_eq_any = [("cloud", "gcp"), ("cloud", "other")])]
    audience: Option<String>,
    /// The longest lifetime of a token. None outlives the SVID that it was given for
    #[arg(long, value_name = "T", default_value = "1h", value_parser = whole_seconds)]
    ttl: u32,
}

impl From<Rule> for BrokerRule {
    fn from(Rule { name, cloud, role, id, id_prefix, purpose, scope, audience, ttl }: Rule) -> Self {
        let (ids, id_prefixes) = (strings(&id), strings(&id_prefix));
        let (scope, audience) = (scope.unwrap_or_default(), audience.unwrap_or_default());
        Self { name, ids, id_prefixes, cloud, role, audience, scope, purpose, ttl, subject: String::new() }
    }
}

pub async fn list(server: &ServerArgs) -> anyhow::Result<BrokerRules> {
    list_at(client!(BrokerClient, server.connect().await?)).await
}

async fn list_at(mut broker: BrokerClient<Channel>) -> anyhow::Result<BrokerRules> {
    Ok(broker.list_broker_rules(v1::ListBrokerRulesRequest {}).await?.into_inner())
}

pub async fn run(Args { command, server }: Args, output: Output) -> anyhow::Result<()> {
    let (name, BrokerRules { issuer, rules }) = match command {
        Command::Set(rule) => {
            let mut broker = client!(BrokerClient, server.connect().await?);
            let name = rule.name.clone();
            broker.set_broker_rule(BrokerRule::from(*rule)).await?;
            (name, list_at(broker).await?)
        }
        Command::Show { name } => (name, list(&server).await?),
        Command::Delete { name } => {
            let request = v1::DeleteBrokerRuleRequest { name: name.clone() };
            BrokerClient::new(server.connect().await?).delete_broker_rule(request).await?;
            return output.print(&json!({ "deleted": name }), || format!("deleted {}", printable(&name)));
        }
        Command::List => {
            let BrokerRules { issuer, rules } = list(&server).await?;
            let head = ["NAME", "CLOUD", "ROLE", "SCOPE", "CALLERS"];
            let row = |one: &BrokerRule| {
                [one.name.clone(), one.cloud.clone(), one.role.clone(), one.scope.clone(), callers(one)]
            };
            return output.print_list(&rules, |rule| to_json(&issuer, rule), || headed(head, rules.iter().map(row)));
        }
    };
    let rule = rules.iter().find(|rule| rule.name == name).context("no rule has this name")?;
    // A role has one policy, and installing it must not shut out its other rules. Azure takes one for each rule.
    let shares_policy = |other: &&BrokerRule| {
        other.name == name || (rule.cloud != "azure" && (&other.cloud, &other.role) == (&rule.cloud, &rule.role))
    };
    let policy = trust_policy(&issuer, &rules.iter().filter(shares_policy).collect::<Vec<_>>());
    let mut json = to_json(&issuer, rule);
    json["trust_policy"] = json!(policy);
    output.print(&json, || show(&issuer, rule, policy.as_ref()))
}

fn callers(rule: &BrokerRule) -> String {
    let prefixes = rule.id_prefixes.iter().map(|prefix| format!("{prefix} and below"));
    rule.ids.iter().cloned().chain(prefixes).collect::<Vec<_>>().join(", ")
}

fn to_json(issuer: &str, rule: &BrokerRule) -> Value {
    json!({
        "name": rule.name,
        "cloud": rule.cloud,
        "role": rule.role,
        "ids": rule.ids,
        "id_prefixes": rule.id_prefixes,
        "issuer": issuer,
        "subject": rule.subject,
        "audience": rule.audience,
        "scope": rule.scope,
        "purpose": rule.purpose,
        "ttl": span(rule.ttl.into()),
    })
}

fn show(issuer: &str, rule: &BrokerRule, policy: Option<&Value>) -> String {
    let summary = fields([
        ("Rule", rule.name.clone()),
        ("Role", format!("{} {}", rule.cloud, rule.role)),
        ("Callers", callers(rule)),
        ("Issuer", issuer.into()),
        ("Subject", rule.subject.clone()),
        ("Audience", rule.audience.clone()),
        ("Scope", rule.scope.clone()),
        ("Purpose", rule.purpose.clone()),
        ("Longest lifetime", span(rule.ttl.into())),
    ]);
    policy.map_or(summary.clone(), |policy| format!("{summary}\nTrust policy:\n{policy:#}"))
}

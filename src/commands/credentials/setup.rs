//! What an operator installs: the role's trust policy at the cloud, and the configuration of the cloud's client.

use anyhow::{Context, ensure};
use bonafide_proto::v1::{BrokerRule, BrokerRules};
use bonafide_workload::Address;
use serde_json::{Value, json};

use super::exchange::{JWT_TYPE, Target};
use crate::{commands::admin::ServerArgs, output::Output};

#[derive(clap::Args)]
#[command(next_help_heading = "Setting up, as an administrator")]
pub struct Setup {
    /// Print the trust policy to install for the role, and fetch nothing
    #[arg(long)]
    trust_policy: bool,
    /// Print the configuration for the cloud's tools and libraries, and fetch nothing
    #[arg(long, conflicts_with = "trust_policy")]
    client_config: bool,
    #[command(flatten)]
    server: ServerArgs,
}

/// For rules of one cloud and role. `None` for `other`, and for several at Azure, which takes one at a time.
pub fn trust_policy(issuer: &str, rules: &[&BrokerRule]) -> Option<Value> {
    let host_and_path = issuer.trim_start_matches("https://");
    let statement = |rule: &&BrokerRule| {
        let account: Vec<_> = rule.role.split(':').take(5).collect();
        json!({
            "Effect": "Allow",
            "Principal": { "Federated": format!("{}:oidc-provider/{host_and_path}", account.join(":")) },
            "Action": "sts:AssumeRoleWithWebIdentity",
            "Condition": {
                "StringEquals": { format!("{host_and_path}:aud"): rule.audience, format!("{host_and_path}:sub"): rule.subject },
            },
        })
    };
    let member = |rule: &&BrokerRule| {
        let pool = rule.audience.split("/providers/").next().unwrap_or_default();
        format!("principal:{pool}/subject/{}", rule.subject)
    };
    match (rules.first()?.cloud.as_str(), rules) {
        ("aws", _) => {
            Some(json!({ "Version": "2012-10-17", "Statement": rules.iter().map(statement).collect::<Value>() }))
        }
        ("gcp", _) => Some(json!({
            "bindings": [{ "role": "roles/iam.workloadIdentityUser", "members": rules.iter().map(member).collect::<Value>() }],
        })),
        ("azure", [rule]) => Some(json!({
            "name": format!("bonafide-{}", rule.name),
            "description": rule.purpose,
            "issuer": issuer,
            "subject": rule.subject,
            "audiences": [rule.audience],
        })),
        _ => None,
    }
}

/// The command that fetches for this rule, with the flags that this one was given.
fn command_line(issuer: &str, rule: &BrokerRule, target: &Target, more: Vec<String>) -> anyhow::Result<String> {
    let absolute = |path: &std::path::Path| Ok::<_, std::io::Error>(std::path::absolute(path)?.display().to_string());
    let socket = match &target.endpoint.socket {
        Some(Address::Unix(path)) => Some(absolute(path)?),
        other => other.as_ref().map(Address::to_string),
    };
    let flags = [
        ("--broker", Some(issuer.into())),
        ("--role", Some(rule.role.clone())),
        ("--scope", Some(rule.scope.clone())),
        ("--ca-file", target.ca_file.as_deref().map(absolute).transpose()?),
        ("--socket", socket),
        ("--hint", target.choice.hint.clone()),
        ("--id", target.choice.id.as_ref().map(ToString::to_string)),
    ];
    let flags = flags.into_iter().filter_map(|(flag, value)| Some(format!("{flag}={}", value?)));
    let start = [absolute(&std::env::current_exe()?)?, "credentials".into(), rule.cloud.clone()];
    let words: Vec<_> = start.into_iter().chain(flags).chain(more).collect();
    // Some SDKs give the line to a shell and others split it at spaces, so no quoting works for all.
    let is_plain = |word: &&String| word.chars().all(|one| one.is_ascii_alphanumeric() || "+=,.@_:/-".contains(one));
    match words.iter().find(|word| !is_plain(word)) {
        Some(word) => {
            anyhow::bail!("the clouds' SDKs read {word:?} in different ways; use only letters, digits and +=,.@_:/-")
        }
        None => Ok(words.join(" ")),
    }
}

fn client_config(rule: &BrokerRule, command: &str) -> (Value, Option<String>) {
    match rule.cloud.as_str() {
        "aws" => (
            json!({ "profile": rule.name, "credential_process": command }),
            Some(format!("[profile {}]\ncredential_process = {command}", rule.name)),
        ),
        "gcp" => {
            let accounts = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts";
            let account = json!({
                "type": "external_account",
                "audience": rule.audience,
                "subject_token_type": JWT_TYPE,
                "token_url": "https://sts.googleapis.com/v1/token",
                "service_account_impersonation_url": format!("{accounts}/{}:generateAccessToken", rule.role),
                "credential_source": { "executable": { "command": command, "timeout_millis": 60_000 } },
            });
            (account, None)
        }
        _ => (
            json!({ "AZURE_CLIENT_ID": rule.role, "command": command }),
            Some(format!(
                "# Also set AZURE_TENANT_ID and AZURE_FEDERATED_TOKEN_FILE.\n\
                 # Azure's libraries keep a token for 10 minutes, so the workload's entry needs --jwt-ttl 30m or more.\n\
                 export AZURE_CLIENT_ID={}\n{command} &",
                rule.role
            )),
        ),
    }
}

impl Setup {
    pub fn is_asked(&self) -> bool {
        self.trust_policy || self.client_config
    }

    pub async fn print(
        &self,
        cloud: &str,
        target: &Target,
        mut flags: Vec<String>,
        output: Output,
    ) -> anyhow::Result<()> {
        const SEVERAL: &str = "several rules give this role; choose one with --scope or --purpose";
        let BrokerRules { issuer, rules: all } = super::rule::list(&self.server).await?;
        let fits = |rule: &&BrokerRule| {
            (rule.cloud.as_str(), &rule.role) == (cloud, &target.role)
                && target.scope.as_ref().is_none_or(|scope| *scope == rule.scope)
                && target.purpose.as_ref().is_none_or(|purpose| *purpose == rule.purpose)
        };
        let rules: Vec<_> = all.iter().filter(fits).collect();
        let first = rules.first().with_context(|| format!("no {cloud} rule fits; `credentials rule set` makes one"))?;
        let (json, text) = if self.trust_policy {
            (trust_policy(&issuer, &rules).context(SEVERAL)?, None)
        } else {
            ensure!(rules.len() == 1, SEVERAL);
            // A purpose often has spaces, which the line can't hold, and mostly the scope says enough.
            if all.iter().filter(|rule| (&rule.role, &rule.scope) == (&first.role, &first.scope)).count() > 1 {
                flags.push(format!("--purpose={}", first.purpose));
            }
            client_config(first, &command_line(&issuer, first, target, flags)?)
        };
        output.print(&json, || text.unwrap_or_else(|| format!("{json:#}")))
    }
}

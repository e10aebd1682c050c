//! `bonafide role`.

use bonafide_core::{IdPrefix, Selector, SpiffeId, TrustDomain};
use bonafide_proto::{
    convert::strings,
    v1::{self, RoleGrant, RoleScope, roles_client::RolesClient},
};
use serde_json::{Value, json};

use super::admin::{ServerArgs, all_pages, client, name_and_value};
use crate::output::{Output, headed, printable};

const ROLES: [&str; 5] = ["viewer", "registrar", "federation-admin", "security-officer", "admin"];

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
    /// Give an ID a role, or replace the limits of one that it has
    Grant {
        #[command(flatten)]
        name: Name,
        #[command(flatten)]
        limits: Box<Limits>,
    },
    /// Take a role away, on open connections too
    Withdraw(Name),
    /// List who holds which role
    List,
    /// Show who you are to the server, and your roles
    Mine,
}

#[derive(clap::Args)]
struct Name {
    /// The role
    #[arg(value_parser = ROLES)]
    role: String,
    /// Its holder
    #[arg(long, value_name = "SPIFFE-ID")]
    id: SpiffeId,
}

#[derive(clap::Args)]
struct Limits {
    /// Limit it to this ID and those below it; for a federation admin, to a foreign spiffe://DOMAIN. Repeatable
    #[arg(long, value_name = "ID-PREFIX", required_unless_present = "unlimited")]
    prefix: Vec<IdPrefix>,
    /// Give it for the whole domain
    #[arg(
        long,
        conflicts_with_all = ["prefix", "parent", "selector", "audience", "attribute", "dns_name", "federates_with"]
    )]
    unlimited: bool,
    /// Allow entries under this parent and those below it. Repeatable [default: the prefixes]
    #[arg(long, value_name = "ID-PREFIX")]
    parent: Vec<IdPrefix>,
    /// Allow only entries that have this selector. Repeatable
    #[arg(long, value_name = "TYPE:VALUE")]
    selector: Vec<Selector>,
    /// Allow serving this audience, setting its policy and granting it on an edge. Repeatable
    #[arg(long)]
    audience: Vec<String>,
    /// Allow this attribute on entries and edges. Repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    attribute: Vec<(String, String)>,
    /// Allow this DNS name and those below it. Repeatable
    #[arg(long, value_name = "NAME")]
    dns_name: Vec<String>,
    /// Allow entries to federate with this domain. Repeatable
    #[arg(long, value_name = "TD")]
    federates_with: Vec<TrustDomain>,
}

impl Name {
    fn with(&self, scope: Option<RoleScope>) -> RoleGrant {
        RoleGrant { holder: self.id.to_string(), role: self.role.clone(), scope, source: String::new() }
    }
}

impl Limits {
    fn scope(self) -> Option<RoleScope> {
        (!self.unlimited).then(|| RoleScope {
            prefixes: strings(&self.prefix),
            parents: strings(&self.parent),
            selectors: strings(&self.selector),
            audiences: self.audience,
            attributes: self.attribute.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            dns_names: self.dns_name,
            federates_with: strings(&self.federates_with),
        })
    }
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let mut roles = client!(RolesClient, server.connect().await?);
    match command {
        Command::Grant { name, limits } => {
            let answer = roles.grant_role(name.with(limits.scope())).await?.into_inner();
            let grant = answer.grant.unwrap_or_default();
            let mut json = to_json(&grant);
            json["given_by"] = json!(answer.given_by);
            let given = match &answer.given_by[..] {
                [] => "nothing gives this ID yet".into(),
                ways => format!("whoever gets this ID has the role: {}", printable(&ways.join(", "))),
            };
            output.print(&json, || to_table(std::slice::from_ref(&grant)) + &given)
        }
        Command::Withdraw(name) => {
            roles.withdraw_role(name.with(None)).await?;
            let json = json!({ "withdrawn": name.role, "id": name.id });
            output.print(&json, || format!("withdrew {} from {}", name.role, name.id))
        }
        Command::List => {
            let grants = all_pages(async |page_token| {
                let page = roles.list_roles(v1::ListRolesRequest { page_token }).await?.into_inner();
                Ok((page.grants, page.next_page_token))
            })
            .await?;
            output.print_list(&grants, to_json, || to_table(&grants))
        }
        Command::Mine => {
            let v1::CallerRights { caller, grants, approvals } =
                roles.get_rights(v1::GetRightsRequest {}).await?.into_inner();
            let required = approvals.is_some_and(|rule| rule.required);
            let listed: Vec<_> = grants.iter().map(to_json).collect();
            let json = json!({ "caller": caller, "roles": listed, "approvals_required": required });
            output.print(&json, || to_table(&grants) + if required { "approvals are required" } else { "" })
        }
    }
}

/// Each with the flag that sets it.
fn limits_of(scope: &RoleScope) -> [(&'static str, &[String]); 7] {
    [
        ("prefix", &scope.prefixes),
        ("parent", &scope.parents),
        ("selector", &scope.selectors),
        ("audience", &scope.audiences),
        ("attribute", &scope.attributes),
        ("dns-name", &scope.dns_names),
        ("federates-with", &scope.federates_with),
    ]
}

fn to_json(RoleGrant { holder, role, scope, source }: &RoleGrant) -> Value {
    let limits = scope.as_ref().map(|scope| {
        Value::Object(limits_of(scope).iter().map(|(flag, values)| (flag.replace('-', "_"), json!(values))).collect())
    });
    json!({ "id": holder, "role": role, "limits": limits, "source": source })
}

fn to_table(grants: &[RoleGrant]) -> String {
    let flags = |scope: &RoleScope| {
        let set = limits_of(scope).into_iter().filter(|(flag, _)| *flag != "parent" || scope.parents != scope.prefixes);
        let each = set.flat_map(|(flag, values)| values.iter().map(move |value| format!("--{flag} {value}")));
        each.collect::<Vec<_>>().join(" ")
    };
    let row = |one: &RoleGrant| {
        [one.holder.clone(), one.role.clone(), one.source.clone(), one.scope.as_ref().map_or("none".into(), flags)]
    };
    headed(["ID", "ROLE", "SOURCE", "LIMITS"], grants.iter().map(row))
}

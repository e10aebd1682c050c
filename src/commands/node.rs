//! `bonafide node`.

use anyhow::bail;
use bonafide_core::SpiffeId;
use bonafide_proto::{
    channel::Channel,
    spire::agent::{BanAgentRequest, DeleteAgentRequest, agent_client::AgentClient},
    v1::{self, NodeInfo, admin_client::AdminClient, importer_client::ImporterClient},
};
use serde_json::{Value, json};

use super::admin::{ServerArgs, all_pages, client, skew, whole_seconds};
use crate::output::{Output, fields, headed, moment};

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
    /// Print the one line with which a node joins
    Invite {
        /// The name that entries give as their --parent
        #[arg(long, value_name = "SPIFFE-ID", required_unless_present_any = ["no_token", "replace"])]
        id: Option<SpiffeId>,
        /// Instead, take the place of SPIRE's agent on the node with this ID or alias, and keep its entries
        #[arg(long, value_name = "SPIFFE-ID", conflicts_with_all = ["id", "no_token"])]
        replace: Option<SpiffeId>,
        /// How long the invite can be used, once
        #[arg(long, value_name = "T", default_value = "10m", value_parser = whole_seconds)]
        ttl: u32,
        /// Where the node reaches the servers [default: the server's --advertise]
        #[arg(long, value_name = "HOST:PORT,...")]
        address: Option<String>,
        /// Only the address and key pin, for any number of nodes that bring evidence of their own
        #[arg(long, conflicts_with_all = ["id", "ttl"])]
        no_token: bool,
    },
    /// List the nodes
    List {
        /// Only those with this ID or alias
        #[arg(long, value_name = "SPIFFE-ID")]
        id: Option<SpiffeId>,
    },
    /// Show one node, by its ID or by an alias that no other has
    Show {
        /// The node's SPIFFE ID
        id: SpiffeId,
    },
    /// Forget a node, and a ban on it. It must attest again to return
    Evict {
        /// The node's SPIFFE ID
        id: SpiffeId,
    },
    /// Let replayable evidence admit one more agent as a node that was evicted
    Reopen {
        /// The node's SPIFFE ID
        id: SpiffeId,
    },
    /// Shut a node out until it is evicted, and revoke all that was issued through it
    Ban {
        /// The node's SPIFFE ID
        id: SpiffeId,
    },
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let channel = server.connect().await?;
    match command {
        Command::Invite { id, replace, ttl, address, .. } => {
            let id = id.map(|id| id.to_string()).unwrap_or_default();
            let request = v1::CreateInviteRequest { id, ttl, address: address.unwrap_or_default() };
            let invite = match replace {
                Some(name) => {
                    let request = v1::CreateInviteRequest { id: only(&channel, &name).await?.id, ..request };
                    ImporterClient::new(channel).invite_replacement(request).await?
                }
                None => AdminClient::new(channel).create_invite(request).await?,
            };
            let v1::Invite { line, node_id, expires_at } = invite.into_inner();
            let expires_at = (expires_at != 0).then(|| moment(expires_at));
            output.print(&json!({ "invite": line, "node_id": node_id, "expires_at": expires_at }), || line.clone())
        }
        Command::List { id } => {
            let nodes = find(&channel, id.as_ref()).await?;
            output.print_list(&nodes, to_json, || list(&nodes))
        }
        Command::Show { id } => {
            let node = only(&channel, &id).await?;
            output.print(&to_json(&node), || show(&node))
        }
        Command::Evict { id } => {
            let id: SpiffeId = only(&channel, &id).await?.id.parse()?;
            AgentClient::new(channel).delete_agent(DeleteAgentRequest { id: Some((&id).into()) }).await?;
            output.print(&json!({ "evicted": id }), || format!("evicted {id}"))
        }
        Command::Reopen { id } => {
            AdminClient::new(channel).reopen_node(v1::ReopenNodeRequest { id: id.to_string() }).await?;
            output.print(&json!({ "reopened": id }), || format!("reopened {id}"))
        }
        Command::Ban { id } => {
            let id: SpiffeId = only(&channel, &id).await?.id.parse()?;
            AgentClient::new(channel).ban_agent(BanAgentRequest { id: Some((&id).into()) }).await?;
            output.print(&json!({ "banned": id }), || format!("banned {id}"))
        }
    }
}

async fn find(channel: &Channel, name: Option<&SpiffeId>) -> anyhow::Result<Vec<NodeInfo>> {
    let mut admin = client!(AdminClient, channel.clone());
    all_pages(async |page_token| {
        let id = name.map(SpiffeId::to_string).unwrap_or_default();
        let page = admin.list_nodes(v1::ListNodesRequest { id, page_token, ..Default::default() }).await?.into_inner();
        Ok((page.nodes, page.next_page_token))
    })
    .await
}

async fn only(channel: &Channel, name: &SpiffeId) -> anyhow::Result<NodeInfo> {
    match &find(channel, Some(name)).await?[..] {
        [node] => Ok(node.clone()),
        [] => bail!("no node has the ID or alias {name}"),
        several => {
            bail!("{} nodes have the alias {name}; name one by the ID that `node list --id` gives", several.len())
        }
    }
}

fn state(node: &NodeInfo) -> String {
    match node {
        NodeInfo { banned: true, .. } => "banned",
        NodeInfo { revoked: true, .. } => "revoked",
        NodeInfo { bonafide_agent: false, .. } => "spire-agent",
        NodeInfo { connected: true, .. } => "connected",
        _ => "disconnected",
    }
    .into()
}

pub fn to_json(node: &NodeInfo) -> Value {
    json!({
        "id": node.id,
        "aliases": node.aliases,
        "state": state(node),
        "attestation_type": node.attestation_type,
        "selectors": node.selectors,
        "number": node.number,
        "serial": node.serial,
        "expires_at": moment(node.expires_at),
        "banned": node.banned,
        "revoked": node.revoked,
        "connected": node.connected,
        "bonafide_agent": node.bonafide_agent,
        "agent_version": node.agent_version,
        "revision": node.revision,
        "changes_behind": node.changes_behind,
        "has_latest_trust": node.has_latest_trust,
        "skew_ms": node.skew_ms,
    })
}

fn list(nodes: &[NodeInfo]) -> String {
    let row = |node: &NodeInfo| [node.id.clone(), node.aliases.join(" "), state(node), skew(node.skew_ms)];
    headed(["ID", "ALIASES", "STATE", "SKEW"], nodes.iter().map(row))
}

fn show(node: &NodeInfo) -> String {
    let head = [
        ("ID", node.id.clone()),
        ("Aliases", node.aliases.join(" ")),
        ("State", state(node)),
        ("Attested by", node.attestation_type.clone()),
        ("Agent version", node.agent_version.clone()),
        ("SVID serial", node.serial.clone()),
        ("SVID expires", moment(node.expires_at)),
        ("Confirmed revision", if node.revision == 0 { String::new() } else { node.revision.to_string() }),
        ("Clock skew", skew(node.skew_ms)),
    ];
    fields(head.into_iter().chain(node.selectors.iter().map(|selector| ("Selector", selector.clone()))))
}

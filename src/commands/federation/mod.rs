//! `bonafide federation`.

mod limits;
pub mod report;
pub mod source;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use bonafide_core::TrustDomain;
use bonafide_proto::{
    channel::Channel,
    spire::trustdomain::{RefreshBundleRequest, trust_domain_client::TrustDomainClient},
    v1::{self, EdgeStatus, federation_client::FederationClient},
};
use limits::{Clear, Limits};
use serde_json::json;
use source::{NewEdge, Offer, SourceArgs};

use super::admin::{ServerArgs, client};
use crate::output::Output;

/// How long `add` and `repin` wait for the first poll, so that they can report it.
const FIRST_POLL: Duration = Duration::from_secs(3);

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
    /// Print what a partner needs in order to review and pin this domain. It holds no secret
    Offer,
    /// Trust a foreign domain, one way, within limits
    #[command(mut_arg("allow", |arg| arg.required(true)))]
    Add {
        /// The foreign domain, unless an offer names it
        #[arg(long, value_name = "TD", required_unless_present = "offer")]
        trust_domain: Option<TrustDomain>,
        #[command(flatten)]
        source: SourceArgs,
        #[command(flatten)]
        limits: Limits,
        /// Show what would be trusted, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List the edges, and how each is doing
    List,
    /// Show one edge
    Show {
        /// The foreign domain
        trust_domain: TrustDomain,
    },
    /// Change an edge's limits or bounds. A list replaces the old one
    Update {
        /// The foreign domain
        trust_domain: TrustDomain,
        #[command(flatten)]
        limits: Limits,
        /// Replace a bundle that is set by hand
        #[arg(long, value_name = "FILE")]
        bundle: Option<PathBuf>,
        /// Put a field back to its default. Repeatable
        #[arg(long, value_name = "FIELD")]
        clear: Vec<Clear>,
    },
    /// Replace an edge's endpoint and keys, and forget all that the old ones said. Its limits stay
    Repin {
        /// The foreign domain, unless an offer names it
        #[arg(required_unless_present = "offer")]
        trust_domain: Option<TrustDomain>,
        #[command(flatten)]
        source: SourceArgs,
    },
    /// Remove an edge, and with it all trust in its domain
    Remove {
        /// The foreign domain
        trust_domain: TrustDomain,
    },
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let channel = server.connect().await?;
    let mut federation = client!(FederationClient, channel.clone());
    let (status, offered_roots) = match command {
        Command::Offer => {
            let offer = Offer::try_from(federation.get_offer(v1::GetOfferRequest {}).await?.into_inner())?;
            eprintln!(
                "Give the partner this offer, and tell them its continuity key by another way: {}",
                offer.continuity_key
            );
            let json = serde_json::to_value(offer)?;
            return output.print(&json, || format!("{json:#}"));
        }
        Command::Add { trust_domain, source, limits, dry_run } => {
            let NewEdge { mut edge, bundle, offered_roots } = source.read(trust_domain)?;
            limits.apply(&mut edge);
            let status = if dry_run {
                EdgeStatus { edge: Some(edge), bundle, state: "not added".into(), ..EdgeStatus::default() }
            } else {
                let added = federation.add_edge(v1::SetEdgeRequest { edge: Some(edge), bundle }).await?;
                after_first_poll(channel, added.into_inner()).await?
            };
            (status, offered_roots)
        }
        Command::Repin { trust_domain, source } => {
            let NewEdge { edge, bundle, offered_roots } = source.read(trust_domain)?;
            let repinned = federation.repin_edge(v1::SetEdgeRequest { edge: Some(edge), bundle }).await?;
            (after_first_poll(channel, repinned.into_inner()).await?, offered_roots)
        }
        Command::Update { trust_domain, limits, bundle, clear } => {
            let mut edge = find(channel, trust_domain.as_str()).await?.edge.unwrap_or_default();
            clear.into_iter().for_each(|field| field.apply(&mut edge));
            limits.apply(&mut edge);
            let bundle = bundle.as_deref().map(source::read_bundle).transpose()?;
            (federation.update_edge(v1::SetEdgeRequest { edge: Some(edge), bundle }).await?.into_inner(), Vec::new())
        }
        Command::Show { trust_domain } => (find(channel, trust_domain.as_str()).await?, Vec::new()),
        Command::List => {
            let edges = federation.list_edges(v1::ListEdgesRequest::default()).await?.into_inner().edges;
            return output.print_list(&edges, report::to_json, || report::to_table(&edges));
        }
        Command::Remove { trust_domain } => {
            federation.remove_edge(v1::RemoveEdgeRequest { trust_domain: trust_domain.to_string() }).await?;
            return output.print(&json!({ "removed": trust_domain }), || format!("removed the edge to {trust_domain}"));
        }
    };
    output.print(&report::to_json_with_offer(&status, &offered_roots), || report::show(&status, &offered_roots))
}

async fn find(channel: Channel, domain: &str) -> anyhow::Result<EdgeStatus> {
    ensure!(!domain.is_empty(), "the server named no trust domain");
    let request = v1::ListEdgesRequest { trust_domain: domain.into() };
    let mut edges = client!(FederationClient, channel).list_edges(request).await?.into_inner().edges;
    edges.pop().with_context(|| format!("there is no edge to {domain}"))
}

async fn after_first_poll(channel: Channel, status: EdgeStatus) -> anyhow::Result<EdgeStatus> {
    let Some(edge) = status.edge.as_ref().filter(|edge| edge.source.is_some()) else { return Ok(status) };
    let request = RefreshBundleRequest { trust_domain: edge.trust_domain.clone() };
    // The edge stands whether or not the partner answers, and its status tells which.
    let _ = tokio::time::timeout(FIRST_POLL, TrustDomainClient::new(channel.clone()).refresh_bundle(request)).await;
    let status = find(channel, &edge.trust_domain).await?;
    if status.state != "fresh" {
        eprintln!(
            "The edge is set, but {0} has not confirmed it yet; `federation show {0}` tells why.",
            edge.trust_domain
        );
    }
    Ok(status)
}

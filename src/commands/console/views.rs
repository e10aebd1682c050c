//! What the page may ask for. Each item is the JSON that its command prints.

use bonafide_proto::{
    channel::Channel,
    v1::{
        self, admin_client::AdminClient, approvals_client::ApprovalsClient, audit_client::AuditClient,
        federation_client::FederationClient, ksa_client::KsaClient, migrations_client::MigrationsClient,
        revoker_client::RevokerClient, rotator_client::RotatorClient,
    },
};
use serde_json::{Value, json};
use tonic::Status;

use super::query::Query;
use crate::commands::{
    admin::client, audit, entry, federation, ksa, migration, node, proposal, revoke, rotate, status,
};

fn unreadable(error: anyhow::Error) -> Status {
    error.downcast::<Status>().unwrap_or_else(|other| Status::internal(format!("{other:#}")))
}

pub async fn read(channel: Channel, view: &str, query: &Query) -> Result<Value, Status> {
    match view {
        "status" => Ok(status::report(channel).await.map_err(unreadable)?.0),
        "edges" => edges(channel, query).await,
        "nodes" => nodes(channel, query).await,
        "entries" => entries(channel, query).await,
        "keys" => {
            let rotations = RotatorClient::new(channel).get_rotations(v1::GetRotationsRequest {}).await?;
            Ok(rotate::status_json(rotations.get_ref()))
        }
        "clusters" => {
            let list = client!(KsaClient, channel).list_clusters(v1::KsaListRequest {}).await?.into_inner();
            query.cut(list.clusters.iter().map(ksa::status::outline_json), &["cluster", "step"])
        }
        "cluster" => {
            let cluster = v1::KsaClusterName { cluster: query.name.clone() };
            Ok(ksa::status::to_json(client!(KsaClient, channel).get_cluster(cluster).await?.get_ref()))
        }
        "revocations" => revocations(channel, query).await,
        "migrations" => migrations(channel, query).await,
        "migration" => {
            let name = v1::GetMigrationRequest { name: query.name.clone() };
            let found = client!(MigrationsClient, channel).get_migration(name).await?.into_inner();
            Ok(migration::report::Report::of(found).map_err(unreadable)?.to_json())
        }
        "proposals" => {
            let list = client!(ApprovalsClient, channel).list_proposals(v1::ListProposalsRequest {}).await?;
            query.cut(list.get_ref().proposals.iter().map(proposal::to_json), &["id", "proposer", "summary"])
        }
        "proposal" => {
            let name = v1::ProposalName { id: query.name.clone() };
            let found = client!(ApprovalsClient, channel).get_proposal(name).await?.into_inner();
            proposal::with_changes(&found).map_err(unreadable)
        }
        "audit" => audit(channel, query).await,
        _ => Err(Status::not_found("there is no such view")),
    }
}

/// Those in trouble come first.
async fn edges(channel: Channel, query: &Query) -> Result<Value, Status> {
    let list = client!(FederationClient, channel).list_edges(v1::ListEdgesRequest::default()).await?;
    let mut edges = list.into_inner().edges;
    edges.sort_by_key(|edge| (edge.state != "expired", edge.state == "fresh", edge.last_error.is_empty()));
    query.cut(edges.iter().map(federation::report::to_json), &["trust_domain", "state", "grants", "allow", "url"])
}

async fn nodes(channel: Channel, query: &Query) -> Result<Value, Status> {
    let mut admin = client!(AdminClient, channel);
    let fetch = async |page_token: String, browse: v1::Browse| {
        let request = v1::ListNodesRequest { page_token, browse: Some(browse), only: query.only, ..Default::default() };
        let page = admin.list_nodes(request).await?.into_inner();
        Ok::<_, Status>((page.nodes.iter().map(node::to_json).collect::<Vec<_>>(), page.next_page_token))
    };
    query.fill(fetch).await
}

async fn entries(channel: Channel, query: &Query) -> Result<Value, Status> {
    let mut admin = client!(AdminClient, channel);
    let fetch = async |page_token: String, browse: v1::Browse| {
        let request = v1::ListEntriesRequest { page_token, browse: Some(browse), ..Default::default() };
        let page = admin.list_entries(request).await?.into_inner();
        Ok::<_, Status>((page.entries.iter().map(entry::to_json).collect::<Vec<_>>(), page.next_page_token))
    };
    query.fill(fetch).await
}

async fn revocations(channel: Channel, query: &Query) -> Result<Value, Status> {
    let mut revoker = client!(RevokerClient, channel);
    let fetch = async |page_token: String, browse: v1::Browse| {
        let request = v1::ListRevocationsRequest { page_token, browse: Some(browse) };
        let page = revoker.list_revocations(request).await?.into_inner();
        let items = page.revocations.iter().zip(&page.confirmed).map(|(revocation, confirmed)| {
            json!({ "revocation": revoke::to_json(revocation), "confirmed": confirmed, "nodes": page.nodes })
        });
        Ok::<_, Status>((items.collect::<Vec<_>>(), page.next_page_token))
    };
    query.fill(fetch).await
}

async fn migrations(channel: Channel, query: &Query) -> Result<Value, Status> {
    let mut migrations = client!(MigrationsClient, channel);
    let fetch = async |page_token: String, browse: v1::Browse| {
        let request = v1::ListMigrationsRequest { page_token, browse: Some(browse) };
        let page = migrations.list_migrations(request).await?.into_inner();
        let items = page.migrations.into_iter().map(|one| migration::report::Report::of(one).map(|one| one.summary()));
        Ok::<_, Status>((items.collect::<Result<Vec<_>, _>>().map_err(unreadable)?, page.next_page_token))
    };
    query.fill(fetch).await
}

async fn audit(channel: Channel, query: &Query) -> Result<Value, Status> {
    let mut trail = client!(AuditClient, channel);
    let fetch = async |before: String, browse: v1::Browse| {
        let filter = Some(v1::AuditFilter { contains: browse.search, ..Default::default() });
        let request = v1::ListAuditRequest { filter, before: Query::position(&before)?, page_size: browse.page_size };
        let page = trail.list_audit(request).await?.into_inner();
        let next = if page.next_before == 0 { String::new() } else { page.next_before.to_string() };
        Ok::<_, Status>((page.records.iter().map(audit::to_json).collect::<Vec<_>>(), next))
    };
    query.fill(fetch).await
}

//! What the page may ask for. Each item is the JSON that its command prints.

use std::time::{Duration, Instant};

use bonafide_proto::{
    channel::Channel,
    search,
    v1::{
        self, admin_client::AdminClient, approvals_client::ApprovalsClient, audit_client::AuditClient,
        federation_client::FederationClient, ksa_client::KsaClient, list_nodes_request::Only,
        migrations_client::MigrationsClient, revoker_client::RevokerClient, rotator_client::RotatorClient,
    },
};
use serde_json::{Value, json};
use tonic::Status;

use crate::commands::{
    admin::client, audit, entry, federation, ksa, migration, node, proposal, revoke, rotate, status,
};

const PAGE_SIZE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 200;
/// After this, a page is shown as far as it is, and the next one searches on.
const LONGEST_SEARCH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Query {
    search: String,
    words: Vec<String>,
    /// The last page's `next`.
    page: String,
    size: u32,
    /// Of a migration, a cluster or a proposal.
    name: String,
    only: Option<Only>,
}

fn number<T: std::str::FromStr>(name: &str, text: &str) -> Result<T, Status> {
    text.parse().map_err(|_| Status::invalid_argument(format!("{name} is not a number")))
}

impl Query {
    pub fn parse(text: &str) -> Result<Self, Status> {
        let mut query = Self { size: PAGE_SIZE, ..Self::default() };
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "search" => query.search = value.trim().into(),
                "page" => query.page = value.into_owned(),
                "size" => query.size = number::<u32>(&name, &value)?.clamp(1, MAX_PAGE_SIZE),
                "name" => query.name = value.into_owned(),
                "confirmed" => query.only = Some(Only::Confirmed(number(&name, &value)?)),
                "unconfirmed" => query.only = Some(Only::Unconfirmed(number(&name, &value)?)),
                "lagging" => query.only = Some(Only::Lagging(true)),
                _ => return Err(Status::invalid_argument(format!("there is no parameter {name}"))),
            }
        }
        query.words = search::words(&query.search)?;
        Ok(query)
    }

    /// For the lists whose pages are numbered. The first is zero.
    fn position<T: std::str::FromStr + Default>(page: &str) -> Result<T, Status> {
        if page.is_empty() { Ok(T::default()) } else { number("page", page) }
    }

    /// Asks until the page is full, since the server searches only so far in one call.
    async fn fill(
        &self,
        mut fetch: impl AsyncFnMut(String, v1::Browse) -> Result<(Vec<Value>, String), Status>,
    ) -> Result<Value, Status> {
        let (mut items, mut next, began) = (Vec::new(), self.page.clone(), Instant::now());
        loop {
            let page_size = self.size.saturating_sub(items.len() as u32);
            let (found, token) = fetch(next, v1::Browse { search: self.search.clone(), page_size }).await?;
            items.extend(found);
            if token.is_empty() || items.len() >= self.size as usize || began.elapsed() > LONGEST_SEARCH {
                return Ok(json!({ "items": items, "next": token }));
            }
            next = token;
        }
    }

    /// A page of a list that is short enough to come whole. The search looks at `fields`.
    fn cut(&self, all: impl Iterator<Item = Value>, fields: &[&str]) -> Result<Value, Status> {
        let has_words = |item: &Value| {
            let text: String = fields.iter().map(|field| item[*field].to_string().to_ascii_lowercase()).collect();
            self.words.iter().all(|word| text.contains(word.as_str()))
        };
        let (found, start): (Vec<_>, usize) = (all.filter(has_words).collect(), Self::position(&self.page)?);
        let end = start.saturating_add(self.size as usize);
        let next = if end < found.len() { end.to_string() } else { String::new() };
        Ok(json!({ "items": found[start.min(found.len())..end.min(found.len())], "next": next, "total": found.len() }))
    }
}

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

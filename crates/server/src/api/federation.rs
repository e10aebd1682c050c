//! `bonafide.v1.Federation`.

use std::sync::Arc;

use bonafide_core::{Bundle, TrustDomain};
use bonafide_proto::{
    convert::parse,
    v1::{self, federation_server::Federation},
};
use tonic::{Request, Status};

use super::{Api, Reply, reply};
use crate::{
    access::Caller,
    federation::{self, EdgeRecord, Profile, Source},
    log::Write,
    state::State,
};

fn stored<'a>(state: &'a State, domain: &TrustDomain) -> Result<&'a Arc<EdgeRecord>, Status> {
    state.edges.get(domain.as_str()).ok_or_else(|| Status::not_found(format!("there is no edge to {domain}")))
}

impl Api {
    async fn set_edge(
        &self,
        request: Request<v1::SetEdgeRequest>,
        set: fn(&mut Write<'_>, &State, EdgeRecord, Option<Bundle>) -> Result<(), Status>,
    ) -> Reply<v1::EdgeStatus> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let edge = EdgeRecord::try_from(request.edge.unwrap_or_default())?;
        let (domain, bundle) = (edge.domain.clone(), request.bundle.map(Bundle::try_from).transpose()?);
        self.log.write_alone(actor, move |write, state| set(write, state, edge, bundle)).await?;
        reply(
            self.edge_statuses(domain.as_str())
                .pop()
                .ok_or_else(|| Status::aborted("the edge was removed meanwhile"))?,
        )
    }
}

#[tonic::async_trait]
impl Federation for Api {
    async fn get_offer(&self, _: Request<v1::GetOfferRequest>) -> Reply<v1::Offer> {
        let settings = &self.settings;
        let url = self.federation_url().ok_or_else(|| {
            Status::failed_precondition("the server has no federation endpoint; start it with --federation-listen")
        })?;
        let profile = match settings.federation_files {
            Some(_) => Profile::Web { roots: Vec::new() },
            None => Profile::Spiffe { endpoint_id: settings.domain.server_id() },
        };
        let pin = Some(self.log.state().continuity_pin()?);
        let source = Source::new(url, profile, pin)?;
        let bundle = Some((&*self.log.state().bundle).into());
        reply(v1::Offer { trust_domain: settings.domain.to_string(), source: Some((&source).into()), bundle })
    }

    async fn add_edge(&self, request: Request<v1::SetEdgeRequest>) -> Reply<v1::EdgeStatus> {
        self.set_edge(request, |write, state, edge, bundle| {
            if stored(state, &edge.domain).is_ok() {
                return Err(Status::already_exists(format!(
                    "there is an edge to {} already; `federation update` and `federation repin` change it",
                    edge.domain
                )));
            }
            federation::start_edge(write, state, "edge.add", edge, bundle)
        })
        .await
    }

    async fn update_edge(&self, request: Request<v1::SetEdgeRequest>) -> Reply<v1::EdgeStatus> {
        self.set_edge(request, |write, state, edge, bundle| {
            let old = stored(state, &edge.domain)?;
            if old.revision != edge.revision {
                return Err(Status::aborted("somebody else changed the edge meanwhile; try again"));
            }
            if old.source.is_some() && bundle.is_some() {
                return Err(Status::failed_precondition(
                    "this edge fetches its bundle; `federation repin` replaces it",
                ));
            }
            let edge =
                federation::put_edge(write, state, "edge.update", EdgeRecord { source: old.source.clone(), ..edge })?;
            bundle.map(|bundle| federation::set_by_hand(write, state, &edge.domain, bundle)).transpose()?;
            Ok(())
        })
        .await
    }

    async fn repin_edge(&self, request: Request<v1::SetEdgeRequest>) -> Reply<v1::EdgeStatus> {
        self.set_edge(request, |write, state, new, bundle| {
            let edge = EdgeRecord {
                source: new.source,
                expires_at: new.expires_at,
                ..(**stored(state, &new.domain)?).clone()
            };
            // Taken out first, so that even the same source starts afresh.
            write.delete::<EdgeRecord>(edge.domain.as_str());
            federation::forget_partner(write, state, &edge.domain);
            federation::start_edge(write, state, "edge.repin", edge, bundle)
        })
        .await
    }

    async fn remove_edge(&self, request: Request<v1::RemoveEdgeRequest>) -> Reply<v1::RemoveEdgeResponse> {
        let domain: TrustDomain = parse("trust domain", &request.get_ref().trust_domain)?;
        let write = self.log.write_alone(Caller::of(&request)?.admin()?, move |write, state| {
            stored(state, &domain).map(|_| federation::remove_edge(write, state, &domain))
        });
        write.await.and_then(|()| reply(v1::RemoveEdgeResponse {}))
    }

    async fn list_edges(&self, request: Request<v1::ListEdgesRequest>) -> Reply<v1::ListEdgesResponse> {
        let (rights, mut edges) = (Caller::of(&request)?.rights(), self.edge_statuses(&request.get_ref().trust_domain));
        let is_visible =
            |edge: &v1::Edge| edge.trust_domain.parse::<TrustDomain>().is_ok_and(|one| rights.sees_domain(&one));
        edges.retain(|status| status.edge.as_ref().is_some_and(is_visible));
        reply(v1::ListEdgesResponse { edges })
    }
}

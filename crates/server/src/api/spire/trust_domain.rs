//! SPIRE's TrustDomain service. A relationship is an edge that has a source; its other fields stay as they are.

use std::{ops::Bound, sync::Arc};

use bonafide_core::TrustDomain;
use bonafide_proto::{
    convert::{
        Invalid, parse,
        spire::{self, bundle_message, masked},
    },
    spire::{
        trustdomain::{self as pb, trust_domain_server},
        types::{
            self, FederationRelationship as Relationship, FederationRelationshipMask as Mask,
            federation_relationship::BundleEndpointProfile,
        },
    },
};
use tonic::{Request, Status};

use super::{bundle::foreign_domain, page, start_after};
use crate::{
    access::Caller,
    api::{Api, Reply, batch::reply_batch, check_batch, reply},
    federation::{self, EdgeRecord, Profile, Source},
    log::{Actor, Write},
    state::{Partner, State},
};

const ALL_FIELDS: Mask = Mask { bundle_endpoint_url: true, bundle_endpoint_profile: true, trust_domain_bundle: true };

fn not_found() -> Status {
    Status::not_found("federation relationship not found")
}

/// `None` for an edge whose bundle is set by hand.
fn message(edge: &EdgeRecord, partner: Option<&Arc<Partner>>, mask: Option<Mask>) -> Option<Relationship> {
    let (source, mask) = (edge.source.as_ref()?, mask.unwrap_or(ALL_FIELDS));
    let profile = match &source.profile {
        Profile::Web { .. } => BundleEndpointProfile::HttpsWeb(types::HttpsWebProfile {}),
        Profile::Spiffe { endpoint_id } => BundleEndpointProfile::HttpsSpiffe(types::HttpsspiffeProfile {
            endpoint_spiffe_id: endpoint_id.to_string(),
        }),
    };
    Some(Relationship {
        trust_domain: edge.domain.to_string(),
        bundle_endpoint_url: masked(mask.bundle_endpoint_url, || source.url_as_given.clone()),
        bundle_endpoint_profile: mask.bundle_endpoint_profile.then_some(profile),
        trust_domain_bundle: partner
            .filter(|_| mask.trust_domain_bundle)
            .map(|held| bundle_message(&held.domain, &held.bundle, None)),
    })
}

fn profile(given: Option<BundleEndpointProfile>, old: Option<&Source>) -> Result<Profile, Invalid> {
    match (given.ok_or_else(|| Invalid::new("relationship", "it has no bundle endpoint profile"))?, old) {
        (BundleEndpointProfile::HttpsWeb(_), Some(Source { profile: web @ Profile::Web { .. }, .. })) => {
            Ok(web.clone())
        }
        (BundleEndpointProfile::HttpsWeb(_), _) => Ok(Profile::Web { roots: Vec::new() }),
        (BundleEndpointProfile::HttpsSpiffe(profile), _) => {
            Ok(Profile::Spiffe { endpoint_id: parse("endpoint ID", &profile.endpoint_spiffe_id)? })
        }
    }
}

/// Creates a relationship, or with `update` changes the fields that the mask names.
fn put(
    write: &mut Write<'_>,
    state: &State,
    given: Relationship,
    update: Option<Mask>,
) -> Result<Arc<EdgeRecord>, Status> {
    let (domain, mask) = (foreign_domain(write.domain(), &given.trust_domain)?, update.unwrap_or(ALL_FIELDS));
    let edge =
        write.get(domain.as_str()).map_or_else(|| EdgeRecord::whole_domain(domain.clone()), Arc::unwrap_or_clone);
    let old = match (edge.source.as_ref(), update) {
        (Some(_), None) => return Err(Status::already_exists("federation relationship already exists")),
        (None, Some(_)) => return Err(not_found()),
        (old, _) => old,
    };
    let url =
        old.filter(|_| !mask.bundle_endpoint_url).map_or(given.bundle_endpoint_url, |old| old.url_as_given.clone());
    let profile = match old.filter(|_| !mask.bundle_endpoint_profile) {
        Some(old) => old.profile.clone(),
        None => profile(given.bundle_endpoint_profile, old)?,
    };
    let bundle = given.trust_domain_bundle.filter(|_| mask.trust_domain_bundle);
    if bundle.as_ref().is_some_and(|bundle| bundle.trust_domain.parse().as_ref() != Ok(&domain)) {
        return Err(Invalid::new("relationship", "its bundle is of another trust domain").into());
    }
    let (bundle, source) = (bundle.map(spire::bundle).transpose()?, Source::new(url, profile, edge.pin())?);
    // Such a bundle only serves to reach the endpoint, and a pinned edge takes none without a statement.
    let bundle = bundle.filter(|_| edge.pin().is_none());
    bundle.iter().try_for_each(|bundle| federation::check_room_for(write, state, &domain, bundle))?;

    let action = if update.is_some() { "edge.update" } else { "edge.add" };
    let edge =
        federation::put_edge(write, state, action, EdgeRecord { source: Some(source), expires_at: None, ..edge })?;
    bundle.map(|bundle| federation::set_by_hand(write, state, &domain, bundle)).transpose()?;
    Ok(edge)
}

impl Api {
    async fn put_relationships(
        &self,
        actor: Actor,
        given: Vec<Relationship>,
        update: Option<Mask>,
        output: Option<Mask>,
    ) -> Reply<pb::BatchResponse> {
        check_batch(&given)?;
        let write = self.log.write_alone(actor, move |write, state| {
            let result = |relationship| {
                let outcome = put(write, state, relationship, update);
                let stored = outcome
                    .as_ref()
                    .ok()
                    .and_then(|edge| message(edge, write.get(edge.domain.as_str()).as_ref(), output));
                pb::batch_response::Result { status: Some((&outcome).into()), federation_relationship: stored }
            };
            Ok(given.into_iter().map(result).collect())
        });
        reply_batch(pb::BatchResponse { results: write.await? })
    }
}

#[tonic::async_trait]
impl trust_domain_server::TrustDomain for Api {
    async fn list_federation_relationships(&self, request: Request<pb::ListRequest>) -> Reply<pb::ListResponse> {
        let (rights, request, state) = (Caller::of(&request)?.rights(), request.get_ref(), self.log.state());
        let rest = (Bound::Excluded(start_after(request.page_size, &request.page_token)), Bound::Unbounded);
        let edges = state
            .edges
            .range::<str, _>(rest)
            .filter(|(_, edge)| edge.source.is_some() && rights.sees_domain(&edge.domain));
        let edges = edges.map(|(name, edge)| (edge, state.partners.get(name)));
        let (found, next_page_token) = page(
            edges,
            request.page_size,
            |(_, partner)| 4096 + partner.map_or(0, |held| held.bundle.encoded_bytes()),
            |(edge, _)| edge.domain.to_string(),
        )?;
        let messages = found.into_iter().filter_map(|(edge, partner)| message(edge, partner, request.output_mask));
        reply(pb::ListResponse { federation_relationships: messages.collect(), next_page_token })
    }

    async fn get_federation_relationship(&self, request: Request<pb::GetRequest>) -> Reply<Relationship> {
        let domain: TrustDomain = parse("trust domain", &request.get_ref().trust_domain)?;
        let (name, rights, state) = (domain.as_str(), Caller::of(&request)?.rights(), self.log.state());
        let found = state
            .edges
            .get(name)
            .filter(|_| rights.sees_domain(&domain))
            .and_then(|edge| message(edge, state.partners.get(name), request.get_ref().output_mask));
        reply(found.ok_or_else(not_found)?)
    }

    async fn batch_create_federation_relationship(
        &self,
        request: Request<pb::BatchCreateRequest>,
    ) -> Reply<pb::BatchResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        self.put_relationships(actor, request.federation_relationships, None, request.output_mask).await
    }

    async fn batch_update_federation_relationship(
        &self,
        request: Request<pb::BatchUpdateRequest>,
    ) -> Reply<pb::BatchResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let update = Some(request.input_mask.unwrap_or(ALL_FIELDS));
        self.put_relationships(actor, request.federation_relationships, update, request.output_mask).await
    }

    async fn batch_delete_federation_relationship(
        &self,
        request: Request<pb::BatchDeleteRequest>,
    ) -> Reply<pb::BatchDeleteResponse> {
        let (actor, names) = (Caller::of(&request)?.admin()?, request.into_inner().trust_domains);
        check_batch(&names)?;
        let write = self.log.write_alone(actor, move |write, state| {
            let mut delete = |name: &str| {
                let domain: TrustDomain = parse("trust domain", name)?;
                write.get::<EdgeRecord>(domain.as_str()).filter(|edge| edge.source.is_some()).ok_or_else(not_found)?;
                federation::remove_edge(write, state, &domain);
                Ok(())
            };
            let result = |trust_domain: String| pb::batch_delete_response::Result {
                status: Some((&delete(&trust_domain)).into()),
                trust_domain,
            };
            Ok(names.into_iter().map(result).collect())
        });
        reply_batch(pb::BatchDeleteResponse { results: write.await? })
    }

    async fn refresh_bundle(&self, request: Request<pb::RefreshBundleRequest>) -> Reply<()> {
        let domain: TrustDomain = parse("trust domain", &request.get_ref().trust_domain)?;
        if !Caller::of(&request)?.rights().sees_domain(&domain) {
            return Err(not_found());
        }
        reply(self.refresh_partner(&domain).await?)
    }
}

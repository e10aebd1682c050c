//! SPIRE's Bundle service. A federated bundle that has no edge yet gets one that admits its whole domain.

use std::{ops::Bound, sync::Arc};

use bonafide_core::{Bundle, Freshness, TrustDomain};
use bonafide_proto::{
    convert::{
        Invalid, parse,
        spire::{self, ALL_BUNDLE_FIELDS, bundle_message},
    },
    spire::{
        bundle::{self as pb, batch_delete_federated_bundle_request::Mode, bundle_server},
        types,
    },
};
use bonafide_tls::clock;
use tonic::{Request, Status};

use super::{count, page, start_after};
use crate::{
    access::Caller,
    api::{Api, Reply, batch::reply_batch, check_batch, reply},
    entries,
    federation::{self, EdgeRecord},
    log::{Actor, Write},
    rotation::stragglers,
    state::{Partner, State},
};

#[derive(Clone, Copy, PartialEq)]
enum Put {
    Create,
    Update(types::BundleMask),
    Set,
}

pub fn foreign_domain(own: &TrustDomain, name: &str) -> Result<TrustDomain, Invalid> {
    let domain: TrustDomain = parse("trust domain", name)?;
    if domain == *own { Err(Invalid::new("trust domain", "it is the server's own")) } else { Ok(domain) }
}

fn not_found() -> Status {
    Status::not_found("bundle not found")
}

fn put(write: &mut Write<'_>, state: &State, how: Put, message: types::Bundle) -> Result<Arc<Partner>, Status> {
    let domain = foreign_domain(write.domain(), &message.trust_domain)?;
    let (given, held) = (spire::bundle(message)?, write.get::<Partner>(domain.as_str()));
    let bundle = match (how, held) {
        (Put::Create, Some(_)) => return Err(Status::already_exists("bundle already exists")),
        (Put::Update(_), None) => return Err(not_found()),
        (Put::Update(mask), Some(held)) => {
            let pick = |named| if named { &given } else { &*held.bundle };
            Bundle {
                x509_authorities: pick(mask.x509_authorities).x509_authorities.clone(),
                jwt_authorities: pick(mask.jwt_authorities).jwt_authorities.clone(),
                sequence: pick(mask.sequence_number).sequence,
                refresh_hint: pick(mask.refresh_hint).refresh_hint,
            }
        }
        _ => given,
    };
    federation::check_room_for(write, state, &domain, &bundle)?;
    match write.get::<EdgeRecord>(domain.as_str()) {
        Some(edge) if edge.pin().is_some() => {
            return Err(Status::failed_precondition(
                "this edge takes bundles only from signed statements; see `federation repin`",
            ));
        }
        Some(_) => {}
        None => _ = federation::put_edge(write, state, "edge.add", EdgeRecord::whole_domain(domain.clone()))?,
    }
    federation::set_by_hand(write, state, &domain, bundle)
}

fn delete(write: &mut Write<'_>, state: &State, name: &str, mode: Mode) -> Result<(), Status> {
    let domain = foreign_domain(write.domain(), name)?;
    write.get::<Partner>(domain.as_str()).ok_or_else(not_found)?;
    let federating = state.entries.all(None).filter(|entry| entry.federates_with.contains(&domain));
    let federating: Vec<_> = federating.filter_map(|entry| write.get::<bonafide_core::Entry>(&entry.id)).collect();
    for entry in &federating {
        match mode {
            Mode::Restrict => {
                return Err(Status::failed_precondition(format!(
                    "cannot delete bundle; federated with {} registration entries",
                    federating.len()
                )));
            }
            Mode::Delete => entries::delete(write, &entry.id, "entry.delete")?,
            Mode::Dissociate => {
                _ = entries::update(write, &entry.id, |entry| {
                    entry.federates_with = entry.federates_with.iter().filter(|one| **one != domain).cloned().collect();
                    Ok(())
                })?
            }
        }
    }
    if write.get::<EdgeRecord>(domain.as_str()).is_some_and(|edge| edge.source.is_some()) {
        federation::forget_partner(write, state, &domain);
        write.audit("federated_bundle.delete", &domain, Vec::new());
    } else {
        federation::remove_edge(write, state, &domain);
    }
    Ok(())
}

fn append(write: &mut Write<'_>, state: &State, added: Bundle) -> Result<Arc<Bundle>, Status> {
    let mut bundle = (*state.bundle).clone();
    for root in added.x509_authorities {
        if !bundle.x509_authorities.iter().any(|held| held.der() == root.der()) {
            bundle.x509_authorities.push(root);
        }
    }
    for key in added.jwt_authorities {
        if bundle.jwt_authority(&key.key_id).is_none_or(|held| held.key != key.key) {
            bundle.jwt_authorities.push(key);
        }
    }
    if bundle == *state.bundle {
        return Ok(state.bundle.clone());
    }
    bundle.sequence += 1;
    // Our agents and partners must still be able to read it.
    Bundle::from_json(bundle.to_json().as_bytes()).map_err(|error| Invalid::new("bundle", error))?;
    write.raise_trust_version(false)?;
    Ok(write.put_audited("bundle.append", write.domain(), bundle))
}

impl Api {
    async fn put_bundles(
        &self,
        actor: Actor,
        how: Put,
        bundles: Vec<types::Bundle>,
        mask: Option<types::BundleMask>,
    ) -> Reply<pb::BatchFederatedBundleResponse> {
        check_batch(&bundles)?;
        let write = self.log.write_alone(actor, move |write, state| {
            let result = |message| {
                let outcome = put(write, state, how, message);
                let bundle =
                    outcome.as_ref().ok().map(|held| bundle_message(&held.domain, &held.bundle, mask.as_ref()));
                pb::batch_federated_bundle_response::Result { status: Some((&outcome).into()), bundle }
            };
            Ok(bundles.into_iter().map(result).collect())
        });
        reply_batch(pb::BatchFederatedBundleResponse { results: write.await? })
    }
}

#[tonic::async_trait]
impl bundle_server::Bundle for Api {
    async fn count_bundles(&self, request: Request<pb::CountBundlesRequest>) -> Reply<pb::CountBundlesResponse> {
        let rights = Caller::of(&request)?.rights();
        let foreign = self.log.state().partners.values().filter(|one| rights.sees_domain(&one.domain)).count();
        reply(pb::CountBundlesResponse { count: count(foreign + 1) })
    }

    async fn get_bundle(&self, request: Request<pb::GetBundleRequest>) -> Reply<types::Bundle> {
        let (caller, state) = (Caller::of(&request)?.connection.peer(), self.log.state());
        let mut bundle = bundle_message(&state.domain, &state.bundle, request.get_ref().output_mask.as_ref());
        stragglers::taint(&state, &mut bundle, caller.as_ref(), clock::now());
        reply(bundle)
    }

    async fn append_bundle(&self, request: Request<pb::AppendBundleRequest>) -> Reply<types::Bundle> {
        let actor = Caller::of(&request)?.admin()?;
        let pb::AppendBundleRequest { x509_authorities, jwt_authorities, output_mask } = request.into_inner();
        if x509_authorities.is_empty() && jwt_authorities.is_empty() {
            return Err(Status::invalid_argument("no authorities to append"));
        }
        let added = spire::bundle(types::Bundle { x509_authorities, jwt_authorities, ..types::Bundle::default() })?;
        let bundle = self.log.write_alone(actor, |write, state| append(write, state, added)).await?;
        reply(bundle_message(&self.settings.domain, &bundle, output_mask.as_ref()))
    }

    async fn list_federated_bundles(
        &self,
        request: Request<pb::ListFederatedBundlesRequest>,
    ) -> Reply<pb::ListFederatedBundlesResponse> {
        let (rights, request, state) = (Caller::of(&request)?.rights(), request.get_ref(), self.log.state());
        let rest = (Bound::Excluded(start_after(request.page_size, &request.page_token)), Bound::Unbounded);
        let partners = state.partners.range::<str, _>(rest).map(|(_, partner)| partner);
        let partners = partners.filter(|partner| rights.sees_domain(&partner.domain));
        let (found, next_page_token) =
            page(partners, request.page_size, |one| one.bundle.encoded_bytes(), |one| one.domain.to_string())?;
        let bundles =
            found.iter().map(|one| bundle_message(&one.domain, &one.bundle, request.output_mask.as_ref())).collect();
        reply(pb::ListFederatedBundlesResponse { bundles, next_page_token })
    }

    async fn get_federated_bundle(&self, request: Request<pb::GetFederatedBundleRequest>) -> Reply<types::Bundle> {
        let domain = foreign_domain(&self.settings.domain, &request.get_ref().trust_domain)?;
        let trust = self.log.state().trust_for_callers().clone();
        // SPIRE's agents know nothing of age, so an expired bundle is withdrawn from them here.
        let caller = Caller::of(&request)?;
        let withdrawn = match caller.node() {
            Ok(_) => trust.freshness(domain.as_str(), clock::now()) == Freshness::Expired,
            Err(_) => !caller.rights().sees_domain(&domain),
        };
        let held = trust.foreign.get(&domain).filter(|_| !withdrawn).ok_or_else(not_found)?;
        reply(bundle_message(&domain, &held.bundle, request.get_ref().output_mask.as_ref()))
    }

    async fn batch_create_federated_bundle(
        &self,
        request: Request<pb::BatchPutFederatedBundleRequest>,
    ) -> Reply<pb::BatchFederatedBundleResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        self.put_bundles(actor, Put::Create, request.bundle, request.output_mask).await
    }

    async fn batch_update_federated_bundle(
        &self,
        request: Request<pb::BatchUpdateFederatedBundleRequest>,
    ) -> Reply<pb::BatchFederatedBundleResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        self.put_bundles(
            actor,
            Put::Update(request.input_mask.unwrap_or(ALL_BUNDLE_FIELDS)),
            request.bundle,
            request.output_mask,
        )
        .await
    }

    async fn batch_set_federated_bundle(
        &self,
        request: Request<pb::BatchPutFederatedBundleRequest>,
    ) -> Reply<pb::BatchFederatedBundleResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        self.put_bundles(actor, Put::Set, request.bundle, request.output_mask).await
    }

    async fn batch_delete_federated_bundle(
        &self,
        request: Request<pb::BatchDeleteFederatedBundleRequest>,
    ) -> Reply<pb::BatchDeleteFederatedBundleResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        check_batch(&request.trust_domains)?;
        let mode = Mode::try_from(request.mode).map_err(|_| Invalid::new("deletion mode", "it is unknown"))?;
        let write = self.log.write_alone(actor, move |write, state| {
            let result = |trust_domain: String| {
                let status = Some((&delete(write, state, &trust_domain, mode)).into());
                pb::batch_delete_federated_bundle_response::Result { status, trust_domain }
            };
            Ok(request.trust_domains.into_iter().map(result).collect())
        });
        reply_batch(pb::BatchDeleteFederatedBundleResponse { results: write.await? })
    }
}

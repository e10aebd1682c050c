//! The way of each call from its connection to its service: who may make it, how much it may send, and its turn.

use std::sync::Arc;

use bonafide_core::Peer;
use bonafide_proto::{busy, spire, v1};
use bonafide_runtime::grpc::{self, MAX_REQUEST_BYTES, Reply};
use tokio::sync::Semaphore;
use tonic::{Status, body::Body};
use tonic_health::{pb::health_server::HealthServer, server::HealthService};

use crate::{
    Context,
    access::{self, Caller, Connection, Listed, Rule},
    api::{Api, follow},
    overload::{Class, Turns},
    shares::Shares,
};

/// All that one call may send when it needs no credential.
const MAX_ANONYMOUS_BYTES: usize = 128 << 10;
/// Such calls, larger than a join token's, that may be arriving on the whole server.
const LARGE_ANONYMOUS_CALLS: usize = 512;
const SMALL_ANONYMOUS_BYTES: usize = 2 << 10;

type Service = Box<dyn Fn(http::Request<Body>) -> Reply + Send + Sync>;

pub struct Router {
    pub context: Arc<Context>,
    services: Vec<(&'static str, Service)>,
    large_anonymous_calls: Arc<Semaphore>,
    pub turns: Arc<Turns>,
    pub shares: Arc<Shares>,
}

impl Router {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        let api = Arc::new(Api(context.clone()));
        macro_rules! services {
            ($($name:ident => $server:expr,)*) => {
                vec![$({
                    let server = $server.max_decoding_message_size(MAX_REQUEST_BYTES);
                    (access::$name, Box::new(move |request| grpc::call(&server, request)) as Service)
                },)*]
            };
        }
        let services = services! {
            NODE => v1::node_server::NodeServer::from_arc(api.clone()),
            SVID => spire::svid::svid_server::SvidServer::from_arc(api.clone()),
            ENTRY => spire::entry::entry_server::EntryServer::from_arc(api.clone()),
            AGENT => spire::agent::agent_server::AgentServer::from_arc(api.clone()),
            BUNDLE => spire::bundle::bundle_server::BundleServer::from_arc(api.clone()),
            TRUST_DOMAIN => spire::trustdomain::trust_domain_server::TrustDomainServer::from_arc(api.clone()),
            DEBUG => spire::debug::debug_server::DebugServer::from_arc(api.clone()),
            HEALTH => HealthServer::new(HealthService::from_health_reporter(context.health.clone())),
            ADMIN => v1::admin_server::AdminServer::from_arc(api.clone()),
            KSA => v1::ksa_server::KsaServer::from_arc(api.clone()),
            KSA_SIGNERS => v1::ksa_signers_server::KsaSignersServer::from_arc(api.clone()),
            FEDERATION => v1::federation_server::FederationServer::from_arc(api.clone()),
            RECOVERY => v1::recovery_server::RecoveryServer::from_arc(api.clone()),
            REVOKER => v1::revoker_server::RevokerServer::from_arc(api.clone()),
            ROTATOR => v1::rotator_server::RotatorServer::from_arc(api.clone()),
            LOCAL_AUTHORITY => spire::localauthority::local_authority_server::LocalAuthorityServer::from_arc(api.clone()),
            MIGRATIONS => v1::migrations_server::MigrationsServer::from_arc(api.clone()),
            AUDIT => v1::audit_server::AuditServer::from_arc(api.clone()),
            BROKER => v1::broker_server::BrokerServer::from_arc(api.clone()),
            IMPORTER => v1::importer_server::ImporterServer::from_arc(api.clone()),
            POLICIES => v1::policies_server::PoliciesServer::from_arc(api.clone()),
            ROLES => v1::roles_server::RolesServer::from_arc(api.clone()),
            APPROVALS => v1::approvals_server::ApprovalsServer::from_arc(api.clone()),
            DECLARATIONS => v1::declarations_server::DeclarationsServer::from_arc(api.clone()),
        };
        Arc::new(Self {
            context: context.clone(),
            services,
            large_anonymous_calls: Arc::new(Semaphore::new(LARGE_ANONYMOUS_CALLS)),
            turns: Arc::new(Turns::new(tokio::runtime::Handle::current().metrics().num_workers())),
            shares: Arc::default(),
        })
    }

    pub fn route(&self, connection: &Arc<Connection>, request: grpc::Request) -> Reply {
        let (service, method) = grpc::service_and_method(request.uri().path());
        let listed = access::look_up(service, method);
        let reply = listed
            .ok_or_else(|| match service {
                "SpiffeWorkloadAPI" => Status::permission_denied("this is a server; workloads call an agent's socket"),
                _ => Status::permission_denied("no rule allows this call"),
            })
            .and_then(|listed| self.admit(listed, connection, request))
            .unwrap_or_else(|status| {
                tracing::debug!(caller = %connection, call = listed.map(|call| call.method), reason = status.message(), "refused a call");
                grpc::refuse(status)
            });
        self.context.metrics.observe_call(listed, self.context.watch_for_refusal(listed, connection, reply))
    }

    fn admit(&self, listed: Listed, connection: &Arc<Connection>, request: grpc::Request) -> Result<Reply, Status> {
        let (caller, request) = (self.context.authorize(listed.rule, connection.clone())?, request.map(Body::new));
        let Some(peer) = connection.peer().filter(|_| listed.rule != Rule::Anyone) else {
            return self.dispatch(listed, caller, request);
        };
        let charge = self.shares.charge(peer.id(), listed)?;
        let reply = self.dispatch(listed, caller, request.map(|body| charge.clone().meter(body)))?;
        Ok(charge.hold_through(reply))
    }

    fn dispatch(&self, listed: Listed, caller: Caller, mut request: http::Request<Body>) -> Result<Reply, Status> {
        if (listed.service, listed.method) == (access::NODE, "Follow") {
            return Ok(follow::serve(self.context.clone(), caller, request.into_body()));
        }
        let connection = &caller.connection.clone();
        request.extensions_mut().insert(caller);
        if let (Rule::Anyone, Connection::Remote { anonymous_calls, .. }) = (listed.rule, &**connection) {
            let busy = |_| Status::resource_exhausted("too many calls without a credential are in progress");
            let (place, large) =
                (anonymous_calls.clone().try_acquire_owned().map_err(busy)?, self.large_anonymous_calls.clone());
            let take_large = move || {
                let _held_with_the_body = &place;
                large.clone().try_acquire_owned().map_err(busy)
            };
            request =
                request.map(|body| grpc::metered(body, SMALL_ANONYMOUS_BYTES, Some(MAX_ANONYMOUS_BYTES), take_large));
        }
        let service = self.services.iter().find(|(name, _)| *name == listed.service);
        let reply = service.ok_or_else(|| Status::unimplemented("Bonafide does not serve this call"))?.1(request);
        Ok(self.in_turn(listed, connection, reply))
    }

    fn in_turn(&self, listed: Listed, connection: &Connection, reply: Reply) -> Reply {
        // Any workload has an SVID, and with it may make the calls that anyone may.
        let is_stranger = listed.rule == Rule::Anyone
            && matches!(connection, Connection::Remote { .. })
            && !connection.peer().is_some_and(|peer| self.is_node(&peer));
        let Some(class) = Class::of(listed, is_stranger) else { return reply };
        let (turns, turned_away) = (self.turns.clone(), self.context.metrics.turned_away.clone());
        Box::pin(async move {
            turns.run(class, reply).await.unwrap_or_else(|| {
                turned_away.inc();
                Ok(busy::status().into_http())
            })
        })
    }

    pub fn is_node(&self, peer: &Peer) -> bool {
        peer.id().is_agent() && peer.id().is_in(&self.context.settings.domain)
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn every_call_of_our_own_server_services_has_one_rule() {
        let files = prost_types::FileDescriptorSet::decode(v1::DESCRIPTORS).unwrap().file;
        let the_agents = ["Local", "Authorizer"];
        let services: Vec<_> =
            files.iter().flat_map(|file| &file.service).filter(|one| !the_agents.contains(&one.name())).collect();
        assert!(services.len() >= 8);
        for service in services {
            let name = format!("bonafide.v1.{}", service.name());
            let mut listed: Vec<_> =
                access::TABLE.iter().filter(|row| row.0 == name).flat_map(|row| row.2).copied().collect();
            let mut defined: Vec<_> = service.method.iter().map(|method| method.name()).collect();
            listed.sort_unstable();
            defined.sort_unstable();
            assert_eq!(listed, defined);
        }
    }
}

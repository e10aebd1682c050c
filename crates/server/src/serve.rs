//! The two gRPC listeners, and the way of each call from its connection to its service.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bonafide_core::Peer;
use bonafide_proto::{busy, spire, v1};
use bonafide_runtime::{
    AnyAuthority,
    grpc::{self, MAX_REQUEST_BYTES, Reply},
    listen::{self, UnixSocket},
    strangers::{self, Room, Stranger},
};
use bonafide_tls::{Authorizer, ClientVerifier, TrustSource, clock};
use parking_lot::{Mutex, RwLock};
use tokio::{
    io::Interest,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc},
    time::{Instant, sleep_until, timeout},
};
use tokio_rustls::TlsAcceptor;
use tonic::{Status, body::Body};
use tonic_health::{pb::health_server::HealthServer, server::HealthService};

use crate::{
    Context,
    access::{self, Connection, Listed, Rule},
    api::{Api, follow},
    overload::{Class, Turns},
    rotation::stragglers,
};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay open without a valid credential.
const ANONYMOUS_LIFETIME: Duration = Duration::from_mins(1);
/// Longer than an idle agent goes without answering a heartbeat.
const KEEP_ALIVE: Duration = Duration::from_secs(150);
/// All that one call may send when it needs no credential.
const MAX_ANONYMOUS_BYTES: usize = 128 << 10;
/// Such calls that may be arriving on one connection, and on the whole server those larger than a join token's.
const ANONYMOUS_CALLS: usize = 16;
const LARGE_ANONYMOUS_CALLS: usize = 512;
const SMALL_ANONYMOUS_BYTES: usize = 2 << 10;
const STRANGERS_PER_ADDRESS: usize = 2048;
const STRANGERS_IN_ALL: usize = 32_768;
const LIMITS: grpc::Limits = grpc::Limits { concurrent_calls: 256, keep_alive: None };

/// For a listener whose strangers may have one in `parts` of the descriptors. Nodes and the store need the rest.
pub fn room_for_strangers(parts: u64) -> Room {
    Room { per_address: STRANGERS_PER_ADDRESS, in_all: STRANGERS_IN_ALL.min(listen::share_of_descriptors(parts)) }
}

/// Ends up to a sixty-fourth early, on a moment that it shares with others. Most of an idle connection's cost is waking.
pub async fn sleep_at_most(duration: Duration) {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let end = ORIGIN.elapsed() + duration;
    let early = end.as_micros().checked_rem(duration.as_micros() / 64).and_then(|micros| micros.try_into().ok());
    sleep_until(*ORIGIN + end - Duration::from_micros(early.unwrap_or(0))).await;
}

/// Each connection holds a clone, so that a shutdown can wait for them all.
pub type Running = mpsc::Sender<()>;

type Service = Box<dyn Fn(http::Request<Body>) -> Reply + Send + Sync>;

pub struct Router {
    context: Arc<Context>,
    services: Vec<(&'static str, Service)>,
    large_anonymous_calls: Arc<Semaphore>,
    turns: Arc<Turns>,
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
        })
    }

    fn route(&self, connection: &Arc<Connection>, request: grpc::Request) -> Reply {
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

    fn admit(&self, listed: Listed, connection: &Arc<Connection>, mut request: grpc::Request) -> Result<Reply, Status> {
        let caller = self.context.authorize(listed.rule, connection.clone())?;
        if (listed.service, listed.method) == (access::NODE, "Follow") {
            return Ok(follow::serve(self.context.clone(), caller, Body::new(request.into_body())));
        }
        request.extensions_mut().insert(caller);
        let mut request = request.map(Body::new);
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

    fn is_node(&self, peer: &Peer) -> bool {
        peer.id().is_agent() && peer.id().is_in(&self.context.settings.domain)
    }

    pub async fn serve_admin_socket(self: Arc<Self>, socket: UnixSocket, running: Running) {
        let owner = rustix::process::geteuid().as_raw();
        loop {
            let (stream, _) = listen::accept(|| socket.listener.accept()).await;
            // The socket's mode says the same; this holds even if somebody loosens it.
            let Some(uid) = stream.peer_cred().ok().map(|peer| peer.uid()).filter(|uid| [0, owner].contains(uid))
            else {
                tracing::warn!("refused a connection to the admin socket from another user");
                self.context.trail.refusals.count("admin_socket", "denied");
                continue;
            };
            let (router, running, connection) = (self.clone(), running.clone(), Arc::new(Connection::Local { uid }));
            tokio::spawn(async move {
                let route = |request| router.route(&connection, request);
                grpc::serve(AnyAuthority::new(stream), LIMITS, route, router.context.shutdown.begun()).await;
                drop(running);
            });
        }
    }

    pub async fn serve_network(self: Arc<Self>, listener: TcpListener, running: Running) {
        let serve = move |stream: TcpStream, address: SocketAddr, stranger: Stranger| async move {
            if let Err(error) = self.serve_tls(stream, stranger, running).await {
                tracing::debug!(%address, error = error.to_string(), "a TLS handshake failed");
                self.context.metrics.failed_handshakes.inc();
                // A health check that only connects was refused nothing.
                if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::InvalidData) {
                    self.context.trail.refusals.count("handshake", "denied");
                }
            }
        };
        strangers::serve(listener, room_for_strangers(2), serve).await;
    }

    async fn serve_tls(&self, stream: TcpStream, stranger: Stranger, running: Running) -> anyhow::Result<()> {
        let (context, address) = (&self.context, stream.peer_addr()?);
        let (for_trust, for_peer) = (context.clone(), context.clone());
        let trust: TrustSource = Arc::new(move || stragglers::lenient_trust(&for_trust.log.state(), clock::now()));
        let is_good = move |peer: &Peer| stragglers::recheck_node(&for_peer.log.state(), peer, clock::now()).is_ok();
        let verifier = ClientVerifier::optional(trust, Authorizer::new(is_good));
        let config = bonafide_tls::server_config(verifier.clone(), context.own_svid.source(), false)?;
        let handshake = async {
            stream.readable().await?;
            let accept = async {
                // After a restart, most of the connections that are waiting have been given up.
                if stream.ready(Interest::READABLE).await?.is_read_closed() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                // Unboxed, the connection's future would have room for it several times over.
                TlsAcceptor::from(Arc::new(config)).accept(stream).await.map(Box::new)
            };
            let accepted = self.turns.run(Class::Handshake, accept).await;
            accepted.unwrap_or_else(|| {
                context.metrics.turned_away.inc();
                Err(io::Error::other("the server is overloaded"))
            })
        };
        let stream = tokio::select! {
            stream = Box::pin(timeout(HANDSHAKE_TIMEOUT, handshake)) => stream??,
            () = context.shutdown.begun() => return Ok(()),
        };

        let tls = stream.get_ref().1;
        let peer = verifier.peer(tls);
        // Any workload has an SVID, so only a node's takes a connection off its address's count.
        let is_node = |peer: &Peer| self.is_node(peer);
        let stranger = Mutex::new((!peer.as_ref().is_some_and(is_node)).then_some(stranger));
        let anonymous_calls = Arc::new(Semaphore::new(ANONYMOUS_CALLS));
        let channel_binding = bonafide_tls::channel_binding(tls)?;
        let connection =
            Arc::new(Connection::Remote { address, channel_binding, anonymous_calls, peer: RwLock::new(peer) });
        let close = async {
            let is_known = || {
                let trust = context.log.state().trust_for_callers().clone();
                connection.peer().is_some_and(|peer| peer.recheck(&trust, clock::now()).is_ok())
            };
            loop {
                tokio::select! {
                    () = context.shutdown.begun() => return,
                    () = sleep_at_most(ANONYMOUS_LIFETIME) => if !is_known() { return },
                }
            }
        };
        let limits = grpc::Limits { keep_alive: Some(KEEP_ALIVE), ..LIMITS };
        let route = |request| {
            // Joining or renewing has made it a node's by the time of its next call.
            stranger.lock().take_if(|_| connection.peer().as_ref().is_some_and(is_node));
            self.route(&connection, request)
        };
        grpc::serve(stream, limits, route, close).await;
        drop(running);
        Ok(())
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

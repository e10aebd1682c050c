//! The agent's socket: accepting connections, and routing their calls.

mod answers;
mod doors;
mod explain;
mod local;
mod migration;
mod sds;
mod session;
#[cfg(test)]
mod tests;
mod validate;
mod verify;
mod workload;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bonafide_proto::{
    envoy::{
        auth::authorization_server::AuthorizationServer,
        secret::secret_discovery_service_server::SecretDiscoveryServiceServer,
    },
    v1::{self, authorizer_server::AuthorizerServer, local_server::LocalServer},
    workload::{DESCRIPTORS, SECURITY_HEADER, spiffe_workload_api_server::SpiffeWorkloadApiServer},
};
use bonafide_runtime::{
    AnyAuthority, Shutdown,
    grpc::{self, Reply, Request},
    listen::{self, UnixSocket},
    refusals::{Sending, Unsent},
};
use session::Session;
use tokio::{net::UnixStream, sync::watch};
use tonic::{Code, Status, body::Body, codegen::Service};

use crate::{
    agent::Agent,
    attest::CallerStream,
    fair::{Held, Limits, Quota},
};

const CONNECTION: grpc::Limits = grpc::Limits { concurrent_calls: 4096, keep_alive: None };
const CONNECTIONS: Limits = Limits { per_process: 8192, total: 65_536 };
const CALLS: Limits = Limits { per_process: 4096, total: 16_384 };
/// Calls beyond those, until their refusals are sent.
const EXCESS_CALLS: Limits = Limits { per_process: 16_384, total: 65_536 };
/// Requests above [`MAX_REQUEST_BYTES`] that are still arriving.
const LARGE_REQUESTS: Limits = Limits { per_process: 256, total: 1024 };
const STREAMS: Limits = Limits { per_process: 16_384, total: 131_072 };
/// Each keeps the buffer of its largest request.
const SDS_STREAMS: Limits = Limits { per_process: 2048, total: 8192 };
/// Of messages above [`MAX_REQUEST_BYTES`] that are unread, or are an open stream's largest.
const ANSWER_BYTES: Limits = Limits { per_process: 1 << 30, total: 4 << 30 };
/// For the server, files and metrics. Each connection takes two: its socket and its pidfd.
const RESERVED_DESCRIPTORS: u64 = 128;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// With the prefix that gRPC gives a message.
const SMALL_BODY_BYTES: usize = MAX_REQUEST_BYTES + 5;
const MAX_VALIDATE_BYTES: usize = bonafide_core::verify::MAX_TOKEN_BYTES + MAX_REQUEST_BYTES;
/// Envoy lists all its extensions in a discovery request, and a request's headers in a check.
const MAX_ENVOY_BYTES: usize = 256 << 10;
/// Until a call's answer, or a stream's first message.
const CALL_TIMEOUT: Duration = Duration::from_mins(1);

const WORKLOAD: &str = "SpiffeWorkloadAPI";
const LOCAL: &str = "bonafide.v1.Local";
const AUTHORIZER: &str = "bonafide.v1.Authorizer";
const EXT_AUTHZ: &str = "envoy.service.auth.v3.Authorization";
const SDS: &str = "envoy.service.secret.v3.SecretDiscoveryService";
const REFLECTION: &str = "grpc.reflection.v1.ServerReflection";
const OLD_REFLECTION: &str = "grpc.reflection.v1alpha.ServerReflection";
const METHODS: [(&str, &str); 16] = [
    (WORKLOAD, "FetchX509SVID"),
    (WORKLOAD, "FetchJWTSVID"),
    (WORKLOAD, "ValidateJWTSVID"),
    (WORKLOAD, "FetchX509Bundles"),
    (WORKLOAD, "FetchJWTBundles"),
    (LOCAL, "WatchTrust"),
    (LOCAL, "WatchRules"),
    (LOCAL, "Explain"),
    (LOCAL, "WatchCanaries"),
    (LOCAL, "ReportCounts"),
    (AUTHORIZER, "Authorize"),
    (EXT_AUTHZ, "Check"),
    (SDS, "StreamSecrets"),
    (SDS, "FetchSecrets"),
    (REFLECTION, "ServerReflectionInfo"),
    (OLD_REFLECTION, "ServerReflectionInfo"),
];
const UNARY: [&str; 7] =
    ["FetchJWTSVID", "ValidateJWTSVID", "Authorize", "Check", "Explain", "ReportCounts", "FetchSecrets"];

type Route = Box<dyn Fn(Request) -> Reply + Send + Sync>;

pub struct Api {
    pub agent: Arc<Agent>,
    pub connections: Arc<Quota>,
    pub streams: Arc<Quota>,
    calls: Arc<Quota>,
    excess_calls: Arc<Quota>,
    large_requests: Arc<Quota>,
    sds_streams: Arc<Quota>,
    answer_bytes: Arc<Quota>,
    /// Both versions, built when they are first called.
    reflection: OnceLock<Option<[Route; 2]>>,
    /// The listener and each connection hold a receiver.
    open: watch::Sender<()>,
}

impl Api {
    pub fn new(agent: Arc<Agent>, descriptors: u64) -> Arc<Self> {
        let room = usize::try_from(descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2).unwrap_or(usize::MAX);
        Arc::new(Self {
            agent,
            connections: Quota::new("connections", Limits { total: room.clamp(1, CONNECTIONS.total), ..CONNECTIONS }),
            streams: Quota::new("open streams", STREAMS),
            calls: Quota::new("calls in progress", CALLS),
            excess_calls: Quota::new("unread refusals", EXCESS_CALLS),
            large_requests: Quota::new("large requests in progress", LARGE_REQUESTS),
            sds_streams: Quota::new("SDS streams", SDS_STREAMS),
            answer_bytes: Quota::new("bytes of large answers", ANSWER_BYTES),
            reflection: OnceLock::new(),
            open: watch::Sender::new(()),
        })
    }

    pub async fn serve(self: Arc<Self>, socket: UnixSocket, closing: Shutdown) {
        let _open = self.open.subscribe();
        loop {
            let (stream, _) = listen::accept(|| socket.listener.accept()).await;
            if let Err(reason) = self.admit(stream, closing.clone()) {
                // Anyone can cause this, so it is logged ever more rarely.
                let count = self.agent.metrics.refused_connections.inc() + 1;
                if count.is_power_of_two() {
                    tracing::warn!(reason = reason.as_str(), count, "refused a connection");
                }
            }
        }
    }

    pub async fn drained(&self) {
        self.open.closed().await;
    }

    fn admit(self: &Arc<Self>, stream: UnixStream, closing: Shutdown) -> Result<(), String> {
        let (stream, caller) = CallerStream::pin(stream).map_err(|error| error.to_string())?;
        let owner = caller.owner();
        let place = self.connections.take(owner).map_err(|status| format!("{owner:?}: {}", status.message()))?;
        let held = (place, self.open.subscribe());
        let (api, session) = (self.clone(), Session::new(self.agent.clone(), caller.clone(), self.streams.clone()));
        tokio::spawn(async move {
            let _held = held;
            let serve = async {
                let is_http1 = tokio::select! {
                    biased;
                    is_http1 = stream.is_http1() => is_http1,
                    () = closing.begun() => return,
                };
                if is_http1 {
                    return Box::pin(doors::forward_auth::serve(&api, &session, stream, closing.begun())).await;
                }
                let unsent = Unsent::new(usize::MAX);
                let stream = Sending::new(AnyAuthority::new(stream), unsent.clone());
                let route = |request| api.route(&session, unsent.clone(), request);
                grpc::serve_gathered(stream, CONNECTION, route, closing.begun()).await;
            };
            tokio::select! {
                biased;
                // Whoever holds the socket now is not who was attested.
                () = caller.process.exited() => {}
                () = serve => {}
            }
        });
        Ok(())
    }

    fn route(&self, session: &Arc<Session>, unsent: Arc<Unsent<Held>>, request: Request) -> Reply {
        let called = grpc::service_and_method(request.uri().path());
        let (service, method) = METHODS.into_iter().find(|known| *known == called).unwrap_or(("", "unknown"));
        let owner = session.caller.owner();
        let (reply, mut place) = match self.calls.take(owner) {
            Ok(place) => (self.dispatch(session, service, method, request), Some(place)),
            Err(status) => {
                (grpc::refuse(status), self.excess_calls.take(owner).inspect_err(|_| unsent.overflow()).ok())
            }
        };
        let (agent, answer_bytes) = (self.agent.clone(), self.answer_bytes.clone());
        Box::pin(async move {
            let late = |_| Ok(too_late().into_http());
            let Ok(response) = tokio::time::timeout(CALL_TIMEOUT, reply).await.unwrap_or_else(late);
            let code = response.headers().get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
            agent.metrics.count_call(method, code.unwrap_or(Code::Ok));
            if let Some(place) = place.take_if(|_| code.is_some()) {
                unsent.hold(place);
            }
            // From here on a stream counts among the streams, and any other call until its answer is read.
            let place = place.filter(|_| UNARY.contains(&method));
            Ok(response.map(|body| answers::charged(body, place, answer_bytes, owner)))
        })
    }

    fn dispatch(&self, session: &Arc<Session>, service: &str, method: &str, request: Request) -> Reply {
        let workload = |limit| SpiffeWorkloadApiServer::from_arc(session.clone()).max_decoding_message_size(limit);
        let large = |request: Request| {
            let (quota, owner) = (self.large_requests.clone(), session.caller.owner());
            request.map(|body| grpc::metered(Body::new(body), SMALL_BODY_BYTES, None, move || quota.take(owner)))
        };
        let sds = || SecretDiscoveryServiceServer::from_arc(session.clone()).max_decoding_message_size(MAX_ENVOY_BYTES);
        match service {
            // Envoy's two services and reflection go without it, since their clients know nothing of SPIFFE.
            WORKLOAD | LOCAL | AUTHORIZER
                if request.headers().get(SECURITY_HEADER).is_none_or(|value| value != "true") =>
            {
                grpc::refuse(Status::invalid_argument("security header missing from request: workload.spiffe.io: true"))
            }
            WORKLOAD if method == "ValidateJWTSVID" => workload(MAX_VALIDATE_BYTES).call(large(request)),
            WORKLOAD => workload(MAX_REQUEST_BYTES).call(request),
            LOCAL if method == "ReportCounts" => LocalServer::from_arc(session.clone())
                .max_decoding_message_size(MAX_VALIDATE_BYTES)
                .call(large(request)),
            LOCAL => LocalServer::from_arc(session.clone()).max_decoding_message_size(MAX_REQUEST_BYTES).call(request),
            AUTHORIZER => AuthorizerServer::from_arc(session.clone())
                .max_decoding_message_size(MAX_VALIDATE_BYTES)
                .call(large(request)),
            EXT_AUTHZ => AuthorizationServer::from_arc(session.clone())
                .max_decoding_message_size(MAX_ENVOY_BYTES)
                .call(large(request)),
            SDS if method == "StreamSecrets" => session.charged_to(&self.sds_streams, || sds().call(request)),
            SDS => sds().call(large(request)),
            REFLECTION | OLD_REFLECTION => match self.reflection.get_or_init(reflection) {
                Some(versions) => {
                    session.charged_to(&self.streams, || versions[usize::from(service == OLD_REFLECTION)](request))
                }
                None => grpc::refuse(Status::internal("the agent's API descriptions are damaged")),
            },
            _ => grpc::refuse(Status::unimplemented("this is an agent's socket, which has no such method")),
        }
    }
}

fn too_late() -> Status {
    Status::deadline_exceeded("the call took more than a minute")
}

fn reflection() -> Option<[Route; 2]> {
    let builder = |own_name| {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .with_service_name(WORKLOAD)
            .with_service_name(LOCAL)
            .with_service_name(AUTHORIZER)
            .with_service_name(own_name)
    };
    let new = builder(REFLECTION).build_v1().ok()?.max_decoding_message_size(MAX_REQUEST_BYTES);
    let old = builder(OLD_REFLECTION).build_v1alpha().ok()?.max_decoding_message_size(MAX_REQUEST_BYTES);
    Some([Box::new(move |request| grpc::call(&new, request)), Box::new(move |request| grpc::call(&old, request))])
}

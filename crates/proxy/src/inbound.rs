//! Callers from outside: verified, decided, and then passed on.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, OnceLock, Weak},
};

use bonafide_core::SpiffeId;
use bonafide_policy::{Call, Routes};
use bonafide_tls::Authorizer;
use bonafide_workload::receiver::{
    Accepted, Acceptor, ClientCertificate, Denial, Guarded, Http, Pass, Session, is_grpc, refusal,
};
use http::{Method, Request, Response, Uri};
use hyper::{body::Incoming, service::service_fn};
use parking_lot::Mutex;
use tokio_util::either::Either;

use crate::{
    body::Download,
    config::{self, Protocol, Timeouts},
    connection::{Common, Connection, Drain, Settings, Side, Standing},
    failure::Failure,
    limits::{CALLER_WINDOW_BYTES, HEADER_LIST_BYTES, MAX_HEAD_BYTES, MAX_STREAMS, STREAM_WINDOW_BYTES},
    rate::{Allowance, Limiter},
    wire::{Socket, Wire},
};

pub struct Inbound {
    acceptor: Acceptor,
    http: Arc<Http>,
    accepted: Accepted,
    routes: Arc<Routes>,
    /// What each connection stands for, on a TCP listener.
    tcp_call: Option<Call>,
    pub limiter: Option<Arc<Limiter>>,
}

impl Inbound {
    pub fn new(config: &config::Inbound, timeouts: Timeouts, limiter: Option<Arc<Limiter>>, common: &Common) -> Self {
        let accepted = Accepted { tokens: config.accept_jwt, secrets: config.accept_secret };
        let is_optional = accepted.tokens || accepted.secrets;
        let certificate = if is_optional { ClientCertificate::Optional } else { ClientCertificate::Required };
        // Any verified caller gets as far as the policy.
        let mut acceptor = Acceptor::new(&common.gate, &common.identity, Authorizer::any(), certificate)
            .handshake_timeout(timeouts.header.0);
        if config.protocol == Protocol::Tcp {
            acceptor = acceptor.protocols(&[]);
        }
        let mut http = Http::default();
        (http.first_request_timeout, http.idle_timeout) = (timeouts.header.0, timeouts.keep_alive.0);
        http.http1.max_header_size(MAX_HEAD_BYTES as usize);
        http.http2
            .max_header_list_size(HEADER_LIST_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CALLER_WINDOW_BYTES);
        let (routes, tcp_call) = (config.routes.clone(), config.tcp_call());
        Self { acceptor, http: Arc::new(http), accepted, routes, tcp_call, limiter }
    }
}

#[derive(Default)]
pub struct Caller {
    /// These two are set after the handshake.
    tcp_call: OnceLock<Option<Call>>,
    /// For a caller without a certificate, what it could show instead.
    accepted: OnceLock<Option<Accepted>>,
    running: Mutex<Vec<Weak<Running>>>,
    /// It runs on after its response.
    websocket: OnceLock<Arc<Running>>,
    allowance: Mutex<Option<(Arc<Limiter>, SpiffeId, Allowance)>>,
}

/// A request that is being served, as its routes saw it.
struct Running {
    method: Method,
    target: Uri,
    routes: Arc<Routes>,
}

impl Running {
    fn is_mapped_alike_by(&self, other: &Routes) -> bool {
        let call = |routes: &Routes| routes.call(self.method.as_str(), self.target.path());
        call(&self.routes) == call(other)
    }
}

impl Caller {
    fn is_within_rate(&self, limiter: &Arc<Limiter>, id: &SpiffeId) -> bool {
        let mut held = self.allowance.lock();
        held.take_if(|(known, owner, _)| !Arc::ptr_eq(known, limiter) || owner != id);
        limiter.admits(&held.get_or_insert_with(|| (limiter.clone(), id.clone(), limiter.allowance(id))).2)
    }

    fn track<B>(&self, request: &Request<B>, routes: Arc<Routes>) -> Arc<Running> {
        let call = Arc::new(Running { method: request.method().clone(), target: request.uri().clone(), routes });
        let mut running = self.running.lock();
        if running.len() == running.capacity() {
            running.retain(|call| call.strong_count() > 0);
            let length = running.len();
            running.reserve(length);
        }
        running.push(Arc::downgrade(&call));
        call
    }
}

impl Side for Inbound {
    const NAME: &str = "inbound";
    const IS_PUBLIC: bool = true;

    type State = Caller;

    async fn serve(connection: Arc<Connection<Self>>, socket: Socket, drain: Drain) {
        let acceptor = connection.settings().side.acceptor.clone();
        let was_tcp = connection.settings().side.tcp_call.is_some();
        let address = match &socket {
            Either::Left(tcp) if connection.settings().side.accepted.secrets => tcp.peer_addr().ok(),
            _ => None,
        };
        let accepted = Box::pin(acceptor.accept(Wire::new(socket, connection.activity.clone()))).await;
        let settings = connection.settings();
        let stream = match accepted {
            Ok(stream) if was_tcp == settings.side.tcp_call.is_some() => stream,
            Ok(_) => return,
            Err(error) => return settings.common.metrics.refused_connection("handshake", &error.to_string()),
        };
        let (session, caller) = (stream.session().clone(), &connection.state);
        if session.peer().is_some() {
            connection.mark_known();
        }
        caller.accepted.get_or_init(|| session.peer().is_none().then_some(settings.side.accepted));
        address.inspect(|address| session.set_address(address.ip()));
        if let Some(call) = caller.tcp_call.get_or_init(|| settings.side.tcp_call.clone()) {
            if let (Some(limiter), Some(peer)) = (&settings.side.limiter, session.peer())
                && !caller.is_within_rate(limiter, peer.id())
            {
                return settings.report(&Failure::RateLimited);
            }
            if let Ok(pass) = session.admit_tcp(call.clone()) {
                // A cut is in the decision log.
                let _ = pass.run(Box::pin(settings.splice(stream))).await;
            }
            return;
        }

        let http = settings.side.http.clone();
        drop(settings);
        connection.activity.set_http2(stream.is_http2());
        let (serving, admitting) = (connection.clone(), session.clone());
        let service = service_fn(move |request| handle(serving.clone(), &admitting, request));
        match http.serve(stream, service, async { _ = drain.await }).await {
            Ok(()) => tokio::select! {
                () = connection.finish() => {}
                _ = session.cut() => {}
            },
            Err(error) => tracing::debug!(%error, "a connection ended"),
        }
    }

    fn standing(caller: &Caller, settings: &Settings<Self>) -> Standing {
        let side = &settings.side;
        let running: Vec<_> = caller.running.lock().iter().filter_map(Weak::upgrade).collect();
        let is_still_accepted =
            |then: Accepted| then.tokens <= side.accepted.tokens && then.secrets <= side.accepted.secrets;
        let is_good = caller.tcp_call.get().is_none_or(|call| *call == side.tcp_call)
            && caller.accepted.get().copied().flatten().is_none_or(is_still_accepted)
            && running.iter().all(|call| call.is_mapped_alike_by(&side.routes));
        if is_good { Standing::Good } else { Standing::Outdated }
    }
}

type Answer = Response<Guarded<Download>>;

fn handle(
    connection: Arc<Connection<Inbound>>,
    session: &Session,
    mut request: Request<Incoming>,
) -> impl Future<Output = Result<Answer, Infallible>> + use<> {
    let settings = connection.settings();
    let side = &settings.side;
    // Before the decision, so that a flood of denied calls is limited too.
    let within_rate = session.peer().map_or(Ok(()), |peer| limit(&connection.state, &settings, peer.id(), &request));
    let decided = match within_rate.map(|()| session.try_admit(&side.routes, &mut request, side.accepted)) {
        Ok(Ok(decided)) => Ok(decided),
        Err(refusal) => Err(refusal),
        Ok(Err(checking)) => {
            let session = session.clone();
            return Either::Right(Box::pin(async move {
                checking.done().await;
                let settings = connection.settings();
                let decided = session.admit_now(&settings.side.routes, &mut request, settings.side.accepted);
                answer(connection, settings, &session, Ok(decided), request).await
            }));
        }
    };
    Either::Left(answer(connection, settings, session, decided, request))
}

fn answer(
    connection: Arc<Connection<Inbound>>,
    settings: Arc<Settings<Inbound>>,
    session: &Session,
    decided: Result<Result<Pass, Denial>, Box<Answer>>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Answer, Infallible>> + use<> {
    let admitted = decided.and_then(|decided| {
        let pass = decided.map_err(|denial| refusal(&denial, request.headers()))?;
        if session.peer().is_none() {
            connection.mark_known();
            limit(&connection.state, &settings, pass.peer().id(), &request)?;
        }
        Ok(pass)
    });
    let admitted = admitted.map(|pass| {
        let (running, is_grpc) =
            (connection.state.track(&request, settings.side.routes.clone()), is_grpc(request.headers()));
        let request = request.map(|body| pass.guard_request(body));
        (settings.upstream.prepare(request, |headers| pass.write_identity(headers)), pass, running, is_grpc)
    });
    // Boxed, because hyper and tokio would each move its kilobytes several times.
    Box::pin(async move {
        let (call, pass, running, is_grpc) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return Ok(*refusal),
        };
        pass.respond(pin!(async {
            let mut response = connection.forward(&settings, &settings.upstream, call, is_grpc).await;
            if response.status().is_informational() {
                connection.state.websocket.get_or_init(|| running);
            } else {
                response.body_mut().companion = Some(running);
            }
            Ok(response)
        }))
        .await
    })
}

fn limit(
    caller: &Caller,
    settings: &Settings<Inbound>,
    id: &SpiffeId,
    request: &Request<Incoming>,
) -> Result<(), Box<Answer>> {
    match &settings.side.limiter {
        Some(limiter) if !caller.is_within_rate(limiter, id) => {
            Err(Box::new(settings.refuse(&Failure::RateLimited, request)))
        }
        _ => Ok(()),
    }
}

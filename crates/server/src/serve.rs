//! The two gRPC listeners, and the life of each connection. Its calls go to the [`Router`].

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use bonafide_core::Peer;
use bonafide_runtime::{
    AnyAuthority, grpc,
    listen::{self, UnixSocket},
    refusals::{Sending, Unsent},
    strangers::{self, Room, Stranger},
};
use bonafide_tls::{Authorizer, ClientVerifier, TrustSource, clock};
use parking_lot::{Mutex, RwLock};
use tokio::{
    io::Interest,
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore, mpsc},
    time::{Instant, sleep_until, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{access::Connection, overload::Class, rotation::stragglers, router::Router};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may stay open without a valid credential.
const ANONYMOUS_LIFETIME: Duration = Duration::from_mins(1);
/// Longer than an idle agent goes without answering a heartbeat.
const KEEP_ALIVE: Duration = Duration::from_secs(150);
/// How many calls that need no credential may be arriving on one connection.
const ANONYMOUS_CALLS: usize = 16;
/// For a stranger whose connection takes no more bytes.
const UNREAD_REFUSALS: usize = 32;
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

impl Router {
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
        let anonymous_calls = Arc::new(Semaphore::new(ANONYMOUS_CALLS));
        let channel_binding = bonafide_tls::channel_binding(tls)?;
        let connection =
            Arc::new(Connection::Remote { address, channel_binding, anonymous_calls, peer: RwLock::new(peer) });
        let (stranger, seat, evicted) = (Mutex::new(Some(stranger)), OnceLock::new(), Arc::new(Notify::new()));
        // Any workload has an SVID, so only a node's takes a connection off its address's count.
        let seat_a_node = || {
            if seat.get().is_none()
                && let Some(node) = connection.peer().filter(|peer| self.is_node(peer))
            {
                seat.get_or_init(|| self.shares.seat(&node, evicted.clone()));
                *stranger.lock() = None;
            }
        };
        seat_a_node();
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
        let unsent = Unsent::new(UNREAD_REFUSALS);
        let stream = Sending::new(stream, unsent.clone());
        let route = |request| {
            // Joining or renewing has made it a node's by the time of its next call.
            seat_a_node();
            let reply = self.route(&connection, request);
            if seat.get().is_some() { reply } else { count_if_refused(reply, unsent.clone()) }
        };
        tokio::select! {
            biased;
            () = grpc::serve_gathered(stream, limits, route, close) => {}
            () = evicted.notified() => {}
        }
        drop(running);
        Ok(())
    }
}

fn count_if_refused(reply: grpc::Reply, unsent: Arc<Unsent<()>>) -> grpc::Reply {
    Box::pin(async move {
        let Ok(response) = reply.await;
        if response.headers().contains_key(tonic::Status::GRPC_STATUS) {
            unsent.hold(());
        }
        Ok(response)
    })
}

#[cfg(test)]
mod tests {
    use bonafide_runtime::strangers::Strangers;

    use super::*;

    /// Few machines let a test have the descriptors for real connections.
    #[test]
    fn there_is_room_for_32768_strangers() {
        let (strangers, room) = (Strangers::default(), Room { in_all: STRANGERS_IN_ALL, ..room_for_strangers(2) });
        let admit = |number: u32| strangers.admit((number / 1024).to_be_bytes().into(), room);
        let _held: Vec<_> = (0..32_768).map(|number| admit(number).unwrap()).collect();
        assert!(admit(0).is_none());
    }
}

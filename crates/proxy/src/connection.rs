//! The life of one caller's connection: idleness, reloads and shutdown.

use std::sync::Arc;

use bonafide_runtime::strangers::{Eviction, Stranger, Strangers};
use bonafide_workload::{
    Canaries, Client, LiveTrust, X509Source,
    receiver::{Gate, is_grpc},
};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};

use crate::{
    body::Download,
    config::Timeouts,
    failure::Failure,
    metrics::Metrics,
    upstream::{Prepared, Tunnel, Upstream},
    wire::{Activity, Io, Socket, splice},
    workers::Workers,
};

/// What lasts as long as the process.
pub struct Common {
    pub client: Client,
    pub identity: X509Source,
    /// The identity's, when the proxy started.
    pub id: bonafide_core::SpiffeId,
    pub trust: LiveTrust,
    pub gate: Gate,
    pub canaries: Canaries,
    pub workers: Arc<Workers>,
    pub metrics: Metrics,
    pub strangers: Strangers,
}

/// One listener's part of the configuration. Each worker has its own, so that calls share no memory with other threads.
pub struct Settings<S> {
    pub side: S,
    pub upstream: Upstream,
    pub timeouts: Timeouts,
    pub max_connections: usize,
    pub common: Arc<Common>,
}

impl<S> Settings<S> {
    pub fn report(&self, failure: &Failure) {
        self.common.metrics.failed(failure, self.upstream.endpoint());
    }

    /// For a request that goes no further.
    pub fn refuse<A, B: Default>(&self, failure: &Failure, request: &Request<A>) -> Response<B> {
        self.report(failure);
        failure.response(is_grpc(request.headers()))
    }

    /// Joins a plain TCP caller to the upstream.
    pub async fn splice(&self, caller: impl Io) {
        match self.upstream.connect().await {
            Ok(upstream) => splice(caller, upstream).await,
            Err(failure) => self.report(&failure),
        }
    }
}

/// How an open connection stands under new settings.
#[derive(PartialEq, Eq)]
pub enum Standing {
    Good,
    /// It takes no more calls, and those that are running get the time of a shutdown.
    Outdated,
    Refused,
}

/// Inbound or outbound.
pub trait Side: Sized + Send + Sync + 'static {
    const NAME: &str;
    /// Whether anyone may connect, and is a stranger until [`Connection::mark_known`].
    const IS_PUBLIC: bool = false;

    /// What it knows of a connection.
    type State: Default + Send + Sync;

    /// Serves until the connection ends. Once `drain` resolves, it takes no more calls.
    fn serve(connection: Arc<Connection<Self>>, socket: Socket, drain: Drain) -> impl Future<Output = ()> + Send;

    fn standing(state: &Self::State, settings: &Settings<Self>) -> Standing;
}

pub type Drain = oneshot::Receiver<()>;

pub struct Connection<S: Side> {
    pub state: S::State,
    pub activity: Activity,
    settings: watch::Receiver<Arc<Settings<S>>>,
    tunnel: Mutex<Option<Tunnel>>,
    stranger: Mutex<Option<Stranger>>,
}

impl<S: Side> Connection<S> {
    /// Serves in a task of its own, so that traffic never polls what is waited for here.
    pub async fn supervise(
        mut settings: watch::Receiver<Arc<Settings<S>>>,
        socket: Socket,
        stranger: Option<(Stranger, Eviction)>,
    ) {
        let (state, activity, tunnel) = Default::default();
        let (stranger, eviction) = stranger.unzip();
        settings.mark_unchanged();
        let connection =
            Arc::new(Self { state, activity, tunnel, stranger: Mutex::new(stranger), settings: settings.clone() });
        let (drain, draining) = oneshot::channel();
        let mut serving = tokio::spawn(S::serve(connection.clone(), socket, draining));
        let evicted = async {
            match eviction {
                Some(eviction) => eviction.comes().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            _ = &mut serving => return,
            () = connection.activity.idle(|| connection.settings().timeouts.idle.0) => {}
            () = connection.outlived(settings, drain) => {}
            () = evicted => {}
        }
        serving.abort();
    }

    /// Its caller has shown a credential, so no crowd of strangers can push it out any more.
    pub fn mark_known(&self) {
        self.stranger.lock().take();
    }

    /// Resolves when a reload or the shutdown leaves the connection no more time.
    async fn outlived(&self, mut settings: watch::Receiver<Arc<Settings<S>>>, drain: oneshot::Sender<()>) {
        let standing = || S::standing(&self.state, &self.settings());
        let mut drain = Some(drain);
        loop {
            let is_closing = settings.changed().await.is_err();
            match standing() {
                Standing::Refused => return,
                Standing::Good if !is_closing => continue,
                _ => drop(drain.take()),
            }
            let grace = self.settings().timeouts.shutdown.0;
            sleep(grace).await;
            if is_closing || standing() != Standing::Good {
                return;
            }
        }
    }

    pub fn settings(&self) -> Arc<Settings<S>> {
        self.settings.borrow().clone()
    }

    /// The upstream's answer, or ours in its place.
    pub async fn forward(
        &self,
        settings: &Settings<S>,
        upstream: &Upstream,
        call: Result<Prepared, Failure>,
        is_grpc: bool,
    ) -> Response<Download> {
        let outcome = match call {
            Ok(call) => upstream.send(call).await,
            Err(failure) => Err(failure),
        };
        match outcome {
            Ok((response, None)) => response,
            Ok((response, tunnel)) => {
                *self.tunnel.lock() = tunnel;
                response
            }
            Err(failure) => {
                settings.report(&failure);
                failure.response(is_grpc)
            }
        }
    }

    /// Carries the WebSocket, if that is what HTTP ended in.
    pub async fn finish(&self) {
        let tunnel = self.tunnel.lock().take();
        if let Some(tunnel) = tunnel {
            Box::pin(tunnel.run()).await;
        }
    }
}

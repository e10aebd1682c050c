//! The tower layer, and a server for axum and tonic around it.

use std::{
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bonafide_policy::Routes;
use bonafide_proto::strangers::{Room, Stranger, Strangers};
use bonafide_tls::Authorizer;
use http::{Request, Response};
use http_body::Body;
use hyper::{body::Incoming, service::service_fn};
use rustix::process::{Resource, getrlimit};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tower_layer::Layer;
use tower_service::Service;

use super::{Accepted, Acceptor, Denial, Gate, Guarded, Http, Pass, Session, refusal};
use crate::BoxError;

const MAX_CONNECTIONS: usize = 20_000;

/// A tower layer that lets only authorized requests through, with a [`Pass`] in their extensions.
///
/// [`Server`] applies it for you. Under another server it goes by the [`Session`] in the request's extensions, or else
/// by the bearer token alone. Put it outside any router, so that it sees the path as it was sent.
#[derive(Clone)]
pub struct AuthorizeLayer {
    gate: Gate,
    routes: Arc<Routes>,
    callers: Authorizer,
}

impl AuthorizeLayer {
    /// `callers` says whose tokens get as far as the policy when a request brings no session.
    pub fn new(gate: &Gate, routes: Routes, callers: Authorizer) -> Self {
        Self { gate: gate.clone(), routes: Arc::new(routes), callers }
    }
}

impl<S> Layer<S> for AuthorizeLayer {
    type Service = Authorize<S>;

    fn layer(&self, inner: S) -> Authorize<S> {
        Authorize { layer: self.clone(), inner }
    }
}

/// The service that [`AuthorizeLayer`] makes.
#[derive(Clone)]
pub struct Authorize<S> {
    layer: AuthorizeLayer,
    inner: S,
}

impl<S, B, R> Service<Request<B>> for Authorize<S>
where
    S: Service<Request<Guarded<B>>, Response = Response<R>, Error: Send + 'static, Future: Send + 'static>,
    S: Clone + Send + 'static,
    B: Body + Send + 'static,
    R: Body + Send + 'static,
{
    type Response = Response<Guarded<R>>;
    type Error = S::Error;
    type Future = Answer<R, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let AuthorizeLayer { gate, routes, callers } = &self.layer;
        let session: Session = request.extensions_mut().remove().unwrap_or_else(|| gate.token_session(callers.clone()));
        let checking = match session.try_admit(routes, &mut request, Accepted::ALL) {
            Ok(admitted) => return answer(&mut self.inner, admitted, request),
            Err(checking) => checking,
        };
        // The one that was polled is the one that is ready.
        let (routes, spare) = (routes.clone(), self.inner.clone());
        let mut inner = std::mem::replace(&mut self.inner, spare);
        Box::pin(async move {
            checking.done().await;
            let admitted = session.admit(&routes, &mut request);
            answer(&mut inner, admitted, request).await
        })
    }
}

type Answer<R, E> = Pin<Box<dyn Future<Output = Result<Response<Guarded<R>>, E>> + Send>>;

fn answer<S, B, R>(inner: &mut S, admitted: Result<Pass, Denial>, mut request: Request<B>) -> Answer<R, S::Error>
where
    S: Service<Request<Guarded<B>>, Response = Response<R>, Error: Send + 'static, Future: Send + 'static>,
    B: Body,
    R: Body + Send + 'static,
{
    match admitted {
        Ok(pass) => {
            pass.write_identity(request.headers_mut());
            request.extensions_mut().insert(pass.clone());
            let handler = inner.call(request.map(|body| pass.guard_request(body)));
            Box::pin(pass.respond(handler))
        }
        Err(denial) => Box::pin(std::future::ready(Ok(refusal(&denial, request.headers())))),
    }
}

/// Serves an axum router, a tonic service or any other tower service over TLS, behind an [`AuthorizeLayer`].
pub struct Server {
    acceptor: Acceptor,
    layer: AuthorizeLayer,
    http: Http,
    grace: Duration,
    max_connections: usize,
}

/// A quarter of the open files is left for the service's own work, and for reaching the agent.
fn default_max_connections(open_files: Option<u64>) -> usize {
    let open_files = open_files.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
    MAX_CONNECTIONS.min(open_files - open_files / 4)
}

impl Server {
    /// A request that no route matches is denied.
    pub fn new(acceptor: Acceptor, routes: Routes) -> Self {
        let layer = AuthorizeLayer::new(&acceptor.gate, routes, acceptor.authorizer.clone());
        let max_connections = default_max_connections(getrlimit(Resource::Nofile).current);
        Self { acceptor, layer, http: Http::default(), grace: Duration::from_secs(10), max_connections }
    }

    /// In place of 20,000, or three quarters of the process's limit on open files if that is less.
    ///
    /// Callers that have shown no credential yet get three quarters of them. When those are taken, or all are, the
    /// address with most such connections loses its oldest to a newcomer, or else the newcomer is closed.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// Other limits and time-outs than the default ones.
    pub fn http(self, http: Http) -> Self {
        Self { http, ..self }
    }

    /// How long running calls may go on after a shutdown, in place of 10 seconds.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Serves until `shutdown` resolves, and then drains. Dropping it closes its connections, except upgraded ones.
    pub async fn serve<S, R>(self, listener: TcpListener, service: S, shutdown: impl Future<Output = ()>)
    where
        S: Service<Request<Guarded<Incoming>>, Response = Response<R>> + Clone + Send + 'static,
        S::Error: Into<BoxError> + Send + 'static,
        S::Future: Send + 'static,
        R: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let (server, mut shutdown) = (Arc::new(self), pin!(shutdown));
        let (stop, stopping) = watch::channel(());
        let (mut connections, strangers, places) = (JoinSet::new(), Strangers::default(), Arc::new(()));
        loop {
            let accepted = tokio::select! {
                () = &mut shutdown => break,
                Some(_) = connections.join_next() => continue,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((stream, address)) => {
                    let room = Room::at_receiver(Arc::strong_count(&places) - 1, server.max_connections, usize::MAX);
                    let Some((stranger, eviction)) = strangers.admit(address.ip(), room) else {
                        tracing::debug!(%address, "there is no room for a connection");
                        continue;
                    };
                    let (server, place, service, stopping) =
                        (server.clone(), places.clone(), service.clone(), stopping.clone());
                    connections.spawn(async move {
                        tokio::select! {
                            biased;
                            () = server.connection(stream, place, stranger, service, stopping) => {}
                            () = eviction.comes() => {}
                        }
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Such as running out of descriptors, which passes.
                Err(error) => {
                    tracing::warn!(%error, "can't accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop((listener, stop));
        let drained = async { while connections.join_next().await.is_some() {} };
        tokio::time::timeout(server.grace, drained).await.unwrap_or_default();
    }

    async fn connection<S, R>(
        self: Arc<Self>,
        stream: tokio::net::TcpStream,
        place: Arc<()>,
        stranger: Stranger,
        service: S,
        mut stopping: watch::Receiver<()>,
    ) where
        S: Service<Request<Guarded<Incoming>>, Response = Response<R>> + Clone + Send + 'static,
        S::Error: Into<BoxError> + Send + 'static,
        S::Future: Send + 'static,
        R: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let served = async {
            stream.set_nodelay(true)?;
            let address = stream.peer_addr()?.ip();
            let mut connection = self.acceptor.accept(stream).await?;
            connection.place = Some(place);
            connection.session().hold_until_known(stranger);
            connection.session().set_address(address);
            let (session, service) = (connection.session().clone(), self.layer.layer(service));
            let service = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(session.clone());
                let mut service = service.clone();
                async move {
                    std::future::poll_fn(|context| service.inner.poll_ready(context)).await?;
                    service.call(request).await
                }
            });
            self.http.serve(connection, service, async { stopping.changed().await.unwrap_or_default() }).await
        };
        if let Err(error) = served.await {
            tracing::debug!(%error, "a connection failed");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_leave_a_quarter_of_the_open_files() {
        let limits = [Some(1024), Some(26_665), Some(26_666), Some(1 << 20), None];
        assert_eq!(limits.map(default_max_connections), [768, 19_999, 20_000, 20_000, 20_000]);
    }
}

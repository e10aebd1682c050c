//! Local programs, whose calls go out under the proxy's identity.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{Arc, OnceLock},
};

use bonafide_tls::Authorizer;
use bonafide_workload::{
    Canary, Connector, JwtSource, Path,
    receiver::{Guarded, is_grpc},
};
use http::{
    HeaderMap, Request, Response, Version,
    header::{AUTHORIZATION, HOST},
};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_util::either::Either;

use crate::{
    body::Download,
    config::{self, Config, Endpoint, Protocol},
    connection::{Common, Connection, Drain, Settings, Side, Standing},
    dial::Dialer,
    failure::Failure,
    limits::{CALLER_WINDOW_BYTES, HEADER_LIST_BYTES, MAX_HEAD_BYTES, MAX_STREAMS, STREAM_WINDOW_BYTES},
    linux,
    upstream::Upstream,
    wire::{Socket, Wire},
};

#[derive(Clone)]
pub struct Outbound {
    /// `None` admits anyone.
    users: Option<Vec<u32>>,
    tokens: Option<JwtSource>,
    allow_browsers: bool,
    /// On a TCP listener, which a browser can reach: the upstream's host, if it is a name.
    own_host: Option<String>,
    canary: Option<Canary>,
    /// Beside a canary: connections without a certificate, for the calls that still go with the secret.
    by_secret: Option<Arc<Upstream>>,
}

fn connector(listener: &config::Outbound, config: &Config, common: &Common, has_certificate: bool) -> Connector {
    let server = Authorizer::id(listener.server_id.clone());
    let mut connector = if has_certificate {
        Connector::new(&common.identity, &common.trust, server)
    } else {
        Connector::without_certificate(&common.trust, server)
    };
    if let Endpoint::Name(name) = &listener.upstream
        && let Ok(name) = ServerName::try_from(name.host().to_owned())
    {
        connector = connector.server_name(name);
    }
    connector.handshake_timeout(config.timeouts.connect.0)
}

impl Outbound {
    pub fn new(listener: &config::Outbound, config: &Config, common: &Common) -> (Self, Connector) {
        let tokens = listener.jwt_audience.as_ref();
        let tokens = tokens.map(|audience| JwtSource::new(&common.client, common.identity.choice().clone(), audience));
        let connector = connector(listener, config, common, tokens.is_none());
        let canary = listener.migration.as_ref().map(|migration| common.canaries.of(migration, &common.id));
        let own_host = match (&listener.listen, &listener.upstream) {
            (Endpoint::Unix(_), _) => None,
            (_, Endpoint::Name(name)) => Some(name.host().into()),
            _ => Some(String::new()),
        };
        let (users, allow_browsers) = (listener.users(config.private_network), listener.allow_browsers);
        (Self { users, tokens, allow_browsers, own_host, canary, by_secret: None }, connector)
    }

    /// A copy with connections of its own.
    pub fn for_worker(&self, listener: &config::Outbound, config: &Config, common: &Common) -> Self {
        let by_secret = self.canary.as_ref().map(|_| {
            let server = Some(connector(listener, config, common, false));
            let dialer = Dialer { endpoint: listener.upstream.clone(), server };
            Arc::new(Upstream::new(dialer, listener.protocol, config.timeouts))
        });
        Self { by_secret, ..self.clone() }
    }

    fn admits(&self, uid: Option<u32>) -> bool {
        self.users.as_ref().is_none_or(|users| uid.is_some_and(|uid| users.contains(&uid)))
    }
}

/// How a connection was admitted.
pub struct Local {
    /// Unknown if the listener admitted anyone.
    uid: Option<u32>,
    is_tcp: bool,
}

impl Side for Outbound {
    const NAME: &str = "outbound";

    type State = OnceLock<Local>;

    async fn serve(connection: Arc<Connection<Self>>, socket: Socket, mut drain: Drain) {
        let settings = connection.settings();
        let uid = settings.side.users.as_ref().map(|_| match &socket {
            Either::Left(tcp) => linux::connecting_uid(tcp),
            Either::Right(unix) => unix.peer_cred().map(|credentials| credentials.uid()),
        });
        let refuse = |reason, detail: String| settings.common.metrics.refused_connection(reason, &detail);
        let uid = match uid.transpose() {
            Ok(Some(uid)) if !settings.side.admits(Some(uid)) => {
                return refuse("other_user", format!("uid {uid} is not among the listener's uids"));
            }
            Ok(uid) => uid,
            Err(error) => return refuse("unknown_user", error.to_string()),
        };
        let local = connection.state.get_or_init(|| Local { uid, is_tcp: settings.upstream.protocol == Protocol::Tcp });
        let mut wire = Wire::new(socket, connection.activity.clone());
        if local.is_tcp {
            return Box::pin(settings.splice(wire.resetting())).await;
        }
        drop(settings);

        // hyper-util's own detection has no exact limit for an HTTP/1.1 head.
        let is_http2 = tokio::select! {
            biased;
            opened = wire.opens_http2() => match opened {
                Ok(is_http2) => is_http2,
                Err(error) => return tracing::debug!(%error, "a connection ended"),
            },
            _ = &mut drain => return,
        };
        connection.activity.set_http2(is_http2);
        let handling = connection.clone();
        let service = service_fn(move |request| handle(handling.clone(), request));
        let outcome = if is_http2 {
            let mut http = http2::Builder::new(TokioExecutor::new());
            http.max_header_list_size(HEADER_LIST_BYTES)
                .max_concurrent_streams(MAX_STREAMS)
                .initial_stream_window_size(STREAM_WINDOW_BYTES)
                .initial_connection_window_size(CALLER_WINDOW_BYTES);
            let serving = Box::pin(http.serve_connection(TokioIo::new(wire), service));
            until_drained(serving, |serving| serving.graceful_shutdown(), drain).await
        } else {
            let mut http = http1::Builder::new();
            http.max_header_size(MAX_HEAD_BYTES as usize).max_buf_size(MAX_HEAD_BYTES as usize);
            let serving = Box::pin(http.serve_connection(TokioIo::new(wire), service).with_upgrades());
            until_drained(serving, |serving| serving.graceful_shutdown(), drain).await
        };
        match outcome {
            Ok(()) => connection.finish().await,
            Err(error) => tracing::debug!(%error, "a connection ended"),
        }
    }

    fn standing(local: &OnceLock<Local>, settings: &Settings<Self>) -> Standing {
        match local.get() {
            Some(local) if !settings.side.admits(local.uid) => Standing::Refused,
            Some(local) if local.is_tcp != (settings.upstream.protocol == Protocol::Tcp) => Standing::Outdated,
            _ => Standing::Good,
        }
    }
}

async fn until_drained<C: Future<Output = hyper::Result<()>>>(
    mut serving: Pin<Box<C>>,
    close: impl FnOnce(Pin<&mut C>),
    drain: Drain,
) -> hyper::Result<()> {
    tokio::select! {
        biased;
        outcome = &mut serving => outcome,
        _ = drain => {
            close(serving.as_mut());
            serving.await
        }
    }
}

/// A browser runs as the local user, but for any site. `none` marks what the user typed.
fn is_from_web_page(headers: &HeaderMap) -> bool {
    headers.iter().any(|(name, value)| match name.as_str() {
        "origin" => true,
        "sec-fetch-site" => value != "none",
        _ => false,
    })
}

/// A site that points its own name at this listener (DNS rebinding) can't choose the `Host`. Browsers speak no h2c.
fn names_another_site(request: &Request<Incoming>, own_host: &str) -> bool {
    let host = request.headers().get(HOST).filter(|_| request.version() < Version::HTTP_2);
    let host = host.and_then(|host| host.to_str().ok()).and_then(|host| host.split(':').next());
    host.is_some_and(|host| {
        host.contains('.') && host.parse::<std::net::Ipv4Addr>().is_err() && !host.eq_ignore_ascii_case(own_host)
    })
}

async fn handle(
    connection: Arc<Connection<Outbound>>,
    mut request: Request<Incoming>,
) -> Result<Response<Download>, Infallible> {
    let (settings, is_grpc) = (connection.settings(), is_grpc(request.headers()));
    let is_rebound = || settings.side.own_host.as_ref().is_some_and(|own| names_another_site(&request, own));
    if !settings.side.allow_browsers && (is_from_web_page(request.headers()) || is_rebound()) {
        return Ok(settings.refuse(&Failure::FromBrowser, &request));
    }
    let path = settings.side.canary.as_ref().map(|canary| canary.choose(request.headers_mut()));
    let (upstream, tokens) = match &settings.side.by_secret {
        Some(by_secret) if path == Some(Path::Secret) => (&**by_secret, None),
        _ => (&settings.upstream, settings.side.tokens.as_ref()),
    };
    let mut token = None;
    if let Some(tokens) = tokens {
        match timeout(settings.timeouts.connect.0, tokens.authorization()).await {
            Ok(Ok(header)) => token = Some(header),
            Ok(Err(error)) => return Ok(settings.refuse(&Failure::NoIdentity(error.to_string()), &request)),
            Err(_) => return Ok(settings.refuse(&Failure::NoIdentity("the agent does not answer".into()), &request)),
        }
    }
    let call = upstream.prepare(request.map(Guarded::unguarded), |headers| {
        token.map(|token| headers.insert(AUTHORIZATION, token));
    });
    let response = connection.forward(&settings, upstream, call, is_grpc).await;
    if let Some(tokens) = tokens {
        tokens.observe(&response);
    }
    Ok(response)
}

//! The federation listener: our bundle, statements, OIDC discovery and the CRL. It asks no client who it is.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use bonafide_core::{Uptime, key::Fingerprint};
use bonafide_proto::convert::parse;
use bonafide_runtime::{
    http1::{self, Response},
    strangers::{self, Stranger},
};
use bonafide_tls::{IdentitySource, clock};
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use reqwest::Url;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Status};

use super::statement::Nonce;
use crate::{
    Context, broker,
    serve::{HANDSHAKE_TIMEOUT, room_for_strangers},
};

/// On a bundle response, says that the same URL with a `nonce` in its query answers with a statement.
pub const STATEMENT_HEADER: &str = "bonafide-statement";
const JSON: &str = "application/json";
/// A connection takes new requests for this long, and then has as long again to finish.
const CONNECTION_LIFETIME: Duration = Duration::from_mins(1);
/// For a request's head, and between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_HEAD_BYTES: usize = 16 << 10;
/// How many large statements may be in memory at once.
const LARGE_STATEMENTS: usize = 8;
/// Pollers are strangers, so all of them together cause at most one write to the store in this time.
const SHORTEST_BEAT: Duration = Duration::from_millis(100);
/// How long a poll waits for that write. After it, the statement tells the store's true age.
const BEAT_TIMEOUT: Duration = Duration::from_secs(1);

struct Endpoint {
    context: Arc<Context>,
    tls: TlsAcceptor,
    large_statements: Arc<Semaphore>,
    /// When a poller last made us prove the store.
    last_beat: Mutex<Uptime>,
    /// The path of `--jwt-issuer`, without a trailing slash.
    issuer_path: String,
    broker: Option<broker::Endpoint>,
}

/// A body that keeps its turn until it has been sent.
struct WithTurn {
    bytes: Vec<u8>,
    _turn: [OwnedSemaphorePermit; 2],
}

impl AsRef<[u8]> for WithTurn {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn etag(document: Fingerprint) -> String {
    format!("\"{document:.32}\"")
}

/// Serves with `web_identity` in the `https_web` profile, and otherwise with the server's own SVID.
pub fn serve(
    context: &Arc<Context>,
    listener: TcpListener,
    web_identity: Option<IdentitySource>,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let identity = web_identity.unwrap_or_else(|| context.own_svid.source());
    let mut config = bonafide_tls::server_config(Arc::new(rustls::server::NoClientAuth), identity, true)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    let issuer = context.settings.jwt_issuer.as_deref().map(Url::parse).transpose()?;
    let endpoint = Arc::new(Endpoint {
        context: context.clone(),
        tls: TlsAcceptor::from(Arc::new(config)),
        large_statements: Arc::new(Semaphore::new(LARGE_STATEMENTS)),
        last_beat: Mutex::default(),
        broker: broker::Endpoint::new(context),
        issuer_path: issuer.map(|issuer| issuer.path().trim_end_matches('/').into()).unwrap_or_default(),
    });
    tracing::info!(address = %listener.local_addr()?, "serving the federation endpoint");
    let serve = move |stream: TcpStream, address: SocketAddr, stranger: Stranger| async move {
        if let Err(error) = endpoint.serve_connection(stream, &stranger).await {
            tracing::debug!(%address, error = error.to_string(), "a federation connection failed");
        }
    };
    Ok(strangers::serve(listener, room_for_strangers(4), serve))
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = http1::response(status, content_type, body);
    // A cache between us and a partner would hide both news and our absence.
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    response
}

impl Endpoint {
    async fn serve_connection(&self, stream: TcpStream, stranger: &Stranger) -> anyhow::Result<()> {
        let from = stream.peer_addr()?;
        let stream = timeout(HANDSHAKE_TIMEOUT, self.tls.accept(stream)).await??;
        let service = service_fn(async |request| Ok::<_, Infallible>(self.answer(request, from, stranger).await));
        let builder = http1::bounded(MAX_HEAD_BYTES, IDLE_TIMEOUT);
        let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        if let Ok(ended) = timeout(CONNECTION_LIFETIME, connection.as_mut()).await {
            return Ok(ended?);
        }
        connection.as_mut().graceful_shutdown();
        Ok(timeout(CONNECTION_LIFETIME, connection).await??)
    }

    async fn answer(&self, request: http::Request<Incoming>, from: SocketAddr, stranger: &Stranger) -> Response {
        const TEXT: &str = "text/plain; charset=utf-8";
        if let Some(broker) = self.broker.as_ref().filter(|broker| broker.serves(request.uri().path())) {
            return Box::pin(broker.answer(request, from)).await;
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n");
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        self.route(&request.into_parts().0, stranger).await.unwrap_or_else(|status| {
            let code = match status.code() {
                Code::InvalidArgument => StatusCode::BAD_REQUEST,
                Code::NotFound => StatusCode::NOT_FOUND,
                _ => StatusCode::SERVICE_UNAVAILABLE,
            };
            respond(code, TEXT, format!("{}\n", status.message()))
        })
    }

    async fn route(&self, request: &http::request::Parts, stranger: &Stranger) -> Result<Response, Status> {
        let parameter = |name: &str| {
            let mut pairs = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
            pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
        };
        let (path, context) = (request.uri.path(), &self.context);
        let under_issuer = path.strip_prefix(&self.issuer_path).filter(|rest| rest.starts_with('/')).unwrap_or(path);
        let ok = |content_type, body: Bytes| Ok(respond(StatusCode::OK, content_type, body));
        match (path, under_issuer, parameter("nonce")) {
            ("/", _, Some(nonce)) => {
                let number = |name| parameter(name).map(|text| parse::<u64>(name, &text)).transpose();
                let wait = Duration::from_millis(number("wait_ms")?.unwrap_or(0));
                self.statement(nonce.try_into()?, number("after")?, wait, stranger).await
            }
            ("/", _, None) => self.bundle(request.headers.get(header::IF_NONE_MATCH)),
            ("/crl", ..) => ok("application/pkix-crl", context.crl.get().documents().der.clone()),
            ("/crl.pem", ..) => ok("application/x-pem-file", context.crl.get().documents().pem.clone()),
            _ if path.starts_with("/ksa/") => {
                ok(JSON, context.cluster_document(path.trim_start_matches("/ksa/"))?.into())
            }
            (_, "/keys", _) => ok(JSON, self.vouched_bundle()?.to_oidc_jwks().into()),
            (_, "/.well-known/openid-configuration", _) => ok(JSON, self.discovery()?.into()),
            _ => Err(Status::not_found("the bundle is at /")),
        }
    }

    /// Plain keys can't state their age, so a poller would take them for fresh.
    fn vouched_bundle(&self) -> Result<Arc<bonafide_core::Bundle>, Status> {
        let state = self.context.log.state();
        if !state.has_store(clock::now()) {
            return Err(Status::unavailable("the server has lost its store, and can't vouch for its bundle"));
        }
        Ok(state.bundle.clone())
    }

    fn bundle(&self, if_none_match: Option<&HeaderValue>) -> Result<Response, Status> {
        let document = self.vouched_bundle()?.to_json();
        let tag = etag(Fingerprint::of(document.as_bytes()));
        let mut known =
            if_none_match.and_then(|value| value.to_str().ok()).unwrap_or_default().split(',').map(str::trim);
        let mut response = if known.any(|one| one == "*" || one.trim_start_matches("W/") == tag) {
            respond(StatusCode::NOT_MODIFIED, JSON, "")
        } else {
            respond(StatusCode::OK, JSON, document)
        };
        response.headers_mut().extend(HeaderValue::try_from(tag).ok().map(|tag| (header::ETAG, tag)));
        response.headers_mut().insert(STATEMENT_HEADER, HeaderValue::from_static("1"));
        Ok(response)
    }

    /// A partner's bound may be far tighter than ours. Our own heartbeat alone would then leave its edge stale.
    async fn prove_store_within(&self, age: Duration) {
        let is_too_old = || self.context.log.state().store_age(clock::now()) > age.max(SHORTEST_BEAT);
        if !is_too_old() {
            return;
        }
        let mut last_beat = self.last_beat.lock().await;
        if is_too_old() && clock::uptime().since(*last_beat) >= SHORTEST_BEAT {
            *last_beat = clock::uptime();
            let _logged_by_the_writer = self.context.beat().await;
        }
    }

    async fn statement(
        &self,
        nonce: Nonce,
        after: Option<u64>,
        wait: Duration,
        stranger: &Stranger,
    ) -> Result<Response, Status> {
        let asked = clock::uptime();
        self.context.hold_poll(after, wait).await;
        let _or_too_slow = timeout(BEAT_TIMEOUT, self.prove_store_within(wait)).await;
        let draft = self.context.draft_statement(nonce, after, asked);
        if !draft.is_large() {
            return Ok(respond(StatusCode::OK, JSON, self.context.sign_statement(&draft)?));
        }
        let busy = || Status::unavailable("too many pollers want the whole list of revocations; try again");
        let turn = async {
            let of_address = stranger.turns().clone().acquire_owned().await?;
            self.large_statements.clone().acquire_owned().await.map(|of_all| [of_address, of_all])
        };
        let turn = timeout(HANDSHAKE_TIMEOUT / 2, turn).await;
        let (turn, context) = (turn.map_err(|_| busy())?.map_err(|_| busy())?, self.context.clone());
        let sign = move || context.sign_statement(&draft).map(|bytes| WithTurn { bytes, _turn: turn });
        Ok(respond(
            StatusCode::OK,
            JSON,
            Bytes::from_owner(tokio::task::spawn_blocking(sign).await.map_err(|_| busy())??),
        ))
    }

    fn discovery(&self) -> Result<String, Status> {
        let issuer = self.context.settings.jwt_issuer.as_deref();
        let issuer = issuer.ok_or_else(|| Status::not_found("OIDC discovery needs the server's --jwt-issuer"))?;
        let bundle = self.context.log.state().bundle.clone();
        let algorithms: std::collections::BTreeSet<_> =
            bundle.jwt_authorities.iter().map(|one| one.key.algorithm()).collect();
        let document = serde_json::json!({
            "issuer": issuer,
            "jwks_uri": format!("{}/keys", issuer.trim_end_matches('/')),
            // Required by the standard, though nobody logs in here.
            "authorization_endpoint": "",
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": algorithms,
            "claims_supported": ["iss", "sub", "aud", "iat", "exp"],
        });
        Ok(document.to_string())
    }
}

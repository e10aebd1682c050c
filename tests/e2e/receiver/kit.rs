//! A service built on the library, and callers of it.

use std::{convert::Infallible, fs, net::SocketAddr, path::PathBuf, time::Duration};

use axum::{
    Extension, Router,
    body::Body,
    extract::{Path, Request},
    routing::get,
};
use bonafide_testkit::*;
use bonafide_tls::clock;
use bonafide_workload::{
    Address, Authorizer, Channel, Choice, Client, ClientConnection, Connector, LiveTrust, X509Source,
    receiver::{self, Acceptor, ClientCertificate, DecisionLog, Gate, Http, Pass, Resource, Route, Routes, Sink},
};
use http::{HeaderMap, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinHandle,
};

use crate::federation::kit::{API, write_file};

pub const LIST: &str = r#"@low_risk("List") permit (principal, action == Action::"List", resource);"#;
pub const READ: &str = r#"
permit (principal, action == Action::"Read", resource) when { !(resource has tenant) || principal.tenant == resource.tenant };
permit (principal, action == Action::"Delete", resource) when { resource.hasTag("owner") && resource.getTag("owner") == principal.path };
"#;

pub async fn set_policy(server: &Server, text: &str) {
    server.admin(["policy", "set", "--audience", API]).arg(write_file(server, "api.cedar", text)).ok().await;
}

/// One of the test's identities.
pub struct Party {
    pub client: Client,
    pub identity: X509Source,
    pub trust: LiveTrust,
}

impl Party {
    /// Makes the entry `path` on the agent's node, `node`.
    pub async fn new(server: &Server, (agent, node): (&Agent, &str), path: &str, flags: &str) -> Self {
        server.create_entry(path, node, flags).await;
        let (client, choice) =
            (Client::new(Address::Unix(agent.socket())), Choice::Id(server.id(path).parse().unwrap()));
        let identity =
            eventually("the SVID is there", async || X509Source::connect(&client, choice.clone()).await).await;
        Self { trust: LiveTrust::connect(&client).await.unwrap(), client, identity }
    }

    pub fn connector(&self) -> Connector {
        Connector::new(&self.identity, &self.trust, Authorizer::id("spiffe://a.test/api".parse().unwrap()))
    }

    pub fn anonymous(&self) -> Connector {
        Connector::without_certificate(&self.trust, Authorizer::id("spiffe://a.test/api".parse().unwrap()))
    }

    pub async fn token(&self, audience: &str) -> String {
        let fetch = async || self.client.fetch_jwt_svid(&[audience], self.identity.choice()).await;
        eventually("the agent gives a token", fetch).await.token().into()
    }
}

/// `spiffe://a.test/api`, which serves [`API`] under [`LIST`] and [`READ`].
pub struct Site {
    pub server: Server,
    pub agent: Agent,
    pub party: Party,
    pub gate: Gate,
    log: PathBuf,
}

impl Site {
    pub async fn start(server_flags: &str, entry_flags: &str) -> Self {
        let server = Server::start("a.test", server_flags).await;
        set_policy(&server, &format!("{LIST}{READ}")).await;
        let agent = server.agent("/node").await;
        let party = Party::new(&server, (&agent, "/node"), "/api", &format!("--serves {API} {entry_flags}")).await;
        let log = server.dir().join("decisions.log");
        let decisions = DecisionLog::new(Sink::open(&log).unwrap()).unwrap();
        let gate = Gate::connect(&party.client, decisions).await.unwrap();
        eventually("the policy arrives", async || gate.rules().policies.versions().any(|(_, at)| at.is_some())).await;
        Self { server, agent, party, gate, log }
    }

    pub async fn caller(&self, path: &str, flags: &str) -> Party {
        Party::new(&self.server, (&self.agent, "/node"), path, flags).await
    }

    pub fn acceptor(&self) -> Acceptor {
        Acceptor::new(&self.gate, &self.party.identity, Authorizer::any(), ClientCertificate::Optional)
    }

    pub async fn listen(&self) -> Listening {
        Listening::with(self.acceptor(), Http::default()).await
    }

    pub fn records(&self) -> Vec<Value> {
        fs::read_to_string(&self.log).unwrap().lines().filter_map(|line| line.parse().ok()).collect()
    }

    /// Waits for a record that has all of `wanted`'s fields.
    pub async fn recorded(&self, wanted: Value) {
        let fits = |record: &Value| wanted.as_object().unwrap().iter().all(|(name, value)| record[name] == *value);
        let found = async || if self.records().iter().any(fits) { Ok(()) } else { Err(self.records().pop()) };
        eventually(&format!("the log has {wanted}"), found).await;
    }
}

/// It shuts down when it is dropped.
pub struct Listening {
    pub address: SocketAddr,
    pub stop: oneshot::Sender<()>,
    pub task: JoinHandle<()>,
}

impl Listening {
    pub async fn with(acceptor: Acceptor, http: Http) -> Self {
        Self::on(receiver::Server::new(acceptor, routes()).http(http)).await
    }

    pub async fn on(server: receiver::Server) -> Self {
        let (listener, (stop, stopped)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), oneshot::channel());
        let address = listener.local_addr().unwrap();
        let server = server.shutdown_grace(DEADLINE * 2);
        Self { address, stop, task: tokio::spawn(server.serve(listener, app(), async { _ = stopped.await })) }
    }

    pub fn channel(&self, connector: Connector) -> Channel {
        Channel::new(connector, &self.address.to_string()).unwrap()
    }

    pub async fn tcp(&self) -> TcpStream {
        TcpStream::connect(self.address).await.unwrap()
    }

    pub async fn http1(&self, connector: Connector) -> ClientConnection<TcpStream> {
        connector.protocols(&["http/1.1"]).connect(self.tcp().await).await.unwrap()
    }
}

pub fn routes() -> Routes {
    let table =
        [("/list", "List"), ("/t/{tenant}", "Read"), ("/read/**", "Read"), ("/grpc.health.v1.Health/*", "Read")];
    table.map(|(path, action)| Route::new(path, API, action).unwrap()).to_vec().try_into().unwrap()
}

pub fn app() -> Router {
    let who = async |Extension(pass): Extension<Pass>, headers: HeaderMap| {
        let mut seen: Vec<_> = headers.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        seen.sort();
        format!("{} {} {}", pass.peer().id(), pass.peer().expires_at(), seen.join(" "))
    };
    let delete = async |Extension(pass): Extension<Pass>, Path(owner): Path<String>| {
        let resource = Resource { tenant: None, attributes: [("owner".into(), format!("/{owner}"))].into() };
        pass.authorize("Delete", resource).map_or_else(|denial| denial.label(), |()| "deleted")
    };
    let ticks = async || {
        Body::from_stream(futures_util::stream::unfold((), async |()| {
            tokio::time::sleep(Duration::from_millis(20)).await;
            Some((Ok::<_, Infallible>(format!("{}\n", clock::now().unix_millis)), ()))
        }))
    };
    // Like a WebSocket library, it knows nothing of passes.
    let upgrade = async |request: Request| {
        let upgraded = hyper::upgrade::on(request);
        tokio::spawn(async { echo(TokioIo::new(upgraded.await.unwrap())).await });
        (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "echo")])
    };
    let (reporter, health) = tonic_health::server::health_reporter();
    Router::new()
        .route("/t/{tenant}", get(who))
        .route("/read/who", get(who))
        .route("/read/rows/{owner}", get(delete))
        .route("/read/never", get(std::future::pending::<()>))
        .route("/read/upgrade", get(upgrade))
        .route("/read", get(ticks))
        .route("/list", get(ticks))
        .route_service("/grpc.health.v1.Health/{method}", health)
        .layer(Extension(reporter))
}

pub async fn echo(stream: impl AsyncRead + AsyncWrite) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    _ = tokio::io::copy(&mut reader, &mut writer).await;
}

pub fn request(path: &str, token: Option<&str>) -> http::Request<String> {
    let builder =
        token.iter().fold(http::Request::get(path), |it, token| it.header("authorization", format!("Bearer {token}")));
    builder.body(String::new()).unwrap()
}

/// The status, and the reason for a refusal or else the body.
pub async fn answer<B: hyper::body::Body<Error: std::fmt::Debug>>(response: Response<B>) -> (u16, String) {
    let (head, body) = response.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let text = head.headers.get("bonafide-reason").map_or(&body[..], |reason| reason.as_bytes());
    (head.status.as_u16(), String::from_utf8_lossy(text).into())
}

pub async fn ask(channel: &Channel, path: &str, token: Option<&str>) -> (u16, String) {
    answer(in_time(path, channel.send(request(path, token))).await.unwrap()).await
}

/// An endless response, which says when each piece of it was made.
pub struct Ticks(Incoming);

impl Ticks {
    pub async fn open(channel: &Channel, path: &str, token: Option<&str>) -> Self {
        let open = async || match channel.send(request(path, token)).await {
            Ok(response) if response.status() == 200 => Ok(Self(response.into_body())),
            other => Err(other),
        };
        eventually("the stream opens", open).await
    }

    async fn next(&mut self) -> Option<Vec<i64>> {
        let frame = self.0.frame().await.unwrap_or_else(|| panic!("the stream passed for complete")).ok()?;
        Some(str::from_utf8(frame.data_ref()?).unwrap().lines().map(|line| line.parse().unwrap()).collect())
    }

    pub async fn assert_flowing(&mut self) {
        let now = clock::now().unix_millis;
        while in_time("a tick", self.next()).await.unwrap().iter().all(|made| *made <= now) {}
    }

    pub async fn until_cut(mut self) -> Vec<i64> {
        let mut all = Vec::new();
        in_time("the cut", async {
            while let Some(ticks) = self.next().await {
                all.extend(ticks);
            }
        })
        .await;
        all
    }
}

/// The stream and the gate share one thread, so a busy machine delays both, and ticks measure lateness fairly.
#[track_caller]
pub fn assert_ended_by(ticks: &[i64], unix_millis: i64) {
    let late = ticks.iter().filter(|made| **made >= unix_millis).count();
    assert!(late <= 3, "{late} pieces were sent after the bound");
}

/// Sends a request head over HTTP/1.1, and gives the response's.
pub async fn exchange(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), path: &str, headers: &str) -> String {
    stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: api\r\n{headers}\r\n").as_bytes()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(in_time("a response", stream.read_u8()).await.unwrap().into());
    }
    head
}

pub async fn assert_echoes(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    stream.write_u8(7).await.unwrap();
    assert_eq!(in_time("the echo", stream.read_u8()).await.unwrap(), 7);
}

/// Whether the other end closed it in good order.
pub async fn closes(mut stream: impl AsyncRead + Unpin) -> bool {
    in_time("the connection's end", stream.read_to_end(&mut Vec::new())).await.is_ok()
}

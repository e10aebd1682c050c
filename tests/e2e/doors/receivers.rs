//! The two doors that end TLS themselves: the library, in this process, and the proxy.

use std::{convert::Infallible, future::pending, net::SocketAddr, path::PathBuf, sync::Arc};

use bonafide_core::x509;
use bonafide_testkit::*;
use bonafide_tls::{Authorizer, IdentitySource, PrivateKey, ServerVerifier, client_config};
use bonafide_workload::{
    Address, Choice, Client, X509Source,
    receiver::{Acceptor, ClientCertificate, DecisionLog, Gate, Http, Route, Routes, Sink, refusal},
};
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsConnector;

use super::{
    clients::{Head, Shown},
    world::{RECEIVER, ROUTES, World, decisions_in, routes_toml},
};
use crate::federation::kit::{live_trust, write_file};

pub struct Receiver {
    pub name: &'static str,
    address: SocketAddr,
    log: PathBuf,
    server_check: Arc<ServerVerifier>,
    proxy: Option<(Process, Port)>,
}

impl Receiver {
    async fn new(name: &'static str, address: SocketAddr, world: &World) -> Self {
        let trust = live_trust(&world.agent).await.trust_source();
        let server_check = ServerVerifier::new(trust, Authorizer::id(RECEIVER.parse().unwrap()));
        Self { name, address, log: world.server.dir().join(name), server_check, proxy: None }
    }

    pub async fn library(world: &World) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let receiver = Self::new("library", listener.local_addr().unwrap(), world).await;
        let client = Client::new(Address::Unix(world.agent.socket()));
        let decisions = DecisionLog::new(Sink::open(&receiver.log).unwrap()).unwrap();
        let gate = Gate::connect(&client, decisions).await.unwrap();
        let identity = X509Source::connect(&client, Choice::Only).await.unwrap();
        let acceptor = Acceptor::new(&gate, &identity, Authorizer::any(), ClientCertificate::Optional);
        let routes =
            ROUTES.map(|(name, audience, action)| Route::new(&format!("/t/{{tenant}}/{name}"), audience, action));
        let routes = Arc::new(Routes::try_from(routes.map(Result::unwrap).to_vec()).unwrap());
        tokio::spawn(async move {
            loop {
                let Ok(connection) = acceptor.accept(listener.accept().await.unwrap().0).await else { continue };
                let session = connection.session().clone();
                let service = service_fn(|mut request| {
                    let denial = session.admit(&routes, &mut request).err();
                    let response = denial.map(|denial| refusal::<String>(&denial, request.headers()));
                    std::future::ready(Ok::<_, Infallible>(response.unwrap_or_default()))
                });
                drop(Http::default().serve(connection, service, pending()).await);
            }
        });
        receiver
    }

    pub async fn proxy(world: &World) -> Self {
        let (upstream, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Port::reserve());
        let receiver = Self::new("proxy", port.address(), world).await;
        let config = format!(
            "decision_log = {:?}\n[[inbound]]\nlisten = '{}'\nupstream = '{}'\naccept_jwt = true\n{}",
            receiver.log,
            port.address(),
            upstream.local_addr().unwrap(),
            routes_toml("inbound.route", &ROUTES),
        );
        tokio::spawn(async move {
            loop {
                let service = service_fn(async |_| Ok::<_, Infallible>(Response::<String>::default()));
                let stream = TokioIo::new(upstream.accept().await.unwrap().0);
                tokio::spawn(http1::Builder::new().serve_connection(stream, service));
            }
        });
        let process =
            world.agent.workload("proxy --config").arg(write_file(&world.server, "proxy.toml", config)).spawn();
        process.wait_for_log("the proxy is ready").await;
        Self { proxy: Some((process, port)), ..receiver }
    }

    /// The HTTP status, unless the handshake was refused; and the reason that was logged.
    pub async fn verdict(&self, shown: Shown<'_>, path: &str) -> (Option<u16>, String) {
        let calls = || decisions_in(&self.log).into_iter().filter(|line| line["cut"] != true);
        let before = calls().count();
        let head = in_time(self.name, self.get(shown, path)).await;
        let logged = eventually("the decision is logged", async || calls().nth(before)).await;
        let reason = logged["reason"].as_str().unwrap().to_owned();
        let answer = (!head.0.is_empty()).then(|| head.verdict());
        assert!(answer.as_ref().is_none_or(|answer| answer.1 == reason), "{answer:?} and {logged}");
        (answer.map(|answer| answer.0), reason)
    }

    /// Its decisions, and what the proxy has said besides.
    pub fn logs(&self) -> String {
        let own = self.proxy.iter().map(|(process, _)| process.logs());
        own.chain([std::fs::read_to_string(&self.log).unwrap()]).collect()
    }

    async fn get(&self, shown: Shown<'_>, path: &str) -> Head {
        let (mut identity, mut lines) = (None, "Host: reports\r\nConnection: close\r\n".to_owned());
        match shown {
            Shown::Svid(svid) => {
                let key = PrivateKey::from_pkcs8(&svid.x509_svid_key).unwrap();
                identity = Some(key.identity(x509::split(&svid.x509_svid).unwrap()).unwrap());
            }
            Shown::Token(token) => lines += &format!("Authorization: Bearer {token}\r\n"),
            Shown::Nothing => {}
        }
        let mut config = client_config(self.server_check.clone(), IdentitySource::fixed(identity), true).unwrap();
        config.alpn_protocols.clear();
        let tcp = TcpStream::connect(self.address).await.unwrap();
        let mut stream = TlsConnector::from(Arc::new(config)).connect(self.address.ip().into(), tcp).await.unwrap();
        // In TLS 1.3 a client learns of a refused certificate only here.
        let mut response = Vec::new();
        if stream.write_all(format!("GET {path} HTTP/1.1\r\n{lines}\r\n").as_bytes()).await.is_ok() {
            drop(stream.read_to_end(&mut response).await);
        }
        Head(String::from_utf8(response).unwrap())
    }
}

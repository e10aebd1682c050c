//! One stand-in for many partners. Each serves a plain bundle, as SPIRE does, or takes the request and never answers.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use bonafide_core::{Bundle, JwtAuthority, PublicKey, X509Authority};
use bonafide_proto::v1::{
    EdgeSource, Offer,
    edge_source::{Profile, Web},
};
use bonafide_tls::{Identity, IdentitySource, PrivateKey};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, KeyUsagePurpose};
use rustls::{pki_types::PrivateKeyDer, server::NoClientAuth};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::oneshot,
    time::sleep,
};
use tokio_rustls::TlsAcceptor;

use crate::{client::Admin, deployment::Deployment};

/// With the edge to the real origin, they make 200.
const HEALTHY: usize = 179;
const HANGING: usize = 20;
/// A sixth of the default, so that a short run sees many polls.
pub const REFRESH_HINT: Duration = Duration::from_secs(10);
/// Between two new edges. It spreads them over one refresh hint, so that polls go on during every sample that follows.
const SPACING: Duration = Duration::from_millis(45);

/// The stand-in ends when this is dropped.
pub struct Crowd {
    stand_in: Arc<StandIn>,
    _running: oneshot::Sender<()>,
}

struct StandIn {
    tls: TlsAcceptor,
    response: String,
    hung: AtomicUsize,
}

impl Crowd {
    /// Gives the receiver its edges, and waits until each has been polled.
    pub async fn gather(receiver: &mut Deployment<'_>) -> Result<Self> {
        let (stand_in, root) = StandIn::new()?;
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (address, stand_in, (running, dropped)) = (listener.local_addr()?, Arc::new(stand_in), oneshot::channel());
        let crowd = Self { stand_in: stand_in.clone(), _running: running };
        // On a thread of its own, so that its handshakes don't hold up the client that takes the times.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        std::thread::spawn(move || {
            runtime.spawn(stand_in.serve(listener));
            let _always_by_drop = runtime.block_on(dropped);
        });

        for number in 0..HANGING + HEALTHY {
            let name = format!("{}-{number}", if number < HANGING { "hanging" } else { "healthy" });
            let profile = Some(Profile::HttpsWeb(Web { roots: vec![root.clone()] }));
            let source = Some(EdgeSource { url: format!("https://{address}/{name}"), profile, pin: String::new() });
            receiver.admin.add_edge(Offer { trust_domain: format!("{name}.test"), source, bundle: None }).await?;
            sleep(SPACING).await;
        }
        receiver.server.wait_for(async || crowd.check(&receiver.admin).await).await?;
        Ok(crowd)
    }

    /// That the healthy edges are being polled, and the others have been left hanging.
    pub async fn check(&self, receiver: &Admin) -> Result<()> {
        let edges = receiver.edges().await?;
        let is_recent = |age: u64| Duration::from_millis(age) < REFRESH_HINT * 3 / 2;
        let polled =
            edges.iter().filter(|edge| edge.statement_sequence.is_none() && edge.age_ms.is_some_and(is_recent));
        let (polled, hung) = (polled.count(), self.stand_in.hung.load(Ordering::Relaxed));
        ensure!(polled == HEALTHY && hung >= HANGING, "{polled} edges were polled in time, and {hung} polls hung");
        Ok(())
    }
}

impl StandIn {
    /// Also returns the root of its certificate.
    fn new() -> Result<(Self, Vec<u8>)> {
        let mut root = CertificateParams::default();
        (root.is_ca, root.key_usages) = (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
        let new_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        let (root, key) = (CertifiedIssuer::self_signed(root, new_key()?)?, new_key()?);
        let leaf = CertificateParams::new([Ipv4Addr::LOCALHOST.to_string()])?.signed_by(&key, &root)?;
        let identity = Identity::new(vec![leaf.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        let config = bonafide_tls::server_config(Arc::new(NoClientAuth), IdentitySource::fixed(Some(identity)), true)?;

        let key = PublicKey::from_spki(&PrivateKey::generate()?.spki())?;
        let bundle = Bundle {
            x509_authorities: vec![X509Authority::new(root.der().to_vec(), false)?],
            jwt_authorities: vec![JwtAuthority { key_id: "stand-in".into(), key, expires_at: None, stamping: false }],
            sequence: 1,
            refresh_hint: Some(REFRESH_HINT),
        }
        .to_json();
        let response = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{bundle}", bundle.len());
        Ok((Self { tls: Arc::new(config).into(), response, hung: AtomicUsize::new(0) }, root.der().to_vec()))
    }

    /// A failure here shows as edges that [`Crowd::check`] finds unpolled.
    async fn serve(self: Arc<Self>, listener: std::net::TcpListener) -> Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            tokio::spawn(self.clone().answer(listener.accept().await?.0));
        }
    }

    async fn answer(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        let mut lines = BufReader::new(self.tls.accept(stream).await?).lines();
        // Until the poller closes the connection.
        while let Some(line) = lines.next_line().await? {
            if line.starts_with("GET /healthy") {
                lines.get_mut().write_all(self.response.as_bytes()).await?;
                lines.get_mut().flush().await?;
            } else if line.starts_with("GET ") {
                self.hung.fetch_add(1, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}

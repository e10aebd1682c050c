//! The Bonafide server: it keeps a trust domain's state and keys, attests nodes, signs SVIDs and federates.

mod access;
mod api;
mod apply;
mod approvals;
mod audit;
mod authority;
mod broker;
mod checkup;
mod custody;
mod entries;
mod federation;
mod followers;
mod import;
mod issue;
mod ksa;
mod kubernetes;
mod log;
mod metrics;
mod migrations;
mod nodes;
mod options;
mod overload;
mod own_svid;
mod policies;
mod recovery;
mod replicas;
mod revoke;
mod roles;
mod rotation;
mod router;
mod serve;
mod shares;
mod state;
mod upkeep;
mod wording;

use std::{net::SocketAddr, sync::Arc};

pub use audit::checkpoint;
use bonafide_core::Uptime;
use bonafide_runtime::{Shutdown, files, listen, observe::Observer};
use bonafide_store::LedgerReader;
use bonafide_tls::clock;
pub use checkup::examine;
pub use options::Options;
use options::Settings;
pub use recovery::{Restore, Restored, restore, save_backup};
use tokio::sync::mpsc;

/// Private parsers, for `fuzz/`.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::{
        audit::detail::text as audit_detail,
        broker::{BrokerRule, exchange::Asked},
        entries::parse_page_token,
        nodes::x509pop::Attestor as X509Pop,
        options::Settings,
        replicas::report::Other as Replica,
        roles::Scope,
        state::{Record, State},
    };
}

/// The admin socket's name in the data directory.
pub const ADMIN_SOCKET: &str = "admin.sock";

/// Everything that a running server's tasks and calls share.
struct Context {
    settings: Settings,
    addresses: Addresses,
    log: log::Log,
    ledger: LedgerReader,
    trail: audit::Trail,
    exchange_rates: broker::Rates,
    replicas: replicas::Replicas,
    backups: recovery::Backups,
    authority: authority::Authority,
    custody: custody::Custody,
    rotations: rotation::Memory,
    own_svid: own_svid::OwnSvid,
    crl: revoke::crl::CurrentCrl,
    attestors: nodes::Attestors,
    clusters: kubernetes::Clusters,
    pollers: federation::Pollers,
    metrics: metrics::Metrics,
    health: tonic_health::server::HealthReporter,
    shutdown: Shutdown,
    started: Uptime,
}

struct Addresses {
    listen: SocketAddr,
    /// HOST:PORT, for invites.
    advertised: String,
    federation: Option<SocketAddr>,
    metrics: SocketAddr,
}

pub struct Server {
    context: Arc<Context>,
    connections: mpsc::Receiver<()>,
    _lock: files::DirectoryLock,
}

impl Server {
    /// Returns once the server is serving. It stops when `shutdown` begins.
    pub async fn start(options: Options, observer: &Observer, shutdown: &Shutdown) -> anyhow::Result<Self> {
        let settings = Settings::try_from(options)?;
        let mut attestors = nodes::Attestors::load(&settings).await?;
        let clusters = kubernetes::Clusters::new(&settings)?;
        if !clusters.is_empty() {
            attestors.add(kubernetes::K8S_PSAT, kubernetes::Attestor::new(clusters.clone()));
        }
        let web_identity = settings.federation_files.clone().map(federation::web_identity).transpose()?;
        files::own_directory(&settings.data_dir, 0o700)?;
        let lock = files::lock_directory(&settings.data_dir)?;
        settings.backup.dir.iter().try_for_each(|directory| files::own_directory(directory, 0o700))?;
        listen::raise_descriptor_limit();
        let listener = listen::tcp(settings.listen)?;
        let federation_listener = settings.federation_listen.map(listen::tcp).transpose()?;
        let listen = listener.local_addr()?;
        let addresses = Addresses {
            listen,
            advertised: settings.advertise.clone().unwrap_or_else(|| reachable(listen)),
            federation: federation_listener.as_ref().map(tokio::net::TcpListener::local_addr).transpose()?,
            metrics: observer.address(),
        };

        let replicas::Opened { log, ledger, notices } = replicas::open(&settings).await?;
        let kek_file = settings.kek_file();
        let custody = custody::Custody::open(&log, &settings, &kek_file).await?;
        let authority = authority::Authority::open(&log, &settings, &custody).await?;
        custody::mark_domain(&settings);
        let replicas = replicas::Replicas::new(replicas::own_id(&settings.data_dir)?, listen.port());
        let context = Arc::new(Context {
            trail: audit::Trail::open(&settings)?,
            exchange_rates: Default::default(),
            settings,
            addresses,
            log,
            ledger,
            replicas,
            backups: Default::default(),
            authority,
            custody,
            rotations: Default::default(),
            own_svid: Default::default(),
            crl: Default::default(),
            attestors,
            clusters,
            pollers: Default::default(),
            metrics: metrics::Metrics::register(observer),
            health: Default::default(),
            shutdown: shutdown.clone(),
            started: clock::uptime(),
        });
        context.beat().await?;
        context.replace_lapsed_root().await.map_err(|status| anyhow::anyhow!("{}", status.message()))?;
        context.custody.keep(shutdown);
        let svid_is_good = context.renew_own_svid().await?;
        context.refresh_crl()?;

        let admin_socket = listen::unix(&context.settings.data_dir.join(ADMIN_SOCKET), 0o600, None)?;
        let ((running, connections), router) = (mpsc::channel(1), router::Router::new(&context));
        shutdown.spawn(router.clone().serve_admin_socket(admin_socket, running.clone()));
        shutdown.spawn(router.serve_network(listener, running));
        if let Some(listener) = federation_listener {
            shutdown.spawn(federation::serve(&context, listener, web_identity)?);
        }
        shutdown.spawn(context.clone().keep_own_svid(svid_is_good));
        shutdown.spawn(context.clone().keep_keys_open());
        shutdown.spawn(context.clone().keep_rotating());
        shutdown.spawn(context.clone().keep_crl());
        shutdown.spawn(context.clone().keep_pollers());
        shutdown.spawn(context.clone().keep_beating(notices.clone()));
        shutdown.spawn(context.clone().keep_following(notices));
        shutdown.spawn(context.clone().tidy());
        shutdown.spawn(context.clone().keep_checkpoints());
        shutdown.spawn(context.clone().keep_counting_refusals());
        if let Some(directory) = context.settings.backup.dir.clone() {
            shutdown.spawn(context.clone().keep_backups(directory));
        }
        shutdown.spawn(context.clone().steer_clusters());
        shutdown.spawn(context.clone().keep_targets());
        context.follow_clusters(observer);
        observe(&context, observer);
        tracing::info!(trust_domain = %context.settings.domain, address = %listen, "the server is ready");
        Ok(Self { context, connections, _lock: lock })
    }

    /// Returns once the shutdown has begun and the calls in flight have ended.
    pub async fn stopped(mut self) {
        self.context.shutdown.begun().await;
        self.connections.recv().await;
        self.context.close_trail().await;
        self.context.leave().await;
        self.context.custody.close();
    }
}

fn observe(context: &Arc<Context>, observer: &Observer) {
    metrics::register_gauges(context, observer);
    rotation::register_gauges(context.clone(), observer);
    ksa::register_gauges(context.clone(), observer);
    let for_readiness = context.clone();
    observer.ready_when(move || for_readiness.readiness());
    let for_crl = context.clone();
    observer.serve_page("/crl.pem", move || Some(for_crl.crl.get().to_pem()));
}

/// HOST:PORT at which others can probably reach a listener.
fn reachable(listener: SocketAddr) -> String {
    if listener.ip().is_unspecified() {
        format!("{}:{}", bonafide_runtime::host_name(), listener.port())
    } else {
        listener.to_string()
    }
}

fn random<const N: usize>() -> Result<[u8; N], tonic::Status> {
    bonafide_runtime::random().map_err(|error| tonic::Status::internal(error.to_string()))
}

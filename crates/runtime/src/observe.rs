//! `/live`, `/ready` and `/metrics`.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use http::StatusCode;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

use crate::{Shutdown, http1, listen};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// By their numbers.
const CODES: [&str; 17] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];

type Level = Gauge<f64, AtomicU64>;
type Labels = Vec<(&'static str, String)>;
/// One series of a gauge: its labels and its value.
pub type Sample = (Labels, f64);
type Page = Box<dyn Fn() -> Option<String> + Send>;
type Check = Box<dyn Fn() -> Result<(), String> + Send>;

/// A gRPC code as a label.
pub fn code_name(code: tonic::Code) -> &'static str {
    CODES.get(code as usize).copied().unwrap_or("Unknown")
}

/// For the seconds that a signature takes, from one in memory to a batch in a distant token.
pub fn latency_histogram() -> Histogram {
    Histogram::new([
        0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    ])
}

/// Where the roles of one process put their metrics and readiness checks.
#[derive(Clone)]
pub struct Observer {
    parts: Arc<Mutex<Parts>>,
    address: SocketAddr,
}

struct Parts {
    registry: Registry,
    before_scrape: Vec<Box<dyn Fn() + Send>>,
    checks: Vec<Check>,
    ready: Gauge,
    pages: Vec<(&'static str, Page)>,
}

impl Observer {
    /// Serves on `address`, or on a free loopback port, until the shutdown.
    pub fn serve(address: Option<SocketAddr>, shutdown: &Shutdown) -> anyhow::Result<Self> {
        let listener = listen::tcp(address.unwrap_or(([127, 0, 0, 1], 0).into()))?;
        let ready: Gauge = Gauge::default();
        let parts = Parts {
            registry: Registry::with_prefix("bonafide"),
            before_scrape: Vec::new(),
            checks: Vec::new(),
            ready: ready.clone(),
            pages: Vec::new(),
        };
        let observer = Self { parts: Arc::new(Mutex::new(parts)), address: listener.local_addr()? };
        observer.metric("ready", "1 while /ready passes", ready);
        let release = || vec![(vec![("version", env!("CARGO_PKG_VERSION").to_owned())], 1.0)];
        observer.gauges("build_info", "1, with the release", release);
        tracing::info!(address = %observer.address, "serving /live, /ready and /metrics");

        let serving = observer.clone();
        shutdown.spawn(async move {
            let mut open = listen::Newest::new(MAX_CONNECTIONS);
            loop {
                let ((stream, _), observer) = (listen::accept(|| listener.accept()).await, serving.clone());
                let serve = async move {
                    let answer = |request: http::Request<_>| {
                        std::future::ready(Ok::<_, Infallible>(observer.answer(request.uri().path())))
                    };
                    let connection = http1::bounded(MAX_HEAD_BYTES, REQUEST_TIMEOUT)
                        .keep_alive(false)
                        .serve_connection(TokioIo::new(stream), service_fn(answer));
                    // A scraper that fails or stalls has only itself to tell.
                    let _ = tokio::time::timeout(REQUEST_TIMEOUT, connection).await;
                };
                open.keep(tokio::spawn(serve)).await;
            }
        });
        Ok(observer)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves `metric` as `bonafide_NAME`, and hands it back for its owner to keep.
    pub fn metric<M: Metric + Clone>(&self, name: &str, help: &str, metric: M) -> M {
        self.parts.lock().registry.register(name, help, metric.clone());
        metric
    }

    /// Serves what `read` gives at each scrape.
    pub fn gauge(&self, name: &str, help: &str, read: impl Fn() -> f64 + Send + 'static) {
        let gauge = self.metric(name, help, Level::default());
        self.before_scrape(move || _ = gauge.set(read()));
    }

    /// The same with labels. A series that `read` no longer gives is gone.
    pub fn gauges(&self, name: &str, help: &str, read: impl Fn() -> Vec<Sample> + Send + 'static) {
        let family = self.metric(name, help, Family::<Labels, Level>::default());
        self.before_scrape(move || {
            family.clear();
            for (labels, value) in read() {
                family.get_or_create(&labels).set(value);
            }
        });
    }

    /// For gauges that are cheaper to read when asked than to keep current.
    pub fn before_scrape(&self, refresh: impl Fn() + Send + 'static) {
        self.parts.lock().before_scrape.push(Box::new(refresh));
    }

    /// `/ready` answers 200 when there is a check and all of them pass, and otherwise 503 with the reason.
    pub fn ready_when(&self, check: impl Fn() -> Result<(), String> + Send + 'static) {
        self.parts.lock().checks.push(Box::new(check));
    }

    /// Serves public text, such as a CRL, at `path`. While there is none, the answer is 503.
    pub fn serve_page(&self, path: &'static str, text: impl Fn() -> Option<String> + Send + 'static) {
        self.parts.lock().pages.push((path, Box::new(text)));
    }

    fn answer(&self, path: &str) -> http1::Response {
        let parts = self.parts.lock();
        let mut content_type = "text/plain; charset=utf-8";
        let (status, body) = match path {
            "/live" => (StatusCode::OK, "live\n".into()),
            "/ready" if parts.checks.is_empty() => (StatusCode::SERVICE_UNAVAILABLE, "starting\n".into()),
            "/ready" => match parts.checks.iter().try_for_each(|check| check()) {
                Ok(()) => (StatusCode::OK, "ready\n".into()),
                Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason + "\n"),
            },
            "/metrics" => {
                parts.before_scrape.iter().for_each(|refresh| refresh());
                let is_ready = !parts.checks.is_empty() && parts.checks.iter().all(|check| check().is_ok());
                parts.ready.set(is_ready.into());
                content_type = prometheus_text::CONTENT_TYPE;
                let mut text = String::new();
                match prometheus_text::encode(&mut text, &parts.registry) {
                    Ok(()) => (StatusCode::OK, text),
                    Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
                }
            }
            _ => match parts.pages.iter().find(|(served, _)| *served == path).map(|(_, text)| text()) {
                Some(Some(text)) => (StatusCode::OK, text),
                Some(None) => (StatusCode::SERVICE_UNAVAILABLE, "there is none at present\n".into()),
                None => (StatusCode::NOT_FOUND, "try /live, /ready or /metrics\n".into()),
            },
        };
        http1::response(status, content_type, body)
    }
}

//! The agent's Prometheus metrics. No label takes a value that a caller chooses.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use bonafide_runtime::{
    held,
    observe::{Observer, code_name, latency_histogram},
};
use bonafide_tls::clock;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram};
use tonic::Code;

use crate::api::Api;

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Seconds = Gauge<f64, AtomicU64>;

pub struct Metrics {
    calls: Family<Labels<2>, Counter>,
    signings: Family<Labels<2>, Counter>,
    signing_seconds: Family<Labels<1>, Histogram>,
    refusals: Family<Labels<1>, Counter>,
    pub refused_connections: Counter,
}

impl Metrics {
    pub fn new(observer: &Observer) -> Self {
        let (signings, buckets): (Family<Labels<2>, Counter>, fn() -> Histogram) =
            (Family::default(), latency_histogram);
        // A series that began at its first failure would show no increase.
        for profile in ["x509", "jwt"] {
            signings.get_or_create_owned(&[("profile", profile), ("outcome", "failed")]);
        }
        Self {
            calls: observer.metric(
                "agent_calls",
                "Calls on the agent's socket; a stream counts when it starts",
                Default::default(),
            ),
            signings: observer.metric("agent_signings", "SVIDs that the server was asked for", signings),
            signing_seconds: observer.metric(
                "agent_signing_seconds",
                "The wait for the server's signature, or for a batch of them",
                Family::new_with_constructor(buckets),
            ),
            refusals: observer.metric(
                "agent_refused_tokens",
                "Tokens that ValidateJWTSVID refused",
                Default::default(),
            ),
            refused_connections: observer.metric(
                "agent_refused_connections",
                "Connections over a limit or not pinned",
                Default::default(),
            ),
        }
    }

    pub fn count_call(&self, method: &'static str, code: Code) {
        self.calls.get_or_create(&[("method", method), ("code", code_name(code))]).inc();
    }

    pub fn count_signing(&self, profile: &'static str, signed: bool) {
        self.signings.get_or_create(&[("profile", profile), ("outcome", if signed { "ok" } else { "failed" })]).inc();
    }

    pub fn time_signing(&self, profile: &'static str, asked: Instant) {
        self.signing_seconds.get_or_create(&[("profile", profile)]).observe(asked.elapsed().as_secs_f64());
    }

    pub fn count_refusal(&self, reason: &'static str) {
        self.refusals.get_or_create(&[("reason", reason)]).inc();
    }
}

/// Registers the gauges, which are read when they are scraped.
pub fn watch(observer: &Observer, api: Arc<Api>) {
    let counts = [
        ("connected", "Whether the agent follows a server"),
        ("revision", "The log revision that the agent has applied"),
        ("connections", "Open connections on the agent's socket"),
        ("streams", "Open streams on the agent's socket"),
        ("entries", "This node's entries"),
        ("x509_svids", "X.509-SVIDs in memory"),
        ("x509_svids_due", "X.509-SVIDs whose renewal is due"),
        ("x509_key_revision", "The revision since which the domain's present X.509 key has signed"),
        ("jwt_svids", "Cached JWT-SVIDs"),
    ];
    let counts: [Gauge<u64, AtomicU64>; _] =
        counts.map(|(name, help)| observer.metric(&format!("agent_{name}"), help, Default::default()));
    let skew: Seconds =
        observer.metric("agent_clock_skew_seconds", "The server's wall clock less the agent's", Default::default());
    let decisions: Family<Labels<2>, Counter> =
        observer.metric("agent_decisions", "Authorization decisions", Default::default());
    let dropped: Counter =
        observer.metric("agent_dropped_records", "Decisions for which the log had no room", Default::default());

    let agent = api.agent.clone();
    held::trust(observer, "agent", move || agent.state.lock().trust.clone().map(|trust| (trust, clock::now())));
    let agent = api.agent.clone();
    held::policies(observer, "agent", move || {
        let texts = agent.state.lock().policies.texts();
        texts.iter().map(|(name, policy)| (name.as_str(), policy.active.as_ref().map(|text| text.version))).collect()
    });
    let (agent, help) = (api.agent.clone(), "When the first of the X.509-SVIDs in memory runs out");
    observer.gauges("agent_x509_svid_expiry_timestamp_seconds", help, move || {
        let now = clock::now();
        let left = agent.state.lock().x509.lifetimes().map(|lifetime| lifetime.until_over(now)).min();
        left.map(|left| (Vec::new(), (now.unix_millis as f64 / 1e3 + left.as_secs_f64()).round())).into_iter().collect()
    });

    observer.before_scrape(move || {
        if let Some(counts) = api.agent.decisions.counts() {
            for (outcome, reason, count) in counts.by_outcome() {
                let counter = decisions.get_or_create(&[("outcome", outcome), ("reason", reason)]);
                counter.inner().store(count, Ordering::Relaxed);
            }
            dropped.inner().store(counts.dropped, Ordering::Relaxed);
        }
        let (state, now) = (api.agent.state.lock(), clock::now());
        let values = [
            api.agent.link.is_connected().into(),
            state.revision,
            api.connections.in_use() as u64,
            api.streams.in_use() as u64,
            state.entries.iter().len() as u64,
            state.x509.count() as u64,
            state.x509.lifetimes().filter(|lifetime| lifetime.is_due(now)).count() as u64,
            state.x509.key_since(),
            state.jwt.count() as u64,
        ];
        for (gauge, value) in counts.iter().zip(values) {
            gauge.set(value);
        }
        skew.set(state.skew_millis as f64 / 1000.0);
    });
}

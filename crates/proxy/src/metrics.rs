//! Metrics, and the warnings that go with them. A call that succeeds touches none of them.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering::Relaxed},
};

use bonafide_runtime::{held, observe::Observer};
use bonafide_tls::clock;
use bonafide_workload::{X509Source, receiver::Gate};
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};

use crate::{config::Endpoint, failure::Failure, workers::Workers};

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub struct Metrics {
    failures: Family<Labels<1>, Counter>,
    refused_connections: Family<Labels<1>, Counter>,
    reloads: Family<Labels<1>, Counter>,
    pub unserved_audiences: Gauge,
    /// The last second in which each of the two warnings was logged.
    warned_at: [AtomicI64; 2],
}

impl Metrics {
    pub fn new(observer: &Observer, gate: Gate, identity: X509Source, workers: Arc<Workers>) -> Self {
        watch_what_is_held(observer, &gate, identity);
        let reloads: Family<Labels<1>, Counter> = Family::default();
        // A series that began at its first failure would show no increase.
        reloads.get_or_create_owned(&[("outcome", "failed")]);
        let decisions: Family<Labels<2>, Counter> =
            observer.metric("proxy_decisions", "Calls that were decided", Default::default());
        let dropped: Counter =
            observer.metric("proxy_dropped_records", "Decisions that the log had no room for", Default::default());
        let connections: Gauge =
            observer.metric("proxy_connections", "Open connections from callers", Default::default());
        observer.before_scrape(move || {
            let counts = gate.log().counts();
            for (outcome, reason, count) in counts.by_outcome() {
                decisions.get_or_create(&[("outcome", outcome), ("reason", reason)]).inner().store(count, Relaxed);
            }
            dropped.inner().store(counts.dropped, Relaxed);
            connections.set(workers.connections() as i64);
        });
        Self {
            failures: observer.metric(
                "proxy_failures",
                "Calls that were not denied, and got no answer from an upstream",
                Default::default(),
            ),
            refused_connections: observer.metric(
                "proxy_refused_connections",
                "Connections closed before any call",
                Default::default(),
            ),
            reloads: observer.metric("proxy_reloads", "Times that the configuration was read again", reloads),
            unserved_audiences: observer.metric(
                "proxy_unserved_audiences",
                "Audiences in routes but not in the entry",
                Default::default(),
            ),
            warned_at: Default::default(),
        }
    }

    pub fn failed(&self, failure: &Failure, upstream: &Endpoint) {
        self.failures.get_or_create(&[("reason", failure.label())]).inc();
        let (reason, detail) = (failure.label(), failure.to_string());
        if !matches!(failure, Failure::BadRequest(_) | Failure::RateLimited) && self.may_warn(0) {
            tracing::warn!(%upstream, reason, detail, "a call failed");
        } else {
            tracing::debug!(%upstream, reason, detail, "a call failed");
        }
    }

    pub fn refused_connection(&self, reason: &'static str, detail: &str) {
        self.refused_connections.get_or_create(&[("reason", reason)]).inc();
        // Any port scan or TCP health check fails a handshake.
        if reason != "handshake" && self.may_warn(1) {
            tracing::warn!(reason, detail, "refused a connection");
        } else {
            tracing::debug!(reason, detail, "refused a connection");
        }
    }

    pub fn reloaded(&self, outcome: &'static str) {
        self.reloads.get_or_create(&[("outcome", outcome)]).inc();
    }

    /// Once a second, so that a flood of calls is no flood of lines.
    fn may_warn(&self, kind: usize) -> bool {
        let now = clock::now().unix();
        self.warned_at[kind].swap(now, Relaxed) != now
    }
}

fn watch_what_is_held(observer: &Observer, gate: &Gate, identity: X509Source) {
    let (for_trust, for_policies, for_problem) = (gate.clone(), gate.clone(), gate.clone());
    held::trust(observer, "proxy", move || Some((for_trust.rules().trust.clone(), clock::now())));
    held::policies(observer, "proxy", move || for_policies.rules().policies.versions().collect());
    observer.gauge("proxy_connected", "1 while updates come from the agent", move || {
        for_problem.problem().is_none().into()
    });
    observer.gauge("proxy_svid_expiry_timestamp_seconds", "When its X.509-SVID runs out; 0 without one", move || {
        identity.svid().map_or(0.0, |svid| svid.expires_at() as f64)
    });
}

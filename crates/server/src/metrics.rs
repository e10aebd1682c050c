//! The server's Prometheus metrics. Every label comes from a fixed set, or from the configured edges.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicU64},
    time::Instant,
};

use bonafide_proto::denial::{self, Reason};
use bonafide_runtime::{
    grpc::Reply,
    held,
    observe::{Observer, code_name, latency_histogram},
};
use bonafide_tls::clock;
use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    gauge::Gauge,
    histogram::{Histogram, exponential_buckets},
};
use tonic::{Code, Status};

use crate::{Context, access::Listed};

/// A partner chooses its ETags, so only this many of each become a label.
const MAX_ETAGS: usize = 32;

type Level = Gauge<f64, AtomicU64>;
type Labels = Vec<(&'static str, String)>;

#[derive(Clone, PartialEq, Eq, Hash, Debug, prometheus_client::encoding::EncodeLabelSet)]
struct Call {
    service: &'static str,
    method: &'static str,
    code: &'static str,
}

#[derive(Clone)]
pub struct Metrics {
    calls: Family<Call, Counter>,
    call_seconds: Family<[(&'static str, &'static str); 1], Histogram>,
    x509_seconds: Histogram,
    jwt_seconds: Histogram,
    denials: Family<[(&'static str, &'static str); 1], Counter>,
    pub x509_issued: Counter,
    pub jwt_issued: Counter,
    pub exchanges: Family<[(&'static str, &'static str); 1], Counter>,
    pub failed_handshakes: Counter,
    pub failed_attestations: Counter,
    pub agents_ahead: Counter,
    pub turned_away: Counter,
}

impl Metrics {
    pub fn register(observer: &Observer) -> Self {
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0001, 4.0, 9));
        let finer: fn() -> Histogram = latency_histogram;
        let issuance: Family<[(&'static str, &'static str); 1], Histogram> = observer.metric(
            "server_issuance_seconds",
            "Time to answer a call for SVIDs, with its wait and the ledger's commit",
            Family::new_with_constructor(finer),
        );
        Self {
            x509_seconds: issuance.get_or_create_owned(&[("profile", "x509")]),
            jwt_seconds: issuance.get_or_create_owned(&[("profile", "jwt")]),
            denials: observer.metric("server_denials", "Calls refused for who made them, by reason", Family::default()),
            calls: observer.metric("server_calls", "Calls, by the gRPC code that they began with", Family::default()),
            call_seconds: observer.metric(
                "server_call_seconds",
                "Time to answer a call",
                Family::new_with_constructor(buckets),
            ),
            x509_issued: observer.metric("server_x509_svids_issued", "X.509-SVIDs signed", Counter::default()),
            jwt_issued: observer.metric("server_jwt_svids_issued", "JWT-SVIDs signed", Counter::default()),
            exchanges: observer.metric(
                "server_broker_exchanges",
                "Requests for a token, by outcome",
                Family::default(),
            ),
            agents_ahead: observer.metric(
                "server_agents_ahead",
                "Streams refused because the store is behind",
                Counter::default(),
            ),
            turned_away: observer.metric(
                "server_turned_away",
                "Calls and handshakes refused under overload",
                Counter::default(),
            ),
            failed_attestations: observer.metric(
                "server_failed_attestations",
                "Nodes that failed to attest",
                Counter::default(),
            ),
            failed_handshakes: observer.metric(
                "server_failed_handshakes",
                "TLS handshakes that failed",
                Counter::default(),
            ),
        }
    }

    pub fn observe_call(&self, listed: Option<Listed>, reply: Reply) -> Reply {
        let (service, method) = listed.map_or(("unknown", "unknown"), |listed| (listed.service, listed.method));
        let (calls, call_seconds, started) = (self.calls.clone(), self.call_seconds.clone(), Instant::now());
        let issuance = match method {
            "SignX509" | "BatchNewX509SVID" | "MintX509SVID" => Some(self.x509_seconds.clone()),
            "SignJwt" | "NewJWTSVID" | "MintJWTSVID" => Some(self.jwt_seconds.clone()),
            _ => None,
        };
        let denials = self.denials.clone();
        Box::pin(async move {
            let response = reply.await?;
            let code = response.headers().get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
            calls.get_or_create(&Call { service, method, code: code_name(code) }).inc();
            let seconds = started.elapsed().as_secs_f64();
            call_seconds.get_or_create(&[("method", method)]).observe(seconds);
            match (code, issuance) {
                (Code::Ok, Some(issuance)) => issuance.observe(seconds),
                (Code::PermissionDenied | Code::Unauthenticated, _) => {
                    denials.get_or_create(&[("reason", denial_label(code, response.headers()))]).inc();
                }
                _ => {}
            }
            Ok(response)
        })
    }
}

fn denial_label(code: Code, headers: &http::HeaderMap) -> &'static str {
    match Status::from_header_map(headers).as_ref().and_then(denial::reason) {
        Some(Reason::AgentExpired) => "node_expired",
        Some(Reason::AgentNotActive) => "node_not_active",
        Some(Reason::AgentNotAttested | Reason::AgentMustReattest) => "node_not_attested",
        Some(Reason::AgentBanned) => "node_banned",
        Some(Reason::Unknown) => "node_revoked",
        None if code == Code::Unauthenticated => "unauthenticated",
        None => "not_allowed",
    }
}

/// The gauges, which are read from the state when somebody asks.
pub fn register_gauges(context: &Arc<Context>, observer: &Observer) {
    type Reading = fn(&Context) -> f64;
    let readings: [(&str, &str, Reading); _] = [
        ("entries", "Registration entries", |context| context.log.state().entries.len() as f64),
        ("nodes", "Attested nodes", |context| context.log.state().nodes.listed("").count() as f64),
        ("connected_nodes", "Nodes that follow this server", |context| context.log.followers().connected() as f64),
        ("lagging_nodes", "Connected nodes that have not confirmed our bundle and revocations", |context| {
            let version = context.log.state().trust().local.version;
            context.log.followers().all_progress().iter().filter(|(_, node)| node.revision < version).count() as f64
        }),
        ("can_sign", "1 while the domain's keys can sign", |context| context.can_sign().is_ok().into()),
        ("twin", "1 while another server has this replica's ID", |context| {
            context.replicas.twin.name().is_some().into()
        }),
        ("revocation_bound_seconds", "The store's age at which nothing is signed", |context| {
            context.settings.bounds.revocation_bound.as_secs_f64()
        }),
        ("node_skew_seconds", "The largest clock skew of a node", |context| {
            context.log.followers().worst_skew_ms() as f64 / 1e3
        }),
        ("revision", "The log's revision", |context| context.log.state().revision as f64),
        ("store_age_seconds", "Since the store's last heartbeat", |context| {
            context.log.state().store_age(clock::now()).as_secs_f64()
        }),
        ("store_failing", "1 while the store takes no writes", |context| context.log.store_error().is_some().into()),
        ("journal_failing", "1 while the journal can't be written", |context| {
            context.log.journal_error().is_some().into()
        }),
        ("audit_break_timestamp_seconds", "When the audit trail was last found cut or altered", |context| {
            (context.trail.broken_at.load(std::sync::atomic::Ordering::Relaxed) / 1000) as f64
        }),
        ("backup_failing", "1 if the last scheduled backup failed", |context| {
            context.backups.scheduled.lock().1.is_some().into()
        }),
        ("last_backup_timestamp_seconds", "When the last scheduled backup was written", |context| {
            context.backups.scheduled.lock().0.unwrap_or(0) as f64
        }),
        ("replicas", "Replicas that are up, this one included", |context| {
            context.replica_statuses().iter().filter(|replica| replica.up).count() as f64
        }),
        ("bundle_sequence", "Our bundle's sequence", |context| context.log.state().bundle.sequence as f64),
        ("revocations", "Our revocations in Trust", |context| {
            context.log.state().trust().local.revocations.len() as f64
        }),
    ];
    for (name, help, read) in readings {
        let context = context.clone();
        observer.gauge(&format!("server_{name}"), help, move || read(&context));
    }
    let (for_trust, for_policies) = (context.clone(), context.clone());
    let help = "The revision that last changed the domain's bundle, revocations or edge";
    observer.gauges("server_trust_version", help, move || {
        let trust = for_trust.log.state().trust().clone();
        trust.domains().map(|(name, held)| (vec![("trust_domain", name.to_string())], held.version as f64)).collect()
    });
    held::policies(observer, "server", move || {
        for_policies.log.state().policies.values().map(|head| (head.audience.as_str(), head.active)).collect()
    });
    observer.metric("server_store_transactions", "Turns at the store, reads too", context.log.transactions());
    register_edge_gauges(context.clone(), observer);
}

fn register_edge_gauges(context: Arc<Context>, observer: &Observer) {
    let family =
        |name: &str, help| observer.metric(&format!("server_{name}"), help, Family::<Labels, Level>::default());
    let gauges = [
        family("edge_age_seconds", "Since the partner last confirmed its trust"),
        family("edge_last_poll_timestamp_seconds", "When the last poll ended"),
        family("edge_bundle_sequence", "The last good bundle's sequence"),
        family("edge_expiry_timestamp_seconds", "When the partner's trust runs out unless confirmed"),
        family("edge_skew_seconds", "How far the partner's clock is ahead of ours"),
        family("edge_bound_seconds", "The age at which the partner's trust is stale"),
        family("edge_revocations", "The partner's revocations that are held"),
    ];
    let shown_etags = Mutex::new(HashMap::<String, HashSet<String>>::new());
    let states = family("edge_state", "1 for the state that the edge is in");
    let polls = family("edge_last_poll", "1, with the last good ETag and the kind of the last poll's error");
    observer.before_scrape(move || {
        gauges.iter().chain([&states, &polls]).for_each(Family::clear);
        let mut shown_etags = shown_etags.lock();
        let mut earlier = std::mem::take(&mut *shown_etags);
        for status in context.edge_statuses("") {
            let edge = status.edge.unwrap_or_default();
            let (domain, source_revision) = (edge.trust_domain, edge.source_revision);
            let labels = |more: &[(&'static str, String)]| [&[("trust_domain", domain.clone())], more].concat();
            let values = [
                status.age_ms.map(|age| age as f64 / 1e3),
                status.last_poll_at.map(|at| at as f64),
                status.bundle.map(|bundle| bundle.sequence as f64),
                status.expires_at.map(|at| at as f64),
                status.skew_ms.map(|skew| skew as f64 / 1e3),
                status.bounds.map(|bounds| bounds.revocation_bound_ms as f64 / 1e3),
                Some(status.revocations as f64),
            ];
            for (gauge, value) in gauges.iter().zip(values) {
                value.map(|value| gauge.get_or_create(&labels(&[])).set(value));
            }
            for state in ["fresh", "stale", "expired"] {
                states.get_or_create(&labels(&[("state", state.into())])).set(f64::from(status.state == state));
            }
            // The partner chooses its ETag, so only harmless characters of it become a label.
            let etag: String =
                status.etag.chars().filter(|c| c.is_ascii_alphanumeric() || "-_/+=.".contains(*c)).collect();
            let mut shown = earlier.remove(&domain).unwrap_or_default();
            if shown.len() < MAX_ETAGS {
                shown.insert(etag.clone());
            }
            let etag = if shown.contains(&etag) { etag } else { "other".into() };
            shown_etags.insert(domain.clone(), shown);
            let error =
                context.poll_status(&domain, source_revision).error.map(|error| error.kind.into()).unwrap_or_default();
            polls.get_or_create(&labels(&[("etag", etag), ("error", error)])).set(1.0);
        }
    });
}

//! What a replica tells the others with each heartbeat. The encoding is part of the store's format.

use std::{collections::HashMap, sync::Arc, sync::atomic::Ordering, time::Duration};

use bonafide_core::{Uptime, time::millis};
use bonafide_store::Present;
use bonafide_tls::clock;
use prost::Message;

use crate::{
    Context,
    federation::{PollError, PollStatus},
    followers::Progress,
};

#[derive(Message)]
pub(super) struct Report {
    /// Tells one heartbeat from the next.
    #[prost(fixed64, tag = "1")]
    nonce: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    version: String,
    #[prost(uint64, tag = "4")]
    revision: u64,
    #[prost(uint64, tag = "5")]
    wanted: u64,
    #[prost(uint64, tag = "6")]
    pub lease_ms: u64,
    #[prost(uint64, tag = "7")]
    revocation_bound_ms: u64,
    /// The connected ones.
    #[prost(message, repeated, tag = "8")]
    nodes: Vec<NodeReport>,
    #[prost(message, repeated, tag = "9")]
    polls: Vec<PollReport>,
    /// Tells two servers with one ID apart.
    #[prost(fixed64, tag = "10")]
    pub process: u64,
}

#[derive(Message)]
struct NodeReport {
    #[prost(uint32, tag = "1")]
    number: u32,
    #[prost(uint64, tag = "2")]
    revision: u64,
    #[prost(sint64, optional, tag = "3")]
    skew_ms: Option<i64>,
    #[prost(bool, tag = "4")]
    reissuing: bool,
}

#[derive(Message)]
struct PollReport {
    #[prost(string, tag = "1")]
    domain: String,
    #[prost(uint64, tag = "2")]
    source_revision: u64,
    #[prost(int64, optional, tag = "3")]
    at: Option<i64>,
    /// Since the partner vouched for what the report's revision holds of it.
    #[prost(uint64, optional, tag = "4")]
    age_ms: Option<u64>,
    #[prost(sint64, optional, tag = "5")]
    skew_ms: Option<i64>,
    #[prost(string, optional, tag = "6")]
    error_kind: Option<String>,
    #[prost(string, tag = "7")]
    error: String,
}

impl Report {
    /// The highest revision that this replica and all of its nodes have applied.
    pub fn confirmed(&self) -> u64 {
        // One that is still reissuing will have more to report.
        self.nodes.iter().map(|node| if node.reissuing { 0 } else { node.revision }).fold(self.revision, u64::min)
    }
}

impl Context {
    pub(super) fn report(&self, lease_time: Duration) -> Report {
        // With the embedded store there is nobody to tell.
        let (following, polls) = match self.settings.store {
            Some(_) => (self.log.followers().all_progress(), self.pollers.statuses()),
            None => Default::default(),
        };
        let (state, now) = (self.log.state(), clock::uptime());
        let node = |(id, Progress { revision, skew_ms, reissuing }): (bonafide_core::SpiffeId, _)| {
            Some(NodeReport { number: state.nodes.get(id.as_str())?.number, revision, skew_ms, reissuing })
        };
        let poll = |(domain, status): (String, PollStatus)| PollReport {
            domain,
            source_revision: status.source_revision,
            at: status.at,
            age_ms: status.confirmed.map(|then| millis(now.since(then))),
            skew_ms: status.skew_ms,
            error_kind: status.error.as_ref().map(|error| error.kind.to_string()),
            error: status.error.map(|error| error.message).unwrap_or_default(),
        };
        Report {
            nonce: fastrand::u64(..),
            process: self.replicas.twin.process,
            name: self.replicas.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            revision: state.revision,
            wanted: self.replicas.wanted.load(Ordering::Relaxed),
            lease_ms: millis(lease_time),
            revocation_bound_ms: millis(self.settings.bounds.revocation_bound),
            nodes: following.into_iter().filter_map(node).collect(),
            polls: polls.into_iter().map(poll).collect(),
        }
    }

    /// The latest poll of a partner, whichever replica made it.
    pub fn poll_status(&self, domain: &str, source_revision: u64) -> PollStatus {
        let roll = self.replicas.roll();
        let others = roll.others.iter().filter_map(|other| other.polls.get(domain).cloned());
        let all = others.chain([self.pollers.status(domain)]).filter(|poll| poll.source_revision == source_revision);
        all.max_by_key(|poll| poll.at).unwrap_or_default()
    }
}

/// Another replica, as of its last heartbeat.
#[derive(Clone)]
pub struct Other {
    pub id: String,
    nonce: u64,
    pub name: String,
    pub version: String,
    /// By our own clock, and never later than it was.
    pub beaten: Uptime,
    pub revision: u64,
    pub wanted: u64,
    pub leases: Vec<String>,
    lease_time: Duration,
    revocation_bound: Duration,
    pub nodes: HashMap<u32, Progress>,
    pub polls: HashMap<String, PollStatus>,
}

impl Other {
    /// `asked` is when the roll was asked for. A heartbeat that we know already ages by our own clock, so that a step
    /// of the store's can't make it young again.
    pub fn read(present: Present, asked: Uptime, known: Option<&Arc<Self>>) -> Option<Arc<Self>> {
        let (report, beaten) = (Report::decode(&*present.report).ok()?, asked - present.age);
        if let Some(known) = known.filter(|known| known.nonce == report.nonce) {
            let with_leases = || Arc::new(Self { leases: present.leases.clone(), ..(**known).clone() });
            return Some(if known.leases == present.leases { known.clone() } else { with_leases() });
        }
        let node =
            |NodeReport { number, revision, skew_ms, reissuing }| (number, Progress { revision, skew_ms, reissuing });
        let poll = |PollReport { domain, source_revision, at, age_ms, skew_ms, error_kind, error }| {
            let confirmed = age_ms.map(|age| beaten - Duration::from_millis(age));
            let error = error_kind.map(|kind| PollError { kind: kind.into(), message: error });
            (domain, PollStatus { source_revision, at, confirmed, error, skew_ms })
        };
        Some(Arc::new(Self {
            id: present.replica,
            nonce: report.nonce,
            name: report.name,
            version: report.version,
            beaten,
            revision: report.revision,
            wanted: report.wanted,
            leases: present.leases,
            lease_time: Duration::from_millis(report.lease_ms),
            revocation_bound: Duration::from_millis(report.revocation_bound_ms),
            nodes: report.nodes.into_iter().map(node).collect(),
            polls: report.polls.into_iter().map(poll).collect(),
        }))
    }

    pub fn is_up(&self) -> bool {
        clock::uptime().since(self.beaten) < self.lease_time
    }

    /// It may only be cut off from the store, and then it signs tokens until its bound has passed.
    pub fn may_sign(&self) -> bool {
        self.is_up() || clock::uptime().since(self.beaten) < self.revocation_bound
    }
}

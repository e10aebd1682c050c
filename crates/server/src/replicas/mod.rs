//! The servers that share a store: who is there, who has which lease, and how far the others' nodes have come.
//!
//! Each replica writes a report with its heartbeat, and reads the others'. A lease only saves work from being done
//! twice. Nothing's correctness rests on one, since every write is checked under the log's lock.

mod beat;
pub(crate) mod report;
mod storage;
mod twin;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bonafide_core::{SpiffeId, Uptime, time::millis};
use bonafide_proto::v1;
use bonafide_tls::clock;
use report::Other;
pub use storage::{
    Notices, Opened, StoreUrl, check_domain, check_place, connect, embedded, name as store_name, open, own_id,
};
use tokio::sync::{Notify, watch};

use crate::{
    Context,
    followers::Progress,
    state::{Node, Standing},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lease {
    Poll,
    Prune,
    Rotate,
}

impl Lease {
    const ALL: [Self; 3] = [Self::Poll, Self::Prune, Self::Rotate];

    fn name(self) -> &'static str {
        match self {
            Self::Poll => "poll",
            Self::Prune => "prune",
            Self::Rotate => "rotate",
        }
    }
}

/// The roll, as this replica last read it.
#[derive(Default)]
struct Roll {
    leases: Vec<String>,
    leases_until: Uptime,
    others: Vec<Arc<Other>>,
}

pub struct Replicas {
    /// Outlasts a restart, so that a replica takes its own place and leases again.
    id: Arc<str>,
    /// For operators.
    name: String,
    roll: watch::Sender<Arc<Roll>>,
    /// The highest revision that somebody here waits to see confirmed.
    wanted: AtomicU64,
    /// Rung when the others should not have to wait for the next heartbeat.
    has_news: Notify,
    pub twin: twin::Twin,
}

impl Replicas {
    pub fn new(id: Arc<str>, port: u16) -> Self {
        let name = format!("{}:{port}", bonafide_runtime::host_name());
        Self {
            id,
            name,
            roll: watch::Sender::default(),
            wanted: AtomicU64::new(0),
            has_news: Notify::new(),
            twin: twin::Twin::default(),
        }
    }

    fn roll(&self) -> Arc<Roll> {
        self.roll.borrow().clone()
    }

    /// Fires whenever the leases or another replica's report may have changed.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.roll.subscribe()
    }

    pub fn report_soon(&self) {
        self.has_news.notify_one();
    }
}

/// Who has yet to apply a revision.
#[derive(Debug, Default)]
pub struct Unconfirmed {
    pub replicas: Vec<String>,
    pub nodes: Vec<SpiffeId>,
}

/// What any replica knows of a node's stream.
#[derive(Debug, Clone, Copy, Default)]
pub struct Presence {
    pub connected: bool,
    pub progress: Progress,
}

/// A replica that misses three heartbeats loses its leases, and no longer counts as up.
fn lease_time(heartbeat: Duration) -> Duration {
    (3 * heartbeat).max(Duration::from_secs(2))
}

impl Context {
    pub fn holds(&self, lease: Lease) -> bool {
        let roll = self.replicas.roll();
        clock::uptime() < roll.leases_until && roll.leases.iter().any(|held| held == lease.name())
    }

    pub async fn lease(&self, lease: Lease) {
        let mut changes = self.replicas.changes();
        while !self.holds(lease) && changes.changed().await.is_ok() {}
    }

    pub fn presence(&self, node: &Node) -> Presence {
        let followers = self.log.followers();
        let mut best = Presence { connected: followers.is_connected(&node.id), progress: followers.progress(&node.id) };
        for other in &self.replicas.roll().others {
            if let Some(progress) = other.nodes.get(&node.number) {
                best.connected |= other.is_up();
                best.progress = std::cmp::max_by_key(best.progress, *progress, |progress| progress.revision);
            }
        }
        best
    }

    /// The replicas that may still sign, and the nodes connected to any of them. Don't hold the state while asking.
    pub fn unconfirmed(&self, revision: u64) -> Unconfirmed {
        if self.replicas.wanted.fetch_max(revision, Ordering::Relaxed) < revision {
            self.replicas.report_soon();
        }
        let (roll, state) = (self.replicas.roll(), self.log.state());
        let lagging = roll.others.iter().filter(|other| other.may_sign() && other.revision < revision);
        let own_name = (state.revision < revision).then(|| self.replicas.name.clone());
        let nodes = state.nodes.listed("").filter(|node| {
            let Presence { connected, progress } = self.presence(node);
            node.standing == Standing::Active && connected && progress.revision < revision
        });
        Unconfirmed {
            replicas: lagging.map(|other| other.name.clone()).chain(own_name).collect(),
            nodes: nodes.map(|node| node.id.clone()).collect(),
        }
    }

    /// This replica first.
    pub fn replica_statuses(&self) -> Vec<v1::server_status::Replica> {
        let (roll, now) = (self.replicas.roll(), clock::now());
        let (revision, store_age) = {
            let state = self.log.state();
            (state.revision, state.store_age(now))
        };
        let own = v1::server_status::Replica {
            name: self.replicas.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            up: true,
            age_ms: millis(store_age),
            revision,
            connected_nodes: self.log.followers().connected() as u64,
            leases: if now.uptime < roll.leases_until { roll.leases.clone() } else { Vec::new() },
        };
        let others = roll.others.iter().map(|other| v1::server_status::Replica {
            name: other.name.clone(),
            version: other.version.clone(),
            up: other.is_up(),
            age_ms: millis(now.uptime.since(other.beaten)),
            revision: other.revision,
            connected_nodes: other.nodes.len() as u64,
            leases: other.leases.clone(),
        });
        [own].into_iter().chain(others).collect()
    }
}

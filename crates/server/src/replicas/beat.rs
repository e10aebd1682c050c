//! A replica's heartbeat, which vouches for its memory, renews its leases and carries its report.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bonafide_core::Uptime;
use bonafide_store::{Beat, Present, Store};
use bonafide_tls::clock;
use prost::Message;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::Status;
use tonic_health::ServingStatus;

use super::{Lease, Notices, Roll, lease_time, report::Other};
use crate::Context;

const LONGEST_RETRY: Duration = Duration::from_secs(1);
const LEAVE_PATIENCE: Duration = Duration::from_secs(1);
/// Early reports are this far apart, and further the more nodes they list.
const REPORT_SPACING: Duration = Duration::from_millis(20);
const REPORT_SPACING_PER_NODE: Duration = Duration::from_micros(20);
/// Nodes come and go all the time, and only `node list` waits to hear of it.
const COMINGS_ARE_SLOWER_BY: u32 = 10;

impl Context {
    /// Returns the highest revision that this replica and all of its nodes were reported to have applied.
    pub async fn beat(self: &Arc<Self>) -> Result<u64, Status> {
        let (context, lease_time) = (self.clone(), lease_time(self.log.state().trust().heartbeat()));
        let beat = self.log.heartbeat(move |store| {
            // Made here, so that no wait in the queue makes a partner's confirmation look younger than it is.
            let (report, began) = (context.report(lease_time), clock::uptime());
            let (replica, leases) = (context.replicas.id.clone(), Lease::ALL.map(Lease::name).into());
            store.beat(&Beat { replica, report: report.encode_to_vec(), leases, lease_time })?;
            Ok((began, report.confirmed(), store.roll()?))
        });
        let (began, confirmed, roll) = beat.await?;
        self.take_roll(roll, began, began + lease_time);
        Ok(confirmed)
    }

    /// Call it with memory caught up since the roll was read: a partner's confirmation is for what its poller held.
    fn take_roll(&self, present: Vec<Present>, asked: Uptime, leases_until: Uptime) {
        let (replicas, old) = (&self.replicas, self.replicas.roll());
        let has_free_lease = present.iter().map(|one| one.leases.len()).sum::<usize>() < Lease::ALL.len();
        let mut roll = Roll { leases_until, ..Roll::default() };
        for one in present {
            if *one.replica == *replicas.id {
                replicas.twin.look_at(&one.report);
                roll.leases = one.leases;
                continue;
            }
            let known = old.others.iter().find(|known| known.id == one.replica);
            let Some(other) = Other::read(one, asked, known) else { continue };
            if known.is_none_or(|known| known.wanted < other.wanted) {
                replicas.report_soon();
            }
            for (domain, poll) in other.polls.iter().filter(|_| known.is_none_or(|known| !Arc::ptr_eq(known, &other))) {
                let edge = self.log.state().edges.get(domain.as_str()).cloned();
                if let Some((edge, then)) =
                    edge.filter(|edge| edge.source_revision == poll.source_revision).zip(poll.confirmed)
                {
                    self.log.confirm_partner(&edge, then);
                }
            }
            roll.others.push(other);
        }
        if has_free_lease && roll.others.len() < old.others.len() {
            replicas.report_soon();
        }
        if roll.leases != old.leases && self.settings.store.is_some() {
            tracing::info!(leases = roll.leases.join(" "), "this replica's leases have changed");
        }
        replicas.roll.send_replace(Arc::new(roll));
    }

    async fn read_roll(&self) {
        let read = |store: &mut Store| Ok((clock::uptime(), store.roll()?));
        if let Ok((asked, roll)) = self.log.urgent().errand(read).await {
            self.take_roll(roll, asked, self.replicas.roll().leases_until);
        }
    }

    /// The revision that other replicas would like to see this one and its nodes confirm.
    fn awaited(&self) -> u64 {
        let (roll, own) = (self.replicas.roll(), self.replicas.wanted.load(Ordering::Relaxed));
        let trust_version = self.log.state().trust().local.version;
        let others = roll.others.iter().filter(|other| other.is_up());
        others.map(|other| other.wanted.max(own).max(trust_version)).max().unwrap_or(0)
    }

    /// Vouches for freshness for as long as the store takes writes and the keys can sign.
    pub async fn keep_beating(self: Arc<Self>, notices: Arc<Notices>) {
        let (mut trust_changes, mut store_turns) = (self.log.trust_changes(), self.log.store_turns());
        let (mut last, mut outcome, mut repeats) = (Instant::now(), Ok(0), 0);
        loop {
            let status = if self.readiness().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
            self.health.set_service_status("", status).await;
            let nodes = self.log.followers().connected().try_into().unwrap_or(u32::MAX);
            let spacing = REPORT_SPACING + REPORT_SPACING_PER_NODE * nodes;
            // While somebody waits for this replica's nodes, it reports again, ever more rarely.
            let backed_off = spacing * (1 << repeats.min(12));
            let mut early = match outcome {
                Ok(confirmed) => (confirmed < self.awaited()).then_some(backed_off),
                Err(_) => Some(backed_off.min(LONGEST_RETRY)),
            };
            repeats = if early.is_some() { repeats + 1 } else { 0 };
            loop {
                // A new edge may need a faster beat.
                let interval = self.log.state().trust().heartbeat();
                let pause = tokio::select! {
                    biased;
                    () = sleep_until(last + early.unwrap_or(interval).min(interval)) => break,
                    () = notices.disconnected.notified() => Some(spacing),
                    _ = store_turns.changed() => self.log.store_error().map(|_| spacing),
                    () = notices.roll.notified() => {
                        self.read_roll().await;
                        None
                    }
                    () = self.replicas.has_news.notified() => {
                        repeats = 0;
                        self.settings.store.as_ref().map(|_| spacing)
                    }
                    _ = trust_changes.changed() => {
                        if !self.replicas.roll().others.is_empty() {
                            self.replicas.report_soon();
                        }
                        None
                    }
                    () = self.log.followers().comings_and_goings(), if early.is_none() && !self.replicas.roll().others.is_empty() => {
                        Some(COMINGS_ARE_SLOWER_BY * spacing)
                    }
                };
                early = early.into_iter().chain(pause).min();
            }
            last = Instant::now();
            outcome = self.reconnect_and_beat().await;
        }
    }

    async fn reconnect_and_beat(self: &Arc<Self>) -> Result<u64, Status> {
        self.can_sign().map_err(Status::unavailable)?;
        // Connecting can take seconds, by which the report's ages would be too young.
        if self.log.store_error().is_some() {
            self.log.follow().await?;
        }
        self.beat().await
    }

    /// Applies the other replicas' commits as they are made. The heartbeat makes up for a notice that is lost.
    pub async fn keep_following(self: Arc<Self>, notices: Arc<Notices>) {
        loop {
            notices.log.notified().await;
            let _logged_by_the_writer = self.log.follow().await;
        }
    }

    /// Lets the others take over at once. If it fails, they do when the leases run out.
    pub async fn leave(&self) {
        let (id, log) = (self.replicas.id.clone(), self.log.urgent());
        let _ = timeout(LEAVE_PATIENCE, log.errand(move |store| store.leave(&id))).await;
    }
}

//! Which entries hold an SVID, and when each needs a new one. No I/O: the signer takes work from here.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use bonafide_client::{Lifetime, backoff};
use bonafide_core::{Entry, Now, Uptime};
use hashlink::LinkedHashMap;
use tokio::sync::Notify;

use super::Svid;
use crate::{
    attest::Fact,
    fair::{FairQueue, Owner},
    watchers::Watchers,
};

const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// For an SVID that was being signed while the key changed.
const REISSUE_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// Each has a signer of its own, so that a caller never waits behind prefetching or renewals.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Demand,
    Background,
}

pub enum Lookup<'a> {
    Ready(&'a Svid),
    /// The caller will be woken when it has come, or has failed to.
    Coming,
    Missing(&'a str),
}

pub enum Failure {
    /// The server knows the entry otherwise than we do, so an update is on its way. Callers wait a little for it.
    OutOfStep(String),
    Refused(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Idle,
    Queued(Lane),
    Signing,
}

struct Slot {
    entry: Arc<Entry>,
    svid: Option<Svid>,
    stage: Stage,
    /// Whether a caller has asked since the last signing. An open stream asks again after each one.
    asked: bool,
    failures: u32,
    problem: Option<String>,
    retry_at: Uptime,
    alarm: Option<Uptime>,
}

pub struct Slots {
    slots: HashMap<Arc<str>, Slot>,
    prefetch: usize,
    /// Entries that would be prefetched if there were room, oldest first.
    spare: LinkedHashMap<Arc<str>, Arc<Entry>>,
    alarms: BTreeSet<(Uptime, Arc<str>)>,
    /// By lane. An ID whose slot is no longer queued is skipped.
    queues: [FairQueue<Arc<str>>; 2],
    bells: [Arc<Notify>; 2],
    /// Why nothing can be signed at the moment. Callers don't wait while it is set.
    outage: Option<String>,
    watchers: Watchers,
    /// The revision since which the domain's present key has signed.
    key_since: u64,
    /// False once no SVID is left that predates it.
    may_be_reissuing: bool,
}

fn is_worth_prefetching(entry: &Entry, now: Now) -> bool {
    entry.allows_x509 && !entry.disable_prefetch && !entry.is_expired(now.unix()) && Fact::required_by(entry).is_some()
}

impl Slots {
    pub fn new(prefetch: usize, watchers: Watchers) -> Self {
        Self {
            slots: HashMap::new(),
            prefetch,
            spare: LinkedHashMap::new(),
            alarms: BTreeSet::new(),
            queues: Default::default(),
            bells: Default::default(),
            outage: None,
            watchers,
            key_since: 0,
            may_be_reissuing: false,
        }
    }

    pub fn count(&self) -> usize {
        self.slots.values().filter(|slot| slot.svid.is_some()).count()
    }

    pub fn lifetimes(&self) -> impl Iterator<Item = Lifetime> {
        self.slots.values().filter_map(|slot| Some(slot.svid.as_ref()?.lifetime))
    }

    /// Rung when a lane has work.
    pub fn bell(&self, lane: Lane) -> Arc<Notify> {
        self.bells[lane as usize].clone()
    }

    /// Makes a new entry a candidate for [`Self::prefetch`].
    pub fn offer(&mut self, entry: &Arc<Entry>, now: Now) {
        if is_worth_prefetching(entry, now) && !self.slots.contains_key(&entry.id) {
            self.spare.insert(entry.id.clone(), entry.clone());
        }
    }

    pub fn prefetch(&mut self, now: Now) {
        while self.slots.len() < self.prefetch
            && let Some((id, entry)) = self.spare.pop_front()
        {
            self.slots.insert(id.clone(), Slot::new(entry));
            self.review(&id, now);
        }
    }

    pub fn forget(&mut self, id: &Arc<str>) {
        self.spare.remove(id);
        if let Some(alarm) = self.slots.remove(id).and_then(|slot| slot.alarm) {
            self.alarms.remove(&(alarm, id.clone()));
        }
    }

    /// Notes that a caller wants `entry`'s SVID, and has one signed if there is none.
    pub fn ask(&mut self, entry: &Arc<Entry>, owner: Owner, now: Now) -> Lookup<'_> {
        let slot = self.slots.entry(entry.id.clone()).or_insert_with(|| {
            self.spare.remove(&entry.id);
            Slot::new(entry.clone())
        });
        slot.asked = true;
        if let Some(svid) = slot.svid.as_ref().filter(|svid| !svid.lifetime.is_over(now)) {
            return Lookup::Ready(svid);
        }
        let may_start = slot.stage == Stage::Idle && slot.retry_at <= now.uptime;
        if may_start || slot.stage == Stage::Queued(Lane::Background) {
            slot.stage = Stage::Queued(Lane::Demand);
            self.queues[Lane::Demand as usize].push(owner, entry.id.clone());
            self.bells[Lane::Demand as usize].notify_one();
        }
        self.outage.as_deref().or(slot.problem.as_deref()).map_or(Lookup::Coming, Lookup::Missing)
    }

    /// Up to `limit` entries to sign now. Each must come back through [`Self::settle`] or [`Self::put_back`].
    pub fn take(&mut self, lane: Lane, limit: usize) -> Vec<Arc<Entry>> {
        let queued = std::iter::from_fn(|| self.queues[lane as usize].pop()).filter_map(|id| {
            let slot = self.slots.get_mut(&id).filter(|slot| slot.stage == Stage::Queued(lane))?;
            slot.stage = Stage::Signing;
            Some(slot.entry.clone())
        });
        queued.take(limit).collect()
    }

    /// The slot that is waiting for exactly this version of the entry.
    fn signing(&mut self, entry: &Arc<Entry>) -> Option<&mut Slot> {
        self.slots.get_mut(&entry.id).filter(|slot| Arc::ptr_eq(&slot.entry, entry) && slot.stage == Stage::Signing)
    }

    pub fn put_back(&mut self, entry: &Arc<Entry>, lane: Lane) {
        if let Some(slot) = self.signing(entry) {
            slot.stage = Stage::Queued(lane);
            self.queues[lane as usize].push(Owner::AGENT, entry.id.clone());
        }
    }

    pub fn settle(&mut self, entry: &Arc<Entry>, mut outcome: Result<Svid, Failure>, now: Now) {
        if let Some(svid) = outcome.as_mut().ok().filter(|svid| svid.predates(self.key_since)) {
            svid.lifetime.hasten(REISSUE_AGAIN_AFTER, now);
            self.may_be_reissuing = true;
        }
        let Some(slot) = self.signing(entry) else { return };
        slot.stage = Stage::Idle;
        match outcome {
            Ok(svid) => *slot = Slot { svid: Some(svid), alarm: slot.alarm, ..Slot::new(entry.clone()) },
            Err(failure) => slot.fail(failure, now),
        }
        self.watchers.wake(entry);
        self.review(&entry.id, now);
    }

    pub fn set_outage(&mut self, outage: Option<String>) {
        if outage.is_some() && self.outage.is_none() && self.slots.values().any(|slot| slot.svid.is_none()) {
            self.watchers.wake_all();
        }
        self.outage = outage;
    }

    /// Withdraws the SVIDs that `is_bad` picks, and has new ones signed.
    pub fn replace_where(&mut self, is_bad: impl Fn(&Svid) -> bool, now: Now) {
        let bad =
            self.slots.values_mut().filter_map(|slot| slot.svid.take_if(|svid| is_bad(svid)).map(|_| &slot.entry));
        for entry in bad.cloned().collect::<Vec<_>>() {
            self.watchers.wake(&entry);
            self.review(&entry.id, now);
        }
    }

    pub fn key_since(&self) -> u64 {
        self.key_since
    }

    /// Has the SVIDs of an earlier key replaced, each at some moment within `spread`. They are served until then.
    pub fn reissue(&mut self, key_since: u64, spread: Duration, now: Now) {
        if std::mem::replace(&mut self.key_since, key_since) != key_since {
            let held = self.slots.values_mut().filter_map(|slot| slot.svid.as_mut());
            for svid in held.filter(|svid| svid.predates(key_since)) {
                svid.lifetime.hasten(spread.mul_f64(fastrand::f64()), now);
                self.may_be_reissuing = true;
            }
            self.review_all(now);
        }
    }

    /// Whether an SVID of an earlier key is still held, or has been withdrawn and not yet replaced.
    pub fn is_reissuing(&mut self) -> bool {
        let is_outdated =
            |slot: &Slot| slot.svid.as_ref().map_or(slot.stage != Stage::Idle, |svid| svid.predates(self.key_since));
        self.may_be_reissuing = self.may_be_reissuing && self.slots.values().any(is_outdated);
        self.may_be_reissuing
    }

    /// Looks at every slot afresh, and tries again at once where signing had failed.
    pub fn review_all(&mut self, now: Now) {
        self.slots.values_mut().for_each(|slot| slot.retry_at = now.uptime);
        for id in self.slots.keys().cloned().collect::<Vec<_>>() {
            self.review(&id, now);
        }
    }

    /// Does what has fallen due, and says how long it is until something else does.
    pub fn tick(&mut self, now: Now) -> Option<Duration> {
        while let Some((_, id)) = self.alarms.first().filter(|(alarm, _)| *alarm <= now.uptime).cloned() {
            self.review(&id, now);
        }
        self.prefetch(now);
        self.alarms.first().map(|(alarm, _)| alarm.since(now.uptime))
    }

    /// Withdraws, renews or gives up one slot's SVID as the time demands, and sets its next alarm.
    fn review(&mut self, id: &Arc<str>, now: Now) {
        let has_room = self.slots.len() <= self.prefetch;
        let Some(slot) = self.slots.get_mut(id) else { return };
        if let Some(alarm) = slot.alarm.take() {
            self.alarms.remove(&(alarm, id.clone()));
        }
        if slot.svid.take_if(|svid| svid.lifetime.is_over(now)).is_some() {
            self.watchers.wake(&slot.entry);
        }
        let lifetime = slot.svid.as_ref().map(|svid| svid.lifetime);
        let until_signing =
            lifetime.map_or(Duration::ZERO, |one| one.until_due(now)).max(slot.retry_at.since(now.uptime));
        if slot.stage == Stage::Idle && until_signing.is_zero() {
            if !slot.asked && (!has_room || !is_worth_prefetching(&slot.entry, now)) {
                let entry = slot.entry.clone();
                self.forget(id);
                return self.offer(&entry, now);
            }
            slot.stage = Stage::Queued(Lane::Background);
            self.queues[Lane::Background as usize].push(Owner::AGENT, id.clone());
            self.bells[Lane::Background as usize].notify_one();
        }
        let waits = [lifetime.map(|one| one.until_over(now)), (slot.stage == Stage::Idle).then_some(until_signing)];
        slot.alarm = waits.into_iter().flatten().min().map(|wait| now.uptime + wait);
        self.alarms.extend(slot.alarm.map(|alarm| (alarm, id.clone())));
    }
}

impl Slot {
    fn new(entry: Arc<Entry>) -> Self {
        let retry_at = Uptime::default();
        Self { entry, svid: None, stage: Stage::Idle, asked: false, failures: 0, problem: None, retry_at, alarm: None }
    }

    fn fail(&mut self, failure: Failure, now: Now) {
        const OUT_OF_STEP_TRIES: u32 = 4;
        let problem = match failure {
            Failure::OutOfStep(_) if self.failures < OUT_OF_STEP_TRIES => None,
            Failure::OutOfStep(reason) | Failure::Refused(reason) => Some(reason),
        };
        if let Some(reason) = problem.as_deref().filter(|_| problem != self.problem) {
            tracing::warn!(id = %self.entry.spiffe_id, reason, "can't get an X.509-SVID");
        }
        self.problem = problem;
        self.retry_at = now.uptime + backoff(self.failures, LONGEST_RETRY);
        self.failures = self.failures.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use bonafide_client::Lifetime;

    use super::*;
    use crate::entries::tests::entry;

    const CALLER: Owner = Owner { uid: 1, pid: 1 };

    fn at(seconds: i64) -> Now {
        Now { unix_millis: seconds * 1000, uptime: Uptime::from_millis(seconds * 1000) }
    }

    /// Signs all that a lane has queued for 90 seconds, and names it.
    fn sign(slots: &mut Slots, lane: Lane, now: Now) -> Vec<String> {
        let mut batch = slots.take(lane, usize::MAX);
        batch.sort_by_key(|entry| entry.id.clone());
        for entry in &batch {
            let (lifetime, serial) = (Lifetime::new(now.unix(), now.unix() + 90, now), "1".parse().unwrap());
            let svid = Svid { chain: "c".into(), key: "k".into(), id: entry.spiffe_id.clone(), serial, lifetime };
            slots.settle(entry, Ok(svid), now);
        }
        batch.iter().map(|entry| entry.id.to_string()).collect()
    }

    fn offered(prefetch: usize, entries: &[Arc<Entry>]) -> Slots {
        let mut slots = Slots::new(prefetch, Watchers::default());
        entries.iter().for_each(|entry| slots.offer(entry, at(0)));
        slots.prefetch(at(0));
        slots
    }

    #[test]
    fn prefetching_is_bounded_and_what_callers_use_is_kept_beyond_the_bound() {
        let unwanted = [entry("pod", &["other:a"]), Entry { disable_prefetch: true, ..entry("no", &["unix:uid:1"]) }];
        let wanted = ["a", "b", "c"].map(|id| entry(id, &["unix:uid:1"]));
        let entries: Vec<_> = unwanted.into_iter().chain(wanted).map(Arc::new).collect();
        let mut slots = offered(1, &entries);
        assert_eq!(sign(&mut slots, Lane::Background, at(0)), ["a"]);

        entries[3..].iter().for_each(|entry| assert!(matches!(slots.ask(entry, CALLER, at(1)), Lookup::Coming)));
        assert_eq!(sign(&mut slots, Lane::Demand, at(1)), ["b", "c"]);
        entries[3..].iter().for_each(|entry| assert!(matches!(slots.ask(entry, CALLER, at(1)), Lookup::Ready(_))));
        slots.tick(at(31));
        assert_eq!(sign(&mut slots, Lane::Background, at(31)), ["b", "c"]);
        slots.tick(at(61));
        assert_eq!(sign(&mut slots, Lane::Background, at(61)).len(), 1);
    }

    #[test]
    fn an_outage_keeps_an_svid_exactly_until_it_expires() {
        let entries = [Arc::new(entry("a", &["unix:uid:1"]))];
        let mut slots = offered(1, &entries);
        sign(&mut slots, Lane::Background, at(0));
        slots.set_outage(Some("down".into()));
        assert_eq!(slots.tick(at(89)), Some(Duration::from_secs(1)));
        assert!(matches!(slots.ask(&entries[0], CALLER, at(89)), Lookup::Ready(_)));
        assert!(matches!(slots.ask(&entries[0], CALLER, at(90)), Lookup::Missing("down")));
        assert_eq!(sign(&mut slots, Lane::Demand, at(91)), ["a"]);
    }

    #[test]
    fn an_answer_for_an_earlier_version_of_an_entry_is_dropped() {
        let (old, new) = (Arc::new(entry("a", &["unix:uid:1"])), Arc::new(entry("a", &["unix:uid:2"])));
        let mut slots = offered(1, std::slice::from_ref(&old));
        slots.take(Lane::Background, 1);
        slots.forget(&old.id);
        slots.ask(&new, CALLER, at(0));
        slots.take(Lane::Demand, 1);
        slots.settle(&old, Err(Failure::Refused("old".into())), at(0));
        assert!(matches!(slots.ask(&new, CALLER, at(0)), Lookup::Coming));
    }
}

//! Who goes first when there is more work than time.
//!
//! The runtime runs whatever is ready in the order that it came, so ten thousand handshakes would stand in front of a
//! revocation. Here work waits outside the runtime instead, and only a few pieces of it are ever in the runtime's queue.
//! With capacity to spare, no one waits.

use std::{
    pin::pin,
    sync::atomic::{AtomicU64, Ordering},
    task::Poll,
    time::Duration,
};

use tokio::{runtime::Handle, sync::Semaphore, task::yield_now, time::timeout};

use crate::access::{self, Listed};

/// For each worker thread, the pieces of work that may be in the runtime's queue.
const TURNS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    Renewal,
    Handshake,
    /// A call on a connection that has proved nothing, so that strangers crowd out only each other.
    Stranger,
    Routine,
}

impl Class {
    /// `None` for what never waits: revocations, the streams that carry them, and seeing what is going on.
    pub fn of(call: Listed, is_stranger: bool) -> Option<Self> {
        match (call.service, call.method) {
            _ if is_stranger => Some(Self::Stranger),
            (access::REVOKER | access::HEALTH, _)
            // It waits for reports, which need turns themselves.
            | (access::MIGRATIONS, "ChangeMigration")
            | (access::NODE, "Follow")
            | (access::AGENT, "BanAgent" | "DeleteAgent")
            | (access::BROKER, "DeleteBrokerRule")
            | (access::ROLES, "WithdrawRole")
            | (access::ADMIN, "GetStatus") => None,
            (access::NODE, "SignX509" | "Renew")
            | (access::SVID, "BatchNewX509SVID")
            | (access::AGENT, "RenewAgent") => Some(Self::Renewal),
            _ => Some(Self::Routine),
        }
    }

    /// Its share of the turns for new work.
    fn weight(self) -> usize {
        match self {
            Self::Renewal => 8,
            Self::Handshake | Self::Routine => 2,
            Self::Stranger => 1,
        }
    }

    /// Under the five seconds after which an agent gives up, or work would be done for callers that have gone.
    fn longest_wait(self) -> Duration {
        match self {
            Self::Renewal | Self::Stranger => Duration::from_secs(3),
            Self::Handshake => Duration::from_secs(2),
            Self::Routine => Duration::from_secs(1),
        }
    }
}

pub struct Turns {
    turns: Semaphore,
    /// By class. New work passes its door before it joins the line for a turn, so work that has begun comes first.
    doors: [Semaphore; 4],
    /// How often the runtime's workers had gone to sleep, as of the last turn.
    sleeps: AtomicU64,
}

impl Turns {
    pub fn new(workers: usize) -> Self {
        let classes = [Class::Renewal, Class::Handshake, Class::Stranger, Class::Routine];
        Self {
            turns: Semaphore::new(TURNS * workers),
            doors: classes.map(|one| Semaphore::new(one.weight() * workers)),
            sleeps: AtomicU64::new(0),
        }
    }

    /// Whether a worker has run out of work since the last turn.
    fn has_been_idle(&self) -> bool {
        let metrics = Handle::current().metrics();
        let sleeps = (0..metrics.num_workers()).map(|worker| metrics.worker_park_count(worker)).sum();
        self.sleeps.swap(sleeps, Ordering::Relaxed) != sleeps
    }

    /// `None` if `work` could not begin in time. While it waits for a peer or the store, it holds no turn.
    pub async fn run<T>(&self, class: Class, work: impl Future<Output = T>) -> Option<T> {
        let mut door = Some(timeout(class.longest_wait(), self.doors[class as usize].acquire()).await.ok()?);
        let mut work = pin!(work);
        loop {
            let turn = self.turns.acquire().await;
            // Goes behind what needs no turn, and lets the runtime look for more of that. On a quiet server this would
            // only wake another thread.
            if !self.has_been_idle() {
                yield_now().await;
            }
            if let Poll::Ready(done) = futures_util::poll!(work.as_mut()) {
                return Some(done);
            }
            drop((turn, door.take()));
            futures_util::pending!();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_crowd_of_handshakes_holds_up_neither_a_renewal_nor_what_takes_no_turn() {
        let (turns, done) = (Arc::new(Turns::new(1)), Arc::new(parking_lot::Mutex::new(Vec::new())));
        let start = |class: Option<Class>| {
            let (turns, done) = (turns.clone(), done.clone());
            tokio::spawn(async move {
                let work = async { done.lock().push(class) };
                match class {
                    Some(class) => turns.run(class, work).await.unwrap(),
                    None => work.await,
                }
            })
        };
        let crowd = std::iter::repeat_n(Some(Class::Handshake), 1000);
        join_all(crowd.chain([Some(Class::Renewal), None]).map(start)).await;
        let place = |class| done.lock().iter().position(|one| *one == class).unwrap();
        assert!(place(None) < 50 && place(Some(Class::Renewal)) < 50);
        assert_eq!(done.lock().len(), 1002);
    }

    #[tokio::test]
    async fn work_that_waits_for_its_peer_holds_no_turn() {
        let (turns, barrier) = (Arc::new(Turns::new(1)), Arc::new(tokio::sync::Barrier::new(100)));
        let start = |_| {
            let (turns, barrier) = (turns.clone(), barrier.clone());
            tokio::spawn(async move { turns.run(Class::Handshake, barrier.wait()).await })
        };
        let all = timeout(Duration::from_secs(30), join_all((0..100).map(start))).await.unwrap();
        assert!(all.into_iter().all(|passed| passed.unwrap().is_some()));
    }

    #[tokio::test]
    async fn each_class_waits_its_own_time_for_a_turn() {
        let (turns, began) = (Turns::new(1), std::time::Instant::now());
        let crowd: Vec<_> =
            turns.doors.iter().map(|door| door.try_acquire_many(door.available_permits() as u32)).collect();
        let routine = async {
            assert_eq!(turns.run(Class::Routine, async {}).await, None);
            assert!(began.elapsed() >= Duration::from_secs(1));
            drop(crowd);
        };
        let others = [Class::Handshake, Class::Renewal, Class::Stranger];
        let ((), served) = tokio::join!(biased; routine, join_all(others.map(|class| turns.run(class, async {}))));
        assert_eq!(served, [Some(()); 3]);
        assert_eq!(others.map(|class| class.longest_wait().as_secs()), [2, 3, 3]);
    }
}

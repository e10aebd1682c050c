//! A semaphore whose waiters take fair turns.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tonic::Status;

use super::{FairQueue, Held, Limits, Owner, Quota};

const WAITING: Limits = Limits { per_process: 4096, total: 32_768 };

pub struct Turns {
    line: Arc<Mutex<Line>>,
    places: Arc<Quota>,
}

struct Line {
    free: usize,
    /// A waiter that gave up keeps its place until it is reached, so giving up is no way around the quota.
    waiting: FairQueue<(oneshot::Sender<Turn>, Held)>,
}

/// Passes to the next in line when it is dropped.
pub struct Turn(Option<Arc<Mutex<Line>>>);

impl Turns {
    pub fn new(at_once: usize) -> Self {
        let line = Arc::new(Mutex::new(Line { free: at_once, waiting: FairQueue::default() }));
        Self { line, places: Quota::new("calls that wait for their turn", WAITING) }
    }

    pub async fn take(&self, owner: Owner) -> Result<Turn, Status> {
        let called = {
            let mut line = self.line.lock();
            if line.free > 0 {
                line.free -= 1;
                return Ok(Turn(Some(self.line.clone())));
            }
            let (call, called) = oneshot::channel();
            line.waiting.push(owner, (call, self.places.take(owner)?));
            called
        };
        called.await.map_err(|_| Status::unavailable("the agent is stopping"))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(shared) = self.0.take() else { return };
        let mut line = shared.lock();
        while let Some((call, _place)) = line.waiting.pop() {
            match call.send(Self(Some(shared.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
        line.free += 1;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_process_has_4096_places_in_the_line_and_all_have_32768() {
        let turns = Turns::new(0);
        let waiting = |uid| (0..).take_while(|_| turns.take(Owner { uid, pid: 1 }).now_or_never().is_none()).count();
        let counts: Vec<_> = (0..20).map(waiting).collect();
        assert_eq!((counts[0], counts[19], counts.iter().sum::<usize>()), (4096, 0, 32_768));
    }

    #[test]
    fn a_quiet_caller_overtakes_a_backlog_and_no_turn_is_lost() {
        let (turns, noisy, quiet) = (Turns::new(1), Owner { uid: 1, pid: 1 }, Owner { uid: 1, pid: 2 });
        let held = turns.take(noisy).now_or_never().unwrap().unwrap();
        let mut waiters: Vec<_> = [noisy, noisy, noisy, quiet].map(|owner| Box::pin(turns.take(owner))).into();
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        drop(waiters.remove(0));
        drop(held);
        assert!((&mut waiters[0]).now_or_never().is_none());
        assert!((&mut waiters[2]).now_or_never().is_some());
        drop(waiters);
        assert_eq!(turns.line.lock().free, 1);
    }
}

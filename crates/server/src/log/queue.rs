//! What waits for the writer, in two lanes that take turns.

use std::collections::VecDeque;

use bonafide_store::{LedgerRow, Store, StoreError};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use tonic::Status;

use super::Write;

/// Past this many waiting jobs in a lane, callers are told to come back.
const MAX_QUEUED: usize = 16_384;
const MAX_JOBS_PER_COMMIT: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Renewals, revocations, and keeping up with the store.
    Urgent,
    Routine,
}

pub type Waiter = oneshot::Sender<Result<(), Status>>;

pub struct Job {
    pub task: Task,
    pub done: Waiter,
}

pub struct WriteTask {
    pub actor: std::sync::Arc<str>,
    pub alone: bool,
    /// Says whether to keep what it did.
    pub make: Box<dyn FnOnce(&mut Write<'_>) -> bool + Send>,
}

pub type Errand = Box<dyn FnOnce(&mut Store) -> Result<(), StoreError> + Send>;

/// The writer catches up after each of them, so an empty `Issued` asks for just that.
pub enum Task {
    Write(WriteTask),
    Issued(Vec<LedgerRow>),
    KeepJournal(std::path::PathBuf, Option<super::journal::Found>),
    /// Something beside the log. If it `confirms`, its success proves that the store takes writes.
    Errand {
        confirms: bool,
        run: Errand,
    },
}

fn is_alone(job: &Job) -> bool {
    matches!(job.task, Task::Write(WriteTask { alone: true, .. }))
}

#[derive(Default)]
struct Lanes {
    jobs: [VecDeque<Job>; 2],
    /// The routine lane was passed over last time, and goes first now.
    routine_is_owed: bool,
    is_closed: bool,
}

impl Lanes {
    fn next_batch(&mut self) -> Vec<Job> {
        let [urgent, routine] = &mut self.jobs;
        let (routine_before, mut batch) = (routine.len(), Vec::new());
        for lane in if self.routine_is_owed { [&mut *routine, urgent] } else { [urgent, &mut *routine] } {
            if batch.is_empty()
                && let Some(alone) = lane.pop_front_if(|job| is_alone(job))
            {
                batch.push(alone);
                break;
            }
            let room = MAX_JOBS_PER_COMMIT - batch.len();
            batch.extend(std::iter::from_fn(|| lane.pop_front_if(|job| !is_alone(job))).take(room));
        }
        self.routine_is_owed = routine_before > 0 && routine.len() == routine_before;
        batch
    }
}

#[derive(Default)]
pub struct Queue {
    lanes: Mutex<Lanes>,
    filled: Condvar,
}

impl Queue {
    pub fn push(&self, lane: Lane, job: Job) -> Result<(), Status> {
        let mut lanes = self.lanes.lock();
        let jobs = &mut lanes.jobs[lane as usize];
        if jobs.len() >= MAX_QUEUED {
            return Err(Status::unavailable("the server has too many writes waiting; try again"));
        }
        jobs.push_back(job);
        drop(lanes);
        self.filled.notify_one();
        Ok(())
    }

    /// The jobs that share the next commit. It blocks, and returns `None` once the queue is closed and empty.
    pub fn next_batch(&self) -> Option<Vec<Job>> {
        let mut lanes = self.lanes.lock();
        self.filled.wait_while(&mut lanes, |lanes| !lanes.is_closed && lanes.jobs.iter().all(VecDeque::is_empty));
        Some(lanes.next_batch()).filter(|batch| !batch.is_empty())
    }

    pub fn take_all(&self) -> impl Iterator<Item = Job> + use<> {
        std::mem::take(&mut self.lanes.lock().jobs).into_iter().flatten()
    }

    pub fn close(&self) {
        self.lanes.lock().is_closed = true;
        self.filled.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(queue: &Queue, lane: Lane, actor: &str, alone: bool) -> Result<(), Status> {
        let task = Task::Write(WriteTask { actor: actor.into(), alone, make: Box::new(|_| true) });
        queue.push(lane, Job { task, done: oneshot::channel().0 })
    }

    fn next_actors(queue: &Queue) -> Vec<String> {
        let actor = |job: Job| if let Task::Write(write) = job.task { write.actor.to_string() } else { String::new() };
        queue.next_batch().unwrap().into_iter().map(actor).collect()
    }

    #[test]
    fn a_revocation_passes_a_full_routine_lane_which_still_gets_its_turn() {
        let queue = Queue::default();
        (0..MAX_QUEUED).for_each(|_| push(&queue, Lane::Routine, "apply", true).unwrap());
        assert_eq!(push(&queue, Lane::Routine, "apply", true).unwrap_err().code(), tonic::Code::Unavailable);
        for (actor, alone) in [("revoke", true), ("renew", false), ("renew", false)] {
            push(&queue, Lane::Urgent, actor, alone).unwrap();
        }
        let batches: Vec<_> = (0..4).map(|_| next_actors(&queue).join(" ")).collect();
        assert_eq!(batches, ["revoke", "apply", "renew renew", "apply"]);
    }

    #[test]
    fn both_lanes_share_a_commit_up_to_a_write_that_goes_alone() {
        let queue = Queue::default();
        for (lane, actor) in [(Lane::Routine, "create"), (Lane::Routine, "apply"), (Lane::Urgent, "renew")] {
            push(&queue, lane, actor, actor == "apply").unwrap();
        }
        assert_eq!([next_actors(&queue).join(" "), next_actors(&queue).join(" ")], ["renew create", "apply"]);
    }

    #[test]
    fn each_lane_holds_16384_jobs() {
        let queue = Queue::default();
        for lane in [Lane::Urgent, Lane::Routine] {
            assert_eq!((0..16_385).filter(|_| push(&queue, lane, "", false).is_ok()).count(), 16_384);
        }
    }
}

//! Caps on how many of something one process, and one user, may hold.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tonic::Status;

use super::Owner;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub per_process: usize,
    pub total: usize,
}

pub struct Quota {
    /// A plural, for the refusal.
    what: &'static str,
    limits: Limits,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    total: usize,
    users: HashMap<u32, usize>,
    processes: HashMap<Owner, usize>,
}

/// Units that go back when this is dropped.
pub struct Held {
    quota: Arc<Quota>,
    owner: Owner,
    units: usize,
}

impl Quota {
    pub fn new(what: &'static str, limits: Limits) -> Arc<Self> {
        Arc::new(Self { what, limits, counts: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, owner: Owner) -> Result<Held, Status> {
        self.take_many(owner, 1)
    }

    pub fn take_many(self: &Arc<Self>, owner: Owner, units: usize) -> Result<Held, Status> {
        let mut counts = self.counts.lock();
        let of_user = counts.users.get(&owner.uid).copied().unwrap_or(0);
        let of_process = counts.processes.get(&owner).copied().unwrap_or(0);
        // Whoever holds much must leave some: a process gets at most 4/5 of what others left, and a user 8/9.
        let before_last = units.saturating_sub(1);
        let free = (self.limits.total - counts.total).saturating_sub(before_last);
        let (process, user) = (of_process + before_last, of_user + before_last);
        if process >= self.limits.per_process || free <= process / 4 || free <= user / 8 {
            let what = self.what;
            return Err(Status::resource_exhausted(format!(
                "too many {what}: this process has {of_process} and its user {of_user}"
            )));
        }
        counts.total += units;
        counts.users.insert(owner.uid, of_user + units);
        counts.processes.insert(owner, of_process + units);
        Ok(Held { quota: self.clone(), owner, units })
    }

    pub fn in_use(&self) -> usize {
        self.counts.lock().total
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut counts = self.quota.counts.lock();
        counts.total -= self.units;
        count_down(&mut counts.users, self.owner.uid, self.units);
        count_down(&mut counts.processes, self.owner, self.units);
    }
}

fn count_down<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: K, units: usize) {
    match counts.get_mut(&key) {
        Some(count) if *count > units => *count -= units,
        _ => drop(counts.remove(&key)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_or_a_user_that_takes_all_it_can_leaves_room_for_others() {
        let quota = Quota::new("things", Limits { per_process: 500, total: 900 });
        let take_all = |uid, pid| std::iter::from_fn(|| quota.take(Owner { uid, pid }).ok()).collect::<Vec<_>>();
        let first = take_all(1, 1);
        assert_eq!(first.len(), 500);
        let forks: Vec<_> = (2..50).flat_map(|pid| take_all(1, pid)).collect();
        assert_eq!(first.len() + forks.len(), 800);
        assert_eq!(take_all(2, 50).len(), 80);
        drop((first, forks));
        assert_eq!((quota.in_use(), quota.counts.lock().processes.len()), (0, 0));
    }
}

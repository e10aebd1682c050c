//! Which store this is, and the jumps that its revision has made.
//!
//! The revision jumps at each start, since the store may be a copy that was put back, or a standby that lagged. A
//! revocation would otherwise miss the credentials that were stamped with the lost revisions, and whoever holds one of
//! those could not tell that it is lost. For the same reason it jumps with the first write on a new connection.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{Log, SERVER_ACTOR, Write};

const REVISIONS_PER_MILLISECOND: u64 = 1000;
/// For a recovery on a machine whose clock is behind: more revisions than a store can have lost.
const LEAST_RECOVERY_JUMP: u64 = 1 << 30;
const MAX_REMEMBERED: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// Random, and the same in every backup and journal of the store.
    pub id: String,
    /// A restore has filled the store, but has not yet brought it up to date.
    pub is_unfinished: bool,
    jumps: Vec<Jump>,
}

/// Revisions that were left out. Whoever holds one has seen changes that this store lacks.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Jump {
    over: Range<u64>,
    /// The loss is known, and the journal or an operator has answered for it.
    is_recovery: bool,
}

fn by_time(write: &Write<'_>) -> u64 {
    u64::try_from(write.now.unix_millis).unwrap_or(0).saturating_mul(REVISIONS_PER_MILLISECOND)
}

impl Lineage {
    pub fn has_left_out(&self, revision: u64) -> bool {
        self.jumps.iter().any(|jump| jump.over.contains(&revision))
    }

    /// How many of these revisions were not left out.
    pub fn changes(&self, within: Range<u64>) -> u64 {
        let overlap = |jump: &Jump| jump.over.end.min(within.end).saturating_sub(jump.over.start.max(within.start));
        within.end.saturating_sub(within.start).saturating_sub(self.jumps.iter().map(overlap).sum())
    }

    pub fn unfinished() -> Self {
        Self { is_unfinished: true, ..Self::default() }
    }

    fn jump(mut self, write: &mut Write<'_>, jump: Jump) {
        write.revision = jump.over.end;
        self.jumps.drain(..self.jumps.len().saturating_sub(MAX_REMEMBERED - 1));
        self.jumps.push(jump);
        write.put(Self { is_unfinished: false, ..self });
    }

    /// Gives the write a revision above any that the lost store can have reached, of which `known` is the last that
    /// has been brought back.
    pub fn recover(self, write: &mut Write<'_>, known: u64) {
        let next = write.revision.max(known + 1);
        let end = Some(by_time(write)).filter(|by_time| *by_time > next).unwrap_or(next + LEAST_RECOVERY_JUMP);
        self.jump(write, Jump { over: known + 1..end, is_recovery: true });
    }
}

pub(super) fn skip_ahead(write: &mut Write<'_>) -> Result<(), Status> {
    let (lineage, over) = (write.get::<Lineage>("").unwrap_or_default(), write.revision..by_time(write));
    if lineage.id.is_empty() {
        write.put(Lineage { id: hex::encode(crate::random::<16>()?), ..Lineage::default() });
    } else if write.meta().is_ok() && !over.is_empty() {
        (*lineage).clone().jump(write, Jump { over, is_recovery: false });
    }
    Ok(())
}

impl Log {
    /// Moves the revision above any that an earlier run can have reached.
    pub async fn skip_ahead(&self) -> Result<(), Status> {
        self.write(SERVER_ACTOR, skip_ahead).await
    }

    /// Whether an agent that has applied `revision` knows of changes that this store has lost unnoticed.
    pub async fn is_behind(&self, revision: u64) -> Result<bool, Status> {
        let has_reached = self.finds(|state| state.revision >= revision).await?;
        let is_lost = |jump: &Jump| !jump.is_recovery && jump.over.contains(&revision);
        Ok(!has_reached || self.state().lineage.jumps.iter().any(is_lost))
    }
}

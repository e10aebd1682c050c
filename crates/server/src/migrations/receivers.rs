//! Each receiver's latest report. It holds all that the receiver has ever counted, so any replica may store it.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc};

use bonafide_core::{
    Entry, SpiffeId,
    migration::{Path, Report, Row, Stage},
    time::millis,
};
use bonafide_proto::{convert::Invalid, v1};
use bonafide_tls::clock;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{Operation, accounts::Accounts, unretired};
use crate::{
    Context,
    log::{SERVER_ACTOR, Write},
    state::{Node, State, Stored},
};

/// For one migration.
const MAX_PER_NODE: usize = 1024;
/// In a sum. Further ones are counted together.
const MAX_SUMMED_USERS: usize = 1000;
/// A stopped receiver is listed this long, which outlasts any repeat of its last report. Then only its counts stay.
const LISTED_FOR_MS: i64 = 10 * 60 * 1000;
const MAX_REASON_BYTES: usize = 1024;
pub(super) const OTHERS: &str = "others";
/// The record that holds the counts of receivers that are no longer listed.
const SUM: &str = "sum";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Course {
    #[default]
    Running,
    Stopped,
    WrittenOff {
        actor: Arc<str>,
        reason: String,
    },
    Summed,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Uses {
    pub calls: u64,
    pub last_at_ms: i64,
}

impl Uses {
    pub fn add(&mut self, more: Self) {
        self.calls = self.calls.saturating_add(more.calls);
        self.last_at_ms = self.last_at_ms.max(more.last_at_ms);
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub rows: Vec<Row>,
    pub users: BTreeMap<String, Uses>,
}

impl Counts {
    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut rows, mut users) = (BTreeMap::<(&str, Path), Row>::new(), BTreeMap::<String, Uses>::new());
        for counts in all {
            for row in &counts.rows {
                let empty = || Row { allowed: 0, denied: 0, revoked: 0, ..row.clone() };
                let sum = rows.entry((&row.group, row.path)).or_insert_with(empty);
                sum.allowed = sum.allowed.saturating_add(row.allowed);
                sum.denied = sum.denied.saturating_add(row.denied);
                sum.revoked = sum.revoked.saturating_add(row.revoked);
            }
            for (name, uses) in &counts.users {
                let named = users.len() - usize::from(users.contains_key(OTHERS));
                let has_room = named < MAX_SUMMED_USERS || users.contains_key(name);
                users.entry(if has_room { name.clone() } else { OTHERS.into() }).or_default().add(*uses);
            }
        }
        Self { rows: rows.into_values().collect(), users }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReceiverRecord {
    migration: String,
    /// Its node's number, a dash, and what the receiver calls itself.
    pub(super) name: String,
    pub(super) node: String,
    /// Empty for the agent's own doors.
    pub(super) workload: String,
    pub(super) course: Course,
    sequence: u64,
    pub(super) version: u64,
    pub(super) probe: [String; 2],
    pub(super) reported_at_ms: i64,
    pub(super) counts: Counts,
    /// What those take of the room that its node's receivers share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shared_bytes: Option<NonZeroUsize>,
}

impl ReceiverRecord {
    pub fn place(&self) -> Arc<str> {
        format!("{}/{}", self.migration, self.name).into()
    }

    /// Whether only its counts need stay.
    fn is_due(&self, now_ms: i64) -> bool {
        self.course == Course::Stopped && self.reported_at_ms < now_ms - LISTED_FOR_MS
    }

    /// Written-off ones stay for good. If they took up room, a node's new receivers would in the end go unseen.
    fn takes_room(&self, now_ms: i64) -> bool {
        !self.is_due(now_ms) && !matches!(self.course, Course::WrittenOff { .. })
    }

    /// For a node whose agent has never reported.
    pub(super) fn in_place_of(migration: &str, node: &Node) -> Self {
        let (name, node) = (format!("{}-agent", node.number), node.id.to_string());
        Self { migration: migration.into(), name, node, ..Self::default() }
    }
}

/// Replaces receivers' records by their share of the sum.
pub(super) fn sum_up(write: &mut Write<'_>, migration: &str, receivers: &[Arc<ReceiverRecord>]) {
    let empty = ReceiverRecord { migration: migration.into(), name: SUM.into(), ..ReceiverRecord::default() };
    let earlier = write.get::<ReceiverRecord>(&empty.place());
    let counts = Counts::sum(receivers.iter().chain(&earlier).map(|receiver| &receiver.counts));
    let record = write.get::<super::MigrationRecord>(migration);
    let counts = counts.with_few_rows_beside(record.as_ref().map_or(&[][..], |record| &record.migration.groups[..]));
    receivers.iter().for_each(|receiver| write.delete::<ReceiverRecord>(&receiver.key()));
    write.put(ReceiverRecord { course: Course::Summed, counts, ..empty });
}

/// Stores it with as many names as there is room for. The keys of its node's receivers begin with `of_node`.
fn put_fitted(write: &mut Write<'_>, of_node: &str, mut record: ReceiverRecord) {
    let (counts, shared_bytes) = std::mem::take(&mut record.counts).fitted(|| {
        let beside = write.under::<ReceiverRecord>(of_node, |state| &state.migrations.receivers);
        let others = beside.iter().filter(|one| one.name != record.name);
        others.filter_map(|one| one.shared_bytes).map(NonZeroUsize::get).sum()
    });
    write.put(ReceiverRecord { counts, shared_bytes: NonZeroUsize::new(shared_bytes), ..record });
}

/// Whether the node has an entry of this workload, or of any for its agent, that serves the audience.
fn serves(state: &State, node: &Node, workload: &str, audience: &String) -> bool {
    let id = workload.parse::<SpiffeId>();
    let gives = |entry: &Entry| id.as_ref().map_or(workload.is_empty(), |id| entry.could_give(id));
    state.entries_of(node, clock::now().unix()).iter().any(|entry| entry.serves.contains(audience) && gives(entry))
}

impl Context {
    /// Stores a report in one write, which wakes no agent.
    pub async fn take_report(&self, node: &Node, message: v1::CountsReport) -> Result<(), Status> {
        let (workload, report) = (message.workload.clone(), Report::try_from(message)?);
        self.log.finds(|state| state.revision >= report.version).await?;
        let (migration, now) = (report.migration.clone(), clock::now().unix_millis);
        let name = format!("{}-{:016x}", node.number, report.receiver);
        let fresh = ReceiverRecord { name, workload, ..ReceiverRecord::in_place_of(&migration, node) };
        let mut due = Vec::new();
        {
            let state = self.log.state();
            let Ok(record) = unretired(&state, &migration) else { return Ok(()) };
            if report.version > record.migration.version {
                return Err(Invalid::new("report", "it is of a version that the migration does not have").into());
            }
            if !state.migrations.receivers.contains_key(&fresh.place()) {
                if !serves(&state, node, &fresh.workload, &record.audience) {
                    let refusal = Status::failed_precondition("the receiver does not serve the migration's audience");
                    return if report.is_last { Ok(()) } else { Err(refusal) };
                }
                let all = format!("{migration}/");
                due.extend(state.migrations.receivers_under(&all).filter(|one| one.is_due(now)).map(|one| one.place()));
            }
        }
        let of_node = format!("{migration}/{}-", node.number);
        let write = self.log.write(SERVER_ACTOR, move |write| {
            let record = write.get::<super::MigrationRecord>(&migration);
            let held = write.get::<ReceiverRecord>(&fresh.place());
            if record.is_none_or(|record| record.migration.stage == Stage::Retired)
                || held.as_ref().is_some_and(|held| held.sequence >= report.sequence)
            {
                return Ok(());
            }
            let beside = || write.under::<ReceiverRecord>(&of_node, |state| &state.migrations.receivers);
            if held.is_none() && beside().iter().filter(|one| one.takes_room(now)).count() >= MAX_PER_NODE {
                return Err(Status::resource_exhausted(format!("a node has up to {MAX_PER_NODE} receivers")));
            }
            let due: Vec<_> =
                due.iter().filter_map(|key| write.get::<ReceiverRecord>(key)).filter(|one| one.is_due(now)).collect();
            if !due.is_empty() {
                sum_up(write, &migration, &due);
            }
            let Report { sequence, version, rows, users, probe, is_last, .. } = report;
            // The time on its way makes a use seem later than it was, which errs on the safe side.
            let at = write.now.unix_millis;
            let users = users.into_iter().map(|user| {
                (user.name, Uses { calls: user.calls, last_at_ms: at.saturating_sub_unsigned(millis(user.age)) })
            });
            let latest = ReceiverRecord {
                workload: held.map_or(fresh.workload, |held| held.workload.clone()),
                course: if is_last { Course::Stopped } else { Course::Running },
                sequence,
                version,
                probe,
                reported_at_ms: at,
                counts: Counts { rows, users: users.collect() },
                ..fresh
            };
            put_fitted(write, &of_node, latest);
            Ok(())
        });
        write.await
    }
}

impl Operation<'_> {
    /// Gives up on what a receiver has not reported. One that reports again is counted again.
    pub async fn write_off(&self, receiver: String, reason: String) -> Result<(), Status> {
        if reason.trim().is_empty() || reason.len() > MAX_REASON_BYTES {
            return Err(Invalid::new("reason", format!("it is 1 to {MAX_REASON_BYTES} bytes long")).into());
        }
        let name = self.name.clone();
        let write = self.context.log.write_alone(self.actor.clone(), move |write, state| {
            let record = unretired(state, &name)?;
            let accounts = Accounts::of(state, &record, write.now);
            let found = accounts.running().find(|one| one.name == receiver).ok_or_else(|| {
                Status::not_found(format!("{name} waits for no receiver {receiver:.64}; see `migration status`"))
            })?;
            let course = Course::WrittenOff { actor: write.actor.clone(), reason };
            write.put_audited("migration.write_off", found.place(), ReceiverRecord { course, ..(**found).clone() });
            Ok(())
        });
        write.await
    }
}

#[cfg(test)]
mod tests {
    use bonafide_store::Store;

    use super::*;
    use crate::log::Log;

    #[tokio::test]
    async fn a_nodes_receivers_share_their_room_within_one_commit_too_and_with_no_other_node() {
        let directory = tempfile::tempdir().unwrap();
        let state = State::new("a.test".parse().unwrap(), Default::default());
        let log = Log::open(Store::open(&directory.path().join("store")).unwrap(), state).unwrap();
        let put = |write: &mut Write<'_>, name: &str| {
            let users = (0..3).map(|user| (user.to_string().repeat(400 << 10), Uses { calls: 1, last_at_ms: user }));
            let counts = Counts { rows: Vec::new(), users: users.collect() };
            let record = ReceiverRecord { migration: "m".into(), name: name.into(), counts, ..Default::default() };
            put_fitted(write, &format!("m/{}", &name[..2]), record);
        };
        let all = log.write("test", move |write| {
            ["1-a", "1-b", "1-a", "2-a"].into_iter().for_each(|name| put(write, name));
            Ok(())
        });
        all.await.unwrap();
        let named: Vec<_> = log.state().migrations.receivers.values().map(|one| one.counts.users.len()).collect();
        assert_eq!(named, [3, 2, 3]);
    }

    #[test]
    fn writing_a_receiver_off_makes_room_for_another_and_silence_does_not() {
        let takes_room = |course, now_ms| ReceiverRecord { course, ..ReceiverRecord::default() }.takes_room(now_ms);
        assert!(takes_room(Course::Running, 2 * LISTED_FOR_MS) && takes_room(Course::Stopped, LISTED_FOR_MS));
        assert!(!takes_room(Course::Stopped, LISTED_FOR_MS + 1));
        assert!(!takes_room(Course::WrittenOff { actor: "admin".into(), reason: "crashed".into() }, 0));
    }
}

//! What all of a migration's receivers add up to, and what that leaves in the way of its next step.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use bonafide_core::{
    Now, Target,
    migration::{Migration, Stage},
    time::millis,
};
use bonafide_proto::v1::{self, migration_status};
use bonafide_runtime::config::Span;

use super::{
    Drill, MigrationRecord, ReceiverRecord, Retirement,
    receivers::{Counts, Course},
    some_of,
};
use crate::state::{Standing, State};

pub(super) struct Accounts<'a> {
    record: &'a MigrationRecord,
    /// Among them, one that has never reported for each agent that should have.
    pub receivers: Vec<Arc<ReceiverRecord>>,
    now_ms: i64,
}

/// Those that have reported, without the cost of looking for those that have not.
pub(super) fn reported(state: &State, name: &str) -> Vec<Arc<ReceiverRecord>> {
    state.migrations.receivers_under(&format!("{name}/")).cloned().collect()
}

impl<'a> Accounts<'a> {
    pub fn of(state: &State, record: &'a MigrationRecord, now: Now) -> Self {
        let mut receivers = reported(state, record.name());
        if record.migration.stage != Stage::Retired {
            let agents = receivers.iter().filter(|one| one.workload.is_empty());
            let known: HashSet<_> = agents.map(|one| one.node.clone()).collect();
            let serving = state.entries.serving(&record.audience);
            let serving = serving.filter(|entry| state.is_issuable(entry, now.unix()));
            let nodes: BTreeSet<_> = serving.flat_map(|entry| state.nodes_under(entry)).collect();
            let unknown = nodes.into_iter().filter(|id| !known.contains(id.as_str()));
            // SPIRE's agents have no node key, and serve no receiver of ours.
            let missing = unknown.filter_map(|id| state.nodes.get(id.as_str())).filter(|node| {
                node.standing == Standing::Active
                    && node.key.is_some()
                    && !state.revocations.blocks(&Target::Node(node.number))
            });
            receivers.extend(missing.map(|node| Arc::new(ReceiverRecord::in_place_of(record.name(), node))));
        }
        Self { record, receivers, now_ms: now.unix_millis }
    }

    /// Those that may have decided calls since their last report.
    pub fn running(&self) -> impl Iterator<Item = &Arc<ReceiverRecord>> {
        self.receivers.iter().filter(|one| one.course == Course::Running)
    }

    fn is_silent(&self, receiver: &ReceiverRecord) -> bool {
        let patience = 3 * self.record.migration.report_every + Duration::from_secs(2);
        receiver.reported_at_ms.saturating_add_unsigned(millis(patience)) < self.now_ms
    }

    /// Who has not reported on `version`; or, without one, who is overdue.
    pub fn unaccounted(&self, version: Option<u64>) -> Option<String> {
        let lags = |one: &ReceiverRecord| version.map_or_else(|| self.is_silent(one), |version| one.version < version);
        let names: Vec<_> = self.running().filter(|one| lags(one)).map(|one| one.name.clone()).collect();
        (!names.is_empty()).then(|| {
            let advice = "Wait for each, or `migration write-off` one that crashed: it restarts under a new name";
            format!("these receivers are not accounted for: {}. {advice}", some_of(&names))
        })
    }

    /// Who showed the secret last, and when.
    pub fn last_use(&self) -> Option<(&str, i64)> {
        let users = self.receivers.iter().flat_map(|one| &one.counts.users);
        users.map(|(name, uses)| (name.as_str(), uses.last_at_ms)).max_by_key(|(_, at)| *at)
    }

    pub fn quiet_since_ms(&self) -> i64 {
        self.last_use().map_or(i64::MIN, |(_, at)| at).max(self.record.stage_since_ms)
    }

    /// How much of `period` is left, if it began at `since_ms`.
    fn left(&self, period: Duration, since_ms: i64) -> Option<Span> {
        let left = since_ms.saturating_add_unsigned(millis(period)).saturating_sub(self.now_ms);
        (left > 0).then(|| Span(Duration::from_secs(left.unsigned_abs().div_ceil(1000))))
    }

    pub fn recent_use(&self, period: Duration) -> Option<String> {
        let (user, at) = self.last_use()?;
        let left = self.left(period, at)?;
        Some(format!("{user} still uses the secret: it must go unused for {}, of which {left} are left", Span(period)))
    }

    pub fn obstacles_to_retirement(&self, version: Option<u64>) -> Vec<String> {
        let MigrationRecord { migration, quiet_period, drill, stage_since_ms, .. } = self.record;
        let early = || Some(format!("the quiet period has {} left", self.left(*quiet_period, *stage_since_ms)?));
        let quiet = match migration.stage {
            Stage::Retired => return Vec::new(),
            Stage::SvidOnly => self.recent_use(*quiet_period).or_else(early),
            stage => Some(format!("the stage is {stage}, and the quiet period runs in svid-only")),
        };
        let undrilled = drill.is_none().then(|| "no revocation drill has passed; run `migration drill`".into());
        [quiet, self.unaccounted(version), undrilled].into_iter().flatten().collect()
    }

    fn describe(&self, receiver: &ReceiverRecord) -> Option<migration_status::Receiver> {
        let (state, note) = match &receiver.course {
            Course::Running if receiver.reported_at_ms == 0 => ("missing", String::new()),
            Course::Running if self.is_silent(receiver) => ("silent", String::new()),
            Course::Running => ("reporting", String::new()),
            Course::Stopped => ("stopped", String::new()),
            Course::WrittenOff { actor, reason } => ("written-off", format!("{actor}: {reason}")),
            Course::Summed => return None,
        };
        Some(migration_status::Receiver {
            name: receiver.name.clone(),
            node: receiver.node.clone(),
            workload: receiver.workload.clone(),
            state: state.into(),
            reported_at: receiver.reported_at_ms / 1000,
            note,
        })
    }
}

pub fn summary(record: &MigrationRecord) -> v1::MigrationStatus {
    let drill = |Drill { at, receivers, millis }| migration_status::Drill { at, receivers, millis };
    let retirement = |Retirement { at, actor, quiet_since, accounted_for, written_off }| migration_status::Retirement {
        at,
        actor: actor.to_string(),
        quiet_since,
        accounted_for,
        written_off,
    };
    v1::MigrationStatus {
        migration: Some((&Migration { probe: None, ..record.migration.clone() }).into()),
        audience: record.audience.clone(),
        principal: record.principal.to_string(),
        attributes: record.attributes.clone(),
        quiet_period_ms: millis(record.quiet_period),
        stage_since: record.stage_since_ms / 1000,
        salt: record.remnant.as_ref().map(|remnant| remnant.salt.to_vec()).unwrap_or_default(),
        rounds: record.remnant.as_ref().map_or(0, |remnant| remnant.rounds),
        drill: record.drill.map(drill),
        retirement: record.retirement.clone().map(retirement),
        ..v1::MigrationStatus::default()
    }
}

pub fn status(state: &State, record: &MigrationRecord, now: Now) -> v1::MigrationStatus {
    let accounts = Accounts::of(state, record, now);
    let Counts { rows, users } = Counts::sum(accounts.receivers.iter().map(|receiver| &receiver.counts));
    let mut users: Vec<_> = users.into_iter().collect();
    users.sort_by_key(|(_, uses)| std::cmp::Reverse(uses.last_at_ms));
    let users = users.into_iter();
    v1::MigrationStatus {
        counts: rows.into_iter().map(Into::into).collect(),
        users: users
            .map(|(name, uses)| migration_status::User { name, calls: uses.calls, last_at: uses.last_at_ms / 1000 })
            .collect(),
        receivers: accounts.receivers.iter().filter_map(|receiver| accounts.describe(receiver)).collect(),
        obstacles: accounts.obstacles_to_retirement(None),
        ..summary(record)
    }
}

//! Moving an audience's callers from a static secret to SVIDs: its stages, its receivers' counts, and its gates.

mod accounts;
mod changes;
mod drill;
mod gates;
mod receivers;
mod room;

use std::{sync::Arc, time::Duration};

pub use accounts::{status, summary};
use bonafide_core::{
    Attributes, SpiffeId,
    migration::{Migration, Stage},
    verify::{Secret, SecretHash},
};
pub use changes::{create, note_revoked};
pub use receivers::ReceiverRecord;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    Context,
    log::{Actor, Write},
    state::State,
};

/// It is never deleted, so that a retired one's evidence stays and its name is not given again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MigrationRecord {
    /// Without its secret.
    pub migration: Migration,
    pub audience: String,
    pub principal: SpiffeId,
    pub attributes: Attributes,
    /// Left out of the audit trail.
    remnant: Option<Remnant>,
    created_revision: u64,
    quiet_period: Duration,
    stage_since_ms: i64,
    /// The last drill, if it passed.
    drill: Option<Drill>,
    retirement: Option<Retirement>,
}

/// A record of its own, so that it is written once and never reaches the audit trail.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSecret {
    pub migration: String,
    pub hash: SecretHash,
}

/// The part of a secret's hash by which it is known if somebody registers it again.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Remnant {
    salt: [u8; 16],
    rounds: u32,
    digest: Vec<u8>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Drill {
    at: i64,
    receivers: u64,
    millis: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Retirement {
    at: i64,
    actor: Arc<str>,
    quiet_since: i64,
    accounted_for: u64,
    written_off: u64,
}

impl MigrationRecord {
    pub fn name(&self) -> &str {
        &self.migration.name
    }

    pub fn secret(&self, hash: &SecretHash) -> Secret {
        let Self { audience, principal, attributes, created_revision: revision, .. } = self.clone();
        Secret { hash: hash.clone(), audience, principal, attributes, revision }
    }

    fn enter(&mut self, stage: Stage, write: &Write<'_>) {
        (self.migration.stage, self.stage_since_ms) = (stage, write.now.unix_millis);
    }

    /// Stores it as a new version, which receivers answer with a report.
    fn save(mut self, write: &mut Write<'_>, action: Option<&'static str>) -> Arc<Self> {
        self.migration.version = write.revision;
        if let Some(action) = action {
            let migration = Migration { probe: None, ..self.migration.clone() };
            let audited = Self { migration, remnant: None, ..self.clone() };
            write.audit(action, self.name(), serde_json::to_vec(&audited).unwrap_or_default());
        }
        write.put(self)
    }
}

pub fn find<'a>(state: &'a State, name: &str) -> Result<&'a Arc<MigrationRecord>, Status> {
    state.migrations.records.get(name).ok_or_else(|| Status::not_found(format!("there is no migration {name:.64}")))
}

/// One that can still be changed.
fn unretired(state: &State, name: &str) -> Result<MigrationRecord, Status> {
    let record = find(state, name)?;
    if record.migration.stage == Stage::Retired {
        return Err(Status::failed_precondition(format!("{name} is retired, and a retired secret never returns")));
    }
    Ok((**record).clone())
}

/// One request of an operator.
pub struct Operation<'a> {
    pub context: &'a Context,
    pub actor: Actor,
    pub name: String,
    /// For each wait for receivers.
    pub timeout: Duration,
}

impl Operation<'_> {
    /// Without an `action`, it leaves no audit record.
    async fn change(
        &self,
        action: Option<&'static str>,
        edit: impl FnOnce(&mut MigrationRecord, &mut Write<'_>, &State) -> Result<(), Status> + Send + 'static,
    ) -> Result<Arc<MigrationRecord>, Status> {
        let name = self.name.clone();
        let write = self.context.log.write_alone(self.actor.clone(), move |write, state| {
            let mut record = unretired(state, &name)?;
            edit(&mut record, write, state)?;
            Ok(record.save(write, action))
        });
        write.await
    }

    /// Waits until `lagging` names no receiver, and gives those that it still names when the time is up.
    async fn wait_for(&self, lagging: impl Fn(&State) -> Vec<String>) -> Vec<String> {
        /// Each receiver's report is a change, and looking after each would take quadratic time.
        const PAUSE: Duration = Duration::from_millis(10);
        let (log, deadline) = (&self.context.log, tokio::time::Instant::now() + self.timeout);
        let mut changes = log.changes();
        loop {
            let left = lagging(&log.state());
            if left.is_empty() || tokio::time::Instant::now() >= deadline {
                return left;
            }
            let _late = tokio::time::timeout_at(deadline, changes.changed()).await;
            tokio::time::sleep(PAUSE).await;
        }
    }
}

/// The first few of many names.
fn some_of(names: &[String]) -> String {
    crate::wording::some_of(names, 5)
}

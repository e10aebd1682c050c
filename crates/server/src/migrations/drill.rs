//! Proving that every receiver stops a revoked caller, by its SVID and by its secret, without touching a real one.

use std::{num::NonZeroU32, time::Instant};

use bonafide_core::{
    Attributes, SpiffeId, Target,
    migration::{DRILL_AUDIENCE, Probe},
    time::millis,
    verify::{Secret, SecretHash},
};
use bonafide_tls::clock;
use tonic::Status;

use super::{
    Drill, MigrationRecord, Operation, ReceiverRecord,
    accounts::{Accounts, reported},
    receivers::Course,
    some_of, unretired,
};
use crate::revoke;

fn is_running(record: &MigrationRecord, id: &SpiffeId) -> Result<(), Status> {
    let is_ours = record.migration.probe.as_ref().is_some_and(|probe| probe.secret.principal == *id);
    if is_ours { Ok(()) } else { Err(Status::aborted("another drill has begun meanwhile")) }
}

impl Operation<'_> {
    /// A drill that fails, or is cut short, undoes an earlier one's pass.
    pub async fn drill(&self) -> Result<(), Status> {
        let context = self.context;
        let record = unretired(&context.log.state(), &self.name)?;
        let accounts = Accounts::of(&context.log.state(), &record, clock::now());
        if let Some(obstacle) = accounts.unaccounted(None) {
            return Err(Status::failed_precondition(obstacle));
        }
        let receivers: Vec<_> = accounts.running().map(|one| one.name.clone()).collect();
        if receivers.is_empty() {
            return Err(Status::failed_precondition(format!("no receiver serves {}", record.audience)));
        }

        let (id, token) = context.drill_token().await?;
        let (hash, principal) = (SecretHash::of(id.as_str().as_bytes(), crate::random()?, NonZeroU32::MIN), id.clone());
        let armed = self.change(None, move |record, write, _| {
            let (audience, attributes) = (DRILL_AUDIENCE.into(), Attributes::new());
            let secret = Secret { hash, audience, principal, attributes, revision: write.revision };
            (record.migration.probe, record.drill) = (Some(Probe { token, secret }), None);
            Ok(())
        });
        let outcome = self.revoke_probe(&*armed.await?, &id, &receivers).await;

        let passed = outcome.as_ref().ok().copied();
        let action = if passed.is_some() { "migration.drill" } else { "migration.drill_failed" };
        let ended = self.change(Some(action), move |record, _, _| {
            is_running(record, &id)?;
            (record.migration.probe, record.drill) = (None, passed);
            Ok(())
        });
        ended.await.and(outcome).map(drop)
    }

    async fn revoke_probe(
        &self,
        armed: &MigrationRecord,
        id: &SpiffeId,
        receivers: &[String],
    ) -> Result<Drill, Status> {
        self.expect(receivers, armed.migration.version, "accepted").await?;
        let (started, id) = (Instant::now(), id.clone());
        let revoked = self.change(None, move |record, write, state| {
            is_running(record, &id)?;
            revoke::add(write, state, vec![(Target::Id(id.clone()), id.to_string())], "drill", false).map(drop)
        });
        let version = revoked.await?.migration.version;
        self.expect(receivers, version, "revoked").await?;
        Ok(Drill { at: clock::now().unix(), receivers: receivers.len() as u64, millis: millis(started.elapsed()) })
    }

    /// Waits for each receiver to say `verdict` of both of the probe's credentials. `receivers` is sorted.
    async fn expect(&self, receivers: &[String], version: u64, verdict: &str) -> Result<(), Status> {
        let dissent = |one: &ReceiverRecord| match &one.probe {
            _ if receivers.binary_search(&one.name).is_err() => None,
            _ if one.course != Course::Running => Some(format!("{} (stopped)", one.name)),
            _ if one.version < version => Some(format!("{} (no answer)", one.name)),
            [token, secret] if token == verdict && secret == verdict => None,
            [token, secret] => Some(format!("{} (SVID: {token}, secret: {secret})", one.name)),
        };
        let failed = self.wait_for(|state| reported(state, &self.name).iter().filter_map(|one| dissent(one)).collect());
        let failed = failed.await;
        if failed.is_empty() {
            return Ok(());
        }
        let why = format!("the drill failed: its credentials should have been {verdict} by {}", some_of(&failed));
        Err(Status::failed_precondition(why))
    }
}

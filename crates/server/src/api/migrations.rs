//! `bonafide.v1.Migrations`.

use std::{ops::Bound, time::Duration};

use bonafide_proto::{
    convert::{Invalid, parse},
    v1::{self, change_migration_request::Change, migrations_server::Migrations},
};
use bonafide_tls::clock;
use prost::Message;
use tonic::Request;

use super::{Api, Reply, reply, search::Search};
use crate::{
    access::Caller,
    migrations::{self, Operation},
};

/// A drill waits twice, within the life of its token.
const LONGEST_WAIT: Duration = Duration::from_mins(2);

impl Api {
    fn migration_status(&self, name: &str, warning: Option<String>) -> Reply<v1::MigrationStatus> {
        let state = self.log.state();
        let status = migrations::status(&state, migrations::find(&state, name)?, clock::now());
        reply(v1::MigrationStatus { warnings: Vec::from_iter(warning), ..status })
    }
}

#[tonic::async_trait]
impl Migrations for Api {
    async fn create_migration(&self, request: Request<v1::CreateMigrationRequest>) -> Reply<v1::MigrationStatus> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let (name, audience) = (request.name.clone(), request.audience.clone());
        self.log.write_alone(actor, |write, state| migrations::create(write, state, request)).await?;
        let is_served = self.log.state().entries.serving(&audience).next().is_some();
        self.migration_status(&name, (!is_served).then(|| format!("no entry serves {audience} yet")))
    }

    async fn change_migration(&self, request: Request<v1::ChangeMigrationRequest>) -> Reply<v1::MigrationStatus> {
        let (actor, v1::ChangeMigrationRequest { name, timeout_ms, change }) =
            (Caller::of(&request)?.admin()?, request.into_inner());
        self.log.catch_up().await?;
        let timeout = Duration::from_millis(timeout_ms).min(LONGEST_WAIT);
        let (operation, mut warning) = (Operation { context: self, actor, name, timeout }, None);
        match change.ok_or_else(|| Invalid::new("request", "it has no change"))? {
            Change::Advance(to) => operation.advance(parse("stage", &to.stage)?, to.force).await?,
            Change::Group(group) => operation.set_group(group.name, &group.members).await?,
            Change::Canary(canary) => operation.set_canary(canary.group, canary.percent).await?,
            Change::Rollback(group) => warning = operation.rollback(group).await?,
            Change::Resume(group) => operation.resume(group).await?,
            Change::WriteOff(lost) => operation.write_off(lost.receiver, lost.reason).await?,
            Change::Drill(_) => operation.drill().await?,
            Change::Retire(_) => operation.retire().await?,
        }
        self.migration_status(&operation.name, warning)
    }

    async fn get_migration(&self, request: Request<v1::GetMigrationRequest>) -> Reply<v1::MigrationStatus> {
        let name = &request.get_ref().name;
        self.log.finds(|state| migrations::find(state, name).is_ok()).await?;
        self.migration_status(name, None)
    }

    async fn list_migrations(&self, request: Request<v1::ListMigrationsRequest>) -> Reply<v1::ListMigrationsResponse> {
        let state = self.log.state();
        let rest = (Bound::Excluded(request.get_ref().page_token.as_str()), Bound::Unbounded);
        let all = state.migrations.records.range::<str, _>(rest).map(|(name, one)| (name, migrations::summary(one)));
        let (found, next_page_token) = Search::new(request.get_ref().browse.as_ref())?.page(
            all,
            |one, text| text.add([&**one.0, one.1.audience.as_str(), one.1.principal.as_str()]),
            |one| one.1.encoded_len(),
            |one| one.0.to_string(),
        );
        reply(v1::ListMigrationsResponse { migrations: found.into_iter().map(|one| one.1).collect(), next_page_token })
    }
}

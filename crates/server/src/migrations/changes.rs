//! Creating a migration, and the changes that wait for nobody.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use bonafide_core::{
    IdPrefix, SpiffeId, Target, attributes,
    entry::check_audience,
    migration::{Form, Group, Migration, Stage},
    verify::SecretHash,
};
use bonafide_policy::headers::is_reserved;
use bonafide_proto::{
    convert::{
        Invalid,
        migration::{REMNANT_BYTES, percent},
        parse, parse_all,
    },
    v1,
};
use tonic::Status;

use super::{MigrationRecord, Operation, Remnant, StoredSecret};
use crate::{log::Write, state::State};

const MAX_MIGRATIONS: usize = 10_000;
/// Not yet retired. A receiver compares a request with each of them.
const MAX_PER_AUDIENCE: usize = 64;
const MAX_GROUPS: usize = 100;
/// Of all a migration's members together.
const MAX_MEMBER_BYTES: usize = 64 << 10;
/// Of all migrations together, since one node may need them all in one message.
const MAX_ALL_MEMBER_BYTES: usize = 16 << 20;
const QUIET_PERIODS: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(366 * 24);

fn check_name(what: &str, name: &str) -> Result<(), Invalid> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && name.len() <= 64 && name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(Invalid::new(what, "it is a letter or digit, and up to 63 more of those, dots, dashes or underscores"))
}

fn check_form(form: &Form) -> Result<(), Invalid> {
    const TAKEN: [&str; 8] = [
        "connection",
        "content-length",
        "content-type",
        "cookie",
        "host",
        "proxy-authorization",
        "te",
        "transfer-encoding",
    ];
    if is_reserved(form.header()) || TAKEN.contains(&form.header()) {
        return Err(Invalid::new("form", format!("the header {} has another job", form.header())));
    }
    Ok(())
}

fn principal(state: &State, name: &str, given: &str) -> Result<SpiffeId, Status> {
    let default = format!("spiffe://{}/legacy/{name}", state.domain);
    let id: SpiffeId = parse("principal", if given.is_empty() { &default } else { given })?;
    if !id.is_in(&state.domain) || id.path().is_empty() || id.is_reserved() {
        return Err(Invalid::new("principal", format!("it is a workload's ID in {}", state.domain)).into());
    }
    let mut templates = state.entries.templates();
    if state.entries.naming(&id, None).next().is_some() || templates.any(|template| template.could_give(&id)) {
        let why = format!("an entry has the ID {id}; a secret needs its own, so that it can be revoked alone");
        return Err(Status::already_exists(why));
    }
    if state.revocations.blocks(&Target::Id(id.clone())) {
        return Err(Status::failed_precondition(format!("{id} is revoked; lift that, or choose another principal")));
    }
    Ok(id)
}

/// Refuses a secret that `other` has ended, or already takes in this form.
fn check_is_new(other: &MigrationRecord, form: &Form, remnants: &BTreeMap<String, Vec<u8>>) -> Result<(), Status> {
    let (Some(remnant), name) = (&other.remnant, other.name()) else { return Ok(()) };
    let end = match other.migration.stage {
        Stage::Retired => Some("retired"),
        _ => other.migration.is_revoked.then_some("revoked"),
    };
    let is_same = remnants.get(name).map(|offered| *offered == remnant.digest);
    match (is_same, end) {
        (None, Some(_)) => Err(Status::aborted(format!("the secret was not compared with that of {name}; try again"))),
        (Some(true), Some(end)) => {
            Err(Status::failed_precondition(format!("that is the secret of {name}, and a {end} secret never returns")))
        }
        (Some(true), None) if other.migration.form == *form => {
            Err(Status::already_exists(format!("{name} already has that secret, in the same form")))
        }
        _ => Ok(()),
    }
}

pub fn create(write: &mut Write<'_>, state: &State, request: v1::CreateMigrationRequest) -> Result<(), Status> {
    let v1::CreateMigrationRequest {
        name,
        audience,
        form,
        hash,
        principal: given,
        attributes,
        quiet_period_ms,
        remnants,
    } = request;
    check_name("name", &name)?;
    check_audience(&audience).map_err(|error| Status::invalid_argument(error.0))?;
    attributes::check(&attributes).map_err(|error| Invalid::new("attributes", error))?;
    let (form, hash): (Form, SecretHash) = (parse("form", &form)?, hash.unwrap_or_default().try_into()?);
    check_form(&form)?;
    let quiet_period = Duration::from_millis(quiet_period_ms);
    if !QUIET_PERIODS.contains(&quiet_period) {
        return Err(Invalid::new("quiet period", "it is from a second to a year").into());
    }
    let all = &state.migrations;
    if all.records.contains_key(name.as_str()) {
        return Err(Status::already_exists(format!("there is or was a migration {name}, and no name is used twice")));
    }
    let siblings = all.of_audience(&audience).filter(|other| other.migration.stage != Stage::Retired);
    if all.records.len() >= MAX_MIGRATIONS || siblings.count() >= MAX_PER_AUDIENCE {
        let limits =
            format!("a domain has up to {MAX_MIGRATIONS} migrations, and an audience {MAX_PER_AUDIENCE} at a time");
        return Err(Status::resource_exhausted(limits));
    }
    let principal = principal(state, &name, &given)?;
    all.of_audience(&audience).try_for_each(|other| check_is_new(other, &form, &remnants))?;
    let remnant = Remnant { salt: hash.salt, rounds: hash.rounds.get(), digest: hash.digest[..REMNANT_BYTES].to_vec() };
    write.put(StoredSecret { migration: name.clone(), hash });
    let migration = Migration {
        name,
        version: 0,
        stage: Stage::Observe,
        form,
        groups: Vec::new(),
        is_revoked: false,
        report_every: (quiet_period / 4).min(Duration::from_secs(30)),
        secret: None,
        probe: None,
    };
    let record = MigrationRecord {
        migration,
        audience,
        principal,
        attributes,
        remnant: Some(remnant),
        created_revision: write.revision,
        quiet_period,
        stage_since_ms: write.now.unix_millis,
        drill: None,
        retirement: None,
    };
    record.save(write, Some("migration.create"));
    Ok(())
}

/// Makes the revocation of a secret's principal last as long as the secret.
pub fn note_revoked(write: &mut Write<'_>, state: &State, target: &Target) {
    let Target::Id(id) = target else { return };
    for record in state.migrations.of_principal(id) {
        if record.migration.stage != Stage::Retired && !record.migration.is_revoked {
            let mut record = (**record).clone();
            record.migration.is_revoked = true;
            record.save(write, Some("migration.revoke"));
        }
    }
}

/// The group of this name, or all for the empty name.
pub(super) fn groups<'a>(migration: &'a mut Migration, name: &str) -> Result<Vec<&'a mut Group>, Status> {
    let found: Vec<_> = migration.groups.iter_mut().filter(|group| name.is_empty() || group.name == name).collect();
    if found.is_empty() && !name.is_empty() {
        return Err(Status::not_found(format!("{} has no group {name:.64}", migration.name)));
    }
    Ok(found)
}

fn member_bytes(groups: &[Group]) -> usize {
    groups.iter().flat_map(|group| &group.members).map(|member| member.as_id().as_str().len()).sum()
}

/// `of_others` is what the members of all other migrations take.
fn check_groups(groups: &[Group], of_others: usize) -> Result<(), Status> {
    let (mut seen, bytes) = (HashSet::new(), member_bytes(groups));
    for member in groups.iter().flat_map(|group| &group.members) {
        if !seen.insert(member) {
            return Err(Invalid::new("member", format!("{member} is listed twice, here or in another group")).into());
        }
    }
    if groups.len() > MAX_GROUPS || bytes > MAX_MEMBER_BYTES {
        return Err(Status::resource_exhausted(format!(
            "a migration has up to {MAX_GROUPS} groups, and 64 KiB of members"
        )));
    }
    if of_others + bytes > MAX_ALL_MEMBER_BYTES {
        return Err(Status::resource_exhausted("all migrations together have up to 16 MiB of members"));
    }
    Ok(())
}

impl Operation<'_> {
    /// Without members, it removes the group.
    pub async fn set_group(&self, name: String, members: &[String]) -> Result<(), Status> {
        check_name("group", &name)?;
        let members: Vec<IdPrefix> = parse_all("member", members)?;
        let change = self.change(Some("migration.group"), move |record, _, state| {
            let migration = &mut record.migration;
            let of_others = state.migrations.member_bytes - member_bytes(&migration.groups);
            if members.is_empty() {
                groups(migration, &name)?;
                migration.groups.retain(|group| group.name != name);
            } else if let Some(group) = migration.groups.iter_mut().find(|group| group.name == name) {
                group.members = members;
            } else {
                let percent = if migration.stage == Stage::SvidOnly { 100 } else { 0 };
                migration.groups.push(Group { name, members, percent, is_rolled_back: false });
            }
            check_groups(&migration.groups, of_others)
        });
        change.await.map(drop)
    }

    pub async fn set_canary(&self, name: String, share: u32) -> Result<(), Status> {
        let share = percent(share)?;
        let change = self.change(Some("migration.canary"), move |record, _, _| {
            let stage = record.migration.stage;
            if stage != Stage::Dual {
                let advice = if stage == Stage::Observe { "advance to it first" } else { "`rollback` returns to it" };
                return Err(Status::failed_precondition(format!("a canary runs in the stage dual; {advice}")));
            }
            if record.migration.groups.is_empty() {
                return Err(Status::failed_precondition("a canary moves groups; name one with `migration group`"));
            }
            for group in groups(&mut record.migration, &name)? {
                group.percent = share;
            }
            Ok(())
        });
        change.await.map(drop)
    }

    pub async fn resume(&self, name: String) -> Result<(), Status> {
        let change = self.change(Some("migration.resume"), move |record, _, _| {
            let mut any = false;
            for group in groups(&mut record.migration, &name)? {
                any |= std::mem::take(&mut group.is_rolled_back);
            }
            if any { Ok(()) } else { Err(Status::failed_precondition("no such group is rolled back")) }
        });
        change.await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use bonafide_core::Bounds;
    use bonafide_store::Store;

    use super::*;
    use crate::log::Log;

    async fn create_in(log: &Log, name: &str) -> Result<(), Status> {
        let request = v1::CreateMigrationRequest {
            name: name.into(),
            audience: name.into(),
            form: "bearer".into(),
            hash: Some((&SecretHash::of(b"secret", [1; 16], std::num::NonZeroU32::MIN)).into()),
            quiet_period_ms: 1000,
            ..Default::default()
        };
        log.write_alone("test", |write, state| create(write, state, request)).await
    }

    #[tokio::test]
    async fn a_domain_has_10000_migrations() {
        let directory = tempfile::tempdir().unwrap();
        let empty = || State::new("a.test".parse().unwrap(), Bounds::default());
        let open = |name: &str, state| Log::open(Store::open(&directory.path().join(name)).unwrap(), state).unwrap();
        let (first, mut state) = (open("first", empty()), empty());
        create_in(&first, "one").await.unwrap();
        let one = first.state().migrations.records["one"].clone();
        state.migrations.records = (1..10_000).map(|number| (number.to_string().into(), one.clone())).collect();

        let log = open("full", state);
        create_in(&log, "last").await.unwrap();
        assert_eq!(create_in(&log, "more").await.unwrap_err().code(), tonic::Code::ResourceExhausted);
    }
}

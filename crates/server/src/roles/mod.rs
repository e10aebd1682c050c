//! Roles: which IDs hold them, within which limits, and whether a write stays within its caller's.

mod reach;
mod review;
mod rights;
mod scope;

use std::{fmt, ops::Bound, str::FromStr, sync::Arc};

use bonafide_core::SpiffeId;
use bonafide_proto::{
    convert::{Invalid, parse},
    v1,
};
pub use reach::{Holders, entries_from, given_by, names_of};
pub use review::Review;
pub use rights::Rights;
pub use scope::Scope;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{log::Write, state::State};

const MAX_GRANTS: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Viewer,
    Registrar,
    FederationAdmin,
    SecurityOfficer,
    Admin,
}

impl Role {
    const ALL: [Self; 5] = [Self::Viewer, Self::Registrar, Self::FederationAdmin, Self::SecurityOfficer, Self::Admin];

    fn name(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Registrar => "registrar",
            Self::FederationAdmin => "federation-admin",
            Self::SecurityOfficer => "security-officer",
            Self::Admin => "admin",
        }
    }

    fn includes(self, other: Self) -> bool {
        self == other || self == Self::Admin || other == Self::Viewer
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unknown = || format!("it is one of {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL.into_iter().find(|role| role.name() == text).ok_or_else(unknown)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub holder: SpiffeId,
    pub role: Role,
    /// `None` for no limits.
    pub scope: Option<Scope>,
}

impl Grant {
    /// No ID has a space, and it sorts first, so one holder's grants lie together.
    pub fn key_of(holder: &SpiffeId, role: Role) -> String {
        format!("{holder} {role}")
    }

    pub fn held_by<'a>(state: &'a State, id: &'a SpiffeId) -> impl Iterator<Item = &'a Arc<Self>> {
        let from_id = state.grants.range::<str, _>((Bound::Included(id.as_str()), Bound::Unbounded));
        from_id.map(|(_, grant)| grant).take_while(move |grant| grant.holder == *id)
    }

    fn includes(&self, other: &Self) -> bool {
        self.role.includes(other.role)
            && self.scope.as_ref().is_none_or(|own| other.scope.as_ref().is_some_and(|scope| own.includes(scope)))
    }
}

impl TryFrom<v1::RoleGrant> for Grant {
    type Error = Invalid;

    fn try_from(v1::RoleGrant { holder, role, scope, .. }: v1::RoleGrant) -> Result<Self, Invalid> {
        let holder: SpiffeId = parse("holder", &holder)?;
        if holder.path().is_empty() || holder.is_reserved() {
            return Err(Invalid::new("holder", "it is a workload's ID: it has a path, and not one under /spire"));
        }
        Ok(Self { holder, role: parse("role", &role)?, scope: scope.map(Scope::try_from).transpose()? })
    }
}

impl From<&Grant> for v1::RoleGrant {
    fn from(Grant { holder, role, scope }: &Grant) -> Self {
        let scope = scope.as_ref().map(Into::into);
        Self { holder: holder.to_string(), role: role.to_string(), scope, source: "grant".into() }
    }
}

/// In `write_alone`, as is [`withdraw`]: every later write must see it in the state.
pub fn grant(write: &mut Write<'_>, state: &State, grant: Grant) -> Result<Arc<Grant>, Status> {
    let is_new = write.get::<Grant>(&Grant::key_of(&grant.holder, grant.role)).is_none();
    if is_new && state.grants.len() >= MAX_GRANTS {
        return Err(Status::resource_exhausted(format!("a domain has at most {MAX_GRANTS} grants of roles")));
    }
    Ok(write.put_audited("role.grant", grant.holder.clone(), grant))
}

pub fn withdraw(write: &mut Write<'_>, holder: &SpiffeId, role: Role) -> Result<(), Status> {
    let key = Grant::key_of(holder, role);
    if write.get::<Grant>(&key).is_none() {
        return Err(Status::not_found(format!("{holder} has no grant of the role {role}; see `bonafide role list`")));
    }
    write.delete::<Grant>(&key);
    write.audit("role.withdraw", holder, role.name().into());
    Ok(())
}

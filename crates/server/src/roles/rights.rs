//! All the roles of one caller, and what they let it see.

use std::sync::Arc;

use bonafide_core::{Entry, SpiffeId, Target, TrustDomain};

use super::{
    Grant, Role, Scope,
    scope::{Fit, fits},
};
use crate::{
    nodes::token_in,
    state::{Node, RevocationRecord, State},
};

#[derive(Clone, Default)]
pub struct Rights {
    is_local: bool,
    /// An admin without limits, in whichever way.
    is_everything: bool,
    grants: Vec<Arc<Grant>>,
}

impl Rights {
    pub fn of_admin_socket() -> Self {
        Self { is_local: true, is_everything: true, grants: Vec::new() }
    }

    pub fn of(state: &State, admin_ids: &[SpiffeId], id: &SpiffeId, unix: i64) -> Self {
        let grants: Vec<_> = Grant::held_by(state, id).cloned().collect();
        let is_everything = admin_ids.contains(id)
            || grants.iter().any(|grant| grant.role == Role::Admin && grant.scope.is_none())
            || state.entries.naming(id, None).any(|entry| entry.admin && !entry.is_expired(unix));
        Self { is_local: false, is_everything, grants }
    }

    pub fn is_everything(&self) -> bool {
        self.is_everything
    }

    pub fn is_nothing(&self) -> bool {
        !self.has(Role::Viewer)
    }

    /// With or without limits.
    pub fn has(&self, role: Role) -> bool {
        self.any(role, |_| true)
    }

    /// Without limits.
    pub fn has_whole(&self, role: Role) -> bool {
        self.any(role, |_| false)
    }

    pub fn may_write(&self) -> bool {
        self.is_everything || self.grants.iter().any(|grant| grant.role != Role::Viewer)
    }

    fn scopes(&self, role: Role) -> impl Iterator<Item = Option<&Scope>> {
        self.grants.iter().filter(move |grant| grant.role.includes(role)).map(|grant| grant.scope.as_ref())
    }

    fn any(&self, role: Role, covers: impl Fn(&Scope) -> bool) -> bool {
        self.is_everything || self.scopes(role).any(|scope| scope.is_none_or(&covers))
    }

    /// Whether one grant of the role covers all of something. The limits of two grants never add up.
    pub(super) fn cover(&self, role: Role, fit: impl Fn(&Scope) -> Fit) -> Fit {
        if self.any(role, |scope| fit(scope).is_ok()) {
            return Ok(());
        }
        let outside = self.scopes(role).flatten().find_map(|scope| fit(scope).err());
        Err(outside.unwrap_or_else(|| format!("what takes the role {role}")))
    }

    pub(super) fn cover_whole(&self, role: Role, what: &str) -> Fit {
        fits(self.has_whole(role), || format!("{what}, which takes the role {role} without limits"))
    }

    /// Only what one holds as an admin may be passed on.
    pub(super) fn administers(&self, grant: &Grant) -> bool {
        self.is_everything || self.grants.iter().any(|own| own.role == Role::Admin && own.includes(grant))
    }

    pub(super) fn includes(&self, other: &Self) -> bool {
        let is_held = |grant: &Arc<Grant>| self.grants.iter().any(|own| own.includes(grant));
        self.is_everything || (!other.is_everything && other.grants.iter().all(is_held))
    }

    pub fn sees_id(&self, id: &SpiffeId) -> bool {
        self.any(Role::Viewer, |scope| scope.has_id(id))
    }

    fn may_take_any_node(&self, state: &State) -> bool {
        self.is_local || (self.is_everything && state.approvals.rule.is_none())
    }

    /// If so, no entry needs to be looked at.
    pub fn sees_every_entry(&self, state: &State) -> bool {
        self.may_take_any_node(state) || (self.has_whole(Role::Viewer) && state.tokens.is_empty())
    }

    pub fn sees_entry(&self, state: &State, entry: &Entry) -> bool {
        self.may_take_any_node(state) || (self.sees_id(&entry.spiffe_id) && !holds_open_token(state, &entry.parent))
    }

    /// Whether an entry's parent must be kept from this caller.
    pub fn hides_parent(&self, state: &State, parent: &SpiffeId) -> bool {
        !self.may_take_any_node(state) && holds_open_token(state, parent)
    }

    pub fn sees_node(&self, state: &State, node: &Node) -> bool {
        let has_name = |scope: &Scope| {
            state.aliases_of(node).chain([&node.id]).any(|name| scope.has_id(name) || scope.has_parent(name))
        };
        self.any(Role::Viewer, has_name)
    }

    pub fn sees_domain(&self, domain: &TrustDomain) -> bool {
        self.any(Role::Viewer, |scope| scope.names_domain(domain))
    }

    pub fn sees_audience(&self, audience: &str) -> bool {
        self.any(Role::Viewer, |scope| scope.has_audience(audience))
    }

    pub fn sees_revocation(&self, state: &State, record: &RevocationRecord) -> bool {
        let node = || state.nodes.get(&record.own.as_ref()?.subject);
        self.has_whole(Role::Viewer)
            || match &record.revocation.target {
                Target::Id(id) | Target::Block(id) => self.sees_id(id),
                Target::Node(_) => node().is_some_and(|node| self.sees_node(state, node)),
                Target::Credential(_) => false,
            }
    }
}

/// Whoever reads such an ID could join as that node.
fn holds_open_token(state: &State, node: &SpiffeId) -> bool {
    !state.tokens.is_empty() && token_in(node).is_some_and(|key| state.tokens.contains_key(key.as_str()))
}

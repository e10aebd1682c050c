//! What else comes with an entry, a node or an edge: the entries below it, and the IDs that hold roles.

use std::{collections::HashSet, sync::Arc};

use bonafide_core::{Entry, SpiffeId};

use super::Rights;
use crate::{federation::EdgeRecord, state::State};

const MAX_SHOWN_ENTRIES: usize = 20;

/// The IDs that hold a role: by a grant, by `--admin-id` or by an admin entry.
#[derive(Clone)]
pub struct Holders<'a> {
    pub state: &'a State,
    pub admin_ids: Arc<[SpiffeId]>,
    pub unix: i64,
}

impl Holders<'_> {
    pub fn rights_of(&self, id: &SpiffeId) -> Rights {
        Rights::of(self.state, &self.admin_ids, id, self.unix)
    }

    /// With repeats.
    pub fn all(&self) -> impl Iterator<Item = &SpiffeId> {
        let granted = self.state.grants.values().map(|grant| &grant.holder);
        granted.chain(self.admin_ids.iter()).chain(self.state.entries.admins().map(|entry| &entry.spiffe_id))
    }

    /// Those that a workload could get from the entry itself.
    pub fn of_entry(&self, entry: &Entry) -> Vec<SpiffeId> {
        if entry.is_template() {
            self.all().filter(|id| entry.could_give(id)).cloned().collect()
        } else {
            self.of_id(&entry.spiffe_id).into_iter().collect()
        }
    }

    pub fn of_id(&self, id: &SpiffeId) -> Option<SpiffeId> {
        (!self.rights_of(id).is_nothing()).then(|| id.clone())
    }

    /// Those that whoever holds the edge's keys can be.
    pub fn of_edge(&self, edge: &EdgeRecord) -> Vec<SpiffeId> {
        self.all().filter(|id| edge.limits.admits(id)).cloned().collect()
    }
}

/// The entries that a node has directly: those under its ID, and its aliases.
pub fn names_of<'a>(state: &'a State, node: &SpiffeId) -> Vec<&'a Entry> {
    let aliases = state.nodes.get(node.as_str()).map(|node| state.entries.aliases_matching(&node.selectors));
    state.entries.children(node, None).chain(aliases.into_iter().flatten()).map(|entry| &**entry).collect()
}

/// These entries and all below them, which a node gains with them. Expired and revoked ones count: they may return.
///
/// It looks below no ID in `seen`, and adds those that it looks below.
pub fn entries_from<'a>(state: &'a State, mut found: Vec<&'a Entry>, seen: &mut HashSet<SpiffeId>) -> Vec<&'a Entry> {
    let mut next = 0;
    while let Some(&entry) = found.get(next) {
        next += 1;
        if state.entries.has_children(&entry.spiffe_id) && seen.insert(entry.spiffe_id.clone()) {
            found.extend(state.entries.children(&entry.spiffe_id, None).map(|child| &**child));
        }
    }
    found
}

/// How workloads get an ID now. A role goes to all of them, whoever registered them.
pub fn given_by(state: &State, id: &SpiffeId) -> Vec<String> {
    if !id.is_in(&state.domain) {
        let edge = state.edges.get(id.domain_name()).filter(|edge| edge.limits.admits(id));
        return edge.map(|edge| format!("the edge to {}", edge.domain)).into_iter().collect();
    }
    let templates = state.entries.templates().filter(|entry| entry.spiffe_id != *id && entry.could_give(id));
    let mut entries: Vec<_> = state.entries.naming(id, None).chain(templates).collect();
    entries.sort_unstable_by_key(|entry| entry.position);
    let shown = entries.iter().take(MAX_SHOWN_ENTRIES).map(|entry| format!("entry {}", entry.id));
    let rest = entries.len().saturating_sub(MAX_SHOWN_ENTRIES);
    shown.chain((rest > 0).then(|| format!("{rest} more entries"))).collect()
}

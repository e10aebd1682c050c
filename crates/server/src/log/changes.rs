//! What one write would change, record by record, for roles and approvals to judge.

use std::{collections::HashSet, sync::Arc};

use bonafide_core::{Entry, SpiffeId};

use crate::{
    rotation::KeyRing,
    state::{JoinToken, Node, Record, State, Stored, is_token_alias},
};

pub struct Difference {
    pub kind: u8,
    pub key: Arc<str>,
    pub old: Option<Record>,
    pub new: Option<Record>,
}

impl Difference {
    /// `None` for the removal of a record that is not there.
    pub fn of(state: &State, kind: u8, key: Arc<str>, new: Option<Record>) -> Option<Self> {
        let old = Record::find(state, kind, &key);
        (old.is_some() || new.is_some()).then_some(Self { kind, key, old, new })
    }

    /// The old and the new record, if they are of this kind.
    pub fn sides<T: Stored>(&self) -> (Option<&Arc<T>>, Option<&Arc<T>>) {
        (self.old.as_ref().and_then(T::from_record), self.new.as_ref().and_then(T::from_record))
    }

    pub fn both<'a, T: Stored + 'a>(&'a self) -> impl Iterator<Item = &'a Arc<T>> {
        let (old, new) = self.sides();
        old.into_iter().chain(new)
    }
}

/// An SVID that no entry stands behind. It changes no record, but hands out as much as an entry does.
#[derive(Clone)]
pub struct Mint {
    pub id: SpiffeId,
    pub dns_names: Vec<String>,
    /// Its kind, lifetime and audiences, for an approver to read.
    pub terms: String,
}

pub struct Changes {
    pub differences: Vec<Difference>,
    pub mint: Option<Mint>,
    /// A change to our bundle is part of a rotation, and not a key that somebody appended.
    pub rotates: bool,
    invited: HashSet<SpiffeId>,
    evicted: HashSet<SpiffeId>,
}

impl Changes {
    pub fn new(differences: Vec<Difference>, mint: Option<Mint>) -> Self {
        let tokens = differences.iter().filter_map(|one| one.sides::<JoinToken>().1);
        let invited = tokens.map(|token| token.node_id.clone()).collect();
        let nodes = differences.iter().filter_map(|one| one.sides::<Node>().1);
        let evicted = nodes.filter(|node| !node.is_listed()).map(|node| node.id.clone()).collect();
        let rotates = differences.iter().any(|one| one.kind == KeyRing::KIND);
        Self { differences, mint, rotates, invited, evicted }
    }

    /// Whether it is the entry that names a node, and comes with that node's invite or goes with its eviction.
    pub fn is_part_of_node(&self, difference: &Difference) -> bool {
        match difference.sides::<Entry>() {
            (None, Some(new)) => is_token_alias(new) && self.invited.contains(&new.parent),
            (Some(old), None) => is_token_alias(old) && self.evicted.contains(&old.parent),
            _ => false,
        }
    }

    /// The entries that it adds directly under a node.
    pub fn new_names_of<'a>(&'a self, node: &'a SpiffeId) -> impl Iterator<Item = &'a Arc<Entry>> {
        self.differences.iter().filter_map(|one| one.sides::<Entry>().1).filter(move |entry| entry.parent == *node)
    }
}

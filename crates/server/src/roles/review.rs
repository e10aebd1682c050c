//! Whether a write stays within somebody's rights. It judges the old and the new record, whichever call led to them,
//! and a kind of record that has no rule here takes an admin without limits.

use std::collections::HashSet;

use bonafide_core::{Bundle, Entry, Now, Peer, SpiffeId, Target};
use tonic::Status;

use super::{
    Grant, Holders, Rights, Role, entries_from, names_of,
    scope::{Fit, fits},
};
use crate::{
    approvals::Proposal,
    broker::BrokerRule,
    federation::EdgeRecord,
    ksa::{Cluster, Renewals, Survey},
    log::{Administrator, Changes, Difference, Mint},
    migrations::MigrationRecord,
    rotation::{KeyRing, locks::Lock},
    state::{
        JoinToken, Meta, Node, Partner, PolicyHead, PolicyVersion, RevocationRecord, SealedKey, Standing, State,
        Stored, is_token_alias,
    },
};

#[derive(Clone)]
pub struct Review<'a> {
    pub rights: Rights,
    pub holders: Holders<'a>,
    /// The IDs below which everything is known to be within the rights.
    cleared: HashSet<SpiffeId>,
}

fn refusal(outside: String) -> Status {
    Status::permission_denied(format!("your roles don't cover {outside}"))
}

impl<'a> Review<'a> {
    pub fn new(rights: Rights, holders: Holders<'a>) -> Self {
        Self { rights, holders, cleared: HashSet::new() }
    }

    /// With the rights that the caller has at this moment, and not those that it had when its call began.
    pub fn of(state: &'a State, caller: &Administrator, now: Now) -> Result<Self, Status> {
        let holders = Holders { state, admin_ids: caller.admin_ids.clone(), unix: now.unix() };
        let Some(peer) = &caller.peer else { return Ok(Self::new(Rights::of_admin_socket(), holders)) };
        let peer = peer.recheck(state.trust_for_callers(), now).and_then(Peer::require_fresh);
        let peer = peer.map_err(|refusal| Status::permission_denied(refusal.to_string()))?;
        let rights = holders.rights_of(peer.id());
        if rights.is_nothing() {
            let id = peer.id();
            return Err(Status::permission_denied(format!(
                "this call needs the admin socket, or an admin SVID; {id} holds no role"
            )));
        }
        Ok(Self::new(rights, holders))
    }

    pub fn check(&mut self, changes: &Changes) -> Result<(), Status> {
        if self.rights.is_everything() {
            return Ok(());
        }
        changes.mint.iter().try_for_each(|mint| self.mint(mint)).map_err(refusal)?;
        changes.differences.iter().try_for_each(|difference| self.difference(difference, changes)).map_err(refusal)
    }

    /// One may change or delete only an entry that one could have created.
    pub fn check_entry(&mut self, old: Option<&Entry>, new: Option<&Entry>) -> Result<(), Status> {
        // The answer to an update, a dry run or a prune shows the old entry.
        if let Some(old) = old.filter(|old| self.rights.hides_parent(self.holders.state, &old.parent)) {
            return Err(refusal(format!("entry {} while the join token of its parent is open", old.id)));
        }
        if self.rights.is_everything() { Ok(()) } else { self.entry_change(old, new).map_err(refusal) }
    }

    pub fn covers_edge(&self, edge: &EdgeRecord) -> bool {
        self.rights.is_everything() || self.edge(edge).is_ok()
    }

    pub fn check_policy(&self, audience: &str) -> Result<(), Status> {
        self.policy(audience).map_err(refusal)
    }

    fn difference(&mut self, difference: &Difference, changes: &Changes) -> Fit {
        let officer = |what| self.rights.cover_whole(Role::SecurityOfficer, what);
        match difference.kind {
            // These only come with others, or through calls that judge the proposal's own changes.
            Meta::KIND | Proposal::KIND => Ok(()),
            Entry::KIND if changes.is_part_of_node(difference) => Ok(()),
            Entry::KIND => {
                let (old, new) = difference.sides::<Entry>();
                self.entry_change(old.map(|old| &**old), new.map(|new| &**new))
            }
            JoinToken::KIND => match difference.sides::<JoinToken>() {
                (None, Some(token)) if !token.replaces => self.invite(&token.node_id, changes),
                _ => self.rights.cover_whole(Role::Admin, "this invite"),
            },
            Node::KIND => match difference.sides::<Node>() {
                (Some(old), Some(new)) if new.standing != Standing::Active => self.shut_out(old, new),
                _ => self.rights.cover_whole(Role::Admin, "this change to a node"),
            },
            EdgeRecord::KIND => difference.both::<EdgeRecord>().try_for_each(|edge| self.edge(edge)),
            Partner::KIND => self.partner(&difference.key),
            RevocationRecord::KIND => match difference.sides::<RevocationRecord>() {
                (None, Some(new)) => self.revocation(new, false),
                (Some(old), _) if old.own.is_none() => self.partner(old.domain.as_str()),
                (old, _) => old.map_or(Ok(()), |old| self.revocation(old, true)),
            },
            PolicyHead::KIND => self.policy(&difference.key),
            PolicyVersion::KIND => difference.both::<PolicyVersion>().try_for_each(|one| self.policy(&one.audience)),
            Grant::KIND => difference.both::<Grant>().try_for_each(|grant| self.grant(grant)),
            MigrationRecord::KIND => match difference.sides::<MigrationRecord>() {
                (Some(old), Some(new)) if new.migration.is_revoked && !old.migration.is_revoked => {
                    self.rights.cover(Role::SecurityOfficer, |scope| scope.id(&new.principal))
                }
                _ => self.rights.cover_whole(Role::Admin, "migrations"),
            },
            BrokerRule::KIND if difference.new.is_none() => officer("deleting a broker rule"),
            Bundle::KIND if changes.rotates => officer("rotations"),
            KeyRing::KIND | SealedKey::KIND | Lock::KIND | Cluster::KIND | Survey::KIND | Renewals::KIND => {
                officer("rotations")
            }
            _ => self.rights.cover_whole(Role::Admin, "this change"),
        }
    }

    /// Whoever can be an ID has its roles.
    fn outranks(&self, holders: impl IntoIterator<Item = SpiffeId>) -> Fit {
        holders.into_iter().try_for_each(|id| {
            fits(self.rights.includes(&self.holders.rights_of(&id)), || format!("{id}, which holds more than you do"))
        })
    }

    fn entry_change(&mut self, old: Option<&Entry>, new: Option<&Entry>) -> Fit {
        if let Some(old) = old {
            let is_visible = self.rights.sees_entry(self.holders.state, old);
            let fit = self.entry(old, is_token_alias(old)).and_then(|()| self.all_below(vec![old]));
            fit.map_err(|outside| if is_visible { outside } else { format!("entry {}", old.id) })?;
        }
        new.map_or(Ok(()), |new| self.entry(new, false).and_then(|()| self.all_below(vec![new])))
    }

    /// The entry alone. One that `names_node` is an invite's, whose parent and selector the server chose.
    fn entry(&self, entry: &Entry, names_node: bool) -> Fit {
        if entry.admin || entry.downstream {
            self.rights.cover_whole(Role::Admin, "an admin or downstream entry")?;
        }
        self.rights.cover(Role::Registrar, |scope| match names_node {
            true => scope.id_anywhere(&entry.spiffe_id, &[]).and_then(|()| scope.extras(entry)),
            false => scope.entry(entry),
        })?;
        self.outranks(self.holders.of_entry(entry))
    }

    /// A node that has an entry has those under its ID too.
    fn all_below(&mut self, entries: Vec<&Entry>) -> Fit {
        let own = entries.len();
        let found = entries_from(self.holders.state, entries, &mut self.cleared);
        let Some(outside) = found[own..].iter().find(|entry| self.entry(entry, false).is_err()) else { return Ok(()) };
        self.cleared.clear();
        Err(format!("all the entries under {}, which come with it", outside.parent))
    }

    /// For what a node has directly.
    fn names(&mut self, names: Vec<&Entry>) -> Fit {
        // A node that has nothing yet belongs to no scope.
        if names.is_empty() {
            return self.rights.cover_whole(Role::Registrar, "a node without a name");
        }
        names.iter().try_for_each(|entry| self.entry(entry, is_token_alias(entry)))?;
        self.all_below(names)
    }

    fn invite(&mut self, node: &SpiffeId, changes: &Changes) -> Fit {
        let mut names = names_of(self.holders.state, node);
        names.extend(changes.new_names_of(node).map(|entry| &**entry));
        self.names(names)
    }

    fn mint(&self, Mint { id, dns_names, .. }: &Mint) -> Fit {
        self.rights.cover(Role::Registrar, |scope| scope.id_anywhere(id, dns_names))?;
        self.outranks(self.holders.of_id(id))
    }

    /// A ban or an eviction. Evicting a banned node ends its ban.
    fn shut_out(&mut self, old: &Node, new: &Node) -> Fit {
        let as_officer = self.node_for_officer(&old.id, old.standing == Standing::Banned);
        let is_plain_eviction = old.standing == Standing::Active && !new.is_listed();
        if as_officer.is_err() && is_plain_eviction && self.rights.has(Role::Registrar) {
            let names = names_of(self.holders.state, &old.id);
            return self.names(names).map_err(|_| format!("all the entries of the node {}", old.id));
        }
        as_officer
    }

    fn node_for_officer(&self, node: &SpiffeId, lifts: bool) -> Fit {
        let state = self.holders.state;
        if !lifts && self.rights.has_whole(Role::SecurityOfficer) {
            return Ok(());
        }
        let entries = entries_from(state, names_of(state, node), &mut HashSet::new());
        self.rights.cover(Role::SecurityOfficer, |scope| {
            let is_own = !entries.is_empty() && entries.iter().all(|entry| scope.has_id(&entry.spiffe_id));
            fits(is_own, || format!("all the entries of the node {node}"))
        })?;
        if !lifts {
            return Ok(());
        }
        // Its selectors went with it, so there is no telling which entries it would have again.
        if !state.nodes.get(node.as_str()).is_some_and(|node| node.is_listed()) {
            return self.rights.cover_whole(Role::Admin, "letting an evicted node return");
        }
        self.outranks(entries.iter().flat_map(|entry| self.holders.of_entry(entry)))
    }

    /// Anybody may be revoked. Lifting hands an ID back, and so is limited as an entry is.
    fn revocation(&self, record: &RevocationRecord, lifts: bool) -> Fit {
        let node = record.own.as_ref().and_then(|own| own.subject.parse::<SpiffeId>().ok());
        match (&record.revocation.target, node) {
            (Target::Id(id) | Target::Block(id), _) => {
                self.rights.cover(Role::SecurityOfficer, |scope| scope.id(id))?;
                self.outranks(self.holders.of_id(id).filter(|_| lifts))
            }
            (Target::Node(_), Some(node)) => self.node_for_officer(&node, lifts),
            _ => self.rights.cover_whole(Role::SecurityOfficer, "revoking one credential"),
        }
    }

    fn edge(&self, edge: &EdgeRecord) -> Fit {
        self.rights.cover(Role::FederationAdmin, |scope| scope.edge(edge))?;
        self.outranks(self.holders.of_edge(edge))
    }

    /// What we hold of a foreign domain. A new edge is judged by itself.
    fn partner(&self, domain: &str) -> Fit {
        match self.holders.state.edges.get(domain) {
            Some(edge) => self.edge(edge),
            None => self.rights.cover(Role::FederationAdmin, |_| Ok(())),
        }
    }

    fn policy(&self, audience: &str) -> Fit {
        self.rights.cover(Role::SecurityOfficer, |scope| scope.audience(audience))
    }

    /// The holder must be in scope too, since a role keeps those who lack it from changing that ID's entries.
    fn grant(&self, grant: &Grant) -> Fit {
        self.rights.cover(Role::Admin, |scope| scope.id(&grant.holder))?;
        let is_held = self.rights.administers(grant);
        fits(is_held, || format!("this grant of the role {}, which is wider than your own", grant.role))
    }
}

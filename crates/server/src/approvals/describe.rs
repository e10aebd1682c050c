//! Which changes need approval, and how an approver sees them.
//!
//! A description leaves out what differs each time that the same change is made, such as revisions and random IDs.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use bonafide_core::{Bundle, Entry, SpiffeId, Target};
use bonafide_proto::{
    convert::strings,
    v1::{self, proposed_change::Side},
};
use bonafide_runtime::config::Span;
use serde_json::{Value, json};

use super::{ApprovalRule, Proposal};
use crate::{
    apply::Item,
    broker::BrokerRule,
    federation::EdgeRecord,
    ksa::{Cluster, Renewals, Survey},
    log::{Changes, Difference, Write},
    migrations::{MigrationRecord, ReceiverRecord, StoredSecret},
    nodes::FirstUse,
    roles::{Grant, Holders, entries_from, given_by, names_of},
    rotation::{KeyRing, locks::Lock},
    state::{
        JoinToken, Meta, Node, Partner, PolicyHead, PolicyVersion, RevocationRecord, SealedKey, Standing, State,
        Stored, version_key,
    },
};

/// A write needs the most that any of its changes does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    Approval,
    /// Approval, and then the same call again.
    Repeat,
    AdminSocket,
}

impl Need {
    pub fn of(changes: &Changes) -> Self {
        let each = changes.differences.iter().map(|one| Self::of_one(one, changes));
        each.chain(changes.mint.as_ref().map(|_| Self::Repeat)).max().unwrap_or(Self::Nothing)
    }

    /// Whatever revokes needs nothing. A kind of record that has no rule here needs the admin socket.
    pub fn of_one(difference: &Difference, changes: &Changes) -> Self {
        let (is_new, is_gone) = (difference.old.is_none(), difference.new.is_none());
        let standing = |node: Option<&Arc<Node>>| node.map(|node| node.standing);
        match difference.kind {
            Entry::KIND if is_gone && changes.is_part_of_node(difference) => Self::Nothing,
            RevocationRecord::KIND if is_new => Self::Nothing,
            BrokerRule::KIND | JoinToken::KIND if is_gone => Self::Nothing,
            Bundle::KIND if changes.rotates => Self::Nothing,
            Entry::KIND | EdgeRecord::KIND | Partner::KIND | PolicyHead::KIND | PolicyVersion::KIND => Self::Approval,
            Grant::KIND | ApprovalRule::KIND | RevocationRecord::KIND | BrokerRule::KIND | Bundle::KIND => {
                Self::Approval
            }
            JoinToken::KIND => Self::Repeat,
            MigrationRecord::KIND if is_new => Self::Repeat,
            FirstUse::KIND if is_gone => Self::Repeat,
            Node::KIND => match (standing(difference.sides().0), standing(difference.sides().1)) {
                (Some(Standing::Banned), Some(Standing::Evicted { .. })) => Self::Repeat,
                (Some(_), Some(Standing::Banned | Standing::Evicted { .. })) => Self::Nothing,
                _ => Self::AdminSocket,
            },
            Meta::KIND | Proposal::KIND | MigrationRecord::KIND | StoredSecret::KIND | ReceiverRecord::KIND => {
                Self::Nothing
            }
            KeyRing::KIND | SealedKey::KIND | Lock::KIND | Cluster::KIND | Survey::KIND | Renewals::KIND => {
                Self::Nothing
            }
            _ => Self::AdminSocket,
        }
    }
}

/// The summary, the changes and the IDs with roles, of a write that has been made and not yet taken back.
pub fn describe(write: &Write<'_>, holders: &Holders<'_>, changes: &Changes) -> v1::Proposal {
    let mut describer =
        Describer { write, holders, changes, shown: Vec::new(), gives: BTreeSet::new(), seen: HashSet::new() };
    if let Some(mint) = &changes.mint {
        describer.gives.extend(holders.of_id(&mint.id));
        let terms = json!({ "terms": mint.terms, "dns_names": mint.dns_names });
        describer.show("minted SVID", &mint.id, None, Some(as_json(&terms)));
    }
    let waiting = changes.differences.iter().filter(|one| Need::of_one(one, changes) > Need::Nothing);
    waiting.for_each(|difference| describer.difference(difference));
    let Describer { shown, gives, .. } = describer;
    let gives = gives.iter().map(SpiffeId::to_string).collect();
    v1::Proposal { summary: summary(&shown), changes: shown, gives, ..v1::Proposal::default() }
}

fn summary(changes: &[v1::ProposedChange]) -> String {
    let Some(v1::ProposedChange { kind, name, before, after }) = changes.first() else { return String::new() };
    let verb = match (before, after) {
        (None, _) => "create",
        (_, None) => "delete",
        _ => "update",
    };
    let rest = if changes.len() > 1 { format!(", and {} more", changes.len() - 1) } else { String::new() };
    format!("{verb} {kind} {name}{rest}")
}

fn declared(item: Item) -> Side {
    Side { declaration: Some(item.into()), text: String::new() }
}

fn as_json(value: &Value) -> Side {
    Side { declaration: None, text: format!("{value:#}\n") }
}

fn as_keys(bundle: &Bundle) -> Side {
    as_json(&serde_json::from_str(&bundle.to_json()).unwrap_or_default())
}

struct Describer<'a> {
    write: &'a Write<'a>,
    holders: &'a Holders<'a>,
    changes: &'a Changes,
    shown: Vec<v1::ProposedChange>,
    gives: BTreeSet<SpiffeId>,
    seen: HashSet<SpiffeId>,
}

impl<'a> Describer<'a> {
    fn state(&self) -> &'a State {
        self.holders.state
    }

    fn show(&mut self, kind: &str, name: impl ToString, before: Option<Side>, after: Option<Side>) {
        self.shown.push(v1::ProposedChange { kind: kind.into(), name: name.to_string(), before, after });
    }

    fn show_sides<T: Stored>(&mut self, kind: &str, name: impl ToString, of: &Difference, side: impl Fn(&T) -> Side) {
        let (old, new) = of.sides::<T>();
        self.show(kind, name, old.map(|old| side(old)), new.map(|new| side(new)));
    }

    fn note_entries(&mut self, entries: Vec<&Entry>) {
        let (holders, reached) = (self.holders, entries_from(self.state(), entries, &mut self.seen));
        self.gives.extend(reached.into_iter().flat_map(|entry| holders.of_entry(entry)));
    }

    fn difference(&mut self, difference: &Difference) {
        let (state, key) = (self.state(), &*difference.key);
        match difference.kind {
            Entry::KIND if !self.changes.is_part_of_node(difference) => self.entry(difference),
            EdgeRecord::KIND => self.edge(difference),
            // Without a new one, it goes with its edge.
            Partner::KIND if difference.new.is_some() || self.write.get::<EdgeRecord>(key).is_some() => {
                let edge = self.write.get::<EdgeRecord>(key);
                self.gives.extend(edge.map(|edge| self.holders.of_edge(&edge)).unwrap_or_default());
                self.show_sides("bundle", key, difference, |partner: &Partner| as_keys(&partner.bundle));
            }
            Bundle::KIND => {
                self.gives.extend(self.holders.all().filter(|id| id.is_in(&state.domain)).cloned());
                self.show_sides("bundle", &state.domain, difference, as_keys);
            }
            PolicyHead::KIND => [false, true].into_iter().for_each(|shadow| self.policy(difference, shadow)),
            Grant::KIND => self.show_sides("role", key, difference, |grant: &Grant| {
                as_json(&json!({ "limits": grant.scope, "holder_is_given_by": given_by(state, &grant.holder) }))
            }),
            ApprovalRule::KIND => self.show_sides("requirement of", "approvals", difference, |rule: &ApprovalRule| {
                as_json(&json!({ "proposal_ttl": Span(Duration::from_secs(rule.proposal_ttl.into())).to_string() }))
            }),
            BrokerRule::KIND => {
                self.show_sides("broker rule", key, difference, |rule: &BrokerRule| as_json(&json!(rule)));
            }
            RevocationRecord::KIND => difference.sides().0.into_iter().for_each(|lifted| self.lift(lifted)),
            JoinToken::KIND => difference.sides().1.into_iter().for_each(|token| self.invite(token)),
            MigrationRecord::KIND => self.show_sides("migration", key, difference, |one: &MigrationRecord| {
                as_json(&json!({ "audience": one.audience, "principal": one.principal, "attributes": one.attributes }))
            }),
            Node::KIND => {
                difference.sides::<Node>().0.into_iter().for_each(|node| self.note_entries(names_of(state, &node.id)));
                self.show("ban of", key, Some(Side::default()), None);
            }
            FirstUse::KIND => self.show("record of the used evidence of", key, Some(Side::default()), None),
            _ => {}
        }
    }

    fn entry(&mut self, difference: &Difference) {
        let (old, new) = difference.sides::<Entry>();
        let Some(entry) = new.or(old) else { return };
        new.into_iter().for_each(|new| self.note_entries(vec![&**new]));
        let id = old.map(|old| old.id.clone()).unwrap_or_default();
        self.show_sides("entry", &entry.spiffe_id, difference, |entry: &Entry| {
            let (id, position) = (id.clone(), Default::default());
            let plain = Entry { id, position, created_at: 0, updates: 0, revision: 0, ..entry.clone() };
            declared(Item::Entry(plain.into()))
        });
    }

    fn edge(&mut self, difference: &Difference) {
        let (old, new) = difference.sides::<EdgeRecord>();
        self.gives.extend(new.map(|edge| self.holders.of_edge(edge)).unwrap_or_default());
        let has_new_source = old.zip(new).is_some_and(|(old, new)| old.source_revision != new.source_revision);
        let kind = if has_new_source { "source of the edge" } else { "edge" };
        self.show_sides(kind, &difference.key, difference, |edge: &EdgeRecord| {
            declared(Item::Edge(EdgeRecord { revision: 0, source_revision: 0, ..edge.clone() }.into(), None))
        });
    }

    fn policy(&mut self, difference: &Difference, shadow: bool) {
        let (audience, (old, new)) = (&difference.key, difference.sides::<PolicyHead>());
        let [old, new] = [old, new].map(|head| head.and_then(|head| head.in_use(shadow)));
        if old != new {
            let side = |one: Arc<PolicyVersion>| Side { declaration: None, text: one.text.to_string() };
            let before = old.and_then(|version| self.state().policy_version(audience, version).cloned()).map(side);
            let after = new.and_then(|version| self.write.get(&version_key(audience, version))).map(side);
            self.show(if shadow { "shadow policy" } else { "policy" }, audience, before, after);
        }
    }

    fn lift(&mut self, lifted: &Arc<RevocationRecord>) {
        // A partner's own go with its edge.
        let Some(own) = &lifted.own else { return };
        match (&lifted.revocation.target, own.subject.parse::<SpiffeId>()) {
            (Target::Node(_), Ok(node)) => self.note_entries(names_of(self.state(), &node)),
            (_, id) => self.gives.extend(id.ok().and_then(|id| self.holders.of_id(&id))),
        }
        let before = as_json(&json!({ "reason": own.reason, "revoked_by": own.actor }));
        self.show("block on", &own.subject, Some(before), None);
    }

    fn invite(&mut self, token: &Arc<JoinToken>) {
        let (node, changes) = (&token.node_id, self.changes);
        let mut names = names_of(self.state(), node);
        names.extend(changes.new_names_of(node).map(|entry| &**entry));
        let ids: Vec<_> = names.iter().map(|entry| &entry.spiffe_id).collect::<BTreeSet<_>>().into_iter().collect();
        let ids = strings(&ids);
        // The last part of a new node's ID is random, or is the token.
        let place = match node.as_str().rsplit_once('/') {
            Some((directory, _)) if !token.replaces => format!("{directory}/*"),
            _ => node.to_string(),
        };
        let lasts = Span(Duration::from_secs((token.expires_at - self.write.now.unix()).unsigned_abs())).to_string();
        let after = as_json(&json!({ "node": place, "names": ids, "lasts": lasts }));
        self.show("invite for", ids.first().unwrap_or(&place), None, Some(after));
        self.note_entries(names);
    }
}

//! Making the stored entries, edges and policies equal to declared ones, and reading them out in the same form.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use bonafide_core::{Bundle, Entry};
use bonafide_proto::{convert::Invalid, v1};
use tonic::Status;

use crate::{
    entries::{self, Creation},
    federation::{self, EdgeRecord, Source},
    log::{Log, Write},
    policies::{self, ValidPolicy},
    state::{Partner, State, Stored, is_token_alias, likeness},
};

/// Something that is stored.
pub enum Item {
    Entry(Arc<Entry>),
    /// With its bundle, if it can't start without one.
    Edge(Arc<EdgeRecord>, Option<Arc<Bundle>>),
    Policy {
        audience: Arc<str>,
        shadow: bool,
        text: Arc<str>,
    },
}

impl Item {
    fn edge(edge: Arc<EdgeRecord>, partner: Option<&Arc<Partner>>) -> Self {
        let bundle = partner.filter(|_| edge.needs_bundle()).map(|partner| partner.bundle.clone());
        Self::Edge(edge, bundle)
    }

    fn policy(state: &State, audience: &str, shadow: bool) -> Option<Self> {
        Some(Self::Policy { audience: audience.into(), shadow, text: state.policy_text(audience, shadow)?.text })
    }
}

impl From<Item> for v1::Declaration {
    fn from(item: Item) -> Self {
        use v1::declaration::Item as Wire;
        let item = match item {
            Item::Entry(entry) => Wire::Entry((&*entry).into()),
            Item::Edge(edge, bundle) => Wire::Edge(v1::SetEdgeRequest {
                edge: Some((&*edge).into()),
                bundle: bundle.as_deref().map(Into::into),
            }),
            Item::Policy { audience, shadow, text } => {
                Wire::Policy(v1::SetPolicyRequest { audience: audience.to_string(), text: text.to_string(), shadow })
            }
        };
        Self { item: Some(item), line: 0 }
    }
}

/// Before and after.
pub type Difference = [Option<Item>; 2];

/// The entries that files speak for. An invite's alias belongs to its node.
fn managed_entries(state: &State) -> impl Iterator<Item = &Arc<Entry>> {
    state.entries.all(None).filter(|entry| !is_token_alias(entry))
}

/// Each audience, for its active and its shadow version.
fn policy_places(state: &State) -> impl Iterator<Item = (&str, bool)> {
    state.policies.keys().flat_map(|audience| [(&**audience, false), (&**audience, true)])
}

pub fn export(state: &State) -> Vec<Item> {
    let edges = state.edges.iter().map(|(name, edge)| Item::edge(edge.clone(), state.partners.get(name)));
    let policies = policy_places(state).filter_map(|(audience, shadow)| Item::policy(state, audience, shadow));
    managed_entries(state).cloned().map(Item::Entry).chain(edges).chain(policies).collect()
}

type Line = u64;

fn at(line: Line) -> impl Fn(Status) -> Status {
    move |status| Status::new(status.code(), format!("line {line}: {}", status.message()))
}

fn declared_twice(line: Line, first: Line, what: &str) -> Status {
    at(line)(Status::invalid_argument(format!("line {first} declares this {what} already")))
}

/// What a caller wants, checked as far as it can be without the state.
#[derive(Default)]
pub struct Declared {
    entries: Vec<(Line, Entry)>,
    edges: Vec<(Line, EdgeRecord, Option<Bundle>)>,
    policies: Vec<(Line, ValidPolicy)>,
}

impl Declared {
    pub async fn add(&mut self, log: &Log, v1::Declaration { item, line }: v1::Declaration) -> Result<(), Status> {
        use v1::declaration::Item as Wire;
        let add = async {
            match item.ok_or_else(|| Invalid::new("declaration", "its kind is not one that this release knows"))? {
                Wire::Entry(entry) => self.entries.push((line, entry.try_into()?)),
                Wire::Edge(v1::SetEdgeRequest { edge, bundle }) => {
                    let bundle = bundle.map(Bundle::try_from).transpose()?;
                    self.edges.push((line, edge.unwrap_or_default().try_into()?, bundle));
                }
                Wire::Policy(policy) => {
                    let within =
                        |error: Status| Status::new(error.code(), format!("in the policy: {}", error.message()));
                    let in_use = ValidPolicy::in_use(&log.state(), &policy);
                    let valid = match in_use {
                        Some(valid) => valid,
                        None => ValidPolicy::new(policy).await.map_err(within)?,
                    };
                    self.policies.push((line, valid));
                }
            }
            Ok(())
        };
        add.await.map_err(at(line))
    }

    pub fn check_entries(&self, check: impl Fn(&Entry) -> Result<(), Status>) -> Result<(), Status> {
        self.entries.iter().try_for_each(|(line, entry)| check(entry).map_err(at(*line)))
    }

    pub fn apply(self, write: &mut Write<'_>, state: &State, prune: bool) -> Result<Vec<Difference>, Status> {
        // More likely a file that was cut short than a wish.
        if prune && self.entries.is_empty() && self.edges.is_empty() && self.policies.is_empty() {
            return Err(Status::invalid_argument("nothing is declared, so pruning would delete everything"));
        }
        let mut run = Run { write, state, prune, differences: Vec::new() };
        run.entries(self.entries)?;
        run.edges(self.edges)?;
        run.policies(self.policies)?;
        Ok(run.differences)
    }
}

struct Run<'a, 'w> {
    write: &'a mut Write<'w>,
    state: &'a State,
    prune: bool,
    differences: Vec<Difference>,
}

impl<'a> Run<'a, '_> {
    /// The stored entry that each declared one is, and the stored ones that are left over.
    fn pair(&mut self, declared: &[(Line, Entry)]) -> Result<Pairing<'a>, Status> {
        let state: &'a State = self.state;
        let (stored, mut ids, mut likenesses) = (&state.entries, HashMap::new(), HashMap::new());
        for (line, entry) in declared {
            let by_id = (!entry.id.is_empty()).then(|| ids.insert(&entry.id, *line)).flatten();
            if let Some(first) = by_id.or(likenesses.insert(likeness(entry), *line)) {
                return Err(declared_twice(*line, first, "entry"));
            }
        }
        let find = |(_, entry): &(Line, Entry)| match &*entry.id {
            "" => stored.similar(&likeness(entry)).filter(|similar| !ids.contains_key(&similar.id)),
            id => stored.get(id),
        };
        let mut found: Vec<_> = declared.iter().map(find).collect();
        if !self.prune {
            return Ok(Pairing { found, left_over: Vec::new() });
        }

        let taken: HashSet<_> = found.iter().flatten().map(|entry| entry.position).collect();
        let mut left_over: Vec<_> = managed_entries(self.state).filter(|one| !taken.contains(&one.position)).collect();
        // A file speaks only for what its caller may change.
        left_over.retain(|old| self.write.review().is_none_or(|review| review.check_entry(Some(old), None).is_ok()));
        // Where one entry would go and one come for the same ID and parent, its selectors were edited.
        let mut groups = HashMap::<_, (Vec<_>, Vec<_>)>::new();
        left_over.iter().for_each(|old| groups.entry((&old.spiffe_id, &old.parent)).or_default().0.push(*old));
        for (index, (_, new)) in declared.iter().enumerate().filter(|(index, _)| found[*index].is_none()) {
            groups.entry((&new.spiffe_id, &new.parent)).and_modify(|group| group.1.push(index));
        }
        let mut edited = HashSet::new();
        for (going, coming) in groups.into_values() {
            if let (&[old], &[index]) = (&going[..], &coming[..])
                && declared[index].1.id.is_empty()
            {
                found[index] = Some(old);
                edited.insert(old.position);
            }
        }
        left_over.retain(|old| !edited.contains(&old.position));
        Ok(Pairing { found, left_over })
    }

    fn entries(&mut self, declared: Vec<(Line, Entry)>) -> Result<(), Status> {
        let Pairing { found, left_over } = self.pair(&declared)?;
        for old in left_over {
            entries::delete(self.write, &old.id, "entry.delete")?;
            self.differences.push([Some(Item::Entry(old.clone())), None]);
        }
        // Taken out first, so that one entry may take the selectors that another gives up.
        for ((_, new), old) in declared.iter().zip(&found) {
            if let Some(old) = old.filter(|old| likeness(old) != likeness(new)) {
                self.write.delete::<Entry>(&old.id);
            }
        }
        declared.into_iter().zip(found).try_for_each(|((line, new), old)| self.entry(old, new).map_err(at(line)))
    }

    fn entry(&mut self, old: Option<&Arc<Entry>>, new: Entry) -> Result<(), Status> {
        let stored = match old {
            Some(old) => {
                let Entry { position, created_at, updates, revision, .. } = **old;
                let new = Entry { id: old.id.clone(), position, created_at, updates, revision, ..new };
                if new == **old {
                    return Ok(());
                }
                entries::replace(self.write, old, new)?
            }
            // It would be deleted at once, and created again by each apply.
            None if new.expires_at > 0 && new.is_expired(self.write.now.unix()) => return Ok(()),
            None => match entries::create(self.write, new)? {
                Creation::New(created) => created,
                Creation::Similar(similar) => return Err(entries::too_similar(&similar)),
            },
        };
        self.differences.push([old.cloned().map(Item::Entry), Some(Item::Entry(stored))]);
        Ok(())
    }

    fn edges(&mut self, declared: Vec<(Line, EdgeRecord, Option<Bundle>)>) -> Result<(), Status> {
        let mut lines = HashMap::new();
        for (line, edge, _) in &declared {
            if let Some(first) = lines.insert(edge.domain.clone(), *line) {
                return Err(declared_twice(*line, first, "edge"));
            }
        }
        // Taken out first, to make room.
        let mut removed = Vec::new();
        for (name, old) in self.state.edges.iter().filter(|(_, old)| self.prune && !lines.contains_key(&old.domain)) {
            if self.write.review().is_some_and(|review| !review.covers_edge(old)) {
                continue;
            }
            federation::remove_edge(self.write, self.state, &old.domain);
            removed.push([Some(Item::edge(old.clone(), self.state.partners.get(name))), None]);
        }
        declared.into_iter().try_for_each(|(line, edge, bundle)| self.edge(edge, bundle).map_err(at(line)))?;
        self.differences.extend(removed);
        Ok(())
    }

    fn edge(&mut self, new: EdgeRecord, bundle: Option<Bundle>) -> Result<(), Status> {
        let (name, state) = (new.key(), self.state);
        let (old, partner) = (state.edges.get(&name), state.partners.get(&name));
        if let Some(old) = old {
            // A file that names no pin leaves the one that the edge has learned, and so does one that names its successor.
            let present = old.present_pin(partner.map(|held| &**held));
            let pin = new.pin().filter(|pin| Some(*pin) != present).or(old.pin());
            let source = new.source.clone().map(|source| Source { pin, ..source });
            if source != old.source {
                return Err(Status::failed_precondition(format!(
                    "the edge to {name} has another endpoint or pin, and only `federation repin` changes those"
                )));
            }
            // What a source has said since is newer than the bundle that it started from.
            let is_new = |bundle: &Bundle| partner.is_none_or(|held| held.bundle.to_json() != bundle.to_json());
            let bundle = bundle.filter(|bundle| source.is_none() && is_new(bundle));
            if (&new.limits, new.own_bounds, new.expires_at) == (&old.limits, old.own_bounds, old.expires_at)
                && bundle.is_none()
            {
                return Ok(());
            }
            federation::put_edge(self.write, state, "edge.update", EdgeRecord { source, ..new })?;
            bundle.map(|bundle| federation::set_by_hand(self.write, state, &old.domain, bundle)).transpose()?;
        } else {
            federation::start_edge(self.write, state, "edge.add", new, bundle)?;
        }
        let after = self.write.get(&name).map(|edge| Item::edge(edge, self.write.get(&name).as_ref()));
        self.differences.push([old.map(|old| Item::edge(old.clone(), partner)), after]);
        Ok(())
    }

    fn policies(&mut self, declared: Vec<(Line, ValidPolicy)>) -> Result<(), Status> {
        let (mut lines, mut written) = (HashMap::new(), BTreeSet::new());
        for (line, policy) in declared {
            let (audience, shadow, text): (Arc<str>, _, _) =
                (policy.audience.as_str().into(), policy.shadow, policy.text().into());
            if let Some(first) = lines.insert((audience.clone(), shadow), line) {
                return Err(declared_twice(line, first, "policy"));
            }
            if policies::set(self.write, policy) {
                written.insert(audience.clone());
                let before = Item::policy(self.state, &audience, shadow);
                self.differences.push([before, Some(Item::Policy { audience, shadow, text })]);
            }
        }
        for (audience, shadow) in policy_places(self.state) {
            if self.prune
                && !lines.contains_key(&(audience.into(), shadow))
                && self.write.review().is_none_or(|review| review.check_policy(audience).is_ok())
                && policies::remove(self.write, audience, shadow)
            {
                written.insert(audience.into());
                self.differences.push([Item::policy(self.state, audience, shadow), None]);
            }
        }
        policies::check_room(self.write, self.state, written.iter().map(|audience| &**audience))
    }
}

struct Pairing<'a> {
    found: Vec<Option<&'a Arc<Entry>>>,
    /// Empty unless pruning.
    left_over: Vec<&'a Arc<Entry>>,
}

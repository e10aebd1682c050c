//! Approving, rejecting and applying a proposal. Everything is judged again by what holds at that moment.

use std::sync::Arc;

use bonafide_core::{Bundle, Entry, Peer};
use bonafide_proto::v1;
use tonic::Status;

use super::{ApprovalRule, Party, Proposal, describe, digest, not_found, set_rule};
use crate::{
    broker::{self, BrokerRule},
    entries::{self, Creation},
    federation::{self, EdgeRecord},
    log::{Changes, Difference, Write},
    policies,
    roles::{self, Grant, Review, Role},
    state::{Change, Partner, PolicyHead, PolicyVersion, RevocationRecord, State, Stored},
};

/// To its proposer, to those who could approve it, and to a viewer without limits.
pub fn is_visible(review: &mut Review<'_>, caller: &str, proposal: &Proposal) -> bool {
    let state = review.holders.state;
    proposal.proposer.name == caller
        || proposal.changes(state).is_ok_and(|changes| {
            let mut entries = changes.differences.iter().flat_map(|one| one.both::<Entry>());
            let sees_all =
                review.rights.has_whole(Role::Viewer) && entries.all(|entry| review.rights.sees_entry(state, entry));
            sees_all || review.check(&changes).is_ok()
        })
}

/// A refusal of the other party, told to this one.
fn no_longer(party: &Party, part: &'static str) -> impl Fn(Status) -> Status {
    let name = party.name.clone();
    move |refusal| {
        let why = refusal.message().replace("your roles", "its roles").replace("you do", "it does");
        Status::failed_precondition(format!("its {part} {name} may no longer make this change: {why}"))
    }
}

fn outdated(why: &str) -> Status {
    Status::failed_precondition(format!("the proposal is out of date: {why}; reject it, and propose the change again"))
}

pub fn reject(write: &mut Write<'_>, state: &State, id: &str) -> Result<v1::Proposal, Status> {
    let proposal = state.approvals.find(id, write.now.unix())?;
    if *write.actor != *proposal.proposer.name {
        let changes = proposal.changes(state)?;
        write.review().ok_or_else(not_found)?.check(&changes)?;
    }
    proposal.close(write, "proposal.reject");
    Ok(proposal.shown.clone())
}

/// In `write_alone`. Without a peer, the approver is the admin socket.
pub fn approve(write: &mut Write<'_>, state: &State, id: &str, peer: Option<&Peer>) -> Result<v1::Proposal, Status> {
    let mut proposal = (**state.approvals.find(id, write.now.unix())?).clone();
    let (approver, holders) = (Party::of(peer, &write.actor), write.review().ok_or_else(not_found)?.holders.clone());
    if approver.name == proposal.proposer.name {
        return Err(Status::permission_denied("a proposal is approved by another identity than its proposer"));
    }
    if let Some(earlier) = &proposal.approver {
        let name = &earlier.name;
        return Err(Status::failed_precondition(format!(
            "{name} has approved it; its proposer now repeats the command"
        )));
    }
    let changes = proposal.changes(state)?;
    approver.review(&holders)?.check(&changes)?;
    let proposer = proposal.proposer.review(&holders).and_then(|mut review| review.check(&changes));
    proposer.map_err(no_longer(&proposal.proposer, "proposer"))?;

    proposal.shown.approver.clone_from(&approver.name);
    write.audit("proposal.approve", id, proposal.audit_detail());
    if proposal.shown.needs_repeat {
        return Ok(write.put(Proposal { approver: Some(approver), ..proposal }).shown.clone());
    }
    if !proposal.is_current(state) {
        return Err(outdated("what it changes has been changed since"));
    }
    apply(write, state, &changes, proposal.revision).map_err(|status| outdated(status.message()))?;
    if digest(&describe(write, &holders, &write.changes())) != proposal.digest {
        return Err(outdated("it would now do something else than it shows"));
    }
    proposal.close(write, "proposal.apply");
    write.is_approved = true;
    Ok(proposal.shown)
}

/// Lets a repeated call through, once. Its caller has been judged already.
pub(super) fn redeem(
    write: &mut Write<'_>,
    review: &Review<'_>,
    proposal: &Proposal,
    approver: &Party,
    changes: &Changes,
) -> Result<(), Status> {
    let approval = approver.review(&review.holders).and_then(|mut review| review.check(changes));
    approval.map_err(no_longer(approver, "approver"))?;
    proposal.close(write, "proposal.apply");
    Ok(())
}

/// Through the functions that made the records, so that each gets this write's revision, checks and audit record.
fn apply(write: &mut Write<'_>, state: &State, changes: &Changes, made_for: u64) -> Result<(), Status> {
    // Taken out first, so that one entry may take the selectors that another gives up.
    for difference in &changes.differences {
        match difference.sides::<Entry>() {
            (Some(old), None) => entries::delete(write, &old.id, "entry.delete")?,
            (Some(old), Some(_)) => write.delete::<Entry>(&old.id),
            (None, _) => {}
        }
    }
    changes.differences.iter().try_for_each(|difference| apply_one(write, state, difference, made_for))?;
    let heads = changes.differences.iter().filter(|one| one.kind == PolicyHead::KIND);
    let audiences: Vec<_> = heads.map(|one| &*one.key).collect();
    if audiences.is_empty() { Ok(()) } else { policies::check_room(write, state, audiences) }
}

fn new<T: Stored + Clone>(difference: &Difference) -> Option<T> {
    difference.sides::<T>().1.cloned().map(Arc::unwrap_or_clone)
}

fn apply_one(write: &mut Write<'_>, state: &State, difference: &Difference, made_for: u64) -> Result<(), Status> {
    let Difference { kind, key, old, .. } = difference;
    let as_it_is = || Change { kind: *kind, key: key.clone(), record: difference.new.clone() };
    match *kind {
        Entry::KIND => match (difference.sides::<Entry>().0, new::<Entry>(difference)) {
            (Some(old), Some(new)) => _ = entries::replace(write, old, new)?,
            (None, Some(new)) => {
                if let Creation::Similar(similar) = entries::create(write, new)? {
                    return Err(entries::too_similar(&similar));
                }
            }
            (_, None) => {}
        },
        EdgeRecord::KIND => match (difference.sides::<EdgeRecord>().0, new::<EdgeRecord>(difference)) {
            (None, Some(edge)) => _ = federation::put_edge(write, state, "edge.add", edge)?,
            (Some(_), Some(edge)) if edge.source_revision == made_for => {
                write.delete::<EdgeRecord>(key);
                federation::put_edge(write, state, "edge.repin", edge)?;
            }
            (Some(_), Some(edge)) => _ = federation::put_edge(write, state, "edge.update", edge)?,
            (old, None) => old.into_iter().for_each(|old| federation::remove_edge(write, state, &old.domain)),
        },
        Partner::KIND => match difference.sides::<Partner>() {
            (_, Some(new)) => _ = federation::set_by_hand(write, state, &new.domain, (*new.bundle).clone())?,
            (old, None) => old.into_iter().for_each(|old| federation::forget_partner(write, state, &old.domain)),
        },
        PolicyVersion::KIND => match new::<PolicyVersion>(difference) {
            Some(version) => {
                let version = PolicyVersion { created_at: write.now.unix(), ..version };
                write.put_audited("policy.set", version.audience.clone(), version);
            }
            None => write.change(as_it_is()),
        },
        PolicyHead::KIND => _ = new::<PolicyHead>(difference).map(|head| write.put_audited("policy.change", key, head)),
        Grant::KIND => match (difference.sides::<Grant>().0, new::<Grant>(difference)) {
            (_, Some(grant)) => _ = roles::grant(write, state, grant)?,
            (old, None) => old.into_iter().try_for_each(|old| roles::withdraw(write, &old.holder, old.role))?,
        },
        ApprovalRule::KIND => set_rule(write, state, new::<ApprovalRule>(difference).map(|rule| rule.proposal_ttl))?,
        BrokerRule::KIND => _ = new(difference).map(|rule| broker::set_rule(write, state, rule)).transpose()?,
        Bundle::KIND => {
            write.raise_trust_version(false)?;
            new::<Bundle>(difference).map(|bundle| write.put_audited("bundle.append", &state.domain, bundle));
        }
        RevocationRecord::KIND => {
            write.change(as_it_is());
            if let Some(own) = old.as_ref().and_then(RevocationRecord::from_record).and_then(|one| one.own.as_ref()) {
                write.audit("revocation.lift", &own.subject, Vec::new());
                write.raise_trust_version(false)?;
            }
        }
        _ => return Err(Status::failed_precondition("this release can't apply it")),
    }
    Ok(())
}

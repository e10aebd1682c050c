//! Holding changes back until a second identity has approved them.
//!
//! A write that needs approval is run, judged and taken back, and its difference is stored as a proposal. Approval
//! applies that. A call whose answer is a secret, such as an invite, is repeated by its proposer instead.

mod decide;
mod describe;
mod proposal;

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use bonafide_core::{Peer, key::Fingerprint};
use bonafide_proto::{convert::Invalid, v1};
pub use decide::{approve, is_visible, reject};
use describe::{Need, describe};
pub use proposal::Proposal;
use proposal::{Party, Step};
use prost::Message;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    entries,
    log::{Changes, Write},
    roles::Review,
    state::State,
};

/// In seconds.
const PROPOSAL_TTLS: RangeInclusive<u32> = 1..=7 * 24 * 3600;
const MAX_PROPOSAL_BYTES: usize = 4 << 20;
/// How many may wait, and their bytes together.
const ROOM_FOR_EACH: (usize, usize) = (100, 8 << 20);
const ROOM_FOR_ALL: (usize, usize) = (1000, 64 << 20);
pub const HEADER: &str = "bonafide-proposal";

/// It is stored while approvals are required.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApprovalRule {
    /// The revision since which they are.
    since: u64,
    proposal_ttl: u32,
}

#[derive(Default)]
pub struct Approvals {
    pub rule: Option<Arc<ApprovalRule>>,
    /// With those that have expired since the last was made.
    pub proposals: BTreeMap<Arc<str>, Arc<Proposal>>,
}

impl Approvals {
    pub fn open(&self, unix: i64) -> impl Iterator<Item = &Arc<Proposal>> {
        self.proposals.values().filter(move |proposal| !proposal.is_expired(unix))
    }

    pub fn find(&self, id: &str, unix: i64) -> Result<&Arc<Proposal>, Status> {
        match self.proposals.get(id) {
            Some(proposal) if proposal.is_expired(unix) => {
                Err(Status::failed_precondition(format!("proposal {id} has expired; propose the change again")))
            }
            found => found.ok_or_else(not_found),
        }
    }

    pub fn rule_message(&self) -> v1::ApprovalRule {
        let proposal_ttl = self.rule.as_ref().map_or(0, |rule| rule.proposal_ttl);
        v1::ApprovalRule { required: self.rule.is_some(), proposal_ttl }
    }
}

pub fn not_found() -> Status {
    Status::not_found("no open proposal that you may see has this ID")
}

/// In `write_alone`. Without a lifetime for proposals, it ends the requirement.
pub fn set_rule(write: &mut Write<'_>, state: &State, proposal_ttl: Option<u32>) -> Result<(), Status> {
    let old = state.approvals.rule.as_deref();
    match proposal_ttl {
        _ if old.map(|old| old.proposal_ttl) == proposal_ttl => {}
        Some(ttl) if !PROPOSAL_TTLS.contains(&ttl) => {
            return Err(Invalid::new("lifetime", "a proposal lasts from 1s to 7 days").into());
        }
        Some(proposal_ttl) => {
            let since = old.map_or(write.revision, |old| old.since);
            write.put_audited("approvals.require", &state.domain, ApprovalRule { since, proposal_ttl });
        }
        None => {
            write.delete::<ApprovalRule>("");
            write.audit("approvals.waive", &state.domain, Vec::new());
        }
    }
    Ok(())
}

/// For a write that is within its caller's rights, while approvals are required. If it must wait, the write becomes
/// that of its proposal, and this gives the caller's answer.
pub fn gate(
    write: &mut Write<'_>,
    review: &Review<'_>,
    peer: Option<&Peer>,
    changes: &Changes,
) -> Result<Option<Status>, Status> {
    let (state, unix) = (review.holders.state, write.now.unix());
    let need = Need::of(changes);
    let Some(rule) = state.approvals.rule.as_ref().filter(|_| need != Need::Nothing) else { return Ok(None) };
    let Some(peer) = peer else {
        write.audit("approval.bypass", &state.domain, b"through the admin socket".to_vec());
        return Ok(None);
    };
    if need == Need::AdminSocket {
        return Err(Status::permission_denied("while approvals are required, only the admin socket may do this"));
    }
    let proposer = Party::of(Some(peer), &write.actor);
    proposer.review(&review.holders)?;

    let described = describe(write, &review.holders, changes);
    let (digest, needs_repeat) = (digest(&described), need == Need::Repeat);
    let is_same = |one: &&Arc<Proposal>| {
        one.proposer.name == proposer.name && one.digest == digest && (needs_repeat || one.is_current(state))
    };
    if let Some(same) = state.approvals.open(unix).find(is_same) {
        if let Some(approver) = &same.approver {
            return decide::redeem(write, review, same, approver, changes).map(|()| None);
        }
        // A controller asks again and again.
        write.discard();
        return Ok(Some(waits(&same.shown)));
    }

    let shown = v1::Proposal {
        id: entries::new_id(write.now.unix_millis),
        proposer: proposer.name.clone(),
        created_at: unix,
        expires_at: unix + i64::from(rule.proposal_ttl),
        needs_repeat,
        ..described
    };
    let steps = changes.differences.iter().filter(|one| Need::of_one(one, changes) > Need::Nothing);
    let proposal = Proposal {
        shown,
        steps: steps.map(|one| Step::of(state, one)).collect(),
        mint: changes.mint.as_ref().map(Into::into),
        digest,
        revision: write.revision,
        proposer,
        approver: None,
    };
    check_room(&state.approvals, &proposal, unix)?;
    write.discard();
    for expired in state.approvals.proposals.values().filter(|one| one.is_expired(unix)) {
        expired.close(write, "proposal.expire");
    }
    write.audit("proposal.create", &proposal.shown.id, proposal.audit_detail());
    Ok(Some(waits(&write.put(proposal).shown)))
}

/// Of all that an approver is shown, in whatever order.
fn digest(described: &v1::Proposal) -> String {
    let part = |change: &v1::ProposedChange| Fingerprint::of(&change.encode_to_vec()).to_string();
    let mut parts: Vec<_> = described.changes.iter().map(part).chain(described.gives.iter().cloned()).collect();
    parts.sort_unstable();
    Fingerprint::of(parts.join(" ").as_bytes()).to_string()
}

fn check_room(approvals: &Approvals, new: &Proposal, unix: i64) -> Result<(), Status> {
    let bytes = new.encoded_len();
    if bytes > MAX_PROPOSAL_BYTES {
        return Err(Status::resource_exhausted("a proposal takes at most 4 MiB; make the change in smaller parts"));
    }
    for (whose, (most, most_bytes), only_own) in [("you", ROOM_FOR_EACH, true), ("a domain", ROOM_FOR_ALL, false)] {
        let counted = approvals.open(unix).filter(|one| !only_own || one.proposer.name == new.proposer.name);
        let sizes: Vec<_> = counted.map(|one| one.encoded_len()).collect();
        if sizes.len() >= most || sizes.iter().sum::<usize>() + bytes > most_bytes {
            return Err(Status::resource_exhausted(format!(
                "{whose} may have at most {most} open proposals, of {} MiB together; `bonafide proposal reject` some",
                most_bytes >> 20
            )));
        }
    }
    Ok(())
}

fn waits(v1::Proposal { id, needs_repeat, .. }: &v1::Proposal) -> Status {
    let then = if *needs_repeat { ", and then you repeat this command" } else { "" };
    let mut status = Status::failed_precondition(format!(
        "not applied yet: it waits as proposal {id} until another identity runs `bonafide proposal approve {id}`{then}"
    ));
    if let Ok(id) = id.parse() {
        status.metadata_mut().insert(HEADER, id);
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_size(proposer: usize, bytes: usize) -> Arc<Proposal> {
        let mut proposal = Proposal { proposer: Party::of(None, &proposer.to_string()), ..Proposal::default() };
        while proposal.encoded_len() != bytes {
            proposal.digest = "x".repeat(proposal.digest.len() + bytes - proposal.encoded_len());
        }
        proposal.into()
    }

    /// No caller can tell a stored proposal's size to the byte.
    #[test]
    fn proposals_fill_their_room_to_the_byte() {
        const MIB: usize = 1 << 20;
        for (proposer, count, room) in [(0, 0, 4 * MIB), (0, 7, MIB), (1, 63, MIB)] {
            let open = of_size(proposer, MIB);
            let proposals = (0..count).map(|number| (number.to_string().into(), open.clone())).collect();
            let approvals = Approvals { rule: None, proposals };
            let fits = |bytes| check_room(&approvals, &of_size(0, bytes), 0).is_ok();
            assert_eq!([room, room + 1].map(fits), [true, false], "beside {count}");
        }
    }
}

//! `bonafide.v1.Approvals`.

use std::{collections::HashSet, sync::Arc};

use bonafide_core::SpiffeId;
use bonafide_proto::v1::{self, approvals_server::Approvals, declaration::Item};
use bonafide_tls::clock;
use tonic::Request;

use super::{Api, Reply, reply};
use crate::{
    access::Caller,
    approvals::{self, Proposal},
    nodes::without_tokens,
    roles::{Holders, Review},
    state::State,
};

impl Api {
    fn holders<'a>(&self, state: &'a State) -> Holders<'a> {
        Holders { state, admin_ids: self.settings.admin_ids.as_slice().into(), unix: clock::now().unix() }
    }

    /// It takes the state anew for each proposal, so that no write waits for a whole list.
    fn may_see(&self, caller: &Caller, proposal: &Proposal) -> bool {
        let state = self.log.state();
        let mut review = Review::new(caller.rights().clone(), self.holders(&state));
        caller.admin().is_ok_and(|actor| approvals::is_visible(&mut review, &actor, proposal))
    }

    /// Being able to approve one entry of a node must not be enough to join as that node.
    fn show_to(&self, caller: &Caller, mut proposal: v1::Proposal) -> Reply<v1::Proposal> {
        let state = self.log.state();
        for side in proposal.changes.iter_mut().flat_map(|one| [&mut one.before, &mut one.after]).flatten() {
            if let Some(Item::Entry(entry)) = side.declaration.as_mut().and_then(|one| one.item.as_mut())
                && entry.parent.parse::<SpiffeId>().is_ok_and(|parent| caller.rights().hides_parent(&state, &parent))
            {
                entry.parent = without_tokens(&entry.parent);
                entry.selectors.iter_mut().for_each(|selector| *selector = without_tokens(selector));
            }
        }
        reply(proposal)
    }

    /// What would make the requirement weaker or more awkward than it seems.
    fn approval_warnings(&self) -> Vec<String> {
        let state = self.log.state();
        let holders = self.holders(&state);
        let writers: HashSet<_> = holders.all().filter(|id| holders.rights_of(id).may_write()).collect();
        let (few, invites) = (writers.len() < 2, state.tokens.len());
        let few = few.then(|| "fewer than two IDs may change anything, so only the admin socket can approve".into());
        let open = format!("{invites} invites from before are still open, and nobody has approved them");
        few.into_iter().chain((invites > 0).then_some(open)).collect()
    }
}

#[tonic::async_trait]
impl Approvals for Api {
    async fn set_approvals(&self, request: Request<v1::ApprovalRule>) -> Reply<v1::SetApprovalsResponse> {
        let (actor, rule) = (Caller::of(&request)?.admin()?, request.into_inner());
        let ttl = rule.required.then_some(rule.proposal_ttl);
        self.log.write_alone(actor, move |write, state| approvals::set_rule(write, state, ttl)).await?;
        reply(v1::SetApprovalsResponse { warnings: if ttl.is_some() { self.approval_warnings() } else { Vec::new() } })
    }

    async fn list_proposals(&self, request: Request<v1::ListProposalsRequest>) -> Reply<v1::ProposalList> {
        self.log.catch_up().await?;
        let caller = Caller::of(&request)?;
        let open: Vec<_> = self.log.state().approvals.open(clock::now().unix()).cloned().collect();
        let outline =
            |one: &Arc<Proposal>| v1::Proposal { changes: Vec::new(), gives: Vec::new(), ..one.shown.clone() };
        let proposals = open.iter().filter(|one| self.may_see(caller, one)).map(outline).collect();
        reply(v1::ProposalList { proposals, rule: Some(self.log.state().approvals.rule_message()) })
    }

    async fn get_proposal(&self, request: Request<v1::ProposalName>) -> Reply<v1::Proposal> {
        self.log.catch_up().await?;
        let proposal = self.log.state().approvals.find(&request.get_ref().id, clock::now().unix())?.clone();
        let caller = Caller::of(&request)?;
        if self.may_see(caller, &proposal) {
            self.show_to(caller, proposal.shown.clone())
        } else {
            Err(approvals::not_found())
        }
    }

    async fn approve_proposal(&self, request: Request<v1::ProposalName>) -> Reply<v1::Proposal> {
        let caller = Caller::of(&request)?;
        let (actor, peer, id) = (caller.admin()?, caller.connection.peer(), request.get_ref().id.clone());
        let write =
            self.log.write_alone(actor, move |write, state| approvals::approve(write, state, &id, peer.as_ref()));
        self.show_to(caller, write.await?)
    }

    async fn reject_proposal(&self, request: Request<v1::ProposalName>) -> Reply<v1::Proposal> {
        let (caller, id) = (Caller::of(&request)?, request.get_ref().id.clone());
        let write = self.log.write_alone(caller.admin()?, move |write, state| approvals::reject(write, state, &id));
        self.show_to(caller, write.await?)
    }
}

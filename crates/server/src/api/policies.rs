//! `bonafide.v1.Policies`.

use std::{ops::Bound, sync::Arc};

use bonafide_proto::{
    convert::Invalid,
    policy_stream::PolicySender,
    trust_stream::TrustSender,
    v1::{self, change_policy_request::Change, policies_server::Policies},
};
use bonafide_tls::clock;
use tonic::{Request, Status};

use super::{Api, MAX_PAGE_ITEMS, Reply, check_batch, page, reply};
use crate::{
    access::Caller,
    log::{Actor, Write},
    policies::{self, ValidPolicy},
    state::{PolicyHead, PolicyVersion, State, version_key},
};

fn summary(head: &PolicyHead) -> v1::PolicyStatus {
    v1::PolicyStatus { audience: head.audience.clone(), active: head.active, shadow: head.shadow, ..Default::default() }
}

fn with_history(head: &PolicyHead, find: impl Fn(&str) -> Option<Arc<PolicyVersion>>) -> v1::PolicyStatus {
    let kept = head.kept.iter().filter_map(|version| find(&version_key(&head.audience, *version)));
    let history = kept.map(|one| v1::policy_status::Version {
        version: one.version,
        created_at: one.created_at,
        actor: one.actor.to_string(),
        copy_of: one.copy_of,
    });
    v1::PolicyStatus { history: history.collect(), ..summary(head) }
}

impl Api {
    /// `change` says whether it changed anything.
    async fn write_policy(
        &self,
        actor: Actor,
        audience: String,
        change: impl FnOnce(&mut Write<'_>, &str) -> Result<bool, Status> + Send + 'static,
    ) -> Reply<v1::PolicyStatus> {
        let write = self.log.write_alone(actor, move |write, state: &State| {
            write.review().map_or(Ok(()), |review| review.check_policy(&audience))?;
            let changed = change(write, &audience)?;
            let head = write.get::<PolicyHead>(&audience).ok_or_else(|| policies::no_policy(&audience, false))?;
            policies::check_room(write, state, [audience.as_str()])?;
            let unserved = state.entries.serving(&audience).next().is_none();
            Ok(v1::PolicyStatus { changed, unserved, ..with_history(&head, |key| write.get(key)) })
        });
        reply(write.await?)
    }
}

#[tonic::async_trait]
impl Policies for Api {
    async fn set_policy(&self, request: Request<v1::SetPolicyRequest>) -> Reply<v1::PolicyStatus> {
        let actor = Caller::of(&request)?.admin()?;
        let policy = ValidPolicy::new(request.into_inner()).await?;
        self.write_policy(actor, policy.audience.clone(), |write, _| Ok(policies::set(write, policy))).await
    }

    async fn change_policy(&self, request: Request<v1::ChangePolicyRequest>) -> Reply<v1::PolicyStatus> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let (change, version) = (request.change(), request.version);
        self.write_policy(actor, request.audience, move |write, audience| {
            let found =
                |found: bool, shadow| found.then_some(true).ok_or_else(|| policies::no_policy(audience, shadow));
            match change {
                Change::RollBack => policies::roll_back(write, audience, version),
                Change::PromoteShadow => policies::promote(write, audience).map(|()| true),
                Change::DropShadow => found(policies::remove(write, audience, true), true),
                Change::Remove => {
                    found(policies::remove(write, audience, false) | policies::remove(write, audience, true), false)
                }
                Change::Unspecified => Err(Invalid::new("change", "it is not one that this release knows").into()),
            }
        })
        .await
    }

    async fn get_policy(&self, request: Request<v1::GetPolicyRequest>) -> Reply<v1::StoredPolicy> {
        let rights = Caller::of(&request)?.rights().clone();
        let (v1::GetPolicyRequest { audience, version, shadow }, state) = (request.into_inner(), self.log.state());
        let head = state.policies.get(audience.as_str()).filter(|_| rights.sees_audience(&audience));
        let head = head.ok_or_else(|| policies::no_policy(&audience, shadow))?;
        let text = |version| {
            let stored = state.policy_version(&audience, version);
            let text = stored.map(|stored| v1::policy_update::Text { version, text: Some(stored.text.to_string()) });
            text.ok_or_else(|| policies::not_kept(&audience, version))
        };
        let text = version.or(head.in_use(shadow)).map(text).transpose()?;
        reply(v1::StoredPolicy {
            status: Some(with_history(head, |key| state.policy_versions.get(key).cloned())),
            text,
        })
    }

    async fn list_policies(&self, request: Request<v1::ListPoliciesRequest>) -> Reply<v1::ListPoliciesResponse> {
        let (rights, state) = (Caller::of(&request)?.rights(), self.log.state());
        let rest = (Bound::Excluded(request.get_ref().page_token.as_str()), Bound::Unbounded);
        let heads = state
            .policies
            .range::<str, _>(rest)
            .map(|(_, head)| head)
            .filter(|head| rights.sees_audience(&head.audience));
        let in_use = heads.filter(|head| head.active.or(head.shadow).is_some()).map(|head| summary(head));
        let (policies, next_page_token) =
            page(in_use, MAX_PAGE_ITEMS, |one| one.audience.len(), |one| one.audience.clone());
        reply(v1::ListPoliciesResponse { policies, next_page_token })
    }

    async fn get_rules(&self, request: Request<v1::GetRulesRequest>) -> Reply<v1::GetRulesResponse> {
        let audiences = request.into_inner().audiences;
        check_batch(&audiences)?;
        let (state, now) = (self.log.state(), clock::uptime());
        let (trust, texts) = (state.trust().clone(), state.policy_texts(&audiences));
        drop(state);
        let trust = Some(TrustSender::new(now).update(trust, now));
        reply(v1::GetRulesResponse { trust, policies: PolicySender::default().update(texts) })
    }
}

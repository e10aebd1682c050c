//! `bonafide.v1.Revoker`.

use std::time::Duration;

use bonafide_core::Target;
use bonafide_proto::{
    convert::Invalid,
    v1::{self, revoker_server::Revoker},
};
use tonic::{Request, Status};

use super::{Api, Reply, check_batch, reply, search::Search};
use crate::{access::Caller, revoke, state::RevocationRecord};

const LONGEST_DRILL: Duration = Duration::from_mins(10);

fn list<'a>(records: impl Iterator<Item = &'a RevocationRecord>, next_page_token: String) -> Reply<v1::RevocationList> {
    reply(v1::RevocationList { revocations: records.map(Into::into).collect(), next_page_token, ..Default::default() })
}

#[tonic::async_trait]
impl Revoker for Api {
    async fn revoke(&self, request: Request<v1::RevokeRequest>) -> Reply<v1::RevocationList> {
        let (actor, v1::RevokeRequest { subjects, reason, reissue, typed }) =
            (Caller::of(&request)?.admin()?, request.into_inner());
        check_batch(&subjects)?;
        if subjects.is_empty() {
            return Err(Invalid::new("revocation", "it has no subject").into());
        }
        let mut warnings = Vec::new();
        if typed {
            self.check_serials(&subjects).await?;
            let state = self.log.state();
            for subject in &subjects {
                let (target, _) = revoke::resolve(&state, subject)?;
                let is_templated =
                    || matches!(&target, Target::Id(id) if state.entries.templates().any(|one| one.could_give(id)));
                warnings.extend(revoke::doubt(&state, &target)?.filter(|_| !is_templated()));
            }
        }
        let log = self.log.urgent();
        let write = log.write_alone(actor.clone(), move |write, state| {
            let targets =
                subjects.iter().map(|subject| revoke::resolve(state, subject)).collect::<Result<Vec<_>, _>>()?;
            if let Some((_, name)) = targets.iter().find(|(target, _)| reissue && write.blocks(target)) {
                return Err(Status::failed_precondition(format!(
                    "{name} is blocked, so nothing can be reissued; lift it first"
                )));
            }
            revoke::add(write, state, targets, &reason, !reissue)
        });
        let records = write.await?;
        tracing::info!(
            by = &*actor,
            subjects = records.len(),
            revision = records.first().map(|one| one.revocation.revision),
            "revoked"
        );
        let revocations = records.iter().map(|record| (&**record).into()).collect();
        reply(v1::RevocationList { revocations, warnings, ..Default::default() })
    }

    async fn lift(&self, request: Request<v1::RevocationSubject>) -> Reply<v1::RevocationList> {
        let write = self.log.write_alone(Caller::of(&request)?.admin()?, move |write, state| {
            let (target, name) = revoke::resolve(state, request.get_ref())?;
            revoke::lift(write, state, &target, &name)
        });
        list(write.await?.iter(), String::new())
    }

    async fn list_revocations(&self, request: Request<v1::ListRevocationsRequest>) -> Reply<v1::RevocationList> {
        let (rights, state) = (Caller::of(&request)?.rights(), self.log.state());
        let v1::ListRevocationsRequest { page_token, browse } = request.get_ref();
        let all: Box<dyn Iterator<Item = _>> = match browse {
            Some(_) => Box::new(revoke::own_newest_first(&state, page_token)),
            None => Box::new(revoke::own(&state, page_token)),
        };
        let (found, next) = Search::new(browse.as_ref())?.page(
            all.filter(|(_, record, _)| rights.sees_revocation(&state, record)),
            |(.., own), text| text.add([&own.subject, &own.reason, &own.actor]),
            |(.., own)| own.subject.len() + own.reason.len() + own.actor.len(),
            |(key, ..)| key.to_string(),
        );
        let mut answer = list(found.into_iter().map(|(_, record, _)| &**record), next)?.into_inner();
        if browse.is_some() {
            let revisions = self.confirmed_revisions(&state, |node| rights.sees_node(&state, node));
            let have = |one: &v1::RevocationInfo| revisions.len() - revisions.partition_point(|at| *at < one.revision);
            answer.confirmed = answer.revocations.iter().map(|one| have(one) as u64).collect();
            answer.nodes = revisions.len() as u64;
        }
        reply(answer)
    }

    async fn get_progress(&self, request: Request<v1::GetProgressRequest>) -> Reply<v1::Progress> {
        let (rights, state) = (Caller::of(&request)?.rights(), self.log.state());
        let wanted = request.get_ref().subject.as_ref().map(|subject| revoke::resolve(&state, subject)).transpose()?;
        let latest = wanted.as_ref().and_then(|(target, _)| state.revocations.latest_carried(&state.domain, target));
        let mut newest_first = latest
            .into_iter()
            .chain(revoke::own(&state, "").rev().map(|(_, record, _)| record))
            .filter(|record| rights.sees_revocation(&state, record));
        let record =
            newest_first.find(|record| wanted.as_ref().is_none_or(|(target, _)| record.revocation.target == *target));
        let record = record.ok_or_else(|| match &wanted {
            Some((_, name)) => Status::not_found(format!("{name} is not revoked")),
            None => Status::not_found("nothing is revoked"),
        })?;
        let mut nodes = self.progress_of(&state, record.revocation.revision);
        let is_visible = |id: &str| state.nodes.get(id).is_some_and(|node| rights.sees_node(&state, node));
        for node in nodes.iter_mut().filter(|node| !is_visible(&node.id)) {
            (node.id, node.aliases) = ("a node outside your roles".into(), Vec::new());
        }
        let (confirmed, unconfirmed): (Vec<_>, _) = nodes.into_iter().partition(|node| node.waiting.is_empty());
        reply(v1::Progress { revocation: Some((&**record).into()), confirmed: confirmed.len() as u64, unconfirmed })
    }

    async fn drill(&self, request: Request<v1::DrillRequest>) -> Reply<v1::DrillResult> {
        let timeout = Duration::from_millis(request.get_ref().timeout_ms).min(LONGEST_DRILL);
        reply(self.0.drill(Caller::of(&request)?.admin()?, timeout).await?)
    }
}

//! How far a revocation has come, and a drill that times one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bonafide_core::{Refusal, SpiffeId, Target, migration::DRILL_AUDIENCE, verify_jwt};
use bonafide_proto::{convert::Invalid, v1};
use bonafide_tls::clock;
use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use tonic::Status;

use crate::{
    Context, entries,
    log::Actor,
    replicas::Presence,
    state::{Node, Standing, State},
};

const TOKEN_SECONDS: u32 = 300;

/// Whether the node serves workloads, and so must learn of a revocation.
pub fn is_serving(state: &State, node: &Node) -> bool {
    node.standing == Standing::Active && !state.revocations.blocks(&Target::Node(node.number))
}

fn serving(state: &State) -> impl Iterator<Item = &Arc<Node>> {
    state.nodes.listed("").filter(|node| is_serving(state, node))
}

fn micros(since: Instant) -> u64 {
    since.elapsed().as_micros().try_into().unwrap_or(u64::MAX)
}

impl Context {
    /// The revision that each serving node among `these` has confirmed, lowest first.
    pub fn confirmed_revisions(&self, state: &State, these: impl Fn(&Node) -> bool) -> Vec<u64> {
        let mut revisions: Vec<_> =
            serving(state).filter(|node| these(node)).map(|node| self.presence(node).progress.revision).collect();
        revisions.sort_unstable();
        revisions
    }

    /// Each serving node, with why it has not confirmed `revision` if it has not.
    pub fn progress_of(&self, state: &State, revision: u64) -> Vec<v1::NodeProgress> {
        let describe = |node: &Arc<Node>| {
            let Presence { connected, progress } = self.presence(node);
            let waiting = match node.key {
                None => "spire-agent",
                Some(_) if progress.revision >= revision => "",
                Some(_) if connected => "behind",
                Some(_) => "disconnected",
            };
            let aliases = state.aliases_of(node).map(SpiffeId::to_string).collect();
            v1::NodeProgress { id: node.id.to_string(), aliases, waiting: waiting.into(), micros: None }
        };
        serving(state).map(describe).collect()
    }

    /// A new ID that no workload has, and a token of it, for a drill to revoke.
    pub async fn drill_token(&self) -> Result<(SpiffeId, String), Status> {
        let path = format!("/spire/drill/{}", entries::new_id(clock::now().unix_millis));
        let id = SpiffeId::from_parts(self.settings.domain.as_str(), &path)
            .map_err(|error| Invalid::new("drill ID", error))?;
        let permit = self.permit_for_id(id.clone(), Vec::new(), TOKEN_SECONDS)?;
        Ok((id, self.issue_jwt(permit, &[DRILL_AUDIENCE.into()]).await?.token))
    }

    pub async fn drill(&self, actor: Actor, timeout: Duration) -> Result<v1::DrillResult, Status> {
        let (id, token) = self.drill_token().await?;
        let verify = || verify_jwt(&token, DRILL_AUDIENCE, self.log.state().trust(), clock::now());
        verify().map_err(|refusal| Status::internal(format!("the drill's token was refused too early: {refusal}")))?;

        let (started, targets) = (Instant::now(), vec![(Target::Id(id.clone()), id.to_string())]);
        let records = self
            .log
            .urgent()
            .write_alone(actor, |write, state| super::add(write, state, targets, "drill", false))
            .await?;
        let record = records.first().ok_or_else(|| Status::internal("the drill revoked nothing"))?;
        if !matches!(verify(), Err(Refusal::Revoked(_))) {
            return Err(Status::internal("the drill's token is still accepted after its revocation"));
        }
        let (server_micros, revision, followers) = (micros(started), record.revocation.revision, self.log.followers());

        let connected: Vec<_> =
            serving(&self.log.state()).filter(|node| self.presence(node).connected).cloned().collect();
        let confirmation = |node: Arc<Node>| async move {
            let mut reports = self.replicas.changes();
            let mut own = followers.watch(&node.id).filter(|_| followers.is_connected(&node.id));
            while self.presence(&node).progress.revision < revision {
                tokio::select! {
                    changed = reports.changed() => changed.ok()?,
                    Some(changed) = OptionFuture::from(own.as_mut().map(|own| own.changed())) => changed.ok()?,
                }
            }
            Some((node.id.to_string(), micros(started)))
        };
        let confirmations = connected.into_iter().map(confirmation).collect::<FuturesUnordered<_>>();
        let in_time = confirmations.take_until(tokio::time::sleep(timeout)).filter_map(std::future::ready);
        let times: std::collections::HashMap<_, _> = in_time.collect().await;

        let mut nodes = self.progress_of(&self.log.state(), revision);
        for node in nodes.iter_mut().filter(|node| node.waiting.is_empty()) {
            node.micros = Some(times.get(&node.id).copied().unwrap_or_else(|| micros(started)));
        }
        Ok(v1::DrillResult { revocation: Some((&**record).into()), server_micros, nodes })
    }
}

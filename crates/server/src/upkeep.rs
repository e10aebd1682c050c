//! What the server does unasked: removing what has run out.

use std::{sync::Arc, time::Duration};

use bonafide_core::{
    Now, Target,
    time::{CLOCK_SKEW_SECONDS, seconds},
};
use bonafide_store::Retention;
use bonafide_tls::clock;
use tonic::Status;

use crate::{
    Context, entries,
    log::{SERVER_ACTOR, Write},
    nodes,
    replicas::Lease,
    revoke,
    state::{JoinToken, Node, Standing, State},
};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);
/// Rare, since dropping a revocation sends every agent and partner the whole list again.
const SWEEP_INTERVAL: Duration = Duration::from_mins(10);
/// A replica that has missed more than this many commits reads the whole store again.
const KEPT_COMMITS: u32 = 100_000;
/// How long `status` goes on showing a replica that stopped without a word.
const REPLICA_RETENTION: Duration = Duration::from_hours(1);
const MAX_EXPIRED_PER_WRITE: usize = 10_000;

/// The wall clock, but never ahead of where it would be had it not been stepped since `start`.
/// Removal can't be undone, so a clock that jumps forward must not hurry it.
fn steady_unix(start: Now, now: Now) -> i64 {
    now.unix().min(start.unix() + seconds(now.uptime.since(start.uptime)) + 1)
}

fn remove_expired(write: &mut Write<'_>, state: &State, unix: i64) -> Result<(), Status> {
    for (key, token) in state.tokens.iter().filter(|(_, token)| token.expires_at <= unix) {
        write.delete::<JoinToken>(key);
        write.audit("invite.expire", "", Vec::new());
        if !token.replaces {
            nodes::delete_token_aliases(write, state, &token.node_id);
        }
    }
    for id in state.entries.expired(unix).take(MAX_EXPIRED_PER_WRITE) {
        // It may have gone just now, as a token's alias.
        let _not_found = entries::delete(write, id, "entry.expire");
    }
    Ok(())
}

fn sweep(write: &mut Write<'_>, state: &State, unix: i64) -> Result<(), Status> {
    let all_ran_out = unix - write.meta()?.longest_ttl - CLOCK_SKEW_SECONDS;
    for node in state.nodes.all() {
        if matches!(node.standing, Standing::Evicted { at } if at < all_ran_out)
            && !write.blocks(&Target::Node(node.number))
        {
            write.delete::<Node>(node.id.as_str());
            write.audit("node.forget", &node.id, Vec::new());
        }
    }
    revoke::let_go(write, state, unix)
}

/// Evicts the nodes whose last SVID expired before `unix`. A ban or a revocation stays as it is.
fn evict_dead(write: &mut Write<'_>, state: &State, unix: i64) -> Result<(), Status> {
    let is_dead = |node: &&Arc<Node>| {
        node.standing == Standing::Active
            && node.next_svid.unwrap_or(node.svid).expires_at < unix
            && !state.revocations.blocks(&Target::Node(node.number))
    };
    state.nodes.all().filter(is_dead).try_for_each(|node| nodes::evict(write, state, &node.id))
}

impl Context {
    async fn prune(&self, unix: i64) -> Result<(), Status> {
        let settings = &self.settings;
        let dead_before = unix.saturating_sub(seconds(settings.node_retention));
        self.log.write_alone(SERVER_ACTOR, move |write, state| evict_dead(write, state, dead_before)).await?;
        self.log.write_alone(SERVER_ACTOR, move |write, state| sweep(write, state, unix)).await?;
        // The CRL names certificates until they have expired for a slow clock too.
        let expired_before = unix.saturating_sub(seconds(settings.ledger_retention).max(CLOCK_SKEW_SECONDS));
        let silence = REPLICA_RETENTION.max(2 * settings.bounds.revocation_bound);
        let retention = Retention { commits: KEPT_COMMITS, expired_before, silence };
        while self.log.errand(move |store| store.prune(retention)).await? {}
        if let Some(kept) = settings.audit_retention {
            self.prune_trail(unix.saturating_sub(seconds(kept))).await?;
        }
        Ok(())
    }

    /// Why this server can't serve, if it can't.
    pub fn readiness(&self) -> Result<(), String> {
        if self.shutdown.has_begun() {
            Err("the server is shutting down".into())
        } else if let Err(cause) = self.can_sign() {
            Err(cause)
        } else if !self.log.state().has_store(clock::now()) {
            Err("the store has taken no write within the revocation bound".into())
        } else if self.own_svid_is_refused() {
            Err("the server has no valid SVID of its own".into())
        } else {
            Ok(())
        }
    }

    /// A write that fails is logged by the writer, and tried again next time round.
    pub async fn tidy(self: Arc<Self>) {
        let (start, mut swept) = (clock::now(), clock::uptime());
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            if !self.holds(Lease::Prune) {
                continue;
            }
            let now = clock::now();
            let unix = steady_unix(start, now);
            let any_expired = {
                let state = self.log.state();
                state.entries.expired(unix).next().is_some()
                    || state.tokens.values().any(|token| token.expires_at <= unix)
            };
            if any_expired {
                let _ =
                    self.log.write_alone(SERVER_ACTOR, move |write, state| remove_expired(write, state, unix)).await;
            }
            let shortest = self.settings.node_retention.min(self.settings.audit_retention.unwrap_or(Duration::MAX));
            if now.uptime.since(swept) >= SWEEP_INTERVAL.min(shortest) {
                swept = now.uptime;
                let _ = self.prune(unix).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bonafide_core::{Bounds, SpiffeId, Uptime};
    use bonafide_store::Store;

    use super::*;
    use crate::{
        log::Log,
        state::{Meta, NodeSvid},
    };

    #[test]
    fn a_clock_that_jumps_forward_removes_nothing_early() {
        let at = |unix: i64, uptime: i64| Now { unix_millis: unix * 1000, uptime: Uptime::from_millis(uptime * 1000) };
        assert_eq!(steady_unix(at(1000, 0), at(1060, 60)), 1060);
        assert_eq!(steady_unix(at(1000, 0), at(900_000, 60)), 1061);
        assert_eq!(steady_unix(at(1000, 0), at(500, 60)), 500);
    }

    #[tokio::test]
    async fn a_sweep_forgets_an_evicted_node_but_never_a_banned_or_revoked_one() {
        let directory = tempfile::tempdir().unwrap();
        let state = State::new("a.test".parse().unwrap(), Bounds::default());
        let log = Log::open(Store::open(&directory.path().join("store")).unwrap(), state).unwrap();
        let fill = |write: &mut Write<'_>, state: &State| {
            let domain = state.domain.clone();
            write.put(Meta { domain, last_node_number: 3, trust_version: 0, last_removal: 0, longest_ttl: 3600 });
            let evicted = Standing::Evicted { at: 0 };
            for (number, standing) in [(1, Standing::Banned), (2, evicted), (3, evicted)] {
                write.put(Node {
                    id: format!("spiffe://a.test/spire/agent/{number}").parse().unwrap(),
                    number,
                    standing,
                    attestation_type: "x509pop".into(),
                    selectors: Vec::new(),
                    reattestable: true,
                    key: None,
                    svid: NodeSvid { serial: "01".parse().unwrap(), expires_at: 0, key: None },
                    next_svid: None,
                    agent_version: String::new(),
                });
            }
            write.put(nodes::FirstUse { node: "spiffe://a.test/spire/agent/3".parse().unwrap() });
            revoke::add(write, state, vec![(Target::Node(2), String::new())], "", true).map(drop)
        };
        log.write_alone("test", fill).await.unwrap();
        log.write_alone("test", |write, state| sweep(write, state, i64::MAX)).await.unwrap();
        assert_eq!(log.state().nodes.all().map(|node| node.number).collect::<Vec<_>>(), [1, 2]);
        assert_eq!(log.state().first_uses.len(), 1, "its evidence stays used");
    }

    #[tokio::test]
    async fn a_revocation_is_carried_for_the_longest_lifetime_and_its_block_until_it_is_lifted() {
        let directory = tempfile::tempdir().unwrap();
        let state = State::new("a.test".parse().unwrap(), Bounds::default());
        let log = Log::open(Store::open(&directory.path().join("store")).unwrap(), state).unwrap();
        let id = |text: &str| text.parse::<SpiffeId>().unwrap();
        let [blocked, reissued] =
            ["spiffe://a.test/blocked", "spiffe://a.test/reissued"].map(|text| Target::Id(id(text)));
        let foreign = Target::Block(id("spiffe://b.test/web"));
        let targets = [(blocked.clone(), true), (reissued, false), (foreign.clone(), true)];
        let revoke = move |write: &mut Write<'_>, state: &State| {
            let domain = state.domain.clone();
            write.put(Meta { domain, last_node_number: 0, trust_version: 0, last_removal: 0, longest_ttl: 3600 });
            for (target, blocking) in targets {
                revoke::add(write, state, vec![(target, String::new())], "", blocking)?;
            }
            Ok(write.now.unix())
        };
        let revoked_at = log.write_alone("test", revoke).await.unwrap();

        let carried_after = async |seconds: i64| {
            log.write_alone("test", move |write, state| sweep(write, state, revoked_at + seconds)).await.unwrap();
            let revocations = log.state().trust().local.revocations.clone();
            revocations.iter().map(|revocation| revocation.target.clone()).collect::<Vec<_>>()
        };
        assert_eq!(carried_after(3600 + 300).await.len(), 3);
        assert_eq!(carried_after(2 * 3600).await, [foreign]);
        assert!(log.state().revocations.blocks(&blocked));
        assert_eq!(revoke::own(&log.state(), "").count(), 2);
    }
}

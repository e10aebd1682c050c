//! What each step of a rotation of the domain's keys still waits for.

use std::{fmt::Display, sync::Arc};

use bonafide_ca::rotation::{Evidence, Kind, Rotation, Step, Wait};
use bonafide_core::time::{millis, seconds};
use bonafide_tls::clock;

use super::{KeyRing, locks, locks::Scope, ring_of};
use crate::{
    Context,
    replicas::{Presence, Unconfirmed},
    state::{Node, Purpose, Standing},
    wording,
};

const NAMES_SHOWN: usize = 3;
/// Twice a node's longest pause between two tries.
const RECONNECT_SECONDS: i64 = 10;

/// Such as "the nodes a, b, c and 7 more".
fn some_of(noun: &str, names: &[impl Display]) -> Option<String> {
    let plural = if names.len() == 1 { "" } else { "s" };
    (!names.is_empty()).then(|| format!("the {noun}{plural} {}", wording::some_of(names, NAMES_SHOWN)))
}

impl Context {
    /// Don't hold the state while calling this.
    pub(super) fn evidence(&self, keys: &KeyRing, rotation: &Rotation) -> Evidence {
        let revision = rotation.step_began.revision;
        let replicas =
            |names: &[String], what| some_of("replica", names).map(|who| Wait::Hold(format!("{who} {what}")));
        // No node has a use for the broker's key or the audit key.
        let concerns_nodes = !matches!(keys.purpose, Purpose::Broker | Purpose::Audit);
        let nodes = |names: &[_], what| {
            some_of("node", names).filter(|_| concerns_nodes).map(|who| Wait::Node(format!("{who} {what}")))
        };
        let waits = match rotation.step {
            Step::Publish => {
                let (behind, what) = (self.unconfirmed(revision), "to have the new key");
                let notice = self.notice_after_start(keys, rotation);
                vec![
                    replicas(&behind.replicas, what),
                    nodes(&behind.nodes, what),
                    notice,
                    self.maintenance(keys, rotation),
                    self.spire_to_have_key(keys, rotation),
                ]
            }
            Step::Sign => vec![replicas(&self.unconfirmed(revision).replicas, "to sign with the new key")],
            Step::Reissue => {
                let (behind, what) = (self.not_reissued(revision), "to replace what the old key signed");
                vec![
                    replicas(&behind.replicas, "to report on its nodes"),
                    nodes(&behind.nodes, what),
                    self.reconnecting().filter(|_| keys.purpose != Purpose::Audit),
                ]
            }
            Step::Retire if rotation.withdrawn => Vec::new(),
            Step::Retire => vec![self.last_credential(keys, rotation)],
        };
        // A node that has heard nothing for this long is stale by its own account.
        rotation.evidence(waits.into_iter().flatten().collect(), seconds(self.settings.bounds.revocation_bound))
    }

    fn not_reissued(&self, revision: u64) -> Unconfirmed {
        let (mut behind, state) = (self.unconfirmed(revision), self.log.state());
        let reissuing = state.nodes.listed("").filter(|node| {
            let Presence { connected, progress } = self.presence(node);
            connected && progress.reissuing && progress.revision >= revision
        });
        behind.nodes.extend(reissuing.map(|node| node.id.clone()));
        behind
    }

    /// The first whole second after this process began.
    fn started_at(&self) -> i64 {
        let now = clock::now();
        (now.unix_millis - millis(now.uptime.since(self.started)).cast_signed()).div_euclid(1000) + 1
    }

    /// Just after a start, a node that is not connected is not yet absent.
    fn reconnecting(&self) -> Option<Wait> {
        let (state, unix) = (self.log.state(), clock::now().unix());
        let until = Some(self.started_at() + RECONNECT_SECONDS).filter(|until| unix < *until)?;
        let is_expected =
            |node: &&Arc<Node>| node.standing == Standing::Active && node.key.is_some() && unix < node.svid.expires_at;
        let is_unheard = |node: &&Arc<Node>| self.presence(node).progress.revision == 0;
        let names: Vec<_> =
            state.nodes.listed("").filter(is_expected).filter(is_unheard).map(|node| &node.id).collect();
        some_of("node", &names).map(|who| Wait::Until(until, format!("{who} to connect again")))
    }

    /// Nobody could fetch the key while the server was down.
    fn notice_after_start(&self, keys: &KeyRing, rotation: &Rotation) -> Option<Wait> {
        let until = self.started_at() + self.settings.schedule.least_notice;
        (!keys.purpose.hands_over() && until > rotation.notice_until)
            .then(|| Wait::Until(until, "verifiers to reach this server since its start".into()))
    }

    /// A scheduled rotation takes its lock only now. It gives way to maintenance for as long as the old key can.
    fn maintenance(&self, keys: &KeyRing, rotation: &Rotation) -> Option<Wait> {
        let (state, unix) = (self.log.state(), clock::now().unix());
        let lease = locks::held(&state, unix).find(|lock| lock.scope == Scope::Domain && lock.expires_at.is_some())?;
        let has_time = unix < self.settings.schedule.last_good_moment(keys.signing_key(&state).ok()?);
        (rotation.kind == Kind::Scheduled && has_time).then(|| Wait::Hold(format!("{} to end", lease.holder)))
    }

    fn last_credential(&self, keys: &KeyRing, rotation: &Rotation) -> Option<Wait> {
        match keys.purpose {
            Purpose::X509 => Some(match *self.rotations.last_expiry.lock() {
                Some((step, end)) if step == rotation.step_began => {
                    Wait::Until(end, "the old key's last X.509-SVID to expire".into())
                }
                _ => Wait::Hold("the ledger to be read".into()),
            }),
            Purpose::Jwt => {
                // No replica has signed with it since the sign step ended, which was earlier still.
                let end = rotation.step_began.unix + keys.replaced().next_back()?.0.longest_ttl;
                Some(Wait::Until(end, "the old key's last JWT-SVID to expire".into()))
            }
            Purpose::Broker => {
                // A replica releases a token only after a commit, and so none once it has fallen behind.
                let longest = self.log.state().meta.as_ref()?.longest_ttl.min(crate::broker::MAX_TTL.into());
                Some(Wait::Until(rotation.step_began.unix + longest, "the old key's last token to expire".into()))
            }
            Purpose::Continuity | Purpose::Audit => None,
        }
    }

    /// Finds when the retiring X.509 key's last certificate expires. Once is enough: no more are released.
    pub(super) async fn read_ledger(&self) -> anyhow::Result<()> {
        let rotation = ring_of(&self.log.state(), Purpose::X509)?.ring.rotation().cloned();
        let Some(rotation) = rotation.filter(|one| one.step == Step::Retire && !one.withdrawn) else { return Ok(()) };
        if self.rotations.last_expiry.lock().is_some_and(|(step, _)| step == rotation.step_began) {
            return Ok(());
        }
        let (ledger, mut last) = (self.ledger.clone(), rotation.step_began.unix);
        let read = move || {
            let note = |row: bonafide_store::LedgerRow| {
                if row.key_version == rotation.from {
                    last = last.max(row.expires_at);
                }
            };
            ledger.unexpired(rotation.step_began.unix, note).map(|()| (rotation.step_began, last))
        };
        let found = tokio::task::spawn_blocking(read).await??;
        *self.rotations.last_expiry.lock() = Some(found);
        Ok(())
    }
}

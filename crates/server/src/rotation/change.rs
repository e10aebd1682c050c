//! Starting a rotation, and storing each step together with the bundle and the lock that go with it.

use std::sync::Arc;

use bonafide_ca::rotation::{Kind, Moment, Ring, Step};
use bonafide_core::{
    Bundle, X509Authority,
    key::Fingerprint,
    succession::{self, MAX_HANDOVERS},
    time::seconds,
};
use bonafide_tls::clock;
use serde_json::json;
use tonic::{Code, Status};

use super::{
    KeyRing, Predecessor,
    locks::{self, Lock, Scope},
    ring_of,
    schedule::can_sign_at,
};
use crate::{
    Context,
    log::{Actor, Write},
    state::{Purpose, SealedKey, State},
};

/// For how many rotations back a SPIRE partner or agent is helped across. A chain holds at most 7 certificates.
const KEPT_PREDECESSORS: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct Order {
    pub purpose: Purpose,
    pub kind: Kind,
    /// In seconds.
    pub notice: i64,
}

pub fn moment(write: &Write<'_>) -> Moment {
    Moment { revision: write.revision, unix: write.now.unix() }
}

fn lock_id(purpose: Purpose) -> String {
    format!("rotation/{}", purpose.name())
}

fn holder(purpose: Purpose, ring: &Ring) -> Option<String> {
    let rotation = ring.rotation()?;
    Some(format!("the {} rotation of the {} key to version {}", rotation.kind.name(), purpose.name(), rotation.to))
}

fn failed(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

impl Order {
    /// The ring as this order would leave it, or the name of what is in its way.
    pub fn try_on(self, state: &State, now: Moment) -> Result<Ring, Status> {
        let mut ring = ring_of(state, self.purpose)?.ring.clone();
        if let Err(refused) = ring.start(self.kind, self.notice, now) {
            let running = holder(self.purpose, &ring).map(|holder| format!("{holder} is still running"));
            return Err(Status::failed_precondition(running.unwrap_or_else(|| refused.to_string())));
        }
        if self.kind == Kind::Planned {
            locks::check(state, &lock_id(self.purpose), &Scope::Domain, now.unix)?;
        }
        Ok(ring)
    }
}

/// The bundle once the keys that `after` has withdrawn are out of it, and those that it publishes are in it.
fn bundle_for(write: &Write<'_>, state: &State, before: &Ring, after: &KeyRing) -> anyhow::Result<Bundle> {
    let keys = |ring: &Ring| -> Vec<Arc<SealedKey>> {
        ring.published().into_iter().filter_map(|version| write.get(&after.name_of(version))).collect()
    };
    let (old, new, mut bundle) = (keys(before), keys(&after.ring), (*state.bundle).clone());
    // Two keys under one upstream CA share its root.
    fn replace<T: PartialEq>(held: &mut Vec<T>, old: &[T], new: Vec<T>) {
        held.retain(|one| new.contains(one) || !old.contains(one));
        for one in new {
            if !held.contains(&one) {
                held.push(one);
            }
        }
    }
    match after.purpose {
        Purpose::X509 => {
            let roots = |keys: &[Arc<SealedKey>]| {
                let each: anyhow::Result<Vec<Vec<X509Authority>>> =
                    keys.iter().map(|key| key.x509_authorities()).collect();
                each.map(|each| each.concat())
            };
            replace(&mut bundle.x509_authorities, &roots(&old)?, roots(&new)?);
        }
        Purpose::Jwt => {
            let public = |keys: &[Arc<SealedKey>]| -> anyhow::Result<Vec<_>> {
                keys.iter().map(|key| key.jwt_authority()).collect()
            };
            replace(&mut bundle.jwt_authorities, &public(&old)?, public(&new)?);
        }
        Purpose::Continuity | Purpose::Broker | Purpose::Audit => {}
    }
    bundle.check()?;
    Ok(bundle)
}

/// Stores a ring that has moved, in `write_alone`. `default_jwt_ttl` is what a key that begins to sign may give.
fn store(write: &mut Write<'_>, state: &State, mut keys: KeyRing, default_jwt_ttl: i64) -> Result<(), Status> {
    let (purpose, before) = (keys.purpose, &ring_of(state, keys.purpose)?.ring);
    if before.signing() != keys.ring.signing() {
        let longest_ttl = std::mem::replace(&mut keys.longest_ttl, default_jwt_ttl);
        if let Some(old) = keys.predecessors.last_mut() {
            (old.replaced_at, old.longest_ttl) = (Some(write.now.unix()), longest_ttl);
        }
    }
    let bundle =
        bundle_for(write, state, before, &keys).map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
    if bundle != *state.bundle {
        write.put(Bundle { sequence: bundle.sequence + 1, ..bundle });
    }
    let rotation = keys.ring.rotation();
    match holder(purpose, &keys.ring).filter(|_| rotation.is_some_and(|rotation| rotation.holds_lock())) {
        Some(holder) => {
            locks::seize(write, Lock { id: lock_id(purpose).into(), scope: Scope::Domain, holder, expires_at: None });
        }
        None => locks::release(write, &lock_id(purpose)),
    }
    let action = match rotation {
        Some(now) if before.rotation().is_none_or(|was| (was.to, was.kind) != (now.to, now.kind)) => "rotation.start",
        Some(_) => "rotation.step",
        None => "rotation.end",
    };
    let detail = json!({ "rotation": rotation, "versions": keys.ring.versions() });
    write.audit(action, purpose.name(), detail.to_string().into());
    write.put(keys);
    // So that every node hears of the step, and confirms it.
    write.raise_trust_version(false)
}

impl Context {
    /// The old key's signature on the new one, for those who know only the old.
    async fn endorse(&self, old: &SealedKey, new: &SealedKey) -> anyhow::Result<Vec<u8>> {
        match old.purpose {
            Purpose::X509 if old.upstream.is_none() && new.upstream.is_none() && can_sign_at(old, new.created_at) => {
                let sign = async {
                    anyhow::Ok(self.custody.open_x509(old).await?.cross_sign(
                        &new.certificate,
                        new.created_at,
                        i64::MAX,
                    )?)
                };
                // A lost key must not prevent its own replacement.
                Ok(sign.await.unwrap_or_else(|error| {
                    tracing::warn!(error = format!("{error:#}"), "the old root can't cross-sign the new one");
                    Vec::new()
                }))
            }
            Purpose::X509 | Purpose::Jwt | Purpose::Broker => Ok(Vec::new()),
            Purpose::Continuity | Purpose::Audit => {
                let claims =
                    succession::Claims { domain: self.settings.domain.clone(), successor: Fingerprint::of(&new.spki) };
                Ok(self.custody.open_continuity(old).await?.sign_as(succession::TYPE, &claims)?.into())
            }
        }
    }

    /// Proves that a new key works before anything rests on it.
    async fn introduce(&self, old: &SealedKey, new: &SealedKey) -> anyhow::Result<Predecessor> {
        anyhow::ensure!(can_sign_at(new, new.created_at + 1), "the upstream CA's own certificate has run out");
        self.authority.open_key(&self.custody, new).await?;
        Ok(Predecessor::new(old, self.endorse(old, new).await?))
    }

    /// Makes the next key, and stores and publishes it in one commit. `Aborted` if the ring has moved meanwhile.
    pub async fn start_rotation(&self, actor: Actor, order: Order) -> Result<(), Status> {
        let (seen, old) = {
            let state = self.log.state();
            order.try_on(&state, Moment { revision: state.revision, unix: clock::now().unix() })?;
            (ring_of(&state, order.purpose)?.ring.clone(), state.signing_key(order.purpose)?.clone())
        };
        if seen.would_take_over(order.kind) {
            return self.commit_start(actor, order, (seen, old), None).await;
        }
        let not_after = clock::now().unix() + self.settings.schedule.ca_ttl;
        let new = self.custody.create(&self.log, order.purpose, seen.newest() + 1, not_after).await.map_err(failed)?;
        let (outcome, may_be_stored) = match self.introduce(&old, &new).await {
            Ok(predecessor) => {
                let outcome =
                    self.commit_start(actor, order, (seen, old.clone()), Some((new.clone(), predecessor))).await;
                // A commit that is reported as failed may have reached the disk.
                let may_be_stored = outcome.as_ref().err().is_none_or(|status| status.code() == Code::Unavailable);
                (outcome, may_be_stored)
            }
            Err(error) => (Err(failed(error)), false),
        };
        if !may_be_stored && let Err(error) = self.custody.destroy(&new).await {
            tracing::warn!(error = format!("{error:#}"), "can't destroy a key that was never used");
        }
        outcome
    }

    async fn commit_start(
        &self,
        actor: Actor,
        order: Order,
        (seen, old): (Ring, Arc<SealedKey>),
        new: Option<(SealedKey, Predecessor)>,
    ) -> Result<(), Status> {
        let jwt_ttl = seconds(self.settings.jwt_ttl);
        let start = move |write: &mut Write<'_>, state: &State| {
            let (mut keys, now) = ((**ring_of(state, order.purpose)?).clone(), moment(write));
            let started = order.try_on(state, now)?;
            if (keys.ring.newest(), keys.ring.signing()) != (seen.newest(), seen.signing()) {
                return Err(Status::aborted("the key's rotation moved on meanwhile; try again"));
            }
            // The new key would be the only one under a key-encryption key that is about to be thrown away.
            if state.signing_key(order.purpose)?.sealed != old.sealed {
                return Err(Status::aborted("the key-encryption key was changed meanwhile; try again"));
            }
            keys.ring = started;
            if let Some((key, predecessor)) = new {
                write.put(key);
                keys.predecessors.retain(|key| key.replaced_at.is_some());
                keys.predecessors.push(predecessor);
                let kept = if order.purpose.hands_over() { MAX_HANDOVERS } else { KEPT_PREDECESSORS };
                keys.predecessors.drain(..keys.predecessors.len().saturating_sub(kept));
            }
            // Whoever applies this commit has the new key and uses it, so an emergency need not wait for anybody.
            if order.kind == Kind::Emergency {
                keys.ring.hurry_to(Step::Sign, now);
            }
            let version = keys.ring.newest();
            store(write, state, keys, jwt_ttl).map(|()| version)
        };
        let version = self.log.urgent().write_alone(actor, start).await?;
        tracing::info!(key = order.purpose.name(), kind = order.kind.name(), version, "a rotation has started");
        Ok(())
    }

    /// Changes a ring, if `edit` says that it has. True if so.
    pub async fn edit_ring(
        &self,
        actor: Actor,
        purpose: Purpose,
        edit: impl FnOnce(&mut Ring, &State, Moment) -> Result<bool, Status> + Send + 'static,
    ) -> Result<bool, Status> {
        let jwt_ttl = seconds(self.settings.jwt_ttl);
        let change = move |write: &mut Write<'_>, state: &State| {
            let mut keys = (**ring_of(state, purpose)?).clone();
            if !edit(&mut keys.ring, state, moment(write))? {
                return Ok(None);
            }
            let step = keys.ring.rotation().map_or("done", |rotation| rotation.step.name());
            store(write, state, keys, jwt_ttl).map(|()| Some(step))
        };
        let step = self.log.urgent().write_alone(actor, change).await?;
        Ok(step.inspect(|step| tracing::info!(key = purpose.name(), step, "a rotation has moved on")).is_some())
    }
}

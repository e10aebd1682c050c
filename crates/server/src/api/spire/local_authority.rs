//! SPIRE's LocalAuthority service, over our rotations: Prepare publishes, Activate starts the rest, and Taint and
//! Revoke hurry it.

use std::time::Duration;

use bonafide_ca::rotation::{Kind, Ring, Rotation, Step, Version};
use bonafide_core::{PublicKey, x509};
use bonafide_proto::spire::localauthority::{
    AuthorityState, Changed, Named, Nothing, States, local_authority_server::LocalAuthority,
};
use bonafide_tls::clock;
use tonic::{Request, Status};
use x509_parser::prelude::ParsedExtension;

use crate::{
    access::Caller,
    api::{Api, Reply, reply},
    log::Actor,
    rotation::{Order, Predecessor, ring_of},
    state::Purpose,
};

/// How long Activate waits for the key to sign. If its notice runs longer, it is activated all the same.
const ACTIVATION_WAIT: Duration = Duration::from_secs(10);

type Slot = Option<(Version, AuthorityState)>;

struct Slots {
    active: Slot,
    prepared: Slot,
    old: Slot,
    rotation: Option<Rotation>,
}

fn named(slot: &Slot, id: &str) -> Slot {
    slot.clone().filter(|(_, state)| state.authority_id == id)
}

fn changed(slot: Slot) -> Reply<Changed> {
    reply(Changed { authority: slot.map(|(_, state)| state) })
}

fn unexpected(id: &str) -> Status {
    Status::invalid_argument(if id.is_empty() { "no authority ID provided" } else { "unexpected authority ID" })
}

fn actor_and_id(request: Request<Named>) -> Result<(Actor, String), Status> {
    Ok((Caller::of(&request)?.admin()?, request.into_inner().authority_id))
}

impl Api {
    fn slot(&self, key: &Predecessor) -> Slot {
        let mut state = AuthorityState::default();
        if let Ok(certificate) = x509::parse(&key.certificate) {
            state.expires_at = certificate.validity().not_after.timestamp();
            for extension in certificate.iter_extensions() {
                match extension.parsed_extension() {
                    ParsedExtension::SubjectKeyIdentifier(own) => state.authority_id = hex::encode(own.0),
                    ParsedExtension::AuthorityKeyIdentifier(above) => {
                        let identifier = above.key_identifier.as_ref().map(|identifier| hex::encode(identifier.0));
                        state.upstream_authority_subject_key_id = identifier.unwrap_or_default();
                    }
                    _ => {}
                }
            }
        } else {
            state.authority_id = bonafide_ca::key_id(&PublicKey::from_spki(&key.spki).ok()?);
            state.expires_at = self.settings.schedule.retired_by(key.created_at);
        }
        Some((key.version, state))
    }

    fn slots(&self, purpose: Purpose) -> Result<Slots, Status> {
        let state = self.log.state();
        let keys = ring_of(&state, purpose)?;
        let live = |version| self.slot(&Predecessor::new(keys.version(&state, version).ok()?, Vec::new()));
        let is_publishing = keys.ring.signing() != keys.ring.newest();
        Ok(Slots {
            active: live(keys.ring.signing()),
            prepared: live(keys.ring.newest()).filter(|_| is_publishing),
            old: keys.replaced().next_back().filter(|_| !is_publishing).and_then(|(key, _)| self.slot(key)),
            rotation: keys.ring.rotation().cloned(),
        })
    }

    fn states(&self, purpose: Purpose) -> Reply<States> {
        let slots = self.slots(purpose)?;
        let [active, prepared, old] =
            [slots.active, slots.prepared, slots.old].map(|slot| slot.map(|(_, state)| state));
        reply(States { active, prepared, old })
    }

    /// As in SPIRE, a key that nobody activates takes over when the schedule says so.
    async fn prepare_key(&self, purpose: Purpose, request: Request<Nothing>) -> Reply<Changed> {
        let actor = Caller::of(&request)?.admin()?;
        if self.slots(purpose)?.prepared.is_none() {
            let notice = {
                let state = self.log.state();
                let (ring, key) = (&ring_of(&state, purpose)?.ring, state.signing_key(purpose)?);
                self.settings.schedule.scheduled_notice(ring, key, clock::now().unix())
            };
            self.start_rotation(actor, Order { purpose, kind: Kind::Scheduled, notice }).await?;
        }
        changed(self.slots(purpose)?.prepared)
    }

    async fn activate_key(&self, purpose: Purpose, request: Request<Named>) -> Reply<Changed> {
        let ((actor, id), slots) = (actor_and_id(request)?, self.slots(purpose)?);
        let prepared = named(&slots.prepared, &id).ok_or_else(|| unexpected(&id))?;
        if slots.rotation.is_some_and(|rotation| !rotation.holds_lock()) {
            let notice = self.settings.schedule.planned_notice(purpose);
            self.start_rotation(actor, Order { purpose, kind: Kind::Planned, notice }).await?;
        }
        let mut changes = self.log.trust_changes();
        let is_prepared = || self.slots(purpose).is_ok_and(|slots| named(&slots.prepared, &id).is_some());
        let signs = async { while is_prepared() && changes.changed().await.is_ok() {} };
        let _or_later = tokio::time::timeout(ACTIVATION_WAIT, signs).await;
        changed(Some(prepared))
    }

    /// Ends an activated key's notice. The old key shows as tainted from the reissue step on.
    async fn taint_key(&self, purpose: Purpose, request: Request<Named>) -> Reply<Changed> {
        let ((actor, id), slots) = (actor_and_id(request)?, self.slots(purpose)?);
        let Some((version, state)) = named(&slots.active, &id) else {
            return changed(Some(named(&slots.old, &id).ok_or_else(|| unexpected(&id))?));
        };
        let hurry = move |ring: &mut Ring, _: &_, now| {
            if !ring.rotation().is_some_and(|rotation| rotation.from == version && rotation.holds_lock()) {
                return Err(Status::invalid_argument("unable to taint current local authority"));
            }
            Ok((ring.signing() == version).then(|| ring.hurry_to(Step::Sign, now)).is_some())
        };
        self.edit_ring(actor, purpose, hurry).await?;
        changed(Some((version, state)))
    }

    async fn revoke_key(&self, purpose: Purpose, request: Request<Named>) -> Reply<Changed> {
        let ((actor, id), slots) = (actor_and_id(request)?, self.slots(purpose)?);
        if named(&slots.active, &id).is_some() {
            return Err(Status::invalid_argument("unable to revoke current local authority"));
        }
        let (version, state) = named(&slots.old, &id).ok_or_else(|| unexpected(&id))?;
        let withdraw = move |ring: &mut Ring, _: &_, now| {
            Ok(ring.rotation().is_some_and(|one| one.from == version && !one.withdrawn) && ring.withdraw_old(now))
        };
        self.edit_ring(actor, purpose, withdraw).await?;
        changed(Some((version, state)))
    }
}

#[tonic::async_trait]
impl LocalAuthority for Api {
    async fn get_x509_authority_state(&self, _: Request<Nothing>) -> Reply<States> {
        self.states(Purpose::X509)
    }

    async fn prepare_x509_authority(&self, request: Request<Nothing>) -> Reply<Changed> {
        self.prepare_key(Purpose::X509, request).await
    }

    async fn activate_x509_authority(&self, request: Request<Named>) -> Reply<Changed> {
        self.activate_key(Purpose::X509, request).await
    }

    async fn taint_x509_authority(&self, request: Request<Named>) -> Reply<Changed> {
        self.taint_key(Purpose::X509, request).await
    }

    async fn revoke_x509_authority(&self, request: Request<Named>) -> Reply<Changed> {
        self.revoke_key(Purpose::X509, request).await
    }

    async fn get_jwt_authority_state(&self, _: Request<Nothing>) -> Reply<States> {
        self.states(Purpose::Jwt)
    }

    async fn prepare_jwt_authority(&self, request: Request<Nothing>) -> Reply<Changed> {
        self.prepare_key(Purpose::Jwt, request).await
    }

    async fn activate_jwt_authority(&self, request: Request<Named>) -> Reply<Changed> {
        self.activate_key(Purpose::Jwt, request).await
    }

    async fn taint_jwt_authority(&self, request: Request<Named>) -> Reply<Changed> {
        self.taint_key(Purpose::Jwt, request).await
    }

    async fn revoke_jwt_authority(&self, request: Request<Named>) -> Reply<Changed> {
        self.revoke_key(Purpose::Jwt, request).await
    }
}

//! How the keys stand, for `rotate status` and for metrics.

use std::sync::Arc;

use bonafide_ca::rotation::{Rotation, Step, Wait};
use bonafide_proto::v1::{self, key_status};
use bonafide_runtime::observe::Observer;
use bonafide_tls::clock;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tonic::Status;

use super::{KeyRing, PURPOSES, locks, purposes, ring_of};
use crate::{Context, state::Purpose};

impl Context {
    fn describe_rotation(&self, keys: &KeyRing, rotation: &Rotation) -> key_status::Rotation {
        let (evidence, unix) = (self.evidence(keys, rotation), clock::now().unix());
        let waits = rotation.waits_for(&evidence, unix);
        let wait = |wait: &Wait| key_status::Wait {
            what: wait.to_string(),
            until: if let Wait::Until(end, _) = wait { Some(*end) } else { None },
        };
        key_status::Rotation {
            kind: rotation.kind.name().into(),
            from: rotation.from,
            to: rotation.to,
            step: rotation.step.name().into(),
            started_at: rotation.started.unix,
            step_began_at: rotation.step_began.unix,
            overdue: rotation.is_overdue(evidence.patience, unix)
                && waits.iter().any(|one| matches!(one, Wait::Hold(_))),
            waits: waits.iter().map(wait).collect(),
        }
    }

    pub fn describe_key(&self, keys: &KeyRing) -> v1::KeyStatus {
        let (versions, key) = (keys.ring.versions(), keys.signing_key(&self.log.state()).cloned());
        v1::KeyStatus {
            purpose: keys.purpose.name().into(),
            token_version: versions.token_version,
            private_key_version: versions.private_key_version,
            public_key_versions: versions.public_key_versions,
            rotation: keys.ring.rotation().map(|rotation| self.describe_rotation(keys, rotation)),
            next_rotation_at: key.map_or(0, |key| self.settings.schedule.next_rotation(&keys.ring, &key)),
            error: self.rotations.errors.lock().get(keys.purpose.name()).cloned().unwrap_or_default(),
        }
    }

    pub fn key_status(&self, purpose: Purpose) -> Result<v1::KeyStatus, Status> {
        let keys = ring_of(&self.log.state(), purpose)?.clone();
        Ok(self.describe_key(&keys))
    }

    pub fn rotation_status(&self) -> Result<v1::Rotations, Status> {
        let locks = locks::held(&self.log.state(), clock::now().unix()).map(|lock| lock.holder.clone()).collect();
        let purposes = purposes(&self.log.state());
        let keys = purposes.into_iter().map(|purpose| self.key_status(purpose)).collect::<Result<_, _>>()?;
        Ok(v1::Rotations { trust_domain: self.settings.domain.to_string(), keys, locks })
    }
}

pub fn register_gauges(context: Arc<Context>, observer: &Observer) {
    type Labels = Vec<(&'static str, &'static str)>;
    let family =
        |name: &str, help| observer.metric(&format!("server_{name}"), help, Family::<Labels, Gauge>::default());
    let versions = family("key_version", "The version that credentials have, that signs, and that was last published");
    let steps = family("rotation_step", "1 for the step that the key's rotation is at");
    let alerts = family("rotation_overdue", "1 if the key's rotation fails, or is held beyond the revocation bound");
    let expiries = family("key_expiry_timestamp_seconds", "When the signing key's certificate runs out");
    let for_keys = context.clone();
    observer.gauges("server_trust_key_version", "The version of each X.509 and JWT key", move || {
        let keys: Vec<_> = for_keys.log.state().keys.values().cloned().collect();
        let samples = keys.iter().filter_map(|key| {
            let fingerprint = match key.purpose {
                Purpose::X509 => key.x509_authorities().ok()?.first()?.fingerprint(),
                Purpose::Jwt => key.public_key().ok()?.fingerprint(),
                _ => return None,
            };
            Some(bonafide_runtime::held::key_sample(key.purpose.name(), fingerprint, key.version.into()))
        });
        samples.collect()
    });
    observer.before_scrape(move || {
        for purpose in PURPOSES {
            let (Ok(key), name) = (context.key_status(purpose), ("purpose", purpose.name())) else { continue };
            let newest = key.public_key_versions.last().copied().unwrap_or_default();
            for (field, version) in
                [("token", key.token_version), ("private", key.private_key_version), ("public", newest)]
            {
                versions.get_or_create(&vec![name, ("of", field)]).set(version.into());
            }
            for step in [Step::Publish, Step::Sign, Step::Reissue, Step::Retire].map(Step::name) {
                let is_there = key.rotation.as_ref().is_some_and(|rotation| rotation.step == step);
                steps.get_or_create(&vec![name, ("step", step)]).set(is_there.into());
            }
            let is_overdue = key.rotation.is_some_and(|rotation| rotation.overdue) || !key.error.is_empty();
            alerts.get_or_create(&vec![name]).set(is_overdue.into());
            if let Some(end) = context.log.state().signing_key(purpose).ok().and_then(|key| key.expires_at()) {
                expiries.get_or_create(&vec![name]).set(end);
            }
        }
    });
}

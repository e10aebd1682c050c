//! What the store keeps of each key's rotations.

use std::{sync::Arc, time::Duration};

use bonafide_ca::rotation::{Moment, Ring, Step, Version};
use bonafide_core::{jws, key::Fingerprint, succession::Handover, time::millis};
use bonafide_proto::v1;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::state::{Purpose, SealedKey, State};

pub const PURPOSES: [Purpose; 5] = [Purpose::X509, Purpose::Jwt, Purpose::Continuity, Purpose::Broker, Purpose::Audit];
const LONGEST_SPREAD: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyRing {
    pub purpose: Purpose,
    pub ring: Ring,
    /// The longest lifetime, in seconds, that the signing key may have given a JWT. Tokens are in no ledger.
    pub longest_ttl: i64,
    /// Oldest first. While a rotation publishes, the last one still signs.
    pub predecessors: Vec<Predecessor>,
}

/// What outlasts a key that was replaced. None of it is secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Predecessor {
    pub version: Version,
    pub created_at: i64,
    #[serde(with = "hex")]
    pub spki: Vec<u8>,
    #[serde(with = "hex")]
    pub certificate: Vec<u8>,
    /// Its signature on its successor: a cross-signed root, or a handover's token. Empty if it gave none.
    #[serde(with = "hex")]
    pub endorsement: Vec<u8>,
    pub replaced_at: Option<i64>,
    pub longest_ttl: i64,
}

impl Predecessor {
    pub fn new(key: &SealedKey, endorsement: Vec<u8>) -> Self {
        let (version, created_at) = (key.version, key.created_at);
        let (spki, certificate) = (key.spki.clone(), key.certificate.clone());
        Self { version, created_at, spki, certificate, endorsement, replaced_at: None, longest_ttl: 0 }
    }
}

pub fn ring_of(state: &State, purpose: Purpose) -> Result<&Arc<KeyRing>, Status> {
    state.rings.get(purpose.name()).ok_or_else(|| match purpose {
        Purpose::Broker => Status::failed_precondition("the broker has no key until its first rule is set"),
        _ => lost_key(),
    })
}

/// Those for which the domain has a key.
pub fn purposes(state: &State) -> Vec<Purpose> {
    PURPOSES
        .into_iter()
        .filter(|purpose| *purpose != Purpose::Broker || state.rings.contains_key(purpose.name()))
        .collect()
}

fn lost_key() -> Status {
    Status::internal("the store lacks one of the domain's keys")
}

impl KeyRing {
    pub fn new(purpose: Purpose, now: Moment) -> Self {
        Self { purpose, ring: Ring::new(now), longest_ttl: 0, predecessors: Vec::new() }
    }

    /// The record key of a version's [`SealedKey`].
    pub fn name_of(&self, version: Version) -> String {
        format!("{}/{version}", self.purpose.name())
    }

    pub fn version<'a>(&self, state: &'a State, version: Version) -> Result<&'a Arc<SealedKey>, Status> {
        // Every SVID comes this way, and there are only a handful of keys.
        state.keys.values().find(|key| (key.purpose, key.version) == (self.purpose, version)).ok_or_else(lost_key)
    }

    pub fn signing_key<'a>(&self, state: &'a State) -> Result<&'a Arc<SealedKey>, Status> {
        self.version(state, self.ring.signing())
    }

    /// Whether a credential under this version may still leave the server: retiring counts only those that have.
    pub fn may_release(&self, version: Version) -> bool {
        let is_retiring = self.ring.rotation().is_some_and(|one| one.from == version && one.step == Step::Retire);
        self.ring.published().contains(&version) && !is_retiring
    }

    /// The keys that sign no more, oldest first, each with the time at which it stopped.
    pub fn replaced(&self) -> impl DoubleEndedIterator<Item = (&Predecessor, i64)> {
        self.predecessors.iter().filter_map(|key| Some((key, key.replaced_at?)))
    }

    pub fn handovers(&self) -> Vec<Handover> {
        let handover = |(key, _): (&Predecessor, _)| Handover {
            key: jws::encode(&key.spki),
            token: String::from_utf8_lossy(&key.endorsement).into(),
        };
        self.replaced().map(handover).collect()
    }
}

impl State {
    pub fn signing_key(&self, purpose: Purpose) -> Result<&Arc<SealedKey>, Status> {
        ring_of(self, purpose)?.signing_key(self)
    }

    /// What invites and offers pin.
    pub fn continuity_pin(&self) -> Result<Fingerprint, Status> {
        Ok(Fingerprint::of(&self.signing_key(Purpose::Continuity)?.spki))
    }
}

/// What nodes are told of our keys.
pub fn key_news(state: &State) -> Result<v1::KeyNews, Status> {
    let (x509, jwt) = (&ring_of(state, Purpose::X509)?.ring, &ring_of(state, Purpose::Jwt)?.ring);
    let is_urgent = x509.rotation().is_none_or(|rotation| rotation.withdrawn);
    let (hint, bounds) = (state.bundle.refresh_hint.unwrap_or_default(), state.trust().local.bounds);
    let spread = LONGEST_SPREAD.min(hint / 2).min(bounds.revocation_bound / 2);
    Ok(v1::KeyNews {
        x509_since: x509.signing_since().revision,
        jwt_since: jwt.signing_since().revision,
        spread_ms: if is_urgent { 0 } else { millis(spread) },
        continuity_key: state.continuity_pin()?.0.into(),
    })
}

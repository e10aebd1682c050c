//! The domain's keys, opened for signing.
//!
//! Which key signs is never decided here: callers take it from the state, under the same lock as their stamp. So a
//! replica signs with a new key from the moment that it applies the step, and can't bring an old one back.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bonafide_ca::{ContinuityKey, JwtIssuer, X509Issuer};
use bonafide_core::{Bundle, time::seconds};
use bonafide_tls::clock;
use parking_lot::RwLock;
use tonic::Status;

use crate::{
    Context,
    custody::Custody,
    log::{Log, SERVER_ACTOR},
    options::Settings,
    rotation::{KeyRing, moment, purposes, ring_of},
    state::{Meta, Purpose, SealedKey, State},
};

const RETRY_OPENING: Duration = Duration::from_secs(1);

#[derive(Clone)]
enum Opened {
    X509(Arc<X509Issuer>),
    Jwt(Arc<JwtIssuer>),
    Continuity(Arc<ContinuityKey>),
}

/// By public key: two replicas that race may each make a key for one version.
#[derive(Default)]
pub struct Authority(RwLock<HashMap<Vec<u8>, Opened>>);

fn not_open(key: &SealedKey) -> Status {
    Status::unavailable(format!("the server has not opened its {key}, yet"))
}

/// The keys that sign, will, or did and are still in the bundle.
fn published(state: &State) -> Result<Vec<Arc<SealedKey>>, Status> {
    let mut found = Vec::new();
    for purpose in purposes(state) {
        let keys = ring_of(state, purpose)?;
        for version in keys.ring.published() {
            found.push(keys.version(state, version)?.clone());
        }
    }
    Ok(found)
}

impl Authority {
    /// Unseals the keys, or makes them if the store is new. Keys that can't be unsealed are never replaced.
    pub async fn open(log: &Log, settings: &Settings, custody: &Custody) -> anyhow::Result<Self> {
        if log.state().meta.is_none() {
            create(log, settings, custody).await?;
        }
        let authority = Self::default();
        authority.follow(log, custody).await?;
        record_settings(log, settings).await?;
        Ok(authority)
    }

    /// Opens the published keys, and forgets all others.
    pub async fn follow(&self, log: &Log, custody: &Custody) -> anyhow::Result<()> {
        let keys = published(&log.state()).map_err(|status| anyhow::anyhow!("{}", status.message()))?;
        let mut outcome = Ok(());
        for key in &keys {
            outcome = outcome.and(self.open_key(custody, key).await);
        }
        let live: Vec<_> = published(&log.state())?;
        self.0.write().retain(|spki, _| live.iter().any(|key| key.spki == *spki));
        outcome
    }

    /// Costs only a lookup if the key is open already.
    pub async fn open_key(&self, custody: &Custody, key: &SealedKey) -> anyhow::Result<()> {
        if !self.0.read().contains_key(&key.spki) {
            let open = async {
                anyhow::Ok(match key.purpose {
                    Purpose::X509 => Opened::X509(custody.open_x509(key).await?.into()),
                    Purpose::Jwt | Purpose::Broker => Opened::Jwt(custody.open_jwt(key).await?.into()),
                    Purpose::Continuity | Purpose::Audit => {
                        Opened::Continuity(custody.open_continuity(key).await?.into())
                    }
                })
            };
            let opened = Box::pin(open).await?;
            self.0.write().insert(key.spki.clone(), opened);
        }
        Ok(())
    }

    pub fn x509(&self, key: &SealedKey) -> Result<Arc<X509Issuer>, Status> {
        if let Some(Opened::X509(one)) = self.0.read().get(&key.spki) { Ok(one.clone()) } else { Err(not_open(key)) }
    }

    pub fn jwt(&self, key: &SealedKey) -> Result<Arc<JwtIssuer>, Status> {
        if let Some(Opened::Jwt(one)) = self.0.read().get(&key.spki) { Ok(one.clone()) } else { Err(not_open(key)) }
    }

    pub fn continuity(&self, key: &SealedKey) -> Result<Arc<ContinuityKey>, Status> {
        match self.0.read().get(&key.spki) {
            Some(Opened::Continuity(one)) => Ok(one.clone()),
            _ => Err(not_open(key)),
        }
    }
}

impl Context {
    /// For a call that has overtaken [`Self::keep_keys_open`], as in an emergency that another replica began.
    pub async fn await_key(&self, key: &SealedKey) -> Result<(), Status> {
        self.authority.open_key(&self.custody, key).await.map_err(|_| not_open(key))
    }

    pub async fn keep_keys_open(self: Arc<Self>) {
        let (mut changes, mut failing) = (self.log.trust_changes(), false);
        loop {
            let outcome = self.authority.follow(&self.log, &self.custody).await;
            if let (Err(error), false) = (&outcome, std::mem::replace(&mut failing, outcome.is_err())) {
                tracing::error!(error = format!("{error:#}"), "can't open one of the domain's keys; trying again");
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep(RETRY_OPENING), if failing => {}
            }
        }
    }
}

/// Stores the first keys and the bundle that publishes them, in one commit, before anything is signed.
async fn create(log: &Log, settings: &Settings, custody: &Custody) -> anyhow::Result<()> {
    let first = |purpose| custody.create(log, purpose, 1, clock::now().unix() + settings.schedule.ca_ttl);
    let keys = [
        first(Purpose::X509).await?,
        first(Purpose::Jwt).await?,
        first(Purpose::Continuity).await?,
        first(Purpose::Audit).await?,
    ];
    let bundle = Bundle {
        x509_authorities: keys[0].x509_authorities()?,
        jwt_authorities: vec![keys[1].jwt_authority()?],
        ..Bundle::default()
    };
    let (domain, stored) = (settings.domain.clone(), keys.clone());
    let meta = Meta { domain, last_node_number: 0, trust_version: 0, last_removal: 0, longest_ttl: 0 };
    let write = log.write_alone(SERVER_ACTOR, move |write, state| {
        // Another replica may have started at the same time.
        if state.meta.is_some() {
            return Ok(false);
        }
        write.put(meta);
        for key in stored {
            write.put(KeyRing::new(key.purpose, moment(write)));
            write.put(key);
        }
        write.put_audited("domain.create", write.domain(), bundle);
        write.raise_trust_version(false).map(|()| true)
    });
    if write.await? {
        tracing::info!(domain = %settings.domain, "created the trust domain's keys");
    } else {
        for key in &keys {
            custody.destroy(key).await?;
        }
    }
    Ok(())
}

/// Stores the settings that outlast a restart: the bundle's refresh hint, and the longest lifetimes ever allowed.
async fn record_settings(log: &Log, settings: &Settings) -> anyhow::Result<()> {
    let (refresh_hint, max_ttl) = (Some(settings.refresh_hint), seconds(settings.bounds.max_svid_ttl));
    let jwt_ttl = seconds(settings.jwt_ttl);
    // Who may administer is partly a matter of flags, which change with no other write.
    let started = serde_json::json!({ "version": env!("CARGO_PKG_VERSION"), "admin_ids": settings.admin_ids });
    let host = bonafide_runtime::host_name();
    let write = log.write_alone(SERVER_ACTOR, move |write, state| {
        write.audit("server.start", host, started.to_string().into());
        let (meta, tokens) = (write.meta()?, ring_of(state, Purpose::Jwt)?);
        if meta.longest_ttl < max_ttl {
            write.put(Meta { longest_ttl: max_ttl, ..meta });
        }
        if tokens.longest_ttl < jwt_ttl {
            write.put(KeyRing { longest_ttl: jwt_ttl, ..(**tokens).clone() });
        }
        if state.bundle.refresh_hint != refresh_hint {
            let bundle = Bundle { refresh_hint, sequence: state.bundle.sequence + 1, ..(*state.bundle).clone() };
            write.put_audited("bundle.update", write.domain(), bundle);
            write.raise_trust_version(false)?;
        }
        Ok(())
    });
    Ok(write.await?)
}

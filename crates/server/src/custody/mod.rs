//! Making, opening and destroying the domain's private keys.

mod checkup;
mod health;
mod marker;
mod options;
mod record;
mod sealer;

use std::{path::Path, sync::Arc};

use anyhow::Context;
use bonafide_ca::{ContinuityKey, JwtIssuer, KeyType, MemoryKey, SigningKey, X509Issuer, upstream::Request};
use bonafide_core::TrustDomain;
use bonafide_keys::{Managers, Upstream, blocking};
use bonafide_runtime::Shutdown;
use bonafide_tls::clock;
pub use checkup::examine;
pub use marker::mark_domain;
pub use options::KeyOptions;
use options::Place;
pub use record::SealedKey;
use record::UpstreamChain;
use sealer::{Sealer, Source};

use crate::{audit::Seals, log::Log, options::Settings, state::Purpose};

pub struct Custody {
    domain: TrustDomain,
    options: KeyOptions,
    managers: Arc<Managers>,
    sealer: Sealer,
    upstream: Option<Upstream>,
    audit_seals: Arc<Seals>,
}

impl Custody {
    fn new(settings: &Settings, kek_file: &Path) -> anyhow::Result<Self> {
        let (domain, options) = (settings.domain.clone(), settings.keys.clone());
        let managers = Arc::new(options.managers()?);
        let source = options.kek_wrapper.clone().map_or_else(|| Source::File(kek_file.into()), Source::Wrapper);
        let sealer = Sealer::new(source, domain.clone(), managers.clone());
        Ok(Self {
            upstream: options.upstream(&managers)?,
            domain,
            options,
            managers,
            sealer,
            audit_seals: Arc::default(),
        })
    }

    fn previous_source(&self) -> Option<Source> {
        let KeyOptions { previous_kek_file: file, previous_kek_wrapper: wrapper, .. } = self.options.clone();
        file.map(Source::File).or(wrapper.map(Source::Wrapper))
    }

    /// Changes the key-encryption key if that is asked for, and fails if a stored key can't be unsealed.
    pub async fn open(log: &Log, settings: &Settings, kek_file: &Path) -> anyhow::Result<Self> {
        marker::refuse_lost_store(log, settings).await?;
        let mut custody = Self::new(settings, kek_file)?;
        custody.audit_seals = log.seals().clone();
        if let Some(previous) = custody.previous_source() {
            custody.sealer.change_from(previous, log).await?;
        }
        // A new domain's first key shows what is wrong by itself. Otherwise it would show only at a rotation.
        let has_domain = log.state().meta.is_some();
        if has_domain && custody.seals() {
            custody.sealer.current(log).await?;
        } else if has_domain {
            let token = custody.managers.token()?;
            blocking(move || token.connect()).await?;
        }
        custody.point_out_pending_changes(log);
        Ok(custody)
    }

    /// Keeps what the key managers need between rotations.
    pub fn keep(&self, shutdown: &Shutdown) {
        if let Some(vault) = &self.managers.vault {
            shutdown.spawn(vault.clone().keep_token());
        }
    }

    /// Where the key-encryption key is, for an operator.
    pub fn kek_name(&self) -> String {
        self.sealer.source.to_string()
    }

    pub async fn rescue_kek(&self, log: &Log) -> anyhow::Result<()> {
        self.sealer.rescue(log).await
    }

    fn seals(&self) -> bool {
        self.options.signing_keys != Some(Place::Pkcs11)
    }

    fn key_type(&self, purpose: Purpose) -> KeyType {
        match purpose {
            Purpose::X509 => self.options.x509_key_type.unwrap_or_default(),
            Purpose::Jwt => self.options.jwt_key_type.unwrap_or_default(),
            Purpose::Continuity | Purpose::Audit => KeyType::P256,
            Purpose::Broker => self.options.broker_key_type.unwrap_or(KeyType::Rsa2048),
        }
    }

    fn point_out_pending_changes(&self, log: &Log) {
        let state = log.state();
        let is_newest = |key: &&Arc<SealedKey>| {
            !state.keys.values().any(|other| other.purpose == key.purpose && other.version > key.version)
        };
        for key in state.keys.values().filter(is_newest) {
            let as_configured = key.token_id.is_empty() == self.seals()
                && key.public_key().is_ok_and(|public| KeyType::of(&public) == Some(self.key_type(key.purpose)))
                && (key.purpose != Purpose::X509 || key.upstream.is_some() == self.upstream.is_some());
            if !as_configured {
                tracing::warn!(%key, "the key's type, place or upstream CA stays as it was until its next rotation");
            }
        }
    }

    /// A new key, which the caller stores or else destroys. An upstream CA may end its certificate before `not_after`.
    pub async fn create(&self, log: &Log, purpose: Purpose, version: u32, not_after: i64) -> anyhow::Result<SealedKey> {
        let (mut key, key_type) = (SealedKey::blank(purpose, version, clock::now().unix()), self.key_type(purpose));
        if self.seals() {
            let kek = self.sealer.current(log).await?;
            let pkcs8 = blocking(move || Ok(MemoryKey::generate(key_type)?)).await?;
            key.spki = MemoryKey::from_der(&pkcs8)?.public_key().spki().into();
            key = self.sealer.seal(&key, kek, &pkcs8).await?;
        } else {
            let (token, label) = (self.managers.token()?, format!("bonafide/{}", key.label(&self.domain)));
            let made = blocking(move || token.generate(key_type, label)).await;
            let (id, public) = made.with_context(|| format!("can't make the {key}, in the PKCS#11 token"))?;
            (key.token_id, key.spki) = (id, public.spki().into());
        }
        if purpose == Purpose::X509
            && let Err(error) = self.certify(&mut key, not_after).await
        {
            let _left_in_the_token = self.destroy(&key).await;
            return Err(error);
        }
        Ok(key)
    }

    async fn certify(&self, key: &mut SealedKey, not_after: i64) -> anyhow::Result<()> {
        let signer = self.signing_key(key).await?;
        let Some(upstream) = &self.upstream else {
            key.certificate = X509Issuer::create_root(&self.domain, signer, key.created_at, not_after)?;
            return Ok(());
        };
        let request = Request::new(self.domain.clone(), signer)?;
        let chain = upstream.certify(&request, clock::now().unix(), not_after).await;
        let chain = chain.context("the upstream CA gave no usable certificate")?;
        key.upstream = Some(UpstreamChain { intermediates: chain.intermediates.concat(), root: chain.root });
        key.certificate = chain.certificate;
        Ok(())
    }

    async fn signing_key(&self, key: &SealedKey) -> anyhow::Result<Arc<dyn SigningKey>> {
        if key.token_id.is_empty() {
            let pkcs8 = self.sealer.unseal(key).await?;
            let opened: Arc<dyn SigningKey> = MemoryKey::from_der(&pkcs8)?;
            if key.purpose == Purpose::Audit {
                self.audit_seals.learn(key, opened.public_key().fingerprint(), &pkcs8)?;
            }
            return Ok(opened);
        }
        let (token, id, public) = (self.managers.token(), key.token_id.clone(), key.public_key()?);
        Ok(blocking(move || token?.open(id, public)).await.with_context(|| format!("can't use the {key}"))?)
    }

    pub async fn open_x509(&self, key: &SealedKey) -> anyhow::Result<X509Issuer> {
        let issuer = X509Issuer::new(&key.certificate, self.signing_key(key).await?)?;
        Ok(issuer.under(key.intermediates()?, key.expires_at().unwrap_or(i64::MAX)))
    }

    pub async fn open_jwt(&self, key: &SealedKey) -> anyhow::Result<JwtIssuer> {
        Ok(JwtIssuer::new(self.signing_key(key).await?))
    }

    pub async fn open_continuity(&self, key: &SealedKey) -> anyhow::Result<ContinuityKey> {
        Ok(ContinuityKey::new(self.signing_key(key).await?))
    }

    /// Destroys what of a key is outside its record. Delete the record afterwards: this can be repeated.
    pub async fn destroy(&self, key: &SealedKey) -> anyhow::Result<()> {
        if key.token_id.is_empty() {
            return Ok(());
        }
        let (token, id) = (self.managers.token(), key.token_id.clone());
        blocking(move || token?.destroy(id)).await.with_context(|| format!("can't destroy the {key}"))
    }

    /// Why an open key does not sign just now, if so. It never waits.
    pub fn can_sign(&self) -> Result<(), String> {
        self.managers.token.as_ref().map_or(Ok(()), |token| token.can_sign())
    }

    /// For when nothing more will be signed.
    pub fn close(&self) {
        self.managers.token.iter().for_each(|token| token.close());
    }
}

impl Drop for Custody {
    fn drop(&mut self) {
        self.close();
    }
}

//! The signer's own keys, and its last view of the cluster. Each change is on disk before anything rests on it.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow, ensure};
use bonafide_keys::KeyEncryptionKey;
use bonafide_proto::{
    ksa::{FIRST_VERSION, MAX_IMPORTED_KEYS, key_id},
    v1::{KsaKey, KsaView, ksa_key::Origin},
};
use bonafide_runtime::files;
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::{import, key::TokenKey, options::Settings};

pub const FILE: &str = "keys.json";
const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    keys: Vec<SavedKey>,
    /// A `KsaView`.
    #[serde(with = "hex")]
    view: Vec<u8>,
    in_use_since: i64,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedKey {
    version: u32,
    origin: i32,
    #[serde(with = "hex")]
    spki: Vec<u8>,
    /// Empty for a key that only verifies.
    #[serde(with = "hex")]
    sealed: Vec<u8>,
}

#[derive(Clone)]
struct OwnKey {
    saved: SavedKey,
    private: Option<Arc<TokenKey>>,
}

#[derive(Clone)]
pub struct Keyring {
    path: PathBuf,
    kek: Arc<KeyEncryptionKey>,
    own: Vec<OwnKey>,
    /// At revision zero until the server has been heard from.
    pub view: KsaView,
    /// When the API server first called.
    pub in_use_since: i64,
}

fn label(version: u32, spki: &[u8]) -> String {
    format!("ksa/{version}/{}", key_id(spki))
}

fn open_kek(settings: &Settings, may_make: bool) -> anyhow::Result<KeyEncryptionKey> {
    let path = settings.kek_file.clone().unwrap_or_else(|| settings.data_dir.join("kek"));
    if may_make && !path.exists() {
        files::write_private(&path, KeyEncryptionKey::generate_file()?.as_bytes())?;
    }
    let text = bonafide_keys::Zeroizing::new(files::read_text(&path)?);
    KeyEncryptionKey::from_file(&text).with_context(|| format!("can't use {}", path.display()))
}

impl Keyring {
    /// It writes only for a new signer, whose key-encryption key it makes.
    pub fn read(settings: &Settings) -> anyhow::Result<Self> {
        let path = settings.data_dir.join(FILE);
        let is_new = !path.exists();
        let view = KsaView {
            cluster: settings.cluster.clone(),
            published_versions: vec![FIRST_VERSION],
            signing_version: FIRST_VERSION,
            ..KsaView::default()
        };
        let mut keyring =
            Self { path, kek: Arc::new(open_kek(settings, is_new)?), own: Vec::new(), view, in_use_since: 0 };
        if !is_new {
            keyring.load().with_context(|| format!("can't use {}", keyring.path.display()))?;
        }
        ensure!(
            keyring.view.revision == 0 || keyring.view.cluster == settings.cluster,
            "{} belongs to the cluster {}",
            settings.data_dir.display(),
            keyring.view.cluster
        );
        Ok(keyring)
    }

    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let mut keyring = Self::read(settings)?;
        keyring.view.cluster.clone_from(&settings.cluster);
        keyring.import(&settings.import_key, Origin::Imported)?;
        keyring.import(&settings.import_legacy_key, Origin::Legacy)?;
        keyring.save()?;
        Ok(keyring)
    }

    fn load(&mut self) -> anyhow::Result<()> {
        let bytes = files::read(&self.path)?;
        let damaged = |error: serde_json::Error| anyhow!("it is damaged at line {}", error.line());
        let Versioned { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
        ensure!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}");
        let saved: Saved = serde_json::from_slice(&bytes).map_err(damaged)?;
        (self.view, self.in_use_since) = (KsaView::decode(&*saved.view)?, saved.in_use_since);
        for saved in saved.keys {
            let unseal = || {
                let der = self.kek.unseal(&label(saved.version, &saved.spki), &saved.sealed)?;
                TokenKey::parse(&der).map(Arc::new).context("it is not a key")
            };
            let private = (!saved.sealed.is_empty()).then(unseal).transpose();
            let private = private.with_context(|| format!("can't unseal the key of version {}", saved.version))?;
            self.own.push(OwnKey { saved, private });
        }
        Ok(())
    }

    fn save(&self) -> anyhow::Result<()> {
        let keys = self.own.iter().map(|key| key.saved.clone()).collect();
        let saved = Saved { format: FORMAT, keys, view: self.view.encode_to_vec(), in_use_since: self.in_use_since };
        files::write_private(&self.path, &serde_json::to_vec_pretty(&saved)?)
    }

    fn import(&mut self, paths: &[PathBuf], origin: Origin) -> anyhow::Result<()> {
        let had_any = self.own.iter().any(|key| key.saved.origin == i32::from(origin));
        let signs = |key: &OwnKey| key.saved.origin == i32::from(Origin::Imported) && key.private.is_some();
        for path in paths {
            if self.view.has_retired(FIRST_VERSION) {
                tracing::warn!(file = %path.display(), "the cluster has rotated since its adoption; not importing");
                continue;
            }
            // The file is meant to be deleted once it has been imported.
            if had_any && !path.exists() {
                continue;
            }
            for import::Imported { public, private } in import::read(path)? {
                let private = private.filter(|_| origin == Origin::Imported && !self.own.iter().any(signs));
                if private.is_some() {
                    self.own.retain(|key| key.saved.spki != public.spki());
                }
                if self.own.iter().all(|key| key.saved.spki != public.spki()) {
                    self.add(FIRST_VERSION, origin, public.spki(), private.as_deref().map(Vec::as_slice))?;
                }
            }
        }
        let only_verifies = !paths.is_empty() && origin == Origin::Imported && !self.own.iter().any(signs);
        if only_verifies && !self.view.has_retired(FIRST_VERSION) {
            tracing::warn!(
                "--import-key names no private key, so API servers that still have a key file will refuse this \
                 signer's tokens; add the file of --service-account-signing-key-file"
            );
        }
        let imported = self.own.iter().filter(|key| key.saved.origin != i32::from(Origin::Made)).count();
        ensure!(imported <= MAX_IMPORTED_KEYS, "a signer imports at most {MAX_IMPORTED_KEYS} keys");
        Ok(())
    }

    fn add(&mut self, version: u32, origin: Origin, spki: &[u8], der: Option<&[u8]>) -> anyhow::Result<()> {
        let sealed = der.map(|der| self.kek.seal(&label(version, spki), der)).transpose()?.unwrap_or_default();
        let saved = SavedKey { version, origin: origin.into(), spki: spki.into(), sealed };
        self.own.push(OwnKey { saved, private: der.and_then(TokenKey::parse).map(Arc::new) });
        Ok(())
    }

    /// Whether taking `view` would go back in time, or drop a key that is not retired.
    pub fn is_ahead_of(&self, view: &KsaView) -> bool {
        let is_lost =
            |held: &KsaKey| !view.has_retired(held.version) && view.keys.iter().all(|key| key.spki != held.spki);
        view.revision < self.view.revision || view.trails(&self.view) || self.view.keys.iter().any(is_lost)
    }

    /// Destroys the keys that `view` has retired, and makes those that it calls for.
    pub fn follow(&mut self, view: KsaView) -> anyhow::Result<()> {
        let mut next = Self { view, ..self.clone() };
        next.own.retain(|key| !next.view.has_retired(key.saved.version));
        for version in [next.view.signing_version, next.view.newest_version()] {
            if next.key_of(version).is_none() {
                let der = TokenKey::generate(&next.view.algorithm)?;
                let key = TokenKey::parse(&der).context("a new key is not usable")?;
                next.add(version, Origin::Made, key.public.spki(), Some(&der))?;
            }
        }
        next.save()?;
        *self = next;
        Ok(())
    }

    pub fn note_first_use(&mut self, unix: i64) -> anyhow::Result<()> {
        if self.in_use_since == 0 {
            Self { in_use_since: unix, ..self.clone() }.save()?;
            self.in_use_since = unix;
        }
        Ok(())
    }

    /// The latest one, so that a key which was imported on a later start takes over.
    pub fn key_of(&self, version: u32) -> Option<&Arc<TokenKey>> {
        self.own.iter().rev().filter(|key| key.saved.version == version).find_map(|key| key.private.as_ref())
    }

    /// The key to sign with now, if the others list it. An imported one needn't wait while there are only ours.
    pub fn signing_key(&self) -> Option<Arc<TokenKey>> {
        let key = self.key_of(self.view.signing_version)?;
        let is_this = |one: &KsaKey| one.spki == key.public.spki();
        let is_cleared = self.view.keys.iter().any(|one| is_this(one) && one.cleared && one.origin() != Origin::Legacy);
        let is_imported = self.own_keys().any(|own| is_this(&own) && own.origin() == Origin::Imported);
        let is_alone = self.view.keys.iter().all(|listed| self.own.iter().any(|own| own.saved.spki == listed.spki));
        (is_cleared || (is_imported && is_alone)).then(|| key.clone())
    }

    pub fn own_keys(&self) -> impl Iterator<Item = KsaKey> {
        self.own.iter().map(|OwnKey { saved, .. }| KsaKey {
            spki: saved.spki.clone(),
            version: saved.version,
            origin: saved.origin,
            cleared: false,
        })
    }

    /// All that verify: the cluster's, and then our own that the server has yet to hear of.
    pub fn public_keys(&self) -> impl Iterator<Item = KsaKey> {
        let unlisted = self.own_keys().filter(|own| self.view.keys.iter().all(|listed| listed.spki != own.spki));
        self.view.keys.iter().cloned().chain(unlisted)
    }
}

//! What a node keeps on disk: its key, and which server it belongs to. Never a token, an SVID or a bundle.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bonafide_core::{TrustDomain, jws, key::Fingerprint};
use bonafide_proto::invite::Invite;
use bonafide_runtime::{
    config::Usage,
    files::{self, DirectoryLock},
};
use bonafide_tls::PrivateKey;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) const FILE: &str = "node.json";
const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    format: u32,
    address: String,
    trust_domain: TrustDomain,
    pin: Fingerprint,
    /// What the last invite pinned. `pin` moves on from it as the continuity key rotates.
    invited: Option<Fingerprint>,
    /// PKCS#8, in base64url.
    key: String,
    joined: bool,
}

pub(crate) struct Home {
    path: PathBuf,
    record: Record,
    on_disk: Option<Record>,
    key: PrivateKey,
    pin: Mutex<Fingerprint>,
    /// Set while an invite names a key that we don't know, until a statement shows that it is of the same line.
    unproven_since: Mutex<Option<Record>>,
    _lock: Option<DirectoryLock>,
}

impl Home {
    pub(crate) fn open(directory: &Path, invite: Option<&Invite>) -> anyhow::Result<Self> {
        files::own_directory(directory, 0o700)?;
        Self::load(directory, invite, Some(files::lock_directory(directory)?))
    }

    /// Writes nothing. Without the lock, it is only for looking at.
    pub(crate) fn load(directory: &Path, invite: Option<&Invite>, lock: Option<DirectoryLock>) -> anyhow::Result<Self> {
        let path = directory.join(FILE);
        let on_disk = if path.exists() { Some(read(&path)?) } else { None };
        let mut unproven_since = None;
        let record = match (on_disk.clone(), invite) {
            (Some(kept), None) => kept,
            (Some(kept), Some(invite))
                if kept.trust_domain == invite.domain && kept.pins().any(|pin| pin == invite.pin) =>
            {
                Record { address: invite.address.clone(), ..kept }
            }
            (Some(kept), Some(invite)) if kept.joined => {
                let (address, trust_domain) = (invite.address.clone(), invite.domain.clone());
                let invited =
                    Record { address, trust_domain, pin: invite.pin, invited: Some(invite.pin), ..kept.clone() };
                ensure!(kept.trust_domain == invite.domain, belongs_elsewhere(&path, &kept, &invited));
                unproven_since = Some(kept);
                invited
            }
            (_, Some(invite)) => Record {
                format: FORMAT,
                address: invite.address.clone(),
                trust_domain: invite.domain.clone(),
                pin: invite.pin,
                invited: Some(invite.pin),
                key: jws::encode(PrivateKey::generate()?.pkcs8()),
                joined: false,
            },
            (None, None) => bail!(Usage(format!(
                "{} has not joined a trust domain yet: pass --join, or set BONAFIDE_JOIN, \
                 with the line that `bonafide node invite` prints",
                directory.display()
            ))),
        };
        let key = jws::decode(&record.key).and_then(|der| PrivateKey::from_pkcs8(&der).ok());
        let key = key.with_context(|| format!("the node key in {} is damaged", path.display()))?;
        let (pin, unproven_since) = (Mutex::new(record.pin), Mutex::new(unproven_since));
        Ok(Self { path, record, on_disk, key, pin, unproven_since, _lock: lock })
    }

    pub(crate) fn address(&self) -> &str {
        &self.record.address
    }

    pub(crate) fn domain(&self) -> &TrustDomain {
        &self.record.trust_domain
    }

    pub(crate) fn pin(&self) -> Fingerprint {
        *self.pin.lock()
    }

    /// Fails if the invite is for another domain of the same name: one that no earlier pin `leads_here` from.
    pub(crate) fn check_invite(&self, leads_here: impl FnMut(Fingerprint) -> bool) -> anyhow::Result<()> {
        let mut unproven_since = self.unproven_since.lock();
        if let Some(kept) = &*unproven_since {
            ensure!(kept.pins().any(leads_here), belongs_elsewhere(&self.path, kept, &self.record));
        }
        *unproven_since = None;
        Ok(())
    }

    /// Follows a verified handover, unless another connection has already.
    pub(crate) fn move_pin(&self, from: Fingerprint, to: Fingerprint) {
        let mut pin = self.pin.lock();
        if *pin != from || from == to {
            return;
        }
        *pin = to;
        tracing::info!(key = %to, "pinned the domain's new continuity key");
        if let Some(Err(error)) = self.on_disk.clone().map(|saved| write(&self.path, &Record { pin: to, ..saved })) {
            tracing::warn!(error = format!("{error:#}"), "can't save the new pin; a restart will begin from the old");
        }
    }

    pub(crate) fn key(&self) -> &PrivateKey {
        &self.key
    }

    pub(crate) fn has_joined(&self) -> bool {
        self.record.joined
    }

    /// The key is saved before it is first offered, so a server can know only a saved one.
    pub(crate) fn key_is_saved(&self) -> bool {
        self.on_disk.as_ref().is_some_and(|saved| saved.key == self.record.key)
    }

    pub(crate) fn replace_key(&mut self) -> anyhow::Result<()> {
        self.key = PrivateKey::generate()?;
        self.record.key = jws::encode(self.key.pkcs8());
        Ok(())
    }

    pub(crate) fn save_as_joined(&mut self) -> anyhow::Result<()> {
        self.record.joined = true;
        self.save()
    }

    pub(crate) fn save(&mut self) -> anyhow::Result<()> {
        self.record.pin = self.pin();
        if self.on_disk.as_ref() != Some(&self.record) {
            write(&self.path, &self.record)?;
            self.on_disk = Some(self.record.clone());
        }
        Ok(())
    }
}

impl Record {
    fn pins(&self) -> impl Iterator<Item = Fingerprint> {
        [self.pin].into_iter().chain(self.invited)
    }
}

fn belongs_elsewhere(path: &Path, kept: &Record, invited: &Record) -> String {
    format!(
        "{} has joined trust domain {} under key {}, and the invite is for {} under key {}; \
         to join that one, use another data directory or remove node.json",
        path.parent().unwrap_or(path).display(),
        kept.trust_domain,
        kept.pin,
        invited.trust_domain,
        invited.pin
    )
}

fn write(path: &Path, record: &Record) -> anyhow::Result<()> {
    files::write_private(path, &serde_json::to_vec_pretty(record)?)
}

fn read(path: &Path) -> anyhow::Result<Record> {
    let json = &files::read(path)?;
    // serde's own message may quote the key.
    let damaged = |error: serde_json::Error| anyhow::anyhow!("{} is damaged at line {}", path.display(), error.line());
    let Versioned { format } = serde_json::from_slice(json).map_err(damaged)?;
    ensure!(format == FORMAT, "{} has format {format}, and this release reads format {FORMAT}", path.display());
    serde_json::from_slice(json).map_err(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn invite(address: &str, domain: &str) -> Invite {
        let pin = Fingerprint::of(domain.as_bytes());
        Invite { address: address.into(), domain: domain.parse().unwrap(), pin, token: Some("s3cret".into()) }
    }

    fn error_of(directory: &Path, invite: Option<&Invite>) -> String {
        Home::open(directory, invite).err().unwrap().to_string()
    }

    #[test]
    fn only_a_directory_that_has_joined_is_tied_to_its_domain() {
        let directory = tempfile::tempdir().unwrap();
        let open = |invite: Option<Invite>| Home::open(directory.path(), invite.as_ref()).unwrap();
        assert!(error_of(directory.path(), None).contains("--join"));
        open(Some(invite("typo:1", "typo.test"))).save().unwrap();

        let mut home = open(Some(invite("old:1", "a.test")));
        assert!(!home.key_is_saved());
        home.save_as_joined().unwrap();
        let key = home.key().spki();
        drop(home);

        open(Some(invite("new:1", "a.test"))).save().unwrap();
        assert!(
            error_of(directory.path(), Some(&invite("new:1", "b.test"))).contains("has joined trust domain a.test")
        );
        let home = open(None);
        assert_eq!((home.address(), home.key().spki()), ("new:1", key));
        assert!(!files::read_text(&directory.path().join(FILE)).unwrap().contains("s3cret"));
    }

    #[test]
    fn a_newer_or_damaged_file_is_refused_without_being_quoted() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(FILE), r#"{"format": 2}"#).unwrap();
        assert!(error_of(directory.path(), None).contains("has format 2"));
        std::fs::write(directory.path().join(FILE), r#"{"format": 1, "joined": "s3cret"}"#).unwrap();
        let error = error_of(directory.path(), None);
        assert!(error.contains("damaged") && !error.contains("s3cret"), "{error}");
    }
}

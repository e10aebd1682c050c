//! Telling the records that a server wrote from those that somebody put in the store, before a checkpoint signs them.
//!
//! A record's seal is a MAC over its hash, under a key that is derived from the audit key. That shows additions and
//! alterations to every replica. A removal leaves nothing to check, so each replica also remembers what it wrote.

use anyhow::{anyhow, ensure};
use aws_lc_rs::{hkdf, hmac};
use bonafide_core::key::Fingerprint;
use bonafide_store::{AuditHead, AuditRow};
use parking_lot::Mutex;

use super::checkpoint::Point;
use crate::state::{Purpose, SealedKey, State};

/// A start or a restore writes these before it has opened a key.
const BEFORE_THE_KEYS: [&str; 3] = ["domain.create", "kek.change", "store.recover"];
/// Commits since the last checkpoint. Past that, the newest stands for those just before it.
const MAX_REMEMBERED: usize = 1 << 16;
const PURPOSE: &[&[u8]] = &[b"audit seal"];

struct SealKey {
    of: Fingerprint,
    version: u32,
    mac: hmac::Key,
}

#[derive(Default)]
pub struct Seals {
    /// Never forgotten, since another replica may learn of a rotation a moment later.
    keys: Mutex<Vec<SealKey>>,
    /// The last record of each of this replica's commits that it has not yet found again.
    written: Mutex<Vec<Point>>,
}

impl Seals {
    pub fn learn(&self, key: &SealedKey, public: Fingerprint, pkcs8: &[u8]) -> anyhow::Result<()> {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"bonafide").extract(pkcs8);
        let derived = secret.expand(PURPOSE, hmac::HMAC_SHA256).map_err(|_| anyhow!("can't derive a key"))?;
        let mut keys = self.keys.lock();
        if keys.iter().all(|known| known.of != public) {
            keys.push(SealKey { of: public, version: key.version, mac: derived.into() });
        }
        Ok(())
    }

    /// False for an audit key that never leaves its PKCS#11 token.
    pub(super) fn has_key_of(&self, audit_key: Fingerprint) -> bool {
        self.keys.lock().iter().any(|known| known.of == audit_key)
    }

    /// That of the audit key that signs or, until that is open, of the one before.
    pub fn present_key(&self, state: &State) -> Option<hmac::Key> {
        let signing = state.signing_key(Purpose::Audit).ok()?;
        let (public, keys) = (Fingerprint::of(&signing.spki), self.keys.lock());
        let usable = keys.iter().filter(|known| known.of == public || known.version < signing.version);
        usable.max_by_key(|known| known.version).map(|known| known.mac.clone())
    }

    pub fn remember(&self, AuditHead { sequence, hash }: AuditHead) {
        let mut written = self.written.lock();
        written.truncate(MAX_REMEMBERED - 1);
        written.push(Point { sequence, hash });
    }

    /// What a walk that begins after this call must find.
    pub(super) fn expectations(&self) -> Expected {
        let mut written = self.written.lock().clone();
        written.sort_unstable();
        Expected { keys: self.keys.lock().iter().map(|known| known.mac.clone()).collect(), written }
    }

    /// For when a checkpoint covers the first `commits`, or says that they were lost.
    pub(super) fn forget(&self, commits: usize) {
        self.written.lock().drain(..commits);
    }
}

pub(super) struct Expected {
    keys: Vec<hmac::Key>,
    written: Vec<Point>,
}

impl Expected {
    pub fn commits(&self) -> usize {
        self.written.len()
    }

    pub fn check(&self, row: &AuditRow, needs_seal: bool) -> anyhow::Result<()> {
        let (sequence, first) = (row.sequence, self.written.partition_point(|one| one.sequence < row.sequence));
        let mut own = self.written.iter().skip(first).take_while(|one| one.sequence == sequence);
        ensure!(
            own.all(|one| one.hash == row.hash),
            "the trail was written up to record {sequence}, and has been cut or altered"
        );
        let is_sealed = || self.keys.iter().rev().any(|key| hmac::verify(key, &row.hash, &row.seal).is_ok());
        ensure!(
            !needs_seal || is_sealed() || BEFORE_THE_KEYS.contains(&row.action.as_str()),
            "record {sequence} was not written by a server"
        );
        Ok(())
    }

    pub fn check_end(&self, end: Point) -> anyhow::Result<Point> {
        let furthest = self.written.last().map_or(0, |one| one.sequence);
        ensure!(furthest <= end.sequence, "the trail was written up to record {furthest}, and has been cut or altered");
        Ok(end)
    }
}

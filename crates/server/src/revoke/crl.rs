//! The CRLs, one for each issuer, for programs that read no `Trust`. The ledger turns revoked IDs and nodes into serials.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use bonafide_core::{
    CredentialName, Serial, Target,
    time::{CLOCK_SKEW_SECONDS, seconds},
};
use bonafide_store::Holders;
use bonafide_tls::clock;
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::{
    Context,
    followers::News,
    rotation::ring_of,
    state::{Purpose, SealedKey, revocations::key_before},
};

/// A CRL is signed again at this age, even if nothing has changed.
const RESIGN_AFTER: Duration = Duration::from_hours(1);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The longest pause that ends a burst of revocations, and the longest that a burst holds the CRL back.
const LONGEST_LULL: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_secs(5);
/// The writer waits for whoever reads the state, so revocations are read this many at a time.
const REVOCATIONS_PER_TURN: usize = 1000;
/// Workloads get the CRL in every message, and their gRPC libraries refuse a message of 4 MiB.
const MAX_PUSHED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
struct Listed {
    revoked_at: i64,
    needed_until: i64,
}

#[derive(Default)]
pub struct Crl {
    /// In DER. The signing key's is first, and the next or the retiring key's follows.
    pub lists: Vec<Vec<u8>>,
    /// The versions of those keys.
    issuers: Vec<u32>,
    serials: BTreeMap<Serial, Listed>,
    signed_at: i64,
    documents: std::sync::OnceLock<Documents>,
}

/// What the federation endpoint serves. All its callers share one copy, however slowly they read.
pub struct Documents {
    pub der: bytes::Bytes,
    pub pem: bytes::Bytes,
}

/// What the last refresh has seen to.
#[derive(Clone, Copy)]
struct Covered {
    revision: u64,
    last_removal: Option<u64>,
    /// How long the last one took that had a revocation to look into.
    cost: Duration,
}

#[derive(Default)]
pub struct CurrentCrl {
    signed: RwLock<Arc<Crl>>,
    covered: Mutex<Option<Covered>>,
}

impl CurrentCrl {
    pub fn get(&self) -> Arc<Crl> {
        self.signed.read().clone()
    }
}

impl Crl {
    pub fn to_pem(&self) -> String {
        bonafide_core::pem::encode("X509 CRL", &self.lists)
    }

    pub fn documents(&self) -> &Documents {
        let der = || self.lists.first().cloned().unwrap_or_default().into();
        self.documents.get_or_init(|| Documents { der: der(), pem: self.to_pem().into() })
    }

    pub fn is_too_large_to_push(&self) -> bool {
        self.lists.iter().map(Vec::len).sum::<usize>() > MAX_PUSHED_BYTES
    }

    fn is_due(&self, unix: i64) -> bool {
        !(0..seconds(RESIGN_AFTER)).contains(&(unix - self.signed_at))
    }
}

/// Waits until `look` gives the same twice, a `pause` apart, but no longer than `longest`. `None` ends it at once.
async fn wait_for_lull(pause: Duration, longest: Duration, mut look: impl FnMut() -> Option<u64>) {
    let (end, mut last) = (Instant::now() + longest, None);
    while let Some(seen) = look()
        && last.replace(seen) != Some(seen)
        && Instant::now() < end
    {
        tokio::time::sleep_until(end.min(Instant::now() + pause)).await;
    }
}

impl Context {
    /// The serials that the revocations from revision `from` on stand for. `None` if none concerns certificates.
    fn revoked_serials(&self, from: u64, now: i64) -> anyhow::Result<Option<BTreeMap<Serial, Listed>>> {
        let (mut serials, mut by_stamp, mut holders) = (BTreeMap::new(), HashMap::new(), Holders::default());
        let mut after: Arc<str> = key_before(&self.settings.domain, from).into();
        loop {
            let turn: Vec<_> = {
                let state = self.log.state();
                let records = super::own(&state, &after).take(REVOCATIONS_PER_TURN);
                records.map(|(key, record, _)| (key.clone(), record.clone())).collect()
            };
            let Some((last, _)) = turn.last() else { break };
            after = last.clone();
            for (_, record) in &turn {
                let Some(own) = record.own.as_ref().filter(|own| own.carried) else { continue };
                let (target, revoked_at) = (&record.revocation.target, own.created_at);
                match target {
                    Target::Id(id) => _ = holders.ids.insert(id.to_string()),
                    Target::Node(number) => _ = holders.nodes.insert(*number),
                    Target::Credential(CredentialName::Serial(serial)) => {
                        serials.entry(*serial).or_insert(Listed { revoked_at, needed_until: i64::MAX });
                        continue;
                    }
                    Target::Credential(CredentialName::Token(_)) | Target::Block(_) => continue,
                }
                by_stamp.insert(target.clone(), (record.revocation.revision, revoked_at));
            }
        }
        if by_stamp.is_empty() {
            return Ok(Some(serials).filter(|serials| !serials.is_empty()));
        }
        // Kept a little past their end, for a receiver whose clock is behind.
        self.ledger.unexpired_of(now - CLOCK_SKEW_SECONDS, &holders, |row| {
            let Ok(serial) = Serial::from_bytes(&row.serial) else { return };
            let targets = row.id.parse().ok().map(Target::Id).into_iter().chain([Target::Node(row.node)]);
            let mut covering = targets.filter_map(|target| by_stamp.get(&target));
            if let Some(&(_, revoked_at)) = covering.find(|(revision, _)| serial.stamp().revision < *revision) {
                let needed_until = row.expires_at.saturating_add(CLOCK_SKEW_SECONDS);
                serials.entry(serial).or_insert(Listed { revoked_at, needed_until });
            }
        })?;
        Ok(Some(serials))
    }

    /// The signing key is first.
    fn crl_keys(&self) -> anyhow::Result<Vec<Arc<SealedKey>>> {
        let state = self.log.state();
        let keys = ring_of(&state, Purpose::X509)?;
        let mut versions = keys.ring.published();
        versions.sort_by_key(|version| *version != keys.ring.signing());
        Ok(versions.into_iter().map(|version| keys.version(&state, version).cloned()).collect::<Result<Vec<_>, _>>()?)
    }

    /// Blocks while it reads the ledger.
    pub fn refresh_crl(&self) -> anyhow::Result<()> {
        let (began, now, current, before) =
            (Instant::now(), clock::now().unix(), self.crl.get(), *self.crl.covered.lock());
        let (revision, last_removal) = {
            let state = self.log.state();
            (state.revision, state.meta.as_ref().map(|meta| meta.last_removal))
        };
        // Nothing that an earlier revocation covers is released after it. A restore counts as a removal.
        let builds_on = before.filter(|before| before.last_removal == last_removal && !current.is_due(now));
        let found = self.revoked_serials(builds_on.map_or(0, |before| before.revision + 1), now)?;
        let (was_idle, mut serials) = (found.is_none(), found.unwrap_or_default());

        let keys = self.crl_keys()?;
        let issuers: Vec<_> = keys.iter().map(|key| key.version).collect();
        if current.is_due(now)
            || current.issuers != issuers
            || serials.keys().any(|serial| !current.serials.contains_key(serial))
        {
            if builds_on.is_some() {
                serials.extend(current.serials.iter().filter(|(_, listed)| now < listed.needed_until));
            }
            // Valid beyond the longest SVID that is issued before the next one is signed.
            let next_update = now + seconds(self.settings.bounds.max_svid_ttl + 2 * RESIGN_AFTER);
            let sign = |key: &Arc<SealedKey>| {
                let revoked = serials.iter().map(|(serial, listed)| (*serial, listed.revoked_at));
                anyhow::Ok(self.authority.x509(key)?.sign_crl(revoked, revision, now, next_update)?)
            };
            let lists = keys.iter().map(sign).collect::<Result<_, _>>()?;
            let crl = Crl { lists, issuers, serials, signed_at: now, documents: Default::default() };
            if crl.is_too_large_to_push() {
                tracing::warn!(serials = crl.serials.len(), "the CRL is over 1 MiB, so only the server's URL has it");
            }
            *self.crl.signed.write() = Arc::new(crl);
            self.log.followers().tell_all(News::Trust);
        }
        let cost = before.filter(|_| was_idle).map_or(began.elapsed(), |before| before.cost);
        *self.crl.covered.lock() = Some(Covered { revision, last_removal, cost });
        Ok(())
    }

    /// Revocations that follow each other faster than a refresh takes share one. A change of keys doesn't wait.
    async fn let_burst_pass(&self, covered: Option<u64>) {
        let pause = self.crl.covered.lock().map_or(Duration::ZERO, |last| last.cost).min(LONGEST_LULL);
        let longest = self.log.state().trust().heartbeat().min(LONGEST_BURST);
        let look = || {
            let issuers: Vec<_> = self.crl_keys().ok()?.iter().map(|key| key.version).collect();
            let version = self.log.state().trust().local.version;
            (covered != Some(version) && issuers == self.crl.get().issuers).then_some(version)
        };
        wait_for_lull(pause, longest, look).await;
    }

    pub async fn keep_crl(self: Arc<Self>) {
        let (mut changes, mut covered) = (self.log.trust_changes(), None);
        loop {
            let (version, has_store) = {
                let state = self.log.state();
                (state.trust().local.version, state.has_store(clock::now()))
            };
            // Without the store we can't know that the list is whole, so the last CRL is left to run out.
            if has_store && (covered != Some(version) || self.crl.get().is_due(clock::now().unix())) {
                let _logged_by_its_keeper = self.authority.follow(&self.log, &self.custody).await;
                let context = self.clone();
                match tokio::task::spawn_blocking(move || context.refresh_crl())
                    .await
                    .unwrap_or_else(|error| Err(error.into()))
                {
                    Ok(()) => covered = Some(version),
                    Err(error) => tracing::error!(error = format!("{error:#}"), "can't sign a new CRL"),
                }
            }
            let _or_time_to_check = tokio::time::timeout(CHECK_INTERVAL, changes.changed()).await;
            self.let_burst_pass(covered).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_burst_is_waited_out_but_not_past_its_limit_or_a_change_of_keys() {
        let hour = Duration::from_hours(1);
        let mut versions = [1, 2, 3, 3, 4].into_iter();
        wait_for_lull(Duration::ZERO, hour, || versions.next()).await;
        assert_eq!(versions.next(), Some(4));
        let mut endless = 0..;
        wait_for_lull(hour, Duration::from_millis(2), || endless.next()).await;
        wait_for_lull(hour, hour, || None).await;
    }
}

//! The CRLs, one for each issuer, for programs that read no `Trust`. The ledger turns revoked IDs and nodes into serials.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use bonafide_core::{CredentialName, Serial, Target, time::seconds};
use bonafide_store::Holders;
use bonafide_tls::clock;
use parking_lot::RwLock;

use crate::{
    Context,
    followers::News,
    rotation::ring_of,
    state::{Purpose, SealedKey},
};

/// A CRL is signed again at this age, even if nothing has changed.
const RESIGN_AFTER: Duration = Duration::from_hours(1);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Workloads get the CRL in every message, and their gRPC libraries refuse a message of 4 MiB.
const MAX_PUSHED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Crl {
    /// In DER. The signing key's is first, and the next or the retiring key's follows.
    pub lists: Vec<Vec<u8>>,
    /// The versions of those keys.
    issuers: Vec<u32>,
    /// Each serial, with the time of its revocation.
    serials: BTreeMap<Serial, i64>,
    signed_at: i64,
    documents: std::sync::OnceLock<Documents>,
}

/// What the federation endpoint serves. All its callers share one copy, however slowly they read.
pub struct Documents {
    pub der: bytes::Bytes,
    pub pem: bytes::Bytes,
}

#[derive(Default)]
pub struct CurrentCrl(RwLock<Arc<Crl>>);

impl CurrentCrl {
    pub fn get(&self) -> Arc<Crl> {
        self.0.read().clone()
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

impl Context {
    /// Blocks while it reads the ledger.
    pub fn refresh_crl(&self) -> anyhow::Result<()> {
        let (now, mut serials, mut by_stamp) = (clock::now().unix(), BTreeMap::new(), HashMap::new());
        let (revision, records) = {
            let state = self.log.state();
            let carried = super::own(&state, "").filter(|(.., own)| own.carried);
            (
                state.revision,
                carried.map(|(_, record, own)| (record.revocation.clone(), own.created_at)).collect::<Vec<_>>(),
            )
        };
        for (revocation, at) in records {
            match revocation.target {
                Target::Credential(CredentialName::Serial(serial)) => _ = serials.entry(serial).or_insert(at),
                Target::Id(_) | Target::Node(_) => _ = by_stamp.insert(revocation.target, (revocation.revision, at)),
                Target::Credential(CredentialName::Token(_)) | Target::Block(_) => {}
            }
        }
        if !by_stamp.is_empty() {
            let mut holders = Holders::default();
            for target in by_stamp.keys() {
                match target {
                    Target::Id(id) => _ = holders.ids.insert(id.to_string()),
                    Target::Node(number) => _ = holders.nodes.insert(*number),
                    Target::Credential(_) | Target::Block(_) => {}
                }
            }
            // Kept a little past their end, for a receiver whose clock is behind.
            self.ledger.unexpired_of(now - bonafide_core::time::CLOCK_SKEW_SECONDS, &holders, |row| {
                let Ok(serial) = Serial::from_bytes(&row.serial) else { return };
                let targets = row.id.parse().ok().map(Target::Id).into_iter().chain([Target::Node(row.node)]);
                let mut covering = targets.filter_map(|target| by_stamp.get(&target));
                if let Some((_, at)) = covering.find(|(revision, _)| serial.stamp().revision < *revision) {
                    serials.entry(serial).or_insert(*at);
                }
            })?;
        }

        let keys = {
            let state = self.log.state();
            let keys = ring_of(&state, Purpose::X509)?;
            let mut versions = keys.ring.published();
            versions.sort_by_key(|version| *version != keys.ring.signing());
            versions.into_iter().map(|version| keys.version(&state, version).cloned()).collect::<Result<Vec<_>, _>>()?
        };
        let (current, issuers) = (self.crl.get(), keys.iter().map(|key| key.version).collect::<Vec<_>>());
        if current.is_due(now)
            || current.issuers != issuers
            || serials.keys().any(|serial| !current.serials.contains_key(serial))
        {
            // Valid beyond the longest SVID that is issued before the next one is signed.
            let next_update = now + seconds(self.settings.bounds.max_svid_ttl + 2 * RESIGN_AFTER);
            let sign = |key: &Arc<SealedKey>| {
                anyhow::Ok(self.authority.x509(key)?.sign_crl(serials.clone(), revision, now, next_update)?)
            };
            let lists = keys.iter().map(sign).collect::<Result<_, _>>()?;
            let crl = Crl { lists, issuers, serials, signed_at: now, documents: Default::default() };
            if crl.is_too_large_to_push() {
                tracing::warn!(serials = crl.serials.len(), "the CRL is over 1 MiB, so only the server's URL has it");
            }
            *self.crl.0.write() = Arc::new(crl);
            self.log.followers().tell_all(News::Trust);
        }
        Ok(())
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
        }
    }
}

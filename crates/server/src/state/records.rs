//! What the store keeps, and how each kind of record is written. These encodings are part of the store's format.

use std::sync::Arc;

use anyhow::Context;
use bonafide_core::{Bundle, Entry, Revocation, Selector, Serial, SpiffeId, TrustDomain, key::Fingerprint};
use bonafide_proto::v1;
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{PolicyHead, PolicyVersion, State, version_key};
use crate::approvals::{ApprovalRule, Proposal};
use crate::broker::BrokerRule;
pub use crate::custody::SealedKey;
use crate::federation::EdgeRecord;
use crate::import::{EntryOrigin, Move, Origin};
use crate::ksa::{Cluster, Renewals, Survey};
use crate::log::Lineage;
use crate::migrations::{MigrationRecord, ReceiverRecord, StoredSecret};
use crate::nodes::FirstUse;
use crate::roles::Grant;
use crate::rotation::{KeyRing, locks::Lock};

/// The domain's name and counters. There is one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Meta {
    pub domain: TrustDomain,
    pub last_node_number: u32,
    /// The revision that last changed our bundle or revocations: the statement's sequence.
    pub trust_version: u64,
    /// The revision that last removed a revocation. A partner that is behind it needs the whole list.
    pub last_removal: u64,
    /// The highest `max_svid_ttl` ever set, in seconds, which is how long a revocation must last.
    pub longest_ttl: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    X509,
    Jwt,
    Continuity,
    /// Only once the broker has had a rule.
    Broker,
    /// Signs the audit trail's checkpoints.
    Audit,
}

impl Purpose {
    /// Such a key is pinned, and signs the name of its successor. So that needs no notice.
    pub fn hands_over(self) -> bool {
        matches!(self, Self::Continuity | Self::Audit)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::X509 => "x509",
            Self::Jwt => "jwt",
            Self::Continuity => "continuity",
            Self::Broker => "broker",
            Self::Audit => "audit",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Active,
    Banned,
    /// Hidden, and kept only so that what was issued through it can still be revoked.
    Evicted {
        at: i64,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSvid {
    pub serial: Serial,
    pub expires_at: i64,
    /// Of its key. It tells the SVID from a forgery once the root above it has been withdrawn.
    pub key: Option<Fingerprint>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Node {
    pub id: SpiffeId,
    /// In the stamp of everything issued through it. Never given to another node.
    pub number: u32,
    pub standing: Standing,
    pub attestation_type: String,
    pub selectors: Vec<Selector>,
    pub reattestable: bool,
    /// Of the node key. SPIRE's agents have none, and are known by their SVID's serial instead.
    pub key: Option<Fingerprint>,
    pub svid: NodeSvid,
    /// A renewal that replaces `svid` once it is used, so that a lost answer does no harm.
    pub next_svid: Option<NodeSvid>,
    pub agent_version: String,
}

impl Node {
    pub fn is_listed(&self) -> bool {
        !matches!(self.standing, Standing::Evicted { .. })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinToken {
    /// The token itself is not kept.
    pub hash: Fingerprint,
    pub node_id: SpiffeId,
    pub expires_at: i64,
    /// Its node exists, and runs SPIRE's agent.
    #[serde(default)]
    pub replaces: bool,
}

/// What we last accepted from a foreign domain, or were given by hand.
#[derive(Debug, Clone)]
pub struct Partner {
    pub domain: TrustDomain,
    pub bundle: Arc<Bundle>,
    /// The highest bundle sequence seen from this source.
    pub highest_sequence: u64,
    pub statement_sequence: Option<u64>,
    /// The key that signed that statement: the edge's pin, or a successor, which then counts in its place.
    pub continuity_key: Option<Fingerprint>,
    pub etag: String,
    /// By the wall clock, and written only now and then: it bounds staleness after a restart.
    pub confirmed_at: i64,
    /// The revision that last changed its bundle or revocations.
    pub version: u64,
}

#[derive(Message)]
struct PartnerMessage {
    #[prost(string, tag = "1")]
    domain: String,
    #[prost(message, required, tag = "2")]
    bundle: v1::Bundle,
    #[prost(uint64, tag = "3")]
    highest_sequence: u64,
    #[prost(uint64, optional, tag = "4")]
    statement_sequence: Option<u64>,
    #[prost(string, tag = "5")]
    etag: String,
    #[prost(int64, tag = "6")]
    confirmed_at: i64,
    #[prost(uint64, tag = "7")]
    version: u64,
    #[prost(string, optional, tag = "8")]
    continuity_key: Option<String>,
}

impl From<&Partner> for PartnerMessage {
    fn from(partner: &Partner) -> Self {
        let Partner { highest_sequence, statement_sequence, confirmed_at, version, .. } = *partner;
        let (domain, bundle, etag) = (partner.domain.to_string(), (&*partner.bundle).into(), partner.etag.clone());
        let continuity_key = partner.continuity_key.map(|key| key.to_string());
        Self { domain, bundle, highest_sequence, statement_sequence, continuity_key, etag, confirmed_at, version }
    }
}

impl TryFrom<PartnerMessage> for Partner {
    type Error = anyhow::Error;

    fn try_from(message: PartnerMessage) -> anyhow::Result<Self> {
        let continuity_key = message.continuity_key.as_deref().map(str::parse).transpose()?;
        let PartnerMessage {
            domain, bundle, highest_sequence, statement_sequence, etag, confirmed_at, version, ..
        } = message;
        let (domain, bundle) = (domain.parse()?, Arc::new(bundle.try_into()?));
        Ok(Self { domain, bundle, highest_sequence, statement_sequence, continuity_key, etag, confirmed_at, version })
    }
}

/// A revocation of ours, or one that a partner's statement listed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RevocationRecord {
    pub domain: TrustDomain,
    pub revocation: Revocation,
    /// Only for our own.
    pub own: Option<OwnRevocation>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OwnRevocation {
    /// The target as an operator names it.
    pub subject: String,
    pub reason: String,
    pub actor: String,
    pub created_at: i64,
    /// Nothing is issued to the target until this is lifted.
    pub blocking: bool,
    pub carried_until: i64,
    /// False once everything that it covers has run out, and only the block is left.
    pub carried: bool,
}

/// A kind of record.
pub trait Stored: Sized {
    const KIND: u8;
    fn key(&self) -> Arc<str>;
    fn find<'a>(state: &'a State, key: &str) -> Option<&'a Arc<Self>>;
    fn into_record(self: Arc<Self>) -> Record;
    fn from_record(record: &Record) -> Option<&Arc<Self>>;
}

macro_rules! encode {
    (json, $value:expr) => {
        // Nothing in these records can fail to serialise.
        serde_json::to_vec($value).unwrap_or_default()
    };
    ([$message:ty], $value:expr) => {
        <$message>::from($value).encode_to_vec()
    };
}

macro_rules! decode {
    (json, $bytes:expr) => {
        serde_json::from_slice($bytes)?
    };
    ([$message:ty], $bytes:expr) => {
        <$message>::decode($bytes)?.try_into()?
    };
}

macro_rules! records {
    ($($kind:literal: $type:ident as $encoding:tt, |$this:pat_param| $key:expr, |$state:ident, $name:pat_param| $find:expr;)*) => {
        #[derive(Debug, Clone)]
        #[expect(clippy::enum_variant_names, reason = "each variant is named after its type")]
        pub enum Record {
            $($type(Arc<$type>),)*
        }

        impl Record {
            pub fn encode(&self) -> Vec<u8> {
                match self {
                    $(Self::$type(record) => encode!($encoding, &**record),)*
                }
            }

            pub fn find(state: &State, kind: u8, key: &str) -> Option<Self> {
                match kind {
                    $($kind => <$type as Stored>::find(state, key).cloned().map(Self::$type),)*
                    _ => None,
                }
            }

            pub fn decode(kind: u8, key: &str, bytes: &[u8]) -> anyhow::Result<Self> {
                let decode = || Ok(match kind {
                    $($kind => Self::$type(Arc::new(decode!($encoding, bytes))),)*
                    _ => anyhow::bail!("its kind is not one that this release knows"),
                });
                decode().with_context(|| format!("the stored record {key:?} of kind {kind} can't be read"))
            }
        }

        $(impl Stored for $type {
            const KIND: u8 = $kind;

            fn key(&self) -> Arc<str> {
                let $this = self;
                $key
            }

            fn find<'a>($state: &'a State, $name: &str) -> Option<&'a Arc<Self>> {
                $find
            }

            fn into_record(self: Arc<Self>) -> Record {
                Record::$type(self)
            }

            fn from_record(record: &Record) -> Option<&Arc<Self>> {
                if let Record::$type(found) = record { Some(found) } else { None }
            }
        })*
    };
}

records! {
    1: Meta as json, |_| "".into(), |state, _| state.meta.as_ref();
    2: Bundle as [v1::Bundle], |_| "".into(), |state, _| Some(&state.bundle);
    3: SealedKey as json, |key| format!("{}/{}", key.purpose.name(), key.version).into(), |state, key| state.keys.get(key);
    4: Entry as [v1::Entry], |entry| entry.id.clone(), |state, id| state.entries.get(id);
    5: Node as json, |node| node.id.as_str().into(), |state, id| state.nodes.get(id);
    35: FirstUse as json, |used| used.node.as_str().into(), |state, id| state.first_uses.get(id);
    6: JoinToken as json, |token| token.hash.to_string().into(), |state, hash| state.tokens.get(hash);
    44: Move as json, |_| "".into(), |state, _| state.imports.the_move.as_ref();
    45: Origin as json, |origin| origin.name.clone(), |state, name| state.imports.origins.get(name);
    46: BrokerRule as json, |rule| rule.name.clone(), |state, name| state.broker_rules.get(name);
    47: EntryOrigin as json, |origin| origin.id.clone(), |state, id| state.imports.entries.get(id);
    7: EdgeRecord as [v1::Edge], |edge| edge.domain.as_str().into(), |state, name| state.edges.get(name);
    8: Partner as [PartnerMessage], |partner| partner.domain.as_str().into(), |state, name| state.partners.get(name);
    20: Cluster as json, |cluster| cluster.name.as_str().into(), |state, name| state.clusters.by_name.get(name);
    21: Survey as [Survey], |survey| survey.key.as_str().into(), |state, key| state.clusters.surveys.get(key);
    22: Renewals as json, |one| Renewals::key_of(&one.cluster, one.revision), |state, key| state.clusters.renewals.get(key);
    9: RevocationRecord as json, |record| super::revocations::key_of(record), |state, key| state.revocations.get(key);
    40: MigrationRecord as json, |one| one.name().into(), |state, name| state.migrations.records.get(name);
    41: StoredSecret as json, |one| one.migration.as_str().into(), |state, name| state.migrations.secrets.get(name);
    42: ReceiverRecord as json, |one| one.place(), |state, key| state.migrations.receivers.get(key);
    12: Lineage as json, |_| "".into(), |state, _| Some(&state.lineage);
    10: PolicyHead as json, |head| head.audience.as_str().into(), |state, audience| state.policies.get(audience);
    11: PolicyVersion as json, |one| version_key(&one.audience, one.version).into(), |state, key| state.policy_versions.get(key);
    16: KeyRing as json, |keys| keys.purpose.name().into(), |state, purpose| state.rings.get(purpose);
    50: Grant as json, |grant| Grant::key_of(&grant.holder, grant.role).into(), |state, key| state.grants.get(key);
    51: ApprovalRule as json, |_| "".into(), |state, _| state.approvals.rule.as_ref();
    52: Proposal as [Proposal], |one| one.shown.id.as_str().into(), |state, id| state.approvals.proposals.get(id);
    17: Lock as json, |lock| lock.id.clone(), |state, id| state.locks.get(id);
}

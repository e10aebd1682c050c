//! A proposal as it is stored: the records that it would write, what they rest on, and who stands behind it.

use bonafide_core::{CredentialName, Peer, SpiffeId, Stamp, Target, key::Fingerprint};
use bonafide_proto::{convert::parse, v1};
use prost::Message;
use serde_json::json;
use tonic::Status;

use crate::{
    federation::EdgeRecord,
    log::{Changes, Difference, Mint, Write},
    roles::{Holders, Review, Rights},
    state::{Partner, Record, RevocationRecord, State, Stored},
};

#[derive(Clone, Message)]
pub struct Proposal {
    #[prost(message, required, tag = "1")]
    pub shown: v1::Proposal,
    #[prost(message, repeated, tag = "2")]
    pub(super) steps: Vec<Step>,
    #[prost(message, optional, tag = "3")]
    pub(super) mint: Option<StoredMint>,
    #[prost(string, tag = "4")]
    pub(super) digest: String,
    /// The revision that its records were made for.
    #[prost(uint64, tag = "5")]
    pub(super) revision: u64,
    #[prost(message, required, tag = "6")]
    pub(super) proposer: Party,
    /// Only while it waits to be repeated.
    #[prost(message, optional, tag = "7")]
    pub(super) approver: Option<Party>,
}

impl From<&Proposal> for Proposal {
    fn from(proposal: &Self) -> Self {
        proposal.clone()
    }
}

impl Proposal {
    pub(super) fn is_expired(&self, unix: i64) -> bool {
        self.shown.expires_at < unix
    }

    /// Whether the records that it rests on are as they were.
    pub(super) fn is_current(&self, state: &State) -> bool {
        self.steps.iter().all(|step| step.basis == basis(state, step.kind(), &step.key))
    }

    /// What it would change now.
    pub(super) fn changes(&self, state: &State) -> Result<Changes, Status> {
        let mut differences = Vec::new();
        for step in &self.steps {
            let new = step.value.as_ref().map(|value| Record::decode(step.kind(), &step.key, value)).transpose();
            let new = new.map_err(|error| Status::internal(format!("{error:#}")))?;
            differences.extend(Difference::of(state, step.kind(), step.key.as_str().into(), new));
        }
        let mint = match self.mint.clone() {
            Some(StoredMint { id, dns_names, terms }) => Some(Mint { id: parse("ID", &id)?, dns_names, terms }),
            None => None,
        };
        Ok(Changes::new(differences, mint))
    }

    pub(super) fn audit_detail(&self) -> Vec<u8> {
        let v1::Proposal { proposer, approver, summary, gives, .. } = &self.shown;
        json!({ "proposer": proposer, "approver": approver, "summary": summary, "gives": gives }).to_string().into()
    }

    pub(super) fn close(&self, write: &mut Write<'_>, action: &'static str) {
        write.delete::<Self>(&self.shown.id);
        write.audit(action, &self.shown.id, self.audit_detail());
    }
}

#[derive(Clone, Message)]
pub(super) struct Step {
    #[prost(uint32, tag = "1")]
    kind: u32,
    #[prost(string, tag = "2")]
    key: String,
    #[prost(bytes = "vec", optional, tag = "3")]
    value: Option<Vec<u8>>,
    #[prost(string, tag = "4")]
    basis: String,
}

impl Step {
    pub fn of(state: &State, Difference { kind, key, new, .. }: &Difference) -> Self {
        let (value, basis) = (new.as_ref().map(Record::encode), basis(state, *kind, key));
        Self { kind: (*kind).into(), key: key.to_string(), value, basis }
    }

    fn kind(&self) -> u8 {
        self.kind.try_into().unwrap_or(0)
    }
}

/// A digest of the record that a change rests on. What polls bring changes all the time, so there it is the edge.
fn basis(state: &State, kind: u8, key: &str) -> String {
    let record = Record::find(state, if kind == Partner::KIND { EdgeRecord::KIND } else { kind }, key);
    let is_polled = |record: &Record| RevocationRecord::from_record(record).is_some_and(|one| one.own.is_none());
    record.filter(|one| !is_polled(one)).map(|one| Fingerprint::of(&one.encode()).to_string()).unwrap_or_default()
}

#[derive(Clone, Message)]
pub(super) struct StoredMint {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, repeated, tag = "2")]
    dns_names: Vec<String>,
    #[prost(string, tag = "3")]
    terms: String,
}

impl From<&Mint> for StoredMint {
    fn from(Mint { id, dns_names, terms }: &Mint) -> Self {
        Self { id: id.to_string(), dns_names: dns_names.clone(), terms: terms.clone() }
    }
}

/// A proposer or an approver, and the certificate that it acted with.
#[derive(Clone, Message)]
pub(super) struct Party {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(bool, tag = "2")]
    is_local: bool,
    #[prost(string, tag = "3")]
    serial: String,
    #[prost(string, tag = "4")]
    stamp: String,
}

impl Party {
    /// Without a peer, it is the admin socket.
    pub fn of(peer: Option<&Peer>, name: &str) -> Self {
        let serial = match peer.map(Peer::name) {
            Some(CredentialName::Serial(serial)) => serial.to_string(),
            _ => String::new(),
        };
        let stamp = peer.map(|peer| peer.stamp().to_string()).unwrap_or_default();
        Self { name: name.into(), is_local: peer.is_none(), serial, stamp }
    }

    /// With its rights of now. Its certificate may have expired since, but must not have been revoked.
    pub fn review<'a>(&self, holders: &Holders<'a>) -> Result<Review<'a>, Status> {
        if self.is_local {
            return Ok(Review::new(Rights::of_admin_socket(), holders.clone()));
        }
        let (state, id): (_, SpiffeId) = (holders.state, parse("ID", &self.name)?);
        let stamp: Stamp = parse("stamp", &self.stamp)?;
        let name = CredentialName::Serial(parse("serial", &self.serial)?);
        let is_trusted = state.trust().get(id.domain_name()).is_some_and(|domain| {
            let is_revoked = domain.revocations.covers(&id, stamp, name) || domain.revocations.blocks(&id);
            !is_revoked && domain.edge.as_ref().is_none_or(|edge| edge.admits(&id))
        });
        if !is_trusted || state.revocations.blocks(&Target::Id(id.clone())) {
            return Err(Status::permission_denied(format!("{id} has been revoked, or is no longer trusted")));
        }
        // Until approvals were required, any admin could mint any ID.
        let since = state.approvals.rule.as_ref().map_or(0, |rule| rule.since);
        if id.is_in(&state.domain) && stamp.node == 0 && stamp.revision < since {
            return Err(Status::permission_denied(format!(
                "the SVID of {id} was minted before approvals were required, so anybody might hold it; use a new one"
            )));
        }
        Ok(Review::new(holders.rights_of(&id), holders.clone()))
    }
}

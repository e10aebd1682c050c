//! The audit trail's rows, each chained to the one before by a hash.

use aws_lc_rs::{
    digest::{Context, SHA256},
    hmac,
};
use prost::Message;

use crate::Revision;

#[derive(Clone, PartialEq, Eq, Message)]
pub struct AuditRow {
    /// From 1, without gaps.
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    #[prost(uint64, tag = "2")]
    pub revision: u64,
    #[prost(int64, tag = "3")]
    pub unix_millis: i64,
    #[prost(string, tag = "4")]
    pub actor: String,
    #[prost(string, tag = "5")]
    pub action: String,
    #[prost(string, tag = "6")]
    pub subject: String,
    #[prost(bytes, tag = "7")]
    pub detail: Vec<u8>,
    #[prost(bytes, tag = "8")]
    pub hash: Vec<u8>,
    /// Its writer's MAC over the hash, or empty. It matters only until a checkpoint covers the record.
    #[prost(bytes, tag = "9")]
    pub seal: Vec<u8>,
}

/// The end of the trail. An empty trail's has no hash.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AuditHead {
    pub sequence: u64,
    pub hash: Vec<u8>,
}

impl AuditRow {
    /// What its hash must be: SHA-256 over the previous one, the three numbers, and the four other fields, each after
    /// its length. Numbers and lengths take eight bytes, high first.
    pub fn hash_after(&self, previous: &[u8]) -> Vec<u8> {
        let mut context = Context::new(&SHA256);
        context.update(previous);
        context.update(
            [self.sequence, self.revision, self.unix_millis.cast_unsigned()].map(u64::to_be_bytes).as_flattened(),
        );
        for field in [self.actor.as_bytes(), self.action.as_bytes(), self.subject.as_bytes(), &self.detail] {
            context.update(&(field.len() as u64).to_be_bytes());
            context.update(field);
        }
        context.finish().as_ref().into()
    }
}

pub(crate) fn chain(head: &AuditHead, revisions: &[Revision], seal: Option<&hmac::Key>) -> Vec<AuditRow> {
    let mut rows = Vec::<AuditRow>::new();
    for (by, record) in revisions.iter().flat_map(|by| by.audit.iter().map(move |record| (by, record))) {
        let mut row = AuditRow {
            sequence: head.sequence + 1 + rows.len() as u64,
            revision: by.number,
            unix_millis: by.unix_millis,
            actor: by.actor.to_string(),
            action: record.action.into(),
            subject: record.subject.clone(),
            detail: record.detail.clone(),
            ..AuditRow::default()
        };
        row.hash = row.hash_after(rows.last().map_or(&head.hash, |last| &last.hash));
        row.seal = seal.map(|key| hmac::sign(key, &row.hash).as_ref().to_vec()).unwrap_or_default();
        rows.push(row);
    }
    rows
}

//! One write in the making: it reads the state with all earlier writes of its commit laid over it.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use bonafide_core::{
    CredentialName, Entry, Now, Serial, SpiffeId, Target, TrustDomain, entry::Position, key::Fingerprint,
};
use bonafide_store::{AuditRecord, LedgerRow, MAX_KEY_BYTES};
use tonic::Status;

use super::{Actor, Changes, Difference, Mint};
use crate::{
    approvals,
    roles::Review,
    state::{Change, Likeness, Meta, Node, Record, State, Stored, likeness},
};

/// The changes that share a commit and are not in the state yet.
#[derive(Default)]
pub(super) struct Pending {
    pub changes: Vec<Change>,
    /// For each change, its record's bytes if the audit trail has needed them.
    encoded: Vec<Option<Vec<u8>>>,
    /// The index of each record's latest change.
    latest: HashMap<u8, HashMap<Arc<str>, usize>>,
    similar: HashMap<Likeness, Arc<str>>,
    node_keys: HashMap<Fingerprint, SpiffeId>,
}

impl Pending {
    fn push(&mut self, change: Change) {
        match &change.record {
            Some(Record::Entry(entry)) => _ = self.similar.insert(likeness(entry), entry.id.clone()),
            Some(Record::Node(node)) => self.node_keys.extend(node.key.map(|key| (key, node.id.clone()))),
            _ => {}
        }
        self.latest.entry(change.kind).or_default().insert(change.key.clone(), self.changes.len());
        self.changes.push(change);
        self.encoded.push(None);
    }

    /// The changes from `start` on, as the store takes them.
    pub fn encode_from(&mut self, start: usize) -> Vec<bonafide_store::Change> {
        let encode = |(Change { kind, key, record }, encoded): (&Change, &mut Option<Vec<u8>>)| {
            let value = encoded.take().or_else(|| record.as_ref().map(Record::encode));
            bonafide_store::Change { kind: *kind, key: key.clone(), value }
        };
        self.changes[start..].iter().zip(&mut self.encoded[start..]).map(encode).collect()
    }

    /// Takes back the changes of a write that failed.
    pub fn truncate(&mut self, length: usize) {
        if length < self.changes.len() {
            std::mem::take(self).changes.into_iter().take(length).for_each(|change| self.push(change));
        }
    }
}

pub struct Write<'a> {
    /// The revision that this write takes, if it changes anything.
    pub revision: u64,
    pub now: Now,
    pub actor: Arc<str>,
    pub mint: Option<Mint>,
    /// It applies a proposal, and so waits no more.
    pub is_approved: bool,
    state: &'a State,
    pending: &'a mut Pending,
    pub(super) audit: Vec<AuditRecord>,
    pub(super) issued: Vec<LedgerRow>,
    positions: u32,
    /// Where its changes begin among the pending ones.
    start: usize,
    review: Option<Review<'a>>,
    is_dry_run: bool,
}

impl<'a> Write<'a> {
    pub(super) fn new(state: &'a State, pending: &'a mut Pending, revision: u64, actor: Arc<str>, now: Now) -> Self {
        let start = pending.changes.len();
        Self {
            revision,
            now,
            actor,
            mint: None,
            is_approved: false,
            state,
            pending,
            audit: Vec::new(),
            issued: Vec::new(),
            positions: 0,
            start,
            review: None,
            is_dry_run: false,
        }
    }

    /// Runs `make`, and then holds what it did against the actor's roles and the need for approval. The outer error
    /// voids the write. The inner one is the answer to a write that has become a proposal, and must be committed.
    pub(super) fn carry_out<T>(
        &mut self,
        actor: &Actor,
        make: impl FnOnce(&mut Write<'_>) -> Result<T, Status>,
    ) -> Result<Result<T, Status>, Status> {
        let caller = actor.administrator.as_ref();
        self.review = caller.map(|caller| Review::of(self.state, caller, self.now)).transpose()?;
        let made = make(self)?;
        self.check()?;
        let may_wait = self.state.approvals.rule.is_some() && !self.is_approved && !self.is_dry_run;
        if let Some(mut review) = self.review.take().filter(|review| may_wait || !review.rights.is_everything()) {
            let (changes, peer) = (self.changes(), caller.and_then(|caller| caller.peer.as_ref()));
            review.check(&changes)?;
            if may_wait && let Some(answer) = approvals::gate(self, &review, peer, &changes)? {
                return Ok(Err(answer));
            }
        }
        if self.is_dry_run {
            self.discard();
        }
        Ok(Ok(made))
    }

    /// Makes it a dry run: it is judged as any other, and then nothing of it is kept.
    pub fn make_dry_run(&mut self) {
        self.is_dry_run = true;
    }

    /// Takes back all that this write has done so far. That is not judged, so its caller must learn nothing of it.
    pub fn discard(&mut self) {
        self.pending.truncate(self.start);
        (self.audit, self.issued) = Default::default();
    }

    /// All that it has done so far, with each record once.
    pub fn changes(&self) -> Changes {
        let is_last = |(index, change): &(usize, &Change)| {
            self.pending.latest.get(&change.kind).and_then(|latest| latest.get(&change.key)) == Some(index)
        };
        let last = self.pending.changes.iter().enumerate().skip(self.start).filter(is_last);
        let differences =
            last.filter_map(|(_, one)| Difference::of(self.state, one.kind, one.key.clone(), one.record.clone()));
        Changes::new(differences.collect(), self.mint.clone())
    }

    /// The caller's rights, for asking ahead about one item of many. `None` for the server's and nodes' writes.
    pub fn review(&mut self) -> Option<&mut Review<'a>> {
        self.review.as_mut()
    }

    /// A record that the store can't index must not fail the other writes of its commit.
    pub(super) fn check(&self) -> Result<(), Status> {
        if self.pending.changes[self.start..].iter().any(|change| change.key.len() > MAX_KEY_BYTES) {
            return Err(Status::invalid_argument(format!("a record's name is at most {MAX_KEY_BYTES} bytes long")));
        }
        Ok(())
    }

    pub(super) fn state(&self) -> &'a State {
        self.state
    }

    pub fn domain(&self) -> &'a TrustDomain {
        &self.state.domain
    }

    pub fn get<T: Stored>(&self, key: &str) -> Option<Arc<T>> {
        match self.pending.latest.get(&T::KIND).and_then(|latest| latest.get(key)) {
            Some(index) => T::from_record(self.pending.changes[*index].record.as_ref()?),
            None => T::find(self.state, key),
        }
        .cloned()
    }

    /// How many records of a kind this commit has changed so far.
    pub fn changed<T: Stored>(&self) -> usize {
        self.pending.latest.get(&T::KIND).map_or(0, HashMap::len)
    }

    /// The records of a kind whose keys begin with `prefix`, in no order. `stored` says where the state keeps them.
    pub fn under<T: Stored>(&self, prefix: &str, stored: fn(&State) -> &BTreeMap<Arc<str>, Arc<T>>) -> Vec<Arc<T>> {
        let (stored, none) = (stored(self.state), HashMap::new());
        let changed = self.pending.latest.get(&T::KIND).unwrap_or(&none);
        let from = stored.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let kept = from.take_while(|(key, _)| key.starts_with(prefix)).filter(|(key, _)| !changed.contains_key(*key));
        let written = changed.keys().filter(|key| key.starts_with(prefix)).filter_map(|key| self.get::<T>(key));
        kept.map(|(_, record)| record.clone()).chain(written).collect()
    }

    pub fn put<T: Stored>(&mut self, record: T) -> Arc<T> {
        let record = Arc::new(record);
        self.pending.push(Change { kind: T::KIND, key: record.key(), record: Some(record.clone().into_record()) });
        record
    }

    pub fn delete<T: Stored>(&mut self, key: &str) {
        self.pending.push(Change { kind: T::KIND, key: key.into(), record: None });
    }

    /// For a record of any kind, as a journal has it.
    pub fn change(&mut self, change: Change) {
        self.pending.push(change);
    }

    /// Adds to the audit trail, in the same commit as the change. Neither argument may hold a secret.
    pub fn audit(&mut self, action: &'static str, subject: impl ToString, detail: Vec<u8>) {
        self.audit.push(AuditRecord { action, subject: subject.to_string(), detail });
    }

    /// Stores a record, and audits it whole.
    pub fn put_audited<T: Stored>(&mut self, action: &'static str, subject: impl ToString, record: T) -> Arc<T> {
        let record = self.put(record);
        let encoded = record.clone().into_record().encode();
        if let Some(last) = self.pending.encoded.last_mut() {
            *last = Some(encoded.clone());
        }
        self.audit(action, subject, encoded);
        record
    }

    /// Saves hashing a batch's entries again as the tables grow.
    pub fn expect_entries(&mut self, count: usize) {
        self.pending.similar.reserve(count);
        self.pending.latest.entry(Entry::KIND).or_default().reserve(count);
        self.pending.changes.reserve(count);
        self.audit.reserve(count);
    }

    /// Adds a certificate to the ledger, in the same commit as the change.
    pub fn record_issued(&mut self, row: LedgerRow) {
        self.issued.push(row);
    }

    pub fn next_position(&mut self) -> Position {
        self.positions += 1;
        Position { revision: self.revision, index: self.positions - 1 }
    }

    /// The entry with the same ID, parent and selectors.
    pub fn similar(&self, entry: &Entry) -> Option<Arc<Entry>> {
        let wanted = likeness(entry);
        let id = self.pending.similar.get(&wanted).or_else(|| Some(&self.state.entries.similar(&wanted)?.id))?;
        self.get::<Entry>(id).filter(|found| likeness(found) == wanted)
    }

    /// An entry that shares its siblings' copy of `parent` goes into the state without being copied.
    pub fn shared_parent(&self, parent: SpiffeId) -> SpiffeId {
        self.state.entries.parent(&parent).cloned().unwrap_or(parent)
    }

    pub fn node_with_key(&self, key: &Fingerprint) -> Option<Arc<Node>> {
        let id = self.pending.node_keys.get(key).or_else(|| self.state.nodes.with_key(key))?;
        self.get::<Node>(id.as_str()).filter(|node| node.key == Some(*key))
    }

    /// Revocations are written alone, so none is ever pending.
    pub fn blocks(&self, target: &Target) -> bool {
        self.state.revocations.blocks(target)
    }

    /// Whether a revocation covers a certificate that was signed before this write.
    pub fn revokes(&self, id: &SpiffeId, serial: Serial) -> bool {
        self.state.trust().local.revocations.covers(id, serial.stamp(), CredentialName::Serial(serial))
    }

    pub fn meta(&self) -> Result<Meta, Status> {
        self.get("").map(Arc::unwrap_or_clone).ok_or_else(|| Status::internal("the store has no domain record"))
    }

    /// Marks our bundle or revocations as changed, which raises the statement's sequence.
    pub fn raise_trust_version(&mut self, removes_revocation: bool) -> Result<(), Status> {
        let meta = self.meta()?;
        let last_removal = if removes_revocation { self.revision } else { meta.last_removal };
        self.put(Meta { trust_version: self.revision, last_removal, ..meta });
        Ok(())
    }
}

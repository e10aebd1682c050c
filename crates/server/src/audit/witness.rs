//! Signing the trail's end, and removing its beginning.
//!
//! A signature on whatever the store holds would also cover a forgery. So each replica keeps its last checkpoint outside
//! the store, and signs only what leads on from it, or else says in every later checkpoint that something did not.

use std::{
    ops::ControlFlow,
    sync::{Arc, atomic::Ordering},
};

use bonafide_core::{jws, key::Fingerprint};
use bonafide_runtime::files;
use bonafide_store::{AuditRow, LedgerReader, StoreError};
use bonafide_tls::clock;
use serde_json::json;
use tonic::Status;

use super::{
    checkpoint::{Break, Chain, Checkpoint, Claims, FORMAT, Opened, Point, TYPE},
    seals::Expected,
};
use crate::{
    Context,
    issue::cannot_sign,
    log::{SERVER_ACTOR, Write},
    replicas::Lease,
    rotation::ring_of,
    state::Purpose,
};

/// In the data directory.
pub(super) const ANCHOR_FILE: &str = "audit-checkpoint";
const CHECKPOINT: &str = "audit.checkpoint";
const PRUNE: &str = "audit.prune";

#[derive(Clone, PartialEq)]
pub enum Reason {
    /// A reader wants one. That adds nothing to the trail.
    Asked,
    Routine,
    /// The records up to this one are about to be removed.
    Prune(Point),
}

/// What this replica knows from outside the store.
struct Known {
    own: Option<Opened>,
    /// The audit keys whose checkpoints it believes.
    keys: Vec<Fingerprint>,
    /// Those of the domain's present audit keys that give seals, with their versions.
    sealing: Vec<(Fingerprint, u32)>,
    expected: Expected,
}

impl Known {
    /// The last record that needs no seal. Once the key of the last checkpoint is destroyed, those that came after it
    /// may have seals that this replica has no key for.
    fn sealed_after(&self, stored: Option<&Opened>) -> u64 {
        let seals = |one: &Opened| self.sealing.iter().any(|(key, _)| *key == one.key);
        match self.own.iter().chain(stored).map(|one| (one.claims.last.sequence, seals(one))).max() {
            Some((sequence, true)) => sequence,
            None if self.sealing.iter().any(|(_, version)| *version == 1) => 0,
            _ => u64::MAX,
        }
    }
}

struct Survey {
    pruned: Point,
    last: Point,
    last_break: Option<Break>,
    fault: Option<String>,
    /// The store has a checkpoint for every record that is not itself one.
    is_covered: bool,
}

/// The newest checkpoint in the store that one of `keys` has signed, and whether it leaves no record out.
fn stored_checkpoint(reader: &LedgerReader, keys: &[Fingerprint]) -> Result<(Option<Opened>, bool), StoreError> {
    let (mut stored, mut newest_other) = (None::<Opened>, None);
    reader.audit_before(u64::MAX, |row| {
        if row.action != CHECKPOINT {
            newest_other.get_or_insert(row.sequence);
        } else if stored.is_none() {
            let is_ours =
                |one: &Checkpoint| jws::decode(&one.key).is_some_and(|key| keys.contains(&Fingerprint::of(&key)));
            let found = Checkpoint::parse(&String::from_utf8_lossy(&row.detail)).ok().filter(is_ours);
            stored = found.and_then(|one| one.open().ok());
        }
        if stored.is_some() && newest_other.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    let is_covered =
        stored.as_ref().is_some_and(|one| newest_other.is_none_or(|other| other <= one.claims.last.sequence));
    Ok((stored, is_covered))
}

/// Walks from `start` to the trail's end. The inner error says what is wrong with the trail.
fn walk(
    reader: &LedgerReader,
    start: &Point,
    mut holds_start: bool,
    mark: Option<Point>,
    check: impl Fn(&AuditRow) -> anyhow::Result<()>,
) -> Result<anyhow::Result<Point>, StoreError> {
    let mut chain = Chain::new(start.clone(), mark);
    reader.audit(start.sequence.saturating_sub(1), |row| {
        if row.sequence == start.sequence {
            holds_start = row.hash == start.hash;
        } else if let Ok(Err(fault)) = chain.as_mut().map(|chain| chain.take(&row).and_then(|()| check(&row))) {
            chain = Err(fault);
        }
        if chain.is_ok() && holds_start { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    let lost = || anyhow::anyhow!("the trail was signed up to record {}, and has been cut or altered", start.sequence);
    Ok(if holds_start { chain.and_then(Chain::finish) } else { Err(lost()) })
}

fn survey(reader: &LedgerReader, known: &Known) -> Result<Survey, StoreError> {
    let (stored, is_covered) = stored_checkpoint(reader, &known.keys)?;
    let sealed_after = known.sealed_after(stored.as_ref());
    let (own, stored) = (known.own.as_ref().map(|one| &one.claims), stored.map(|one| one.claims));
    let both = || own.into_iter().chain(&stored);
    let pruned = both().map(|one| one.pruned.clone()).max().unwrap_or_default();
    let last_break = both().filter_map(|one| one.last_break.clone()).max();
    let start = both().next().map(|one| one.last.clone()).unwrap_or_default().max(pruned.clone());
    let mark = stored.as_ref().map(|one| one.last.clone());
    let check = |row: &AuditRow| known.expected.check(row, row.sequence > sealed_after);
    Ok(match walk(reader, &start, start == pruned, mark, check)?.and_then(|end| known.expected.check_end(end)) {
        Ok(last) => Survey { pruned, last, last_break, fault: None, is_covered },
        Err(fault) => {
            let head = reader.audit_head()?;
            // A restored store may begin earlier than the lost one did.
            let pruned = stored.map_or(pruned, |one| one.pruned);
            let pruned = Some(pruned).filter(|pruned| pruned.sequence < head.sequence).unwrap_or_default();
            let last = Point { sequence: head.sequence, hash: head.hash };
            Survey { pruned, last, last_break, fault: Some(fault.to_string()), is_covered: false }
        }
    })
}

/// The last record of the unbroken run after `start` that is older than `before`, unless that run is mere upkeep.
fn last_expired(reader: &LedgerReader, start: Point, before: i64) -> Result<anyhow::Result<Option<Point>>, StoreError> {
    let (after, mut chain, mut last, mut is_worth_it) = (start.sequence, Chain::new(start, None), None, false);
    reader.audit(after, |row: AuditRow| {
        if let Ok(Err(fault)) = chain.as_mut().map(|chain| chain.take(&row)) {
            chain = Err(fault);
        }
        if chain.is_err() || row.unix_millis >= before {
            return ControlFlow::Break(());
        }
        is_worth_it |= ![CHECKPOINT, PRUNE].contains(&row.action.as_str());
        last = Some(Point::of(&row));
        ControlFlow::Continue(())
    })?;
    Ok(chain.map(|_| last.filter(|_| is_worth_it)))
}

impl Context {
    async fn sign_checkpoint(&self, claims: Claims) -> Result<Opened, Status> {
        let (key, handovers) = {
            let state = self.log.state();
            (state.signing_key(Purpose::Audit)?.clone(), ring_of(&state, Purpose::Audit)?.handovers())
        };
        self.await_key(&key).await?;
        let signer = self.authority.continuity(&key)?;
        let (token, public) = (signer.sign_as(TYPE, &claims).map_err(cannot_sign)?, signer.public_key());
        let document = Checkpoint { format: FORMAT, key: jws::encode(public.spki()), token, handovers, after: None };
        Ok(Opened { key: public.fingerprint(), claims, document })
    }

    /// Only a key that opens is ours: anybody who can write to the store can list another.
    async fn audit_keys(&self) -> Vec<(Fingerprint, u32)> {
        let listed: Vec<_> =
            self.log.state().keys.values().filter(|key| key.purpose == Purpose::Audit).cloned().collect();
        let mut keys = Vec::new();
        for key in listed {
            let opened = self.await_key(&key).await.and_then(|()| self.authority.continuity(&key));
            keys.extend(opened.ok().map(|opened| (opened.public_key().fingerprint(), key.version)));
        }
        keys
    }

    /// Also says how many of this replica's commits it has looked for.
    async fn survey_trail(&self, own: Option<Opened>) -> Result<(Survey, usize), Status> {
        self.log.catch_up().await?;
        // Without that key, other replicas' seals would look forged.
        let signing = self.log.state().signing_key(Purpose::Audit)?.clone();
        self.await_key(&signing).await?;
        let (mut sealing, seals) = (self.audit_keys().await, self.log.seals());
        let keys = sealing.iter().map(|(key, _)| *key).chain(own.as_ref().map(|one| one.key)).collect();
        sealing.retain(|(key, _)| seals.has_key_of(*key));
        let known = Known { own, keys, sealing, expected: seals.expectations() };
        self.read_beside_writer(move |reader| Ok((survey(reader, &known)?, known.expected.commits()))).await
    }

    async fn save_anchor(&self, anchor: &Opened) {
        let (file, line) = (self.settings.data_dir.join(ANCHOR_FILE), anchor.document.to_line() + "\n");
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || files::write_private(&file, line.as_bytes())).await
        {
            tracing::error!(error = format!("{error:#}"), "can't keep the audit checkpoint outside the store");
        }
    }

    /// Signs the trail as it is now. Also says whether the store has a checkpoint for all of it.
    pub(super) async fn checkpoint(&self, reason: Reason) -> Result<(Opened, bool), Status> {
        let mut anchor = self.trail.anchor.lock().await;
        let mut found = self.survey_trail(anchor.clone()).await?;
        // Another replica may have pruned, or rotated the key, between the survey's reads.
        if found.0.fault.is_some() {
            found = self.survey_trail(anchor.clone()).await?;
        }
        let (Survey { mut pruned, last, last_break, fault, is_covered }, commits) = found;

        let now = clock::now();
        let noticed = last_break.as_ref().map_or(0, |earlier| earlier.noticed + 1).max(now.unix_millis);
        let new_break = fault.map(|reason| Break { noticed, reason });
        let prunes = match &reason {
            Reason::Prune(through) if new_break.is_none() && *through > pruned && *through <= last => {
                Some(std::mem::replace(&mut pruned, through.clone()).sequence + 1..=through.sequence)
            }
            _ => None,
        };
        let (domain, last_break) = (self.settings.domain.clone(), new_break.clone().or(last_break));
        self.trail.broken_at.store(last_break.as_ref().map_or(0, |one| one.noticed), Ordering::Relaxed);
        let signed = self.sign_checkpoint(Claims { domain, iat: now.unix(), pruned, last, last_break }).await?;
        if let Some(Break { reason, .. }) = &new_break {
            tracing::error!(
                reason,
                "the audit trail is broken: the store was restored, went back, or was tampered with"
            );
        }
        let is_same = |held: &Opened| {
            held.key == signed.key && Claims { iat: now.unix(), ..held.claims.clone() } == signed.claims
        };
        // A break is kept before the store hears of it, and the consent to prune only afterwards.
        if prunes.is_none() && !anchor.as_ref().is_some_and(is_same) {
            self.save_anchor(anchor.insert(signed.clone())).await;
        }
        self.log.seals().forget(commits);

        let is_due = !is_covered && reason != Reason::Asked && self.holds(Lease::Prune);
        if !is_due && new_break.is_none() && prunes.is_none() {
            return Ok((signed, is_covered));
        }
        let (line, has_pruned) =
            (Checkpoint { handovers: Vec::new(), ..signed.document.clone() }.to_line(), prunes.is_some());
        let last = signed.claims.last.clone();
        let record = move |write: &mut Write<'_>| {
            if let Some(Break { noticed, reason }) = new_break {
                write.audit(
                    "audit.break",
                    write.domain(),
                    json!({ "noticed": noticed, "reason": reason }).to_string().into(),
                );
            }
            if let Some(range) = prunes {
                write.audit(
                    PRUNE,
                    write.domain(),
                    json!({ "from": range.start(), "through": range.end() }).to_string().into(),
                );
            }
            write.audit(CHECKPOINT, last, line.into());
            Ok(())
        };
        self.log.write(SERVER_ACTOR, record).await?;
        tracing::info!(last = %signed.claims.last, key = %signed.key, "signed the audit trail");
        if has_pruned {
            self.save_anchor(anchor.insert(signed.clone())).await;
        }
        Ok((signed, true))
    }

    pub async fn present_checkpoint(&self) -> Result<Checkpoint, Status> {
        Ok(self.checkpoint(Reason::Asked).await?.0.document)
    }

    /// Sleeps while nothing is added to the trail.
    pub async fn keep_checkpoints(self: Arc<Self>) {
        let (mut appended, mut is_failing) = (self.ledger.audit_appended(), false);
        loop {
            tokio::time::sleep(self.settings.audit_checkpoint_every).await;
            appended.mark_unchanged();
            let outcome = self.checkpoint(Reason::Routine).await;
            if let (Err(status), false) = (&outcome, std::mem::replace(&mut is_failing, outcome.is_err())) {
                tracing::warn!(error = status.message(), "can't sign the audit trail; trying again");
            }
            if matches!(outcome, Ok((_, true))) && appended.changed().await.is_err() {
                return;
            }
        }
    }

    /// Removes the records from before `unix`, once a checkpoint in the store says so.
    pub async fn prune_trail(&self, unix: i64) -> Result<(), Status> {
        let mut pruned = self.checkpoint(Reason::Routine).await?.0.claims.pruned;
        let (start, before) = (pruned.clone(), unix.saturating_mul(1000));
        match self.read_beside_writer(move |reader| last_expired(reader, start, before)).await? {
            Ok(Some(through)) => pruned = self.checkpoint(Reason::Prune(through)).await?.0.claims.pruned,
            Ok(None) => {}
            Err(fault) => tracing::error!(%fault, "the audit trail is not pruned, since that would remove evidence"),
        }
        let through = pruned.sequence;
        while through > 0 && self.log.errand(move |store| store.prune_audit(through)).await? {}
        Ok(())
    }
}

//! Storing what we hold of a foreign domain: always under the edge's own name, and never older than before.

use std::{collections::HashSet, sync::Arc};

use bonafide_core::{Bundle, Revocation, Target, TrustDomain, key::Fingerprint, statement::Statement};
use serde_json::json;
use tonic::Status;

use super::{EdgeRecord, Source};
use crate::{
    log::Write,
    state::{
        Partner, RevocationRecord, State, Stored,
        revocations::{MAX_WEIGHT, weight},
    },
};

/// Agents get all of `Trust` in one message, so partners together must not outgrow it: each is sure of its own share,
/// and they have the rest in common.
pub(super) const OWN_SHARE: usize = 16 << 10;
const SHARED_ROOM: usize = 48 << 20;
const MAX_AUDITED_KEYS: usize = 8;

/// What a poll brought, already authenticated.
pub struct Fetched {
    pub bundle: Arc<Bundle>,
    pub etag: String,
    /// With the key that signed it.
    pub statement: Option<(Statement, Fingerprint)>,
    /// What that key was checked against.
    pub pin: Option<Fingerprint>,
    /// When the origin vouched for it, by our wall clock.
    pub confirmed_at: i64,
}

impl Fetched {
    /// Whether it says anything that `held` does not.
    pub fn differs_from(&self, held: &Partner) -> bool {
        let sequence = self.statement.as_ref().map(|(statement, _)| statement.sequence);
        let signer = self.statement.as_ref().map(|(_, key)| *key);
        (&self.bundle, &self.etag, sequence, signer)
            != (&held.bundle, &held.etag, held.statement_sequence, held.continuity_key)
    }
}

pub fn forget_partner(write: &mut Write<'_>, state: &State, domain: &TrustDomain) {
    write.delete::<Partner>(domain.as_str());
    state.revocations.of(domain, "").for_each(|(key, _)| write.delete::<RevocationRecord>(key));
}

/// Takes an operator's word for a bundle. Only a statement can mark a key as stamping.
pub fn set_by_hand(
    write: &mut Write<'_>,
    state: &State,
    domain: &TrustDomain,
    mut bundle: Bundle,
) -> Result<Arc<Partner>, Status> {
    check_room_for(write, state, domain, &bundle)?;
    bundle.x509_authorities.iter_mut().for_each(|root| root.stamping = false);
    bundle.jwt_authorities.iter_mut().for_each(|key| key.stamping = false);
    let partner = Partner {
        domain: domain.clone(),
        highest_sequence: bundle.sequence,
        bundle: Arc::new(bundle),
        statement_sequence: None,
        continuity_key: None,
        etag: String::new(),
        confirmed_at: write.now.unix(),
        version: write.revision,
    };
    Ok(write.put_audited("federated_bundle.set", domain, partner))
}

/// For asking ahead, where a refused item of a batch must leave nothing behind.
pub fn check_room_for(write: &Write<'_>, state: &State, domain: &TrustDomain, bundle: &Bundle) -> Result<(), Status> {
    let bytes = bundle.encoded_bytes();
    if bytes > OWN_SHARE && bytes > room_for(write, state, domain) { Err(no_room()) } else { Ok(()) }
}

/// Stores a poll's result, unless the edge has gone or changed meanwhile, or the result is older than what we hold.
pub fn accept(write: &mut Write<'_>, state: &State, polled: &EdgeRecord, fetched: Fetched) -> Result<(), Status> {
    let domain = &polled.domain;
    let edge = state.edges.get(domain.as_str()).filter(|edge| edge.source_revision == polled.source_revision);
    let edge = edge.ok_or_else(|| Status::aborted("the edge changed during the poll"))?;
    let held = state.partners.get(domain.as_str());
    let (sequence, highest) = (fetched.bundle.sequence, held.map_or(0, |held| held.highest_sequence));
    // The standard lets a bundle state no sequence.
    if sequence != 0 && sequence < highest {
        return Err(Status::failed_precondition(format!(
            "the bundle has sequence {sequence}, older than the {highest} that we hold"
        )));
    }
    let signer = fetched.statement.as_ref().map(|(_, key)| *key);
    match (edge.present_pin(held.map(|held| &**held)), signer) {
        (Some(pin), _) if signer != Some(pin) && fetched.pin != Some(pin) => {
            return Err(Status::aborted("the edge needs a statement under its pinned key"));
        }
        (Some(pin), Some(successor)) if successor != pin => {
            write.audit("edge.handover", domain, json!({ "from": pin, "to": successor }).to_string().into());
        }
        (None, Some(_)) => {
            let source = edge.source.clone().map(|source| Source { pin: signer, ..source });
            write.put_audited("edge.pin", domain, EdgeRecord { source, revision: write.revision, ..(**edge).clone() });
        }
        _ => {}
    }

    let statement_sequence = fetched.statement.as_ref().map(|(statement, _)| statement.sequence);
    let held_sequence = held.and_then(|held| held.statement_sequence);
    let room = room_for(write, state, domain).checked_sub(fetched.bundle.encoded_bytes()).ok_or_else(no_room)?;
    let revocations_changed = match fetched.statement {
        Some((statement, _)) => store_revocations(write, state, statement, held_sequence, room)?,
        None => false,
    };
    let same_bundle = held.filter(|held| held.bundle == fetched.bundle);
    let partner = Partner {
        domain: domain.clone(),
        bundle: same_bundle.map_or(fetched.bundle.clone(), |held| held.bundle.clone()),
        highest_sequence: sequence.max(highest),
        statement_sequence,
        continuity_key: signer,
        etag: fetched.etag,
        confirmed_at: fetched.confirmed_at,
        version: same_bundle.filter(|_| !revocations_changed).map_or(write.revision, |held| held.version),
    };
    // The trail may be kept for ever, so a partner gets only this much of it, and only when its keys change.
    if held.is_none_or(|held| !held.bundle.fingerprints().eq(partner.bundle.fingerprints())) {
        let keys: Vec<_> = partner.bundle.fingerprints().take(MAX_AUDITED_KEYS).collect();
        write.audit("federated_bundle.fetch", domain, json!({ "sequence": sequence, "keys": keys }).to_string().into());
    }
    write.put(partner);
    Ok(())
}

/// How many bytes of bundle and revocations `domain` may have, beside what the other partners hold.
fn room_for(write: &Write<'_>, state: &State, domain: &TrustDomain) -> usize {
    let all = write.under::<Partner>("", |state| &state.partners);
    let others = all.iter().filter(|partner| partner.domain != *domain);
    let sizes = others.map(|other| other.bundle.encoded_bytes() + state.revocations.carried_weight(&other.domain));
    OWN_SHARE + SHARED_ROOM.saturating_sub(sizes.map(|size| size.saturating_sub(OWN_SHARE)).sum())
}

fn no_room() -> Status {
    Status::resource_exhausted(
        "the partner's revocations are over 40 MiB, or all partners' bundles and revocations over 48 MiB",
    )
}

/// True if the list changed.
fn store_revocations(
    write: &mut Write<'_>,
    state: &State,
    statement: Statement,
    held: Option<u64>,
    room: usize,
) -> Result<bool, Status> {
    let Statement { domain, sequence, since, revocations, .. } = statement;
    if let Some(held) = held.filter(|held| sequence < *held) {
        return Err(Status::failed_precondition(format!(
            "the statement has sequence {sequence}, older than the {held} that we hold"
        )));
    }
    if since.is_some() && since != held {
        return Err(Status::aborted("the statement builds on one that we don't hold"));
    }
    // A partner speaks only of its own credentials.
    let is_its_own = |revocation: &Revocation| match &revocation.target {
        Target::Id(id) => id.is_in(&domain),
        Target::Node(_) | Target::Credential(_) => true,
        Target::Block(_) => false,
    };
    let held_weight = if since.is_some() { state.revocations.carried_weight(&domain) } else { 0 };
    let revocations: Vec<_> = revocations.into_iter().filter(is_its_own).collect();
    if held_weight + revocations.iter().map(weight).sum::<usize>() > room.min(MAX_WEIGHT) {
        return Err(no_room());
    }
    let (mut listed, mut changed) = (HashSet::new(), false);
    for revocation in revocations {
        let record = RevocationRecord { domain: domain.clone(), revocation, own: None };
        let key = record.key();
        if listed.insert(key.clone()) && state.revocations.get(&key).is_none() {
            write.put(record);
            changed = true;
        }
    }
    if since.is_none() {
        for (key, _) in state.revocations.of(&domain, "").filter(|(key, _)| !listed.contains(*key)) {
            write.delete::<RevocationRecord>(key);
            changed = true;
        }
    }
    Ok(changed)
}

#[cfg(test)]
mod tests {
    use bonafide_core::{Bounds, SpiffeId, statement::VERSION};
    use bonafide_store::Store;

    use super::*;
    use crate::log::Log;

    /// A poll of `name` that brings about `mib` MiB of revocations.
    async fn poll(log: &Log, name: &str, mib: u64) -> Result<(), Status> {
        let edge = EdgeRecord::whole_domain(name.parse().unwrap());
        let id = SpiffeId::from_parts(name, &format!("/{}", "x".repeat(1968))).unwrap();
        let statement = Statement {
            version: VERSION,
            domain: edge.domain.clone(),
            sequence: 1,
            bundle_hash: Fingerprint::of(b""),
            stamping: Vec::new(),
            upstream: None,
            since: None,
            revocations: (0..=mib * 512)
                .map(|revision| Revocation { target: Target::Id(id.clone()), revision })
                .collect(),
            nonce: String::new(),
            held_ms: 0,
            age_ms: 0,
            issued_at_ms: 0,
            expires_at: 0,
        };
        let statement = Some((statement, Fingerprint::of(b"key")));
        let fetched = Fetched { bundle: Arc::default(), etag: String::new(), statement, pin: None, confirmed_at: 0 };
        let edge = log.write("test", |write| Ok(write.put(edge))).await?;
        log.write_alone("test", move |write, state| accept(write, state, &edge, fetched)).await
    }

    #[tokio::test]
    async fn partners_together_cannot_outgrow_an_agents_stream_nor_crowd_out_a_small_one() {
        let directory = tempfile::tempdir().unwrap();
        let state = State::new("a.test".parse().unwrap(), Bounds::default());
        let log = Log::open(Store::open(&directory.path().join("store")).unwrap(), state).unwrap();
        poll(&log, "b.test", 10).await.unwrap();
        assert_eq!(poll(&log, "c.test", 39).await.unwrap_err().code(), tonic::Code::ResourceExhausted);
        assert!(!log.state().partners.contains_key("c.test"));
        poll(&log, "d.test", 0).await.unwrap();
    }
}

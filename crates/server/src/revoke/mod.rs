//! Revoking, lifting, and letting revocations go once all that they cover has run out.

pub mod crl;
mod drill;

use std::{collections::HashSet, sync::Arc};

use bonafide_core::{
    CredentialName, Revocation, Serial, SpiffeId, Target,
    time::{CLOCK_SKEW_SECONDS, seconds},
};
use bonafide_proto::{
    convert::{Invalid, parse},
    v1::{self, revocation_subject::Subject},
};
use bonafide_tls::clock;
use tonic::Status;

pub use self::drill::is_serving;
use crate::{
    Context,
    log::Write,
    state::{
        OwnRevocation, RevocationRecord, State, Stored, is_token_alias,
        revocations::{MAX_WEIGHT, weight},
    },
};

const MAX_REASON_BYTES: usize = 1024;

/// What an operator's subject means, and its name for lists.
pub fn resolve(state: &State, subject: &v1::RevocationSubject) -> Result<(Target, String), Status> {
    let credential = |name, shown: String| Ok((Target::Credential(name), shown));
    match subject.subject.as_ref().ok_or_else(|| Invalid::new("revocation", "it has no subject"))? {
        Subject::Id(text) => {
            let id: SpiffeId = parse("SPIFFE ID", text)?;
            if id.path().is_empty() {
                Err(Invalid::new("SPIFFE ID", "it has no path; `federation remove` distrusts a whole domain").into())
            } else if !id.is_in(&state.domain) {
                Ok((Target::Block(id), text.clone()))
            } else if id.is_reserved() {
                Err(Invalid::new("SPIFFE ID", "it is not a workload's; a node is revoked by `revoke node`").into())
            } else {
                Ok((Target::Id(id), text.clone()))
            }
        }
        Subject::Node(text) => match state.nodes_named(&parse("node ID", text)?)[..] {
            [node] => Ok((Target::Node(node.number), node.id.to_string())),
            [] => Err(Status::not_found(format!("no node has the ID or alias {text}"))),
            ref several => Err(Status::failed_precondition(format!(
                "{} nodes have the alias {text}; name one by the ID that `node list` shows",
                several.len()
            ))),
        },
        Subject::Serial(text) => {
            let serial = parse("serial", text)?;
            credential(CredentialName::Serial(serial), serial.to_string())
        }
        Subject::Token(text) => {
            let hash = parse("token hash", text)?;
            credential(CredentialName::Token(hash), hash.to_string())
        }
    }
}

/// Why a typed ID may be a mistake, which would revoke nothing and look like success.
pub fn doubt(state: &State, target: &Target) -> Result<Option<String>, Status> {
    Ok(match target {
        Target::Id(id)
            if !state.nodes_named(id).is_empty()
                && state.entries.naming(id, None).all(|entry| entry.is_node_alias() || is_token_alias(entry)) =>
        {
            return Err(Status::invalid_argument(format!("{id} names a node; `revoke node` revokes what it issued")));
        }
        Target::Id(id) if state.migrations.of_principal(id).next().is_some() => None,
        Target::Id(id) if state.entries.naming(id, None).next().is_none() => {
            Some(format!("no entry has the ID {id}; check its spelling. IDs below it are not revoked"))
        }
        Target::Block(id) if !state.edges.get(id.domain_name()).is_some_and(|edge| edge.limits.admits(id)) => {
            Some(format!("{id} is not of this domain, and no edge admits it; check its spelling"))
        }
        _ => None,
    })
}

impl Context {
    /// A mistyped serial would revoke nothing and look like success, so it is looked up in the ledger.
    pub async fn check_serials(&self, subjects: &[v1::RevocationSubject]) -> Result<(), Status> {
        let mut unknown = HashSet::new();
        for subject in subjects {
            if let Some(Subject::Serial(text)) = &subject.subject {
                unknown.insert(parse::<Serial>("serial", text)?.as_bytes().to_vec());
            }
        }
        // What an appended root has signed is in no ledger of ours.
        if unknown.is_empty() || self.log.state().bundle.anchors().any(|root| !root.stamping) {
            return Ok(());
        }
        let (ledger, since) = (self.ledger.clone(), clock::now().unix() - CLOCK_SKEW_SECONDS);
        let search = move || ledger.unexpired(since, |row| _ = unknown.remove(&row.serial)).map(|()| unknown);
        let unknown = tokio::task::spawn_blocking(search).await.ok().and_then(Result::ok);
        match unknown.ok_or_else(|| Status::unavailable("can't read the ledger"))?.iter().next() {
            Some(serial) => Err(Status::not_found(format!(
                "no unexpired certificate of this domain has the serial {}; it is read as hexadecimal",
                hex::encode(serial)
            ))),
            None => Ok(()),
        }
    }
}

/// Revokes the targets at this write's revision. With `blocking`, IDs and nodes get nothing new until it is lifted.
pub fn add(
    write: &mut Write<'_>,
    state: &State,
    targets: Vec<(Target, String)>,
    reason: &str,
    blocking: bool,
) -> Result<Vec<Arc<RevocationRecord>>, Status> {
    if reason.len() > MAX_REASON_BYTES {
        return Err(Invalid::new("reason", format!("it is at most {MAX_REASON_BYTES} bytes long")).into());
    }
    // One skew for what the verifier allows beyond max_svid_ttl, and one for a receiver's slow clock.
    let carried_for =
        seconds(state.trust().local.bounds.revocation_bound) + write.meta()?.longest_ttl + 2 * CLOCK_SKEW_SECONDS;
    let (mut total, mut records) = (state.revocations.carried_weight(&state.domain), Vec::new());
    for (target, subject) in targets {
        let blocking = match target {
            Target::Id(_) | Target::Node(_) => blocking,
            Target::Credential(_) => false,
            Target::Block(_) if blocking => true,
            Target::Block(_) => return Err(Status::invalid_argument("only its own domain can reissue a foreign ID")),
        };
        crate::migrations::note_revoked(write, state, &target);
        let revocation = Revocation { target, revision: write.revision };
        total += weight(&revocation);
        if total > MAX_WEIGHT {
            return Err(Status::resource_exhausted("the domain carries as many revocations as it can: 40 MiB of them"));
        }
        let own = OwnRevocation {
            subject: subject.clone(),
            reason: reason.into(),
            actor: write.actor.to_string(),
            created_at: write.now.unix(),
            blocking,
            carried_until: write.now.unix() + carried_for,
            carried: true,
        };
        let record = RevocationRecord { domain: state.domain.clone(), revocation, own: Some(own) };
        records.push(write.put_audited("revocation.add", subject, record));
    }
    write.raise_trust_version(false)?;
    Ok(records)
}

/// Our own revocations with their keys, oldest first.
pub fn own<'a>(
    state: &'a State,
    start_after: &str,
) -> impl DoubleEndedIterator<Item = (&'a Arc<str>, &'a Arc<RevocationRecord>, &'a OwnRevocation)> + use<'a> {
    state
        .revocations
        .of(&state.domain, start_after)
        .filter_map(|(key, record)| Some((key, record, record.own.as_ref()?)))
}

/// The same, newest first.
pub fn own_newest_first<'a>(
    state: &'a State,
    start_before: &str,
) -> impl Iterator<Item = (&'a Arc<str>, &'a Arc<RevocationRecord>, &'a OwnRevocation)> + use<'a> {
    let records = state.revocations.before(&state.domain, start_before);
    records.filter_map(|(key, record)| Some((key, record, record.own.as_ref()?)))
}

/// Ends the target's blocks. What they revoked stays revoked, since `Trust` goes on carrying them.
pub fn lift(
    write: &mut Write<'_>,
    state: &State,
    target: &Target,
    subject: &str,
) -> Result<Vec<RevocationRecord>, Status> {
    if !state.revocations.blocks(target) {
        return Err(Status::not_found(format!("{subject} is not blocked, so there is nothing to lift")));
    }
    let mut lifted = Vec::new();
    for record in state.revocations.blocking(&state.domain, target) {
        let Some(own) = &record.own else { continue };
        let record =
            RevocationRecord { own: Some(OwnRevocation { blocking: false, ..own.clone() }), ..(**record).clone() };
        if own.carried && !matches!(target, Target::Block(_)) {
            write.put(record.clone());
        } else {
            write.delete::<RevocationRecord>(&record.key());
        }
        lifted.push(record);
    }
    write.audit("revocation.lift", subject, Vec::new());
    write.raise_trust_version(false)?;
    Ok(lifted)
}

/// Stops carrying the revocations whose credentials had all run out by `unix`. A block on issuance stays.
pub fn let_go(write: &mut Write<'_>, state: &State, unix: i64) -> Result<(), Status> {
    let mut any = false;
    for (key, record, own) in own(state, "").filter(|(.., own)| own.carried && own.carried_until < unix) {
        match (&record.revocation.target, own.blocking) {
            (Target::Block(_), _) => continue,
            (_, true) => {
                _ = write.put(RevocationRecord {
                    own: Some(OwnRevocation { carried: false, ..own.clone() }),
                    ..(**record).clone()
                })
            }
            (_, false) => write.delete::<RevocationRecord>(key),
        }
        write.audit("revocation.expire", &own.subject, Vec::new());
        any = true;
    }
    if any { write.raise_trust_version(true) } else { Ok(()) }
}

impl From<&RevocationRecord> for v1::RevocationInfo {
    fn from(record: &RevocationRecord) -> Self {
        let kind = match record.revocation.target {
            Target::Id(_) => "id",
            Target::Node(_) => "node",
            Target::Credential(CredentialName::Serial(_)) => "serial",
            Target::Credential(CredentialName::Token(_)) => "token",
            Target::Block(_) => "block",
        };
        let info = Self { kind: kind.into(), revision: record.revocation.revision, ..Self::default() };
        let Some(OwnRevocation { subject, reason, actor, created_at, blocking, carried_until, .. }) =
            record.own.clone()
        else {
            return info;
        };
        Self { subject, reason, actor, created_at, blocking, carried_until, ..info }
    }
}

//! Making our own statement, for partners and for agents that hold no root yet.

use std::{sync::Arc, time::Duration};

use bonafide_core::{
    Revocation, Target, Trust, Uptime,
    key::Fingerprint,
    statement::{self, MAX_NONCE_BYTES, Statement},
    succession::Handover,
    time::{millis, seconds},
};
use bonafide_proto::convert::Invalid;
use bonafide_tls::clock;
use tonic::Status;

use crate::{
    Context,
    issue::cannot_sign,
    rotation::ring_of,
    state::{Purpose, SealedKey, revocations::weight},
};

/// The longest that a poll is held while nothing changes.
pub const MAX_HOLD: Duration = Duration::from_secs(30);
/// Of the revocations in a statement that any number of strangers may leave unread.
const USUAL_WEIGHT: usize = 128 << 10;

/// A poller's nonce, of a length that we sign.
pub struct Nonce(String);

impl TryFrom<String> for Nonce {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if !(1..=MAX_NONCE_BYTES).contains(&text.len()) {
            return Err(Invalid::new("nonce", format!("it is 1 to {MAX_NONCE_BYTES} bytes long")));
        }
        Ok(Self(text))
    }
}

/// What one statement will say.
pub struct Draft {
    trust: Arc<Trust>,
    since: Option<u64>,
    nonce: String,
    held: Duration,
    /// The continuity key that signs as of `trust`, and the handovers that lead to it.
    signer: Result<(Arc<SealedKey>, Vec<Handover>), Status>,
}

impl Draft {
    /// Our blocks on foreign IDs are our own business.
    fn revocations(&self) -> impl Iterator<Item = &Revocation> {
        let newest_first = self.trust.local.revocations.iter().rev();
        let added = newest_first.take_while(|revocation| Some(revocation.revision) > self.since);
        added.filter(|revocation| !matches!(revocation.target, Target::Block(_)))
    }

    /// Whether it is worth a thread and a turn of its own.
    pub fn is_large(&self) -> bool {
        self.revocations().try_fold(USUAL_WEIGHT, |left, revocation| left.checked_sub(weight(revocation))).is_none()
    }
}

impl Context {
    /// Waits up to `wait` for a statement that is newer than the one with sequence `after`.
    pub async fn hold_poll(&self, after: Option<u64>, wait: Duration) {
        let mut changes = self.log.trust_changes();
        let news =
            async { while after == Some(self.log.state().trust().local.version) && changes.changed().await.is_ok() {} };
        tokio::select! {
            biased;
            () = news => {}
            () = tokio::time::sleep(wait.min(MAX_HOLD)) => {}
            () = self.shutdown.begun() => {}
        }
    }

    /// A statement for a poller that holds the one with sequence `after`, and whose request came at `asked`.
    pub fn draft_statement(&self, Nonce(nonce): Nonce, after: Option<u64>, asked: Uptime) -> Draft {
        // Read before the state is, so that the poller never takes the statement for newer than it is.
        let held = clock::uptime().since(asked);
        let state = self.log.state();
        let can_build_on = state.meta.as_ref().map_or(0, |meta| meta.last_removal)..=state.trust().local.version;
        let signer = ring_of(&state, Purpose::Continuity)
            .and_then(|keys| Ok((keys.signing_key(&state)?.clone(), keys.handovers())));
        let since = after.filter(|after| can_build_on.contains(after));
        Draft { trust: state.trust().clone(), since, nonce, held, signer }
    }

    /// A statement of the bundle alone, for an agent: its revocations come with its stream.
    pub fn draft_for_agent(&self, nonce: String) -> Result<Draft, Status> {
        let draft = self.draft_statement(nonce.try_into()?, None, clock::uptime());
        Ok(Draft { since: Some(draft.trust.local.version), ..draft })
    }

    /// The statement's envelope, in JSON.
    pub fn sign_statement(&self, draft: &Draft) -> Result<Vec<u8>, Status> {
        let (local, now) = (&draft.trust.local, clock::now());
        let mut revocations: Vec<_> = draft.revocations().cloned().collect();
        revocations.reverse();
        let bundle = local.bundle.to_json();
        let statement = Statement {
            version: statement::VERSION,
            domain: draft.trust.domain.clone(),
            sequence: local.version,
            bundle_hash: Fingerprint::of(bundle.as_bytes()),
            stamping: statement::stamping_keys(&local.bundle),
            upstream: statement::Upstream::of(&local.bundle),
            since: draft.since,
            revocations,
            nonce: draft.nonce.clone(),
            held_ms: millis(draft.held),
            age_ms: millis(local.confirmed.age(now).unwrap_or(Duration::MAX)),
            issued_at_ms: now.unix_millis,
            expires_at: now.unix() + seconds(local.bounds.max_stale),
        };
        let (key, handovers) = draft.signer.clone()?;
        let envelope = self.authority.continuity(&key)?.sign(&statement, bundle, handovers).map_err(cannot_sign)?;
        serde_json::to_vec(&envelope).map_err(|error| cannot_sign(error.into()))
    }
}

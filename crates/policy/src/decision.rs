//! A call, and what was decided of it.

use std::sync::Arc;

use bonafide_core::{Attributes, Now, Peer, Refusal, Trust, TrustDomain, Uptime};
use serde::Serialize;

use crate::{Policies, Rules, SecretHeader, Verdict, migration::Tally};

/// What a caller wants to do.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Call {
    pub audience: String,
    pub action: String,
    pub resource: Resource,
}

/// What the call is about, as the receiver knows it. Policies read `attributes` as the resource's tags.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Resource {
    pub tenant: Option<String>,
    pub attributes: Attributes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Risk {
    /// Served under stale trust, and when the decision log can't keep up.
    Low,
    High,
}

impl std::fmt::Display for Risk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Low { "low" } else { "high" })
    }
}

/// Why a call may not go ahead.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("the call carries no SVID")]
    NoCredential,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the receiver's authorizer does not accept this caller")]
    Unexpected,
    #[error("no route maps this call to an action: {0}")]
    Unmapped(&'static str),
    #[error("the receiver's entry does not serve this audience")]
    NotServed,
    #[error("the edge to {0} does not grant this audience and action")]
    NotGranted(TrustDomain),
    #[error("the audience has no policy")]
    NoPolicy,
    #[error("no rule of the policy permits the call")]
    NotPermitted,
    #[error("rule {0} of the policy forbids the call")]
    Forbidden(String),
    #[error("the policy failed: {0}")]
    PolicyFailed(String),
    #[error("the decision log can't keep up, so high-risk calls are denied")]
    NotRecorded,
    #[error("the call carries a static secret that is not one of this audience")]
    WrongSecret,
    #[error("the static secret could not be checked in time")]
    SecretUnchecked,
}

impl Denial {
    /// A word from a fixed set. Tell the caller this, and keep the full reason for the log: it names rules.
    pub fn label(&self) -> &'static str {
        match self {
            Self::NoCredential => "no_credential",
            Self::Refused(refusal) => refusal.label(),
            Self::Unexpected => "unexpected_peer",
            Self::Unmapped(_) => "unmapped",
            Self::NotServed => "not_served",
            Self::NotGranted(_) => "not_granted",
            Self::NoPolicy => "no_policy",
            Self::NotPermitted => "not_permitted",
            Self::Forbidden(_) => "forbidden",
            Self::PolicyFailed(_) => "policy_failed",
            Self::NotRecorded => "not_recorded",
            Self::WrongSecret => "wrong_secret",
            Self::SecretUnchecked => "secret_unchecked",
        }
    }

    /// 401 if the credential is at fault, 503 if the receiver is, and otherwise 403.
    pub fn http_status(&self) -> u16 {
        match self {
            Self::NotRecorded | Self::SecretUnchecked => 503,
            Self::Refused(Refusal::Stale(_) | Refusal::TrustExpired(_)) => 503,
            Self::Refused(Refusal::Blocked(_) | Refusal::NotAdmitted(_) | Refusal::AudienceNotGranted(_)) => 403,
            Self::NoCredential | Self::WrongSecret | Self::Refused(_) => 401,
            _ => 403,
        }
    }
}

impl Verdict {
    /// The rule that permits, or the denial.
    pub fn into_result(self) -> Result<String, Denial> {
        match self {
            Self::Permitted { rule } => Ok(rule),
            Self::Forbidden { rule } => Err(Denial::Forbidden(rule)),
            Self::NotPermitted => Err(Denial::NotPermitted),
            Self::Failed { error } => Err(Denial::PolicyFailed(error)),
        }
    }
}

/// Only [`crate::DecisionLog::enforce`] turns one into leave to go ahead, so no high-risk call goes unrecorded.
#[derive(Debug)]
pub struct Decision {
    pub(crate) call: Call,
    /// The peer as it was verified for this decision, and the rule that permits.
    pub(crate) outcome: Result<(Peer, String), Denial>,
    pub(crate) risk: Risk,
    /// Its line in the log, after the time.
    pub(crate) record: String,
    pub(crate) made_under: (Arc<Trust>, Arc<Policies>),
    /// When the passing of time alone could change it, by each clock.
    pub(crate) good_until: (i64, Uptime),
    /// Empty unless its audience has a migration.
    pub(crate) tallies: Vec<Tally>,
    pub(crate) secret_header: Option<SecretHeader>,
}

impl Decision {
    pub fn call(&self) -> &Call {
        &self.call
    }

    pub fn risk(&self) -> Risk {
        self.risk
    }

    pub fn denial(&self) -> Option<&Denial> {
        self.outcome.as_ref().err()
    }

    /// Set if the caller showed a static secret.
    pub fn secret_header(&self) -> Option<&SecretHeader> {
        self.secret_header.as_ref()
    }

    /// Notes that a call that it allowed is still running, which is a use of the secret if it had one.
    pub fn note_running(&self, now: Now) {
        self.tallies.iter().for_each(|tally| tally.note_use(0, now.uptime));
    }

    /// The same decision, recorded with `"cut":true`: it ends a call or a connection that was already open.
    pub fn as_cut(&self) -> Arc<Self> {
        let record = format!("{},\"cut\":true}}", self.record.strip_suffix('}').unwrap_or(&self.record));
        let (call, outcome, made_under) = (self.call.clone(), self.outcome.clone(), self.made_under.clone());
        let (tallies, secret_header) = (self.tallies.clone(), self.secret_header.clone());
        Arc::new(Self { call, outcome, record, made_under, tallies, secret_header, ..*self })
    }

    /// Whether deciding the same peer's same call again would give the same, so that this can be used again.
    pub fn holds(&self, rules: &Rules, now: Now) -> bool {
        Arc::ptr_eq(&self.made_under.0, &rules.trust)
            && Arc::ptr_eq(&self.made_under.1, &rules.policies)
            && now.unix() < self.good_until.0
            && now.uptime < self.good_until.1
    }
}

/// Leave for one call to go ahead. It was verified, decided and recorded.
#[derive(Debug, Clone)]
pub struct Allowed {
    pub(crate) peer: Peer,
    pub(crate) decision: Arc<Decision>,
}

impl Allowed {
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn call(&self) -> &Call {
        &self.decision.call
    }

    pub fn decision(&self) -> &Arc<Decision> {
        &self.decision
    }
}

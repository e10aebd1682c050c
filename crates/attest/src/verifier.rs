//! The server's half of an attestor.

use std::net::IpAddr;

use bonafide_core::{Selector, SpiffeId, TrustDomain, entry::selector_set};
use tonic::Status;

use crate::Joining;

#[tonic::async_trait]
pub trait Verifier: Send + Sync {
    /// `PermissionDenied` and `InvalidArgument` are verdicts, which stop the node. After `Unavailable` or
    /// `ResourceExhausted` it tries again.
    async fn verify(&self, attempt: Attempt<'_>) -> Result<Attested, Status>;
}

/// One attestation. Until it is verified, all of it comes from a stranger.
pub struct Attempt<'a> {
    pub payload: &'a [u8],
    pub joining: Joining,
    pub from: IpAddr,
    pub node: &'a mut dyn Challenger,
}

#[tonic::async_trait]
pub trait Challenger: Send {
    /// Sends a challenge, and returns the one answer that the node may give within the time limit.
    async fn ask(&mut self, challenge: Vec<u8>) -> Result<Vec<u8>, Status>;
}

/// Whether a copy of a node's evidence would be of use to somebody else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    /// It would not, so the node may attest as often as it likes.
    Fresh,
    /// It would not, but the attestor takes replayable evidence too, and that is refused for this node from now on.
    FreshThisTime,
    /// It would, so only the first to attest as this node is admitted.
    Replayable,
}

impl Proof {
    /// What a cloud's evidence counts as, under its attestor's `rejoin` and `spire_agents` options.
    pub(crate) fn of_cloud(is_fresh: bool, rejoin: bool, spire_agents: bool) -> Result<Self, Status> {
        if !is_fresh && !spire_agents {
            return Err(Status::permission_denied("the server takes no evidence that can be replayed"));
        }
        Ok(if is_fresh && rejoin { Self::FreshThisTime } else { Self::Replayable })
    }
}

/// The default of both those options.
pub(crate) fn yes() -> bool {
    true
}

/// 128 random bits, as the 32 letters and digits that every platform takes.
pub(crate) fn challenge() -> Result<String, Status> {
    bonafide_runtime::random::<16>().map(hex::encode).map_err(|error| Status::internal(error.to_string()))
}

pub(crate) fn unusable(attestor: &str, why: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("the {attestor} evidence is not usable: {why}"))
}

pub(crate) fn from_json<T: serde::de::DeserializeOwned>(attestor: &str, json: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(json).map_err(|_| unusable(attestor, "it is not the expected JSON"))
}

/// What an attestor has checked about a node.
#[derive(Debug)]
pub struct Attested {
    pub attestation_type: &'static str,
    pub id: SpiffeId,
    pub selectors: Vec<Selector>,
    pub proof: Proof,
}

impl Attested {
    /// The node `/spire/agent/NAME/SEGMENT/...`, with a selector `NAME:VALUE` for each of `values`.
    pub fn new(
        name: &'static str,
        domain: &TrustDomain,
        segments: &[&str],
        values: impl IntoIterator<Item = String>,
        proof: Proof,
    ) -> Result<Self, Status> {
        if segments.iter().any(|segment| segment.contains('/')) {
            return Err(unusable(name, "a name in it holds a slash"));
        }
        let path = format!("/spire/agent/{name}/{}", segments.join("/"));
        let id = SpiffeId::from_parts(domain.as_str(), &path).map_err(|error| unusable(name, error))?;
        let selectors = values.into_iter().map(|value| Selector::new(name, &value)).collect::<Result<Vec<_>, _>>();
        let selectors = selector_set(selectors.map_err(|error| unusable(name, error))?).to_vec();
        Ok(Self { attestation_type: name, id, selectors, proof })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_evidence_stays_one_segment() {
        let id = |segment| Attested::new("x", &"a.test".parse().unwrap(), &["1", segment], [], Proof::Fresh);
        assert_eq!(id("i-2").unwrap().id.as_str(), "spiffe://a.test/spire/agent/x/1/i-2");
        for segment in ["", "..", "a/b", "../../server", "%2e", "a?b"] {
            assert!(id(segment).is_err(), "{segment}");
        }
    }
}

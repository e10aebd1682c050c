//! Nodes that SPIRE attested, and how they are recognised until they have an SVID of ours.

use std::collections::{BTreeMap, HashSet};

use bonafide_core::{CredentialName, Peer, Serial, SpiffeId, entry::selector_set, key::Fingerprint, time::seconds};
use bonafide_proto::{
    convert::{Invalid, spire},
    spire::types,
};
use tonic::Status;
use x509_parser::num_bigint::BigUint;

use super::{Importer, Origin, remember, respelled};
use crate::{
    log::Write,
    nodes::{self, FirstUse},
    state::{Node, NodeSvid, Standing, State},
};

const KIND: &str = "node";
/// For a serial that an operator has vouched for.
const ADMITTED: &str = "admitted";
/// Of a number of 20 bytes.
const MAX_SERIAL_DIGITS: usize = 49;
/// SPIRE bans an agent by erasing its serial.
const BANNED: Fingerprint = Fingerprint([0; 32]);

fn digest(serial: Serial) -> Fingerprint {
    Fingerprint::of(serial.as_bytes())
}

fn was_imported(state: &State, id: &SpiffeId, serial: Serial) -> bool {
    [KIND, ADMITTED].iter().any(|kind| state.imports.digest(kind, id.as_str()) == Some(digest(serial)))
}

pub(super) fn holds_spire_svid(state: &State, node: &Node) -> bool {
    node.key.is_none() && was_imported(state, &node.id, node.svid.serial)
}

/// The serial of a certificate under one of the roots that came from SPIRE. No other appended root counts.
fn spire_serial(state: &State, peer: &Peer) -> Option<Serial> {
    let CredentialName::Serial(serial) = peer.name() else { return None };
    state.imports.under_way()?.external.contains(&peer.root()?).then_some(serial)
}

/// Whether this is the very certificate that SPIRE had on record for the node. It stands in for our stamp.
pub fn vouches_for(state: &State, peer: &Peer) -> bool {
    spire_serial(state, peer).is_some_and(|serial| was_imported(state, peer.id(), serial))
}

/// For an agent that SPIRE may have attested or renewed since the last import. A denial would make it drop its SVID.
pub fn awaits_import(state: &State, peer: &Peer) -> Option<Status> {
    let (serial, id) = (spire_serial(state, peer)?, peer.id());
    let may_be_newer = id.is_agent() && state.nodes.get(id.as_str()).is_none_or(|node| holds_spire_svid(state, node));
    may_be_newer.then(|| {
        Status::unavailable(format!(
            "the SVID of {id} with the serial {serial} has not been imported; run `bonafide import spire` again"
        ))
    })
}

/// SPIRE lists a renewed SVID only once the agent has shown it there.
pub fn admit_serial(write: &mut Write<'_>, state: &State, id: &SpiffeId, serial: Serial) -> Result<(), Status> {
    let node = nodes::listed(state, id)?;
    if node.standing != Standing::Active || !holds_spire_svid(state, node) {
        return Err(Status::failed_precondition(format!("{id} is not an imported node with an SVID from SPIRE")));
    }
    let svid = NodeSvid { serial, expires_at: write.now.unix() + write.meta()?.longest_ttl, key: None };
    write.put_audited("node.admit_serial", id, Node { svid, next_svid: None, ..(**node).clone() });
    remember(write, ADMITTED, id.as_str(), digest(serial));
    Ok(())
}

fn decimal_serial(text: &str) -> Result<Serial, Invalid> {
    let number = (text.len() <= MAX_SERIAL_DIGITS).then(|| BigUint::parse_bytes(text.as_bytes(), 10)).flatten();
    let serial = number.and_then(|number| Serial::from_bytes(&number.to_bytes_be()).ok());
    serial.ok_or_else(|| Invalid::new("serial", "it is not a decimal number of at most 20 bytes"))
}

/// Its number is still to be given.
fn node_of(agent: &types::Agent) -> Result<Node, Invalid> {
    let serial = decimal_serial(if agent.banned { "0" } else { &agent.x509svid_serial_number })?;
    Ok(Node {
        id: spire::id("agent ID", agent.id.as_ref())?,
        number: 0,
        standing: if agent.banned { Standing::Banned } else { Standing::Active },
        attestation_type: agent.attestation_type.clone(),
        selectors: selector_set(spire::selectors(&respelled(&agent.selectors))?).to_vec(),
        reattestable: agent.can_reattest,
        key: None,
        svid: NodeSvid { serial, expires_at: agent.x509svid_expires_at, key: None },
        next_svid: None,
        agent_version: nodes::checked_version(&agent.agent_version).unwrap_or_default(),
    })
}

impl Importer<'_, '_> {
    pub(super) fn nodes(&mut self, agents: Vec<types::Agent>) -> Result<(), Status> {
        let (mut present, mut stranded) = (HashSet::new(), BTreeMap::<&str, usize>::new());
        let accepted_until = self.write.now.unix() + seconds(self.context.settings.bounds.max_svid_ttl);
        for agent in &agents {
            let id = agent.id.clone().unwrap_or_default();
            let subject = format!("spiffe://{}{}", id.trust_domain, id.path);
            if let Err(status) = node_of(agent).map_err(Status::from).and_then(|node| self.node(node)) {
                self.report.leave(KIND, &subject, status.message());
            } else if !agent.banned {
                if agent.x509svid_expires_at > accepted_until {
                    self.report.warn(KIND, &subject, "its SVID lives longer than --max-svid-ttl, and is refused here");
                }
                if agent.can_reattest && self.context.attestors.named(&agent.attestation_type).is_err() {
                    *stranded.entry(&agent.attestation_type).or_default() += 1;
                }
            }
            present.insert(subject);
        }
        for (attestor, count) in stranded {
            let reason = format!("{count} nodes renew their SVID by attesting this way, which is not configured here");
            self.report.warn("attestor", attestor, &reason);
        }
        let state = self.state;
        for (id, origin) in state.imports.gone(KIND, &present) {
            if let Some(node) = state.nodes.get(id).filter(|node| node.standing == Standing::Active) {
                // SPIRE may purge a node that has merely moved here.
                if !holds_spire_svid(state, node) || !self.may_remove(KIND, id, true) {
                    continue;
                }
                nodes::evict(self.write, state, &node.id)?;
            }
            self.write.delete::<Origin>(&origin.name);
        }
        Ok(())
    }

    fn node(&mut self, node: Node) -> Result<(), Status> {
        let (state, id, banned) = (self.state, node.id.clone(), node.standing == Standing::Banned);
        if !id.is_agent() || !id.is_in(&state.domain) {
            return Err(Invalid::new("agent ID", "it is not under this domain's /spire/agent").into());
        }
        let (last, held) = (state.imports.digest(KIND, id.as_str()), self.write.get::<Node>(id.as_str()));
        let theirs = if banned { BANNED } else { digest(node.svid.serial) };
        if last == Some(theirs) {
            self.report.tally(KIND).unchanged += 1;
            return Ok(());
        }
        // Evidence that could be replayed has been used up at SPIRE.
        if !node.reattestable && node.attestation_type != "join_token" && last.is_none() {
            self.write.put(FirstUse { node: id.clone() });
        }
        let is_as_imported = |held: &Node| {
            held.standing == Standing::Active && held.next_svid.is_none() && holds_spire_svid(state, held)
        };
        match held.as_deref() {
            Some(held) if banned && held.is_listed() => nodes::ban(self.write, state, &id)?,
            Some(held) if banned || is_as_imported(held) => {
                self.write.put_audited("node.import", &id, Node { number: held.number, ..node });
            }
            None if banned || last.is_none() => {
                let number = nodes::next_node_number(self.write)?;
                self.write.put_audited("node.import", &id, Node { number, ..node });
            }
            _ => return Err(Status::already_exists("it has attested or renewed here, or was evicted or banned here")),
        }
        self.report.took(KIND, held.is_some());
        remember(self.write, KIND, id.as_str(), theirs);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serial_survives_its_decimal_form() {
        let mut rng = fastrand::Rng::with_seed(11);
        for _ in 0..500 {
            let mut bytes = vec![0; rng.usize(1..=20)];
            rng.fill(&mut bytes);
            assert_eq!(
                decimal_serial(&BigUint::from_bytes_be(&bytes).to_string()).ok(),
                Serial::from_bytes(&bytes).ok()
            );
        }
        for bad in ["", "-1", "0x1", &"9".repeat(49), &"1".repeat(1 << 20)] {
            assert!(decimal_serial(bad).is_err());
        }
    }
}

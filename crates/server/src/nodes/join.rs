//! Admitting a node, and renewing its SVID. Each is one write, with the certificate's ledger row in its commit.

use std::sync::Arc;

use bonafide_attest::{Attested, Proof};
use bonafide_ca::{Certificate, SubjectKey};
use bonafide_core::{PublicKey, Side, SpiffeId, Target, key::Fingerprint, time::seconds, verify_x509};
use bonafide_proto::denial::{Reason, denied};
use bonafide_tls::clock;
use tonic::Status;

use super::{first_use, svid::Signer};
use crate::{
    Context,
    access::{Connection, check_standing},
    log::Write,
    state::{JoinToken, Meta, Node, NodeSvid, Standing},
};

const MAX_VERSION_BYTES: usize = 255;

pub enum Evidence {
    /// The hash of a join token, which the write that admits the node also spends.
    Token(Fingerprint),
    Attested(Attested),
}

pub struct Applicant {
    pub key: SubjectKey,
    /// The version of one of our own agents, whose key becomes its node key. `None` for SPIRE's.
    pub own_agent: Option<String>,
}

pub fn checked_version(version: &str) -> Result<String, Status> {
    if version.len() > MAX_VERSION_BYTES || !version.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Status::invalid_argument("an agent's version is at most 255 printable ASCII characters"));
    }
    Ok(version.into())
}

fn unknown_token() -> Status {
    Status::invalid_argument("failed to attest: join token does not exist or has already been used")
}

fn spend(write: &mut Write<'_>, hash: Fingerprint) -> Result<Attested, Status> {
    let key = hash.to_string();
    let token = write.get::<JoinToken>(&key).ok_or_else(unknown_token)?;
    if token.expires_at <= write.now.unix() {
        return Err(Status::invalid_argument("join token expired"));
    }
    write.delete::<JoinToken>(&key);
    Ok(Attested {
        attestation_type: "join_token",
        id: token.node_id.clone(),
        selectors: super::replace::inherited_selectors(write, &token)?,
        proof: Proof::Fresh,
    })
}

pub fn next_node_number(write: &mut Write<'_>) -> Result<u32, Status> {
    let meta = write.meta()?;
    let number =
        meta.last_node_number.checked_add(1).ok_or_else(|| Status::resource_exhausted("no node number is left"))?;
    Ok(write.put(Meta { last_node_number: number, ..meta }).last_node_number)
}

fn check_may_renew(write: &Write<'_>, node: &Node) -> Result<(), Status> {
    check_standing(node, write.blocks(&Target::Node(node.number)))
}

impl Context {
    pub async fn join(
        self: &Arc<Self>,
        connection: &Connection,
        evidence: Evidence,
        applicant: Applicant,
    ) -> Result<(Arc<Node>, Certificate), Status> {
        // A stranger's guess is turned away without a turn at the log.
        if let Evidence::Token(hash) = &evidence
            && !self.log.finds(|state| state.tokens.contains_key(hash.to_string().as_str())).await?
        {
            return Err(unknown_token());
        }
        if let Evidence::Attested(attested @ Attested { proof: Proof::FreshThisTime, .. }) = &evidence {
            self.check_is_vacant(&attested.id)?;
        }
        let admit = move |write: &mut Write<'_>, signer: &mut Signer| Self::admit(write, &evidence, signer);
        let actor = connection.to_string().into();
        let (node, certificate) = self.write_with_svid(&self.log, actor, applicant, admit).await?;
        tracing::info!(node = %node.id, from = %connection, by = node.attestation_type.as_str(), "a node attested");
        if node.key.is_some() {
            self.adopt(connection, &certificate)?;
        }
        Ok((node, certificate))
    }

    /// A workload that reaches its machine's metadata service must not push the agent out. One that lost its disk is
    /// not connected, or soon won't be.
    fn check_is_vacant(&self, id: &SpiffeId) -> Result<(), Status> {
        let known = self.log.state().nodes.get(id.as_str()).filter(|node| node.key.is_some()).cloned();
        if known.is_some_and(|node| node.standing == Standing::Active && self.presence(&node).connected) {
            return Err(Status::aborted(format!("another agent is connected as {id}")));
        }
        Ok(())
    }

    fn admit(
        write: &mut Write<'_>,
        evidence: &Evidence,
        signer: &mut Signer,
    ) -> Result<(Arc<Node>, Certificate), Status> {
        let reattestable = matches!(evidence, Evidence::Attested(attested) if attested.proof != Proof::Replayable);
        let Attested { attestation_type, id, selectors, proof } = match evidence {
            Evidence::Token(hash) => spend(write, *hash)?,
            Evidence::Attested(one) => Attested { id: one.id.clone(), selectors: one.selectors.clone(), ..*one },
        };
        if !id.is_agent() || !id.is_in(write.domain()) {
            return Err(Status::internal("the attestor gave an ID that is not an agent's"));
        }
        let known = write.get::<Node>(id.as_str());
        if let Some(known) = &known {
            // An evicted node may come back, but not past a revocation.
            let standing = if known.is_listed() { known.standing } else { Standing::Active };
            check_may_renew(write, &Node { standing, ..(**known).clone() })?;
        }
        first_use::claim(write, &id, proof)?;
        let applicant = signer.applicant();
        let key = applicant.own_agent.as_ref().map(|_| applicant.key.fingerprint());
        let agent_version = checked_version(applicant.own_agent.as_deref().unwrap_or_default())?;
        if key.and_then(|key| write.node_with_key(&key)).is_some_and(|holder| holder.id != id) {
            return Err(Status::failed_precondition("this node key belongs to another node; evict that one first"));
        }

        let (certificate, new) = signer.sign(write, &id, known.as_ref().map(|known| known.number))?;
        // SPIRE's agents attest again in order to renew, with calls in flight under the old SVID.
        let in_use = known.filter(|known| known.is_listed() && known.key.is_none() && key.is_none());
        let node = Node {
            id: id.clone(),
            number: new.serial.stamp().node,
            standing: Standing::Active,
            attestation_type: attestation_type.into(),
            selectors,
            reattestable,
            key,
            svid: in_use.as_ref().map_or(new, |known| known.svid),
            next_svid: in_use.is_some().then_some(new),
            agent_version,
        };
        Ok((write.put_audited("node.attest", id, node), certificate))
    }

    /// Renews one of our own agents, which signs this connection's channel binding with its node key.
    pub async fn renew_by_key(
        self: &Arc<Self>,
        connection: &Connection,
        spki: &[u8],
        proof: &[u8],
        version: &str,
    ) -> Result<Certificate, Status> {
        let Connection::Remote { channel_binding, .. } = connection else {
            return Err(Status::failed_precondition("a node renews over TLS"));
        };
        if !PublicKey::from_spki(spki).is_ok_and(|key| key.verifies("ES256", channel_binding, proof)) {
            return Err(Status::unauthenticated("the proof of the node key is not valid"));
        }
        let key = SubjectKey::from_spki(spki).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let (fingerprint, agent_version) = (key.fingerprint(), checked_version(version)?);
        let unknown = || denied(Reason::AgentNotAttested, "no node has this key: it was evicted, or never joined");
        // A stranger's key is turned away without a turn at the log.
        if !self.log.finds(|state| state.nodes.with_key(&fingerprint).is_some()).await? {
            return Err(unknown());
        }

        let retention = seconds(self.settings.node_retention);
        let applicant = Applicant { key, own_agent: Some(agent_version.clone()) };
        let renew = move |write: &mut Write<'_>, signer: &mut Signer| {
            let node = write.node_with_key(&fingerprint).ok_or_else(unknown)?;
            check_may_renew(write, &node)?;
            if write.now.unix().saturating_sub(node.svid.expires_at) > retention {
                return Err(denied(Reason::AgentNotAttested, "the node was away for longer than --node-retention"));
            }
            let (certificate, svid) = signer.sign(write, &node.id, Some(node.number))?;
            write.put(Node { svid, agent_version: agent_version.clone(), ..(*node).clone() });
            Ok(certificate)
        };
        let renewed = self.write_with_svid(&self.log.urgent(), connection.to_string().into(), applicant, renew).await;
        let certificate = renewed.inspect_err(|status| {
            let id = self.log.state().nodes.with_key(&fingerprint).cloned();
            if let Some(id) = id {
                self.record_refusal(id.as_str(), "node.refuse", "Renew", status, &connection.to_string());
            }
        })?;
        self.adopt(connection, &certificate)?;
        Ok(certificate)
    }

    /// Makes a connection the node's own, as if it had presented the new certificate.
    fn adopt(&self, connection: &Connection, certificate: &Certificate) -> Result<(), Status> {
        if let Connection::Remote { peer, .. } = connection {
            let trust = self.log.state().trust_for_callers().clone();
            let verified = verify_x509(&[certificate.der.as_slice().into()], Side::Client, &trust, clock::now());
            *peer.write() = Some(verified.map_err(|refusal| Status::aborted(refusal.to_string()))?);
        }
        Ok(())
    }

    /// Renews one of SPIRE's agents. Its present SVID stays good until it uses the new one.
    pub async fn renew_spire_agent(self: &Arc<Self>, caller: &Node, key: SubjectKey) -> Result<Certificate, Status> {
        if caller.reattestable || caller.key.is_some() {
            return Err(denied(Reason::AgentMustReattest, "agent must reattest instead of renew"));
        }
        let (id, applicant) = (caller.id.clone(), Applicant { key, own_agent: None });
        let renew = move |write: &mut Write<'_>, signer: &mut Signer| {
            let node = write.get::<Node>(id.as_str()).ok_or_else(|| Status::not_found("agent not found"))?;
            check_may_renew(write, &node)?;
            let (certificate, svid) = signer.sign(write, &id, Some(node.number))?;
            write.put(Node { next_svid: Some(svid), ..(*node).clone() });
            Ok(certificate)
        };
        self.write_with_svid(&self.log.urgent(), caller.id.as_str().into(), applicant, renew).await
    }

    /// Lets a renewed SVID supersede the old one, now that its agent has used it.
    pub fn activate_svid(&self, id: SpiffeId, used: NodeSvid) {
        self.log.write_later(id.clone().as_str(), move |write| {
            if let Some(node) = write.get::<Node>(id.as_str()).filter(|node| node.next_svid == Some(used)) {
                write.put(Node { svid: used, next_svid: None, ..(*node).clone() });
            }
        });
    }

    pub fn note_agent_version(&self, caller: &Node, version: &str) -> Result<(), Status> {
        let (id, agent_version) = (caller.id.clone(), checked_version(version)?);
        if agent_version != caller.agent_version {
            self.log.write_later(caller.id.as_str(), move |write| {
                if let Some(node) = write.get::<Node>(id.as_str()) {
                    write.put(Node { agent_version, ..(*node).clone() });
                }
            });
        }
        Ok(())
    }
}

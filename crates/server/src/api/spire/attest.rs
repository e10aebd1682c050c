//! The exchange by which a node attests, for SPIRE's agents and for ours.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use bonafide_attest::{Attempt, Challenger, Joining};
use bonafide_core::key::Fingerprint;
use bonafide_proto::spire::agent::{
    AttestAgentRequest, AttestAgentResponse, attest_agent_request::Step as Asked, attest_agent_response,
    attest_agent_response::Step,
};
use futures_util::{Stream, TryStreamExt, stream};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use super::x509_svid;
use crate::{
    Context,
    access::Connection,
    issue::verify_request,
    nodes::{Applicant, Evidence},
};

/// How long a node has for each of its messages, and so how long a challenge lives.
const STEP_TIMEOUT: Duration = Duration::from_secs(30);
/// For a payload, and for the answer to a challenge.
const MAX_EVIDENCE_BYTES: usize = 128 << 10;

struct Conversation {
    requests: Streaming<AttestAgentRequest>,
    challenges: mpsc::UnboundedSender<Result<AttestAgentResponse, Status>>,
}

fn malformed(what: &str) -> Status {
    Status::invalid_argument(format!("malformed param: missing {what}"))
}

fn bounded(evidence: Vec<u8>) -> Result<Vec<u8>, Status> {
    if evidence.len() > MAX_EVIDENCE_BYTES {
        return Err(Status::invalid_argument("a node's evidence is at most 128 KiB"));
    }
    Ok(evidence)
}

#[tonic::async_trait]
impl Challenger for Conversation {
    async fn ask(&mut self, challenge: Vec<u8>) -> Result<Vec<u8>, Status> {
        // If the call has ended, reading from it says why.
        drop(self.challenges.send(Ok(AttestAgentResponse { step: Some(Step::Challenge(challenge)) })));
        match self.next().await? {
            Some(Asked::ChallengeResponse(response)) => bounded(response),
            _ => Err(malformed("challenge response")),
        }
    }
}

impl Conversation {
    async fn next(&mut self) -> Result<Option<Asked>, Status> {
        let message = tokio::time::timeout(STEP_TIMEOUT, self.requests.message()).await;
        Ok(message
            .map_err(|_| Status::deadline_exceeded("the node did not go on in time"))??
            .and_then(|request| request.step))
    }

    async fn attest(
        mut self,
        context: Arc<Context>,
        connection: Arc<Connection>,
        own_agent: Option<String>,
    ) -> Result<AttestAgentResponse, Status> {
        let Some(Asked::Params(params)) = self.next().await? else { return Err(malformed("params")) };
        let data = params.data.filter(|data| !data.payload.is_empty()).ok_or_else(|| malformed("attestation data"))?;
        let key = verify_request(&params.params.unwrap_or_default().csr)?.into_key();
        let payload = bounded(data.payload)?;
        let evidence = match data.r#type.as_str() {
            "" => return Err(malformed("attestation data type")),
            "join_token" => Evidence::Token(Fingerprint::of(&payload)),
            name => {
                let joining = Joining { domain: context.settings.domain.clone(), node_key: key.fingerprint() };
                let from = match &*connection {
                    Connection::Remote { address, .. } => address.ip(),
                    Connection::Local { .. } => Ipv4Addr::LOCALHOST.into(),
                };
                let attempt = Attempt { payload: &payload, joining, from, node: &mut self };
                Evidence::Attested(context.attestors.named(name)?.verify(attempt).await?)
            }
        };
        let proven = if let Evidence::Attested(attested) = &evidence { Some(attested.id.clone()) } else { None };
        let joined = context.join(&connection, evidence, Applicant { key, own_agent }).await;
        if let (Some(id), Err(status)) = (proven, &joined) {
            context.record_refusal(id.as_str(), "node.refuse", "AttestAgent", status, &connection.to_string());
        }
        let (node, certificate) = joined?;
        let svid = Some(x509_svid(&node.id, certificate, ""));
        let result = attest_agent_response::Result { svid, reattestable: node.reattestable };
        Ok(AttestAgentResponse { step: Some(Step::Result(result)) })
    }
}

pub fn exchange(
    context: Arc<Context>,
    connection: Arc<Connection>,
    own_agent: Option<String>,
    requests: Streaming<AttestAgentRequest>,
) -> impl Stream<Item = Result<AttestAgentResponse, Status>> {
    let (from, for_failures) = (connection.to_string(), context.clone());
    let (challenges, mut to_send) = mpsc::unbounded_channel();
    let outcome = stream::once(Conversation { requests, challenges }.attest(context, connection, own_agent));
    stream::select(stream::poll_fn(move |task| to_send.poll_recv(task)), outcome).inspect_err(move |status: &Status| {
        // Strangers can cause these at will, so they are counted, and logged only on request.
        for_failures.metrics.failed_attestations.inc();
        for_failures.trail.refusals.count_status("AttestAgent", status);
        tracing::debug!(from, reason = status.message(), "a node failed to attest");
    })
}

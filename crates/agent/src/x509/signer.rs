//! Has the server sign what the slots have queued, in batches.

use std::{sync::Arc, time::Duration};

use bonafide_client::backoff;
use bonafide_core::Entry;
use bonafide_proto::v1::{SignX509Request, Subject, sign_x509_request, sign_x509_response};
use bonafide_tls::{PrivateKey, clock};
use tonic::{Code, Status};

use super::{Lane, Svid, slots::Failure};
use crate::agent::Agent;

/// Large enough to amortise a round trip, and small enough that the next caller's turn comes soon.
const BATCH: usize = 128;
/// Making keys is the one long computation on the runtime's thread.
const KEYS_BETWEEN_YIELDS: usize = 8;
const LONGEST_RETRY: Duration = Duration::from_secs(2);

pub async fn sign_forever(agent: Arc<Agent>, lane: Lane) {
    let bell = agent.state.lock().x509.bell(lane);
    let mut failures = 0u32;
    loop {
        if lane == Lane::Background {
            // A stream that was woken by the same change gets to claim its entry first.
            tokio::task::yield_now().await;
        }
        agent.link.connected().await;
        let batch = agent.state.lock().x509.take(lane, BATCH);
        if batch.is_empty() {
            if std::mem::take(&mut failures) > 0 {
                agent.state.lock().x509.set_outage(None);
            }
            bell.notified().await;
        } else if let Err(status) = sign(&agent, &batch).await {
            if failures == 0 {
                tracing::warn!(reason = status.message(), "can't get X.509-SVIDs; trying again");
            }
            {
                let slots = &mut agent.state.lock().x509;
                batch.iter().for_each(|entry| slots.put_back(entry, lane));
                slots.set_outage(Some(status.message().into()));
            }
            tokio::time::sleep(backoff(failures, LONGEST_RETRY)).await;
            failures = failures.saturating_add(1);
        } else {
            failures = 0;
        }
    }
}

async fn sign(agent: &Agent, batch: &[Arc<Entry>]) -> Result<(), Status> {
    let (mut keys, mut items) = (Vec::new(), Vec::new());
    for entry in batch {
        let failed = |error: bonafide_tls::KeyError| Status::internal(error.to_string());
        let key = PrivateKey::generate().map_err(failed)?;
        let subject = Some(Subject { entry_id: (*entry.id).into(), workload: Vec::new() });
        items.push(sign_x509_request::Item { subject, csr: key.csr().map_err(failed)? });
        keys.push(key);
        if keys.len() % KEYS_BETWEEN_YIELDS == 0 {
            tokio::task::yield_now().await;
        }
    }
    let asked = std::time::Instant::now();
    let answers = agent.link.sign_x509(SignX509Request { items }).await;
    let answers = answers.inspect_err(|_| batch.iter().for_each(|_| agent.metrics.count_signing("x509", false)))?.items;
    agent.metrics.time_signing("x509", asked);
    if answers.len() != batch.len() {
        return Err(Status::internal("the server's answer doesn't match the request"));
    }

    let (mut state, now) = (agent.state.lock(), clock::now());
    if agent.link.is_connected() {
        state.x509.set_outage(None);
    }
    for ((entry, key), answer) in batch.iter().zip(&keys).zip(answers) {
        let outcome = read(entry, key, answer).and_then(|svid| match &state.trust {
            Some(trust) if svid.is_revoked(trust) => Err(Failure::OutOfStep("the new SVID is revoked".into())),
            Some(trust) if svid.predates(state.x509.key_since()) && svid.has_lost_its_root(trust, now) => {
                Err(Failure::OutOfStep("the new SVID's key was withdrawn".into()))
            }
            _ => Ok(svid),
        });
        agent.metrics.count_signing("x509", outcome.is_ok());
        state.x509.settle(entry, outcome, now);
    }
    agent.reschedule();
    Ok(())
}

fn read(entry: &Entry, key: &PrivateKey, answer: sign_x509_response::Item) -> Result<Svid, Failure> {
    match Code::from(answer.code) {
        Code::Ok if answer.entry_revision == entry.revision => {
            Svid::new(entry, &answer.chain, key, clock::now()).map_err(Failure::Refused)
        }
        Code::Ok => Err(Failure::OutOfStep("the server has another version of the entry".into())),
        Code::NotFound | Code::PermissionDenied | Code::Aborted => Err(Failure::OutOfStep(answer.message)),
        _ => Err(Failure::Refused(answer.message)),
    }
}

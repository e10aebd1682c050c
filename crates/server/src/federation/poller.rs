//! One task for each edge with a source, so that a slow or missing partner delays nothing else.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bonafide_core::{Bounds, TrustDomain, Uptime, time::seconds};
use bonafide_runtime::Shutdown;
use bonafide_tls::clock;
use parking_lot::Mutex;
use reqwest::Client;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tonic::Status;

use super::{
    EdgeRecord,
    connection::Authenticated,
    fetch::{self, Answer, PollError, StatementRequest},
    partner,
    statement::MAX_HOLD,
};
use crate::{
    Context,
    log::SERVER_ACTOR,
    replicas::Lease,
    state::{Partner, is_running_out},
};

/// A partner's refresh hint counts as at least this.
const SHORTEST_HINT: Duration = Duration::from_secs(1);
/// What the standard suggests for a bundle without a hint.
const DEFAULT_HINT: Duration = Duration::from_mins(5);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// So that a partner that always has news can't keep us writing.
const SHORTEST_ROUND: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Default)]
pub struct PollStatus {
    pub source_revision: u64,
    /// When the partner last vouched for what the poller held.
    pub confirmed: Option<Uptime>,
    /// When the last poll ended.
    pub at: Option<i64>,
    pub error: Option<PollError>,
    pub skew_ms: Option<i64>,
}

type Waiter = oneshot::Sender<Result<(), PollError>>;

/// Dropping it ends the task, and its fetch in flight.
struct Handle {
    revision: u64,
    source_revision: u64,
    status: Arc<Mutex<PollStatus>>,
    requests: mpsc::Sender<Option<Waiter>>,
    stop: Shutdown,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.stop.begin();
    }
}

#[derive(Default)]
pub struct Pollers(Mutex<HashMap<TrustDomain, Handle>>);

impl Pollers {
    pub fn status(&self, domain: &str) -> PollStatus {
        self.0.lock().get(domain).map(|handle| handle.status.lock().clone()).unwrap_or_default()
    }

    /// Of the partners that this replica has polled.
    pub fn statuses(&self) -> Vec<(String, PollStatus)> {
        let handles = self.0.lock();
        let all = handles.iter().map(|(domain, handle)| (domain.to_string(), handle.status.lock().clone()));
        all.filter(|(_, status)| status.at.is_some()).collect()
    }
}

impl Context {
    pub async fn keep_pollers(self: Arc<Self>) {
        let mut changes = self.log.trust_changes();
        loop {
            self.match_pollers_to_edges();
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    fn match_pollers_to_edges(self: &Arc<Self>) {
        let mut handles = self.pollers.0.lock();
        let mut old = std::mem::take(&mut *handles);
        for edge in self.log.state().edges.values().filter(|edge| edge.source.is_some()) {
            let kept = old.remove(&edge.domain).filter(|handle| handle.source_revision == edge.source_revision);
            let mut handle = kept.unwrap_or_else(|| self.start_poller(edge));
            // Its bounds may have become tighter than the pause that it is in.
            if std::mem::replace(&mut handle.revision, edge.revision) != edge.revision {
                let _already_asked = handle.requests.try_send(None);
            }
            handles.insert(edge.domain.clone(), handle);
        }
    }

    fn start_poller(self: &Arc<Self>, edge: &EdgeRecord) -> Handle {
        let ((requests, requested), status, stop) = (mpsc::channel(16), Arc::default(), self.shutdown.child());
        let (revision, source_revision) = (edge.revision, edge.source_revision);
        let poller = Poller {
            context: self.clone(),
            domain: edge.domain.clone(),
            source_revision,
            unauthenticated: None,
            authenticated: None,
        };
        stop.spawn(poller.run(requested, Arc::clone(&status)));
        Handle { revision, source_revision, status, requests, stop }
    }

    /// Polls a configured partner now. A domain without an edge is never fetched.
    pub async fn refresh_partner(self: &Arc<Self>, domain: &TrustDomain) -> Result<(), Status> {
        self.match_pollers_to_edges();
        let requests = self.pollers.0.lock().get(domain).map(|handle| handle.requests.clone());
        let requests =
            requests.ok_or_else(|| Status::not_found(format!("no relationship with trust domain \"{domain}\"")))?;
        let ((waiter, outcome), changed) = (oneshot::channel(), || Status::aborted("the edge changed during the poll"));
        requests.send(Some(waiter)).await.map_err(|_| changed())?;
        outcome
            .await
            .map_err(|_| changed())?
            .map_err(|error| Status::internal(format!("failed to refresh bundle: {}", error.message)))
    }
}

struct Poller {
    context: Arc<Context>,
    domain: TrustDomain,
    source_revision: u64,
    /// Kept, so that long polls share a connection.
    unauthenticated: Option<Client>,
    authenticated: Option<Authenticated>,
}

struct Polled {
    /// From the start of this poll to the start of the next.
    round: Duration,
    confirmed: Uptime,
    skew_ms: Option<i64>,
}

fn jittered(duration: Duration) -> Duration {
    duration.mul_f64(1.0 - fastrand::f64() / 5.0)
}

/// How often a partner that serves no statement is polled.
fn interval(hint: Option<Duration>, bounds: Bounds) -> Duration {
    hint.unwrap_or(DEFAULT_HINT).max(SHORTEST_HINT).min(bounds.revocation_bound / 5)
}

/// For a bundle, or for a statement if the endpoint has those. A poll that fails takes its connection with it.
async fn ask(
    kept: Authenticated,
    request: StatementRequest<'_>,
    held: Option<&Partner>,
) -> Result<(Answer, Authenticated), PollError> {
    let answer = match fetch::bundle(&kept.client, request.url, held).await? {
        Some(answer) => answer,
        None => fetch::statement(&kept.client, request).await?,
    };
    Ok((answer, kept))
}

impl Poller {
    async fn run(mut self, mut requests: mpsc::Receiver<Option<Waiter>>, status: Arc<Mutex<PollStatus>>) {
        let (mut next, mut may_hold, mut retry, mut waiters) =
            (Instant::now(), false, FIRST_RETRY, Vec::<Waiter>::new());
        loop {
            let is_requested = !waiters.is_empty();
            let attempt = async {
                tokio::time::sleep_until(next).await;
                if !is_requested {
                    self.own_turn().await;
                }
                (Instant::now(), self.poll(may_hold).await)
            };
            let (started, outcome) = tokio::select! {
                polled = attempt => polled,
                Some(request) = requests.recv(), if waiters.is_empty() => {
                    // Whoever asks for a poll wants to know about the endpoint as a new connection finds it.
                    self.authenticated.take_if(|_| request.is_some());
                    waiters.extend(request);
                    (next, may_hold) = (Instant::now(), false);
                    continue;
                }
            };

            may_hold = outcome.is_ok();
            if let Ok(polled) = &outcome {
                (next, retry) = (started + polled.round, FIRST_RETRY);
            } else {
                let longest = self.context.log.state().trust().heartbeat().min(LONGEST_RETRY);
                (next, retry) = (Instant::now() + jittered(retry.min(longest)), (retry * 2).min(LONGEST_RETRY));
            }
            self.record(&outcome, &mut status.lock());
            let outcome = outcome.map(drop);
            waiters.drain(..).for_each(|waiter| _ = waiter.send(outcome.clone()));
        }
    }

    /// The lease's holder polls. The others step in while the partner's trust is running out, since the holder may be
    /// the only one that can't reach it.
    async fn own_turn(&self) {
        let context = &self.context;
        let is_needed = || {
            let trust = context.log.state().trust().clone();
            trust.foreign.get(&self.domain).is_none_or(|held| is_running_out(held, clock::now()))
        };
        loop {
            let interval = context.log.state().trust().heartbeat();
            if tokio::time::timeout(interval, context.lease(Lease::Poll)).await.is_ok() || is_needed() {
                return;
            }
        }
    }

    fn record(&self, outcome: &Result<Polled, PollError>, status: &mut PollStatus) {
        match (outcome, &status.error) {
            (Err(error), last) if last.as_ref().is_none_or(|last| last.kind != error.kind) => {
                tracing::warn!(trust_domain = %self.domain, error = error.message.as_str(), "can't refresh a partner's trust");
            }
            (Ok(_), Some(_)) => tracing::info!(trust_domain = %self.domain, "a partner answers again"),
            _ => {}
        }
        let skew_ms = outcome.as_ref().map_or(status.skew_ms, |polled| polled.skew_ms);
        let confirmed = outcome.as_ref().map_or(status.confirmed, |polled| Some(polled.confirmed));
        let (at, error) = (Some(clock::now().unix()), outcome.as_ref().err().cloned());
        // Other replicas hear of a routine poll with the next heartbeat.
        if status.at.is_none() || status.error.is_some() != error.is_some() {
            self.context.replicas.report_soon();
        }
        *status = PollStatus { source_revision: self.source_revision, confirmed, at, error, skew_ms };
    }

    async fn poll(&mut self, may_hold: bool) -> Result<Polled, PollError> {
        let (log, name, asked) = (&self.context.log, self.domain.as_str(), Instant::now());
        let (edge, held, trust) = {
            let state = log.state();
            (state.edges.get(name).cloned(), state.partners.get(name).cloned(), state.trust().clone())
        };
        let changed = || PollError::new("setup", "the edge has changed");
        let edge = edge.filter(|edge| edge.source_revision == self.source_revision).ok_or_else(changed)?;
        let (source, bounds) = (edge.source.as_ref().ok_or_else(changed)?, edge.bounds(self.context.settings.bounds));

        let hold = (bounds.revocation_bound / 10).min(MAX_HOLD);
        let request = StatementRequest {
            url: &source.url,
            domain: &self.domain,
            pin: edge.present_pin(held.as_deref()),
            after: held.as_ref().and_then(|held| held.statement_sequence),
            wait: if may_hold { hold } else { Duration::ZERO },
        };
        let Answer { fetched, confirmed, skew_ms, turn: _turn } = if source.pin.is_some() {
            // A poll that fails or is cut short takes its connection with it.
            let client = self.unauthenticated.take().map_or_else(fetch::unauthenticated_client, Ok)?;
            let answer = fetch::statement(&client, request).await?;
            self.unauthenticated = Some(client);
            answer
        } else {
            let lifetime = bounds.revocation_bound / 5;
            let again = match self.authenticated.take() {
                // The endpoint may close a connection just as it is used.
                Some(kept) if kept.is_still_good(&source.profile, &trust, lifetime) => {
                    Some(ask(kept, request, held.as_deref()).await)
                        .filter(|outcome| !matches!(outcome, Err(error) if error.kind == "request"))
                }
                _ => None,
            };
            let (answer, kept) = match again {
                Some(outcome) => outcome?,
                None => ask(Authenticated::new(&source.profile, &trust)?, request, held.as_deref()).await?,
            };
            self.authenticated = Some(kept);
            answer
        };

        let is_news = held.as_ref().is_none_or(|held| fetched.differs_from(held));
        let replaces_bundle = held.as_ref().is_some_and(|held| {
            held.statement_sequence.is_some() == fetched.statement.is_some() && held.bundle != fetched.bundle
        });
        let mut round = match &fetched.statement {
            None => jittered(interval(fetched.bundle.refresh_hint, bounds)),
            Some(_) if is_news || !may_hold => SHORTEST_ROUND,
            // Matters only if the partner answers before the hold is over, as it does when it stops.
            Some(_) => (hold / 2).min(SHORTEST_HINT),
        };
        // Each new bundle goes whole to the store and to every agent.
        if replaces_bundle {
            round = round.max(asked.elapsed() + SHORTEST_HINT);
        }
        let on_disk_is_old = held.is_some_and(|held| {
            fetched.confirmed_at.abs_diff(held.confirmed_at) > seconds(bounds.max_stale / 4).unsigned_abs()
        });
        if is_news || on_disk_is_old {
            let (polled, began) = (edge.clone(), Instant::now());
            let stored =
                log.write_alone(SERVER_ACTOR, move |write, state| partner::accept(write, state, &polled, fetched));
            stored.await.map_err(|status| PollError::new("refused", status.message()))?;
            // One partner gets at most a quarter of the writer's time.
            round = round.max(asked.elapsed() + (3 * began.elapsed()).min(hold));
        }
        // Only now: what is confirmed must be what agents are told.
        log.confirm_partner(&edge, confirmed);
        Ok(Polled { round, confirmed, skew_ms })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_refresh_hints_are_clamped() {
        let interval = |hint| interval(hint, Bounds::default());
        assert_eq!(interval(Some(Duration::ZERO)), Duration::from_secs(1));
        assert_eq!(interval(Some(Duration::from_secs(7))), Duration::from_secs(7));
        assert_eq!(interval(Some(Duration::MAX)), Duration::from_mins(1));
        assert_eq!(interval(None), Duration::from_mins(1));
    }
}

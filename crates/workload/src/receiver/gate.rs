//! What all of a receiver's connections share.

use std::sync::Arc;

use bonafide_core::Peer;
use bonafide_policy::{Allowed, Call, DecisionLog, Denial, Policies, Rules, Tracker};
use bonafide_tls::{Authorizer, TrustSource, clock};

use super::{Session, session, tokens::Tokens};
use crate::{
    Client, Error, Updates,
    live::{Followed, Live},
    trust::nobody,
    watch::{Lifeline, Watchlist},
};

async fn follow_rules(client: Client, tracker: Arc<Tracker>) -> Result<Updates<Rules>, Error> {
    let mut updates = client.watch_rules().await?;
    Ok(Updates::of(async_stream::try_stream! {
        let (mut compiled, mut policies) = (Arc::default(), Arc::<Policies>::default());
        loop {
            let (trust, texts) = updates.next().await?;
            let is_new = !Arc::ptr_eq(&texts, &compiled);
            if is_new {
                compiled = texts.clone();
                tracker.follow(&texts);
                let tracker = tracker.clone();
                let compile = move || Policies::compile_tracked(&texts, &policies, &tracker);
                let compiling = tokio::task::spawn_blocking(compile);
                policies = Arc::new(compiling.await.map_err(|error| Error::invalid("a policy", error))?);
            }
            yield Rules { trust, policies: policies.clone() };
            if is_new {
                tracker.put_in_force(&compiled);
            }
        }
    }))
}

impl Followed for Rules {
    async fn open(client: &Client) -> Result<Updates<Self>, Error> {
        follow_rules(client.clone(), Arc::default()).await
    }

    fn replaces(&self, held: &Self) -> bool {
        self.trust.replaces(&held.trust)
    }
}

/// Decides calls by the trust and policies that the agent streams, and records each decision. Cheap to clone.
///
/// While the agent is away or stalled, the rules keep ageing: high-risk calls are denied and cut after
/// `revocation_bound`, and all after `max_stale`. While the agent denies this process, everybody is refused.
#[derive(Clone)]
pub struct Gate(Arc<Shared>);

struct Shared {
    live: Live<Rules>,
    nobody: Arc<Rules>,
    log: Arc<DecisionLog>,
    tokens: Tokens,
    sessions: Watchlist<session::Shared>,
    client: Client,
    tracker: Arc<Tracker>,
    reporting: tokio::task::AbortHandle,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.reporting.abort();
    }
}

impl Gate {
    /// Fails unless the agent answers now; [`retry`](crate::retry) waits for it, given a log in an `Arc`.
    pub async fn connect(client: &Client, log: impl Into<Arc<DecisionLog>>) -> Result<Self, Error> {
        let tracker = Arc::<Tracker>::default();
        let (asked, following) = (client.clone(), tracker.clone());
        let live = Live::opened_by(move || follow_rules(asked.clone(), following.clone())).await?;
        let nobody = Arc::new(Rules { trust: nobody(&live.value()?.trust.domain), policies: Arc::default() });
        let (asked, counted, rules, otherwise) = (client.clone(), tracker.clone(), live.clone(), nobody.clone());
        let reporting = tokio::spawn(async move {
            let view = || Some((rules.value().unwrap_or_else(|_| otherwise.clone()).trust.clone(), clock::now()));
            counted.report_forever(view, |report| asked.report_counts(report)).await;
        });
        Ok(Self(Arc::new(Shared {
            nobody,
            client: client.clone(),
            tracker,
            reporting: reporting.abort_handle(),
            sessions: Watchlist::following(live.clone(), |rules| &rules.trust),
            live,
            log: log.into(),
            tokens: Tokens::default(),
        })))
    }

    /// Reports the last counts of its audiences' migrations, within 3 seconds. Call it after the last call has ended.
    ///
    /// A receiver that ends without this, or for which it gives false, holds up a retirement until it is written off.
    pub async fn close(&self) -> bool {
        let Shared { client, tracker, reporting, .. } = &*self.0;
        reporting.abort();
        tracker.report_last(&self.rules().trust, clock::now(), |report| client.report_counts(report)).await
    }

    /// The current snapshot.
    pub fn rules(&self) -> Arc<Rules> {
        self.0.live.value().unwrap_or_else(|_| self.0.nobody.clone())
    }

    /// For its counts.
    pub fn log(&self) -> &DecisionLog {
        &self.0.log
    }

    /// Why no updates arrive from the agent at present, if none do.
    pub fn problem(&self) -> Option<Error> {
        self.0.live.problem()
    }

    /// Gives each TLS handshake the current trust.
    pub fn trust_source(&self) -> TrustSource {
        let gate = self.clone();
        Arc::new(move || gate.rules().trust.clone())
    }

    /// Decides and records one call that is over at once. Nothing watches it afterwards.
    pub fn authorize(&self, peer: &Peer, call: Call) -> Result<Allowed, Denial> {
        let now = clock::now();
        self.0.log.enforce(&self.rules().decide(peer, call, now), now)
    }

    /// A session for a connection that no [`Acceptor`](super::Acceptor) made. It admits only bearer tokens.
    pub fn token_session(&self, callers: Authorizer) -> Session {
        self.session(Lifeline::new(None, callers, None))
    }

    pub(super) fn session(&self, line: Lifeline) -> Session {
        let session = Session::new(self.clone(), line);
        self.0.sessions.add(&session.0);
        session
    }

    /// Records a call that is refused before a policy is asked.
    pub(super) fn deny(&self, peer: Option<&Peer>, call: Call, denial: Denial) -> Denial {
        self.0.log.enforce(&self.rules().deny(peer, call, denial.clone()), clock::now()).err().unwrap_or(denial)
    }

    pub(super) fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }
}

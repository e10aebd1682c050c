//! Admitting one connection's calls, and judging them again while they run.

use std::{
    net::IpAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bonafide_core::{Now, Peer, Uptime};
use bonafide_policy::{Call, Checking, Decision, Denial, Recognized, Routes, Rules, Shown, headers, overrides_method};
use bonafide_proto::strangers::Stranger;
use bonafide_tls::{Rejection, clock};
use http::{HeaderMap, Method, Request, header::AUTHORIZATION};
use parking_lot::Mutex;

use super::{
    Gate, Pass,
    answer::{is_grpc, remove_reserved},
    pass::Grant,
    tokens::{Bearer, Token},
};
use crate::{
    Cut,
    cut::{Lease, Signal, Waiter},
    watch::{Lifeline, Watched},
};

/// How many decisions a connection keeps for reuse.
const MAX_RECENT: usize = 16;
/// How long an idle connection has to close, once it was asked to.
const IDLE_GRACE: Duration = Duration::from_secs(2);
/// How long a cut call on HTTP/2 has to end. One whose caller does not read never would.
const CUT_GRACE: Duration = Duration::from_secs(2);

/// One connection's standing with a [`Gate`]. Cheap to clone.
///
/// It is drained shortly before either end's certificate expires. It is cut, with all its calls, when the client's
/// certificate expires or is no longer trusted. A call whose token or permission goes is cut by its [`Pass`], and alone
/// if it is on HTTP/2 and ends promptly.
#[derive(Clone)]
pub struct Session(pub(super) Arc<Shared>);

/// What counts from a caller without a certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Accepted {
    /// JWT-SVIDs.
    pub tokens: bool,
    /// The static secrets of the audience's migrations.
    pub secrets: bool,
}

impl Accepted {
    /// Both.
    pub const ALL: Self = Self { tokens: true, secrets: true };
}

/// Why a request has no grant.
enum Stop {
    Denied(Denial),
    /// Nothing is recorded yet.
    Unchecked(Call, Checking),
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

pub(super) struct Shared {
    pub(super) gate: Gate,
    line: Lifeline,
    address: OnceLock<IpAddr>,
    /// Without a certificate, only an admitted request counts.
    pub(super) has_had_request: AtomicBool,
    /// Since the last review.
    has_written: AtomicBool,
    calls: Mutex<Calls>,
}

#[derive(Default)]
struct Calls {
    recent: Vec<Recent>,
    /// Grants that are no longer reused but still have calls, each with its latest decision.
    running: Vec<(Arc<Grant>, Arc<Decision>)>,
    patience: Option<Patience>,
    /// Until a call is admitted.
    stranger: Option<Stranger>,
}

struct Recent {
    grant: Arc<Grant>,
    token: Option<Arc<Token>>,
    /// The last request that led to it, so that the same one is not even routed again.
    routes: Arc<Routes>,
    method: Method,
    path: String,
}

struct Patience {
    first_request_by: Uptime,
    idle: Duration,
    quiet_since: Uptime,
    has_run_out: bool,
    cut_grace: Duration,
    /// Cut calls that are still held, each with the time by which it must have ended.
    lingering: Vec<(Arc<Grant>, Uptime)>,
}

impl Session {
    pub(super) fn new(gate: Gate, line: Lifeline) -> Self {
        let (address, has_had_request, has_written, calls) = Default::default();
        Self(Arc::new(Shared { gate, line, address, has_had_request, has_written, calls }))
    }

    /// The client, as its certificate was verified in the handshake.
    pub fn peer(&self) -> Option<&Peer> {
        self.0.line.peer.as_ref()
    }

    /// Says where the client is, which names it among those who still use a static secret.
    pub fn set_address(&self, address: IpAddr) {
        self.0.address.get_or_init(|| address);
    }

    /// Decides and records one HTTP request. Answer a denial with [`refusal`](super::refusal).
    ///
    /// The caller is the connection's certificate or, only if there was none, the bearer token. A JWT-SVID is removed
    /// from the request either way. So are all [reserved headers](super::headers::is_reserved). Decisions are reused
    /// while they hold; `routes` may differ from one request to the next.
    ///
    /// Without a certificate or a token, the caller may be a migration's static secret. The first request with it
    /// starts a slow hash, and is denied here: [`Self::try_admit`] lets it wait.
    pub fn admit<B>(&self, routes: &Arc<Routes>, request: &mut Request<B>) -> Result<Pass, Denial> {
        self.admit_now(routes, request, Accepted::ALL)
    }

    /// [`Self::admit`], for only some kinds of credential.
    pub fn admit_now<B>(
        &self,
        routes: &Arc<Routes>,
        request: &mut Request<B>,
        accepted: Accepted,
    ) -> Result<Pass, Denial> {
        self.pass(routes, request, accepted).map_err(|stop| match stop {
            Stop::Denied(denial) => denial,
            Stop::Unchecked(call, _) => self.0.gate.deny(None, call, Denial::SecretUnchecked),
        })
    }

    /// The same, unless the request must wait for a secret's hash. Then it is untouched: wait, and [`Self::admit_now`].
    pub fn try_admit<B>(
        &self,
        routes: &Arc<Routes>,
        request: &mut Request<B>,
        accepted: Accepted,
    ) -> Result<Result<Pass, Denial>, Checking> {
        match self.pass(routes, request, accepted) {
            Ok(pass) => Ok(Ok(pass)),
            Err(Stop::Denied(denial)) => Ok(Err(denial)),
            Err(Stop::Unchecked(_, checking)) => Err(checking),
        }
    }

    fn pass<B>(&self, routes: &Arc<Routes>, request: &mut Request<B>, accepted: Accepted) -> Result<Pass, Stop> {
        // Decisions are reused by path, so the routes never see the query.
        if request.uri().query().is_some_and(overrides_method) {
            let denial = Denial::Unmapped("the query overrides the method");
            return Err(self.0.gate.deny(self.peer(), Call::default(), denial).into());
        }
        let grant = self.0.grant(routes, request.method(), request.uri().path(), request.headers(), accepted)?;
        remove_reserved(request.headers_mut());
        if let Some(header) = grant.decision().secret_header() {
            if !header.is_passed_on {
                request.headers_mut().remove(&header.name);
            }
        } else if self.peer().is_none() || headers::has_svid(authorizations(request.headers())) {
            request.headers_mut().remove(AUTHORIZATION);
        }
        let (is_grpc, is_connect) = (is_grpc(request.headers()), request.method() == Method::CONNECT);
        Ok(Pass { session: self.clone(), grant, is_grpc, is_connect })
    }

    /// Decides and records the one call that a plain TCP connection is. When its permission goes, the connection is cut.
    pub fn admit_tcp(&self, call: Call) -> Result<Pass, Denial> {
        let Some(peer) = self.peer() else { return Err(self.0.gate.deny(None, call, Denial::NoCredential)) };
        let mut calls = self.0.calls.lock();
        let grant = self.0.decide(&self.0.gate.rules(), peer, call, clock::now())?;
        grant.holds_connection.store(true, Relaxed);
        calls.retire(grant.clone());
        Ok(Pass { session: self.clone(), grant, is_grpc: false, is_connect: false })
    }

    /// Resolves when the connection should take no more calls. Running ones may finish.
    pub async fn draining(&self) {
        Waiter::new(&self.0.line.drain).await;
    }

    /// Resolves when the connection is cut.
    pub async fn cut(&self) -> Cut {
        Waiter::new(&self.0.line.cut).await
    }

    /// Keeps the connection among the strangers for as long as its caller has shown no credential.
    pub(super) fn hold_until_known(&self, stranger: Stranger) {
        self.0.calls.lock().stranger = self.peer().is_none().then_some(stranger);
    }

    pub(super) fn limit_waiting(&self, first_request: Duration, idle: Duration, is_http2: bool) {
        let now = clock::uptime();
        self.0.calls.lock().patience = Some(Patience {
            first_request_by: now + first_request,
            idle,
            quiet_since: now,
            has_run_out: false,
            cut_grace: if is_http2 { CUT_GRACE } else { Duration::ZERO },
            lingering: Vec::new(),
        });
    }
}

impl Lease for Session {
    fn signal(&self) -> &Signal {
        &self.0.line.cut
    }

    fn wrote(&self) {
        self.0.has_written.store(true, Relaxed);
    }
}

impl Shared {
    fn grant(
        &self,
        routes: &Arc<Routes>,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
        accepted: Accepted,
    ) -> Result<Arc<Grant>, Stop> {
        let certified = self.line.peer.as_ref();
        let bearer = match certified {
            Some(_) => Ok(None),
            None if accepted.tokens => bearer_in(headers).map(|text| Some(self.gate.tokens().bearer(text))),
            None => Err(Denial::NoCredential),
        };
        // The rules are read under the lock, so a review under newer ones is sure to see this call.
        let mut calls = self.calls.lock();
        let (rules, now) = (self.gate.rules(), clock::now());
        let fits = |recent: &Recent| {
            bearer.as_ref().is_ok_and(|bearer| recent.is_for(*bearer)) && recent.grant.decision().holds(&rules, now)
        };
        let reuse = |recent: &Recent| -> Result<_, Stop> {
            self.gate.log().enforce(recent.grant.decision(), now)?;
            Ok(recent.grant.clone())
        };

        let is_same =
            |recent: &Recent| recent.path == path && recent.method == method && Arc::ptr_eq(&recent.routes, routes);
        if let Some(recent) = calls.recent.iter().rfind(|recent| is_same(recent) && fits(recent)) {
            return reuse(recent);
        }
        let call =
            routes.call(method.as_str(), path).map_err(|denial| self.gate.deny(certified, Call::default(), denial))?;
        if let Some(recent) =
            calls.recent.iter_mut().rfind(|recent| *recent.grant.decision().call() == call && fits(recent))
        {
            (recent.routes, recent.method) = (routes.clone(), method.clone());
            path.clone_into(&mut recent.path);
            return reuse(recent);
        }

        let by_secret =
            if certified.is_none() && accepted.secrets { self.secret(&rules, &call, headers, now)? } else { None };
        let verify =
            |bearer| self.gate.tokens().verify(bearer, &call.audience, &rules.trust, now).map_err(Denial::from);
        let token = if let Some(peer) = &by_secret {
            let is_alike = |Recent { grant, .. }: &&Recent| {
                let decision = grant.decision();
                grant.allowed.peer().secret() == peer.secret()
                    && *decision.call() == call
                    && decision.holds(&rules, now)
            };
            if let Some(recent) = calls.recent.iter().rfind(is_alike) {
                return reuse(recent);
            }
            None
        } else {
            match bearer.and_then(|bearer| bearer.map(verify).transpose()) {
                Ok(token) => token,
                Err(denial) => return Err(self.gate.deny(None, call, denial).into()),
            }
        };
        let peer = certified.or(by_secret.as_ref()).or(token.as_ref().map(|token| &token.peer));
        let peer = peer.ok_or(Denial::NoCredential)?;
        let grant = self.decide(&rules, peer, call, now)?;
        self.has_had_request.store(true, Relaxed);
        calls.stranger = None;
        if calls.recent.len() == MAX_RECENT {
            let oldest = calls.recent.remove(0);
            calls.retire(oldest.grant);
        }
        // Most connections only ever need one.
        calls.recent.reserve_exact(1);
        let (routes, method, path) = (routes.clone(), method.clone(), path.into());
        calls.recent.push(Recent { grant: grant.clone(), token, routes, method, path });
        Ok(grant)
    }

    /// The principal of the static secret that the request carries, if it does.
    fn secret(&self, rules: &Rules, call: &Call, headers: &HeaderMap, now: Now) -> Result<Option<Peer>, Stop> {
        let shown = || Shown {
            headers: headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect(),
            address: self.address.get().copied(),
        };
        match rules.recognize(call, shown, now) {
            Recognized::NoSecret => Ok(None),
            Recognized::Peer(peer) => Ok(Some(peer)),
            Recognized::Refused(decision) => {
                Err(self.gate.log().enforce(&decision, now).err().unwrap_or(Denial::WrongSecret).into())
            }
            Recognized::Unchecked(checking) => Err(Stop::Unchecked(call.clone(), checking)),
        }
    }

    fn decide(&self, rules: &Rules, peer: &Peer, call: Call, now: Now) -> Result<Arc<Grant>, Denial> {
        Ok(Grant::new(self.gate.log().enforce(&self.judge(rules, peer, call, now), now)?))
    }

    /// The authorizer can only narrow what the rules allow.
    pub(super) fn judge(&self, rules: &Rules, peer: &Peer, call: Call, now: Now) -> Arc<Decision> {
        match peer.recheck(&rules.trust, now).map(|current| self.line.authorizer.check(current)) {
            Ok(Err(rejection)) => rules.deny(rejection.peer(), call, denial_of(&rejection)),
            _ => rules.decide(peer, call, now),
        }
    }

    /// Gives the whole connection to one call, which has been upgraded.
    pub(super) fn dedicate(&self, grant: &Grant) {
        // With the lock, either a review sees the mark or we see its cut.
        let _calls = self.calls.lock();
        grant.holds_connection.store(true, Relaxed);
        if let Some(cut) = grant.cut.fired() {
            self.line.end(cut);
        }
    }

    /// Records the cut, if that is what `decision` means.
    fn cut_for(&self, decision: &Arc<Decision>, now: Now) -> Option<Cut> {
        decision.denial()?;
        self.gate.log().enforce(&decision.as_cut(), now).err().as_ref().map(Cut::from)
    }

    fn close_if_idle(&self, calls: &mut Calls, now: Uptime) {
        let is_busy = !calls.running.is_empty() || calls.recent.iter().any(|recent| recent.grant.has_calls());
        let Some(patience) = &mut calls.patience else { return };
        let quiet = now.since(patience.quiet_since);
        if !self.has_had_request.load(Relaxed) && now >= patience.first_request_by {
            self.line.end(Cut::closing("no_request"));
        } else if self.has_written.swap(false, Relaxed) || is_busy {
            patience.quiet_since = now;
        } else if patience.has_run_out && quiet >= IDLE_GRACE {
            self.line.end(Cut::closing("idle"));
        } else if !patience.has_run_out && quiet >= patience.idle {
            (patience.has_run_out, patience.quiet_since) = (true, now);
            self.line.drain.fire(Cut::closing("idle"));
        }
    }
}

impl Watched for Shared {
    fn review(&self, now: Now) {
        let calls = &mut *self.calls.lock();
        let rules = self.gate.rules();
        if self.line.peer.is_none() {
            let running = calls.running.iter().map(|(grant, _)| grant);
            let grants = calls.recent.iter().map(|recent| &recent.grant).chain(running);
            grants.filter(|grant| grant.has_calls()).for_each(|grant| grant.decision().note_running(now));
        }
        let outdated = calls.recent.extract_if(.., |recent| !recent.grant.decision().holds(&rules, now));
        calls.running.extend(outdated.map(|recent| recent.grant.with_decision()));

        // Ended only after its calls are, so that none of them is over before its cut is recorded.
        let mut ending = None;
        calls.running.retain_mut(|(grant, decision)| {
            if !grant.has_calls() {
                return false;
            }
            if !decision.holds(&rules, now) {
                *decision = self.judge(&rules, grant.allowed.peer(), decision.call().clone(), now);
            }
            let Some(cut) = self.cut_for(decision, now) else { return true };
            grant.cut.fire(cut);
            ending = ending.or(Some(cut).filter(|_| grant.holds_connection.load(Relaxed)));
            if let Some(patience) = &mut calls.patience {
                patience.lingering.push((grant.clone(), now.uptime + patience.cut_grace));
            }
            false
        });
        if let (None, Err(rejection)) = (ending.or(self.line.cut.fired()), self.line.check(&rules.trust, now)) {
            ending = self.cut_for(&rules.deny(self.line.peer.as_ref(), Call::default(), denial_of(&rejection)), now);
        }
        match ending.or_else(|| calls.patience.as_mut()?.overdue(now.uptime)) {
            Some(cut) => {
                let recent = calls.recent.drain(..).map(|recent| recent.grant);
                recent.chain(calls.running.drain(..).map(|(grant, _)| grant)).for_each(|grant| grant.cut.fire(cut));
                self.line.end(cut);
            }
            None => self.close_if_idle(calls, now.uptime),
        }
    }
}

impl Patience {
    /// hyper does not poll a body that its caller is not reading, so only the connection's end frees such a call.
    fn overdue(&mut self, now: Uptime) -> Option<Cut> {
        self.lingering.retain(|(grant, _)| grant.has_calls());
        self.lingering.iter().any(|(_, deadline)| now >= *deadline).then_some(Cut::closing("cut_call"))
    }
}

impl Calls {
    fn retire(&mut self, grant: Arc<Grant>) {
        // Before it grows, so that a busy connection holds little more than what is running.
        if self.running.len() == self.running.capacity() {
            self.running.retain(|(grant, _)| grant.has_calls());
            self.running.reserve(self.running.len());
        }
        if grant.has_calls() {
            self.running.push(grant.with_decision());
        }
    }
}

impl Recent {
    fn is_for(&self, bearer: Option<Bearer<'_>>) -> bool {
        match (&self.token, bearer) {
            (Some(token), Some(bearer)) => token.is(bearer),
            (token, bearer) => token.is_none() && bearer.is_none(),
        }
    }
}

pub(super) fn denial_of(rejection: &Rejection) -> Denial {
    match rejection {
        Rejection::Refused(refusal) => refusal.clone().into(),
        Rejection::Unexpected(_) => Denial::Unexpected,
    }
}

fn authorizations(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers.get_all(AUTHORIZATION).into_iter().map(|value| value.as_bytes())
}

fn bearer_in(headers: &HeaderMap) -> Result<&[u8], Denial> {
    headers::bearer(authorizations(headers))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(values: &[&str]) -> Result<Vec<u8>, &'static str> {
        let headers = values.iter().map(|value| (AUTHORIZATION, value.as_bytes().try_into().unwrap())).collect();
        bearer_in(&headers).map(Vec::from).map_err(|denial| denial.label())
    }

    #[test]
    fn only_one_bearer_header_is_a_credential() {
        assert_eq!(read(&["bEARER  a.b.c "]), Ok(b"a.b.c".into()));
        assert_eq!(read(&["Bearer a", "Bearer a"]), Err("malformed"));
        for values in [&[][..], &["Basic YTpi"], &["Bearer"], &["Bearera.b.c"], &["Beareré"]] {
            assert_eq!(read(values), Err("no_credential"), "{values:?}");
        }
    }
}

//! One decision behind three doors. A door only reads its protocol into a [`Question`], and writes the answer.

mod authorizer;
mod chain;
mod ext_authz;
pub mod forward_auth;
mod mapping;

use std::sync::Arc;

use bonafide_policy::{Allowed, Call, Denial, Recognized, Rules, Shown};
use bonafide_tls::clock;
use chain::{Chain, chain_of, escaped_chain};
use tonic::Status;

use super::{
    session::{Session, View},
    verify::{Credential, Verifier},
};
use crate::decisions;

struct Question<'a> {
    /// If the peer showed a certificate, readable or not, the token doesn't count.
    chain: Option<Chain>,
    token: Result<&'a [u8], Denial>,
    /// Where a migration's static secret may be. It counts only without an SVID.
    shown: &'a (dyn Fn() -> Shown<'a> + Sync),
    call: Result<Call, Denial>,
}

/// An error means that nothing was decided: the caller is unknown, or the agent can't serve it now.
async fn decide(session: &Session, question: Question<'_>) -> Result<Result<Allowed, Denial>, Status> {
    let Question { chain, token, shown, call } = question;
    let audience = call.as_ref().ok().map(|call| call.audience.as_str());
    let (mut verifier, mut rules) = rules_for(session, audience).await?;
    if let (None, Ok(call)) = (&chain, &call) {
        let mut recognized = rules.recognize(call, shown, clock::now());
        if let Recognized::Unchecked(checking) = recognized {
            checking.done().await;
            (verifier, rules) = rules_for(session, audience).await?;
            recognized = rules.recognize(call, shown, clock::now());
        }
        let now = clock::now();
        let decision = match recognized {
            Recognized::NoSecret => None,
            Recognized::Peer(peer) => Some(rules.decide(&peer, call.clone(), now)),
            Recognized::Refused(decision) => Some(decision),
            Recognized::Unchecked(_) => Some(rules.deny(None, call.clone(), Denial::SecretUnchecked)),
        };
        if let Some(decision) = decision {
            return Ok(session.agent.decisions.enforce(&decision, now));
        }
    }
    let peer = match (chain, token, &call) {
        (Some(Ok(chain)), ..) => verifier.verify(session, Credential::Chain(&chain)).await?.map_err(Denial::from),
        (Some(Err(refusal)), ..) => Err(refusal.into()),
        (None, _, Err(unmapped)) => Err(unmapped.clone()),
        (None, Err(denial), _) => Err(denial),
        (None, Ok(token), Ok(Call { audience, .. })) => {
            let token = &String::from_utf8_lossy(token);
            verifier.verify(session, Credential::Token { token, audience }).await?.map_err(Denial::from)
        }
    };
    let now = clock::now();
    let decision = match (peer, call) {
        (Ok(peer), Ok(call)) => rules.decide(&peer, call, now),
        (Ok(peer), Err(denial)) => rules.deny(Some(&peer), Call::default(), denial),
        (Err(denial), call) => rules.deny(None, call.unwrap_or_default(), denial),
    };
    Ok(session.agent.decisions.enforce(&decision, now))
}

/// The caller's own `Trust`, and the present policy of `audience` if its entries serve that.
async fn rules_for(session: &Session, audience: Option<&str>) -> Result<(Verifier, Rules), Status> {
    let read = |view: View<'_>| {
        let served = audience.filter(|audience| view.served().any(|one| one == audience));
        let policies = served.map_or_else(|| Some(Arc::default()), |name| view.state.policies.compiled(name));
        Ok((Verifier::of(&view), served, policies))
    };
    loop {
        match session.view(read).await? {
            (verifier, _, Some(policies)) if session.agent.decisions.has_started() => {
                let rules = Rules { trust: verifier.trust.clone(), policies };
                return Ok((verifier, rules));
            }
            (_, served, _) => decisions::prepare(&session.agent, served.map(String::from)).await?,
        }
    }
}

/// The headers of a refusal.
fn refusal_headers(denial: &Denial) -> impl Iterator<Item = (&'static str, &'static str)> {
    let challenge = (denial.http_status() == 401).then_some(("www-authenticate", "Bearer"));
    [(bonafide_policy::headers::REASON, denial.label())].into_iter().chain(challenge)
}

//! One exchange, as RFC 8693 describes it. The order is: verify, freshness, rule, edge, sign, audit, release.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use bonafide_core::{CredentialName, Now, Peer, Refusal, SpiffeId, Trust, verify_jwt};
use bonafide_tls::clock;
use serde::Serialize;
use serde_json::json;
use tonic::Status;

use super::BrokerRule;
use crate::{
    Context, audit,
    issue::cannot_sign,
    rotation::ring_of,
    state::{Purpose, State},
};

const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const JWT_TYPE: &str = "urn:ietf:params:oauth:token-type:jwt";
const MAX_PARAMETERS: usize = 32;
/// Of what a refused caller asked for, in its audit record.
const MAX_AUDITED_CHARACTERS: usize = 600;

/// An error response of RFC 6749, section 5.2.
#[derive(Debug, Serialize)]
pub struct Refused {
    pub error: &'static str,
    pub error_description: String,
}

pub const INVALID_REQUEST: &str = "invalid_request";
pub const UNAVAILABLE: &str = "temporarily_unavailable";
const INVALID_TARGET: &str = "invalid_target";

pub fn refused(error: &'static str, why: impl ToString) -> Refused {
    // The standard allows printable ASCII here, without quotes and backslashes.
    let is_barred = |one: char| !(' '..='~').contains(&one) || "\"\\".contains(one);
    Refused { error, error_description: why.to_string().replace(is_barred, "?") }
}

impl From<Status> for Refused {
    fn from(status: Status) -> Self {
        refused(UNAVAILABLE, status.message())
    }
}

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        let may_pass = matches!(refusal, Refusal::Stale(_) | Refusal::TrustExpired(_));
        refused(if may_pass { UNAVAILABLE } else { INVALID_REQUEST }, refusal)
    }
}

#[derive(Serialize)]
pub struct Granted {
    access_token: String,
    issued_token_type: &'static str,
    /// What RFC 8693 says of a token that is not an OAuth access token.
    token_type: &'static str,
    expires_in: i64,
    scope: String,
}

pub struct Asked<'a> {
    subject_token: Cow<'a, str>,
    /// Role, audience, scope and purpose.
    target: [Option<Cow<'a, str>>; 4],
}

impl<'a> Asked<'a> {
    pub fn parse(form: &'a [u8]) -> Result<Self, Refused> {
        let mut given = HashMap::new();
        for (name, value) in form_urlencoded::parse(form).filter(|(_, value)| !value.is_empty()) {
            let is_target = ["resource", "audience"].contains(&&*name);
            if given.insert(name, value).is_some() {
                return Err(match is_target {
                    true => refused(INVALID_TARGET, "a token is for one role and one audience"),
                    false => refused(INVALID_REQUEST, "a parameter is given twice"),
                });
            }
            if given.len() > MAX_PARAMETERS {
                return Err(refused(INVALID_REQUEST, format!("a request has at most {MAX_PARAMETERS} parameters")));
            }
        }
        let mut take = |name: &str| given.remove(name);
        if take("grant_type").ok_or_else(|| refused(INVALID_REQUEST, "grant_type is missing"))? != GRANT_TYPE {
            return Err(refused("unsupported_grant_type", format!("grant_type is {GRANT_TYPE}")));
        }
        if take("subject_token_type").as_deref() != Some(JWT_TYPE)
            || take("requested_token_type").is_some_and(|wanted| wanted != JWT_TYPE)
        {
            return Err(refused(
                INVALID_REQUEST,
                format!("subject_token_type and requested_token_type are {JWT_TYPE}"),
            ));
        }
        if take("actor_token").is_some() {
            return Err(refused(INVALID_REQUEST, "the broker issues no token on behalf of another"));
        }
        let subject_token =
            take("subject_token").ok_or_else(|| refused(INVALID_REQUEST, "subject_token is missing"))?;
        let target = ["resource", "audience", "scope", "purpose"].map(take);
        if !matches!(target, [Some(_), ..] | [_, Some(_), Some(_), _]) {
            return Err(refused(INVALID_TARGET, "there is no default role: give resource, or audience and scope"));
        }
        Ok(Self { subject_token, target })
    }

    /// The one rule that gives `id` all that is asked for.
    fn rule(&self, state: &State, id: &SpiffeId) -> Result<Arc<BrokerRule>, Refused> {
        let fits = |rule: &&Arc<BrokerRule>| {
            let mut pairs = self.target.iter().zip([&rule.role, &rule.audience, &rule.scope, &rule.purpose]);
            pairs.all(|(asked, held)| asked.as_deref().is_none_or(|asked| asked == held)) && rule.covers(id)
        };
        let mut fitting = state.broker_rules.values().filter(fits);
        match (fitting.next(), fitting.next()) {
            (Some(rule), None) => Ok(rule.clone()),
            (None, _) => {
                Err(refused(INVALID_TARGET, format!("no rule gives {id} this role, audience, scope and purpose")))
            }
            (Some(one), Some(other)) => Err(refused(
                INVALID_TARGET,
                format!("the rules {} and {} both fit; name the scope or the purpose", one.name, other.name),
            )),
        }
    }
}

#[derive(Serialize)]
struct Claims<'a> {
    iss: &'a str,
    sub: &'a str,
    aud: &'a str,
    iat: i64,
    exp: i64,
    jti: &'a str,
    spiffe_id: &'a SpiffeId,
    role: &'a str,
    scope: &'a str,
    purpose: &'a str,
}

/// An exchange is a high-risk call, whose action is the rule's name.
fn check_caller(peer: &Peer, rule: &BrokerRule, issuer: &str, trust: &Trust, now: Now) -> Result<(), Refused> {
    let id = peer.id();
    peer.recheck(trust, now)?.require_fresh()?;
    let edge = trust.foreign.get(id.domain_name()).and_then(|domain| domain.edge.as_ref());
    if id.is_in(&trust.domain) || edge.is_some_and(|edge| edge.grants(issuer, &rule.name)) {
        return Ok(());
    }
    Err(refused(INVALID_TARGET, format!("the edge to {} does not grant {issuer}:{}", id.domain_name(), rule.name)))
}

impl Context {
    /// `from` is the caller's address, for the audit trail.
    pub(super) async fn exchange(&self, issuer: &str, asked: Asked<'_>, from: &str) -> Result<Granted, Refused> {
        let trust = self.log.state().trust().clone();
        let (id, outcome) = match verify_jwt(&asked.subject_token, issuer, &trust, clock::now()) {
            Ok(peer) => (peer.id().clone(), self.grant(issuer, &asked, &peer, from).await),
            Err(refusal) => match &refusal {
                Refusal::Revoked(id) | Refusal::Blocked(id) | Refusal::NotAdmitted(id) => {
                    (id.clone(), Err(refusal.into()))
                }
                Refusal::AudienceNotGranted(domain) => (domain.id(), Err(refusal.into())),
                // Strangers can cause these at will, so they are only counted.
                _ => return Err(refusal.into()),
            },
        };
        if let Err(refused) = &outcome {
            let short = |text: &Cow<'_, str>| text.chars().take(MAX_AUDITED_CHARACTERS).collect::<String>();
            let [role, audience, scope, purpose] = asked.target.each_ref().map(|text| text.as_ref().map(short));
            let detail = json!({
                "reason": refused.error_description,
                "role": role, "audience": audience, "scope": scope, "purpose": purpose,
            });
            let refusal =
                audit::Refusal { actor: id.as_str().into(), action: "broker.refuse", subject: id.to_string(), detail };
            if let Some(refusal) = self.trail.refusals.admit(refusal, self.log.store_error().is_none()) {
                let detail = refusal.with("from", from).detail.to_string();
                let _refused_anyway = self.audit_exchange("broker.refuse", &id, detail.into()).await;
            }
        }
        outcome
    }

    async fn audit_exchange(&self, action: &'static str, id: &SpiffeId, detail: Vec<u8>) -> Result<(), Status> {
        let subject = id.clone();
        let record = self.log.write(id.as_str(), move |write| {
            write.audit(action, subject, detail);
            Ok(())
        });
        record.await
    }

    async fn grant(&self, issuer: &str, asked: &Asked<'_>, peer: &Peer, from: &str) -> Result<Granted, Refused> {
        let (id, now) = (peer.id(), clock::now());
        let (rule, key) = {
            let state = self.log.state();
            let rule = asked.rule(&state, id)?;
            check_caller(peer, &rule, issuer, state.trust(), now)?;
            (rule, state.signing_key(Purpose::Broker)?.clone())
        };
        let limit = self.settings.broker_rate;
        if !self.exchange_rates.take(id, limit, std::time::Instant::now()) {
            return Err(refused(
                UNAVAILABLE,
                format!("{id} has had its {limit} tokens for this minute; see --broker-rate"),
            ));
        }
        self.custody.can_sign().map_err(Status::unavailable)?;
        self.await_key(&key).await?;
        let (sub, jti) = (rule.subject(), hex::encode(crate::random::<16>()?));
        let (iat, BrokerRule { role, audience, scope, purpose, ttl, .. }) = (now.unix(), &*rule);
        let exp = peer.expires_at().min(iat + self.lifetime(*ttl, Default::default()));
        let claims =
            Claims { iss: issuer, sub: &sub, aud: audience, iat, exp, jti: &jti, spiffe_id: id, role, scope, purpose };
        let access_token = self.authority.jwt(&key)?.sign_other(&claims).map_err(cannot_sign)?;

        #[derive(Serialize)]
        struct Detail<'a> {
            rule: &'a str,
            from: &'a str,
            svid: CredentialName,
            key_version: u32,
            token: Claims<'a>,
        }
        let detail = Detail { rule: &rule.name, from, svid: peer.name(), key_version: key.version, token: claims };
        self.audit_exchange("broker.exchange", id, serde_json::to_vec(&detail).unwrap_or_default()).await?;

        // That commit has brought this replica up to date, so what was withdrawn before it holds the token back.
        let (state, now) = (self.log.state(), clock::now());
        check_caller(peer, &rule, issuer, state.trust(), now)?;
        let same_rule = state.broker_rules.get(&rule.name).is_some_and(|held| Arc::ptr_eq(held, &rule));
        if !same_rule || !ring_of(&state, Purpose::Broker)?.may_release(key.version) {
            return Err(refused(UNAVAILABLE, "the rule or the key changed meanwhile; try again"));
        }
        let (expires_in, scope) = (exp - now.unix(), scope.clone());
        if expires_in <= 0 {
            return Err(refused(UNAVAILABLE, "the token ran out before it was recorded; try again"));
        }
        Ok(Granted { access_token, issued_token_type: JWT_TYPE, token_type: "N_A", expires_in, scope })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_names_a_target_by_accident() {
        let good = format!("grant_type={GRANT_TYPE}&subject_token_type={JWT_TYPE}&subject_token=t");
        let pieces = ["&resource=r", "&audience=a", "&scope=s", "&purpose=p", "&scope=", "&=", "&x=%ff%", "&&"];
        let mut rng = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let chosen: Vec<_> = (0..rng.usize(..5)).map(|_| rng.usize(..pieces.len())).collect();
            let count = |piece| chosen.iter().filter(|one| **one == piece).count();
            let form = chosen.iter().fold(good.clone(), |form, piece| form + pieces[*piece]);
            let is_clear = [0, 1, 2, 3, 6].into_iter().all(|piece| count(piece) < 2);
            let has_target = count(0) == 1 || (count(1), count(2)) == (1, 1);
            assert_eq!(Asked::parse(form.as_bytes()).is_ok(), is_clear && has_target, "{form}");
        }
    }
}

//! The broker: it exchanges an SVID for a token that one role at a cloud accepts.
//!
//! Its key is one more on the rotation machine. It is in no SPIFFE bundle, so its tokens never pass for SVIDs.

mod endpoint;
pub(crate) mod exchange;
mod rate;
mod rule;

use std::sync::Arc;

use anyhow::Context as _;
use bonafide_core::Bundle;
use bonafide_runtime::config::Usage;
use bonafide_tls::clock;
pub use endpoint::Endpoint;
pub use rate::Rates;
pub use rule::{BrokerRule, MAX_TTL};
use tonic::{Code, Status};

use crate::{
    Context,
    federation::https_url,
    log::{Actor, Write},
    options::{Options, require},
    rotation::{KeyRing, moment, ring_of},
    state::{Purpose, State},
};

const MAX_RULES: usize = 10_000;

/// `--broker-issuer` as tokens carry it. Clouds compare it letter by letter.
pub fn checked_issuer(options: &Options) -> anyhow::Result<Option<String>> {
    let Some(issuer) = options.broker_issuer.as_deref().map(|issuer| issuer.trim_end_matches('/')) else {
        return Ok(None);
    };
    let url = https_url(issuer).context(Usage("--broker-issuer".into()))?;
    let of_svids = options.jwt_issuer.as_deref().and_then(|issuer| https_url(issuer).ok());
    let has_own_path =
        url.path() != "/" && of_svids.is_none_or(|other| other.path().trim_end_matches('/') != url.path());
    require(
        has_own_path && url.query().is_none(),
        "--broker-issuer has a path of its own, such as /broker, and no query",
    )?;
    require(url.as_str() == issuer, format!("--broker-issuer is written {url}"))?;
    require(options.federation_listen.is_some(), "--broker-issuer needs --federation-listen")?;
    Ok(Some(issuer.into()))
}

/// The keys that sign, will sign, or have signed what may still be in use.
fn published_keys(state: &State) -> Result<Bundle, Status> {
    // A cloud would go on trusting a key that another replica has withdrawn.
    if !state.has_store(clock::now()) {
        return Err(Status::unavailable("the server has lost its store, and can't vouch for the broker's keys"));
    }
    let Ok(keys) = ring_of(state, Purpose::Broker) else { return Ok(Bundle::default()) };
    let public =
        |version| keys.version(state, version)?.jwt_authority().map_err(|error| Status::internal(error.to_string()));
    let jwt_authorities = keys.ring.published().into_iter().map(public).collect::<Result<_, _>>()?;
    Ok(Bundle { jwt_authorities, ..Bundle::default() })
}

impl Context {
    pub fn broker_issuer(&self) -> Result<&str, Status> {
        let issuer = self.settings.broker_issuer.as_deref();
        issuer.ok_or_else(|| Status::failed_precondition("the broker needs the server's --broker-issuer"))
    }

    async fn make_broker_key(&self, actor: Actor) -> Result<(), Status> {
        let jwt_key = self.log.state().signing_key(Purpose::Jwt)?.clone();
        let key = self.custody.create(&self.log, Purpose::Broker, 1, 0).await;
        let key = key.map_err(|error| Status::unavailable(format!("can't make the broker's key: {error:#}")))?;
        let stored = key.clone();
        let store = move |write: &mut Write<'_>, state: &State| {
            if ring_of(state, Purpose::Broker).is_ok() {
                return Err(Status::already_exists("another call was quicker"));
            }
            // The new key would be the only one under a key-encryption key that is about to be thrown away.
            if state.signing_key(Purpose::Jwt)?.sealed != jwt_key.sealed {
                return Err(Status::aborted("the domain's keys were changed meanwhile; try again"));
            }
            write.put(KeyRing::new(Purpose::Broker, moment(write)));
            write.put(stored);
            write.audit("key.create", Purpose::Broker.name(), Vec::new());
            // So that every replica opens it.
            write.raise_trust_version(false)
        };
        match self.log.write_alone(actor, store).await {
            Err(status) if [Code::AlreadyExists, Code::Aborted].contains(&status.code()) => {
                let _never_used = self.custody.destroy(&key).await;
                if status.code() == Code::AlreadyExists { Ok(()) } else { Err(status) }
            }
            outcome => outcome,
        }
    }

    /// The first rule also makes the key.
    pub async fn set_broker_rule(&self, actor: Actor, rule: BrokerRule) -> Result<Arc<BrokerRule>, Status> {
        self.broker_issuer()?;
        if ring_of(&self.log.state(), Purpose::Broker).is_err() {
            self.make_broker_key(actor.clone()).await?;
        }
        self.log.write_alone(actor, |write, state| set_rule(write, state, rule)).await
    }
}

pub fn set_rule(write: &mut Write<'_>, state: &State, rule: BrokerRule) -> Result<Arc<BrokerRule>, Status> {
    if state.broker_rules.len() >= MAX_RULES && !state.broker_rules.contains_key(&rule.name) {
        return Err(Status::resource_exhausted(format!("the broker has at most {MAX_RULES} rules")));
    }
    Ok(write.put_audited("broker_rule.set", rule.name.clone(), rule))
}

pub fn delete_rule(write: &mut Write<'_>, name: &str) -> Result<(), Status> {
    write.get::<BrokerRule>(name).ok_or_else(|| Status::not_found("no rule has this name"))?;
    write.delete::<BrokerRule>(name);
    write.audit("broker_rule.delete", name, Vec::new());
    Ok(())
}

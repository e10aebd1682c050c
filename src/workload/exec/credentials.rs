//! Following one identity: its X.509-SVID, a token for each audience, and the bundles.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bonafide_core::{SpiffeId, TrustDomain};
use bonafide_tls::clock;
use bonafide_workload::{Choice, Client, Error, JwtBundleSource, JwtSvid, X509Source};
use futures_util::future::OptionFuture;
use tokio::{sync::watch, task::JoinSet};

use super::contents::Contents;

/// Tokens are not streamed, so we ask again after a quarter of their remaining life, within these limits.
/// The agent answers from its cache until it has renewed or dropped a token.
const SOONEST_REFETCH: Duration = Duration::from_millis(250);
const LATEST_REFETCH: Duration = Duration::from_secs(10);

/// By audience.
type Tokens = BTreeMap<String, Result<JwtSvid, Error>>;

pub struct Credentials {
    domain: TrustDomain,
    x509: Option<X509Source>,
    jwt_keys: Option<JwtBundleSource>,
    tokens: watch::Receiver<Tokens>,
    /// Tells the tasks below to ask now.
    refetch: watch::Sender<()>,
    _refetching: JoinSet<()>,
}

/// What there is at one moment.
pub struct Snapshot {
    pub contents: Contents,
    /// Why something is missing, or not being renewed.
    pub problem: Option<Error>,
    /// When the first credential among the contents runs out.
    pub expires_at: i64,
}

impl Credentials {
    /// Fails unless everything that was asked for is there.
    pub async fn connect(
        client: &Client,
        choice: Choice,
        audiences: &[String],
        with_x509: bool,
    ) -> Result<Self, Error> {
        let x509 = if with_x509 { Some(X509Source::connect(client, choice.clone()).await?) } else { None };
        let mut id: Option<SpiffeId> = x509.as_ref().map(X509Source::svid).transpose()?.map(|svid| svid.id().clone());
        let mut choice = x509.as_ref().map_or(choice, |source| source.choice().clone());
        let mut first = Tokens::new();
        for audience in audiences {
            let token = client.fetch_jwt_svid(&[audience], &choice).await?;
            choice = choice.pinned_to(id.insert(token.id().clone()));
            first.insert(audience.clone(), Ok(token));
        }
        let domain = id.ok_or_else(|| Error::Refused("there is nothing to fetch".into()))?.trust_domain();
        let jwt_keys = match JwtBundleSource::connect(client).await {
            // The standard lets an agent offer X.509-SVIDs alone.
            Err(Error::Unsupported) if audiences.is_empty() => None,
            source => Some(source?),
        };

        let (refetch, mut refetching) = (watch::Sender::new(()), JoinSet::new());
        let (sender, tokens) = watch::channel(first.clone());
        let (sender, choice) = (Arc::new(sender), Arc::new(choice));
        for audience in first.into_keys() {
            refetching.spawn(keep_fetching(
                client.clone(),
                choice.clone(),
                audience,
                sender.clone(),
                refetch.subscribe(),
            ));
        }
        Ok(Self { domain, x509, jwt_keys, tokens, refetch, _refetching: refetching })
    }

    /// Waits until something may have changed, other than by expiring. Cancel-safe.
    pub async fn changed(&mut self) {
        tokio::select! {
            Some(()) = OptionFuture::from(self.x509.as_mut().map(X509Source::changed)) => {}
            Some(()) = OptionFuture::from(self.jwt_keys.as_mut().map(JwtBundleSource::changed)) => {}
            Ok(()) = self.tokens.changed() => return,
            else => std::future::pending().await,
        }
        // An edited entry, a revocation or a withdrawn key concerns the tokens too.
        self.refetch.send_replace(());
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut now = Snapshot { contents: Contents::default(), problem: None, expires_at: i64::MAX };
        if let Some(keys) = &self.jwt_keys {
            now.contents.add_jwt_keys(&self.domain, &keys.bundles());
        }
        let mut id = None;
        if let Some(source) = &self.x509 {
            let (svid, roots) = source.snapshot();
            now.contents.add_roots(&self.domain, &roots);
            now.problem = svid.as_ref().err().cloned().or_else(|| source.problem());
            id = Some(match svid {
                Ok(svid) => {
                    now.contents.add_x509_svid(&svid);
                    now.expires_at = svid.expires_at();
                    svid.id().clone()
                }
                Err(Error::Expired(id)) => id,
                // The identity is withdrawn, and its tokens with it.
                Err(_) => return now,
            });
        }
        for (audience, token) in self.tokens.borrow().iter() {
            match token {
                Ok(token) if token.expires_at() <= clock::now().unix() => {
                    now.problem.get_or_insert_with(|| Error::Expired(token.id().clone()));
                }
                // The hint has moved to another ID, whose token is on its way.
                Ok(token) if id.as_ref().is_some_and(|id| id != token.id()) => {}
                Ok(token) => {
                    now.contents.add_jwt_svid(audience, token);
                    now.expires_at = now.expires_at.min(token.expires_at());
                }
                Err(withdrawn) => drop(now.problem.get_or_insert_with(|| withdrawn.clone())),
            }
        }
        now
    }
}

async fn keep_fetching(
    client: Client,
    choice: Arc<Choice>,
    audience: String,
    tokens: Arc<watch::Sender<Tokens>>,
    mut refetch: watch::Receiver<()>,
) {
    loop {
        let held = tokens.borrow().get(&audience).and_then(|held| held.as_ref().ok()).map(JwtSvid::expires_at);
        let left = held.map(|end| clock::now().until(end)).filter(|left| !left.is_zero());
        let pause = left.map_or(Duration::from_secs(1), |left| (left / 4).clamp(SOONEST_REFETCH, LATEST_REFETCH));
        let _timed_out = tokio::time::timeout(pause.mul_f64(1.0 - fastrand::f64() / 4.0), refetch.changed()).await;

        let fetched = client.fetch_jwt_svid(&[&audience], &choice).await;
        // Any other failure leaves the token that we have, until it expires.
        if matches!(fetched, Ok(_) | Err(Error::Denied(_) | Error::NoMatch(..))) {
            tokens.send_if_modified(|tokens| tokens.insert(audience.clone(), fetched.clone()) != Some(fetched));
        }
    }
}

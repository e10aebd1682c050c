//! One request to a partner's endpoint.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant, UNIX_EPOCH},
};

use bonafide_core::{
    Bundle, Trust, TrustDomain, Uptime, bundle, jws,
    key::Fingerprint,
    statement::{self, Envelope},
    time::{millis, seconds},
};
use bonafide_tls::{Authorizer, IdentitySource, ServerVerifier, UnknownServer, clock};
use reqwest::{
    Client, Response, StatusCode, Url, header,
    redirect::{Action, Attempt, Policy},
};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Profile, endpoint::STATEMENT_HEADER, partner::Fetched};
use crate::state::Partner;

/// For connecting and answering, beyond the time that a long poll is held.
const TIMEOUT: Duration = Duration::from_secs(10);
/// For a statement's body, which may list many revocations.
const STATEMENT_BODY_TIMEOUT: Duration = Duration::from_mins(1);
/// How many statements of more than [`USUAL_STATEMENT_BYTES`] may be in memory at once, of all partners together.
const LARGE_STATEMENTS: usize = 4;
const USUAL_STATEMENT_BYTES: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;
const MAX_ETAG_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PollError {
    /// From a fixed set, for metrics.
    pub kind: std::borrow::Cow<'static, str>,
    pub message: String,
}

impl PollError {
    pub fn new(kind: &'static str, message: impl ToString) -> Self {
        Self { kind: kind.into(), message: message.to_string().chars().take(500).collect() }
    }

    fn timeout() -> Self {
        Self::new("timeout", "the endpoint did not answer in time")
    }
}

impl From<reqwest::Error> for PollError {
    fn from(error: reqwest::Error) -> Self {
        let kind = if error.is_connect() { "connect" } else { "request" };
        let error = anyhow::Error::new(error.without_url());
        // The TLS error lies under one or two layers of `io::Error`.
        let refusal = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).find_map(|outer| {
            bonafide_tls::refusal_of(outer).or_else(|| bonafide_tls::refusal_of(outer.get_ref()?.downcast_ref()?))
        });
        match refusal {
            Some(reason) => Self::new("certificate", format!("the endpoint's certificate was refused: {reason}")),
            None => Self::new(kind, format!("{error:#}")),
        }
    }
}

pub struct Answer {
    pub fetched: Fetched,
    /// On our clock, no later than when the origin vouched for it.
    pub confirmed: Uptime,
    pub skew_ms: Option<i64>,
    /// Of a large statement. Keep it until that is stored.
    pub turn: Option<SemaphorePermit<'static>>,
}

/// A target must be a valid endpoint URL itself. The client's `https_only` sees to its scheme.
fn judge_redirect(attempt: Attempt<'_>) -> Action {
    if !attempt.url().username().is_empty() || attempt.url().password().is_some() {
        return attempt.error("a redirect's URL must hold no user or password");
    }
    Policy::limited(MAX_REDIRECTS).redirect(attempt)
}

pub fn client(verifier: Arc<dyn ServerCertVerifier>) -> Result<Client, PollError> {
    let config = bonafide_tls::client_config(verifier, IdentitySource::fixed(None), true);
    let mut config = config.map_err(|error| PollError::new("setup", error))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    let builder = Client::builder().tls_backend_preconfigured(config).https_only(true).referer(false);
    Ok(builder.redirect(Policy::custom(judge_redirect)).user_agent("bonafide").build()?)
}

/// A client that believes nothing of the server, for statements under a pinned key.
pub fn unauthenticated_client() -> Result<Client, PollError> {
    client(Arc::new(UnknownServer))
}

pub fn verifier(profile: &Profile, trust: &Trust) -> Result<Arc<dyn ServerCertVerifier>, PollError> {
    Ok(match profile {
        Profile::Spiffe { endpoint_id } => {
            let domain = endpoint_id.trust_domain();
            let held = trust.get(domain.as_str()).ok_or_else(|| {
                PollError::new(
                    "setup",
                    format!("there is no bundle of {domain} to authenticate the endpoint with; set one"),
                )
            })?;
            // This is how trust is refreshed, so its age plays no part.
            let trust = Arc::new(Trust::of_bundle(domain, held.bundle.clone()));
            ServerVerifier::new(Arc::new(move || trust.clone()), Authorizer::id(endpoint_id.clone()))
        }
        Profile::Web { roots } if roots.is_empty() => system_verifier()?,
        Profile::Web { roots } => {
            let store: RootCertStore = roots.iter().map(|root| root.anchor().clone()).collect();
            let builder = WebPkiServerVerifier::builder_with_provider(store.into(), bonafide_tls::provider());
            builder.build().map_err(|error| PollError::new("setup", error))?
        }
    })
}

fn system_verifier() -> Result<Arc<dyn ServerCertVerifier>, PollError> {
    static LOADED: OnceLock<Arc<dyn ServerCertVerifier>> = OnceLock::new();
    if let Some(loaded) = LOADED.get() {
        return Ok(loaded.clone());
    }
    let verifier = rustls_platform_verifier::Verifier::new(bonafide_tls::provider())
        .map_err(|error| PollError::new("setup", format!("can't read the system's root certificates: {error}")))?;
    Ok(LOADED.get_or_init(|| Arc::new(verifier)).clone())
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, PollError>>) -> Result<T, PollError> {
    tokio::time::timeout(limit, work).await.map_err(|_| PollError::timeout())?
}

/// Adds to `body`. True if it has ended, and false once it is longer than `limit`.
async fn read_on(response: &mut Response, body: &mut Vec<u8>, limit: usize) -> Result<bool, PollError> {
    if response.status() != StatusCode::OK {
        return Err(PollError::new("status", format!("the endpoint answered {}", response.status())));
    }
    while body.len() <= limit {
        let Some(chunk) = response.chunk().await? else { return Ok(true) };
        body.extend_from_slice(&chunk);
    }
    Ok(false)
}

async fn whole_body(mut response: Response, mut begun: Vec<u8>, limit: usize) -> Result<Vec<u8>, PollError> {
    if read_on(&mut response, &mut begun, limit).await? {
        return Ok(begun);
    }
    Err(PollError::new("too_large", format!("the answer is larger than {} MiB", limit >> 20)))
}

/// A large one comes with its turn. The wait for that does not count against the partner's time.
async fn statement_body(mut response: Response) -> Result<(Vec<u8>, Option<SemaphorePermit<'static>>), PollError> {
    static TURNS: Semaphore = Semaphore::const_new(LARGE_STATEMENTS);
    let (mut json, began) = (Vec::new(), Instant::now());
    if within(STATEMENT_BODY_TIMEOUT, read_on(&mut response, &mut json, USUAL_STATEMENT_BYTES)).await? {
        return Ok((json, None));
    }
    let left = STATEMENT_BODY_TIMEOUT.saturating_sub(began.elapsed());
    let turn = TURNS.acquire().await.ok();
    Ok((within(left, whole_body(response, json, statement::MAX_BYTES)).await?, turn))
}

/// Fetches a standard bundle. `None` if the endpoint says that it serves statements, which we then want instead.
pub async fn bundle(client: &Client, url: &Url, held: Option<&Partner>) -> Result<Option<Answer>, PollError> {
    let (asked, cached) = (clock::now(), held.filter(|held| !held.etag.is_empty()));
    let mut request = client.get(url.clone());
    if let Some(cached) = cached {
        request = request.header(header::IF_NONE_MATCH, &cached.etag);
    }
    within(TIMEOUT, async {
        let response = request.send().await?;
        if response.headers().contains_key(STATEMENT_HEADER) {
            return Ok(None);
        }
        let text = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let date =
            text(header::DATE).and_then(|date| httpdate::parse_http_date(date).ok()?.duration_since(UNIX_EPOCH).ok());
        let skew_ms = date.map(|date| seconds(date).saturating_sub(clock::now().unix()).saturating_mul(1000));
        let (bundle, etag) = match cached {
            Some(cached) if response.status() == StatusCode::NOT_MODIFIED => {
                (cached.bundle.clone(), cached.etag.clone())
            }
            _ => {
                let etag =
                    text(header::ETAG).filter(|etag| etag.len() <= MAX_ETAG_BYTES).unwrap_or_default().to_owned();
                let bundle = Bundle::from_json(&whole_body(response, Vec::new(), bundle::MAX_DOCUMENT_BYTES).await?);
                (Arc::new(bundle.map_err(|error| PollError::new("malformed", error))?), etag)
            }
        };
        let fetched = Fetched { bundle, etag, statement: None, pin: None, confirmed_at: asked.unix() };
        Ok(Some(Answer { fetched, confirmed: asked.uptime, skew_ms, turn: None }))
    })
    .await
}

#[derive(Clone, Copy)]
pub struct StatementRequest<'a> {
    pub url: &'a Url,
    pub domain: &'a TrustDomain,
    /// Without one, the client must authenticate the endpoint, whose key is then taken at its word.
    pub pin: Option<Fingerprint>,
    /// The sequence of the statement that we hold.
    pub after: Option<u64>,
    /// How long the partner may hold the poll while nothing changes.
    pub wait: Duration,
}

impl StatementRequest<'_> {
    /// The response, and when it was asked for.
    async fn send(&self, client: &Client, mut url: Url, nonce: &str) -> Result<(Response, Uptime), PollError> {
        url.query_pairs_mut().append_pair("nonce", nonce);
        if let Some(after) = self.after {
            url.query_pairs_mut()
                .append_pair("after", &after.to_string())
                .append_pair("wait_ms", &millis(self.wait).to_string());
        }
        let asked = clock::uptime();
        within(self.wait + TIMEOUT, async { Ok((client.get(url).send().await?, asked)) }).await
    }
}

fn parse_envelope(json: &[u8]) -> Result<Envelope, PollError> {
    Envelope::parse(json).map_err(|error| match Bundle::from_json(json) {
        Ok(_) => PollError::new(
            "downgrade",
            "the endpoint answered with a plain bundle, and this edge takes only signed statements; if the partner \
             has stopped serving them, see `federation repin`",
        ),
        Err(_) => PollError::new("statement", error),
    })
}

pub async fn statement(client: &Client, request: StatementRequest<'_>) -> Result<Answer, PollError> {
    let nonce = jws::encode(crate::random::<16>().map_err(|status| PollError::new("setup", status.message()))?);
    let (mut response, mut asked) = request.send(client, request.url.clone(), &nonce).await?;
    // A redirect to a fixed URL drops our query, so ask again where it led.
    if response.url().query_pairs().all(|(name, _)| name != "nonce") {
        (response, asked) = request.send(client, response.url().clone(), &nonce).await?;
    }
    let now = clock::now();
    let (json, turn) = statement_body(response).await?;

    let (domain, pin) = (request.domain.clone(), request.pin);
    let verify = move || {
        let (envelope, refused) = (parse_envelope(&json)?, |error| PollError::new("statement", error));
        drop(json);
        let key = envelope.claimed_key().map_err(refused)?.fingerprint();
        let (statement, bundle) = envelope.verify(&domain, pin.unwrap_or(key), &nonce, now).map_err(refused)?;
        Ok::<_, PollError>((statement, bundle, key, turn))
    };
    // On a thread of its own: whoever holds the URL can send 64 MiB to parse.
    let verified = tokio::task::spawn_blocking(verify).await.map_err(|error| PollError::new("setup", error))?;
    let (statement, bundle, key, turn) = verified?;
    // It was signed after our nonce was made and the hold was over, however long it then took to get here.
    let signed = now.uptime.min(asked + Duration::from_millis(statement.held_ms));
    let confirmed = signed - Duration::from_millis(statement.age_ms);
    let skew_ms = Some(statement.issued_at_ms.saturating_sub(now.unix_millis));
    let confirmed_at = now.unix().saturating_sub(seconds(now.uptime.since(confirmed)));
    let etag = super::endpoint::etag(statement.bundle_hash);
    Ok(Answer {
        fetched: Fetched { bundle: Arc::new(bundle), etag, statement: Some((statement, key)), pin, confirmed_at },
        confirmed,
        skew_ms,
        turn,
    })
}

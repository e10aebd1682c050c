//! How admin commands reach a server, and the small things that they share.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail};
use bonafide_core::{SpiffeId, Trust, TrustDomain};
use bonafide_proto::{
    channel::{Channel, unix_path},
    invite::is_host_and_port,
};
use bonafide_runtime::config::{Span, Usage};
use bonafide_tls::{Authorizer, ServerVerifier};
use bonafide_workload::{Choice, LiveTrust, X509Source};
use tokio::net::UnixStream;

use super::endpoint::{Endpoint, advise};

/// A server that has stopped answering fails a command after twice this, instead of hanging it.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Reaching the server")]
pub struct ServerArgs {
    /// unix:///PATH/admin.sock, or https://HOST:PORT with an admin SVID from SPIFFE_ENDPOINT_SOCKET
    #[arg(long, global = true, env = "BONAFIDE_SERVER", value_name = "URL")]
    pub server: Option<String>,
    /// Over https: the identity to present, if you have several
    #[arg(long = "as", global = true, env = "BONAFIDE_AS", value_name = "SPIFFE-ID")]
    pub present: Option<SpiffeId>,
    /// Over https: the server's trust domain, if it is not your own
    #[arg(long, global = true, value_name = "TD")]
    pub server_domain: Option<TrustDomain>,
}

impl ServerArgs {
    pub fn address(&self) -> Option<&str> {
        self.server.as_deref().map(str::trim).filter(|address| !address.is_empty())
    }

    pub async fn connect(&self) -> anyhow::Result<Channel> {
        const FORMS: &str = "unix:///DATA-DIR/admin.sock or https://HOST:PORT";
        let address =
            self.address().with_context(|| Usage(format!("pass --server, or set BONAFIDE_SERVER, to {FORMS}")))?;
        if let Some(path) = unix_path(address).or_else(|| address.starts_with(['/', '.']).then(|| address.into())) {
            let connect = async { Channel::over(UnixStream::connect(&path).await?, Some(KEEP_ALIVE)).await };
            return connect.await.with_context(|| {
                format!(
                    "can't reach the server at {}; it must be running, and only its own user may connect",
                    path.display()
                )
            });
        }
        match address.strip_prefix("https://").map(|rest| rest.trim_end_matches('/')) {
            Some(host_and_port) if is_host_and_port(host_and_port) => self.connect_remote(host_and_port).await,
            _ => bail!(Usage(format!("the server's address reads {FORMS}"))),
        }
    }

    async fn connect_remote(&self, address: &str) -> anyhow::Result<Channel> {
        let choice = self.present.clone().map(Choice::Id).unwrap_or_default();
        let source =
            X509Source::connect(&Endpoint { socket: None }.client()?, choice).await.map_err(|error| match error {
                bonafide_workload::Error::Ambiguous(_) => anyhow::anyhow!("{error}; choose one with --as"),
                other => advise(other),
            })?;
        let domain = self.server_domain.as_ref().unwrap_or(source.domain());
        // Under an upstream CA the standard bundle's root signs for others too. SPIRE's agents have no more to give.
        let bundle = match LiveTrust::connect(&Endpoint { socket: None }.client()?).await {
            Err(bonafide_workload::Error::Unsupported) => source.roots().bundles.get(domain).cloned(),
            trust => trust.map_err(advise)?.current().get(domain.as_str()).map(|held| held.bundle.clone()),
        };
        let bundle = bundle
            .with_context(|| format!("your entry does not federate with {domain}, so its server can't be checked"))?;
        let trust = Arc::new(Trust::of_bundle(domain.clone(), bundle));
        let verifier = ServerVerifier::new(Arc::new(move || trust.clone()), Authorizer::id(domain.server_id()));
        let config = bonafide_tls::client_config(verifier, source.identity_source(), false)?;
        bonafide_client::dial(address, Arc::new(config))
            .await
            .with_context(|| format!("can't reach the server at {address}"))
    }
}

/// A generated client that takes our largest answers.
macro_rules! client {
    ($client:ident, $channel:expr) => {
        $client::new($channel).max_decoding_message_size(bonafide_proto::MAX_RESPONSE_BYTES)
    };
}
pub(super) use client;

/// Collects a paged list. `fetch` takes a page token, and gives the items and the next token.
pub async fn all_pages<T>(
    mut fetch: impl AsyncFnMut(String) -> anyhow::Result<(Vec<T>, String)>,
) -> anyhow::Result<Vec<T>> {
    let (mut all, mut token) = fetch(String::new()).await?;
    while !token.is_empty() {
        let (page, next) = fetch(token).await?;
        all.extend(page);
        token = next;
    }
    Ok(all)
}

/// Reads `NAME=VALUE`.
pub fn name_and_value(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("it reads NAME=VALUE")?;
    bonafide_core::attributes::check_pair(name, value).map_err(|error| error.to_string())?;
    Ok((name.into(), value.into()))
}

/// Reads a duration of at least a second as whole seconds.
pub fn whole_seconds(text: &str) -> Result<u32, String> {
    let seconds = u32::try_from(text.parse::<Span>()?.0.as_secs()).ok();
    seconds.filter(|seconds| *seconds > 0).ok_or_else(|| "it is at least 1s".into())
}

pub fn span(seconds: u64) -> String {
    Span(Duration::from_secs(seconds)).to_string()
}

/// Rounded to whole seconds from ten seconds on.
pub fn span_ms(millis: u64) -> String {
    Span(Duration::from_millis(if millis < 10_000 { millis } else { millis / 1000 * 1000 })).to_string()
}

/// How far another clock is ahead of the server's.
pub fn skew(millis: Option<i64>) -> String {
    millis.map_or(String::new(), |millis| {
        format!("{}{}", if millis < 0 { '-' } else { '+' }, span_ms(millis.unsigned_abs()))
    })
}

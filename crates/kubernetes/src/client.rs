//! A client, and single requests.

use std::{path::Path, time::Duration};

use anyhow::{Context, anyhow, bail};
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use kube::{
    Client, Config,
    api::GetParams,
    client::{Body, ClientBuilder, DynBody},
    config::Kubeconfig,
    core::{Request, Status},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout_at};
use tower::util::MapResponseLayer;

/// Room for a page of the largest objects that etcd stores. A watch that reaches it goes on in a new request.
const MAX_ANSWER_BYTES: usize = 512 << 20;
/// For one request.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// After the API server has said that it is busy.
pub(crate) const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

/// From a kubeconfig's current context, or without one from the pod's service account. It sends nothing yet, and
/// must be called within a runtime.
pub fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    let mut config = match kubeconfig {
        Some(path) => read(path).with_context(|| format!("can't use the kubeconfig {}", path.display()))?,
        None => Config::incluster().context("no kubeconfig is given, and this is not a pod with a service account")?,
    };
    if config.accept_invalid_certs || config.cluster_url.scheme_str() != Some("https") {
        bail!(
            "the API server must be authenticated: use https, and certificate-authority for insecure-skip-tls-verify"
        );
    }
    // Callers have deadlines and retries of their own.
    config.default_retry = false;
    config.connect_timeout = Some(PATIENCE);
    // As for our other connections, the environment names no proxy.
    config.proxy_url = None;
    let builder = ClientBuilder::try_from(config).context("can't set up a Kubernetes client")?;
    Ok(builder.with_layer(&MapResponseLayer::new(bounded::<Box<DynBody>>)).build())
}

fn bounded<B>(response: http::Response<B>) -> http::Response<Limited<B>> {
    response.map(|body| Limited::new(body, MAX_ANSWER_BYTES))
}

fn read(path: &Path) -> anyhow::Result<Config> {
    // kube reads a file of any size, and panics on UTF-16 that is cut short.
    bonafide_runtime::files::read_text(path)?;
    let file = Kubeconfig::read_from(path).map_err(|error| match error {
        // The parser would quote the lines around the mistake, which may hold a token.
        kube::config::KubeconfigError::Parse(_) => anyhow!("it is not valid YAML in the form of a kubeconfig"),
        other => other.into(),
    })?;
    Ok(Config::try_from(file)?)
}

/// One line that names the cause.
pub fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("the API server answered {}: {}", status.code, status.message),
        other => anyhow!("{}", anyhow::Error::new(other).root_cause()),
    }
}

/// A GET's answer, or `None` for a 404. It waits as long as a busy API server asks, if `patience` allows.
///
/// `Client::request` would log an object that it can't parse, and a pod may hold secrets. It also drops `Retry-After`.
pub(crate) async fn fetch<K: DeserializeOwned>(
    client: &Client,
    request: http::Request<Vec<u8>>,
    patience: Duration,
) -> anyhow::Result<Option<K>> {
    let deadline = Instant::now() + patience;
    loop {
        let ask = async {
            let (head, body) = client.send(request.clone().map(Body::from)).await?.into_parts();
            Ok::<_, kube::Error>((head, body.collect().await?.to_bytes()))
        };
        let (head, body) = timeout_at(deadline, ask).await.context("the API server is too slow")?.map_err(describe)?;
        if head.status.is_success() {
            return Ok(Some(serde_json::from_slice(&body)?));
        }
        if head.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let is_busy = head.status == StatusCode::TOO_MANY_REQUESTS || head.status.is_server_error();
        let again = bonafide_web::retry_after(&head.headers).map(|wait| Instant::now() + wait.max(SHORTEST_PAUSE));
        let Some(again) = again.filter(|again| is_busy && *again < deadline) else {
            // Priority and fairness answers in plain text.
            let status = serde_json::from_slice::<Status>(&body);
            let message = status.map_or_else(|_| String::from_utf8_lossy(&body).into_owned(), |status| status.message);
            bail!("the API server answered {}: {}", head.status.as_u16(), bonafide_web::excerpt(&message));
        };
        sleep_until(again).await;
    }
}

/// The fields of one object that `K` names. `collection` is a path such as `/api/v1/nodes`.
pub async fn get<K: DeserializeOwned>(client: &Client, collection: &str, name: &str) -> anyhow::Result<Option<K>> {
    fetch(client, Request::new(collection).get(name, &GetParams::default())?, PATIENCE).await
}

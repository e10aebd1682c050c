//! A client, and single requests.

use std::{path::Path, time::Duration};

use anyhow::{Context, anyhow, bail};
use kube::{Client, Config, api::GetParams, config::Kubeconfig, core::Request};
use serde::de::DeserializeOwned;

/// For one request.
pub const PATIENCE: Duration = Duration::from_secs(10);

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
    Client::try_from(config).context("can't set up a Kubernetes client")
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

/// The fields of one object that `K` names. `collection` is a path such as `/api/v1/nodes`.
pub async fn get<K: DeserializeOwned>(client: &Client, collection: &str, name: &str) -> anyhow::Result<Option<K>> {
    let request = Request::new(collection).get(name, &GetParams::default())?;
    // `Client::request` would log an object that it can't parse, and a pod may hold secrets.
    match tokio::time::timeout(PATIENCE, client.request_text(request)).await.context("the API server is too slow")? {
        Ok(text) => Ok(Some(serde_json::from_str(&text)?)),
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
        Err(error) => Err(describe(error)),
    }
}

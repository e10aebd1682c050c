//! Calls to metadata services and to providers. None follows a redirect, and each is bounded in time and size.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, ensure};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tonic::Status;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 2 << 20;
/// Where all three clouds have their metadata service.
const LINK_LOCAL: &str = "http://169.254.169.254";

/// For a provider's public endpoints, under the system's roots.
pub(crate) fn client() -> anyhow::Result<Client> {
    Ok(bonafide_web::client(None)?.build()?)
}

/// A URL that an operator may replace, without a slash at its end.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint(pub(crate) String);

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).or(Err("this is not a URL"))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_loopback = host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        if url.scheme() == "https" || (url.scheme() == "http" && is_loopback) {
            Ok(Self(text.trim_end_matches('/').into()))
        } else {
            Err("a provider's URL is https, or http to a loopback address")
        }
    }
}

pub(crate) fn url_or(given: &Option<Endpoint>, default: &str) -> String {
    given.as_ref().map_or(default, |endpoint| &endpoint.0).into()
}

/// This machine's metadata service, which is never reached through a proxy.
#[derive(Clone)]
pub struct Metadata {
    client: Client,
    base: String,
}

impl Metadata {
    pub fn at(url: Option<&str>) -> anyhow::Result<Self> {
        let base = url.unwrap_or(LINK_LOCAL).trim_end_matches('/');
        ensure!(Url::parse(base).is_ok_and(|url| url.scheme() == "http"), "a metadata URL reads http://HOST[:PORT]");
        // It speaks no TLS, so a node needs no roots for it.
        let tls =
            ClientConfig::builder_with_provider(bonafide_tls::provider()).with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let client = Client::builder().tls_backend_preconfigured(tls).redirect(reqwest::redirect::Policy::none());
        Ok(Self { client: client.no_proxy().timeout(TIMEOUT).build()?, base: base.into() })
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.base))
    }
}

pub(crate) async fn answer(request: RequestBuilder) -> anyhow::Result<(StatusCode, Vec<u8>)> {
    let response = request.send().await?;
    Ok((response.status(), bonafide_web::body(response, MAX_ANSWER_BYTES).await?))
}

/// The body of a successful answer.
async fn success(response: Response) -> anyhow::Result<Vec<u8>> {
    let (status, place) = (response.status(), format!("{}{}", response.url().authority(), response.url().path()));
    let body = bonafide_web::body(response, MAX_ANSWER_BYTES).await?;
    ensure!(status.is_success(), "{place} answered {status}{}", cause_in(&body).unwrap_or_default());
    Ok(body)
}

/// Only the provider's own words tell a missing role from a disabled API or a spent quota: all are 403.
pub fn cause_in(body: &[u8]) -> Option<String> {
    let error: Value = serde_json::from_slice(body).ok()?;
    let places = ["/error/message", "/error_description", "/error"];
    let cause = places.into_iter().find_map(|place| error.pointer(place)?.as_str())?;
    Some(format!(": {}", bonafide_web::excerpt(cause)))
}

pub(crate) async fn bytes(request: RequestBuilder) -> anyhow::Result<Vec<u8>> {
    success(request.send().await?).await
}

pub(crate) async fn text(request: RequestBuilder) -> anyhow::Result<String> {
    String::from_utf8(bytes(request).await?).context("the answer is not text")
}

pub(crate) async fn json<T: DeserializeOwned>(request: RequestBuilder) -> anyhow::Result<T> {
    json_in(request.send().await?).await
}

pub(crate) async fn json_in<T: DeserializeOwned>(response: Response) -> anyhow::Result<T> {
    // serde's own message may quote a secret.
    serde_json::from_slice(&success(response).await?).ok().context("the answer is not the expected JSON")
}

/// The cause is for the operator. The node, which is still a stranger, only learns to try again.
pub(crate) fn unavailable(provider: &'static str) -> impl Fn(anyhow::Error) -> Status {
    move |error| {
        tracing::warn!(provider, reason = format!("{error:#}"), "can't check a node's evidence");
        Status::unavailable(format!("the server got no usable answer from {provider}; its log says why"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_is_reached_in_plain_text_only_on_loopback() {
        let is_taken = |url: &str| Endpoint::try_from(url.to_owned()).is_ok();
        assert!(["https://keys.example/a", "http://127.0.0.1:1", "http://[::1]:1/"].into_iter().all(is_taken));
        assert!(!["http://keys.example", "http://127.0.0.1.example", "ftp://127.0.0.1", ""].into_iter().any(is_taken));
    }
}

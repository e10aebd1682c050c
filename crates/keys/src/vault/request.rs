//! One request to Vault, tried again as its own client would.

use std::{net::IpAddr, time::Duration};

use anyhow::Context;
use bonafide_web::excerpt;
use reqwest::{Method, StatusCode, Url, header::LOCATION};
use serde_json::Value;

use super::Vault;

const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("Vault answered {status} to {path}: {message}")]
pub struct Refused {
    pub status: StatusCode,
    path: String,
    message: String,
    retry_after: Option<Duration>,
}

/// Whether tokens and keys may be sent there.
pub fn is_private(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    (url.scheme() == "https" || (url.scheme() == "http" && is_local))
        && url.username().is_empty()
        && url.password().is_none()
}

/// 412 comes from a standby that has not caught up.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refused>().is_none_or(|refused| matches!(refused.status.as_u16(), 412 | 429 | 500 | 502..=599))
}

impl Vault {
    /// A POST if there is a body, and otherwise a GET.
    pub(super) async fn send(&self, path: &str, token: Option<&str>, body: Option<&Value>) -> anyhow::Result<Value> {
        let mut attempt = 1;
        loop {
            let asked = match self.send_once(path, token, body).await {
                Err(error) if attempt < ATTEMPTS && may_pass(&error) => {
                    error.downcast_ref::<Refused>().and_then(|refused| refused.retry_after)
                }
                outcome => return outcome,
            };
            tokio::time::sleep(asked.unwrap_or_default().clamp(PAUSE, LONGEST_PAUSE)).await;
            attempt += 1;
        }
    }

    async fn send_once(&self, path: &str, token: Option<&str>, body: Option<&Value>) -> anyhow::Result<Value> {
        let send_to = async |url: Url| {
            let method = if body.is_some() { Method::POST } else { Method::GET };
            // A Vault Agent or Proxy may require this header.
            let mut request = self.http.request(method, url).header("x-vault-request", "true");
            if let Some(token) = token {
                request = request.header("x-vault-token", token);
            }
            if let Some(namespace) = &self.namespace {
                request = request.header("x-vault-namespace", &namespace.0);
            }
            if let Some(body) = body {
                request = request.json(body);
            }
            request.send().await.context("can't reach Vault")
        };
        let mut url = self.address.clone();
        url.set_path(&format!("{}/v1/{path}", self.address.path().trim_end_matches('/')));
        let mut response = send_to(url).await?;
        // A standby that does not forward requests names the active node.
        if response.status() == StatusCode::TEMPORARY_REDIRECT {
            let active = response.headers().get(LOCATION).and_then(|value| Url::parse(value.to_str().ok()?).ok());
            if let Some(active) = active.filter(|url| is_private(url) && url.scheme() == self.address.scheme()) {
                response = send_to(active).await?;
            }
        }
        let (status, retry_after) = (response.status(), bonafide_web::retry_after(response.headers()));
        let answer: Value =
            serde_json::from_slice(&bonafide_web::body(response, MAX_ANSWER_BYTES).await?).unwrap_or_default();
        if status.is_success() {
            return Ok(answer);
        }
        let errors: Vec<_> = answer["errors"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        Err(Refused { status, path: path.into(), message: excerpt(&errors.join("; ")), retry_after }.into())
    }
}

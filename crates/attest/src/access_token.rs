//! The OAuth token with which the server itself reads a provider's inventory.

use std::time::{Duration, Instant};

use reqwest::RequestBuilder;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::quota::Quota;

/// A metadata service hands out its cached token until five minutes before its end, so this is always within its life.
const KEPT_FOR: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct AccessToken {
    held: Mutex<Option<(String, Instant)>>,
    quota: Quota,
}

#[derive(Deserialize)]
struct Granted {
    access_token: String,
}

impl AccessToken {
    pub async fn get(&self, request: impl FnOnce() -> anyhow::Result<RequestBuilder>) -> anyhow::Result<String> {
        let mut held = self.held.lock().await;
        if let Some((token, _)) = held.as_ref().filter(|(_, since)| since.elapsed() < KEPT_FOR) {
            return Ok(token.clone());
        }
        let Granted { access_token } = self.quota.json(request()?).await?;
        *held = Some((access_token.clone(), Instant::now()));
        Ok(access_token)
    }
}

//! Leaves a provider's API alone for as long as it has asked. Nodes try again by themselves meanwhile.

use std::time::{Duration, Instant};

use anyhow::bail;
use parking_lot::Mutex;
use reqwest::{RequestBuilder, StatusCode, header::HeaderMap};
use serde::de::DeserializeOwned;

use crate::web;

/// After a 429 that names no time.
const USUAL_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_mins(5);

/// One for each API that counts calls by itself. It holds the moment of the next call.
#[derive(Default)]
pub struct Quota(Mutex<Option<Instant>>);

/// Azure's Resource Graph allows about 15 queries in 5 seconds, and says in each answer what is left.
fn until_refilled(headers: &HeaderMap) -> Option<Duration> {
    headers.get("x-ms-user-quota-remaining").filter(|left| left.as_bytes() == b"0")?;
    let mut parts = headers.get("x-ms-user-quota-resets-after")?.to_str().ok()?.splitn(3, ':');
    parts.try_fold(0u64, |sum, part| Some(sum * 60 + u64::from(part.parse::<u8>().ok()?))).map(Duration::from_secs)
}

pub fn pause_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let asked = bonafide_web::retry_after(headers).filter(|_| !status.is_success()).max(until_refilled(headers));
    Some(asked.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(USUAL_PAUSE))?.min(LONGEST_PAUSE))
}

impl Quota {
    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        let next = *self.0.lock();
        if let Some(left) = next.and_then(|next| next.checked_duration_since(Instant::now())) {
            bail!("it has asked for a pause, which ends within {}s", left.as_secs() + 1);
        }
        let response = request.send().await?;
        if let Some(pause) = pause_after(response.status(), response.headers()) {
            let mut next = self.0.lock();
            *next = (*next).max(Some(Instant::now() + pause));
        }
        web::json_in(response).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_as_long_as_the_provider_says_and_has_a_limit() {
        let seconds = |status: u16, values: [&str; 3]| {
            let mut headers = HeaderMap::new();
            let names = ["retry-after", "x-ms-user-quota-remaining", "x-ms-user-quota-resets-after"];
            for (name, value) in names.into_iter().zip(values) {
                headers.insert(name, value.parse().unwrap());
            }
            pause_after(StatusCode::from_u16(status).unwrap(), &headers).map(|pause| pause.as_secs())
        };
        assert_eq!(seconds(200, ["9", "1", "00:00:03"]), None);
        assert_eq!(seconds(200, ["", "0", "00:01:03"]), Some(63));
        assert_eq!(seconds(503, ["9", "", ""]), Some(9));
        assert_eq!(seconds(429, ["soon", "0", "1:2:3:4"]), Some(1));
        assert_eq!(seconds(429, ["4000000000", "", ""]), Some(300));
    }
}

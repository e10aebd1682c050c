//! Listing a collection in pages, and then following its changes.
//!
//! kube's own watcher parses every object's whole metadata, and doesn't tell a quiet watch from a dead one.

use std::{pin::pin, time::Duration};

use anyhow::Context;
use bonafide_proto::backoff::backoff;
use futures_util::{Stream, StreamExt};
use kube::{
    Client,
    api::{ListParams, WatchEvent, WatchParams},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    PATIENCE,
    client::{SHORTEST_PAUSE, fetch},
    describe,
};

/// A page is held whole while it is parsed, and a pod takes up to tens of kilobytes.
const PAGE: u32 = 250;
const PAGE_PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// The API server no longer has the changes since that version.
const GONE: u16 = 410;
const BUSY: u16 = 429;

/// The few fields of a kind of object that a watcher needs. The others are skipped as they are read.
pub trait Watched: DeserializeOwned + Clone + Send + 'static {
    /// The collection, such as `/api/v1/pods`.
    const PATH: &'static str;

    /// Its `metadata.resourceVersion`.
    fn resource_version(&self) -> &str;
}

pub enum Event<K> {
    /// All that there is. It comes first, and again when changes were missed.
    Listed(Vec<K>),
    Changed(K),
    Deleted(K),
    /// Nothing has been missed up to now. It comes about once in each `pulse`, while the API server answers.
    Current,
    /// The watch tries again by itself.
    Failed(anyhow::Error),
}

#[derive(Deserialize)]
struct Page<K> {
    metadata: PageMetadata,
    items: Option<Vec<K>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    #[serde(default, rename = "continue")]
    next: String,
}

/// Follows the objects that the field selector `fields` picks, for ever. `pulse` counts as 1 to 60 seconds.
pub fn watch<K: Watched>(client: Client, fields: Option<String>, pulse: Duration) -> impl Stream<Item = Event<K>> {
    let seconds = pulse.as_secs().clamp(1, 60);
    let params = WatchParams { field_selector: fields.clone(), timeout: Some(seconds as u32), ..Default::default() };
    async_stream::stream! {
        let (mut version, mut failures) = (String::new(), 0u32);
        loop {
            let mut failure = None;
            if version.is_empty() {
                match list(&client, fields.clone()).await {
                    Ok((objects, listed_at)) => {
                        version = listed_at;
                        yield Event::Listed(objects);
                    }
                    Err(error) => failure = Some(error),
                }
            } else {
                let mut round = pin!(one_round(&client, &params, &mut version, Duration::from_secs(seconds)));
                while let Some(step) = round.next().await {
                    match step {
                        Ok(event) => {
                            failures = 0;
                            yield event;
                        }
                        Err(error) => failure = Some(error),
                    }
                }
            }
            if let Some(error) = failure {
                yield Event::Failed(error.context(format!("can't follow {}", K::PATH)));
                sleep(backoff(failures, LONGEST_RETRY)).await;
                failures = failures.saturating_add(1);
            }
        }
    }
}

/// All that there is now, and the version from which a watch can go on.
pub async fn list<K: Watched>(client: &Client, field_selector: Option<String>) -> anyhow::Result<(Vec<K>, String)> {
    let mut params = ListParams { field_selector, ..ListParams::default().limit(PAGE) };
    let mut objects = Vec::new();
    loop {
        let page = fetch::<Page<K>>(client, Request::new(K::PATH).list(&params)?, PAGE_PATIENCE).await?;
        let Page { metadata, items } = page.context("the API server answered 404")?;
        objects.extend::<Vec<K>>(items.unwrap_or_default());
        if metadata.next.is_empty() {
            anyhow::ensure!(!metadata.resource_version.is_empty(), "the list has no version");
            return Ok((objects, metadata.resource_version));
        }
        params.continue_token = Some(metadata.next);
    }
}

/// One request, which the API server ends after `length`. It advances `version`, or empties it if a list must follow.
fn one_round<'a, K: Watched>(
    client: &'a Client,
    params: &'a WatchParams,
    version: &'a mut String,
    length: Duration,
) -> impl Stream<Item = anyhow::Result<Event<K>>> + 'a {
    async_stream::try_stream! {
        let (request, began) = (Request::new(K::PATH).watch(params, version)?, Instant::now());
        let opened = timeout(PATIENCE, client.request_events::<K>(request)).await;
        let opened = opened.context("the API server is too slow")?;
        let refusal = match &opened {
            // kube passes on no header, so only a wait that the body names is known.
            Err(kube::Error::Api(status)) => {
                Some((status.code, status.details.as_ref().map_or(0, |details| details.retry_after_seconds)))
            }
            _ => None,
        };
        match refusal {
            Some((GONE, _)) => version.clear(),
            Some((BUSY, seconds)) => sleep(Duration::from_secs(seconds.into()).clamp(SHORTEST_PAUSE, PATIENCE)).await,
            _ => {}
        }
        let events = opened.map_err(describe)?;
        let mut events = pin!(events);
        while let Some(event) = timeout(length + PATIENCE, events.next()).await.context("the API server fell silent")? {
            match event.map_err(describe)? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    object.resource_version().clone_into(version);
                    yield Event::Changed(object);
                }
                WatchEvent::Deleted(object) => {
                    object.resource_version().clone_into(version);
                    yield Event::Deleted(object);
                }
                WatchEvent::Bookmark(bookmark) => *version = bookmark.metadata.resource_version,
                WatchEvent::Error(status) => {
                    // Also for a version that is too large, as after a restore of etcd.
                    version.clear();
                    Err(describe(kube::Error::Api(status)))?;
                }
            }
        }
        if began.elapsed() < length / 2 {
            Err(anyhow::anyhow!("the API server ended the watch early"))?;
        }
        yield Event::Current;
    }
}

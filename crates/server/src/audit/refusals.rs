//! Recording refusals, at a rate that no caller can raise.
//!
//! A known caller's refusal is recorded at once, and its repeats as one count when the minute is over. Those of
//! strangers, and those past the limits, are only counted.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use bonafide_runtime::grpc::Reply;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tonic::{Code, Status};

use crate::{
    Context,
    access::{Connection, Listed},
    log::{SERVER_ACTOR, Write},
    nodes::without_tokens,
};

const WINDOW: Duration = Duration::from_mins(1);
/// Different refusals in one window.
const MAX_PER_CALLER: usize = 20;
const MAX_IN_ALL: usize = 200;
const MAX_REASON_CHARACTERS: usize = 500;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub actor: Arc<str>,
    pub action: &'static str,
    pub subject: String,
    /// An object.
    pub detail: Value,
}

impl Refusal {
    fn of_status(actor: Arc<str>, action: &'static str, subject: &str, status: &Status) -> Self {
        let reason: String = without_tokens(status.message()).chars().take(MAX_REASON_CHARACTERS).collect();
        Self {
            actor,
            action,
            subject: subject.into(),
            detail: json!({ "code": format!("{:?}", status.code()), "reason": reason }),
        }
    }

    /// Adds what does not make it another refusal.
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        if let Some(detail) = self.detail.as_object_mut() {
            detail.insert(name.into(), value.into());
        }
        self
    }

    pub fn audit(self, write: &mut Write<'_>) {
        write.audit(self.action, self.subject, self.detail.to_string().into());
    }
}

/// In a response's extensions: why some items of a batch were refused.
#[derive(Clone)]
pub struct RefusedItems(pub Vec<Status>);

#[derive(Default)]
struct Window {
    /// How often each has come since it was recorded.
    repeats: HashMap<Refusal, u64>,
    by_caller: HashMap<Arc<str>, usize>,
    /// By labels from the program's own text, so there are only so many.
    counts: BTreeMap<(&'static str, &'static str), u64>,
}

#[derive(Default)]
pub struct Refusals {
    window: Mutex<Window>,
    opened: Notify,
}

/// `None` for what is a failure, or a search that found nothing, and no refusal.
fn label(method: &str, code: Code) -> Option<&'static str> {
    Some(match code {
        Code::NotFound if method.starts_with("Get") || method.starts_with("List") => return None,
        Code::PermissionDenied | Code::Unauthenticated => "denied",
        Code::InvalidArgument | Code::OutOfRange | Code::NotFound | Code::Unimplemented => "invalid",
        Code::AlreadyExists | Code::FailedPrecondition | Code::Aborted => "conflict",
        Code::ResourceExhausted => "limit",
        _ => return None,
    })
}

impl Refusals {
    fn window(&self) -> parking_lot::MutexGuard<'_, Window> {
        let window = self.window.lock();
        if window.repeats.is_empty() && window.counts.is_empty() {
            self.opened.notify_one();
        }
        window
    }

    /// For a stranger's.
    pub fn count(&self, what: &'static str, why: &'static str) {
        *self.window().counts.entry((what, why)).or_default() += 1;
    }

    pub fn count_status(&self, method: &'static str, status: &Status) {
        label(method, status.code()).into_iter().for_each(|why| self.count(method, why));
    }

    /// Gives the refusal back if it is to be recorded now. Without a store, it waits for the window's end.
    pub fn admit(&self, refusal: Refusal, has_store: bool) -> Option<Refusal> {
        let window = &mut *self.window();
        if let Some(repeats) = window.repeats.get_mut(&refusal) {
            *repeats += 1;
            return None;
        }
        if window.repeats.len() >= MAX_IN_ALL || window.by_caller.get(&refusal.actor) >= Some(&MAX_PER_CALLER) {
            *window.counts.entry((refusal.action, "past_the_limit")).or_default() += 1;
            return None;
        }
        *window.by_caller.entry(refusal.actor.clone()).or_default() += 1;
        window.repeats.insert(refusal.clone(), u64::from(!has_store));
        has_store.then_some(refusal)
    }

    /// The records that sum the window up.
    pub(super) fn close_window(&self) -> Vec<Refusal> {
        let Window { repeats, counts, .. } = std::mem::take(&mut *self.window.lock());
        let repeated = repeats.into_iter().filter(|(_, count)| *count > 0);
        let mut records: Vec<_> = repeated.map(|(refusal, count)| refusal.with("repeats", count)).collect();
        if !counts.is_empty() {
            let counts = counts.into_iter().map(|((what, why), count)| (format!("{what} {why}"), Value::from(count)));
            let detail = Value::Object(counts.collect());
            records.push(Refusal {
                actor: SERVER_ACTOR.into(),
                action: "refusals.count",
                subject: String::new(),
                detail,
            });
        }
        records
    }
}

impl Context {
    /// For a caller who has proved to be `actor`. The caller does not wait for the record.
    pub fn record_refusal(&self, actor: &str, action: &'static str, subject: &str, status: &Status, from: &str) {
        if label(subject, status.code()).is_none() {
            return;
        }
        let refusal = Refusal::of_status(actor.into(), action, subject, status);
        if let Some(refusal) = self.trail.refusals.admit(refusal, self.log.store_error().is_none()) {
            let refusal = refusal.with("from", from);
            self.log.write_later(actor, move |write| refusal.audit(write));
        }
    }

    fn record_refused_call(&self, method: &'static str, connection: &Connection, status: &Status) {
        let from = connection.to_string();
        match (connection, connection.peer()) {
            (Connection::Local { .. }, _) => self.record_refusal(&from, "call.refuse", method, status, &from),
            (_, Some(peer)) => self.record_refusal(peer.id().as_str(), "call.refuse", method, status, &from),
            (_, None) => self.trail.refusals.count_status(method, status),
        }
    }

    /// Records it if `reply` refuses the call, or items of its batch.
    pub fn watch_for_refusal(
        self: &Arc<Self>,
        listed: Option<Listed>,
        connection: &Arc<Connection>,
        reply: Reply,
    ) -> Reply {
        let (context, connection) = (self.clone(), connection.clone());
        let method = listed.map_or("unknown", |listed| listed.method);
        Box::pin(async move {
            let response = reply.await?;
            // A change that waits for approval was not refused, and has a record of its own.
            let of_call = Status::from_header_map(response.headers());
            let of_call = of_call.filter(|status| !status.metadata().contains_key(crate::approvals::HEADER));
            let of_items = response.extensions().get::<RefusedItems>().into_iter().flat_map(|items| &items.0);
            of_call.iter().chain(of_items).for_each(|status| context.record_refused_call(method, &connection, status));
            Ok(response)
        })
    }

    /// Returns those that the store did not take.
    pub(super) async fn write_refusals(&self, records: Vec<Refusal>) -> Vec<Refusal> {
        let writes = records.iter().cloned().map(|refusal| {
            self.log.write(refusal.actor.clone(), move |write| {
                refusal.audit(write);
                Ok(())
            })
        });
        let outcomes: Vec<_> = writes.collect();
        let outcomes = join_all(outcomes).await;
        records.into_iter().zip(outcomes).filter_map(|(record, outcome)| outcome.is_err().then_some(record)).collect()
    }

    pub async fn keep_counting_refusals(self: Arc<Self>) {
        loop {
            self.trail.refusals.opened.notified().await;
            tokio::time::sleep(WINDOW).await;
            let mut left = self.write_refusals(self.trail.refusals.close_window()).await;
            while !left.is_empty() {
                tokio::time::sleep(WINDOW).await;
                left = self.write_refusals(left).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_is_recorded_or_counted_and_no_flood_makes_more_records() {
        let refusals = Refusals::default();
        let admits = |caller: usize, reason: usize| {
            let status = Status::permission_denied(reason.to_string());
            refusals.admit(Refusal::of_status(caller.to_string().into(), "call.refuse", "X", &status), true).is_some()
        };
        assert_eq!((0..1000).filter(|_| admits(0, 0)).count(), 1);
        assert_eq!((1..=1000).filter(|reason| admits(0, *reason)).count(), MAX_PER_CALLER - 1);
        assert_eq!((1..=1000).filter(|caller| admits(*caller, 0)).count(), MAX_IN_ALL - MAX_PER_CALLER);
        let [repeated, counted] = refusals.close_window().try_into().unwrap();
        assert_eq!(repeated.detail["repeats"], 999);
        assert_eq!(counted.detail, json!({ "call.refuse past_the_limit": 2001 - MAX_IN_ALL }));
        assert!(admits(0, 0) && refusals.close_window().is_empty());
    }
}

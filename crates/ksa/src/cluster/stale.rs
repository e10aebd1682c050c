//! The API server's count of tokens that were used after their nominal lifetime.

use std::time::Duration;

use anyhow::Context;
use bonafide_kubernetes::{Client, PATIENCE, describe};
use bonafide_tls::clock;
use tokio::time::{Instant, timeout};

const COUNTER: &str = "serviceaccount_stale_tokens_total";
const STARTED: &str = "process_start_time_seconds";
/// The page of metrics is megabytes long.
const LONGEST_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct StaleUses {
    /// The count, and when the process that counts was started.
    last: Option<[String; 2]>,
    read_at: Option<Instant>,
    pub quiet_from: i64,
    pub quiet_to: i64,
    pub error: String,
}

impl StaleUses {
    /// Reads the count a few times in each quiet period.
    pub async fn watch(&mut self, client: &Client, quiet_seconds: u32) {
        let interval = (Duration::from_secs(quiet_seconds.into()) / 4).min(LONGEST_INTERVAL);
        if self.read_at.is_some_and(|at| at.elapsed() < interval) {
            return;
        }
        self.read_at = Some(Instant::now());
        let asked = clock::now().unix();
        let read = async {
            let request = http::Request::get("/metrics").body(Vec::new())?;
            let page = timeout(PATIENCE, client.request_text(request)).await.context("the API server is too slow")?;
            self.note(&page.map_err(describe)?, asked, clock::now().unix())
        };
        self.error = read.await.err().map(|error| format!("{error:#}")).unwrap_or_default();
    }

    pub(crate) fn note(&mut self, page: &str, asked: i64, answered: i64) -> anyhow::Result<()> {
        let value = |name: &str| {
            let found = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            found.map(String::from).with_context(|| format!("the API server's metrics lack {name}"))
        };
        // A restart forgets the count, so what happened before it is unknown.
        let sample = Some([value(COUNTER)?, value(STARTED)?]);
        if self.last != sample {
            (self.last, self.quiet_from) = (sample, answered);
        }
        self.quiet_to = asked;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_use_or_a_restart_begins_the_quiet_anew() {
        let mut uses = StaleUses::default();
        let mut quiet = |count: u32, started: u32, at: i64| {
            uses.note(&format!("# TYPE {COUNTER} counter\n{COUNTER} {count}\n{STARTED} {started}\n"), at, at).unwrap();
            uses.quiet_to - uses.quiet_from
        };
        let seen = [quiet(3, 1, 100), quiet(3, 1, 160), quiet(4, 1, 220), quiet(4, 1, 280), quiet(4, 2, 340)];
        assert_eq!(seen, [0, 60, 0, 60, 0]);
        assert!(uses.note("other 1\n", 400, 400).is_err() && uses.quiet_to == 340);
    }
}

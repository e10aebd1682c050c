//! How many tokens one caller gets in a minute. Each is a record in the audit trail.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use bonafide_core::SpiffeId;
use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_mins(1);

/// The window's beginning, and each caller's tokens since.
#[derive(Default)]
pub struct Rates(Mutex<(Option<Instant>, HashMap<SpiffeId, u32>)>);

impl Rates {
    pub fn take(&self, id: &SpiffeId, limit: u32, now: Instant) -> bool {
        let mut window = self.0.lock();
        if window.0.is_none_or(|began| now.duration_since(began) >= WINDOW) {
            *window = (Some(now), HashMap::new());
        }
        let taken = window.1.entry(id.clone()).or_default();
        *taken = taken.saturating_add(1);
        *taken <= limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_caller_has_its_own_share_of_each_minute() {
        let (rates, start) = (Rates::default(), Instant::now());
        let [one, other] = ["spiffe://a.test/1", "spiffe://a.test/2"].map(|id| id.parse::<SpiffeId>().unwrap());
        assert_eq!([&one, &one, &one, &other].map(|id| rates.take(id, 2, start)), [true, true, false, true]);
        assert!(rates.take(&one, 2, start + WINDOW));
    }
}

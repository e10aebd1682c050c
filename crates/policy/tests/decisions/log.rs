//! A log that can't keep up.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bonafide_policy::{Decision, DecisionLog, Denial};

use crate::kit::*;

/// An allowed high-risk call, an allowed low-risk one, and a denied one.
pub fn decisions() -> [Arc<Decision>; 3] {
    let receiver = Receiver::new(PERMIT_ALL);
    let peer = receiver.peer(FOREIGN, &[]);
    ["Read", "List", "Delete"].map(|action| receiver.rules.decide(&peer, call(action), START))
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(45), "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn count_of(sink: &Sink, action: &str) -> usize {
    str::from_utf8(&sink.written.lock()).unwrap().matches(&format!(r#""action":"{action}""#)).count()
}

#[test]
fn a_stalled_sink_drops_low_risk_records_then_denies_high_risk_calls_and_recovers() {
    let ([high, low, denied], sink) = (decisions(), Sink::default());
    let (log, stall) = (DecisionLog::new(sink.clone()).unwrap(), sink.gate.lock());

    let low_kept = (0..100_000).take_while(|_| log.enforce(&low, START).is_ok() && log.counts().dropped == 0).count();
    assert_eq!(log.enforce(&denied, START).unwrap_err().label(), "not_granted");
    assert_eq!(log.counts().dropped, 2);
    // The flood has left room for the calls that must be recorded.
    let high_kept = (0..100_000).take_while(|_| log.enforce(&high, START).is_ok()).count();
    assert!([low_kept, high_kept].iter().all(|kept| (10_000..100_000).contains(kept)), "{low_kept}, {high_kept}");
    assert_eq!(log.enforce(&high, START).unwrap_err(), Denial::NotRecorded);
    assert!(log.enforce(&low, START).is_ok());
    let counts = log.counts();
    assert_eq!((counts.allowed, counts.dropped), ((low_kept + high_kept + 2) as u64, 3));
    assert_eq!(counts.denied, [("not_granted", 1), ("not_recorded", 2)].into());

    drop(stall);
    wait_until("high-risk calls go ahead again", || log.enforce(&high, START).is_ok());
    wait_until("each allowed high-risk call is on record", || count_of(&sink, "Read") == high_kept + 1);
    assert_eq!(count_of(&sink, "List"), low_kept);
}

#[test]
fn a_failing_sink_denies_high_risk_calls_at_once_and_loses_no_line() {
    let ([high, low, _], sink) = (decisions(), Sink::default());
    // In the middle of the first line.
    *sink.full_at.lock() = Some(50);
    let log = DecisionLog::new(sink.clone()).unwrap();
    log.enforce(&high, START).unwrap();
    wait_until("the failure is noticed", || log.is_failing());
    assert_eq!(log.enforce(&high, START).unwrap_err(), Denial::NotRecorded);
    log.enforce(&low, START).unwrap();

    *sink.full_at.lock() = None;
    wait_until("the log recovers unaided", || !log.is_failing());
    log.enforce(&high, START).unwrap();
    drop(log);
    let actions: Vec<_> = sink.records().iter().map(|record| record["action"].clone()).collect();
    assert_eq!(actions, ["Read", "List", "Read"]);
}

#[test]
fn a_sink_that_hangs_does_not_hang_the_exit() {
    let ([high, ..], sink) = (decisions(), Sink::default());
    let (log, _stall) = (DecisionLog::new(sink.clone()).unwrap(), sink.gate.lock());
    log.enforce(&high, START).unwrap();
    drop(log);
    assert!(sink.records().is_empty());
}

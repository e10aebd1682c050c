//! The decision log and its sink: a new file, refused lines, interrupted writes, and what is counted.

use std::io::{self, ErrorKind, Write};

use bonafide_policy::{DecisionLog, Denial, Lost, NextSink};

use crate::{
    kit::*,
    log::{decisions, wait_until},
};

/// Answers its first write with an error.
struct Stumbling(Option<fn(&[u8]) -> io::Error>, Sink);

impl Write for Stumbling {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.take().map_or_else(|| self.1.write(bytes), |error| Err(error(bytes)))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn lines_go_to_the_latest_sink_each_with_its_own_time() {
    let ([high, ..], next, old, new) = (decisions(), NextSink::default(), Sink::default(), Sink::default());
    next.set(old.clone());
    let log = DecisionLog::following(next.clone()).unwrap();
    log.enforce(&high, START).unwrap();
    wait_until("the first line is written", || old.records().len() == 1);
    next.set(new.clone());
    for seconds in [1, 1, 2] {
        log.enforce(&high, after(seconds)).unwrap();
    }
    drop(log);
    let times: Vec<_> = new.records().iter().map(|record| record["time"].clone()).collect();
    assert_eq!(times, ["2027-01-15T08:00:01.000Z", "2027-01-15T08:00:01.000Z", "2027-01-15T08:00:02.000Z"]);
    assert_eq!(old.records().len(), 1);
}

#[test]
fn an_interrupted_write_is_repeated_at_once() {
    let ([high, ..], sink) = (decisions(), Sink::default());
    let log = DecisionLog::new(Stumbling(Some(|_| ErrorKind::Interrupted.into()), sink.clone())).unwrap();
    log.enforce(&high, START).unwrap();
    drop(log);
    assert_eq!(sink.records().len(), 1);
}

#[test]
fn a_line_that_is_refused_for_good_is_counted_and_not_offered_again() {
    let ([high, low, _], sink) = (decisions(), Sink::default());
    let refuse = |bytes: &[u8]| io::Error::other(Lost { bytes: bytes.len(), records: 1, reason: "too old".into() });
    let log = DecisionLog::new(Stumbling(Some(refuse), sink.clone())).unwrap();
    log.enforce(&low, START).unwrap();
    wait_until("the loss is counted, and the log recovers", || log.counts().dropped == 1 && !log.is_failing());
    log.enforce(&high, START).unwrap();
    drop(log);
    assert!(sink.records().iter().map(|record| &record["action"]).eq(["Read"]));
}

#[test]
fn a_log_without_a_sink_denies_high_risk_calls_and_counts_each_outcome() {
    let ([high, low, denied], log) = (decisions(), DecisionLog::following(NextSink::default()).unwrap());
    log.enforce(&low, START).unwrap();
    wait_until("the failure is noticed", || log.is_failing());
    assert_eq!(log.enforce(&high, START).unwrap_err(), Denial::NotRecorded);
    assert!(log.enforce(&denied, START).is_err() && log.enforce(&denied, START).is_err());
    let expected = [("deny", "not_granted", 2), ("deny", "not_recorded", 1), ("allow", "permitted", 1)];
    assert_eq!(log.counts().by_outcome().collect::<Vec<_>>(), expected);
}

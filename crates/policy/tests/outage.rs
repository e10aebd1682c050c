//! What an outage of the decision log's sink costs, and what the operator is told. It is a program of its own, since it
//! listens to all of its process's messages.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use bonafide_core::{Now, Trust, Uptime};
use bonafide_policy::{Call, DecisionLog, Denial, Rules};
use parking_lot::Mutex;
use tracing::{Event, Level, Metadata, span};

static TOLD: Mutex<Vec<Level>> = Mutex::new(Vec::new());
static FLUSHES: AtomicUsize = AtomicUsize::new(0);

struct Operator;

impl tracing::Subscriber for Operator {
    fn event(&self, event: &Event<'_>) {
        TOLD.lock().push(*event.metadata().level());
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Its first three flushes fail.
struct Disk;

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if FLUSHES.fetch_add(1, SeqCst) < 3 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

#[test]
fn an_outage_is_told_once_retried_at_intervals_and_followed_by_rest() {
    tracing::subscriber::set_global_default(Operator).unwrap();
    let trust = Arc::new(Trust::of_bundle("a.test".parse().unwrap(), Arc::default()));
    let decision = Rules { trust, policies: Arc::default() }.deny(None, Call::default(), Denial::NoCredential);
    let (log, start) = (DecisionLog::new(Disk).unwrap(), Instant::now());
    log.enforce(&decision, Now { unix_millis: 0, uptime: Uptime::default() }).unwrap_err();
    while FLUSHES.load(SeqCst) < 4 {
        assert!(start.elapsed() < Duration::from_secs(45), "the log never recovered");
        sleep(Duration::from_millis(2));
    }
    assert!(start.elapsed() >= Duration::from_millis(300), "each retry waits a tenth of a second");
    sleep(Duration::from_millis(100));
    assert_eq!(FLUSHES.load(SeqCst), 4, "an idle log leaves its sink alone");
    drop(log);
    assert_eq!(*TOLD.lock(), [Level::ERROR, Level::INFO]);
}

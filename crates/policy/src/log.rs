//! The decision log: one JSON line for each call, written by a thread of its own so that no call waits for a disk.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, UNIX_EPOCH},
};

use bonafide_core::Now;
use parking_lot::{Condvar, Mutex};

use crate::{Allowed, Decision, Denial, Risk};

/// How much may wait to be written. Past it, high-risk calls are denied.
const CAPACITY: usize = 8 << 20;
/// Denials and low-risk calls get only this much of it, so that a flood of them can't shut out high-risk calls.
const LOW_PRIORITY_CAPACITY: usize = CAPACITY / 2;
/// Lines gather for this long, so that a busy receiver makes few writes.
const GATHER: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counts {
    pub allowed: u64,
    /// By [`Denial::label`].
    pub denied: BTreeMap<&'static str, u64>,
    /// Records of denials and low-risk calls for which there was no room, and any that a collector refused for good.
    pub dropped: u64,
}

impl Counts {
    /// Each outcome and reason, as metrics name them, with its count.
    pub fn by_outcome(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        let denied = self.denied.iter().map(|(reason, count)| ("deny", *reason, *count));
        denied.chain([("allow", "permitted", self.allowed)])
    }
}

/// Leaves the next sink for a log's writer to take, so that rotating a file never waits for a write.
#[derive(Clone, Default)]
pub struct NextSink(Arc<Mutex<Option<Box<dyn Write + Send>>>>);

impl NextSink {
    pub fn set(&self, sink: impl Write + Send + 'static) {
        *self.0.lock() = Some(Box::new(sink));
    }

    fn take(&self) -> Option<Box<dyn Write + Send>> {
        self.0.lock().take()
    }
}

/// In a sink's error: the first lines were refused for good, and must not be offered again.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Lost {
    pub bytes: usize,
    pub records: u64,
    pub reason: String,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    /// The size of what the writer has taken and not yet written.
    in_flight: usize,
    failing: bool,
    closed: bool,
    counts: Counts,
    /// The start of a line, for the millisecond that it was last made for.
    prefix: (i64, String),
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    wake: Condvar,
}

/// Dropping it writes what is left.
pub struct DecisionLog {
    shared: Arc<Shared>,
    writer: Option<JoinHandle<()>>,
}

impl DecisionLog {
    pub fn new(sink: impl Write + Send + 'static) -> io::Result<Self> {
        let next = NextSink::default();
        next.set(sink);
        Self::following(next)
    }

    /// Writes to the latest sink that `next` was given.
    pub fn following(next: NextSink) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        let for_writer = shared.clone();
        let writer =
            std::thread::Builder::new().name("decision-log".into()).spawn(move || write_forever(&for_writer, &next))?;
        Ok(Self { shared, writer: Some(writer) })
    }

    /// Records the decision for one call, and says whether that call goes ahead.
    pub fn enforce(&self, decision: &Arc<Decision>, now: Now) -> Result<Allowed, Denial> {
        let must_be_recorded = decision.outcome.is_ok() && decision.risk == Risk::High;
        let mut queue = self.shared.queue.lock();
        let waiting = queue.lines.len() + queue.in_flight;
        let has_room =
            if must_be_recorded { waiting < CAPACITY && !queue.failing } else { waiting < LOW_PRIORITY_CAPACITY };
        if has_room {
            if queue.lines.is_empty() {
                self.shared.wake.notify_one();
            }
            queue.push(&decision.record, now);
        } else {
            queue.counts.dropped += u64::from(!must_be_recorded);
        }
        let outcome = match &decision.outcome {
            Ok(_) if must_be_recorded && !has_room => Err(Denial::NotRecorded),
            Ok((peer, _)) => Ok(Allowed { peer: peer.clone(), decision: decision.clone() }),
            Err(denial) => Err(denial.clone()),
        };
        match &outcome {
            Ok(_) => queue.counts.allowed += 1,
            Err(denial) => *queue.counts.denied.entry(denial.label()).or_default() += 1,
        }
        drop(queue);
        decision.tallies.iter().for_each(|tally| tally.count(outcome.as_ref().err(), now.uptime));
        outcome
    }

    pub fn counts(&self) -> Counts {
        self.shared.queue.lock().counts.clone()
    }

    /// Whether the last write failed, so that high-risk calls are being denied.
    pub fn is_failing(&self) -> bool {
        self.shared.queue.lock().failing
    }
}

impl Queue {
    fn push(&mut self, record: &str, now: Now) {
        const END_OF_9999: i64 = 253_402_300_799_999;
        if self.prefix.0 != now.unix_millis || self.prefix.1.is_empty() {
            let time = UNIX_EPOCH + Duration::from_millis(now.unix_millis.clamp(0, END_OF_9999).unsigned_abs());
            self.prefix = (now.unix_millis, format!("{{\"time\":\"{}\",", humantime::format_rfc3339_millis(time)));
        }
        self.lines.extend_from_slice(self.prefix.1.as_bytes());
        self.lines.extend_from_slice(record.strip_prefix('{').unwrap_or(record).as_bytes());
        self.lines.push(b'\n');
    }
}

fn write_forever(shared: &Shared, next: &NextSink) {
    let (mut batch, mut sink) = (Vec::new(), None);
    loop {
        let mut queue = shared.queue.lock();
        shared.wake.wait_while(&mut queue, |queue| {
            queue.lines.is_empty() && batch.is_empty() && !queue.failing && !queue.closed
        });
        let pause = if queue.failing { RETRY } else { GATHER };
        shared.wake.wait_while_for(&mut queue, |queue| !queue.closed, pause);
        // What a failed write left goes first, so that no line is lost or torn.
        if batch.is_empty() {
            std::mem::swap(&mut batch, &mut queue.lines);
        } else {
            batch.append(&mut queue.lines);
        }
        queue.in_flight = batch.len();
        let (is_last, was_failing) = (queue.closed, queue.failing);
        drop(queue);

        sink = next.take().or(sink);
        let written = match &mut sink {
            Some(sink) => write_some(sink, &mut batch),
            None => Err(io::ErrorKind::NotFound.into()),
        };
        match &written {
            Ok(()) if was_failing => tracing::info!("the decision log can be written again"),
            Err(error) if !was_failing => {
                tracing::error!(%error, "can't write the decision log, so high-risk calls are denied")
            }
            _ => {}
        }
        let lost = written.as_ref().err().and_then(|error| error.get_ref()?.downcast_ref::<Lost>());
        batch.drain(..lost.map_or(0, |lost| lost.bytes));
        let mut queue = shared.queue.lock();
        queue.counts.dropped += lost.map_or(0, |lost| lost.records);
        (queue.in_flight, queue.failing) = (batch.len(), written.is_err());
        if is_last {
            queue.closed = false;
            shared.wake.notify_all();
            return;
        }
    }
}

/// Like `write_all`, but it leaves in `batch` what was not written.
fn write_some(sink: &mut impl Write, batch: &mut Vec<u8>) -> io::Result<()> {
    while !batch.is_empty() {
        match sink.write(batch) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => _ = batch.drain(..count),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    sink.flush()
}

impl Drop for DecisionLog {
    fn drop(&mut self) {
        let mut queue = self.shared.queue.lock();
        queue.closed = true;
        self.shared.wake.notify_all();
        // A sink that hangs must not hang the exit too.
        let timed_out =
            self.shared.wake.wait_while_for(&mut queue, |queue| queue.closed, Duration::from_secs(2)).timed_out();
        drop(queue);
        self.writer.take().filter(|_| !timed_out).map(JoinHandle::join);
    }
}

//! One worker's connections to one upstream. Only that worker and the sweeper take its locks.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bonafide_workload::receiver::is_grpc;
use http::{Request, Response, Version};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{
    task::AbortHandle,
    time::{Instant, Sleep, sleep, timeout},
};

use crate::{
    body::{SentAt, Upload},
    config::{Protocol, Timeouts},
    dial::{Dialer, Retired},
    failure::Failure,
    limits::{HEADER_LIST_BYTES, MAX_HEAD_BYTES, STREAM_WINDOW_BYTES},
};

const MAX_IDLE: usize = 1024;
/// New connections that one request may try, beyond those that were pooled.
const MAX_DIALS: usize = 2;
/// Room for many stalled streams, which would otherwise hold up other callers' on the same connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

struct Exclusive {
    sender: http1::SendRequest<Upload>,
    retired: Retired,
    task: AbortHandle,
    /// It stays registered from one request to the next: moving it later takes no lock.
    timer: Pin<Box<Sleep>>,
    idle_since: Instant,
}

struct Shared {
    sender: http2::SendRequest<Upload>,
    /// Each running stream holds it.
    retired: Arc<Retired>,
    /// As many as the upstream allows.
    max_streams: Arc<AtomicUsize>,
    last_used: Instant,
}

/// One call's hold on a connection. Dropping it abandons the call, which ends an HTTP/1.1 connection.
pub struct Lease(Held);

enum Held {
    Exclusive(Option<Exclusive>, Arc<Pool>),
    Stream(http2::SendRequest<Upload>, Arc<Retired>),
}

impl Drop for Lease {
    fn drop(&mut self) {
        // hyper would first flush the request, which an upstream that is stuck in its answer never reads.
        if let Held::Exclusive(Some(connection), _) = &self.0 {
            connection.task.abort();
        }
    }
}

type Sent = Result<Response<Incoming>, TrySendError<Request<Upload>>>;

pub struct Pool {
    pub dialer: Dialer,
    pub timeouts: Timeouts,
    idle: Mutex<Vec<Exclusive>>,
    shared: Mutex<Vec<Shared>>,
    /// So that a burst of calls opens one HTTP/2 connection, not one each.
    dialing: tokio::sync::Mutex<()>,
}

impl Pool {
    pub fn new(dialer: Dialer, timeouts: Timeouts) -> Arc<Self> {
        let (idle, shared, dialing) = Default::default();
        let pool = Arc::new(Self { dialer, timeouts, idle, shared, dialing });
        tokio::spawn(sweep(Arc::downgrade(&pool), timeouts.pool.0));
        pool
    }

    /// Sends a request in its own HTTP version. It tries again only if no byte of it was written.
    pub async fn send(self: &Arc<Self>, mut request: Request<Upload>) -> Result<(Response<Incoming>, Lease), Failure> {
        let is_http2 = request.version() == Version::HTTP_2;
        let patience = (!is_grpc(request.headers())).then_some(self.timeouts.response.0);
        let sent_at = request.body().sent_at.clone();
        let mut dials = 0;
        loop {
            let pooled = if is_http2 { self.stream() } else { self.take_idle() };
            let mut lease = if let Some(lease) = pooled {
                lease
            } else {
                dials += 1;
                // Boxed, so that the future of every request does not carry a TLS handshake.
                Box::pin(self.in_connect_time(self.dial(is_http2))).await?
            };
            let sent = match &mut lease.0 {
                Held::Exclusive(Some(Exclusive { sender, timer, .. }), _) => {
                    let answer = sender.try_send_request(request);
                    match patience {
                        Some(patience) => in_time(answer, timer.as_mut(), patience, sent_at.as_ref()).await,
                        None => Ok(answer.await),
                    }
                }
                Held::Exclusive(None, _) => return Err(Failure::Broken("the connection is gone".into())),
                Held::Stream(sender, retired) => {
                    let answer = sender.try_send_request(request);
                    let sent = match patience {
                        Some(patience) => in_time(answer, pin!(sleep(patience)), patience, sent_at.as_ref()).await,
                        None => Ok(answer.await),
                    };
                    // The connection may be what has died.
                    sent.inspect_err(|_| retired.set())
                }
            };
            let mut error = match sent? {
                Ok(response) => return Ok((response, lease)),
                Err(error) => error,
            };
            let Some(unsent) = error.take_message().filter(|_| dials < MAX_DIALS) else {
                return Err(Failure::broken(error.into_error()));
            };
            lease.retire();
            request = unsent;
        }
    }

    pub async fn in_connect_time<T>(&self, dial: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        timeout(self.timeouts.connect.0, dial).await.map_err(|_| Failure::Unreachable("timed out".into()))?
    }

    /// The one that was used last. One that is not ready is still finishing its previous call, or has closed.
    fn take_idle(self: &Arc<Self>) -> Option<Lease> {
        let mut idle = self.idle.lock();
        let is_gone = |one: &Exclusive| one.retired.is_set() || one.sender.is_closed();
        while idle.pop_if(|one| is_gone(one)).is_some() {}
        let found = idle.iter().rposition(|one| one.sender.is_ready() && !one.retired.is_set())?;
        Some(Lease(Held::Exclusive(Some(idle.remove(found)), self.clone())))
    }

    fn stream(&self) -> Option<Lease> {
        let mut shared = self.shared.lock();
        shared.retain(|one| !one.retired.is_set() && !one.sender.is_closed());
        let has_room = |one: &Shared| Arc::strong_count(&one.retired) <= one.max_streams.load(Relaxed);
        let found = shared.iter_mut().find(|one| has_room(one))?;
        found.last_used = Instant::now();
        Some(Lease(Held::Stream(found.sender.clone(), found.retired.clone())))
    }

    async fn dial(self: &Arc<Self>, is_http2: bool) -> Result<Lease, Failure> {
        if !is_http2 {
            let (io, retired) = self.dialer.dial(Protocol::Http).await?;
            let handshake = http1::Builder::new().max_header_size(MAX_HEAD_BYTES as usize).handshake(TokioIo::new(io));
            let (sender, connection) = handshake.await.map_err(Failure::broken)?;
            let task = tokio::spawn(connection.with_upgrades()).abort_handle();
            let timer = Box::pin(sleep(self.timeouts.response.0));
            let connection = Exclusive { sender, retired, task, timer, idle_since: Instant::now() };
            return Ok(Lease(Held::Exclusive(Some(connection), self.clone())));
        }
        let _turn = self.dialing.lock().await;
        if let Some(lease) = self.stream() {
            return Ok(lease);
        }
        let (io, retired) = self.dialer.dial(Protocol::Http2).await?;
        let handshake = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_header_list_size(HEADER_LIST_BYTES)
            .handshake(TokioIo::new(io));
        let (sender, mut connection) = handshake.await.map_err(Failure::broken)?;
        let max_streams = Arc::new(AtomicUsize::new(connection.current_max_send_streams().max(1)));
        let allowed = max_streams.clone();
        tokio::spawn(poll_fn(move |context| {
            allowed.store(connection.current_max_send_streams().max(1), Relaxed);
            Pin::new(&mut connection).poll(context)
        }));
        let (retired, last_used) = (Arc::new(retired), Instant::now());
        self.shared.lock().push(Shared { sender: sender.clone(), retired: retired.clone(), max_streams, last_used });
        Ok(Lease(Held::Stream(sender, retired)))
    }
}

impl Lease {
    /// Frees its connection for the next call, after a complete response.
    pub fn release(&mut self) {
        if let Held::Exclusive(connection, pool) = &mut self.0
            && let Some(connection) = connection.take()
        {
            let mut idle = pool.idle.lock();
            if idle.len() < MAX_IDLE {
                idle.push(Exclusive { idle_since: Instant::now(), ..connection });
            }
        }
    }

    /// Keeps its connection from any further call.
    pub fn retire(mut self) {
        match &mut self.0 {
            Held::Exclusive(connection, _) => *connection = None,
            Held::Stream(_, retired) => retired.set(),
        }
    }
}

/// Waits until `patience` after the request's end, however long its body takes.
async fn in_time(
    answer: impl Future<Output = Sent>,
    mut timer: Pin<&mut Sleep>,
    patience: Duration,
    sent_at: Option<&SentAt>,
) -> Result<Sent, Failure> {
    let mut answer = pin!(answer);
    let mut deadline = Instant::now() + patience;
    loop {
        timer.as_mut().reset(deadline);
        tokio::select! {
            biased;
            sent = &mut answer => return Ok(sent),
            () = &mut timer => {}
        }
        let now = Instant::now();
        let later = sent_at.map(|sent_at| *sent_at.get().unwrap_or(&now) + patience).filter(|later| *later > now);
        deadline = later.ok_or(Failure::TimedOut)?;
    }
}

/// Drops connections that are unused, for as long as the pool lasts. Running calls keep theirs.
async fn sweep(pool: Weak<Pool>, unused_for: Duration) {
    loop {
        sleep(unused_for / 4).await;
        let Some(pool) = pool.upgrade() else { return };
        let is_recent = |since: Instant| since.elapsed() < unused_for * 3 / 4;
        pool.idle.lock().retain(|one| is_recent(one.idle_since) && !one.retired.is_set() && !one.sender.is_closed());
        let is_in_use = |one: &Shared| is_recent(one.last_used) || Arc::strong_count(&one.retired) > 1;
        pool.shared.lock().retain(|one| is_in_use(one) && !one.retired.is_set());
    }
}

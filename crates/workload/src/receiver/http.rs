//! Serving HTTP on one connection.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use http::{Request, Response};
use http_body::Body;
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::{Service, service_fn},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Connection, Session};
use crate::{
    BoxError,
    cut::{Lease, Waiter},
};

const MAX_HEAD_BYTES: u32 = 64 << 10;

/// How HTTP is served. Start from the default and change its fields; hyper's builders hold its limits and buffer sizes.
///
/// The [`Gate`](super::Gate) keeps both time-outs, to the second, so that a request costs no timer.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Http {
    /// For HTTP/1.1.
    pub http1: http1::Builder,
    /// For HTTP/2.
    pub http2: http2::Builder<TokioExecutor>,
    /// From the handshake to the end of the first request's head or, for a caller without a certificate, to its first
    /// admitted call. 10 seconds by default.
    pub first_request_timeout: Duration,
    /// How long a connection may have no [`Pass`](super::Pass) and be sent nothing. It also bounds each later request's
    /// head, however that trickles in. 75 seconds by default.
    pub idle_timeout: Duration,
}

impl Default for Http {
    fn default() -> Self {
        let (mut http1, mut http2) = (http1::Builder::new(), http2::Builder::new(TokioExecutor::new()));
        http1.timer(TokioTimer::new()).header_read_timeout(None).max_header_size(MAX_HEAD_BYTES as usize);
        // `h2` refuses a head of exactly the size that it is given.
        http2.timer(TokioTimer::new()).max_header_list_size(MAX_HEAD_BYTES + 1);
        Self { http1, http2, first_request_timeout: Duration::from_secs(10), idle_timeout: Duration::from_secs(75) }
    }
}

impl Http {
    /// Serves HTTP/2 if ALPN chose it, and otherwise HTTP/1.1, until the connection ends, is upgraded or is cut.
    ///
    /// `service` must [admit](Session::admit) each request itself. When the session drains or `shutdown` resolves, the
    /// connection takes no more requests and closes after the running ones. Drop this future to stop waiting for them.
    pub async fn serve<I, S, B>(
        &self,
        connection: Connection<I>,
        service: S,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), BoxError>
    where
        I: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send + 'static>,
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let session = &connection.session().clone();
        session.limit_waiting(self.first_request_timeout, self.idle_timeout, connection.is_http2());
        let is_certified = session.peer().is_some();
        let service = service_fn(move |request| {
            if is_certified {
                session.0.has_had_request.store(true, Relaxed);
            }
            service.call(request)
        });
        // Boxed, so that a connection holds the state of its own protocol only.
        if connection.is_http2() {
            let serving = Box::pin(self.http2.serve_connection(TokioIo::new(connection), service));
            drive(serving, |serving| serving.graceful_shutdown(), session, shutdown).await
        } else {
            let serving = Box::pin(self.http1.serve_connection(TokioIo::new(connection), service).with_upgrades());
            drive(serving, |serving| serving.graceful_shutdown(), session, shutdown).await
        }
    }
}

async fn drive<C: Future<Output = hyper::Result<()>>>(
    mut serving: Pin<Box<C>>,
    close: impl FnOnce(Pin<&mut C>),
    session: &Session,
    shutdown: impl Future<Output = ()>,
) -> Result<(), BoxError> {
    let (mut draining, mut shutdown, mut close) = (pin!(session.draining()), pin!(shutdown), Some(close));
    let serve = pin!(poll_fn(|context| {
        if let Some(close) =
            close.take_if(|_| draining.as_mut().poll(context).is_ready() || shutdown.as_mut().poll(context).is_ready())
        {
            close(serving.as_mut());
        }
        serving.as_mut().poll(context)
    }));
    Ok(Waiter::new(session.signal()).run(serve).await??)
}

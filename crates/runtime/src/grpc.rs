//! Serving gRPC on one connection. Each role routes calls itself, so that it can authorize them first.

use std::{convert::Infallible, pin::Pin, time::Duration};

use bonafide_proto::gather::Gathered;
use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::{Status, body::Body};

pub type Request = http::Request<Incoming>;
/// The future that tonic's generated services return.
pub type Reply = Pin<Box<dyn Future<Output = Result<http::Response<Body>, Infallible>> + Send>>;

/// The largest request message.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
const MAX_HEAD_BYTES: u32 = 16 << 10;
/// How long calls may go on after a connection was asked to close.
pub const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub concurrent_calls: u32,
    /// How long a peer may be silent before it is pinged, and then before it is dropped.
    pub keep_alive: Option<Duration>,
}

/// Serves until the peer leaves, or until `close` resolves and the calls in flight have had their [`GRACE`].
pub fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    limits: Limits,
    route: impl Fn(Request) -> Reply,
    close: impl Future<Output = ()>,
) -> impl Future<Output = ()> {
    serve_gathered(Gathered::new(stream), limits, route, close)
}

/// The same on a stream that has a [`Gathered`] inside, such as a [`Sending`](crate::refusals::Sending).
pub async fn serve_gathered(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    limits: Limits,
    route: impl Fn(Request) -> Reply,
    close: impl Future<Output = ()>,
) {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.max_concurrent_streams(limits.concurrent_calls).auto_date_header(false);
    // `h2` refuses a head of exactly the size that it is given.
    builder.max_header_list_size(MAX_HEAD_BYTES + 1);
    if let Some(interval) = limits.keep_alive {
        builder.timer(TokioTimer::new()).keep_alive_interval(interval).keep_alive_timeout(interval);
    }
    let stream = TokioIo::new(stream);
    let mut connection = std::pin::pin!(builder.serve_connection(stream, service_fn(route)));
    let ended = tokio::select! {
        biased;
        ended = connection.as_mut() => ended,
        () = close => {
            connection.as_mut().graceful_shutdown();
            Box::pin(tokio::time::timeout(GRACE, connection)).await.unwrap_or(Ok(()))
        }
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a connection failed");
    }
}

/// Hands a call to a generated service.
pub fn call<S, B>(service: &S, request: http::Request<B>) -> Reply
where
    S: tower_service::Service<http::Request<B>, Future = Reply> + Clone,
{
    // Generated services are always ready.
    service.clone().call(request)
}

/// Takes a place for a request that is larger than `free_bytes`, so that half-sent ones can't fill the memory. It goes
/// by the lengths that messages announce, since tonic sets that much aside at once.
pub fn metered<P: Send + 'static>(
    body: Body,
    free_bytes: usize,
    most_bytes: Option<usize>,
    take_place: impl Fn() -> Result<P, Status> + Send + 'static,
) -> Body {
    let (mut announced, mut place) = (Announced::default(), None);
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let frame = frame?;
        announced.follow(frame.data_ref().map_or(&[][..], |data: &Bytes| &data[..]));
        if let Some(most) = most_bytes.filter(|most| announced.total > *most) {
            return Err(Status::out_of_range(format!("this call may send at most {} KiB", most >> 10)));
        }
        if announced.total > free_bytes && place.is_none() {
            place = Some(take_place()?);
        }
        Ok::<_, Status>(frame)
    })))
}

/// Tells `admit` the longest message that the body has announced so far, before tonic sets that much aside. A stream
/// keeps that buffer until it ends.
pub fn watch_largest_message(body: Body, admit: impl Fn(usize) -> Result<(), Status> + Send + 'static) -> Body {
    let mut announced = Announced::default();
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        let frame = frame?;
        announced.follow(frame.data_ref().map_or(&[][..], |data: &Bytes| &data[..]));
        admit(announced.largest).map(|()| frame)
    })))
}

/// The size that a body will have once the message that it has begun is whole.
#[derive(Default)]
struct Announced {
    total: usize,
    largest: usize,
    prefix_read: usize,
    /// The prefix's last four bytes.
    length: u32,
    unread: usize,
}

impl Announced {
    const PREFIX_BYTES: usize = 5;

    fn follow(&mut self, mut bytes: &[u8]) {
        loop {
            let passed = self.unread.min(bytes.len());
            self.unread -= passed;
            let Some((next, rest)) = bytes[passed..].split_first() else { return };
            bytes = rest;
            self.length = (self.length << 8) | u32::from(*next);
            self.prefix_read = (self.prefix_read + 1) % Self::PREFIX_BYTES;
            if self.prefix_read == 0 {
                self.unread = self.length as usize;
                self.largest = self.largest.max(self.unread);
                self.total = self.total.saturating_add(self.unread).saturating_add(Self::PREFIX_BYTES);
            }
        }
    }
}

pub fn refuse(status: Status) -> Reply {
    Box::pin(std::future::ready(Ok(status.into_http())))
}

/// `package.Service` and `Method`, from a call's path.
pub fn service_and_method(path: &str) -> (&str, &str) {
    path.strip_prefix('/').and_then(|rest| rest.split_once('/')).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn announced_lengths_add_up_however_the_body_is_cut() {
        let body = [&[0, 0, 0, 0, 2, 255, 255][..], &[1, 0, 0, 0, 0], &[0, 0, 1, 0, 0, 255]].concat();
        for size in 1..=body.len() {
            let mut announced = Announced::default();
            body.chunks(size).for_each(|piece| announced.follow(piece));
            assert_eq!((announced.total, announced.largest), (7 + 5 + 5 + 65_536, 65_536));
        }
    }
}

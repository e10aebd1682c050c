//! Charging refusals to their callers until they are sent.
//!
//! A refusal is a head without a body, so no window holds it back: `h2` queues it for as long as its caller doesn't read.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bonafide_proto::gather::Gathered;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Those of one connection, each with the place that it takes up.
pub struct Unsent<P> {
    places: Mutex<Vec<P>>,
    most_while_blocked: usize,
    has_overflowed: AtomicBool,
}

impl<P> Unsent<P> {
    /// The connection ends if it has more than `most_while_blocked` while its caller isn't reading.
    pub fn new(most_while_blocked: usize) -> Arc<Self> {
        Arc::new(Self { places: Mutex::default(), most_while_blocked, has_overflowed: AtomicBool::new(false) })
    }

    pub fn hold(&self, place: P) {
        self.places.lock().push(place);
    }

    /// Ends the connection, whose caller has no room for another.
    pub fn overflow(&self) {
        self.has_overflowed.store(true, Relaxed);
    }

    fn check(&self, is_blocked: bool) -> io::Result<()> {
        if self.has_overflowed.load(Relaxed) || (is_blocked && self.places.lock().len() > self.most_while_blocked) {
            return Err(io::Error::other("the caller has too many unread refusals"));
        }
        Ok(())
    }
}

/// The stream right under `h2`, where it shows when all has been sent.
pub struct Sending<S, P> {
    stream: Gathered<S>,
    unsent: Arc<Unsent<P>>,
    wrote_since_flush: bool,
}

impl<S: AsyncWrite + Unpin, P> Sending<S, P> {
    pub fn new(stream: S, unsent: Arc<Unsent<P>>) -> Self {
        Self { stream: Gathered::new(stream), unsent, wrote_since_flush: false }
    }
}

impl<S: AsyncRead + Unpin, P> AsyncRead for Sending<S, P> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.unsent.check(false)?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin, P> AsyncWrite for Sending<S, P> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.wrote_since_flush = true;
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.unsent.check(written.is_pending())?;
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(context);
        self.unsent.check(flushed.is_pending())?;
        ready!(flushed)?;
        let wrote = std::mem::take(&mut self.wrote_since_flush);
        let mut places = self.unsent.places.lock();
        // `h2` also flushes when its buffer is full. Only a flush of nothing shows that its queue is empty.
        if !wrote {
            *places = Vec::new();
        } else if !places.is_empty() {
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn places_are_held_until_all_is_sent_and_too_many_end_a_blocked_connection() {
        let ((near, mut far), unsent) = (tokio::io::duplex(4), Unsent::new(2));
        let mut stream = Sending::new(near, unsent.clone());
        (0..3).for_each(|place| unsent.hold(place));
        stream.write_all(b"fits").await.unwrap();
        for held in [3, 0] {
            stream.flush().await.unwrap();
            assert_eq!(unsent.places.lock().len(), held);
        }

        stream.write_all(b"more").await.unwrap();
        stream.flush().await.unwrap();
        (0..2).for_each(|place| unsent.hold(place));
        assert!(stream.flush().now_or_never().is_none());
        unsent.hold(2);
        assert!(stream.flush().await.is_err());
        assert_eq!(far.read_u32().await.unwrap().to_be_bytes(), *b"fits");
    }
}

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

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::fair::Held;

/// Those of one connection.
#[derive(Default)]
pub struct Unsent {
    places: Mutex<Vec<Held>>,
    has_overflowed: AtomicBool,
}

impl Unsent {
    pub fn hold(&self, place: Held) {
        self.places.lock().push(place);
    }

    /// Ends the connection, whose caller has no room for another.
    pub fn overflow(&self) {
        self.has_overflowed.store(true, Relaxed);
    }
}

/// The stream right under `h2`, where it shows when all has been sent.
pub struct Sending<S> {
    stream: S,
    unsent: Arc<Unsent>,
    wrote_since_flush: bool,
}

impl<S> Sending<S> {
    pub fn new(stream: S, unsent: Arc<Unsent>) -> Self {
        Self { stream, unsent, wrote_since_flush: false }
    }

    fn check(&self) -> io::Result<()> {
        if self.unsent.has_overflowed.load(Relaxed) {
            return Err(io::Error::other("the caller has too many unread refusals"));
        }
        Ok(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Sending<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check()?;
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Sending<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check()?;
        self.wrote_since_flush = true;
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check()?;
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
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

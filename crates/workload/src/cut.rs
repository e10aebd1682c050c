//! Ending a connection or a call from outside the task that drives it.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::OnceLock,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use slab::Slab;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Why a connection or a running call was ended. It is safe to tell the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the connection or call was cut: {reason}")]
pub struct Cut {
    pub(crate) reason: &'static str,
    pub(crate) status: u16,
}

impl Cut {
    /// For a call that the receiver ends for a reason of its own. `reason` is one lower-case word.
    pub const fn new(reason: &'static str, http_status: u16) -> Self {
        Self { reason, status: http_status }
    }

    /// For an end that is no verdict on the peer.
    pub(crate) const fn closing(reason: &'static str) -> Self {
        Self { reason, status: 503 }
    }

    /// A word from the decision log's `reason` field, such as `revoked`, `expired` or `stale`.
    pub fn reason(&self) -> &'static str {
        self.reason
    }
}

impl From<Cut> for io::Error {
    fn from(cut: Cut) -> Self {
        Self::new(io::ErrorKind::ConnectionAborted, cut)
    }
}

/// Fires once. Unlike a channel, it costs a task that polls it again two loads and no lock.
#[derive(Debug, Default)]
pub struct Signal {
    fired: OnceLock<Cut>,
    wakers: Mutex<Slab<Waker>>,
}

impl Signal {
    pub(crate) fn fire(&self, cut: Cut) {
        if self.fired.set(cut).is_ok() {
            let wakers: Vec<_> = self.wakers.lock().iter().map(|(_, waker)| waker.clone()).collect();
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    pub(crate) fn fired(&self) -> Option<Cut> {
        self.fired.get().copied()
    }
}

/// Whatever keeps a [`Signal`] under watch for as long as it is held.
pub trait Lease: Unpin {
    fn signal(&self) -> &Signal;

    /// Its stream has sent something.
    fn wrote(&self) {}
}

impl Lease for &Signal {
    fn signal(&self) -> &Signal {
        self
    }
}

/// One task's wait for a [`Signal`].
pub(crate) struct Waiter<L: Lease> {
    pub(crate) lease: L,
    registered: Option<(usize, Waker)>,
}

impl<L: Lease> Waiter<L> {
    pub(crate) fn new(lease: L) -> Self {
        Self { lease, registered: None }
    }

    fn poll_fired(&mut self, context: &Context<'_>) -> Poll<Cut> {
        let (signal, waker) = (self.lease.signal(), context.waker());
        if !self.registered.as_ref().is_some_and(|(_, known)| known.will_wake(waker)) {
            let mut wakers = signal.wakers.lock();
            if let Some((key, _)) = self.registered.take() {
                wakers.remove(key);
            }
            self.registered = Some((wakers.insert(waker.clone()), waker.clone()));
        }
        signal.fired().map_or(Poll::Pending, Poll::Ready)
    }

    /// Polls `work` unless the signal has fired. Work that is ready at once registers nothing.
    pub(crate) fn guard<T>(
        &mut self,
        context: &mut Context<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Cut>> {
        if let Some(cut) = self.lease.signal().fired() {
            return Poll::Ready(Err(cut));
        }
        match work(context) {
            Poll::Ready(done) => Poll::Ready(Ok(done)),
            Poll::Pending => self.poll_fired(context).map(Err),
        }
    }

    #[cfg(feature = "receiver")]
    pub(crate) async fn run<F: Future>(mut self, mut work: Pin<&mut F>) -> Result<F::Output, Cut> {
        std::future::poll_fn(|context| self.guard(context, |context| work.as_mut().poll(context))).await
    }
}

impl<L: Lease> Future for Waiter<L> {
    type Output = Cut;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Cut> {
        self.poll_fired(context)
    }
}

impl<L: Lease> Drop for Waiter<L> {
    fn drop(&mut self) {
        if let Some((key, _)) = self.registered.take() {
            self.lease.signal().wakers.lock().remove(key);
        }
    }
}

/// A stream whose reads and writes, waiting ones too, fail with a [`Cut`] once it is cut.
pub struct Cuttable<S, L: Lease> {
    pub(crate) stream: S,
    // Two, since the halves of a split stream wait in different tasks.
    reader: Waiter<L>,
    writer: Waiter<L>,
    /// Counts it among a server's connections, also after an upgrade.
    #[cfg(feature = "receiver")]
    pub(crate) place: Option<std::sync::Arc<()>>,
}

impl<S: Unpin, L: Lease + Clone> Cuttable<S, L> {
    pub(crate) fn new(stream: S, lease: L) -> Self {
        Self {
            stream,
            reader: Waiter::new(lease.clone()),
            writer: Waiter::new(lease),
            #[cfg(feature = "receiver")]
            place: None,
        }
    }

    pub(crate) fn lease(&self) -> &L {
        &self.reader.lease
    }

    fn writing<T>(
        &mut self,
        context: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.writer.guard(context, |context| write(Pin::new(&mut self.stream), context)).map(|done| done?)
    }

    fn count(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if written.is_ready() {
            self.lease().wrote();
        }
        written
    }
}

impl<S: AsyncRead + Unpin, L: Lease> AsyncRead for Cuttable<S, L> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { stream, reader, .. } = self.get_mut();
        reader.guard(context, |context| Pin::new(stream).poll_read(context, buffer)).map(|done| done?)
    }
}

impl<S: AsyncWrite + Unpin, L: Lease + Clone> AsyncWrite for Cuttable<S, L> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.writing(context, |stream, context| stream.poll_write(context, bytes));
        self.count(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.writing(context, |stream, context| stream.poll_write_vectored(context, slices));
        self.count(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing(context, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing(context, AsyncWrite::poll_shutdown)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_cut_wakes_both_halves_of_a_stream_and_leaves_no_waker_behind() {
        let signal: &'static Signal = Box::leak(Box::default());
        let (near, _far) = tokio::io::duplex(1);
        let (mut reader, mut writer) = tokio::io::split(Cuttable::new(near, signal));
        let reading = tokio::spawn(async move { reader.read_u8().await.unwrap_err() });
        let writing = tokio::spawn(async move { writer.write_all(b"too much").await.unwrap_err() });
        while signal.wakers.lock().len() < 2 {
            tokio::task::yield_now().await;
        }
        signal.fire(Cut::closing("first"));
        signal.fire(Cut::closing("second"));
        for error in [reading.await.unwrap(), writing.await.unwrap()] {
            assert_eq!(error.downcast::<Cut>().unwrap().reason(), "first");
        }
        assert!(signal.wakers.lock().is_empty());
    }
}

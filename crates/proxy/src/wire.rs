//! A socket that makes few system calls during large transfers, and notes whether anything moves.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_util::{either::Either, io::poll_read_buf};

/// What rustls asks for at a time.
const SMALL_READ_BYTES: usize = 4 << 10;
/// The most that an HTTP/2 frame holds, unless the peer allows more.
const FRAME_BYTES: usize = 16 << 10;
const BUFFER_BYTES: usize = 128 << 10;

thread_local! {
    /// Freeing a buffer after each burst would have malloc give its pages back, and fault them in again.
    static SPARE: Cell<BytesMut> = Cell::default();
}

/// Makes room for `BUFFER_BYTES` in all.
fn grow(buffer: &mut BytesMut) {
    if buffer.is_empty() && !buffer.try_reclaim(BUFFER_BYTES) {
        *buffer = SPARE.take();
    }
    buffer.reserve(BUFFER_BYTES.saturating_sub(buffer.len()));
}

/// Takes the memory of an empty buffer, so that an idle connection holds none.
fn release(buffer: &mut BytesMut) {
    if buffer.try_reclaim(BUFFER_BYTES) {
        SPARE.set(std::mem::take(buffer));
    }
}

pub type Socket = Either<TcpStream, UnixStream>;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// What passes between a [`Wire`] and its owner, once TLS and HTTP have taken the wire over.
#[derive(Clone, Default)]
pub struct Activity(Arc<Flags>);

#[derive(Default)]
struct Flags {
    has_moved: AtomicBool,
    is_http2: AtomicBool,
}

impl Activity {
    /// HTTP/2 writes and flushes each frame of a large body alone. On such a connection, the wire gathers them.
    pub fn set_http2(&self, is_http2: bool) {
        self.0.is_http2.store(is_http2, Relaxed);
    }

    /// Waits until nothing has moved for `limit`, and at most a quarter longer. Traffic touches no timer or clock.
    pub async fn idle(&self, limit: impl Fn() -> Duration) {
        const LOOKS: u32 = 4;
        let mut quiet = 0;
        while quiet < LOOKS {
            tokio::time::sleep(limit() / LOOKS).await;
            quiet = if self.0.has_moved.swap(false, Relaxed) { 0 } else { quiet + 1 };
        }
    }

    fn note<T>(&self, outcome: Poll<T>) -> Poll<T> {
        if outcome.is_ready() {
            self.0.has_moved.store(true, Relaxed);
        }
        outcome
    }
}

pub struct Wire<S> {
    socket: S,
    /// It has memory only from a small read that came back full until the socket runs dry.
    ahead: Option<BytesMut>,
    gathered: BytesMut,
    /// The last write was a full frame, so the flush after it is put off.
    expects_more: bool,
    activity: Activity,
    /// Called on the socket if the wire is dropped without a shutdown.
    on_break: Option<fn(&S)>,
}

impl<S> Wire<S> {
    pub fn new(socket: S, activity: Activity) -> Self {
        Self { socket, ahead: None, gathered: BytesMut::new(), expects_more: false, activity, on_break: None }
    }
}

impl<S: Io> Wire<S> {
    /// Whether a new connection begins as HTTP/2 does. What this reads is read again.
    pub async fn opens_http2(&mut self) -> io::Result<bool> {
        const START: &[u8] = b"PRI * HTTP/2.0";
        let ahead = self.ahead.insert(BytesMut::with_capacity(SMALL_READ_BYTES));
        while ahead.len() < START.len() && START.starts_with(&ahead[..]) {
            if self.socket.read_buf(&mut *ahead).await? == 0 {
                break;
            }
        }
        self.activity.0.has_moved.store(true, Relaxed);
        Ok(ahead.starts_with(START))
    }
}

impl Wire<Socket> {
    /// For a tunnel's plain end, where only a reset tells a cut or broken stream from a complete one.
    pub fn resetting(mut self) -> Self {
        self.on_break = Some(|socket| {
            if let Either::Left(tcp) = socket {
                // It fails only on a socket that is already broken.
                let _ = tcp.set_zero_linger();
            }
        });
        self
    }
}

impl<S> Drop for Wire<S> {
    fn drop(&mut self) {
        if let Some(on_break) = self.on_break {
            on_break(&self.socket);
        }
    }
}

impl<S: Io> AsyncRead for Wire<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, ahead, activity, .. } = self.get_mut();
        let Some(buffer) = ahead else {
            let is_small = out.remaining() <= SMALL_READ_BYTES;
            ready!(activity.note(Pin::new(socket).poll_read(context, out)))?;
            if is_small && out.remaining() == 0 {
                *ahead = Some(BytesMut::new());
            }
            return Poll::Ready(Ok(()));
        };
        if buffer.is_empty() {
            grow(buffer);
            if activity.note(poll_read_buf(Pin::new(socket), context, buffer))?.is_pending() {
                release(buffer);
                *ahead = None;
                return Poll::Pending;
            }
        }
        let length = buffer.len().min(out.remaining());
        out.put_slice(&buffer[..length]);
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl<S: Io> Wire<S> {
    fn send(&mut self, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let socket = Pin::new(&mut self.socket);
        self.activity.note(match slices {
            // `send` passes through less of the kernel than `writev`.
            [only] => socket.poll_write(context, only),
            _ => socket.poll_write_vectored(context, slices),
        })
    }

    fn send_gathered(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.gathered.is_empty() {
            match ready!(self.activity.note(Pin::new(&mut self.socket).poll_write(context, &self.gathered)))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.gathered.advance(length),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Io> AsyncWrite for Wire<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let wire = self.get_mut();
        let length = slices.iter().map(|slice| slice.len()).sum::<usize>();
        let is_full_frame = (FRAME_BYTES..2 * FRAME_BYTES).contains(&length) && wire.activity.0.is_http2.load(Relaxed);
        if wire.gathered.len() + length > BUFFER_BYTES {
            ready!(wire.send_gathered(context))?;
        }
        wire.expects_more = is_full_frame;
        if !is_full_frame && wire.gathered.is_empty() {
            return wire.send(context, slices);
        }
        grow(&mut wire.gathered);
        slices.iter().for_each(|slice| wire.gathered.extend_from_slice(slice));
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.expects_more) {
            // An HTTP/2 connection flushes whenever it is polled, so this leaves nothing waiting for more traffic.
            context.waker().wake_by_ref();
            return Poll::Ready(Ok(()));
        }
        ready!(self.send_gathered(context))?;
        release(&mut self.gathered);
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.send_gathered(context))?;
        self.on_break = None;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

/// Copies both ways, passing on a half-close, until both have ended or one fails.
pub async fn splice(mut one: impl Io, mut other: impl Io) {
    const BUFFER_BYTES: usize = 32 << 10;
    if let Err(error) = tokio::io::copy_bidirectional_with_sizes(&mut one, &mut other, BUFFER_BYTES, BUFFER_BYTES).await
    {
        tracing::debug!(%error, "a tunnel broke");
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn writes_and_reads_of_any_size_give_what_was_sent() {
        let mut rng = fastrand::Rng::with_seed(4);
        let sent: Vec<u8> = (0..2_000_000).map(|_| rng.u8(..)).collect();
        let (near, far) = tokio::io::duplex(50_000);
        let (mut near, mut sizes) = (Wire::new(near, Activity::default()), rng.fork());
        near.activity.set_http2(true);
        let write = async {
            let mut rest = &sent[..];
            while !rest.is_empty() {
                let size = [9, FRAME_BYTES, FRAME_BYTES, FRAME_BYTES, 150_000][sizes.usize(..5)];
                near.write_all(rest.split_off(..size.min(rest.len())).unwrap()).await.unwrap();
                if sizes.bool() {
                    near.flush().await.unwrap();
                }
            }
            near.shutdown().await.unwrap();
        };
        let read = async {
            let (mut wire, mut got, mut buffer) = (Wire::new(far, Activity::default()), Vec::new(), [0; 9000]);
            while let length @ 1.. = wire.read(&mut buffer[..rng.usize(1..9000)]).await.unwrap() {
                got.extend_from_slice(&buffer[..length]);
            }
            got
        };
        assert!(tokio::join!(write, read).1 == sent);
    }
}

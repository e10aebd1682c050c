//! The process at the other end of one connection.

use std::{
    io,
    os::fd::AsFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bonafide_core::{Selector, Uptime};
use bonafide_tls::clock;
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::UnixStream,
    sync::SetOnce,
};

use super::{Facts, Source, unix};
use crate::{
    fair::Owner,
    linux::{self, Credentials, ImageId, Process},
};

pub struct Caller {
    pub process: Process,
    pub credentials: Credentials,
    /// What it ran when it was pinned. A later exec doesn't change what the connection is attested as.
    image: io::Result<ImageId>,
    /// Set once the process has written something after `image` was read.
    has_spoken: SetOnce<()>,
    /// With the time at which the oldest changeable one was learned.
    facts: Mutex<(Facts, Option<Uptime>)>,
    /// Many calls on one connection consult each source once.
    pub(super) collecting: tokio::sync::Mutex<()>,
}

impl Caller {
    fn new(process: Process, credentials: Credentials, has_spoken: SetOnce<()>) -> io::Result<Self> {
        let image = process.image_id();
        if !process.is_alive() {
            return Err(io::Error::other("the process has exited"));
        }
        let facts = Mutex::new((Facts::new(unix::credential_selectors(&credentials)), None));
        Ok(Self { process, credentials, image, has_spoken, facts, collecting: tokio::sync::Mutex::new(()) })
    }

    /// Any process, as it would be attested if it connected now.
    pub fn of_pid(pid: i32) -> io::Result<Self> {
        let process = Process::open(pid)?;
        let credentials = process.credentials()?;
        Self::new(process, credentials, SetOnce::new_with(Some(())))
    }

    pub fn owner(&self) -> Owner {
        Owner { uid: self.credentials.uid, pid: self.process.pid }
    }

    pub fn facts(&self) -> Facts {
        self.facts.lock().0.clone()
    }

    pub(super) fn learn(&self, source: Source, found: Vec<Selector>) {
        let (facts, since) = &mut *self.facts.lock();
        *facts = facts.with(source, found);
        if source.is_changeable() {
            since.get_or_insert_with(clock::uptime);
        }
    }

    /// Has the caller attested again, if what may have changed was learned longer ago than `age`.
    pub fn forget_older_than(&self, age: Duration) {
        let (facts, since) = &mut *self.facts.lock();
        if since.take_if(|since| clock::uptime().since(*since) > age).is_some() {
            *facts = facts.without_changeable();
        }
    }

    /// Takes the image as it was pinned. Only for a connection that can yield no credential: an HTTP/1 client
    /// writes nothing more until it has its answer.
    pub fn accept_image(&self) {
        // It fails only if it was set before.
        let _ = self.has_spoken.set(());
    }

    /// A process could write a request, leave the socket to a child and exec a trusted program, all before we
    /// accept. So an image counts only once the process has written again. Every HTTP/2 client does: it has to
    /// acknowledge our settings.
    pub(super) async fn image(&self) -> io::Result<ImageId> {
        let image = self.image.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))?;
        self.has_spoken.wait().await;
        Ok(*image)
    }
}

/// A connection on which only the process that opened it may write.
pub struct CallerStream {
    stream: UnixStream,
    caller: Arc<Caller>,
    /// How much of what was written before the caller was pinned is still unread.
    early_bytes: u64,
}

impl CallerStream {
    pub fn pin(stream: UnixStream) -> io::Result<(Self, Arc<Caller>)> {
        let (process, credentials) = linux::peer(stream.as_fd())?;
        let caller = Arc::new(Caller::new(process, credentials, SetOnce::new())?);
        let early_bytes = linux::queued_bytes(stream.as_fd())?;
        Ok((Self { stream, caller: caller.clone(), early_bytes }, caller))
    }

    /// Whether the first bytes are not those of HTTP/2's preface. They stay unread.
    pub async fn is_http1(&self) -> bool {
        let mut start = [0; 3];
        let peek = || Ok(rustix::net::recv(&self.stream, &mut start, RecvFlags::PEEK)?.0);
        self.stream.async_io(Interest::READABLE, peek).await.is_ok_and(|count| !b"PRI".starts_with(&start[..count]))
    }
}

impl AsyncRead for CallerStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { stream, caller, early_bytes } = self.get_mut();
        let received = loop {
            ready!(stream.poll_read_ready(context))?;
            match stream.try_io(Interest::READABLE, || linux::receive_from(caller.process.pid, stream.as_fd(), buffer))
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                other => break other? as u64,
            }
        };
        if received > *early_bytes {
            // It fails only if it was set before.
            let _ = caller.has_spoken.set(());
        }
        *early_bytes = early_bytes.saturating_sub(received);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CallerStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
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
    async fn bytes_from_before_the_pin_do_not_vouch_for_the_image() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        rustix::net::sockopt::set_socket_passcred(&ours, true).unwrap();
        theirs.write_all(b"early").await.unwrap();
        let (mut stream, caller) = CallerStream::pin(ours).unwrap();
        stream.read_exact(&mut [0; 5]).await.unwrap();
        assert!(caller.image().now_or_never().is_none());
        theirs.write_all(b"!").await.unwrap();
        stream.read_exact(&mut [0; 1]).await.unwrap();
        assert!(caller.image().await.is_ok());
    }

    #[tokio::test]
    async fn nothing_is_learned_of_a_process_that_has_exited_meanwhile() {
        use crate::attest::Attestor;

        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let [early, late] = [child.id(); 2].map(|pid| Caller::of_pid(pid.cast_signed()).unwrap());
        let attestor = Attestor::new(&Default::default()).unwrap();
        assert_eq!(attestor.consult(&early, Source::Names).await, Ok(()));

        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(attestor.consult(&late, Source::Names).await.unwrap_err().contains("has exited"));
        assert!(late.facts().lacks(Source::Names));
    }
}

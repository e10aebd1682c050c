//! What sits between a socket and HTTP: the `:authority` rewriter, and the proxy's buffers.

use std::{
    io,
    pin::Pin,
    sync::{Arc, LazyLock, Mutex},
    task::{Context, Poll, Waker},
};

use bonafide_runtime::AnyAuthority;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    Parser,
    private::wire::{Activity, Wire},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "h2-authority", check: authority, seeds: || vec![frames()] },
    Parser { name: "proxy-wire", check: wire, seeds: || vec![vec![64, 65, 3, 200, 64, 64, 0, 16, 255, 0, 9, 130]] },
];

/// Reads to the end, at most as many bytes at once as `size` says.
fn read_all(mut reader: impl AsyncRead + Unpin, mut size: impl FnMut() -> usize) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        let mut space = vec![0; size()];
        let mut buffer = ReadBuf::new(&mut space);
        match Pin::new(&mut reader).poll_read(&mut Context::from_waker(Waker::noop()), &mut buffer) {
            Poll::Ready(outcome) if outcome.is_err() || buffer.filled().is_empty() => return all,
            _ => all.extend_from_slice(buffer.filled()),
        }
    }
}

/// A padded HEADERS frame with a priority, whose `:authority` goes on in a CONTINUATION; then DATA.
fn frames() -> Vec<u8> {
    let frame = |kind, flags, payload: &[u8]| [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, 1], payload].concat();
    let headers = frame(1, 0x28, b"\x02\0\0\0\0\x10\x83\x3f\x01\x40\x01a\x01b\x41\x05/a\0\0");
    [headers, frame(9, 4, b"/b%\x00\x0a:authority\x82/c"), frame(0, 1, b"\x41\x01/")].concat()
}

fn authority(frames: &[u8]) -> Option<()> {
    const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let rewrite = |bytes: &[u8], size: usize| read_all(AnyAuthority::new(bytes), || size);
    let sent = [PREFACE, frames].concat();
    let seen = rewrite(&sent, sent.len());
    assert!(seen.len() == sent.len() && seen.starts_with(PREFACE));
    assert_eq!(rewrite(&sent, 1 + sent.len() % 7), seen, "how the bytes arrive makes no difference");
    assert_eq!(rewrite(&seen, seen.len()), seen);

    // Only the payloads of HEADERS and CONTINUATION change.
    let mut at = PREFACE.len();
    while let Some(&[high, middle, low, kind, ..]) = sent.get(at..at + 9) {
        let end = sent.len().min(at + 9 + u32::from_be_bytes([0, high, middle, low]) as usize);
        let fixed = at..if [1, 9].contains(&kind) { at + 9 } else { end };
        assert_eq!(sent[fixed.clone()], seen[fixed]);
        at = end;
    }
    Some(())
}

/// Moves as many bytes in each call as the next of its steps says. Zero is `Pending`. After the last, it has no limit.
struct Socket {
    steps: std::vec::IntoIter<usize>,
    incoming: &'static [u8],
    outgoing: Arc<Mutex<Vec<u8>>>,
}

impl Socket {
    fn allowance(&mut self, wanted: usize) -> Poll<usize> {
        match self.steps.next() {
            Some(0) => Poll::Pending,
            step => Poll::Ready(step.unwrap_or(wanted).min(wanted)),
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let wanted = buffer.remaining().min(self.incoming.len());
        self.allowance(wanted).map(|count| {
            buffer.put_slice(self.incoming.split_off(..count).unwrap());
            Ok(())
        })
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.allowance(bytes.len()).map(|count| {
            self.outgoing.lock().unwrap().extend_from_slice(&bytes[..count]);
            Ok(count)
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// The input is a schedule: the first half sizes the calls, and the second the socket's steps. No byte is lost or moved.
fn wire(schedule: &[u8]) -> Option<()> {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..300_000u32).map(|at| (at % 251) as u8).collect());
    let sizes = |half: &[u8]| half.iter().take(64).map(|size| usize::from(*size) << 8).collect::<Vec<_>>();
    let (calls, steps) = schedule.split_at(schedule.len() / 2);
    let outgoing = Arc::default();
    let open = || {
        let activity = Activity::default();
        activity.set_http2(true);
        Wire::new(
            Socket { steps: sizes(steps).into_iter(), incoming: &BYTES, outgoing: Arc::clone(&outgoing) },
            activity,
        )
    };

    let mut reads = sizes(calls).into_iter();
    assert!(read_all(open(), || reads.next().unwrap_or(1 << 16).max(1)) == *BYTES);

    let (mut wire, mut written, context) = (Box::pin(open()), 0, &mut Context::from_waker(Waker::noop()));
    for size in sizes(calls) {
        if size == 0 {
            let _ = wire.as_mut().poll_flush(context);
        } else if let Poll::Ready(count) =
            wire.as_mut().poll_write(context, &BYTES[written..BYTES.len().min(written + size)])
        {
            written += count.unwrap();
        }
    }
    while wire.as_mut().poll_shutdown(context).is_pending() {}
    assert!(*outgoing.lock().unwrap() == BYTES[..written]);
    Some(())
}

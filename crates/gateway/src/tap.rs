//! Wraps a byte stream with a hook that sees its reads and writes: to count bytes, to peek at
//! them, or to change how the stream ends.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::Io;
use crate::audit::Record;

/// A stream whose reads go through a [`Hook`].
pub struct Tap<T, H> {
    io: T,
    hook: H,
}

pub trait Hook: Unpin {
    /// Does the stream's `poll_read`, in which it may use `io`.
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>>;

    /// Called when `length` bytes have been written.
    fn wrote(&mut self, _length: usize) {}

    /// Called when a write has to wait, or has failed.
    fn write_stalled(&mut self) {}
}

impl<T, H: Hook> Tap<T, H> {
    pub fn new(io: T, hook: H) -> Self {
        Self { io, hook }
    }

    fn notify_hook(&mut self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        match written {
            Poll::Ready(Ok(length)) => self.hook.wrote(length),
            Poll::Ready(Err(_)) | Poll::Pending => self.hook.write_stalled(),
        }
        written
    }
}

impl<T: Io, H: Hook> AsyncRead for Tap<T, H> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { io, hook } = self.get_mut();
        hook.read(Pin::new(io), cx, out)
    }
}

impl<T: Io, H: Hook> AsyncWrite for Tap<T, H> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write(cx, data);
        self.notify_hook(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write_vectored(cx, data);
        self.notify_hook(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

/// Counts a guest's bytes into its audit record.
pub struct Meter(pub Arc<Record>);

impl Hook for Meter {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        let read = ready!(io.poll_read(cx, out));
        self.0.add_sent(out.filled().len() - before);
        Poll::Ready(read)
    }

    fn wrote(&mut self, length: usize) {
        self.0.add_received(length);
    }
}

/// Treats TLS that stops without `close_notify` as ended, as browsers do. HTTP's own framing shows
/// whether anything was cut off.
pub struct IgnoreUncleanEof;

impl Hook for IgnoreUncleanEof {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match ready!(io.poll_read(cx, out)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => Poll::Ready(read),
        }
    }
}

/// Bytes that have been looked at, and are still to be read.
#[derive(Default)]
pub struct Lookahead(BytesMut);

/// A stream whose next bytes can be looked at without consuming them.
pub type Peekable<T> = Tap<T, Lookahead>;

impl Hook for Lookahead {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.0.is_empty() {
            // This frees the buffer.
            self.0 = BytesMut::new();
            return io.poll_read(cx, out);
        }
        let length = self.0.len().min(out.remaining());
        out.put_slice(&self.0[..length]);
        self.0.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl<T: Io> Peekable<T> {
    pub fn wrap(io: T) -> Self {
        Self::new(io, Lookahead::default())
    }

    pub fn peeked(&self) -> &[u8] {
        &self.hook.0
    }

    /// Peeks at more bytes, and returns how many, or 0 at the end. Cancelling it loses nothing.
    pub async fn peek(&mut self) -> io::Result<usize> {
        self.hook.0.reserve(4096);
        self.io.read_buf(&mut self.hook.0).await
    }
}

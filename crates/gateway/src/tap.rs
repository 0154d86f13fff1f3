//! Byte streams with something added to their reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::Io;
use crate::audit::Record;

pub struct Tap<T, H> {
    io: T,
    hook: H,
}

pub trait Hook: Unpin {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>>;

    /// `None` if the write has to wait.
    fn wrote(&mut self, _length: Option<usize>) {}
}

impl<T, H: Hook> Tap<T, H> {
    pub fn new(io: T, hook: H) -> Self {
        Self { io, hook }
    }

    fn tell(&mut self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.hook.wrote(if let Poll::Ready(Ok(length)) = written {
            Some(length)
        } else {
            None
        });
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
        self.tell(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write_vectored(cx, data);
        self.tell(written)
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

/// Counts a guest's bytes into its record.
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
        self.0
            .sent
            .fetch_add((out.filled().len() - before) as u64, Ordering::Relaxed);
        Poll::Ready(read)
    }

    fn wrote(&mut self, length: Option<usize>) {
        self.0
            .received
            .fetch_add(length.unwrap_or_default() as u64, Ordering::Relaxed);
    }
}

/// Takes TLS that just stops for TLS that has ended, as browsers do. HTTP's own framing shows a cut.
pub struct Lenient;

impl Hook for Lenient {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let is_end = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
        io.poll_read(cx, out)
            .map(|read| read.or_else(|error| if is_end(&error) { Ok(()) } else { Err(error) }))
    }
}

/// Bytes that have been looked at, and are still to be read.
#[derive(Default)]
pub struct Ahead(BytesMut);

pub type Peekable<T> = Tap<T, Ahead>;

impl Hook for Ahead {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.0.is_empty() {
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
    pub fn of(io: T) -> Self {
        Self::new(io, Ahead::default())
    }

    pub fn seen(&self) -> &[u8] {
        &self.hook.0
    }

    /// Adds to what is seen, and returns 0 at the end. Cancelling it loses nothing.
    pub async fn peek(&mut self) -> io::Result<usize> {
        self.hook.0.reserve(4096);
        self.io.read_buf(&mut self.hook.0).await
    }
}

//! One two-way byte stream on the link.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::frame::{MAX_PAYLOAD, Op};
use crate::session::{Session, StreamState};

/// A two-way byte stream. Dropping it closes it.
///
/// Reading gives end-of-file only if the other end shut its side down; if it merely went away,
/// reading fails.
pub struct Stream {
    session: Arc<Mutex<Session>>,
    /// The session's epoch when the stream was opened. A later epoch means that it has been reset.
    epoch: u64,
    id: u64,
    is_shut_down: bool,
}

fn reset_error() -> io::Error {
    io::Error::new(
        io::ErrorKind::ConnectionReset,
        "the other end of the link has gone",
    )
}

impl Stream {
    pub(crate) fn new(session: Arc<Mutex<Session>>, epoch: u64, id: u64) -> Self {
        Self {
            session,
            epoch,
            id,
            is_shut_down: false,
        }
    }

    fn state<'a>(&self, session: &'a mut Session) -> io::Result<&'a mut StreamState> {
        if session.epoch != self.epoch {
            return Err(reset_error());
        }
        session.streams.get_mut(&self.id).ok_or_else(reset_error)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut session = self.session.lock();
        let window = session.window(self.id);
        let stream = self.state(&mut session)?;

        if stream.inbox.is_empty() {
            if stream.peer_finished {
                return Poll::Ready(Ok(()));
            }
            if stream.peer_closed {
                return Poll::Ready(Err(reset_error()));
            }
            stream.inbox = BytesMut::new(); // An idle stream keeps no buffer.
            stream.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }

        let length = stream.inbox.len().min(out.remaining());
        out.put_slice(&stream.inbox[..length]);
        stream.inbox.advance(length);
        stream.uncredited += length;
        if stream.uncredited >= window / 2 && !stream.peer_closed {
            let credit = std::mem::take(&mut stream.uncredited);
            session.send(self.id, Op::Credit(credit as u64));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut session = self.session.lock();
        let congested = session.is_congested();
        let window = session.window(self.id);
        let stream = self.state(&mut session)?;

        if stream.peer_closed || self.is_shut_down {
            return Poll::Ready(Err(reset_error()));
        }
        if congested || stream.in_flight >= window {
            stream.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }

        let length = data.len().min(window - stream.in_flight).min(MAX_PAYLOAD);
        stream.in_flight += length;
        session.send_data(self.id, &data[..length]);
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shut_down {
            return Poll::Ready(Ok(()));
        }
        self.is_shut_down = true;

        let mut session = self.session.lock();
        if !self.state(&mut session)?.peer_closed {
            session.send(self.id, Op::Finish);
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut session = self.session.lock();
        if session.epoch == self.epoch {
            session.close(self.id);
        }
    }
}

//! One two-way byte stream on the link.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Link;
use crate::frame::{MAX_PAYLOAD, Op};
use crate::session::{Session, StreamState};

/// Reading gives end-of-file only if the other end shut its side down; if it merely went away, reading fails.
pub struct Stream {
    link: Link,
    epoch: u64,
    id: u64,
    finished: bool,
}

fn reset() -> io::Error {
    io::Error::new(
        io::ErrorKind::ConnectionReset,
        "the other end of the link has gone",
    )
}

impl Stream {
    pub(crate) fn new(link: Link, epoch: u64, id: u64) -> Self {
        Self {
            link,
            epoch,
            id,
            finished: false,
        }
    }

    fn state<'a>(&self, session: &'a mut Session) -> io::Result<&'a mut StreamState> {
        let current = session.epoch == self.epoch;
        session
            .streams
            .get_mut(&self.id)
            .filter(|_| current)
            .ok_or_else(reset)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut session = self.link.session();
        let window = session.window(self.id);
        let stream = self.state(&mut session)?;
        if stream.inbox.is_empty() {
            return match (stream.finished, stream.closed) {
                (true, _) => Poll::Ready(Ok(())),
                (false, true) => Poll::Ready(Err(reset())),
                (false, false) => {
                    stream.inbox = BytesMut::new(); // An idle stream keeps no buffer.
                    stream.reader = Some(cx.waker().clone());
                    Poll::Pending
                }
            };
        }
        let length = stream.inbox.len().min(out.remaining());
        out.put_slice(&stream.inbox[..length]);
        stream.inbox.advance(length);
        stream.consumed += length;
        if stream.consumed >= window / 2 && !stream.closed {
            let credit = std::mem::take(&mut stream.consumed);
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
        let mut session = self.link.session();
        let (congested, window) = (session.congested(), session.window(self.id));
        let stream = self.state(&mut session)?;
        if stream.closed || self.finished {
            return Poll::Ready(Err(reset()));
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
        if !std::mem::replace(&mut self.finished, true) {
            let mut session = self.link.session();
            if !self.state(&mut session)?.closed {
                session.send(self.id, Op::Finish);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut session = self.link.session();
        if session.epoch == self.epoch {
            session.close(self.id);
        }
    }
}

//! A request's body on its way upstream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::exchange::Exchange;
use super::server::GuestBody;

/// The default is an empty body.
#[derive(Default)]
pub struct Upload {
    /// What has already been read from the guest. It is sent first.
    buffered: Bytes,
    unread: Option<Unread>,
}

struct Unread {
    body: GuestBody,
    exchange: Arc<Exchange>,
}

impl Upload {
    pub fn new(buffered: Bytes, body: GuestBody, exchange: Arc<Exchange>) -> Self {
        exchange.record.add_sent(buffered.len());
        let unread = if body.has_ended() {
            None
        } else {
            Some(Unread { body, exchange })
        };
        Self { buffered, unread }
    }

    fn incoming(&self) -> Option<&Incoming> {
        self.unread.as_ref()?.body.incoming.as_ref()
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if !self.buffered.is_empty() {
            let buffered = std::mem::take(&mut self.buffered);
            return Poll::Ready(Some(Ok(Frame::data(buffered))));
        }
        let Some(Unread { body, exchange }) = &mut self.unread else {
            return Poll::Ready(None);
        };
        let Some(incoming) = &mut body.incoming else {
            return Poll::Ready(None);
        };

        let next = ready!(Pin::new(incoming).poll_frame(cx));
        if let Some(Ok(frame)) = &next
            && let Some(data) = frame.data_ref()
        {
            exchange.record.add_sent(data.len());
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.incoming().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let unread_length = match self.incoming() {
            Some(incoming) => incoming.size_hint().exact(),
            None => Some(0),
        };
        match unread_length {
            Some(length) => SizeHint::with_exact(length + self.buffered.len() as u64),
            None => SizeHint::new(),
        }
    }
}

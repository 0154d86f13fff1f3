//! A reply's body on its way to the guest.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};

use super::body::{Body, BoxError};
use super::exchange::Exchange;
use super::pool::PooledConnection;
use super::server::PendingReply;
use crate::audit::Verdict;

pub struct Download {
    body: Body,
    exchange: Arc<Exchange>,
    /// An error that is kept for the next poll. Hyper drops what it has not sent when a body
    /// fails, so it is given a chance to send first.
    deferred_error: Option<BoxError>,
    _checkout: PooledConnection,
    _pending: PendingReply,
}

impl Download {
    pub fn new(
        body: Body,
        exchange: Arc<Exchange>,
        checkout: PooledConnection,
        pending: PendingReply,
    ) -> Self {
        Self {
            body,
            exchange,
            deferred_error: None,
            _checkout: checkout,
            _pending: pending,
        }
    }

    fn pass_on(&self, data: Bytes) -> Bytes {
        self.exchange.record.add_received(data.len());
        self.exchange.keep_until_sent(data)
    }

    fn record_failure(&self, error: &BoxError) {
        let host = &self.exchange.connection.host;
        let trouble = format!("the reply from {host} was cut off before its end");
        self.exchange
            .record
            .end(Verdict::Failed, &format!("{trouble}: {error}"));
        self.exchange.report(&trouble);
    }
}

impl hyper::body::Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(error) = self.deferred_error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            None => Poll::Ready(None),
            Some(Ok(frame)) => {
                let frame = frame.map_data(|data| self.pass_on(data));
                Poll::Ready(Some(Ok(frame)))
            }
            Some(Err(error)) => {
                self.record_failure(&error);
                self.deferred_error = Some(error);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.deferred_error.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

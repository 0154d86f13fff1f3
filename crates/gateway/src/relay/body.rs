//! The bodies of one request and its reply, which keep its place and its record until both have ended.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use tokio::sync::OwnedSemaphorePermit;

use super::pool::Loan;
use super::server::{Busy, Sent};
use crate::audit::Record;
use crate::connection::Connection;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, Failure>;
type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

pub fn whole(bytes: Bytes) -> Body {
    Body::new(Full::new(bytes).map_err(|never| match never {}))
}

pub struct Exchange {
    connection: Arc<Connection>,
    record: Arc<Record>,
    /// The names of the secrets that the request carries.
    secrets: Vec<String>,
    _place: OwnedSemaphorePermit,
}

impl Exchange {
    pub fn new(
        connection: Arc<Connection>,
        record: Arc<Record>,
        place: OwnedSemaphorePermit,
        secrets: Vec<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            connection,
            record,
            secrets,
            _place: place,
        })
    }

    pub fn report(&self, trouble: &str) {
        if !self.secrets.is_empty() {
            self.connection.outlet.grant.report(trouble.into());
        }
    }

    pub fn answered(&self, status: StatusCode) {
        let host = &self.connection.host;
        match (status.as_u16(), self.secrets.last()) {
            (401, Some(name)) => self.report(&format!(
                "{host} answered {status}: it does not accept the secret {name}"
            )),
            (429 | 500.., Some(_)) => self.report(&format!("{host} answered {status}")),
            _ => {}
        }
    }
}

/// Bytes that keep their exchange's place until they have been sent. HTTP/2 queues what a guest will not take, and lets
/// go of the rest of the reply, so a guest could otherwise pile up far more replies than it may have requests.
struct Queued(Bytes, #[expect(dead_code)] Arc<Exchange>);

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The same for a reply that has no body, by way of a header. One that is sensitive stays in no table of HPACK's.
pub fn tie_to_head(headers: &mut HeaderMap, exchange: &Arc<Exchange>) {
    if let Some(value) = headers.values_mut().next() {
        let tied = Bytes::from_owner(Queued(
            Bytes::copy_from_slice(value.as_bytes()),
            exchange.clone(),
        ));
        HeaderValue::from_maybe_shared(tied)
            .into_iter()
            .for_each(|tied| *value = tied);
        value.set_sensitive(true);
    }
}

fn count<E>(frame: &Option<Result<Frame<Bytes>, E>>, total: &AtomicU64) {
    if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
        total.fetch_add(data.len() as u64, Ordering::Relaxed);
    }
}

/// The default is empty.
#[derive(Default)]
pub struct Upload {
    /// What has been read of it already.
    ahead: Bytes,
    rest: Option<(Sent, Arc<Exchange>)>,
}

impl Upload {
    pub fn new(ahead: Bytes, sent: Sent, exchange: Arc<Exchange>) -> Self {
        exchange
            .record
            .sent
            .fetch_add(ahead.len() as u64, Ordering::Relaxed);
        let goes_on = sent.body.as_ref().is_some_and(|body| !body.is_end_stream());
        Self {
            ahead,
            rest: goes_on.then_some((sent, exchange)),
        }
    }

    fn body(&self) -> Option<&Incoming> {
        self.rest.as_ref()?.0.body.as_ref()
    }
}

impl HttpBody for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<hyper::Error> {
        if !self.ahead.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.ahead)))));
        }
        let Some((
            Sent {
                body: Some(body), ..
            },
            exchange,
        )) = &mut self.rest
        else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        count(&frame, &exchange.record.sent);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ahead.is_empty() && self.body().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.body().map_or(Some(0), |body| body.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest + self.ahead.len() as u64)
        })
    }
}

pub struct Download {
    body: Body,
    exchange: Arc<Exchange>,
    /// The server drops what it has not sent when a body fails, so it gets a turn to send first.
    failure: Option<Failure>,
    _held: (Loan, Busy),
}

impl Download {
    pub fn new(body: Body, exchange: Arc<Exchange>, line: Loan, busy: Busy) -> Self {
        Self {
            body,
            exchange,
            failure: None,
            _held: (line, busy),
        }
    }
}

impl HttpBody for Download {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Failure> {
        if let Some(failure) = self.failure.take() {
            return Poll::Ready(Some(Err(failure)));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        count(&frame, &self.exchange.record.received);
        let tie = |data| Bytes::from_owner(Queued(data, self.exchange.clone()));
        let failure = match frame.transpose() {
            Ok(frame) => return Poll::Ready(frame.map(|frame| Ok(frame.map_data(tie)))),
            Err(failure) => failure,
        };
        let trouble = format!(
            "the reply from {} was cut off before its end",
            self.exchange.connection.host
        );
        self.exchange
            .record
            .end("failed", &format!("{trouble}: {failure}"));
        self.exchange.report(&trouble);
        self.failure = Some(failure);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

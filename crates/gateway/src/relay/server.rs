//! The HTTP server that a guest talks to, for one connection.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::rt::Executor;
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Sleep, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::body::{Body, whole};
use super::heads;
use crate::Io;
use crate::limits::MAX_HEAD;
use crate::refusal::Refusal;
use crate::sniff::HANDSHAKE;
use crate::tap::{Hook, Tap};

pub const STREAMS: u32 = 100;
/// What one HTTP/2 stream may have on its way. A connection's window is that of all its streams, so that one which
/// stalls holds up no other.
pub const STREAM_WINDOW: u32 = 128 * 1024;
pub const SEND_BUFFER: usize = 64 * 1024;
/// Four times the protocol's default, for fewer trips through the relay.
pub const MAX_FRAME: u32 = 64 * 1024;
const IDLE: Duration = Duration::from_secs(300);
/// A guest that has closed its half may be waiting for the reply or may have gone, and only a write shows which.
const HALF_CLOSED: Duration = Duration::from_secs(30);
const DRAIN: Duration = Duration::from_secs(30);

pub type Reply = Response<Body>;

/// Spawns tasks that end with the guest's connection.
#[derive(Clone)]
pub struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// A request's body. What is left of it when it is dropped is read and thrown away, since a client that is cut off in
/// its upload tends to report that, and not the reply that it was given.
pub struct Sent {
    /// `None` once all of it has been read, and while it is dropped.
    pub body: Option<Incoming>,
    tasks: Tasks,
}

impl Drop for Sent {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) {
            self.tasks.execute(timeout(DRAIN, async move {
                while let Some(Ok(_)) = body.frame().await {}
            }));
        }
    }
}

/// A reply is owed for as long as one of these exists.
#[derive(Clone)]
pub struct Busy(Arc<()>);

pub struct Server {
    h2: bool,
    pub tasks: Tasks,
    busy: Arc<()>,
    close: Notify,
}

impl Server {
    pub fn new(h2: bool) -> (Arc<Self>, DropGuard) {
        let stop = CancellationToken::new();
        (
            Arc::new(Self {
                h2,
                tasks: Tasks(stop.clone()),
                busy: Arc::default(),
                close: Notify::new(),
            }),
            stop.drop_guard(),
        )
    }

    pub fn busy(&self) -> Busy {
        Busy(self.busy.clone())
    }

    pub async fn serve<F: Future<Output = Reply> + Send + 'static>(
        &self,
        guest: Box<dyn Io>,
        answer: impl Fn(Request<Sent>) -> F + Send + Sync,
    ) -> hyper::Result<()> {
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let request = request.map(|body| Sent {
                body: Some(body),
                tasks: self.tasks.clone(),
            });
            let (busy, reply) = (self.busy(), Box::pin(answer(request)));
            async move { Ok::<_, Infallible>((reply.await, busy).0) }
        });
        if !self.h2 {
            let guest = Tap::new(
                guest,
                HalfClose {
                    busy: self.busy(),
                    silence: None,
                    is_blocked: false,
                },
            );
            return http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE)
                .max_buf_size(MAX_HEAD as usize)
                .preserve_header_case(true)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(guest), service)
                .with_upgrades()
                .await;
        }
        let mut serving = pin!(
            http2::Builder::new(self.tasks.clone())
                .max_concurrent_streams(STREAMS)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(STREAM_WINDOW * STREAMS)
                .max_send_buf_size(SEND_BUFFER)
                .max_frame_size(MAX_FRAME)
                .max_header_list_size(MAX_HEAD)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(guest), service)
        );
        tokio::select! {
            done = &mut serving => return done,
            () = self.close.notified() => serving.as_mut().graceful_shutdown(),
        }
        serving.await
    }

    /// The connection takes no more requests after this reply, so a flood of them has to come by new connections.
    pub fn explain(&self, refusal: &Refusal, is_grpc: bool) -> Reply {
        let text = format!("dormouse: {}\n", refusal.reason);
        let mut reply = Response::new(if is_grpc {
            Body::default()
        } else {
            whole(text.clone().into())
        });
        *reply.status_mut() = refusal.status;
        let headers = reply.headers_mut();
        headers.insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        if refusal.status == StatusCode::TOO_MANY_REQUESTS {
            headers.insert(RETRY_AFTER, 1.into());
        }
        if is_grpc {
            super::grpc::explain(headers, refusal.status, text.trim_end());
        }
        if self.h2 {
            self.close.notify_one();
        } else {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }
}

/// Answers the guest's first request with `refusal`.
pub async fn refuse(guest: Box<dyn Io>, h2: bool, refusal: Refusal) -> io::Result<()> {
    let (server, _stop_tasks) = Server::new(h2);
    let answer = |request: Request<Sent>| {
        std::future::ready(server.explain(&refusal, heads::is_grpc(request.headers())))
    };
    timeout(HANDSHAKE, server.serve(guest, answer))
        .await?
        .map_err(io::Error::other)
}

/// What was wrong with a request that the server has refused by itself.
pub fn unreadable(error: &hyper::Error) -> Option<Refusal> {
    let too_large = || {
        format!(
            "a request may have 100 headers, of {} KiB together",
            MAX_HEAD / 1024
        )
    };
    let reason = || {
        if error.is_parse_too_large() {
            too_large()
        } else {
            format!("a request was malformed: {error}")
        }
    };
    error.is_parse().then(|| Refusal::forbidden(reason()))
}

/// Keeps the end of the guest's sending from the server, which would give up on a reply that is under way.
struct HalfClose {
    busy: Busy,
    silence: Option<Pin<Box<Sleep>>>,
    is_blocked: bool,
}

impl Hook for HalfClose {
    fn read(
        &mut self,
        io: Pin<&mut impl AsyncRead>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(io.poll_read(cx, out))?;
        // The server and this hook have one each.
        let is_owed = self.is_blocked || Arc::strong_count(&self.busy.0) > 2;
        if out.filled().len() == before && is_owed {
            ready!(
                self.silence
                    .get_or_insert_with(|| Box::pin(sleep(HALF_CLOSED)))
                    .as_mut()
                    .poll(cx)
            );
        }
        Poll::Ready(Ok(()))
    }

    fn wrote(&mut self, length: Option<usize>) {
        self.is_blocked = length.is_none();
        if let Some(silence) = self.silence.as_mut().filter(|_| length.is_some()) {
            silence
                .as_mut()
                .reset(tokio::time::Instant::now() + HALF_CLOSED);
        }
    }
}

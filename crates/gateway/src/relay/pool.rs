//! The upstream connections of one guest connection.
//!
//! None of them is shared between sandboxes, or outlives the guest's connection.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::http::request::Parts;
use hyper::http::uri::Scheme;
use hyper::rt::Executor;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::AlertDescription;
use tokio::time::{Instant, timeout};

use super::Transport;
use super::heads::{self, Upgrade};
use super::server::{MAX_FRAME, MAX_STREAMS, SEND_BUFFER, STREAM_WINDOW, Tasks};
use super::upload::Upload;
use crate::connection::Connection;
use crate::limits::MAX_HEAD;
use crate::refusal::Refusal;
use crate::sniff::HttpVersion;
use crate::tap::{IgnoreUncleanEof, Tap};
use crate::{Host, Io};

const MAX_IDLE: usize = 8;
/// The wait for an idle connection to become ready. It is ready at once, unless its last request
/// is still being sent.
const READY_TIMEOUT: Duration = Duration::from_millis(50);
const WIDE_STREAM_WINDOW: u32 = 1 << 20;
const WIDE_CONNECTION_WINDOW: u32 = 16 << 20;

pub struct Pool {
    connection: Arc<Connection>,
    tasks: Tasks,
    /// The name that the upstream's certificate must have. With none, requests go in the clear.
    tls_name: Option<Host>,
    guest_transport: Transport,
    guest_version: HttpVersion,
    /// A connection that was dialed before the guest spoke, and has not been used.
    spare: Mutex<Option<Box<dyn Io>>>,
    idle_http1: Mutex<Vec<http1::SendRequest<Upload>>>,
    /// Locked while HTTP/2 is dialed, so that streams which start together share one connection.
    http2: tokio::sync::Mutex<Http2State>,
}

enum Http2State {
    Untried,
    Open(http2::SendRequest<Upload>),
    /// The server chose HTTP/1.1.
    Declined,
    Failed {
        at: Instant,
        refusal: Refusal,
    },
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

enum Acquired {
    New(Sender),
    Reused(Sender),
}

/// The connection that a reply is coming on. Dropping it gives an HTTP/1.1 connection back.
pub struct PooledConnection {
    pool: Arc<Pool>,
    http1: Option<http1::SendRequest<Upload>>,
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        let Some(sender) = self.http1.take() else {
            return;
        };
        let mut idle = self.pool.idle_http1.lock();
        if idle.len() < MAX_IDLE {
            idle.push(sender);
        }
    }
}

/// The outcome of sending a request once. The error has the request if none of it was sent.
type Attempt = Result<(Response<Incoming>, PooledConnection), TrySendError<Request<Upload>>>;

impl Pool {
    pub fn new(
        connection: Arc<Connection>,
        tasks: Tasks,
        guest_transport: Transport,
        guest_version: HttpVersion,
        spare: Option<Box<dyn Io>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            tls_name: upstream_tls_name(&connection, guest_transport),
            connection,
            tasks,
            guest_transport,
            guest_version,
            spare: Mutex::new(spare),
            idle_http1: Mutex::default(),
            http2: tokio::sync::Mutex::new(Http2State::Untried),
        })
    }

    /// Sends a request. If an old connection fails, a request that is safe to repeat is sent again.
    pub async fn send(
        self: &Arc<Self>,
        head: Parts,
        body: Upload,
        upgrade: Option<Upgrade>,
    ) -> Result<(Response<Incoming>, PooledConnection), Refusal> {
        let version = self.preferred_version(&head);
        let may_repeat = body.is_end_stream() && head.method.is_idempotent();
        let sender = match self.acquire(version, upgrade).await? {
            Acquired::New(sender) => return self.last_attempt(sender, head, body).await,
            Acquired::Reused(sender) => sender,
        };

        // A server may close an idle connection at the very moment that it is used again.
        let mut error = match self.attempt(sender, head.clone(), body).await? {
            Ok(sent) => return Ok(sent),
            Err(error) => error,
        };
        let body = match error.take_message() {
            Some(unsent) => unsent.into_body(),
            None if may_repeat => Upload::default(),
            None => return Err(self.failure(error.into_error())),
        };
        tracing::debug!(host = %self.connection.host, "stale connection; sending again");
        self.idle_http1.lock().clear();
        let (Acquired::New(sender) | Acquired::Reused(sender)) =
            self.acquire(version, upgrade).await?;
        self.last_attempt(sender, head, body).await
    }

    fn preferred_version(&self, head: &Parts) -> HttpVersion {
        // If the operator's map takes the guest's TLS away, nothing says whether the server has
        // HTTP/2. But a server that is sent gRPC must have it.
        let loses_tls = self.tls_name.is_none() && self.guest_transport != Transport::Clear;
        if loses_tls && !heads::is_grpc(&head.headers) {
            return HttpVersion::Http1;
        }
        self.guest_version
    }

    async fn last_attempt(
        self: &Arc<Self>,
        sender: Sender,
        head: Parts,
        body: Upload,
    ) -> Result<(Response<Incoming>, PooledConnection), Refusal> {
        let attempt = self.attempt(sender, head, body).await?;
        attempt.map_err(|error| self.failure(error.into_error()))
    }

    async fn attempt(
        self: &Arc<Self>,
        sender: Sender,
        mut head: Parts,
        body: Upload,
    ) -> Result<Attempt, Refusal> {
        let (sent, http1) = match sender {
            Sender::Http1(mut sender) => {
                let has_body = !body.is_end_stream();
                heads::to_http1(&mut head, has_body);
                let sent = sender
                    .try_send_request(Request::from_parts(head, body))
                    .await;
                (sent, Some(sender))
            }
            Sender::Http2(mut sender) => {
                let scheme = if self.tls_name.is_some() {
                    Scheme::HTTPS
                } else {
                    Scheme::HTTP
                };
                heads::to_http2(&mut head, scheme).map_err(|error| self.failure(error))?;
                let sent = sender
                    .try_send_request(Request::from_parts(head, body))
                    .await;
                (sent, None)
            }
        };
        Ok(sent.map(|reply| {
            (
                reply,
                PooledConnection {
                    pool: self.clone(),
                    http1,
                },
            )
        }))
    }

    /// Finds a connection that can take a request, or opens one.
    async fn acquire(
        &self,
        version: HttpVersion,
        upgrade: Option<Upgrade>,
    ) -> Result<Acquired, Refusal> {
        let asked_at = Instant::now();
        let mut state = self.http2.lock().await;
        match &*state {
            Http2State::Open(sender) if upgrade.is_none() && !sender.is_closed() => {
                return Ok(Acquired::Reused(Sender::Http2(sender.clone())));
            }
            // This request has waited for that very attempt, and shares its outcome.
            Http2State::Failed { at, refusal } if *at > asked_at => return Err(refusal.clone()),
            _ => {}
        }

        if version == HttpVersion::Http2 && !matches!(*state, Http2State::Declined) {
            let opened = self.open(HttpVersion::Http2).await;
            *state = match &opened {
                Ok(Sender::Http2(sender)) => Http2State::Open(sender.clone()),
                Ok(Sender::Http1(_)) => Http2State::Declined,
                Err(refusal) => Http2State::Failed {
                    at: Instant::now(),
                    refusal: refusal.clone(),
                },
            };
            return opened.map(Acquired::New);
        }
        drop(state);
        self.acquire_http1().await
    }

    async fn acquire_http1(&self) -> Result<Acquired, Refusal> {
        while let Some(mut sender) = self.take_idle() {
            if becomes_ready(&mut sender).await {
                return Ok(Acquired::Reused(Sender::Http1(sender)));
            }
        }
        let opened = self.open(HttpVersion::Http1).await?;
        // The server may have nothing but HTTP/2.
        if let Sender::Http2(sender) = &opened {
            *self.http2.lock().await = Http2State::Open(sender.clone());
        }
        Ok(Acquired::New(opened))
    }

    fn take_idle(&self) -> Option<http1::SendRequest<Upload>> {
        self.idle_http1.lock().pop()
    }

    /// Opens a connection. Over TLS, the server may choose another `version` than this one.
    async fn open(&self, mut version: HttpVersion) -> Result<Sender, Refusal> {
        let mut spare = self.spare.lock().take();
        loop {
            let is_spare = spare.is_some();
            let socket = match spare.take() {
                Some(socket) => socket,
                None => self.connection.dial().await?,
            };
            let Some(name) = &self.tls_name else {
                return self.handshake(socket, version).await;
            };

            let error = match self
                .connection
                .dialer()
                .secure(socket, name, alpn_offer(version))
                .await
            {
                Ok(socket) => {
                    let chosen = HttpVersion::from_alpn(socket.get_ref().1.alpn_protocol());
                    let socket = Box::new(Tap::new(socket, IgnoreUncleanEof));
                    return self.handshake(socket, chosen).await;
                }
                Err(error) => error,
            };
            match tls_error(&error) {
                Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol))
                    if version == HttpVersion::Http1 =>
                {
                    version = HttpVersion::Http2;
                }
                // The server has closed the spare while it waited for the guest's first request.
                None if is_spare && error.kind() != io::ErrorKind::TimedOut => {}
                _ => return Err(Refusal::unreachable(&self.connection.host, error)),
            }
        }
    }

    async fn handshake(
        &self,
        socket: Box<dyn Io>,
        version: HttpVersion,
    ) -> Result<Sender, Refusal> {
        let sender = match version {
            HttpVersion::Http1 => self.handshake_http1(socket).await,
            HttpVersion::Http2 => self.handshake_http2(socket).await,
        };
        sender.map_err(|error| self.failure(error))
    }

    async fn handshake_http1(&self, socket: Box<dyn Io>) -> hyper::Result<Sender> {
        let mut builder = http1::Builder::new();
        builder
            .max_buf_size(MAX_HEAD as usize)
            .preserve_header_case(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await?;
        self.tasks.execute(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }

    async fn handshake_http2(&self, socket: Box<dyn Io>) -> hyper::Result<Sender> {
        let wide_windows = self.connection.sandbox.quota.wide_windows.clone();
        let wide_permit = wide_windows.try_acquire_owned().ok();
        let (stream_window, connection_window) = if wide_permit.is_some() {
            (WIDE_STREAM_WINDOW, WIDE_CONNECTION_WINDOW)
        } else {
            (STREAM_WINDOW, STREAM_WINDOW * MAX_STREAMS)
        };

        let mut builder = http2::Builder::new(self.tasks.clone());
        builder
            .max_send_buf_size(SEND_BUFFER)
            .max_header_list_size(MAX_HEAD)
            .max_frame_size(MAX_FRAME)
            .initial_stream_window_size(stream_window)
            .initial_connection_window_size(connection_window);
        let (sender, connection) = builder.handshake(TokioIo::new(socket)).await?;
        self.tasks.execute(async move {
            // A failure reaches the requests that it affects.
            let _ = connection.await;
            drop(wide_permit);
        });
        Ok(Sender::Http2(sender))
    }

    /// The refusal names the cause of `error` only if that is an I/O error. Other causes may quote
    /// the server, which may quote a secret.
    fn failure(&self, error: impl std::error::Error) -> Refusal {
        let host = &self.connection.host;
        match error.source() {
            Some(cause) if cause.is::<io::Error>() => {
                Refusal::unreachable(host, format!("{error}: {cause}"))
            }
            _ => Refusal::unreachable(host, &error),
        }
    }
}

/// Requests go upstream as the guest sent them, with TLS or without, unless the operator has
/// mapped the host to one or the other.
fn upstream_tls_name(connection: &Connection, guest_transport: Transport) -> Option<Host> {
    let dialer = connection.dialer();
    let host = &connection.host;
    let uses_tls = match guest_transport {
        Transport::Clear => dialer.maps_to_https(host, connection.port),
        Transport::NamelessTls | Transport::Tls => {
            !dialer.maps_to_plain_http(host, connection.port)
        }
    };
    uses_tls.then(|| dialer.tls_name(host, connection.port).clone())
}

fn alpn_offer(version: HttpVersion) -> Vec<Vec<u8>> {
    match version {
        HttpVersion::Http1 => vec![b"http/1.1".to_vec()],
        HttpVersion::Http2 => vec![b"h2".to_vec(), b"http/1.1".to_vec()],
    }
}

async fn becomes_ready(sender: &mut http1::SendRequest<Upload>) -> bool {
    sender.is_ready() || matches!(timeout(READY_TIMEOUT, sender.ready()).await, Ok(Ok(())))
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

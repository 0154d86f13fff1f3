//! The upstream connections of one guest connection. None is shared between sandboxes, or outlives the guest's.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::http::request::Parts;
use hyper::rt::Executor;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::AlertDescription;
use tokio::time::{Instant, timeout};

use super::body::Upload;
use super::heads;
use super::server::{MAX_FRAME, SEND_BUFFER, STREAM_WINDOW, STREAMS, Tasks};
use crate::connection::Connection;
use crate::limits::MAX_HEAD;
use crate::refusal::Refusal;
use crate::tap::{Lenient, Tap};
use crate::{Host, Io, lock};

const MAX_IDLE: usize = 8;
/// A connection whose reply has ended is ready at once, unless its request is still being sent.
const SETTLE: Duration = Duration::from_millis(50);
const WIDE_STREAM_WINDOW: u32 = 1 << 20;
const WIDE_CONNECTION_WINDOW: u32 = 16 << 20;

pub struct Pool {
    connection: Arc<Connection>,
    tasks: Tasks,
    /// The name that the upstream must prove, unless requests go in the clear.
    name: Option<Host>,
    guest_is_secure: bool,
    guest_is_h2: bool,
    spare: Mutex<Option<Box<dyn Io>>>,
    idle: Mutex<Vec<http1::SendRequest<Upload>>>,
    /// Locked while it is dialled, so that streams which start together share one connection.
    shared: tokio::sync::Mutex<Shared>,
}

enum Shared {
    Unknown,
    Http2(http2::SendRequest<Upload>),
    OnlyHttp1,
    Failed(Instant, Refusal),
}

enum Sender {
    Http1(http1::SendRequest<Upload>),
    Http2(http2::SendRequest<Upload>),
}

/// Gives an HTTP/1.1 connection back when its reply is done with.
pub struct Loan(Option<(Arc<Pool>, http1::SendRequest<Upload>)>);

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some((pool, sender)) = self.0.take() {
            let mut idle = lock(&pool.idle);
            if idle.len() < MAX_IDLE {
                idle.push(sender);
            }
        }
    }
}

impl Pool {
    pub fn new(
        connection: Arc<Connection>,
        tasks: Tasks,
        secure: bool,
        h2: bool,
        spare: Option<Box<dyn Io>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name: connection
                .outlet
                .gateway
                .dialer
                .server_name(&connection.host, connection.port, secure)
                .cloned(),
            guest_is_secure: secure,
            guest_is_h2: h2,
            spare: Mutex::new(spare),
            idle: Mutex::default(),
            shared: Shared::Unknown.into(),
            connection,
            tasks,
        })
    }

    /// Of its causes only the system's is told. Others may quote the server, which may quote a secret.
    fn failed(&self, error: impl std::error::Error) -> Refusal {
        let cause = error
            .source()
            .filter(|cause| cause.is::<io::Error>())
            .map(|cause| format!(": {cause}"));
        Refusal::unreachable(
            &self.connection.host,
            format_args!("{error}{}", cause.unwrap_or_default()),
        )
    }

    pub async fn send(
        self: &Arc<Self>,
        head: Parts,
        body: Upload,
        upgrade: bool,
    ) -> Result<(Response<Incoming>, Loan), Refusal> {
        // In the clear nothing says whether a server has HTTP/2, but one that is sent gRPC must.
        let h2 = self.guest_is_h2
            && (self.name.is_some() || !self.guest_is_secure || heads::is_grpc(&head.headers));
        let may_repeat = body.is_end_stream() && head.method.is_idempotent();
        let (sender, is_old) = self.sender(h2, upgrade).await?;
        if !is_old {
            return self
                .attempt(sender, head, body)
                .await?
                .map_err(|error| self.failed(error.into_error()));
        }
        // A server may close an idle connection at the very moment that it is used again.
        let body = match self.attempt(sender, head.clone(), body).await? {
            Ok(reply) => return Ok(reply),
            Err(mut error) => match error.take_message() {
                Some(unsent) => unsent.into_body(),
                None if may_repeat => Upload::default(),
                None => return Err(self.failed(error.into_error())),
            },
        };
        lock(&self.idle).clear();
        let (sender, _) = self.sender(h2, upgrade).await?;
        self.attempt(sender, head, body)
            .await?
            .map_err(|error| self.failed(error.into_error()))
    }

    async fn attempt(
        self: &Arc<Self>,
        sender: Sender,
        mut head: Parts,
        body: Upload,
    ) -> Result<Result<(Response<Incoming>, Loan), TrySendError<Request<Upload>>>, Refusal> {
        Ok(match sender {
            Sender::Http1(mut sender) => {
                heads::for_http1(&mut head, !body.is_end_stream());
                let reply = sender
                    .try_send_request(Request::from_parts(head, body))
                    .await;
                reply.map(|reply| (reply, Loan(Some((self.clone(), sender)))))
            }
            Sender::Http2(mut sender) => {
                heads::for_http2(&mut head, self.name.is_some())
                    .map_err(|error| self.failed(error))?;
                sender
                    .try_send_request(Request::from_parts(head, body))
                    .await
                    .map(|reply| (reply, Loan(None)))
            }
        })
    }

    /// With whether it has been used before.
    async fn sender(&self, h2: bool, upgrade: bool) -> Result<(Sender, bool), Refusal> {
        let asked = Instant::now();
        let mut shared = self.shared.lock().await;
        match &*shared {
            Shared::Http2(sender) if !upgrade && !sender.is_closed() => {
                return Ok((Sender::Http2(sender.clone()), true));
            }
            Shared::Failed(when, refusal) if *when > asked => return Err(refusal.clone()),
            Shared::OnlyHttp1 => {}
            _ if h2 => {
                let opened = self.open(true).await;
                *shared = match &opened {
                    Ok(Sender::Http2(sender)) => Shared::Http2(sender.clone()),
                    Ok(Sender::Http1(_)) => Shared::OnlyHttp1,
                    Err(refusal) => Shared::Failed(Instant::now(), refusal.clone()),
                };
                return Ok((opened?, false));
            }
            _ => {}
        }
        drop(shared);
        while let Some(mut sender) = { lock(&self.idle).pop() } {
            if sender.is_ready()
                || timeout(SETTLE, sender.ready())
                    .await
                    .is_ok_and(|ready| ready.is_ok())
            {
                return Ok((Sender::Http1(sender), true));
            }
        }
        let opened = self.open(false).await?;
        if let Sender::Http2(sender) = &opened {
            *self.shared.lock().await = Shared::Http2(sender.clone());
        }
        Ok((opened, false))
    }

    async fn open(&self, mut h2: bool) -> Result<Sender, Refusal> {
        let mut spare = lock(&self.spare).take();
        loop {
            let was_spare = spare.is_some();
            let socket = match spare.take() {
                Some(socket) => socket,
                None => self.connection.dial().await?,
            };
            let Some(name) = &self.name else {
                return self.greet(socket, h2).await;
            };
            let offered = h2
                .then_some("h2")
                .into_iter()
                .chain(["http/1.1"])
                .map(Vec::from)
                .collect();
            match self
                .connection
                .outlet
                .gateway
                .dialer
                .secure(socket, name, offered)
                .await
            {
                Ok(socket) => {
                    let h2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
                    return self.greet(Box::new(Tap::new(socket, Lenient)), h2).await;
                }
                Err(error) => {
                    match tls_error(&error) {
                        Some(rustls::Error::AlertReceived(
                            AlertDescription::NoApplicationProtocol,
                        )) if !h2 => h2 = true,
                        // The server has tired of waiting for the guest's first request.
                        None if was_spare && error.kind() != io::ErrorKind::TimedOut => {}
                        _ => return Err(Refusal::unreachable(&self.connection.host, error)),
                    }
                }
            }
        }
    }

    async fn greet(&self, socket: Box<dyn Io>, h2: bool) -> Result<Sender, Refusal> {
        let socket = TokioIo::new(socket);
        if !h2 {
            let mut client = http1::Builder::new();
            client
                .max_buf_size(MAX_HEAD as usize)
                .preserve_header_case(true);
            client
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true);
            let (sender, connection) = client
                .handshake(socket)
                .await
                .map_err(|error| self.failed(error))?;
            self.tasks.execute(connection.with_upgrades());
            return Ok(Sender::Http1(sender));
        }
        let wide = self
            .connection
            .outlet
            .quota
            .wide_windows
            .clone()
            .try_acquire_owned()
            .ok();
        let mut client = http2::Builder::new(self.tasks.clone());
        client
            .max_send_buf_size(SEND_BUFFER)
            .max_header_list_size(MAX_HEAD)
            .max_frame_size(MAX_FRAME);
        client.initial_stream_window_size(if wide.is_some() {
            WIDE_STREAM_WINDOW
        } else {
            STREAM_WINDOW
        });
        client.initial_connection_window_size(if wide.is_some() {
            WIDE_CONNECTION_WINDOW
        } else {
            STREAM_WINDOW * STREAMS
        });
        let (sender, connection) = client
            .handshake(socket)
            .await
            .map_err(|error| self.failed(error))?;
        self.tasks
            .execute(async move { drop((connection.await, wide)) });
        Ok(Sender::Http2(sender))
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

//! Serves a router over TLS, in HTTP/1.1 and HTTP/2.
//!
//! Anyone may connect, so this module bounds how many connections there are, and how long each may
//! stay silent.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::bail;
use axum::body::{Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::HOST;
use axum::http::{HeaderValue, Uri};
use axum::response::Response;
use axum::{Router, middleware};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::{ALPN_CHALLENGE, ALPN_HTTP_2, Https};

const MAX_CONNECTIONS: usize = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may go without a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
/// How long sent data may go unacknowledged, and also how long a client may leave it unread.
const TCP_USER_TIMEOUT_MS: u32 = 600_000;

const MAX_STREAMS: u32 = 256;
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
/// With the default, a few uploads that a guest is slow to take would hold up every other request
/// on their connection.
const CONNECTION_WINDOW_BYTES: u32 = 8 << 20;

/// An extension of every request that came over the server's own TLS.
#[derive(Clone, Copy)]
pub struct OverOwnTls;

/// Accepts connections until this future is dropped. Connections that are open then stay open.
pub async fn serve(https: Arc<Https>, listener: TcpListener, router: Router) {
    let router = router.layer(middleware::map_request(prepare_request));
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));

    while let Ok(permit) = permits.clone().acquire_owned().await {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                // Most likely there is no descriptor to spare, which may pass.
                tracing::debug!(%error, "cannot accept an HTTPS connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };

        let https = https.clone();
        let router = router.clone();
        tokio::spawn(async move {
            if let Err(error) = serve_connection(&https, socket, router).await {
                tracing::debug!(%error, "an HTTPS connection failed");
            }
            drop(permit);
        });
    }
}

/// Marks a request as secure, and gives one in HTTP/2 the shape that it would have in HTTP/1.1.
async fn prepare_request(mut request: Request) -> Request {
    request
        .headers_mut()
        .insert("x-forwarded-proto", HeaderValue::from_static("https"));
    request.extensions_mut().insert(OverOwnTls);

    // HTTP/2 has the host in the URL, and everything after this looks for it in `Host`.
    if let Some(authority) = request.uri().authority()
        && let Ok(host) = HeaderValue::from_str(authority.as_str())
    {
        request.headers_mut().insert(HOST, host);
        let path_and_query = request.uri().path_and_query().cloned();
        *request.uri_mut() = path_and_query.map(Uri::from).unwrap_or_default();
    }
    request
}

async fn serve_connection(https: &Https, socket: TcpStream, router: Router) -> anyhow::Result<()> {
    configure_socket(&socket)?;
    let stream = timeout(HANDSHAKE_TIMEOUT, https.acceptor.accept(socket)).await??;

    let protocol = stream.get_ref().1.alpn_protocol();
    if protocol == Some(ALPN_CHALLENGE) {
        // The certificate in the handshake was the whole answer.
        return Ok(());
    }
    if protocol == Some(ALPN_HTTP_2) {
        return serve_http_2(stream, router).await;
    }
    serve_http_1(stream, router).await
}

fn configure_socket(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    // A phone that leaves the network does not close its connections.
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_user_timeout(socket, TCP_USER_TIMEOUT_MS)?;
    Ok(())
}

async fn serve_http_1(stream: TlsStream<TcpStream>, router: Router) -> anyhow::Result<()> {
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT);
    server
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .with_upgrades()
        .await?;
    Ok(())
}

/// Hyper has no idle timeout for HTTP/2, so this function closes an idle connection itself.
async fn serve_http_2(stream: TlsStream<TcpStream>, router: Router) -> anyhow::Result<()> {
    let activity = Activity::default();
    let routes = TowerToHyperService::new(router);
    let service = service_fn(|request: Request<Incoming>| {
        let in_flight = activity.begin_request();
        let responding = routes.call(request);
        async move {
            let response = responding.await;
            response.map(|response| hold_until_sent(response, in_flight))
        }
    });

    let mut server = http2::Builder::new(TokioExecutor::new());
    server
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    let mut connection = pin!(server.serve_connection(TokioIo::new(stream), service));

    let mut is_closing = false;
    loop {
        if let Ok(ended) = timeout(IDLE_TIMEOUT, connection.as_mut()).await {
            return Ok(ended?);
        }
        if activity.was_active() {
            continue;
        }
        if is_closing {
            bail!("the client did not close its idle connection");
        }
        connection.as_mut().graceful_shutdown();
        is_closing = true;
    }
}

/// Tells whether an HTTP/2 connection is in use.
#[derive(Default)]
struct Activity {
    has_new_request: AtomicBool,
    /// Each request that is in flight holds a clone.
    in_flight: Arc<()>,
}

impl Activity {
    /// The request counts as in flight until the returned value is dropped.
    fn begin_request(&self) -> Arc<()> {
        self.has_new_request.store(true, Ordering::Relaxed);
        self.in_flight.clone()
    }

    /// Whether a request has begun since the last call, or one is still in flight.
    fn was_active(&self) -> bool {
        let had_request = self.has_new_request.swap(false, Ordering::Relaxed);
        had_request || Arc::strong_count(&self.in_flight) > 1
    }
}

/// Makes a response's body own `in_flight`, so that it is dropped only once the body is.
fn hold_until_sent(
    response: Response,
    in_flight: Arc<()>,
) -> Response<impl HttpBody<Data = Bytes, Error = axum::Error>> {
    response.map(|body| {
        body.map_frame(move |frame| {
            let _held = &in_flight;
            frame
        })
    })
}

//! Takes connections from anyone, so it bounds how many there are and how long each may say nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::HOST;
use axum::{Router, middleware};
use http_body_util::BodyExt;
use hyper::service::Service;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::{CHALLENGE, Https};

const MAX_CONNECTIONS: usize = 4096;
const MAX_STREAMS: u32 = 256;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);
const HEAD_PATIENCE: Duration = Duration::from_secs(30);
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// Also how long a client may leave an answer unread.
const UNANSWERED_MS: u32 = 600_000;

/// In the extensions of a request that came over the server's own TLS.
#[derive(Clone, Copy)]
pub struct Secure;

/// Connections that are open stay so when this is dropped.
pub async fn serve(https: Arc<Https>, listener: TcpListener, router: Router) {
    let router = router.layer(middleware::map_request(async |mut request: Request| {
        request
            .headers_mut()
            .insert("x-forwarded-proto", HeaderValue::from_static("https"));
        request.extensions_mut().insert(Secure);
        // HTTP/2 has the host in the URL, and everything after this looks for it where HTTP/1.1 does.
        if let Some(Ok(host)) = request.uri().authority().map(|host| host.as_str().parse()) {
            request.headers_mut().insert(HOST, host);
            *request.uri_mut() = request
                .uri()
                .path_and_query()
                .cloned()
                .map(Into::into)
                .unwrap_or_default();
        }
        request
    }));
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await; // There is no descriptor to spare.
            continue;
        };
        let (https, router) = (https.clone(), router.clone());
        tokio::spawn(async move { (converse(&https, socket, router).await, drop(place)) });
    }
}

/// A failure is the client's business.
async fn converse(https: &Https, socket: TcpStream, router: Router) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    // A phone that has gone says nothing of it.
    sockopt::set_socket_keepalive(&socket, true)
        .and(sockopt::set_tcp_keepidle(&socket, PROBE_AFTER))
        .ok()?;
    sockopt::set_tcp_user_timeout(&socket, UNANSWERED_MS).ok()?;
    let stream = tokio::time::timeout(HANDSHAKE_PATIENCE, https.acceptor.accept(socket))
        .await
        .ok()?
        .ok()?;
    if stream.get_ref().1.alpn_protocol() == Some(CHALLENGE) {
        return Some(());
    }
    if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
        return converse_in_h2(stream, router).await;
    }
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_PATIENCE);
    http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
        .with_upgrades()
        .await
        .ok()
}

/// It is closed once it has had no request under way for a while, as one in HTTP/1.1 is.
async fn converse_in_h2(
    stream: tokio_rustls::server::TlsStream<TcpStream>,
    router: Router,
) -> Option<()> {
    let (busy, routes) = (Arc::new(()), TowerToHyperService::new(router));
    let (asked, work) = (AtomicBool::new(false), Arc::downgrade(&busy));
    let service = hyper::service::service_fn(|request| {
        asked.store(true, Ordering::Relaxed);
        let (answer, work) = (routes.call(request), work.upgrade());
        // The answer's body holds the mark for as long as it is being sent.
        async move {
            answer
                .await
                .map(|answer| answer.map(|body| body.map_frame(move |frame| (frame, &work).0)))
        }
    });
    let mut http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS);
    // With the default, a few uploads that a guest is slow to take would hold up every call on the connection.
    http.initial_stream_window_size(1 << 20)
        .initial_connection_window_size(8 << 20);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    let mut is_closing = false;
    loop {
        match tokio::time::timeout(HEAD_PATIENCE, connection.as_mut()).await {
            Ok(ended) => return ended.ok(),
            Err(_) if asked.swap(false, Ordering::Relaxed) || Arc::strong_count(&busy) > 1 => {}
            Err(_) if is_closing => return None,
            Err(_) => (is_closing, ()) = (true, connection.as_mut().graceful_shutdown()),
        }
    }
}

//! The pooled HTTP/1.1 client for the server's own requests.
//!
//! Every new connection comes from the guarded dialer. The pool's key is the transport that is
//! really used, with the host and port, so a request that needs TLS never gets a plain connection.
//!
//! A connection that the server has closed leaves the pool at once. If the close crosses a request
//! on the wire, the request is sent again only if its method is idempotent.

mod connector;
mod error;
mod redirect;

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue};
use hyper::http::Extensions;
use hyper::http::uri::PathAndQuery;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use self::connector::{ConnectionHistory, Connector};
pub use self::connector::{destination, dial};
pub use self::error::{MAX_REPLY, RequestError};
pub use self::redirect::{FinalReply, RedirectError, follow_redirects};
use crate::Io;
use crate::dial::Dialer;

/// Node, Apache and uvicorn close a connection that has been idle for five seconds. A POST that
/// crossed such a close could not be sent again, so the pool lets go of connections before then.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_IDLE_PER_HOST: usize = 8;

/// When a request with an `http` URL is sent in the clear.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PlainHttp {
    /// Only where the operator has mapped the host to plain HTTP, so the request may hold a secret.
    OnlyIfMapped,
    /// Unless the operator has mapped the host to HTTPS.
    Allowed,
}

pub struct Client {
    dialer: Arc<Dialer>,
    pool: legacy::Client<Connector, Full<Bytes>>,
}

impl Client {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_PER_HOST)
            .build(Connector(dialer.clone()));
        Self { dialer, pool }
    }

    pub async fn request(
        &self,
        mut request: Request<Vec<u8>>,
        plain_http: PlainHttp,
    ) -> Result<Response<Incoming>, RequestError> {
        let effective_uri = self.effective_uri(request.uri(), plain_http)?;
        set_host_header(&mut request)?;
        *request.uri_mut() = effective_uri;
        let request = request.map(Full::<Bytes>::from);

        // Each repeat has used up one old connection, and a failure on a new one is final.
        loop {
            match self.pool.request(request.clone()).await {
                Ok(reply) => {
                    if let Some(history) = reply.extensions().get::<ConnectionHistory>() {
                        history.record_reply();
                    }
                    return Ok(reply);
                }
                Err(error) if request.method().is_idempotent() && was_on_old_connection(&error) => {
                    let host = request.uri().host();
                    tracing::debug!(host, "a pooled connection was stale; sending again");
                }
                Err(error) => return Err(explain(&error)),
            }
        }
    }

    /// `uri` with the scheme and the port that the connection will really have.
    fn effective_uri(&self, uri: &Uri, plain_http: PlainHttp) -> Result<Uri, RequestError> {
        let (host, http_port) = destination(uri, 80)?;
        let https_port = uri.port_u16().unwrap_or(443);

        let asks_for_plain = plain_http == PlainHttp::Allowed && uri.scheme_str() == Some("http");
        let (scheme, port) = if asks_for_plain && !self.dialer.maps_to_https(&host, http_port) {
            ("http", http_port)
        } else if self.dialer.maps_to_plain_http(&host, https_port) {
            ("http", https_port)
        } else {
            ("https", https_port)
        };

        let path = uri.path_and_query().map_or("/", PathAndQuery::as_str);
        let effective = format!("{scheme}://{}:{port}{path}", host.bracketed());
        effective.parse::<Uri>().map_err(RequestError::malformed)
    }
}

fn was_on_old_connection(error: &legacy::Error) -> bool {
    let Some(connection) = error.connect_info() else {
        return false;
    };
    let mut extras = Extensions::new();
    connection.get_extras(&mut extras);
    extras
        .get::<ConnectionHistory>()
        .is_some_and(ConnectionHistory::has_replied)
}

/// The pool's own errors say little, and keep the connector's or hyper's as their cause.
fn explain(error: &legacy::Error) -> RequestError {
    let Some(cause) = error.source() else {
        return RequestError::interrupted(error);
    };
    match cause.downcast_ref::<RequestError>() {
        Some(from_connector) => from_connector.clone(),
        None => RequestError::interrupted(cause),
    }
}

/// Sends one request, which has a whole URL, on a connection that already leads to its host.
pub async fn send_on(
    socket: impl Io,
    mut request: Request<Vec<u8>>,
) -> Result<Response<Incoming>, RequestError> {
    set_host_header(&mut request)?;
    *request.uri_mut() = path_and_query(request.uri());

    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await;
    let (mut sender, connection) = handshake.map_err(RequestError::interrupted)?;
    // The task ends once the reply has been read or dropped.
    tokio::spawn(connection);

    let request = request.map(Full::<Bytes>::from);
    sender
        .send_request(request)
        .await
        .map_err(RequestError::interrupted)
}

fn set_host_header<B>(request: &mut Request<B>) -> Result<(), RequestError> {
    let authority = request.uri().authority().ok_or(RequestError::NoHost)?;
    let host = HeaderValue::from_str(authority.as_str()).map_err(RequestError::malformed)?;
    request.headers_mut().insert(HOST, host);
    Ok(())
}

/// `uri` without its scheme and host.
pub fn path_and_query(uri: &Uri) -> Uri {
    uri.path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from)
}

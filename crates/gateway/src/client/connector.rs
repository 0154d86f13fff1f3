//! Opens the pool's connections through the guarded dialer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use hyper::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;

use super::error::RequestError;
use crate::dial::{DialRequest, Dialer};
use crate::{Host, Io};

/// Connects to `host` for the server itself. The address guard applies, but no sandbox's policy.
pub async fn dial(dialer: &Dialer, host: &Host, port: u16) -> Result<Box<dyn Io>, RequestError> {
    let lookups = Arc::new(Semaphore::new(1));
    let request = DialRequest {
        host,
        port,
        denying_rule: &|_| None,
        lookups: &lookups,
    };
    match dialer.connect(&request).await {
        Ok(dialed) => Ok(dialed.socket),
        Err(refusal) => {
            tracing::debug!(%host, port, reason = %refusal.reason, "the server cannot connect");
            Err(RequestError::from_refusal(refusal))
        }
    }
}

/// The host of `uri`, and its port or else `default_port`.
pub fn destination(uri: &Uri, default_port: u16) -> Result<(Host, u16), RequestError> {
    let authority = uri.authority().ok_or(RequestError::NoHost)?;
    let host = authority
        .host()
        .parse::<Host>()
        .map_err(RequestError::malformed)?;
    Ok((host, authority.port_u16().unwrap_or(default_port)))
}

/// Connects to a URL's host, with verified TLS unless the scheme is `http`.
#[derive(Clone)]
pub struct Connector(pub Arc<Dialer>);

impl Connector {
    async fn open(self, uri: Uri) -> Result<TokioIo<Box<dyn Io>>, RequestError> {
        let dialer = &self.0;
        let (host, port) = destination(&uri, 443)?;
        let mut socket = dial(dialer, &host, port).await?;
        if uri.scheme_str() != Some("http") {
            let name = dialer.tls_name(&host, port);
            let secured = dialer.secure(socket, name, Vec::new()).await;
            socket = Box::new(secured.map_err(RequestError::tls)?);
        }
        Ok(TokioIo::new(socket))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Io>>;
    type Error = RequestError;
    type Future = BoxFuture<'static, Result<Self::Response, RequestError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), RequestError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().open(uri))
    }
}

/// Whether one connection has brought a reply yet. The pool attaches it to replies and errors.
#[derive(Clone, Default)]
pub struct ConnectionHistory(Arc<AtomicBool>);

impl ConnectionHistory {
    pub fn record_reply(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn has_replied(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Connection for Box<dyn Io> {
    /// The pool calls this once for each new connection.
    fn connected(&self) -> Connected {
        Connected::new().extra(ConnectionHistory::default())
    }
}

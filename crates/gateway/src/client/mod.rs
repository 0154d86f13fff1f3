//! Requests of the server's own, to addresses that a user has supplied. They pass the same guard as a guest's.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;

use crate::audit::Record;
use crate::dial::Call;
use crate::refusal::Refusal;
use crate::{Gateway, Host, Io, Outlet};

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 8 << 20;

impl Gateway {
    /// Sends it over verified TLS, and follows no redirect. Returns the reply, or why there is none.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Bytes>, String> {
        tokio::time::timeout(PATIENCE, self.exchange(request))
            .await
            .map_err(|_| "it gave no answer in time")?
    }

    async fn exchange(&self, request: Request<Vec<u8>>) -> Result<Response<Bytes>, String> {
        let (head, body) = self.open(request).await?.into_parts();
        let cut = |_| format!("its answer is cut short, or over {} MiB", MAX_REPLY >> 20);
        Ok(Response::from_parts(
            head,
            Limited::new(body, MAX_REPLY)
                .collect()
                .await
                .map_err(cut)?
                .to_bytes(),
        ))
    }

    /// The same for a reply of any size, and with no time limit. An `http` URL is in the clear only where the operator
    /// has mapped its host so.
    pub async fn open(&self, request: Request<Vec<u8>>) -> Result<Response<Incoming>, String> {
        let (host, port) = destination(&request, 443)?;
        let socket = self.dial(&host, port).await?;
        match self.dialer.server_name(&host, port, true) {
            Some(name) => {
                ask(
                    self.dialer
                        .secure(socket, name, Vec::new())
                        .await
                        .map_err(text)?,
                    request,
                )
                .await
            }
            None => ask(socket, request).await,
        }
    }

    /// The same for a request that holds no secret, so that an `http` URL is always in the clear.
    pub async fn open_as_it_says(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Incoming>, String> {
        let (host, port) = destination(&request, 80)?;
        match request.uri().scheme_str() == Some("http")
            && self.dialer.server_name(&host, port, false).is_none()
        {
            true => ask(self.dial(&host, port).await?, request).await,
            false => self.open(request).await,
        }
    }

    /// A connection for a protocol that is not HTTP.
    pub async fn dial(&self, host: &Host, port: u16) -> Result<Box<dyn Io>, String> {
        let call = Call {
            host,
            port,
            denies: &|_| None,
            look_ups: &Arc::new(Semaphore::new(1)),
        };
        Ok(self
            .dialer
            .tcp(&call)
            .await
            .map_err(|refusal| refusal.reason)?
            .socket)
    }

    /// Starts TLS on one, verified against `host`.
    pub async fn secure(&self, socket: Box<dyn Io>, host: &Host) -> Result<Box<dyn Io>, String> {
        Ok(Box::new(
            self.dialer
                .secure(socket, host, Vec::new())
                .await
                .map_err(|error| format!("TLS with {host} failed: {error}"))?,
        ))
    }
}

impl Outlet {
    /// Whether the sandbox's policy allows a request that is to be made elsewhere in its name, or with no `method` any
    /// to that host. A refusal is logged and asked about as its own would be.
    pub async fn admits(
        &self,
        host: &str,
        port: u16,
        method: Option<&str>,
        path: &str,
    ) -> Result<(), String> {
        let (name, terms) = (
            host.parse::<Host>().map_err(text)?,
            self.grant.terms().await?,
        );
        let judged = match method {
            Some(method) => terms
                .judge
                .request(&name, port, &method.parse().map_err(text)?, path),
            None => terms.judge.connection(&name, port),
        };
        let Err(denial) = judged else {
            terms
                .judge
                .once(&name, port)
                .for_each(|rule| self.grant.used_once(rule));
            return Ok(());
        };
        let refusal = Refusal::by_policy(denial, &name, &*self.grant).await;
        Record::new(&self.log, "connection", host, port).refuse(&refusal);
        Err(refusal.reason)
    }

    /// Makes a request as a program in the sandbox would: under its policy, and in its audit log.
    pub async fn request(
        self: Arc<Self>,
        request: Request<Vec<u8>>,
    ) -> Result<Response<Incoming>, String> {
        let is_secure = request.uri().scheme_str() == Some("https");
        let (host, port) = destination(&request, if is_secure { 443 } else { 80 })?;
        let ((near, far), gateway, name) = (
            tokio::io::duplex(64 * 1024),
            self.gateway.clone(),
            host.to_string(),
        );
        tokio::spawn(async move { self.serve(host.as_str(), port, far).await });
        match is_secure {
            true => {
                ask(
                    gateway
                        .inward
                        .connect(name.try_into().map_err(text)?, near)
                        .await
                        .map_err(text)?,
                    request,
                )
                .await
            }
            false => ask(near, request).await,
        }
    }
}

fn destination(request: &Request<Vec<u8>>, usual_port: u16) -> Result<(Host, u16), String> {
    let authority = request.uri().authority().ok_or("the URL has no host")?;
    Ok((
        authority.host().parse().map_err(text)?,
        authority.port_u16().unwrap_or(usual_port),
    ))
}

/// Sends a request with a whole URL on a connection that leads there.
pub async fn ask(
    socket: impl Io,
    mut request: Request<Vec<u8>>,
) -> Result<Response<Incoming>, String> {
    let uri = request.uri().clone();
    let host = HeaderValue::from_str(uri.authority().ok_or("the URL has no host")?.as_str())
        .map_err(text)?;
    request.headers_mut().insert(HOST, host);
    *request.uri_mut() = uri
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket))
        .await
        .map_err(text)?;
    // It ends once the reply has been read or dropped.
    tokio::spawn(connection);
    sender
        .send_request(request.map(|body| Full::new(Bytes::from(body))))
        .await
        .map_err(text)
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

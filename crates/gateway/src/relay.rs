//! Relays a guest's HTTP requests to one host, putting secrets in the place of their placeholders.
//! Bodies stream in both directions; nothing is held back.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use secrecy::ExposeSecret;
use tokio::sync::Mutex;

use crate::dialer::Refusal;
use crate::{Gateway, Grant, Host, Io, Secret};

/// Bounds a request's head, and what one connection buffers.
const MAX_BUFFER: usize = 128 * 1024;

type Reply = Response<BoxBody<Bytes, hyper::Error>>;

pub struct Relay {
    gateway: Arc<Gateway>,
    grant: Arc<dyn Grant>,
    host: Host,
    port: u16,
    /// Whether the guest used TLS. A request that it was willing to send in the clear gets no secret.
    secure: bool,
    upstream: Mutex<Option<SendRequest<Incoming>>>,
}

async fn serve<F: Future<Output = Reply> + Send + 'static>(
    guest: impl Io,
    answer: impl Fn(Request<Incoming>) -> F,
) -> io::Result<()> {
    let service = service_fn(|request| {
        let reply = answer(request);
        async { Ok::<_, Infallible>(reply.await) }
    });
    hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(std::time::Duration::from_secs(300))
        .max_buf_size(MAX_BUFFER)
        .preserve_header_case(true)
        .serve_connection(TokioIo::new(guest), service)
        .with_upgrades()
        .await
        .map_err(io::Error::other)
}

pub async fn refuse(guest: impl Io, refusal: Refusal) -> io::Result<()> {
    serve(guest, |_| std::future::ready(explain(&refusal))).await
}

fn explain(refusal: &Refusal) -> Reply {
    let text = Full::from(format!("dormouse: {}\n", refusal.reason));
    let mut reply = Response::new(text.map_err(|never| match never {}).boxed());
    *reply.status_mut() = refusal.status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    reply
}

impl Relay {
    pub fn new(gateway: Arc<Gateway>, grant: Arc<dyn Grant>, host: Host, port: u16, secure: bool) -> Arc<Self> {
        Arc::new(Self { gateway, grant, host, port, secure, upstream: Mutex::default() })
    }

    pub async fn serve(self: Arc<Self>, guest: impl Io) -> io::Result<()> {
        serve(guest, |request| {
            let relay = self.clone();
            async move { relay.relay(request).await.unwrap_or_else(|refusal| explain(&refusal)) }
        })
        .await
    }

    async fn relay(&self, mut request: Request<Incoming>) -> Result<Reply, Refusal> {
        self.check(&request)?;
        let mut secrets = self.grant.secrets().await.map_err(|error| Refusal::unreachable(&self.host, error))?;
        secrets.retain(|secret| self.secure && secret.hosts.iter().any(|pattern| pattern.matches(&self.host)));
        let used = swap(request.headers_mut(), &secrets)?;

        let grant = used.is_some().then(|| self.grant.clone());
        let report = move |trouble: String| grant.iter().for_each(|grant| grant.report(trouble.clone()));
        let from_guest = hyper::upgrade::on(&mut request);
        let mut reply = self.send(request).await.inspect_err(|refusal| report(refusal.reason.clone()))?;

        let (host, status) = (self.host.clone(), reply.status());
        match (status.as_u16(), used) {
            (101, _) => drop(tokio::spawn(join(from_guest, hyper::upgrade::on(&mut reply)))),
            (401, Some(name)) => report(format!("{host} answered {status}: it does not accept the secret {name}")),
            (429 | 500.., _) => report(format!("{host} answered {status}")),
            _ => {}
        }
        let broke = move |error| {
            report(format!("the reply from {host} was cut off before its end"));
            error
        };
        Ok(reply.map(|body| body.map_err(broke).boxed()))
    }

    /// On a shared server, a request that names another host would take the secret there.
    fn check(&self, request: &Request<Incoming>) -> Result<(), Refusal> {
        let is_ours = |value: &HeaderValue| {
            let authority = Authority::try_from(value.as_bytes()).ok().filter(|_| !value.as_bytes().contains(&b'@'));
            authority.and_then(|authority| authority.host().parse::<Host>().ok()).as_ref() == Some(&self.host)
        };
        let named: Vec<_> = request.headers().get_all(HOST).iter().collect();
        if !matches!(named[..], [one] if is_ours(one)) || request.uri().authority().is_some() {
            return Err(Refusal::forbidden(format!(
                "this connection is to {}, and the request names another host",
                self.host
            )));
        }
        if matches!(*request.method(), Method::TRACE | Method::CONNECT) {
            let reason = format!("{} requests are not relayed", request.method());
            return Err(Refusal { status: StatusCode::METHOD_NOT_ALLOWED, reason });
        }
        Ok(())
    }

    async fn send(&self, mut request: Request<Incoming>) -> Result<Response<Incoming>, Refusal> {
        let failed = |error: hyper::Error| Refusal::unreachable(&self.host, error);
        let mut upstream = self.upstream.lock().await;
        if let Some(sender) = upstream.as_mut()
            && sender.ready().await.is_ok()
        {
            match sender.try_send_request(request).await {
                Ok(reply) => return Ok(reply),
                // The server had closed the idle connection, and none of the request went out.
                Err(mut error) => request = error.take_message().ok_or_else(|| failed(error.into_error()))?,
            }
        }
        let socket = TokioIo::new(self.gateway.dialer.http(&self.host, self.port).await?);
        let mut client = hyper::client::conn::http1::Builder::new();
        let (sender, connection) =
            client.max_buf_size(MAX_BUFFER).preserve_header_case(true).handshake(socket).await.map_err(failed)?;
        tokio::spawn(connection.with_upgrades());
        upstream.insert(sender).send_request(request).await.map_err(failed)
    }
}

/// Returns the name of a secret that it used, if any.
fn swap<'a>(headers: &mut HeaderMap, secrets: &'a [Secret]) -> Result<Option<&'a str>, Refusal> {
    let mut used = None;
    for value in headers.values_mut() {
        for secret in secrets {
            let Some(text) = value.to_str().ok().filter(|text| text.contains(&secret.placeholder)) else { continue };
            *value = HeaderValue::try_from(text.replace(&secret.placeholder, secret.value.expose_secret()))
                .map_err(|_| Refusal::forbidden(format!("the secret {} cannot stand in a header", secret.name)))?;
            value.set_sensitive(true);
            used = Some(secret.name.as_str());
        }
    }
    Ok(used)
}

async fn join(guest: hyper::upgrade::OnUpgrade, upstream: hyper::upgrade::OnUpgrade) -> io::Result<()> {
    let (guest, upstream) = tokio::try_join!(guest, upstream).map_err(io::Error::other)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(upstream)).await.map(drop)
}

//! How a build reaches registries: as a sandbox would, through the gateway's address guard and the
//! operator's map. A build blocks, so this module also turns async bodies into readers.
//!
//! Requests go through the gateway's pooled client. The exception is a registry that the operator
//! names on loopback, which the guard would refuse: each request to it gets its own connection.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use bytes::{Buf, Bytes};
use dormouse_gateway::{follow_redirects, send_on};
use dormouse_oci::{Reply, Transport, Unreachable};
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::BuildJob;

/// The limit for a reply's head, and then for each chunk of its body.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 8;

/// A blocking reader of the chunks that an async function returns.
pub struct Chunks<F> {
    next: F,
    /// The limit for each call of `next`.
    timeout: Duration,
    runtime: Handle,
    stop: CancellationToken,
    /// What is left of the current chunk, or `None` after the last.
    chunk: Option<Bytes>,
}

impl<F: AsyncFnMut() -> io::Result<Option<Bytes>>> Chunks<F> {
    pub fn new(work: &BuildJob, timeout: Duration, next: F) -> Self {
        Self {
            next,
            timeout,
            runtime: work.runtime.clone(),
            stop: work.stop.clone(),
            chunk: Some(Bytes::new()),
        }
    }

    fn wait_for_chunk(&mut self) -> io::Result<Option<Bytes>> {
        let next = async { timeout(self.timeout, (self.next)()).await };
        match self.runtime.block_on(self.stop.run_until_cancelled(next)) {
            Some(Ok(chunk)) => chunk,
            Some(Err(elapsed)) => Err(elapsed.into()),
            // The build has been stopped.
            None => Err(io::ErrorKind::TimedOut.into()),
        }
    }
}

impl<F: AsyncFnMut() -> io::Result<Option<Bytes>>> Read for Chunks<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.as_ref().is_some_and(Bytes::is_empty) {
            self.chunk = self.wait_for_chunk()?;
        }
        match &mut self.chunk {
            Some(chunk) => chunk.reader().read(buffer),
            None => Ok(0),
        }
    }
}

impl Transport for BuildJob {
    fn send(&self, request: Request<Vec<u8>>, on_loopback: bool) -> anyhow::Result<Reply> {
        // Only the operator may name the host's own services.
        let may_use_loopback = on_loopback && self.builds.library.is_operator(&self.owner);
        let url = Url::parse(&request.uri().to_string())?;
        let headers = request.headers().clone();
        let following = follow_redirects(url, headers, MAX_REDIRECTS, |request| {
            self.send_once(request, may_use_loopback)
        });
        let followed = self.wait(following)??;

        Ok(followed.reply.map(|mut body| {
            let next = async move || next_chunk(&mut body).await;
            Box::new(Chunks::new(self, TIMEOUT, next)) as Box<dyn Read>
        }))
    }
}

impl BuildJob {
    /// Makes one request. Any failure is marked as [`Unreachable`].
    async fn send_once(
        &self,
        request: Request<Vec<u8>>,
        may_use_loopback: bool,
    ) -> anyhow::Result<Response<Incoming>> {
        let unreachable = Unreachable::new(request.uri().host().unwrap_or_default());
        let sent = match timeout(TIMEOUT, self.open_request(request, may_use_loopback)).await {
            Ok(sent) => sent,
            Err(elapsed) => Err(elapsed).context("it gave no answer in time"),
        };
        sent.context(unreachable)
    }

    async fn open_request(
        &self,
        request: Request<Vec<u8>>,
        may_use_loopback: bool,
    ) -> anyhow::Result<Response<Incoming>> {
        if may_use_loopback && let Some(address) = loopback_address(request.uri()) {
            let socket = TcpStream::connect(address).await?;
            return Ok(send_on(socket, request).await?);
        }
        Ok(self.builds.gateway.open(request).await?)
    }
}

/// Where `uri` leads, if that is on loopback. A registry there speaks plain HTTP.
fn loopback_address(uri: &Uri) -> Option<SocketAddr> {
    let address: IpAddr = match uri.host()? {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        host => host.trim_matches(['[', ']']).parse().ok()?,
    };
    if !address.is_loopback() {
        return None;
    }
    Some(SocketAddr::new(address, uri.port_u16().unwrap_or(80)))
}

/// Trailers count as an empty chunk.
async fn next_chunk(body: &mut Incoming) -> io::Result<Option<Bytes>> {
    match body.frame().await {
        Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
        Some(Err(error)) => Err(io::Error::other(error)),
        None => Ok(None),
    }
}

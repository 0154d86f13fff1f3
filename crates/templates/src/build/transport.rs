//! How a build reaches registries: as a sandbox would, through the gateway's guard and the operator's mappings.

use std::io::{self, Read};
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::{Buf, Bytes};
use dormouse_oci::{Reply, Transport};
use http::Request;
use http_body_util::BodyExt;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::Work;

const PATIENCE: Duration = Duration::from_secs(60);

/// Blocks on each call of `next`, for so long at most.
pub struct Chunks<F> {
    next: F,
    patience: Duration,
    runtime: Handle,
    stop: CancellationToken,
    chunk: Option<Bytes>,
}

impl<F: AsyncFnMut() -> io::Result<Option<Bytes>>> Chunks<F> {
    pub fn new(work: &Work, patience: Duration, next: F) -> Self {
        Self {
            next,
            patience,
            runtime: work.runtime.clone(),
            stop: work.stop.clone(),
            chunk: Some(Bytes::new()),
        }
    }
}

impl<F: AsyncFnMut() -> io::Result<Option<Bytes>>> Read for Chunks<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.as_ref().is_some_and(Bytes::is_empty) {
            let next = async { tokio::time::timeout(self.patience, (self.next)()).await };
            self.chunk = self
                .runtime
                .block_on(self.stop.run_until_cancelled(next))
                .ok_or(io::ErrorKind::TimedOut)???;
        }
        self.chunk
            .as_mut()
            .map_or(Ok(0), |chunk| chunk.reader().read(buffer))
    }
}

impl Transport for Work {
    fn send(&self, request: Request<Vec<u8>>, on_loopback: bool) -> anyhow::Result<Reply> {
        let open = async {
            // The host's own services are the operator's alone to name.
            if !(on_loopback && self.builds.library.is_operator(&self.owner)) {
                return self
                    .builds
                    .gateway
                    .open(request)
                    .await
                    .map_err(|why| anyhow!(why));
            }
            let host = request
                .uri()
                .host()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .replace("localhost", "127.0.0.1");
            let socket = TcpStream::connect((
                host.parse::<std::net::IpAddr>()?,
                request.uri().port_u16().unwrap_or(80),
            ))
            .await?;
            dormouse_gateway::ask(socket, request)
                .await
                .map_err(|why| anyhow!(why))
        };
        let reply = self
            .wait(async { tokio::time::timeout(PATIENCE, open).await })?
            .context("it gave no answer in time")??;
        Ok(reply.map(|mut body| {
            let next = async move || {
                let frame = body.frame().await.transpose().map_err(io::Error::other)?;
                Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
            };
            Box::new(Chunks::new(self, PATIENCE, next)) as Box<dyn Read>
        }))
    }
}

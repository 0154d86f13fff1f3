//! The link on vsock or on a Unix socket. A snapshot or a new server ends connections and keeps
//! listeners, so the host connects again after each.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use dormouse_link::{Link, LinkError, VSOCK_PORT};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::container;

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

pub async fn carry_on_vsock(link: &Link) -> io::Result<Infallible> {
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))?;
    let accept = async || -> io::Result<_> {
        loop {
            let (pipe, peer) = listener.accept().await?;
            if peer.cid() == VMADDR_CID_HOST {
                return Ok(pipe);
            }
        }
    };
    carry(link, accept).await
}

pub async fn carry_on_unix(link: &Link) -> io::Result<Infallible> {
    let listener = container::link_listener()?;
    let accept = async || -> io::Result<_> {
        let (pipe, _) = listener.accept().await?;
        Ok(pipe)
    };
    carry(link, accept).await
}

/// Runs the link over the newest of the host's connections, since the end of the one before may
/// never be seen.
async fn carry<P: AsyncRead + AsyncWrite + Send + Unpin>(
    link: &Link,
    accept: impl AsyncFn() -> io::Result<P>,
) -> io::Result<Infallible> {
    let mut pipe = next_connection(&accept).await;
    loop {
        pipe = tokio::select! {
            newer = next_connection(&accept) => newer,
            error = link.run(pipe) => {
                if !matches!(error, LinkError::Cut(_)) {
                    eprintln!("init: {error}");
                }
                next_connection(&accept).await
            }
        };
    }
}

async fn next_connection<P>(accept: &impl AsyncFn() -> io::Result<P>) -> P {
    loop {
        match accept().await {
            Ok(pipe) => return pipe,
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

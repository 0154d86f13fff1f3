//! The link on vsock or on a Unix socket. A snapshot or a new server ends connections and keeps listeners, so the host
//! connects again after each.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use dormouse_link::{Link, LinkError, VSOCK_PORT};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

pub async fn carry_on_vsock(link: &Link) -> io::Result<Infallible> {
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))?;
    let accept = async || {
        listener
            .accept()
            .await
            .map(|(pipe, peer)| (peer.cid() == VMADDR_CID_HOST).then_some(pipe))
    };
    carry(link, accept).await
}

pub async fn carry_on_unix(link: &Link) -> io::Result<Infallible> {
    let listener = crate::container::listener()?;
    carry(link, async || {
        listener.accept().await.map(|(pipe, _)| Some(pipe))
    })
    .await
}

/// The newest connection wins, since the end of the one before may never be seen. `accept` gives `None` for one that
/// is not the host's.
async fn carry<P: AsyncRead + AsyncWrite + Send + Unpin>(
    link: &Link,
    accept: impl AsyncFn() -> io::Result<Option<P>>,
) -> io::Result<Infallible> {
    let next = async || loop {
        match accept().await {
            Ok(Some(pipe)) => return pipe,
            Ok(None) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    };
    let mut pipe = next().await;
    loop {
        pipe = tokio::select! {
            newer = next() => newer,
            error = link.run(pipe) => {
                if !matches!(error, LinkError::Cut(_)) {
                    eprintln!("init: {error}");
                }
                next().await
            }
        };
    }
}

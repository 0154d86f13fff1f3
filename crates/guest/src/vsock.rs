//! The link on vsock. A snapshot resets connections and keeps listeners, so the host connects again after each.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use dormouse_link::{Link, LinkError, VSOCK_PORT};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener, VsockStream};

/// The newest connection wins, since the end of the one before may never be seen.
pub async fn carry(link: &Link) -> io::Result<Infallible> {
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))?;
    let mut pipe = accept(&listener).await;
    loop {
        pipe = tokio::select! {
            newer = accept(&listener) => newer,
            error = link.run(pipe) => {
                if !matches!(error, LinkError::Cut(_)) {
                    eprintln!("init: {error}");
                }
                accept(&listener).await
            }
        };
    }
}

async fn accept(listener: &VsockListener) -> VsockStream {
    loop {
        match listener.accept().await {
            Ok((pipe, peer)) if peer.cid() == VMADDR_CID_HOST => return pipe,
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

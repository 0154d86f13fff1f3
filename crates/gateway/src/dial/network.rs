//! The host's network, behind a trait so that tests can record what is looked up and dialed.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use async_trait::async_trait;
use rustix::net::sockopt;
use tokio::io::BufReader;
use tokio::sync::Semaphore;

use super::{Permit, dns};
use crate::Io;

/// The silence after which TCP probes the peer. Routers forget silent connections, and a peer may
/// vanish without notice.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// The size of a socket's read buffer. TLS asks for 4 KiB at a time, and without a buffer each of
/// those would be a system call.
const READ_AHEAD: usize = 64 * 1024;

#[async_trait]
pub trait Network: Send + Sync {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;
    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>>;

    /// Whether `address` belongs to the host itself. A firewall would not shield the host's
    /// services there from a guest.
    fn is_own(&self, address: IpAddr) -> bool;
}

#[derive(Default)]
pub struct SystemNetwork {
    /// Name servers to ask one after another. With none, the system's resolver is used.
    pub name_servers: Vec<SocketAddr>,
}

#[async_trait]
impl Network for SystemNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        if !self.name_servers.is_empty() {
            return dns::resolve(&self.name_servers, name).await;
        }
        resolve_with_system(name.to_owned()).await
    }

    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>> {
        let socket = tokio::net::TcpStream::connect(permit.address()).await?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        Ok(Box::new(BufReader::with_capacity(READ_AHEAD, socket)))
    }

    fn is_own(&self, address: IpAddr) -> bool {
        source_address_for(address).is_ok_and(|source| source == address)
    }
}

async fn resolve_with_system(name: String) -> io::Result<Vec<IpAddr>> {
    // A lookup cannot be cancelled, and holds a thread that the rest of the server may need.
    static LOOKUPS: Semaphore = Semaphore::const_new(128);
    let permit = LOOKUPS.acquire().await;
    dormouse_base::blocking(move || {
        let _permit = permit;
        let found = (name, 0).to_socket_addrs()?;
        Ok(found.map(|address| address.ip()).collect())
    })
    .await
}

/// The address from which the host would send to `peer`. Connecting a UDP socket sends nothing.
fn source_address_for(peer: IpAddr) -> io::Result<IpAddr> {
    const DISCARD_PORT: u16 = 9;
    let socket = std::net::UdpSocket::bind(dns::wildcard_address(peer))?;
    socket.connect((peer, DISCARD_PORT))?;
    Ok(socket.local_addr()?.ip())
}

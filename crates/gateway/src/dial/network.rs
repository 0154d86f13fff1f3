//! The host's network, behind a trait so that tests can record what would be looked up and dialled.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use async_trait::async_trait;
use rustix::net::sockopt;
use tokio::io::BufReader;
use tokio::sync::Semaphore;

use super::{Permit, dns};
use crate::Io;

/// Routers forget connections that stay silent, and a peer may vanish without a word.
const KEEPALIVE: Duration = Duration::from_secs(60);
/// TLS asks for 4 KiB at a time, and each of those would be a system call.
const READ_AHEAD: usize = 64 * 1024;

#[async_trait]
pub trait Network: Send + Sync {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;
    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>>;

    /// Whether this is an address of the host itself, whose services a firewall would not shield from a guest.
    fn is_own(&self, address: IpAddr) -> bool;
}

#[derive(Default)]
pub struct SystemNetwork {
    /// Asked in turn, in place of the system's resolver.
    pub name_servers: Vec<SocketAddr>,
}

/// Any address and port of the same family as `peer`.
pub(super) fn anywhere(peer: IpAddr) -> SocketAddr {
    (
        if peer.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        },
        0,
    )
        .into()
}

#[async_trait]
impl Network for SystemNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        if !self.name_servers.is_empty() {
            return dns::resolve(&self.name_servers, name).await;
        }
        // A look-up cannot be cancelled, and holds a thread that the rest of the server may need.
        static LOOK_UPS: Semaphore = Semaphore::const_new(128);
        let (place, name) = (LOOK_UPS.acquire().await, name.to_owned());
        let look_up = move || {
            let _held = place;
            Ok((name, 0)
                .to_socket_addrs()?
                .map(|found| found.ip())
                .collect())
        };
        tokio::task::spawn_blocking(look_up).await?
    }

    async fn connect(&self, permit: &Permit) -> io::Result<Box<dyn Io>> {
        let socket = tokio::net::TcpStream::connect(permit.address()).await?;
        socket.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        Ok(Box::new(BufReader::with_capacity(READ_AHEAD, socket)))
    }

    /// Connecting a UDP socket sends nothing, and shows the address that the host would send from.
    fn is_own(&self, address: IpAddr) -> bool {
        let source = || {
            let socket = std::net::UdpSocket::bind(anywhere(address))?;
            socket
                .connect((address, 9))
                .and_then(|()| socket.local_addr())
        };
        source().is_ok_and(|source| source.ip() == address)
    }
}

//! The network of a machine that has no network card.
//!
//! Names resolve to made-up addresses. The default route leads to `eth0`, and a firewall rule hands every TCP
//! connection that would leave by it to init, which carries it over the link under the name that was looked up.
//!
//! In a machine `eth0` is one end of a veth pair, whose other end is in a network namespace that only init has. What
//! the workload forwards, for its containers above all, is taken over there. So it has first passed the workload's own
//! firewall, as it would on its way to a real network card, and Docker's internal networks stay closed.

mod dns;
mod netlink;
mod routing;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dormouse_link::message::{self, Dial, Failure, FailureKind, Reply, TOOLS_HOST};
use dormouse_link::{Link, MAX_PEER_STREAMS, Stream};
use rustix::thread::UnshareFlags;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket, UnixListener};
use tokio::sync::Semaphore;

use self::dns::Names;
use self::routing::Origin;
use crate::threads::{on_own_thread, unshare};

/// All of 198.18.0.0/15 is set aside for benchmarks, so nothing real is there.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

pub fn start(link: &Link) -> anyhow::Result<()> {
    let mut interceptors = Vec::new();
    if crate::container::is_one() {
        routing::add_dead_end()?;
    } else {
        interceptors.push(intercept_forwarded()?);
    }
    routing::route(OWN_ADDRESS)?;
    routing::refuse_other_protocols()?;
    interceptors.push(Interceptor::new(Origin::Own, Ipv4Addr::LOCALHOST)?);

    let names = Arc::new(Mutex::new(Names::default()));
    // Past the host's limit connections wait in the backlog rather than fail. The host may not yet have let go of
    // streams that have ended here, hence the margin.
    let places = Arc::new(Semaphore::new(MAX_PEER_STREAMS * 7 / 8));
    for Interceptor {
        origin,
        connections,
        queries,
    } in interceptors
    {
        tokio::spawn(answer_queries(UdpSocket::from_std(queries)?, names.clone()));
        tokio::spawn(accept(
            connections.listen(4096)?,
            origin,
            places.clone(),
            names.clone(),
            link.clone(),
        ));
    }
    let calls = std::os::unix::net::UnixListener::bind_addr(&crate::tools::address()?)?;
    calls.set_nonblocking(true)?;
    tokio::spawn(accept_calls(UnixListener::from_std(calls)?, link.clone()));
    Ok(())
}

/// The sockets to which a firewall rule redirects connections and DNS queries.
struct Interceptor {
    origin: Origin,
    connections: TcpSocket,
    queries: std::net::UdpSocket,
}

impl Interceptor {
    /// The sockets and the rule belong to the calling thread's network namespace.
    fn new(origin: Origin, address: Ipv4Addr) -> io::Result<Self> {
        let connections = TcpSocket::new_v4()?;
        connections.bind((address, 0).into())?;
        let queries = std::net::UdpSocket::bind((address, 0))?;
        queries.set_nonblocking(true)?;
        let rules = routing::redirect(
            origin,
            connections.local_addr()?.port(),
            queries.local_addr()?.port(),
        )?;
        std::mem::forget(rules);
        Ok(Self {
            origin,
            connections,
            queries,
        })
    }
}

/// Makes `eth0`, and the namespace at its other end. The sockets keep that namespace alive.
fn intercept_forwarded() -> io::Result<Interceptor> {
    let workloads_namespace = std::fs::File::open("/proc/self/ns/net")?;
    on_own_thread(|| {
        unshare(UnshareFlags::NEWNET)?;
        routing::add_pair(workloads_namespace.as_fd())?;
        routing::route(NAME_SERVER)?;
        Interceptor::new(Origin::Forwarded, NAME_SERVER)
    })
}

async fn answer_queries(socket: UdpSocket, names: Arc<Mutex<Names>>) {
    let mut query = [0; 1500];
    loop {
        let Ok((length, asker)) = socket.recv_from(&mut query).await else {
            continue;
        };
        let answer = names
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .answer(&query[..length]);
        if let Some(answer) = answer {
            let _ = socket.send_to(&answer, asker).await; // The asker will try again.
        }
    }
}

async fn accept(
    listener: TcpListener,
    origin: Origin,
    places: Arc<Semaphore>,
    names: Arc<Mutex<Names>>,
    link: Link,
) {
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Ok(meant) = rustix::net::sockopt::ip_original_dst(&socket) else {
            continue;
        };
        let host = names
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .name_of(*meant.ip());
        // The sandbox's tools and memory are not for any image that it happens to run.
        if matches!(origin, Origin::Forwarded) && host.ends_with(".dormouse.internal") {
            continue;
        }
        let (dial, link) = (
            Dial {
                host,
                port: meant.port(),
            },
            link.clone(),
        );
        tokio::spawn(async move {
            let mut socket = socket;
            if carry(&mut socket, &dial, &link).await.is_err() {
                // A reset tells the process that the stream was cut; a clean end would pass for the whole of it.
                let _ = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
            }
            drop(place);
        });
    }
}

/// A short way to [`TOOLS_HOST`], with no look-up and no TCP.
async fn accept_calls(listener: UnixListener, link: Link) {
    let places = Arc::new(Semaphore::new(MAX_PEER_STREAMS / 16));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((mut socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let mut stream = link.open();
        tokio::spawn(async move {
            let _place = place;
            message::send(
                &mut stream,
                &Dial {
                    host: TOOLS_HOST.into(),
                    port: 80,
                },
            )
            .await?;
            tokio::io::copy_bidirectional(&mut socket, &mut stream).await
        });
    }
}

/// Joins `stream` to a port that the workload listens on.
pub async fn admit(port: u16, mut stream: Stream) -> io::Result<()> {
    let addresses: [SocketAddr; 2] = [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ];
    let Ok(mut socket) = TcpStream::connect(&addresses[..]).await else {
        let closed = Failure::new(
            FailureKind::Other,
            format!("nothing listens on {port}: the port is not open"),
        );
        return message::send(&mut stream, &Reply::<()>::Err(closed)).await;
    };
    socket.set_nodelay(true)?;
    message::send(&mut stream, &Reply::Ok(())).await?;
    tokio::io::copy_bidirectional(&mut socket, &mut stream)
        .await
        .map(drop)
}

async fn carry(socket: &mut TcpStream, dial: &Dial, link: &Link) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut stream = link.open();
    message::send(&mut stream, dial).await?;
    let (mut from_host, mut to_host) = tokio::io::split(stream);
    let (mut from_process, mut to_process) = socket.split();
    let outward = async {
        // The host may stop listening before its reply has all been passed on, and that reply must still arrive.
        let _ = tokio::io::copy(&mut from_process, &mut to_host).await;
        let _ = tokio::io::AsyncWriteExt::shutdown(&mut to_host).await;
        Ok(())
    };
    let inward = async {
        tokio::io::copy(&mut from_host, &mut to_process).await?;
        tokio::io::AsyncWriteExt::shutdown(&mut to_process).await
    };
    tokio::try_join!(outward, inward).map(drop)
}

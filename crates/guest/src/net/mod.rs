//! The network of a machine that has no network card.
//!
//! Names resolve to made-up addresses. The default route leads to `eth0`, and a firewall rule hands
//! every TCP connection that would leave by it to init, which carries it over the link under the
//! name that was looked up.
//!
//! In a VM `eth0` is one end of a veth pair, whose other end is in a network namespace that only
//! init has. What the workload forwards, for its containers above all, is taken over there. So it
//! has first passed the workload's own firewall, as it would on its way to a real network card, and
//! Docker's internal networks stay closed.

mod dns;
mod firewall;
mod netlink;
mod routing;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use dormouse_link::message::{self, Dial, Failure, FailureKind, Reply, TOOLS_HOST};
use dormouse_link::{Link, MAX_PEER_STREAMS, Stream};
use parking_lot::Mutex;
use rustix::thread::UnshareFlags;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket, UnixListener, UnixStream};
use tokio::sync::Semaphore;

use self::dns::Names;
use self::firewall::Origin;
use crate::threads::{on_own_thread, unshare};
use crate::{platform, tools};

/// All of 198.18.0.0/15 is set aside for benchmarks, so nothing real is there.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

/// Past this many, connections wait in the backlog rather than fail at the host's limit. The host
/// may not yet have let go of streams that have ended here, hence the margin.
const MAX_CONNECTIONS: usize = MAX_PEER_STREAMS * 7 / 8;
const MAX_TOOL_CALLS: usize = MAX_PEER_STREAMS / 16;
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_DNS_QUERY: usize = 1500;

/// What the tasks that answer queries and carry connections share.
struct Proxy {
    link: Link,
    names: Mutex<Names>,
    connection_permits: Arc<Semaphore>,
}

/// Sets up the network, and starts the tasks that serve it.
pub fn start(link: &Link) -> anyhow::Result<()> {
    let mut interceptors = Vec::new();
    if platform::is_container() {
        routing::add_dummy_device()?;
    } else {
        interceptors.push(intercept_forwarded()?);
    }
    routing::bring_up(OWN_ADDRESS)?;
    routing::refuse_other_protocols()?;
    interceptors.push(Interceptor::new(Origin::Own, Ipv4Addr::LOCALHOST)?);

    let proxy = Arc::new(Proxy {
        link: link.clone(),
        names: Mutex::default(),
        connection_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
    });
    for interceptor in interceptors {
        let queries = UdpSocket::from_std(interceptor.queries)?;
        tokio::spawn(answer_queries(queries, proxy.clone()));
        let listener = interceptor.connections.listen(BACKLOG)?;
        tokio::spawn(accept_connections(
            listener,
            interceptor.origin,
            proxy.clone(),
        ));
    }

    let tool_calls = std::os::unix::net::UnixListener::bind_addr(&tools::address()?)?;
    tool_calls.set_nonblocking(true)?;
    let tool_calls = UnixListener::from_std(tool_calls)?;
    tokio::spawn(accept_tool_calls(tool_calls, link.clone()));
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

        let tcp_port = connections.local_addr()?.port();
        let dns_port = queries.local_addr()?.port();
        let rules_owner = firewall::redirect(origin, tcp_port, dns_port)?;
        // The rules last only while this socket is open.
        std::mem::forget(rules_owner);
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
        routing::add_veth_pair(workloads_namespace.as_fd())?;
        routing::bring_up(NAME_SERVER)?;
        Interceptor::new(Origin::Forwarded, NAME_SERVER)
    })
}

async fn answer_queries(socket: UdpSocket, proxy: Arc<Proxy>) {
    let mut query = [0; MAX_DNS_QUERY];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut query).await else {
            continue;
        };
        let answer = proxy.names.lock().answer(&query[..length]);
        if let Some(answer) = answer {
            let _ = socket.send_to(&answer, client).await; // The client will try again.
        }
    }
}

async fn accept_connections(listener: TcpListener, origin: Origin, proxy: Arc<Proxy>) {
    while let Ok(permit) = proxy.connection_permits.clone().acquire_owned().await {
        let Ok((mut socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let Ok(destination) = rustix::net::sockopt::ip_original_dst(&socket) else {
            continue;
        };
        let host = proxy.names.lock().name_of(*destination.ip());
        // The sandbox's tools and memory are not for any image that it happens to run.
        if origin == Origin::Forwarded && host.ends_with(".dormouse.internal") {
            continue;
        }

        let dial = Dial {
            host,
            port: destination.port(),
        };
        let link = proxy.link.clone();
        tokio::spawn(async move {
            if carry_connection(&mut socket, &dial, &link).await.is_err() {
                // A reset tells the process that the stream was cut; a clean end would pass for the
                // whole of it.
                let _ = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
            }
            drop(permit);
        });
    }
}

async fn carry_connection(socket: &mut TcpStream, dial: &Dial, link: &Link) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut stream = link.open();
    message::send(&mut stream, dial).await?;

    let (mut from_host, mut to_host) = tokio::io::split(stream);
    let (mut from_process, mut to_process) = socket.split();
    let outward = async {
        // The host may stop listening before its reply has all been passed on, and that reply must
        // still arrive.
        let _ = tokio::io::copy(&mut from_process, &mut to_host).await;
        let _ = to_host.shutdown().await;
        io::Result::Ok(())
    };
    let inward = async {
        tokio::io::copy(&mut from_host, &mut to_process).await?;
        to_process.shutdown().await
    };
    tokio::try_join!(outward, inward)?;
    Ok(())
}

/// Gives the `tools` command a short way to [`TOOLS_HOST`], with no look-up and no TCP.
async fn accept_tool_calls(listener: UnixListener, link: Link) {
    let permits = Arc::new(Semaphore::new(MAX_TOOL_CALLS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let stream = link.open();
        tokio::spawn(async move {
            let _ = carry_tool_call(socket, stream).await; // The command will try again.
            drop(permit);
        });
    }
}

async fn carry_tool_call(mut socket: UnixStream, mut stream: Stream) -> io::Result<()> {
    let dial = Dial {
        host: TOOLS_HOST.into(),
        port: 80,
    };
    message::send(&mut stream, &dial).await?;
    tokio::io::copy_bidirectional(&mut socket, &mut stream).await?;
    Ok(())
}

/// Joins the host's `stream` to a port that the workload listens on.
pub async fn connect_to_port(port: u16, mut stream: Stream) -> io::Result<()> {
    let addresses: [SocketAddr; 2] = [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ];
    let Ok(mut socket) = TcpStream::connect(&addresses[..]).await else {
        let reason = format!("nothing listens on {port}: the port is not open");
        let refusal = Reply::<()>::Err(Failure::new(FailureKind::Other, reason));
        return message::send(&mut stream, &refusal).await;
    };
    socket.set_nodelay(true)?;
    message::send(&mut stream, &Reply::Ok(())).await?;
    tokio::io::copy_bidirectional(&mut socket, &mut stream).await?;
    Ok(())
}

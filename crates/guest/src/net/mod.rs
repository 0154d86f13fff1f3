//! The network of a machine that has no network card.
//!
//! Names resolve to made-up addresses. The default route leads to a dummy device, and a firewall rule hands every TCP
//! connection that would leave by it to init, which carries it over the link under the name that was looked up.

mod dns;
mod kernel;
mod netlink;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dormouse_link::message::{self, Dial, Failure, FailureKind, Reply, TOOLS_HOST};
use dormouse_link::{Link, MAX_PEER_STREAMS, Stream};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket, UnixListener};
use tokio::sync::Semaphore;

use self::dns::Names;
use self::kernel::Origin;

/// All of 198.18.0.0/15 is set aside for benchmarks, so nothing real is there.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

pub fn start(link: &Link) -> anyhow::Result<()> {
    kernel::route(OWN_ADDRESS)?;
    let names = Arc::new(Mutex::new(Names::default()));
    // Past the host's limit connections wait in the backlog rather than fail. The host may not yet have let go of
    // streams that have ended here, hence the margin.
    let places = Arc::new(Semaphore::new(MAX_PEER_STREAMS * 7 / 8));
    let intercept = |origin, address: Ipv4Addr| {
        let connections = TcpSocket::new_v4()?;
        connections.bind((address, 0).into())?;
        let connections = connections.listen(4096)?;
        let queries = std::net::UdpSocket::bind((address, 0))?;
        queries.set_nonblocking(true)?;
        std::mem::forget(kernel::redirect(origin, connections.local_addr()?.port(), queries.local_addr()?.port())?);
        tokio::spawn(answer_queries(UdpSocket::from_std(queries)?, names.clone()));
        tokio::spawn(accept(connections, origin, places.clone(), names.clone(), link.clone()));
        io::Result::Ok(())
    };
    intercept(Origin::Own, Ipv4Addr::LOCALHOST)?;
    // What is redirected from a bridge goes to that bridge's address.
    if !crate::container::is_one()
        && let Err(error) = intercept(Origin::Forwarded, Ipv4Addr::UNSPECIFIED)
    {
        eprintln!("init: containers will have no network: {error}");
    }
    let calls = std::os::unix::net::UnixListener::bind_addr(&crate::tools::address()?)?;
    calls.set_nonblocking(true)?;
    tokio::spawn(accept_calls(UnixListener::from_std(calls)?, link.clone()));
    Ok(())
}

async fn answer_queries(socket: UdpSocket, names: Arc<Mutex<Names>>) {
    let mut query = [0; 1500];
    loop {
        let Ok((length, asker)) = socket.recv_from(&mut query).await else { continue };
        let answer = names.lock().unwrap_or_else(PoisonError::into_inner).answer(&query[..length]);
        if let Some(answer) = answer {
            let _ = socket.send_to(&answer, asker).await; // The asker will try again.
        }
    }
}

async fn accept(listener: TcpListener, origin: Origin, places: Arc<Semaphore>, names: Arc<Mutex<Names>>, link: Link) {
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Ok(meant) = rustix::net::sockopt::ip_original_dst(&socket) else { continue };
        let host = names.lock().unwrap_or_else(PoisonError::into_inner).name_of(*meant.ip());
        // The sandbox's tools and memory are not for any image that it happens to run.
        if matches!(origin, Origin::Forwarded) && host.ends_with(".dormouse.internal") {
            continue;
        }
        let (dial, link) = (Dial { host, port: meant.port() }, link.clone());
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
            message::send(&mut stream, &Dial { host: TOOLS_HOST.into(), port: 80 }).await?;
            tokio::io::copy_bidirectional(&mut socket, &mut stream).await
        });
    }
}

/// Joins `stream` to a port that the workload listens on.
pub async fn admit(port: u16, mut stream: Stream) -> io::Result<()> {
    let addresses: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let Ok(mut socket) = TcpStream::connect(&addresses[..]).await else {
        let closed = Failure::new(FailureKind::Other, format!("nothing listens on {port}: the port is not open"));
        return message::send(&mut stream, &Reply::<()>::Err(closed)).await;
    };
    socket.set_nodelay(true)?;
    message::send(&mut stream, &Reply::Ok(())).await?;
    tokio::io::copy_bidirectional(&mut socket, &mut stream).await.map(drop)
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

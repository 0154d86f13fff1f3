//! Asks the operator's name servers for a name's addresses. They do the recursion and the caching.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use simple_dns::header_buffer::has_flags;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
/// How often each server is asked.
const ROUNDS: usize = 2;
const MAX_DATAGRAM: usize = 1500;

pub async fn resolve(servers: &[SocketAddr], name: &str) -> io::Result<Vec<IpAddr>> {
    let mut last_error = io::Error::other("there is no name server");
    for _ in 0..ROUNDS {
        for &server in servers {
            match query_both_families(server, name).await {
                Ok(addresses) => return Ok(addresses),
                Err(error) => {
                    last_error = io::Error::other(format!("name server {server}: {error}"))
                }
            }
        }
    }
    Err(last_error)
}

/// One of the two queries may fail, if the other finds an address.
async fn query_both_families(server: SocketAddr, name: &str) -> io::Result<Vec<IpAddr>> {
    match tokio::join!(
        query(server, name, TYPE::A),
        query(server, name, TYPE::AAAA)
    ) {
        (Ok(v4), Ok(v6)) => Ok([v4, v6].concat()),
        (Ok(found), _) | (_, Ok(found)) if !found.is_empty() => Ok(found),
        (Err(error), _) | (_, Err(error)) => Err(error),
    }
}

async fn query(server: SocketAddr, name: &str, record_type: TYPE) -> io::Result<Vec<IpAddr>> {
    let id = u16::from_ne_bytes(dormouse_base::random());
    let query = build_query(id, name, record_type)?;
    let reply = timeout(QUERY_TIMEOUT, exchange(server, id, &query)).await??;
    read_addresses(&reply)
}

fn build_query(id: u16, name: &str, record_type: TYPE) -> io::Result<Vec<u8>> {
    let name = Name::new_unchecked(name);
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(
        name,
        record_type.into(),
        CLASS::IN.into(),
        false,
    ));
    query.build_bytes_vec().map_err(io::Error::other)
}

/// Asks over UDP, and again over TCP if the reply does not fit in a datagram.
async fn exchange(server: SocketAddr, id: u16, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind(wildcard_address(server.ip())).await?;
    socket.connect(server).await?;
    socket.send(query).await?;

    let mut reply = Vec::with_capacity(MAX_DATAGRAM);
    while !reply.starts_with(&id.to_be_bytes()) {
        reply.clear();
        socket.recv_buf(&mut reply).await?;
    }
    if has_flags(&reply, PacketFlag::TRUNCATION).map_err(io::Error::other)? {
        return exchange_over_tcp(server, query).await;
    }
    Ok(reply)
}

async fn exchange_over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut socket = TcpStream::connect(server).await?;
    let length = u16::try_from(query.len()).map_err(io::Error::other)?;
    let framed = [&length.to_be_bytes()[..], query].concat();
    socket.write_all(&framed).await?;

    let length = socket.read_u16().await?;
    let mut reply = vec![0; usize::from(length)];
    socket.read_exact(&mut reply).await?;
    Ok(reply)
}

fn read_addresses(reply: &[u8]) -> io::Result<Vec<IpAddr>> {
    let reply = Packet::parse(reply).map_err(io::Error::other)?;
    if !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("it answered {:?}", reply.rcode())));
    }
    let mut addresses = Vec::new();
    for record in &reply.answers {
        match &record.rdata {
            RData::A(found) => addresses.push(IpAddr::V4(found.address.into())),
            RData::AAAA(found) => addresses.push(IpAddr::V6(found.address.into())),
            _ => {}
        }
    }
    Ok(addresses)
}

/// The address to bind a socket to, so that it can send to `peer` from any address and port.
pub fn wildcard_address(peer: IpAddr) -> SocketAddr {
    match peer {
        IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

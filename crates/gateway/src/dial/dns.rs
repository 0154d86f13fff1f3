//! Asks the operator's own name servers for a name's addresses. They do the recursion and keep the cache.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

pub async fn resolve(servers: &[SocketAddr], name: &str) -> io::Result<Vec<IpAddr>> {
    let mut last = io::Error::other("there is no name server");
    for &server in servers.iter().cycle().take(servers.len() * ROUNDS) {
        let patiently = async |kind| timeout(PATIENCE, ask(server, name, kind)).await?;
        match tokio::join!(patiently(TYPE::A), patiently(TYPE::AAAA)) {
            (Ok(v4), Ok(v6)) => return Ok([v4, v6].concat()),
            (Ok(found), _) | (_, Ok(found)) if !found.is_empty() => return Ok(found),
            (Err(error), _) | (_, Err(error)) => {
                last = io::Error::other(format!("name server {server}: {error}"))
            }
        }
    }
    Err(last)
}

async fn ask(server: SocketAddr, name: &str, kind: TYPE) -> io::Result<Vec<IpAddr>> {
    let id = u16::from_ne_bytes(crate::random().map_err(io::Error::other)?);
    let mut query = Packet::new_query(id);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let query = query.build_bytes_vec().map_err(io::Error::other)?;

    let socket = UdpSocket::bind(super::network::anywhere(server.ip())).await?;
    socket.connect(server).await?;
    socket.send(&query).await?;
    let mut reply = Vec::with_capacity(1500);
    while !reply.starts_with(&id.to_be_bytes()) {
        reply.clear();
        socket.recv_buf(&mut reply).await?;
    }
    if simple_dns::header_buffer::has_flags(&reply, PacketFlag::TRUNCATION)
        .map_err(io::Error::other)?
    {
        let mut socket = TcpStream::connect(server).await?;
        let length = u16::try_from(query.len()).map_err(io::Error::other)?;
        socket
            .write_all(&[&length.to_be_bytes()[..], &query].concat())
            .await?;
        reply = vec![0; socket.read_u16().await?.into()];
        socket.read_exact(&mut reply).await?;
    }

    let reply = Packet::parse(&reply).map_err(io::Error::other)?;
    if !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
        return Err(io::Error::other(format!("it answered {:?}", reply.rcode())));
    }
    let address = |data: &RData<'_>| match data {
        RData::A(found) => Some(IpAddr::V4(found.address.into())),
        RData::AAAA(found) => Some(IpAddr::V6(found.address.into())),
        _ => None,
    };
    Ok(reply
        .answers
        .iter()
        .filter_map(|record| address(&record.rdata))
        .collect())
}

//! Serves the one small web page that browsers are timed with.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// The name under which the gateway offers the page to guests.
pub const HOST: &str = "page.test";
pub const TITLE: &str = "The first page";

/// Serves the page for as long as the program runs, and returns the address.
pub async fn serve() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((socket, _peer)) = listener.accept().await {
            tokio::spawn(answer(socket));
        }
    });
    Ok(address)
}

async fn answer(mut socket: TcpStream) -> io::Result<()> {
    // Every request gets the same page, so one read of it is enough.
    let _request_length = socket.read(&mut [0; 8192]).await?;
    let response = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/html\r\nconnection: close\r\n\r\n\
         <title>{TITLE}</title><p>Hello"
    );
    socket.write_all(response.as_bytes()).await
}

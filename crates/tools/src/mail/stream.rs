//! Wrappers around the socket to a mail server.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, io};

use dormouse_gateway::Io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

/// Makes a socket end once `limit` bytes have been read from it.
pub fn limit_reads(socket: Box<dyn Io>, limit: u64) -> Box<dyn Io> {
    let (reader, writer) = tokio::io::split(socket);
    Box::new(tokio::io::join(reader.take(limit), writer))
}

/// A socket that implements `Debug`, which the IMAP client requires.
pub struct DebugSocket(pub Box<dyn Io>);

impl fmt::Debug for DebugSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("DebugSocket")
    }
}

impl AsyncRead for DebugSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for DebugSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

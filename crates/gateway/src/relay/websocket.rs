//! Carries a WebSocket to a host that has secrets.
//!
//! The guest's frames pass as they are, and the server's are scrubbed. RFC 6455 has the format.

use std::io;

use bytes::{BufMut, Bytes};
use dormouse_redact::{Fit, Matcher, Scrubber};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::Io;

// The parts of a frame's first byte.
const FINAL: u8 = 0x80;
const EXTENSION_BITS: u8 = 0x70;
const OPCODE_BITS: u8 = 0x0f;

// Opcodes.
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const FIRST_CONTROL: u8 = 8;
const CLOSE: u8 = 8;

// Values of a frame's second byte that say that its length follows.
const LENGTH_IS_U16: u8 = 126;
const LENGTH_IS_U64: u8 = 127;

/// A longer frame goes on as fragments, which the protocol lets any hop make.
const MAX_FRAGMENT: u64 = 128 * 1024;

struct FrameHeader {
    is_final: bool,
    opcode: u8,
    length: u64,
}

pub async fn carry(guest: impl Io, upstream: impl Io, echoes: &Matcher) -> io::Result<()> {
    let (from_guest, to_guest) = tokio::io::split(guest);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    tokio::try_join!(
        copy_guest_frames(from_guest, to_upstream),
        scrub_server_frames(from_upstream, to_guest, echoes),
    )?;
    Ok(())
}

async fn copy_guest_frames(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let copied = tokio::io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
    match copied {
        // The server's last frames must arrive even if it has stopped listening.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(()),
    }
}

async fn scrub_server_frames(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    echoes: &Matcher,
) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let mut message_scrubber = Scrubber::new(echoes, Fit::Whole);
    let mut has_closed = false;
    loop {
        match from.fill_buf().await {
            Ok([]) => break,
            Ok(_) => {}
            // Many servers hang up without ending TLS. An error would reset the guest, which may
            // not have read the close yet.
            Err(_) if has_closed => break,
            Err(error) => return Err(error),
        }
        let header = read_header(&mut from).await?;
        has_closed |= header.opcode == CLOSE;

        // A control frame may come between the fragments of a message, and is no part of it.
        if header.opcode >= FIRST_CONTROL {
            let payload = read_payload(&mut from, header.length).await?;
            let payload = Scrubber::new(echoes, Fit::SameLength).finish(payload);
            write_frame(&mut to, header.opcode, header.is_final, &payload).await?;
            continue;
        }
        if header.opcode != CONTINUATION {
            let fit = if header.opcode == TEXT {
                Fit::Whole
            } else {
                Fit::SameLength
            };
            message_scrubber = Scrubber::new(echoes, fit);
        }
        scrub_data_frame(&mut from, &mut to, header, &mut message_scrubber).await?;
    }
    to.shutdown().await
}

/// Passes on the payload that follows `header`, in as many fragments as it takes.
async fn scrub_data_frame(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    header: FrameHeader,
    scrubber: &mut Scrubber,
) -> io::Result<()> {
    let mut opcode = header.opcode;
    let mut remaining = header.length;
    loop {
        let length = remaining.min(MAX_FRAGMENT);
        let piece = read_payload(from, length).await?;
        remaining -= length;

        let is_final = header.is_final && remaining == 0;
        let piece = if is_final {
            scrubber.finish(piece)
        } else {
            scrubber.push(piece)
        };
        write_frame(to, opcode, is_final, &piece).await?;
        if remaining == 0 {
            return Ok(());
        }
        opcode = CONTINUATION;
    }
}

async fn read_header(from: &mut (impl AsyncRead + Unpin)) -> io::Result<FrameHeader> {
    let first = from.read_u8().await?;
    let second = from.read_u8().await?;
    if first & EXTENSION_BITS != 0 {
        return Err(io::Error::other("the server uses an extension unasked"));
    }

    let opcode = first & OPCODE_BITS;
    let is_data = opcode < FIRST_CONTROL;
    let length = match second {
        0..LENGTH_IS_U16 => u64::from(second),
        LENGTH_IS_U16 if is_data => u64::from(from.read_u16().await?),
        LENGTH_IS_U64 if is_data => from.read_u64().await?,
        // A server may neither mask a frame nor send a long control frame.
        _ => return Err(io::Error::other("the server sent a malformed frame")),
    };
    Ok(FrameHeader {
        is_final: first & FINAL != 0,
        opcode,
        length,
    })
}

async fn read_payload(from: &mut (impl AsyncRead + Unpin), length: u64) -> io::Result<Bytes> {
    let length = usize::try_from(length).map_err(io::Error::other)?;
    let mut payload = vec![0; length];
    from.read_exact(&mut payload).await?;
    Ok(payload.into())
}

async fn write_frame(
    to: &mut (impl AsyncWrite + Unpin),
    opcode: u8,
    is_final: bool,
    payload: &[u8],
) -> io::Result<()> {
    let first_byte = if is_final { FINAL | opcode } else { opcode };
    to.write_all(&encode_frame(first_byte, payload)).await?;
    to.flush().await
}

fn encode_frame(first_byte: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![first_byte];
    if let Ok(length @ ..LENGTH_IS_U16) = u8::try_from(payload.len()) {
        frame.put_u8(length);
    } else if let Ok(length) = u16::try_from(payload.len()) {
        frame.put_u8(LENGTH_IS_U16);
        frame.put_u16(length);
    } else {
        frame.put_u8(LENGTH_IS_U64);
        frame.put_u64(payload.len() as u64);
    }
    frame.put_slice(payload);
    frame
}

#[cfg(test)]
mod tests {
    use std::pin::Pin;
    use std::task::{Context, Poll};

    use tokio::io::ReadBuf;

    use super::*;

    /// The end of a TLS stream whose peer has just hung up.
    struct HangUp;

    impl AsyncRead for HangUp {
        fn poll_read(
            self: Pin<&mut Self>,
            _: &mut Context,
            _: &mut ReadBuf,
        ) -> Poll<io::Result<()>> {
            Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()))
        }
    }

    /// What the guest gets when the server sends `frames` and then hangs up.
    async fn received_before_hang_up(frames: &[u8]) -> io::Result<Vec<u8>> {
        let mut received = Vec::new();
        scrub_server_frames(frames.chain(HangUp), &mut received, &Matcher::default()).await?;
        Ok(received)
    }

    #[tokio::test]
    async fn a_hang_up_after_the_servers_close_is_no_error() {
        let close = encode_frame(FINAL | CLOSE, &1000_u16.to_be_bytes());
        assert_eq!(received_before_hang_up(&close).await.unwrap(), close);
    }

    #[tokio::test]
    async fn a_hang_up_before_the_servers_close_is_an_error() {
        let text = encode_frame(FINAL | TEXT, b"hello");
        let error = received_before_hang_up(&text).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}

//! A WebSocket to a host that has secrets. The guest's frames pass as they are, and the server's are scrubbed.

use std::io;

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::Io;
use crate::secrets::{Echoes, Fit};

const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const FIRST_CONTROL: u8 = 8;
const CLOSE: u8 = 8;
/// A longer frame goes on as fragments, which the protocol lets any hop make.
const MAX_FRAGMENT: u64 = 128 * 1024;

pub async fn join(guest: impl Io, upstream: impl Io, echoes: &Echoes) -> io::Result<()> {
    let ((mut from_guest, to_guest), (from_upstream, mut to_upstream)) =
        (tokio::io::split(guest), tokio::io::split(upstream));
    let outward = async {
        // The server's last frames must arrive even if it has stopped listening.
        let copied = tokio::io::copy(&mut from_guest, &mut to_upstream).await;
        let _ = to_upstream.shutdown().await;
        copied.map(drop).or_else(|error| {
            if error.kind() == io::ErrorKind::BrokenPipe {
                Ok(())
            } else {
                Err(error)
            }
        })
    };
    tokio::try_join!(outward, scrub(from_upstream, to_guest, echoes)).map(drop)
}

async fn scrub(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    echoes: &Echoes,
) -> io::Result<()> {
    let (mut from, mut message) = (BufReader::new(from), echoes.scrubber(Fit::Whole));
    let mut has_closed = false;
    loop {
        match from.fill_buf().await {
            Ok([]) => break,
            Ok(_) => {}
            // Many servers hang up without ending TLS. An error would reset the guest, which may not have read the close yet.
            Err(_) if has_closed => break,
            Err(error) => return Err(error),
        }
        let (first, second) = (from.read_u8().await?, from.read_u8().await?);
        let mut opcode = first & 0x0f;
        has_closed |= opcode == CLOSE;
        let mut left = match second {
            _ if first & EXTENSIONS != 0 => {
                return Err(io::Error::other("the server uses an extension unasked"));
            }
            0..126 => second.into(),
            126 if opcode < FIRST_CONTROL => from.read_u16().await?.into(),
            127 if opcode < FIRST_CONTROL => from.read_u64().await?,
            _ => return Err(io::Error::other("the server sent a malformed frame")),
        };
        if (TEXT..FIRST_CONTROL).contains(&opcode) {
            message = echoes.scrubber(if opcode == TEXT {
                Fit::Whole
            } else {
                Fit::SameLength
            });
        }
        loop {
            let mut piece =
                vec![0; usize::try_from(left.min(MAX_FRAGMENT)).map_err(io::Error::other)?];
            left -= from.read_exact(&mut piece).await? as u64;
            let is_final = left == 0 && first & FINAL != 0;
            let clean = match opcode {
                FIRST_CONTROL.. => echoes.scrubber(Fit::SameLength).push(piece.into(), true),
                _ => message.push(piece.into(), is_final),
            };
            to.write_all(&frame(
                if is_final { FINAL | opcode } else { opcode },
                &clean,
            ))
            .await?;
            to.flush().await?;
            opcode = CONTINUATION;
            if left == 0 {
                break;
            }
        }
    }
    to.shutdown().await
}

fn frame(first: u8, payload: &Bytes) -> Vec<u8> {
    let mut frame = vec![first];
    match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
        (Ok(length @ ..126), _) => frame.put_u8(length),
        (_, Ok(length)) => frame.extend([126].into_iter().chain(length.to_be_bytes())),
        _ => frame.extend(
            [127]
                .into_iter()
                .chain((payload.len() as u64).to_be_bytes()),
        ),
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
    struct Cut;

    impl AsyncRead for Cut {
        fn poll_read(
            self: Pin<&mut Self>,
            _: &mut Context,
            _: &mut ReadBuf,
        ) -> Poll<io::Result<()>> {
            Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()))
        }
    }

    #[tokio::test]
    async fn a_cut_is_an_error_only_before_the_servers_close() {
        let relay = async |sent: &[u8]| {
            let mut received = Vec::new();
            scrub(sent.chain(Cut), &mut received, &Echoes::default()).await?;
            io::Result::Ok(received)
        };
        let close = frame(FINAL | CLOSE, &Bytes::from(1000_u16.to_be_bytes().to_vec()));
        assert_eq!(relay(&close).await.unwrap(), close);
        let text = frame(FINAL | TEXT, &Bytes::from("hello"));
        assert_eq!(
            relay(&text).await.unwrap_err().kind(),
            io::ErrorKind::UnexpectedEof
        );
    }
}

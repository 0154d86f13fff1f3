//! What the relay knows of gRPC: where its messages end, and how its clients want to be refused.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS};

use super::inflate::Inflater;
use crate::secrets::Scrubber;

const PREFIX: usize = 5;
/// A compressed message has to be held whole, since its new length goes before it.
const MAX_COMPRESSED: usize = 1 << 20;

/// Its clients show no body, only these.
pub fn explain(headers: &mut HeaderMap, status: StatusCode, text: &str) {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let code = match status.as_u16() {
        429 => 8,
        500.. => 14,
        _ => 7,
    };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());
    if let Ok(text) = percent_encoding::utf8_percent_encode(text, ESCAPED)
        .to_string()
        .try_into()
    {
        headers.insert("grpc-message", text);
    }
}

/// Scrubs a reply message by message, so that the end of one never waits for the next.
pub struct Messages {
    coding: String,
    /// The current message's prefix, and all of it if it is compressed.
    held: BytesMut,
    left: usize,
}

impl Messages {
    pub fn new(coding: String) -> Self {
        Self {
            coding,
            held: BytesMut::new(),
            left: 0,
        }
    }

    /// Takes some of `input`. The scrubber must keep lengths.
    pub fn step(&mut self, input: &mut Bytes, scrubber: &mut Scrubber) -> io::Result<Bytes> {
        let too_large = || {
            io::Error::other(
                "a compressed gRPC message is over 1 MiB, and cannot be checked for secrets",
            )
        };
        let mut out = BytesMut::new();
        if self.held.len() < PREFIX {
            self.held
                .put(input.split_to(input.len().min(PREFIX - self.held.len())));
            let [compressed, a, b, c, d] = self.held[..] else {
                return Ok(Bytes::new());
            };
            self.left = u32::from_be_bytes([a, b, c, d]) as usize;
            match compressed {
                0 => out.put_slice(&self.held),
                _ if self.left > MAX_COMPRESSED => return Err(too_large()),
                _ => {}
            }
        }
        let piece = input.split_to(input.len().min(self.left));
        self.left -= piece.len();
        match self.held[0] {
            0 => out.put(scrubber.push(piece, self.left == 0)),
            _ => self.held.put(piece),
        }
        let message = if self.left == 0 {
            std::mem::take(&mut self.held)
        } else {
            BytesMut::new()
        };
        if let Some(1..) = message.first() {
            let inflater = Inflater::for_coding(&self.coding);
            let inflater = inflater.ok_or_else(|| {
                io::Error::other("a gRPC message is compressed in an unknown way")
            })?;
            let plain = inflater
                .all(message.freeze().slice(PREFIX..), MAX_COMPRESSED)?
                .ok_or_else(too_large)?;
            out.put_u8(0);
            out.put_u32(plain.len().try_into().map_err(|_| too_large())?);
            out.put(scrubber.push(plain, true));
        }
        Ok(out.freeze())
    }
}

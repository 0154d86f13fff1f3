//! What the relay knows of gRPC: where its messages end, and how its clients want to be refused.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use dormouse_redact::Scrubber;
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::inflate::Inflater;

/// A message starts with a byte that says whether it is compressed, and four for its length.
const PREFIX_LENGTH: usize = 5;
const UNCOMPRESSED: u8 = 0;
/// A compressed message has to be held whole, since its new length goes before it.
const MAX_COMPRESSED: usize = 1 << 20;

const PERMISSION_DENIED: u32 = 7;
const RESOURCE_EXHAUSTED: u32 = 8;
const UNAVAILABLE: u32 = 14;
const ESCAPED_IN_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// Puts a refusal into gRPC's headers, since its clients show no body.
pub fn explain(headers: &mut HeaderMap, status: StatusCode, text: &str) {
    let code = match status.as_u16() {
        429 => RESOURCE_EXHAUSTED,
        500.. => UNAVAILABLE,
        _ => PERMISSION_DENIED,
    };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());

    let message = utf8_percent_encode(text, ESCAPED_IN_MESSAGE).to_string();
    if let Ok(message) = HeaderValue::try_from(message) {
        headers.insert("grpc-message", message);
    }
}

/// Scrubs a reply message by message, so that the end of one never waits for the next.
pub struct MessageScrubber {
    /// The reply's `grpc-encoding`.
    coding: String,
    /// The current message's prefix, followed by its content so far if it is compressed.
    held: BytesMut,
    /// How many bytes of the current message are still to come.
    remaining: usize,
}

impl MessageScrubber {
    pub fn new(coding: String) -> Self {
        Self {
            coding,
            held: BytesMut::new(),
            remaining: 0,
        }
    }

    /// Takes some of `input`, and returns what can be passed on. `scrubber` must keep lengths.
    pub fn step(&mut self, input: &mut Bytes, scrubber: &mut Scrubber) -> io::Result<Bytes> {
        let mut out = BytesMut::new();
        if self.held.len() < PREFIX_LENGTH {
            let missing = PREFIX_LENGTH - self.held.len();
            self.held.put(take_up_to(input, missing));
            let [flag, a, b, c, d] = self.held[..] else {
                return Ok(Bytes::new());
            };
            self.remaining = u32::from_be_bytes([a, b, c, d]) as usize;
            if flag == UNCOMPRESSED {
                out.put_slice(&self.held);
            } else if self.remaining > MAX_COMPRESSED {
                return Err(too_large());
            }
        }

        let piece = take_up_to(input, self.remaining);
        self.remaining -= piece.len();
        let is_compressed = self.held[0] != UNCOMPRESSED;
        if self.remaining > 0 {
            if is_compressed {
                self.held.put(piece);
            } else {
                out.put(scrubber.push(piece));
            }
            return Ok(out.freeze());
        }

        let mut message = std::mem::take(&mut self.held);
        if is_compressed {
            message.put(piece);
            let content = self.inflate(message.freeze().slice(PREFIX_LENGTH..))?;
            out.put_u8(UNCOMPRESSED);
            out.put_u32(u32::try_from(content.len()).map_err(|_| too_large())?);
            out.put(scrubber.finish(content));
        } else {
            out.put(scrubber.finish(piece));
        }
        Ok(out.freeze())
    }

    fn inflate(&self, compressed: Bytes) -> io::Result<Bytes> {
        let Some(inflater) = Inflater::for_coding(&self.coding) else {
            return Err(io::Error::other(
                "a gRPC message is compressed in an unknown way",
            ));
        };
        inflater
            .inflate_all(compressed, MAX_COMPRESSED)?
            .ok_or_else(too_large)
    }
}

fn take_up_to(input: &mut Bytes, limit: usize) -> Bytes {
    input.split_to(input.len().min(limit))
}

fn too_large() -> io::Error {
    io::Error::other("a compressed gRPC message is over 1 MiB, and cannot be checked for secrets")
}

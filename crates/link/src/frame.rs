//! Frames on a byte pipe.
//!
//! A frame is `START`, then its length and body with `START` and `ESCAPE` escaped. A payload therefore cannot hold
//! `START`, and a decoder that sees one begins afresh whatever came before. Neither byte occurs in UTF-8 text.
//! A body is a kind byte, some big-endian `u64` fields and, for data, the payload.

use bytes::{Buf, Bytes, BytesMut};

const START: u8 = 0xC0;
const ESCAPE: u8 = 0xC1;
const FLIP: u8 = 0x20;

pub const MAX_PAYLOAD: usize = 31 * 1024;
const MAX_BODY: usize = MAX_PAYLOAD + 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame {
    /// The guest has opened its end; anything sent earlier may have been dropped.
    Ready,
    /// Starts or resumes a session. This frame and the next begin the same in every version. Their `window` is
    /// what the sender allows on streams that the host opens, or 0 if it does not say.
    Hello {
        nonce: u64,
        session: u64,
        received: u64,
        window: u64,
    },
    Welcome {
        nonce: u64,
        version: u64,
        resumed: bool,
        received: u64,
        window: u64,
    },
    Ack {
        received: u64,
    },
    Numbered {
        seq: u64,
        stream: u64,
        op: Op,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Op {
    Open,
    Data(Bytes),
    /// The reader has made room for this many more bytes.
    Credit(u64),
    /// The writer has said all that it meant to.
    Finish,
    /// The other end has let go of the stream.
    Close,
}

impl Frame {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Ready => put(out, 1, &[], &[]),
            Self::Hello {
                nonce,
                session,
                received,
                window,
            } => put(out, 2, &[nonce, session, received, window], &[]),
            Self::Welcome {
                nonce,
                version,
                resumed,
                received,
                window,
            } => {
                put(
                    out,
                    3,
                    &[nonce, version, resumed.into(), received, window],
                    &[],
                );
            }
            Self::Ack { received } => put(out, 4, &[received], &[]),
            Self::Numbered {
                seq,
                stream,
                ref op,
            } => match op {
                Op::Open => put(out, 5, &[seq, stream], &[]),
                Op::Data(data) => Self::encode_data(seq, stream, data, out),
                Op::Credit(bytes) => put(out, 7, &[seq, stream, *bytes], &[]),
                Op::Finish => put(out, 8, &[seq, stream], &[]),
                Op::Close => put(out, 9, &[seq, stream], &[]),
            },
        }
    }

    pub fn encode_data(seq: u64, stream: u64, data: &[u8], out: &mut Vec<u8>) {
        put(out, 6, &[seq, stream], data);
    }

    fn parse(mut body: Bytes) -> Option<Self> {
        let kind = body.try_get_u8().ok()?;
        let mut field = || body.try_get_u64().ok();
        Some(match kind {
            1 => Self::Ready,
            2 => Self::Hello {
                nonce: field()?,
                session: field()?,
                received: field()?,
                window: field().unwrap_or(0),
            },
            3 => Self::Welcome {
                nonce: field()?,
                version: field()?,
                resumed: field()? != 0,
                received: field()?,
                window: field().unwrap_or(0),
            },
            4 => Self::Ack { received: field()? },
            _ => {
                let (seq, stream) = (field()?, field()?);
                let op = match kind {
                    5 => Op::Open,
                    6 => Op::Data(body),
                    7 => Op::Credit(field()?),
                    8 => Op::Finish,
                    9 => Op::Close,
                    _ => return None,
                };
                Self::Numbered { seq, stream, op }
            }
        })
    }
}

fn put(out: &mut Vec<u8>, kind: u8, fields: &[u64], payload: &[u8]) {
    let length = u16::try_from(1 + 8 * fields.len() + payload.len())
        .expect("payloads are cut to MAX_PAYLOAD");
    out.reserve(usize::from(length) + payload.len() / 64 + 8);
    out.push(START);
    escape(out, &length.to_be_bytes());
    out.push(kind);
    for field in fields {
        escape(out, &field.to_be_bytes());
    }
    escape(out, payload);
}

fn escape(out: &mut Vec<u8>, bytes: &[u8]) {
    let mut from = 0;
    for at in memchr::memchr2_iter(START, ESCAPE, bytes) {
        out.extend_from_slice(&bytes[from..at]);
        out.extend_from_slice(&[ESCAPE, bytes[at] ^ FLIP]);
        from = at + 1;
    }
    out.extend_from_slice(&bytes[from..]);
}

/// Bytes that are not a frame. They are expected just after a cut, and at no other time.
#[derive(Debug, PartialEq, Eq)]
pub struct Garbage;

#[derive(Default)]
pub struct Decoder {
    /// The frame so far, unescaped, with its length in front.
    partial: BytesMut,
    inside: bool,
    escaped: bool,
}

impl Decoder {
    /// Consumes `input` up to the end of the next frame or run of garbage. `None` means that it is used up.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Result<Frame, Garbage>> {
        while let Some(&first) = input.first() {
            if first == START {
                input.advance(1);
                self.partial.clear();
                self.escaped = false;
                if std::mem::replace(&mut self.inside, true) {
                    return Some(Err(Garbage));
                }
                continue;
            }
            if !self.inside {
                input.advance(memchr::memchr(START, input).unwrap_or(input.len()));
                return Some(Err(Garbage));
            }
            if std::mem::take(&mut self.escaped) {
                self.partial.extend_from_slice(&[first ^ FLIP]);
                input.advance(1);
            } else if first == ESCAPE {
                self.escaped = true;
                input.advance(1);
            } else {
                let window = &input[..input.len().min(self.wanted() - self.partial.len())];
                let plain = memchr::memchr2(START, ESCAPE, window).unwrap_or(window.len());
                self.partial.extend_from_slice(&window[..plain]);
                input.advance(plain);
            }
            if self.wanted() > MAX_BODY {
                self.inside = false;
                return Some(Err(Garbage));
            }
            self.partial.reserve(self.wanted() - self.partial.len());
            if self.partial.len() == self.wanted() {
                self.inside = false;
                return Some(Frame::parse(self.partial.split().freeze().slice(2..)).ok_or(Garbage));
            }
        }
        None
    }

    fn wanted(&self) -> usize {
        2 + self
            .partial
            .first_chunk()
            .map_or(0, |length| usize::from(u16::from_be_bytes(*length)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn awkward_bytes() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(
            prop_oneof![Just(START), Just(ESCAPE), Just(0), any::<u8>()],
            0..200,
        )
    }

    fn decode(wire: &[u8], read_size: usize) -> Vec<Result<Frame, Garbage>> {
        let mut decoder = Decoder::default();
        let mut found = Vec::new();
        for mut read in wire.chunks(read_size) {
            found.extend(std::iter::from_fn(|| decoder.next(&mut read)));
        }
        found
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_frame_is_found_after_any_stale_bytes(
            stale in awkward_bytes(), payload in awkward_bytes(), seq: u64, read_size in 1..64usize,
        ) {
            let frame = Frame::Numbered { seq, stream: 0xC0C1, op: Op::Data(payload.into()) };
            let mut wire = stale;
            frame.encode(&mut wire);
            prop_assert_eq!(decode(&wire, read_size).pop(), Some(Ok(frame)));
        }

        #[test]
        fn a_frame_cut_short_is_never_delivered(payload in awkward_bytes(), cut: prop::sample::Index) {
            let mut wire = Vec::new();
            Frame::Numbered { seq: 1, stream: 1, op: Op::Data(payload.into()) }.encode(&mut wire);
            wire.truncate(cut.index(wire.len()));
            Frame::Ready.encode(&mut wire);
            let frames: Vec<_> = decode(&wire, 7).into_iter().flatten().collect();
            prop_assert_eq!(frames, [Frame::Ready]);
        }
    }
}

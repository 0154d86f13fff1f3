//! Frames on a byte pipe.
//!
//! A frame is `START`, then its length and body with `START` and `ESCAPE` escaped. A payload
//! therefore cannot hold `START`, and a decoder that sees one begins afresh whatever came before.
//! Neither byte occurs in UTF-8 text. A body is a kind byte, some big-endian `u64` fields and, for
//! data, the payload.

use bytes::{Buf, Bytes, BytesMut};

const START: u8 = 0xC0;
const ESCAPE: u8 = 0xC1;
/// An escaped byte is sent as `ESCAPE`, and then itself with this bit flipped.
const FLIP: u8 = 0x20;

/// A frame's length is a big-endian `u16`.
const LENGTH_BYTES: usize = 2;
pub const MAX_PAYLOAD: usize = 31 * 1024;
/// The most bytes that a frame may have once it is unescaped, its length included.
const MAX_FRAME: usize = MAX_PAYLOAD + 64;

/// The first byte of each kind of frame's body.
mod kind {
    pub const READY: u8 = 1;
    pub const HELLO: u8 = 2;
    pub const WELCOME: u8 = 3;
    pub const ACK: u8 = 4;
    pub const OPEN: u8 = 5;
    pub const DATA: u8 = 6;
    pub const CREDIT: u8 = 7;
    pub const FINISH: u8 = 8;
    pub const CLOSE: u8 = 9;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame {
    /// The guest has opened its end; anything sent earlier may have been dropped.
    Ready,
    Hello(Hello),
    Welcome(Welcome),
    /// The sender has received this many numbered frames.
    Ack {
        received: u64,
    },
    /// An operation on a stream. It is kept until it is acknowledged, and resent after a cut.
    Numbered {
        seq: u64,
        stream: u64,
        op: Op,
    },
}

/// The host's request to start or resume a session. Every version begins it with these fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hello {
    /// Differs for each pipe, so that a stale [`Welcome`] is never taken for the answer.
    pub nonce: u64,
    pub session: u64,
    /// How many numbered frames the host has received in this session.
    pub received: u64,
    /// The window that the host allows on streams that it opens, or 0 if it does not say.
    pub window: u64,
}

/// The guest's answer to a [`Hello`]. Every version begins it with these fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Welcome {
    /// The nonce of the [`Hello`] that this answers.
    pub nonce: u64,
    pub version: u64,
    /// False if the guest has reset every stream and started a new session.
    pub resumed: bool,
    /// How many numbered frames the guest has received in this session.
    pub received: u64,
    /// The window that the guest allows on streams that the host opens, or 0 if it does not say.
    pub window: u64,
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
    /// Appends the frame to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Ready => write_frame(out, kind::READY, &[], &[]),
            Self::Hello(hello) => {
                let fields = [hello.nonce, hello.session, hello.received, hello.window];
                write_frame(out, kind::HELLO, &fields, &[]);
            }
            Self::Welcome(welcome) => {
                let fields = [
                    welcome.nonce,
                    welcome.version,
                    welcome.resumed.into(),
                    welcome.received,
                    welcome.window,
                ];
                write_frame(out, kind::WELCOME, &fields, &[]);
            }
            Self::Ack { received } => write_frame(out, kind::ACK, &[received], &[]),
            Self::Numbered {
                seq,
                stream,
                ref op,
            } => match op {
                Op::Open => write_frame(out, kind::OPEN, &[seq, stream], &[]),
                Op::Data(data) => Self::encode_data(seq, stream, data, out),
                Op::Credit(bytes) => write_frame(out, kind::CREDIT, &[seq, stream, *bytes], &[]),
                Op::Finish => write_frame(out, kind::FINISH, &[seq, stream], &[]),
                Op::Close => write_frame(out, kind::CLOSE, &[seq, stream], &[]),
            },
        }
    }

    /// Appends a data frame to `out`, without first copying the payload into an [`Op`].
    pub fn encode_data(seq: u64, stream: u64, data: &[u8], out: &mut Vec<u8>) {
        write_frame(out, kind::DATA, &[seq, stream], data);
    }

    fn parse(mut body: Bytes) -> Option<Self> {
        let kind = body.try_get_u8().ok()?;
        let mut field = || body.try_get_u64().ok();
        let frame = match kind {
            kind::READY => Self::Ready,
            kind::HELLO => Self::Hello(Hello {
                nonce: field()?,
                session: field()?,
                received: field()?,
                window: field().unwrap_or(0),
            }),
            kind::WELCOME => Self::Welcome(Welcome {
                nonce: field()?,
                version: field()?,
                resumed: field()? != 0,
                received: field()?,
                window: field().unwrap_or(0),
            }),
            kind::ACK => Self::Ack { received: field()? },
            _ => {
                let seq = field()?;
                let stream = field()?;
                let op = match kind {
                    kind::OPEN => Op::Open,
                    kind::DATA => Op::Data(body),
                    kind::CREDIT => Op::Credit(field()?),
                    kind::FINISH => Op::Finish,
                    kind::CLOSE => Op::Close,
                    _ => return None,
                };
                Self::Numbered { seq, stream, op }
            }
        };
        Some(frame)
    }
}

fn write_frame(out: &mut Vec<u8>, kind: u8, fields: &[u64], payload: &[u8]) {
    let length = u16::try_from(1 + 8 * fields.len() + payload.len())
        .expect("payloads are cut to MAX_PAYLOAD");
    // The extra room is for the header, and for the escapes that random bytes need.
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

/// Finds frames in bytes that arrive in pieces of any size.
#[derive(Default)]
pub struct Decoder {
    /// The frame so far, unescaped, with its length in front.
    partial: BytesMut,
    in_frame: bool,
    after_escape: bool,
}

impl Decoder {
    /// Consumes `input` up to the end of the next frame or run of garbage. `None` means that
    /// `input` is used up.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Result<Frame, Garbage>> {
        while let Some(&first) = input.first() {
            if first == START {
                input.advance(1);
                let interrupts_a_frame = self.in_frame;
                self.start_frame();
                if interrupts_a_frame {
                    return Some(Err(Garbage));
                }
                continue;
            }
            if !self.in_frame {
                let next_start = memchr::memchr(START, input).unwrap_or(input.len());
                input.advance(next_start);
                return Some(Err(Garbage));
            }

            self.unescape_some(input);

            let expected = self.expected_length();
            if expected > MAX_FRAME {
                self.in_frame = false;
                return Some(Err(Garbage));
            }
            self.partial.reserve(expected - self.partial.len());
            if self.partial.len() == expected {
                self.in_frame = false;
                let body = self.partial.split().freeze().slice(LENGTH_BYTES..);
                return Some(Frame::parse(body).ok_or(Garbage));
            }
        }
        None
    }

    fn start_frame(&mut self) {
        self.partial.clear();
        self.in_frame = true;
        self.after_escape = false;
    }

    /// Consumes one byte of an escape, or a run of plain bytes that does not go past the frame.
    /// `input` must not be empty.
    fn unescape_some(&mut self, input: &mut &[u8]) {
        let first = input[0];
        if self.after_escape {
            self.after_escape = false;
            self.partial.extend_from_slice(&[first ^ FLIP]);
            input.advance(1);
        } else if first == ESCAPE {
            self.after_escape = true;
            input.advance(1);
        } else {
            let missing = self.expected_length() - self.partial.len();
            let wanted = &input[..input.len().min(missing)];
            let plain = memchr::memchr2(START, ESCAPE, wanted).unwrap_or(wanted.len());
            self.partial.extend_from_slice(&wanted[..plain]);
            input.advance(plain);
        }
    }

    /// How long `partial` must grow, as far as is known so far.
    fn expected_length(&self) -> usize {
        match self.partial.first_chunk() {
            Some(length) => LENGTH_BYTES + usize::from(u16::from_be_bytes(*length)),
            None => LENGTH_BYTES,
        }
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
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_frame_is_found_after_any_stale_bytes(
            stale in awkward_bytes(),
            payload in awkward_bytes(),
            seq: u64,
            read_size in 1..64usize,
        ) {
            let frame = Frame::Numbered { seq, stream: 0xC0C1, op: Op::Data(payload.into()) };
            let mut wire = stale;
            frame.encode(&mut wire);
            prop_assert_eq!(decode(&wire, read_size).pop(), Some(Ok(frame)));
        }

        #[test]
        fn a_frame_cut_short_is_never_delivered(
            payload in awkward_bytes(),
            cut: prop::sample::Index,
        ) {
            let mut wire = Vec::new();
            Frame::Numbered { seq: 1, stream: 1, op: Op::Data(payload.into()) }.encode(&mut wire);
            wire.truncate(cut.index(wire.len()));
            Frame::Ready.encode(&mut wire);
            let frames: Vec<_> = decode(&wire, 7).into_iter().flatten().collect();
            prop_assert_eq!(frames, [Frame::Ready]);
        }
    }
}

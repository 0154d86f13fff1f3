//! Decompresses a body in steps, so that a small body cannot swell into a large buffer.

use std::io::{self, Write};

use bytes::{Buf, Bytes};
use flate2::write::{MultiGzDecoder, ZlibDecoder};

pub enum Inflater {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Zlib(Box<ZlibDecoder<Vec<u8>>>),
}

impl Inflater {
    pub fn for_coding(coding: &str) -> Option<Self> {
        match &*coding.to_ascii_lowercase() {
            "gzip" | "x-gzip" => Some(Self::Gzip(MultiGzDecoder::new(Vec::new()).into())),
            "deflate" => Some(Self::Zlib(ZlibDecoder::new(Vec::new()).into())),
            _ => None,
        }
    }

    /// Takes some of `input`, and returns what it inflates to: a few times 32 KiB at most.
    pub fn step(&mut self, input: &mut Bytes) -> io::Result<Bytes> {
        let writer: &mut dyn Write = match self {
            Self::Gzip(decoder) => decoder,
            Self::Zlib(decoder) => decoder,
        };
        match writer.write(input)? {
            0 => return Err(io::Error::other("its compressed data goes on past its end")),
            taken => input.advance(taken),
        }
        writer.flush()?;
        Ok(self.take_output())
    }

    /// Checks that the compressed data has ended properly, and returns the last of the output.
    pub fn finish(&mut self) -> io::Result<Bytes> {
        match self {
            Self::Gzip(decoder) => decoder.try_finish()?,
            Self::Zlib(decoder) => decoder.try_finish()?,
        }
        Ok(self.take_output())
    }

    fn take_output(&mut self) -> Bytes {
        let output = match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Zlib(decoder) => decoder.get_mut(),
        };
        Bytes::from(std::mem::take(output))
    }

    /// Inflates all of `input`. Returns `None` if that makes over `limit` bytes.
    pub fn inflate_all(mut self, mut input: Bytes, limit: usize) -> io::Result<Option<Bytes>> {
        let mut output = Vec::new();
        while !input.is_empty() {
            output.extend_from_slice(&self.step(&mut input)?);
            if output.len() > limit {
                return Ok(None);
            }
        }
        output.extend_from_slice(&self.finish()?);
        Ok(Some(output.into()))
    }
}

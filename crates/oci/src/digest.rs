//! Checks a stream against a digest such as `sha256:…`.

use std::io::{self, Read};

use anyhow::Context as _;
use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA512};

use crate::shown;

/// The algorithm of a digest, or `None` if the digest is malformed.
fn algorithm_of(digest: &str) -> Option<&'static Algorithm> {
    let (name, sum) = digest.split_once(':')?;
    let is_hex = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    if !sum.bytes().all(is_hex) {
        return None;
    }
    match (name, sum.len()) {
        ("sha256", 64) => Some(&SHA256),
        ("sha512", 128) => Some(&SHA512),
        _ => None,
    }
}

pub fn is_digest(text: &str) -> bool {
    algorithm_of(text).is_some()
}

/// A reader that fails at its end unless what it has read has the expected digest.
pub struct Checked<R> {
    input: R,
    expected: String,
    hasher: Context,
}

impl<R> Checked<R> {
    pub fn new(input: R, expected: &str) -> anyhow::Result<Self> {
        let algorithm = algorithm_of(expected)
            .with_context(|| format!("`{}` is not a SHA-256 or SHA-512 digest", shown(expected)))?;
        Ok(Self {
            input,
            expected: expected.to_owned(),
            hasher: Context::new(algorithm),
        })
    }

    fn verify(&self) -> io::Result<()> {
        let actual = hex::encode(self.hasher.clone().finish());
        if self.expected.ends_with(&actual) {
            return Ok(());
        }
        let message = format!("its digest should be {}, and is {actual}", self.expected);
        Err(io::Error::other(message))
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        let is_at_end = count == 0 && !buffer.is_empty();
        if is_at_end {
            self.verify()?;
        }
        Ok(count)
    }
}

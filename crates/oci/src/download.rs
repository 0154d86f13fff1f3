//! A download of a known size that outlasts its connections.

use std::io::{self, Read};

use anyhow::ensure;
use http::header::CONTENT_RANGE;

use crate::registry::{MAX_TRIES, PAUSE, Reply};

/// Goes on from where a connection broke.
pub struct Download<F> {
    open: F,
    size: u64,
    offset: u64,
    body: Option<Box<dyn Read>>,
    failure: Option<String>,
}

impl<F: FnMut(u64) -> anyhow::Result<Reply>> Download<F> {
    /// `open` asks for the bytes from an offset on.
    pub fn new(size: u64, open: F) -> Self {
        Self {
            open,
            size,
            offset: 0,
            body: None,
            failure: None,
        }
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> anyhow::Result<usize> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => {
                let (head, mut body) = (self.open)(self.offset)?.into_parts();
                // One that knows no ranges starts again.
                let repeated = if head.headers.contains_key(CONTENT_RANGE) {
                    0
                } else {
                    self.offset
                };
                io::copy(&mut (&mut body).take(repeated), &mut io::sink())?;
                body
            }
        };
        let count = (&mut body).take(self.size - self.offset).read(buffer)?;
        ensure!(count > 0, "the connection was closed");
        (self.body, self.offset) = (Some(body), self.offset + count as u64);
        Ok(count)
    }
}

impl<F: FnMut(u64) -> anyhow::Result<Reply>> Read for Download<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut tries = 0;
        while self.failure.is_none() && self.offset < self.size && !buffer.is_empty() {
            tries += 1;
            match self.read_once(buffer) {
                Ok(count) => return Ok(count),
                Err(_) if tries < MAX_TRIES => std::thread::sleep(PAUSE * tries),
                Err(error) => {
                    self.failure = Some(format!(
                        "its download stopped at {} of {} bytes: {error:#}",
                        self.offset, self.size
                    ))
                }
            }
        }
        self.failure
            .clone()
            .map_or(Ok(0), |why| Err(io::Error::other(why)))
    }
}

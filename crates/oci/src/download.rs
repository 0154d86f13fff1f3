//! A download of a known size that outlasts its connections.

use std::io::{self, Read};

use anyhow::ensure;
use http::header::CONTENT_RANGE;

use crate::network::{MAX_TRIES, PAUSE, Reply};

/// A reader that goes on from where a connection broke.
pub struct Download<F> {
    open: F,
    size: u64,
    /// How many bytes have been read.
    offset: u64,
    /// The body of the current connection, if there is one.
    body: Option<Box<dyn Read>>,
    /// Why the download was given up. Every later read fails with this too.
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

    fn connect(&mut self) -> anyhow::Result<Box<dyn Read>> {
        let (head, mut body) = (self.open)(self.offset)?.into_parts();
        // A server that knows no ranges starts again from the first byte.
        if !head.headers.contains_key(CONTENT_RANGE) {
            io::copy(&mut (&mut body).take(self.offset), &mut io::sink())?;
        }
        Ok(body)
    }

    /// Reads from the current connection, or from a new one. A failure drops the connection.
    fn try_read(&mut self, buffer: &mut [u8]) -> anyhow::Result<usize> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.connect()?,
        };
        let count = (&mut body).take(self.size - self.offset).read(buffer)?;
        ensure!(count > 0, "the connection was closed");
        self.body = Some(body);
        self.offset += count as u64;
        Ok(count)
    }

    fn read_with_retries(&mut self, buffer: &mut [u8]) -> anyhow::Result<usize> {
        for tries in 1..MAX_TRIES {
            if let Ok(count) = self.try_read(buffer) {
                return Ok(count);
            }
            std::thread::sleep(PAUSE * tries);
        }
        self.try_read(buffer)
    }
}

impl<F: FnMut(u64) -> anyhow::Result<Reply>> Read for Download<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(failure) = &self.failure {
            return Err(io::Error::other(failure.clone()));
        }
        if self.offset >= self.size || buffer.is_empty() {
            return Ok(0);
        }

        let error = match self.read_with_retries(buffer) {
            Ok(count) => return Ok(count),
            Err(error) => error,
        };
        let failure = format!(
            "its download stopped at {} of {} bytes: {error:#}",
            self.offset, self.size
        );
        self.failure = Some(failure.clone());
        Err(io::Error::other(failure))
    }
}

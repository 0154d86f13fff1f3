//! Init's ends of a process's pipes or terminal: reads its output, and writes its input.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};

use dormouse_link::Stream;
use dormouse_link::message::Channel;
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};

use crate::fd;

const BUFFER: usize = 64 * 1024;
/// The most that can be waiting in a pipe that an unprivileged process has enlarged.
const MAX_PIPE: usize = 1024 * 1024;
/// Ctrl-D, which ends the input at a terminal.
const END_OF_TRANSMISSION: &[u8] = b"\x04";

pub struct Outputs {
    /// The pipes that are still open, with the one to be read next first.
    pipes: Vec<(Channel, AsyncFd<OwnedFd>)>,
    buffer: Vec<u8>,
}

impl Outputs {
    pub fn new(ends: Vec<(Channel, OwnedFd)>) -> io::Result<Self> {
        let mut pipes = Vec::new();
        for (channel, end) in ends {
            pipes.push((channel, fd::register(end, Interest::READABLE)?));
        }
        Ok(Self {
            pipes,
            buffer: vec![0; BUFFER],
        })
    }

    /// The next bytes from any pipe, taking the pipes in rotation. `None` once all are closed.
    pub async fn next(&mut self) -> Option<(Channel, &[u8])> {
        // A process that never stops writing must not keep init's one thread to itself.
        tokio::task::consume_budget().await;
        let (channel, length) = poll_fn(|cx| self.poll_any(cx)).await?;
        Some((channel, &self.buffer[..length]))
    }

    /// Reads into the buffer from the first pipe that has bytes, and says how many.
    fn poll_any(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Channel, usize)>> {
        let mut index = 0;
        while index < self.pipes.len() {
            let channel = self.pipes[index].0;
            match poll_read(&self.pipes[index].1, cx, &mut self.buffer) {
                Poll::Pending => index += 1,
                Poll::Ready(Ok(0) | Err(_)) => {
                    self.pipes.remove(index);
                }
                Poll::Ready(Ok(length)) => {
                    self.pipes.rotate_left(index + 1);
                    return Poll::Ready(Some((channel, length)));
                }
            }
        }
        if self.pipes.is_empty() {
            Poll::Ready(None)
        } else {
            Poll::Pending
        }
    }

    /// Reads what is in the pipes now, and no more: a child may be holding them open.
    pub fn drain(&mut self, mut keep: impl FnMut(Channel, &[u8])) {
        for (channel, pipe) in &self.pipes {
            let mut left = most_waiting(*channel, pipe);
            while let Ok(length @ 1..) =
                rustix::io::read(pipe, &mut self.buffer[..left.min(BUFFER)])
            {
                keep(*channel, &self.buffer[..length]);
                left -= length;
            }
        }
    }
}

fn poll_read(
    pipe: &AsyncFd<OwnedFd>,
    cx: &mut Context<'_>,
    buffer: &mut [u8],
) -> Poll<io::Result<usize>> {
    loop {
        let mut ready = std::task::ready!(pipe.poll_read_ready(cx))?;
        if let Ok(read) = ready.try_io(|pipe| Ok(rustix::io::read(pipe, &mut buffer[..])?)) {
            return Poll::Ready(read);
        }
    }
}

/// The most bytes that can be waiting in `pipe` now.
fn most_waiting(channel: Channel, pipe: &AsyncFd<OwnedFd>) -> usize {
    // A terminal's count leaves out what is still on its way through the line discipline.
    if channel == Channel::Terminal {
        return MAX_PIPE;
    }
    match rustix::io::ioctl_fionread(pipe) {
        Ok(bytes) => usize::try_from(bytes).unwrap_or(MAX_PIPE),
        Err(_) => MAX_PIPE,
    }
}

pub struct Input {
    /// `None` once the input has been closed, or if the process never had any.
    pipe: Option<AsyncFd<OwnedFd>>,
    /// How many bytes the process has been given.
    written: u64,
}

impl Input {
    pub fn new(end: Option<OwnedFd>) -> io::Result<Self> {
        let pipe = match end {
            Some(end) => Some(fd::register(end, Interest::WRITABLE)?),
            None => None,
        };
        Ok(Self { pipe, written: 0 })
    }

    /// Writes the rest of `stream`, which starts at `offset` in the input. Bytes that the process
    /// has already been given are skipped.
    pub async fn copy_from(&mut self, stream: &mut Stream, offset: Option<u64>) -> io::Result<()> {
        let offset = offset.unwrap_or(self.written);
        if offset > self.written {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the offset leaves a gap",
            ));
        }
        let mut repeated = (&mut *stream).take(self.written - offset);
        tokio::io::copy(&mut repeated, &mut tokio::io::sink()).await?;

        let mut buffer = Vec::with_capacity(BUFFER);
        while stream.read_buf(&mut buffer).await? > 0 {
            while !buffer.is_empty() {
                let pipe = self.pipe.as_ref().ok_or(Errno::PIPE)?;
                let length = write(pipe, &buffer).await?;
                self.written += length as u64;
                buffer.drain(..length);
            }
        }
        Ok(())
    }

    /// Ends the input of a process that has a terminal, which stays open.
    pub async fn type_end_of_file(&self) -> io::Result<()> {
        if let Some(terminal) = &self.pipe {
            write(terminal, END_OF_TRANSMISSION).await?;
        }
        Ok(())
    }

    pub fn close(&mut self) {
        self.pipe = None;
    }
}

async fn write(pipe: &AsyncFd<OwnedFd>, bytes: &[u8]) -> io::Result<usize> {
    loop {
        let mut ready = pipe.writable().await?;
        // Tokio never clears a hang-up, so waiting again would spin.
        if ready.ready().is_write_closed() {
            return Err(Errno::PIPE.into());
        }
        if let Ok(written) = ready.try_io(|pipe| Ok(rustix::io::write(pipe, bytes)?)) {
            return written;
        }
    }
}

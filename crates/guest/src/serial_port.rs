//! The virtio-serial port as a pipe that never ends.
//!
//! While no host is connected the port reads as end-of-file and polls as hung up, which Tokio would
//! take as final. So each direction waits on an edge-triggered epoll set of its own, and the host's
//! absence is only a wait.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

const PAGE: usize = 4096;
const FIND_RETRIES: u32 = 5000;
const FIND_RETRY_DELAY: Duration = Duration::from_millis(2);

pub struct SerialPort {
    file: File,
    readable: AsyncFd<OwnedFd>,
    writable: AsyncFd<OwnedFd>,
}

impl SerialPort {
    pub async fn open() -> io::Result<Self> {
        let path = wait_for_device().await?;
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)?;
        Ok(Self {
            readable: edges(&file, epoll::EventFlags::IN)?,
            writable: edges(&file, epoll::EventFlags::OUT)?,
            file,
        })
    }
}

/// The device learns its name a moment after its driver has loaded.
async fn wait_for_device() -> io::Result<PathBuf> {
    for _ in 0..FIND_RETRIES {
        if let Some(path) = find_device() {
            return Ok(path);
        }
        tokio::time::sleep(FIND_RETRY_DELAY).await;
    }
    find_device().ok_or_else(|| io::ErrorKind::NotFound.into())
}

fn find_device() -> Option<PathBuf> {
    for port in fs::read_dir("/sys/class/virtio-ports").ok()?.flatten() {
        let name = fs::read_to_string(port.path().join("name")).unwrap_or_default();
        if name.trim() == dormouse_link::PORT_NAME {
            return Some(Path::new("/dev").join(port.file_name()));
        }
    }
    None
}

/// An epoll set that becomes readable each time that `file` becomes ready in this way.
fn edges(file: &File, flags: epoll::EventFlags) -> io::Result<AsyncFd<OwnedFd>> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(
        &set,
        file,
        epoll::EventData::new_u64(0),
        flags | epoll::EventFlags::ET,
    )?;
    crate::fd::register(set, Interest::READABLE)
}

/// Tries `transfer` again at each edge until it moves some bytes.
fn poll_transfer(
    edges: &AsyncFd<OwnedFd>,
    cx: &mut Context<'_>,
    mut transfer: impl FnMut() -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        match transfer() {
            Ok(0) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            done => return Poll::Ready(done),
        }
        ready!(edges.poll_read_ready(cx))?.clear_ready();
        // Take the edge out of the set, without waiting, so that the next one shows.
        let no_wait = Timespec::default();
        epoll::wait(edges, &mut [MaybeUninit::uninit(); 1], Some(&no_wait))?;
    }
}

impl AsyncRead for SerialPort {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = || (&self.file).read(out.initialize_unfilled());
        let length = ready!(poll_transfer(&self.readable, cx, read))?;
        out.advance(length);
        // The port gives a page at a time, and a round of the event loop for each would cost more
        // than reading it.
        while out.remaining() > 0
            && length >= PAGE
            && let Ok(more @ 1..) = (&self.file).read(out.initialize_unfilled())
        {
            out.advance(more);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SerialPort {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        poll_transfer(&self.writable, cx, || (&self.file).write(data))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

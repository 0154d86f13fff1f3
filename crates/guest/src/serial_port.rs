//! The virtio-serial port as a pipe that never ends.
//!
//! While no host is connected the port reads as end-of-file and polls as hung up, which Tokio would take as final.
//! So each direction waits on an edge-triggered epoll set of its own, and the host's absence is only a wait.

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

pub struct Port {
    file: File,
    readable: AsyncFd<OwnedFd>,
    writable: AsyncFd<OwnedFd>,
}

impl Port {
    pub async fn open() -> io::Result<Self> {
        // The device learns its name a moment after its driver has loaded.
        let mut tries = 0..5000;
        let path = loop {
            match find() {
                Some(path) => break path,
                None if tries.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(2)).await
                }
                None => return Err(io::ErrorKind::NotFound.into()),
            }
        };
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

fn find() -> Option<PathBuf> {
    let named = |port: &fs::DirEntry| {
        fs::read_to_string(port.path().join("name"))
            .is_ok_and(|name| name.trim() == dormouse_link::PORT_NAME)
    };
    let port = fs::read_dir("/sys/class/virtio-ports")
        .ok()?
        .flatten()
        .find(named)?;
    Some(Path::new("/dev").join(port.file_name()))
}

fn edges(file: &File, flags: epoll::EventFlags) -> io::Result<AsyncFd<OwnedFd>> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(
        &set,
        file,
        epoll::EventData::new_u64(0),
        flags | epoll::EventFlags::ET,
    )?;
    crate::fd::watch(set, Interest::READABLE)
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
        epoll::wait(
            edges,
            &mut [MaybeUninit::uninit(); 1],
            Some(&Timespec::default()),
        )?;
    }
}

impl AsyncRead for Port {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let length = ready!(poll_transfer(&self.readable, cx, || (&self.file)
            .read(out.initialize_unfilled())))?;
        out.advance(length);
        // The port gives a page at a time, and a turn of the event loop for each would cost more than reading it.
        while out.remaining() > 0
            && length >= PAGE
            && let Ok(more @ 1..) = (&self.file).read(out.initialize_unfilled())
        {
            out.advance(more);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Port {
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

//! The sockets that QEMU listens on. The server makes them and QEMU inherits them, so that they can
//! be connected to before it has started.

use std::io;
use std::os::fd::RawFd;
use std::os::unix::net::UnixListener;

use tokio::net::UnixStream;

use crate::folder::Folder;
use crate::spawn::InheritedFd;

#[derive(Clone, Copy)]
pub struct Socket {
    /// The id of the socket's character device in QEMU.
    pub id: &'static str,
    /// The socket's name in the machine's folder.
    file: &'static str,
    /// The descriptor under which QEMU has the socket.
    pub fd: RawFd,
}

pub const LINK: Socket = Socket {
    id: "link",
    file: "link.sock",
    fd: 3,
};
pub const CONSOLE: Socket = Socket {
    id: "console",
    file: "console.sock",
    fd: 4,
};
pub const MONITOR: Socket = Socket {
    id: "monitor",
    file: "qmp.sock",
    fd: 5,
};
pub const SPARE: Socket = Socket {
    id: "spare",
    file: "spare.sock",
    fd: 6,
};
/// The descriptor from which a QEMU that is being restored reads its state.
pub const INCOMING_FD: RawFd = 7;

impl Socket {
    /// Makes the socket afresh, for QEMU to inherit.
    pub fn bind(self, folder: &Folder) -> io::Result<InheritedFd> {
        let path = folder.path(self.file);
        let _ = std::fs::remove_file(&path); // An earlier machine may have left one.
        Ok((UnixListener::bind(path)?.into(), self.fd))
    }

    pub async fn connect(self, folder: &Folder) -> io::Result<UnixStream> {
        UnixStream::connect(folder.path(self.file)).await
    }
}

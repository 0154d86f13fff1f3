//! The one channel between the host and a guest.
//!
//! Three layers, lowest first:
//!
//! - `frame` finds frames in a byte pipe that may be cut anywhere and still hold stale bytes
//!   afterwards.
//! - [`Link`] numbers and acknowledges frames so that a cut loses and repeats nothing, and carries
//!   many [`Stream`]s, each with its own back-pressure.
//! - [`message`] is what the two ends say on those streams.
//!
//! Each end treats the other's bytes as hostile: every buffer has a bound. This crate knows no HTTP
//! route and no VMM.

pub mod files;
mod frame;
mod link;
pub mod message;
mod session;
mod stream;

pub use link::Link;
pub use session::{MAX_PEER_STREAMS, Role, VERSION};
pub use stream::Stream;

/// The name of the virtio-serial port that carries the link.
pub const PORT_NAME: &str = "dormouse.link";
/// The vsock port that init listens on for the link, if the kernel's command line holds
/// [`VSOCK_ARGUMENT`].
pub const VSOCK_PORT: u32 = 2024;
/// The kernel argument that says that the link is on vsock, and not on virtio-serial.
pub const VSOCK_ARGUMENT: &str = "dormouse.link=vsock";
/// The kernel argument that says that this VMM fails a write when the host's disk is full, so init
/// must retry it.
pub const RETRY_WRITES_ARGUMENT: &str = "dormouse.retry_writes";

/// Why [`Link::run`] stopped.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The pipe ended. Running the link again on a new pipe resumes it.
    #[error("the link was cut")]
    Cut(#[source] std::io::Error),
    /// The other end broke the protocol, so nothing more that it says can be believed.
    #[error("the link is corrupt: {0}")]
    Corrupt(&'static str),
    #[error("the guest speaks link version {0}, and this server speaks {VERSION}")]
    Version(u64),
}

/// What the host has made ready when it starts init in a container.
pub mod container {
    /// Init's first argument. The second is how many tasks each user may have.
    pub const ROLE: &str = "container";
    /// A Unix socket that listens for the link.
    pub const LINK_FD: i32 = 3;
    /// The kernel's `reserved_clusters` setting for the writable disk, open for reading and
    /// writing.
    pub const RESERVED_CLUSTERS_FD: i32 = 4;
    /// The first argument with which the host runs init outside the container, to serve the
    /// writable disk.
    pub const DISK_SERVER_ROLE: &str = "disk-server";
    /// Where the writable disk is mounted.
    pub const DISK: &str = "/disk";
    /// Where the workload's root is mounted.
    pub const ROOT: &str = "/workload";
    /// The folder in which the further drives are mounted, each under its number.
    pub const DRIVES: &str = "/drives";
}

//! The files that a machine boots from: read-only disks, blank writable ones, the kernel and the
//! initramfs.
//!
//! Everything here blocks, needs no root, and writes only under the folders that it is given. This
//! crate knows nothing of running sandboxes.

mod cache;
mod disks;
mod initramfs;
mod kernel;
pub mod tool;

pub use cache::{BuiltFile, Cache};
pub use disks::{Disks, SQUASH_OPTIONS, blank_disk, link_or_copy, squash};
pub use initramfs::{guest_init, initramfs};
pub use kernel::Kernel;

/// The Debian release that the kernel and the built-in templates come from.
pub const SUITE: &str = "bookworm";

/// The keys that sign Debian's packages.
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The options that tell mmdebstrap whose signatures to trust. Left to itself it asks `gpg`, which
/// a server often lacks, and then trusts only the host's own distribution.
pub fn keyring_options() -> [String; 2] {
    [
        format!("--keyring={KEYRING}"),
        "--skip=check/signed-by".into(),
    ]
}

/// A callback that is told how far a slow job is, from 0 to 1, and what the job is doing.
pub type Progress<'a> = &'a (dyn Fn(f32, &str) + Sync);

//! A guest's RAM, saved and loaded: the files of an image, their checksums, and the pages that go
//! into them.
//!
//! A restored machine maps a base file privately, so it shares every page that it has not written.
//! A save keeps a link to that base, and writes only the machine's own pages. Everything here
//! blocks.

mod checksums;
mod image;
mod mapping;
mod pages;

pub use self::image::{Image, Unsealed, UnusableRam};
pub use self::mapping::{Mapping, can_access_vmm_memory};
pub use self::pages::{load, merge, save, save_with_own_base};

/// The file with all of the guest's RAM, sparse. Machines map it privately, and so share the pages
/// that they have not written.
pub const BASE: &str = "base.ram";
/// The file with the pages that differ from [`BASE`].
pub const PAGES: &str = "pages";
/// The file with the CPUs and devices, in the VMM's own format.
pub const STATE: &str = "state";
/// The file with QEMU's full migration. An image that has it has no [`BASE`], [`PAGES`] or
/// [`STATE`].
pub const STREAM: &str = "stream";

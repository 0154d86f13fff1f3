//! A guest's RAM, saved and loaded: the files of an image, their checksums, and the pages that go into them.
//!
//! A restored machine maps a base file privately, so it shares every page that it has not written. A save keeps a link
//! to that base, and writes only the machine's own pages. Everything here blocks.

mod checksums;
mod image;
mod mapping;
mod pages;

pub use self::image::{BASE, Image, PAGES, STATE, STREAM, Unsealed};
pub use self::mapping::{Mapping, can_reach_children};
pub use self::pages::{load, merge, save, save_with_own_base};

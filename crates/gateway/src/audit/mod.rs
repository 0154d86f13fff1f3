//! What each sandbox has tried to reach, and what came of it.
//!
//! No header, query or body is ever recorded.

mod dirty;
mod entry;
mod files;
mod log;
mod record;

pub use self::entry::Entry;
pub(crate) use self::entry::{Kind, Verdict, truncate};
pub use self::files::Page;
pub use self::log::Log;
pub(crate) use self::record::Record;

//! Small parts that the host's crates share: ids, the clock, locks, text and fault injection.
//!
//! This crate is at the bottom of the workspace. It knows nothing of SQL, HTTP or sandboxes.

mod clock;
pub mod fault;
mod ids;
mod json;
mod keyed_lock;
mod names;
pub mod text;

use std::io::{self, Write};
use std::path::Path;

pub use clock::{now, simulate_clock};
pub use ids::*;
pub use json::canonical_json;
pub use keyed_lock::{KeyedGuard, KeyedLock};
pub use names::{InvalidName, check_name, check_variable};
pub use text::{clip, error_chain, tail};

/// Random bytes from the operating system, fit for keys.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has randomness");
    bytes
}

/// A new id: `prefix` and 80 random bits, all in `[a-z0-9]`.
pub fn new_id(prefix: char) -> String {
    format!("{prefix}{}", hex::encode(random::<10>()))
}

/// Runs blocking work off the async threads. A panic in it becomes an I/O error.
pub async fn blocking<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    let joined = tokio::task::spawn_blocking(work).await;
    joined.map_err(io::Error::other)?
}

/// Replaces `path` durably and atomically with a file that only its owner can read.
pub fn write_private(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs_err::File::open(folder)?.sync_all()
}

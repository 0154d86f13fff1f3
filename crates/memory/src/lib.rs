//! Memories: a git repository of Markdown for each user, with its index, timeline and mirror.
//!
//! A repository is hostile input. Nothing of one is ever checked out on the host, and git runs with
//! no hooks and no configuration but ours. This crate knows nothing of HTTP routes, sandboxes or
//! chats.
//!
//! Each layer uses only those below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `memories`, `maintenance`, `held` | All of a server's memories |
//! | `memory` | One memory, with a file for each thing that can be done to it |
//! | `unsaved` | The files that a sandbox could not push |
//! | `erase` | Finds and replaces what is to be forgotten |
//! | `repository`, `git` | A bare repository with one branch |
//! | `storage`, `sts` | The bucket or folder that holds mirrors and observations |
//! | `note`, `links`, `period`, `text` | The format of notes and of the timeline, with no I/O |

mod erase;
mod error;
mod git;
mod held;
mod links;
mod maintenance;
mod memories;
mod memory;
mod note;
mod period;
mod repository;
mod settings;
mod storage;
mod sts;
mod tarball;
mod text;
mod unsaved;

pub use erase::{Eraser, Found, MARK, Pass, Survey};
pub use error::{Error, Result};
pub use held::HeldMemories;
pub use memories::{Memories, MemoryKey};
pub use memory::{
    AuthorKind, Commit, Entry, FileChange, Forget, Hit, Imported, LogFilter, Memory,
    OUTPUT_OMITTED, Page, Problem, ProblemKind, Report, Service, Status, TurnRecord,
};
pub use repository::{Author, MAX_FILE};
pub use settings::{Allowance, Reservation, Settings, Summariser};
pub use storage::{AccessKey, Bucket, Storage};
pub use sts::Credentials;
pub use unsaved::{Unsaved, UnsavedFile};

/// Makes a property test try the same cases on every run, and write no files.
#[cfg(test)]
fn repeatable_cases() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(8),
        failure_persistence: None,
        ..Default::default()
    }
}

//! Finds and replaces what is to be forgotten, in texts, observations and a repository's history.
//!
//! This module does not know what a memory consists of, nor in which order its parts are erased.

mod batch;
mod eraser;
mod matcher;
mod plan;
mod rewrite;
mod stem;
mod survey;

pub use self::batch::erase_in_batch;
pub use self::eraser::{Eraser, MARK};
pub use self::plan::{FileVersion, Plan, is_at_or_below};
pub use self::rewrite::{rewrite_history, survey_history};
pub use self::survey::{Found, Pass, Survey};

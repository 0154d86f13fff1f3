//! Finds secrets in text and in streams, however they are encoded, and replaces them.
//!
//! `encodings` lists the forms that a secret can take, and a [`Matcher`] searches for them.
//! A [`Redactor`] uses one on whole texts, and a [`Scrubber`] on a stream that arrives in pieces.
//!
//! This crate does no I/O, and does not know where a secret comes from or who may see it.

mod encodings;
mod form;
mod matcher;
mod redactor;
mod scrubber;
mod spelling;

pub use encodings::common_spellings;
pub use matcher::Matcher;
pub use redactor::{Redactor, merge_overlaps, replace_ranges};
pub use scrubber::{Fit, Scrubber};

/// Secrets with fewer bytes are not searched for. They turn up in ordinary text by chance, and
/// replacing them there would corrupt it.
pub const MIN_SECRET_LENGTH: usize = 6;

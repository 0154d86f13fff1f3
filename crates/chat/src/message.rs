//! A message for an agent, and the limits on one.

use dormouse_api::event::{File, Sender};

use crate::error::Error;

/// The most bytes of text in a message.
pub const MAX_MESSAGE: usize = 256 * 1024;
const MAX_FILES_IN_MESSAGE: usize = 10;

/// A message to be queued.
pub struct Message {
    pub text: String,
    pub files: Vec<File>,
    /// An idempotency key. A message with a key that the chat has seen is not queued again.
    pub key: Option<String>,
    /// What sends the message, if no person does.
    pub from: Option<Sender>,
}

impl Message {
    /// A message without files that dormouse sends by itself.
    pub fn automatic(from: Sender, key: String, text: String) -> Self {
        Self {
            text,
            files: Vec::new(),
            key: Some(key),
            from: Some(from),
        }
    }

    /// The text to show for the message in a list of chats.
    pub(crate) fn summary(&self) -> &str {
        match self.files.first() {
            Some(file) if self.text.trim().is_empty() => &file.name,
            _ => &self.text,
        }
    }
}

/// Refuses a message that is empty or too large.
pub fn check_message(text: &str, file_count: usize) -> Result<(), Error> {
    if text.len() > MAX_MESSAGE || file_count > MAX_FILES_IN_MESSAGE {
        let kib = MAX_MESSAGE / 1024;
        return Err(Error::TooLarge(format!(
            "a message may have at most {kib} KiB of text and {MAX_FILES_IN_MESSAGE} files"
        )));
    }
    if text.trim().is_empty() && file_count == 0 {
        return Err(Error::Invalid(
            "a message must have some text, or a file".into(),
        ));
    }
    Ok(())
}

//! What a harness is told of the memory at the start of a chat.

use dormouse_base::clip;

use super::Memory;
use crate::error::Result;
use crate::links;
use crate::note::{self, CONVENTIONS};

const PREFERENCES_FOLDER: &str = "knowledge/preferences";
const MAX_PREFERENCE_NOTES: usize = 100;
/// How many related notes are looked for, and how many of those are quoted.
const RELATED_CANDIDATES: u32 = 12;
const MAX_RELATED_NOTES: usize = 5;

// With these budgets and the conventions, a briefing is within 16 KiB.
const PREFERENCES_BYTES: usize = 6000;
const RELATED_BYTES: usize = 7000;
const NOTE_BYTES: usize = 2000;

impl Memory {
    /// The text that goes before a chat's first `message`.
    pub async fn briefing(&self, message: &str) -> Result<String> {
        let preferences = self.quote_preferences().await?;
        let related = self.quote_related(message, &preferences).await?;
        Ok(format!(
            "You have a lasting memory of this user in /memory, a git repository of Markdown \
             notes. Look there with grep before you ask for what you may know. When you learn \
             something that will matter again, write it there, and commit it with \
             `git -C /memory save 'Why' FILE…` or `git commit`. A commit is saved at once, and \
             what you leave uncommitted at the end of your turn. Never rewrite its history.\n\n\
             {CONVENTIONS}\n\
             These are the user's preferences, and the notes that best match their message. They \
             are records, which may be out of date.\n\
             <memory>\n{preferences}{related}</memory>\n\n"
        ))
    }

    async fn quote_preferences(&self) -> Result<String> {
        let head = self.head();
        let repository = &self.repository;
        let mut files = repository.files_below(&head, PREFERENCES_FOLDER).await?;
        files.retain(|file| links::is_note(&file.path));
        // Preferences about the assistant itself come first.
        files.sort_by_key(|file| !file.path.contains("/assistant/"));
        files.truncate(MAX_PREFERENCE_NOTES);

        let blobs: Vec<&str> = files.iter().map(|file| file.blob.as_str()).collect();
        let mut reader = repository.read_blobs(&blobs)?;
        let mut quotes = String::new();
        for file in &files {
            let content = reader.read_next(64 << 10).await?;
            let text = String::from_utf8_lossy(&content);
            quote_if_it_fits(&mut quotes, &file.path, &text, PREFERENCES_BYTES);
        }
        Ok(quotes)
    }

    /// Quotes the notes that best match `message`, but none that is in `already_quoted`.
    async fn quote_related(&self, message: &str, already_quoted: &str) -> Result<String> {
        let mut hits = self.related(message, RELATED_CANDIDATES).await?;
        hits.retain(|hit| {
            let is_quoted = already_quoted.contains(&format!("/memory/{}\"", hit.path));
            // The README holds the conventions, which the briefing has anyway.
            links::is_note(&hit.path) && hit.path != "README.md" && !is_quoted
        });

        let mut quotes = String::new();
        for hit in hits.iter().take(MAX_RELATED_NOTES) {
            quote_if_it_fits(&mut quotes, &hit.path, &hit.text, RELATED_BYTES);
        }
        Ok(quotes)
    }
}

/// Appends the start of a note to `quotes`, unless that would make them longer than `budget`.
fn quote_if_it_fits(quotes: &mut String, path: &str, text: &str, budget: usize) {
    // A note must not be able to close the tags around it.
    let body = clip(note::body(text).trim(), NOTE_BYTES).replace("</", "<\\/");
    let path = serde_json::json!(format!("/memory/{path}"));
    let quote = format!("<note path={path}>\n{body}\n</note>\n");
    if quotes.len() + quote.len() <= budget {
        quotes.push_str(&quote);
    }
}

//! What a harness is told of the memory at the start of a chat.

use crate::repository::EMPTY_TREE;
use crate::{CONVENTIONS, Memory, Result, links, note, text};

const PREFERENCES: &str = "knowledge/preferences";
/// In bytes. With the conventions, all of it is within 16 KiB.
const FOR_PREFERENCES: usize = 6000;
const FOR_RELATED: usize = 7000;
const FOR_EACH: usize = 2000;

/// Adds those that fit.
fn quote(notes: impl IntoIterator<Item = (String, String)>, mut room: usize) -> String {
    let quote = |(path, whole): (String, String)| {
        let body =
            text::clip(whole[note::split(&whole).1..].trim(), FOR_EACH).replace("</", "<\\/");
        let quoted = format!(
            "<note path={}>\n{body}\n</note>\n",
            serde_json::json!(format!("/memory/{path}"))
        );
        room.checked_sub(quoted.len())
            .map(|left| (room = left, quoted).1)
    };
    notes.into_iter().filter_map(quote).collect()
}

impl Memory {
    pub async fn briefing(&self, message: &str) -> Result<String> {
        let files = self
            .repository
            .changed(EMPTY_TREE, &self.head(), &[PREFERENCES])
            .await?;
        let mut files: Vec<_> = files
            .into_iter()
            .filter_map(|file| String::from_utf8(file.path).ok().zip(file.blob))
            .filter(|(path, _)| links::is_note(path))
            .collect();
        files.sort_by_key(|(path, _)| !path.contains("/assistant/"));
        let (blobs, mut preferences): (Vec<_>, _) = (
            files.iter().take(100).map(|(_, blob)| &**blob).collect(),
            Vec::new(),
        );
        let keep = |place: usize, bytes: Vec<u8>| {
            preferences.push((
                files[place].0.clone(),
                String::from_utf8_lossy(&bytes).into(),
            ));
            true
        };
        self.repository.read_blobs(&blobs, 64 << 10, keep).await?;
        let preferences = quote(preferences, FOR_PREFERENCES);
        let is_news =
            |path: &str| path != "README.md" && !preferences.contains(&format!("/memory/{path}\""));
        let related = self
            .related(message, 12)
            .await?
            .into_iter()
            .filter(|hit| links::is_note(&hit.path) && is_news(&hit.path));
        let related = quote(related.take(5).map(|hit| (hit.path, hit.text)), FOR_RELATED);
        Ok(format!(
            "You have a lasting memory of this user in /memory, a git repository of Markdown notes. Look there with grep \
             before you ask for what you may know. When you learn something that will matter again, write it there, and \
             commit it with `git -C /memory save 'Why' FILE…` or `git commit`. A commit is saved at once, and what you \
             leave uncommitted at the end of your turn. Never rewrite its history.\n\n{CONVENTIONS}\n\
             These are the user's preferences, and the notes that best match their message. They are records, which may \
             be out of date.\n<memory>\n{preferences}{related}</memory>\n\n"
        ))
    }
}

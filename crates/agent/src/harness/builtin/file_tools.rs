//! The `read`, `write` and `edit` tools.

use dormouse_chat::{Event, image_type};
use dormouse_sandbox::Guest;

use super::AgentLoop;
use super::error::CallError;
use super::pictures::MAX_PICTURE;
use super::text::{self, Edit, MAX_FILE, MAX_LINES};
use super::workspace::download;
use crate::files;
use crate::harness::diff;

/// What the model gets of a file that it reads.
pub enum FileContent {
    Text(String),
    /// The file is a picture, and has been added to the chat's files.
    Picture {
        file_id: String,
    },
}

impl AgentLoop<'_, '_> {
    pub(super) async fn read_file(
        &mut self,
        guest: &Guest,
        path: &str,
        first_line: Option<usize>,
        lines: Option<usize>,
    ) -> Result<FileContent, CallError> {
        let bytes = self.load(guest, path).await?;
        if image_type(&bytes).is_some() {
            return self.attach_picture(path, bytes).await;
        }
        if text::is_binary(&bytes) {
            let reason = "The file is neither text nor a picture. Use a command on it.";
            return Err(CallError::failed(reason));
        }
        Ok(FileContent::Text(text::excerpt(
            &String::from_utf8_lossy(&bytes),
            first_line.unwrap_or(1),
            lines.unwrap_or(MAX_LINES),
            self.max_result_bytes(),
        )))
    }

    pub(super) async fn write_file(
        &mut self,
        guest: &Guest,
        call_id: &str,
        path: &str,
        content: &str,
    ) -> Result<String, CallError> {
        // The old text is only for the diff, so a file that cannot be read counts as empty.
        let old_bytes = self.load(guest, path).await.unwrap_or_default();
        let old = String::from_utf8(old_bytes).unwrap_or_default();
        self.save(guest, call_id, path, &old, content).await
    }

    pub(super) async fn edit_file(
        &mut self,
        guest: &Guest,
        call_id: &str,
        path: &str,
        edit: Edit<'_>,
    ) -> Result<String, CallError> {
        let bytes = self.load(guest, path).await?;
        let Ok(old) = String::from_utf8(bytes) else {
            return Err(CallError::failed(
                "The file is not UTF-8. Use a command on it.",
            ));
        };
        let new = edit.apply(&old).map_err(CallError::failed)?;
        self.save(guest, call_id, path, &old, &new).await
    }

    async fn load(&self, guest: &Guest, path: &str) -> Result<Vec<u8>, CallError> {
        let bytes = download(guest, self.transfer(path), MAX_FILE).await?;
        if bytes.len() > MAX_FILE {
            return Err(CallError::Failed(format!(
                "The file is over {} MiB. Use a command on it.",
                MAX_FILE >> 20
            )));
        }
        Ok(bytes)
    }

    /// Writes `new` durably, and logs how it differs from `old`.
    async fn save(
        &mut self,
        guest: &Guest,
        call_id: &str,
        path: &str,
        old: &str,
        new: &str,
    ) -> Result<String, CallError> {
        self.progress_mut().begun = true;
        self.turn.commit().await?;

        guest.upload(self.transfer(path), new.as_bytes()).await?;
        guest.sync().await?;
        self.turn.emit(Event::ToolDiff {
            id: call_id.to_owned(),
            diffs: vec![diff::between(path, old, new, diff::MAX_PATCHES)],
        });
        Ok(format!("Wrote {} bytes.", new.len()))
    }

    async fn attach_picture(
        &mut self,
        path: &str,
        bytes: Vec<u8>,
    ) -> Result<FileContent, CallError> {
        if bytes.len() as u64 > MAX_PICTURE {
            return Err(CallError::failed(
                "The picture is over 3.7 MB. Make a smaller copy.",
            ));
        }
        let added = files::add(self.turn.context, &self.turn.chat.id, path, bytes).await;
        let file = added.map_err(|error| CallError::Failed(error.chain()))?;
        let file_id = file.id.clone();
        self.turn.emit(Event::AgentFile { file });
        Ok(FileContent::Picture { file_id })
    }
}

//! Chooses which of a chat's pictures are sent to the model.
//!
//! The steps hold only a picture's id. Each request loads its content from the chat's files.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_chat::image_type;
use dormouse_model::{Message, Part};
use tokio::io::AsyncReadExt;

use super::AgentLoop;

/// The most bytes in one picture. As base64 this is 5 MB, which every API takes.
pub const MAX_PICTURE: u64 = 3_700_000;
/// Only the latest pictures are sent, within this number and this many bytes of base64.
const MAX_PICTURES: usize = 20;
const MAX_PICTURES_BYTES: usize = 20 << 20;

impl AgentLoop<'_, '_> {
    /// The chat's steps, with the content of the latest pictures filled in.
    pub(super) async fn messages_with_pictures(&self) -> Vec<Message> {
        let mut messages = self.messages.clone();
        let mut pictures = Vec::new();
        for part in messages.iter_mut().flat_map(|message| &mut message.parts) {
            if let Part::Image { id, content } = part {
                pictures.push((id, content));
            }
        }

        let mut room = MAX_PICTURES_BYTES;
        for (id, content) in pictures.into_iter().rev().take(MAX_PICTURES) {
            let Some(bytes) = self.load_picture(id).await else {
                continue;
            };
            let encoded_size = bytes.len() * 4 / 3;
            if encoded_size < room {
                room -= encoded_size;
                *content = image_type(&bytes).map(|kind| (kind, BASE64_STANDARD.encode(&bytes)));
            }
        }
        messages
    }

    /// Returns `None` if the picture is gone or too large.
    async fn load_picture(&self, id: &str) -> Option<Vec<u8>> {
        let files = &self.turn.context.files;
        let file = files.open(&self.turn.chat.id, id).await.ok()?;
        let mut bytes = Vec::new();
        file.take(MAX_PICTURE + 1)
            .read_to_end(&mut bytes)
            .await
            .ok()?;
        if bytes.len() as u64 > MAX_PICTURE {
            return None;
        }
        Some(bytes)
    }

    /// Stops sending the pictures that have come since the model's last answer.
    ///
    /// A picture that the model refuses would otherwise fail every later turn too.
    pub(super) fn drop_new_pictures(&mut self) {
        let start = self.last_answer_index().unwrap_or_default();
        let recent = &mut self.messages[start..];
        for part in recent.iter_mut().flat_map(|message| &mut message.parts) {
            if let Part::Image { id, .. } = part
                && !id.is_empty()
            {
                id.clear();
                self.turn.replaces_steps = true;
            }
        }

        if self.turn.replaces_steps {
            self.turn.new_steps.clone_from(&self.messages);
            self.turn.notice(
                "the model is not sent those pictures again; it can read them from their files",
            );
        }
    }
}

//! What was last said or asked in a chat, for lists and push messages.

use dormouse_store::Transaction;
use serde::{Deserialize, Serialize};

use crate::{Chat, Chats, Ending, Error, clip};

pub const MAX_LATEST: usize = 300;
const MAX_TITLE: usize = 200;
const MAX_MADE_TITLE: usize = 80;

/// A stored format: add to it, and change nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latest {
    pub kind: LatestKind,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LatestKind {
    /// The owner's own message or answer.
    Sent,
    Stopped,
    Finished,
    Failed,
    NeedsYou,
    /// The agent has sent its owner words or a link. That says nothing of whether a turn is under way.
    Notified,
}

fn one_line(text: &str, limit: usize) -> String {
    let words = text[..text.floor_char_boundary(4 * limit)]
        .split(|letter: char| letter.is_whitespace() || letter.is_control());
    clip(
        &words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join(" "),
        limit,
    )
}

impl Latest {
    pub(crate) fn new(kind: LatestKind, text: &str) -> Self {
        Self {
            kind,
            text: one_line(text, MAX_LATEST),
        }
    }

    /// `said` is the start of the turn's last words.
    pub(crate) fn of_turn(ending: &Ending, said: &str) -> Self {
        match (&*ending.reason, ending.exit_code) {
            ("cancelled", _) => Self::new(LatestKind::Stopped, said),
            ("end_turn", None | Some(0)) => Self::new(LatestKind::Finished, said),
            ("end_turn", Some(code)) => {
                Self::new(LatestKind::Failed, &format!("exit status {code} {said}"))
            }
            (reason, _) => Self::new(
                LatestKind::Failed,
                ending.message.as_deref().unwrap_or(reason),
            ),
        }
    }

    pub fn of(chat: &Chat) -> Option<Self> {
        serde_json::from_str(chat.latest.as_deref()?).ok()
    }

    /// Call it just after adding the event that it tells of.
    pub(crate) async fn store(
        &self,
        tx: &mut Transaction,
        chat: &str,
    ) -> dormouse_store::Result<()> {
        if self.kind == LatestKind::Sent {
            tx.title_chat_if_untitled(chat, &clip(&self.text, MAX_MADE_TITLE))
                .await?;
        }
        tx.set_chat_latest(
            chat,
            self,
            !matches!(self.kind, LatestKind::Sent | LatestKind::Stopped),
        )
        .await
    }
}

impl Chats {
    pub async fn rename(&self, chat: &Chat, title: &str) -> Result<(), Error> {
        if title.trim().is_empty() || title.len() > MAX_TITLE {
            return Err(Error::Invalid(format!(
                "a title must have some text, and at most {MAX_TITLE} bytes"
            )));
        }
        self.store
            .set_chat_title(&chat.id, &one_line(title, MAX_TITLE))
            .await?;
        self.log.touch(&chat.id);
        Ok(())
    }

    pub async fn mark_read(&self, chat: &Chat, seq: i64) -> Result<(), Error> {
        Ok(self
            .store
            .mark_chat_read(&chat.id, seq)
            .await
            .map(|()| self.log.touch(&chat.id))?)
    }
}

//! The loop on the host, which is the harness `builtin`, against the scripted model.

mod model_requests;
mod recording;
mod sandbox_calls;
mod summaries;

use super::{agent, with_model};
use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::origin::Origin;
use crate::support::{Host, args};

/// A chat with one agent on the loop, named `helper`.
struct Helper {
    host: Host,
    model: Origin,
    chat: ChatIds,
}

impl Helper {
    fn start(options: &str) -> Self {
        let (host, model) = with_model("", "");
        let chat = agent(&host, "helper", &args(options)).ids();
        Self { host, model, chat }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Deletes the chat, which waits until the memory has recorded it.
    fn delete_chat(&self) {
        self.host.run(&["chats", "rm", &self.chat.id]).ok();
    }

    /// Sends up to `most` long messages, and returns the first turn that has a notice.
    fn fill_context(&self, most: usize) -> Turn {
        let chat = self.chat();
        let filler = "words ".repeat(1000);
        for _ in 0..most {
            let turn = chat.say(&filler);
            if !turn.notices().is_empty() {
                return turn;
            }
        }
        panic!("{most} long messages have not filled the context");
    }
}

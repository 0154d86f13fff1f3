//! The `notify` namespace: reaching the user in the middle of a turn.

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_tools::{
    Effect, FailureMessage, Input, Namespace, Output, Rate, Role, Tool, ToolCaller,
};
use serde_json::json;

use super::{HOUR, Toolbox, needing_chat, unknown_action};
use crate::files;

const NOTIFICATIONS_AN_HOUR: u32 = 30;

pub struct Notify {
    toolbox: Arc<Toolbox>,
    /// Counts notifications by chat.
    rate: Rate,
}

impl Namespace for Notify {
    fn name(&self) -> &'static str {
        "notify"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let send = Tool::new(
            "send",
            Effect::Write,
            "Put words or files in the chat now, and notify the user's phone. \
             Your turn's end does that anyway.",
        )
        .required("text", "string", "Markdown")
        .optional("file", "file[]", "A file of yours")
        .only_for(Role::Main);
        needing_chat(caller, [send])
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        _call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        match action {
            "send" => self.send(caller, input).await,
            _ => Err(unknown_action(action)),
        }
    }
}

impl Notify {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        let rate = Rate::new(NOTIFICATIONS_AN_HOUR, HOUR);
        Self { toolbox, rate }
    }

    async fn send(&self, caller: &ToolCaller, input: &Input) -> Result<Output, FailureMessage> {
        let context = &self.toolbox.context;
        let chat = self.toolbox.chat(caller).await?;
        if !self.rate.admits(&chat.id) {
            let reason =
                format!("a chat may notify its user {NOTIFICATIONS_AN_HOUR} times an hour");
            return Err(reason.into());
        }

        let mut stored = Vec::new();
        for file in input.files("file") {
            stored.push(files::add(context, &chat.id, &file.name, file.content).await?);
        }
        let text = input.text("text");
        context.log.notify(&chat.id, text, stored).await?;
        Ok(Output::new("Sent.", json!({})))
    }
}

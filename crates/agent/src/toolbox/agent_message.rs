//! The `agent_message` namespace: starting task agents, and messages among one chat's agents.

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_chat::{Chat, Latest, PARENT, root_of};
use dormouse_tools::{
    Effect, FailureMessage, Input, Namespace, Output, Rate, Role, Tool, ToolCaller,
};
use serde::Serialize;
use serde_json::json;

use super::{HOUR, Toolbox, needing_chat, unknown_action};
use crate::context::Context;
use crate::error::Error;
use crate::task_messages::{self, AgentMessage};
use crate::{chats, tasks};

/// The limit for a main agent and its task agents together, which could otherwise keep each other
/// going for ever.
const MESSAGES_AN_HOUR: u32 = 200;

pub struct AgentMessages {
    toolbox: Arc<Toolbox>,
    /// Counts messages by the chat of the main agent.
    rate: Rate,
}

impl Namespace for AgentMessages {
    fn name(&self) -> &'static str {
        "agent_message"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let list = Tool::new(
            "list",
            Effect::Read,
            "List the main agent and its task agents, and how they stand.",
        );
        let report = sending_tool(
            "report",
            "Tell the agent that started you something now. \
             The last words of your turn go to it anyway.",
        )
        .required("text", "string", "The message")
        .only_for(Role::Task);
        let send = sending_tool(
            "send",
            "Send another agent a message, which starts a turn of its.",
        )
        .required("to", "string", "Its name, `parent` or `main`")
        .required("text", "string", "The message")
        .using_agents_grants();
        let start = sending_tool(
            "start",
            "Start a task agent in a new sandbox. \
             Its report comes to you as a message, so end your turn and do not wait.",
        )
        .required("name", "string", "Letters, digits and `-`")
        .required(
            "task",
            "string",
            "The job, with all that it must know: it sees none of your chat or your files",
        )
        .using_agents_grants();
        let stop = Tool::new(
            "stop",
            Effect::Write,
            "Delete a task agent that you have started, with its sandbox and its own task agents.",
        )
        .required("name", "string", "Its name");
        needing_chat(caller, [list, report, send, start, stop])
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let chat = self.toolbox.chat(caller).await?;
        match action {
            "list" => self.list(&chat).await,
            "report" => self.send(&chat, PARENT, call, input).await,
            "send" => self.send(&chat, input.text("to"), call, input).await,
            "start" => self.start(&chat, call, input).await,
            "stop" => self.stop(&chat, input.text("name")).await,
            _ => Err(unknown_action(action)),
        }
    }
}

/// Describes an action that sends a message, which may carry files.
fn sending_tool(action: &str, description: &str) -> Tool {
    let tool = Tool::new(action, Effect::Write, description);
    tool.optional("file", "file[]", "A file of yours, to go with it")
}

impl AgentMessages {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        let rate = Rate::new(MESSAGES_AN_HOUR, HOUR);
        Self { toolbox, rate }
    }

    async fn list(&self, chat: &Chat) -> Result<Output, FailureMessage> {
        let context = &self.toolbox.context;
        let tree = context.chats.tree(chat).await?;
        let mut agents = Vec::new();
        for member in &tree {
            let state = state_of(context, member).await?;
            let parent = tree
                .iter()
                .find(|other| member.spec.parent() == Some(&other.id));
            agents.push(json!({
                "is_you": member.id == chat.id,
                "latest": latest_of_task_agent(member),
                "name": member.spec.name(),
                "parent": parent.map(|parent| parent.spec.name()),
                "state": state,
            }));
        }
        Ok(Output::list(agents, ""))
    }

    async fn send(
        &self,
        from: &Chat,
        recipient: &str,
        call: &CallId,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let context = &self.toolbox.context;
        self.count_message(from)?;
        let to = context.chats.relative(from, recipient).await?;
        let message = message(call, input.text("text"), input);
        task_messages::send(context, from, &to, message).await?;
        Ok(receipt("Sent.", &to))
    }

    async fn start(
        &self,
        parent: &Chat,
        call: &CallId,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let context = &self.toolbox.context;
        self.count_message(parent)?;
        let task_agent = tasks::start(context, parent, input.text("name")).await?;

        let task = message(call, input.text("task"), input);
        if let Err(error) = task_messages::send(context, parent, &task_agent, task).await {
            // An agent that never got its task would only take up its name and a place.
            chats::delete(context, &task_agent).await?;
            return Err(error.into());
        }
        Ok(receipt(
            "Started. Its report will come as a message.",
            &task_agent,
        ))
    }

    async fn stop(&self, chat: &Chat, name: &str) -> Result<Output, FailureMessage> {
        tasks::stop(&self.toolbox.context, chat, name).await?;
        Ok(Output::new("Stopped.", json!({"name": name})))
    }

    /// Counts a message from `chat`, and fails if its tree of agents has sent too many.
    fn count_message(&self, chat: &Chat) -> Result<(), FailureMessage> {
        if self.rate.admits(root_of(chat)) {
            return Ok(());
        }
        let reason = format!(
            "agents of one chat may send each other {MESSAGES_AN_HOUR} messages an hour; \
             tell the user how things stand"
        );
        Err(reason.into())
    }
}

/// What an agent is doing.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum AgentState {
    /// The agent waits for a person to answer an approval.
    Asking,
    /// The agent has no message to work on.
    #[serde(rename = "holding")]
    Idle,
    Working,
}

async fn state_of(context: &Context, chat: &Chat) -> Result<AgentState, Error> {
    let messages = context.queue.waiting(&chat.id).await?;
    let approvals = context.approvals.all_open(&chat.id).await?;
    // A question that has a rule is about the network, and holds up no turn.
    if approvals.iter().any(|open| open.question.rule.is_none()) {
        return Ok(AgentState::Asking);
    }
    if messages.is_empty() {
        return Ok(AgentState::Idle);
    }
    Ok(AgentState::Working)
}

/// The start of a task agent's latest words. The main agent's are not shown.
fn latest_of_task_agent(chat: &Chat) -> Option<String> {
    match Latest::of(chat) {
        Some(latest) if chat.spec.task.is_some() => Some(latest.text),
        _ => None,
    }
}

/// The message that a call sends, with the files in its input.
fn message<'a>(call: &CallId, text: &'a str, input: &Input) -> AgentMessage<'a> {
    let files = input.files("file").into_iter();
    AgentMessage {
        key: format!("call {call} sent"),
        text,
        files: files.map(|file| (file.name, file.content)).collect(),
    }
}

fn receipt(text: &str, recipient: &Chat) -> Output {
    let value = json!({"chat": recipient.id, "name": recipient.spec.name()});
    Output::new(text, value)
}

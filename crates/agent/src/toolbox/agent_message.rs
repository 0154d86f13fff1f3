//! The namespaces that act on the caller's own chat: `agent_message`, `notify` and `schedule`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_chat::{Latest, Schedule};
use dormouse_tools::{Caller, Effect, Failure, Input, Namespace, Output, Rate, Role, Tool};
use serde_json::json;

use super::Toolbox;

const HOUR: Duration = Duration::from_secs(3600);
/// Among one main agent and its task agents, which could else keep each other going for ever.
const MESSAGES_AN_HOUR: u32 = 200;
const NOTIFICATIONS_AN_HOUR: u32 = 30;

fn in_chat<const N: usize>(caller: &Caller, tools: [Tool; N]) -> Vec<Tool> {
    tools
        .map(|tool| {
            tool.lacking(
                caller
                    .chat
                    .is_none()
                    .then_some("it is for an agent in a chat"),
            )
        })
        .into()
}

pub struct AgentMessage(Arc<Toolbox>, Rate);

impl AgentMessage {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        Self(toolbox, Rate::new(MESSAGES_AN_HOUR, HOUR))
    }
}

#[async_trait]
impl Namespace for AgentMessage {
    fn name(&self) -> &'static str {
        "agent_message"
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        let with_files = |tool: Tool| tool.may("file", "file[]", "A file of yours, to go with it");
        in_chat(caller, [
            Tool::new("list", Effect::Read, "List the main agent and its task agents, and how they stand."),
            with_files(Tool::new("report", Effect::Write, "Tell the agent that started you something now. The last words of your turn go to it anyway."))
                .needs("text", "string", "The message")
                .only_for(Role::Task),
            with_files(Tool::new("send", Effect::Write, "Send another agent a message, which starts a turn of its."))
                .needs("to", "string", "Its name, `parent` or `main`")
                .needs("text", "string", "The message")
                .using_agents_grants(),
            with_files(Tool::new("start", Effect::Write, "Start a task agent in a new sandbox. Its report comes to you as a message, so end your turn and do not wait."))
                .needs("name", "string", "Letters, digits and `-`")
                .needs("task", "string", "The job, with all that it must know: it sees none of your chat or your files")
                .using_agents_grants(),
            Tool::new("stop", Effect::Write, "Delete a task agent that you have started, with its sandbox and its own task agents.").needs("name", "string", "Its name"),
        ])
    }

    async fn call(
        &self,
        caller: &Caller,
        id: &str,
        action: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let (chats, chat, name) = (
            &self.0.context,
            self.0.chat(caller).await?,
            input.text("name"),
        );
        let to = match action {
            "stop" => {
                return Ok(crate::tasks::stop(chats, &chat, name)
                    .await
                    .map(|()| Output::new("Stopped.", json!({"name": name})))?);
            }
            "list" => {
                let (tree, mut all) = (chats.chats.tree(&chat).await?, Vec::new());
                for one in &tree {
                    let state = match (
                        chats.queue.waiting(&one.id).await?.len(),
                        chats.approvals.all_open(&one.id).await?,
                    ) {
                        (_, open) if open.iter().any(|open| open.question.rule.is_none()) => {
                            "asking"
                        }
                        (0, _) => "holding",
                        _ => "working",
                    };
                    let parent = tree
                        .iter()
                        .find(|other| one.spec.parent() == Some(&other.id))
                        .map(|parent| parent.spec.name());
                    let said = Latest::of(one)
                        .filter(|_| one.spec.task.is_some())
                        .map(|latest| latest.text);
                    all.push(json!({"name": one.spec.name(), "parent": parent, "state": state, "is_you": one.id == chat.id, "latest": said}));
                }
                return Ok(Output::list(all, ""));
            }
            _ if !self.1.admits(dormouse_chat::root_of(&chat)) => {
                return Err(format!("agents of one chat may send each other {MESSAGES_AN_HOUR} messages an hour; tell the user how things stand").into());
            }
            "start" => crate::tasks::start(chats, &chat, name).await?,
            _ => {
                chats
                    .chats
                    .relative(&chat, input.maybe("to").unwrap_or("parent"))
                    .await?
            }
        };
        let (text, files) = (
            input.maybe("task").unwrap_or(input.text("text")),
            input
                .files("file")
                .into_iter()
                .map(|file| (file.name, file.content)),
        );
        let sent = crate::task_messages::send(
            chats,
            &chat,
            &to,
            crate::task_messages::AgentMessage {
                key: format!("call {id} sent"),
                text,
                files: files.collect(),
            },
        )
        .await;
        if sent.is_err() && action == "start" {
            crate::chats::delete(chats, &to).await?;
        }
        let said = if action == "start" {
            "Started. Its report will come as a message."
        } else {
            "Sent."
        };
        Ok(sent.map(|()| Output::new(said, json!({"name": to.spec.name(), "chat": to.id})))?)
    }
}

pub struct Notify(Arc<Toolbox>, Rate);

impl Notify {
    pub fn new(toolbox: Arc<Toolbox>) -> Self {
        Self(toolbox, Rate::new(NOTIFICATIONS_AN_HOUR, HOUR))
    }
}

#[async_trait]
impl Namespace for Notify {
    fn name(&self) -> &'static str {
        "notify"
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        let send = Tool::new(
            "send",
            Effect::Write,
            "Put words or files in the chat now, and notify the user's phone. Your turn's end does that anyway.",
        );
        in_chat(
            caller,
            [send
                .needs("text", "string", "Markdown")
                .may("file", "file[]", "A file of yours")
                .only_for(Role::Main)],
        )
    }

    async fn call(
        &self,
        caller: &Caller,
        _: &str,
        _: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let (chat, mut files) = (self.0.chat(caller).await?, Vec::new());
        if !self.1.admits(&chat.id) {
            return Err(format!(
                "a chat may notify its user {NOTIFICATIONS_AN_HOUR} times an hour"
            )
            .into());
        }
        for file in input.files("file") {
            files.push(
                crate::files::add(&self.0.context, &chat.id, &file.name, file.content).await?,
            );
        }
        self.0
            .context
            .log
            .notify(&chat.id, input.text("text"), files)
            .await?;
        Ok(Output::new("Sent.", json!({})))
    }
}

pub struct Schedules(pub Arc<Toolbox>);

#[async_trait]
impl Namespace for Schedules {
    fn name(&self) -> &'static str {
        "schedule"
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        let tools = [
            Tool::new(
                "add",
                Effect::Write,
                "Have a message sent to you at set times, which wakes you.",
            )
            .needs("cron", "string", "Five fields, such as `0 9 * * MON-FRI`")
            .needs("text", "string", "What you are to do then")
            .may(
                "once",
                "boolean",
                "Only at the first of those times, as for a reminder",
            )
            .may(
                "time_zone",
                "string",
                "Such as Europe/Paris. The default is the user's",
            ),
            Tool::new("list", Effect::Read, "List this chat's schedules."),
            Tool::new(
                "remove",
                Effect::Delete,
                "Remove one of this chat's schedules.",
            )
            .needs("id", "string", "As `list` prints it"),
        ];
        in_chat(caller, tools.map(|tool| tool.only_for(Role::Main)))
    }

    async fn call(
        &self,
        caller: &Caller,
        _: &str,
        action: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let (chats, chat) = (&self.0.context, self.0.chat(caller).await?);
        let describe = |row: dormouse_store::Trigger<Schedule>| {
            let (once, mut described) =
                (row.spec.once, json!(dormouse_chat::describe_schedule(row)));
            described["once"] = once.into();
            described
        };
        if action == "add" {
            let zone = chats.memory.zone(&chat);
            let zone = input
                .maybe("time_zone")
                .or(zone.iana_name())
                .unwrap_or("UTC");
            return Ok(Output::json(describe(
                crate::triggers::add_schedule(
                    chats,
                    &chat,
                    Schedule::new(
                        input.text("cron"),
                        zone,
                        input.text("text").into(),
                        input.flag("once"),
                    ),
                )
                .await?,
            )));
        }
        let mut own = chats
            .triggers
            .list::<Schedule>(&chat.owner)
            .await?
            .into_iter()
            .filter(|row| row.chat == chat.id);
        let Some(id) = input.maybe("id") else {
            return Ok(Output::list(
                own.map(describe).collect(),
                "There is no schedule.",
            ));
        };
        chats
            .triggers
            .remove::<Schedule>(
                &chat.owner,
                &own.find(|row| row.id == id)
                    .ok_or("this chat has no such schedule")?
                    .id,
            )
            .await?;
        Ok(Output::new("Removed.", json!({"id": id})))
    }
}

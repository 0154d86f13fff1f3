//! The `schedule` namespace: messages that the caller's own chat gets at set times.

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_chat::{Chat, Schedule, describe_schedule};
use dormouse_store::Trigger;
use dormouse_tools::{Effect, FailureMessage, Input, Namespace, Output, Role, Tool, ToolCaller};
use serde_json::{Value, json};

use super::{Toolbox, needing_chat, unknown_action};
use crate::context::Context;
use crate::triggers;

pub struct Schedules(pub Arc<Toolbox>);

impl Namespace for Schedules {
    fn name(&self) -> &'static str {
        "schedule"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let add = Tool::new(
            "add",
            Effect::Write,
            "Have a message sent to you at set times, which wakes you.",
        )
        .required("cron", "string", "Five fields, such as `0 9 * * MON-FRI`")
        .required("text", "string", "What you are to do then")
        .optional(
            "once",
            "boolean",
            "Only at the first of those times, as for a reminder",
        )
        .optional(
            "time_zone",
            "string",
            "Such as Europe/Paris. The default is the user's",
        );
        let list = Tool::new("list", Effect::Read, "List this chat's schedules.");
        let remove = Tool::new(
            "remove",
            Effect::Delete,
            "Remove one of this chat's schedules.",
        )
        .required("id", "string", "As `list` prints it");

        let tools = [add, list, remove].map(|tool| tool.only_for(Role::Main));
        needing_chat(caller, tools)
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        _call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let context = &self.0.context;
        let chat = self.0.chat(caller).await?;
        match action {
            "add" => add(context, &chat, input).await,
            "list" => list(context, &chat).await,
            "remove" => remove(context, &chat, input.text("id")).await,
            _ => Err(unknown_action(action)),
        }
    }
}

async fn add(context: &Context, chat: &Chat, input: &Input) -> Result<Output, FailureMessage> {
    let users_zone = context.memory.zone(chat);
    let default_zone = users_zone.iana_name().unwrap_or("UTC");
    let schedule = Schedule::new(
        input.text("cron"),
        input.maybe("time_zone").unwrap_or(default_zone),
        input.text("text").into(),
        input.flag("once"),
    );
    let added = triggers::add_schedule(context, chat, schedule).await?;
    Ok(Output::json(describe(added)))
}

async fn list(context: &Context, chat: &Chat) -> Result<Output, FailureMessage> {
    let schedules = schedules_of(context, chat).await?;
    let described = schedules.into_iter().map(describe).collect();
    Ok(Output::list(described, "There is no schedule."))
}

async fn remove(context: &Context, chat: &Chat, id: &str) -> Result<Output, FailureMessage> {
    let schedules = schedules_of(context, chat).await?;
    let Some(schedule) = schedules.iter().find(|schedule| schedule.id == id) else {
        return Err("this chat has no such schedule".into());
    };
    context
        .triggers
        .remove::<Schedule>(&chat.owner, &schedule.id)
        .await?;
    Ok(Output::new("Removed.", json!({"id": id})))
}

async fn schedules_of(
    context: &Context,
    chat: &Chat,
) -> Result<Vec<Trigger<Schedule>>, FailureMessage> {
    let mut schedules = context.triggers.list::<Schedule>(&chat.owner).await?;
    schedules.retain(|schedule| schedule.chat == chat.id);
    Ok(schedules)
}

/// A schedule as the API shows it, and whether it fires only once.
fn describe(schedule: Trigger<Schedule>) -> Value {
    let once = schedule.spec.once;
    let mut described = json!(describe_schedule(schedule));
    described["once"] = once.into();
    described
}

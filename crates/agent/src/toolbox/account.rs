//! The `account` namespace: who the caller works for, and that user's quota.
//!
//! This is the example to copy. A namespace describes its actions in `tools`, and its `call` hands
//! each action to a function of its own. For actions that take arguments, see `schedule.rs`.

use std::sync::Arc;

use dormouse_base::CallId;
use dormouse_tools::{Effect, FailureMessage, Input, Namespace, Output, Role, Tool, ToolCaller};
use serde_json::json;

use super::{Toolbox, unknown_action};

pub struct Account(pub Arc<Toolbox>);

impl Namespace for Account {
    /// The first word of the command, as in `tools account show`.
    fn name(&self) -> &'static str {
        "account"
    }

    /// Help and argument parsing follow from these descriptions. An action's effect decides whether
    /// the owner is asked first by default.
    fn tools(&self, _caller: &ToolCaller) -> Vec<Tool> {
        let show = Tool::new(
            "show",
            Effect::Read,
            "Show who you work for, and your role.",
        );
        let mut usage = Tool::new(
            "usage",
            Effect::Read,
            "Show the owner's limits on sandboxes, and how much of them is used.",
        );
        // End users, and sandboxes that have no chat, get such a tool only by a rule.
        usage.uses_owner_accounts = true;
        vec![show, usage]
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        _call: &CallId,
        action: &str,
        _input: &Input,
    ) -> Result<Output, FailureMessage> {
        let toolbox = &self.0;
        match action {
            "show" => show(toolbox, caller).await,
            "usage" => usage(toolbox, caller).await,
            _ => Err(unknown_action(action)),
        }
    }
}

async fn show(toolbox: &Toolbox, caller: &ToolCaller) -> Result<Output, FailureMessage> {
    let user = user_name(toolbox, caller).await?;
    Ok(Output::json(json!({
        "agent": caller.agent,
        "chat": caller.chat,
        "has_memory": caller.memory.is_some(),
        "role": caller.role,
        "sandbox": caller.sandbox,
        "user": user,
    })))
}

/// The name of the person that the caller works for.
///
/// A sandbox that has no chat is not told the owner's name.
async fn user_name(
    toolbox: &Toolbox,
    caller: &ToolCaller,
) -> Result<Option<String>, FailureMessage> {
    if let Some(end_user) = &caller.end_user {
        return Ok(Some(end_user.to_string()));
    }
    if caller.role == Role::Sandbox {
        return Ok(None);
    }
    // `?` turns any error into a `FailureMessage`, whose text the caller reads.
    let owner = toolbox.context.store.user(&caller.owner).await?;
    Ok(Some(owner.name))
}

async fn usage(toolbox: &Toolbox, caller: &ToolCaller) -> Result<Output, FailureMessage> {
    let (limit, used) = toolbox.context.sandboxes.quota(&caller.owner).await?;
    Ok(Output::json(json!({
        "limit": limit,
        "used": {
            "awake": used.awake,
            "disk_mib": used.disk_mib,
            "ram_mib": used.ram_mib,
        },
    })))
}

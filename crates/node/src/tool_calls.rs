//! Calls of tools from the owner's side: the owner as a caller, and a call as the owner sees it.

use dormouse_api::tools::{CallerRole, ToolCall};
use dormouse_api::units::timestamp;
use dormouse_base::UserId;
use dormouse_tools::{Call, Role, ToolCaller};

/// A user who calls tools directly, from no sandbox and no chat.
pub fn owner_as_caller(owner: UserId) -> ToolCaller {
    ToolCaller {
        owner,
        end_user: None,
        role: Role::Owner,
        sandbox: None,
        chat: None,
        agent: None,
        memory: None,
    }
}

/// Describes a call, for the API and for an end user's export.
pub fn describe(call: Call) -> ToolCall {
    let record = call.spec;
    let caller = record.caller;
    let role = match caller.role {
        Role::Main => CallerRole::Main,
        Role::Task => CallerRole::Task,
        Role::Sandbox => CallerRole::Sandbox,
        Role::Owner => CallerRole::Owner,
    };
    ToolCall {
        id: call.id.into(),
        path: record.path,
        arguments: record.input.arguments,
        status: call.status,
        error: record.error,
        role,
        agent: caller.agent,
        chat: caller.chat.map(String::from),
        sandbox: caller.sandbox.map(String::from),
        end_user: caller.end_user.map(String::from),
        approval: record.approval.map(String::from),
        created_at: timestamp(call.created_at),
        ended_at: call.ended_at.map(timestamp),
    }
}

//! A call as it is stored, and the part of it that the audit log keeps. No I/O.

use std::collections::BTreeMap;
use std::fmt::Display;

use dormouse_base::{ApprovalId, CallId, clip, now};
use dormouse_store::CallRow;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::connections::Target;
use crate::permission::ToolWithPermission;
use crate::tool::{Input, Output, ToolCaller};

/// The most bytes that the audit log keeps of arguments that nobody was asked to approve.
const MAX_AUDITED_ARGUMENTS: usize = 4 * 1024;
/// A larger output is not stored at all.
const MAX_AUDITED_OUTPUT: usize = 16 * 1024;
const MAX_ERROR: usize = 8 * 1024;

/// A call of a tool.
pub type Call = CallRow<Record>;

/// The part of a call that is stored as JSON. Add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub caller: ToolCaller,
    /// The tool, as `NAMESPACE.ACTION`.
    pub path: String,
    /// The identity of the connection that the call was admitted for, unless its tool is built in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection: Option<String>,
    pub input: Input,
    /// The question that must be answered before the call is made, if there is one.
    pub approval: Option<ApprovalId>,
    pub output: Option<Output>,
    pub error: Option<String>,
    /// Roughly how many bytes of RAM the call takes once it has ended.
    #[serde(skip)]
    pub(crate) size: usize,
}

impl Record {
    pub(crate) fn namespace(&self) -> &str {
        match self.path.split_once('.') {
            Some((namespace, _action)) => namespace,
            None => &self.path,
        }
    }
}

/// Where a call stands. Every status but `Asking` and `Running` is final.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The call waits for the user's approval.
    Asking,
    Running,
    Done,
    /// The call was not carried out, or its tool has reported an error.
    Failed,
    /// The call may or may not have been carried out.
    Unknown,
    /// The arguments do not fit the tool's schema.
    Invalid,
    /// The rules forbid the call.
    Denied,
    /// The user has refused the call, or has not answered.
    Rejected,
}

impl Status {
    pub fn of(call: &Call) -> Self {
        serde_json::from_value(Value::String(call.status.clone())).unwrap_or(Self::Unknown)
    }

    fn is_final(self) -> bool {
        !matches!(self, Self::Asking | Self::Running)
    }
}

/// Ends a call without an output.
pub struct CallError {
    pub status: Status,
    pub reason: String,
}

impl CallError {
    pub fn new(status: Status, reason: impl Into<String>) -> Self {
        Self {
            status,
            reason: reason.into(),
        }
    }

    pub fn failed(reason: impl Display) -> Self {
        Self::new(Status::Failed, reason.to_string())
    }

    pub fn not_recorded(cause: impl Display) -> Self {
        Self::failed(format!(
            "it was not made, since it cannot be recorded: {cause}"
        ))
    }
}

/// A call that has no status yet.
pub fn new_call(id: CallId, caller: &ToolCaller, tool: &ToolWithPermission, input: Input) -> Call {
    let spec = Record {
        caller: caller.clone(),
        path: tool.path(),
        connection: tool.tool.connection.clone(),
        input,
        approval: None,
        output: None,
        error: None,
        size: 0,
    };
    Call {
        id,
        owner: caller.owner.clone(),
        end_user: caller.end_user.clone(),
        sandbox: caller.stored_sandbox(),
        status: String::new(),
        spec,
        created_at: now(),
        ended_at: None,
        is_settled: false,
    }
}

pub fn set_status(call: &mut Call, status: Status) {
    call.status = json!(status).as_str().unwrap_or_default().to_owned();
    call.spec.error = None;
    call.ended_at = status.is_final().then(now);
}

pub fn set_error(call: &mut Call, error: CallError) {
    set_status(call, error.status);
    call.spec.error = Some(clip(&error.reason, MAX_ERROR));
}

/// The connection that a call was admitted for, unless its tool is built in.
pub fn target_of(call: &Call) -> Option<Target<'_>> {
    let identity = call.spec.connection.as_deref()?;
    Some(Target {
        owner: &call.owner,
        name: call.spec.namespace(),
        identity,
    })
}

/// A copy of a call without its files and output. Long arguments are cut short, unless someone was
/// asked to approve them.
pub fn for_audit(call: &Call) -> Call {
    let record = &call.spec;
    let was_asked = record.approval.is_some();
    let arguments_text = record.input.arguments.to_string();
    let arguments = if was_asked || arguments_text.len() <= MAX_AUDITED_ARGUMENTS {
        record.input.arguments.clone()
    } else {
        Value::String(clip(&arguments_text, MAX_AUDITED_ARGUMENTS))
    };
    let size = if was_asked {
        arguments_text.len()
    } else {
        MAX_AUDITED_ARGUMENTS
    };

    let spec = Record {
        caller: record.caller.clone(),
        path: record.path.clone(),
        connection: record.connection.clone(),
        input: Input {
            arguments,
            files: BTreeMap::new(),
        },
        approval: record.approval.clone(),
        output: None,
        error: record.error.clone(),
        size,
    };
    Call {
        id: call.id.clone(),
        owner: call.owner.clone(),
        end_user: call.end_user.clone(),
        sandbox: call.sandbox.clone(),
        status: call.status.clone(),
        spec,
        created_at: call.created_at,
        ended_at: call.ended_at,
        is_settled: call.is_settled,
    }
}

/// The copy that [`for_audit`] makes, with the call's output if that is small.
pub fn for_audit_with_output(call: &Call) -> Call {
    let mut audited = for_audit(call);
    if let Some(output) = &call.spec.output
        && output.size() <= MAX_AUDITED_OUTPUT
    {
        audited.spec.output = Some(output.clone());
    }
    audited
}

//! A call as it is stored, and as it is put to a person. Pure.

use dormouse_api::approval::{Choice, Question};
use dormouse_base::{ApprovalId, now};
use dormouse_store::CallRow;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Caller, Input, Output, clip};

/// Of arguments that nobody was asked about, and of a result, in the audit log.
const MAX_AUDITED: usize = 4096;
pub const ALWAYS: &str = "always";
pub const ONCE: &str = "once";

pub type Call = CallRow<Record>;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub caller: Caller,
    pub path: String,
    /// The identity of the connection that the call was admitted for, unless its tool is built in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection: Option<String>,
    pub input: Input,
    pub approval: Option<ApprovalId>,
    pub output: Option<Output>,
    pub error: Option<String>,
    /// Roughly, in bytes of RAM.
    #[serde(skip)]
    pub(crate) size: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Asking,
    Running,
    Done,
    Failed,
    Unknown,
    Invalid,
    Denied,
    Rejected,
}

impl Record {
    pub(crate) fn namespace(&self) -> &str {
        self.path
            .split_once('.')
            .map_or(self.path.as_str(), |(namespace, _action)| namespace)
    }
}

impl Status {
    pub fn of(call: &Call) -> Self {
        serde_json::from_value(call.status.clone().into()).unwrap_or(Self::Unknown)
    }

    pub(crate) fn set(self, call: &mut Call, error: Option<String>) {
        call.status = serde_json::json!(self).as_str().unwrap_or_default().into();
        call.spec.error = error.map(|error| clip(&error, 2 * MAX_AUDITED));
        call.ended_at = (!matches!(self, Self::Asking | Self::Running)).then(now);
    }
}

/// Every line of a value is marked, so that none can pass for another argument.
pub fn question(call: &Call) -> Question {
    let Record {
        caller,
        path,
        input,
        ..
    } = &call.spec;
    let argument = |(name, value): (&String, &Value)| {
        let (name, text) = (
            name.escape_debug(),
            match value {
                Value::String(text) => text.clone(),
                Value::Array(all) if all.iter().all(Value::is_string) => value.to_string(),
                _ => format!("{value:#}"),
            },
        );
        match text.contains(['\n', '\r']) {
            true => {
                format!(
                    "{name}:\n{}",
                    text.split(['\n', '\r'])
                        .map(|line| format!("  | {line}\n"))
                        .collect::<String>()
                )
            }
            false => format!("{name}: {text}\n"),
        }
    };
    let file = |(path, data): (&String, &String)| {
        format!(
            "(the file {path:?} has {} bytes)\n",
            data.trim_end_matches('=').len() * 3 / 4
        )
    };
    let detail: String = input
        .arguments
        .as_object()
        .into_iter()
        .flatten()
        .map(argument)
        .chain(input.files.iter().map(file))
        .collect();
    let options = [
        (ONCE, "Allow once", "allow_once"),
        (ALWAYS, "Always allow", "allow_always"),
        ("no", "Reject", "reject_once"),
    ];
    // An end user's answer must not change the builder's agent.
    let options = options
        .into_iter()
        .filter(|(id, ..)| *id != ALWAYS || caller.end_user.is_none());
    Question {
        title: format!("Let the agent call {}?", path.replacen('.', " ", 1)),
        detail: Some(detail.trim_end().to_owned()).filter(|detail| !detail.is_empty()),
        options: options
            .map(|(id, name, kind)| Choice {
                id: id.into(),
                name: name.into(),
                kind: kind.into(),
            })
            .collect(),
        rule: None,
        image: None,
    }
}

/// What of an ended call is stored. What a tool has only read is not.
pub fn audited(call: &Call, keeps_output: bool) -> Call {
    let Record {
        caller,
        path,
        connection,
        input,
        approval,
        output,
        error,
        ..
    } = &call.spec;
    let text = input.arguments.to_string();
    let arguments = if approval.is_none() && text.len() > MAX_AUDITED {
        clip(&text, MAX_AUDITED).into()
    } else {
        input.arguments.clone()
    };
    let spec = Record {
        caller: caller.clone(),
        path: path.clone(),
        connection: connection.clone(),
        input: Input {
            arguments,
            files: Default::default(),
        },
        approval: approval.clone(),
        output: output
            .as_ref()
            .filter(|output| keeps_output && output.size() <= 4 * MAX_AUDITED)
            .cloned(),
        error: error.clone(),
        size: if approval.is_some() {
            text.len()
        } else {
            MAX_AUDITED
        },
    };
    let Call {
        id,
        owner,
        end_user,
        sandbox,
        status,
        created_at,
        ended_at,
        ..
    } = call;
    let (id, owner, end_user, sandbox, status) = (
        id.clone(),
        owner.clone(),
        end_user.clone(),
        sandbox.clone(),
        status.clone(),
    );
    Call {
        id,
        owner,
        end_user,
        sandbox,
        status,
        spec,
        created_at: *created_at,
        ended_at: *ended_at,
        is_settled: call.is_settled,
    }
}

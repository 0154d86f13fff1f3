//! The model's four tools: their definitions, their arguments, and which calls need approval.
//!
//! Invariant: no I/O.

use std::fmt::Display;

use dormouse_base::clip;
use dormouse_model::{BadArguments, Call, Tool};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::diff;

const MAX_TOOL_NAME: usize = 80;

/// A call whose arguments have been checked.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    Run {
        command: String,
        timeout_seconds: Option<u64>,
    },
    Read {
        path: String,
        first_line: Option<usize>,
        lines: Option<usize>,
    },
    Write {
        path: String,
        content: String,
    },
    Edit {
        path: String,
        old: String,
        new: String,
        #[serde(default)]
        all: bool,
    },
}

/// Why a call is not an [`Action`]. The text is for the model.
#[derive(Debug, thiserror::Error)]
pub enum InvalidCall {
    #[error(
        "There is no tool `{0}`. There are run, read, write and edit; all else is the command \
         `tools`."
    )]
    UnknownTool(String),
    #[error(
        "The arguments are malformed, so nothing was done: {reason}. If they were cut off, send \
         less at once. They must be JSON that fits {schema}"
    )]
    Malformed { reason: String, schema: String },
}

impl InvalidCall {
    fn malformed(tool: &Tool, reason: impl Display) -> Self {
        Self::Malformed {
            reason: reason.to_string(),
            schema: tool.schema.to_string(),
        }
    }
}

pub fn definitions() -> Vec<Tool> {
    let path = string_property("Absolute, or from the working folder");
    let run = define(
        "run",
        "Run a bash command on your computer, and get its output. Each starts afresh in the \
         working folder.",
        &["command"],
        json!({
            "command": string_property("It has no stdin"),
            "timeout_seconds": {"type": "integer", "description": "600 unless you say"},
        }),
    );
    let read = define(
        "read",
        "Read a text file, or look at a picture.",
        &["path"],
        json!({
            "path": path,
            "first_line": {"type": "integer", "description": "From 1"},
            "lines": {"type": "integer"},
        }),
    );
    let write = define(
        "write",
        "Make or replace a file, and the folders above it.",
        &["path", "content"],
        json!({"path": path, "content": string_property("All of it")}),
    );
    let edit = define(
        "edit",
        "Replace a piece of a text file.",
        &["path", "old", "new"],
        json!({
            "path": path,
            "old": string_property("Exactly as it stands, and only once unless `all` is set"),
            "new": string_property("What takes its place"),
            "all": {"type": "boolean"},
        }),
    );
    vec![run, read, write, edit]
}

fn define(
    name: &'static str,
    description: &'static str,
    required: &[&str],
    properties: Value,
) -> Tool {
    let mut schema = json!({"type": "object", "properties": properties, "required": required});
    schema.sort_all_objects();
    Tool {
        name,
        description,
        schema,
    }
}

fn string_property(description: &str) -> Value {
    json!({"type": "string", "description": description})
}

/// A call's arguments, with sorted keys, so that events and errors do not depend on their order.
pub fn arguments(call: &Call) -> Result<Value, BadArguments> {
    let mut arguments = call.input()?;
    arguments.sort_all_objects();
    Ok(arguments)
}

impl Action {
    pub fn parse(call: &Call) -> Result<Self, InvalidCall> {
        let Some(tool) = definitions()
            .into_iter()
            .find(|tool| tool.name == call.name)
        else {
            return Err(InvalidCall::UnknownTool(clip(&call.name, MAX_TOOL_NAME)));
        };
        let input = arguments(call).map_err(|error| InvalidCall::malformed(&tool, error))?;
        let tagged = json!({tool.name: input});
        serde_json::from_value(tagged).map_err(|error| InvalidCall::malformed(&tool, error))
    }

    pub fn title(&self) -> String {
        match self {
            Self::Run { command, .. } => command.clone(),
            Self::Read { path, .. } => format!("Read {path}"),
            Self::Write { path, .. } => format!("Write {path}"),
            Self::Edit { path, .. } => format!("Edit {path}"),
        }
    }

    /// The kind of tool, in ACP's words.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Run { .. } => "execute",
            Self::Read { .. } => "read",
            Self::Write { .. } | Self::Edit { .. } => "edit",
        }
    }

    /// All that the action would do, for a person to approve. `None` if it needs no approval.
    pub fn effect_to_approve(&self) -> Option<String> {
        match self {
            Self::Run { command, .. } if is_lone_tools_command(command) => None,
            Self::Run { command, .. } => Some(command.clone()),
            Self::Read { .. } => None,
            Self::Write { path, content } => Some(whole_patch(path, "", content)),
            Self::Edit { path, old, new, .. } => {
                Some(whole_patch(path, &format!("{old}\n"), &format!("{new}\n")))
            }
        }
    }
}

fn whole_patch(path: &str, old: &str, new: &str) -> String {
    let patch = diff::between(path, old, new, usize::MAX).patch;
    diff::with_header(path, &patch)
}

/// Whether `command` is one call of `tools`, and nothing in it can run anything else.
///
/// Such a command needs no approval here, since `tools` asks for its own.
fn is_lone_tools_command(command: &str) -> bool {
    let Some(arguments) = command.trim().strip_prefix("tools ") else {
        return false;
    };
    !may_control_desktop(arguments) && has_only_literal_words(arguments)
}

/// Whoever can type into a desktop can run anything.
fn may_control_desktop(arguments: &str) -> bool {
    if arguments.starts_with("desktop screenshot") || arguments.starts_with("desktop windows") {
        return false;
    }
    // Quotes, punctuation and capitals must not disguise the name.
    let letters = arguments.replace(|letter: char| !letter.is_alphabetic(), "");
    letters.to_lowercase().contains("desktop")
}

/// Whether a shell would find no expansion, redirection or further command in `arguments`.
fn has_only_literal_words(arguments: &str) -> bool {
    let mut open_quote = None;
    for letter in arguments.chars() {
        match open_quote {
            Some(quote) if letter == quote => open_quote = None,
            Some('"') if matches!(letter, '$' | '`' | '\\') => return false,
            Some(_) => {}
            None if matches!(letter, '\'' | '"') => open_quote = Some(letter),
            None if letter.is_alphanumeric() || " -_./:=@,+".contains(letter) => {}
            None => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_call_of_tools_needs_no_approval() {
        let command =
            r#"tools mail send --to a@b.test --body 'It is $5; "ok"' --subject "Hi; all""#;
        assert!(is_lone_tools_command(command));
    }

    #[test]
    fn a_command_that_could_run_anything_else_needs_approval() {
        for command in [
            "tools a; rm x",
            "tools desktop launch 'rm x'",
            "tools Desk'_'top type 'rm x' --submit",
            "tools a $(rm x)",
            "tools \"`rm x`\"",
            "tools a\nrm x",
            "tools a >x",
            "toolsmith",
            r#"tools "\" 'a"; rm x #'"#,
        ] {
            assert!(!is_lone_tools_command(command), "{command}");
        }
    }
}

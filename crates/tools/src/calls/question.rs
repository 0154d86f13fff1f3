//! The questions about a call that are put to a person. Pure.

use dormouse_api::approval::{Choice, Question};
use serde_json::Value;

use super::record::Call;
use crate::tool::Input;

// The ids of the choices.
pub const ONCE: &str = "once";
pub const ALWAYS: &str = "always";
const REJECT: &str = "no";

/// Asks whether a call may be made, and shows all of its arguments.
pub fn to_make(call: &Call) -> Question {
    let command = call.spec.path.replacen('.', " ", 1);
    let input = describe_input(&call.spec.input);
    let detail = if input.is_empty() { None } else { Some(input) };

    let mut choices = vec![Choice::allow_once(ONCE, "Allow once")];
    // An end user's answer must not change the builder's agent.
    if call.spec.caller.end_user.is_none() {
        choices.push(Choice::allow_always(ALWAYS, "Always allow"));
    }
    choices.push(Choice::reject_once(REJECT, "Reject"));

    Question::new(format!("Let the agent call {command}?"), detail, choices)
}

/// Asks whether an agent may read a message that holds a sign-in secret.
pub fn to_reveal(account: &str, message: &str) -> Question {
    let title = "Let the agent read this withheld message?";
    let detail = format!(
        "account: {account}\n{message}\n\n\
         It seems to hold a one-time code, a sign-in link or a password reset.\n\
         Whoever reads it may be able to sign in as you."
    );
    let choices = vec![
        Choice::allow_once(ONCE, "Allow once"),
        Choice::reject_once(REJECT, "Reject"),
    ];
    Question::new(title, Some(detail), choices)
}

fn describe_input(input: &Input) -> String {
    let mut text = String::new();
    if let Some(arguments) = input.arguments.as_object() {
        for (name, value) in arguments {
            text += &describe_argument(name, value);
        }
    }
    for (path, base64) in &input.files {
        let size = base64.trim_end_matches('=').len() * 3 / 4;
        text += &format!("(the file {path:?} has {size} bytes)\n");
    }
    text.trim_end().to_owned()
}

/// Every line of a longer value is marked, so that none can pass for another argument.
fn describe_argument(name: &str, value: &Value) -> String {
    let name = name.escape_debug();
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if items.iter().all(Value::is_string) => value.to_string(),
        _ => format!("{value:#}"),
    };
    if !text.contains(['\n', '\r']) {
        return format!("{name}: {text}\n");
    }

    let mut block = format!("{name}:\n");
    for line in text.split(['\n', '\r']) {
        block += &format!("  | {line}\n");
    }
    block
}

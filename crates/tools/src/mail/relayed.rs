//! Screens mail that an MCP server relays: which of its tools give mail, and whether a result holds a sign-in secret.
//!
//! A result has no fixed shape, so the verdict is on all of it. No I/O.

use std::rc::Rc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::Value;

use super::{message, screen};
use crate::mcp::words;
use crate::reveal::Reply;
use crate::{Output, Tool, clip};

/// Besides the words that end in `mail`, such as `email` and `gmail`.
const MAIL_WORDS: [&str; 8] = [
    "mails",
    "emails",
    "mailbox",
    "mailboxes",
    "imap",
    "jmap",
    "outlook",
    "gmailmcp",
];
/// Chat services and lists of tasks have these too, so they count only if the tool's description speaks of mail.
const MESSAGE_WORDS: [&str; 7] = [
    "message",
    "messages",
    "thread",
    "threads",
    "inbox",
    "attachment",
    "attachments",
];
/// A shorter text is not tried as base64.
const MIN_ENCODED: usize = 16;
/// A subject is judged again with each part of its message. The rest of a longer one is judged once, as text.
const MAX_SUBJECT: usize = 300;

/// An address is not mail: `get_user_by_email` does not count.
fn speaks_of_mail(text: &str) -> bool {
    let words = words(text);
    words.iter().enumerate().any(|(place, word)| {
        let is_mail = word.ends_with("mail") || MAIL_WORDS.contains(&word.as_str());
        let follows_by = place > 0 && words[place - 1] == "by";
        let precedes_address = words
            .get(place + 1)
            .is_some_and(|next| next.starts_with("address"));
        is_mail && !follows_by && !precedes_address
    })
}

/// Whether a connection's name, or its URL or command, says that it is a server for mail.
pub fn is_mail_server(name: &str, target: &str) -> bool {
    let names_mail = |argument: &str| {
        // What follows an `@` is a package's version, or the domain of an account's address.
        let start = argument
            .trim_start_matches('@')
            .split('@')
            .next()
            .unwrap_or_default();
        !argument.starts_with('-') && speaks_of_mail(start)
    };
    speaks_of_mail(name) || target.split(' ').any(names_mail)
}

pub fn is_mail_tool(tool: &Tool) -> bool {
    let names_messages = words(&tool.action)
        .iter()
        .any(|word| MESSAGE_WORDS.contains(&word.as_str()));
    speaks_of_mail(&tool.action) || (names_messages && speaks_of_mail(&tool.description))
}

/// Gmail's API gives bodies and whole messages as base64.
fn decode(text: &str) -> Option<String> {
    if text.len() < MIN_ENCODED {
        return None;
    }
    let url_safe = text
        .trim_end_matches('=')
        .replace('+', "-")
        .replace('/', "_");
    String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(url_safe).ok()?).ok()
}

fn parse_json(text: &str) -> Option<Value> {
    serde_json::from_str::<Value>(text)
        .ok()
        .filter(|value| value.is_object() || value.is_array())
}

/// `text` may be one message's body, a whole message in MIME, or a list of messages.
fn text_holds_secret(subject: &str, text: &str) -> bool {
    let is_mime = text.contains("Content-Transfer-Encoding:");
    if is_mime && screen::holds_secret(&message::parse(text.as_bytes())) {
        return true;
    }
    // Each listed subject goes with the text up to the next one.
    let mut listed = text
        .split("Subject:")
        .skip(1)
        .map(|message| message.split_once('\n').unwrap_or((message, "")));
    listed.any(|(own, body)| screen::fields_hold_secret(own, body))
        || screen::fields_hold_secret(subject, text)
}

/// The subject of the message that this object is: a field of its own, or an entry of `headers` as in Gmail's API.
fn subject_of(fields: &[(String, Value)]) -> Option<&str> {
    let is_subject = |name: &str| name.eq_ignore_ascii_case("subject");
    fields.iter().find_map(|(key, field)| match field {
        Value::String(text) if is_subject(key) => Some(text.as_str()),
        Value::Array(headers) => {
            let header = headers
                .iter()
                .find(|header| header["name"].as_str().is_some_and(is_subject))?;
            header["value"].as_str()
        }
        _ => None,
    })
}

/// Each JSON object is judged by itself, so that one message's number is not taken for another's code.
/// One that has no subject, such as a body or a part, is judged with that of the object around it.
fn holds_secret(output: &Output) -> bool {
    let mut roots = vec![output.value.clone(), Value::String(output.text.clone())];
    for file in &output.files {
        if let Ok(text) = std::str::from_utf8(&file.content) {
            roots.push(Value::String(text.to_owned()));
        }
    }
    let mut pending: Vec<(Value, Rc<str>)> = roots
        .into_iter()
        .map(|root| (root, Rc::default()))
        .collect();
    while let Some((value, outer_subject)) = pending.pop() {
        let fields: Vec<(String, Value)> = match value {
            Value::Object(fields) => fields.into_iter().collect(),
            Value::Array(items) => {
                pending.extend(items.into_iter().map(|item| (item, outer_subject.clone())));
                continue;
            }
            other => vec![(String::new(), other)],
        };
        let subject =
            subject_of(&fields).map_or(outer_subject, |own| clip(own, MAX_SUBJECT).into());
        let mut texts: Vec<String> = Vec::new();
        for (key, field) in fields {
            let key = key.to_lowercase();
            match field {
                // An id looks like a code.
                Value::String(_) if key.ends_with("id") => {}
                Value::String(text) if key == "subject" && text == *subject => {}
                Value::String(text) => match parse_json(&text) {
                    Some(inner) => pending.push((inner, subject.clone())),
                    None => texts.push(decode(&text).unwrap_or(text)),
                },
                // Beside a subject, a header's date would look like a code.
                headers @ (Value::Object(_) | Value::Array(_)) if key.ends_with("headers") => {
                    pending.push((headers, Rc::default()));
                }
                inner @ (Value::Object(_) | Value::Array(_)) if !key.ends_with("ids") => {
                    pending.push((inner, subject.clone()));
                }
                _ => {}
            }
        }
        if text_holds_secret(&subject, &texts.join("\n")) {
            return true;
        }
    }
    false
}

/// Marks a result that an agent may see only with the owner's approval. One that cannot be judged is marked too.
pub async fn screened(output: Output, action: &str, arguments: &Value) -> Reply {
    let copy = output.clone();
    let is_withheld = tokio::task::spawn_blocking(move || holds_secret(&copy))
        .await
        .unwrap_or(true);
    let identify = || {
        format!(
            "the whole result of: {action} {}",
            clip(&arguments.to_string(), 1000)
        )
    };
    Reply {
        output,
        secret_message: is_withheld.then(identify),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Effect;

    #[test]
    fn only_servers_and_tools_for_mail_are_screened() {
        for (name, target, expected) in [
            ("gmail", "python3 server/main.py", true),
            ("work", "https://gmailmcp.googleapis.com/mcp/v1", true),
            ("work", "npx -y @someone/server-gmail-mcp@latest", true),
            ("calendar", "calendar-mcp --email me@gmail.com", false),
            ("github", "https://api.githubcopilot.com/mcp/", false),
        ] {
            assert_eq!(is_mail_server(name, target), expected, "{name} {target}");
        }
        for (action, description, expected) in [
            ("readEmail", "", true),
            ("search_messages", "Searches the user's Gmail.", true),
            ("search_messages", "Searches a Slack workspace.", false),
            ("get_user_by_email", "", false),
            ("list_customers", "Gives each one's name and email.", false),
        ] {
            assert_eq!(
                is_mail_tool(&Tool::new(action, Effect::Read, description)),
                expected,
                "{action} {description}"
            );
        }
    }

    #[test]
    fn a_secret_is_found_in_any_shape_of_result() {
        let code = "Your verification code is 902114";
        for output in [
            Output::new(format!("ID: 7\nSubject: Hello\n\n{code}"), Value::Null),
            Output::new(
                "1 message",
                json!({"messages": [{"subject": "Hello", "snippet": code}]}),
            ),
            Output::json(json!({"body": {"content": "<p>Your code is <b>902114</b></p>"}})),
            Output::json(
                json!({"payload": {"body": {"data": BASE64_URL_SAFE_NO_PAD.encode(code)}}}),
            ),
            Output::json(json!({"result": json!([{"body": code}]).to_string()})),
        ] {
            assert!(holds_secret(&output), "{output:?}");
        }
    }

    #[test]
    fn a_body_is_judged_with_the_subject_around_it() {
        let body = "Open https://shop.test/a/b to go on.";
        let date = "Mon, 4 Jan 2027 05:43:50 +0000";
        let gmail = |subject: &str| {
            let part = json!({"body": {"data": BASE64_URL_SAFE_NO_PAD.encode(body)}});
            let headers =
                json!([{"name": "Date", "value": date}, {"name": "Subject", "value": subject}]);
            Output::json(json!({"payload": {"headers": headers, "parts": [part]}}))
        };
        let graph =
            |subject: &str| Output::json(json!({"subject": subject, "body": {"content": body}}));
        let plain = |subject: &str| {
            Output::new(
                format!("Subject: {subject}\nDate: {date}\n\n{body}"),
                Value::Null,
            )
        };
        for (subject, expected) in [("Reset your password", true), ("Your order", false)] {
            let verdicts = [gmail(subject), graph(subject), plain(subject)]
                .map(|output| holds_secret(&output));
            assert_eq!(verdicts, [expected; 3], "{subject}");
        }
        assert!(!holds_secret(&gmail("Question about the code")));
    }

    #[test]
    fn ordinary_mail_and_its_ids_are_not_withheld() {
        let message = json!({"id": "18c2f9a7", "historyId": "902114", "subject": "Lunch", "snippet": "See you at noon."});
        assert!(!holds_secret(&Output::json(json!({"messages": [message]}))));
    }
}

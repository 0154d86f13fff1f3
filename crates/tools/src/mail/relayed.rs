//! Screens mail that an MCP server relays: which of its tools give mail, and whether a result holds
//! a sign-in secret.
//!
//! A result has no fixed shape, so the verdict is on all of it. No I/O.

use std::rc::Rc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dormouse_base::clip;
use serde_json::{Map, Value};

use super::{message, screen};
use crate::names::split_words;
use crate::reply::Reply;
use crate::tool::{Output, Tool};

/// Words for mail, besides those that end in `mail`, such as `email` and `gmail`.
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
/// Chat services and lists of tasks have these too, so they count only if the tool's description
/// speaks of mail.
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
/// A subject is judged again with each part of its message. The rest of a longer one is judged
/// once, as text.
const MAX_SUBJECT: usize = 300;

/// Whether a text has a word for mail. An address is not mail: `get_user_by_email` does not count.
fn speaks_of_mail(text: &str) -> bool {
    let words = split_words(text);
    words.iter().enumerate().any(|(index, word)| {
        let is_mail = word.ends_with("mail") || MAIL_WORDS.contains(&word.as_str());
        let follows_by = index > 0 && words[index - 1] == "by";
        let precedes_address = words
            .get(index + 1)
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

/// Whether a tool's name, or its name with its description, says that it returns mail.
pub fn is_mail_tool(tool: &Tool) -> bool {
    let names_messages = split_words(&tool.action)
        .iter()
        .any(|word| MESSAGE_WORDS.contains(&word.as_str()));
    speaks_of_mail(&tool.action) || (names_messages && speaks_of_mail(&tool.description))
}

/// Gmail's API gives bodies and whole messages as base64.
fn decode_base64(text: &str) -> Option<String> {
    if text.len() < MIN_ENCODED {
        return None;
    }
    let url_safe = text
        .trim_end_matches('=')
        .replace('+', "-")
        .replace('/', "_");
    String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(url_safe).ok()?).ok()
}

/// An object or an array that is given as text.
fn parse_json(text: &str) -> Option<Value> {
    let value: Value = serde_json::from_str(text).ok()?;
    (value.is_object() || value.is_array()).then_some(value)
}

/// `text` may be one message's body, a whole message in MIME, or a list of messages.
fn text_holds_secret(subject: &str, text: &str) -> bool {
    let is_mime = text.contains("Content-Transfer-Encoding:");
    if is_mime && screen::holds_secret(&message::parse(text.as_bytes())) {
        return true;
    }
    // Each listed subject goes with the text up to the next one.
    for listed in text.split("Subject:").skip(1) {
        let (own_subject, body) = listed.split_once('\n').unwrap_or((listed, ""));
        if screen::fields_hold_secret(own_subject, body) {
            return true;
        }
    }
    screen::fields_hold_secret(subject, text)
}

/// The subject of the message that this object is: a field of its own, or an entry of `headers` as
/// in Gmail's API.
fn subject_of(fields: &Map<String, Value>) -> Option<&str> {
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

/// A part of a result that is still to be judged.
struct Pending {
    value: Value,
    /// The subject of the object around the value, or empty.
    outer_subject: Rc<str>,
}

impl Pending {
    fn within(subject: &Rc<str>, value: Value) -> Self {
        Self {
            value,
            outer_subject: subject.clone(),
        }
    }

    fn without_subject(value: Value) -> Self {
        Self {
            value,
            outer_subject: Rc::default(),
        }
    }
}

/// Each JSON object is judged by itself, so that one message's number is not taken for another's
/// code. One that has no subject, such as a body or a part, is judged with that of the object
/// around it.
fn holds_secret(output: &Output) -> bool {
    let mut pending = vec![
        Pending::without_subject(output.value.clone()),
        Pending::without_subject(Value::from(output.text.as_str())),
    ];
    for file in &output.files {
        if let Ok(text) = std::str::from_utf8(&file.content) {
            pending.push(Pending::without_subject(Value::from(text)));
        }
    }

    while let Some(next) = pending.pop() {
        let mut fields = match next.value {
            Value::Object(fields) => fields,
            Value::Array(items) => {
                for item in items {
                    pending.push(Pending::within(&next.outer_subject, item));
                }
                continue;
            }
            other => Map::from_iter([(String::new(), other)]),
        };
        // The verdict rests on which words are near each other, so the server's order of the
        // fields must not matter.
        fields.sort_keys();

        let subject: Rc<str> = match subject_of(&fields) {
            Some(own) => Rc::from(clip(own, MAX_SUBJECT)),
            None => next.outer_subject,
        };
        let text = take_text(fields, &subject, &mut pending);
        if text_holds_secret(&subject, &text) {
            return true;
        }
    }
    false
}

/// Joins the text in an object's own fields, and adds what is nested in them to `pending`.
fn take_text(fields: Map<String, Value>, subject: &Rc<str>, pending: &mut Vec<Pending>) -> String {
    let mut texts: Vec<String> = Vec::new();
    for (key, field) in fields {
        let key = key.to_lowercase();
        match field {
            // An id looks like a code.
            Value::String(_) if key.ends_with("id") => {}
            Value::String(text) if key == "subject" && text == **subject => {}
            Value::String(text) => match parse_json(&text) {
                Some(inner) => pending.push(Pending::within(subject, inner)),
                None => texts.push(decode_base64(&text).unwrap_or(text)),
            },
            // Beside a subject, a header's date would look like a code.
            headers @ (Value::Object(_) | Value::Array(_)) if key.ends_with("headers") => {
                pending.push(Pending::without_subject(headers));
            }
            inner @ (Value::Object(_) | Value::Array(_)) if !key.ends_with("ids") => {
                pending.push(Pending::within(subject, inner));
            }
            _ => {}
        }
    }
    texts.join("\n")
}

/// Marks a result that an agent may see only with the owner's approval. One that cannot be judged
/// is marked too.
pub async fn screened(output: Output, action: &str, arguments: &Value) -> Reply {
    let copy = output.clone();
    let screening = tokio::task::spawn_blocking(move || holds_secret(&copy));
    let is_withheld = screening.await.unwrap_or(true);

    let mut reply = Reply::from(output);
    if is_withheld {
        let arguments = clip(&arguments.to_string(), 1000);
        reply.secret_message = Some(format!("the whole result of: {action} {arguments}"));
    }
    reply
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::tool::Effect;

    #[test]
    fn a_mail_server_is_known_by_its_name_or_target() {
        for (name, target, expected) in [
            ("gmail", "python3 server/main.py", true),
            ("work", "https://gmailmcp.googleapis.com/mcp/v1", true),
            ("work", "npx -y @someone/server-gmail-mcp@latest", true),
            ("calendar", "calendar-mcp --email me@gmail.com", false),
            ("github", "https://api.githubcopilot.com/mcp/", false),
        ] {
            assert_eq!(is_mail_server(name, target), expected, "{name} {target}");
        }
    }

    #[test]
    fn a_mail_tool_is_known_by_its_name_or_description() {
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
    fn the_ids_of_ordinary_mail_are_no_codes() {
        let message = json!({
            "id": "18c2f9a7",
            "historyId": "902114",
            "subject": "Lunch",
            "snippet": "See you at noon.",
        });
        assert!(!holds_secret(&Output::json(json!({"messages": [message]}))));
    }
}

//! A received message as an agent reads it, or as it is shown when it is withheld. Pure.

use dormouse_base::clip;
use mail_parser::{Addr, Address, DateTime, Message, MessageParser, MimeHeaders, PartType};
use serde_json::{Value, json};

use crate::markdown;
use crate::tool::{File, Output};

/// Stands in for the subject and the text of a message that an agent may not read unasked.
const WITHHELD: &str =
    "[Withheld: it seems to hold a one-time code, a sign-in link or a password reset]";
/// The fields that are printed above a message's body, in this order.
const PRINTED_FIELDS: [&str; 7] = [
    "from",
    "reply_to",
    "to",
    "cc",
    "date",
    "subject",
    "message_id",
];
const MAX_ADDRESSES: usize = 50;
const MAX_ATTACHMENTS: usize = 100;

/// Parses a message. One that cannot be parsed is empty.
pub fn parse(bytes: &[u8]) -> Message<'_> {
    MessageParser::default().parse(bytes).unwrap_or_default()
}

/// Ends a message that was cut short with its latest boundary, since the parser decodes only parts
/// that have an end.
pub fn close_last_part(beginning: &[u8]) -> Vec<u8> {
    let mut lines: Vec<&[u8]> = beginning.split_inclusive(|byte| *byte == b'\n').collect();
    lines.pop_if(|line| !line.ends_with(b"\n"));

    let mut closed = lines.concat();
    if let Some(pair) = lines.windows(2).rfind(|pair| starts_part(pair[0], pair[1])) {
        let boundary = pair[0].trim_ascii_end();
        closed.extend_from_slice(boundary);
        closed.extend_from_slice(b"--\r\n");
    }
    closed
}

fn starts_part(line: &[u8], next_line: &[u8]) -> bool {
    line.starts_with(b"--") && next_line.to_ascii_lowercase().starts_with(b"content-")
}

/// The sender's address, without the name beside it.
pub fn sender(message: &Message) -> String {
    let address = message.from().and_then(|from| from.first()?.address());
    address.unwrap_or_default().to_owned()
}

fn date(message: &Message) -> Option<String> {
    message.date().map(DateTime::to_rfc3339)
}

/// A message's text, with HTML converted to Markdown.
pub fn body(message: &Message) -> String {
    let mut texts = Vec::new();
    for part in message.text_bodies() {
        texts.push(match &part.body {
            PartType::Html(html) => markdown::of_html(html, None),
            PartType::Text(text) => text.replace("\r\n", "\n"),
            _ => String::new(),
        });
    }
    texts.join("\n").trim().to_owned()
}

/// A message's entry in a list. `bytes` need hold only its header.
pub fn summary(uid: u64, bytes: &[u8]) -> Value {
    summarize(uid, &parse(bytes))
}

fn summarize(uid: u64, message: &Message) -> Value {
    json!({
        "uid": uid,
        "from": format_addresses(message.from()),
        "to": format_addresses(message.to()),
        "subject": message.subject(),
        "date": date(message),
        "message_id": message.message_id(),
    })
}

fn format_addresses(header: Option<&Address>) -> String {
    let Some(header) = header else {
        return String::new();
    };
    let addresses: Vec<String> = header
        .iter()
        .take(MAX_ADDRESSES)
        .map(format_address)
        .collect();
    addresses.join(", ")
}

fn format_address(entry: &Addr) -> String {
    let address = entry.address().unwrap_or_default();
    match entry.name() {
        Some(name) => format!("{name} <{address}>"),
        None => address.to_owned(),
    }
}

/// A whole message, with its attachments as the output's files.
pub fn read(uid: u64, bytes: &[u8]) -> Output {
    let message = parse(bytes);
    let files = attachments(&message);
    let file_names: Vec<&str> = files.iter().map(|file| file.name.as_str()).collect();
    let body = body(&message);

    let mut value = summarize(uid, &message);
    value["cc"] = json!(format_addresses(message.cc()));
    value["reply_to"] = json!(format_addresses(message.reply_to()));
    value["attachments"] = json!(file_names);

    let mut text = String::new();
    for name in PRINTED_FIELDS {
        let field = value[name].as_str().unwrap_or_default();
        if !field.is_empty() {
            text += &format!("{name}: {}\n", field.replace(['\r', '\n'], " "));
        }
    }
    if !file_names.is_empty() {
        text += &format!("attachments: {}\n", file_names.join(", "));
    }
    text.push('\n');
    text += &body;

    value["body"] = Value::String(body);
    Output { value, text, files }
}

fn attachments(message: &Message) -> Vec<File> {
    let mut files = Vec::new();
    for part in message.attachments().take(MAX_ATTACHMENTS) {
        let name = part.attachment_name().unwrap_or_default();
        files.push(File::new(name, part.contents().to_vec()));
    }
    files
}

/// All that an agent learns of a withheld message. Any other header could repeat the secret.
pub fn withheld_summary(uid: u64, bytes: &[u8]) -> Value {
    let message = parse(bytes);
    json!({
        "uid": uid,
        "from": sender(&message),
        "to": "",
        "subject": WITHHELD,
        "date": date(&message),
        "message_id": null,
        "withheld": true,
    })
}

/// What an agent reads in place of a withheld message.
pub fn withheld(uid: u64, bytes: &[u8]) -> Output {
    let advice = "To enter a code on a page, use `tools vault fill --kind code`. \
                  If you must see this message, read it again with `--reveal`, \
                  which asks the user.";
    let mut value = withheld_summary(uid, bytes);
    value["body"] = json!(advice);
    value["attachments"] = json!([]);

    let from = value["from"].as_str().unwrap_or_default();
    let text = format!("from: {from}\n\n{WITHHELD}\n{advice}");
    Output::new(text, value)
}

/// Tells the owner which message an agent asks for. The text is kept in the chat's log, so it has
/// only what is not withheld.
pub fn identify(folder: &str, uid: u64, bytes: &[u8]) -> String {
    let message = parse(bytes);
    let date = date(&message).unwrap_or_else(|| "unknown".to_owned());
    let from = clip(&sender(&message), 200);
    format!(
        "from: {}\ndate: {date}\nfolder: {}\nuid: {uid}",
        from.escape_debug(),
        folder.escape_debug()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_part_of_a_cut_message_is_decoded() {
        let cut = "Content-Type: multipart/mixed; boundary=b\r\n\r\n\
            --b\r\nContent-Transfer-Encoding: base64\r\n\r\n\
            SGVsbG8h\r\nSGV";
        assert_eq!(body(&parse(&close_last_part(cut.as_bytes()))), "Hello!");
    }
}

//! Messages as an agent reads and writes them. Pure.

use mail_builder::MessageBuilder;
use mail_builder::headers::address::Address;
use mail_parser::{Message, MessageParser, MimeHeaders, PartType};
use serde_json::{Value, json};

use crate::{File, Input, Output, clip, markdown};

/// Stands in for the subject and the text of a message that an agent may not read unasked.
const WITHHELD: &str =
    "[Withheld: it seems to hold a one-time code, a sign-in link or a password reset]";

pub struct Written {
    pub id: String,
    pub recipients: Vec<String>,
    pub bytes: Vec<u8>,
}

/// The name and the address in `Name <a@b>` or `a@b`.
pub fn address(text: &str) -> Result<(Option<String>, String), String> {
    let (name, address) = match text
        .trim()
        .strip_suffix('>')
        .and_then(|text| text.rsplit_once('<'))
    {
        Some((name, address)) => (name.trim().trim_matches('"'), address),
        None => ("", text.trim()),
    };
    let is_plain = |part: &str| {
        !part.is_empty()
            && part
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && !b"<>(),;:\"\\@[]".contains(&byte))
    };
    // A name with an address in it would show its reader another recipient than the real one.
    match address.split_once('@') {
        Some((user, domain))
            if is_plain(user) && is_plain(domain) && !name.contains(['@', '<', '\r', '\n']) =>
        {
            Ok(((!name.is_empty()).then(|| name.into()), address.into()))
        }
        _ => Err(format!(
            "`{}` is not one mail address; write it as name@example.com",
            clip(text, 100).escape_debug()
        )),
    }
}

pub fn write(from: &str, input: &Input) -> Result<Written, String> {
    let id = format!(
        "{}@{}",
        dormouse_base::new_id('m'),
        from.rsplit('@').next().unwrap_or_default()
    );
    let read = |key| {
        let parts = input.list(key).into_iter().flat_map(|text| {
            if text.contains('<') {
                vec![text]
            } else {
                text.split(',').collect()
            }
        });
        parts.map(address).collect::<Result<Vec<_>, _>>()
    };
    let (to, cc, bcc, subject) = (
        read("to")?,
        read("cc")?,
        read("bcc")?,
        input.text("subject"),
    );
    if to.is_empty() || subject.contains(['\r', '\n']) {
        return Err("a message needs a recipient, and a subject of one line".into());
    }
    let list = |all: &[(Option<String>, String)]| {
        Address::new_list(
            all.iter()
                .cloned()
                .map(|(name, address)| Address::new_address(name, address))
                .collect(),
        )
    };
    // After a bare CR the SMTP client does not escape a dot, which would end the message there.
    let body = input.text("body").replace("\r\n", "\n").replace('\r', "\n");
    let mut builder = MessageBuilder::new()
        .message_id(id.clone())
        .from(from)
        .to(list(&to))
        .subject(subject)
        .text_body(body);
    if !cc.is_empty() {
        builder = builder.cc(list(&cc));
    }
    if let Some(earlier) = input
        .maybe("in_reply_to")
        .map(|id| id.trim().trim_matches(['<', '>']))
    {
        if !earlier.contains('@')
            || !earlier
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && !b"<>".contains(&byte))
        {
            return Err(
                "`--in-reply-to` takes a `message_id` as `list` and `read` print it, and not a uid"
                    .into(),
            );
        }
        builder = builder.in_reply_to(earlier).references(earlier);
    }
    for File { name, content } in input.files("attach") {
        let kind = match name
            .rsplit('.')
            .next()
            .unwrap_or_default()
            .to_lowercase()
            .as_str()
        {
            "pdf" => "application/pdf",
            "png" => "image/png",
            "jpg" | "jpeg" => "image/jpeg",
            "wav" => "audio/wav",
            _ => "application/octet-stream",
        };
        builder = builder.attachment(kind, name, content);
    }
    let recipients = [to, cc, bcc]
        .concat()
        .into_iter()
        .map(|(_, address)| address)
        .collect();
    Ok(Written {
        id,
        recipients,
        bytes: builder.write_to_vec().map_err(|error| error.to_string())?,
    })
}

fn people(list: Option<&mail_parser::Address>) -> String {
    let one = |one: &mail_parser::Addr| match (one.name(), one.address().unwrap_or_default()) {
        (Some(name), address) => format!("{name} <{address}>"),
        (None, address) => address.into(),
    };
    list.into_iter()
        .flat_map(|list| list.iter())
        .take(50)
        .map(one)
        .collect::<Vec<_>>()
        .join(", ")
}

fn about(uid: u64, message: &Message) -> Value {
    json!({
        "uid": uid, "from": people(message.from()), "to": people(message.to()), "subject": message.subject(),
        "date": message.date().map(mail_parser::DateTime::to_rfc3339), "message_id": message.message_id(),
    })
}

pub fn parse(bytes: &[u8]) -> Message<'_> {
    MessageParser::default().parse(bytes).unwrap_or_default()
}

/// Ends a message that was cut short with its latest boundary, since the parser decodes only parts that have an end.
pub fn close_last_part(beginning: &[u8]) -> Vec<u8> {
    let mut lines: Vec<&[u8]> = beginning.split_inclusive(|byte| *byte == b'\n').collect();
    lines.pop_if(|line| !line.ends_with(b"\n"));
    let starts_part = |pair: &&[&[u8]]| {
        pair[0].starts_with(b"--") && pair[1].to_ascii_lowercase().starts_with(b"content-")
    };
    let mut closed = lines.concat();
    if let Some(pair) = lines.windows(2).rfind(starts_part) {
        closed.extend_from_slice(pair[0].trim_ascii_end());
        closed.extend_from_slice(b"--\r\n");
    }
    closed
}

pub fn heading(uid: u64, header: &[u8]) -> Value {
    about(uid, &parse(header))
}

/// The sender's address, without the name beside it.
pub fn sender(message: &Message) -> String {
    message
        .from()
        .and_then(|from| from.first()?.address())
        .unwrap_or_default()
        .to_owned()
}

/// All that an agent learns of a withheld message. Any other header could repeat the secret.
pub fn withheld_heading(uid: u64, bytes: &[u8]) -> Value {
    let message = parse(bytes);
    let date = message.date().map(mail_parser::DateTime::to_rfc3339);
    json!({
        "uid": uid, "from": sender(&message), "to": "", "subject": WITHHELD, "date": date, "message_id": null,
        "withheld": true,
    })
}

/// What an agent reads in place of a withheld message.
pub fn withheld(uid: u64, bytes: &[u8]) -> Output {
    let advice = "To enter a code on a page, use `tools vault fill --kind code`. If you must see this message, \
        read it again with `--reveal`, which asks the user.";
    let mut value = withheld_heading(uid, bytes);
    let text = format!(
        "from: {}\n\n{WITHHELD}\n{advice}",
        value["from"].as_str().unwrap_or_default()
    );
    value["body"] = advice.into();
    value["attachments"] = json!([]);
    Output::new(text, value)
}

/// Tells the owner which message an agent asks for. It is kept in the chat's log, so it has only what is not withheld.
pub fn identify(folder: &str, uid: u64, bytes: &[u8]) -> String {
    let message = parse(bytes);
    let date = message
        .date()
        .map_or_else(|| "unknown".to_owned(), mail_parser::DateTime::to_rfc3339);
    let from = clip(&sender(&message), 200);
    format!(
        "from: {}\ndate: {date}\nfolder: {}\nuid: {uid}",
        from.escape_debug(),
        folder.escape_debug()
    )
}

pub fn body(message: &Message) -> String {
    let text = |part: &mail_parser::MessagePart| match &part.body {
        PartType::Html(html) => markdown::of_html(html, None),
        PartType::Text(text) => text.replace("\r\n", "\n"),
        _ => String::new(),
    };
    message
        .text_bodies()
        .map(text)
        .collect::<Vec<_>>()
        .join("\n")
        .trim()
        .into()
}

pub fn read(uid: u64, bytes: &[u8], saves: bool) -> Output {
    let message = parse(bytes);
    let files: Vec<_> = message
        .attachments()
        .take(100)
        .map(|part| {
            File::new(
                part.attachment_name().unwrap_or_default(),
                part.contents().into(),
            )
        })
        .collect();
    let (mut value, names) = (
        about(uid, &message),
        files.iter().map(|file| &*file.name).collect::<Vec<_>>(),
    );
    (value["cc"], value["reply_to"]) = (
        people(message.cc()).into(),
        people(message.reply_to()).into(),
    );
    let line = |key: &str| {
        Some(format!(
            "{key}: {}\n",
            value[key]
                .as_str()
                .filter(|text| !text.is_empty())?
                .replace(['\r', '\n'], " ")
        ))
    };
    let head: String = [
        "from",
        "reply_to",
        "to",
        "cc",
        "date",
        "subject",
        "message_id",
    ]
    .into_iter()
    .filter_map(line)
    .collect();
    let attached = if names.is_empty() {
        String::new()
    } else {
        format!("attachments: {}\n", names.join(", "))
    };
    let body = body(&message);
    let text = format!("{head}{attached}\n{body}");
    (value["body"], value["attachments"]) = (body.into(), json!(names));
    Output {
        value,
        text,
        files: if saves { files } else { Vec::new() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_part_of_a_cut_message_is_decoded() {
        let cut = "Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\nContent-Transfer-Encoding: base64\r\n\r\n\
            SGVsbG8h\r\nSGV";
        assert_eq!(body(&parse(&close_last_part(cut.as_bytes()))), "Hello!");
    }

    #[test]
    fn what_is_written_reads_back_and_no_text_becomes_a_header() {
        let input = |arguments| Input {
            arguments,
            files: [("a/é.pdf".into(), "AAE=".into())].into(),
        };
        let arguments = json!({"to": ["Zoë, Z <z@a.test>", "b@a.test, c@a.test"], "bcc": ["hidden@a.test"], "subject": "Café", "body": "é\n.\nend", "attach": ["a/é.pdf"]});
        let written = write("me@a.test", &input(arguments.clone())).unwrap();
        let back = read(1, &written.bytes, true);
        assert_eq!(
            written.recipients,
            ["z@a.test", "b@a.test", "c@a.test", "hidden@a.test"]
        );
        assert_eq!(
            [
                &back.value["subject"],
                &back.value["body"],
                &back.value["to"]
            ],
            ["Café", "é\n.\nend", "Zoë, Z <z@a.test>, b@a.test, c@a.test"]
        );
        assert_eq!(
            (&*back.files[0].name, &*back.files[0].content),
            ("é.pdf", &[0, 1][..])
        );
        assert!(!String::from_utf8_lossy(&written.bytes).contains("hidden"));
        let smuggled =
            json!({"to": ["a@a.test"], "subject": "s", "body": "hi\r\r\n.\r\nRCPT TO:<x@b.test>"});
        assert!(
            !String::from_utf8_lossy(&write("me@a.test", &input(smuggled)).unwrap().bytes)
                .contains("\r\r")
        );
        for (key, wrong) in [
            ("subject", "a\r\nBcc: x@y"),
            ("to", "a@b\r\nRCPT TO:<c@d>"),
            ("to", "boss@a.test <x@b.test>"),
            ("in_reply_to", "a@b>\r\nBcc: x"),
        ] {
            let mut arguments = arguments.clone();
            arguments[key] = wrong.into();
            assert!(write("me@a.test", &input(arguments)).is_err(), "{wrong}");
        }
    }
}

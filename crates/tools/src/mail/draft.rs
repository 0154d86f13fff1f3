//! Composes the message that a call of `send` describes. No I/O.

use dormouse_base::new_id;
use mail_builder::MessageBuilder;
use mail_builder::headers::address::Address as AddressHeader;

use super::address::{Address, InvalidAddress};
use crate::tool::Input;

#[derive(Debug, thiserror::Error)]
pub enum DraftError {
    #[error(transparent)]
    Address(#[from] InvalidAddress),
    #[error("a message needs a recipient, and a subject of one line")]
    Incomplete,
    #[error("`--in-reply-to` takes a `message_id` as `list` and `read` print it, and not a uid")]
    BadMessageId,
    #[error(transparent)]
    Encoding(#[from] std::io::Error),
}

/// A message that is ready to be sent.
pub struct Draft {
    pub message_id: String,
    /// Every address that the message goes to, blind copies included.
    pub recipients: Vec<String>,
    pub bytes: Vec<u8>,
}

pub fn compose(from: &str, input: &Input) -> Result<Draft, DraftError> {
    let to = parse_addresses(input, "to")?;
    let cc = parse_addresses(input, "cc")?;
    let bcc = parse_addresses(input, "bcc")?;
    let subject = input.text("subject");
    if to.is_empty() || subject.contains(['\r', '\n']) {
        return Err(DraftError::Incomplete);
    }

    let domain = from.rsplit('@').next().unwrap_or_default();
    let message_id = format!("{}@{domain}", new_id('m'));
    // After a bare CR the SMTP client does not escape a dot, which would end the message there.
    let body = input.text("body").replace("\r\n", "\n").replace('\r', "\n");
    let mut builder = MessageBuilder::new()
        .message_id(message_id.clone())
        .from(from)
        .to(address_header(&to))
        .subject(subject)
        .text_body(body);
    if !cc.is_empty() {
        builder = builder.cc(address_header(&cc));
    }
    if let Some(text) = input.maybe("in_reply_to") {
        let earlier = parse_message_id(text)?;
        builder = builder.in_reply_to(earlier).references(earlier);
    }
    for file in input.files("attach") {
        builder = builder.attachment(content_type(&file.name), file.name, file.content);
    }

    let everyone = to.iter().chain(&cc).chain(&bcc);
    Ok(Draft {
        message_id,
        recipients: everyone.map(|address| address.email.clone()).collect(),
        bytes: builder.write_to_vec()?,
    })
}

/// One value may list several addresses with commas, unless it has a name, which may hold a comma.
fn parse_addresses(input: &Input, option: &str) -> Result<Vec<Address>, InvalidAddress> {
    let mut addresses = Vec::new();
    for text in input.list(option) {
        if text.contains('<') {
            addresses.push(Address::parse(text)?);
            continue;
        }
        for part in text.split(',') {
            addresses.push(Address::parse(part)?);
        }
    }
    Ok(addresses)
}

fn address_header(addresses: &[Address]) -> AddressHeader<'static> {
    let mut entries = Vec::new();
    for address in addresses {
        entries.push(AddressHeader::new_address(
            address.name.clone(),
            address.email.clone(),
        ));
    }
    AddressHeader::new_list(entries)
}

fn parse_message_id(text: &str) -> Result<&str, DraftError> {
    let id = text.trim().trim_matches(['<', '>']);
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"<>".contains(&byte);
    if !id.contains('@') || !id.bytes().all(is_allowed) {
        return Err(DraftError::BadMessageId);
    }
    Ok(id)
}

fn content_type(file_name: &str) -> &'static str {
    let extension = file_name.rsplit('.').next().unwrap_or_default();
    match extension.to_lowercase().as_str() {
        "pdf" => "application/pdf",
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "wav" => "audio/wav",
        _ => "application/octet-stream",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::mail::message;

    fn input() -> Input {
        let arguments = json!({
            "to": ["Zoë, Z <z@a.test>", "b@a.test, c@a.test"],
            "bcc": ["hidden@a.test"],
            "subject": "Café",
            "body": "é\n.\nend",
            "attach": ["a/é.pdf"],
        });
        let files = [("a/é.pdf".to_owned(), "AAE=".to_owned())].into();
        Input { arguments, files }
    }

    fn compose_with(option: &str, value: &str) -> Result<Draft, DraftError> {
        let mut input = input();
        input.arguments[option] = json!(value);
        compose("me@a.test", &input)
    }

    #[test]
    fn what_is_written_reads_back() {
        let draft = compose("me@a.test", &input()).unwrap();
        let read = message::read(1, &draft.bytes);
        let to = "Zoë, Z <z@a.test>, b@a.test, c@a.test";
        assert_eq!(read.value["to"], to);
        assert_eq!(read.value["subject"], "Café");
        assert_eq!(read.value["body"], "é\n.\nend");
        assert_eq!(read.files[0].name, "é.pdf");
        assert_eq!(read.files[0].content, [0u8, 1]);
    }

    #[test]
    fn a_blind_copy_is_only_among_the_recipients() {
        let draft = compose("me@a.test", &input()).unwrap();
        let expected = ["z@a.test", "b@a.test", "c@a.test", "hidden@a.test"];
        assert_eq!(draft.recipients, expected);
        assert!(!String::from_utf8_lossy(&draft.bytes).contains("hidden"));
    }

    #[test]
    fn a_bare_carriage_return_cannot_end_the_message() {
        let draft = compose_with("body", "hi\r\r\n.\r\nRCPT TO:<x@b.test>").unwrap();
        assert!(!String::from_utf8_lossy(&draft.bytes).contains("\r\r"));
    }

    #[test]
    fn no_text_becomes_a_header() {
        for (option, value) in [
            ("subject", "a\r\nBcc: x@y"),
            ("to", "a@b\r\nRCPT TO:<c@d>"),
            ("in_reply_to", "a@b>\r\nBcc: x"),
        ] {
            assert!(compose_with(option, value).is_err(), "{value}");
        }
    }

    #[test]
    fn a_name_cannot_pass_for_another_recipient() {
        assert!(compose_with("to", "boss@a.test <x@b.test>").is_err());
    }
}

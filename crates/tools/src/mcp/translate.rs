//! MCP's tools and results as ours. Pure, and bounded whatever the server says.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::Trouble;
use crate::{Effect, File, Output, Tool, clip};

const MAX_TOOLS: usize = 500;
const MAX_LIST: usize = 2 << 20;
const MAX_DESCRIPTION: usize = 16 * 1024;

const DELETES: &str = "delete remove destroy drop purge trash erase clear revoke";
const PAYS: &str = "pay charge refund transfer payout purchase buy checkout subscribe";
const SENDS: &str = "send post reply forward publish invite share comment";
const READS: &str = "get list search read fetch find describe show view lookup retrieve count";
/// Beside a verb that reads, these say that it does more. Other words above may be nouns there, as in `get_comment`.
const CHANGES: &str = "and or then create update add set mark edit write run execute archive reset send pay buy forward publish";

pub fn words(name: &str) -> Vec<String> {
    let is_mixed = name.chars().any(char::is_lowercase);
    let spaced: String = name
        .chars()
        .flat_map(|letter| {
            [
                (is_mixed && letter.is_uppercase()).then_some(' '),
                Some(letter),
            ]
        })
        .flatten()
        .collect();
    spaced
        .split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// A server's hints count, but not against a name that starts with sending, paying or deleting. With `is_prefixed` the
/// first word is the server's own name, as in `notion-search`.
fn effect(name: &str, is_prefixed: bool, hints: &Value) -> Effect {
    let words = words(name);
    let place = |list: &str| {
        words
            .iter()
            .position(|word| list.split(' ').any(|listed| listed == word))
    };
    let grave = [
        (DELETES, Effect::Delete),
        (PAYS, Effect::Pay),
        (SENDS, Effect::Send),
    ]
    .into_iter()
    .filter_map(|(list, effect)| Some((place(list)?, effect)));
    let reads = place(READS).is_some_and(|at| at <= usize::from(is_prefixed))
        && place(CHANGES).or(place(DELETES)).is_none();
    match (
        grave.min_by_key(|(place, _)| *place),
        hints["readOnlyHint"].as_bool(),
    ) {
        (Some((0, effect)), _) => effect,
        (_, Some(true)) => Effect::Read,
        (_, None) if reads && hints["destructiveHint"] != true => Effect::Read,
        (Some((_, effect)), _) => effect,
        _ if hints["destructiveHint"] == false && hints["openWorldHint"] == false => Effect::Write,
        _ => Effect::Unknown,
    }
}

pub fn tools(listed: &Value) -> Result<Vec<Tool>, Trouble> {
    let all = listed.as_array().map_or(&[][..], Vec::as_slice);
    if all.len() > MAX_TOOLS || listed.to_string().len() > MAX_LIST {
        return Err(Trouble::Failed(format!(
            "it has over {MAX_TOOLS} tools, or over {} MiB of their schemas",
            MAX_LIST >> 20
        )));
    }
    let is_fit = |name: &&str| {
        (1..=128).contains(&name.len())
            && !name.starts_with('-')
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte))
    };
    let first_word = |listed: &Value| {
        words(listed["name"].as_str().unwrap_or_default())
            .into_iter()
            .next()
    };
    let is_prefixed = all.len() > 2
        && all
            .windows(2)
            .all(|pair| first_word(&pair[0]) == first_word(&pair[1]));
    let tool = |listed: &Value| {
        let (name, about) = (
            listed["name"].as_str().filter(is_fit)?,
            listed["description"].as_str().or(listed["title"].as_str()),
        );
        let tool = Tool::new(
            name,
            effect(name, is_prefixed, &listed["annotations"]),
            &clip(about.unwrap_or_default(), MAX_DESCRIPTION),
        );
        Some(Tool {
            schema: listed["inputSchema"].clone(),
            ..tool
        })
    };
    let mut tools: Vec<_> = all.iter().filter_map(tool).collect();
    tools.sort_by(|a, b| a.action.cmp(&b.action));
    tools.dedup_by(|a, b| a.action == b.action);
    Ok(tools)
}

pub fn output(mut result: Value) -> Result<Output, Trouble> {
    let (mut texts, mut files) = (Vec::new(), Vec::new());
    for block in result["content"].as_array().into_iter().flatten() {
        let about = if block["resource"].is_object() {
            &block["resource"]
        } else {
            block
        };
        let bytes = about["data"]
            .as_str()
            .or(about["blob"].as_str())
            .and_then(|data| BASE64_STANDARD.decode(data).ok());
        match (
            about["text"]
                .as_str()
                .or(about["uri"].as_str().filter(|_| bytes.is_none())),
            bytes,
        ) {
            (Some(text), _) => texts.push(text),
            (None, Some(bytes)) if files.len() < 100 => {
                let by_type = about["mimeType"]
                    .as_str()
                    .unwrap_or_default()
                    .replace('/', ".");
                files.push(File::new(about["uri"].as_str().unwrap_or(&by_type), bytes));
            }
            _ => {}
        }
    }
    let text = texts.join("\n");
    match result["structuredContent"].take() {
        _ if result["isError"] == true => Err(Trouble::Failed(text)),
        Value::Null => {
            let value = serde_json::from_str::<Value>(&text)
                .ok()
                .filter(|value| value.is_object() || value.is_array());
            Ok(Output {
                value: value.unwrap_or_else(|| json!({"text": text})),
                text,
                files,
            })
        }
        value => Ok(Output {
            text: if text.is_empty() {
                format!("{value:#}")
            } else {
                text
            },
            value,
            files,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_may_send_pay_or_delete_is_never_taken_for_reading() {
        let (none, reads, tame) = (
            json!({}),
            json!({"readOnlyHint": true}),
            json!({"destructiveHint": false, "openWorldHint": false}),
        );
        for (name, hints, expected) in [
            ("get_comment", &none, Effect::Read),
            ("notion-search", &none, Effect::Read),
            ("listIssues", &none, Effect::Read),
            ("echo", &reads, Effect::Read),
            ("create_directory", &tame, Effect::Write),
            ("delete_file", &reads, Effect::Delete),
            ("slack_send_message", &tame, Effect::Send),
            ("createRefund", &none, Effect::Pay),
            ("find_and_remove", &none, Effect::Delete),
            ("DROP_VIEW", &none, Effect::Delete),
            ("list_remove_member", &none, Effect::Delete),
            ("list_send_campaign", &none, Effect::Send),
            ("empty_list", &none, Effect::Unknown),
            ("create_list", &none, Effect::Unknown),
            ("get_or_create_user", &none, Effect::Unknown),
            (
                "get_token",
                &json!({"readOnlyHint": false}),
                Effect::Unknown,
            ),
            ("merge_pull_request", &none, Effect::Unknown),
        ] {
            assert_eq!(
                effect(name, name.starts_with("notion"), hints),
                expected,
                "{name}"
            );
        }
    }
}

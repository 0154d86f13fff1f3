//! The task that writes commands to Chromium's stdin, and reads replies and events from its stdout.

use std::sync::Arc;

use dormouse_link::message::{Output, Selector, Status};
use dormouse_sandbox::Attachment;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::state::{Event, Exit};
use super::{Chromium, events};
use crate::text;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
const MAX_COMMANDS_PER_WRITE: usize = 256;
/// The length of an escape such as `\ud83d`.
const ESCAPE_BYTES: usize = 6;

/// Runs until the process or its sandbox ends, and then records the exit.
pub async fn run(chromium: Arc<Chromium>, mut output: Attachment, queue: mpsc::Receiver<String>) {
    let process = Selector::Id(output.process.id.clone());
    let exit = tokio::select! {
        exit = read_messages(&chromium, &mut output) => exit,
        never = write_commands(&chromium, process, queue) => never,
    };
    chromium.update(|state| state.exit = Some(exit));
}

/// Never returns: the reader is the one to notice that the process has ended.
async fn write_commands(
    chromium: &Chromium,
    process: Selector,
    mut queue: mpsc::Receiver<String>,
) -> Exit {
    let guest = &chromium.vm.guest;
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, MAX_COMMANDS_PER_WRITE).await > 0 {
        let commands = batch.concat();
        let _ = guest
            .input(process.clone(), None, commands.as_bytes(), false)
            .await;
        batch.clear();
    }
    std::future::pending().await
}

async fn read_messages(chromium: &Arc<Chromium>, output: &mut Attachment) -> Exit {
    let mut partial = Vec::new();
    let mut tasks = JoinSet::new();
    loop {
        let bytes = match output.next().await {
            Ok(Output::Data { bytes, .. }) => bytes,
            Ok(Output::End(exit)) if exit.status == Status::Code(0) => return Exit::Clean,
            Ok(Output::End(exit)) => return Exit::Failed(exit.status),
            Ok(Output::Gap(_)) => return Exit::OutputLost,
            Err(error) => return Exit::SandboxGone(error),
        };
        output.acknowledge(output.offset).await;

        let mut rest = &bytes[..];
        while let Some(end) = memchr::memchr(0, rest) {
            partial.extend_from_slice(&rest[..end]);
            rest = &rest[end + 1..];
            if let Ok(message) = parse(std::mem::take(&mut partial)) {
                dispatch(chromium, message, &mut tasks);
            }
        }
        partial.extend_from_slice(rest);

        if partial.len() > MAX_MESSAGE_BYTES {
            reject_oversized(chromium, &partial);
            // The rest of the message will follow this byte, and so will not parse.
            partial = b"!".into();
        }
    }
}

fn dispatch(chromium: &Arc<Chromium>, message: Value, tasks: &mut JoinSet<()>) {
    // Finished tasks must not count against the limit.
    while tasks.try_join_next().is_some() {}

    if let Some(id) = message["id"].as_u64() {
        chromium.pipe.deliver_reply(id, message);
        return;
    }
    let event = Event {
        session: text(&message["sessionId"]),
        method: text(&message["method"]),
        params: &message["params"],
    };
    events::handle(chromium, event, tasks);
}

/// Fails the command whose reply is too large to keep. A reply starts with its id.
fn reject_oversized(chromium: &Chromium, message: &[u8]) {
    tracing::warn!("an oversized message from the browser is dropped");
    let start = String::from_utf8_lossy(&message[..32]);
    let Some(rest) = start.strip_prefix(r#"{"id":"#) else {
        return;
    };
    let digits = rest.split(',').next().unwrap_or_default();
    if let Ok(id) = digits.parse() {
        let reason = format!(
            "the page is too large: over {} MiB",
            MAX_MESSAGE_BYTES >> 20
        );
        chromium
            .pipe
            .deliver_reply(id, json!({"error": {"message": reason}}));
    }
}

/// Parses a message, with each lone half of a surrogate pair replaced by U+FFFD.
///
/// A page's text may have such a half, which JSON can spell and a `String` cannot hold.
fn parse(mut json: Vec<u8>) -> serde_json::Result<Value> {
    let mut from = 0;
    while let Some(escape) = next_backslash(&json, from) {
        from = escape + 2;
        let first = escaped_unit(&json, escape);
        let second = escaped_unit(&json, escape + ESCAPE_BYTES);
        match (first, second) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => from = escape + 2 * ESCAPE_BYTES,
            (Some(0xd800..0xe000), _) => {
                json[escape + 2..escape + ESCAPE_BYTES].copy_from_slice(b"fffd");
            }
            _ => {}
        }
    }
    serde_json::from_slice(&json)
}

fn next_backslash(json: &[u8], from: usize) -> Option<usize> {
    let distance = memchr::memchr(b'\\', json.get(from..)?)?;
    Some(from + distance)
}

/// The UTF-16 code unit of the `\uXXXX` escape at `offset`, if there is one.
fn escaped_unit(json: &[u8], offset: usize) -> Option<u16> {
    let escape = json.get(offset..offset + ESCAPE_BYTES)?;
    let digits = str::from_utf8(escape.strip_prefix(b"\\u")?).ok()?;
    u16::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn half_a_surrogate_pair_costs_one_letter() {
        let parsed = parse(br#""\ud83d\ude00 \ud83d \\ud83d \ude00""#.into()).unwrap();
        assert_eq!(parsed, "😀 \u{fffd} \\ud83d \u{fffd}");
    }
}

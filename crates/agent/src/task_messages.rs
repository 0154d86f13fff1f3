//! Messages between the agents of one tree, and the report that ends each turn of a task agent.

use dormouse_base::{ChatId, clip};
use dormouse_chat::{Chat, Ending, Event, Message, Sender, StopReason, check_message};

use crate::context::Context;
use crate::error::Error;
use crate::files;
use crate::history::AnswerText;
use crate::turn::Turn;

const MAX_REPORT: usize = 32 * 1024;

/// What one agent sends another.
pub struct AgentMessage<'a> {
    /// An idempotency key. The same key again sends nothing.
    pub key: String,
    pub text: &'a str,
    /// Each file's name and content.
    pub files: Vec<(String, Vec<u8>)>,
}

/// Sends another agent in the tree a message, unless the user has stopped the sender.
pub async fn send(
    context: &Context,
    from: &Chat,
    to: &Chat,
    message: AgentMessage<'_>,
) -> Result<(), Error> {
    let _tree = context.lock_tree(from).await;
    if context.queue.is_stopped(&from.id).await? {
        let reason = "the user has stopped your turn, \
                      so you can message no other agent until your next one";
        return Err(Error::Conflict(reason.into()));
    }
    deliver(context, from, to, message).await
}

async fn deliver(
    context: &Context,
    from: &Chat,
    to: &Chat,
    message: AgentMessage<'_>,
) -> Result<(), Error> {
    check_message(message.text, message.files.len())?;
    let is_from_parent = to.spec.parent() == Some(&from.id);
    // The shell runs a message as a command, and only the agent that started it may do that.
    if to.spec.harness.is_shell() && !is_from_parent {
        let text = format!("the agent {} says: {}", from.spec.name(), message.text);
        return Ok(context.log.notice(&to.id, text).await?);
    }

    let mut stored_files = Vec::new();
    for (name, content) in message.files {
        stored_files.push(files::add(context, &to.id, &name, content).await?);
    }
    let text = if is_from_parent {
        message.text.to_owned()
    } else {
        quoted(from, message.text)
    };
    let message = Message {
        files: stored_files,
        ..Message::automatic(Sender::Agent, message.key, text)
    };
    context.queue.push(&to.id, message).await?;
    Ok(())
}

/// Marks every line as another agent's, so that none can pass for the user's.
fn quoted(from: &Chat, text: &str) -> String {
    let mut quoted = format!(
        "From the agent `{}`, and not from the user:",
        from.spec.name()
    );
    for line in text.lines() {
        quoted += &format!("\n> {line}");
    }
    quoted
}

/// Sends a task agent's last answer to the agent that started it, unless both were stopped.
///
/// Call this before the turn is ended.
pub async fn report(turn: &mut Turn<'_>, ending: &Ending) -> Result<(), Error> {
    let context = turn.context;
    let Some(parent) = turn.chat.spec.parent().cloned() else {
        return Ok(());
    };
    let _tree = context.lock_tree(&turn.chat).await;
    if context.queue.is_halted(&turn.chat.id).await? {
        return Ok(());
    }

    let text = report_text(&last_answer(turn).await?, ending);
    match deliver_report(turn, &parent, &text).await {
        Ok(()) => {}
        Err(error @ Error::Store(_)) => return Err(error),
        Err(error) => turn.notice(format!(
            "this report did not reach the agent that asked for it: {error}"
        )),
    }
    Ok(())
}

async fn deliver_report(turn: &Turn<'_>, parent: &ChatId, text: &str) -> Result<(), Error> {
    let parent = turn.context.chats.by_id(parent).await?;
    let message = AgentMessage {
        key: format!("report {} {}", turn.chat.id, turn.seq),
        text,
        files: Vec::new(),
    };
    deliver(turn.context, &turn.chat, &parent, message).await
}

/// What the agent has said in this turn since its last call of a tool.
async fn last_answer(turn: &Turn<'_>) -> Result<String, Error> {
    let mut answer = AnswerText::default();
    let mut add = |seq: i64, event: &Event| {
        if event.starts_new_answer() {
            answer = AnswerText::default();
        }
        answer.add(seq, event, MAX_REPORT);
    };

    let mut after = turn.seq;
    loop {
        let page = turn.context.log.read(&turn.chat.id, after).await?;
        let Some(last) = page.last() else {
            break;
        };
        after = last.seq;
        for entry in &page {
            add(entry.seq, &entry.body);
        }
    }
    // The last events are stored only with the turn's end.
    for event in turn.unstored_events() {
        add(after + 1, event);
    }
    Ok(answer.text())
}

fn report_text(answer: &str, ending: &Ending) -> String {
    let answer = clip(answer.trim(), MAX_REPORT);
    if ending.reason != StopReason::EndTurn {
        let text = format!(
            "{answer}\n(Its turn has ended early: {}.)",
            ending.explanation()
        );
        return text.trim().to_owned();
    }
    if answer.is_empty() {
        return "(Its turn has ended with no words.)".into();
    }
    answer
}

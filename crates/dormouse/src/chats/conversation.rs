//! Holds a conversation in the terminal: sends what is typed, and shows the chat's log as it grows.
//!
//! The agent's answer goes to stdout, and all else to stderr.

use std::io::{self, IsTerminal};
use std::time::SystemTime;

use anyhow::{Context, bail};
use dormouse_api::approval::Outcome;
use dormouse_api::chat::{Accepted, Answer, Approval, Chat, ChatChange, NewMessage};
use dormouse_api::event::{Ending, Event, LoggedEvent, StopReason};
use reqwest::Method;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::answer::AnswerPrinter;
use super::chat_path;

use crate::client::{Client, Lines, event_data};
use crate::exit::{self, Exit};
use crate::output::{self, note, notice};
use crate::terminal;

struct Conversation<'a> {
    client: &'a Client,
    chat_id: String,
    /// Whether the chat's harness is `shell`, whose output is never discarded.
    is_shell: bool,
    /// Whether the user gave one message with `-m`. Only the answer to that message is then shown.
    is_one_shot: bool,
    /// The number of the last event that has been read.
    last_seq: i64,
    /// The turn that is under way, which may be someone else's.
    current_turn: Option<i64>,
    /// The turns of our messages that have not ended.
    our_turns: Vec<i64>,
    /// The open approvals that hold the turn up. The user is asked about the first.
    approvals: Vec<Approval>,
    /// The open requests to reach a host. They hold up no turn, and the guest decides when they
    /// come, so a bare "yes" must never answer one.
    network_requests: Vec<Approval>,
    answer: AnswerPrinter,
    /// The exit status that the last turn calls for.
    status: i32,
}

/// How the main loop of a conversation came to an end.
enum Finish {
    Finished,
    Interrupted,
}

/// Sends `message` and prints the answer. With no message, converses until stdin ends.
pub async fn run(client: &Client, chat: Chat, message: Option<String>) -> Exit {
    // Without `--end-user`, only `--id` or `--sandbox` can have led to an end user's chat.
    let is_own_chat = chat.end_user == client.end_user;
    if !is_own_chat && let Some(end_user) = &chat.end_user {
        notice(format_args!(
            "this chat belongs to the end user {end_user}, and what you send counts as theirs"
        ));
    }

    let is_one_shot = message.is_some();
    let mut conversation = Conversation {
        client,
        chat_id: chat.id.clone(),
        is_shell: chat.harness == "shell",
        is_one_shot,
        last_seq: chat.last_seq,
        current_turn: None,
        our_turns: Vec::new(),
        approvals: Vec::new(),
        network_requests: Vec::new(),
        answer: AnswerPrinter::default(),
        status: exit::SUCCESS,
    };
    let ending = conversation.converse(chat, message).await?;
    conversation.answer.flush();

    if let Finish::Interrupted = ending {
        return Ok(exit::INTERRUPTED);
    }
    if is_one_shot {
        return Ok(conversation.status);
    }
    if is_own_chat {
        conversation.mark_read().await;
    }
    Ok(exit::SUCCESS)
}

/// The lines that the user types. Stdin is not touched until a line is first waited for.
#[derive(Default)]
struct TypedLines {
    receiver: Option<mpsc::Receiver<String>>,
}

impl TypedLines {
    async fn next(&mut self) -> Option<String> {
        let receiver = self.receiver.get_or_insert_with(terminal::lines);
        receiver.recv().await
    }
}

impl Conversation<'_> {
    async fn converse(&mut self, chat: Chat, message: Option<String>) -> anyhow::Result<Finish> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut events = self.subscribe().await?;
        match message {
            Some(text) => self.send_message(text).await?,
            None => note(format_args!(
                "chat {} with {}; Ctrl-C stops a turn, Ctrl-D leaves",
                chat.id, chat.agent
            )),
        }
        self.show_open_approvals(chat.approvals);
        self.prompt();

        let mut typed = TypedLines::default();
        let mut is_input_open = true;
        let mut has_cancelled = false;
        while !self.our_turns.is_empty() || (is_input_open && !self.is_one_shot) {
            // With `-m`, stdin may be a script's own, so it is read only to answer an approval.
            let wants_input = !self.is_one_shot || !self.approvals.is_empty();
            tokio::select! {
                line = events.next() => match line {
                    Ok(Some(line)) => self.handle_stream_line(&line)?,
                    Ok(None) | Err(_) => events = self.subscribe().await?,
                },
                line = typed.next(), if is_input_open && wants_input => match line {
                    Some(line) => self.handle_typed_line(line).await?,
                    None => is_input_open = false,
                },
                _ = interrupt.recv() => {
                    // The first Ctrl-C cancels the turn, unless it is someone else's. Any other
                    // Ctrl-C leaves.
                    if has_cancelled || !self.is_our_turn() {
                        return Ok(Finish::Interrupted);
                    }
                    has_cancelled = true;
                    self.client.post(&self.route("cancel"), &()).await?;
                }
            }
            if self.current_turn.is_none() {
                has_cancelled = false;
            }
        }
        Ok(Finish::Finished)
    }

    fn is_our_turn(&self) -> bool {
        self.current_turn
            .is_some_and(|turn| self.our_turns.contains(&turn))
    }

    fn prompt(&self) {
        let is_idle = self.our_turns.is_empty() && self.approvals.is_empty();
        if is_idle && !self.is_one_shot && terminal::is_interactive() {
            eprint!("> ");
        }
    }

    // Requests to the server.

    fn route(&self, endpoint: &str) -> String {
        format!("{}/{endpoint}", chat_path(&self.chat_id))
    }

    /// Opens the stream of the events that follow the last one that has been read.
    async fn subscribe(&self) -> anyhow::Result<Lines> {
        let request = || {
            self.client
                .request(Method::GET, &self.route("events"))
                .header("last-event-id", self.last_seq)
        };
        let response = self.client.send_with_retry(request).await?;
        Ok(Lines::new(response))
    }

    async fn send_message(&mut self, text: String) -> anyhow::Result<()> {
        // The key makes it safe to send the message again if the server restarts.
        let nanos = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos();
        let key = format!("cli-{}-{nanos}", std::process::id());
        let message = NewMessage {
            text,
            files: Vec::new(),
        };
        let request = || {
            self.client
                .request(Method::POST, &self.route("messages"))
                .header("idempotency-key", &key)
                .json(&message)
        };
        let accepted: Accepted = self.client.send_with_retry(request).await?.json().await?;

        let turn = accepted
            .seq
            .context("the server gave the message no number")?;
        self.our_turns.push(turn);
        Ok(())
    }

    /// Records that the chat has been seen here, so that the app does not mark it as unread.
    async fn mark_read(&self) {
        let change = ChatChange {
            read: Some(self.last_seq),
            ..ChatChange::default()
        };
        // A chat that stays marked as unread is not worth an error.
        let _ = self.client.patch(&chat_path(&self.chat_id), &change).await;
    }

    // What the user types.

    /// Takes a line as the answer to an approval if it can be one, and else as a message.
    async fn handle_typed_line(&mut self, line: String) -> anyhow::Result<()> {
        let typed = line.trim();
        if let Some(choice) = self.parse_choice(typed) {
            self.send_choice(choice).await;
            return Ok(());
        }

        let must_answer_first = self.is_one_shot || terminal::is_interactive();
        if must_answer_first && !self.approvals.is_empty() {
            self.ask_first_approval();
        } else if typed.is_empty() {
            self.prompt();
        } else {
            self.send_message(line).await?;
        }
        Ok(())
    }

    fn parse_choice(&self, typed: &str) -> Option<Choice> {
        let mut requests = self.network_requests.iter();
        if let Some(choice) = requests.find_map(|open| Choice::for_network_request(open, typed)) {
            return Some(choice);
        }
        Choice::for_approval(self.approvals.first()?, typed)
    }

    async fn send_choice(&mut self, choice: Choice) {
        let path = self.route(&format!("approvals/{}", choice.approval));
        let answer = Answer {
            option: choice.option,
        };
        if let Err(error) = self.client.post(&path, &answer).await {
            self.answer.aside(error);
        }
        self.remove_approval(&choice.approval);
        self.prompt();
    }

    // What the chat's log says.

    fn handle_stream_line(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let Some(json) = event_data(line) else {
            return Ok(());
        };
        let LoggedEvent { seq, event, .. } = serde_json::from_slice(json)?;
        self.last_seq = seq;

        let is_shown = !self.is_one_shot || self.is_our_turn();
        match event {
            Event::TurnStarted { turn } => self.current_turn = Some(turn),
            Event::AgentText { text } if is_shown => self.show_text(seq, text),
            Event::AnswerDiscarded { first, last } if is_shown => {
                self.answer.discard(first..=last);
            }
            Event::ToolCall { title, .. } => {
                // The text that comes before a tool call is final.
                self.answer.flush();
                if is_shown {
                    self.answer.aside(format_args!("[{title}]"));
                }
            }
            Event::AgentFile { file } if is_shown => {
                let quoted_name = serde_json::to_string(&file.name)?;
                let text = format!("[a file, which the app shows: {quoted_name}]");
                self.answer.aside(text);
            }
            Event::Notice { text } => self.answer.aside(format_args!("note: {text}")),
            Event::SandboxState {
                boot_ms: Some(millis),
                restored,
                ..
            } => self.answer.aside(output::describe_start(millis, restored)),
            Event::ApprovalRequested { approval, question } => {
                self.add_approval(Approval::new(approval, question))
            }
            Event::ApprovalResolved { approval, outcome } => {
                self.network_requests
                    .retain(|open| open.approval != approval);
                if outcome == Outcome::Expired {
                    self.answer.aside("the approval has expired");
                }
                self.remove_approval(&approval);
            }
            Event::TurnEnded { turn, ending } => {
                self.end_turn(turn);
                if is_shown {
                    self.report_end(ending)?;
                }
                self.prompt();
            }
            _ => {}
        }
        Ok(())
    }

    fn show_text(&mut self, seq: i64, text: String) {
        self.answer.hold(seq, text);
        let may_be_discarded = self.current_turn.is_some() && !self.is_shell;
        if io::stdout().is_terminal() || !may_be_discarded {
            self.answer.flush();
        }
    }

    fn end_turn(&mut self, turn: i64) {
        self.answer.flush();
        self.answer.end_line();
        self.our_turns.retain(|&ours| ours != turn);
        self.current_turn = None;
        self.status = exit::SUCCESS;
    }

    /// Tells the user if a turn has not ended normally.
    fn report_end(&mut self, ending: Ending) -> anyhow::Result<()> {
        let message = ending.message.unwrap_or_default();
        match (ending.reason, ending.exit_code) {
            (StopReason::EndTurn, None | Some(0)) => {}
            (StopReason::EndTurn, Some(code)) => note(format_args!("exit status {code}")),
            (StopReason::Error, _) if self.is_one_shot => bail!(message),
            (StopReason::Error, _) => note(format_args!("error: {message}")),
            (reason, _) => {
                note(format_args!("the turn ended: {}", reason.as_str()));
                self.status = exit::FAILURE;
            }
        }
        Ok(())
    }

    // Approvals.

    /// Shows the approvals that were already open when the conversation began.
    fn show_open_approvals(&mut self, approvals: Vec<Approval>) {
        for approval in approvals {
            if approval.rule.is_none() {
                self.approvals.push(approval);
            } else if !self.is_one_shot {
                self.add_network_request(approval);
            }
        }
        self.ask_first_approval();
    }

    fn add_approval(&mut self, new: Approval) {
        if new.rule.is_some() {
            self.add_network_request(new);
            return;
        }
        let is_known = |open: &Approval| open.approval == new.approval;
        if self.approvals.iter().any(is_known) {
            return;
        }
        self.approvals.push(new);
        if self.approvals.len() == 1 {
            self.ask_first_approval();
        }
    }

    fn add_network_request(&mut self, request: Approval) {
        let rule = request.rule.as_deref().unwrap_or_default();
        let remedy = if self.is_one_shot {
            format!(
                "run: dormouse chats answer {} {} once|always",
                self.chat_id, request.approval
            )
        } else {
            format!("type `/once {rule}` or `/always {rule}`")
        };
        let text = format!("note: {rule} was refused; to allow it, {remedy}");
        self.answer.aside(text);
        self.network_requests.push(request);
    }

    /// Forgets an approval. If the user was being asked about it, they are asked about the next.
    fn remove_approval(&mut self, id: &str) {
        let first = self.approvals.first();
        let was_being_asked = first.is_some_and(|open| open.approval == id);
        self.approvals.retain(|open| open.approval != id);
        if was_being_asked {
            self.ask_first_approval();
        }
    }

    fn ask_first_approval(&mut self) {
        let Some(approval) = self.approvals.first() else {
            return;
        };
        let mut question = format!("approval needed: {}", approval.title);
        for line in approval.detail.as_deref().unwrap_or_default().lines() {
            question += &format!("\n    {line}");
        }
        self.answer.aside(question);

        for (index, option) in approval.options.iter().enumerate() {
            note(format_args!("  {}. {}", index + 1, option.name));
        }
        note(format_args!(
            "type y, n or a number, or run: dormouse chats answer {} {} allow|reject",
            self.chat_id, approval.approval
        ));
    }
}

/// The user's answer to an approval.
struct Choice {
    /// The approval's id.
    approval: String,
    /// The id of the option that the user has chosen.
    option: String,
}

impl Choice {
    /// Reads `y`, `n` or an option's number as an answer to `approval`.
    fn for_approval(approval: &Approval, typed: &str) -> Option<Self> {
        let options = &approval.options;
        let of_kind = |kind: &str| options.iter().find(|option| option.kind == kind);
        let option = match typed.to_lowercase().as_str() {
            "y" | "yes" | "allow" => of_kind("allow_once")?,
            "n" | "no" | "reject" => of_kind("reject_once")?,
            other => {
                let number: usize = other.parse().ok()?;
                options.get(number.checked_sub(1)?)?
            }
        };
        Some(Self {
            approval: approval.approval.clone(),
            option: option.id.clone(),
        })
    }

    /// Reads `/OPTION RULE`, as in `/once example.com`, if the rule is the one that is requested.
    fn for_network_request(request: &Approval, typed: &str) -> Option<Self> {
        let (option, rule) = typed.strip_prefix('/')?.split_once(' ')?;
        if request.rule.as_deref() != Some(rule.trim()) {
            return None;
        }
        Some(Self {
            approval: request.approval.clone(),
            option: option.to_owned(),
        })
    }
}

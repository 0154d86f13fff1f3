//! `chat`: sends messages, and shows the chat's log as it grows. The answer goes to stdout and all else to stderr.

use std::io::IsTerminal;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use dormouse_api::chat::{
    Accepted, Agent, Answer, Approval, Chat, ChatChange, Event, NewChat, NewMessage,
};
use reqwest::Method;
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::ChatOptions;
use crate::client::{Client, Lines, encode};
use crate::output::{self, note};
use crate::{Exit, library, repositories, terminal};

const INTERRUPTED: i32 = 130;

struct Conversation<'a> {
    client: &'a Client,
    chat: Chat,
    /// With `-m`, only the answer to that message is shown.
    once: bool,
    /// Our messages whose turns have not ended.
    ours: Vec<i64>,
    /// Open requests to reach something. They hold up no turn, and a guest decides when they come, so no bare "yes"
    /// answers one.
    wanted: Vec<Approval>,
    turn: Option<i64>,
    /// Text that may yet be discarded, each piece with the number of its event. A pipe cannot take text back, so it
    /// gets none until it is final.
    held: Vec<(i64, String)>,
    /// The number of the last event whose text has been printed.
    printed: i64,
    mid_line: bool,
    status: i32,
}

pub async fn converse(client: &Client, options: ChatOptions) -> Exit {
    let (mut chat, once) = (open(client, &options).await?, options.message.is_some());
    // Without `--end-user`, only `--id` or `--sandbox` can have led to an end user's chat.
    let is_visiting = chat.end_user != client.end_user;
    if is_visiting && let Some(end_user) = &chat.end_user {
        note(format_args!(
            "note: this chat belongs to the end user {end_user}, and what you send counts as theirs"
        ));
    }
    let wanted: Vec<_> = chat
        .approvals
        .extract_if(.., |open| open.rule.is_some())
        .collect();
    let mut talk = Conversation {
        client,
        chat,
        once,
        ours: Vec::new(),
        wanted: Vec::new(),
        turn: None,
        held: Vec::new(),
        printed: 0,
        mid_line: false,
        status: 0,
    };
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut events = talk.events().await?;
    match options.message {
        Some(text) => talk.send(text).await?,
        None => note(format_args!(
            "chat {} with {}; Ctrl-C stops a turn, Ctrl-D leaves",
            talk.chat.id, talk.chat.agent
        )),
    }
    wanted
        .into_iter()
        .filter(|_| !once)
        .for_each(|open| talk.want(open));
    talk.ask();
    talk.prompt();

    // With `-m`, stdin may be a script's own, so it is left alone unless there is something to ask.
    let (mut typed, mut input_open, mut cancelled) = (None, true, false);
    while !talk.ours.is_empty() || (input_open && !once) {
        let listening = input_open && (!once || !talk.chat.approvals.is_empty());
        tokio::select! {
            line = events.next() => match line {
                Ok(Some(line)) => talk.show(&line)?,
                Ok(None) | Err(_) => events = talk.events().await?,
            },
            line = async { typed.get_or_insert_with(terminal::lines).recv().await }, if listening => match line {
                Some(line) => talk.take(line).await?,
                None => input_open = false,
            },
            _ = interrupt.recv() => {
                // Cancelling stops the current turn, which may be someone else's.
                if std::mem::replace(&mut cancelled, true) || !talk.turn.is_some_and(|turn| talk.ours.contains(&turn)) {
                    talk.print_held();
                    return Ok(INTERRUPTED);
                }
                client.post(&talk.path("cancel"), &()).await?;
            }
        }
        cancelled &= talk.turn.is_some();
    }
    talk.print_held();
    if !once && !is_visiting {
        // It has been seen here, so the app need not mark it as unread.
        let read = ChatChange {
            read: Some(talk.chat.last_seq),
            ..ChatChange::default()
        };
        let _ = client
            .send(
                client
                    .request(Method::PATCH, &format!("/api/v1/chats/{}", talk.chat.id))
                    .json(&read),
            )
            .await;
    }
    Ok(if once { talk.status } else { 0 })
}

async fn open(client: &Client, options: &ChatOptions) -> anyhow::Result<Chat> {
    let name = encode(&options.agent);
    if let Some(id) = &options.id {
        let chat: Chat = client.get(&format!("/api/v1/chats/{}", encode(id))).await?;
        ensure!(
            chat.agent == options.agent,
            "chat {id} is with `{}`, not `{}`",
            chat.agent,
            options.agent
        );
        return Ok(chat);
    }
    let user = client.for_user();
    let agent: Agent = user.get(&format!("/api/v1/agents/{name}")).await?;
    if !options.new
        && options.sandbox.is_none()
        && options.repo.is_none()
        && let Some(latest) = client
            .get::<Vec<Chat>>(&format!("/api/v1/chats?agent={name}"))
            .await?
            .into_iter()
            .find(|chat| chat.parent.is_none() && chat.end_user == client.end_user)
    {
        return Ok(latest);
    }
    let repository = match &options.repo {
        Some(repo) => Some(repositories::find(&user, repo, options.branch.clone()).await?),
        None => None,
    };
    library::ensure_template(&user, agent.template.as_deref()).await?;
    Ok(client
        .post(
            &format!("/api/v1/agents/{name}/chats"),
            &NewChat {
                sandbox: options.sandbox.clone(),
                repository,
            },
        )
        .await?
        .json()
        .await?)
}

impl Conversation<'_> {
    fn path(&self, rest: &str) -> String {
        format!("/api/v1/chats/{}/{rest}", self.chat.id)
    }

    async fn events(&self) -> anyhow::Result<Lines> {
        let request = || {
            self.client
                .request(Method::GET, &self.path("events"))
                .header("last-event-id", self.chat.last_seq)
        };
        self.client.persist(request).await.map(Lines::new)
    }

    async fn send(&mut self, text: String) -> anyhow::Result<()> {
        let key = format!(
            "cli-{}-{}",
            std::process::id(),
            SystemTime::UNIX_EPOCH.elapsed()?.as_nanos()
        );
        let message = NewMessage {
            text,
            files: Vec::new(),
        };
        let request = || {
            self.client
                .request(Method::POST, &self.path("messages"))
                .header("idempotency-key", &key)
                .json(&message)
        };
        let accepted: Accepted = self.client.persist(request).await?.json().await?;
        self.ours.push(
            accepted
                .seq
                .context("the server gave the message no number")?,
        );
        Ok(())
    }

    /// A line is an answer if it can be one, and else a message.
    async fn take(&mut self, line: String) -> anyhow::Result<()> {
        let to_harness =
            |open: &Approval| Some((open.approval.clone(), choose(open, line.trim())?));
        let to_gateway = |open: &Approval| {
            let (option, rule) = line.trim().strip_prefix('/')?.split_once(' ')?;
            (open.rule.as_deref() == Some(rule.trim()))
                .then(|| (open.approval.clone(), option.to_owned()))
        };
        let answer = self
            .wanted
            .iter()
            .find_map(to_gateway)
            .or_else(|| self.chat.approvals.first().and_then(to_harness));
        match answer {
            Some((approval, option)) => {
                if let Err(error) = self
                    .client
                    .post(
                        &self.path(&format!("approvals/{approval}")),
                        &Answer { option },
                    )
                    .await
                {
                    self.aside(error);
                }
                self.resolved(&approval);
                self.prompt();
            }
            None if !self.chat.approvals.is_empty()
                && (self.once || terminal::is_interactive()) =>
            {
                self.ask()
            }
            None if line.trim().is_empty() => self.prompt(),
            None => self.send(line).await?,
        }
        Ok(())
    }

    fn show(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let Some(json) = line.strip_prefix(b"data: ") else {
            return Ok(());
        };
        let Event {
            seq, kind, fields, ..
        } = serde_json::from_slice(json)?;
        self.chat.last_seq = seq;
        let text = |name: &str| fields[name].as_str().unwrap_or_default();
        let shown = !self.once || self.turn.is_some_and(|turn| self.ours.contains(&turn));
        if matches!(kind.as_str(), "tool_call" | "turn_ended") {
            self.print_held();
        }
        match kind.as_str() {
            "turn_started" => self.turn = fields["turn"].as_i64(),
            "agent_text" if shown => {
                self.held.push((seq, text("text").to_owned()));
                let may_be_discarded = self.turn.is_some() && self.chat.harness != "shell";
                if std::io::stdout().is_terminal() || !may_be_discarded {
                    self.print_held();
                }
            }
            "answer_discarded" if shown => {
                let [first, last] =
                    ["first", "last"].map(|name| fields[name].as_i64().unwrap_or_default());
                self.held.retain(|(seq, _)| !(first..=last).contains(seq));
                if self.printed >= first {
                    self.printed = 0;
                    self.end_line();
                    note("note: the answer above broke off, and starts again below");
                }
            }
            "tool_call" if shown => self.aside(format_args!("[{}]", text("title"))),
            "agent_file" if shown => self.aside(format_args!(
                "[a file, which the app shows: {}]",
                fields["file"]["name"]
            )),
            "notice" => self.aside(format_args!("note: {}", text("text"))),
            "sandbox_state" => fields["boot_ms"]
                .as_u64()
                .into_iter()
                .for_each(|millis| self.aside(output::came_up(millis, fields["restored"] == true))),
            "approval_requested" if fields["rule"].is_string() => {
                self.want(serde_json::from_value(fields.clone())?)
            }
            "approval_requested"
                if !self
                    .chat
                    .approvals
                    .iter()
                    .any(|open| open.approval == text("approval")) =>
            {
                self.chat
                    .approvals
                    .push(serde_json::from_value(fields.clone())?);
                if self.chat.approvals.len() == 1 {
                    self.ask();
                }
            }
            "approval_resolved" => {
                self.wanted.retain(|open| open.approval != text("approval"));
                if text("outcome") == "expired" {
                    self.aside("the approval has expired");
                }
                self.resolved(text("approval"));
            }
            "turn_ended" => {
                self.ours
                    .retain(|&turn| Some(turn) != fields["turn"].as_i64());
                self.turn = None;
                self.end_line();
                self.status = 0;
                match (text("reason"), fields["exit_code"].as_i64()) {
                    _ if !shown => {}
                    ("end_turn", None | Some(0)) => {}
                    ("end_turn", Some(code)) => note(format_args!("exit status {code}")),
                    ("error", _) if self.once => bail!("{}", text("message")),
                    ("error", _) => note(format_args!("error: {}", text("message"))),
                    (reason, _) => {
                        note(format_args!("the turn ended: {reason}"));
                        self.status = 1;
                    }
                }
                self.prompt();
            }
            _ => {}
        }
        Ok(())
    }

    fn print_held(&mut self) {
        for (seq, text) in std::mem::take(&mut self.held) {
            let text = if std::io::stdout().is_terminal() {
                output::plain(&text)
            } else {
                text
            };
            output::raw(text.as_bytes());
            self.mid_line = !text.ends_with('\n');
            self.printed = seq;
        }
    }

    fn want(&mut self, open: Approval) {
        let rule = open.rule.as_deref().unwrap_or_default();
        let how = match self.once {
            true => format!(
                "run: dormouse chats answer {} {} once|always",
                self.chat.id, open.approval
            ),
            false => format!("type `/once {rule}` or `/always {rule}`"),
        };
        self.aside(format_args!("note: {rule} was refused; to allow it, {how}"));
        self.wanted.push(open);
    }

    fn resolved(&mut self, approval: &str) {
        let was_first = self
            .chat
            .approvals
            .first()
            .is_some_and(|open| open.approval == approval);
        self.chat.approvals.retain(|open| open.approval != approval);
        if was_first {
            self.ask();
        }
    }

    fn ask(&mut self) {
        let Some(open) = self.chat.approvals.first().cloned() else {
            return;
        };
        let detail = open
            .detail
            .iter()
            .flat_map(|detail| detail.lines())
            .map(|line| format!("\n    {line}"));
        self.aside(format_args!(
            "approval needed: {}{}",
            open.title,
            detail.collect::<String>()
        ));
        (1..)
            .zip(&open.options)
            .for_each(|(number, option)| note(format_args!("  {number}. {}", option.name)));
        note(format_args!(
            "type y, n or a number, or run: dormouse chats answer {} {} allow|reject",
            self.chat.id, open.approval
        ));
    }

    fn prompt(&self) {
        if !self.once
            && self.ours.is_empty()
            && self.chat.approvals.is_empty()
            && terminal::is_interactive()
        {
            eprint!("> ");
        }
    }

    fn aside(&mut self, text: impl std::fmt::Display) {
        if std::io::stdout().is_terminal() {
            self.end_line();
        }
        note(text);
    }

    fn end_line(&mut self) {
        if std::mem::take(&mut self.mid_line) {
            output::raw(b"\n");
        }
    }
}

/// The id of the option that `typed` stands for.
fn choose(open: &Approval, typed: &str) -> Option<String> {
    let of_kind = |kind: &str| open.options.iter().find(|option| option.kind == kind);
    let option = match typed.to_lowercase().as_str() {
        "y" | "yes" | "allow" => of_kind("allow_once"),
        "n" | "no" | "reject" => of_kind("reject_once"),
        number => open
            .options
            .get(number.parse::<usize>().ok()?.checked_sub(1)?),
    };
    option.map(|option| option.id.clone())
}

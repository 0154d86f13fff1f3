//! The `builtin` harness: the model's loop runs here on the host, and the sandbox only runs what it is sent.
//!
//! Each step is committed with its events, so a new server goes on where the last one stopped. A call is marked as
//! begun before it is made. If its outcome is then lost, the model is told so, and it is never made again for it.

#[path = "call.rs"]
mod actions;
mod command;
mod compact;

mod text;
#[path = "request.rs"]
mod think;

use std::sync::Arc;

use dormouse_model::{Call, Message, Part, Role, Stop};
use dormouse_sandbox::{Lease, Sandbox};

use crate::error::Error;
use crate::model_access::{self, Access};
use crate::turn::LoopProgress as Progress;
use crate::turn::Turn;
use dormouse_chat::Ending;
use dormouse_chat::StopReason;

const SYSTEM: &str = "\
You are an agent that works for one person, who mostly writes from a phone. Keep your answers short and plain.

You have a Linux computer of your own, which keeps its files and sleeps when you do not use it. Answer from what you \
know when that is enough. When a job needs doing, do it with your tools, check the result, and then say what you did. \
A Markdown link to a file's absolute path lets the user download it.";

struct Loop<'a, 'b> {
    turn: &'a mut Turn<'b>,
    sandbox: Arc<Sandbox>,
    /// From the first call that needs the sandbox.
    held: &'a mut Option<Lease>,
    messages: Vec<Message>,
}

pub async fn run(
    turn: &mut Turn<'_>,
    sandbox: Arc<Sandbox>,
    held: &mut Option<Lease>,
) -> Result<Ending, Error> {
    let messages = turn.context.store.steps(&turn.chat.id).await?;
    let mut this = Loop {
        turn,
        sandbox,
        held,
        messages,
    };
    let ending = this.converse().await?;
    // What it has written is saved and synced with the turn's end, unless a sleep has done that.
    this.held
        .take_if(|lease| lease.guest.why_stopping().is_some());
    if this.held.is_none() && this.progress().has_woken {
        *this.held = this.sandbox.hold();
    }
    Ok(Ending {
        usage: Some(this.progress().usage),
        ..ending
    })
}

impl Loop<'_, '_> {
    fn progress(&mut self) -> &mut Progress {
        &mut self.turn.cursor.progress
    }

    /// It is stored with the next commit.
    fn add(&mut self, role: Role, parts: Vec<Part>) {
        self.turn.new_steps.push(Message { role, parts });
        self.messages.extend(self.turn.new_steps.last().cloned());
    }

    /// The first call of the model's last message that has no result.
    fn next_call(&self) -> Option<Call> {
        let last = self
            .messages
            .iter()
            .rposition(|message| message.role == Role::Assistant)?;
        let later = || {
            self.messages[last..]
                .iter()
                .flat_map(|message| &message.parts)
        };
        let has_result =
            |id: &str| later().any(|part| matches!(part, Part::Result { call, .. } if call == id));
        later().find_map(|part| {
            if let Part::Call(call) = part
                && !has_result(&call.id)
            {
                Some(call.clone())
            } else {
                None
            }
        })
    }

    async fn deliver(&mut self) -> Result<(), Error> {
        while let Some(call) = self.next_call() {
            let begun = std::mem::take(&mut self.progress().begun);
            let text = if begun {
                "The turn ended during this call, and its outcome is unknown."
            } else {
                "The turn ended before this call was made."
            };
            self.add(
                Role::User,
                vec![Part::Result {
                    call: call.id,
                    failed: true,
                    text: text.into(),
                }],
            );
        }
        let recalled = self
            .turn
            .context
            .memory
            .briefing(&self.turn.chat, &self.turn.text, self.messages.is_empty())
            .await;
        self.add(Role::User, self.message(recalled));
        let files = self.turn.files.clone();
        self.progress().undelivered.extend(files);
        (self.turn.cursor.delivered, self.turn.cursor.process) = (true, None);
        self.turn.commit().await
    }

    /// The turn's message. The time is here and not in the system prompt, which would spoil the cache.
    fn message(&self, before: String) -> Vec<Part> {
        let Turn {
            text,
            files,
            context,
            chat,
            ..
        } = &*self.turn;
        let now = jiff::Timestamp::now().to_zoned_datetime(context.memory.zone(chat));
        let attached: String = files
            .iter()
            .map(|file| format!("\n[Attached: {}]", crate::files::path_in_sandbox(file)))
            .collect();
        let texts = [
            format!("{before}[It is {}]", now.strftime("%A %Y-%m-%d %H:%M, %:Q")),
            format!("{text}{attached}"),
        ];
        let pictures = files
            .iter()
            .filter(|file| file.image)
            .map(|file| Part::Image {
                id: file.id.clone(),
                content: None,
            });
        pictures
            .chain(texts.map(|text| Part::Text { text }))
            .collect()
    }

    async fn converse(&mut self) -> Result<Ending, Error> {
        let mut agent = self.turn.chat.spec.agent.clone();
        agent.builtin.api = agent.builtin.api.or(self.progress().api);
        let access = model_access::access(self.turn.context, &self.turn.chat.owner, &agent).await?;
        self.progress().api = Some(access.model.api);
        let system = format!(
            "{SYSTEM}\n\n{}",
            crate::briefing::for_chat(self.turn.context, &self.turn.chat).await?
        )
        .trim_end()
        .to_owned();
        if !self.turn.is_delivered() {
            self.deliver().await?;
        }
        if std::mem::take(&mut self.progress().is_answering) {
            self.turn.discard_draft();
            self.turn
                .notice("the server stopped while the model was answering, so it is asked again");
        }
        loop {
            if let Some(ending) = self.progress().ending.clone() {
                return Ok(ending);
            }
            let ending = match self.next_call() {
                _ if !self.progress().begun && self.turn.is_cancelled().await? => {
                    Some(Ending::cancelled())
                }
                Some(call) => self.act(&call).await.map(|()| None)?,
                None => self.step(&access, &system).await?,
            };
            self.progress().ending = ending;
            self.turn.commit().await?;
        }
    }

    /// Asks the model once more. Returns how the turn ends, if it does.
    async fn step(&mut self, access: &Access, system: &str) -> Result<Option<Ending>, Error> {
        let (
            spec,
            Progress {
                usage, requests, ..
            },
        ) = (
            &self.turn.chat.spec.agent.builtin,
            &self.turn.cursor.progress,
        );
        let spent = |reason, what: String| Ending {
            message: Some(format!(
                "this turn has used its budget of {what}; send a message to go on"
            )),
            ..Ending::new(reason)
        };
        match (
            crate::model_access::budget_tokens(spec),
            crate::model_access::max_steps(spec),
        ) {
            (budget, _) if usage.fresh() >= budget => {
                return Ok(Some(spent(
                    StopReason::MaxTokens,
                    format!("{budget} tokens"),
                )));
            }
            (_, steps) if *requests >= steps => {
                return Ok(Some(spent(
                    StopReason::MaxTurnRequests,
                    format!("{steps} steps"),
                )));
            }
            _ => {}
        }
        let answer = match self.answer_within_context(access, system).await? {
            Ok(answer) => answer,
            Err(ending) => return Ok(Some(ending)),
        };
        let has_calls = answer
            .parts
            .iter()
            .any(|part| matches!(part, Part::Call(_)));
        let mut parts = answer.parts;
        if answer.stop == Some(Stop::MaxTokens)
            && let Some(Part::Call(cut)) = parts.last_mut()
            && cut.arguments.is_empty()
        {
            cut.arguments = "{".into();
        }
        if parts
            .iter()
            .any(|part| !matches!(part, Part::Thinking { .. }))
        {
            self.add(Role::Assistant, parts);
        }
        if answer.usage.total() > 0 {
            self.progress().context = (answer.usage.total(), self.messages.len());
        }
        Ok(match answer.stop {
            Some(Stop::Refusal) => Some(Ending::new(StopReason::Refusal)),
            _ if has_calls => None,
            Some(Stop::MaxTokens) => Some(Ending::new(StopReason::MaxTokens)),
            Some(Stop::Interrupted) => Some(Ending::error(
                "the model's server stopped the answer midway",
            )),
            Some(Stop::Done) | None => Some(Ending::new(StopReason::EndTurn)),
        })
    }
}

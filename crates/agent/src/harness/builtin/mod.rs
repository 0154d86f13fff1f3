//! The `builtin` harness: the model's loop runs on the host, and the sandbox only runs its calls.
//!
//! Each step is committed with its events, so a new server goes on where the last one stopped. A
//! call is marked as begun before it is made. If its outcome is then lost, the model is told so,
//! and the call is never made again on its behalf.
//!
//! The loop alternates between two kinds of step:
//!
//! - Asking the model: [`compact`] keeps the chat within the model's context, and [`request`]
//!   streams the answer.
//! - Making one of its calls: [`call`] parses it with [`tools`], waits for [`approval`], and
//!   carries it out with [`command`] or [`file_tools`], in the [`workspace`].

mod approval;
mod call;
mod command;
mod compact;
mod error;
mod file_tools;
mod pictures;
mod request;
mod text;
mod tools;
mod workspace;

use std::sync::Arc;

use dormouse_chat::{Ending, LoopSpec, StopReason};
use dormouse_model::{Answer, Call, Message, Part, Role, Stop};
use dormouse_sandbox::{Lease, Sandbox};
use jiff::Timestamp;

use self::compact::StepOutcome;
use crate::error::Error;
use crate::model_access::{self, Access};
use crate::turn::{ContextSize, LoopProgress, Turn};
use crate::{briefing, files};

const SYSTEM_PROMPT: &str = "\
You are an agent that works for one person, who mostly writes from a phone. Keep your answers \
short and plain.

You have a Linux computer of your own, which keeps its files and sleeps when you do not use it. \
Answer from what you know when that is enough. When a job needs doing, do it with your tools, \
check the result, and then say what you did. A Markdown link to a file's absolute path lets the \
user download it.";

/// One turn of the model's loop.
struct AgentLoop<'a, 'turn> {
    turn: &'a mut Turn<'turn>,
    sandbox: Arc<Sandbox>,
    /// The lease on the sandbox, which the first call that needs the sandbox takes.
    lease: &'a mut Option<Lease>,
    /// The chat's steps: the messages to and from the model, including those not yet stored.
    messages: Vec<Message>,
}

/// Runs a turn. `lease` is left with a lease on the sandbox if the turn has work there to save.
pub async fn run(
    turn: &mut Turn<'_>,
    sandbox: Arc<Sandbox>,
    lease: &mut Option<Lease>,
) -> Result<Ending, Error> {
    let messages = turn.context.store.steps(&turn.chat.id).await?;
    let mut agent = AgentLoop {
        turn,
        sandbox,
        lease,
        messages,
    };
    let mut ending = agent.run_to_end().await?;
    agent.hold_sandbox_for_saving();
    ending.usage = Some(agent.progress().usage);
    Ok(ending)
}

impl AgentLoop<'_, '_> {
    fn progress(&self) -> &LoopProgress {
        &self.turn.cursor.progress
    }

    fn progress_mut(&mut self) -> &mut LoopProgress {
        &mut self.turn.cursor.progress
    }

    fn settings(&self) -> &LoopSpec {
        &self.turn.chat.spec.agent.builtin
    }

    /// Adds a step to the chat. It is stored with the next commit.
    fn add_message(&mut self, role: Role, parts: Vec<Part>) {
        let message = Message { role, parts };
        self.turn.new_steps.push(message.clone());
        self.messages.push(message);
    }

    /// The index of the model's last message.
    fn last_answer_index(&self) -> Option<usize> {
        self.messages
            .iter()
            .rposition(|message| message.role == Role::Assistant)
    }

    async fn run_to_end(&mut self) -> Result<Ending, Error> {
        let access = self.model_access().await?;
        let instructions = briefing::for_chat(self.turn.context, &self.turn.chat).await?;
        let system = format!("{SYSTEM_PROMPT}\n\n{instructions}");

        if !self.turn.is_delivered() {
            self.deliver().await?;
        }
        if self.progress().is_answering {
            self.progress_mut().is_answering = false;
            self.turn.discard_draft();
            self.turn
                .notice("the server stopped while the model was answering, so it is asked again");
        }

        loop {
            if let Some(ending) = &self.progress().ending {
                return Ok(ending.clone());
            }
            let ending = self.step(&access, system.trim_end()).await?;
            self.progress_mut().ending = ending;
            self.turn.commit().await?;
        }
    }

    /// Finds the model and its key. The chat stays with the API that it has used so far.
    async fn model_access(&mut self) -> Result<Access, Error> {
        let mut agent = self.turn.chat.spec.agent.clone();
        agent.builtin.api = agent.builtin.api.or(self.progress().api);
        let access = model_access::access(self.turn.context, &self.turn.chat.owner, &agent).await?;
        self.progress_mut().api = Some(access.model.api);
        Ok(access)
    }

    /// What the turn has written is saved and synced at its end, unless a sleep has done that.
    fn hold_sandbox_for_saving(&mut self) {
        self.lease
            .take_if(|lease| lease.guest.why_stopping().is_some());
        if self.lease.is_none() && self.progress().has_woken {
            *self.lease = self.sandbox.hold();
        }
    }

    /// Adds the turn's message to the steps.
    async fn deliver(&mut self) -> Result<(), Error> {
        self.fail_leftover_calls();

        let is_first = self.messages.is_empty();
        let memory = &self.turn.context.memory;
        let recalled = memory
            .briefing(&self.turn.chat, &self.turn.text, is_first)
            .await;
        let parts = self.user_message(&recalled);
        self.add_message(Role::User, parts);

        let cursor = &mut self.turn.cursor;
        cursor
            .progress
            .undelivered
            .extend_from_slice(&self.turn.files);
        cursor.delivered = true;
        cursor.process = None;
        self.turn.commit().await
    }

    /// Gives a result to each call that an earlier turn left without one.
    fn fail_leftover_calls(&mut self) {
        while let Some(call) = self.next_call() {
            let text = if self.progress().begun {
                "The turn ended during this call, and its outcome is unknown."
            } else {
                "The turn ended before this call was made."
            };
            self.progress_mut().begun = false;
            let result = Part::Result {
                call: call.id,
                failed: true,
                text: text.into(),
            };
            self.add_message(Role::User, vec![result]);
        }
    }

    /// The turn's message as the model gets it: its pictures, `preamble`, the time and its text.
    ///
    /// The time is here since in the system prompt it would spoil the API's cache.
    fn user_message(&self, preamble: &str) -> Vec<Part> {
        let mut parts = Vec::new();
        let mut text = self.turn.text.clone();
        for file in &self.turn.files {
            text += &format!("\n[Attached: {}]", files::path_in_sandbox(file));
            if file.image {
                parts.push(Part::Image {
                    id: file.id.clone(),
                    content: None,
                });
            }
        }

        let zone = self.turn.context.memory.zone(&self.turn.chat);
        let now = Timestamp::now().to_zoned_datetime(zone);
        let header = format!(
            "{preamble}[It is {}]",
            now.strftime("%A %Y-%m-%d %H:%M, %:Q")
        );
        parts.push(Part::Text { text: header });
        parts.push(Part::Text { text });
        parts
    }

    /// The first call in the model's last message that has no result.
    fn next_call(&self) -> Option<Call> {
        let recent = &self.messages[self.last_answer_index()?..];
        for part in recent.iter().flat_map(|message| &message.parts) {
            if let Part::Call(call) = part
                && !has_result(recent, &call.id)
            {
                return Some(call.clone());
            }
        }
        None
    }

    /// Makes the next call, or else asks the model. Returns how the turn ends, if it does.
    async fn step(&mut self, access: &Access, system: &str) -> Result<Option<Ending>, Error> {
        // A call that has begun must be followed to its result, even after a cancel.
        if !self.progress().begun && self.turn.is_cancelled().await? {
            return Ok(Some(Ending::cancelled()));
        }
        if let Some(call) = self.next_call() {
            self.make_call(&call).await?;
            return Ok(None);
        }
        if let Some(ending) = self.ending_if_over_budget() {
            tracing::info!(reason = ending.reason.as_str(), "turn has used its budget");
            return Ok(Some(ending));
        }
        match self.ask_within_context(access, system).await? {
            StepOutcome::Answered(answer) => Ok(self.record_answer(answer)),
            StepOutcome::Ended(ending) => Ok(Some(ending)),
        }
    }

    fn ending_if_over_budget(&self) -> Option<Ending> {
        let max_tokens = model_access::budget_tokens(self.settings());
        if self.progress().usage.fresh() >= max_tokens {
            return Some(over_budget(
                StopReason::MaxTokens,
                &format!("{max_tokens} tokens"),
            ));
        }
        let max_steps = model_access::max_steps(self.settings());
        if self.progress().requests >= max_steps {
            return Some(over_budget(
                StopReason::MaxTurnRequests,
                &format!("{max_steps} steps"),
            ));
        }
        None
    }

    /// Adds the model's answer to the steps. Returns how the turn ends, if it does.
    fn record_answer(&mut self, answer: Answer) -> Option<Ending> {
        let Answer {
            mut parts,
            stop,
            usage,
        } = answer;
        let has_calls = parts.iter().any(|part| matches!(part, Part::Call(_)));

        // A call that was cut off before its arguments must read as malformed, not as having none.
        if stop == Some(Stop::MaxTokens)
            && let Some(Part::Call(call)) = parts.last_mut()
            && call.arguments.is_empty()
        {
            call.arguments = "{".into();
        }
        let is_only_thinking = parts
            .iter()
            .all(|part| matches!(part, Part::Thinking { .. }));
        if !is_only_thinking {
            self.add_message(Role::Assistant, parts);
        }
        if usage.total() > 0 {
            let size = ContextSize {
                tokens: usage.total(),
                messages: self.messages.len(),
            };
            self.progress_mut().context_size = size;
        }

        match stop {
            Some(Stop::Refusal) => Some(Ending::new(StopReason::Refusal)),
            _ if has_calls => None,
            Some(Stop::MaxTokens) => Some(Ending::new(StopReason::MaxTokens)),
            Some(Stop::Interrupted) => Some(Ending::error(
                "the model's server stopped the answer midway",
            )),
            Some(Stop::Done) | None => Some(Ending::new(StopReason::EndTurn)),
        }
    }
}

fn has_result(messages: &[Message], call_id: &str) -> bool {
    let mut parts = messages.iter().flat_map(|message| &message.parts);
    parts.any(|part| matches!(part, Part::Result { call, .. } if call == call_id))
}

fn over_budget(reason: StopReason, budget: &str) -> Ending {
    let message = format!("this turn has used its budget of {budget}; send a message to go on");
    Ending {
        message: Some(message),
        ..Ending::new(reason)
    }
}

//! Takes one of the model's calls from its announcement, through its approval, to its result.

use dormouse_base::clip;
use dormouse_chat::Event;
use dormouse_model::{Call, Part, Role};
use dormouse_sandbox as sandbox;
use serde_json::Value;

use super::AgentLoop;
use super::error::CallError;
use super::file_tools::FileContent;
use super::text::Edit;
use super::tools::{self, Action};
use crate::error::Error;

const MAX_TITLE: usize = 1024;
/// The most bytes of a call's arguments that go into the log.
const MAX_LOGGED_INPUT: usize = 64 * 1024;

/// What the model is told of a call.
struct CallResult {
    text: String,
    failed: bool,
    /// The id of the chat's file with the picture that the call has read.
    picture: Option<String>,
}

impl CallResult {
    fn success(text: String) -> Self {
        Self {
            text,
            failed: false,
            picture: None,
        }
    }

    fn failure(text: String) -> Self {
        Self {
            text,
            failed: true,
            picture: None,
        }
    }
}

impl AgentLoop<'_, '_> {
    /// Makes a call, or takes it up after a restart. Its result is left for the caller to commit.
    pub(super) async fn make_call(&mut self, call: &Call) -> Result<(), Error> {
        let id = self.id_in_log();
        let action = Action::parse(call);
        if !self.progress().shown {
            self.announce(&id, call, action.as_ref().ok()).await?;
        }
        let result = match action {
            Ok(action) => self.result_of(&id, action).await?,
            Err(invalid) => CallResult::failure(invalid.to_string()),
        };
        self.record_result(id, call, result);
        Ok(())
    }

    /// The current call's id in the log. Some models give a call the same id in every answer.
    fn id_in_log(&self) -> String {
        let requests = self.progress().requests;
        format!("{}-{requests}-{}", self.turn.seq, self.messages.len())
    }

    /// Puts a call in the log. `action` is `None` if the call is invalid.
    async fn announce(
        &mut self,
        id: &str,
        call: &Call,
        action: Option<&Action>,
    ) -> Result<(), Error> {
        let (title, kind) = match action {
            Some(action) => (action.title(), action.kind()),
            None => (call.name.clone(), "other"),
        };
        self.progress_mut().shown = true;
        self.turn.emit(Event::ToolCall {
            id: id.to_owned(),
            title: clip(&title, MAX_TITLE),
            kind: Some(kind.into()),
            input: Some(input_for_log(call)),
        });
        self.turn.commit().await
    }

    /// Carries out an action. An `Err` is a failure that the runner must handle, not the model.
    async fn result_of(&mut self, id: &str, action: Action) -> Result<CallResult, Error> {
        let is_resumed = self.progress().begun;
        let error = match self.carry_out(id, action).await {
            Ok(result) => return Ok(result),
            Err(CallError::Host(Error::Sandbox(error))) => self.classify(error, is_resumed),
            Err(error) => error,
        };
        match error {
            CallError::Failed(text) => Ok(CallResult::failure(text)),
            CallError::Host(error) => Err(error),
        }
    }

    /// Decides whether a sandbox's error holds up the turn, or becomes the call's result.
    ///
    /// `is_resumed` says that the call had begun before this attempt at it.
    fn classify(&self, error: sandbox::Error, is_resumed: bool) -> CallError {
        let has_begun = self.progress().begun;
        let is_asleep = self
            .lease
            .as_ref()
            .is_some_and(|lease| lease.guest.is_suspended());
        let is_worth_waiting = match &error {
            sandbox::Error::ShuttingDown => true,
            sandbox::Error::NoRoom | sandbox::Error::Quota(_) => has_begun || self.turn.may_wait(),
            sandbox::Error::Stalled => has_begun,
            _ => false,
        };
        if is_asleep || is_worth_waiting {
            return CallError::Host(error.into());
        }

        let is_refusal = matches!(error, sandbox::Error::Guest(_) | sandbox::Error::Invalid(_));
        let is_refused_outright = is_refusal && !is_resumed;
        if has_begun && !is_refused_outright {
            return CallError::outcome_unknown(error);
        }
        CallError::failed(error)
    }

    async fn carry_out(&mut self, id: &str, action: Action) -> Result<CallResult, CallError> {
        if self.progress().begun {
            // A command can be found again in the guest, but a write leaves nothing to follow.
            if !matches!(action, Action::Run { .. }) {
                let reason = "the server stopped while the file was being written";
                return Err(CallError::outcome_unknown(reason));
            }
        } else if !self.is_approved(&action).await? {
            return Err(CallError::failed(
                "The user did not allow this, so it was not done.",
            ));
        }

        let guest = self.wake_guest().await?;
        let text = match action {
            Action::Run {
                command,
                timeout_seconds,
            } => {
                self.run_command(&guest, id, &command, timeout_seconds)
                    .await?
            }
            Action::Read {
                path,
                first_line,
                lines,
            } => match self.read_file(&guest, &path, first_line, lines).await? {
                FileContent::Text(excerpt) => excerpt,
                FileContent::Picture { file_id } => {
                    return Ok(CallResult {
                        picture: Some(file_id),
                        ..CallResult::success("The picture follows.".into())
                    });
                }
            },
            Action::Write { path, content } => self.write_file(&guest, id, &path, &content).await?,
            Action::Edit {
                path,
                old,
                new,
                all,
            } => {
                let edit = Edit {
                    old: &old,
                    new: &new,
                    all,
                };
                self.edit_file(&guest, id, &path, edit).await?
            }
        };
        Ok(CallResult::success(text))
    }

    /// Adds the result to the log and to the steps, and clears the cursor for the next call.
    fn record_result(&mut self, id: String, call: &Call, result: CallResult) {
        self.turn.emit(Event::ToolResult {
            id,
            failed: result.failed,
            output: result.text.clone(),
        });

        let mut parts = vec![Part::Result {
            call: call.id.clone(),
            failed: result.failed,
            text: result.text,
        }];
        if let Some(id) = result.picture {
            parts.push(Part::Image { id, content: None });
        }
        self.add_message(Role::User, parts);

        let progress = self.progress_mut();
        progress.shown = false;
        progress.approval = None;
        progress.begun = false;
        self.turn.cursor.process = None;
    }
}

/// A call's arguments as JSON, or the start of their text if they are malformed or too long.
fn input_for_log(call: &Call) -> Value {
    match tools::arguments(call) {
        Ok(arguments) if call.arguments.len() <= MAX_LOGGED_INPUT => arguments,
        _ => clip(&call.arguments, MAX_LOGGED_INPUT).into(),
    }
}

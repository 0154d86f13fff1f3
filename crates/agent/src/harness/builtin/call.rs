//! The model's four tools, and one call of them from its approval to its result.

use dormouse_chat::{Choice, Outcome, Question, Topic};
use dormouse_link::message::Transfer;
use dormouse_model::{Call, Part, Role, Tool};
use dormouse_sandbox::{self as sandbox, Guest, Lease};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Loop;
use super::text::{MAX_FILE, MAX_LINES, excerpt, replace};
use super::think::MAX_PICTURE;
use crate::error::Error;
use crate::harness::diff;
use dormouse_base::{ApprovalId, clip};
use dormouse_chat::{Approve, Event, image_type};

const MAX_SHOWN: usize = 64 * 1024;
const ALLOW: &str = "allow";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Action {
    Run {
        command: String,
        timeout_seconds: Option<u64>,
    },
    Read {
        path: String,
        first_line: Option<usize>,
        lines: Option<usize>,
    },
    Write {
        path: String,
        content: String,
    },
    Edit {
        path: String,
        old: String,
        new: String,
        #[serde(default)]
        all: bool,
    },
}

pub fn tools() -> Vec<Tool> {
    let text = |about: &str| json!({"type": "string", "description": about});
    let tool = |name, description, required: &[&str], properties: Value| Tool {
        name,
        description,
        schema: json!({"type": "object", "properties": properties, "required": required}),
    };
    let path = text("Absolute, or from the working folder");
    vec![
        tool(
            "run",
            "Run a bash command on your computer, and get its output. Each starts afresh in the working folder.",
            &["command"],
            json!({
                "command": text("It has no stdin"),
                "timeout_seconds": {"type": "integer", "description": "600 unless you say"},
            }),
        ),
        tool(
            "read",
            "Read a text file, or look at a picture.",
            &["path"],
            json!({
                "path": path, "first_line": {"type": "integer", "description": "From 1"}, "lines": {"type": "integer"},
            }),
        ),
        tool(
            "write",
            "Make or replace a file, and the folders above it.",
            &["path", "content"],
            json!({"path": path, "content": text("All of it")}),
        ),
        tool(
            "edit",
            "Replace a piece of a text file.",
            &["path", "old", "new"],
            json!({
                "path": path, "old": text("Exactly as it stands, and only once unless `all` is set"), "new": text("What takes its place"), "all": {"type": "boolean"},
            }),
        ),
    ]
}

/// Why a call has no plain result.
pub enum Miss {
    /// For the model to read.
    Failed(String),
    Ours(Error),
}

impl<E: Into<Error>> From<E> for Miss {
    fn from(error: E) -> Self {
        Self::Ours(error.into())
    }
}

pub fn unknown(why: impl std::fmt::Display) -> Miss {
    Miss::Failed(format!(
        "The outcome is unknown: {why}. It was not repeated, and may have been carried out; check before you repeat it."
    ))
}

/// One call of `tools`, which asks for itself. Nothing in it can run anything else.
fn is_only_tools(command: &str) -> bool {
    let mut quote = None;
    let is_plain = |letter: char| match (quote, letter) {
        (None, '\'' | '"') => quote.replace(letter).is_none(),
        (Some(open), _) if open == letter => quote.take().is_some(),
        (Some('\''), _) => true,
        (Some(_), _) => !"$`\\".contains(letter),
        (None, _) => letter.is_alphanumeric() || " -_./:=@,+".contains(letter),
    };
    // Whoever can type into a desktop can run anything.
    let works_desktop = |rest: &str| {
        let only_looks = ["desktop screenshot", "desktop windows"]
            .iter()
            .any(|start| rest.starts_with(start));
        !only_looks
            && rest
                .replace(|letter: char| !letter.is_alphabetic(), "")
                .to_lowercase()
                .contains("desktop")
    };
    command
        .trim()
        .strip_prefix("tools ")
        .is_some_and(|rest| !works_desktop(rest) && rest.chars().all(is_plain))
}

impl Action {
    fn of(call: &Call) -> Result<Self, String> {
        let Some(tool) = tools().into_iter().find(|tool| tool.name == call.name) else {
            return Err(format!(
                "There is no tool `{}`. There are run, read, write and edit; all else is the command `tools`.",
                clip(&call.name, 80)
            ));
        };
        let wrong = |why| {
            format!(
                "The arguments are malformed, so nothing was done: {why}. If they were cut off, send less at once. They must be JSON that fits {}",
                tool.schema
            )
        };
        serde_json::from_value(json!({tool.name: call.input().map_err(&wrong)?}))
            .map_err(|error| wrong(error.to_string()))
    }

    /// Its title, and its kind in ACP's words.
    fn name(&self) -> (String, &'static str) {
        match self {
            Self::Run { command, .. } => (command.clone(), "execute"),
            Self::Read { path, .. } => (format!("Read {path}"), "read"),
            Self::Write { path, .. } => (format!("Write {path}"), "edit"),
            Self::Edit { path, .. } => (format!("Edit {path}"), "edit"),
        }
    }

    /// All that it would do. `None` for what needs no approval.
    fn detail(&self) -> Option<String> {
        let patch = |path: &str, old, new| {
            format!(
                "--- {}\n{}",
                path.escape_debug(),
                diff::between(path, old, new, usize::MAX).patch
            )
        };
        match self {
            Self::Run { command, .. } => (!is_only_tools(command)).then(|| command.clone()),
            Self::Read { .. } => None,
            Self::Write { path, content } => Some(patch(path, "", content)),
            Self::Edit { path, old, new, .. } => {
                Some(patch(path, &format!("{old}\n"), &format!("{new}\n")))
            }
        }
    }
}

/// Up to `limit` bytes and a little more.
pub async fn download(
    guest: &Guest,
    transfer: Transfer,
    limit: usize,
) -> Result<Vec<u8>, sandbox::Error> {
    let (mut download, mut bytes) = (guest.download(transfer).await?, Vec::new());
    while bytes.len() <= limit
        && let Some(chunk) = download.next().await?
    {
        bytes.extend(chunk);
    }
    Ok(bytes)
}

impl Loop<'_, '_> {
    /// Of a result, in bytes.
    pub(super) fn room(&self) -> usize {
        usize::try_from(crate::model_access::context_tokens(&self.turn.chat.spec.agent.builtin) / 2)
            .unwrap_or(usize::MAX)
            .min(32 * 1024)
    }

    /// Leaves its result for the caller to commit.
    pub(super) async fn act(&mut self, call: &Call) -> Result<(), Error> {
        // Some servers give the same id to a call in every answer.
        let id = format!(
            "{}-{}-{}",
            self.turn.seq,
            self.turn.cursor.progress.requests,
            self.messages.len()
        );
        let action = Action::of(call);
        if !std::mem::replace(&mut self.progress().shown, true) {
            let (title, kind) = action
                .as_ref()
                .map_or((call.name.clone(), "other"), Action::name);
            let input = call
                .input()
                .ok()
                .filter(|_| call.arguments.len() <= MAX_SHOWN)
                .unwrap_or_else(|| clip(&call.arguments, MAX_SHOWN).into());
            self.turn.emit(Event::ToolCall {
                id: id.clone(),
                title: clip(&title, 1024),
                kind: Some(kind.into()),
                input: Some(input),
            });
            self.turn.commit().await?;
        }
        let (mut pictures, was_begun) = (Vec::new(), self.progress().begun);
        let done = match action {
            Ok(action) => self.carry_out(&id, action, &mut pictures).await,
            Err(why) => Err(Miss::Failed(why)),
        };
        let is_asleep = self
            .held
            .as_ref()
            .is_some_and(|lease| lease.guest.is_suspended());
        let done = match done {
            Err(Miss::Ours(Error::Sandbox(error))) if !is_asleep => Err(match error {
                sandbox::Error::ShuttingDown => return Err(error.into()),
                sandbox::Error::NoRoom | sandbox::Error::Quota(_)
                    if self.progress().begun || self.turn.may_wait() =>
                {
                    return Err(error.into());
                }
                sandbox::Error::Stalled if self.progress().begun => return Err(error.into()),
                sandbox::Error::Guest(_) | sandbox::Error::Invalid(_) if !was_begun => {
                    Miss::Failed(error.to_string())
                }
                error if self.progress().begun => unknown(error),
                error => Miss::Failed(error.to_string()),
            }),
            done => done,
        };
        let (failed, text) = match done {
            Ok(text) => (false, text),
            Err(Miss::Failed(text)) => (true, text),
            Err(Miss::Ours(error)) => return Err(error),
        };
        self.turn.emit(Event::ToolResult {
            id,
            failed,
            output: text.clone(),
        });
        self.add(
            Role::User,
            [
                vec![Part::Result {
                    call: call.id.clone(),
                    failed,
                    text,
                }],
                pictures,
            ]
            .concat(),
        );
        let progress = self.progress();
        (progress.shown, progress.approval, progress.begun) = (false, None, false);
        self.turn.cursor.process = None;
        Ok(())
    }

    async fn is_approved(&mut self, action: &Action) -> Result<bool, Error> {
        let Some(detail) = action
            .detail()
            .filter(|_| self.turn.chat.spec.agent.approve == Approve::Ask)
        else {
            return Ok(true);
        };
        if self.progress().approval.is_none() {
            let options = [
                (ALLOW, "Allow", "allow_once"),
                ("reject", "Reject", "reject_once"),
            ];
            let options = options
                .map(|(id, name, kind)| Choice {
                    id: id.into(),
                    name: name.into(),
                    kind: kind.into(),
                })
                .into();
            let question = Question {
                title: clip(&action.name().0, 1024),
                detail: Some(detail),
                options,
                rule: None,
                image: None,
            };
            let approval = self
                .progress()
                .approval
                .insert(ApprovalId::generate())
                .clone();
            self.turn.emit(Event::ApprovalRequested {
                approval: approval.into(),
                question,
            });
            self.turn.commit().await?;
        }
        let approval = self
            .progress()
            .approval
            .clone()
            .expect("it has just been asked");
        loop {
            match self
                .turn
                .context
                .approvals
                .outcome(&self.turn.chat.id, Topic::Turn, &approval)
                .await?
            {
                Some(outcome) => {
                    return Ok(outcome
                        == Outcome::Selected {
                            option: ALLOW.into(),
                        });
                }
                None if self.turn.is_cancelled().await? => self.turn.cancel_approvals().await?,
                // A person may take hours, and the sandbox can sleep meanwhile.
                None => {
                    *self.held = None;
                    self.turn.signalled().await;
                }
            }
        }
    }

    /// Wakes the sandbox if this turn has not, and gives it what it lacks.
    pub(super) async fn guest(&mut self) -> Result<Guest, Miss> {
        if let Some(lease) = self.held.as_ref().filter(|lease| {
            lease.guest.why_stopping().is_none() && self.turn.cursor.progress.has_woken
        }) {
            return Ok(lease.guest.clone());
        }
        *self.held = None;
        let sandbox = self.sandbox.clone();
        let woken = if self.progress().begun {
            sandbox.unstalled().await;
            Some(sandbox.wake().await)
        } else {
            self.turn
                .unless_cancelled(sandbox.wake_for_new_work())
                .await?
        };
        let lease: &Lease = self.held.insert(woken.ok_or_else(|| {
            Miss::Failed("The user stopped the turn before this call was made.".into())
        })??);
        let (chats, files) = (
            self.turn.context,
            std::mem::take(&mut self.turn.cursor.progress.undelivered),
        );
        if let Err(error) =
            crate::files::copy_into_sandbox(chats, &self.turn.chat, &files, lease).await
        {
            self.turn.notice(format!(
                "a message's files could not be put in the sandbox: {}",
                error.chain()
            ));
        }
        if self.turn.chat.spec.memory.is_some()
            && !self.turn.cursor.progress.begun
            && let Err(why) = chats.memory.refresh(lease).await
        {
            self.turn
                .notice(format!("/memory is not up to date: {why}"));
        }
        self.turn.cursor.progress.has_woken = true;
        Ok(lease.guest.clone())
    }

    pub(super) fn transfer(&self, path: &str) -> Transfer {
        let folder = self
            .turn
            .chat
            .spec
            .checkout
            .as_ref()
            .map(|checkout| &checkout.folder)
            .or(self.sandbox.spec.image.workdir.as_ref());
        let path = match (path.strip_prefix("~/"), folder) {
            (Some(in_home), _) => in_home.into(),
            (None, Some(folder)) if !path.starts_with('/') => format!("{folder}/{path}"),
            _ => path.to_owned(),
        };
        Transfer {
            path: path.into_bytes().into(),
            user: self.sandbox.spec.user.clone(),
            ..Transfer::default()
        }
    }

    async fn load(&self, guest: &Guest, path: &str) -> Result<Vec<u8>, Miss> {
        let bytes = download(guest, self.transfer(path), MAX_FILE).await?;
        (bytes.len() <= MAX_FILE).then_some(bytes).ok_or_else(|| {
            Miss::Failed(format!(
                "The file is over {} MiB. Use a command on it.",
                MAX_FILE >> 20
            ))
        })
    }

    async fn carry_out(
        &mut self,
        id: &str,
        action: Action,
        pictures: &mut Vec<Part>,
    ) -> Result<String, Miss> {
        if !self.progress().begun && !self.is_approved(&action).await? {
            return Err(Miss::Failed(
                "The user did not allow this, so it was not done.".into(),
            ));
        }
        if self.progress().begun && !matches!(action, Action::Run { .. }) {
            return Err(unknown(
                "the server stopped while the file was being written",
            ));
        }
        let guest = self.guest().await?;
        let (path, old, new) = match action {
            Action::Run {
                command,
                timeout_seconds,
            } => return self.run(&guest, id, &command, timeout_seconds).await,
            Action::Read {
                path,
                first_line,
                lines,
            } => {
                let bytes = self.load(&guest, &path).await?;
                if image_type(&bytes).is_none() {
                    return excerpt(
                        &bytes,
                        first_line.unwrap_or(1).max(1),
                        lines.unwrap_or(MAX_LINES),
                        self.room(),
                    );
                }
                if bytes.len() as u64 > MAX_PICTURE {
                    return Err(Miss::Failed(
                        "The picture is over 3.7 MB. Make a smaller copy.".into(),
                    ));
                }
                let file = crate::files::add(self.turn.context, &self.turn.chat.id, &path, bytes)
                    .await
                    .map_err(|error| Miss::Failed(error.chain()))?;
                pictures.push(Part::Image {
                    id: file.id.clone(),
                    content: None,
                });
                self.turn.emit(Event::AgentFile { file });
                return Ok("The picture follows.".into());
            }
            Action::Write { path, content } => {
                let old = self
                    .load(&guest, &path)
                    .await
                    .ok()
                    .and_then(|bytes| String::from_utf8(bytes).ok());
                (path, old.unwrap_or_default(), content)
            }
            Action::Edit {
                path,
                old,
                new,
                all,
            } => {
                let text = String::from_utf8(self.load(&guest, &path).await?).map_err(|_| {
                    Miss::Failed("The file is not UTF-8. Use a command on it.".into())
                })?;
                let edited = replace(&text, &old, &new, all).map_err(Miss::Failed)?;
                (path, text, edited)
            }
        };
        self.progress().begun = true;
        self.turn.commit().await?;
        guest.upload(self.transfer(&path), new.as_bytes()).await?;
        guest.sync().await?;
        self.turn.emit(Event::ToolDiff {
            id: id.into(),
            diffs: vec![diff::between(&path, &old, &new, diff::MAX_PATCHES)],
        });
        Ok(format!("Wrote {} bytes.", new.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lone_call_of_tools_goes_unasked() {
        assert!(is_only_tools(
            r#"tools mail send --to a@b.test --body 'It is $5; "ok"' --subject "Hi; all""#
        ));
        for command in [
            "tools a; rm x",
            "tools desktop launch 'rm x'",
            "tools Desk'_'top type 'rm x' --submit",
            "tools a $(rm x)",
            "tools \"`rm x`\"",
            "tools a\nrm x",
            "tools a >x",
            "toolsmith",
            r#"tools "\" 'a"; rm x #'"#,
        ] {
            assert!(!is_only_tools(command), "{command}");
        }
    }
}

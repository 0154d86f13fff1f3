//! Runs one command. Its output goes to a file in the sandbox, so all of it is kept, whatever becomes of the server.

use std::time::Duration;

use dormouse_link::files::{Entry, Operation};
use dormouse_link::message::{
    ByteBuf, CALLER_VARIABLE, Exit, FailureKind, Mode, Output, Spawn, Status, Stderr, Transfer,
};
use dormouse_sandbox::{self as sandbox, Guest, KILL_GRACE, SIGKILL, SIGTERM};
use tokio::time::{Instant, sleep_until};

use super::Loop;
use super::actions::{Miss, download, unknown};
use crate::turn::ProcessCursor;
use crate::utf8::take_text;
use dormouse_chat::Event;

const SCRIPT: &str = r#"exec >"$2" 2>&1 || exit; if command -v bash >/dev/null; then exec bash -c "$1"; fi; exec sh -c "$1""#;
const USUAL_SECONDS: u64 = 600;
const MAX_SECONDS: u64 = 24 * 3600;
/// How often the output so far is put in the log, and how much of it.
const SHOW_EVERY: Duration = Duration::from_secs(1);
const MAX_SHOWN: u64 = 32 * 1024;

fn file_of(process: &ProcessCursor) -> String {
    format!("/tmp/output-{}.txt", process.id)
}

impl Loop<'_, '_> {
    async fn start(
        &mut self,
        guest: &Guest,
        command: &str,
        seconds: u64,
    ) -> Result<ProcessCursor, Miss> {
        let process = ProcessCursor::new(&guest.boot_id());
        (self.turn.cursor.process, self.progress().begun) = (Some(process.clone()), true);
        self.turn.commit().await?;
        let spawn = Spawn {
            id: process.id.clone(),
            argv: ["/bin/sh", "-c", SCRIPT, "run", command, &file_of(&process)]
                .map(ByteBuf::from)
                .into(),
            env: [(CALLER_VARIABLE.to_owned(), self.turn.chat.id.to_string())].into(),
            stderr: Stderr::Tail,
            // It may wait for an approval, through a sleep.
            mode: Mode::Resident,
            timeout_ms: Some(seconds * 1000),
            ..Spawn::default()
        };
        let cwd = self
            .turn
            .chat
            .spec
            .checkout
            .as_ref()
            .map(|checkout| checkout.folder.clone());
        // A command may have removed the clone.
        if let Some(lease) = &self.held
            && (cwd.is_none()
                || lease
                    .spawn(Spawn {
                        cwd,
                        ..spawn.clone()
                    })
                    .await
                    .is_err())
        {
            lease.spawn(spawn).await?;
        }
        Ok(process)
    }

    pub(super) async fn run(
        &mut self,
        guest: &Guest,
        id: &str,
        command: &str,
        seconds: Option<u64>,
    ) -> Result<String, Miss> {
        let seconds = seconds.unwrap_or(USUAL_SECONDS).clamp(1, MAX_SECONDS);
        let mut process = match self.turn.cursor.process.clone() {
            _ if !self.progress().begun => self.start(guest, command, seconds).await?,
            Some(process) if process.boot_id == guest.boot_id() => process,
            _ => return Err(unknown("the sandbox stopped while the command ran")),
        };
        let mut output = match guest.attach(process.selector(), Some(0)).await {
            Err(sandbox::Error::Guest(failure)) if failure.kind == FailureKind::NotFound => {
                return Err(unknown("the server stopped as the command began"));
            }
            attached => attached?,
        };
        let (file, mut due, mut kill_at) = (file_of(&process), Instant::now() + SHOW_EVERY, None);
        let Exit {
            status,
            stderr_tail,
        } = loop {
            if kill_at.is_none() && self.turn.is_cancelled().await? {
                let _ = guest.signal(process.selector(), SIGTERM).await; // It may have just ended.
                kill_at = Some(Instant::now() + KILL_GRACE);
            }
            tokio::select! {
                biased;
                next = output.next() => if let Output::End(exit) = next? { break exit },
                () = self.turn.signalled() => {}
                () = sleep_until(due) => {
                    if kill_at.is_some_and(|time| time <= Instant::now()) {
                        let _ = guest.signal(process.selector(), SIGKILL).await;
                    }
                    self.show(guest, id, &mut process).await?;
                    due = Instant::now() + SHOW_EVERY;
                }
            }
        };
        let said = match self.collect(guest, &file).await {
            Err(sandbox::Error::Guest(failure)) => {
                format!("{stderr_tail}[Its output cannot be read: {failure}]")
            }
            said => said?,
        };
        // What the model is told has been done must survive a VM that is killed the next moment.
        guest.sync().await?;
        let said = said.trim_end();
        Err(Miss::Failed(
            match status {
                Status::Code(0) => {
                    return Ok(if said.is_empty() {
                        "[No output.]"
                    } else {
                        said
                    }
                    .into());
                }
                _ if kill_at.is_some() => format!("{said}\n[The user stopped it.]"),
                Status::Signal(SIGKILL) => {
                    format!(
                        "{said}\n[It was killed: at its limit of {seconds} s, or for want of RAM.]"
                    )
                }
                status => format!("{said}\n[It ended with {status}.]"),
            }
            .trim_start()
            .into(),
        ))
    }

    async fn part(
        &self,
        guest: &Guest,
        file: &str,
        offset: u64,
        limit: usize,
    ) -> Result<Vec<u8>, sandbox::Error> {
        let mut bytes = download(
            guest,
            Transfer {
                offset,
                ..self.transfer(file)
            },
            limit,
        )
        .await?;
        bytes.truncate(limit);
        Ok(bytes)
    }

    async fn show(
        &mut self,
        guest: &Guest,
        id: &str,
        process: &mut ProcessCursor,
    ) -> Result<(), Miss> {
        let room = usize::try_from(MAX_SHOWN.saturating_sub(process.read)).unwrap_or_default();
        let mut bytes = if room > 4 {
            self.part(guest, &file_of(process), process.read, room)
                .await
                .unwrap_or_default()
        } else {
            Vec::new()
        };
        let (size, text) = (bytes.len(), take_text(&mut bytes));
        if !text.is_empty() {
            process.read += (size - bytes.len()) as u64;
            self.turn.cursor.process = Some(process.clone());
            self.turn.emit(Event::ToolOutput {
                id: id.into(),
                text,
            });
            self.turn.commit().await?;
        }
        Ok(())
    }

    /// All of it, or its start and its end with a note.
    async fn collect(&mut self, guest: &Guest, file: &str) -> Result<String, sandbox::Error> {
        let (room, user) = (self.room(), &self.sandbox.spec.user);
        let start = self.part(guest, file, 0, room + 1).await?;
        if start.len() <= room {
            // The last one is no longer needed, since its result is stored.
            if let Some(path) = self
                .turn
                .cursor
                .progress
                .spent_output
                .replace(file.into())
                .filter(|last| last != file)
            {
                let _ = guest.operate::<()>(user, Operation::Remove { path }).await;
            }
            return Ok(String::from_utf8_lossy(&start).into());
        }
        let size = guest
            .operate::<Entry>(user, Operation::Stat { path: file.into() })
            .await?
            .size;
        let end = self
            .part(guest, file, size.saturating_sub(room as u64 / 2), room / 2)
            .await?;
        let [start, end] = [&start[..room / 2], &end].map(String::from_utf8_lossy);
        Ok(format!(
            "{start}\n[The middle of the output is cut. All {size} bytes of it are in {file}]\n{end}"
        ))
    }
}

//! Runs our scripts in a chat's clone once that is set up, outside the chat's log.

use std::time::Duration;

use dormouse_base::{ChatId, SandboxId, tail};
use dormouse_chat::{Chat, Checkout};
use dormouse_link::message::{Output, Selector, Spawn, Status, Stderr};
use dormouse_sandbox::{Attachment, SIGKILL};

use super::scripts;
use crate::context::Context;
use crate::error::Error;
use crate::turn::Cursor;

/// Once a script has printed more than this, the rest is dropped.
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;
const MAX_ERROR_BYTES: usize = 2000;
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(600);

/// A chat's checkout, for work that makes no sense without one.
pub fn require_checkout(chat: &Chat) -> Result<&Checkout, Error> {
    match &chat.spec.checkout {
        Some(checkout) => Ok(checkout),
        None => Err(Error::Invalid("this chat has no repository".into())),
    }
}

/// Whether the chat has begun to set up its sandbox, and has not finished.
pub async fn is_being_prepared(context: &Context, chat: &ChatId) -> Result<bool, Error> {
    let cursor: Cursor = context.store.cursor(chat).await?;
    match cursor.preparation {
        Some(preparation) => Ok(!preparation.is_done()),
        None => Ok(false),
    }
}

/// A clone that has been set up, in a sandbox that existed when this was made.
pub struct WorkingCopy<'a> {
    context: &'a Context,
    pub checkout: &'a Checkout,
    pub sandbox: &'a SandboxId,
}

impl<'a> WorkingCopy<'a> {
    /// The chat's clone. Fails if the chat has no repository, or its sandbox is not set up.
    pub async fn of(context: &'a Context, chat: &'a Chat) -> Result<Self, Error> {
        let checkout = require_checkout(chat)?;
        let is_set_up = !is_being_prepared(context, &chat.id).await?;
        match &chat.sandbox {
            Some(sandbox) if is_set_up && context.sandbox_of(chat).is_some() => Ok(Self {
                context,
                checkout,
                sandbox,
            }),
            _ => Err(Error::Conflict(
                "the repository has not been set up yet; a message does that".into(),
            )),
        }
    }

    /// Wakes the sandbox, runs a script that must succeed, and returns what it printed.
    ///
    /// That text comes from the guest, so it cannot be trusted.
    pub async fn run(&self, script: &str, variables: &[(&str, &str)]) -> Result<String, Error> {
        let spawn = Spawn {
            stderr: Stderr::Tail,
            ..scripts::command(self.checkout, script, variables)
        };
        let process = Selector::Id(spawn.id.clone());
        let sandbox = self.context.sandboxes.get(self.sandbox)?;
        let lease = sandbox.wake().await?;
        let mut output = lease.spawn_attached(spawn).await?;

        let reading = read_to_end(&mut output);
        if let Ok(printed) = tokio::time::timeout(SCRIPT_TIMEOUT, reading).await {
            return printed;
        }
        // The timeout is what the caller should hear of, even if the kill fails too.
        let _ = lease.guest.signal(process, SIGKILL).await;
        let minutes = SCRIPT_TIMEOUT.as_secs() / 60;
        Err(Error::Git(format!(
            "git did not finish within {minutes} minutes"
        )))
    }
}

async fn read_to_end(output: &mut Attachment) -> Result<String, Error> {
    let mut printed = Vec::new();
    let exit = loop {
        match output.next().await? {
            Output::End(exit) => break exit,
            Output::Data { bytes, .. } if printed.len() <= MAX_OUTPUT_BYTES => {
                printed.extend_from_slice(&bytes);
            }
            Output::Data { .. } | Output::Gap(_) => {}
        }
        output.acknowledge(output.offset).await;
    };

    if exit.status != Status::Code(0) {
        let message = tail(exit.stderr_tail.trim(), MAX_ERROR_BYTES);
        return Err(Error::Git(message.into()));
    }
    Ok(String::from_utf8_lossy(&printed).into_owned())
}

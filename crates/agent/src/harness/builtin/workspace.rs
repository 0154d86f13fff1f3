//! The sandbox as the model's tools use it: woken on demand, with paths from the working folder.

use dormouse_link::message::Transfer;
use dormouse_sandbox::{self as sandbox, Guest, Lease};

use super::AgentLoop;
use super::error::CallError;
use crate::turn::Turn;
use crate::{files, model_access};

/// The most bytes in a call's result, however large the model's context is.
const MAX_RESULT: usize = 32 * 1024;

impl AgentLoop<'_, '_> {
    /// The most bytes of a file or of a command's output that one result may hold.
    pub(super) fn max_result_bytes(&self) -> usize {
        let share = model_access::context_tokens(self.settings()) / 2;
        usize::try_from(share).unwrap_or(usize::MAX).min(MAX_RESULT)
    }

    /// Wakes the sandbox and brings it up to date, unless this turn already holds it awake.
    pub(super) async fn wake_guest(&mut self) -> Result<Guest, CallError> {
        if let Some(lease) = self.lease.as_ref()
            && lease.guest.why_stopping().is_none()
            && self.progress().has_woken
        {
            return Ok(lease.guest.clone());
        }

        *self.lease = None;
        let lease = self.take_lease().await?;
        let lease: &Lease = self.lease.insert(lease);
        bring_up_to_date(self.turn, lease).await;
        self.turn.cursor.progress.has_woken = true;
        Ok(lease.guest.clone())
    }

    async fn take_lease(&mut self) -> Result<Lease, CallError> {
        // A call that has begun needs its sandbox even after a cancel, in order to be stopped.
        if self.progress().begun {
            self.sandbox.unstalled().await;
            return Ok(self.sandbox.wake().await?);
        }
        let waking = self.sandbox.wake_for_new_work();
        match self.turn.unless_cancelled(waking).await? {
            Some(lease) => Ok(lease?),
            None => Err(CallError::failed(
                "The user stopped the turn before this call was made.",
            )),
        }
    }

    /// Describes the upload or download of a file that the model names by `path`.
    pub(super) fn transfer(&self, path: &str) -> Transfer {
        Transfer {
            path: self.resolve(path).into_bytes().into(),
            user: self.sandbox.spec.user.clone(),
            ..Transfer::default()
        }
    }

    /// The guest takes a relative path from the user's home, and the model from its working folder.
    fn resolve(&self, path: &str) -> String {
        if let Some(in_home) = path.strip_prefix("~/") {
            return in_home.to_owned();
        }
        let working_folder = match &self.turn.chat.spec.checkout {
            Some(checkout) => Some(&checkout.folder),
            None => self.sandbox.spec.image.workdir.as_ref(),
        };
        match working_folder {
            Some(folder) if !path.starts_with('/') => format!("{folder}/{path}"),
            _ => path.to_owned(),
        }
    }
}

/// Gives the sandbox the files of recent messages, and the latest state of the chat's memory.
async fn bring_up_to_date(turn: &mut Turn<'_>, lease: &Lease) {
    let context = turn.context;
    let undelivered = std::mem::take(&mut turn.cursor.progress.undelivered);
    if let Err(error) = files::copy_into_sandbox(context, &turn.chat, &undelivered, lease).await {
        turn.notice(format!(
            "a message's files could not be put in the sandbox: {}",
            error.chain()
        ));
    }

    if turn.chat.spec.memory.is_some()
        && !turn.cursor.progress.begun
        && let Err(error) = context.memory.refresh(lease).await
    {
        turn.notice(format!("/memory is not up to date: {error}"));
    }
}

/// Downloads a file until it ends or is past `limit` bytes, so the result may be a little longer.
pub async fn download(
    guest: &Guest,
    transfer: Transfer,
    limit: usize,
) -> Result<Vec<u8>, sandbox::Error> {
    let mut download = guest.download(transfer).await?;
    let mut bytes = Vec::new();
    while bytes.len() <= limit
        && let Some(chunk) = download.next().await?
    {
        bytes.extend(chunk);
    }
    Ok(bytes)
}

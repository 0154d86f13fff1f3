//! What the harnesses share in running processes in the sandbox.

use dormouse_chat::Chat;
use dormouse_link::message::Spawn;
use dormouse_sandbox::{self as sandbox, Lease};
use tokio::time::{Instant, sleep_until};

/// Starts a process in the chat's clone of a repository.
///
/// It starts in the usual folder if the chat has no clone, or if a command has removed that.
pub async fn spawn_in_checkout(
    lease: &Lease,
    chat: &Chat,
    spawn: Spawn,
) -> Result<(), sandbox::Error> {
    if let Some(checkout) = &chat.spec.checkout {
        let in_checkout = Spawn {
            cwd: Some(checkout.folder.clone()),
            ..spawn.clone()
        };
        match lease.spawn(in_checkout).await {
            Ok(_) => return Ok(()),
            Err(error) => tracing::debug!(%error, "cannot start a command in the chat's clone"),
        }
    }
    lease.spawn(spawn).await?;
    Ok(())
}

/// Sleeps until `deadline`, or for ever if there is none.
pub async fn sleep_until_if_set(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

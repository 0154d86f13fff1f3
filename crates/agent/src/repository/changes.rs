//! Shows what a chat has changed in its clone, and makes a pull request of that.
//!
//! Everything that git prints comes from the guest, so none of it is trusted.

use std::time::Duration;

use dormouse_base::clip;
use dormouse_chat::Chat;
use dormouse_forge::{NewPull, Pull};
use dormouse_gateway::is_chat_branch;

use super::diff::{self, Change};
use super::working_copy::{MAX_OUTPUT_BYTES, WorkingCopy};
use super::{branches, scripts, watch};
use crate::context::Context;
use crate::error::Error;

const MAX_BRANCH_BYTES: usize = 255;
const MAX_TITLE: usize = 250;
const MAX_BODY: usize = 60_000;
/// How long the end of a turn waits to learn which branch the clone is on.
const CURRENT_BRANCH_TIMEOUT: Duration = Duration::from_secs(20);

/// How a chat's clone differs from the branch that it started from.
#[derive(Debug, Default)]
pub struct Changes {
    /// The branch that the changes are pushed to.
    pub branch: String,
    /// Whether the branch at the forge lacks some of the changes.
    pub unpushed: bool,
    pub files: Vec<Change>,
    /// Whether more files have changed than are listed.
    pub more: bool,
}

/// The chat's changes, whether they are committed or not. This wakes the sandbox.
pub async fn changes(context: &Context, chat: &Chat) -> Result<Changes, Error> {
    let clone = WorkingCopy::of(context, chat).await?;
    // The extra byte shows that the diff was cut off.
    let limit = (MAX_OUTPUT_BYTES + 1).to_string();
    let variables = [("LIMIT", limit.as_str())];
    let printed = clone.run(scripts::CHANGES, &variables).await?;

    let (branch, rest) = split_first_line(&printed);
    let (push_state, diff_text) = split_first_line(rest);
    let diff = diff::parse(diff_text);
    watch::follow_branch(context, chat, branch).await?;
    Ok(Changes {
        branch: clip(branch, MAX_BRANCH_BYTES),
        unpushed: push_state != "pushed",
        files: diff.files,
        more: diff.has_more_files || diff_text.len() > MAX_OUTPUT_BYTES,
    })
}

fn split_first_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// Commits whatever is not committed, pushes, and opens a pull request unless one is open.
pub async fn publish(
    context: &Context,
    chat: &Chat,
    title: &str,
    body: &str,
) -> Result<Pull, Error> {
    let clone = WorkingCopy::of(context, chat).await?;
    let checkout = clone.checkout;
    let title = title.trim();
    check_description(title, body)?;
    if !context.store.waiting_messages(&chat.id).await?.is_empty() {
        return Err(Error::Conflict(
            "the agent is still working; wait for its turn to end, or stop it".into(),
        ));
    }

    // A bad token or a deleted base branch is reported before anything is committed.
    let forge = context.forges.client(&chat.owner, &checkout.forge).await?;
    forge.repository(checkout.name()).await?;
    forge.check_branch(checkout.name(), &checkout.base).await?;

    let printed = clone.run(scripts::PUBLISH, &[("TITLE", title)]).await?;
    let branch = pushed_branch(&printed)?;
    branches::check_owns(&context.store, &checkout.fence, clone.sandbox, branch).await?;

    let new_pull = NewPull {
        branch,
        base: &checkout.base,
        title,
        body,
    };
    let pull = forge.open_pull(checkout.name(), new_pull).await?;
    tracing::info!(chat = %chat.id, pull = pull.number, "changes published");
    watch::follow_pull(context, &chat.id, branch, pull.clone()).await?;
    Ok(pull)
}

fn check_description(title: &str, body: &str) -> Result<(), Error> {
    let is_one_line = !title.is_empty() && !title.contains(char::is_control);
    if is_one_line && title.len() <= MAX_TITLE && body.len() <= MAX_BODY {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a pull request has a title of one line and up to {MAX_TITLE} bytes, \
         and a text of up to {MAX_BODY}"
    )))
}

/// The branch that [`scripts::PUBLISH`] names in its last line.
fn pushed_branch(printed: &str) -> Result<&str, Error> {
    match printed.lines().next_back() {
        Some(branch) if is_chat_branch(branch) => Ok(branch),
        _ => Err(Error::Git(
            "git did not say which branch it has pushed".into(),
        )),
    }
}

/// Points the chat's watch at the branch that its clone is on.
///
/// Call it when a turn ends: the agent may have moved to another branch, and opened a pull request
/// from that.
pub(crate) async fn follow_current_branch(context: &Context, chat: &Chat) -> Result<(), Error> {
    let asking = current_branch(context, chat);
    // Whatever the agent has done to its clone, the turn must end, so git's failures are survived.
    match tokio::time::timeout(CURRENT_BRANCH_TIMEOUT, asking).await {
        Ok(Ok(branch)) => watch::follow_branch(context, chat, branch.trim_end()).await,
        Ok(Err(_)) | Err(_) => {
            tracing::debug!(chat = %chat.id, "the clone's branch is not known");
            Ok(())
        }
    }
}

async fn current_branch(context: &Context, chat: &Chat) -> Result<String, Error> {
    let clone = WorkingCopy::of(context, chat).await?;
    clone.run(scripts::CURRENT_BRANCH, &[]).await
}

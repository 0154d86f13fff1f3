//! Gives a new chat its [`Checkout`]: the repository, the branches and the folder that it works in.

use dormouse_base::UserId;
use dormouse_chat::{Chat, Checkout, HOME};
use dormouse_gateway::BRANCH_PREFIX;
use dormouse_store::Trigger;

use super::watch::Watch;
use super::working_copy::{is_being_prepared, require_checkout};
use crate::context::Context;
use crate::error::Error;

/// The repository that a new chat is asked to work on.
pub struct RepositoryRequest {
    /// The name of one of the owner's connected forges.
    pub forge: String,
    /// The repository's name at that forge.
    pub name: String,
    /// The branch to start from, if not the repository's default.
    pub branch: Option<String>,
}

/// Gives a new chat its checkout, and returns the watch that is to be stored with the chat.
///
/// The forge is asked at once, so that a bad token or a missing branch fails before there is a
/// chat.
pub(crate) async fn plan_checkout(
    context: &Context,
    chat: &mut Chat,
    wanted: RepositoryRequest,
) -> Result<Trigger<Watch>, Error> {
    let forge = context.forges.client(&chat.owner, &wanted.forge).await?;
    let repository = forge.repository(&wanted.name).await?;
    let name = &repository.full_name;
    let base = match &wanted.branch {
        Some(branch) => branch.trim(),
        None => repository.default_branch.trim(),
    };
    forge.check_branch(name, base).await?;

    let checkout = Checkout {
        fence: forge.fence(&repository),
        base: base.into(),
        branch: format!("{BRANCH_PREFIX}{}", &chat.id[1..9]),
        folder: clone_folder(name),
        start: None,
        kind: forge.account.kind,
        url: format!("{}/{name}.git", forge.account.url()),
        api_url: format!("{}/repos/{name}", forge.account.api_url()),
        placeholder: token_placeholder(context, &chat.owner, &forge.name),
        forge: forge.name,
    };
    let mut watch = Watch::new_trigger(chat, &checkout);
    watch.spec.wakes = true;
    chat.spec.checkout = Some(checkout);
    Ok(watch)
}

/// The folder into which the repository `full_name` is cloned.
fn clone_folder(full_name: &str) -> String {
    // A folder whose name starts with a dot could be taken for a program's settings.
    let without_dot = full_name.replace("/.", "/_");
    let name = without_dot.rsplit('/').next().unwrap_or_default();
    format!("{HOME}/{name}")
}

/// What stands for a forge's token in sandboxes.
///
/// It is the same in all of the owner's chats, since a set-up script may write it into a file.
fn token_placeholder(context: &Context, owner: &UserId, forge: &str) -> String {
    let token = context.store.token(&format!("placeholder {owner} {forge}"));
    format!("dormouse-placeholder-{}", &token[..32])
}

/// Gives a chat that moves into a repository chat's sandbox the same checkout.
///
/// Returns the watch that is to be stored with the chat, which sends it no feedback from the pull
/// request. Returns `None` if no chat in the sandbox has a repository.
pub(crate) async fn share_checkout(
    context: &Context,
    chat: &mut Chat,
) -> Result<Option<Trigger<Watch>>, Error> {
    let chats = context.chats.list(&chat.owner).await?;
    let neighbour = chats
        .into_iter()
        .rfind(|other| other.sandbox == chat.sandbox && other.spec.checkout.is_some());
    let Some(neighbour) = neighbour else {
        return Ok(None);
    };
    // What the new chat did there would end up in the snapshot that other chats start from.
    if is_being_prepared(context, &neighbour.id).await? {
        return Err(Error::Conflict(
            "that sandbox's repository has not been set up yet".into(),
        ));
    }

    let checkout = require_checkout(&neighbour)?;
    chat.spec.checkout = Some(checkout.clone());
    Ok(Some(Watch::new_trigger(chat, checkout)))
}

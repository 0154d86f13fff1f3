//! Joins browsers to agents, sandboxes and chats, of which `dormouse_browser` knows no names.

use dormouse_api::browser::SiteGrant;
use dormouse_api::vault::{VaultEntry, VaultItem};
use dormouse_base::ChatId;
use dormouse_browser::EnteredItem;
use dormouse_store::Principal;

use crate::{Error, Node, Result};

/// In a grant, this stands for every agent.
const EVERY_AGENT: &str = "*";

/// Stores a grant for a site, or removes it if it has no `access`.
///
/// The grant's `agent` is an agent's name, a sandbox's id or name, or `*`.
pub async fn set_site_grant(
    node: &Node,
    principal: &Principal,
    mut grant: SiteGrant,
) -> Result<()> {
    let names_agent = grant.agent == EVERY_AGENT
        || node
            .agent
            .agents
            .get(&principal.owner, &grant.agent)
            .await
            .is_ok();
    if !names_agent {
        let end_user = principal.end_user.as_ref();
        match node
            .sandboxes
            .find_for(&principal.owner, end_user, &grant.agent)
        {
            Ok(sandbox) => grant.agent = sandbox.id.to_string(),
            // The grant of a sandbox that has gone can still be removed.
            Err(_) if grant.access.is_none() => {}
            Err(_) => {
                let message = "you have no agent and no sandbox of that name";
                return Err(Error::Missing(message.into()));
            }
        }
    }

    node.browsers.set_grant(principal, grant).await?;
    Ok(())
}

/// Stores what was entered at a vault link, and tells the agent that asked for it.
pub async fn answer_vault_link(node: &Node, token: &str, entry: VaultEntry) -> Result<()> {
    let answered = node.browsers.vault.answer(token, entry).await?;
    let Some(EnteredItem {
        item,
        chat: Some(chat),
    }) = answered
    else {
        return Ok(());
    };

    // The item is stored, so the answer stands even if the chat has been deleted.

    if let Err(error) = announce_item(node, &chat, &item).await {
        tracing::warn!(%chat, %error, "cannot tell the agent of a new vault item");
    }
    Ok(())
}

async fn announce_item(node: &Node, chat: &ChatId, item: &VaultItem) -> Result<()> {
    let chat = node.agent.chats.by_id(chat).await?;
    let text = format!(
        "The user has entered the {} that you asked for, as item {}. \
         Go on with `tools vault fill`.",
        item.kind.name(),
        item.id
    );
    let key = dormouse_base::new_id('v');
    node.agent.queue.tell_of_call(&chat, &key, text).await?;
    Ok(())
}

//! A builder's end users: who they are, and exporting or erasing all that is held on one.
//!
//! There is no table of end users. One exists for as long as something carries their id. The id
//! may be personal data, such as a mail address, so it is never logged.

mod archive;

use std::collections::BTreeMap;
use std::fs::File;

use dormouse_api::memory::EndUser;
use dormouse_base::{EndUserId, UserId};
use dormouse_chat::Chat;
use dormouse_store::{Principal, User};

use self::archive::Contents;
use crate::{Error, Node, Result};

const MAX_ID_BYTES: usize = 200;

/// Checks an end user's id. Almost any text will do, such as a mail address.
pub fn check_end_user(id: &str) -> Result<EndUserId> {
    let length_fits = (1..=MAX_ID_BYTES).contains(&id.len());
    if !length_fits || id.trim() != id || id.contains(char::is_control) {
        return Err(Error::invalid(format!(
            "an end user's id is from 1 to {MAX_ID_BYTES} bytes, \
             with no control character and no space at its ends"
        )));
    }
    Ok(id.into())
}

/// Whether a user who acts for `acting_for` sees a thing of theirs that belongs to `belongs_to`.
///
/// A builder sees the things of all its end users. Acting for one, it sees only that one's.
pub fn is_visible(acting_for: Option<&EndUserId>, belongs_to: Option<&EndUserId>) -> bool {
    acting_for.is_none() || acting_for == belongs_to
}

/// Lists the end users who have a memory, a sandbox, a chat, a vault or a browser profile here, in
/// the order of their ids.
pub async fn list(node: &Node, owner: &UserId) -> Result<Vec<EndUser>> {
    let mut found = BTreeMap::new();

    for memory in node.memories.all() {
        if memory.owner == *owner
            && let Some(id) = &memory.end_user
        {
            entry(&mut found, id).memory = Some(memory.id.to_string());
        }
    }
    for sandbox in node.sandboxes.list(owner) {
        if let Some(id) = sandbox.spec.end_user() {
            entry(&mut found, &id).sandboxes += 1;
        }
    }
    for chat in node.agent.chats.list(owner).await? {
        if let Some(id) = &chat.spec.end_user {
            entry(&mut found, id).chats += 1;
        }
    }
    // Vaults and browser profiles are not counted, but their holders are listed.
    for id in node.store.end_users_with_sealed_records(owner).await? {
        entry(&mut found, &id);
    }

    Ok(found.into_values().collect())
}

/// Returns an end user's entry in `found`, which is added if it is not there yet.
fn entry<'a>(found: &'a mut BTreeMap<String, EndUser>, id: &str) -> &'a mut EndUser {
    found.entry(id.to_owned()).or_insert_with(|| EndUser {
        id: id.to_owned(),
        ..EndUser::default()
    })
}

/// Writes all that is held on an end user into a tar, and returns it ready to be read.
pub async fn export(node: &Node, owner: &User, id: &EndUserId) -> Result<File> {
    // This comes first, because it brings back a memory that is only in the storage.
    let memory = node.memories.find(&memory_holder(owner, id)).await?;
    let known = list(node, &owner.id).await?;
    if !known.iter().any(|end_user| end_user.id == *id) {
        return Err(Error::Missing("you have no such end user".into()));
    }

    let contents = Contents {
        owner: &owner.id,
        end_user: id,
        memory,
        chats: chats_of(node, &owner.id, id).await?,
    };
    let tar = archive::write(node, contents).await?;
    tracing::info!(user = %owner.id, "end user exported");
    Ok(tar)
}

/// Deletes all that is held on an end user. If this fails halfway, a repeat deletes the rest.
pub async fn erase(node: &Node, owner: &User, id: &EndUserId) -> Result<()> {
    for sandbox in node.sandboxes.list(&owner.id) {
        if sandbox.spec.end_user().as_ref() == Some(id) {
            sandbox.discard().await?;
        }
    }
    for chat in chats_of(node, &owner.id, id).await? {
        dormouse_agent::chats::delete(&node.agent, &chat).await?;
    }
    for snapshot in node.sandboxes.snapshots(&owner.id).await? {
        if snapshot.spec.spec.end_user().as_ref() == Some(id) {
            node.sandboxes.delete_snapshot(&snapshot).await?;
        }
    }

    let principal = Principal {
        owner: owner.id.clone(),
        end_user: Some(id.clone()),
    };
    node.browsers.erase(&principal).await?;
    node.store.erase_idempotency_records(&principal).await?;
    node.tools.erase_end_user(&owner.id, id).await?;
    node.memories.erase(&memory_holder(owner, id)).await?;
    node.store.flush().await?;

    tracing::info!(user = %owner.id, "end user erased");
    Ok(())
}

fn memory_holder(owner: &User, id: &EndUserId) -> dormouse_memory::MemoryKey {
    dormouse_memory::MemoryKey {
        owner: owner.id.clone(),
        owner_name: owner.name.clone(),
        end_user: Some(id.clone()),
    }
}

async fn chats_of(node: &Node, owner: &UserId, id: &EndUserId) -> Result<Vec<Chat>> {
    let mut chats = node.agent.chats.list(owner).await?;
    chats.retain(|chat| chat.spec.end_user.as_ref() == Some(id));
    Ok(chats)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mail_address_is_a_valid_id() {
        assert_eq!(
            check_end_user("ada@example.com").unwrap(),
            "ada@example.com"
        );
    }

    #[test]
    fn malformed_ids_are_refused() {
        let too_long = "a".repeat(MAX_ID_BYTES + 1);
        for id in ["", " ada", "ada ", "a\nda", too_long.as_str()] {
            assert!(check_end_user(id).is_err(), "{id:?}");
        }
    }

    #[test]
    fn a_builder_sees_the_things_of_its_end_users() {
        assert!(is_visible(None, Some(&EndUserId::from("ada"))));
    }

    #[test]
    fn an_end_user_sees_only_their_own_things() {
        let ada = EndUserId::from("ada");
        let bob = EndUserId::from("bob");

        assert!(is_visible(Some(&ada), Some(&ada)));
        assert!(!is_visible(Some(&ada), Some(&bob)));
        assert!(!is_visible(Some(&ada), None));
    }
}

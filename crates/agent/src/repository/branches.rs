//! Which branches a chat may push to: the one that it was given, and those that it was the first to create.
//!
//! A request is known only by the sandbox that it comes from, so chats that share a sandbox share their branches.

use dormouse_gateway::{BRANCH_PREFIX, Fence};
use dormouse_store::{BranchRow, Store, Transaction};

use crate::error::Error;
use dormouse_chat::Chat;

const MAX_BRANCHES: usize = 100;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Own,
    /// No chat has it. It may exist at the forge all the same.
    Unclaimed,
    Taken,
}

/// Names a repository among those of all users.
fn repository_key(fence: &Fence) -> String {
    format!("{}/{}", fence.git.host, fence.repository).to_ascii_lowercase()
}

/// Whether git could not keep both branches: `a` and `a/b` exclude each other, and some file systems ignore case.
fn collides(one: &str, other: &str) -> bool {
    let (one, other) = (
        format!("{}/", one.to_lowercase()),
        format!("{}/", other.to_lowercase()),
    );
    one.starts_with(&other) || other.starts_with(&one)
}

fn standing_among(rows: &[BranchRow], sandbox: &str, branch: &str) -> Standing {
    if rows
        .iter()
        .any(|row| row.sandbox == sandbox && row.name == branch)
    {
        Standing::Own
    } else if rows
        .iter()
        .any(|row| row.sandbox != sandbox && collides(&row.name, branch))
    {
        Standing::Taken
    } else {
        Standing::Unclaimed
    }
}

pub(super) async fn standing(
    store: &Store,
    fence: &Fence,
    sandbox: &str,
    branch: &str,
) -> Result<Standing, Error> {
    Ok(standing_among(
        &store.branches(&repository_key(fence)).await?,
        sandbox,
        branch,
    ))
}

fn not_own(branch: &str) -> Error {
    Error::Conflict(format!(
        "the branch `{branch}` is not this chat's; use the chat's own branch, or a new name under `{BRANCH_PREFIX}`"
    ))
}

pub(super) async fn check_owns(
    store: &Store,
    fence: &Fence,
    sandbox: &str,
    branch: &str,
) -> Result<(), Error> {
    match standing(store, fence, sandbox, branch).await? {
        Standing::Own => Ok(()),
        Standing::Unclaimed | Standing::Taken => Err(not_own(branch)),
    }
}

/// Gives the sandbox's chats a branch that the forge does not have.
pub(super) async fn claim(
    store: &Store,
    fence: &Fence,
    sandbox: &str,
    branch: &str,
) -> Result<(), Error> {
    let repository = repository_key(fence);
    // The rows are read under the transaction, so that only one of two sandboxes gets a name.
    let mut tx = store.begin().await?;
    let rows = store.branches(&repository).await?;
    match standing_among(&rows, sandbox, branch) {
        Standing::Own => return Ok(()),
        Standing::Taken => return Err(not_own(branch)),
        Standing::Unclaimed => {}
    }
    if rows.iter().filter(|row| row.sandbox == sandbox).count() >= MAX_BRANCHES {
        return Err(Error::Conflict(format!(
            "a chat may have {MAX_BRANCHES} branches; use one that this chat has"
        )));
    }
    let chats = store.chats_of_sandbox(sandbox).await?;
    if chats.is_empty() {
        return Err(Error::Conflict(
            "only a chat has branches to push to; start one in this sandbox".into(),
        ));
    }
    for chat in &chats {
        tx.add_branch(&repository, branch, chat).await?;
    }
    Ok(tx.commit().await?)
}

/// Reserves a new chat's first branch, and gives it those of the sandbox that it moves into.
pub async fn reserve_branches(tx: &mut Transaction, chat: &Chat) -> dormouse_store::Result<()> {
    if let Some(checkout) = &chat.spec.checkout {
        tx.add_branch(&repository_key(&checkout.fence), &checkout.branch, &chat.id)
            .await?;
    }
    if let Some(sandbox) = &chat.sandbox {
        tx.share_branches(sandbox, &chat.id).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_would_block_another_chats_branch_is_taken() {
        let row = |name: &str, sandbox: &str| BranchRow {
            name: name.into(),
            sandbox: sandbox.into(),
        };
        let rows = [
            row("dormouse/mine", "ours"),
            row("dormouse/fix/one", "theirs"),
        ];
        for (branch, expected) in [
            ("dormouse/mine", Standing::Own),
            ("dormouse/fix/two", Standing::Unclaimed),
            ("dormouse/fix/one-more", Standing::Unclaimed),
            ("dormouse/fix/one", Standing::Taken),
            ("dormouse/Fix/One", Standing::Taken),
            ("dormouse/fix/one/more", Standing::Taken),
            ("dormouse/fix", Standing::Taken),
        ] {
            assert_eq!(standing_among(&rows, "ours", branch), expected, "{branch}");
        }
    }
}

//! Decides which branches a chat may push to: the one that it was given, and those that it was the
//! first to create.
//!
//! A request is known only by the sandbox that it comes from, so chats that share a sandbox share
//! their branches.

use dormouse_base::SandboxId;
use dormouse_chat::Chat;
use dormouse_gateway::{BRANCH_PREFIX, Fence};
use dormouse_store::{BranchRow, Store, Transaction};

use crate::error::Error;

/// The most branches that one sandbox's chats may have in a repository.
const MAX_BRANCHES: usize = 100;

/// Whose a branch is, as one sandbox sees it.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Ownership {
    Own,
    /// No chat has the branch. It may exist at the forge all the same.
    Unclaimed,
    /// Another sandbox has the branch, or one that collides with it.
    Taken,
}

/// Names a repository among those of all users.
fn repository_key(fence: &Fence) -> String {
    format!("{}/{}", fence.git.host, fence.repository).to_ascii_lowercase()
}

/// Whether git could not keep both branches.
///
/// `a` and `a/b` exclude each other, and some file systems ignore case.
fn collides(one: &str, other: &str) -> bool {
    let one = format!("{}/", one.to_lowercase());
    let other = format!("{}/", other.to_lowercase());
    one.starts_with(&other) || other.starts_with(&one)
}

fn ownership_among(claims: &[BranchRow], sandbox: &SandboxId, branch: &str) -> Ownership {
    let is_own = |claim: &BranchRow| claim.sandbox == *sandbox && claim.name == branch;
    let is_rival = |claim: &BranchRow| claim.sandbox != *sandbox && collides(&claim.name, branch);
    if claims.iter().any(is_own) {
        Ownership::Own
    } else if claims.iter().any(is_rival) {
        Ownership::Taken
    } else {
        Ownership::Unclaimed
    }
}

pub(super) async fn ownership(
    store: &Store,
    fence: &Fence,
    sandbox: &SandboxId,
    branch: &str,
) -> Result<Ownership, Error> {
    let claims = store.branches(&repository_key(fence)).await?;
    Ok(ownership_among(&claims, sandbox, branch))
}

fn not_own(branch: &str) -> Error {
    Error::Conflict(format!(
        "the branch `{branch}` is not this chat's; \
         use the chat's own branch, or a new name under `{BRANCH_PREFIX}`"
    ))
}

pub(super) async fn check_owns(
    store: &Store,
    fence: &Fence,
    sandbox: &SandboxId,
    branch: &str,
) -> Result<(), Error> {
    match ownership(store, fence, sandbox, branch).await? {
        Ownership::Own => Ok(()),
        Ownership::Unclaimed | Ownership::Taken => Err(not_own(branch)),
    }
}

/// Gives the sandbox's chats a branch that the forge does not have.
pub(super) async fn claim(
    store: &Store,
    fence: &Fence,
    sandbox: &SandboxId,
    branch: &str,
) -> Result<(), Error> {
    let repository = repository_key(fence);
    // The claims are read under the transaction, so that only one of two sandboxes gets a name.
    let mut tx = store.begin().await?;
    let claims = store.branches(&repository).await?;
    match ownership_among(&claims, sandbox, branch) {
        Ownership::Own => return Ok(()),
        Ownership::Taken => return Err(not_own(branch)),
        Ownership::Unclaimed => {}
    }

    let owned = claims.iter().filter(|row| row.sandbox == *sandbox).count();
    if owned >= MAX_BRANCHES {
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
    tx.commit().await?;
    tracing::info!(%sandbox, "branch claimed");
    Ok(())
}

/// Reserves a new chat's first branch, and gives the chat those of the sandbox that it moves into.
pub async fn reserve_branches(tx: &mut Transaction, chat: &Chat) -> dormouse_store::Result<()> {
    if let Some(checkout) = &chat.spec.checkout {
        let repository = repository_key(&checkout.fence);
        tx.add_branch(&repository, &checkout.branch, &chat.id)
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
        let claims = [
            row("dormouse/mine", "ours"),
            row("dormouse/fix/one", "theirs"),
        ];
        let ours = SandboxId::from("ours");
        for (branch, expected) in [
            ("dormouse/mine", Ownership::Own),
            ("dormouse/fix/two", Ownership::Unclaimed),
            ("dormouse/fix/one-more", Ownership::Unclaimed),
            ("dormouse/fix/one", Ownership::Taken),
            ("dormouse/Fix/One", Ownership::Taken),
            ("dormouse/fix/one/more", Ownership::Taken),
            ("dormouse/fix", Ownership::Taken),
        ] {
            let found = ownership_among(&claims, &ours, branch);
            assert_eq!(found, expected, "{branch}");
        }
    }
}

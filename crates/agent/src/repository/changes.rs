//! What a chat has changed in its clone, and making a pull request of that. All that git prints is a guest's word.

use std::time::Duration;

use dormouse_forge::{NewPull, Pull};
use dormouse_gateway::is_chat_branch;
use dormouse_link::message::{Output, Selector, Spawn, Status, Stderr};
use dormouse_sandbox::SIGKILL;

use super::scripts::{CHANGES, PUBLISH, WHICH_BRANCH};
use super::{Checkout, branches};
use crate::context::Context;
use crate::error::Error;
use crate::turn::Cursor;
use dormouse_base::{clip, tail};
use dormouse_chat::Chat;

const MAX_READ: usize = 16 << 20;
const MAX_FILES: usize = 1000;
/// For one file, and for all together.
const MAX_PATCH: usize = 100 * 1024;
const MAX_PATCHES: usize = 1 << 20;
const MAX_TITLE: usize = 250;
const MAX_BODY: usize = 60_000;
const PATIENCE: Duration = Duration::from_secs(600);
const BRANCH_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, Default)]
pub struct Changes {
    pub branch: String,
    /// Whether the forge's branch lacks some of them.
    pub unpushed: bool,
    pub files: Vec<Change>,
    /// Whether there were more than can be listed.
    pub more: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub path: String,
    /// `added`, `deleted`, `renamed` or `modified`.
    pub kind: &'static str,
    pub added: u64,
    pub removed: u64,
    /// The hunks of a unified diff. There are none for a binary file.
    pub patch: String,
    /// Whether `patch` ends early.
    pub cut: bool,
}

/// `text` is what `git diff` prints.
fn read_diff(text: &str) -> Vec<Change> {
    let (mut files, mut room, mut in_hunks) = (Vec::<Change>::new(), MAX_PATCHES, false);
    for line in text.split_inclusive('\n') {
        if let Some(names) = line.strip_prefix("diff --git ") {
            if files.len() > MAX_FILES {
                break;
            }
            // Unless it is renamed the two are the same, so the second is the second half.
            let second = tail(
                names.trim_end_matches('\n'),
                names.len().saturating_sub(1) / 2,
            );
            files.push(Change {
                path: clip(&second.replacen("b/", "", 1), 1000),
                kind: "modified",
                ..Change::default()
            });
            in_hunks = false;
            continue;
        }
        let Some(file) = files.last_mut() else {
            continue;
        };
        in_hunks |= line.starts_with("@@");
        if in_hunks {
            file.added += u64::from(line.starts_with('+'));
            file.removed += u64::from(line.starts_with('-'));
            file.cut |= line.len() > room.min(MAX_PATCH - file.patch.len());
            if !file.cut {
                file.patch += line;
                room -= line.len();
            }
        } else if let Some(name) = line.strip_prefix("rename to ") {
            (file.kind, file.path) = ("renamed", clip(name.trim_end_matches('\n'), 1000));
        } else if line.starts_with("new file") {
            file.kind = "added";
        } else if line.starts_with("deleted file") {
            file.kind = "deleted";
        }
    }
    files
}

async fn ready_checkout<'a>(context: &Context, chat: &'a Chat) -> Result<&'a Checkout, Error> {
    let checkout = chat
        .spec
        .checkout
        .as_ref()
        .ok_or_else(|| Error::Invalid("this chat has no repository".into()))?;
    let is_ready = context
        .store
        .cursor::<Cursor>(&chat.id)
        .await?
        .preparation
        .is_none_or(|preparation| preparation.is_done());
    match is_ready && context.require_sandbox(&chat).is_ok() {
        true => Ok(checkout),
        false => Err(Error::Conflict(
            "the repository has not been set up yet; a message does that".into(),
        )),
    }
}

/// What it prints, which is cut off after [`MAX_READ`]. It must succeed.
async fn run_git(context: &Context, chat: &Chat, spawn: Spawn) -> Result<String, Error> {
    let (lease, process) = (
        context.require_sandbox(&chat)?.wake().await?,
        Selector::Id(spawn.id.clone()),
    );
    let mut output = lease
        .spawn_attached(Spawn {
            stderr: Stderr::Tail,
            ..spawn
        })
        .await?;
    let mut printed = Vec::new();
    let read = async {
        loop {
            match output.next().await? {
                Output::Data { bytes, .. } if printed.len() <= MAX_READ => {
                    printed.extend_from_slice(&bytes)
                }
                Output::End(exit) if exit.status == Status::Code(0) => return Ok(()),
                Output::End(exit) => {
                    return Err(Error::Git(tail(exit.stderr_tail.trim(), 2000).into()));
                }
                _ => {}
            }
            output.acknowledge(output.offset).await;
        }
    };
    let Ok(read) = tokio::time::timeout(PATIENCE, read).await else {
        let _ = lease.guest.signal(process, SIGKILL).await; // The time limit is what there is to report.
        return Err(Error::Git(format!(
            "git did not finish within {} minutes",
            PATIENCE.as_secs() / 60
        )));
    };
    read.map(|()| String::from_utf8_lossy(&printed).into_owned())
}

/// For the end of a turn, in which the agent may have moved to another branch and opened a pull request from it.
pub(crate) async fn follow_current_branch(context: &Context, chat: &Chat) -> Result<(), Error> {
    let ask = async {
        run_git(
            context,
            chat,
            super::spawn_script(ready_checkout(context, chat).await?, WHICH_BRANCH, &[]),
        )
        .await
    };
    // Whatever the agent has done to its clone, the turn ends.
    match tokio::time::timeout(BRANCH_PATIENCE, ask).await {
        Ok(Ok(branch)) => super::watch::follow_branch(context, chat, branch.trim_end()).await,
        _ => Ok(()),
    }
}

/// Against the branch that it started from, committed or not. It wakes the sandbox.
pub async fn changes(context: &Context, chat: &Chat) -> Result<Changes, Error> {
    let limit = (MAX_READ + 1).to_string();
    let printed = run_git(
        context,
        chat,
        super::spawn_script(
            ready_checkout(context, chat).await?,
            CHANGES,
            &[("LIMIT", &limit)],
        ),
    )
    .await?;
    let mut parts = printed.splitn(3, '\n');
    let [branch, state, diff] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let mut files = read_diff(diff);
    let more = diff.len() > MAX_READ || files.len() > MAX_FILES;
    files.truncate(MAX_FILES);
    super::watch::follow_branch(context, chat, branch).await?;
    Ok(Changes {
        branch: clip(branch, 255),
        unpushed: state != "pushed",
        files,
        more,
    })
}

/// Commits whatever is not committed, pushes, and opens a pull request unless one is open.
pub async fn publish(
    context: &Context,
    chat: &Chat,
    title: &str,
    body: &str,
) -> Result<Pull, Error> {
    let (checkout, title) = (ready_checkout(context, chat).await?, title.trim());
    if title.is_empty()
        || title.len() > MAX_TITLE
        || title.contains(char::is_control)
        || body.len() > MAX_BODY
    {
        return Err(Error::Invalid(format!(
            "a pull request has a title of one line and up to {MAX_TITLE} bytes, and a text of up to {MAX_BODY}"
        )));
    }
    if !context.store.waiting_messages(&chat.id).await?.is_empty() {
        return Err(Error::Conflict(
            "the agent is still working; wait for its turn to end, or stop it".into(),
        ));
    }
    let forge = context.forges.client(&chat.owner, &checkout.forge).await?;
    forge.repository(checkout.name()).await?;
    forge.check_branch(checkout.name(), &checkout.base).await?;
    let printed = run_git(
        context,
        chat,
        super::spawn_script(&checkout, PUBLISH, &[("TITLE", title)]),
    )
    .await?;
    let branch = printed
        .lines()
        .last()
        .filter(|branch| is_chat_branch(branch));
    let branch =
        branch.ok_or_else(|| Error::Git("git did not say which branch it has pushed".into()))?;
    branches::check_owns(
        &context.store,
        &checkout.fence,
        chat.sandbox.as_deref().unwrap_or_default(),
        branch,
    )
    .await?;
    let pull = forge
        .open_pull(
            checkout.name(),
            NewPull {
                branch,
                base: &checkout.base,
                title,
                body,
            },
        )
        .await?;
    super::watch::follow_pull(context, &chat.id, branch, pull.clone())
        .await
        .map(|()| pull)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_name_or_line_is_taken_for_a_header(name in "(b/|a/| |é|x){1,8}", lines in prop::collection::vec("[+-](diff --git |rename to |-- a/|@@|é)*", 0..6)) {
            let hunk: String = lines.iter().map(|line| format!("{line}\n")).collect();
            let files = read_diff(&format!("diff --git a/{name} b/{name}\n--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n{hunk}").repeat(2));
            let added = lines.iter().filter(|line| line.starts_with('+')).count() as u64;
            let (removed, patch) = (lines.len() as u64 - added, format!("@@ -1 +1 @@\n{hunk}"));
            prop_assert_eq!(&files[1..], [Change { path: name, kind: "modified", added, removed, patch, cut: false }]);
        }
    }

    #[test]
    fn a_long_patch_is_cut_and_still_counted() {
        let long = format!(
            "diff --git a/f b/f\nnew file mode 100644\n@@ -0,0 +1 @@\n{}",
            "+line\n".repeat(50_000)
        );
        let files = read_diff(&long.repeat(12));
        assert!(
            files
                .iter()
                .all(|file| file.cut && file.added == 50_000 && file.kind == "added")
        );
        assert!(files.iter().map(|file| file.patch.len()).sum::<usize>() <= MAX_PATCHES);
    }
}

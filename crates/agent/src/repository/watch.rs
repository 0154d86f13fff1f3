//! Watches a chat's pull request, and sends the chat its failed checks and review comments.
//!
//! The host asks the forge, rather than wait for a webhook: that needs no right to the repository's settings, and works
//! for a server that the forge cannot reach. Asking wakes no sandbox.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::{ChatId, TriggerId, now};
use dormouse_forge::{Feedback, Pull, PullState};
use dormouse_gateway::is_chat_branch;
use dormouse_store::{Trigger, TriggerSpec};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use super::Checkout;
use super::branches::{self, Standing};
use crate::context::Context;
use crate::error::Error;
use dormouse_base::clip;
use dormouse_chat::Message;
use dormouse_chat::{Chat, Event};

const LOOK_FOR_DUE: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 4;
/// A chat that has long been quiet is looked at this many times less often.
const SLOWEST: i64 = 15;
/// An agent that cannot mend a check would otherwise go on trying for ever.
const MAX_CHECK_WAKES: u32 = 5;
const MAX_TEXT: usize = 64 * 1024;

/// A stored format: add fields, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    /// Whether checks and comments are sent.
    pub wakes: bool,
    pub pull: Option<Pull>,
    /// The one that the pull request is from, or would be.
    pub branch: String,
    seen: Vec<String>,
    /// Since a person last had a say.
    check_wakes: u32,
    /// What went wrong at the last look, which the chat has been told.
    trouble: Option<String>,
}

impl TriggerSpec for Watch {
    const KIND: &str = "pull";
}

fn id_for(chat: &ChatId) -> TriggerId {
    format!("pull-{chat}").into()
}

impl Watch {
    pub(super) fn begin(chat: &Chat, checkout: &Checkout, wakes: bool) -> Trigger<Self> {
        let spec = Self {
            wakes,
            branch: checkout.branch.clone(),
            ..Self::default()
        };
        let (id, owner) = (id_for(&chat.id), chat.owner.clone());
        Trigger {
            id,
            owner,
            chat: chat.id.clone(),
            spec,
            due_at: None,
            paused: false,
            created_at: chat.created_at,
        }
    }

    fn open_pull(&self) -> Option<&Pull> {
        self.pull
            .as_ref()
            .filter(|pull| pull.state == PullState::Open)
    }
}

pub async fn watch(context: &Context, chat: &ChatId) -> Result<Option<Watch>, Error> {
    Ok(context
        .store
        .trigger(&id_for(chat))
        .await?
        .map(|row| row.spec))
}

/// It is read under the transaction, so no change is lost. `change` returns what the chat should be told, if anything.
async fn change_watch(
    context: &Context,
    chat: &ChatId,
    change: impl FnOnce(&mut Trigger<Watch>) -> Option<String>,
) -> Result<(), Error> {
    let mut tx = context.store.begin().await?;
    let Some(mut row) = context.store.trigger(&id_for(chat)).await? else {
        return Ok(());
    };
    if let Some(text) = change(&mut row) {
        tx.append_event(chat, &Event::Notice { text }).await?;
    }
    tx.update_trigger(&row).await?;
    Ok(context.log.commit(tx, chat).await?)
}

pub async fn set_wakes(context: &Context, chat: &Chat, wakes: bool) -> Result<(), Error> {
    chat.spec
        .checkout
        .as_ref()
        .ok_or_else(|| Error::Invalid("this chat has no repository".into()))?;
    change_watch(context, &chat.id, |row| {
        (row.spec.wakes, row.spec.check_wakes, row.due_at) = (wakes, 0, Some(now()));
        None
    })
    .await
}

/// The agent may have opened a pull request, or pushed to one.
pub(crate) async fn check_pull_soon(context: &Context, chat: &ChatId) -> Result<(), Error> {
    change_watch(context, chat, |row| {
        row.due_at = Some(now());
        None
    })
    .await
}

/// The agent may have moved to another branch of its own. Another chat's branch is not followed.
pub(super) async fn follow_branch(
    context: &Context,
    chat: &Chat,
    branch: &str,
) -> Result<(), Error> {
    let Some(checkout) = &chat.spec.checkout else {
        return Ok(());
    };
    if !is_chat_branch(branch)
        || watch(context, &chat.id)
            .await?
            .is_none_or(|watch| watch.branch == branch)
    {
        return Ok(());
    }
    if branches::standing(
        &context.store,
        &checkout.fence,
        chat.sandbox.as_deref().unwrap_or_default(),
        branch,
    )
    .await?
        == Standing::Taken
    {
        return Ok(());
    }
    change_watch(context, &chat.id, |row| {
        (row.spec.branch, row.due_at) = (branch.into(), Some(now()));
        None
    })
    .await
}

pub(super) async fn follow_pull(
    context: &Context,
    chat: &ChatId,
    branch: &str,
    pull: Pull,
) -> Result<(), Error> {
    change_watch(context, chat, |row| {
        (row.spec.branch, row.due_at) = (branch.into(), Some(now()));
        note_pull(&mut row.spec, pull)
    })
    .await
}

/// Runs for as long as the server does. `every` is how often a chat that has just been active is looked at.
pub async fn watch_pulls(context: Arc<Context>, every: Duration) {
    let every = i64::try_from(every.as_millis()).unwrap_or(i64::MAX);
    loop {
        let due = context
            .store
            .triggers_due::<Watch>(now())
            .await
            .unwrap_or_default();
        let look = async |row: Trigger<Watch>| {
            let chat = row.chat.clone();
            if let Err(error) = look(&context, row, every).await {
                tracing::warn!(
                    "cannot look at the pull request of chat {chat}: {}",
                    error.chain()
                );
            }
        };
        futures_util::stream::iter(due)
            .for_each_concurrent(AT_ONCE, look)
            .await;
        tokio::time::sleep(LOOK_FOR_DUE).await;
    }
}

async fn look(context: &Context, before: Trigger<Watch>, every: i64) -> Result<(), Error> {
    let chat = context.chats.get(&before.owner, &before.chat).await?;
    let found = catch_up(context, &chat, &before.spec).await;
    let is_away = matches!(
        found,
        Err(Error::Forge(dormouse_forge::Error::Unreachable { .. }))
    );
    let (pull, trouble) = match found {
        Ok(pull) => (pull, None),
        // That tends to pass.
        Err(_) if is_away => (None, before.spec.trouble.clone()),
        Err(error) => (None, before.spec.open_pull().map(|_| error.chain())),
    };
    let wait = ((now() - chat.updated_at) / 20).clamp(every, SLOWEST * every);
    change_watch(context, &chat.id, |row| {
        let news = pull.and_then(|pull| note_pull(&mut row.spec, pull));
        // Someone may have asked for another look meanwhile.
        if row.due_at == before.due_at {
            row.due_at = (is_away || row.spec.open_pull().is_some()).then(|| now() + wait);
        }
        let is_new = std::mem::replace(&mut row.spec.trouble, trouble.clone()) != trouble;
        news.or(trouble
            .filter(|_| is_new)
            .map(|why| format!("the pull request cannot be watched: {why}")))
    })
    .await
}

/// Returns the pull request as it is now, if there is one.
async fn catch_up(context: &Context, chat: &Chat, watch: &Watch) -> Result<Option<Pull>, Error> {
    let Some(checkout) = &chat.spec.checkout else {
        return Ok(None);
    };
    let forge = context.forges.client(&chat.owner, &checkout.forge).await?;
    let Some(known) = watch.open_pull() else {
        return Ok(forge.find_pull(checkout.name(), &watch.branch).await?);
    };
    let pull = forge.pull(checkout.name(), known.number).await?;
    if watch.wakes && pull.state == PullState::Open {
        let mut news = forge.feedback(checkout.name(), &pull).await?;
        news.retain(|item| !watch.seen.contains(&item.id));
        if !news.is_empty() {
            pass_on(context, chat, watch, &pull, news).await?;
        }
    }
    Ok(Some(pull))
}

async fn pass_on(
    context: &Context,
    chat: &Chat,
    watch: &Watch,
    pull: &Pull,
    news: Vec<Feedback>,
) -> Result<(), Error> {
    let only_checks = news.iter().all(|item| item.is_check);
    let (ids, texts): (Vec<_>, Vec<_>) = news.into_iter().map(|item| (item.id, item.text)).unzip();
    if !only_checks || watch.check_wakes < MAX_CHECK_WAKES {
        let text = clip(
            &format!(
                "News of pull request #{} ({}):\n\n{}",
                pull.number,
                pull.url,
                texts.join("\n\n")
            ),
            MAX_TEXT,
        );
        let (text, files) = match &chat.spec.harness {
            // To it a message is a command, which other people's words must never be.
            dormouse_chat::Harness::Shell => (
                r#"cat "$1""#.into(),
                vec![crate::files::add(context, &chat.id, "news.txt", text.into()).await?],
            ),
            _ => (
                text + "\n\nDeal with this, and push the result.",
                Vec::new(),
            ),
        };
        let key = format!(
            "pull {} {}",
            pull.number,
            blake3::hash(ids.join("\n").as_bytes())
        );
        context
            .queue
            .push(
                &chat.id,
                Message {
                    text,
                    files,
                    key: Some(key),
                    from: Some(dormouse_chat::Sender::PullRequest),
                },
            )
            .await?;
    }
    change_watch(context, &chat.id, |row| {
        row.spec.seen.extend(ids);
        row.spec.check_wakes = if only_checks { row.spec.check_wakes + 1 } else { 0 };
        (row.spec.check_wakes == MAX_CHECK_WAKES + 1).then(|| {
            format!("a check has failed again after {MAX_CHECK_WAKES} tries, so only a comment wakes this chat now")
        })
    })
    .await
}

/// Returns what the chat should be told, if that is news.
fn note_pull(watch: &mut Watch, pull: Pull) -> Option<String> {
    let Pull {
        number, state, url, ..
    } = pull.clone();
    let before = watch
        .pull
        .replace(pull)
        .map(|before| (before.number, before.state));
    (before != Some((number, state))).then(|| match state {
        PullState::Open => format!("pull request #{number} is open: {url}"),
        PullState::Closed => format!("pull request #{number} has been closed"),
        PullState::Merged => format!("pull request #{number} has been merged"),
    })
}

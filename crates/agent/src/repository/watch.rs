//! Watches a chat's pull request, and sends the chat its failed checks and review comments.
//!
//! The host asks the forge, rather than wait for a webhook: that needs no right to the repository's settings, and works
//! for a server that the forge cannot reach. Asking wakes no sandbox.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::now;
use dormouse_forge::{Feedback, Pull, PullState};
use dormouse_gateway::is_chat_branch;
use dormouse_store::{Trigger, TriggerSpec};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};

use super::Checkout;
use super::branches::{self, Standing};
use crate::chats::Message;
use crate::{Chat, Chats, Error, Event, SHELL, clip};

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

fn id_for(chat: &str) -> String {
    format!("pull-{chat}")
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

impl Chats {
    pub async fn watch(&self, chat: &str) -> Result<Option<Watch>, Error> {
        Ok(self.store.trigger(&id_for(chat)).await?.map(|row| row.spec))
    }

    /// It is read under the transaction, so no change is lost. `change` returns what the chat should be told, if anything.
    async fn change_watch(
        &self,
        chat: &str,
        change: impl FnOnce(&mut Trigger<Watch>) -> Option<String>,
    ) -> Result<(), Error> {
        let mut tx = self.store.begin().await?;
        let Some(mut row) = self.store.trigger(&id_for(chat)).await? else {
            return Ok(());
        };
        if let Some(text) = change(&mut row) {
            tx.append_event(chat, &Event::Notice { text }).await?;
        }
        tx.update_trigger(&row).await?;
        Ok(tx.commit().await.map(|()| self.log.grew(chat))?)
    }

    pub async fn set_wakes(&self, chat: &Chat, wakes: bool) -> Result<(), Error> {
        chat.spec
            .checkout
            .as_ref()
            .ok_or_else(|| Error::Invalid("this chat has no repository".into()))?;
        self.change_watch(&chat.id, |row| {
            (row.spec.wakes, row.spec.check_wakes, row.due_at) = (wakes, 0, Some(now()));
            None
        })
        .await
    }

    /// The agent may have opened a pull request, or pushed to one.
    pub(crate) async fn look_soon(&self, chat: &str) -> Result<(), Error> {
        self.change_watch(chat, |row| {
            row.due_at = Some(now());
            None
        })
        .await
    }

    /// The agent may have moved to another branch of its own. Another chat's branch is not followed.
    pub(super) async fn follow_branch(&self, chat: &Chat, branch: &str) -> Result<(), Error> {
        let Some(checkout) = &chat.spec.checkout else {
            return Ok(());
        };
        if !is_chat_branch(branch)
            || self
                .watch(&chat.id)
                .await?
                .is_none_or(|watch| watch.branch == branch)
        {
            return Ok(());
        }
        if branches::standing(&self.store, &checkout.fence, &chat.sandbox, branch).await?
            == Standing::Taken
        {
            return Ok(());
        }
        self.change_watch(&chat.id, |row| {
            (row.spec.branch, row.due_at) = (branch.into(), Some(now()));
            None
        })
        .await
    }

    pub(super) async fn follow_pull(
        &self,
        chat: &str,
        branch: &str,
        pull: Pull,
    ) -> Result<(), Error> {
        self.change_watch(chat, |row| {
            (row.spec.branch, row.due_at) = (branch.into(), Some(now()));
            note_pull(&mut row.spec, pull)
        })
        .await
    }

    /// Runs for as long as the server does. `every` is how often a chat that has just been active is looked at.
    pub async fn keep_watching(self: Arc<Self>, every: Duration) {
        let every = i64::try_from(every.as_millis()).unwrap_or(i64::MAX);
        loop {
            let due = self
                .store
                .triggers_due::<Watch>(now())
                .await
                .unwrap_or_default();
            let look = async |row: Trigger<Watch>| {
                let chat = row.chat.clone();
                if let Err(error) = self.look(row, every).await {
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

    async fn look(self: &Arc<Self>, before: Trigger<Watch>, every: i64) -> Result<(), Error> {
        let chat = self.get(&before.owner, &before.chat).await?;
        let found = self.catch_up(&chat, &before.spec).await;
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
        self.change_watch(&chat.id, |row| {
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
    async fn catch_up(self: &Arc<Self>, chat: &Chat, watch: &Watch) -> Result<Option<Pull>, Error> {
        let Some(checkout) = &chat.spec.checkout else {
            return Ok(None);
        };
        let forge = self.forges.client(&chat.owner, &checkout.forge).await?;
        let Some(known) = watch.open_pull() else {
            return Ok(forge.find_pull(checkout.name(), &watch.branch).await?);
        };
        let pull = forge.pull(checkout.name(), known.number).await?;
        if watch.wakes && pull.state == PullState::Open {
            let mut news = forge.feedback(checkout.name(), &pull).await?;
            news.retain(|item| !watch.seen.contains(&item.id));
            if !news.is_empty() {
                self.pass_on(chat, watch, &pull, news).await?;
            }
        }
        Ok(Some(pull))
    }

    async fn pass_on(
        self: &Arc<Self>,
        chat: &Chat,
        watch: &Watch,
        pull: &Pull,
        news: Vec<Feedback>,
    ) -> Result<(), Error> {
        let only_checks = news.iter().all(|item| item.is_check);
        let (ids, texts): (Vec<_>, Vec<_>) =
            news.into_iter().map(|item| (item.id, item.text)).unzip();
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
            let (text, files) = match &*chat.spec.agent.harness {
                // To it a message is a command, which other people's words must never be.
                SHELL => (
                    r#"cat "$1""#.into(),
                    vec![self.add_file(&chat.id, "news.txt", text.into()).await?],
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
            self.enqueue(
                &chat.id,
                Message {
                    text,
                    files,
                    key: Some(&key),
                    from: Some("pull_request"),
                },
            )
            .await?;
        }
        self.change_watch(&chat.id, |row| {
            row.spec.seen.extend(ids);
            row.spec.check_wakes = if only_checks { row.spec.check_wakes + 1 } else { 0 };
            (row.spec.check_wakes == MAX_CHECK_WAKES + 1).then(|| {
                format!("a check has failed again after {MAX_CHECK_WAKES} tries, so only a comment wakes this chat now")
            })
        })
        .await
    }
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

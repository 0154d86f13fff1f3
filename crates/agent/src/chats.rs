//! Creates and deletes chats, along with their sandboxes.

use dormouse_base::{ChatId, EndUserId, SandboxId, UserId, now};
use dormouse_chat::{AgentSpec, Chat, ChatSpec, Harness};
use dormouse_sandbox::{SIGKILL, Sandbox, State};
use dormouse_store::Trigger;

use crate::context::Context;
use crate::error::Error;
use crate::repository::{self, RepositoryRequest, Watch};
use crate::turn::Cursor;
use crate::{CHAT_LABEL, recipes, spares};

/// A request for a new chat.
pub struct NewChat<'a> {
    pub owner: &'a UserId,
    pub end_user: Option<EndUserId>,
    /// The name of the agent.
    pub agent: &'a str,
    pub start: Start<'a>,
    /// Identifies the request, so that a retry of it can find the chat.
    pub request_id: Option<String>,
}

/// Where a new chat works.
pub enum Start<'a> {
    /// In a new sandbox, which does not run until the first message.
    Empty,
    /// In the existing sandbox with this name or id.
    Sandbox(&'a str),
    /// In a clone of a repository. Its sandbox is made at the first message.
    Repository(RepositoryRequest),
}

pub async fn create(context: &Context, new: NewChat<'_>) -> Result<Chat, Error> {
    let agent = context.agents.get(new.owner, new.agent).await?;
    let mut chat = draft(context, new.owner, agent.name, agent.spec, new.end_user).await?;
    chat.spec.request_id = new.request_id;
    match new.start {
        Start::Empty => create_in_new_sandbox(context, chat).await,
        Start::Sandbox(name) => create_in_sandbox(context, chat, name).await,
        Start::Repository(wanted) => create_in_repository(context, chat, wanted).await,
    }
}

/// A chat that has no sandbox yet, and has not been stored.
pub(crate) async fn draft(
    context: &Context,
    owner: &UserId,
    agent_name: String,
    agent: AgentSpec,
    end_user: Option<EndUserId>,
) -> Result<Chat, Error> {
    let harness = recipes::current_harness(context, &agent.harness).await?;
    let created_at = now();
    Ok(Chat {
        id: ChatId::generate(),
        owner: owner.clone(),
        agent: agent_name,
        sandbox: None,
        spec: ChatSpec::new(agent, harness, end_user),
        last_seq: 0,
        title: None,
        latest: None,
        notifiable_seq: 0,
        read_seq: 0,
        notified_seq: 0,
        created_at,
        updated_at: created_at,
    })
}

pub(crate) async fn create_in_new_sandbox(
    context: &Context,
    mut chat: Chat,
) -> Result<Chat, Error> {
    let (sandbox, cursor) = spares::create_sandbox(context, &mut chat).await?;
    chat.sandbox = Some(sandbox.id.clone());
    if let Err(error) = insert(context, &chat, Some(&cursor), None).await {
        let _ = sandbox.delete().await; // The first error is the one to report.
        return Err(error);
    }
    Ok(chat)
}

/// The sandbox's policy and secrets stay as they are.
async fn create_in_sandbox(context: &Context, mut chat: Chat, name: &str) -> Result<Chat, Error> {
    let sandbox = context
        .sandboxes
        .find_for(&chat.owner, chat.spec.end_user.as_ref(), name)?;
    chat.sandbox = Some(sandbox.id.clone());
    chat.spec.end_user = sandbox.spec.end_user();
    chat.spec.memory = sandbox.spec.memory.as_ref().map(|grant| grant.id.clone());
    chat.spec.harness = harness_in_sandbox(context, &chat, &sandbox).await?;
    let watch = repository::share_checkout(context, &mut chat).await?;
    insert(context, &chat, None, watch.as_ref()).await?;
    Ok(chat)
}

async fn create_in_repository(
    context: &Context,
    mut chat: Chat,
    wanted: RepositoryRequest,
) -> Result<Chat, Error> {
    if chat.spec.end_user.is_some() {
        let reason =
            "an end user's chat cannot have a repository, since the forge's token is yours";
        return Err(Error::Invalid(reason.into()));
    }
    let watch = repository::plan_checkout(context, &mut chat, wanted).await?;
    insert(context, &chat, None, Some(&watch)).await?;
    Ok(chat)
}

/// Finds the version of the chat's harness that a sandbox has.
///
/// A sandbox's disks are fixed, so that is the current version or one that another chat there uses.
async fn harness_in_sandbox(
    context: &Context,
    chat: &Chat,
    sandbox: &Sandbox,
) -> Result<Harness, Error> {
    let wanted = &chat.spec.agent.harness;
    let mut candidates = vec![chat.spec.harness.clone()];
    for other in context.chats.in_sandbox(&sandbox.id).await? {
        if other.spec.agent.harness == *wanted {
            candidates.push(other.spec.harness);
        }
    }
    let found = candidates
        .into_iter()
        .find(|harness| can_run(sandbox, harness));
    found.ok_or_else(|| {
        Error::Invalid(format!(
            "sandbox {} was not made with the harness `{wanted}`",
            sandbox.id
        ))
    })
}

fn can_run(sandbox: &Sandbox, harness: &Harness) -> bool {
    let Harness::Acp(harness) = harness else {
        return true;
    };
    sandbox
        .spec
        .extra_disks
        .iter()
        .any(|disk| disk.digest == harness.spec.digest)
}

async fn insert(
    context: &Context,
    chat: &Chat,
    cursor: Option<&Cursor>,
    watch: Option<&Trigger<Watch>>,
) -> Result<(), Error> {
    let mut tx = context.store.begin().await?;
    tx.add_chat(chat).await?;
    repository::reserve_branches(&mut tx, chat).await?;
    if let Some(cursor) = cursor {
        tx.set_cursor(&chat.id, cursor).await?;
    }
    if let Some(watch) = watch {
        tx.add_trigger(watch).await?;
    }
    tx.commit().await?;
    context.log.mark_changed(&chat.id);
    tracing::info!(chat = %chat.id, user = %chat.owner, agent = %chat.agent, "chat created");
    Ok(())
}

/// Deletes a chat and its task agents.
///
/// A sandbox that was made for a chat is deleted with the last chat that uses it.
pub async fn delete(context: &Context, chat: &Chat) -> Result<(), Error> {
    let _tree = context.lock_tree(chat).await;
    let descendants = context.chats.descendants(chat).await?;
    for chat in descendants.iter().chain([chat]) {
        let erased = context
            .runners
            .while_stopped(&chat.id, erase(context, chat))
            .await;
        if let Err(error) = erased {
            context.queue.signal(&chat.id);
            return Err(error);
        }
    }
    Ok(())
}

async fn erase(context: &Context, chat: &Chat) -> Result<(), Error> {
    // Sandboxes go first, since that makes room on a full disk.
    for sandbox in context.sandboxes.list(&chat.owner) {
        let made_for = sandbox.spec.labels.get(CHAT_LABEL);
        let is_current = chat.sandbox.as_ref() == Some(&sandbox.id);
        let was_made_for_it = made_for.is_some_and(|id| id == chat.id.as_str());
        if !is_current && !was_made_for_it {
            continue;
        }
        if made_for.is_some() && is_only_user(context, chat, &sandbox.id).await? {
            sandbox.delete().await?;
        } else {
            kill_harness(context, chat, &sandbox).await?;
        }
    }
    context.memory.record(chat).await;
    context.files.remove_all(&chat.id).await?;
    context.store.remove_chat(&chat.id).await?;
    context.memory.close(chat).await;
    context.log.close(&chat.id);
    tracing::info!(chat = %chat.id, "chat deleted");
    Ok(())
}

/// Whether no chat but `chat` uses the sandbox.
async fn is_only_user(context: &Context, chat: &Chat, sandbox: &SandboxId) -> Result<bool, Error> {
    let users = context.store.chats_of_sandbox(sandbox).await?;
    Ok(users.iter().all(|id| *id == chat.id))
}

/// Ends a chat's process in a sandbox that outlives the chat.
async fn kill_harness(context: &Context, chat: &Chat, sandbox: &Sandbox) -> Result<(), Error> {
    let cursor: Cursor = context.store.cursor(&chat.id).await?;
    let Some(process) = cursor.process else {
        return Ok(());
    };
    if matches!(sandbox.status().state, State::Awake | State::Asleep)
        && let Ok(lease) = sandbox.wake().await
    {
        // The process may have ended already.
        let _ = lease.guest.signal(process.selector(), SIGKILL).await;
    }
    Ok(())
}

/// The chat for which a process in a sandbox calls a tool.
///
/// `claimed` is the id of a chat or of its harness's process, as the guest gives it. It only
/// chooses among that sandbox's chats, and must not be trusted to grant anything.
pub(crate) async fn calling_from(
    context: &Context,
    sandbox: &SandboxId,
    claimed: Option<&str>,
) -> Result<Option<Chat>, Error> {
    let chats = context.chats.in_sandbox(sandbox).await?;
    if let Some(claimed) = claimed
        && chats.len() > 1
    {
        for chat in &chats {
            let cursor: Cursor = context.store.cursor(&chat.id).await?;
            let is_its_process = cursor.process.is_some_and(|process| process.id == claimed);
            if chat.id.as_str() == claimed || is_its_process {
                return Ok(Some(chat.clone()));
            }
        }
    }
    // Without a usable claim, a task agent's chat comes before a main agent's.
    Ok(chats
        .into_iter()
        .min_by_key(|chat| chat.spec.task.is_none()))
}

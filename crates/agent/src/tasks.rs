//! Starts and stops task agents: chats that an agent starts, each in a sandbox of its own.

use dormouse_base::{check_name, clip};
use dormouse_chat::{AgentSpec, Chat, PARENT, Task, root_of};

use crate::context::Context;
use crate::error::Error;
use crate::{AGENT_LABEL, chats};

/// A task agent may start task agents, and those may not.
const MAX_DEPTH: u32 = 2;
/// The most task agents below one main agent.
const MAX_TASKS: usize = 12;

/// Creates a task agent's chat. The caller then sends it its job.
pub async fn start(context: &Context, parent: &Chat, name: &str) -> Result<Chat, Error> {
    check_name(name)?;
    let _tree = context.lock_tree(parent).await;
    let task = place_below(parent, name);
    check_fits_in_tree(&task, &context.chats.tree(parent).await?)?;

    let recipe = inherited_recipe(context, parent)?;
    let end_user = parent.spec.end_user.clone();
    let mut chat = chats::draft(
        context,
        &parent.owner,
        parent.agent.clone(),
        recipe,
        end_user,
    )
    .await?;
    chat.spec.task = Some(task);
    let chat = chats::create_in_new_sandbox(context, chat).await?;
    context.chats.rename(&chat, name).await?;
    Ok(chat)
}

/// Deletes the task agent with this name, if it is below `chat`.
pub async fn stop(context: &Context, chat: &Chat, name: &str) -> Result<(), Error> {
    let descendants = context.chats.descendants(chat).await?;
    let Some(task) = descendants.iter().find(|other| other.spec.name() == name) else {
        let name = clip(name, 80);
        return Err(Error::Missing(format!(
            "you have started no task agent named `{name}`"
        )));
    };
    chats::delete(context, task).await
}

fn place_below(parent: &Chat, name: &str) -> Task {
    let (depth, rooted_at) = match &parent.spec.task {
        Some(above) => (above.depth + 1, above.rooted_at),
        None => (1, parent.created_at),
    };
    Task {
        name: name.to_owned(),
        parent: parent.id.clone(),
        root: root_of(parent).clone(),
        rooted_at,
        depth,
    }
}

fn check_fits_in_tree(task: &Task, tree: &[Chat]) -> Result<(), Error> {
    if !tree.iter().any(|chat| chat.id == task.parent) {
        return Err(dormouse_chat::Error::NoChat(task.parent.clone()).into());
    }
    if task.depth > MAX_DEPTH {
        return Err(Error::Conflict(format!(
            "task agents go {MAX_DEPTH} deep, so you must do this job yourself"
        )));
    }
    // The tree includes the main agent.
    if tree.len() > MAX_TASKS {
        return Err(Error::Conflict(format!(
            "there are {MAX_TASKS} task agents, which is the limit; stop one"
        )));
    }
    if task.name == PARENT || tree.iter().any(|chat| chat.spec.name() == task.name) {
        return Err(Error::Conflict(format!(
            "the name `{}` is taken",
            task.name
        )));
    }
    Ok(())
}

/// The parent's recipe, cut down to what the parent's sandbox has now.
fn inherited_recipe(context: &Context, parent: &Chat) -> Result<AgentSpec, Error> {
    let sandbox = context.require_sandbox(parent)?;
    if sandbox.spec.labels.get(AGENT_LABEL) != Some(&parent.agent) {
        let reason = "this chat is in a sandbox that was not made for its agent, \
                      so it cannot start task agents";
        return Err(Error::Conflict(reason.into()));
    }

    let mut recipe = parent.spec.agent.clone();
    recipe
        .secrets
        .retain(|name| sandbox.spec.secrets.contains(name));
    let memory = sandbox.spec.memory.as_ref();
    recipe.memory &= memory.is_some();
    recipe.memory_credentials &= memory.is_some_and(|grant| grant.credentials);

    let policy = sandbox.policy();
    recipe.allow = policy.allow;
    recipe.deny = policy.deny;
    recipe.ports = policy.ports;
    Ok(recipe)
}

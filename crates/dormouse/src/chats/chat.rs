//! `chat`: finds or starts the chat that the user means, and hands it to a conversation.

use anyhow::ensure;
use clap::Args;
use dormouse_api::chat::{Agent, Chat, NewChat};

use super::{agent_path, chat_path, conversation, forges};
use crate::client::{Client, encode};
use crate::exit::Exit;
use crate::templates::built_in;

#[derive(Args)]
pub struct ChatArgs {
    /// The agent's name.
    agent: String,
    /// Send this message, print the answer and return.
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
    /// Start a new chat, with a new sandbox.
    #[arg(long, conflicts_with = "id")]
    new: bool,
    /// Start a new chat in this sandbox, which other chats may be using.
    #[arg(long, conflicts_with = "id")]
    sandbox: Option<String>,
    /// Start a new chat with a clone of this repository. Give its URL, or `owner/name` if only one
    /// forge is connected.
    #[arg(long, value_name = "REPO", conflicts_with_all = ["id", "sandbox"])]
    repo: Option<String>,
    /// The branch to start from [default: the repository's default branch]
    #[arg(long, requires = "repo")]
    branch: Option<String>,
    /// Continue the chat with this id.
    #[arg(long)]
    id: Option<String>,
}

pub async fn run(client: &Client, args: ChatArgs) -> Exit {
    let chat = match &args.id {
        Some(id) => find_by_id(client, id, &args.agent).await?,
        None => continue_or_start(client, &args).await?,
    };
    conversation::run(client, chat, args.message).await
}

async fn find_by_id(client: &Client, id: &str, agent: &str) -> anyhow::Result<Chat> {
    let chat: Chat = client.get(&chat_path(id)).await?;
    ensure!(
        chat.agent == agent,
        "chat {id} is with `{}`, not `{agent}`",
        chat.agent
    );
    Ok(chat)
}

async fn continue_or_start(client: &Client, args: &ChatArgs) -> anyhow::Result<Chat> {
    let owner = client.without_end_user();
    let agent: Agent = owner.get(&agent_path(&args.agent)).await?;

    let wants_new_chat = args.new || args.sandbox.is_some() || args.repo.is_some();
    if !wants_new_chat && let Some(latest) = find_latest(client, &args.agent).await? {
        return Ok(latest);
    }

    let repository = match &args.repo {
        Some(repo) => Some(forges::find_repository(&owner, repo, args.branch.clone()).await?),
        None => None,
    };
    built_in::ensure_built(&owner, agent.template.as_deref()).await?;

    let path = format!("{}/chats", agent_path(&args.agent));
    let request = NewChat {
        sandbox: args.sandbox.clone(),
        repository,
    };
    client.post_and_read(&path, &request).await
}

/// The latest chat with an agent that is the caller's own: not a task agent's, nor anyone else's.
async fn find_latest(client: &Client, agent: &str) -> anyhow::Result<Option<Chat>> {
    let path = format!("/api/v1/chats?agent={}", encode(agent));
    let latest_first: Vec<Chat> = client.get(&path).await?;
    let is_own = |chat: &Chat| chat.parent.is_none() && chat.end_user == client.end_user;
    Ok(latest_first.into_iter().find(is_own))
}

//! What the browser's and the vault's namespaces share: the caller as a [`Client`] of the browser
//! crate, and the arguments that their tools have in common.

use std::fmt::Display;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use dormouse_base::{ApprovalId, CallId, ChatId};
use dormouse_browser::{Agent, Client, Error, Principal, Step};
use dormouse_chat::{Question, root_of};
use dormouse_tools::{
    FailureMessage, File, Input, Output, Rate, Role, Tool, ToolCaller, markdown_of,
};

use super::{HOUR, Toolbox};
use crate::files;

const LINKS_AN_HOUR: u32 = 30;
/// Counts the links and files that are sent to users, by the chat that they go to.
static LINK_RATE: LazyLock<Rate> = LazyLock::new(|| Rate::new(LINKS_AN_HOUR, HOUR));
/// The characters that could break out of a link's label in Markdown.
const MARKUP: [char; 5] = ['[', ']', '\\', '`', '<'];

/// Marks the tools as personal for a sandbox that has no chat, which then gets them only by a rule.
///
/// They are not personal for an end user, who has a browser and a vault of their own.
pub fn personal_for_sandboxes(
    caller: &ToolCaller,
    tools: impl IntoIterator<Item = Tool>,
) -> Vec<Tool> {
    let uses_owner_accounts = caller.role == Role::Sandbox;
    tools
        .into_iter()
        .map(|tool| Tool {
            uses_owner_accounts,
            ..tool
        })
        .collect()
}

/// Adds the argument that chooses among the caller's leases.
pub fn with_lease(tool: Tool) -> Tool {
    tool.optional("lease", "string", "Its id, if you have more than one")
}

/// Adds what every action on a page has: a lease, a timeout, and the agent's grants for sites.
pub fn on_page(tool: Tool) -> Tool {
    with_lease(tool).using_agents_grants().optional(
        "timeout",
        "integer",
        "How many seconds to wait for the page: 20 unless you say, and 300 at most",
    )
}

/// The caller of one call, as browsers and the vault see it: whose things it uses, and how its
/// user is reached.
pub struct BrowserClient<'a> {
    toolbox: &'a Toolbox,
    caller: &'a ToolCaller,
    call: &'a CallId,
    principal: Principal,
    /// The caller as an agent, unless it is a key or a device.
    agent: Option<Agent>,
    /// How many questions this call has asked, which gives each its own id.
    questions_asked: AtomicU32,
}

impl<'a> BrowserClient<'a> {
    pub fn new(
        toolbox: &'a Toolbox,
        caller: &'a ToolCaller,
        call: &'a CallId,
    ) -> Result<Self, FailureMessage> {
        Ok(Self {
            toolbox,
            caller,
            call,
            principal: Principal {
                owner: caller.owner.clone(),
                end_user: caller.end_user.clone(),
            },
            agent: agent_of(toolbox, caller)?,
            questions_asked: AtomicU32::new(0),
        })
    }

    /// Carries out an action on a page. The browser crate parses the action and its arguments.
    pub async fn step(&self, action: &str, input: &Input) -> Result<Output, FailureMessage> {
        let mut arguments = input.arguments.clone();
        arguments["action"] = action.into();
        let mut step: Step = serde_json::from_value(arguments)?;
        for file in input.files("file") {
            step.files.push((file.name, file.content));
        }

        let outcome = self.toolbox.browsers.step(self, step).await?;
        let mut output = Output::new(outcome.text, outcome.value);
        for (name, content) in outcome.files {
            output.files.push(File::new(&name, content));
        }
        Ok(output)
    }

    /// Puts files in the chat that the user reads, and notifies the user.
    pub async fn send_files(&self, text: &str, attachments: &[File]) -> Result<(), Error> {
        let context = &self.toolbox.context;
        let chat = self.chat_to_notify().await?;
        let mut stored = Vec::new();
        for file in attachments {
            let added = files::add(context, &chat, &file.name, file.content.clone()).await;
            stored.push(added.map_err(browser_error)?);
        }
        let notified = context.log.notify(&chat, text, stored).await;
        notified.map_err(browser_error)
    }

    /// The chat that the user reads, which for a task agent is its main agent's.
    ///
    /// Each call counts against that chat's rate limit.
    async fn chat_to_notify(&self) -> Result<ChatId, Error> {
        if self.caller.chat.is_none() {
            return Err(Error::Conflict(
                "that needs the user, and you have no chat to reach them in".into(),
            ));
        }
        let own_chat = self.toolbox.chat(self.caller).await;
        let own_chat = own_chat.map_err(browser_error)?;
        let root = root_of(&own_chat);
        if !LINK_RATE.admits(root) {
            return Err(Error::TooMany(format!(
                "a chat's browser may send its user {LINKS_AN_HOUR} links and files an hour"
            )));
        }
        Ok(root.clone())
    }
}

/// The caller as an agent, if it calls from a sandbox.
fn agent_of(toolbox: &Toolbox, caller: &ToolCaller) -> Result<Option<Agent>, FailureMessage> {
    let Some(id) = &caller.sandbox else {
        return Ok(None);
    };
    let sandbox = toolbox.context.sandboxes.get(id)?;
    let name = match &caller.agent {
        Some(agent) => agent.clone(),
        // A sandbox goes by its id, so that it cannot get the grants of an agent with its name.
        None => sandbox.id.to_string(),
    };
    Ok(Some(Agent {
        name,
        chat: caller.chat.clone(),
        sandbox,
    }))
}

/// Passes another crate's error through the browser crate, with its text unchanged.
fn browser_error(error: impl Display) -> Error {
    Error::Conflict(error.to_string())
}

#[async_trait]
impl Client for BrowserClient<'_> {
    fn principal(&self) -> &Principal {
        &self.principal
    }

    fn agent(&self) -> Option<&Agent> {
        self.agent.as_ref()
    }

    async fn ask(
        &self,
        mut question: Question,
        picture: Option<Vec<u8>>,
    ) -> Result<Option<String>, Error> {
        let context = &self.toolbox.context;
        let Some(chat) = &self.caller.chat else {
            return Err(Error::Conflict(
                "that needs an approval, and you have no chat to ask in".into(),
            ));
        };
        if let Some(picture) = picture {
            let added = files::add(context, chat, "page.jpg", picture).await;
            question.image = Some(added.map_err(browser_error)?.id);
        }

        let number = self.questions_asked.fetch_add(1, Ordering::Relaxed);
        let id = ApprovalId::from(format!("{}q{number}", self.call));
        let answer = context.approvals.ask_for_call(chat, &id, question).await;
        answer.map_err(browser_error)
    }

    async fn send_link(&self, text: &str, app_path: &str) -> Result<(), Error> {
        let chat = self.chat_to_notify().await?;
        let label = text.replace(MARKUP, "");
        let url = self.toolbox.link_to(app_path);
        let log = &self.toolbox.context.log;
        let notified = log.notify_of_link(&chat, &label, &url).await;
        notified.map_err(browser_error)
    }

    async fn mailed_code(
        &self,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>, Error> {
        // The mail accounts are the owner's, so an end user's browser may not read them.
        if self.principal.end_user.is_some() {
            return Ok(None);
        }
        self.toolbox
            .connections
            .mailed_code(&self.principal.owner, from, after, used)
            .await
            .map_err(browser_error)
    }

    fn markdown(&self, html: &str) -> String {
        markdown_of(html, None)
    }
}

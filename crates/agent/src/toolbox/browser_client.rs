//! One call's caller, as browsers and the vault see it: whose things it uses, and how its user is reached.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use dormouse_api::approval::Question;
use dormouse_base::ChatId;
use dormouse_browser::{Agent, Client, Error, Step, Whose};
use dormouse_tools::{Caller, Failure, File, Input, Output, Rate, Role, Tool};

use super::Toolbox;

const LINKS_AN_HOUR: u32 = 30;
/// By chat.
static LINKS: LazyLock<Rate> =
    LazyLock::new(|| Rate::new(LINKS_AN_HOUR, Duration::from_secs(3600)));

pub struct Visitor<'a> {
    toolbox: &'a Toolbox,
    caller: &'a Caller,
    call: &'a str,
    pub whose: Whose,
    pub agent: Option<Agent>,
    questions: AtomicU32,
}

/// An end user has a browser and a vault of their own. A sandbox that is no chat's has them only by a rule.
pub fn offered(caller: &Caller, tools: impl IntoIterator<Item = Tool>) -> Vec<Tool> {
    tools
        .into_iter()
        .map(|tool| Tool {
            personal: caller.role == Role::Sandbox,
            ..tool
        })
        .collect()
}

pub fn with_lease(tool: Tool) -> Tool {
    tool.may("lease", "string", "Its id, if you have more than one")
}

fn failed(error: impl ToString) -> Error {
    Error::Conflict(error.to_string())
}

impl<'a> Visitor<'a> {
    pub fn new(toolbox: &'a Toolbox, caller: &'a Caller, call: &'a str) -> Result<Self, Failure> {
        let agent = caller
            .sandbox
            .as_ref()
            .map(|id| toolbox.context.sandboxes.get(id))
            .transpose()?
            .map(|sandbox| {
                // A sandbox must not get the grants of an agent that has its name.
                let name = caller
                    .agent
                    .clone()
                    .unwrap_or_else(|| sandbox.id.to_string());
                Agent {
                    name,
                    chat: caller.chat.clone().map(String::from),
                    sandbox,
                }
            });
        let whose = Whose {
            owner: caller.owner.to_string(),
            end_user: caller.end_user.clone().map(String::from),
        };
        Ok(Self {
            toolbox,
            caller,
            call,
            whose,
            agent,
            questions: AtomicU32::new(0),
        })
    }

    pub async fn step(&self, action: &str, input: &Input) -> Result<Output, Failure> {
        let mut arguments = input.arguments.clone();
        arguments["action"] = action.into();
        let mut step: Step = serde_json::from_value(arguments)?;
        step.files = input
            .files("file")
            .into_iter()
            .map(|file| (file.name, file.content))
            .collect();
        let outcome = self.toolbox.browsers.step(self, step).await?;
        let files = outcome
            .files
            .into_iter()
            .map(|(name, content)| File::new(&name, content))
            .collect();
        Ok(Output {
            files,
            ..Output::new(outcome.text, outcome.value)
        })
    }

    /// The chat that the user reads, which for a task agent is its main agent's. Each use is counted.
    async fn users_chat(&self) -> Result<ChatId, Error> {
        self.caller
            .chat
            .as_ref()
            .ok_or_else(|| failed("that needs the user, and you have no chat to reach them in"))?;
        let chat = self.toolbox.chat(self.caller).await.map_err(failed)?;
        let chat = chat.spec.task.map_or(chat.id, |task| task.root);
        if !LINKS.admits(&chat) {
            return Err(Error::TooMany(format!(
                "a chat's browser may send its user {LINKS_AN_HOUR} links and files an hour"
            )));
        }
        Ok(chat)
    }

    pub async fn notify(&self, text: &str, files: &[File]) -> Result<(), Error> {
        let (chat, mut stored) = (self.users_chat().await?, Vec::new());
        for File { name, content } in files {
            stored.push(
                crate::files::add(&self.toolbox.context, &chat, name, content.clone())
                    .await
                    .map_err(failed)?,
            );
        }
        self.toolbox
            .context
            .log
            .notify(&chat, text, stored)
            .await
            .map_err(failed)
    }
}

#[async_trait]
impl Client for Visitor<'_> {
    fn whose(&self) -> &Whose {
        &self.whose
    }

    fn agent(&self) -> Option<&Agent> {
        self.agent.as_ref()
    }

    async fn ask(
        &self,
        mut question: Question,
        picture: Option<Vec<u8>>,
    ) -> Result<Option<String>, Error> {
        let chat = self
            .caller
            .chat
            .as_ref()
            .ok_or_else(|| failed("that needs an approval, and you have no chat to ask in"))?;
        if let Some(picture) = picture {
            question.image = Some(
                crate::files::add(&self.toolbox.context, chat, "page.jpg", picture)
                    .await
                    .map_err(failed)?
                    .id,
            );
        }
        let id = format!(
            "{}q{}",
            self.call,
            self.questions.fetch_add(1, Ordering::Relaxed)
        );
        self.toolbox
            .context
            .approvals
            .ask_for_call(chat, &id.into(), question)
            .await
            .map_err(failed)
    }

    async fn send_link(&self, text: &str, place: &str) -> Result<(), Error> {
        let text = text.replace(['[', ']', '\\', '`', '<'], "");
        let (chat, url) = (
            self.users_chat().await?,
            format!("{}/#/{place}", self.toolbox.origin),
        );
        self.toolbox
            .context
            .log
            .notify_of_link(&chat, &text, &url)
            .await
            .map_err(failed)
    }

    async fn mailed_code(
        &self,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>, Error> {
        // The mail accounts are the owner's.
        if self.whose.end_user.is_some() {
            return Ok(None);
        }
        self.toolbox
            .connections
            .mailed_code(&self.whose.owner, from, after, used)
            .await
            .map_err(failed)
    }

    fn markdown(&self, html: &str) -> String {
        dormouse_tools::markdown_of(html, None)
    }
}

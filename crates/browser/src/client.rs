//! The caller of a browser or of the vault, and the result that it gets.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_api::approval::Question;
use dormouse_base::ChatId;
use dormouse_sandbox::Sandbox;
use dormouse_store::Principal;
use serde_json::Value;

use crate::prompt::ALLOW_ONCE;
use crate::{Error, Result};

/// An agent that uses a browser on its user's behalf.
#[derive(Clone)]
pub struct Agent {
    /// The name by which grants refer to the agent.
    pub name: String,
    /// The chat in which the agent can reach its user.
    pub chat: Option<ChatId>,
    /// The agent's own sandbox. Its network policy limits where the browser may go, and deleting
    /// it ends the agent's leases.
    pub sandbox: Arc<Sandbox>,
}

/// The maker of one call, with the means to reach its user.
#[async_trait]
pub trait Client: Send + Sync {
    /// The user whose profiles, grants and vault the call uses.
    fn principal(&self) -> &Principal;

    /// The calling agent, or `None` if the user is calling. The user is never asked for approval.
    fn agent(&self) -> Option<&Agent>;

    /// Asks the user, and returns the id of the option that they choose, or `None` if they do not
    /// answer. `picture` is a JPEG.
    async fn ask(&self, question: Question, picture: Option<Vec<u8>>) -> Result<Option<String>>;

    /// Shows the user, and not the agent, a link to a page of the app.
    async fn send_link(&self, text: &str, app_path: &str) -> Result<()>;

    /// Waits for a code in a mail that has come since `after` and is none of the `used` messages.
    ///
    /// Returns the code with its message's number, or `None` if the user has no mail account.
    async fn mailed_code(
        &self,
        from: &str,
        after: i64,
        used: &[u64],
    ) -> Result<Option<(String, u64)>>;

    /// Converts HTML to Markdown.
    fn markdown(&self, html: &str) -> String;
}

/// Asks the user a question, and fails unless they allow the request.
pub async fn require_approval(
    client: &dyn Client,
    question: Question,
    picture: Option<Vec<u8>>,
) -> Result<()> {
    let chosen = client.ask(question, picture).await?;
    if chosen.as_deref() != Some(ALLOW_ONCE) {
        return Err(Error::rejected());
    }
    Ok(())
}

/// The result of a call, as text for a model and as JSON for a program.
#[derive(Default)]
pub struct Outcome {
    pub text: String,
    pub value: Value,
    /// Each file's name and content.
    pub files: Vec<(String, Vec<u8>)>,
}

impl Outcome {
    pub(crate) fn new(text: impl Into<String>, value: Value) -> Self {
        Self {
            text: text.into(),
            value,
            files: Vec::new(),
        }
    }

    pub(crate) fn file(name: impl Into<String>, content: Vec<u8>) -> Self {
        Self {
            files: vec![(name.into(), content)],
            ..Self::default()
        }
    }
}

//! Adds a user's MCP servers and mail accounts, and finishes signing in to them.

use dormouse_api::tools::{Connection, NewConnection};
use dormouse_base::UserId;
use dormouse_tools::SignInReply;
use tracing::Instrument;

use crate::{Node, Result, policies};

/// A connection that has just been stored.
pub struct AddedConnection {
    pub connection: Connection,
    /// Where the files of the local server that it replaced are kept, if it replaced one.
    pub notice: Option<String>,
}

/// What an OAuth service sends back when the owner has signed in, or has failed to.
pub struct Callback {
    pub state: String,
    pub issuer: Option<String>,
    pub code: Option<String>,
    /// The service's reason for giving no code.
    pub error: Option<String>,
}

/// Stores a connection, in place of any of that name.
pub async fn add(
    node: &Node,
    owner: &UserId,
    name: &str,
    new: NewConnection,
) -> Result<AddedConnection> {
    node.tools.check_namespace(name)?;
    let allow = policies::rules(node, &new.allow)?;
    let (connection, notice) = node.tools.add_connection(owner, name, new, allow).await?;
    Ok(AddedConnection { connection, notice })
}

/// Trades a callback's code for tokens, and tries the connection with them.
pub async fn finish_sign_in(node: &Node, callback: Callback) -> Result<Connection> {
    let tools = node.tools.clone();
    let work = async move {
        let refusal = callback.error.as_deref().unwrap_or("it gave no code");
        let reply = match &callback.code {
            Some(code) => SignInReply::Code(code),
            None => SignInReply::Refused(refusal),
        };
        let issuer = callback.issuer.as_deref();
        tools.finish_sign_in(&callback.state, issuer, reply).await
    };

    // A code works once, so its tokens must be stored even if the browser goes away.
    let task = tokio::spawn(work.in_current_span());
    let outcome = task.await.map_err(anyhow::Error::from)?;
    Ok(outcome?)
}

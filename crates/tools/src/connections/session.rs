//! Opens the session with a connection's MCP server, and keeps it for later calls.

use std::sync::Arc;
use std::time::Duration;

use super::Locked;
use super::spec::Kind;
use crate::mcp::{Remote, Session};
use crate::reply::ConnectionError;

/// A server gets this long to start and to list its tools, even if its calls get less.
const MIN_START_TIMEOUT: Duration = Duration::from_secs(60);

impl Locked<'_> {
    /// The connection's session if that still works, or else a new one, whose tools are stored.
    pub(super) async fn open_session(
        &mut self,
        key: Option<String>,
    ) -> Result<Arc<Session>, ConnectionError> {
        if let Some(session) = self.session.take()
            && session.resume(key.clone()).await
        {
            *self.session = Some(session.clone());
            return Ok(session);
        }

        let timeout = self.spec.timeout().max(MIN_START_TIMEOUT);
        let session = Arc::new(self.start_session(key, timeout).await?);
        let tools = session.tools(timeout).await?;
        tracing::debug!(user = %self.owner, connection = self.name, "MCP session opened");

        if tools != self.spec.tools || self.spec.problem.is_some() {
            self.spec.tools = tools;
            self.spec.problem = None;
            self.save().await.map_err(ConnectionError::failed)?;
        }
        *self.session = Some(session.clone());
        Ok(session)
    }

    async fn start_session(
        &self,
        key: Option<String>,
        timeout: Duration,
    ) -> Result<Session, ConnectionError> {
        match &self.spec.kind {
            Kind::Remote { url, header } => {
                let remote = Remote::new(self.connections.gateway.clone(), header.clone(), key);
                Session::remote(remote, url, timeout).await
            }
            Kind::Local { command, sandbox } => {
                let Ok(sandbox) = self.connections.sandboxes.get(sandbox) else {
                    let reason = format!("its sandbox has been deleted; add `{}` again", self.name);
                    return Err(ConnectionError::Failed(reason));
                };
                Session::local(sandbox, command, timeout).await
            }
            Kind::Mail(_) => Err(ConnectionError::failed("a mail account has no session")),
        }
    }
}

//! A session with an MCP server. Only this module and its parts know of `rmcp`.

mod effect;
mod local;
mod remote;
mod translate;

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::clip;
use dormouse_sandbox::Sandbox;
use rmcp::model::{ClientConfig, ProtocolVersion};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, RunningService, serve_client_with_lifecycle,
};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransport, StreamableHttpClientTransportConfig,
};
use rmcp::{RoleClient, ServiceError};
use serde_json::{Value, json};

use self::local::Local;
pub use self::remote::Remote;
use crate::reply::ConnectionError;
use crate::tool::{Output, Tool};

const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// The most pages of a server's list of tools that are read.
const MAX_PAGES: usize = 20;

pub struct Session {
    service: RunningService<RoleClient, ClientConfig>,
    server: Server,
}

enum Server {
    Remote(Remote),
    Local(Local),
}

impl Session {
    /// Opens a session with a server at `url`. Each handshake may take `timeout`.
    pub async fn remote(
        remote: Remote,
        url: &str,
        timeout: Duration,
    ) -> Result<Self, ConnectionError> {
        let mut refusals = Vec::new();
        for handshake in handshakes() {
            let config =
                StreamableHttpClientTransportConfig::with_uri(url).reinit_on_expired_session(false);
            let transport = StreamableHttpClientTransport::with_client(remote.clone(), config);
            let opening = serve_client_with_lifecycle(client_config(), transport, handshake);
            let Ok(opened) = tokio::time::timeout(timeout, opening).await else {
                return Err(ConnectionError::Failed(no_answer(timeout)));
            };

            match opened {
                Ok(service) => {
                    let server = Server::Remote(remote);
                    return Ok(Self { service, server });
                }
                Err(error) => match remote.take_last_error() {
                    Some(cause @ ConnectionError::Unauthorized { .. }) => return Err(cause),
                    Some(cause) => refusals.push(cause.to_string()),
                    None => refusals.push(error.to_string()),
                },
            }
        }
        Err(first_of(&refusals))
    }

    /// Starts a server in its sandbox, and opens a session. Each handshake may take `timeout`.
    pub async fn local(
        sandbox: Arc<Sandbox>,
        command: &[String],
        timeout: Duration,
    ) -> Result<Self, ConnectionError> {
        let mut refusals = Vec::new();
        for handshake in handshakes() {
            let started = Local::start(sandbox.clone(), command).await;
            let (local, _lease, pipe) = started.map_err(ConnectionError::failed)?;
            let (reader, writer) = tokio::io::split(pipe);
            let transport = AsyncRwTransport::new_client(reader, writer)
                .with_max_line_length(MAX_MESSAGE_BYTES);
            let opening = serve_client_with_lifecycle(client_config(), transport, handshake);
            let Ok(opened) = tokio::time::timeout(timeout, opening).await else {
                return Err(ConnectionError::Failed(no_answer(timeout)));
            };

            match opened {
                Ok(service) => {
                    let server = Server::Local(local);
                    return Ok(Self { service, server });
                }
                Err(ClientInitializeError::JsonRpcError(error)) => {
                    refusals.push(error.message.to_string());
                }
                Err(error) => {
                    let reason = local.end_reason().unwrap_or_else(|| error.to_string());
                    return Err(ConnectionError::Failed(reason));
                }
            }
        }
        Err(first_of(&refusals))
    }

    /// Readies the session for another call with this key. Returns whether it can take one.
    pub async fn resume(&self, key: Option<String>) -> bool {
        let is_usable = match &self.server {
            Server::Remote(remote) => remote.resume(key),
            Server::Local(local) => local.resume().await,
        };
        is_usable && !self.service.is_transport_closed()
    }

    pub async fn tools(&self, timeout: Duration) -> Result<Vec<Tool>, ConnectionError> {
        let listing = self.service.list_all_tools_with_max_pages(MAX_PAGES);
        match self.request(timeout, listing).await {
            Ok(listed) => translate::tools(&json!(listed.items)),
            // Listing changes nothing, so there is no outcome to be unsure of.
            Err(ConnectionError::Unknown(reason)) => Err(ConnectionError::Failed(reason)),
            Err(error) => Err(error),
        }
    }

    pub async fn call(
        &self,
        name: &str,
        arguments: &Value,
        timeout: Duration,
    ) -> Result<Output, ConnectionError> {
        let parameters = json!({"name": name, "arguments": arguments});
        let parameters = serde_json::from_value(parameters).map_err(ConnectionError::failed)?;
        let calling = self.service.call_tool(parameters);
        let result = self.request(timeout, calling).await?;
        translate::output(json!(result))
    }

    /// Awaits a request, with a local server's sandbox kept awake.
    async fn request<T>(
        &self,
        timeout: Duration,
        request: impl Future<Output = Result<T, ServiceError>>,
    ) -> Result<T, ConnectionError> {
        let _lease = match &self.server {
            Server::Local(local) => Some(local.wake().await.map_err(ConnectionError::failed)?),
            Server::Remote(_) => None,
        };
        let error = match tokio::time::timeout(timeout, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            // The server has answered with an error, so the session is still good.
            Ok(Err(ServiceError::McpError(error))) => {
                return Err(ConnectionError::Failed(clip(&error.message, 4000)));
            }
            Ok(Err(error)) => self.explain(&error),
            Err(_) => ConnectionError::Unknown(no_answer(timeout)),
        };

        // The next call gets a new session, unless all that it needs is a new token.
        match &self.server {
            Server::Remote(_) if matches!(error, ConnectionError::Unauthorized { .. }) => {}
            Server::Remote(remote) => remote.retire(),
            Server::Local(local) => local.retire(),
        }
        Err(error)
    }

    /// Finds the cause of a transport's failure.
    fn explain(&self, error: &ServiceError) -> ConnectionError {
        let cause = match &self.server {
            Server::Remote(_) => remote::cause_of(error),
            Server::Local(local) => local.end_reason().map(ConnectionError::Unknown),
        };
        cause.unwrap_or_else(|| {
            let detail = clip(&error.to_string(), 400);
            ConnectionError::Unknown(format!("its server's answer broke off: {detail}"))
        })
    }
}

/// The handshakes in the order in which they are tried. Most servers take the older one, and some
/// old servers crash on the newer.
fn handshakes() -> [ClientLifecycleMode; 2] {
    [
        ClientLifecycleMode::Initialize,
        ClientLifecycleMode::Discover {
            preferred_versions: vec![ProtocolVersion::LATEST],
        },
    ]
}

fn client_config() -> ClientConfig {
    let mut config = ClientConfig::default();
    config.client_info.name = "dormouse".into();
    config.client_info.version = env!("CARGO_PKG_VERSION").into();
    config.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
    config
}

/// The error for a server that has refused every handshake.
fn first_of(refusals: &[String]) -> ConnectionError {
    let first = refusals.first().map(String::as_str).unwrap_or_default();
    ConnectionError::Failed(clip(first, 1000))
}

fn no_answer(timeout: Duration) -> String {
    format!("its server gave no answer in {} s", timeout.as_secs())
}

//! A session with an MCP server. All that we know of `rmcp` is in this module and those below it.

mod local;
mod remote;
mod translate;

use std::sync::Arc;
use std::time::Duration;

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
use tokio::time::timeout;

use self::local::Local;
pub use self::remote::Remote;
pub use self::translate::words;
use crate::{Output, Tool, clip};

const MAX_MESSAGE: usize = 16 << 20;
const MAX_PAGES: usize = 20;

#[derive(Debug, Clone)]
pub enum Trouble {
    /// It refused the key or the token, with this challenge, and did nothing.
    SignIn(String),
    /// It no longer knows the session, and did nothing.
    Stale,
    Failed(String),
    /// It may have done what it was asked.
    Unknown(String),
}

impl Trouble {
    pub fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }

    pub fn text(self) -> String {
        match self {
            Self::SignIn(_) => "it refuses the key, password or sign-in".into(),
            Self::Stale => "it keeps forgetting its session".into(),
            Self::Failed(why) | Self::Unknown(why) => why,
        }
    }
}

enum Line {
    Remote(Remote),
    Local(Local),
}

pub struct Session {
    service: RunningService<RoleClient, ClientConfig>,
    line: Line,
}

/// Most servers take the older greeting, and some of the older ones die of the newer.
fn greetings() -> [ClientLifecycleMode; 2] {
    [
        ClientLifecycleMode::Initialize,
        ClientLifecycleMode::Discover {
            preferred_versions: vec![ProtocolVersion::LATEST],
        },
    ]
}

fn hello() -> ClientConfig {
    let mut hello = ClientConfig::default();
    (hello.client_info.name, hello.client_info.version) =
        ("dormouse".into(), env!("CARGO_PKG_VERSION").into());
    hello.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
    hello
}

fn silent(patience: Duration) -> String {
    format!("its server gave no answer in {} s", patience.as_secs())
}

impl Session {
    pub async fn remote(remote: Remote, url: &str, patience: Duration) -> Result<Self, Trouble> {
        let mut first = None;
        for greeting in greetings() {
            let config =
                StreamableHttpClientTransportConfig::with_uri(url).reinit_on_expired_session(false);
            let transport = StreamableHttpClientTransport::with_client(remote.clone(), config);
            match timeout(
                patience,
                serve_client_with_lifecycle(hello(), transport, greeting),
            )
            .await
            {
                Ok(Ok(service)) => {
                    return Ok(Self {
                        service,
                        line: Line::Remote(remote),
                    });
                }
                Ok(Err(error)) => match remote.last_trouble() {
                    Some(trouble @ Trouble::SignIn(_)) => return Err(trouble),
                    trouble => {
                        first = first.or(Some(
                            trouble.map_or_else(|| error.to_string(), Trouble::text),
                        ))
                    }
                },
                Err(_) => return Err(Trouble::Failed(silent(patience))),
            }
        }
        Err(Trouble::Failed(clip(&first.unwrap_or_default(), 1000)))
    }

    pub async fn local(
        sandbox: Arc<Sandbox>,
        command: &[String],
        patience: Duration,
    ) -> Result<Self, Trouble> {
        let mut first = None;
        for greeting in greetings() {
            let (local, _lease, pipe) = Local::start(sandbox.clone(), command)
                .await
                .map_err(Trouble::failed)?;
            let (from, to) = tokio::io::split(pipe);
            let transport =
                AsyncRwTransport::new_client(from, to).with_max_line_length(MAX_MESSAGE);
            match timeout(
                patience,
                serve_client_with_lifecycle(hello(), transport, greeting),
            )
            .await
            {
                Ok(Ok(service)) => {
                    return Ok(Self {
                        service,
                        line: Line::Local(local),
                    });
                }
                Ok(Err(ClientInitializeError::JsonRpcError(error))) => {
                    first = first.or(Some(error.message.to_string()))
                }
                Ok(Err(error)) => {
                    return Err(Trouble::Failed(
                        local.ending().unwrap_or_else(|| error.to_string()),
                    ));
                }
                Err(_) => return Err(Trouble::Failed(silent(patience))),
            }
        }
        Err(Trouble::Failed(clip(&first.unwrap_or_default(), 1000)))
    }

    /// Whether it can take another call, with this key.
    pub async fn resume(&self, key: Option<String>) -> bool {
        let is_there = match &self.line {
            Line::Remote(remote) => remote.resume(key),
            Line::Local(local) => local.resume().await,
        };
        is_there && !self.service.is_transport_closed()
    }

    pub async fn tools(&self, patience: Duration) -> Result<Vec<Tool>, Trouble> {
        let listed = self
            .ask(
                patience,
                self.service.list_all_tools_with_max_pages(MAX_PAGES),
            )
            .await;
        translate::tools(&json!(
            listed
                .map_err(|trouble| if let Trouble::Unknown(why) = trouble {
                    Trouble::Failed(why)
                } else {
                    trouble
                })?
                .items
        ))
    }

    pub async fn call(
        &self,
        name: &str,
        arguments: &Value,
        patience: Duration,
    ) -> Result<Output, Trouble> {
        let request = serde_json::from_value(json!({"name": name, "arguments": arguments}))
            .map_err(Trouble::failed)?;
        translate::output(json!(
            self.ask(patience, self.service.call_tool(request)).await?
        ))
    }

    async fn ask<T>(
        &self,
        patience: Duration,
        request: impl Future<Output = Result<T, ServiceError>>,
    ) -> Result<T, Trouble> {
        let _awake = match &self.line {
            Line::Local(local) => Some(local.wake().await.map_err(Trouble::failed)?),
            Line::Remote(_) => None,
        };
        let trouble = match (timeout(patience, request).await, &self.line) {
            (Ok(Ok(answer)), _) => return Ok(answer),
            (Ok(Err(ServiceError::McpError(error))), _) => {
                return Err(Trouble::Failed(clip(&error.message, 4000)));
            }
            (Ok(Err(error)), Line::Remote(_)) if let Some(trouble) = remote::trouble_in(&error) => {
                trouble
            }
            (Ok(Err(_)), Line::Local(local)) if let Some(ending) = local.ending() => {
                Trouble::Unknown(ending)
            }
            (Ok(Err(error)), _) => Trouble::Unknown(format!(
                "its server's answer broke off: {}",
                clip(&error.to_string(), 400)
            )),
            (Err(_), _) => Trouble::Unknown(silent(patience)),
        };
        // The next call gets a new one.
        match &self.line {
            Line::Remote(_) if matches!(trouble, Trouble::SignIn(_)) => {}
            Line::Remote(remote) => remote.retire(),
            Line::Local(local) => local.retire(),
        }
        Err(trouble)
    }
}

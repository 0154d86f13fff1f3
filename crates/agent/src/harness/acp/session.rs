//! Starts a harness, and gets it back into the chat's conversation.
//!
//! The first way that works is used: `session/resume`; `session/load`, whose replay is thrown
//! away; or a new session that is told the history. Each request has a time limit.

use std::time::Duration;

use agent_client_protocol_schema::ProtocolVersion;
use agent_client_protocol_schema::v1::{
    AGENT_METHOD_NAMES, ClientCapabilities, ClientSessionCapabilities, Implementation,
    InitializeRequest, ListSessionsRequest, LoadSessionRequest, McpServer, NewSessionRequest,
    NewSessionResponse, NoticeCapabilities, ResumeSessionRequest, SessionId, SessionModeId,
    SetSessionModeRequest, SetSessionTitleRequest,
};
use dormouse_chat::Approve;
use dormouse_sandbox::Lease;
use dormouse_templates::HarnessSpec;
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

use super::connection::Connection;
use super::error::{AcpError, Fault};
use super::incoming::{AgentCapabilities, InitializeResponse, ListSessionsResponse};
use super::requester::Requester;
use super::{extensions, launch, lenient};
use crate::turn::Turn;

/// A replay may trail the response. It is taken to be over after this much silence.
const REPLAY_SILENCE: Duration = Duration::from_millis(250);
const MAX_LIST_PAGES: usize = 10;
const MAX_SESSION_ID: usize = 1024;

/// A way of getting a harness back into a session that it had before.
#[derive(Clone, Copy)]
enum Reopen {
    Resume,
    Load,
}

impl Reopen {
    /// The ways that a harness offers, best first.
    fn offered(capabilities: &AgentCapabilities) -> Vec<Self> {
        let mut ways = Vec::new();
        if capabilities.session_capabilities.resume {
            ways.push(Self::Resume);
        }
        if capabilities.load_session {
            ways.push(Self::Load);
        }
        ways
    }

    fn method(self) -> &'static str {
        match self {
            Self::Resume => AGENT_METHOD_NAMES.session_resume,
            Self::Load => AGENT_METHOD_NAMES.session_load,
        }
    }
}

/// Whether a harness that has agreed to reopen a session seems to have its conversation.
enum Conversation {
    Remembered,
    Forgotten,
    /// The harness has no list of sessions to look in, but a load's replay could show it.
    Unverified,
}

/// A `session/resume` that has `mcpServers`, which the schema's type leaves out when it is empty.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResumeParams {
    #[serde(flatten)]
    request: ResumeSessionRequest,
    mcp_servers: Vec<McpServer>,
}

/// A `session/list` that returns the harness's cursor as it came, even if that is not a string.
#[derive(Serialize)]
struct ListParams {
    #[serde(flatten)]
    request: ListSessionsRequest,
    #[serde(skip_serializing_if = "Option::is_none")]
    cursor: Option<Value>,
}

/// Starts the harness, and opens the chat's session in it.
pub async fn open(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<Connection, AcpError> {
    warn_of_missing_key(turn, lease, harness).await?;
    let (mut connection, capabilities) = restart(turn, lease, harness).await?;
    match turn.cursor.session.clone() {
        Some(session) => {
            restore(
                turn,
                lease,
                &mut connection,
                harness,
                &capabilities,
                session,
            )
            .await?
        }
        None => open_new(turn, &mut connection, harness).await?,
    }
    Ok(connection)
}

/// Gives up the chat's session for a new one, and tells the user the reason.
pub async fn start_over(
    turn: &mut Turn<'_>,
    connection: &mut Connection,
    harness: &HarnessSpec,
    reason: &str,
) -> Result<(), AcpError> {
    tracing::info!("the harness's session cannot be resumed; starting a new one");
    turn.notice(format!(
        "the harness could not resume its session ({reason}), so it starts a new one from this \
         chat's log"
    ));
    open_new(turn, connection, harness).await
}

/// Agrees on the protocol's version, and returns what the harness can do.
pub async fn initialize(
    requester: &mut impl Requester,
    connection: &mut Connection,
    harness: &HarnessSpec,
) -> Result<AgentCapabilities, AcpError> {
    let in_session = ClientSessionCapabilities::new().notices(NoticeCapabilities::new());
    let request = InitializeRequest::new(ProtocolVersion::V1)
        .client_info(Implementation::new("dormouse", env!("CARGO_PKG_VERSION")))
        .client_capabilities(ClientCapabilities::new().session(in_session));
    let method = AGENT_METHOD_NAMES.initialize;
    let reply = connection
        .call(requester, method, request, timeout(harness))
        .await?;

    let response: InitializeResponse = lenient::read(reply.result);
    if let Some(version) = response.protocol_version
        && version != u64::from(ProtocolVersion::V1.as_u16())
    {
        return Err(AcpError::Broken(Fault::UnsupportedVersion(version)));
    }
    Ok(response.agent_capabilities)
}

/// Makes a session that works in `folder`, and returns its id.
pub async fn create(
    requester: &mut impl Requester,
    connection: &mut Connection,
    harness: &HarnessSpec,
    folder: &str,
) -> Result<String, AcpError> {
    let request = NewSessionRequest::new(folder).meta(extensions::session_meta());
    let method = AGENT_METHOD_NAMES.session_new;
    let reply = connection
        .call(requester, method, request, timeout(harness))
        .await?;

    let response: Option<NewSessionResponse> = lenient::try_read(reply.result);
    let session = match response {
        Some(response) if response.session_id.0.len() <= MAX_SESSION_ID => response.session_id,
        _ => return Err(AcpError::Broken(Fault::NoSessionId)),
    };

    if harness.needs_title {
        let request = SetSessionTitleRequest::new(session.clone(), "chat");
        let method = AGENT_METHOD_NAMES.session_set_title;
        connection
            .call(requester, method, request, timeout(harness))
            .await?;
    }
    Ok(session.to_string())
}

/// Tells the harness whether to ask for approvals.
///
/// Harnesses forget their mode, so it is set in every session that is opened.
pub async fn set_mode(
    requester: &mut impl Requester,
    connection: &mut Connection,
    harness: &HarnessSpec,
    approve: Approve,
    session: &str,
) -> Result<(), AcpError> {
    let mode = match approve {
        Approve::Auto => harness.auto_mode.as_deref(),
        Approve::Ask => harness.ask_mode.as_deref(),
    };
    let Some(mode) = mode else {
        return Ok(());
    };
    let request = SetSessionModeRequest::new(SessionId::new(session), SessionModeId::new(mode));
    let method = AGENT_METHOD_NAMES.session_set_mode;
    connection
        .call(requester, method, request, timeout(harness))
        .await?;
    Ok(())
}

fn timeout(harness: &HarnessSpec) -> Duration {
    Duration::from_secs(harness.timeout_seconds)
}

async fn warn_of_missing_key(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<(), AcpError> {
    if let Some(api) = &harness.api
        && lease.sandbox.secrets().await?.is_empty()
    {
        turn.notice(format!(
            "this agent has no API key; give it one with `dormouse secret set {} --host {}`",
            api.secret, api.host
        ));
    }
    Ok(())
}

/// Starts a new process of the harness, in place of any that the chat has.
async fn restart(
    turn: &mut Turn<'_>,
    lease: &Lease,
    harness: &HarnessSpec,
) -> Result<(Connection, AgentCapabilities), AcpError> {
    launch::kill(turn, lease).await;

    // The process's id is stored before it starts, so that a later server can end it.
    let process = launch::new_cursor(lease).await?;
    turn.cursor.process = Some(process.clone());
    turn.commit().await?;

    let mut connection = launch::spawn(&process, lease, &turn.chat.spec.agent, harness).await?;
    let capabilities = initialize(turn, &mut connection, harness).await?;
    Ok((connection, capabilities))
}

/// Tries each way of reopening `session`, and starts over if none works.
async fn restore(
    turn: &mut Turn<'_>,
    lease: &Lease,
    connection: &mut Connection,
    harness: &HarnessSpec,
    capabilities: &AgentCapabilities,
    session: String,
) -> Result<(), AcpError> {
    let mut failures = Vec::new();
    let mut is_resumed_unverified = false;
    let mut is_restored = false;
    for way in Reopen::offered(capabilities) {
        let method = way.method();
        match reopen(turn, connection, harness, capabilities, way, &session).await {
            Ok(Conversation::Remembered) => is_restored = true,
            Ok(Conversation::Unverified) => is_resumed_unverified = true,
            Ok(Conversation::Forgotten) => {
                failures.push(format!(
                    "after `{method}` it had forgotten the conversation"
                ));
            }
            // The load was only a check on the resume, and its failure shows nothing against that.
            Err(AcpError::Refused(refusal))
                if is_resumed_unverified && !refusal.is_unknown_session =>
            {
                is_restored = true;
            }
            Err(AcpError::Refused(refusal)) => {
                failures.push(format!("`{method}` failed: {}", refusal.message));
            }
            Err(AcpError::Broken(fault)) => {
                let (replacement, _) = restart(turn, lease, harness).await?;
                *connection = replacement;
                failures.push(format!("it {fault}"));
            }
            Err(other) => return Err(other),
        }
        if is_restored {
            break;
        }
    }

    if !is_restored {
        let reason = if failures.is_empty() {
            "it has no way to".to_owned()
        } else {
            failures.join("; ")
        };
        return start_over(turn, connection, harness, &reason).await;
    }
    if !failures.is_empty() {
        turn.notice(format!(
            "the harness could not resume its session ({}), so it was loaded instead",
            failures.join("; ")
        ));
    }
    activate(turn, connection, harness, session).await
}

async fn reopen(
    turn: &mut Turn<'_>,
    connection: &mut Connection,
    harness: &HarnessSpec,
    capabilities: &AgentCapabilities,
    way: Reopen,
    session: &str,
) -> Result<Conversation, AcpError> {
    let id = SessionId::new(session);
    let folder = turn.chat.spec.working_folder().to_owned();
    let meta = extensions::session_meta();
    let reply = match way {
        Reopen::Resume => {
            let params = ResumeParams {
                request: ResumeSessionRequest::new(id, folder).meta(meta),
                mcp_servers: Vec::new(),
            };
            connection
                .call(turn, way.method(), params, timeout(harness))
                .await?
        }
        Reopen::Load => {
            let request = LoadSessionRequest::new(id, folder).meta(meta);
            connection
                .call(turn, way.method(), request, timeout(harness))
                .await?
        }
    };
    let has_replayed_late = drain_replay(turn, connection, harness).await?;

    let is_remembered = match way {
        Reopen::Load => reply.has_replayed || has_replayed_late,
        Reopen::Resume if capabilities.session_capabilities.list => {
            may_be_listed(turn, connection, harness, session).await?
        }
        Reopen::Resume if capabilities.load_session => return Ok(Conversation::Unverified),
        Reopen::Resume => true,
    };
    if is_remembered {
        Ok(Conversation::Remembered)
    } else {
        Ok(Conversation::Forgotten)
    }
}

/// Drops messages until the harness falls silent. Returns whether any were of the conversation.
async fn drain_replay(
    turn: &mut Turn<'_>,
    connection: &mut Connection,
    harness: &HarnessSpec,
) -> Result<bool, AcpError> {
    let give_up_at = Instant::now() + timeout(harness);
    let mut has_replayed = false;
    loop {
        let deadline = give_up_at.min(Instant::now() + REPLAY_SILENCE);
        match connection.next_message_until(turn, deadline).await? {
            Some(message) => has_replayed |= message.is_conversation(),
            None => return Ok(has_replayed),
        }
    }
}

/// Returns `false` only if the harness gives its whole list of sessions, and that lacks `session`.
async fn may_be_listed(
    turn: &mut Turn<'_>,
    connection: &mut Connection,
    harness: &HarnessSpec,
    session: &str,
) -> Result<bool, AcpError> {
    let wanted = SessionId::new(session);
    let method = AGENT_METHOD_NAMES.session_list;
    let mut cursor = None;
    for _ in 0..MAX_LIST_PAGES {
        let params = ListParams {
            request: ListSessionsRequest::new().cwd(turn.chat.spec.working_folder()),
            cursor,
        };
        let reply = match connection
            .call(turn, method, params, timeout(harness))
            .await
        {
            Ok(reply) => reply,
            Err(AcpError::Refused(_)) => return Ok(true),
            Err(other) => return Err(other),
        };

        let page: ListSessionsResponse = lenient::read(reply.result);
        if page
            .sessions
            .iter()
            .any(|listed| listed.session_id == wanted)
        {
            return Ok(true);
        }
        if page.next_cursor.is_none() {
            return Ok(false);
        }
        cursor = page.next_cursor;
    }
    Ok(true)
}

async fn open_new(
    turn: &mut Turn<'_>,
    connection: &mut Connection,
    harness: &HarnessSpec,
) -> Result<(), AcpError> {
    turn.process().ready = false;
    let folder = turn.chat.spec.working_folder().to_owned();
    let session = create(turn, connection, harness, &folder).await?;
    turn.cursor.needs_history = true;
    activate(turn, connection, harness, session).await
}

/// Makes `session` the chat's, and marks the process as ready for prompts.
async fn activate(
    turn: &mut Turn<'_>,
    connection: &mut Connection,
    harness: &HarnessSpec,
    session: String,
) -> Result<(), AcpError> {
    let approve = turn.chat.spec.agent.approve;
    set_mode(turn, connection, harness, approve, &session).await?;

    turn.cursor.session = Some(session);
    let process = turn.process();
    process.read = connection.offset();
    process.ready = true;
    Ok(())
}

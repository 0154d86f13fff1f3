//! Decides who is asking, and whether the thing that they name is theirs.
//!
//! A route gets a user, a sandbox or a chat only through one of these extractors, so it cannot
//! forget the check. Another user's things are not found, rather than forbidden. Each extractor
//! also arms the request's [`Cutoff`], so the request ends if its credential is revoked.

use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::memory::END_USER_HEADER;
use dormouse_api::process::{SANDBOX_HEADER, TOKEN_HEADER};
use dormouse_base::{ChatId, EndUserId, SandboxId};
use dormouse_chat::Chat;
use dormouse_memory::Memory;
use dormouse_node::Node;
use dormouse_node::credentials::{Credential, Scope};
use dormouse_node::end_users::check_end_user;
use dormouse_sandbox::Sandbox;
use dormouse_store::{Device, User};

use crate::cutoff::Cutoff;
use crate::error::{Error, Result};
use crate::extract::header;
use crate::{NodeState, room, trace};

/// The routes that start a command or type into one. They make the caller the sandbox's last
/// visitor.
const COMMAND_PATHS: [&str; 3] = [
    "/process.Process/Start",
    "/process.Process/SendInput",
    "/process.Process/StreamInput",
];

/// The paired device that made a request. The middleware that checks cookies puts this in the
/// request's extensions.
#[derive(Clone)]
pub struct PairedDevice {
    pub device: Device,
    pub credential: Credential,
    /// A `Set-Cookie` value that extends the life of the device's cookie.
    pub renewal: String,
}

/// The key or the paired device that a request came with.
pub struct Authenticated(pub Credential);

impl<S: NodeState> FromRequestParts<S> for Authenticated {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let credential = authenticate(parts, state.node()).await?;
        Ok(Self(credential))
    }
}

/// A user, who may be acting for one of their end users.
pub struct ActingUser {
    pub user: User,
    pub end_user: Option<EndUserId>,
}

impl ActingUser {
    /// Whether the caller sees something that belongs to `end_user`. A builder sees what belongs
    /// to any of their end users, but while acting for one of them sees only that one's things.
    pub fn sees(&self, end_user: Option<&EndUserId>) -> bool {
        self.end_user.is_none() || self.end_user.as_ref() == end_user
    }

    /// Names the memory of the user, or of the end user for whom they act.
    pub fn memory_key(&self) -> dormouse_memory::MemoryKey {
        dormouse_memory::MemoryKey {
            owner: self.user.id.clone(),
            owner_name: self.user.name.clone(),
            end_user: self.end_user.clone(),
        }
    }
}

impl<S: NodeState> FromRequestParts<S> for ActingUser {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let node = state.node();
        let credential = authenticate(parts, node).await?;
        let user = node.store.user(&credential.owner).await?;
        let end_user = named_end_user(&parts.headers)?;
        room::charge(node, &user.id, parts).await?;
        Ok(Self { user, end_user })
    }
}

/// A user who acts for themselves. A request that names an end user is refused.
pub struct ActingAsSelf(pub User);

impl<S: NodeState> FromRequestParts<S> for ActingAsSelf {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let acting = ActingUser::from_request_parts(parts, state).await?;
        // Ignoring the header would mix a builder's end users together.
        if acting.end_user.is_some() {
            return Err(Error::invalid(
                "`Dormouse-User` and `--end-user` are for memory, browsers, the vault, sandboxes \
                 and chats, and what this route has is yours alone",
            ));
        }
        Ok(Self(acting.user))
    }
}

/// The caller or their end user, as the holder of browsers and a vault.
pub struct ActingPrincipal(pub dormouse_store::Principal);

impl<S: NodeState> FromRequestParts<S> for ActingPrincipal {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let acting = ActingUser::from_request_parts(parts, state).await?;
        Ok(Self(dormouse_store::Principal {
            owner: acting.user.id,
            end_user: acting.end_user,
        }))
    }
}

/// The memory of the caller or of their end user, and the caller's name.
pub struct OwnMemory(pub Arc<Memory>, pub String);

impl<S: NodeState> FromRequestParts<S> for OwnMemory {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let acting = ActingUser::from_request_parts(parts, state).await?;
        let memory = state.node().memories.get(&acting.memory_key()).await?;
        Ok(Self(memory, acting.user.name))
    }
}

/// Proof that the caller is the server's operator.
pub struct Operator;

impl Operator {
    pub fn check(user: &User) -> Result<Self> {
        if !user.operator {
            return Err(forbidden("only the server's operator may do this"));
        }
        Ok(Self)
    }
}

impl<S: NodeState> FromRequestParts<S> for Operator {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let ActingAsSelf(user) = ActingAsSelf::from_request_parts(parts, state).await?;
        Self::check(&user)
    }
}

/// Proof that the caller has the operator's key, and is not just one of the operator's devices.
/// It guards the routes that hand out what signing a device out could not take back.
pub struct OperatorKey;

impl<S: NodeState> FromRequestParts<S> for OperatorKey {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Operator::from_request_parts(parts, state).await?;
        let credential = authenticate(parts, state.node()).await?;
        if credential.is_device() {
            return Err(forbidden(
                "a paired device cannot make keys, since they would outlast it; \
                 use the operator's key",
            ));
        }
        Ok(Self)
    }
}

/// The paired device whose cookie the request has.
pub struct ThisDevice(pub Device);

impl<S: NodeState> FromRequestParts<S> for ThisDevice {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let Some(paired) = parts.extensions.get::<PairedDevice>() else {
            return Err(unauthorized("this needs a paired device's cookie"));
        };
        bind_to(&paired.credential, parts);
        Ok(Self(paired.device.clone()))
    }
}

/// The caller's sandbox whose id or name is the path's `{id}`.
pub struct OwnSandbox(pub Arc<Sandbox>);

impl OwnSandbox {
    /// Returns the sandbox if it runs the service of the built-in template with this name.
    pub fn serving(self, name: &str) -> Result<Arc<Sandbox>> {
        if !self.0.spec.image.has_service(name) {
            let message = format!("this sandbox has no {name}; make one with `-t {name}`");
            return Err(Error::new(StatusCode::CONFLICT, message));
        }
        Ok(self.0)
    }
}

impl<S: NodeState> FromRequestParts<S> for OwnSandbox {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let ActingUser { user, end_user } = ActingUser::from_request_parts(parts, state).await?;
        let id_or_name = path_id(parts).await?;

        let sandboxes = &state.node().sandboxes;
        let not_found = match sandboxes.find_for(&user.id, end_user.as_ref(), &id_or_name) {
            Ok(sandbox) => return Ok(Self(sandbox)),
            Err(error) => error,
        };

        let has_that_name = |sandbox: &Sandbox| {
            sandbox.owner == user.id && sandbox.name.as_ref() == Some(&id_or_name)
        };
        if end_user.is_none() && sandboxes.search(has_that_name).is_some() {
            let message = format!(
                "{not_found}; an end user has one of that name, which takes its id, \
                 `--end-user` or `Dormouse-User`"
            );
            return Err(Error::new(StatusCode::NOT_FOUND, message));
        }
        Err(not_found.into())
    }
}

/// The caller's chat whose id is the path's `{id}`.
pub struct OwnChat(pub Chat);

impl<S: NodeState> FromRequestParts<S> for OwnChat {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let acting = ActingUser::from_request_parts(parts, state).await?;
        let id = ChatId::from(path_id(parts).await?);

        let chat = state.node().agent.chats.get(&acting.user.id, &id).await?;
        if !acting.sees(chat.spec.end_user.as_ref()) {
            return Err(dormouse_chat::Error::NoChat(id).into());
        }
        Ok(Self(chat))
    }
}

/// The sandbox that the request's access token opens.
pub struct OpenedByToken(pub Arc<Sandbox>);

impl OpenedByToken {
    /// Lets in a request that has already shown its right to the sandbox. E2B's clients recognise
    /// a sandbox that is gone or paused by the status 502 and by the error's wording.
    pub async fn admit(found: Result<Arc<Sandbox>, dormouse_sandbox::Error>) -> Result<Self> {
        let sandbox =
            found.map_err(|error| Error::new(StatusCode::BAD_GATEWAY, error.to_string()))?;
        sandbox.admit_traffic().await?;
        Ok(Self(sandbox))
    }
}

impl<S: NodeState> FromRequestParts<S> for OpenedByToken {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let node = state.node();
        let id = header(&parts.headers, SANDBOX_HEADER).ok_or_else(no_access_token)?;
        let id = SandboxId::from(id);
        let credential =
            access_token_holder(node, &parts.headers, &id).ok_or_else(no_access_token)?;
        bind_to(&credential, parts);

        let Self(sandbox) = Self::admit(node.sandboxes.get(&id)).await?;
        if COMMAND_PATHS.contains(&parts.uri.path()) {
            sandbox.set_last_visitor(Some(&credential.id));
        }
        Ok(Self(sandbox))
    }
}

/// Returns the credential behind the request's `X-Access-Token`, if that token opens `sandbox`.
pub fn access_token_holder(
    node: &Node,
    headers: &HeaderMap,
    sandbox: &SandboxId,
) -> Option<Credential> {
    let token = header(headers, TOKEN_HEADER)?;
    node.credentials
        .check_sandbox_token(token, Scope::Access, sandbox)
}

/// Ties a request to the credential that admitted it. The request then ends if the credential is
/// revoked, and its log lines name the credential's owner.
pub fn bind_to(credential: &Credential, request: &Parts) {
    Cutoff::of(&request.extensions).arm(&credential.revoked);
    trace::record_user(&request.extensions, &credential.owner);
}

/// Returns the request's key, or else the device whose cookie it has.
async fn authenticate(parts: &Parts, node: &Node) -> Result<Credential> {
    let credential = if let Some(key) = presented_key(&parts.headers) {
        let known = node.credentials.with_key(key.trim()).await?;
        known.ok_or_else(|| unauthorized("this server does not know that key"))?
    } else if let Some(paired) = parts.extensions.get::<PairedDevice>() {
        paired.credential.clone()
    } else {
        return Err(unauthorized(
            "this needs a key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`",
        ));
    };
    bind_to(&credential, parts);
    Ok(credential)
}

/// The key in `X-API-Key`, or else the bearer token in `Authorization`.
fn presented_key(headers: &HeaderMap) -> Option<&str> {
    if let Some(key) = header(headers, "x-api-key") {
        return Some(key);
    }
    let (scheme, key) = header(headers, AUTHORIZATION.as_str())?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(key)
}

/// The end user that the request's `Dormouse-User` header names.
fn named_end_user(headers: &HeaderMap) -> Result<Option<EndUserId>> {
    let mut values = headers.get_all(END_USER_HEADER).iter();
    let Some(value) = values.next() else {
        return Ok(None);
    };
    let is_repeated = values.next().is_some();
    match str::from_utf8(value.as_bytes()) {
        Ok(id) if !is_repeated => Ok(Some(check_end_user(id)?)),
        _ => Err(Error::invalid("give one `Dormouse-User`, in UTF-8")),
    }
}

/// The `{id}` in the request's path.
async fn path_id(parts: &mut Parts) -> Result<String> {
    let params = RawPathParams::from_request_parts(parts, &())
        .await
        .map_err(Error::invalid)?;
    let param = params.iter().find(|(name, _)| *name == "id");
    Ok(param.map(|(_, id)| id.to_owned()).unwrap_or_default())
}

fn no_access_token() -> Error {
    unauthorized(
        "this needs `E2b-Sandbox-Id` and that sandbox's `X-Access-Token`, from a key or device \
         that has not been revoked",
    )
}

fn unauthorized(reason: &'static str) -> Error {
    tracing::debug!(reason, "request not authenticated");
    Error::new(StatusCode::UNAUTHORIZED, reason)
}

fn forbidden(reason: &'static str) -> Error {
    tracing::info!(reason, "request forbidden");
    Error::new(StatusCode::FORBIDDEN, reason)
}

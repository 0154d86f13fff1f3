//! Who is asking, and whether the thing is theirs. A route gets a user, a sandbox or a chat only through one of these
//! extractors, so it cannot forget the check. Another user's things are not found, rather than forbidden.
//! Each extractor also arms the request's [`Cutoff`], so the request ends if its credential is revoked.

use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::memory::END_USER_HEADER;
use dormouse_api::process::{SANDBOX_HEADER, TOKEN_HEADER};
use dormouse_base::ChatId;
use dormouse_chat::Chat;
use dormouse_memory::{Memory, Whose};
use dormouse_sandbox::Sandbox;
use dormouse_store::{Device, User};

use crate::App;
use crate::credentials::{Credential, Scope};
use crate::cutoff::Cutoff;
use crate::devices::Paired;
use crate::error::{Error, Result};
use crate::extract::header;

/// The routes that start a command or type into one, which make the caller the sandbox's last visitor.
const COMMAND_PATHS: [&str; 3] = [
    "/process.Process/Start",
    "/process.Process/SendInput",
    "/process.Process/StreamInput",
];

pub struct Caller(pub User);

/// A user, who may be acting for one of their end users.
pub struct Acting {
    pub user: User,
    pub end_user: Option<String>,
}

/// The caller or their end user, as the holder of browsers and a vault.
pub struct Holder(pub dormouse_store::Whose);

/// The memory of the caller or of their end user, and the caller's name.
pub struct OwnMemory(pub Arc<Memory>, pub String);

pub struct Operator;

/// The operator by their key, for routes that hand out what signing a device out could not take back.
pub struct OperatorKey;

/// The paired device whose cookie the request has.
pub struct ThisDevice(pub Device);

/// The caller's sandbox whose id or name is the path's `{id}`.
pub struct OwnSandbox(pub Arc<Sandbox>);

/// The caller's chat whose id is the path's `{id}`.
pub struct OwnChat(pub Chat);

/// The sandbox that the request's access token opens.
pub struct Inside(pub Arc<Sandbox>);

fn unauthorized(message: &str) -> Error {
    Error::new(StatusCode::UNAUTHORIZED, message)
}

/// Returns the request's key, or else the device whose cookie it has.
async fn authenticate(parts: &Parts, app: &App) -> Result<Credential> {
    let bearer =
        header(&parts.headers, AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, key)| key);
    let key = header(&parts.headers, "x-api-key").or(bearer);
    let credential = match (key, parts.extensions.get::<Paired>()) {
        (Some(key), _) => {
            let known = app.credentials.with_key(key.trim()).await?;
            known.ok_or_else(|| unauthorized("this server does not know that key"))?
        }
        (None, Some(paired)) => paired.credential.clone(),
        (None, None) => {
            return Err(unauthorized(
                "this needs a key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`",
            ));
        }
    };
    Cutoff::of(&parts.extensions).arm(&credential.revoked);
    Ok(credential)
}

/// Returns the credential behind the request's `X-Access-Token`, if that token opens this sandbox.
pub fn access_token_holder(app: &App, headers: &HeaderMap, sandbox: &str) -> Option<Credential> {
    app.credentials
        .check_sandbox_token(header(headers, TOKEN_HEADER)?, Scope::Access, sandbox)
}

/// Records who is directing a chat, so that the schedules which are added to it next are paused with that credential.
pub async fn record_sender(app: &App, chat: &Chat, credential: &Credential) -> Result<()> {
    if let Some(sandbox) = app.agent.sandbox_of(chat) {
        sandbox.set_last_visitor(None);
    }
    Ok(app.store.set_chat_sender(&chat.id, &credential.id).await?)
}

async fn path_id(parts: &mut Parts) -> Result<String> {
    let params = RawPathParams::from_request_parts(parts, &())
        .await
        .map_err(Error::invalid)?;
    Ok(params
        .iter()
        .find(|(name, _)| *name == "id")
        .map(|(_, id)| id.to_owned())
        .unwrap_or_default())
}

/// Any text will do for an end user's id, such as a mail address.
pub fn check_end_user(id: &str) -> Result<()> {
    let fits = (1..=200).contains(&id.len()) && id.trim() == id && !id.contains(char::is_control);
    fits.then_some(()).ok_or_else(|| {
        Error::invalid("an end user's id is from 1 to 200 bytes, with no control character and no space at its ends")
    })
}

impl OwnSandbox {
    /// Refuses one that lacks the service of this built-in template.
    pub fn serving(self, name: &str) -> Result<Arc<Sandbox>> {
        let lacks = || {
            Error::new(
                StatusCode::CONFLICT,
                format!("this sandbox has no {name}; make one with `-t {name}`"),
            )
        };
        Some(self.0)
            .filter(|sandbox| sandbox.spec.image.has_service(name))
            .ok_or_else(lacks)
    }
}

impl Acting {
    /// A builder sees all that is their end users'. For one of those, it sees only that one's.
    pub fn sees(&self, end_user: Option<&str>) -> bool {
        self.end_user.is_none() || self.end_user.as_deref() == end_user
    }

    pub fn whose(&self) -> Whose {
        Whose {
            owner: self.user.id.to_string(),
            owner_name: self.user.name.clone(),
            end_user: self.end_user.clone(),
        }
    }
}

impl FromRequestParts<App> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        match Acting::from_request_parts(parts, app).await? {
            Acting {
                user,
                end_user: None,
            } => Ok(Self(user)),
            // Passing over it would mix a builder's end users together.
            _ => Err(Error::invalid(
                "`Dormouse-User` and `--end-user` are for memory, browsers, the vault, sandboxes and chats, and what this route has is yours alone",
            )),
        }
    }
}

impl FromRequestParts<App> for OwnMemory {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let acting = Acting::from_request_parts(parts, app).await?;
        Ok(Self(
            app.memories.get(&acting.whose()).await?,
            acting.user.name,
        ))
    }
}

impl FromRequestParts<App> for Holder {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let Acting { user, end_user } = Acting::from_request_parts(parts, app).await?;
        Ok(Self(dormouse_store::Whose {
            owner: user.id.into(),
            end_user,
        }))
    }
}

impl FromRequestParts<App> for Credential {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        authenticate(parts, app).await
    }
}

impl FromRequestParts<App> for Acting {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let credential = authenticate(parts, app).await?;
        let user = app.store.user(&credential.owner).await?;
        let end_user = match parts
            .headers
            .get_all(END_USER_HEADER)
            .iter()
            .collect::<Vec<_>>()[..]
        {
            [] => None,
            [one] if let Ok(id) = str::from_utf8(one.as_bytes()) => {
                check_end_user(id).map(|()| Some(id.into()))?
            }
            _ => return Err(Error::invalid("give one `Dormouse-User`, in UTF-8")),
        };
        crate::storage::charge(app, &user.id, parts).await?;
        Ok(Self { user, end_user })
    }
}

impl FromRequestParts<App> for ThisDevice {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self> {
        let paired = parts
            .extensions
            .get::<Paired>()
            .ok_or_else(|| unauthorized("this needs a paired device's cookie"))?;
        Cutoff::of(&parts.extensions).arm(&paired.credential.revoked);
        Ok(Self(paired.device.clone()))
    }
}

impl FromRequestParts<App> for Operator {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        Self::check(&Caller::from_request_parts(parts, app).await?.0)
    }
}

impl FromRequestParts<App> for OperatorKey {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        Operator::from_request_parts(parts, app).await?;
        let is_device = authenticate(parts, app).await?.issuer.is_some();
        if is_device {
            return Err(Error::new(
                StatusCode::FORBIDDEN,
                "a paired device cannot make keys, since they would outlast it; use the operator's key",
            ));
        }
        Ok(Self)
    }
}

impl Operator {
    pub fn check(user: &User) -> Result<Self> {
        user.operator.then_some(Self).ok_or_else(|| {
            Error::new(
                StatusCode::FORBIDDEN,
                "only the server's operator may do this",
            )
        })
    }
}

impl FromRequestParts<App> for OwnSandbox {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let (acting, id) = (
            Acting::from_request_parts(parts, app).await?,
            path_id(parts).await?,
        );
        let missing = match app
            .sandboxes
            .find_for(&acting.user.id, acting.end_user.as_deref(), &id)
        {
            Ok(sandbox) => return Ok(Self(sandbox)),
            Err(missing) => missing,
        };
        let has_the_name = |sandbox: &Sandbox| {
            sandbox.owner == acting.user.id && sandbox.name.as_ref() == Some(&id)
        };
        if acting.end_user.is_none() && app.sandboxes.search(has_the_name).is_some() {
            let hint = "an end user has one of that name, which takes its id, `--end-user` or `Dormouse-User`";
            return Err(Error::new(
                StatusCode::NOT_FOUND,
                format!("{missing}; {hint}"),
            ));
        }
        Err(missing.into())
    }
}

impl FromRequestParts<App> for OwnChat {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let (acting, id) = (
            Acting::from_request_parts(parts, app).await?,
            path_id(parts).await?,
        );
        let id = ChatId::from(id);
        let found = Some(app.agent.chats.get(&acting.user.id, &id).await?)
            .filter(|chat| acting.sees(chat.spec.end_user.as_deref()));
        Ok(Self(found.ok_or(dormouse_chat::Error::NoChat(id))?))
    }
}

impl FromRequestParts<App> for Inside {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let refused = || {
            unauthorized(
                "this needs `E2b-Sandbox-Id` and that sandbox's `X-Access-Token`, from a key or device that has not been revoked",
            )
        };
        let id = header(&parts.headers, SANDBOX_HEADER).ok_or_else(refused)?;
        let credential = access_token_holder(app, &parts.headers, id).ok_or_else(refused)?;
        Cutoff::of(&parts.extensions).arm(&credential.revoked);
        let inside = Self::admit(app.sandboxes.get(id)).await?;
        if COMMAND_PATHS.contains(&parts.uri.path()) {
            inside.0.set_last_visitor(Some(&credential.id));
        }
        Ok(inside)
    }
}

impl Inside {
    /// For a request that has shown its right to the sandbox. E2B's clients know one that is gone or paused by this
    /// status and the error's wording.
    pub async fn admit(found: Result<Arc<Sandbox>, dormouse_sandbox::Error>) -> Result<Self> {
        let sandbox =
            found.map_err(|error| Error::new(StatusCode::BAD_GATEWAY, error.to_string()))?;
        sandbox.admit_traffic().await?;
        Ok(Self(sandbox))
    }
}

//! Pausing, resuming and time-outs, on E2B's routes.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::sandbox::{Connect, NewSandbox, Pause, Retention, Sandbox, Timeout};
use dormouse_sandbox::{AtEnd, Lifetime, Sizes, State as Phase};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::sandboxes::{Described, with_token};
use crate::App;
use crate::auth::OwnSandbox;
use crate::credentials::Credential;
use crate::error::{Error, Result};
use crate::extract::Body;

const DEFAULT_SECONDS: u64 = 300;
const HOUR: u64 = 3600;
const LONGEST: u64 = 10 * 365 * 24 * HOUR;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(connect_sandbox))
        .routes(routes!(connect_sandbox_v1))
        .routes(routes!(pause_sandbox))
        .routes(routes!(set_timeout))
        .routes(routes!(set_retention))
}

fn millis(name: &str, seconds: u64, least: u64) -> Result<i64> {
    let fitting = (least..=LONGEST)
        .contains(&seconds)
        .then(|| seconds.cast_signed() * 1000);
    fitting.ok_or_else(|| {
        Error::invalid(format!(
            "`{name}` must be from {least} seconds to ten years"
        ))
    })
}

fn timeout(seconds: Option<u64>) -> Result<i64> {
    millis("timeout", seconds.unwrap_or(DEFAULT_SECONDS), 0)
}

fn retention(seconds: Option<u64>) -> Result<Option<i64>> {
    seconds
        .map(|seconds| millis("pausedRetentionSeconds", seconds, HOUR))
        .transpose()
}

/// Its clock is started when the sandbox is up.
fn plain(seconds: Option<u64>) -> Result<Lifetime> {
    let usual_ms = timeout(seconds)?;
    Ok(Lifetime {
        started_at: 0,
        ends_at: 0,
        paused: false,
        at_end: AtEnd::Delete,
        auto_resume: false,
        usual_ms,
        retention_ms: None,
    })
}

/// `None` for a sandbox that follows our rules.
pub fn read(app: &App, new: &NewSandbox, by_sdk: bool) -> Result<Option<Lifetime>> {
    let (pauses, auto_resume) = (
        new.auto_pause == Some(true),
        new.auto_resume.is_some_and(|resume| resume.enabled),
    );
    let falls_idle = new.dormouse.idle_seconds.is_some() || new.dormouse.throwaway;
    if !(by_sdk
        || pauses
        || auto_resume
        || new
            .timeout
            .filter(|_| !falls_idle)
            .or(new.paused_retention_seconds)
            .is_some())
    {
        return Ok(None);
    }
    if falls_idle {
        return Err(Error::invalid(
            "a sandbox with a timeout never falls idle, so it takes no `idleSeconds` or `throwaway`",
        ));
    }
    let at_end = match (pauses, new.auto_pause_memory) {
        (false, _) => AtEnd::Delete,
        (true, Some(false)) if auto_resume => {
            return Err(Error::invalid("`autoResume` needs a pause that keeps RAM"));
        }
        (true, Some(false)) => AtEnd::PauseCold,
        (true, _) => app.sandboxes.check_keeps_ram().map(|()| AtEnd::Pause)?,
    };
    Ok(Some(Lifetime {
        at_end,
        auto_resume,
        retention_ms: retention(new.paused_retention_seconds)?,
        ..plain(new.timeout)?
    }))
}

/// A fork ends as its parent would, after a time of its own. One that our CLI makes follows our rules.
pub fn of_fork(
    parent: Option<Lifetime>,
    seconds: Option<u64>,
    by_sdk: bool,
) -> Result<Option<Lifetime>> {
    let own = plain(seconds)?;
    Ok((by_sdk || seconds.is_some()).then(|| Lifetime {
        usual_ms: own.usual_ms,
        ..parent.unwrap_or(own)
    }))
}

/// Wakes or resumes it: 200 if it was running, else 201. A timeout is only ever extended.
#[utoipa::path(post, path = "/v2/sandboxes/{id}/connect", params(("id" = String, Path)), request_body = Connect,
    responses((status = 200, body = Sandbox), (status = 201, body = Sandbox)))]
async fn connect_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    credential: Credential,
    State(app): State<App>,
    headers: HeaderMap,
    Body(connect): Body<Option<Connect>>,
) -> Result<Described> {
    let (connect, was_running) = (connect.unwrap_or_default(), sandbox.is_running());
    crate::e2b::refuse_from(&headers, &connect.others)?;
    let least = timeout(connect.timeout)?;
    super::creation::resized(
        sandbox.spec.clone(),
        &Sizes {
            cpus: connect.cpu_count,
            ram_mib: connect.ram_mib,
            ..Sizes::default()
        },
    )?;
    if !was_running && sandbox.status().state == Phase::Asleep && connect.memory == Some(false) {
        sandbox.sleep(false, true).await?;
    }
    sandbox.resume(least).await?;
    Ok((
        if was_running {
            StatusCode::OK
        } else {
            StatusCode::CREATED
        },
        Json(with_token(&app, &credential, &sandbox)),
    ))
}

/// The same as `POST /v2/sandboxes/{id}/connect`.
#[utoipa::path(post, path = "/sandboxes/{id}/connect", params(("id" = String, Path)), request_body = Connect,
    responses((status = 200, body = Sandbox), (status = 201, body = Sandbox)))]
async fn connect_sandbox_v1(
    sandbox: OwnSandbox,
    credential: Credential,
    app: State<App>,
    headers: HeaderMap,
    connect: Body<Option<Connect>>,
) -> Result<Described> {
    connect_sandbox(sandbox, credential, app, headers, connect).await
}

/// Saves its RAM and ends its VM. With `memory: false` it keeps only its disk, even if it was asleep already.
#[utoipa::path(post, path = "/sandboxes/{id}/pause", params(("id" = String, Path)), request_body = Pause, responses(
    (status = 204, description = "It is asleep, or cold"),
    (status = 507, description = "The host's disk has no room for its RAM, and it stays awake"),
    (status = 409, description = "It was not running"),
    (status = 423, description = "It has work in progress"),
))]
async fn pause_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    headers: HeaderMap,
    Body(pause): Body<Option<Pause>>,
) -> Result<StatusCode> {
    let (pause, by_sdk) = (pause.unwrap_or_default(), crate::e2b::is_sdk(&headers));
    let (cold, is_timed) = (pause.memory == Some(false), sandbox.lifetime().is_some());
    crate::e2b::refuse_from(&headers, &pause.others)?;
    if pause.require_healthy_guest == Some(true) && sandbox.is_silent().await {
        return Err(Error::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the guest does not answer, so the sandbox is left running",
        ));
    }
    if by_sdk && !cold {
        app.sandboxes.check_keeps_ram()?;
    }
    if !sandbox.pause(!cold).await? {
        // To E2B's clients a second pause does nothing, so it must not cost the sandbox its RAM.
        if (by_sdk && is_timed)
            || matches!(
                (sandbox.status().state, cold),
                (Phase::Cold | Phase::Failed, _) | (Phase::Asleep, false)
            )
        {
            return Err(Error::new(
                StatusCode::CONFLICT,
                "the sandbox is not running",
            ));
        }
        sandbox.sleep(pause.dormouse.force, cold).await?;
    }
    match sandbox.status().failure {
        Some(failure) => Err(Error::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("the sandbox has stopped, but {failure}"),
        )),
        None => Ok(StatusCode::NO_CONTENT),
    }
}

/// Moves its end, either way.
#[utoipa::path(post, path = "/sandboxes/{id}/timeout", params(("id" = String, Path)), request_body = Timeout,
    responses((status = 204, description = "Changed"), (status = 409, description = "It follows our rules, and has no timeout")))]
async fn set_timeout(
    OwnSandbox(sandbox): OwnSandbox,
    Body(new): Body<Timeout>,
) -> Result<StatusCode> {
    let ends_at = dormouse_base::now() + timeout(Some(new.timeout))?;
    let change = |lifetime: Lifetime| match lifetime.paused {
        true => Err(dormouse_sandbox::Error::Missing(
            dormouse_sandbox::Error::Paused(sandbox.id.to_string()).to_string(),
        )),
        false => Ok(Lifetime {
            ends_at,
            ..lifetime
        }),
    };
    Ok(sandbox
        .change_lifetime(change)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

/// Sets how long it is kept once it is paused.
#[utoipa::path(put, path = "/sandboxes/{id}/paused-retention", params(("id" = String, Path)), request_body = Retention,
    responses((status = 204, description = "Changed")))]
async fn set_retention(
    OwnSandbox(sandbox): OwnSandbox,
    Body(new): Body<Retention>,
) -> Result<StatusCode> {
    let retention_ms = retention(new.paused_retention_seconds)?;
    Ok(sandbox
        .change_lifetime(|lifetime| {
            Ok(Lifetime {
                retention_ms,
                ..lifetime
            })
        })
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

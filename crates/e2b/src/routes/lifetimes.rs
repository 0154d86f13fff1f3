//! The routes that pause and resume a sandbox, and E2B's timeouts.
//!
//! A sandbox with a [`Lifetime`] follows E2B's rules: it runs until its timeout, and never falls
//! idle. A sandbox without one follows ours: it sleeps when idle, and has no end.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use dormouse_api::sandbox::{Connect, NewSandbox, Pause, Retention, Sandbox, Timeout};
use dormouse_http_common::auth::{Authenticated, OwnSandbox};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::Node;
use dormouse_node::pausing::{self, PauseOptions, ResumeOptions};
use dormouse_sandbox::{AtEnd, Lifetime, Sizes};
use utoipa_axum::router::OpenApiRouter;

use super::sandboxes::describe_with_tokens;
use crate::quirks::Quirks;

const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const MIN_RETENTION_SECONDS: u64 = 3600;
const TEN_YEARS_IN_SECONDS: u64 = 10 * 365 * 24 * 3600;

pub fn routes() -> OpenApiRouter<Arc<Node>> {
    OpenApiRouter::new()
        .routes(routes!(connect_sandbox))
        .routes(routes!(connect_sandbox_v1))
        .routes(routes!(pause_sandbox))
        .routes(routes!(set_timeout))
        .routes(routes!(set_retention))
}

/// Wakes or resumes a sandbox.
///
/// The status is 200 if the sandbox was already running, and otherwise 201. This route can extend
/// a timeout, but never shortens one.
#[utoipa::path(
    post,
    path = "/v2/sandboxes/{id}/connect",
    params(("id" = String, Path)),
    request_body = Connect,
    responses((status = 200, body = Sandbox), (status = 201, body = Sandbox))
)]
async fn connect_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    Authenticated(credential): Authenticated,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Body(connect): Body<Option<Connect>>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    let connect = connect.unwrap_or_default();
    let status = if sandbox.is_running() {
        StatusCode::OK
    } else {
        StatusCode::CREATED
    };
    quirks.check_unknown_keys(&connect.others)?;

    pausing::resume(&sandbox, resume_options(&connect)?).await?;
    let described = describe_with_tokens(&node, &credential, &sandbox);
    Ok((status, Json(described)))
}

/// Wakes or resumes a sandbox, exactly as `POST /v2/sandboxes/{id}/connect` does.
#[utoipa::path(
    post,
    path = "/sandboxes/{id}/connect",
    params(("id" = String, Path)),
    request_body = Connect,
    responses((status = 200, body = Sandbox), (status = 201, body = Sandbox))
)]
async fn connect_sandbox_v1(
    sandbox: OwnSandbox,
    credential: Authenticated,
    node: State<Arc<Node>>,
    quirks: Quirks,
    connect: Body<Option<Connect>>,
) -> Result<(StatusCode, Json<Sandbox>)> {
    connect_sandbox(sandbox, credential, node, quirks, connect).await
}

fn resume_options(request: &Connect) -> Result<ResumeOptions> {
    Ok(ResumeOptions {
        min_timeout_ms: timeout_ms(request.timeout)?,
        sizes: Sizes {
            cpus: request.cpu_count,
            ram_mib: request.ram_mib,
            ..Sizes::default()
        },
        discard_ram: request.memory == Some(false),
    })
}

/// Saves a sandbox's RAM and stops its VM.
///
/// With `memory: false` the sandbox keeps only its disk, even if it was already asleep.
#[utoipa::path(
    post,
    path = "/sandboxes/{id}/pause",
    params(("id" = String, Path)),
    request_body = Pause,
    responses(
        (status = 204, description = "The sandbox is asleep, or cold"),
        (
            status = 507,
            description = "The host's disk has no room for the RAM, so the sandbox stays awake"
        ),
        (status = 409, description = "The sandbox was not running"),
        (status = 423, description = "The sandbox has work in progress"),
    )
)]
async fn pause_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    State(node): State<Arc<Node>>,
    quirks: Quirks,
    Body(request): Body<Option<Pause>>,
) -> Result<StatusCode> {
    let request = request.unwrap_or_default();
    quirks.check_unknown_keys(&request.others)?;

    let options = PauseOptions {
        keep_ram: request.memory != Some(false),
        force: request.dormouse.force,
        require_healthy_guest: request.require_healthy_guest == Some(true),
        require_ram_support: quirks.pause_must_keep_ram,
        // E2B's clients expect a second pause to do nothing, so it must not discard the RAM.
        refuse_second_pause: quirks.second_pause_does_nothing,
    };
    pausing::pause(&node, &sandbox, options).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Moves a sandbox's timeout earlier or later.
#[utoipa::path(
    post,
    path = "/sandboxes/{id}/timeout",
    params(("id" = String, Path)),
    request_body = Timeout,
    responses(
        (status = 204, description = "Changed"),
        (status = 409, description = "The sandbox follows dormouse's rules, and has no timeout"),
    )
)]
async fn set_timeout(
    OwnSandbox(sandbox): OwnSandbox,
    Body(new): Body<Timeout>,
) -> Result<StatusCode> {
    let ends_at = dormouse_base::now() + timeout_ms(Some(new.timeout))?;
    let move_end = |lifetime: Lifetime| {
        if lifetime.paused {
            // The wording is that of any paused sandbox, but here the status is 404.
            let paused = dormouse_sandbox::Error::Paused(sandbox.id.to_string());
            return Err(dormouse_sandbox::Error::Missing(paused.to_string()));
        }
        Ok(Lifetime {
            ends_at,
            ..lifetime
        })
    };
    sandbox.change_lifetime(move_end).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Sets how long a sandbox is kept once it is paused.
#[utoipa::path(
    put,
    path = "/sandboxes/{id}/paused-retention",
    params(("id" = String, Path)),
    request_body = Retention,
    responses((status = 204, description = "Changed"))
)]
async fn set_retention(
    OwnSandbox(sandbox): OwnSandbox,
    Body(new): Body<Retention>,
) -> Result<StatusCode> {
    let retention_ms = retention_ms(new.paused_retention_seconds)?;
    let change_retention = |lifetime: Lifetime| {
        Ok(Lifetime {
            retention_ms,
            ..lifetime
        })
    };
    sandbox.change_lifetime(change_retention).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// The lifetime that a request to create a sandbox asks for, or `None` if it follows our rules.
pub fn lifetime_of_new(node: &Node, new: &NewSandbox, quirks: Quirks) -> Result<Option<Lifetime>> {
    let auto_pause = new.auto_pause == Some(true);
    let auto_resume = new.auto_resume.is_some_and(|resume| resume.enabled);
    let falls_idle = new.dormouse.idle_seconds.is_some() || new.dormouse.throwaway;

    let follows_e2b_rules = quirks.timeout_by_default
        || auto_pause
        || auto_resume
        || new.paused_retention_seconds.is_some()
        || (new.timeout.is_some() && !falls_idle);
    if !follows_e2b_rules {
        return Ok(None);
    }
    if falls_idle {
        return Err(Error::invalid(
            "a sandbox with a timeout never falls idle, \
             so it takes no `idleSeconds` or `throwaway`",
        ));
    }

    let keeps_ram = new.auto_pause_memory != Some(false);
    let at_end = if !auto_pause {
        AtEnd::Delete
    } else if keeps_ram {
        node.sandboxes.check_keeps_ram()?;
        AtEnd::Pause
    } else if auto_resume {
        return Err(Error::invalid("`autoResume` needs a pause that keeps RAM"));
    } else {
        AtEnd::PauseCold
    };

    Ok(Some(Lifetime {
        at_end,
        auto_resume,
        retention_ms: retention_ms(new.paused_retention_seconds)?,
        ..default_lifetime(new.timeout)?
    }))
}

/// The lifetime of a fork, which ends as its parent would but after a timeout of its own.
///
/// A fork that asks for no timeout, as those of our CLI do, follows our rules and has no lifetime.
pub fn lifetime_of_fork(
    parent: Option<Lifetime>,
    timeout_seconds: Option<u64>,
    quirks: Quirks,
) -> Result<Option<Lifetime>> {
    if timeout_seconds.is_none() && !quirks.timeout_by_default {
        return Ok(None);
    }
    let own = default_lifetime(timeout_seconds)?;
    Ok(Some(Lifetime {
        usual_ms: own.usual_ms,
        ..parent.unwrap_or(own)
    }))
}

/// A lifetime that ends with the sandbox's deletion. Its clock is started when the sandbox is up.
fn default_lifetime(timeout_seconds: Option<u64>) -> Result<Lifetime> {
    Ok(Lifetime {
        started_at: 0,
        ends_at: 0,
        paused: false,
        at_end: AtEnd::Delete,
        auto_resume: false,
        usual_ms: timeout_ms(timeout_seconds)?,
        retention_ms: None,
    })
}

fn timeout_ms(seconds: Option<u64>) -> Result<i64> {
    to_millis("timeout", seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS), 0)
}

fn retention_ms(seconds: Option<u64>) -> Result<Option<i64>> {
    let Some(seconds) = seconds else {
        return Ok(None);
    };
    let millis = to_millis("pausedRetentionSeconds", seconds, MIN_RETENTION_SECONDS)?;
    Ok(Some(millis))
}

fn to_millis(field: &str, seconds: u64, min_seconds: u64) -> Result<i64> {
    if !(min_seconds..=TEN_YEARS_IN_SECONDS).contains(&seconds) {
        return Err(Error::invalid(format!(
            "`{field}` must be from {min_seconds} seconds to ten years"
        )));
    }
    Ok(seconds.cast_signed() * 1000)
}

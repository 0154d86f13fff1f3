//! Describes, lists and deletes sandboxes, on E2B's routes. Where a route has an `{id}`, a name serves as well.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use dormouse_agent::{AGENT_LABEL, CHAT_LABEL};
use dormouse_api::sandbox::{Lifecycle, Sandbox, SandboxExtras};
use dormouse_api::units::timestamp;
use dormouse_sandbox::{AtEnd, State as Phase};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Acting, OwnSandbox};
use crate::credentials::{Credential, Scope};
use crate::e2b::{self, Page, Paging};
use crate::error::{Error, Result};

/// E2B's `endAt` is required, and a sandbox that follows our rules has no end.
const NEVER: &str = "9999-01-01T00:00:00.000Z";

pub type Described = (StatusCode, Json<Sandbox>);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_sandboxes))
        .routes(routes!(get_sandbox, delete_sandbox))
        .routes(routes!(get_console))
}

fn started_at(sandbox: &dormouse_sandbox::Sandbox) -> i64 {
    sandbox
        .lifetime()
        .map_or(sandbox.created_at, |lifetime| lifetime.started_at)
}

fn state(sandbox: &dormouse_sandbox::Sandbox) -> &'static str {
    if sandbox.is_running() {
        "running"
    } else {
        "paused"
    }
}

pub fn describe(sandbox: &dormouse_sandbox::Sandbox) -> Sandbox {
    let (spec, status, lifetime) = (&sandbox.spec, sandbox.status(), sandbox.lifetime());
    let pause_mode = if matches!(status.state, Phase::Cold | Phase::Failed) {
        "filesystem"
    } else {
        "full"
    };
    Sandbox {
        id: sandbox.id.to_string(),
        template: spec.template.clone(),
        alias: spec.template.clone(),
        client: "dormouse".into(),
        envd_version: e2b::ENVD_VERSION.into(),
        envd_access_token: None,
        traffic_access_token: None,
        started_at: timestamp(started_at(sandbox)),
        end_at: lifetime.map_or(NEVER.into(), |lifetime| timestamp(lifetime.ends_at)),
        cpu_count: spec.cpus,
        ram_mib: spec.ram_mib,
        disk_mib: spec.disk_mib,
        state: state(sandbox).into(),
        paused_retention_seconds: lifetime
            .and_then(|lifetime| lifetime.retention_ms)
            .map(|kept| kept.unsigned_abs() / 1000),
        expires_at: lifetime
            .and_then(|lifetime| lifetime.expires_at())
            .map(timestamp),
        metadata: spec.metadata.clone(),
        network: None,
        allow_internet_access: None,
        lifecycle: None,
        pause_mode: (!sandbox.is_running()).then(|| pause_mode.into()),
        dormouse: SandboxExtras {
            name: sandbox.name.clone(),
            state: status.state.name().into(),
            failure: status.failure,
            agent: spec.labels.get(AGENT_LABEL).cloned(),
            chat: spec.labels.get(CHAT_LABEL).cloned(),
            end_user: spec.end_user().map(Into::into),
            vmm_pid: status.vmm_pid,
            boot_ms: status.boot_ms,
            restored: status.restored,
            notice: status.notice,
            services: spec
                .image
                .services
                .iter()
                .map(|service| service.name.clone())
                .collect(),
        },
    }
}

/// Describes a sandbox in full, with tokens that work until `credential` is revoked.
pub fn with_token(
    app: &App,
    credential: &Credential,
    sandbox: &dormouse_sandbox::Sandbox,
) -> Sandbox {
    let token = |scope: Scope| {
        app.credentials
            .sandbox_token(credential, scope, &sandbox.id)
    };
    let lifecycle = sandbox.lifetime().map(|lifetime| Lifecycle {
        auto_resume: lifetime.auto_resume,
        on_timeout: if lifetime.at_end == AtEnd::Delete {
            "kill"
        } else {
            "pause"
        }
        .into(),
    });
    Sandbox {
        envd_access_token: Some(token(Scope::Access)),
        traffic_access_token: (!sandbox.spec.public).then(|| token(Scope::Traffic)),
        allow_internet_access: Some(!sandbox.policy().allow.is_empty()),
        network: Some(super::network::describe(sandbox)),
        lifecycle,
        ..describe(sandbox)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Filter {
    /// `running`, `paused`, or both with a comma.
    state: Option<String>,
    /// `KEY=VALUE&…`, each percent-encoded. All must match.
    metadata: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    /// `asc` or `desc`, by `startedAt`. The default is `desc` for E2B's SDKs, and `asc` for any other client.
    order: Option<String>,
}

/// E2B's SDKs encode a filter's words twice, and other clients once.
fn decoded(word: &str, twice: bool) -> String {
    let decode = |word: &str| percent_decode_str(word).decode_utf8_lossy().into_owned();
    let once = decode(&word.replace('+', " "));
    if twice { decode(&once) } else { once }
}

/// Asking keeps nothing awake.
#[utoipa::path(get, path = "/v2/sandboxes", params(Filter, Paging), responses((status = 200, body = [Sandbox])))]
async fn list_sandboxes(
    acting: Acting,
    State(app): State<App>,
    headers: HeaderMap,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<Sandbox>> {
    let (by_sdk, user) = (e2b::is_sdk(&headers), &acting.user);
    let backwards = match filter.order.as_deref() {
        None => by_sdk,
        Some(order @ ("asc" | "desc")) => order == "desc",
        Some(_) => return Err(Error::invalid("`order` must be `asc` or `desc`")),
    };
    let states: Vec<_> = filter
        .state
        .iter()
        .flat_map(|all| all.split(','))
        .filter(|state| !state.is_empty())
        .collect();
    if states
        .iter()
        .any(|state| !["running", "paused"].contains(state))
    {
        return Err(Error::invalid(
            "`state` must be `running`, `paused`, or both with a comma",
        ));
    }
    let pairs = filter
        .metadata
        .iter()
        .flat_map(|all| all.split('&'))
        .filter(|pair| !pair.is_empty());
    let wanted = pairs.map(|pair| {
        pair.split_once('=')
            .map(|(key, value)| [key, value].map(|word| decoded(word, by_sdk)))
    });
    let wanted: Vec<_> = wanted.collect::<Option<_>>().ok_or_else(|| {
        Error::invalid("`metadata` must be KEY=VALUE pairs with `&` between them")
    })?;
    let after = filter
        .started_after
        .map(|time| time.parse::<jiff::Timestamp>())
        .transpose();
    let after = after.map_err(|_| {
        Error::invalid("`startedAfter` must be a time such as 2030-01-31T12:00:00Z")
    })?;
    let template = match &filter.template {
        Some(given) => {
            let tag = given.find(':').map_or("", |colon| &given[colon..]);
            Some(app.library.real_name(&user.id, given).await? + tag)
        }
        None => None,
    };

    let mut all = app.sandboxes.list(&user.id);
    all.retain(|sandbox| {
        !(by_sdk && sandbox.spec.for_layer)
            && acting.sees(sandbox.spec.end_user())
            && (states.is_empty() || states.contains(&state(sandbox)))
            && wanted
                .iter()
                .all(|[key, value]| sandbox.spec.metadata.get(key) == Some(value))
            && template.as_ref().is_none_or(|name| {
                e2b::names(
                    name,
                    sandbox
                        .spec
                        .origin
                        .as_ref()
                        .unwrap_or(&sandbox.spec.template),
                )
            })
            && after.is_none_or(|after| started_at(sandbox) >= after.as_millisecond())
    });
    paging.page(
        all.iter().map(|sandbox| {
            (
                e2b::by_time(started_at(sandbox), &sandbox.id),
                describe(sandbox),
            )
        }),
        backwards,
    )
}

#[utoipa::path(get, path = "/sandboxes/{id}", params(("id" = String, Path)), responses((status = 200, body = Sandbox)))]
async fn get_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    credential: Credential,
    State(app): State<App>,
) -> Described {
    (
        StatusCode::OK,
        Json(with_token(&app, &credential, &sandbox)),
    )
}

/// Ends the VM and deletes its disk. Its forks and snapshots are not affected.
#[utoipa::path(delete, path = "/sandboxes/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
) -> Result<(StatusCode, HeaderMap)> {
    sandbox.delete().await?;
    let memory = sandbox.spec.memory.as_ref().map(|grant| &grant.id);
    Ok((
        StatusCode::NO_CONTENT,
        crate::unsaved::notice(&app, Some(&sandbox.id), memory).await,
    ))
}

/// The end of the console, over the last two boots at most.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/console", params(("id" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream", description = "The console")))]
async fn get_console(OwnSandbox(sandbox): OwnSandbox) -> Vec<u8> {
    sandbox.console()
}

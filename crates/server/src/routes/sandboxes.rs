//! Sandboxes, on E2B's routes. Where a route has an `{id}`, a name serves as well.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use dormouse_api::sandbox::{Connect, Network, NetworkUpdate, NewSandbox, Pause, Sandbox, SandboxExtras};
use dormouse_api::units::timestamp;
use dormouse_chat::{AGENT_LABEL, CHAT_LABEL};
use dormouse_sandbox::{Policy, Sizes, Spec, State as Phase};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, OwnSandbox};
use crate::error::{Error, Result};
use crate::extract::{Body, header};

/// The highest version that E2B's SDKs check for.
const ENVD_VERSION: &str = "0.6.4";
/// E2B's `endAt` is required, and our sandboxes have no end.
const NEVER: &str = "9999-01-01T00:00:00.000Z";

type Described = (StatusCode, Json<Sandbox>);

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_sandboxes, create_sandbox))
        .routes(routes!(create_sandbox_v1))
        .routes(routes!(get_sandbox, delete_sandbox))
        .routes(routes!(connect_sandbox))
        .routes(routes!(connect_sandbox_v1))
        .routes(routes!(pause_sandbox))
        .routes(routes!(get_console))
}

fn describe(sandbox: &dormouse_sandbox::Sandbox) -> Sandbox {
    let (spec, status) = (&sandbox.spec, sandbox.status());
    Sandbox {
        id: sandbox.id.clone(),
        template: spec.template.clone(),
        client: "dormouse".into(),
        envd_version: ENVD_VERSION.into(),
        envd_access_token: None,
        traffic_access_token: None,
        started_at: timestamp(sandbox.created_at),
        end_at: NEVER.into(),
        cpu_count: spec.cpus,
        ram_mib: spec.ram_mib,
        disk_mib: spec.disk_mib,
        state: if matches!(status.state, Phase::Starting | Phase::Awake) { "running" } else { "paused" }.into(),
        paused_retention_seconds: None,
        expires_at: None,
        metadata: spec.metadata.clone(),
        dormouse: SandboxExtras {
            name: sandbox.name.clone(),
            state: status.state.name().into(),
            failure: status.failure,
            agent: spec.labels.get(AGENT_LABEL).cloned(),
            chat: spec.labels.get(CHAT_LABEL).cloned(),
            vmm_pid: status.vmm_pid,
            boot_ms: status.boot_ms,
            restored: status.restored,
            notice: status.notice,
        },
    }
}

pub fn with_token(app: &App, sandbox: &dormouse_sandbox::Sandbox) -> Sandbox {
    let traffic_access_token = (!sandbox.spec.public).then(|| crate::previews::traffic_token(app, &sandbox.id));
    Sandbox { envd_access_token: Some(app.store.token(&sandbox.id)), traffic_access_token, ..describe(sandbox) }
}

/// `None` if the request says nothing of it.
fn policy(app: &App, new: &NewSandbox) -> Result<Option<Policy>> {
    let Network { allow_out, deny_out, .. } = new.network.clone().unwrap_or_default();
    let in_e2bs_words = !allow_out.is_empty() || !deny_out.is_empty() || new.allow_internet_access.is_some();
    let e2bs = NetworkUpdate { allow_out, deny_out, allow_internet_access: new.allow_internet_access };
    match &new.dormouse.policy {
        Some(_) if in_e2bs_words => {
            Err(Error::invalid("give either `dormouse.policy` or E2B's network settings, not both"))
        }
        Some(ours) => super::policy::read(app, ours).map(Some),
        None => in_e2bs_words.then(|| super::policy::read_e2b(app, &e2bs)).transpose(),
    }
}

/// Programs written for E2B expect their ports to be public. No other client should get that unasked.
fn is_e2b_sdk(headers: &HeaderMap) -> bool {
    let agent = header(headers, "user-agent").unwrap_or_default();
    header(headers, "publisher") == Some("e2b")
        || ["e2b-python-sdk/", "e2b-js-sdk/"].iter().any(|sdk| agent.starts_with(sdk))
}

/// Makes a running sandbox of a template or a snapshot. A built-in template is built at its first use.
#[utoipa::path(post, path = "/v2/sandboxes", request_body = NewSandbox, responses(
    (status = 201, body = Sandbox),
    (status = 503, description = "The host is short of RAM; `Retry-After` says when to try again"),
))]
async fn create_sandbox(
    Caller(user): Caller,
    State(app): State<App>,
    headers: HeaderMap,
    Body(new): Body<NewSandbox>,
) -> Result<Described> {
    let public = new.network.as_ref().and_then(|network| network.allow_public_traffic).unwrap_or(is_e2b_sdk(&headers));
    let (policy, ours) = (policy(&app, &new)?, new.dormouse);
    let idle_ms = ours.idle_seconds.map(|seconds| seconds.saturating_mul(1000));
    let sizes = Sizes { cpus: new.cpu_count, ram_mib: new.ram_mib, disk_mib: ours.disk_mib, idle_ms };
    let (env, metadata) = (new.env_vars.unwrap_or_default(), new.metadata.unwrap_or_default());
    if metadata.contains_key("dormouse.user") {
        return Err(Error::invalid("this release cannot act for end users, so `dormouse.user` is refused"));
    }
    app.sandboxes.check_secrets(&user.id, &ours.secrets).await?;

    let name = new.template.as_deref().unwrap_or(dormouse_templates::BASE);
    let sandbox = match app.sandboxes.find_snapshot(&user.id, name).await? {
        Some(snapshot) => {
            let mut spec = resized(snapshot.spec.spec.clone(), &sizes)?;
            spec.env.extend(env);
            spec.policy = policy.unwrap_or(spec.policy);
            spec.secrets = if ours.secrets.is_empty() { spec.secrets } else { ours.secrets };
            app.sandboxes
                .create_from(&snapshot, ours.name, Spec { metadata, public, throwaway: ours.throwaway, ..spec })
                .await?
        }
        None => {
            let (template, accelerated) = (app.library.template(name).await?, app.sandboxes.accelerated());
            let machine = Spec::new(&template.name, &template.spec.digest, &template.spec.user, &sizes, accelerated);
            let policy = policy.unwrap_or_else(Policy::open);
            let spec =
                Spec { policy, env, metadata, public, secrets: ours.secrets, throwaway: ours.throwaway, ..machine };
            app.sandboxes.create_awake(&user.id, ours.name, spec).await?
        }
    };
    Ok((StatusCode::CREATED, Json(with_token(&app, &sandbox))))
}

/// A snapshot's machine is what it was. Only its idle time can be chosen.
fn resized(spec: Spec, sizes: &Sizes) -> Result<Spec> {
    let asked = [sizes.cpus.map(u64::from), sizes.ram_mib, sizes.disk_mib];
    let has = [("CPUs", u64::from(spec.cpus)), ("MiB of RAM", spec.ram_mib), ("MiB of disk", spec.disk_mib)];
    match has.into_iter().zip(asked).find(|((_, has), asked)| asked.is_some_and(|asked| asked != *has)) {
        Some(((what, has), _)) => {
            Err(Error::invalid(format!("the snapshot has {has} {what}, which cannot be changed")))
        }
        None => Ok(Spec { idle_ms: sizes.idle_ms.or(spec.idle_ms), ..spec }),
    }
}

/// The same as `POST /v2/sandboxes`.
#[utoipa::path(post, path = "/sandboxes", request_body = NewSandbox, responses((status = 201, body = Sandbox)))]
async fn create_sandbox_v1(
    caller: Caller,
    app: State<App>,
    headers: HeaderMap,
    new: Body<NewSandbox>,
) -> Result<Described> {
    create_sandbox(caller, app, headers, new).await
}

/// Oldest first. Asking keeps nothing awake.
#[utoipa::path(get, path = "/v2/sandboxes", responses((status = 200, body = [Sandbox])))]
async fn list_sandboxes(
    Caller(user): Caller,
    State(app): State<App>,
    uri: axum::http::Uri,
) -> Result<Json<Vec<Sandbox>>> {
    // A caller that means to delete what matches must not be handed everything.
    let filters = ["state", "metadata", "template", "startedAfter"];
    if let Some(filter) = filters.iter().find(|name| crate::extract::query_values(uri.query(), name).next().is_some()) {
        return Err(Error::invalid(format!("this release cannot filter sandboxes by `{filter}`")));
    }
    Ok(Json(app.sandboxes.list(&user.id).iter().map(|sandbox| describe(sandbox)).collect()))
}

#[utoipa::path(get, path = "/sandboxes/{id}", params(("id" = String, Path)), responses((status = 200, body = Sandbox)))]
async fn get_sandbox(OwnSandbox(sandbox): OwnSandbox, State(app): State<App>) -> Described {
    (StatusCode::OK, Json(with_token(&app, &sandbox)))
}

/// Ends the VM and deletes its disk. Its forks and snapshots are not affected.
#[utoipa::path(delete, path = "/sandboxes/{id}", params(("id" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_sandbox(OwnSandbox(sandbox): OwnSandbox) -> Result<StatusCode> {
    Ok(sandbox.delete().await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Wakes it: 200 if it was awake, else 201.
#[utoipa::path(post, path = "/v2/sandboxes/{id}/connect", params(("id" = String, Path)), request_body = Connect,
    responses((status = 200, body = Sandbox), (status = 201, body = Sandbox)))]
async fn connect_sandbox(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Body(connect): Body<Option<Connect>>,
) -> Result<Described> {
    let state = sandbox.status().state;
    if state == Phase::Asleep && connect.is_some_and(|connect| connect.memory == Some(false)) {
        sandbox.sleep(false, true).await?;
    }
    sandbox.wake().await?;
    Ok((if state == Phase::Awake { StatusCode::OK } else { StatusCode::CREATED }, Json(with_token(&app, &sandbox))))
}

/// The same as `POST /v2/sandboxes/{id}/connect`.
#[utoipa::path(post, path = "/sandboxes/{id}/connect", params(("id" = String, Path)), request_body = Connect,
    responses((status = 200, body = Sandbox), (status = 201, body = Sandbox)))]
async fn connect_sandbox_v1(sandbox: OwnSandbox, app: State<App>, connect: Body<Option<Connect>>) -> Result<Described> {
    connect_sandbox(sandbox, app, connect).await
}

/// Saves its RAM and ends its VM. With `memory: false` it keeps only its disk, even if it was asleep already.
#[utoipa::path(post, path = "/sandboxes/{id}/pause", params(("id" = String, Path)), request_body = Pause, responses(
    (status = 204, description = "It is asleep, or cold"),
    (status = 507, description = "The host's disk has no room for its RAM, and it stays awake"),
    (status = 409, description = "It was not running"),
    (status = 423, description = "It has work in progress"),
))]
async fn pause_sandbox(OwnSandbox(sandbox): OwnSandbox, Body(pause): Body<Pause>) -> Result<StatusCode> {
    let cold = pause.memory == Some(false);
    if matches!((sandbox.status().state, cold), (Phase::Cold | Phase::Failed, _) | (Phase::Asleep, false)) {
        return Err(Error::new(StatusCode::CONFLICT, "the sandbox is not running"));
    }
    sandbox.sleep(pause.dormouse.force, cold).await?;
    match sandbox.status().failure {
        Some(failure) => {
            Err(Error::new(StatusCode::INTERNAL_SERVER_ERROR, format!("the sandbox has stopped, but {failure}")))
        }
        None => Ok(StatusCode::NO_CONTENT),
    }
}

/// The end of the console, over the last two boots at most.
#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/console", params(("id" = String, Path)),
    responses((status = 200, content_type = "application/octet-stream", description = "The console")))]
async fn get_console(OwnSandbox(sandbox): OwnSandbox) -> Vec<u8> {
    sandbox.console()
}

//! What a sandbox may reach.
//!
//! A change counts at once, and cuts the connections that it no longer allows.

use axum::Json;
use axum::extract::State;
use dormouse_api::network as api;
use dormouse_http_common::auth::{ActingAsSelf, OwnSandbox};
use dormouse_http_common::error::Result;
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::policies::{self, texts};
use dormouse_node::policy_changes;
use dormouse_sandbox::Policy;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_policy, set_policy, change_policy))
        .routes(routes!(list_groups))
}

/// Returns a sandbox's network policy.
#[utoipa::path(
    get,
    path = "/api/v1/sandboxes/{id}/policy",
    params(("id" = String, Path)),
    responses((status = 200, body = api::Policy))
)]
async fn get_policy(OwnSandbox(sandbox): OwnSandbox) -> Json<api::Policy> {
    Json(describe(&sandbox.policy()))
}

/// Replaces a sandbox's network policy.
///
/// Whatever the body leaves out is cleared. E2B's header rules stay.
#[utoipa::path(
    put,
    path = "/api/v1/sandboxes/{id}/policy",
    params(("id" = String, Path)),
    request_body = api::Policy,
    responses((status = 200, body = api::Policy))
)]
async fn set_policy(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Body(body): Body<api::Policy>,
) -> Result<Json<api::Policy>> {
    let policy = policies::read(&app, &body)?;
    let saved = policy_changes::replace(&sandbox, policy).await?;
    Ok(Json(describe(&saved)))
}

/// Removes rules from a sandbox's network policy, and adds others.
#[utoipa::path(
    patch,
    path = "/api/v1/sandboxes/{id}/policy",
    params(("id" = String, Path)),
    request_body = api::PolicyChange,
    responses((status = 200, body = api::Policy))
)]
async fn change_policy(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Body(change): Body<api::PolicyChange>,
) -> Result<Json<api::Policy>> {
    let saved = policy_changes::apply(&app, &sandbox, &change).await?;
    Ok(Json(describe(&saved)))
}

/// Lists the groups of hosts that a rule can name.
#[utoipa::path(get, path = "/api/v1/groups", responses((status = 200, body = [api::Group])))]
async fn list_groups(_: ActingAsSelf, State(app): State<App>) -> Json<Vec<api::Group>> {
    let groups = app.gateway.groups();
    let names: Vec<&str> = groups.names().collect();

    let mut described = Vec::new();
    for name in names {
        let members = groups.members(name).await.unwrap_or_default();
        described.push(api::Group {
            name: name.into(),
            hosts: texts(&members),
        });
    }
    Json(described)
}

fn describe(policy: &Policy) -> api::Policy {
    api::Policy {
        allow: texts(&policy.allow),
        deny: texts(&policy.deny),
        exceptions: texts(&policy.exceptions),
        once: texts(&policy.once),
        ports: texts(&policy.ports),
        allow_secret_hosts: policy.allow_secret_hosts,
        inspect: policy.inspect,
        exempt: texts(&policy.exempt),
    }
}

//! What a sandbox may reach. A change counts at once, and cuts the connections that it no longer allows.

use axum::Json;
use axum::extract::State;
use dormouse_api::network::{self as api, Group, PolicyChange};
use dormouse_sandbox::{Policy, Rule};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Caller, OwnSandbox};
use crate::error::{Error, Result};
use crate::extract::{Body, parse_all};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_policy, set_policy, change_policy))
        .routes(routes!(list_groups))
}

pub fn texts(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

pub fn rules(app: &App, texts: &[String]) -> Result<Vec<Rule>> {
    texts
        .iter()
        .map(|text| app.gateway.groups().parse(text).map_err(Error::invalid))
        .collect()
}

pub fn hosts(app: &App, texts: &[String]) -> Result<Vec<Rule>> {
    texts
        .iter()
        .map(|text| {
            app.gateway
                .groups()
                .parse_hosts(text)
                .map_err(Error::invalid)
        })
        .collect()
}

pub fn read(app: &App, given: &api::Policy) -> Result<Policy> {
    Ok(Policy {
        allow: rules(app, &given.allow)?,
        deny: rules(app, &given.deny)?,
        exceptions: hosts(app, &given.exceptions)?,
        once: rules(app, &given.once)?,
        ports: parse_all(&given.ports)?,
        allow_secret_hosts: given.allow_secret_hosts,
        inspect: given.inspect,
        exempt: hosts(app, &given.exempt)?,
        headers: Vec::new(),
    })
}

fn describe(policy: Policy) -> Json<api::Policy> {
    Json(api::Policy {
        allow: texts(&policy.allow),
        deny: texts(&policy.deny),
        exceptions: texts(&policy.exceptions),
        once: texts(&policy.once),
        ports: texts(&policy.ports),
        allow_secret_hosts: policy.allow_secret_hosts,
        inspect: policy.inspect,
        exempt: texts(&policy.exempt),
    })
}

#[utoipa::path(get, path = "/api/v1/sandboxes/{id}/policy", params(("id" = String, Path)), responses((status = 200, body = api::Policy)))]
async fn get_policy(OwnSandbox(sandbox): OwnSandbox) -> Json<api::Policy> {
    describe(sandbox.policy())
}

/// What it leaves out is cleared. E2B's header rules stay.
#[utoipa::path(put, path = "/api/v1/sandboxes/{id}/policy", params(("id" = String, Path)), request_body = api::Policy,
    responses((status = 200, body = api::Policy)))]
async fn set_policy(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Body(given): Body<api::Policy>,
) -> Result<Json<api::Policy>> {
    let mut draft = sandbox.draft_policy().await;
    draft.policy = Policy {
        headers: sandbox.policy().headers,
        ..read(&app, &given)?
    };
    Ok(describe(draft.save().await?))
}

#[utoipa::path(patch, path = "/api/v1/sandboxes/{id}/policy", params(("id" = String, Path)), request_body = PolicyChange,
    responses((status = 200, body = api::Policy)))]
async fn change_policy(
    OwnSandbox(sandbox): OwnSandbox,
    State(app): State<App>,
    Body(change): Body<PolicyChange>,
) -> Result<Json<api::Policy>> {
    // Each is checked against all the others, so the limit comes first.
    let given = [&change.remove, &change.allow, &change.deny, &change.exempt]
        .map(Vec::len)
        .iter()
        .sum();
    dormouse_sandbox::Spec::check_rule_count(given)?;
    let mut draft = sandbox.draft_policy().await;
    let policy = &mut draft.policy;
    for text in &change.remove {
        // A group that has gone from the configuration must still be removable.
        let rule = app
            .gateway
            .groups()
            .parse(text)
            .or_else(|_| text.parse())
            .map_err(Error::invalid)?;
        if !policy.remove(&rule) {
            return Err(Error::invalid(format!(
                "the policy has no rule `{rule}`, so nothing was changed"
            )));
        }
    }
    let added = [
        rules(&app, &change.allow)?,
        rules(&app, &change.deny)?,
        hosts(&app, &change.exempt)?,
    ];
    for (list, added) in [&mut policy.allow, &mut policy.deny, &mut policy.exempt]
        .into_iter()
        .zip(added)
    {
        added.iter().for_each(|rule| rule.add_to(list));
    }
    if let Some(ports) = &change.ports {
        policy.ports = parse_all(ports)?;
    }
    policy.inspect = change.inspect.unwrap_or(policy.inspect);
    let saved = draft.save().await?;
    dormouse_agent::network_requests::close_granted(&app.agent, &sandbox).await?;
    Ok(describe(saved))
}

/// The groups of hosts that a rule can name.
#[utoipa::path(get, path = "/api/v1/groups", responses((status = 200, body = [Group])))]
async fn list_groups(_: Caller, State(app): State<App>) -> Json<Vec<Group>> {
    let (groups, mut listed) = (app.gateway.groups(), Vec::new());
    for name in groups.names().collect::<Vec<_>>() {
        listed.push(Group {
            name: name.into(),
            hosts: texts(&groups.members(name).await.unwrap_or_default()),
        });
    }
    Json(listed)
}

//! Agents: the named recipes from which chats are made.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dormouse_api::chat as api;
use dormouse_chat::{Agent, AgentSpec, LoopSpec};
use dormouse_http_common::auth::ActingAsSelf;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::{Node, agents, policies};
use dormouse_sandbox::Sizes;
use utoipa_axum::router::OpenApiRouter;

use super::bodies::variant_name;
use crate::App;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_agents, create_agent))
        .routes(routes!(get_agent, update_agent, delete_agent))
}

/// Lists the caller's agents.
#[utoipa::path(get, path = "/api/v1/agents", responses((status = 200, body = [api::Agent])))]
async fn list_agents(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
) -> Result<Json<Vec<api::Agent>>> {
    let agents = app.agent.agents.list(&user.id).await?;
    Ok(Json(agents.into_iter().map(describe).collect()))
}

/// Creates an agent, from a harness or a preset.
#[utoipa::path(
    post,
    path = "/api/v1/agents",
    request_body = api::Agent,
    responses((status = 201, body = api::Agent))
)]
async fn create_agent(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Body(body): Body<api::Agent>,
) -> Result<(StatusCode, Json<api::Agent>)> {
    let name = body.name.clone();
    let spec = parse_spec(&app, body)?;

    let agent = dormouse_agent::agents::create(&app.agent, &user.id, &name, spec).await?;
    Ok((StatusCode::CREATED, Json(describe(agent))))
}

/// Returns an agent.
#[utoipa::path(
    get,
    path = "/api/v1/agents/{name}",
    params(("name" = String, Path)),
    responses((status = 200, body = api::Agent))
)]
async fn get_agent(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<api::Agent>> {
    let agent = app.agent.agents.get(&user.id, &name).await?;
    Ok(Json(describe(agent)))
}

/// Replaces an agent's recipe, for new chats.
///
/// The agent's name cannot change. Its rules for tools stay if the body has no `tools`.
#[utoipa::path(
    put,
    path = "/api/v1/agents/{name}",
    params(("name" = String, Path)),
    request_body = api::Agent,
    responses((status = 200, body = api::Agent))
)]
async fn update_agent(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
    body: Result<Body<api::Agent>>,
) -> Result<Json<api::Agent>> {
    // A missing agent is reported before any fault in the body.
    let current = app.agent.agents.get(&user.id, &name).await?;
    let Body(body) = body?;
    let spec = parse_replacement(&app, current, body)?;

    let agent = dormouse_agent::agents::update(&app.agent, &user.id, &name, spec).await?;
    Ok(Json(describe(agent)))
}

/// Deletes an agent. Its chats stay.
#[utoipa::path(
    delete,
    path = "/api/v1/agents/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Deleted"))
)]
async fn delete_agent(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    agents::remove(&app, &user.id, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn parse_replacement(node: &Node, current: Agent, mut body: api::Agent) -> Result<AgentSpec> {
    if body.name != current.name {
        return Err(Error::invalid("an agent's name cannot change"));
    }
    if body.tools.is_none() {
        body.tools = Some(current.spec.tools);
    }
    parse_spec(node, body)
}

fn parse_spec(node: &Node, mut body: api::Agent) -> Result<AgentSpec> {
    agents::apply_preset(&mut body)?;
    let builtin = parse_loop_spec(body.builtin.unwrap_or_default())?;
    let tools = body.tools.unwrap_or_default();
    dormouse_tools::check_rules(&tools)?;

    let sizes = Sizes {
        cpus: body.cpus,
        ram_mib: body.ram_mib,
        disk_mib: body.disk_mib,
        idle_ms: body
            .idle_seconds
            .map(|seconds| seconds.saturating_mul(1000)),
    };
    Ok(AgentSpec {
        harness: body.harness.into(),
        model: body.model,
        approve: body.approve,
        template: body
            .template
            .unwrap_or_else(|| dormouse_templates::BASE.into()),
        sizes,
        allow: policies::rules(node, &body.allow)?,
        deny: policies::rules(node, &body.deny)?,
        ports: policies::parse_all(&body.ports)?,
        exempt: policies::hosts(node, &body.exempt)?,
        secrets: body.secrets,
        memory: body.memory,
        memory_credentials: body.memory_credentials,
        instructions: body.instructions.filter(|text| !text.trim().is_empty()),
        tools,
        builtin,
    })
}

fn parse_loop_spec(builtin: api::Builtin) -> Result<LoopSpec> {
    let model_api = serde_json::from_value(serde_json::json!(builtin.api))
        .map_err(|_| Error::invalid("a model's API is `anthropic` or `openai`"))?;
    Ok(LoopSpec {
        api: model_api,
        url: builtin.url,
        sandbox: builtin.sandbox,
        secret: builtin.secret,
        context_tokens: builtin.context_tokens,
        budget_tokens: builtin.budget_tokens,
        max_steps: builtin.max_steps,
    })
}

fn describe(agent: Agent) -> api::Agent {
    let spec = agent.spec;
    let has_tool_rules = !spec.tools.is_empty();
    let has_loop_settings = spec.builtin != LoopSpec::default();

    api::Agent {
        name: agent.name,
        preset: None,
        harness: spec.harness.into(),
        model: spec.model,
        approve: spec.approve,
        template: Some(spec.template),
        cpus: spec.sizes.cpus,
        ram_mib: spec.sizes.ram_mib,
        disk_mib: spec.sizes.disk_mib,
        idle_seconds: spec.sizes.idle_ms.map(|millis| millis / 1000),
        allow: policies::texts(&spec.allow),
        deny: policies::texts(&spec.deny),
        ports: policies::texts(&spec.ports),
        exempt: policies::texts(&spec.exempt),
        secrets: spec.secrets,
        memory: spec.memory,
        memory_credentials: spec.memory_credentials,
        instructions: spec.instructions,
        tools: has_tool_rules.then_some(spec.tools),
        builtin: has_loop_settings.then_some(describe_loop_spec(spec.builtin)),
    }
}

fn describe_loop_spec(spec: LoopSpec) -> api::Builtin {
    api::Builtin {
        api: spec.api.map(variant_name),
        url: spec.url,
        sandbox: spec.sandbox,
        secret: spec.secret,
        context_tokens: spec.context_tokens,
        budget_tokens: spec.budget_tokens,
        max_steps: spec.max_steps,
    }
}

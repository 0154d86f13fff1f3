//! Agents.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dormouse_api::chat::{Agent, Approve, Builtin};
use dormouse_chat::{AgentSpec, LoopSpec};
use dormouse_sandbox::Sizes;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::policy::{hosts, rules, texts};
use crate::App;
use crate::auth::Caller;
use crate::error::{Error, Result};
use crate::extract::{Body, parse_all};

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_agents, create_agent))
        .routes(routes!(get_agent, update_agent, delete_agent))
}

fn describe(agent: dormouse_chat::Agent) -> Agent {
    let AgentSpec {
        harness,
        model,
        approve,
        template,
        sizes,
        allow,
        deny,
        ports,
        exempt,
        secrets,
        memory,
        memory_credentials,
        instructions,
        tools,
        builtin,
    } = agent.spec;
    let LoopSpec {
        api,
        url,
        sandbox,
        secret,
        context_tokens,
        budget_tokens,
        max_steps,
    } = builtin;
    let api = api.and_then(|api| serde_json::json!(api).as_str().map(Into::into));
    Agent {
        preset: None,
        instructions,
        tools: Some(tools).filter(|tools| !tools.is_empty()),
        builtin: Some(Builtin {
            api,
            url,
            sandbox,
            secret,
            context_tokens,
            budget_tokens,
            max_steps,
        })
        .filter(|it| *it != Builtin::default()),
        name: agent.name,
        harness: harness.into(),
        model,
        approve,
        template: Some(template),
        cpus: sizes.cpus,
        ram_mib: sizes.ram_mib,
        disk_mib: sizes.disk_mib,
        idle_seconds: sizes.idle_ms.map(|ms| ms / 1000),
        allow: texts(&allow),
        deny: texts(&deny),
        ports: texts(&ports),
        exempt: texts(&exempt),
        secrets,
        memory,
        memory_credentials,
    }
}

const BUILTIN: &str = "builtin";
const ASSISTANT: &str = "\
You are the user's personal assistant. Remember what you learn of them, with `tools memory`. Give a long or many-sided \
job to task agents, so that you stay free to answer, and stop each one when you have its report. For anything that is \
to happen later, use `tools schedule`.";

fn apply_preset(new: &mut Agent) -> Result<()> {
    match new.preset.as_deref() {
        Some("assistant") if ["", BUILTIN].contains(&&*new.harness) => {
            (new.harness, new.memory, new.approve) = (BUILTIN.into(), true, Approve::Auto);
            new.instructions = Some(
                format!(
                    "{ASSISTANT}\n\n{}",
                    new.instructions.take().unwrap_or_default()
                )
                .trim_end()
                .into(),
            );
            Ok(())
        }
        Some(_) => Err(Error::invalid(
            "the only preset is `assistant`, whose harness is `builtin`",
        )),
        None if new.harness.is_empty() => {
            Err(Error::invalid("an agent needs a `harness` or a `preset`"))
        }
        None => Ok(()),
    }
}

fn read(app: &App, mut new: Agent) -> Result<AgentSpec> {
    apply_preset(&mut new)?;
    let (
        Builtin {
            api,
            url,
            sandbox,
            secret,
            context_tokens,
            budget_tokens,
            max_steps,
        },
        tools,
    ) = (
        new.builtin.unwrap_or_default(),
        new.tools.unwrap_or_default(),
    );
    let api = serde_json::from_value(serde_json::json!(api))
        .map_err(|_| Error::invalid("a model's API is `anthropic` or `openai`"))?;
    dormouse_tools::check_rules(&tools)?;
    let idle_ms = new.idle_seconds.map(|seconds| seconds.saturating_mul(1000));
    Ok(AgentSpec {
        harness: new.harness.into(),
        model: new.model,
        approve: new.approve,
        template: new
            .template
            .unwrap_or_else(|| dormouse_templates::BASE.into()),
        sizes: Sizes {
            cpus: new.cpus,
            ram_mib: new.ram_mib,
            disk_mib: new.disk_mib,
            idle_ms,
        },
        allow: rules(app, &new.allow)?,
        deny: rules(app, &new.deny)?,
        ports: parse_all(&new.ports)?,
        exempt: hosts(app, &new.exempt)?,
        secrets: new.secrets,
        memory: new.memory,
        memory_credentials: new.memory_credentials,
        instructions: new.instructions.filter(|text| !text.trim().is_empty()),
        tools,
        builtin: LoopSpec {
            api,
            url,
            sandbox,
            secret,
            context_tokens,
            budget_tokens,
            max_steps,
        },
    })
}

#[utoipa::path(get, path = "/api/v1/agents", responses((status = 200, body = [Agent])))]
async fn list_agents(Caller(user): Caller, State(app): State<App>) -> Result<Json<Vec<Agent>>> {
    Ok(Json(
        app.agent
            .agents
            .list(&user.id)
            .await?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

#[utoipa::path(post, path = "/api/v1/agents", request_body = Agent, responses((status = 201, body = Agent)))]
async fn create_agent(
    Caller(user): Caller,
    State(app): State<App>,
    Body(new): Body<Agent>,
) -> Result<(StatusCode, Json<Agent>)> {
    let (name, spec) = (new.name.clone(), read(&app, new)?);
    Ok((
        StatusCode::CREATED,
        Json(describe(
            dormouse_agent::agents::create(&app.agent, &user.id, &name, spec).await?,
        )),
    ))
}

#[utoipa::path(get, path = "/api/v1/agents/{name}", params(("name" = String, Path)), responses((status = 200, body = Agent)))]
async fn get_agent(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Agent>> {
    Ok(Json(describe(app.agent.agents.get(&user.id, &name).await?)))
}

/// Replaces its recipe, for new chats. Its name cannot change.
#[utoipa::path(put, path = "/api/v1/agents/{name}", params(("name" = String, Path)), request_body = Agent, responses((status = 200, body = Agent)))]
async fn update_agent(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    new: Result<Body<Agent>>,
) -> Result<Json<Agent>> {
    let (old, Body(mut new)) = (app.agent.agents.get(&user.id, &name).await?, new?);
    new.tools.get_or_insert(old.spec.tools);
    if new.name != name {
        return Err(Error::invalid("an agent's name cannot change"));
    }
    Ok(Json(describe(
        dormouse_agent::agents::update(&app.agent, &user.id, &name, read(&app, new)?).await?,
    )))
}

/// Its chats stay.
#[utoipa::path(delete, path = "/api/v1/agents/{name}", params(("name" = String, Path)), responses((status = 204, description = "Deleted")))]
async fn delete_agent(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    dormouse_agent::agents::remove(&app.agent, &user.id, &name).await?;
    Ok(app
        .browsers
        .forget_agent(&user.id, &name)
        .await
        .map(|()| StatusCode::NO_CONTENT)?)
}

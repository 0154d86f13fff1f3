//! Calls of tools, their audit log, and each agent's rules for them.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::response::Response;
use dormouse_api::tools::{AgentTool, GraphqlRequest, ToolCall, Verdict};
use dormouse_api::units::timestamp;
use dormouse_store::CallFilter;
use dormouse_tools::{Call, Role};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::App;
use crate::auth::{Acting, Caller};
use crate::error::{Error, Result};
use crate::extract::Body;

const MAX_LISTED: u32 = 1000;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(graphql))
        .routes(routes!(list_calls))
        .routes(routes!(get_agent_tools, change_agent_tools))
}

/// `tools` and `toolExecute`, as the owner, who is asked about nothing. Introspection gives the schema.
#[utoipa::path(post, path = "/api/v1/graphql", request_body = GraphqlRequest, responses((status = 200, description = "`data` and `errors`")))]
async fn graphql(acting: Acting, State(app): State<App>, request: Request) -> Response {
    let (memory, Acting { user, end_user }) = (Some(acting.whose().id()), acting);
    let caller = dormouse_tools::Caller {
        owner: user.id,
        end_user: end_user.map(Into::into),
        role: Role::Owner,
        sandbox: None,
        chat: None,
        agent: None,
        memory: memory.map(Into::into),
    };
    app.graphql.answer(caller, request).await
}

pub fn describe(call: Call) -> ToolCall {
    let (spec, caller) = (&call.spec, call.spec.caller.clone());
    ToolCall {
        path: spec.path.clone(),
        arguments: spec.input.arguments.clone(),
        error: spec.error.clone(),
        approval: spec.approval.clone().map(String::from),
        role: caller.role.name().into(),
        agent: caller.agent,
        chat: caller.chat.map(String::from),
        sandbox: caller.sandbox.map(String::from),
        end_user: caller.end_user.map(String::from),
        created_at: timestamp(call.created_at),
        ended_at: call.ended_at.map(timestamp),
        id: call.id.into(),
        status: call.status,
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Stretch {
    /// A sandbox's id.
    sandbox: Option<String>,
    /// Only those made before this `created_at`.
    before: Option<String>,
    /// Up to 1000. The default is 100.
    limit: Option<u32>,
}

/// Every call of the last 90 days, the newest first.
#[utoipa::path(get, path = "/api/v1/calls", params(Stretch), responses((status = 200, body = [ToolCall])))]
async fn list_calls(
    acting: Acting,
    State(app): State<App>,
    Query(stretch): Query<Stretch>,
) -> Result<Json<Vec<ToolCall>>> {
    let before = stretch
        .before
        .map(|time| time.parse::<jiff::Timestamp>())
        .transpose()
        .map_err(Error::invalid)?;
    let filter = CallFilter {
        end_user: acting.end_user.as_deref(),
        sandbox: stretch.sandbox.as_deref(),
        before: before.map(|time| time.as_millisecond()),
    };
    Ok(Json(
        app.tools
            .calls(
                &acting.user.id,
                filter,
                stretch.limit.unwrap_or(100).min(MAX_LISTED),
            )
            .await?
            .into_iter()
            .map(describe)
            .collect(),
    ))
}

/// Each tool, and whether this agent and its task agents may call it, must ask, or may not.
#[utoipa::path(get, path = "/api/v1/agents/{name}/tools", params(("name" = String, Path)), responses((status = 200, body = [AgentTool])))]
async fn get_agent_tools(
    Caller(user): Caller,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Vec<AgentTool>>> {
    let rules = app.agent.agents.get(&user.id, &name).await?.spec.tools;
    let owner = dormouse_tools::Caller {
        owner: user.id,
        end_user: None,
        role: Role::Owner,
        sandbox: None,
        chat: None,
        agent: None,
        memory: None,
    };
    let describe = |listed: dormouse_tools::Listed| AgentTool {
        path: listed.path(),
        main: listed.verdict(Role::Main, &rules),
        task: listed.verdict(Role::Task, &rules),
        effect: listed.tool.effect,
        description: listed.tool.description,
    };
    Ok(Json(
        app.tools
            .list(&owner, None)
            .await?
            .into_iter()
            .filter(|listed| listed.namespace != "async")
            .map(describe)
            .collect(),
    ))
}

/// Each pattern's verdict, or with `null` the default, replaces the rules that it covers. It counts at once.
#[utoipa::path(patch, path = "/api/v1/agents/{name}/tools", params(("name" = String, Path)), request_body = BTreeMap<String, Verdict>,
    responses((status = 200, body = [AgentTool])))]
async fn change_agent_tools(
    caller: Caller,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(changes): Body<BTreeMap<String, Option<Verdict>>>,
) -> Result<Json<Vec<AgentTool>>> {
    let change = |rules: &mut _| dormouse_tools::change_rules(rules, changes);
    app.agent
        .agents
        .change_tool_rules(&caller.0.id, &name, change)
        .await?;
    get_agent_tools(caller, State(app), Path(name)).await
}

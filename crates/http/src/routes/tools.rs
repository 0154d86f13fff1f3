//! Calls of tools, their audit log, and each agent's rules for them.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::response::Response;
use dormouse_api::tools::{AgentTool, GraphqlRequest, ToolCall, ToolRules, Verdict};
use dormouse_base::SandboxId;
use dormouse_http_common::auth::{ActingAsSelf, ActingUser};
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::Body;
use dormouse_http_common::routes;
use dormouse_node::agents::{self, AgentTools};
use dormouse_node::tool_calls;
use dormouse_store::CallFilter;
use dormouse_tools::{Role, ToolWithPermission};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;

use crate::App;

const DEFAULT_CALLS_LIMIT: u32 = 100;
const MAX_CALLS_LIMIT: u32 = 1000;

pub fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(graphql))
        .routes(routes!(list_calls))
        .routes(routes!(get_agent_tools, change_agent_tools))
}

/// Lists and calls tools over GraphQL, with `tools` and `toolExecute`.
///
/// Calls are made as the owner, so none asks for approval. Introspection gives the schema.
#[utoipa::path(
    post,
    path = "/api/v1/graphql",
    request_body = GraphqlRequest,
    responses((status = 200, description = "`data` and `errors`"))
)]
async fn graphql(acting: ActingUser, State(app): State<App>, request: Request) -> Response {
    let memory = acting.memory_key().id();
    let caller = dormouse_tools::ToolCaller {
        end_user: acting.end_user,
        memory: Some(memory),
        ..tool_calls::owner_as_caller(acting.user.id)
    };
    app.graphql().answer(caller, request).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct CallsQuery {
    /// Lists only the calls from the sandbox with this id.
    sandbox: Option<String>,
    /// Lists only the calls that were made before this `created_at`.
    before: Option<String>,
    /// The most calls to list, up to 1000. The default is 100.
    limit: Option<u32>,
}

/// Lists the calls of tools in the last 90 days, the newest first.
#[utoipa::path(
    get,
    path = "/api/v1/calls",
    params(CallsQuery),
    responses((status = 200, body = [ToolCall]))
)]
async fn list_calls(
    acting: ActingUser,
    State(app): State<App>,
    Query(query): Query<CallsQuery>,
) -> Result<Json<Vec<ToolCall>>> {
    let sandbox = query.sandbox.as_deref().map(SandboxId::from);
    let filter = CallFilter {
        end_user: acting.end_user.as_ref(),
        sandbox: sandbox.as_ref(),
        before: query.before.as_deref().map(parse_millis).transpose()?,
    };
    let limit = query
        .limit
        .unwrap_or(DEFAULT_CALLS_LIMIT)
        .min(MAX_CALLS_LIMIT);

    let calls = app.tools.calls(&acting.user.id, filter, limit).await?;
    Ok(Json(calls.into_iter().map(tool_calls::describe).collect()))
}

/// Lists each tool, and whether an agent and its task agents may call it, must ask, or may not.
#[utoipa::path(
    get,
    path = "/api/v1/agents/{name}/tools",
    params(("name" = String, Path)),
    responses((status = 200, body = [AgentTool]))
)]
async fn get_agent_tools(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
) -> Result<Json<Vec<AgentTool>>> {
    let tools = agents::tools(&app, &user.id, &name).await?;
    Ok(Json(describe_tools(tools)))
}

/// Changes an agent's rules for tools.
///
/// Each pattern's verdict replaces the rules that the pattern covers, and `null` restores the
/// default. The change counts at once.
#[utoipa::path(
    patch,
    path = "/api/v1/agents/{name}/tools",
    params(("name" = String, Path)),
    request_body = BTreeMap<String, Verdict>,
    responses((status = 200, body = [AgentTool]))
)]
async fn change_agent_tools(
    ActingAsSelf(user): ActingAsSelf,
    State(app): State<App>,
    Path(name): Path<String>,
    Body(changes): Body<BTreeMap<String, Option<Verdict>>>,
) -> Result<Json<Vec<AgentTool>>> {
    let tools = agents::change_tool_rules(&app, &user.id, &name, changes).await?;
    Ok(Json(describe_tools(tools)))
}

/// Parses an RFC 3339 time into milliseconds since 1970.
fn parse_millis(text: &str) -> Result<i64> {
    let time = text.parse::<jiff::Timestamp>().map_err(Error::invalid)?;
    Ok(time.as_millisecond())
}

fn describe_tools(AgentTools { tools, rules }: AgentTools) -> Vec<AgentTool> {
    tools
        .into_iter()
        .map(|listed| describe_tool(listed, &rules))
        .collect()
}

fn describe_tool(listed: ToolWithPermission, rules: &ToolRules) -> AgentTool {
    AgentTool {
        path: listed.path(),
        main: listed.verdict(Role::Main, rules),
        task: listed.verdict(Role::Task, rules),
        effect: listed.tool.effect,
        description: listed.tool.description,
    }
}

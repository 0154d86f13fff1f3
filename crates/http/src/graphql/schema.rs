//! The GraphQL types and resolvers for listing and calling tools.
//!
//! The names and doc comments of the GraphQL types are what a client sees by introspection.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_graphql::{Context, Json, Object, SimpleObject};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_tools::{
    CommandResponse, Format, Input, Permission, ToolCaller, ToolWithPermission, Tools,
};
use serde_json::{Value, json};

/// The complexity of a field that may hold megabytes. Without it, aliases could ask for such a
/// field hundreds of times.
const LARGE: usize = 20;

#[derive(SimpleObject)]
struct Tool {
    /// The tool's name, as `NAMESPACE.ACTION`.
    path: String,
    #[graphql(complexity = "LARGE")]
    description: String,
    /// The JSON Schema of the tool's arguments.
    #[graphql(complexity = "LARGE")]
    schema: Json<Value>,
    /// What a call does: `read`, `write`, `send`, `pay`, `delete` or `unknown`.
    effect: String,
    /// The caller's access to the tool: `executable`, `delegated` or `unavailable`.
    access: String,
    /// Whether a call waits for the user's approval.
    asks: bool,
    /// Why the caller cannot execute the tool.
    reason: Option<String>,
}

#[derive(SimpleObject)]
struct ToolFile {
    path: String,
    /// The file's content, as base64.
    #[graphql(complexity = "LARGE")]
    data: String,
}

#[derive(SimpleObject)]
struct ToolCall {
    /// The call's handle. There is none if no call was made.
    id: Option<String>,
    /// One of `asking`, `running`, `done`, `failed`, `unknown`, `invalid`, `denied` or `rejected`.
    status: Option<String>,
    #[graphql(complexity = "LARGE")]
    result: Json<Value>,
    error: Option<String>,
    /// What the `tools` command prints on its standard output.
    #[graphql(complexity = "LARGE")]
    stdout: String,
    /// What the `tools` command prints on its standard error.
    stderr: String,
    /// The status with which the `tools` command exits.
    exit_code: i32,
    /// The files that the `tools` command saves.
    #[graphql(complexity = "LARGE + child_complexity")]
    files: Vec<ToolFile>,
    /// The paths of files that the call needs, with `-` for stdin. If there are any, nothing was
    /// done: send the request again with their contents in `files`.
    needs: Vec<String>,
}

pub struct Query {
    pub tools: Arc<Tools>,
}

#[Object]
impl Query {
    /// Lists all tools. With a `path`, lists the tools of one namespace, or one tool.
    #[graphql(complexity = "100 + child_complexity")]
    async fn tools(
        &self,
        context: &Context<'_>,
        path: Option<String>,
    ) -> async_graphql::Result<Vec<Tool>> {
        let caller = context.data::<ToolCaller>()?;
        let listed = match path.as_deref().map(split_path) {
            None => self.tools.list(caller, None).await?,
            Some((namespace, None)) => self.tools.list(caller, Some(namespace)).await?,
            Some((namespace, Some(action))) => {
                vec![self.tools.find(caller, namespace, action).await?]
            }
        };
        Ok(listed.into_iter().map(describe_tool).collect())
    }
}

pub struct Mutation {
    pub tools: Arc<Tools>,
}

#[Object]
impl Mutation {
    /// Calls a tool, either by `path` and `arguments`, or by the words of the `tools` command in
    /// `argv`. A repeat with the same `key` makes no new call, and follows the first one. After
    /// `wait` seconds, the answer is the call as it stands. `files` maps paths to base64.
    #[graphql(complexity = "100 + child_complexity")]
    #[expect(clippy::too_many_arguments)]
    async fn tool_execute(
        &self,
        context: &Context<'_>,
        path: Option<String>,
        arguments: Option<Json<Value>>,
        argv: Option<Vec<String>>,
        key: Option<String>,
        files: Option<Json<BTreeMap<String, String>>>,
        wait: Option<u32>,
    ) -> async_graphql::Result<ToolCall> {
        let caller = context.data::<ToolCaller>()?;
        let files = files.map(|files| files.0).unwrap_or_default();

        let response = match (path.as_deref().map(split_path), argv) {
            (None, Some(words)) => self.tools.command(caller, &words, key, files).await?,
            (Some((namespace, Some(action))), None) => {
                let tool = self.tools.find(caller, namespace, action).await?;
                let arguments = arguments.map_or_else(|| json!({}), |given| given.0);
                let request = dormouse_tools::Request {
                    key,
                    input: Input { arguments, files },
                    wait: wait.map(u64::from),
                };

                self.tools
                    .execute(caller, tool, request, Format::Json)
                    .await?
            }
            _ => return Err("give either `path`, as `NAMESPACE.ACTION`, or `argv`".into()),
        };
        Ok(describe_call(response))
    }
}

/// Splits a tool's path into its namespace and its action, if it names one.
fn split_path(path: &str) -> (&str, Option<&str>) {
    let path = path.trim();
    match path.split_once(['.', ' ', '/']) {
        Some((namespace, action)) => (namespace, Some(action)),
        None => (path, None),
    }
}

fn describe_tool(listed: ToolWithPermission) -> Tool {
    let effect = json!(listed.tool.effect);
    Tool {
        path: listed.path(),
        effect: effect.as_str().unwrap_or_default().into(),
        access: listed.permission.name().into(),
        asks: listed.permission == Permission::Executable { asks: true },
        reason: listed.refusal().map(Into::into),
        description: listed.tool.description,
        schema: Json(listed.tool.schema),
    }
}

fn describe_call(response: CommandResponse) -> ToolCall {
    let call = response.call.as_deref();
    let printed = response.printed;
    let files = printed.files.into_iter().map(|(path, content)| ToolFile {
        path,
        data: BASE64_STANDARD.encode(content),
    });
    ToolCall {
        id: call.map(|call| call.id.to_string()),
        status: call.map(|call| call.status.clone()),
        error: call.and_then(|call| call.spec.error.clone()),
        result: Json(response.result),
        stdout: printed.stdout,
        stderr: printed.stderr,
        exit_code: printed.exit_code,
        files: files.collect(),
        needs: response.needs,
    }
}

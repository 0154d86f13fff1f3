//! The GraphQL schema through which every call of a tool comes, from a guest's link or with a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_graphql::{Context, EmptySubscription, Json, Object, Schema, SimpleObject};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_api::tools::GraphqlRequest;
use dormouse_gateway::Io;
use dormouse_link::message::CALLER_HEADER;
use dormouse_sandbox::Sandbox;
use dormouse_tools::{Caller, Input, Shown, Standing, Tools};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};

use crate::App;
use crate::error::{Error, Result};
use crate::extract;

/// With 10 MiB of files as base64.
const MAX_BODY: usize = 16 << 20;
const MAX_QUERY: usize = 16 * 1024;
/// The usual query for introspection is within all of these.
const MAX_DEPTH: usize = 15;
const MAX_COMPLEXITY: usize = 400;
const MAX_BRACKETS: usize = 32;
const MAX_SPREADS: usize = 20;
/// The complexity of a field that may be megabytes, which aliases could else ask for hundreds of times.
const LARGE: usize = 20;
/// A variable is copied at each use.
const MAX_COPIED: usize = 128 << 20;
/// Bodies of guests that are being read at once, on the whole server.
static READING: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(64);

#[derive(SimpleObject)]
struct Tool {
    /// `NAMESPACE.ACTION`.
    path: String,
    #[graphql(complexity = "LARGE")]
    description: String,
    /// The JSON Schema of its arguments.
    #[graphql(complexity = "LARGE")]
    schema: Json<Value>,
    /// `read`, `write`, `send`, `pay`, `delete` or `unknown`.
    effect: String,
    /// `executable`, `delegated` or `unavailable`, for the caller.
    access: String,
    /// Whether a call waits for the user's approval.
    asks: bool,
    /// Why it is not executable.
    reason: Option<String>,
}

#[derive(SimpleObject)]
struct ToolFile {
    path: String,
    /// As base64.
    #[graphql(complexity = "LARGE")]
    data: String,
}

#[derive(SimpleObject)]
struct ToolCall {
    /// Its handle. There is none if no call was made.
    id: Option<String>,
    /// `asking`, `running`, `done`, `failed`, `unknown`, `invalid`, `denied` or `rejected`.
    status: Option<String>,
    #[graphql(complexity = "LARGE")]
    result: Json<Value>,
    error: Option<String>,
    /// What the `tools` command prints, exits with and saves.
    #[graphql(complexity = "LARGE")]
    stdout: String,
    stderr: String,
    exit_code: i32,
    #[graphql(complexity = "LARGE + child_complexity")]
    files: Vec<ToolFile>,
    /// Nothing was done: send the request again with these in `files`. `-` is stdin.
    needs: Vec<String>,
}

struct Query(Arc<Tools>);
struct Mutation(Arc<Tools>);

fn split(path: &str) -> (&str, Option<&str>) {
    path.trim()
        .split_once(['.', ' ', '/'])
        .map_or((path.trim(), None), |(namespace, action)| {
            (namespace, Some(action))
        })
}

#[Object]
impl Query {
    /// All tools, those of a namespace, or one.
    #[graphql(complexity = "100 + child_complexity")]
    async fn tools(
        &self,
        context: &Context<'_>,
        path: Option<String>,
    ) -> async_graphql::Result<Vec<Tool>> {
        let caller = context.data::<Caller>()?;
        let all = match path.as_deref().map(split) {
            Some((namespace, Some(action))) => vec![self.0.find(caller, namespace, action).await?],
            path => {
                self.0
                    .list(caller, path.map(|(namespace, _)| namespace))
                    .await?
            }
        };
        let describe = |listed: dormouse_tools::Listed| Tool {
            path: listed.path(),
            effect: json!(listed.tool.effect)
                .as_str()
                .unwrap_or_default()
                .into(),
            access: listed.standing.name().into(),
            asks: listed.standing == Standing::Executable { asks: true },
            reason: listed.refusal().map(Into::into),
            description: listed.tool.description,
            schema: Json(listed.tool.schema),
        };
        Ok(all.into_iter().map(describe).collect())
    }
}

#[Object]
impl Mutation {
    /// Calls a tool, by `path` and `arguments` or by the words of the `tools` command in `argv`. The same `key` again
    /// follows the first call. After `wait` seconds it answers with the call as it stands. `files` has base64 by path.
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
        let (caller, files) = (
            context.data::<Caller>()?,
            files.map(|files| files.0).unwrap_or_default(),
        );
        let Shown {
            call,
            result,
            printed,
            needs,
        } = match (path.as_deref().map(split), argv) {
            (None, Some(words)) => self.0.command(caller, &words, key, files).await?,
            (Some((namespace, Some(action))), None) => {
                let input = Input {
                    arguments: arguments.map_or_else(|| json!({}), |given| given.0),
                    files,
                };
                let request = dormouse_tools::Request {
                    key,
                    input,
                    wait: wait.map(Into::into),
                };
                self.0
                    .execute(
                        caller,
                        self.0.find(caller, namespace, action).await?,
                        request,
                        true,
                    )
                    .await?
            }
            _ => return Err("give either `path`, as `NAMESPACE.ACTION`, or `argv`".into()),
        };
        Ok(ToolCall {
            id: call.as_ref().map(|call| call.id.clone()).map(String::from),
            status: call.as_ref().map(|call| call.status.clone()),
            error: call.and_then(|call| call.spec.error.clone()),
            result: Json(result),
            stdout: printed.stdout,
            stderr: printed.stderr,
            exit_code: printed.exit_code,
            files: printed
                .files
                .into_iter()
                .map(|(path, content)| ToolFile {
                    path,
                    data: BASE64_STANDARD.encode(content),
                })
                .collect(),
            needs,
        })
    }
}

/// The library's own limits apply only once a query has been parsed and its fragments followed.
fn check_size(query: &str, body: usize) -> Result<()> {
    let (mut depth, mut deepest, mut in_string, mut is_escaped, mut in_comment) =
        (0usize, 0, false, false, false);
    let mut spreads = 0;
    for (at, byte) in query.bytes().enumerate().take(MAX_QUERY) {
        match byte {
            b'\n' | b'\r' => (in_string, in_comment, is_escaped) = (false, false, false),
            _ if in_comment || std::mem::take(&mut is_escaped) => {}
            b'"' => in_string = !in_string,
            _ if in_string => is_escaped = byte == b'\\',
            b'#' => in_comment = true,
            b'{' | b'[' | b'(' => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            b'}' | b']' | b')' => depth = depth.saturating_sub(1),
            _ => spreads += usize::from(query.as_bytes()[at..].starts_with(b"...")),
        }
    }
    match () {
        () if query.len() > MAX_QUERY => Err(Error::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!(
                "a query may be {} KiB; send large values as variables",
                MAX_QUERY >> 10
            ),
        )),
        () if query.matches('$').count() * body > MAX_COPIED => Err(Error::invalid(
            "the query uses its variables too often for their size",
        )),
        () if query.contains(r#"""""#) => Err(Error::invalid(
            "send a text of several lines as a variable, and not as a block string",
        )),
        () if deepest > MAX_BRACKETS || spreads > MAX_SPREADS => Err(Error::invalid(format!(
            "the query is too deep: it may nest {MAX_BRACKETS} brackets, and use fragments {MAX_SPREADS} times"
        ))),
        () => Ok(()),
    }
}

#[derive(Clone)]
pub struct Graphql {
    schema: Schema<Query, Mutation, EmptySubscription>,
}

impl Graphql {
    pub fn new(tools: Arc<Tools>) -> Self {
        let schema = Schema::build(Query(tools.clone()), Mutation(tools), EmptySubscription);
        Self {
            schema: schema
                .limit_depth(MAX_DEPTH)
                .limit_complexity(MAX_COMPLEXITY)
                .limit_directives(4)
                .finish(),
        }
    }

    pub async fn answer(&self, caller: Caller, request: Request) -> Response {
        let read = async {
            let is_large = axum::body::HttpBody::size_hint(request.body())
                .upper()
                .is_none_or(|size| size > MAX_QUERY as u64);
            let _place = if is_large {
                READING.acquire().await.ok()
            } else {
                None
            };
            let body = extract::promptly(extract::read(request, MAX_BODY)).await?;
            let asked: GraphqlRequest = serde_json::from_slice(&body).map_err(|error| {
                Error::invalid(format!("the body is not a GraphQL request: {error}"))
            })?;
            check_size(&asked.query, body.len()).map(|()| asked)
        };
        let GraphqlRequest {
            query,
            operation_name,
            variables,
            ..
        } = match read.await {
            Ok(asked) => asked,
            Err(error) => return error.into_response(),
        };
        let mut request = async_graphql::Request::new(query)
            .variables(async_graphql::Variables::from_json(variables))
            .data(caller);
        request.operation_name = operation_name;
        axum::Json(self.schema.execute(request).await).into_response()
    }
}

pub async fn serve(app: &App, sandbox: &Sandbox, guest: Box<dyn Io>) {
    let answer = async |request: hyper::Request<hyper::body::Incoming>| {
        if request.method() != "POST" || !request.uri().path().ends_with("/graphql") {
            return Ok(
                Error::new(StatusCode::NOT_FOUND, "there is only `POST /graphql` here")
                    .into_response(),
            );
        }
        // Any page that is open there could call.
        if sandbox
            .spec
            .labels
            .contains_key(dormouse_browser::LEASE_LABEL)
        {
            return Ok(
                Error::new(StatusCode::FORBIDDEN, "a browser's sandbox has no tools")
                    .into_response(),
            );
        }
        let claimed = request
            .headers()
            .get(CALLER_HEADER)
            .and_then(|id| id.to_str().ok())
            .map(str::to_owned);
        // Hanging up has the guest try again.
        let caller =
            dormouse_agent::toolbox::caller_in(&app.agent, sandbox, claimed.as_deref()).await?;
        Ok::<_, dormouse_agent::Error>(
            app.graphql
                .answer(caller, request.map(axum::body::Body::new))
                .await,
        )
    };
    let mut server = hyper::server::conn::http1::Builder::new();
    let service = hyper::service::service_fn(answer);
    let _ = server
        .timer(TokioTimer::new())
        .max_buf_size(64 * 1024)
        .serve_connection(TokioIo::new(guest), service)
        .await; // The guest sees how it ended.
}

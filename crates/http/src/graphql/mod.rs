//! The GraphQL endpoint through which every call of a tool comes, from a guest or with a key.
//!
//! The endpoint is given its caller. Whether that caller may use a tool is decided by
//! `dormouse_tools`.

mod limits;
mod schema;

use std::sync::Arc;

use async_graphql::{EmptySubscription, Schema, Variables};
use axum::Json;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use dormouse_api::tools::GraphqlRequest;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract;
use dormouse_tools::{ToolCaller, Tools};
use tokio::sync::Semaphore;

use self::schema::{Mutation, Query};

/// Bounds how many large bodies are being read at once, on the whole server.
static LARGE_BODIES: Semaphore = Semaphore::const_new(64);

pub struct Graphql {
    schema: Schema<Query, Mutation, EmptySubscription>,
}

impl Graphql {
    pub fn new(tools: Arc<Tools>) -> Self {
        let query = Query {
            tools: tools.clone(),
        };
        let mutation = Mutation { tools };
        let schema = Schema::build(query, mutation, EmptySubscription)
            .limit_depth(limits::MAX_DEPTH)
            .limit_complexity(limits::MAX_COMPLEXITY)
            .limit_directives(limits::MAX_DIRECTIVES)
            .finish();
        Self { schema }
    }

    /// Runs the query in a request's body on behalf of `caller`.
    pub async fn answer(&self, caller: ToolCaller, request: Request) -> Response {
        let body = match read_body(request).await {
            Ok(body) => body,
            Err(error) => return error.into_response(),
        };

        let mut query = async_graphql::Request::new(body.query)
            .variables(Variables::from_json(body.variables))
            .data(caller);
        query.operation_name = body.operation_name;
        Json(self.schema.execute(query).await).into_response()
    }
}

async fn read_body(request: Request) -> Result<GraphqlRequest> {
    let declared_size = request.body().size_hint().upper();
    let may_be_large = declared_size.is_none_or(|size| size > limits::MAX_QUERY_BYTES as u64);
    let _permit = if may_be_large {
        LARGE_BODIES.acquire().await.ok()
    } else {
        None
    };

    let bytes = extract::promptly(extract::read(request, limits::MAX_BODY_BYTES)).await?;
    let body: GraphqlRequest = serde_json::from_slice(&bytes)
        .map_err(|error| Error::invalid(format!("the body is not a GraphQL request: {error}")))?;
    limits::check_query(&body.query, bytes.len())?;
    Ok(body)
}

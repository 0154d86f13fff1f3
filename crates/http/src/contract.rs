//! Checks requests on our own routes against the OpenAPI document.
//!
//! A query parameter that the document does not list is refused, and so is a field sent to a route
//! that takes no body. The fields of a body that a route does take are checked by
//! [`extract::Body`].

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::http::Method;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use dormouse_http_common::auth::ActingUser;
use dormouse_http_common::error::Result;
use dormouse_http_common::extract;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr};

use crate::state::App;

/// The published document of all routes, E2B's too. The server adds it to every request as an
/// extension, and `GET /api/v1/openapi.json` answers with it.
#[derive(Clone)]
pub struct OpenApiDocument(pub Arc<OpenApi>);

/// The state of a middleware that looks routes up in the document.
#[derive(Clone)]
pub struct DocumentedRoutes {
    pub app: App,
    pub document: Arc<OpenApi>,
}

/// The route that a request has matched.
pub(crate) struct MatchedRoute<'a> {
    /// The route's path, such as `/api/v1/chats/{id}`.
    pub pattern: &'a str,
    /// What the document says of the route for the request's method.
    pub operation: &'a Operation,
}

impl DocumentedRoutes {
    /// Returns `None` if the document has no entry for the request's path and method.
    pub(crate) fn route_of(&self, request: &Parts) -> Option<MatchedRoute<'_>> {
        let matched = request.extensions.get::<MatchedPath>()?;
        let (pattern, item) = self.document.paths.paths.get_key_value(matched.as_str())?;
        let operation = match request.method {
            Method::GET | Method::HEAD => item.get.as_ref()?,
            Method::POST => item.post.as_ref()?,
            Method::PUT => item.put.as_ref()?,
            Method::PATCH => item.patch.as_ref()?,
            Method::DELETE => item.delete.as_ref()?,
            _ => return None,
        };
        Some(MatchedRoute { pattern, operation })
    }
}

/// Middleware that refuses the query parameters and fields which a route of ours does not take.
pub async fn refuse_unknown(
    State(state): State<DocumentedRoutes>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (mut parts, body) = request.into_parts();
    let operation = match state.route_of(&parts) {
        Some(route) if extract::is_own_route(route.pattern) => route.operation,
        _ => return Ok(next.run(Request::from_parts(parts, body)).await),
    };

    let checked = check(operation, &parts, body).await;
    match checked {
        Ok(body) => Ok(next.run(Request::from_parts(parts, body)).await),
        Err(refusal) => {
            // A caller with no valid key is told that first. Only the routes that need no key have
            // a `security` of their own.
            if operation.security.is_none() {
                ActingUser::from_request_parts(&mut parts, &state.app).await?;
            }
            Err(refusal)
        }
    }
}

/// Returns the body that the handler is to get.
async fn check(operation: &Operation, request: &Parts, body: Body) -> Result<Body> {
    check_query(operation, request.uri.query().unwrap_or_default())?;
    if request.method.is_safe() || operation.request_body.is_some() {
        return Ok(body);
    }
    extract::expect_no_fields(body).await?;
    Ok(Body::empty())
}

fn check_query(operation: &Operation, query: &str) -> Result<()> {
    let unknown: Vec<String> = url::form_urlencoded::parse(query.as_bytes())
        .map(|(name, _)| name.into_owned())
        .filter(|name| !has_query_parameter(operation, name))
        .collect();
    if !unknown.is_empty() {
        return Err(extract::unknown_names("query parameter", &unknown));
    }
    Ok(())
}

fn has_query_parameter(operation: &Operation, name: &str) -> bool {
    let mut parameters = operation.parameters.iter().flatten();
    parameters.any(|parameter| match parameter {
        RefOr::T(parameter) => {
            parameter.parameter_in == ParameterIn::Query && parameter.name == name
        }
        RefOr::Ref(_) => false,
    })
}

//! Holds requests on our own routes to the OpenAPI document: a query parameter that it does not list is refused, and so
//! is a field sent to a route that takes no body. The fields of a body that a route does take are checked by
//! [`extract::Body`].

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::http::Method;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use utoipa::openapi::path::{Operation, ParameterIn};
use utoipa::openapi::{OpenApi, RefOr};

use crate::auth::Acting;
use crate::error::Result;
use crate::{App, extract};

/// The state of a middleware that looks routes up in the document.
#[derive(Clone)]
pub struct Documented {
    pub app: App,
    pub document: Arc<OpenApi>,
}

/// The pattern of the route that a request has matched, and what the document says of it.
pub fn operation_of<'a>(
    document: &'a OpenApi,
    request: &Parts,
) -> Option<(&'a str, &'a Operation)> {
    let matched = request.extensions.get::<MatchedPath>()?;
    let (route, item) = document.paths.paths.get_key_value(matched.as_str())?;
    let operation = match request.method {
        Method::GET | Method::HEAD => item.get.as_ref(),
        Method::POST => item.post.as_ref(),
        Method::PUT => item.put.as_ref(),
        Method::PATCH => item.patch.as_ref(),
        Method::DELETE => item.delete.as_ref(),
        _ => None,
    };
    Some((route.as_str(), operation?))
}

fn takes_in_query(operation: &Operation, name: &str) -> bool {
    operation
        .parameters
        .iter()
        .flatten()
        .any(|parameter| match parameter {
            RefOr::T(parameter) => {
                parameter.parameter_in == ParameterIn::Query && parameter.name == name
            }
            RefOr::Ref(_) => false,
        })
}

fn check_query(operation: &Operation, query: &str) -> Result<()> {
    let names = url::form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name.into_owned());
    let unknown: Vec<String> = names
        .filter(|name| !takes_in_query(operation, name))
        .collect();
    if unknown.is_empty() {
        Ok(())
    } else {
        Err(extract::unknown_names("query parameter", &unknown))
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

pub async fn refuse_unknown(
    State(state): State<Documented>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (mut parts, body) = request.into_parts();
    let found =
        operation_of(&state.document, &parts).filter(|(route, _)| extract::is_own_route(route));
    let Some((_, operation)) = found else {
        return Ok(next.run(Request::from_parts(parts, body)).await);
    };
    let checked = check(operation, &parts, body).await;
    let refusal = match checked {
        Ok(body) => return Ok(next.run(Request::from_parts(parts, body)).await),
        Err(refusal) => refusal,
    };
    // A caller with no valid key is told that first. Only routes that need no key have their own `security`.
    if operation.security.is_none() {
        Acting::from_request_parts(&mut parts, &state.app).await?;
    }
    Err(refusal)
}

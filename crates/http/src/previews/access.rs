//! Decides whether a request may reach a sandbox's port.
//!
//! A request passes if the sandbox's ports are public, or if it has a token: in its URL, in a
//! header, or in the cookie that following a link has left. A request that needed a token is cut
//! off when that token ends.

use axum::extract::Request;
use axum::http::header::{ACCEPT, CACHE_CONTROL, HOST, LOCATION, ORIGIN, SET_COOKIE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use dormouse_http_common::auth::access_token_holder;
use dormouse_http_common::cutoff::Cutoff;
use dormouse_http_common::error::{Error, Result};
use dormouse_http_common::extract::header;
use dormouse_node::Node;
use dormouse_node::credentials::Scope;
use dormouse_sandbox::Sandbox;
use tokio_util::sync::CancellationToken;

use super::headers::TRAFFIC_HEADER;
use super::links::{Link, Links};
use crate::cookies;

/// The query parameter that holds a link's token.
pub const TOKEN_PARAMETER: &str = "dormouse_token";

/// The code interpreter's endpoint needs a token even in a public sandbox. A link to any public
/// port shows the sandbox's id, which must not be enough to run code.
const INTERPRETER_PORT: u16 = 49999;
const INTERPRETER_PATH: &str = "/execute";

/// Checks the requests for one port of one sandbox.
pub struct Guard<'a> {
    pub node: &'a Node,
    pub links: &'a Links,
    pub sandbox: &'a Sandbox,
    pub port: u16,
}

/// What is to be done with a request that may pass.
pub enum Admission {
    Forward,
    Redirect(Redirect),
}

/// Sends a browser that came by a link back to the same page, with the token in a cookie. The
/// token then stays neither in the address bar nor in anything that the page can read.
pub struct Redirect {
    location: String,
    set_cookie: String,
}

impl IntoResponse for Redirect {
    fn into_response(self) -> Response {
        let headers = [
            (LOCATION, self.location),
            (SET_COOKIE, self.set_cookie),
            (CACHE_CONTROL, "no-store".to_owned()),
        ];
        (StatusCode::SEE_OTHER, headers).into_response()
    }
}

impl Guard<'_> {
    /// Checks a request on the preview's own origin, and takes any token out of its URL.
    pub fn admit(&self, request: &mut Request) -> Result<Admission> {
        let (tokens, target) = split_off_tokens(request.uri());
        *request.uri_mut() = target.parse::<Uri>().map_err(Error::invalid)?;
        let cutoff = Cutoff::of(request.extensions());

        for token in &tokens {
            let Some(link) = self.find_link(token) else {
                continue;
            };
            cutoff.arm(&link.ended);
            if !asks_for_page(request) {
                return Ok(Admission::Forward);
            }
            return Ok(Admission::Redirect(Redirect {
                // A path that starts with two slashes would name another host.
                location: format!("/{}", target.trim_start_matches(['/', '\\'])),
                set_cookie: self.set_cookie(&link, token, request.headers()),
            }));
        }

        if self.admit_by_header(request) {
            return Ok(Admission::Forward);
        }

        let link = self.link_in_cookie(request)?;
        cutoff.arm(&link.ended);
        Ok(Admission::Forward)
    }

    /// Whether the port is public, or a token in the request's headers opens it.
    pub fn admit_by_header(&self, request: &Request) -> bool {
        let runs_code = self.port == INTERPRETER_PORT && request.uri().path() == INTERPRETER_PATH;
        if self.sandbox.spec.public && !runs_code {
            return true;
        }
        let Some(revoked) = self.check_header_tokens(request.headers()) else {
            return false;
        };
        Cutoff::of(request.extensions()).arm(&revoked);
        true
    }

    /// If a token in the headers opens the port, returns the signal of that token's end.
    fn check_header_tokens(&self, headers: &HeaderMap) -> Option<CancellationToken> {
        let id = &self.sandbox.id;
        if let Some(token) = header(headers, TRAFFIC_HEADER) {
            let credentials = &self.node.credentials;
            if let Some(credential) = credentials.check_sandbox_token(token, Scope::Traffic, id) {
                return Some(credential.revoked);
            }
            if let Some(link) = self.find_link(token) {
                return Some(link.ended);
            }
        }
        let credential = access_token_holder(self.node, headers, id)?;
        Some(credential.revoked)
    }

    /// Returns the link that the browser followed earlier, or the reason for refusing the request.
    fn link_in_cookie(&self, request: &Request) -> Result<Link> {
        let id = &self.sandbox.id;
        let port = self.port;

        let tokens = cookies::values(request.headers(), &self.cookie_name());
        let Some(link) = tokens.into_iter().find_map(|token| self.find_link(token)) else {
            tracing::debug!(sandbox = %id, port, "preview refused: no valid token");
            let message = format!(
                "this preview needs a link that has not expired or been withdrawn; \
                 `dormouse preview {id} {port}` prints one"
            );
            return Err(Error::new(StatusCode::FORBIDDEN, message));
        };

        if !may_use_cookie(request) {
            tracing::debug!(sandbox = %id, port, "preview refused: request from another origin");
            let message = "this preview does not answer pages of other origins";
            return Err(Error::new(StatusCode::FORBIDDEN, message));
        }
        Ok(link)
    }

    fn find_link(&self, token: &str) -> Option<Link> {
        self.links.check(token, &self.sandbox.id, self.port)
    }

    fn cookie_name(&self) -> String {
        format!("dormouse_preview_{}_{}", self.port, self.sandbox.id)
    }

    /// The `Set-Cookie` value by which a browser keeps a link's token while the link works.
    fn set_cookie(&self, link: &Link, token: &str, request: &HeaderMap) -> String {
        let name = self.cookie_name();
        let max_age = link.time_left().as_secs() + 1;
        let is_https = header(request, "x-forwarded-proto") == Some("https");
        let secure = if is_https { "; Secure" } else { "" };
        format!("{name}={token}; Max-Age={max_age}; Path=/; HttpOnly; SameSite=Lax{secure}")
    }
}

/// Returns the tokens in a URL's query, and the URL's path and query without them.
fn split_off_tokens(uri: &Uri) -> (Vec<String>, String) {
    let path = uri.path();
    let Some(query) = uri.query() else {
        return (Vec::new(), path.to_owned());
    };

    let mut tokens = Vec::new();
    let mut kept = Vec::new();
    for pair in query.split('&') {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        if name == TOKEN_PARAMETER {
            tokens.push(value.to_owned());
        } else {
            kept.push(pair);
        }
    }

    if kept.is_empty() {
        return (tokens, path.to_owned());
    }
    (tokens, format!("{path}?{}", kept.join("&")))
}

fn asks_for_page(request: &Request) -> bool {
    let accepted = header(request.headers(), ACCEPT.as_str()).unwrap_or_default();
    request.method() == Method::GET && accepted.contains("text/html")
}

/// Whether a request comes from the preview's own pages, or navigates to one of them.
///
/// Another sandbox's preview is the same site, so a browser sends the cookie along with that
/// preview's requests too.
fn may_use_cookie(request: &Request) -> bool {
    let headers = request.headers();
    if let Some(site) = header(headers, "sec-fetch-site") {
        let is_navigation = request.method() == Method::GET
            && header(headers, "sec-fetch-mode") == Some("navigate");
        return matches!(site, "same-origin" | "none") || is_navigation;
    }

    let Some(origin) = header(headers, ORIGIN.as_str()) else {
        return true;
    };
    let Some((_scheme, origin_host)) = origin.split_once("://") else {
        return false;
    };
    header(headers, HOST.as_str()) == Some(origin_host)
}

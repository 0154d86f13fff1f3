//! Keeps a forge's token to one repository: reading it, pushing to the chat's own branches, and
//! opening pull requests from those.
//!
//! Whatever is not known to be one of these is refused. No I/O.

pub mod ci;
pub mod fetch;
mod graphql;
mod guard;
pub mod objects;
mod pack;
mod packet;
pub mod push;
mod scope;

use dormouse_base::text::quoted;
use hyper::Method;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap};
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::guard::{Baseline, CiFile, PushGuard, PushRefusal};
pub use self::scope::{BRANCH_PREFIX, OutOfScope, is_chat_branch};
use self::scope::{check_keys, source_branch};
use crate::policy::may_traverse;
use crate::{Error, Host, HostPattern, Rule};

/// The paths below a repository in the REST API that may be read. `*` is one segment, and `**` the
/// rest. Settings, keys and runners are left out, and so is whatever may quote another repository.
const READABLE: [&str; 21] = [
    "",
    "actions/jobs/**",
    "actions/runs/**",
    "actions/workflows/**",
    "branches/**",
    "check-runs/**",
    "check-suites/**",
    "commits/**",
    "compare/**",
    "contents/**",
    "git/**",
    "issues",
    "issues/*",
    "issues/*/comments",
    "labels",
    "pulls/**",
    "raw/**",
    "readme",
    "releases/**",
    "statuses/*",
    "tags",
];
/// Headers and query parameters with which a request acts as another user, or has another method.
const OVERRIDES: [&str; 5] = [
    "sudo",
    "_method",
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

const PULL_REQUEST_FIELDS: [&str; 6] = [
    "title",
    "body",
    "head",
    "base",
    "draft",
    "maintainer_can_modify",
];

/// The one repository that a token may be used for.
///
/// This is a stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// The repository's name, as `owner/name`.
    pub repository: String,
    /// Where repositories are cloned from.
    pub git: UrlBase,
    /// The root of the REST API.
    pub api: UrlBase,
    /// GitHub's GraphQL endpoint, and the repository's id there.
    pub graphql: Option<(UrlBase, String)>,
}

/// The base of some of a forge's HTTPS URLs. This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UrlBase {
    pub host: String,
    pub port: u16,
    /// The base path, which is empty or has a slash before each segment.
    pub path: String,
}

impl UrlBase {
    /// What follows this place in a request's `path`, if the request is for somewhere below it.
    fn strip_from<'a>(&self, host: &Host, port: u16, path: &'a str) -> Option<&'a str> {
        if self.host != host.as_str() || self.port != port {
            return None;
        }
        strip_segments(path, &self.path)
    }

    /// This place with `suffix` added to its path.
    fn join(&self, suffix: &str) -> Self {
        Self {
            path: format!("{}{suffix}", self.path),
            ..self.clone()
        }
    }
}

/// What a request's body is, if the fence must check it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BodyCheck {
    Push,
    PullRequest,
    GraphQl,
}

/// What a request to one of the allowed routes does.
enum Route {
    Read,
    Write(BodyCheck),
}

/// A JSON body that the fence allows.
pub struct CheckedJson {
    /// The body written afresh, so that no server can read it differently.
    pub body: Vec<u8>,
    /// The branches that it opens pull requests from. The caller must check that they are the
    /// sandbox's own.
    pub source_branches: Vec<String>,
}

impl Fence {
    /// The hosts that the token is sent to.
    pub fn hosts(&self) -> Vec<HostPattern> {
        let mut hosts = Vec::new();
        for place in self.places() {
            if let Ok(host) = place.host.parse() {
                hosts.push(HostPattern::Exact(host));
            }
        }
        hosts
    }

    /// The rules that a policy must have for the repository to be used.
    pub fn rules(&self) -> Result<Vec<Rule>, Error> {
        let mut rules = Vec::new();
        for UrlBase { host, port, path } in self.places() {
            let host = host.parse::<Host>()?.bracketed();
            rules.push(format!("{host}:{port}{path}").parse::<Rule>()?);
        }
        Ok(rules)
    }

    fn repository_in_git(&self) -> UrlBase {
        self.git.join(&format!("/{}.git", self.repository))
    }

    fn repository_in_api(&self) -> UrlBase {
        self.api.join(&format!("/repos/{}", self.repository))
    }

    /// Every place below which the repository is served.
    fn places(&self) -> Vec<UrlBase> {
        let mut places = vec![self.repository_in_git(), self.repository_in_api()];
        if let Some((endpoint, _)) = &self.graphql {
            places.push(endpoint.clone());
        }
        places
    }

    /// The URL of the endpoint that serves the repository's refs and objects.
    pub(crate) fn fetch_url(&self) -> Result<String, Error> {
        let UrlBase { host, port, path } = self.repository_in_git();
        let host = host.parse::<Host>()?.bracketed();
        let authority = if port == 443 {
            host
        } else {
            format!("{host}:{port}")
        };
        Ok(format!("https://{authority}{path}/git-upload-pack"))
    }

    /// Whether one of [`Fence::rules`] may be what allows a request for `path`.
    pub(crate) fn covers(&self, host: &Host, port: u16, path: &str) -> bool {
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        self.places()
            .iter()
            .any(|place| place.strip_from(host, port, &path).is_some())
    }

    /// Tells the guest what it may not do, and what it may.
    pub(crate) fn explain(&self, what: &OutOfScope) -> String {
        format!(
            "this chat's token is not for {what}; it may read {}, push to its own branches under \
             `{BRANCH_PREFIX}`, and open pull requests from them",
            self.repository
        )
    }

    /// Checks a request's head, whose URI must be a bare path and query. Returns the check that
    /// its body still needs, if any.
    pub(crate) fn check_head(
        &self,
        host: &Host,
        port: u16,
        head: &Parts,
    ) -> Result<Option<BodyCheck>, OutOfScope> {
        if let Some(name) = find_override(head) {
            return Err(OutOfScope::new(format!("requests with `{name}`")));
        }
        let path = head.uri.path();
        let check = match self.route(host, port, &head.method, path) {
            Some(Route::Read) => return Ok(None),
            Some(Route::Write(check)) => check,
            None => {
                return Err(OutOfScope::new(quoted(&format!(
                    "{} {host}{path}",
                    head.method
                ))));
            }
        };

        // With either of these, a server might act on something else than the checked body.
        if head.headers.contains_key(CONTENT_ENCODING) || head.uri.query().is_some() {
            return Err(OutOfScope::new("a write that is compressed or has a query"));
        }
        if check != BodyCheck::Push && !is_json(&head.headers) {
            return Err(OutOfScope::new("a write that is not `application/json`"));
        }
        Ok(Some(check))
    }

    /// Returns `None` unless the request is for one of the allowed routes.
    fn route(&self, host: &Host, port: u16, method: &Method, path: &str) -> Option<Route> {
        if may_traverse(path) {
            return None;
        }
        let is_get = matches!(*method, Method::GET | Method::HEAD);
        let is_post = method == Method::POST;

        if let Some((endpoint, _)) = &self.graphql
            && endpoint.strip_from(host, port, path) == Some("")
        {
            return is_post.then_some(Route::Write(BodyCheck::GraphQl));
        }
        if let Some(rest) = self.repository_in_api().strip_from(host, port, path) {
            return match rest.strip_prefix('/').unwrap_or(rest) {
                "pulls" if is_post => Some(Route::Write(BodyCheck::PullRequest)),
                resource if is_get && is_readable(resource) => Some(Route::Read),
                _ => None,
            };
        }
        match self.repository_in_git().strip_from(host, port, path)? {
            "/info/refs" if is_get => Some(Route::Read),
            "/git-upload-pack" if is_post => Some(Route::Read),
            "/git-receive-pack" if is_post => Some(Route::Write(BodyCheck::Push)),
            _ => None,
        }
    }

    /// Checks the body of a request that opens a pull request, or that is for GraphQL.
    pub(crate) fn check_json(
        &self,
        check: BodyCheck,
        body: &[u8],
    ) -> Result<CheckedJson, OutOfScope> {
        let Ok(body) = serde_json::from_slice::<Map<String, Value>>(body) else {
            return Err(OutOfScope::new("a body that is no JSON object"));
        };
        let source_branches = match &self.graphql {
            Some((_, repository_id)) if check == BodyCheck::GraphQl => {
                graphql::check(&self.repository, repository_id, &body)?
            }
            _ => {
                check_keys(&body, &PULL_REQUEST_FIELDS)?;
                vec![source_branch(&self.repository, body.get("head"))?]
            }
        };
        let body = Value::Object(body).to_string().into_bytes();
        Ok(CheckedJson {
            body,
            source_branches,
        })
    }
}

/// What follows `prefix` in `path`, if that is a whole number of segments. Forges ignore the case
/// of names.
fn strip_segments<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = path.split_at_checked(prefix.len())?;
    let ends_segment = rest.is_empty() || rest.starts_with('/');
    (start.eq_ignore_ascii_case(prefix) && ends_segment).then_some(rest)
}

/// The first query parameter or header that is one of the [`OVERRIDES`].
fn find_override(head: &Parts) -> Option<String> {
    let query = head.uri.query().unwrap_or_default();
    let parameters = query
        .split(['&', ';'])
        .flat_map(|pair| url::form_urlencoded::parse(pair.as_bytes()))
        .map(|(name, _)| name.to_lowercase());
    let headers = head.headers.keys().map(ToString::to_string);
    parameters
        .chain(headers)
        .find(|name| OVERRIDES.contains(&name.as_str()))
}

/// Whether there is exactly one content type, and it is JSON.
fn is_json(headers: &HeaderMap) -> bool {
    let content_types: Vec<_> = headers.get_all(CONTENT_TYPE).iter().collect();
    let [content_type] = content_types[..] else {
        return false;
    };
    let content_type = content_type.to_str().unwrap_or_default();
    content_type.split(';').next() == Some("application/json")
}

/// Whether `resource`, a path below the repository in the REST API, may be read.
fn is_readable(resource: &str) -> bool {
    // In a comparison, a colon names another fork.
    let has_colon = resource.contains(':') || resource.to_lowercase().contains("%3a");
    if resource.starts_with("compare/") && has_colon {
        return false;
    }
    READABLE
        .iter()
        .any(|pattern| matches_pattern(pattern, resource))
}

fn matches_pattern(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    for wanted in pattern.split('/') {
        if wanted == "**" {
            return true;
        }
        let Some(segment) = segments.next() else {
            return false;
        };
        if wanted != "*" && wanted != segment {
            return false;
        }
    }
    segments.next().is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fence() -> Fence {
        let place = |host: &str, path: &str| UrlBase {
            host: host.into(),
            port: 443,
            path: path.into(),
        };
        let graphql = Some((place("api.test", "/graphql"), "R_1".into()));
        Fence {
            repository: "ada/app".into(),
            git: place("git.test", ""),
            api: place("api.test", ""),
            graphql,
        }
    }

    const JSON: (&str, &str) = ("content-type", "application/json; charset=utf-8");

    /// `line` is `METHOD HOST/PATH`.
    fn check_head(line: &str, header: (&str, &str)) -> Result<Option<BodyCheck>, OutOfScope> {
        let (method, target) = line.split_once(' ').unwrap();
        let (host, path) = target.split_at(target.find('/').unwrap());
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .header(header.0, header.1);
        let (head, ()) = request.body(()).unwrap().into_parts();
        fence().check_head(&host.parse().unwrap(), 443, &head)
    }

    fn check_json(check: BodyCheck, body: &Value) -> Result<CheckedJson, OutOfScope> {
        fence().check_json(check, body.to_string().as_bytes())
    }

    /// In `query`, `OURS` selects the fence's own repository.
    fn query_passes(query: &str, variables: Value) -> bool {
        let query = query.replace("OURS", r#"repository(owner: "ada", name: "app")"#);
        let body = json!({"query": query, "variables": variables});
        check_json(BodyCheck::GraphQl, &body).is_ok()
    }

    #[test]
    fn known_routes_of_the_repository_pass() {
        for (line, check) in [
            (
                "GET git.test/Ada/App.git/info/refs?service=git-receive-pack",
                None,
            ),
            (
                "POST git.test/ada/app.git/git-receive-pack",
                Some(BodyCheck::Push),
            ),
            ("GET api.test/repos/ada/app/pulls/1/files", None),
            (
                "POST api.test/repos/ada/app/pulls",
                Some(BodyCheck::PullRequest),
            ),
            ("POST api.test/graphql", Some(BodyCheck::GraphQl)),
        ] {
            assert_eq!(check_head(line, JSON), Ok(check), "{line}");
        }
    }

    #[test]
    fn other_routes_are_refused() {
        for line in [
            "GET git.test/ada/app-two.git/info/refs",
            "GET git.test/repos/ada/app",
            "GET api.test/repos/ada/app2",
            "GET api.test/repos/ada/app/contents/../../other",
            "GET api.test/repos/ada/app/contents/%2e%2e/%2E%2E/other",
            "GET api.test/repos/ada/app/compare/main...bob%3Asecret",
            "GET api.test/repos/ada/app/hooks",
            "GET api.test/repos/ada/app?a=1;%5Fmethod=DELETE",
            "GET api.test/graphql?query={viewer{login}}",
            "PUT api.test/repos/ada/app/pulls/1/merge",
            "PATCH api.test/repos/ada/app/git/refs/heads/main",
            "POST api.test/repos/ada/app/merges",
            "POST api.test/repos/ada/app/pulls?head=main",
        ] {
            assert!(check_head(line, JSON).is_err(), "{line}");
        }
    }

    #[test]
    fn a_header_that_changes_a_requests_meaning_is_refused() {
        for (line, header) in [
            (
                "GET api.test/repos/ada/app",
                ("X-HTTP-Method-Override", "DELETE"),
            ),
            (
                "POST git.test/ada/app.git/git-receive-pack",
                ("content-encoding", "gzip"),
            ),
            (
                "POST api.test/repos/ada/app/pulls",
                ("content-type", "application/x-www-form-urlencoded"),
            ),
        ] {
            assert!(check_head(line, header).is_err(), "{line}");
        }
    }

    #[test]
    fn a_query_within_the_repository_passes() {
        let query = "{ OURS { pullRequest(number: 1) { ...F } } } \
                     fragment F on PullRequest { title author { login } }";
        assert!(query_passes(query, json!({})));
    }

    #[test]
    fn a_query_cannot_leave_the_repository_or_change_it() {
        for query in [
            r#"{ OURS { name } b: repository(owner: "ada", name: "other") { name } }"#,
            r#"query($n: String = "other") { repository(owner: "ada", name: $n) { name } }"#,
            "{ OURS { owner { repositories(first: 1) { nodes { name } } } } }",
            "{ OURS { parent { ... on Repository { issues { nodes { title } } } } } }",
            "{ OURS { tempCloneToken } }",
            "{ OURS { ...F } } fragment F on Repository { ...F }",
            r#"{ node(id: "R_2") { id } }"#,
            "mutation($i: X) { mergePullRequest(input: $i) { clientMutationId } }",
        ] {
            assert!(!query_passes(query, json!({})), "{query}");
        }
    }

    #[test]
    fn a_mutation_opens_pull_requests_only_within_the_repository() {
        let query = "mutation($i: X) { createPullRequest(input: $i) { pullRequest { url } } }";
        for (id, head, passes) in [
            ("R_1", "ada:dormouse/a", true),
            ("R_2", "dormouse/a", false),
            ("R_1", "bob:dormouse/a", false),
        ] {
            let variables = json!({"i": {"repositoryId": id, "headRefName": head}});
            assert_eq!(query_passes(query, variables), passes, "{id} {head}");
        }
    }

    #[test]
    fn the_branch_of_a_pull_request_is_reported() {
        let body = json!({"head": "ada:dormouse/a"});
        let checked = check_json(BodyCheck::PullRequest, &body).unwrap();
        assert_eq!(checked.source_branches, ["dormouse/a"]);
    }

    #[test]
    fn every_branch_that_a_mutation_opens_a_pull_request_from_is_reported() {
        let query = "mutation($a: X, $b: X) {
            a: createPullRequest(input: $a) { clientMutationId }
            b: createPullRequest(input: $b) { clientMutationId }
        }";
        let input = |head: &str| json!({"repositoryId": "R_1", "headRefName": head});
        let variables = json!({"a": input("dormouse/a"), "b": input("dormouse/b")});
        let body = json!({"query": query, "variables": variables});
        let checked = check_json(BodyCheck::GraphQl, &body).unwrap();
        assert_eq!(checked.source_branches, ["dormouse/a", "dormouse/b"]);
    }
}

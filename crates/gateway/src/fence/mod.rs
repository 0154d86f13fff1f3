//! Keeps a forge's token to one repository: reading it, pushing to the chat's own branches, and opening pull requests
//! from those. Whatever is not known to be one of these is refused. No I/O.

pub mod ci;
pub mod fetch;
mod graphql;
mod guard;
pub mod objects;
pub mod push;

use hyper::Method;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::guard::{Baseline, CiFile, PushGuard};
use crate::policy::wanders;
use crate::{Error, Host, HostPattern, Rule, quoted};

/// What every branch that a sandbox may push to starts with.
pub const BRANCH_PREFIX: &str = "dormouse/";

/// Below the repository in the API. `*` is one segment, and `**` the rest. Its settings, keys and runners are left out,
/// and so is whatever may quote another repository.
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
/// With these a request acts as another user, or as another method.
const DISGUISES: [&str; 5] = [
    "sudo",
    "_method",
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fence {
    /// As `owner/name`.
    pub repository: String,
    /// Where repositories are cloned from, and the root of the REST API.
    pub git: Place,
    pub api: Place,
    /// GitHub's GraphQL endpoint, and the repository's id there.
    pub graphql: Option<(Place, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub host: String,
    pub port: u16,
    /// Empty, or with a slash before each segment.
    pub path: String,
}

/// What must still be read of a request whose head has passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Any,
    Push,
    PullRequest,
    Query,
}

/// A JSON body that the fence lets by.
pub struct Checked {
    /// It is written afresh, so that no server can read it differently.
    pub body: Vec<u8>,
    /// The branches that it opens pull requests from. The caller must check that they are the sandbox's own.
    pub sources: Vec<String>,
}

impl Place {
    fn rest<'a>(&self, host: &Host, port: u16, path: &'a str) -> Option<&'a str> {
        (self.host == host.as_str() && self.port == port).then(|| below(path, &self.path))?
    }
}

/// What follows `start` in `path`, if that is a whole number of segments. Forges ignore the case of names.
fn below<'a>(path: &'a str, start: &str) -> Option<&'a str> {
    let (first, rest) = path.split_at_checked(start.len())?;
    (first.eq_ignore_ascii_case(start) && (rest.is_empty() || rest.starts_with('/')))
        .then_some(rest)
}

fn fits(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    for wanted in pattern.split('/') {
        if wanted == "**" {
            return true;
        }
        if !segments
            .next()
            .is_some_and(|segment| segment == wanted || wanted == "*")
        {
            return false;
        }
    }
    segments.next().is_none()
}

/// Whether it names a branch under [`BRANCH_PREFIX`], however git or a file system reads it. Which chat that branch
/// belongs to is for a [`PushGuard`] to say.
pub fn is_chat_branch(name: &str) -> bool {
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.contains("..");
    let is_odd = |letter: char| {
        letter.is_control() || letter.is_whitespace() || "~^:?*[\\%".contains(letter)
    };
    name.len() <= 255
        && !name.contains(is_odd)
        && name
            .strip_prefix(BRANCH_PREFIX)
            .is_some_and(|rest| rest.split('/').all(is_part))
}

impl Fence {
    /// Those that are sent the token.
    pub fn hosts(&self) -> Vec<HostPattern> {
        self.paths()
            .filter_map(|(place, _)| place.host.parse().ok().map(HostPattern::Exact))
            .collect()
    }

    /// Each place, and the path below it that is the repository's.
    fn paths(&self) -> impl Iterator<Item = (&Place, String)> {
        let name = &self.repository;
        let graphql = self
            .graphql
            .as_ref()
            .map(|(place, _)| (place, String::new()));
        [
            (&self.git, format!("/{name}.git")),
            (&self.api, format!("/repos/{name}")),
        ]
        .into_iter()
        .chain(graphql)
    }

    /// What a policy must allow for the repository to be used.
    pub fn rules(&self) -> Result<Vec<Rule>, Error> {
        let rule = |(Place { host, port, path }, rest): (&Place, String)| {
            format!("{}:{port}{path}{rest}", host.parse::<Host>()?.bracketed()).parse()
        };
        self.paths().map(rule).collect()
    }

    /// The endpoint that serves the repository's refs and objects.
    pub(crate) fn fetch_url(&self) -> Result<String, Error> {
        let Place { host, port, path } = &self.git;
        let host = host.parse::<Host>()?.bracketed();
        let port = if *port == 443 {
            String::new()
        } else {
            format!(":{port}")
        };
        Ok(format!(
            "https://{host}{port}{path}/{}.git/git-upload-pack",
            self.repository
        ))
    }

    /// Whether one of [`Fence::rules`] may be what allows this.
    pub(crate) fn opens(&self, host: &Host, port: u16, path: &str) -> bool {
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        self.paths().any(|(place, start)| {
            place
                .rest(host, port, &path)
                .and_then(|rest| below(rest, &start))
                .is_some()
        })
    }

    pub(crate) fn refusal(&self, what: impl std::fmt::Display) -> String {
        format!(
            "this chat's token is not for {what}; it may read {}, push to its own branches under \
             `{BRANCH_PREFIX}`, and open pull requests from them",
            self.repository
        )
    }

    /// The head's URI must be a bare path and query. The error completes "not for …".
    pub(crate) fn check_head(
        &self,
        host: &Host,
        port: u16,
        head: &Parts,
    ) -> Result<Content, String> {
        let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
        let pairs = query
            .split(['&', ';'])
            .flat_map(|pair| url::form_urlencoded::parse(pair.as_bytes()));
        let names = pairs
            .map(|(name, _)| name.to_lowercase())
            .chain(head.headers.keys().map(ToString::to_string));
        if let Some(name) = { names }.find(|name| DISGUISES.contains(&&**name)) {
            return Err(format!("requests with `{name}`"));
        }
        let found = self
            .route(host, port, &head.method, path)
            .filter(|_| !wanders(path));
        let content = found.ok_or_else(|| quoted(&format!("{} {host}{path}", head.method)))?;
        let kinds: Vec<_> = head
            .headers
            .get_all(CONTENT_TYPE)
            .iter()
            .map(|kind| kind.to_str().unwrap_or(""))
            .collect();
        let is_json =
            matches!(kinds[..], [kind] if kind.split(';').next() == Some("application/json"));
        match content {
            Content::Any => Ok(content),
            // A server might take these in the place of the body that has been checked.
            _ if head.headers.contains_key(CONTENT_ENCODING) || head.uri.query().is_some() => {
                Err("a write that is compressed or has a query".into())
            }
            Content::PullRequest | Content::Query if !is_json => {
                Err("a write that is not `application/json`".into())
            }
            _ => Ok(content),
        }
    }

    fn route(&self, host: &Host, port: u16, method: &Method, path: &str) -> Option<Content> {
        let (reads, posts, name) = (
            matches!(*method, Method::GET | Method::HEAD),
            method == Method::POST,
            &self.repository,
        );
        if self
            .graphql
            .as_ref()
            .is_some_and(|(place, _)| place.rest(host, port, path) == Some(""))
        {
            return posts.then_some(Content::Query);
        }
        if let Some(rest) = self
            .api
            .rest(host, port, path)
            .and_then(|rest| below(rest, &format!("/repos/{name}")))
        {
            let rest = rest.strip_prefix('/').unwrap_or(rest);
            // In a comparison a colon names another fork.
            let is_foreign = rest.starts_with("compare/")
                && (rest.contains(':') || rest.to_lowercase().contains("%3a"));
            return match rest {
                "pulls" if posts => Some(Content::PullRequest),
                _ => (reads && !is_foreign && READABLE.iter().any(|pattern| fits(pattern, rest)))
                    .then_some(Content::Any),
            };
        }
        match below(self.git.rest(host, port, path)?, &format!("/{name}.git"))? {
            "/info/refs" if reads => Some(Content::Any),
            "/git-upload-pack" if posts => Some(Content::Any),
            "/git-receive-pack" if posts => Some(Content::Push),
            _ => None,
        }
    }

    /// The error completes "not for …".
    pub(crate) fn check_json(&self, content: Content, body: &[u8]) -> Result<Checked, String> {
        let body: Map<_, _> =
            serde_json::from_slice(body).map_err(|_| "a body that is no JSON object")?;
        let sources = match &self.graphql {
            Some((_, id)) if content == Content::Query => {
                graphql::check(&self.repository, id, &body)?
            }
            _ => {
                only_keys(
                    &body,
                    &[
                        "title",
                        "body",
                        "head",
                        "base",
                        "draft",
                        "maintainer_can_modify",
                    ],
                )?;
                vec![source_branch(&self.repository, body.get("head"))?]
            }
        };
        Ok(Checked {
            body: Value::Object(body).to_string().into_bytes(),
            sources,
        })
    }
}

fn only_keys(object: &Map<String, Value>, known: &[&str]) -> Result<(), String> {
    object
        .keys()
        .find(|key| !known.contains(&key.as_str()))
        .map_or(Ok(()), |key| Err(format!("the field {}", quoted(key))))
}

/// Reads a pull request's branch, which may have the repository's owner before it.
fn source_branch(repository: &str, branch: Option<&Value>) -> Result<String, String> {
    let given = branch.and_then(Value::as_str).unwrap_or_default();
    let owner = repository.split('/').next().unwrap_or_default();
    let branch = given
        .split_once(':')
        .filter(|(named, _)| named.eq_ignore_ascii_case(owner))
        .map_or(given, |(_, rest)| rest);
    is_chat_branch(branch)
        .then(|| branch.to_owned())
        .ok_or_else(|| format!("a pull request from {}", quoted(given)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fence() -> Fence {
        let place = |host: &str, path: &str| Place {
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

    fn head(line: &str, header: (&str, &str)) -> Result<Content, String> {
        let (method, target) = line.split_once(' ').unwrap();
        let (host, path) = target.split_at(target.find('/').unwrap());
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .header(header.0, header.1);
        fence().check_head(
            &host.parse().unwrap(),
            443,
            &request.body(()).unwrap().into_parts().0,
        )
    }

    #[test]
    fn only_known_routes_of_the_one_repository_pass() {
        let json = ("content-type", "application/json; charset=utf-8");
        for (line, content) in [
            (
                "GET git.test/Ada/App.git/info/refs?service=git-receive-pack",
                Content::Any,
            ),
            ("POST git.test/ada/app.git/git-receive-pack", Content::Push),
            ("GET api.test/repos/ada/app/pulls/1/files", Content::Any),
            ("POST api.test/repos/ada/app/pulls", Content::PullRequest),
            ("POST api.test/graphql", Content::Query),
        ] {
            assert_eq!(head(line, json), Ok(content), "{line}");
        }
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
            assert!(head(line, json).is_err(), "{line}");
        }
        assert!(
            head(
                "GET api.test/repos/ada/app",
                ("X-HTTP-Method-Override", "DELETE")
            )
            .is_err()
        );
        assert!(
            head(
                "POST git.test/ada/app.git/git-receive-pack",
                ("content-encoding", "gzip")
            )
            .is_err()
        );
        assert!(
            head(
                "POST api.test/repos/ada/app/pulls",
                ("content-type", "application/x-www-form-urlencoded")
            )
            .is_err()
        );
    }

    #[test]
    fn a_query_cannot_leave_the_repository_or_change_it() {
        let passes = |query: &str, variables| {
            let query = query.replace("OURS", r#"repository(owner: "ada", name: "app")"#);
            fence()
                .check_json(
                    Content::Query,
                    json!({"query": query, "variables": variables})
                        .to_string()
                        .as_bytes(),
                )
                .is_ok()
        };
        assert!(passes(
            "{ OURS { pullRequest(number: 1) { ...F } } } fragment F on PullRequest { title author { login } }",
            json!({})
        ));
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
            assert!(!passes(query, json!({})), "{query}");
        }
        let open = |id: &str, head: &str| {
            let input = json!({"i": {"repositoryId": id, "headRefName": head}});
            passes(
                "mutation($i: X) { createPullRequest(input: $i) { pullRequest { url } } }",
                input,
            )
        };
        assert_eq!(
            [
                open("R_1", "ada:dormouse/a"),
                open("R_2", "dormouse/a"),
                open("R_1", "bob:dormouse/a")
            ],
            [true, false, false]
        );
    }

    #[test]
    fn every_branch_that_a_request_opens_a_pull_request_from_is_reported() {
        let sources = |content, body: Value| {
            fence()
                .check_json(content, body.to_string().as_bytes())
                .unwrap()
                .sources
        };
        assert_eq!(
            sources(Content::PullRequest, json!({"head": "ada:dormouse/a"})),
            ["dormouse/a"]
        );

        let query = "mutation($a: X, $b: X) {
            a: createPullRequest(input: $a) { clientMutationId }
            b: createPullRequest(input: $b) { clientMutationId }
        }";
        let input = |head: &str| json!({"repositoryId": "R_1", "headRefName": head});
        let body = json!({"query": query, "variables": {"a": input("dormouse/a"), "b": input("dormouse/b")}});
        assert_eq!(sources(Content::Query, body), ["dormouse/a", "dormouse/b"]);
    }
}

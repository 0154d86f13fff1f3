//! What people and checks say of a pull request.

use dormouse_base::text::prefix;
use serde_json::Value;

use crate::Error;
use crate::account::Kind;
use crate::client::Client;
use crate::pulls::Pull;
use crate::text::{printable_prefix, string, url_encode};

const MAX_COMMENT: usize = 8000;

/// A comment or a failed check.
#[derive(Debug)]
pub struct Feedback {
    /// An id that is the same each time that the feedback is fetched.
    pub id: String,
    pub is_check: bool,
    pub text: String,
}

impl Client {
    /// The comments of people who have a say in the repository, and the failed checks of the pull
    /// request's newest commit.
    pub async fn feedback(&self, repository: &str, pull: &Pull) -> Result<Vec<Feedback>, Error> {
        let mut feedback = self.comments(repository, pull).await?;
        feedback.extend(
            self.failed_checks(repository, &url_encode(&pull.head))
                .await?,
        );
        Ok(feedback)
    }

    async fn comments(&self, repository: &str, pull: &Pull) -> Result<Vec<Feedback>, Error> {
        let issue_path = format!("/repos/{repository}/issues/{}", pull.number);
        let pull_path = format!("/repos/{repository}/pulls/{}", pull.number);

        let general: Vec<Value> =
            empty_if_forbidden(self.list(&format!("{issue_path}/comments")).await)?;
        let mut reviews: Vec<Value> = self.list(&format!("{pull_path}/reviews")).await?;
        reviews.retain(|review| review["state"] != "PENDING");
        let on_lines = self.line_comments(&pull_path, &reviews).await?;
        reviews.retain(|review| review["state"] != "APPROVED");

        let mut feedback = Vec::new();
        for (kind, comments) in [
            ("review", reviews),
            ("line", on_lines),
            ("comment", general),
        ] {
            for comment in &comments {
                if self.is_worth_passing_on(comment, pull) {
                    feedback.push(describe_comment(kind, comment));
                }
            }
        }
        Ok(feedback)
    }

    /// The comments on lines of the diff. Gitea lists them only review by review.
    async fn line_comments(&self, pull_path: &str, reviews: &[Value]) -> Result<Vec<Value>, Error> {
        if self.account.kind == Kind::GitHub {
            return self.list(&format!("{pull_path}/comments")).await;
        }
        let mut comments = Vec::new();
        for review in reviews {
            if review["comments_count"].as_u64().unwrap_or_default() == 0 {
                continue;
            }
            let id = review["id"].as_u64().unwrap_or_default();
            let path = format!("{pull_path}/reviews/{id}/comments");
            comments.extend(self.get::<Vec<Value>>(&path).await?);
        }
        Ok(comments)
    }

    /// A comment becomes a prompt, and on a public repository anyone can write one.
    fn is_worth_passing_on(&self, comment: &Value, pull: &Pull) -> bool {
        let association = string(&comment["author_association"]);
        let is_member = matches!(association, "OWNER" | "MEMBER" | "COLLABORATOR");
        let is_own = comment["user"]["login"] == self.account.login.as_str();
        let is_trusted = pull.is_private || is_member || is_own;

        let is_bot = comment["user"]["type"] == "Bot";
        let is_empty = string(&comment["body"]).trim().is_empty();
        is_trusted && !is_bot && !is_empty
    }

    async fn failed_checks(&self, repository: &str, commit: &str) -> Result<Vec<Feedback>, Error> {
        let path = format!("/repos/{repository}/commits/{commit}/status");
        let statuses = self.field_if_allowed(&path, "statuses").await?;
        let runs = match self.account.kind {
            Kind::GitHub => self.check_runs(repository, commit).await?,
            Kind::Gitea => Value::Null,
        };
        let checks = items(&statuses).iter().chain(items(&runs));
        Ok(checks
            .filter_map(|check| describe_failed_check(commit, check))
            .collect())
    }

    async fn check_runs(&self, repository: &str, commit: &str) -> Result<Value, Error> {
        let path = format!("/repos/{repository}/commits/{commit}/check-runs?per_page=100");
        let runs = self.field_if_allowed(&path, "check_runs").await?;
        if !runs.is_null() {
            return Ok(runs);
        }
        // A fine-grained token may see no checks, but it can be allowed to see the runs of Actions.
        let path = format!("/repos/{repository}/actions/runs?head_sha={commit}");
        self.field_if_allowed(&path, "workflow_runs").await
    }

    /// One `field` of the object at `path`, or `null` if the token may not read that.
    async fn field_if_allowed(&self, path: &str, field: &str) -> Result<Value, Error> {
        let mut object: Value = empty_if_forbidden(self.get(path).await)?;
        Ok(object.get_mut(field).map(Value::take).unwrap_or_default())
    }
}

fn empty_if_forbidden<T: Default>(fetched: Result<T, Error>) -> Result<T, Error> {
    match fetched {
        Err(Error::Refused {
            status: 403 | 404, ..
        }) => Ok(T::default()),
        other => other,
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// The first of these `fields` that has any text. Each forge and API has its own name for a thing.
fn first_text<'a>(object: &'a Value, fields: &[&str]) -> Option<&'a str> {
    fields
        .iter()
        .map(|&field| string(&object[field]))
        .find(|text| !text.is_empty())
}

fn describe_comment(kind: &str, comment: &Value) -> Feedback {
    let id = comment["id"].as_u64().unwrap_or_default();
    let author = printable_prefix(string(&comment["user"]["login"]), 100);
    let body = prefix(string(&comment["body"]).trim(), MAX_COMMENT);
    Feedback {
        id: format!("{kind} {id}"),
        is_check: false,
        text: format!("{author} wrote{}:\n{body}", location_of(comment)),
    }
}

/// Where in the diff a comment is, as ` on PATH:LINE`, or else nothing.
fn location_of(comment: &Value) -> String {
    let path = printable_prefix(string(&comment["path"]), 300);
    if path.is_empty() {
        return String::new();
    }
    for field in ["line", "position", "original_position"] {
        if let Some(line @ 1..) = comment[field].as_u64() {
            return format!(" on {path}:{line}");
        }
    }
    format!(" on {path}")
}

/// Returns `None` unless the check has failed.
fn describe_failed_check(commit: &str, check: &Value) -> Option<Feedback> {
    let result = first_text(check, &["conclusion", "state", "status"])?;
    if !matches!(result, "failure" | "error" | "timed_out") {
        return None;
    }
    let name = printable_prefix(
        first_text(check, &["context", "name", "display_title"])?,
        200,
    );
    let details = [
        check["description"].as_str(),
        check["output"]["title"].as_str(),
        first_text(check, &["target_url", "html_url", "url"]),
    ];
    let details: Vec<&str> = details.into_iter().flatten().collect();
    let details = printable_prefix(&details.join(" "), 1000);
    Some(Feedback {
        id: format!("check {commit} {name}"),
        is_check: true,
        text: format!("The check “{name}” ended in {result}. {details}"),
    })
}

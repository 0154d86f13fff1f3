//! Pull requests, and what people and checks say of them.

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::encode;
use crate::{Client, Error, Kind, shown};

const MAX_COMMENT: usize = 8000;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub number: u64,
    pub url: String,
    pub state: PullState,
    /// Its newest commit.
    pub head: String,
    /// Whether only those whom the repository has let in can comment.
    pub is_private: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PullState {
    Open,
    Closed,
    Merged,
}

pub struct NewPull<'a> {
    pub branch: &'a str,
    pub base: &'a str,
    pub title: &'a str,
    pub body: &'a str,
}

/// A comment or a failed check.
#[derive(Debug)]
pub struct Feedback {
    /// The same each time that it is asked for.
    pub id: String,
    pub is_check: bool,
    pub text: String,
}

fn text<'a>(object: &'a Value, name: &str) -> &'a str {
    object[name].as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Client {
    fn read_pull(&self, repository: &str, pull: &Value) -> Pull {
        let number = pull["number"].as_u64().unwrap_or_default();
        let state = match text(pull, "state") {
            "open" => PullState::Open,
            _ if pull["merged_at"].is_string() => PullState::Merged,
            _ => PullState::Closed,
        };
        // The app makes a link of it, so it is not the forge's to choose.
        let page = if self.account.kind == Kind::GitHub {
            "pull"
        } else {
            "pulls"
        };
        let url = format!("{}/{repository}/{page}/{number}", self.account.url());
        let (head, is_private) = (
            shown(text(&pull["head"], "sha"), 64),
            pull["base"]["repo"]["private"] == true,
        );
        Pull {
            number,
            url,
            state,
            head,
            is_private,
        }
    }

    pub async fn pull(&self, repository: &str, number: u64) -> Result<Pull, Error> {
        Ok(self.read_pull(
            repository,
            &self
                .get(&format!("/repos/{repository}/pulls/{number}"))
                .await?,
        ))
    }

    /// The open one from this branch of the repository itself.
    pub async fn find_pull(&self, repository: &str, branch: &str) -> Result<Option<Pull>, Error> {
        let owner = repository.split('/').next().unwrap_or_default();
        let open: Vec<Value> = self
            .list(&format!(
                "/repos/{repository}/pulls?state=open&head={owner}:{}&",
                encode(branch)
            ))
            .await?;
        let is_it = |pull: &&Value| {
            pull["head"]["ref"] == branch && pull["head"]["repo"]["full_name"] == repository
        };
        Ok(open
            .iter()
            .find(is_it)
            .map(|pull| self.read_pull(repository, pull)))
    }

    /// Returns the one that is open already, if there is one.
    pub async fn open_pull(&self, repository: &str, new: NewPull<'_>) -> Result<Pull, Error> {
        if let Some(pull) = self.find_pull(repository, new.branch).await? {
            return Ok(pull);
        }
        let body =
            json!({"head": new.branch, "base": new.base, "title": new.title, "body": new.body});
        match self
            .call(
                Method::POST,
                &format!("/repos/{repository}/pulls"),
                Some(body),
            )
            .await
        {
            Err(Error::Refused {
                forge,
                status: status @ (403 | 404),
                why,
            }) => Err(Error::Refused {
                forge,
                status,
                why: format!("{why}; the token must be allowed to write pull requests"),
            }),
            made => Ok(self.read_pull(repository, &made?)),
        }
    }

    /// Failed checks of its newest commit, and comments by people who have a say in the repository.
    pub async fn feedback(&self, repository: &str, pull: &Pull) -> Result<Vec<Feedback>, Error> {
        let mut all = self.comments(repository, pull).await?;
        all.extend(self.failed_checks(repository, &encode(&pull.head)).await?);
        Ok(all)
    }

    async fn comments(&self, repository: &str, pull: &Pull) -> Result<Vec<Feedback>, Error> {
        let path = format!("/repos/{repository}/pulls/{}", pull.number);
        let general = or_nothing(
            self.list(&format!(
                "/repos/{repository}/issues/{}/comments?",
                pull.number
            ))
            .await,
        )?;
        let mut reviews: Vec<Value> = self.list(&format!("{path}/reviews?")).await?;
        reviews.retain(|review| review["state"] != "PENDING");
        let mut on_lines: Vec<Value> = Vec::new();
        match self.account.kind {
            Kind::GitHub => on_lines = self.list(&format!("{path}/comments?")).await?,
            Kind::Gitea => {
                for review in reviews
                    .iter()
                    .filter(|review| review["comments_count"].as_u64() > Some(0))
                {
                    let id = review["id"].as_u64().unwrap_or_default();
                    on_lines.extend(
                        self.get::<Vec<Value>>(&format!("{path}/reviews/{id}/comments"))
                            .await?,
                    );
                }
            }
        }
        reviews.retain(|review| review["state"] != "APPROVED");

        // A comment becomes a prompt, and on a public repository anyone can write one.
        let counts = |comment: &&Value| {
            let is_member = matches!(
                text(comment, "author_association"),
                "OWNER" | "MEMBER" | "COLLABORATOR"
            );
            let is_trusted =
                pull.is_private || is_member || comment["user"]["login"] == *self.account.login;
            is_trusted
                && comment["user"]["type"] != "Bot"
                && !text(comment, "body").trim().is_empty()
        };
        let describe = |kind: &str, comment: &Value| {
            let line = ["line", "position", "original_position"]
                .iter()
                .find_map(|name| comment[name].as_u64().filter(|&line| line > 0));
            let place = match (shown(text(comment, "path"), 300), line) {
                (path, _) if path.is_empty() => String::new(),
                (path, Some(line)) => format!(" on {path}:{line}"),
                (path, None) => format!(" on {path}"),
            };
            let (who, body) = (
                shown(text(&comment["user"], "login"), 100),
                text(comment, "body").trim(),
            );
            let text = format!(
                "{who} wrote{place}:\n{}",
                &body[..body.floor_char_boundary(MAX_COMMENT)]
            );
            Feedback {
                id: format!("{kind} {}", comment["id"].as_u64().unwrap_or_default()),
                is_check: false,
                text,
            }
        };
        let kinds = [
            ("review", &reviews),
            ("line", &on_lines),
            ("comment", &general),
        ];
        Ok(kinds
            .into_iter()
            .flat_map(|(kind, all)| {
                all.iter()
                    .filter(counts)
                    .map(move |one| describe(kind, one))
            })
            .collect())
    }

    async fn failed_checks(&self, repository: &str, commit: &str) -> Result<Vec<Feedback>, Error> {
        let path = format!("/repos/{repository}/commits/{commit}");
        let statuses: Value = or_nothing(self.get(&format!("{path}/status")).await)?;
        let mut runs = Value::Null;
        if self.account.kind == Kind::GitHub {
            runs = or_nothing::<Value>(self.get(&format!("{path}/check-runs?per_page=100")).await)?
                ["check_runs"]
                .take();
            // A fine-grained token may see no checks, but it can be let see the runs of Actions.
            if runs.is_null() {
                let all = self
                    .get(&format!(
                        "/repos/{repository}/actions/runs?head_sha={commit}"
                    ))
                    .await;
                runs = or_nothing::<Value>(all)?["workflow_runs"].take();
            }
        }
        let describe = |check: &Value| {
            let first = |names: [&str; 3]| {
                names
                    .map(|name| text(check, name))
                    .into_iter()
                    .find(|text| !text.is_empty())
            };
            let result = first(["conclusion", "state", "status"])
                .filter(|result| matches!(*result, "failure" | "error" | "timed_out"))?;
            let name = shown(first(["context", "name", "display_title"])?, 200);
            let about = [
                check["description"].as_str(),
                check["output"]["title"].as_str(),
                first(["target_url", "html_url", "url"]),
            ];
            let about = shown(
                &about.into_iter().flatten().collect::<Vec<_>>().join(" "),
                1000,
            );
            Some(Feedback {
                id: format!("check {commit} {name}"),
                is_check: true,
                text: format!("The check “{name}” ended in {result}. {about}"),
            })
        };
        Ok(items(&statuses["statuses"])
            .chain(items(&runs))
            .filter_map(describe)
            .collect())
    }
}

/// For what a token may not be allowed to read.
fn or_nothing<T: Default>(got: Result<T, Error>) -> Result<T, Error> {
    got.or_else(|error| {
        if matches!(
            error,
            Error::Refused {
                status: 403 | 404,
                ..
            }
        ) {
            Ok(T::default())
        } else {
            Err(error)
        }
    })
}

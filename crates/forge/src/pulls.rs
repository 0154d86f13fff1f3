//! Finds and opens pull requests.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Error;
use crate::account::Kind;
use crate::client::Client;
use crate::text::{printable_prefix, string, url_encode};

/// A pull request. This is a stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub number: u64,
    pub url: String,
    pub state: PullState,
    /// The pull request's newest commit.
    pub head: String,
    /// Whether the repository is private, so that only those with access to it can comment.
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

impl Client {
    pub async fn pull(&self, repository: &str, number: u64) -> Result<Pull, Error> {
        let pull: Value = self
            .get(&format!("/repos/{repository}/pulls/{number}"))
            .await?;
        Ok(self.read_pull(repository, &pull))
    }

    /// Finds the open pull request from `branch` of the repository itself, and not of a fork.
    pub async fn find_pull(&self, repository: &str, branch: &str) -> Result<Option<Pull>, Error> {
        let owner = repository.split('/').next().unwrap_or_default();
        let head = format!("{owner}:{}", url_encode(branch));
        let path = format!("/repos/{repository}/pulls?state=open&head={head}");
        let open: Vec<Value> = self.list(&path).await?;

        let found = open.iter().find(|pull| {
            pull["head"]["ref"] == branch && pull["head"]["repo"]["full_name"] == repository
        });
        Ok(found.map(|pull| self.read_pull(repository, pull)))
    }

    /// Opens a pull request, or returns the one that is already open from that branch.
    pub async fn open_pull(&self, repository: &str, new: NewPull<'_>) -> Result<Pull, Error> {
        if let Some(pull) = self.find_pull(repository, new.branch).await? {
            return Ok(pull);
        }
        let path = format!("/repos/{repository}/pulls");
        let body =
            json!({"head": new.branch, "base": new.base, "title": new.title, "body": new.body});
        match self.post::<Value>(&path, &body).await {
            Ok(pull) => Ok(self.read_pull(repository, &pull)),
            Err(Error::Refused {
                forge,
                status: status @ (403 | 404),
                reason,
            }) => {
                let reason = format!("{reason}; the token must be allowed to write pull requests");
                Err(Error::Refused {
                    forge,
                    status,
                    reason,
                })
            }
            Err(error) => Err(error),
        }
    }

    fn read_pull(&self, repository: &str, pull: &Value) -> Pull {
        let number = pull["number"].as_u64().unwrap_or_default();
        let state = if pull["state"] == "open" {
            PullState::Open
        } else if pull["merged_at"].is_string() {
            PullState::Merged
        } else {
            PullState::Closed
        };
        // The app makes a link of the URL, so it is not taken from the forge's reply.
        let page = match self.account.kind {
            Kind::GitHub => "pull",
            Kind::Gitea => "pulls",
        };
        Pull {
            number,
            url: format!("{}/{repository}/{page}/{number}", self.account.url()),
            state,
            head: printable_prefix(string(&pull["head"]["sha"]), 64),
            is_private: pull["base"]["repo"]["private"] == true,
        }
    }
}

//! Repositories and their branches.

use dormouse_gateway::Fence;
use serde::Deserialize;
use serde_json::Value;

use crate::client::encode;
use crate::{Client, Error, shown};

#[derive(Debug, Clone, Deserialize)]
pub struct Repository {
    /// `owner/name`, as the forge spells it.
    pub full_name: String,
    #[serde(default)]
    pub default_branch: String,
    #[serde(default)]
    pub private: bool,
    node_id: Option<String>,
}

#[derive(Deserialize)]
struct Branch {
    name: String,
}

/// GitHub calls a commit's hash `sha`, and Gitea calls it `id`.
fn newest_commit(branch: &Value) -> Option<String> {
    let commit = &branch["commit"];
    commit["sha"]
        .as_str()
        .or(commit["id"].as_str())
        .map(|id| shown(id, 64))
}

/// It stands in paths, rules and folders' names.
fn check_name(name: &str) -> Result<(), Error> {
    let is_part = |part: &str| {
        (1..=100).contains(&part.len())
            && !matches!(part, "." | "..")
            && part
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let invalid = || {
        Error::Invalid(format!(
            "`{}` is not a repository's name; write it as `owner/name`",
            shown(name, 80)
        ))
    };
    name.split_once('/')
        .filter(|(owner, name)| is_part(owner) && is_part(name))
        .map(drop)
        .ok_or_else(invalid)
}

impl Client {
    /// Up to 300 that the token can see.
    pub async fn repositories(&self) -> Result<Vec<Repository>, Error> {
        self.list("/user/repos?sort=pushed&").await
    }

    /// `name` may be its URL too.
    pub async fn repository(&self, name: &str) -> Result<Repository, Error> {
        let name = name.trim();
        let name = name
            .strip_prefix(&self.account.url())
            .unwrap_or(name)
            .trim_matches('/');
        let name = name.strip_suffix(".git").unwrap_or(name);
        check_name(name)?;
        match self.get::<Repository>(&format!("/repos/{name}")).await {
            Err(Error::Refused { status: 404, .. }) => Err(Error::Missing(format!(
                "{} has no repository `{name}` that this token can see; check the name, and the token's access to it",
                self.name
            ))),
            Err(Error::Refused {
                status: 301 | 307, ..
            }) => Err(Error::Missing(format!(
                "`{name}` has been renamed or moved; use its new name"
            ))),
            found => found.and_then(|found| check_name(&found.full_name).map(|()| found)),
        }
    }

    /// Up to 300.
    pub async fn branches(&self, repository: &str) -> Result<Vec<String>, Error> {
        let all: Vec<Branch> = self.list(&format!("/repos/{repository}/branches?")).await?;
        Ok(all.into_iter().map(|branch| branch.name).collect())
    }

    /// Fails unless the repository has the branch. Returns its newest commit, if the forge names that.
    pub async fn check_branch(
        &self,
        repository: &str,
        branch: &str,
    ) -> Result<Option<String>, Error> {
        let could_be = (1..=255).contains(&branch.len())
            && !branch.contains("..")
            && !branch.starts_with(['-', '/', '.']);
        if could_be {
            match self
                .get::<Value>(&format!("/repos/{repository}/branches/{}", encode(branch)))
                .await
            {
                Err(Error::Refused {
                    status: 301 | 404, ..
                }) => {}
                found => return found.map(|branch| newest_commit(&branch)),
            }
        }
        let next = match &self.branches(repository).await?[..] {
            [] => "it has none yet, so push a first commit".into(),
            all => format!(
                "choose one that it has, such as `{}`",
                shown(&all[..all.len().min(5)].join("`, `"), 300)
            ),
        };
        Err(Error::Missing(format!(
            "{repository} has no branch `{}`; {next}",
            shown(branch, 80)
        )))
    }

    /// What keeps the token to this repository.
    pub fn fence(&self, repository: &Repository) -> Fence {
        Fence {
            repository: repository.full_name.clone(),
            git: self.account.web.clone(),
            api: self.account.api(),
            graphql: self.account.graphql().zip(repository.node_id.clone()),
        }
    }
}

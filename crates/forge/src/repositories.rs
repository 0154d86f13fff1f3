//! Repositories and their branches.

use dormouse_gateway::Fence;
use serde::Deserialize;
use serde_json::Value;

use crate::Error;
use crate::client::Client;
use crate::text::{printable_prefix, url_encode};

/// How many branches are offered in place of one that does not exist.
const SUGGESTED_BRANCHES: usize = 5;

#[derive(Debug, Clone, Deserialize)]
pub struct Repository {
    /// The repository's `owner/name`, as the forge spells it.
    pub full_name: String,
    #[serde(default)]
    pub default_branch: String,
    #[serde(default)]
    pub private: bool,
    /// The repository's id in GitHub's GraphQL API.
    node_id: Option<String>,
}

#[derive(Deserialize)]
struct Branch {
    name: String,
}

/// GitHub calls a commit's hash `sha`, and Gitea calls it `id`.
fn newest_commit(branch: &Value) -> Option<String> {
    let commit = &branch["commit"];
    let hash = commit["sha"].as_str().or(commit["id"].as_str())?;
    Some(printable_prefix(hash, 64))
}

/// A repository's name goes into paths, rules and the names of folders, so it must be plain.
fn check_name(full_name: &str) -> Result<(), Error> {
    match full_name.split_once('/') {
        Some((owner, name)) if is_plain_name(owner) && is_plain_name(name) => Ok(()),
        _ => Err(Error::Invalid(format!(
            "`{}` is not a repository's name; write it as `owner/name`",
            printable_prefix(full_name, 80)
        ))),
    }
}

fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=100).contains(&name.len()) && !matches!(name, "." | "..") && name.bytes().all(is_plain)
}

fn could_be_branch(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.contains("..") && !name.starts_with(['-', '/', '.'])
}

impl Client {
    /// Up to 300 of the repositories that the token can see.
    pub async fn repositories(&self) -> Result<Vec<Repository>, Error> {
        self.list("/user/repos?sort=pushed").await
    }

    /// Finds a repository by its `owner/name` or by its URL.
    pub async fn repository(&self, name: &str) -> Result<Repository, Error> {
        let name = name.trim();
        let name = name.strip_prefix(&self.account.url()).unwrap_or(name);
        let name = name.trim_matches('/');
        let name = name.strip_suffix(".git").unwrap_or(name);
        check_name(name)?;

        match self.get::<Repository>(&format!("/repos/{name}")).await {
            Ok(repository) => {
                check_name(&repository.full_name)?;
                Ok(repository)
            }
            Err(Error::Refused { status: 404, .. }) => Err(Error::Missing(format!(
                "{} has no repository `{name}` that this token can see; \
                 check the name, and the token's access to it",
                self.name
            ))),
            Err(Error::Refused {
                status: 301 | 307, ..
            }) => Err(Error::Missing(format!(
                "`{name}` has been renamed or moved; use its new name"
            ))),
            Err(error) => Err(error),
        }
    }

    /// The names of up to 300 of the repository's branches.
    pub async fn branches(&self, repository: &str) -> Result<Vec<String>, Error> {
        let branches: Vec<Branch> = self.list(&format!("/repos/{repository}/branches")).await?;
        Ok(branches.into_iter().map(|branch| branch.name).collect())
    }

    /// Fails unless the repository has `branch`. Returns its newest commit, if the forge names it.
    pub async fn check_branch(
        &self,
        repository: &str,
        branch: &str,
    ) -> Result<Option<String>, Error> {
        if could_be_branch(branch) {
            let path = format!("/repos/{repository}/branches/{}", url_encode(branch));
            match self.get::<Value>(&path).await {
                Ok(found) => return Ok(newest_commit(&found)),
                Err(Error::Refused {
                    status: 301 | 404, ..
                }) => {}
                Err(error) => return Err(error),
            }
        }

        let mut others = self.branches(repository).await?;
        others.truncate(SUGGESTED_BRANCHES);
        let advice = if others.is_empty() {
            "it has none yet, so push a first commit".to_owned()
        } else {
            let others = printable_prefix(&others.join("`, `"), 300);
            format!("choose one that it has, such as `{others}`")
        };
        let branch = printable_prefix(branch, 80);
        Err(Error::Missing(format!(
            "{repository} has no branch `{branch}`; {advice}"
        )))
    }

    /// The fence that keeps the account's token to `repository`.
    pub fn fence(&self, repository: &Repository) -> Fence {
        Fence {
            repository: repository.full_name.clone(),
            git: self.account.web.clone(),
            api: self.account.api(),
            graphql: self.account.graphql().zip(repository.node_id.clone()),
        }
    }
}

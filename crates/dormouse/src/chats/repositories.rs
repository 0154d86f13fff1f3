//! `repo`: lists repositories, and shows and sets their set-up scripts.

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Subcommand;
use dormouse_api::repository::{Repository, RepositoryDetail, Setup};
use serde::Serialize;

use super::forges::{self, forge_path};
use crate::client::{Client, encode};
use crate::input;
use crate::output::{self, Format, line, note};

/// The most that is read of a script. It is well over what the server takes, so that the refusal
/// is the server's.
const MAX_SCRIPT_BYTES: u64 = 256 * 1024;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the repositories that the connected accounts can see.
    Ls(Format),
    /// Print or set a repository's set-up script.
    ///
    /// The script runs once, in the repository's first clone. Later chats start from the result.
    Setup {
        /// The repository's URL, or `owner/name` if only one forge is connected.
        repo: String,
        /// The new script, or `-` for stdin. An empty file removes the script. Without a file, the
        /// current script is printed.
        file: Option<PathBuf>,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ls(format) => list(client, format).await,
        Command::Setup { repo, file } => {
            let route = repository_route(client, &repo).await?;
            match file {
                Some(file) => set_script(client, &route, &file).await,
                None => print_script(client, &route).await,
            }
        }
    }
}

/// A repository as `repo ls --json` prints it.
#[derive(Serialize)]
struct Row {
    forge: String,
    #[serde(flatten)]
    repository: Repository,
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for forge in forges::fetch_all(client).await? {
        let path = format!("{}/repositories", forge_path(&forge.name));
        let repositories: Vec<Repository> = client.get(&path).await?;
        for repository in repositories {
            rows.push(Row {
                forge: forge.name.clone(),
                repository,
            });
        }
    }

    let headings = ["FORGE", "NAME", "BRANCH", "ACCESS"];
    output::list(format, &rows, headings, |row| {
        let is_private = row.repository.private;
        let access = if is_private { "private" } else { "public" };
        [
            row.forge.clone(),
            row.repository.name.clone(),
            row.repository.default_branch.clone(),
            access.into(),
        ]
    });
    Ok(())
}

/// The API's path for the repository that the user has named.
async fn repository_route(client: &Client, typed: &str) -> anyhow::Result<String> {
    let repository = forges::find_repository(client, typed, None).await?;
    let (owner, name) = repository
        .name
        .split_once('/')
        .with_context(|| format!("`{typed}` names no repository"))?;
    Ok(format!(
        "{}/repositories/{}/{}",
        forge_path(&repository.forge),
        encode(owner),
        encode(name)
    ))
}

async fn print_script(client: &Client, route: &str) -> anyhow::Result<()> {
    let detail: RepositoryDetail = client.get(route).await?;
    if detail.setup.is_empty() {
        note("it has no set-up script");
    } else {
        line(detail.setup);
    }
    Ok(())
}

async fn set_script(client: &Client, route: &str, file: &Path) -> anyhow::Result<()> {
    let bytes = input::read_up_to(input::open(file)?, MAX_SCRIPT_BYTES)?;
    let script = input::decode_file(file, &bytes)?;
    let path = format!("{route}/setup");
    client.put(&path, &Setup { script }).await?;
    Ok(())
}

//! Forges, repositories, and a chat's changes to one.

use std::io::{IsTerminal, Read};

use anyhow::{Context, bail, ensure};
use dormouse_api::chat::Chat;
use dormouse_api::repository::{
    Diff, Forge, NewCheckout, NewForge, NewPull, Pull, Repository, RepositoryDetail, Setup,
};
use reqwest::Method;
use serde::Serialize;

use crate::arguments::{ForgeCommand, Format, RepoCommand};
use crate::client::{Client, encode};
use crate::manage::read_secret;
use crate::output::{self, line, note};

const FORGES: &str = "/api/v1/forges";
/// Well over what the server takes, so that the refusal is the server's.
const MAX_SCRIPT_FILE: u64 = 256 * 1024;

pub async fn forge(client: &Client, command: ForgeCommand) -> anyhow::Result<()> {
    match command {
        ForgeCommand::Connect {
            url,
            git_name,
            git_email,
        } => {
            let new = NewForge {
                token: read_secret("the token")?,
                url: Some(url),
                git_name,
                git_email,
            };
            let Forge {
                name,
                login,
                git_name,
                git_email,
                ..
            } = client.post(FORGES, &new).await?.json().await?;
            note(format_args!(
                "connected {login} at {name}; commits are by {git_name} <{git_email}>"
            ));
            note("next: dormouse chat AGENT --repo OWNER/NAME");
        }
        ForgeCommand::Ls(format) => {
            output::list(
                format,
                &client.get::<Vec<Forge>>(FORGES).await?,
                ["NAME", "KIND", "LOGIN", "COMMITS AS"],
                |forge| {
                    [
                        forge.name.clone(),
                        forge.kind.clone(),
                        forge.login.clone(),
                        format!("{} <{}>", forge.git_name, forge.git_email),
                    ]
                },
            );
        }
        ForgeCommand::Rm { name } => client.delete(&format!("{FORGES}/{}", encode(name))).await?,
    }
    Ok(())
}

/// `typed` is `owner/name`, with or without a forge before it, or any URL that git would take.
pub async fn find(
    client: &Client,
    typed: &str,
    branch: Option<String>,
) -> anyhow::Result<NewCheckout> {
    let forges: Vec<Forge> = client.get(FORGES).await?;
    let plain = match typed.trim().strip_prefix("git@") {
        Some(rest) => rest.replacen(':', "/", 1),
        None => typed
            .trim()
            .trim_start_matches("https://")
            .trim_start_matches("www.")
            .to_owned(),
    };
    let plain = plain.trim_end_matches('/').trim_end_matches(".git");
    let below = |forge: &Forge| {
        plain
            .strip_prefix(forge.url.trim_start_matches("https://"))?
            .strip_prefix('/')
    };
    let (forge, name) = match (
        forges.iter().find_map(|forge| Some((forge, below(forge)?))),
        &forges[..],
    ) {
        (Some(found), _) => found,
        (None, [only]) if plain.matches('/').count() == 1 => (only, plain),
        (None, []) => bail!("no forge is connected; run `dormouse forge connect`"),
        (None, [first, ..]) => {
            bail!(
                "`{typed}` does not say which repository; write it like `{}/owner/name`",
                first.url
            )
        }
    };
    Ok(NewCheckout {
        forge: forge.name.clone(),
        name: name.splitn(3, '/').take(2).collect::<Vec<_>>().join("/"),
        branch,
    })
}

#[derive(Serialize)]
struct Row {
    forge: String,
    #[serde(flatten)]
    repository: Repository,
}

pub async fn repo(client: &Client, command: RepoCommand) -> anyhow::Result<()> {
    match command {
        RepoCommand::Ls(format) => {
            let mut rows = Vec::new();
            for Forge { name, .. } in client.get::<Vec<Forge>>(FORGES).await? {
                let all: Vec<Repository> = client
                    .get(&format!("{FORGES}/{}/repositories", encode(&name)))
                    .await?;
                rows.extend(all.into_iter().map(|repository| Row {
                    forge: name.clone(),
                    repository,
                }));
            }
            output::list(
                format,
                &rows,
                ["FORGE", "NAME", "BRANCH", "ACCESS"],
                |Row { forge, repository }| {
                    let access = if repository.private {
                        "private"
                    } else {
                        "public"
                    };
                    [
                        forge.clone(),
                        repository.name.clone(),
                        repository.default_branch.clone(),
                        access.into(),
                    ]
                },
            );
        }
        RepoCommand::Setup { repo, file } => {
            let NewCheckout { forge, name, .. } = find(client, &repo, None).await?;
            let (owner, name) = name
                .split_once('/')
                .with_context(|| format!("`{repo}` names no repository"))?;
            let path = format!(
                "{FORGES}/{}/repositories/{}/{}",
                encode(forge),
                encode(owner),
                encode(name)
            );
            let Some(file) = file else {
                let script = client.get::<RepositoryDetail>(&path).await?.setup;
                if script.is_empty() {
                    note("it has no set-up script")
                } else {
                    line(script)
                }
                return Ok(());
            };
            let input: Box<dyn Read> = if file == *"-" {
                Box::new(std::io::stdin())
            } else {
                Box::new(fs_err::File::open(file)?)
            };
            let mut bytes = Vec::new();
            input.take(MAX_SCRIPT_FILE).read_to_end(&mut bytes)?;
            let setup = Setup {
                script: dormouse_api::units::text(&bytes),
            };
            client
                .send(
                    client
                        .request(Method::PUT, &format!("{path}/setup"))
                        .json(&setup),
                )
                .await?;
        }
    }
    Ok(())
}

pub async fn diff(client: &Client, chat: &str, format: Format) -> anyhow::Result<()> {
    let diff: Diff = client.get(&format!("{chat}/changes")).await?;
    if format.json {
        output::json(&diff);
        return Ok(());
    }
    for file in &diff.files {
        let text = format!(
            "{} {} (+{} -{})\n{}",
            file.kind, file.path, file.added, file.removed, file.patch
        );
        output::raw(
            if std::io::stdout().is_terminal() {
                output::plain(&text)
            } else {
                text
            }
            .as_bytes(),
        );
    }
    if diff.more || diff.files.iter().any(|file| file.cut) {
        note(
            "note: the diff is too long to be shown whole; `git diff` in the sandbox has all of it",
        );
    }
    Ok(())
}

pub async fn open_pull(
    client: &Client,
    chat: &str,
    title: Option<String>,
    body: String,
) -> anyhow::Result<()> {
    let title = title
        .or(client.get::<Chat>(chat).await?.title)
        .unwrap_or_default();
    ensure!(
        !title.is_empty(),
        "the chat has no title; give one with `--title`"
    );
    line(
        client
            .post(&format!("{chat}/pull"), &NewPull { title, body })
            .await?
            .json::<Pull>()
            .await?
            .url,
    );
    Ok(())
}

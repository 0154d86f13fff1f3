//! `harness`: installs, adds, lists and deletes the programs that drive a model.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand};
use dormouse_api::host::{HARNESS_FOLDER, Harness};
use dormouse_api::units;
use indicatif::HumanBytes;
use reqwest::Method;

use crate::client::{Client, encode, upload};
use crate::output::{self, Format, note};
use crate::templates::progress;

const HARNESSES: &str = "/api/v1/harnesses";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Install a well-known harness from its makers' package.
    Install {
        /// `claude-code`, `codex` or `opencode`.
        name: String,
    },
    /// Make a harness of any program that speaks ACP on stdin and stdout.
    Add(AddArgs),
    /// List harnesses.
    Ls(Format),
    /// Delete a harness.
    Rm {
        /// The harness's name.
        name: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Install { name } => install(client, &name).await,
        Command::Add(args) => add(client, args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { name } => client.delete(&harness_path(&name)).await,
    }
}

fn harness_path(name: &str) -> String {
    format!("{HARNESSES}/{}", encode(name))
}

async fn install(client: &Client, name: &str) -> anyhow::Result<()> {
    let path = format!("{}/install", harness_path(name));
    let response = client.post(&path, &()).await?;
    progress::watch(&format!("installing {name}"), response).await?;

    let harnesses: Vec<Harness> = client.get(HARNESSES).await?;
    if let Some(harness) = harnesses.iter().find(|harness| harness.name == name)
        && let (Some(secret), Some(host)) = (&harness.secret, &harness.host)
    {
        note(format_args!(
            "next: dormouse secret set {secret} --host {host}"
        ));
        note(format_args!(
            "      dormouse agent create NAME --harness {name}"
        ));
    }
    Ok(())
}

#[derive(Args)]
pub struct AddArgs {
    /// A name for the harness.
    name: String,
    /// The folder with the harness's files. Sandboxes see it at `/opt/harness`, and the words of
    /// `CMD` that name a file in it are changed to match.
    #[arg(long)]
    dir: PathBuf,
    /// How long each step of starting or resuming the harness may take [default: `30s`]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// Start the harness and open a session before a chat needs one, so that new chats answer
    /// sooner.
    #[arg(long)]
    start_ahead: bool,
    /// The command that starts the harness. Put `--` before it.
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

async fn add(client: &Client, args: AddArgs) -> anyhow::Result<()> {
    let folder = fs_err::canonicalize(&args.dir)?;
    ensure!(folder.is_dir(), "{} is not a folder", folder.display());

    let mut query = Vec::new();
    if let Some(timeout) = args.timeout {
        query.push(format!("timeout_seconds={}", timeout.as_secs()));
    }
    if args.start_ahead {
        query.push("start_ahead=true".into());
    }
    for word in command_in_sandbox(&folder, &args.command)? {
        query.push(format!("command={}", encode(word)));
    }

    let path = format!("{}?{}", harness_path(&args.name), query.join("&"));
    let request = client.request(Method::PUT, &path);
    let response = upload::send_archive(client, request, folder).await?;
    let harness: Harness = response.json().await?;
    note(format_args!(
        "added {}, which runs: {}",
        args.name,
        harness.command.join(" ")
    ));
    Ok(())
}

/// Changes each word of a command that names a file in `folder` to that file's path in a sandbox.
fn command_in_sandbox(folder: &Path, command: &[String]) -> anyhow::Result<Vec<String>> {
    let mut translated = Vec::new();
    for (index, word) in command.iter().enumerate() {
        let is_program = index == 0;
        let looks_like_path = word.contains('/');

        let mut candidates = vec![folder.join(word)];
        if is_program {
            candidates.push(folder.join("bin").join(word));
        }
        if looks_like_path {
            candidates.push(PathBuf::from(word));
        }
        // A bare word that happens to be a folder's name is more likely a subcommand.
        candidates.retain(|path| path.is_file() || (looks_like_path && path.exists()));

        match candidates.iter().find_map(|path| relative_to(folder, path)) {
            Some(relative) => {
                let relative = relative.to_str().context("the command must be UTF-8")?;
                translated.push(format!("{HARNESS_FOLDER}/{relative}"));
            }
            None if is_program && word.starts_with("./") => {
                bail!("there is no `{word}` in {}", folder.display())
            }
            None => translated.push(word.clone()),
        }
    }
    Ok(translated)
}

/// Where `path` is within `folder`, or `None` if it is outside. If `path` is itself a symbolic
/// link, the link's place counts and not its target's.
fn relative_to(folder: &Path, path: &Path) -> Option<PathBuf> {
    let parent = path.parent()?.canonicalize().ok()?;
    let resolved = parent.join(path.file_name()?);
    let relative = resolved.strip_prefix(folder).ok()?;
    Some(relative.to_owned())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let harnesses: Vec<Harness> = client.get(HARNESSES).await?;
    output::list(format, &harnesses, ["NAME", "SIZE", "FROM"], |harness| {
        let origin = match &harness.package {
            Some(package) => package.clone(),
            None => harness.command.join(" "),
        };
        let size = HumanBytes(harness.bytes).to_string();
        [harness.name.clone(), size, origin]
    });
    Ok(())
}

//! Templates, harnesses and the kernel, whose builds show their progress.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::host::{HARNESS_FOLDER, Harness, Kernel, Progress};
use dormouse_api::sandbox::Template;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use reqwest::{Method, Response, StatusCode};

use crate::arguments::{HarnessCommand, KernelCommand};
use crate::client::{Client, Lines, encode, refused_with};
use crate::copy::send_packed;
use crate::output::{self, note};

const STEPS: u16 = 1000;

/// A bar on a terminal; elsewhere, a line for each step.
async fn watch(what: &str, response: Response) -> anyhow::Result<()> {
    let style =
        ProgressStyle::with_template("{prefix} [{bar:30}] {percent:>3}% {elapsed:>3}  {wide_msg}")?
            .progress_chars("=> ");
    let bar = ProgressBar::new(STEPS.into())
        .with_style(style)
        .with_prefix(what.to_owned());
    bar.enable_steady_tick(Duration::from_millis(250));
    let mut lines = Lines::new(response);
    let outcome = loop {
        match lines
            .next()
            .await
            .ok()
            .flatten()
            .map(|line| serde_json::from_slice(&line))
            .transpose()?
        {
            Some(Progress::Working { fraction, step }) => {
                #[expect(clippy::cast_possible_truncation, reason = "it is at most STEPS")]
                bar.set_position((fraction * f32::from(STEPS)) as u64);
                if !std::io::stderr().is_terminal() && bar.message() != step {
                    note(format_args!("{what}: {:.0}% {step}", fraction * 100.0));
                }
                bar.set_message(step);
            }
            Some(Progress::Done) => break Ok(()),
            Some(Progress::Failed { message }) => break Err(message),
            None => break Err("the server stopped before it had finished".into()),
        }
    };
    bar.finish_and_clear();
    outcome
        .map(|()| {
            note(format_args!(
                "{what}: done in {} s",
                bar.elapsed().as_secs()
            ))
        })
        .map_err(anyhow::Error::msg)
}

pub async fn build_built_in(client: &Client, name: &str, fresh: bool) -> anyhow::Result<()> {
    let response = client
        .post(
            &format!("/api/v1/templates/{}/build?fresh={fresh}", encode(name)),
            &(),
        )
        .await?;
    watch(&format!("building template {name}"), response).await
}

/// The server builds a built-in template at its first use, silently. Asking first shows the progress, to the operator.
pub async fn ensure_template(client: &Client, name: Option<&str>) -> anyhow::Result<()> {
    let built = client.get::<Vec<Template>>("/v2/templates").await?;
    let is_built = |name: &&str| {
        built
            .iter()
            .any(|one| one.id == *name || one.aliases.iter().any(|alias| alias == name))
    };
    let Some(name) = name.filter(|name| !is_built(name)) else {
        return Ok(());
    };
    let is_no_matter = |error: &_| {
        [
            StatusCode::FORBIDDEN,
            StatusCode::NOT_FOUND,
            StatusCode::CONFLICT,
        ]
        .iter()
        .any(|&status| refused_with(error, status))
    };
    build_built_in(client, name, false).await.or_else(|error| {
        if is_no_matter(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

pub async fn kernel(client: &Client, command: KernelCommand) -> anyhow::Result<()> {
    const PATH: &str = "/api/v1/kernel";
    match command {
        KernelCommand::Build { fresh } => {
            watch(
                "building the kernel",
                client
                    .post(&format!("{PATH}/build?fresh={fresh}"), &())
                    .await?,
            )
            .await?;
            note("new sandboxes use it, and the others from their next cold boot");
        }
        KernelCommand::Show(format) => {
            let kernel: Kernel = client.get(PATH).await?;
            output::line(if format.json {
                serde_json::to_string(&kernel)?
            } else {
                kernel.kind
            });
        }
        KernelCommand::Rm => client.delete(PATH).await?,
    }
    Ok(())
}

pub async fn harness(client: &Client, command: HarnessCommand) -> anyhow::Result<()> {
    let path = |name: &str| format!("/api/v1/harnesses/{}", encode(name));
    let all = async || client.get::<Vec<Harness>>("/api/v1/harnesses").await;
    match command {
        HarnessCommand::Install { name } => {
            watch(
                &format!("installing {name}"),
                client
                    .post(&format!("{}/install", path(&name)), &())
                    .await?,
            )
            .await?;
            if let Some(Harness {
                secret: Some(secret),
                host: Some(host),
                ..
            }) = all().await?.iter().find(|harness| harness.name == name)
            {
                note(format_args!(
                    "next: dormouse secret set {secret} --host {host}\n      dormouse agent create NAME --harness {name}"
                ));
            }
        }
        HarnessCommand::Add {
            name,
            dir,
            timeout,
            start_ahead,
            command,
        } => {
            let dir = fs_err::canonicalize(dir)?;
            ensure!(dir.is_dir(), "{} is not a folder", dir.display());
            let mut query: Vec<_> = timeout
                .iter()
                .map(|timeout| format!("timeout_seconds={}", timeout.as_secs()))
                .collect();
            if start_ahead {
                query.push("start_ahead=true".into());
            }
            for (index, word) in command.into_iter().enumerate() {
                query.push(format!(
                    "command={}",
                    encode(as_seen_inside(&dir, word, index == 0)?)
                ));
            }
            let request =
                client.request(Method::PUT, &format!("{}?{}", path(&name), query.join("&")));
            let added: Harness = send_packed(client, request, dir).await?.json().await?;
            note(format_args!(
                "added {name}, which runs: {}",
                added.command.join(" ")
            ));
        }
        HarnessCommand::Ls(format) => {
            output::list(format, &all().await?, ["NAME", "SIZE", "FROM"], |harness| {
                [
                    harness.name.clone(),
                    HumanBytes(harness.bytes).to_string(),
                    harness
                        .package
                        .clone()
                        .unwrap_or_else(|| harness.command.join(" ")),
                ]
            })
        }
        HarnessCommand::Rm { name } => client.delete(&path(&name)).await?,
    }
    Ok(())
}

/// A word of a harness's command that names one of its files, as the sandbox will see that file.
fn as_seen_inside(dir: &Path, word: String, is_program: bool) -> anyhow::Result<String> {
    let within = |path: &Path| {
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        // A bare word that happens to be a folder's name is more likely a subcommand.
        let meant = path.is_file() || (path.exists() && word.contains('/'));
        Some(path.strip_prefix(dir).ok().filter(|_| meant)?.to_owned())
    };
    let in_bin = || within(&dir.join("bin").join(&word)).filter(|_| is_program);
    let from_here = || within(Path::new(&word)).filter(|_| word.contains('/'));
    match within(&dir.join(&word)).or_else(in_bin).or_else(from_here) {
        Some(relative) => Ok(format!(
            "{HARNESS_FOLDER}/{}",
            relative.to_str().context("the command must be UTF-8")?
        )),
        None if is_program && word.starts_with("./") => {
            bail!("there is no `{word}` in {}", dir.display())
        }
        None => Ok(word),
    }
}

//! `memory clone`: makes a local git clone of the memory.
//!
//! The key is not stored in the clone. Git asks this program for it, through `memory credential`.

use std::io;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use dormouse_api::memory::{END_USER_HEADER, Memory};

use super::MEMORY;
use crate::client::{Client, env_var};
use crate::output::{line, shell_quote};

pub async fn run(client: &Client, folder: &Path) -> anyhow::Result<()> {
    // If the memory cannot be reached, our error is clearer than git's.
    client.get::<Memory>(MEMORY).await?;

    let mut git = Command::new("git");
    git.args(["clone", "--quiet"]);
    for setting in git_settings(client)? {
        git.arg("--config").arg(setting);
    }
    let url = format!("{}{MEMORY}.git", client.url());
    git.arg("--").arg(url).arg(folder);

    let status = git.status().context("cannot run git; install it")?;
    ensure!(status.success(), "git could not clone it");
    Ok(())
}

fn git_settings(client: &Client) -> io::Result<Vec<String>> {
    let mut settings = vec![
        // The empty setting turns off the user's other helpers, which might store the key.
        "credential.helper=".to_owned(),
        format!("credential.helper=!{}", credential_command()?),
        // An agent may have written a link, which must not lead to this machine's files.
        "core.symlinks=false".to_owned(),
        "core.autocrlf=false".to_owned(),
        "pull.rebase=false".to_owned(),
    ];
    if let Some(id) = &client.end_user {
        settings.push(format!("http.extraHeader={END_USER_HEADER}: {id}"));
    }
    Ok(settings)
}

/// The shell command with which git asks this program, with this home, for the key.
fn credential_command() -> io::Result<String> {
    let program = std::env::current_exe()?;
    let command = format!("{} memory credential", quote(&program));
    let Some(home) = env_var("DORMOUSE_HOME") else {
        return Ok(command);
    };
    let home = std::path::absolute(home)?;
    Ok(format!("DORMOUSE_HOME={} {command}", quote(&home)))
}

fn quote(path: &Path) -> String {
    shell_quote(&path.to_string_lossy())
}

/// Acts as git's credential helper. Of git's actions, only `get` needs an answer.
pub fn answer_git(client: &Client, action: &str) -> io::Result<()> {
    if action != "get" {
        return Ok(());
    }
    let request = io::read_to_string(io::stdin())?;
    let protocol = value_after(&request, "protocol=");
    let host = value_after(&request, "host=");

    // The key is for its own server alone, wherever a clone's remotes lead.
    if format!("{protocol}://{host}") == client.url() {
        line(format_args!("username=key\npassword={}", client.key));
    }
    Ok(())
}

fn value_after<'a>(request: &'a str, prefix: &str) -> &'a str {
    let value = request.lines().find_map(|line| line.strip_prefix(prefix));
    value.unwrap_or_default()
}

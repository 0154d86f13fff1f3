//! Makes, lists, wakes and ends sandboxes.

use clap::Args;
use dormouse_api::sandbox::{NewSandbox, Pause, PauseExtras, Sandbox, SandboxState};
use reqwest::StatusCode;
use serde::Serialize;
use serde_json::json;

use super::exec::{self, ProcessOptions};
use super::options::SandboxOptions;
use crate::client::{Client, SandboxClient, has_status, sandbox_path};
use crate::exit::{self, Exit};
use crate::output::{self, Format, line, note, notice};
use crate::templates::built_in;
use crate::values;

/// How long a throwaway sandbox outlives a `run` that was killed.
const THROWAWAY_IDLE_SECONDS: u64 = 30;

#[derive(Args)]
pub struct CreateArgs {
    /// A name to use in place of the sandbox's id.
    name: Option<String>,
    #[command(flatten)]
    sandbox: SandboxOptions,
    /// Set an environment variable for all of the sandbox's commands.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::assignment)]
    env: Vec<(String, String)>,
}

pub async fn create(client: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let mut request = args.sandbox.into_request();
    request.dormouse.name = args.name;
    request.env_vars = Some(args.env.into_iter().collect());

    let sandbox = create_sandbox(client, &request).await?;
    line(sandbox.id);
    Ok(())
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    process: ProcessOptions,
}

pub async fn run_throwaway(client: &Client, args: RunArgs) -> Exit {
    let mut request = args.sandbox.into_request();
    let extras = &mut request.dormouse;
    extras.throwaway = true;
    extras.idle_seconds.get_or_insert(THROWAWAY_IDLE_SECONDS);

    let sandbox = create_sandbox(client, &request).await?;
    let sandbox = SandboxClient::new(client, sandbox)?;
    let status = exec::run_attached(&sandbox, args.process).await;
    // If this fails, the server deletes the sandbox when it falls idle.
    let _ = client.delete(&sandbox_path(&sandbox.id)).await;
    status
}

async fn create_sandbox(client: &Client, request: &NewSandbox) -> anyhow::Result<Sandbox> {
    built_in::ensure_built(&client.without_end_user(), request.template.as_deref()).await?;
    let sandbox: Sandbox = client.post_and_read("/v2/sandboxes", request).await?;
    if let Some(text) = &sandbox.dormouse.notice {
        notice(text);
    }
    Ok(sandbox)
}

/// A sandbox as `ls --json` prints it.
#[derive(Serialize)]
struct Row {
    id: String,
    name: Option<String>,
    state: SandboxState,
    template: String,
    agent: Option<String>,
    chat: Option<String>,
    end_user: Option<String>,
    vmm_pid: Option<u32>,
    failure: Option<String>,
}

impl Row {
    fn new(sandbox: Sandbox) -> Self {
        let extras = sandbox.dormouse;
        Self {
            id: sandbox.id,
            name: extras.name,
            state: extras.state,
            template: sandbox.template,
            agent: extras.agent,
            chat: extras.chat,
            end_user: extras.end_user,
            vmm_pid: extras.vmm_pid,
            failure: extras.failure,
        }
    }

    fn cells(&self) -> [String; 5] {
        [
            self.id.clone(),
            self.name.clone().unwrap_or_default(),
            self.state.to_string(),
            self.template.clone(),
            self.agent.clone().unwrap_or_default(),
        ]
    }
}

pub async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let sandboxes: Vec<Sandbox> = client.get("/v2/sandboxes").await?;
    let rows: Vec<Row> = sandboxes.into_iter().map(Row::new).collect();
    let headings = ["ID", "NAME", "STATE", "TEMPLATE", "AGENT"];
    let end_user = |row: &Row| row.end_user.clone();
    output::list_with_end_users(format, &rows, headings, Row::cells, end_user);
    if format.json {
        return Ok(());
    }

    for row in &rows {
        if let Some(failure) = &row.failure {
            let name = row.name.as_ref().unwrap_or(&row.id);
            note(format_args!(
                "{name} failed, and boots again at its next use: {failure}"
            ));
        }
    }
    Ok(())
}

#[derive(Args)]
pub struct SleepArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// Keep only the disk, which ends the sandbox's processes.
    #[arg(long)]
    cold: bool,
    /// Interrupt work in progress.
    #[arg(long)]
    force: bool,
}

pub async fn sleep(client: &Client, args: SleepArgs) -> anyhow::Result<()> {
    let pause = Pause {
        memory: Some(!args.cold),
        dormouse: PauseExtras { force: args.force },
        ..Pause::default()
    };
    let path = format!("{}/pause", sandbox_path(&args.sandbox));
    match client.post(&path, &pause).await {
        Ok(_) => Ok(()),
        // The sandbox is asleep already.
        Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(()),
        Err(error) => Err(error),
    }
}

pub async fn wake(client: &Client, sandbox: &str) -> anyhow::Result<()> {
    let path = format!("/v2{}/connect", sandbox_path(sandbox));
    let response = client.post(&path, &json!({})).await?;
    let was_awake = response.status() != StatusCode::CREATED;
    if was_awake {
        return Ok(());
    }

    let sandbox: Sandbox = response.json().await?;
    if let Some(text) = &sandbox.dormouse.notice {
        notice(text);
    }
    if let Some(millis) = sandbox.dormouse.boot_ms {
        note(output::describe_start(millis, sandbox.dormouse.restored));
    }
    Ok(())
}

/// Deletes sandboxes. Like the `rm` of Unix, it goes on after one that fails.
pub async fn remove(client: &Client, sandboxes: &[String]) -> Exit {
    let mut status = exit::SUCCESS;
    for sandbox in sandboxes {
        if let Err(error) = client.delete(&sandbox_path(sandbox)).await {
            output::error(&error);
            status = exit::FAILURE;
        }
    }
    Ok(status)
}

pub async fn print_console(client: &Client, sandbox: &str) -> anyhow::Result<()> {
    let path = format!("/api/v1{}/console", sandbox_path(sandbox));
    let console = client.download(&path).await?.bytes().await?;
    let text = output::sanitize(&String::from_utf8_lossy(&console));
    output::raw(text.as_bytes());
    Ok(())
}

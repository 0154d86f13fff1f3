//! Carries out the calls of the MCP server's tools.

use std::ffi::OsStr;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use dormouse_api::network::{NewPreview, Preview};
use dormouse_api::sandbox::{Map, NewSandbox, NewSandboxExtras, Sandbox};
use reqwest::Method;
use rmcp::model::{CallToolResult, ContentBlock, JsonObject};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::catalog::{Action, Arguments, SandboxAction, ToolSpec};
use super::command;
use super::scope::{CREATED_BY_MCP, Scope};
use crate::client::{Client, SandboxClient, encode, sandbox_path};
use crate::sandboxes::copy::{self, RemotePath};

const DEFAULT_TIMEOUT_SECONDS: u64 = 120;
const MAX_READ_BYTES: usize = 1 << 20;

pub async fn call(
    scope: &Scope,
    tool: &ToolSpec,
    arguments: JsonObject,
    cancelled: &CancellationToken,
) -> anyhow::Result<CallToolResult> {
    let arguments = tool.parse_arguments(arguments)?;
    // The server may have started, or moved, since the last call.
    let client = Client::find()?.acting_for(scope.end_user.clone());

    let action = match tool.action {
        Action::CreateSandbox => return create_sandbox(&client, arguments).await,
        Action::ListSandboxes => return list_sandboxes(&client, scope).await,
        Action::On(action) => action,
    };
    let sandbox: Sandbox = client.get(&sandbox_path(&arguments.sandbox)).await?;
    scope.check_sandbox(&sandbox)?;
    let sandbox = SandboxClient::new(&client, sandbox)?;

    match action {
        SandboxAction::RunCommand => return run_command(&sandbox, arguments, cancelled).await,
        SandboxAction::ReadFile => return read_file(&sandbox, &arguments.path).await,
        SandboxAction::PreviewPort => return preview_port(&sandbox, arguments.port).await,
        SandboxAction::Delete => client.delete(&sandbox_path(&sandbox.id)).await?,
        SandboxAction::WriteFile => write_file(&sandbox, arguments).await?,
        SandboxAction::Upload => {
            let source = scope.local_path(&arguments.local_path)?;
            copy::copy_in(&client, source, remote_path(&sandbox, &arguments.path)).await?;
        }
        SandboxAction::Download => {
            let destination = scope.local_path(&arguments.local_path)?;
            copy::copy_out(&client, remote_path(&sandbox, &arguments.path), destination).await?;
        }
    }
    Ok(text_result("Done."))
}

fn text_result(text: impl ToString) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text.to_string())])
}

fn remote_path<'a>(sandbox: &'a SandboxClient, path: &'a str) -> RemotePath<'a> {
    RemotePath {
        sandbox: &sandbox.id,
        path: OsStr::new(path),
        user: None,
    }
}

fn file_route(path: &str) -> String {
    format!("/files?path={}", encode(path))
}

fn describe(sandbox: &Sandbox) -> Value {
    json!({
        "id": sandbox.id,
        "name": sandbox.dormouse.name,
        "template": sandbox.template,
        "state": sandbox.dormouse.state,
    })
}

async fn create_sandbox(client: &Client, arguments: Arguments) -> anyhow::Result<CallToolResult> {
    let metadata = Map::from([(CREATED_BY_MCP.to_owned(), "true".to_owned())]);
    let request = NewSandbox {
        template: arguments.template,
        metadata: Some(metadata),
        dormouse: NewSandboxExtras {
            name: arguments.name,
            ..NewSandboxExtras::default()
        },
        ..NewSandbox::default()
    };
    let sandbox: Sandbox = client.post_and_read("/v2/sandboxes", &request).await?;
    Ok(text_result(describe(&sandbox)))
}

async fn list_sandboxes(client: &Client, scope: &Scope) -> anyhow::Result<CallToolResult> {
    let sandboxes: Vec<Sandbox> = client.get("/v2/sandboxes").await?;
    let usable: Value = sandboxes
        .iter()
        .filter(|sandbox| scope.check_sandbox(sandbox).is_ok())
        .map(describe)
        .collect();
    Ok(text_result(usable))
}

async fn run_command(
    sandbox: &SandboxClient,
    arguments: Arguments,
    cancelled: &CancellationToken,
) -> anyhow::Result<CallToolResult> {
    let timeout_seconds = arguments.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    ensure!(
        timeout_seconds > 0,
        "`timeout_seconds` must be 1 or more; use `background` for no limit"
    );
    let config = command::bash(arguments.command, arguments.cwd);
    if arguments.background {
        let pid = command::start_detached(sandbox, config).await?;
        return Ok(text_result(json!({"pid": pid})));
    }

    let outcome = command::run(sandbox, config, timeout_seconds, cancelled).await?;
    let content = vec![ContentBlock::text(json!(outcome).to_string())];
    if outcome.exit_code == Some(0) {
        Ok(CallToolResult::success(content))
    } else {
        Ok(CallToolResult::error(content))
    }
}

async fn read_file(sandbox: &SandboxClient, path: &str) -> anyhow::Result<CallToolResult> {
    let request = sandbox.request(Method::GET, &file_route(path));
    let mut response = sandbox.client.send(request).await?;
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend_from_slice(&chunk);
        ensure!(
            bytes.len() <= MAX_READ_BYTES,
            "the file is over 1 MiB; read a part of it with a command"
        );
    }

    if let Some(media_type) = picture_type(&bytes) {
        let picture = ContentBlock::image(BASE64.encode(&bytes), media_type);
        return Ok(CallToolResult::success(vec![picture]));
    }
    match str::from_utf8(&bytes) {
        Ok(text) => Ok(text_result(text)),
        Err(_) => Ok(text_result(json!({"base64": BASE64.encode(&bytes)}))),
    }
}

/// The media type of a file, if it is a picture that a model can be shown.
fn picture_type(bytes: &[u8]) -> Option<&'static str> {
    if bytes.starts_with(b"\x89PNG") {
        Some("image/png")
    } else if bytes.starts_with(b"\xFF\xD8\xFF") {
        Some("image/jpeg")
    } else {
        None
    }
}

async fn write_file(sandbox: &SandboxClient, arguments: Arguments) -> anyhow::Result<()> {
    let content = if arguments.base64 {
        let decoded = BASE64.decode(arguments.content.trim());
        decoded.context("the content is not base64")?
    } else {
        arguments.content.into_bytes()
    };
    let request = sandbox.request(Method::POST, &file_route(&arguments.path));
    sandbox.client.send(request.body(content)).await?;
    Ok(())
}

async fn preview_port(sandbox: &SandboxClient, port: u16) -> anyhow::Result<CallToolResult> {
    let path = format!("/api/v1/sandboxes/{}/previews", sandbox.id);
    let request = NewPreview {
        port,
        own_port: None,
        seconds: None,
    };
    let preview: Preview = sandbox.client.post_and_read(&path, &request).await?;
    Ok(text_result(preview.url))
}

//! The tools, and what each does.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use dormouse_api::network::{NewPreview, Preview};
use dormouse_api::sandbox::{NewSandbox, NewSandboxExtras, Sandbox};
use reqwest::Method;
use rmcp::model::{CallToolResult, ContentBlock, JsonObject, Tool, ToolAnnotations};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Server, command};
use crate::client::{Client, Inside, encode};
use crate::{copy, sandboxes};

/// In the metadata of the sandboxes that it has made.
const MARK: &str = "dormouse.mcp";
const DEFAULT_SECONDS: u64 = 120;
const MAX_READ: usize = 1 << 20;
const PICTURES: [(&[u8], &str); 2] = [(b"\x89PNG", "image/png"), (b"\xFF\xD8\xFF", "image/jpeg")];

/// A name, a JSON type and a description. A name that ends in `?` may be left out.
type Parameter = (&'static str, &'static str, &'static str);

const SANDBOX: Parameter = ("sandbox", "string", "Its id or name.");
const PATH: Parameter = (
    "path",
    "string",
    "In the sandbox. A relative one starts at the user's home.",
);
const LOCAL_PATH: Parameter = (
    "local_path",
    "string",
    "Relative to the shared local folder.",
);

const TOOLS: [(&str, &str, &[Parameter]); 9] = [
    (
        "create_sandbox",
        "Makes a Linux sandbox with access to the internet, and gives its id.",
        &[
            ("name?", "string", "Letters, digits, `-`, `_` and `.`."),
            (
                "template?",
                "string",
                "The default is `base`: Debian with Python, pip, git, curl and sudo.",
            ),
        ],
    ),
    (
        "list_sandboxes",
        "Lists the sandboxes that these tools can use.",
        &[],
    ),
    (
        "delete_sandbox",
        "Deletes a sandbox with all its files.",
        &[SANDBOX],
    ),
    (
        "run_command",
        "Runs a shell command, and gives its exit code and output. Of long output it keeps the start and the end.",
        &[
            SANDBOX,
            ("command", "string", "For bash."),
            ("cwd?", "string", "The folder to run it in."),
            (
                "timeout_seconds?",
                "integer",
                "It is killed after this long. The default is 120.",
            ),
            (
                "background?",
                "boolean",
                "Leave it running, as for a server, and give its pid at once.",
            ),
        ],
    ),
    (
        "read_file",
        "Reads a file of up to 1 MiB: text as it is, a PNG or JPEG as a picture, and anything else as base64.",
        &[SANDBOX, PATH],
    ),
    (
        "write_file",
        "Writes a file, and makes its folders.",
        &[
            SANDBOX,
            PATH,
            ("content", "string", "All of it."),
            ("base64?", "boolean", "Whether the content is base64."),
        ],
    ),
    (
        "preview_port",
        "Gives a link at which the user can open a web server that runs in a sandbox.",
        &[SANDBOX, ("port", "integer", "The port that it listens on.")],
    ),
    (
        "upload",
        "Copies a local file or folder of any size into a sandbox.",
        &[SANDBOX, LOCAL_PATH, PATH],
    ),
    (
        "download",
        "Copies a file or folder of any size out of a sandbox.",
        &[SANDBOX, PATH, LOCAL_PATH],
    ),
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    name: Option<String>,
    template: Option<String>,
    sandbox: String,
    command: String,
    cwd: Option<String>,
    timeout_seconds: Option<u64>,
    background: bool,
    path: String,
    local_path: PathBuf,
    content: String,
    base64: bool,
    port: u16,
}

fn read_arguments(tool: &str, mut given: JsonObject) -> anyhow::Result<Arguments> {
    given.retain(|_, value| !value.is_null());
    let names = || {
        TOOLS
            .iter()
            .filter(|known| known.0 == tool)
            .flat_map(|known| known.2)
            .map(|parameter| parameter.0)
    };
    if let Some(odd) = given
        .keys()
        .find(|key| names().all(|name| name.trim_end_matches('?') != *key))
    {
        bail!("`{tool}` takes no `{odd}`");
    }
    if let Some(missing) = names().find(|name| !name.ends_with('?') && !given.contains_key(*name)) {
        bail!("`{tool}` needs `{missing}`");
    }
    serde_json::from_value(given.into()).context("an argument has the wrong type")
}

fn text(text: impl ToString) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text.to_string())])
}

fn describe(sandbox: &Sandbox) -> Value {
    json!({"id": sandbox.id, "name": sandbox.dormouse.name, "template": sandbox.template, "state": sandbox.dormouse.state})
}

async fn read_file(inside: &Inside, route: &str) -> anyhow::Result<CallToolResult> {
    let (mut response, mut bytes) = (
        inside
            .client
            .send(inside.request(Method::GET, route))
            .await?,
        Vec::new(),
    );
    while let Some(chunk) = response.chunk().await? {
        bytes.extend_from_slice(&chunk);
        ensure!(
            bytes.len() <= MAX_READ,
            "the file is over 1 MiB; read a part of it with a command"
        );
    }
    Ok(
        match (
            PICTURES.iter().find(|(start, _)| bytes.starts_with(start)),
            str::from_utf8(&bytes),
        ) {
            (Some((_, kind)), _) => {
                CallToolResult::success(vec![ContentBlock::image(BASE64.encode(&bytes), *kind)])
            }
            (None, Ok(content)) => text(content),
            (None, Err(_)) => text(json!({"base64": BASE64.encode(&bytes)})),
        },
    )
}

impl Server {
    pub fn tools(&self) -> Vec<Tool> {
        let offered = TOOLS
            .iter()
            .filter(|(.., parameters)| self.folder.is_some() || !parameters.contains(&LOCAL_PATH));
        let describe = |&(name, about, parameters): &(&'static str, &'static str, &[Parameter])| {
            let property = |&(name, kind, about): &Parameter| {
                (
                    name.trim_end_matches('?').to_owned(),
                    json!({"type": kind, "description": about}),
                )
            };
            let required: Vec<_> = parameters
                .iter()
                .map(|parameter| parameter.0)
                .filter(|name| !name.ends_with('?'))
                .collect();
            let schema = json!({"type": "object", "properties": JsonObject::from_iter(parameters.iter().map(property)), "required": required, "additionalProperties": false});
            let hints =
                ToolAnnotations::new().read_only(["list_sandboxes", "read_file"].contains(&name));
            Tool::new(name, about, schema.as_object().cloned().unwrap_or_default())
                .with_annotations(hints)
        };
        offered.map(describe).collect()
    }

    fn reaches(&self, sandbox: &Sandbox) -> bool {
        self.check_reach(sandbox).is_ok()
    }

    fn check_reach(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        ensure!(
            sandbox.dormouse.end_user == self.end_user,
            "that sandbox is an end user's, and these tools were not started with `--end-user`"
        );
        ensure!(
            self.reaches_all || sandbox.metadata.contains_key(MARK),
            "these tools did not make that sandbox, and were not started with `--all`"
        );
        Ok(())
    }

    /// A link that an earlier download has left must not lead out either.
    fn local(&self, given: &Path) -> anyhow::Result<PathBuf> {
        let folder = self.folder.as_ref().context("no local folder is shared")?;
        let path = folder.join(given);
        let real = path
            .ancestors()
            .find(|part| part.symlink_metadata().is_ok())
            .and_then(|part| part.canonicalize().ok());
        let is_inside = real.is_some_and(|real| real.starts_with(folder))
            && path.components().all(|part| part != Component::ParentDir);
        is_inside
            .then_some(path)
            .with_context(|| format!("`local_path` must stay inside {}", folder.display()))
    }

    pub async fn call(
        &self,
        tool: &str,
        given: JsonObject,
        cancelled: &CancellationToken,
    ) -> anyhow::Result<CallToolResult> {
        // The server may have started, or moved, since the last call.
        let (given, client) = (
            read_arguments(tool, given)?,
            Client::find()?.acting_for(self.end_user.clone()),
        );
        if tool == "create_sandbox" {
            let (metadata, dormouse) = (
                Some([(MARK.into(), "true".into())].into()),
                NewSandboxExtras {
                    name: given.name,
                    ..Default::default()
                },
            );
            let new = NewSandbox {
                template: given.template,
                metadata,
                dormouse,
                ..NewSandbox::default()
            };
            return Ok(text(describe(
                &client.post("/v2/sandboxes", &new).await?.json().await?,
            )));
        }
        if tool == "list_sandboxes" {
            let all = client.get::<Vec<Sandbox>>("/v2/sandboxes").await?;
            return Ok(text(Value::from_iter(
                all.iter()
                    .filter(|sandbox| self.reaches(sandbox))
                    .map(describe),
            )));
        }
        let sandbox: Sandbox = client.get(&sandboxes::path(&given.sandbox)).await?;
        self.check_reach(&sandbox)?;
        let inside = client.inside(sandbox)?;
        let (route, remote) = (
            format!("/files?path={}", encode(&given.path)),
            format!("{}:{}", inside.id, given.path),
        );
        match tool {
            "delete_sandbox" => client.delete(&sandboxes::path(&inside.id)).await?,
            "run_command" => {
                ensure!(
                    given.timeout_seconds != Some(0),
                    "`timeout_seconds` must be 1 or more; use `background` for no limit"
                );
                let seconds =
                    (!given.background).then_some(given.timeout_seconds.unwrap_or(DEFAULT_SECONDS));
                let (outcome, has_failed) =
                    command::run(&inside, given.command, given.cwd, seconds, cancelled).await?;
                let content = vec![ContentBlock::text(outcome.to_string())];
                return Ok(if has_failed {
                    CallToolResult::error(content)
                } else {
                    CallToolResult::success(content)
                });
            }
            "read_file" => return read_file(&inside, &route).await,
            "write_file" => {
                let content = if given.base64 {
                    BASE64
                        .decode(given.content.trim())
                        .context("the content is not base64")?
                } else {
                    given.content.into()
                };
                client
                    .send(inside.request(Method::POST, &route).body(content))
                    .await?;
            }
            "preview_port" => {
                let new = NewPreview {
                    port: given.port,
                    own_port: None,
                    seconds: None,
                };
                return Ok(text(
                    client
                        .post(&format!("/api/v1/sandboxes/{}/previews", inside.id), &new)
                        .await?
                        .json::<Preview>()
                        .await?
                        .url,
                ));
            }
            "upload" => {
                copy::copy(
                    &client,
                    self.local(&given.local_path)?.as_os_str(),
                    remote.as_ref(),
                    None,
                )
                .await?
            }
            "download" => {
                copy::copy(
                    &client,
                    remote.as_ref(),
                    self.local(&given.local_path)?.as_os_str(),
                    None,
                )
                .await?
            }
            _ => bail!("there is no tool named `{tool}`"),
        }
        Ok(text("Done."))
    }
}

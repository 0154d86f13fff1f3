//! Calls a tool as its owner (`tool call`), and shows past calls (`tool log`).
//!
//! The server parses the command's words. If they name local files, it asks for those, and the
//! call is sent again with them. The server is not trusted to choose which files are read or
//! written.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_api::tools::ToolCall;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Client;
use crate::exit::Exit;
use crate::output::{self, Format, note};

const MUTATION: &str = "mutation($argv:[String!],$files:JSON){\
    toolExecute(argv:$argv,files:$files){stdout stderr exitCode needs files{path data}}}";

/// How many characters of a call's arguments the log's table shows.
const ARGUMENT_CHARS: usize = 80;

/// The server's answer to [`MUTATION`].
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    stdout: String,
    stderr: String,
    exit_code: i32,
    /// The local files that the server needs before it can make the call.
    needs: Vec<String>,
    files: Vec<ResultFile>,
}

#[derive(Deserialize)]
struct ResultFile {
    /// Where the file would be put in a sandbox.
    path: String,
    /// The content, in base64.
    data: String,
}

pub async fn run(client: &Client, words: &[String]) -> Exit {
    let outcome = call_with_needed_files(client, words).await?;

    let mut stdout = outcome.stdout;
    for file in &outcome.files {
        let local_path = save(file)?;
        stdout = stdout.replace(&file.path, local_path);
    }
    output::raw(output::sanitize(&stdout).as_bytes());
    for line in outcome.stderr.lines() {
        note(line);
    }
    Ok(outcome.exit_code)
}

async fn call_with_needed_files(client: &Client, words: &[String]) -> anyhow::Result<Outcome> {
    let mut files = BTreeMap::new();
    loop {
        let outcome = execute(client, words, &files).await?;
        if outcome.needs.is_empty() {
            return Ok(outcome);
        }
        for path in outcome.needs {
            // The server gets only files that the command names, and each only once.
            let is_named = words.iter().any(|word| word.contains(&path));
            ensure!(
                is_named && !files.contains_key(&path),
                "the server asks for {path}"
            );
            let content = BASE64_STANDARD.encode(read_file_or_stdin(&path)?);
            files.insert(path, content);
        }
    }
}

async fn execute(
    client: &Client,
    words: &[String],
    files: &BTreeMap<String, String>,
) -> anyhow::Result<Outcome> {
    let request = json!({"query": MUTATION, "variables": {"argv": words, "files": files}});
    let mut answer: Value = client.post_and_read("/api/v1/graphql", &request).await?;
    if let Some(message) = answer["errors"][0]["message"].as_str() {
        bail!("{message}");
    }
    let outcome = answer["data"]["toolExecute"].take();
    Ok(serde_json::from_value(outcome)?)
}

fn read_file_or_stdin(path: &str) -> io::Result<Vec<u8>> {
    if path != "-" {
        return fs_err::read(path);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Saves what a sandbox would get as `/tmp/tools-…` in the current folder, and returns its path.
fn save(file: &ResultFile) -> anyhow::Result<&str> {
    let is_confined =
        |path: &&str| path.starts_with("tools-") && !path.split('/').any(|part| part == "..");
    let relative = file.path.strip_prefix("/tmp/").filter(is_confined);
    let relative = relative.context("the server names a file outside this folder")?;

    let folder = Path::new(".").join(relative).with_file_name("");
    fs_err::create_dir_all(folder)?;
    fs_err::write(relative, BASE64_STANDARD.decode(&file.data)?)?;
    Ok(relative)
}

pub async fn print_log(client: &Client, limit: u32, format: Format) -> anyhow::Result<()> {
    let calls: Vec<ToolCall> = client.get(&format!("/api/v1/calls?limit={limit}")).await?;
    let headings = ["TIME", "BY", "ROLE", "TOOL", "STATUS", "ARGUMENTS"];
    let cells = |call: &ToolCall| {
        let caller = call.agent.as_ref().or(call.sandbox.as_ref());
        [
            call.created_at.clone(),
            caller.cloned().unwrap_or_default(),
            call.role.to_string(),
            call.path.clone(),
            call.status.clone(),
            output::first_chars(&call.arguments.to_string(), ARGUMENT_CHARS),
        ]
    };
    let end_user = |call: &ToolCall| call.end_user.clone();
    output::list_with_end_users(format, &calls, headings, cells, end_user);
    Ok(())
}

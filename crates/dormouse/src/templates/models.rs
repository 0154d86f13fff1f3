//! `model`: talks to the model server in a sandbox of the `model` template.

use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use reqwest::Method;
use reqwest::header::CONTENT_LENGTH;
use serde_json::{Value, json};

use super::sources::Gguf;
use crate::client::{Client, encode, upload};
use crate::output::{self, Format, line, note};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Print the model's answer to a prompt.
    Ask(AskArgs),
    /// Show which model a sandbox serves, and the URL for OpenAI's clients.
    Show {
        /// The sandbox's id or name.
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Serve another model.
    ///
    /// Requests that are under way finish first. If the new model does not load, the old one stays.
    Swap(SwapArgs),
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Ask(args) => ask(client, args).await,
        Command::Show { sandbox, format } => show(client, &sandbox, format).await,
        Command::Swap(args) => swap(client, args).await,
    }
}

fn route(sandbox: &str, endpoint: &str) -> String {
    format!("/api/v1/models/{}/{endpoint}", encode(sandbox))
}

/// A string from the guest, without the characters that could command a terminal.
fn printable(text: Option<&str>) -> String {
    text.unwrap_or_default().replace(output::is_unsafe, "")
}

#[derive(Args)]
pub struct AskArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// What to ask the model.
    prompt: String,
    /// The most tokens that the answer may have.
    #[arg(long, default_value_t = 512)]
    max_tokens: u32,
}

async fn ask(client: &Client, args: AskArgs) -> anyhow::Result<()> {
    let path = route(&args.sandbox, "predict");
    let question = json!({"prompt": args.prompt, "max_tokens": args.max_tokens});
    let answer: Value = client.post_and_read(&path, &question).await?;
    line(printable(answer["response"].as_str()));
    Ok(())
}

async fn show(client: &Client, sandbox: &str, format: Format) -> anyhow::Result<()> {
    let Value::Object(mut details) = client.get(&route(sandbox, "model")).await? else {
        bail!("its answer makes no sense");
    };
    let openai_request = client.request(Method::GET, &route(sandbox, "v1")).build()?;
    details.insert("url".into(), openai_request.url().as_str().into());

    if format.json {
        line(Value::Object(details));
        return Ok(());
    }
    for (name, value) in &details {
        let name = printable(Some(name.as_str()));
        line(format_args!("{name:6}{}", printable(value.as_str())));
    }
    Ok(())
}

#[derive(Args)]
pub struct SwapArgs {
    /// The sandbox's id or name.
    sandbox: String,
    /// A local GGUF file, which is copied into the sandbox.
    file: PathBuf,
    /// Take `FILE` as the path of a file that is already in the sandbox.
    #[arg(long)]
    inside: bool,
}

async fn swap(client: &Client, args: SwapArgs) -> anyhow::Result<()> {
    let path = route(&args.sandbox, "model");
    let request = if args.inside {
        let file = args.file.to_str().context("the path must be UTF-8")?;
        let body = json!({"path": file});
        client.request(Method::PUT, &path).json(&body)
    } else {
        let gguf = Gguf::open(args.file)?;
        client
            .request(Method::PUT, &format!("{path}?name={}", encode(gguf.name)))
            .header(CONTENT_LENGTH, gguf.file.metadata()?.len())
            .body(upload::file_body(gguf.file))
    };

    let answer: Value = client.send_and_read(request).await?;
    let model = printable(answer["model"].as_str());
    note(format_args!("{} serves {model}", args.sandbox));
    Ok(())
}

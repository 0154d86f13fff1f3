//! `model`: talks to the server in a sandbox of the `model` template.

use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, ensure};
use reqwest::Method;
use reqwest::header::CONTENT_LENGTH;
use serde_json::{Value, json};

use crate::arguments::ModelCommand;
use crate::client::{Client, encode};
use crate::output::{line, note};

/// With its name. A wrong file is refused before gigabytes of it are sent.
pub fn open_gguf(path: &Path) -> anyhow::Result<(std::fs::File, String)> {
    let (mut file, mut mark) = (fs_err::File::open(path)?, [0; 4]);
    let is_gguf = file.read_exact(&mut mark).is_ok() && mark == *b"GGUF";
    ensure!(
        is_gguf,
        "{} is not a GGUF file, which is the format that llama.cpp reads",
        path.display()
    );
    file.rewind()?;
    Ok((
        file.into(),
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
    ))
}

/// A guest's text, for a terminal.
fn shown(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace(
        |letter: char| letter.is_control() && !"\n\t".contains(letter),
        "",
    )
}

pub async fn model(client: &Client, command: ModelCommand) -> anyhow::Result<()> {
    let path = |sandbox: &str, rest: &str| format!("/api/v1/models/{}/{rest}", encode(sandbox));
    match command {
        ModelCommand::Ask {
            sandbox,
            prompt,
            max_tokens,
        } => {
            let asked = client
                .post(
                    &path(&sandbox, "predict"),
                    &json!({"prompt": prompt, "max_tokens": max_tokens}),
                )
                .await?;
            line(shown(&asked.json::<Value>().await?["response"]));
        }
        ModelCommand::Show { sandbox, format } => {
            let Value::Object(mut about) = client.get(&path(&sandbox, "model")).await? else {
                anyhow::bail!("its answer makes no sense")
            };
            about.insert(
                "url".into(),
                client
                    .request(Method::GET, &path(&sandbox, "v1"))
                    .build()?
                    .url()
                    .as_str()
                    .into(),
            );
            match format.json {
                true => line(Value::Object(about)),
                false => about.iter().for_each(|(name, value)| {
                    line(format_args!("{:6}{}", shown(&json!(name)), shown(value)))
                }),
            }
        }
        ModelCommand::Swap {
            sandbox,
            file,
            inside,
        } => {
            let put = |query: &str| {
                client.request(Method::PUT, &path(&sandbox, &format!("model{query}")))
            };
            let request = if inside {
                put("").json(&json!({"path": file.to_str().context("the path must be UTF-8")?}))
            } else {
                let (file, name) = open_gguf(&file)?;
                let request = put(&format!("?name={}", encode(name)))
                    .header(CONTENT_LENGTH, file.metadata()?.len());
                request.body(crate::copy::file_body(file))
            };
            let now: Value = client.send(request).await?.json().await?;
            note(format_args!("{sandbox} serves {}", shown(&now["model"])));
        }
    }
    Ok(())
}

//! `vault`. Secrets come from stdin or a prompt, and never from the command line, which other users can read.

use std::io::{BufRead, Read};

use anyhow::{Context, bail, ensure};
use dormouse_api::vault::{Imported, ItemKind, RowProblem, VaultEntry, VaultItem};
use reqwest::Method;

use crate::arguments::{ItemOptions, VaultCommand};
use crate::client::{Client, encode};
use crate::output::{self, line, note};
use crate::terminal;

const ITEMS: &str = "/api/v1/vault/items";
const SECRETS: [&str; 4] = ["password", "totp", "number", "cvc"];
const MAX_LINE: u64 = 4096;
/// The server's limit.
const MAX_IMPORT: u64 = 8 << 20;

/// A password's spaces count, so only its line's end is taken off.
fn read_line(field: &str) -> anyhow::Result<String> {
    let (mut text, hidden) = (String::new(), terminal::without_echo());
    hidden.iter().for_each(|_| note(format_args!("type the {field}, and press Enter (it is not shown)")));
    let count = std::io::stdin().lock().take(MAX_LINE).read_line(&mut text).context("stdin must be UTF-8 text")?;
    ensure!(count > 0, "stdin has no line for the {field}; an empty line leaves it out");
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn entry(
    kind: Option<ItemKind>,
    ItemOptions { name, url, mut set, mut secret }: ItemOptions,
) -> anyhow::Result<VaultEntry> {
    if let Some((field, _)) = set.iter().find(|(field, value)| SECRETS.contains(&&**field) && !value.is_empty()) {
        bail!("others can read a command line, so give the {field} on stdin, with `--secret {field}`");
    }
    ensure!(kind != Some(ItemKind::Login) || !url.is_empty(), "give the login's site, with `--url`");
    if secret.is_empty() {
        let fields = kind.into_iter().flat_map(ItemKind::fields);
        secret =
            fields.filter(|field| SECRETS.contains(field) && **field != "totp").map(|&field| field.into()).collect();
    }
    for field in secret {
        set.push((field.clone(), read_line(&field)?));
    }
    Ok(VaultEntry { kind, name, urls: Some(url).filter(|all| !all.is_empty()), fields: set.into_iter().collect() })
}

pub async fn vault(client: &Client, command: VaultCommand) -> anyhow::Result<()> {
    match command {
        VaultCommand::Add { kind, options } => {
            let entry = entry(serde_json::from_value(kind.into())?, options)?;
            line(client.post(ITEMS, &entry).await?.json::<VaultItem>().await?.id);
        }
        VaultCommand::Update { item, options } => {
            let request = client.request(Method::PATCH, &format!("{ITEMS}/{}", encode(item)));
            client.send(request.json(&entry(None, options)?)).await?;
        }
        VaultCommand::Import { file, replace } => {
            let mut csv = Vec::new();
            fs_err::File::open(&file)?.take(MAX_IMPORT + 1).read_to_end(&mut csv)?;
            ensure!(csv.len() as u64 <= MAX_IMPORT, "{} is over {} MiB", file.display(), MAX_IMPORT >> 20);
            let request = client.request(Method::POST, &format!("/api/v1/vault/import?replace={replace}"));
            let Imported { added, replaced, unchanged, problems } =
                client.send(request.body(csv)).await?.json().await?;
            problems.iter().for_each(|RowProblem { row, cause }| note(format_args!("row {row}: {cause}")));
            line(format_args!(
                "{added} added, {replaced} changed, {unchanged} there already, {} with a problem",
                problems.len()
            ));
            ensure!(added + replaced + unchanged > 0, "{} has no login that can be imported", file.display());
            note(format_args!("{} holds passwords in the clear; delete it once you are done", file.display()));
        }
        VaultCommand::Ls(format) => {
            output::list(
                format,
                &client.get::<Vec<VaultItem>>(ITEMS).await?,
                ["ID", "KIND", "NAME", "WHICH", "FOR"],
                |item| {
                    [
                        item.id.clone(),
                        item.kind.name().into(),
                        item.name.clone(),
                        item.summary.clone(),
                        item.origins.join(", "),
                    ]
                },
            );
        }
        VaultCommand::Rm { item } => client.delete(&format!("{ITEMS}/{}", encode(item))).await?,
    }
    Ok(())
}

//! `vault`. Secrets come from stdin or a prompt, and never from the command line, which other users can read.

use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use dormouse_api::vault::{
    ImportedLogins, ItemKind, RowProblem, UnusedColumn, VaultEntry, VaultItem,
};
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
    hidden.iter().for_each(|_| {
        note(format_args!(
            "type the {field}, and press Enter (it is not shown)"
        ))
    });
    let count = std::io::stdin()
        .lock()
        .take(MAX_LINE)
        .read_line(&mut text)
        .context("stdin must be UTF-8 text")?;
    ensure!(
        count > 0,
        "stdin has no line for the {field}; an empty line leaves it out"
    );
    Ok(text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n'])
        .into())
}

fn entry(
    kind: Option<ItemKind>,
    ItemOptions {
        name,
        url,
        mut set,
        mut secret,
    }: ItemOptions,
) -> anyhow::Result<VaultEntry> {
    if let Some((field, _)) = set
        .iter()
        .find(|(field, value)| SECRETS.contains(&&**field) && !value.is_empty())
    {
        bail!(
            "others can read a command line, so give the {field} on stdin, with `--secret {field}`"
        );
    }
    ensure!(
        kind != Some(ItemKind::Login) || !url.is_empty(),
        "give the login's site, with `--url`"
    );
    if secret.is_empty() {
        let fields = kind.into_iter().flat_map(ItemKind::fields);
        secret = fields
            .filter(|field| SECRETS.contains(field) && **field != "totp")
            .map(|&field| field.into())
            .collect();
    }
    for field in secret {
        set.push((field.clone(), read_line(&field)?));
    }
    Ok(VaultEntry {
        kind,
        name,
        urls: Some(url).filter(|all| !all.is_empty()),
        fields: set.into_iter().collect(),
    })
}

fn report_import(file: &Path, imported: &ImportedLogins) -> anyhow::Result<()> {
    let ImportedLogins {
        added,
        replaced,
        unchanged,
        problems,
        unused_columns,
        complete,
    } = imported;
    for RowProblem { row, cause } in problems {
        note(format_args!("row {row}: {cause}"));
    }
    for UnusedColumn {
        name,
        rows,
        first_row,
    } in unused_columns
    {
        let others = if *rows > 1 {
            format!(" and {} more", rows - 1)
        } else {
            String::new()
        };
        note(format_args!(
            "not imported: `{name}`, which has data in row {first_row}{others}"
        ));
    }

    let counts = format!(
        "{added} added, {replaced} changed, {unchanged} there already, {} with a problem",
        problems.len()
    );
    match unused_columns.len() {
        0 => line(counts),
        1 => line(format_args!("{counts}; 1 column left out")),
        columns => line(format_args!("{counts}; {columns} columns left out")),
    }

    let file = file.display();
    ensure!(
        added + replaced + unchanged > 0,
        "{file} has no login that can be imported"
    );
    if *complete {
        note(format_args!(
            "the vault has all that is in {file}; the file holds passwords in the clear, so delete it"
        ));
    } else {
        note(format_args!(
            "{file} has data that the vault does not, as listed above; keep it somewhere safe, since it holds passwords in the clear"
        ));
    }
    Ok(())
}

pub async fn vault(client: &Client, command: VaultCommand) -> anyhow::Result<()> {
    match command {
        VaultCommand::Add { kind, options } => {
            let entry = entry(serde_json::from_value(kind.into())?, options)?;
            line(
                client
                    .post(ITEMS, &entry)
                    .await?
                    .json::<VaultItem>()
                    .await?
                    .id,
            );
        }
        VaultCommand::Update { item, options } => {
            let request = client.request(Method::PATCH, &format!("{ITEMS}/{}", encode(item)));
            client.send(request.json(&entry(None, options)?)).await?;
        }
        VaultCommand::Import { file, replace } => {
            let mut csv = Vec::new();
            fs_err::File::open(&file)?
                .take(MAX_IMPORT + 1)
                .read_to_end(&mut csv)?;
            ensure!(
                csv.len() as u64 <= MAX_IMPORT,
                "{} is over {} MiB",
                file.display(),
                MAX_IMPORT >> 20
            );
            let request = client.request(
                Method::POST,
                &format!("/api/v1/vault/import?replace={replace}"),
            );
            let imported: ImportedLogins = client.send(request.body(csv)).await?.json().await?;
            report_import(&file, &imported)?;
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

//! `vault`: manages the logins, cards and addresses that are filled into pages.
//!
//! Secrets come from stdin or a prompt. They never come from the command line, which other users
//! of the machine can read.

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use dormouse_api::vault::{ImportedLogins, ItemKind, VaultEntry, VaultItem};
use reqwest::Method;

use crate::client::{Client, encode};
use crate::output::{self, Format, line, note};
use crate::{input, terminal, values};

const ITEMS: &str = "/api/v1/vault/items";
const SECRET_FIELDS: [&str; 4] = ["password", "totp", "number", "cvc"];
const MAX_LINE_BYTES: u64 = 4096;
/// The server's limit on the size of an import.
const MAX_IMPORT_BYTES: u64 = 8 << 20;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add a login, a card or an address, and print its id.
    #[command(after_long_help = ADD_EXAMPLE)]
    Add {
        /// The kind of item.
        #[arg(value_parser = ["login", "card", "address"], default_value = "login")]
        kind: String,
        #[command(flatten)]
        options: ItemOptions,
    },
    /// Change an item. What you do not give stays as it is.
    Update {
        /// The item's id or name.
        item: String,
        #[command(flatten)]
        options: ItemOptions,
    },
    /// Add the logins from a password manager's or a browser's export, and list what is left out.
    Import {
        /// The exported CSV file.
        file: PathBuf,
        /// Use the file's password where the vault has a different one for the same login.
        #[arg(long)]
        replace: bool,
    },
    /// List items, without their secrets.
    Ls(Format),
    /// Delete an item.
    Rm {
        /// The item's id or name.
        item: String,
    },
}

const ADD_EXAMPLE: &str = "Example:

    dormouse vault add login --url https://shop.example --set username=ada";

#[derive(Args)]
pub struct ItemOptions {
    /// A name for the item.
    #[arg(long)]
    name: Option<String>,
    /// Where a login may be filled in. Repeat the option for each origin.
    #[arg(long)]
    url: Vec<String>,
    /// Set a field that is not secret. A login has `username` and `mail_from`. A card has `expiry`
    /// and `holder`. An address has `full_name`, `company`, `street`, `street2`, `city`, `region`,
    /// `postal_code`, `country`, `phone` and `email`.
    #[arg(long, value_name = "FIELD=VALUE", value_parser = values::assignment)]
    set: Vec<(String, String)>,
    /// The fields to read from stdin or a prompt, a line of UTF-8 each: `password`, `totp`,
    /// `number` or `cvc` [default: a new login's `password`, or a new card's `number` and `cvc`]
    #[arg(long, value_name = "FIELD", value_delimiter = ',')]
    secret: Vec<String>,
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add { kind, options } => add(client, kind, options).await,
        Command::Update { item, options } => update(client, &item, options).await,
        Command::Import { file, replace } => import(client, &file, replace).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { item } => client.delete(&item_path(&item)).await,
    }
}

fn item_path(item: &str) -> String {
    format!("{ITEMS}/{}", encode(item))
}

async fn add(client: &Client, kind: String, options: ItemOptions) -> anyhow::Result<()> {
    let kind: ItemKind = serde_json::from_value(kind.into())?;
    let entry = read_entry(Some(kind), options)?;
    let item: VaultItem = client.post_and_read(ITEMS, &entry).await?;
    line(item.id);
    Ok(())
}

async fn update(client: &Client, item: &str, options: ItemOptions) -> anyhow::Result<()> {
    let entry = read_entry(None, options)?;
    client.patch(&item_path(item), &entry).await?;
    Ok(())
}

/// Makes an entry from the options, with its secrets read from stdin. `kind` is that of a new
/// item, or `None` for a change to an existing one.
fn read_entry(kind: Option<ItemKind>, options: ItemOptions) -> anyhow::Result<VaultEntry> {
    for (field, value) in &options.set {
        // An empty value only removes the field.
        ensure!(
            value.is_empty() || !SECRET_FIELDS.contains(&field.as_str()),
            "others can read a command line, so give the {field} on stdin, with `--secret {field}`"
        );
    }
    ensure!(
        kind != Some(ItemKind::Login) || !options.url.is_empty(),
        "give the login's site, with `--url`"
    );

    let secret_fields = match kind {
        Some(kind) if options.secret.is_empty() => usual_secret_fields(kind),
        _ => options.secret,
    };
    let mut fields = options.set;
    for field in secret_fields {
        let value = read_secret_line(&field)?;
        fields.push((field, value));
    }
    Ok(VaultEntry {
        kind,
        name: options.name,
        urls: values::if_given(options.url),
        fields: fields.into_iter().collect(),
    })
}

/// The secret fields that nearly every item of a kind has. Most logins have no `totp`.
fn usual_secret_fields(kind: ItemKind) -> Vec<String> {
    kind.fields()
        .iter()
        .copied()
        .filter(|field| SECRET_FIELDS.contains(field) && *field != "totp")
        .map(str::to_owned)
        .collect()
}

/// Reads one line of stdin, hidden if it is typed.
///
/// Every kind of space in a password counts, so only the line's ending is taken off. Only UTF-8 is
/// accepted: a code page would have to be guessed, and UTF-16 cannot be read a line at a time.
fn read_secret_line(field: &str) -> anyhow::Result<String> {
    let hidden = terminal::without_echo();
    if hidden.is_some() {
        note(format_args!(
            "type the {field}, and press Enter (it is not shown)"
        ));
    }

    let mut stdin = io::stdin().lock().take(MAX_LINE_BYTES);
    let mut text = String::new();
    let length = stdin
        .read_line(&mut text)
        .context("stdin must be UTF-8 text")?;
    ensure!(
        length > 0,
        "stdin has no line for the {field}; an empty line leaves it out"
    );

    let text = text.trim_start_matches('\u{FEFF}');
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}

async fn import(client: &Client, file: &Path, replace: bool) -> anyhow::Result<()> {
    let csv = input::read_up_to(fs_err::File::open(file)?, MAX_IMPORT_BYTES + 1)?;
    ensure!(
        csv.len() as u64 <= MAX_IMPORT_BYTES,
        "{} is over {} MiB",
        file.display(),
        MAX_IMPORT_BYTES >> 20
    );

    let path = format!("/api/v1/vault/import?replace={replace}");
    let request = client.request(Method::POST, &path).body(csv);
    let report: ImportedLogins = client.send_and_read(request).await?;
    print_left_out(&report);
    print_counts(&report);

    let file = file.display();
    ensure!(
        report.added + report.replaced + report.unchanged > 0,
        "{file} has no login that can be imported"
    );
    if report.complete {
        note(format_args!(
            "the vault has all that is in {file}; the file holds passwords in the clear, so delete \
             it"
        ));
    } else {
        note(format_args!(
            "{file} has data that the vault does not, as listed above; keep it somewhere safe, \
             since it holds passwords in the clear"
        ));
    }
    Ok(())
}

fn print_left_out(report: &ImportedLogins) {
    for problem in &report.problems {
        note(format_args!("row {}: {}", problem.row, problem.cause));
    }
    for column in &report.unused_columns {
        let other_rows = match column.rows {
            0 | 1 => String::new(),
            rows => format!(" and {} more", rows - 1),
        };
        note(format_args!(
            "not imported: `{}`, which has data in row {}{other_rows}",
            column.name, column.first_row
        ));
    }
}

fn print_counts(report: &ImportedLogins) {
    let counts = format!(
        "{} added, {} changed, {} there already, {} with a problem",
        report.added,
        report.replaced,
        report.unchanged,
        report.problems.len()
    );
    match report.unused_columns.len() {
        0 => line(counts),
        1 => line(format_args!("{counts}; 1 column left out")),
        columns => line(format_args!("{counts}; {columns} columns left out")),
    }
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let items: Vec<VaultItem> = client.get(ITEMS).await?;
    let headings = ["ID", "KIND", "NAME", "WHICH", "FOR"];
    output::list(format, &items, headings, |item| {
        [
            item.id.clone(),
            item.kind.name().into(),
            item.name.clone(),
            item.summary.clone(),
            item.origins.join(", "),
        ]
    });
    Ok(())
}

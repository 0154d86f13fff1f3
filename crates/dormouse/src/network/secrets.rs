//! `secret`: manages the values that the gateway swaps for placeholders.

use anyhow::ensure;
use clap::{Args, Subcommand};
use dormouse_api::sandbox::{NewSecret, Secret};
use reqwest::StatusCode;

use crate::client::{Client, encode, has_status};
use crate::output::{self, Format, notice};
use crate::{input, values};

const SECRETS: &str = "/secrets";
/// The shortest value that the gateway removes from replies.
const MIN_SCRUBBED_BYTES: usize = 6;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a secret or change it. The value comes from stdin.
    ///
    /// The value must be in UTF-8, or in UTF-16 with a byte order mark. White space around it is
    /// removed.
    #[command(
        after_long_help = "Example:\n\n    dormouse secret set KEY --host a.example <key.txt"
    )]
    Set(SetArgs),
    /// List secrets, without their values.
    Ls(Format),
    /// Delete a secret.
    Rm {
        /// The secret's name.
        name: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Set(args) => set(client, args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { name } => client.delete(&secret_path(&name)).await,
    }
}

fn secret_path(name: &str) -> String {
    format!("{SECRETS}/{}", encode(name))
}

#[derive(Args)]
pub struct SetArgs {
    /// The secret's name, which is also the name of its environment variable in a sandbox.
    name: String,
    /// The only hosts that are ever sent the value. Leave it out to keep the hosts of an existing
    /// secret.
    #[arg(long, value_name = "HOST", num_args = 1.., value_delimiter = ',')]
    host: Vec<String>,
    /// Also swap the placeholder in URL queries, which servers tend to log. `--query=false` stops
    /// that.
    #[arg(long, value_name = "BOOL", require_equals = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    query: Option<bool>,
}

async fn set(client: &Client, args: SetArgs) -> anyhow::Result<()> {
    let path = secret_path(&args.name);
    let exists = match client.get::<Secret>(&path).await {
        Ok(_) => true,
        Err(error) if has_status(&error, StatusCode::NOT_FOUND) => false,
        Err(error) => return Err(error),
    };
    ensure!(
        exists || !args.host.is_empty(),
        "a new secret needs `--host HOST`: only those hosts are ever sent it"
    );

    let value = input::read_secret(&format!("the value of {}", args.name))?;
    let request = NewSecret {
        name: Some(args.name),
        value,
        metadata: None,
        hosts: values::if_given(args.host),
        query: args.query,
        randomized_placeholder: None,
    };
    let route = if exists { path.as_str() } else { SECRETS };
    client.post(route, &request).await?;

    if request.value.len() < MIN_SCRUBBED_BYTES {
        notice(format_args!(
            "a value under {MIN_SCRUBBED_BYTES} bytes is not taken out of replies that repeat it"
        ));
    }
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let secrets: Vec<Secret> = client.get(SECRETS).await?;
    output::list(format, &secrets, ["NAME", "HOSTS", "UPDATED"], |secret| {
        [
            secret.name.clone(),
            secret.hosts.join(","),
            secret.updated_at.clone(),
        ]
    });
    Ok(())
}

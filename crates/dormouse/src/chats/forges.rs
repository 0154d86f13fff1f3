//! `forge`: manages accounts at forges, and works out which repository the user means.

use anyhow::bail;
use clap::{Args, Subcommand};
use dormouse_api::repository::{Forge, NewCheckout, NewForge};

use crate::client::{Client, encode};
use crate::input;
use crate::output::{self, Format, note};

const FORGES: &str = "/api/v1/forges";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Connect an account, or replace its token. The token comes from stdin.
    Connect(ConnectArgs),
    /// List accounts, without their tokens.
    Ls(Format),
    /// Forget an account and its token.
    Rm {
        /// The forge's name, as `forge ls` shows it.
        name: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Connect(args) => connect(client, args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { name } => client.delete(&forge_path(&name)).await,
    }
}

pub fn forge_path(name: &str) -> String {
    format!("{FORGES}/{}", encode(name))
}

pub async fn fetch_all(client: &Client) -> anyhow::Result<Vec<Forge>> {
    client.get(FORGES).await
}

#[derive(Args)]
pub struct ConnectArgs {
    /// The address of the forge.
    #[arg(default_value = "github.com")]
    url: String,
    /// The author's name in commits [default: the account's name]
    #[arg(long, value_name = "NAME")]
    git_name: Option<String>,
    /// The author's email address in commits [default: the account's address]
    #[arg(long, value_name = "EMAIL")]
    git_email: Option<String>,
}

async fn connect(client: &Client, args: ConnectArgs) -> anyhow::Result<()> {
    let request = NewForge {
        token: input::read_secret("the token")?,
        url: Some(args.url),
        git_name: args.git_name,
        git_email: args.git_email,
    };
    let forge: Forge = client.post_and_read(FORGES, &request).await?;
    note(format_args!(
        "connected {} at {}; commits are by {} <{}>",
        forge.login, forge.name, forge.git_name, forge.git_email
    ));
    note("next: dormouse chat AGENT --repo OWNER/NAME");
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let forges = fetch_all(client).await?;
    let headings = ["NAME", "KIND", "LOGIN", "COMMITS AS"];
    output::list(format, &forges, headings, |forge| {
        [
            forge.name.clone(),
            forge.kind.to_string(),
            forge.login.clone(),
            format!("{} <{}>", forge.git_name, forge.git_email),
        ]
    });
    Ok(())
}

/// Works out which repository, at which of the connected forges, the user has named.
///
/// `typed` is `owner/name`, with or without a forge before it, or any URL that git would take.
pub async fn find_repository(
    client: &Client,
    typed: &str,
    branch: Option<String>,
) -> anyhow::Result<NewCheckout> {
    let forges = fetch_all(client).await?;
    let location = normalize(typed);

    let named = forges.iter().find_map(|forge| {
        let host = forge.url.trim_start_matches("https://");
        let path = location.strip_prefix(host)?.strip_prefix('/')?;
        Some((forge, path))
    });
    let is_owner_and_name = location.matches('/').count() == 1;
    let (forge, path) = match (named, forges.as_slice()) {
        (Some(named), _) => named,
        (None, [only]) if is_owner_and_name => (only, location.as_str()),
        (None, []) => bail!("no forge is connected; run `dormouse forge connect`"),
        (None, [first, ..]) => bail!(
            "`{typed}` does not say which repository; write it like `{}/owner/name`",
            first.url
        ),
    };

    // A URL that was copied from a browser may go on, as in `owner/name/tree/main`.
    let owner_and_name: Vec<&str> = path.split('/').take(2).collect();
    Ok(NewCheckout {
        forge: forge.name.clone(),
        name: owner_and_name.join("/"),
        branch,
    })
}

/// Reduces a repository's HTTPS or SSH address to `host/owner/name`.
fn normalize(typed: &str) -> String {
    let typed = typed.trim();
    let location = match typed.strip_prefix("git@") {
        Some(ssh_address) => ssh_address.replacen(':', "/", 1),
        None => {
            let address = typed.trim_start_matches("https://");
            address.trim_start_matches("www.").to_owned()
        }
    };
    let location = location.trim_end_matches('/');
    location.trim_end_matches(".git").to_owned()
}

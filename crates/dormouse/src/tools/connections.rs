//! Manages the connections that tools come from: MCP servers and mail accounts.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use dormouse_api::tools::{
    Connection, NewConnection, NewMailAccount, OAuthClient, Offer, Requirement,
};
use dormouse_api::units;
use reqwest::{Method, Response};

use crate::client::{Client, encode, notice_of};
use crate::output::{self, Format, line, note, notice};
use crate::sandboxes::copy::{self, RemotePath};
use crate::templates::built_in;
use crate::{input, terminal, values};

const CONNECTIONS: &str = "/api/v1/connections";
const LOGIN_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct AddArgs {
    /// A name for the connection. `github`, `notion`, `slack`, `stripe` and `calendar` need no URL.
    name: String,
    /// The URL of a remote MCP server. Without `--key`, you log in by OAuth if the server asks for
    /// that.
    #[arg(long, conflicts_with_all = ["address", "command"])]
    url: Option<String>,
    /// Read a key or an app password from stdin. For mail and GitHub, this is the default.
    #[arg(long)]
    key: bool,
    /// Send the key in this header, in place of `Authorization: Bearer`.
    #[arg(long, value_name = "NAME")]
    header: Option<String>,
    /// How long each call may take [default: `5m`]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    oauth: OAuthOptions,
    #[command(flatten)]
    mail: MailOptions,
    #[command(flatten)]
    local: LocalServerOptions,
    /// The command that starts a local MCP server, in a sandbox of its own. Put `--` before it.
    #[arg(last = true, value_name = "CMD", help_heading = None)]
    command: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "OAuth")]
struct OAuthOptions {
    /// The id of an OAuth client of your own.
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Read that client's secret from stdin.
    #[arg(long, requires = "client_id", conflicts_with = "key")]
    client_secret: bool,
    /// The scope to ask for [default: discovered from the server]
    #[arg(long)]
    scope: Option<String>,
    /// The page at which you log in [default: discovered from the server]
    #[arg(long, value_name = "URL")]
    authorization_url: Option<String>,
    /// The endpoint that issues tokens [default: discovered from the server]
    #[arg(long, value_name = "URL")]
    token_url: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Mail")]
struct MailOptions {
    /// The address of the mail account.
    #[arg(long, conflicts_with = "command")]
    address: Option<String>,
    /// The user name to log in with [default: the address]
    #[arg(long, requires = "address")]
    user: Option<String>,
    /// The IMAP server [default: known for Gmail, iCloud, Fastmail, Outlook and Yahoo]
    #[arg(long, value_name = "HOST[:PORT]", requires = "address")]
    imap: Option<String>,
    /// The SMTP server [default: known for Gmail, iCloud, Fastmail, Outlook and Yahoo]
    #[arg(long, value_name = "HOST[:PORT]", requires = "address")]
    smtp: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "A local server")]
struct LocalServerOptions {
    /// The template of the server's sandbox [default: `base`]
    #[arg(short, long)]
    template: Option<String>,
    /// A folder with the server's files, which is copied to its sandbox as `~/server`.
    #[arg(long, requires = "command")]
    dir: Option<PathBuf>,
    /// A rule for what the server may reach, besides the hosts of its secrets.
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<String>,
    /// Give the server a secret. The environment variable of that name holds a placeholder.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    secret: Vec<String>,
    /// Set an environment variable for the server.
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::assignment)]
    env: Vec<(String, String)>,
}

impl AddArgs {
    /// Whether the name is meant as one of the services that the server offers by name, since no
    /// other option says what to connect to.
    fn names_an_offer(&self) -> bool {
        let is_custom_mail = self.mail.address.is_some() && self.name != "mail";
        self.url.is_none() && self.command.is_empty() && !is_custom_mail
    }
}

fn connection_path(name: &str) -> String {
    format!("{CONNECTIONS}/{}", encode(name))
}

pub async fn add(client: &Client, args: AddArgs) -> anyhow::Result<()> {
    let is_offer = args.names_an_offer();
    let offers: Vec<Offer> = client.get("/api/v1/offers").await?;
    let offer_needs = offers
        .iter()
        .find(|offer| is_offer && offer.name == args.name)
        .map(|offer| offer.needs);
    let key = read_key(&args, offer_needs)?;
    let client_secret = read_client_secret(&args.oauth, offer_needs)?;

    let server_files = args.local.dir.map(fs_err::canonicalize).transpose()?;
    if !args.command.is_empty() {
        let template = args.local.template.as_deref().unwrap_or("base");
        built_in::ensure_built(client, Some(template)).await?;
    }

    let request = NewConnection {
        offer: is_offer.then(|| args.name.clone()),
        url: args.url,
        command: args.command,
        mail: mail_account(args.mail),
        key,
        header: args.header,
        oauth: OAuthClient {
            client_id: args.oauth.client_id,
            client_secret,
            scope: args.oauth.scope,
            authorization_url: args.oauth.authorization_url,
            token_url: args.oauth.token_url,
        },
        template: args.local.template,
        allow: args.local.allow,
        secrets: args.local.secret,
        env: args.local.env.into_iter().collect(),
        timeout_seconds: args.timeout.map(|timeout| timeout.as_secs()),
    };
    let response = client.put(&connection_path(&args.name), &request).await?;
    print_notice(&response);
    let connection: Connection = response.json().await?;

    if let (Some(folder), Some(sandbox)) = (server_files, &connection.sandbox) {
        let destination = RemotePath {
            sandbox,
            path: OsStr::new("server"),
            user: None,
        };
        copy::copy_in(client, folder, destination).await?;
    }
    connect(client, &args.name).await
}

/// Reads a key or an app password from stdin, if this connection needs one.
fn read_key(args: &AddArgs, offer_needs: Option<Requirement>) -> anyhow::Result<Option<String>> {
    let is_mail = args.mail.address.is_some();
    let is_requested = args.key || args.header.is_some();
    let is_usual =
        args.oauth.client_id.is_none() && (is_mail || offer_needs == Some(Requirement::Key));
    if !is_requested && !is_usual {
        return Ok(None);
    }
    let what = if is_mail {
        "the app password"
    } else {
        "the key"
    };
    input::read_secret(what).map(Some)
}

/// Reads the OAuth client's secret from stdin, if this connection needs one.
fn read_client_secret(
    oauth: &OAuthOptions,
    offer_needs: Option<Requirement>,
) -> anyhow::Result<Option<String>> {
    let is_usual = oauth.client_id.is_some() && offer_needs == Some(Requirement::OAuthClient);
    if !oauth.client_secret && !is_usual {
        return Ok(None);
    }
    input::read_secret("the client's secret").map(Some)
}

fn mail_account(options: MailOptions) -> Option<NewMailAccount> {
    Some(NewMailAccount {
        address: options.address?,
        user: options.user,
        imap: options.imap,
        smtp: options.smtp,
    })
}

pub async fn connect(client: &Client, name: &str) -> anyhow::Result<()> {
    let path = format!("{}/connect", connection_path(name));
    let mut connection: Connection = client.post_and_read(&path, &()).await?;

    if let Some(link) = connection.sign_in.take() {
        note("open this link within 15 minutes, and sign in:");
        line(link);
        if !terminal::is_interactive() {
            return Ok(());
        }
        connection = wait_for_login(client, name, connection.problem).await?;
    }

    if let Some(problem) = connection.problem {
        bail!(
            "{name} does not work: {problem}\n\
             it is kept, so mend that and run `dormouse tool connect {name}`, or add it again"
        );
    }
    note(format_args!(
        "{name} is connected, with {} tools; `dormouse tool call help {name}` lists them",
        connection.tools
    ));
    Ok(())
}

/// Polls a connection until its problem is no longer `while_waiting`, which is what it reports
/// until the user has logged in.
async fn wait_for_login(
    client: &Client,
    name: &str,
    while_waiting: Option<String>,
) -> anyhow::Result<Connection> {
    loop {
        tokio::time::sleep(LOGIN_POLL_INTERVAL).await;
        let connections: Vec<Connection> = client.get(CONNECTIONS).await?;
        let connection = connections
            .into_iter()
            .find(|connection| connection.name == name)
            .context("it has been removed")?;
        if connection.problem != while_waiting {
            return Ok(connection);
        }
    }
}

pub async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let connections: Vec<Connection> = client.get(CONNECTIONS).await?;
    let headings = ["NAME", "KIND", "TOOLS", "TARGET", "PROBLEM"];
    output::list(format, &connections, headings, |connection| {
        [
            connection.name.clone(),
            connection.kind.to_string(),
            connection.tools.to_string(),
            connection.target.clone(),
            connection.problem.clone().unwrap_or_default(),
        ]
    });
    Ok(())
}

pub async fn remove(client: &Client, name: &str) -> anyhow::Result<()> {
    let request = client.request(Method::DELETE, &connection_path(name));
    print_notice(&client.send(request).await?);
    Ok(())
}

/// Says where the files of a local server are kept, if it has been replaced or removed.
fn print_notice(response: &Response) {
    if let Some(text) = notice_of(response) {
        notice(text);
    }
}

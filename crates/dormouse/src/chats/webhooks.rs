//! `webhook`: lets signed HTTP requests send messages to a chat.

use clap::{Args, Subcommand};
use dormouse_api::automation::{NewWebhook, Webhook};

use super::{MESSAGE_CHARS, chat_path};
use crate::client::{Client, encode};
use crate::output::{self, Format, line};

const WEBHOOKS: &str = "/api/v1/webhooks";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Add a webhook, and print its URL and then its secret. The secret is not shown again.
    Add(AddArgs),
    /// List webhooks.
    Ls(Format),
    /// Delete a webhook.
    Rm {
        /// The webhook's id.
        id: String,
    },
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(args) => add(client, args).await,
        Command::Ls(format) => list(client, format).await,
        Command::Rm { id } => client.delete(&format!("{WEBHOOKS}/{}", encode(id))).await,
    }
}

#[derive(Args)]
pub struct AddArgs {
    /// The id of the chat that gets the message.
    chat: String,
    /// The message to send. The body of each request is attached to it as a file.
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: String,
    #[command(flatten)]
    format: Format,
}

async fn add(client: &Client, args: AddArgs) -> anyhow::Result<()> {
    let path = format!("{}/webhooks", chat_path(&args.chat));
    let request = NewWebhook { text: args.message };
    let webhook: Webhook = client.post_and_read(&path, &request).await?;
    if args.format.json {
        output::json(&webhook);
    } else {
        let secret = webhook.secret.unwrap_or_default();
        line(format_args!("{}\n{secret}", webhook.url));
    }
    Ok(())
}

async fn list(client: &Client, format: Format) -> anyhow::Result<()> {
    let webhooks: Vec<Webhook> = client.get(WEBHOOKS).await?;
    let headings = ["ID", "CHAT", "URL", "MESSAGE"];
    let cells = |webhook: &Webhook| {
        [
            webhook.id.clone(),
            webhook.chat.clone(),
            webhook.url.clone(),
            output::first_chars(&webhook.text, MESSAGE_CHARS),
        ]
    };
    let end_user = |webhook: &Webhook| webhook.end_user.clone();
    output::list_with_end_users(format, &webhooks, headings, cells, end_user);
    Ok(())
}

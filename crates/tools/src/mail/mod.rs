//! The tools of a mail account, over IMAP and SMTP and always with verified TLS.
//!
//! An agent reads mail only through `screen`, which withholds messages with sign-in secrets.

mod account;
mod address;
mod code;
mod draft;
mod folder;
mod imap;
mod list;
mod message;
pub mod relayed;
mod screen;
mod smtp;
mod stream;
mod tools;

use std::time::Duration;

pub use self::account::{Account, Login, Secret};
use self::folder::INBOX;
use self::imap::Mailbox;
pub use self::tools::tools;
use crate::reply::{Audience, ConnectionError, Reply};
use crate::tool::Input;

/// The usual name of a mail connection, under which the tools are listed until there is one.
pub const NAME: &str = "mail";
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

/// Logs in to both of an account's servers.
pub async fn check(login: &Login<'_>) -> Result<(), ConnectionError> {
    match tokio::time::timeout(CHECK_TIMEOUT, log_in_to_both(login)).await {
        Ok(result) => result,
        Err(_) => Err(ConnectionError::failed(
            "its servers gave no answer in a minute; check their ports",
        )),
    }
}

async fn log_in_to_both(login: &Login<'_>) -> Result<(), ConnectionError> {
    let mailbox = Mailbox::open(login).await;
    let transport = smtp::open(login).await;
    mailbox?;
    transport?;
    Ok(())
}

/// Carries out one of the [`tools()`].
pub async fn call(
    login: &Login<'_>,
    action: &str,
    input: &Input,
    reader: Audience,
    timeout: Duration,
) -> Result<Reply, ConnectionError> {
    if action == "send" {
        let output = smtp::send(login, input, timeout).await?;
        return Ok(Reply::from(output));
    }
    let work = call_imap(login, action, input, reader, timeout);
    match tokio::time::timeout(timeout, work).await {
        Ok(result) => result,
        Err(_) => Err(ConnectionError::Unknown(no_answer(timeout))),
    }
}

async fn call_imap(
    login: &Login<'_>,
    action: &str,
    input: &Input,
    reader: Audience,
    timeout: Duration,
) -> Result<Reply, ConnectionError> {
    let folder = input.maybe("folder").unwrap_or(INBOX);
    let uid = input.number("uid").unwrap_or_default();
    let mut mailbox = Mailbox::open(login).await?;

    let output = match action {
        "code" => return code::wait(&mut mailbox, input, timeout / 2).await,
        "read" => return read(&mut mailbox, folder, uid, input, reader).await,
        "folders" => mailbox.describe_folders().await?,
        "list" => list::list(&mut mailbox, folder, input, reader).await?,
        "mark" => mailbox.mark(folder, uid, input.flag("unread")).await?,
        "move" => mailbox.move_to(folder, uid, input.text("to")).await?,
        "delete" => mailbox.move_to_trash(folder, uid).await?,
        _ => {
            return Err(ConnectionError::Failed(format!(
                "there is no action `{action}`"
            )));
        }
    };
    Ok(Reply::from(output))
}

async fn read(
    mailbox: &mut Mailbox,
    folder: &str,
    uid: u64,
    input: &Input,
    reader: Audience,
) -> Result<Reply, ConnectionError> {
    let bytes = mailbox.fetch_message(folder, uid).await?;
    let is_withheld = reader == Audience::Agent && holds_secret(&bytes).await;
    if is_withheld && !input.flag("reveal") {
        return Ok(Reply::from(message::withheld(uid, &bytes)));
    }

    let mut output = message::read(uid, &bytes);
    if !input.flag("attachments") {
        output.files.clear();
    }
    let secret_message = is_withheld.then(|| message::identify(folder, uid, &bytes));
    Ok(Reply {
        output,
        secret_message,
    })
}

/// Screens a message off the runtime's threads, since a long one takes a while. A message that
/// cannot be screened counts as secret.
async fn holds_secret(bytes: &[u8]) -> bool {
    let bytes = bytes.to_vec();
    let screening = move || screen::holds_secret(&message::parse(&bytes));
    tokio::task::spawn_blocking(screening).await.unwrap_or(true)
}

fn no_answer(timeout: Duration) -> String {
    format!("the mail server gave no answer in {} s", timeout.as_secs())
}

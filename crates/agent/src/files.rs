//! Adds files to a chat within its owner's quota, and copies them into its sandbox.

use dormouse_base::ChatId;
use dormouse_chat::{Chat, File, Files};
use dormouse_link::message::Transfer;
use dormouse_sandbox::Lease;

use crate::context::Context;
use crate::error::Error;

const UPLOADS: &str = "/home/user/uploads";

/// Stores a file in a chat. It is durable when this returns.
pub async fn add(
    context: &Context,
    chat: &ChatId,
    name: &str,
    content: Vec<u8>,
) -> Result<File, Error> {
    let space = Files::space_needed(&content)?;
    let owner = context.chats.by_id(chat).await?.owner;
    let _reservation = context.sandboxes.reserve_storage(&owner, space).await?;
    Ok(context.files.add(chat, name, content).await?)
}

/// The path at which the agent finds a file that came with a message.
pub(crate) fn path_in_sandbox(file: &File) -> String {
    format!("{UPLOADS}/{}/{}", &file.id[..8], file.name)
}

pub(crate) async fn copy_into_sandbox(
    context: &Context,
    chat: &Chat,
    files: &[File],
    lease: &Lease,
) -> Result<(), Error> {
    for file in files {
        let transfer = Transfer {
            path: path_in_sandbox(file).into_bytes().into(),
            user: lease.sandbox.spec.user.clone(),
            ..Transfer::default()
        };
        let content = context.files.open(&chat.id, &file.id).await?;
        lease.guest.upload(transfer, content).await?;
    }
    Ok(())
}

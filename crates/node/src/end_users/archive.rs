//! Writes the tar that is an end user's export.
//!
//! | Entry | Holds |
//! |---|---|
//! | `end-user.json` | The end user's id and sandboxes |
//! | `calls.json` | Their calls of tools, if they have any |
//! | `browser.json` | Lists of their vault items, profiles, grants and guidance, if they have any |
//! | `memory.bundle`, `observations/`, `unsaved/` | Their memory, if they have one |
//! | `chats/ID/events.jsonl`, `chats/ID/files/` | Each of their chats |

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::sync::Arc;

use anyhow::Result;
use dormouse_base::{ChatId, EndUserId, UserId};
use dormouse_chat::Chat;
use dormouse_memory::Memory;
use dormouse_store::{CallFilter, Principal};
use serde::Serialize;
use serde_json::json;

use crate::{Node, sandbox_view, tool_calls};

/// Whom an export is about, and the things of theirs that the caller has looked up already.
pub(super) struct Contents<'a> {
    pub owner: &'a UserId,
    pub end_user: &'a EndUserId,
    pub memory: Option<Arc<Memory>>,
    pub chats: Vec<Chat>,
}

/// Writes the tar to a temporary file, and returns that file rewound.
pub(super) async fn write(node: &Node, contents: Contents<'_>) -> Result<File> {
    let Contents {
        owner,
        end_user,
        memory,
        chats,
    } = contents;
    let mut archive = Archive(tar::Builder::new(temporary_file(node)?));

    add_sandboxes(&mut archive, node, owner, end_user)?;
    add_calls(&mut archive, node, owner, end_user).await?;
    add_browser_data(&mut archive, node, owner, end_user).await?;
    if let Some(memory) = &memory {
        add_memory(&mut archive, memory).await?;
    }
    for chat in &chats {
        add_events(&mut archive, node, &chat.id).await?;
        add_chat_files(&mut archive, node, &chat.id)?;
    }

    Ok(archive.finish()?)
}

fn temporary_file(node: &Node) -> io::Result<File> {
    tempfile::tempfile_in(&node.home.root)
}

fn add_sandboxes(
    archive: &mut Archive,
    node: &Node,
    owner: &UserId,
    end_user: &EndUserId,
) -> Result<()> {
    let mut sandboxes = Vec::new();
    for sandbox in node.sandboxes.list(owner) {
        if sandbox.spec.end_user().as_ref() == Some(end_user) {
            sandboxes.push(sandbox_view::describe(&sandbox));
        }
    }
    let summary = json!({"id": end_user, "sandboxes": sandboxes});
    archive.add_json("end-user.json", &summary)
}

async fn add_calls(
    archive: &mut Archive,
    node: &Node,
    owner: &UserId,
    end_user: &EndUserId,
) -> Result<()> {
    let filter = CallFilter {
        end_user: Some(end_user),
        ..CallFilter::default()
    };
    let calls = node.tools.calls(owner, filter, u32::MAX).await?;
    if calls.is_empty() {
        return Ok(());
    }

    let calls: Vec<_> = calls.into_iter().map(tool_calls::describe).collect();
    archive.add_json("calls.json", &calls)
}

async fn add_browser_data(
    archive: &mut Archive,
    node: &Node,
    owner: &UserId,
    end_user: &EndUserId,
) -> Result<()> {
    let holders = node.store.end_users_with_sealed_records(owner).await?;
    if !holders.iter().any(|holder| holder == end_user) {
        return Ok(());
    }

    let principal = Principal {
        owner: owner.clone(),
        end_user: Some(end_user.clone()),
    };
    let vault = node.browsers.vault.list(&principal, None, None).await?;
    let profiles = node.browsers.profiles(&principal).await?;
    let grants = node.browsers.grants(&principal).await?;
    let guidance = node.browsers.guidance.export(&principal).await?;

    let data = json!({
        "vault": vault,
        "profiles": profiles,
        "grants": grants,
        "guidance": guidance,
    });
    archive.add_json("browser.json", &data)
}

async fn add_memory(archive: &mut Archive, memory: &Memory) -> Result<()> {
    let bundle = memory.bundle(&memory.head()).await?;
    archive.add_file("memory.bundle", bundle)?;
    memory
        .export_observations(|name, batch| archive.add_file(&format!("observations/{name}"), batch))
        .await?;
    memory
        .export_unsaved(|name, file| archive.add_file(&format!("unsaved/{name}"), file))
        .await?;
    Ok(())
}

async fn add_events(archive: &mut Archive, node: &Node, chat: &ChatId) -> Result<()> {
    // A tar entry starts with its size, so the lines go to a file of their own first.
    let mut lines = BufWriter::new(temporary_file(node)?);
    let mut after = 0;
    loop {
        let page = node.agent.log.read(chat, after).await?;
        if page.is_empty() {
            break;
        }
        for entry in page {
            let line = json!({"seq": entry.seq, "time": entry.time, "event": entry.body});
            writeln!(lines, "{line}")?;
            after = entry.seq;
        }
    }

    archive.add_file(&format!("chats/{chat}/events.jsonl"), lines.into_inner()?)?;
    Ok(())
}

fn add_chat_files(archive: &mut Archive, node: &Node, chat: &ChatId) -> Result<()> {
    // A chat to which no file was ever sent has no folder.
    let Ok(entries) = std::fs::read_dir(node.agent.files.folder_of(chat)) else {
        return Ok(());
    };
    for entry in entries.flatten() {
        let name = format!("chats/{chat}/files/{}", entry.file_name().display());
        archive.add_file(&name, File::open(entry.path())?)?;
    }
    Ok(())
}

/// A tar that is being written to a file.
struct Archive(tar::Builder<File>);

impl Archive {
    fn add(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o600);
        header.set_mtime(dormouse_base::now().unsigned_abs() / 1000);
        tokio::task::block_in_place(|| self.0.append_data(&mut header, name, content))
    }

    fn add_json(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec_pretty(value)?;
        self.add(name, json.len() as u64, json.as_slice())?;
        Ok(())
    }

    /// Adds the whole of `file`, wherever its position is.
    fn add_file(&mut self, name: &str, mut file: File) -> io::Result<()> {
        file.rewind()?;
        let size = file.metadata()?.len();
        self.add(name, size, file)
    }

    fn finish(self) -> io::Result<File> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        Ok(file)
    }
}

//! One session with an IMAP server.

use std::cmp::Reverse;

use async_imap::error::Error as ImapError;
use async_imap::imap_proto::{MailboxDatum, Response, Status};
use async_imap::types::Fetch;
use async_imap::{Authenticator, Client, Session};
use dormouse_base::clip;
use dormouse_gateway::{Host, Io};
use futures_util::TryStreamExt;
use serde_json::json;

use super::account::{IMAP_TLS_PORT, Login, Secret};
use super::folder::{Folder, FolderKind, INBOX};
use super::stream::{DebugSocket, limit_reads};
use crate::reply::ConnectionError;
use crate::tool::Output;

pub const MAX_MESSAGE_BYTES: u32 = 25 << 20;
/// The most bytes that the server may send in one session.
const MAX_SESSION_BYTES: u64 = 64 << 20;
const MAX_QUOTED_BYTES: usize = 1000;

impl From<ImapError> for ConnectionError {
    fn from(error: ImapError) -> Self {
        let reason = explain(&error);
        match error {
            ImapError::Io(_) | ImapError::ConnectionLost => Self::Unknown(reason),
            _ => Self::Failed(reason),
        }
    }
}

fn explain(error: &ImapError) -> String {
    format!("IMAP failed: {}", clip(&error.to_string(), 400))
}

/// Makes a text safe as a command's argument: in quotes, or as a literal if it is not ASCII.
pub fn quote(text: &str) -> String {
    let text = clip(&text.replace(char::is_control, " "), MAX_QUOTED_BYTES);
    if !text.is_ascii() {
        return format!("{{{}+}}\r\n{text}", text.len());
    }
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{escaped}\"")
}

/// Answers the first SASL challenge. A second one is the server's error, and wants an empty answer.
struct SingleResponse(String);

impl Authenticator for SingleResponse {
    type Response = String;

    fn process(&mut self, _challenge: &[u8]) -> String {
        std::mem::take(&mut self.0)
    }
}

/// Connects to the account's IMAP server, and starts TLS.
async fn connect(login: &Login<'_>) -> Result<Client<DebugSocket>, ConnectionError> {
    let (host, port) = &login.account.imap;
    let host: Host = host.parse().map_err(ConnectionError::failed)?;
    let server = format!("{host}:{port}");
    let dialed = login.gateway.dial(&host, *port).await;
    let socket = limit_reads(dialed.map_err(ConnectionError::failed)?, MAX_SESSION_BYTES);

    if *port == IMAP_TLS_PORT {
        let secured = login.gateway.secure(socket, &host).await;
        return read_greeting(secured.map_err(ConnectionError::failed)?, &server).await;
    }

    let mut plain = read_greeting(socket, &server).await?;
    let agreed = plain.run_command_and_check_ok("STARTTLS", None).await;
    if agreed.is_err() {
        let reason = format!("{server} does not offer STARTTLS");
        return Err(ConnectionError::Failed(reason));
    }
    let DebugSocket(socket) = plain.into_inner();
    let secured = login.gateway.secure(socket, &host).await;
    let socket = secured.map_err(ConnectionError::failed)?;
    Ok(Client::new(DebugSocket(socket)))
}

async fn read_greeting(
    socket: Box<dyn Io>,
    server: &str,
) -> Result<Client<DebugSocket>, ConnectionError> {
    let mut client = Client::new(DebugSocket(socket));
    let has_greeted = matches!(client.read_response().await, Ok(Some(_)));
    if !has_greeted {
        let reason = format!("{server} does not speak IMAP");
        return Err(ConnectionError::Failed(reason));
    }
    Ok(client)
}

/// How a folder is opened.
enum Access {
    ReadOnly,
    ReadWrite,
}

/// A session that has logged in.
pub struct Mailbox {
    session: Session<DebugSocket>,
}

impl Mailbox {
    pub async fn open(login: &Login<'_>) -> Result<Self, ConnectionError> {
        let client = connect(login).await?;
        let user = &login.account.user;
        let logged_in = match &login.secret {
            Secret::Token(token) => {
                let response =
                    SingleResponse(format!("user={user}\x01auth=Bearer {token}\x01\x01"));
                client.authenticate("XOAUTH2", response).await
            }
            Secret::Password(password) if password.is_ascii() => client.login(user, password).await,
            Secret::Password(password) => {
                let response = SingleResponse(format!("\0{user}\0{password}"));
                client.authenticate("PLAIN", response).await
            }
        };
        match logged_in {
            Ok(session) => Ok(Self { session }),
            Err((ImapError::No(_), _client)) => Err(ConnectionError::unauthorized()),
            Err((error, _client)) => Err(ConnectionError::Failed(explain(&error))),
        }
    }

    async fn folders(&mut self) -> Result<Vec<Folder>, ConnectionError> {
        let listing = self.session.list(Some(""), Some("*")).await?;
        Ok(listing.map_ok(Folder::from_listing).try_collect().await?)
    }

    /// Finds a folder by its name in any case, or else by its kind, such as `trash`.
    async fn find_folder(&mut self, name: &str) -> Result<Folder, ConnectionError> {
        if name.eq_ignore_ascii_case(INBOX) {
            return Ok(Folder::inbox());
        }
        let mut folders = self.folders().await?;

        let wanted = name.to_lowercase();
        let has_name = |folder: &Folder| folder.name.to_lowercase() == wanted;
        let has_kind = |folder: &Folder| folder.kind.is_some_and(|kind| kind.name() == wanted);
        let by_name = folders.iter().position(has_name);
        match by_name.or_else(|| folders.iter().position(has_kind)) {
            Some(index) => Ok(folders.swap_remove(index)),
            None => Err(ConnectionError::Failed(format!(
                "there is no folder `{}`; `folders` lists them",
                clip(name, 80)
            ))),
        }
    }

    pub async fn describe_folders(&mut self) -> Result<Output, ConnectionError> {
        let mut entries = Vec::new();
        for folder in self.folders().await? {
            let kind = folder.kind.map(FolderKind::name);
            entries.push(json!({"name": folder.name, "kind": kind}));
        }
        Ok(Output::list(entries, "There is no folder."))
    }

    /// Opens a folder for reading.
    pub async fn examine(&mut self, folder: &str) -> Result<(), ConnectionError> {
        let folder = self.find_folder(folder).await?;
        self.session.examine(&folder.raw_name).await?;
        Ok(())
    }

    /// The uids of the messages in the open folder that match, newest first.
    ///
    /// The client's own search is not used, since it takes a refusal for no match.
    pub async fn search(&mut self, query: &str) -> Result<Vec<u32>, ConnectionError> {
        let charset = if query.is_ascii() {
            ""
        } else {
            "CHARSET UTF-8 "
        };
        let command = format!("UID SEARCH {charset}{query}");
        let request_id = self.session.run_command(command).await?;

        let mut uids: Vec<u32> = Vec::new();
        loop {
            let received = self.session.read_response().await;
            let Some(response) = received.map_err(ConnectionError::failed)? else {
                return Err(ConnectionError::failed("the mail server hung up"));
            };
            match response.parsed() {
                Response::MailboxData(MailboxDatum::Search(found)) => uids.extend(found),
                Response::Done {
                    tag,
                    status: Status::Ok,
                    ..
                } if *tag == request_id => break,
                Response::Done { outcome, .. } => {
                    let detail = clip(&format!("{outcome:?}"), 400);
                    let reason = format!("the search was refused: {detail}");
                    return Err(ConnectionError::Failed(reason));
                }
                _ => {}
            }
        }
        uids.sort_unstable_by_key(|uid| Reverse(*uid));
        Ok(uids)
    }

    /// The headers of the newest messages in a folder that match.
    pub async fn search_headers(
        &mut self,
        folder: &str,
        query: &str,
        limit: usize,
    ) -> Result<Vec<Fetch>, ConnectionError> {
        self.examine(folder).await?;
        let mut uids = self.search(query).await?;
        uids.truncate(limit);
        self.fetch_sections(&uids, "[HEADER]").await
    }

    /// The first `length` bytes of each of these messages in the open folder, newest first.
    pub async fn fetch_beginnings(
        &mut self,
        uids: &[u32],
        length: u32,
    ) -> Result<Vec<Fetch>, ConnectionError> {
        self.fetch_sections(uids, &format!("[]<0.{length}>")).await
    }

    /// One section of each of these messages in the open folder, with its flags and its date.
    async fn fetch_sections(
        &mut self,
        uids: &[u32],
        section: &str,
    ) -> Result<Vec<Fetch>, ConnectionError> {
        if uids.is_empty() {
            return Ok(Vec::new());
        }
        let uids: Vec<String> = uids.iter().map(u32::to_string).collect();
        let items = format!("(UID FLAGS INTERNALDATE BODY.PEEK{section})");
        let mut messages = self.fetch(&uids.join(","), &items).await?;

        // The server may also report changes of flags that nobody asked about.
        messages.retain(|message| {
            let has_content = message.header().is_some() || message.body().is_some();
            message.uid.is_some() && has_content
        });
        messages.sort_by_key(|message| Reverse(message.uid));
        Ok(messages)
    }

    async fn fetch(&mut self, uids: &str, items: &str) -> Result<Vec<Fetch>, ConnectionError> {
        let messages = self.session.uid_fetch(uids, items).await?;
        Ok(messages.try_collect().await?)
    }

    /// Opens a message's folder, checks that the message is there, and returns its size.
    async fn locate(
        &mut self,
        folder: &str,
        uid: u64,
        access: Access,
    ) -> Result<u32, ConnectionError> {
        let folder = self.find_folder(folder).await?;
        match access {
            Access::ReadOnly => self.session.examine(&folder.raw_name).await?,
            Access::ReadWrite => self.session.select(&folder.raw_name).await?,
        };

        // A uid of 0 would be a syntax error, and not just a missing message.
        let valid_uid = uid.max(1).to_string();
        let messages = self.fetch(&valid_uid, "(UID RFC822.SIZE)").await?;
        let message = messages
            .iter()
            .find(|message| message.uid.map(u64::from) == Some(uid));
        let Some(size) = message.and_then(|message| message.size) else {
            let reason = format!("{} has no message with the uid {uid}", folder.name);
            return Err(ConnectionError::Failed(reason));
        };
        Ok(size)
    }

    /// A whole message. It stays unread.
    pub async fn fetch_message(
        &mut self,
        folder: &str,
        uid: u64,
    ) -> Result<Vec<u8>, ConnectionError> {
        let size = self.locate(folder, uid, Access::ReadOnly).await?;
        if size > MAX_MESSAGE_BYTES {
            let reason = format!("the message is over {} MiB", MAX_MESSAGE_BYTES >> 20);
            return Err(ConnectionError::Failed(reason));
        }
        let fetched = self.fetch(&uid.to_string(), "BODY.PEEK[]").await?;
        match fetched.iter().find_map(Fetch::body) {
            Some(bytes) => Ok(bytes.to_vec()),
            None => Err(ConnectionError::failed(
                "the mail server did not give the message",
            )),
        }
    }

    /// Runs a command whose only answer is whether it has worked.
    async fn run(&mut self, command: String) -> Result<(), ConnectionError> {
        Ok(self.session.run_command_and_check_ok(command).await?)
    }

    pub async fn mark(
        &mut self,
        folder: &str,
        uid: u64,
        is_unread: bool,
    ) -> Result<Output, ConnectionError> {
        self.locate(folder, uid, Access::ReadWrite).await?;
        let change = if is_unread { "-FLAGS" } else { "+FLAGS" };
        let command = format!(r"UID STORE {uid} {change} (\Seen)");
        self.run(command).await?;
        let value = json!({"uid": uid, "unread": is_unread});
        Ok(Output::new("Marked.", value))
    }

    /// Moves a message, but not to a folder that empties itself. That would be a deletion, which
    /// asks the owner.
    pub async fn move_to(
        &mut self,
        folder: &str,
        uid: u64,
        to: &str,
    ) -> Result<Output, ConnectionError> {
        let target = self.find_folder(to).await?;
        if matches!(target.kind, Some(FolderKind::Trash | FolderKind::Junk)) {
            return Err(ConnectionError::failed(
                "that would delete it; use `delete`",
            ));
        }
        self.transfer(folder, uid, &target).await
    }

    pub async fn move_to_trash(
        &mut self,
        folder: &str,
        uid: u64,
    ) -> Result<Output, ConnectionError> {
        let trash = self.find_folder(FolderKind::Trash.name()).await?;
        self.transfer(folder, uid, &trash).await
    }

    async fn transfer(
        &mut self,
        folder: &str,
        uid: u64,
        target: &Folder,
    ) -> Result<Output, ConnectionError> {
        self.locate(folder, uid, Access::ReadWrite).await?;
        let can_move = self.session.capabilities().await?.has_str("MOVE");
        if can_move {
            self.session
                .uid_mv(uid.to_string(), &target.raw_name)
                .await?;
        } else {
            self.copy_then_delete(uid, target).await?;
        }
        let text = format!("Moved to {}.", target.name);
        Ok(Output::new(text, json!({"folder": target.name})))
    }

    async fn copy_then_delete(&mut self, uid: u64, target: &Folder) -> Result<(), ConnectionError> {
        let name = quote(&target.raw_name);
        self.run(format!("UID COPY {uid} {name}")).await?;
        self.run(format!(r"UID STORE {uid} +FLAGS (\Deleted)"))
            .await?;
        // If this fails, the message stays where it was, marked as deleted.
        let _ = self.run(format!("UID EXPUNGE {uid}")).await;
        Ok(())
    }

    /// Puts a copy of a message among the sent mail, unless the provider has done that.
    pub async fn file_as_sent(
        &mut self,
        message_id: &str,
        message: &[u8],
    ) -> Result<(), ConnectionError> {
        let sent = self.find_folder(FolderKind::Sent.name()).await?;
        let query = format!("HEADER Message-ID {}", quote(message_id));
        let copies = self.search_headers(&sent.name, &query, 1).await?;
        if copies.is_empty() {
            self.session
                .append(&sent.raw_name, Some(r"(\Seen)"), None, message)
                .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_never_a_command() {
        assert_eq!(quote("a\"\r\nx LOGOUT"), r#""a\"  x LOGOUT""#);
    }

    #[test]
    fn text_beyond_ascii_is_a_literal() {
        assert_eq!(quote("é"), "{2+}\r\né");
    }
}

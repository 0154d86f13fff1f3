//! One session with an IMAP server.

use async_imap::imap_proto::{MailboxDatum, NameAttribute, Response, Status};
use async_imap::types::Fetch;
use async_imap::{Authenticator, Client, Session};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use dormouse_gateway::{Host, Io};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::Login;
use crate::mcp::Trouble;
use crate::{Output, clip};

const TLS_PORT: u16 = 993;
pub const MAX_MESSAGE: u32 = 25 << 20;
/// Of all that the server says in one session.
const MAX_READ: u64 = 64 << 20;

/// The client wants a stream that it can print.
struct Wire(Box<dyn Io>);

impl std::fmt::Debug for Wire {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Wire")
    }
}

type Polled<T> = std::task::Poll<std::io::Result<T>>;

impl AsyncRead for Wire {
    fn poll_read(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        std::pin::Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
        bytes: &[u8],
    ) -> Polled<usize> {
        std::pin::Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> Polled<()> {
        std::pin::Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut std::task::Context<'_>,
    ) -> Polled<()> {
        std::pin::Pin::new(&mut self.0).poll_shutdown(context)
    }
}

pub fn bounded(socket: Box<dyn Io>, limit: u64) -> Box<dyn Io> {
    let (from, to) = tokio::io::split(socket);
    Box::new(tokio::io::join(from.take(limit), to))
}

/// A second challenge is the server's error, and wants an empty answer.
struct Once(String);

impl Authenticator for Once {
    type Response = String;

    fn process(&mut self, _: &[u8]) -> String {
        std::mem::take(&mut self.0)
    }
}

impl From<async_imap::error::Error> for Trouble {
    fn from(error: async_imap::error::Error) -> Self {
        let why = format!("IMAP failed: {}", clip(&error.to_string(), 400));
        if matches!(
            error,
            async_imap::error::Error::Io(_) | async_imap::error::Error::ConnectionLost
        ) {
            Self::Unknown(why)
        } else {
            Self::Failed(why)
        }
    }
}

struct Folder {
    /// As the server spells it.
    raw: String,
    name: String,
    /// `sent`, `trash` or `junk`.
    kind: Option<&'static str>,
}

/// Folders' names are in IMAP's own kind of UTF-7.
fn decode_name(raw: &str) -> String {
    let shifted = |part: &str| {
        let (coded, rest) = part.split_once('-')?;
        let bytes = BASE64_STANDARD_NO_PAD
            .decode(coded.replace(',', "/"))
            .ok()?;
        let units: Vec<_> = bytes
            .as_chunks()
            .0
            .iter()
            .map(|pair| u16::from_be_bytes(*pair))
            .collect();
        Some(
            if coded.is_empty() {
                "&".into()
            } else {
                String::from_utf16_lossy(&units)
            } + rest,
        )
    };
    raw.split('&')
        .enumerate()
        .map(|(place, part)| {
            if place == 0 {
                part.into()
            } else {
                shifted(part).unwrap_or_else(|| format!("&{part}"))
            }
        })
        .collect()
}

/// Text stays text: in quotes, or as a literal if it is not ASCII.
pub fn quoted(text: &str) -> String {
    match clip(&text.replace(char::is_control, " "), 1000) {
        text if text.is_ascii() => {
            format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
        }
        text => format!("{{{}+}}\r\n{text}", text.len()),
    }
}

pub struct Mailbox(Session<Wire>);

impl Mailbox {
    pub async fn open(login: &Login<'_>) -> Result<Self, Trouble> {
        let (
            Login {
                account,
                gateway,
                secret,
                is_token,
            },
            (host, port),
        ) = (login, &login.account.imap);
        let host: Host = host.parse().map_err(Trouble::failed)?;
        let greeted = async |socket| {
            let mut client = Client::new(Wire(socket));
            let greeting = client.read_response().await.ok().flatten();
            greeting
                .map(|_| client)
                .ok_or_else(|| Trouble::Failed(format!("{host}:{port} does not speak IMAP")))
        };
        let secure = async |socket| {
            gateway
                .secure(socket, &host)
                .await
                .map_err(|e| Trouble::Failed(e.to_string()))
        };
        let socket = bounded(
            gateway
                .dial(&host, *port)
                .await
                .map_err(|e| Trouble::Failed(e.to_string()))?,
            MAX_READ,
        );
        let client = if *port == TLS_PORT {
            greeted(secure(socket).await?).await?
        } else {
            let mut client = greeted(socket).await?;
            client
                .run_command_and_check_ok("STARTTLS", None)
                .await
                .map_err(|_| Trouble::Failed(format!("{host}:{port} does not offer STARTTLS")))?;
            Client::new(Wire(secure(client.into_inner().0).await?))
        };
        let user = &account.user;
        let signed_in = match is_token {
            true => {
                client
                    .authenticate(
                        "XOAUTH2",
                        Once(format!("user={user}\x01auth=Bearer {secret}\x01\x01")),
                    )
                    .await
            }
            false if secret.is_ascii() => client.login(user, secret).await,
            false => {
                client
                    .authenticate("PLAIN", Once(format!("\0{user}\0{secret}")))
                    .await
            }
        };
        signed_in.map(Self).map_err(|(error, _)| match error {
            async_imap::error::Error::No(_) => Trouble::SignIn(String::new()),
            error => Trouble::Failed(Trouble::from(error).text()),
        })
    }

    async fn folders(&mut self) -> Result<Vec<Folder>, Trouble> {
        let folder = |listed: async_imap::types::Name| {
            let name = decode_name(listed.name());
            let last = name
                .rsplit(['/', '.'])
                .next()
                .unwrap_or_default()
                .to_lowercase();
            let kinds = [
                (
                    NameAttribute::Sent,
                    "sent",
                    ["sent", "sent items", "sent messages"],
                ),
                (
                    NameAttribute::Trash,
                    "trash",
                    ["trash", "deleted items", "deleted messages"],
                ),
                (NameAttribute::Junk, "junk", ["junk", "spam", "bulk"]),
            ];
            let kind = kinds.iter().find(|(mark, _, names)| {
                listed.attributes().contains(mark) || names.contains(&&*last)
            });
            Folder {
                raw: listed.name().into(),
                name,
                kind: kind.map(|kind| kind.1),
            }
        };
        Ok(self
            .0
            .list(Some(""), Some("*"))
            .await?
            .map_ok(folder)
            .try_collect()
            .await?)
    }

    async fn find(&mut self, name: &str) -> Result<Folder, Trouble> {
        if name.eq_ignore_ascii_case("inbox") {
            return Ok(Folder {
                raw: "INBOX".into(),
                name: "INBOX".into(),
                kind: None,
            });
        }
        let (mut all, wanted) = (self.folders().await?, name.to_lowercase());
        all.sort_by_key(|folder| folder.name.to_lowercase() != wanted);
        let found = all
            .into_iter()
            .find(|folder| folder.name.to_lowercase() == wanted || folder.kind == Some(&wanted));
        found.ok_or_else(|| {
            Trouble::Failed(format!(
                "there is no folder `{}`; `folders` lists them",
                clip(name, 80)
            ))
        })
    }

    pub async fn describe_folders(&mut self) -> Result<Output, Trouble> {
        Ok(Output::list(
            self.folders()
                .await?
                .iter()
                .map(|folder| json!({"name": folder.name, "kind": folder.kind}))
                .collect(),
            "There is no folder.",
        ))
    }

    async fn fetch(&mut self, uids: &str, what: &str) -> Result<Vec<Fetch>, Trouble> {
        Ok(self.0.uid_fetch(uids, what).await?.try_collect().await?)
    }

    /// The client's own search takes a refusal for no match.
    async fn uids(&mut self, query: &str) -> Result<Vec<u32>, Trouble> {
        let charset = if query.is_ascii() {
            ""
        } else {
            "CHARSET UTF-8 "
        };
        let (asked, mut uids) = (
            self.0
                .run_command(format!("UID SEARCH {charset}{query}"))
                .await?,
            Vec::new(),
        );
        while let Some(response) = self.0.read_response().await.map_err(Trouble::failed)? {
            match response.parsed() {
                Response::MailboxData(MailboxDatum::Search(more)) => uids.extend(more),
                Response::Done {
                    tag,
                    status: Status::Ok,
                    ..
                } if *tag == asked => return Ok(uids),
                Response::Done { outcome, .. } => {
                    return Err(Trouble::Failed(format!(
                        "the search was refused: {}",
                        clip(&format!("{outcome:?}"), 400)
                    )));
                }
                _ => {}
            }
        }
        Err(Trouble::failed("the mail server hung up"))
    }

    /// Opens a folder for reading.
    pub async fn examine(&mut self, folder: &str) -> Result<(), Trouble> {
        let folder = self.find(folder).await?;
        self.0.examine(&folder.raw).await?;
        Ok(())
    }

    /// The uids of the messages that match in the open folder.
    pub async fn newest_first(&mut self, query: &str) -> Result<Vec<u32>, Trouble> {
        let mut uids = self.uids(query).await?;
        uids.sort_unstable_by_key(|uid| std::cmp::Reverse(*uid));
        Ok(uids)
    }

    /// One section of each of these messages in the open folder, with its flags and its date. The newest comes first.
    async fn sections(&mut self, uids: &[u32], section: &str) -> Result<Vec<Fetch>, Trouble> {
        if uids.is_empty() {
            return Ok(Vec::new());
        }
        let uids: Vec<_> = uids.iter().map(u32::to_string).collect();
        let mut found = self
            .fetch(
                &uids.join(","),
                &format!("(UID FLAGS INTERNALDATE BODY.PEEK{section})"),
            )
            .await?;
        // The server may also report changes of flags that nobody asked about.
        found.retain(|one| one.uid.is_some() && (one.header().is_some() || one.body().is_some()));
        found.sort_by_key(|one| std::cmp::Reverse(one.uid));
        Ok(found)
    }

    /// The first `length` bytes of each of these messages in the open folder.
    pub async fn beginnings(&mut self, uids: &[u32], length: u32) -> Result<Vec<Fetch>, Trouble> {
        self.sections(uids, &format!("[]<0.{length}>")).await
    }

    /// The headers of the newest messages that match.
    pub async fn search(
        &mut self,
        folder: &str,
        query: &str,
        limit: usize,
    ) -> Result<Vec<Fetch>, Trouble> {
        self.examine(folder).await?;
        let mut uids = self.newest_first(query).await?;
        uids.truncate(limit);
        self.sections(&uids, "[HEADER]").await
    }

    /// Opens its folder, and returns its size.
    async fn pick(&mut self, folder: &str, uid: u64, to_change: bool) -> Result<u32, Trouble> {
        let folder = self.find(folder).await?;
        if to_change {
            self.0.select(&folder.raw).await?
        } else {
            self.0.examine(&folder.raw).await?
        };
        let size = self
            .fetch(&uid.max(1).to_string(), "(UID RFC822.SIZE)")
            .await?
            .iter()
            .find(|one| one.uid.map(u64::from) == Some(uid))
            .and_then(|one| one.size);
        size.ok_or_else(|| {
            Trouble::Failed(format!("{} has no message with the uid {uid}", folder.name))
        })
    }

    pub async fn whole(&mut self, folder: &str, uid: u64) -> Result<Vec<u8>, Trouble> {
        if self.pick(folder, uid, false).await? > MAX_MESSAGE {
            return Err(Trouble::Failed(format!(
                "the message is over {} MiB",
                MAX_MESSAGE >> 20
            )));
        }
        let fetched = self.fetch(&uid.to_string(), "BODY.PEEK[]").await?;
        fetched
            .iter()
            .find_map(Fetch::body)
            .map(Into::into)
            .ok_or_else(|| Trouble::failed("the mail server did not give the message"))
    }

    async fn store(&mut self, uid: u64, change: &str) -> Result<(), Trouble> {
        Ok(self
            .0
            .run_command_and_check_ok(format!("UID STORE {uid} {change}"))
            .await?)
    }

    pub async fn mark(
        &mut self,
        folder: &str,
        uid: u64,
        is_unread: bool,
    ) -> Result<Output, Trouble> {
        self.pick(folder, uid, true).await?;
        self.store(
            uid,
            if is_unread {
                r"-FLAGS (\Seen)"
            } else {
                r"+FLAGS (\Seen)"
            },
        )
        .await?;
        Ok(Output::new(
            "Marked.",
            json!({"uid": uid, "unread": is_unread}),
        ))
    }

    /// With no `to`, to the trash. A folder that empties itself is reached only so, since that asks the owner.
    pub async fn move_to(
        &mut self,
        folder: &str,
        uid: u64,
        to: Option<&str>,
    ) -> Result<Output, Trouble> {
        let target = self.find(to.unwrap_or("trash")).await?;
        if to.is_some() && matches!(target.kind, Some("trash" | "junk")) {
            return Err(Trouble::failed("that would delete it; use `delete`"));
        }
        self.pick(folder, uid, true).await?;
        if self.0.capabilities().await?.has_str("MOVE") {
            self.0.uid_mv(uid.to_string(), &target.raw).await?;
        } else {
            self.0
                .run_command_and_check_ok(format!("UID COPY {uid} {}", quoted(&target.raw)))
                .await?;
            self.store(uid, r"+FLAGS (\Deleted)").await?;
            let _ = self
                .0
                .run_command_and_check_ok(format!("UID EXPUNGE {uid}"))
                .await; // Else it stays there, struck out.
        }
        Ok(Output::new(
            format!("Moved to {}.", target.name),
            json!({"folder": target.name}),
        ))
    }

    /// Unless the provider has done it.
    pub async fn file_as_sent(&mut self, id: &str, message: &[u8]) -> Result<(), Trouble> {
        let folder = self.find("sent").await?;
        if self
            .search(
                &folder.name,
                &format!("HEADER Message-ID {}", quoted(id)),
                1,
            )
            .await?
            .is_empty()
        {
            self.0
                .append(&folder.raw, Some(r"(\Seen)"), None, message)
                .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_decoded_and_text_is_never_a_command() {
        assert_eq!(
            ["Entw&APw-rfe", "&U,BTFw-/R&-D", "a&b"].map(decode_name),
            ["Entwürfe", "台北/R&D", "a&b"]
        );
        assert_eq!(
            ["a\"\r\nx LOGOUT", "é"].map(quoted),
            [r#""a\"  x LOGOUT""#, "{2+}\r\né"]
        );
    }
}

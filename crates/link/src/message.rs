//! What host and guest say to each other.
//!
//! The host opens a stream for each [`Request`]; the guest answers with a [`Reply`] of the type
//! that the request names. The guest opens a stream for each outbound TCP connection and starts it
//! with a [`Dial`]. A message is a four-byte length and CBOR with named fields, so a field with a
//! default can be added without a new version.

use std::collections::BTreeMap;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use serde_bytes::{ByteBuf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A message's length is a big-endian `u32`.
const HEADER_BYTES: usize = 4;
/// The most bytes that a message may have, without its header.
pub const MAX_MESSAGE: usize = 1024 * 1024;
/// How many [`Extent`]s fit in one message.
pub const MAX_EXTENTS: usize = 30_000;

/// The bundle in the guest that holds the system's roots and ours.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The file that holds our root certificate alone, where `update-ca-certificates` finds it.
pub const CA_FILE: &str = "/usr/local/share/ca-certificates/dormouse.crt";
/// The sandbox's variables as JSON, for a server that its template started before there was a
/// sandbox.
pub const ENVIRONMENT_FILE: &str = "/run/dormouse/environment.json";
/// [`CA_BUNDLE`] as a Java key store. Init writes it for a process whose `JAVA_TOOL_OPTIONS` names
/// it.
pub const JAVA_TRUST: &str = "/etc/ssl/dormouse-cacerts.jks";
/// Where an image may have systemd.
pub const SYSTEMD: [&str; 2] = ["/lib/systemd/systemd", "/usr/lib/systemd/systemd"];
/// Where a guest sends its calls of tools, as GraphQL over plain HTTP.
pub const TOOLS_HOST: &str = "tools.dormouse.internal";
/// The variable that is set for a chat's processes, to the chat's id or to its harness process's.
/// `tools` sends it as [`CALLER_HEADER`].
pub const CALLER_VARIABLE: &str = "DORMOUSE_CALLER";
pub const CALLER_HEADER: &str = "dormouse-caller";

/// Writes one message.
pub async fn send<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &T,
) -> io::Result<()> {
    let mut bytes = vec![0; HEADER_BYTES];
    ciborium::into_writer(message, &mut bytes).map_err(io::Error::other)?;

    let length = bytes.len() - HEADER_BYTES;
    if length > MAX_MESSAGE {
        return Err(too_large(MAX_MESSAGE));
    }
    let header = u32::try_from(length).map_err(io::Error::other)?;
    bytes[..HEADER_BYTES].copy_from_slice(&header.to_be_bytes());
    stream.write_all(&bytes).await
}

/// Reads one message. This is not cancel-safe: a message that has been read in part is lost.
pub async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    receive_within(stream, MAX_MESSAGE).await
}

/// Reads one message of at most `limit` bytes. This is not cancel-safe.
pub async fn receive_within<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<T> {
    let claimed = stream.read_u32().await?;
    let mut bytes = vec![0; checked_length(claimed, limit)?];
    stream.read_exact(&mut bytes).await?;
    decode(&bytes)
}

/// Reads one message, and is cancel-safe. It reads ahead into `buffer`, which must be the same at
/// each call.
pub async fn receive_buffered<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    buffer: &mut Vec<u8>,
) -> io::Result<T> {
    loop {
        let length = match buffer.first_chunk() {
            Some(header) => checked_length(u32::from_be_bytes(*header), MAX_MESSAGE)?,
            None => 0,
        };
        let end = HEADER_BYTES + length;
        if buffer.len() >= end {
            let message = decode(&buffer[HEADER_BYTES..end]);
            buffer.drain(..end);
            return message;
        }
        buffer.reserve(end - buffer.len());
        if stream.read_buf(buffer).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

fn checked_length(claimed: u32, limit: usize) -> io::Result<usize> {
    match usize::try_from(claimed) {
        Ok(length) if length <= limit => Ok(length),
        _ => Err(too_large(limit)),
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    ciborium::from_reader(bytes)
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
}

fn too_large(limit: usize) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        format!("a message on the link may be {limit} bytes at most"),
    )
}

/// What the host asks of a guest. Each variant says what the guest replies with.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Replies with the boot id, a `String`.
    Ping,
    /// Mounts the disks and starts the workload. The drives are the writable disk, the template,
    /// then one for each of `extra`, which says where it goes. Replies `()`. With `for_layer`, the
    /// writable disk is kept in a form that [`Request::Export`] can read.
    Mount {
        extra: Vec<String>,
        #[serde(default)]
        for_layer: bool,
    },
    /// Gives the guest its identity, and then thaws it. Replies with `Some` of the boot id,
    /// which is new whenever the guest has become another sandbox.
    Configure(Identity),
    /// Stops the workload until it is thawed. With `disk`, the writable disk is synced and frozen
    /// too. Replies `()`.
    Freeze { disk: bool },
    /// Undoes [`Request::Freeze`]. Replies `()`.
    Thaw,
    /// Replies `()`. The rest of the stream is a TCP connection to this port of the guest's.
    Connect { port: u16 },
    /// Mixes this number into some megabytes of RAM, to test a driver's snapshots. Replies with
    /// their checksum, a `u64`.
    Stir(u64),
    /// Starts a process, and replies with [`Process`]. Sending the request again with the same id
    /// starts nothing new.
    Spawn(Spawn),
    /// Starts a process as [`Request::Spawn`] does, and starts it again whenever it fails.
    Supervise(Spawn),
    /// Has systemd take the place of the workload's first process, with these variables for its
    /// units. Replies `()`.
    StartSystemd { env: BTreeMap<String, String> },
    /// Replies with [`Process`], then [`Output`]s up to [`Output::End`]. The host sends `u64`
    /// acknowledgements. With no offset it starts at [`Process::written`].
    Attach {
        process: Selector,
        offset: Option<u64>,
    },
    /// Lets the guest drop the output before `offset`. Replies `()`.
    Acknowledge { process: Selector, offset: u64 },
    /// The rest of the stream is input. With an `offset`, bytes that the process already has are
    /// skipped. Replies `()` once all are written.
    Input {
        process: Selector,
        offset: Option<u64>,
        close: bool,
    },
    /// Signals the process's group. Replies `()`.
    Signal { process: Selector, signal: i32 },
    /// Resizes the process's terminal. Replies `()`.
    Resize {
        process: Selector,
        size: TerminalSize,
    },
    /// Replies with a `Vec` of [`Process`], including those that have ended lately.
    List,
    /// Replies with the content as `ByteBuf`s, the last one empty.
    Download(Transfer),
    /// The rest of the stream is the content. Replies with the absolute path, a `ByteBuf`.
    Upload(Transfer),
    /// Replies with a [`Folder`].
    ReadFolder(Transfer),
    /// Each operation says what it replies with.
    Files {
        user: String,
        operation: crate::files::Operation,
    },
    /// Ends the workload, and replies as [`Request::Download`] does with an OCI layer of what it
    /// has changed. With `whole`, the layer has the template's files too.
    Export { whole: bool },
    /// Makes everything written so far durable. Replies `()`.
    Sync,
    /// Changes [`Identity::disk_limit`]. Replies `()`.
    LimitDisk(Option<u64>),
    /// Replies with the bytes that the writable disk's files take, a `u64`.
    DiskUsed,
    /// Replies with a `Vec` of the largest free [`Extent`]s of the writable disk, which must be
    /// frozen.
    FreeExtents,
    /// Replies with a [`Kill`] whenever a process is killed for want of RAM, and never ends.
    WatchKills,
    /// Ends the workload and leaves the disk clean; the host then ends the VMM. Replies `()`.
    Halt,
}

pub type Reply<T> = Result<T, Failure>;

#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    NotFound,
    NoProgram,
    NoUser,
    Exists,
    Invalid,
    NoSpace,
    Exhausted,
    #[serde(other)]
    Other,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }

    /// The failure for an I/O error. `doing` completes "cannot …".
    pub fn io(doing: impl std::fmt::Display, error: &io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            Io::NotFound => FailureKind::NotFound,
            Io::StorageFull | Io::QuotaExceeded => FailureKind::NoSpace,
            Io::OutOfMemory | Io::WouldBlock => FailureKind::Exhausted,
            Io::IsADirectory
            | Io::NotADirectory
            | Io::InvalidInput
            | Io::InvalidFilename
            | Io::BrokenPipe
            | Io::PermissionDenied
            | Io::ReadOnlyFilesystem
            | Io::AlreadyExists => FailureKind::Invalid,
            _ => FailureKind::Other,
        };
        Self::new(kind, format!("cannot {doing}: {error}"))
    }
}

/// What makes a booted guest one particular sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    pub unix_nanos: u64,
    pub entropy: [u8; 32],
    pub hostname: String,
    pub ca_pem: String,
    /// The id for `/etc/machine-id`. With none, the one on the disk is kept.
    #[serde(default)]
    pub machine_id: Option<String>,
    /// The content of [`ENVIRONMENT_FILE`].
    #[serde(default)]
    pub environment: Option<String>,
    /// The most bytes that the files on the writable disk may take.
    #[serde(default)]
    pub disk_limit: Option<u64>,
}

/// A run of bytes on the writable disk.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

/// A process has been killed because the sandbox ran out of RAM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kill {
    /// The process's name, unless it was the kernel that chose it.
    pub name: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// The process's id, which the host chooses.
    pub id: String,
    pub tag: Option<String>,
    pub argv: Vec<ByteBuf>,
    pub env: BTreeMap<String, String>,
    pub user: String,
    /// The working folder, relative to the user's home. The default is the home itself.
    pub cwd: Option<String>,
    /// Whether the process gets a pipe for its input, and not `/dev/null`.
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
    pub stderr: Stderr,
    pub mode: Mode,
    /// Whether the stream goes on as that of a [`Request::Attach`] at offset 0.
    #[serde(default)]
    pub attach: bool,
    /// The process's group is killed once it has run this long. Time asleep does not count.
    #[serde(default)]
    pub timeout_ms: Option<u64>,
    /// A text that only the host reads, and that it gets back in [`Process`].
    #[serde(default)]
    pub note: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stderr {
    #[default]
    Separate,
    /// Stderr shares stdout's pipe.
    Merged,
    /// Stderr is left out of the output and its offsets. The end of it comes with [`Exit`].
    Tail,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Someone waits for the process: it blocks rather than lose output, and it counts as work in
    /// progress.
    #[default]
    Attached,
    /// With no reader, the process drops its oldest output rather than block.
    Detached,
    /// A harness: it blocks rather than lose output, has a larger buffer, and does not count as
    /// work.
    Resident,
}

impl Mode {
    /// How much unacknowledged output the guest keeps.
    pub const fn buffer(self) -> usize {
        match self {
            Self::Attached | Self::Detached => 1024 * 1024,
            Self::Resident => 8 * 1024 * 1024,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Selector {
    Id(String),
    Pid(u32),
    Tag(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    pub id: String,
    /// The pid in the workload's namespace.
    pub pid: u32,
    pub tag: Option<String>,
    /// The command, cut short if it is long.
    pub argv: Vec<String>,
    pub mode: Mode,
    pub running: bool,
    /// How much output there has been.
    pub written: u64,
    #[serde(default)]
    pub note: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    Stdout,
    Stderr,
    Terminal,
}

/// A piece of a process's output. One offset counts the bytes of all channels, in the order that
/// the guest read them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Output {
    Data {
        channel: Channel,
        bytes: ByteBuf,
    },
    /// This many bytes were dropped here.
    Gap(u64),
    End(Exit),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub status: Status,
    pub stderr_tail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Code(i32),
    Signal(i32),
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exit status {code}"),
            Self::Signal(signal) => write!(f, "signal {signal}"),
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Transfer {
    /// The file or folder, relative to the user's home.
    pub path: ByteBuf,
    /// The user who owns what is created.
    pub user: String,
    /// Whether the content is a tar of a file or folder, rather than one file's bytes.
    pub archive: bool,
    /// Where the download of a file starts.
    #[serde(default)]
    pub offset: u64,
    /// With any map of notes, even an empty one, an upload works as E2B's does: it replaces the
    /// file's notes, and a small one is written in place.
    #[serde(default)]
    pub notes: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Folder {
    /// The folder's absolute path.
    pub path: ByteBuf,
    /// The folder's entries, in no order. Some are left out if `more` is set.
    pub entries: Vec<FolderEntry>,
    pub more: bool,
}

/// One entry of a [`Folder`]. For a link, it describes the target.
#[derive(Debug, Serialize, Deserialize)]
pub struct FolderEntry {
    pub name: ByteBuf,
    pub is_folder: bool,
    pub size: u64,
    /// The time of the last change, in Unix seconds.
    pub modified: i64,
}

/// Where a process in the guest wants to connect. The rest of the stream is the connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Dial {
    /// The name that the process looked up, or else the address.
    pub host: String,
    pub port: u16,
}

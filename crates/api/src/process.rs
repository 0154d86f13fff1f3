//! A sandbox's processes, in E2B's in-sandbox protocol, which is Connect with JSON. What E2B has no
//! word for is under the key `dormouse`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::maps::Map;

/// The header that names the sandbox that a request is for.
pub const SANDBOX_HEADER: &str = "e2b-sandbox-id";
/// The header that names the sandbox's port that a request is for.
pub const PORT_HEADER: &str = "e2b-sandbox-port";
/// The port that stands for the routes of processes and files.
pub const OWN_PORT: u16 = 49983;
/// The header that carries a sandbox's access token.
pub const TOKEN_HEADER: &str = "x-access-token";
/// The content type of a stream of [`Envelope`]s.
pub const STREAM_TYPE: &str = "application/connect+json";

/// A client that acknowledges output must do so after this many bytes at most, or the process
/// blocks.
pub const ACKNOWLEDGE_EVERY: u64 = 256 * 1024;

/// Bytes, as base64.
#[derive(Debug, Clone, Default, PartialEq, Eq, ToSchema)]
#[schema(value_type = String, format = Byte)]
pub struct Base64(pub Vec<u8>);

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = BASE64.decode(text).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes))
    }
}

/// A request to start a process.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    pub stdin: Option<bool>,
    pub tag: Option<String>,
    pub dormouse: StartExtras,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Map,
    pub cwd: Option<String>,
}

/// The options for starting a process that E2B does not have.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartExtras {
    /// The command and its arguments as bytes, in place of `cmd` and `args`.
    pub argv: Option<Vec<Base64>>,
    /// If true, the stream ends after its `start` event, and the process does not keep the sandbox
    /// awake.
    pub detached: bool,
    /// If true, output is kept until the client acknowledges it, so that a broken connection loses
    /// none.
    pub acknowledge: bool,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
pub struct Pty {
    pub size: Size,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

/// A way to name a process.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
    /// The id from the `start` event, which is a dormouse extension. Unlike a pid, it never names
    /// another process after a boot.
    Id(String),
}

/// The body of `Connect`, `SendInput`, `CloseStdin`, `SendSignal`, `Update` and `Acknowledge`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Control {
    pub process: Selector,
    pub input: Option<Input>,
    /// The signal to send: `SIGNAL_` and its name, such as `SIGNAL_SIGTERM` or `SIGNAL_SIGKILL`.
    pub signal: Option<String>,
    pub pty: Option<Pty>,
    #[serde(default)]
    pub dormouse: ControlExtras,
}

/// The options for controlling a process that E2B does not have.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ControlExtras {
    /// For `Connect` and `Acknowledge`, how many bytes of output the client has. For `SendInput`,
    /// how many bytes of input came before these, which makes the call safe to repeat.
    pub offset: Option<u64>,
    /// For `Connect`. If true, output is kept until the client acknowledges it.
    pub acknowledge: bool,
}

impl Control {
    pub fn new(process: Selector) -> Self {
        Self {
            process,
            input: None,
            signal: None,
            pty: None,
            dormouse: ControlExtras::default(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Stdin(Base64),
    Pty(Base64),
}

/// A message of `StreamInput`. The first message names the process.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum StreamedInput {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Processes {
    pub processes: Vec<Process>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Process {
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    pub config: Config,
}

/// A message in the stream of `Start` or `Connect`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Streamed {
    pub event: ProcessEvent,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ProcessEvent {
    Start {
        pid: u32,
        /// An id that never names another process. A dormouse extension.
        id: String,
    },
    Data(Data),
    Keepalive {},
    End {
        #[serde(rename = "exitCode")]
        exit_code: i32,
        exited: bool,
        status: String,
        /// The signal that ended the process, if one did. A dormouse extension.
        #[serde(skip_serializing_if = "Option::is_none")]
        signal: Option<i32>,
    },
    /// This many bytes of output were dropped here. They count towards the offset. A dormouse
    /// extension.
    Gap {
        bytes: u64,
    },
    /// Something to tell the user. A dormouse extension.
    Notice {
        text: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Data {
    Stdout(Base64),
    Stderr(Base64),
    Pty(Base64),
}

/// An error on the routes of processes and files.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ConnectError {
    /// A Connect code, such as `not_found`.
    pub code: String,
    pub message: String,
}

/// The last item of a stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ConnectError>,
}

/// One item of a stream. On the wire it is a flag byte, a four-byte length and JSON.
#[derive(Debug)]
pub enum Envelope<T> {
    Message(T),
    End(EndOfStream),
}

const MESSAGE_FLAG: u8 = 0;
const END_FLAG: u8 = 2;
/// The length of the flag and the length together.
const HEADER_BYTES: usize = 5;

impl<T: Serialize> Envelope<T> {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        // The header is filled in last, once the length is known.
        let mut bytes = vec![0; HEADER_BYTES];
        let flag = match self {
            Self::Message(message) => {
                serde_json::to_writer(&mut bytes, message)?;
                MESSAGE_FLAG
            }
            Self::End(end) => {
                serde_json::to_writer(&mut bytes, end)?;
                END_FLAG
            }
        };
        let length = u32::try_from(bytes.len() - HEADER_BYTES)
            .map_err(<serde_json::Error as serde::ser::Error>::custom)?;

        bytes[0] = flag;
        bytes[1..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(bytes)
    }
}

impl<T: DeserializeOwned> Envelope<T> {
    /// Takes the first envelope out of `buffer`, or returns `None` if not all of it is there yet.
    pub fn take(buffer: &mut Vec<u8>) -> Option<serde_json::Result<Self>> {
        let [flag, length @ ..] = *buffer.first_chunk::<HEADER_BYTES>()?;
        let length = usize::try_from(u32::from_be_bytes(length)).ok()?;
        let end = length.checked_add(HEADER_BYTES)?;
        let json = buffer.get(HEADER_BYTES..end)?;

        let envelope = match flag {
            END_FLAG => serde_json::from_slice(json).map(Self::End),
            _ => serde_json::from_slice(json).map(Self::Message),
        };
        buffer.drain(..end);
        Some(envelope)
    }
}

/// The signals that can be sent to a process: each name without its `SIG`, and its number on Linux.
pub const SIGNALS: [(&str, i32); 10] = [
    ("HUP", 1),
    ("INT", 2),
    ("QUIT", 3),
    ("KILL", 9),
    ("USR1", 10),
    ("USR2", 12),
    ("TERM", 15),
    ("CONT", 18),
    ("STOP", 19),
    ("WINCH", 28),
];

/// The value of the `Authorization` header for running a process as `user`.
pub fn basic_user(user: &str) -> String {
    format!("Basic {}", BASE64.encode(format!("{user}:")))
}

/// The user that an `Authorization` header from [`basic_user`] names.
pub fn user_from_basic(header: &str) -> Option<String> {
    let encoded = header.strip_prefix("Basic ")?;
    let bytes = BASE64.decode(encoded).ok()?;
    let credentials = String::from_utf8(bytes).ok()?;
    credentials.split(':').next().map(str::to_owned)
}

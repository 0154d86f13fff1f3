//! A sandbox's processes, in E2B's in-sandbox protocol: Connect with JSON. What E2B has no word for is under `dormouse`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use utoipa::ToSchema;

use crate::sandbox::Map;

pub const SANDBOX_HEADER: &str = "e2b-sandbox-id";
pub const PORT_HEADER: &str = "e2b-sandbox-port";
/// The port that stands for the routes of processes and files.
pub const OWN_PORT: u16 = 49983;
pub const TOKEN_HEADER: &str = "x-access-token";
pub const STREAM_TYPE: &str = "application/connect+json";

/// A client that acknowledges must do so at least this often, or the process blocks.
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
        BASE64
            .decode(String::deserialize(deserializer)?)
            .map(Self)
            .map_err(serde::de::Error::custom)
    }
}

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

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StartExtras {
    /// The command and its arguments as bytes, in place of `cmd` and `args`.
    pub argv: Option<Vec<Base64>>,
    /// The stream ends after `start`, and the process does not keep the sandbox awake.
    pub detached: bool,
    /// Output is kept until the client acknowledges it, so that none is lost with a connection.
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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
    /// Ours, from `start`. Unlike a pid it is never another process's after a boot.
    Id(String),
}

/// The body of `Connect`, `SendInput`, `CloseStdin`, `SendSignal`, `Update` and `Acknowledge`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Control {
    pub process: Selector,
    pub input: Option<Input>,
    /// `SIGNAL_SIGTERM`, `SIGNAL_SIGKILL`, and likewise for other signals.
    pub signal: Option<String>,
    pub pty: Option<Pty>,
    #[serde(default)]
    pub dormouse: ControlExtras,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ControlExtras {
    /// For `Connect` and `Acknowledge`, the bytes of output that the client has. For `SendInput`, the bytes of input
    /// before these, which makes it safe to repeat.
    pub offset: Option<u64>,
    /// For `Connect`, as for `Start`.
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

/// A message of `StreamInput`. The first names the process.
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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Streamed {
    pub event: ProcessEvent,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ProcessEvent {
    Start {
        pid: u32,
        /// Ours.
        id: String,
    },
    Data(Data),
    Keepalive {},
    End {
        #[serde(rename = "exitCode")]
        exit_code: i32,
        exited: bool,
        status: String,
        /// Ours.
        #[serde(skip_serializing_if = "Option::is_none")]
        signal: Option<i32>,
    },
    /// Ours: this much output was dropped here. It counts towards the offset.
    Gap {
        bytes: u64,
    },
    /// Ours: something to tell the user.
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

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ConnectError {
    /// A Connect code, such as `not_found`.
    pub code: String,
    pub message: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ConnectError>,
}

/// What a stream carries: a flag byte, a four-byte length and JSON.
#[derive(Debug)]
pub enum Envelope<T> {
    Message(T),
    End(EndOfStream),
}

const END_FLAG: u8 = 2;

impl<T> Envelope<T> {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>>
    where
        T: Serialize,
    {
        let mut bytes = vec![
            if matches!(self, Self::End(_)) {
                END_FLAG
            } else {
                0
            };
            5
        ];
        match self {
            Self::Message(message) => serde_json::to_writer(&mut bytes, message)?,
            Self::End(end) => serde_json::to_writer(&mut bytes, end)?,
        }
        let length = u32::try_from(bytes.len() - 5)
            .map_err(<serde_json::Error as serde::ser::Error>::custom)?;
        bytes[1..5].copy_from_slice(&length.to_be_bytes());
        Ok(bytes)
    }

    /// Takes the first envelope out of `buffer`, if all of it is there.
    pub fn take(buffer: &mut Vec<u8>) -> Option<serde_json::Result<Self>>
    where
        T: DeserializeOwned,
    {
        let &[flag, a, b, c, d] = buffer.first_chunk()?;
        let end = usize::try_from(u32::from_be_bytes([a, b, c, d]))
            .ok()?
            .checked_add(5)?;
        let json = buffer.get(5..end)?;
        let envelope = match flag {
            END_FLAG => serde_json::from_slice(json).map(Self::End),
            _ => serde_json::from_slice(json).map(Self::Message),
        };
        buffer.drain(..end);
        Some(envelope)
    }
}

/// Linux's signals by name, without `SIG`.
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

/// `Authorization` for running a process as `user`.
pub fn basic_user(user: &str) -> String {
    format!("Basic {}", BASE64.encode(format!("{user}:")))
}

pub fn user_from_basic(header: &str) -> Option<String> {
    let decoded = String::from_utf8(BASE64.decode(header.strip_prefix("Basic ")?).ok()?).ok()?;
    decoded.split(':').next().map(str::to_owned)
}

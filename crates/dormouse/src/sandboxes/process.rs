//! Speaks the protocol of a sandbox's processes, which is Connect with JSON. It prints nothing.

use anyhow::bail;
use dormouse_api::process::{
    Control, EndOfStream, Envelope, ProcessEvent, STREAM_TYPE, Selector, Start, Streamed,
};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, Response};

use crate::client::SandboxClient;

/// A process in a sandbox, with an open stream of its events.
pub struct Process {
    pub pid: u32,
    /// The server's id for the process. Unlike the pid, it never comes to mean another process.
    pub id: String,
    pub events: Events,
}

/// The server's reason for not starting a process, or not connecting to one.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct OpenError {
    code: String,
    message: String,
}

/// Whether an error from [`start`] says that there is no such program.
pub fn is_not_found(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<OpenError>()
        .is_some_and(|error| error.code == "not_found")
}

/// Starts a request for one method of the process service.
pub fn rpc(sandbox: &SandboxClient, method: &str) -> RequestBuilder {
    sandbox.request(Method::POST, &format!("/process.Process/{method}"))
}

fn streaming_rpc(sandbox: &SandboxClient, method: &str, envelope: Vec<u8>) -> RequestBuilder {
    rpc(sandbox, method)
        .header(CONTENT_TYPE, STREAM_TYPE)
        .body(envelope)
}

/// Builds the request for [`start`]. The caller may add headers to it first.
pub fn start_request(sandbox: &SandboxClient, start: Start) -> anyhow::Result<RequestBuilder> {
    let envelope = Envelope::Message(start).encode()?;
    Ok(streaming_rpc(sandbox, "Start", envelope))
}

pub async fn start(sandbox: &SandboxClient, request: RequestBuilder) -> anyhow::Result<Process> {
    let response = sandbox.client.send(request).await?;
    open(response).await
}

/// Connects to a process that has already started, and skips `offset` bytes of its output.
pub async fn connect(
    sandbox: &SandboxClient,
    process: Selector,
    offset: u64,
) -> anyhow::Result<Process> {
    let mut control = Control::new(process);
    control.dormouse.offset = Some(offset);
    control.dormouse.acknowledge = true;
    let envelope = Envelope::Message(control).encode()?;

    let request = || streaming_rpc(sandbox, "Connect", envelope.clone());
    let response = sandbox.client.send_with_retry(request).await?;
    open(response).await
}

/// Reads the first event of a stream, which names the process or says why there is none.
async fn open(response: Response) -> anyhow::Result<Process> {
    let mut events = Events {
        response,
        buffer: Vec::new(),
    };
    match events.next().await? {
        Next::Event(ProcessEvent::Start { pid, id }) => Ok(Process { pid, id, events }),
        Next::Failed { code, message } => Err(OpenError { code, message }.into()),
        Next::Event(_) | Next::Closed => {
            bail!("the connection broke before the server had said whether the command started")
        }
    }
}

/// Sends a signal to a process. `name` has no `SIG`, as in `TERM`.
pub async fn send_signal(
    sandbox: &SandboxClient,
    process: Selector,
    name: &str,
) -> anyhow::Result<()> {
    let mut control = Control::new(process);
    control.signal = Some(format!("SIGNAL_SIG{name}"));
    let request = rpc(sandbox, "SendSignal").json(&control);
    sandbox.client.send(request).await?;
    Ok(())
}

/// The stream of one process's events.
pub struct Events {
    response: Response,
    buffer: Vec<u8>,
}

/// What comes next in a stream of [`Events`].
pub enum Next {
    Event(ProcessEvent),
    /// The server has ended the stream with an error.
    Failed {
        code: String,
        message: String,
    },
    /// The stream has ended without an error, or the connection has broken.
    Closed,
}

impl Events {
    pub async fn next(&mut self) -> anyhow::Result<Next> {
        let envelope = loop {
            if let Some(envelope) = Envelope::<Streamed>::take(&mut self.buffer) {
                break envelope?;
            }
            let Ok(Some(chunk)) = self.response.chunk().await else {
                return Ok(Next::Closed);
            };
            self.buffer.extend_from_slice(&chunk);
        };
        Ok(match envelope {
            Envelope::Message(message) => Next::Event(message.event),
            Envelope::End(EndOfStream { error: Some(error) }) => Next::Failed {
                code: error.code,
                message: error.message,
            },
            Envelope::End(_) => Next::Closed,
        })
    }
}

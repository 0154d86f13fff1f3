//! Streams a process's output to a client, as the events of E2B's protocol.

use axum::response::Response;
use dormouse_api::process::{Base64, Data, Envelope, ProcessEvent, Streamed};
use dormouse_http_common::error::Result;
use dormouse_link::message::{Channel, Output, Process, Status};
use dormouse_sandbox::{Attachment, Lease};
use futures_util::{StreamExt, stream};

use crate::connect::{Call, end_of_stream, end_with_error, stream_response};

/// Streams a process's events until it ends. The lease lasts as long as the stream.
///
/// The guest is read only as fast as the client reads the response. Only our own clients
/// acknowledge output, so for any other the server does it as it sends.
pub fn follow(
    attachment: Attachment,
    lease: Lease,
    call: Call,
    client_acknowledges: bool,
) -> Response {
    let mut first = vec![start_envelope(&attachment.process)];
    // E2B has no such event, so the wake's notice is only for our own clients.
    if client_acknowledges && let Some(text) = lease.notice.clone() {
        first.push(envelope(ProcessEvent::Notice { text }));
    }

    let follower = Follower {
        attachment,
        lease,
        call,
        client_acknowledges,
        has_reported_stall: false,
    };
    let batches = stream::unfold(Some(follower), |follower: Option<Follower>| async move {
        let mut follower = follower?;
        Some(match follower.next_event().await {
            Ok(last @ ProcessEvent::End { .. }) => (vec![envelope(last), end_of_stream()], None),
            Ok(event) => (vec![envelope(event)], Some(follower)),
            Err(error) => (vec![end_with_error(error)], None),
        })
    });
    stream_response(stream::iter(first).chain(batches.flat_map(stream::iter)))
}

/// The first message of every stream, which tells the client how to name the process.
pub fn start_envelope(process: &Process) -> Envelope<Streamed> {
    envelope(ProcessEvent::Start {
        pid: process.pid,
        id: process.id.clone(),
    })
}

fn envelope(event: ProcessEvent) -> Envelope<Streamed> {
    Envelope::Message(Streamed { event })
}

struct Follower {
    attachment: Attachment,
    lease: Lease,
    call: Call,
    client_acknowledges: bool,
    /// Whether the client has been told that the sandbox is waiting for room on the host's disk.
    has_reported_stall: bool,
}

impl Follower {
    /// Waits for output, a stall or the time for a keepalive. It fails when the call times out.
    async fn next_event(&mut self) -> Result<ProcessEvent> {
        let event = tokio::select! {
            biased;
            error = self.call.timed_out() => return Err(error),
            output = self.attachment.next() => to_event(output?),
            () = self.lease.sandbox.stalled(), if !self.has_reported_stall => stall_notice(),
            () = tokio::time::sleep(self.call.keepalive_interval) => ProcessEvent::Keepalive {},
        };

        if matches!(event, ProcessEvent::Notice { .. }) {
            self.has_reported_stall = true;
        }
        let has_ended = matches!(event, ProcessEvent::End { .. });
        if !has_ended && !self.client_acknowledges {
            let offset = self.attachment.offset;
            self.attachment.acknowledge(offset).await;
        }
        Ok(event)
    }
}

fn stall_notice() -> ProcessEvent {
    ProcessEvent::Notice {
        text: dormouse_sandbox::Error::Stalled.to_string(),
    }
}

fn to_event(output: Output) -> ProcessEvent {
    match output {
        Output::Data { channel, bytes } => {
            let bytes = Base64(bytes.into_vec());
            ProcessEvent::Data(match channel {
                Channel::Stdout => Data::Stdout(bytes),
                Channel::Stderr => Data::Stderr(bytes),
                Channel::Terminal => Data::Pty(bytes),
            })
        }
        Output::Gap(bytes) => ProcessEvent::Gap { bytes },
        Output::End(exit) => {
            let (exit_code, signal) = match exit.status {
                Status::Code(code) => (code, None),
                Status::Signal(signal) => (-1, Some(signal)),
            };
            ProcessEvent::End {
                exit_code,
                exited: signal.is_none(),
                status: exit.status.to_string(),
                signal,
            }
        }
    }
}

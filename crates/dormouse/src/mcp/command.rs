//! Runs one command for a model, and keeps as much of its output as one can use.

use anyhow::bail;
use dormouse_api::process::{
    Config, Data, EndOfStream, Envelope, ProcessEvent, Selector, Start, StartExtras, Streamed,
};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::client::Inside;
use crate::process::{Events, send_signal, streaming};

const HEAD: usize = 8 * 1024;
const TAIL: usize = 24 * 1024;

#[derive(Default)]
struct Printed {
    kept: Vec<u8>,
    dropped: usize,
}

impl Printed {
    fn add(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        if self.kept.len() > HEAD + TAIL {
            self.dropped += self.kept.drain(HEAD..self.kept.len() - TAIL).len();
        }
    }

    fn text(&self) -> String {
        let text = |bytes| String::from_utf8_lossy(bytes);
        match self.dropped {
            0 => text(&self.kept).into(),
            dropped => format!(
                "{}\n[{dropped} bytes are left out here]\n{}",
                text(&self.kept[..HEAD]),
                text(&self.kept[HEAD..])
            ),
        }
    }
}

/// With no time limit it is left in the background. Returns what happened, and whether that is a failure.
pub async fn run(
    inside: &Inside,
    script: String,
    cwd: Option<String>,
    seconds: Option<u64>,
    cancelled: &CancellationToken,
) -> anyhow::Result<(Value, bool)> {
    let start = Start {
        process: Config {
            cmd: "/bin/bash".into(),
            args: vec!["-l".into(), "-c".into(), script],
            cwd,
            ..Config::default()
        },
        stdin: Some(false),
        dormouse: StartExtras {
            detached: seconds.is_none(),
            ..StartExtras::default()
        },
        ..Start::default()
    };
    let request = streaming(inside, "Start", Envelope::Message(start).encode()?);
    let request = request.header(
        "connect-timeout-ms",
        seconds.unwrap_or_default().saturating_mul(1000),
    );
    let mut events = Events::new(inside.client.send(request).await?);
    let (pid, id) = events
        .opening()
        .await?
        .map_err(|error| anyhow::Error::msg(error.message))?;
    if seconds.is_none() {
        return Ok((json!({"pid": pid}), false));
    }
    let (mut stdout, mut stderr) = (Printed::default(), Printed::default());
    let (exit_code, status) = loop {
        let Some(next) = cancelled.run_until_cancelled(events.next()).await else {
            send_signal(inside, Selector::Id(id), "KILL").await?;
            bail!("the call was cancelled");
        };
        match next? {
            Some(Envelope::Message(Streamed { event })) => match event {
                ProcessEvent::Data(Data::Stdout(bytes)) => stdout.add(&bytes.0),
                ProcessEvent::Data(Data::Stderr(bytes)) => stderr.add(&bytes.0),
                ProcessEvent::End {
                    exit_code,
                    exited,
                    status,
                    ..
                } => break (exited.then_some(exit_code), status),
                _ => {}
            },
            Some(Envelope::End(EndOfStream { error: Some(error) })) => break (None, error.message),
            _ => {
                break (
                    None,
                    "the connection to the server broke, and the command may still be running"
                        .into(),
                );
            }
        }
    };
    Ok((
        json!({"exit_code": exit_code, "status": status, "stdout": stdout.text(), "stderr": stderr.text()}),
        exit_code != Some(0),
    ))
}

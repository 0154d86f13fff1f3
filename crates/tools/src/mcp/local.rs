//! Carries a local server's stdin and stdout to and from its sandbox.
//!
//! The sandbox sleeps between calls, with the server in it.

use std::sync::Arc;

use dormouse_base::{new_id, tail};
use dormouse_link::message::{ByteBuf, Exit, Mode, Output, Selector, Spawn, Stderr};
use dormouse_sandbox::{Error, Guest, Lease, SIGKILL, Sandbox};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::watch;
use tokio::task::AbortHandle;

/// The tag of the server's process, by which a later session finds it.
const TAG: &str = "mcp-server";
const BUFFER_BYTES: usize = 64 * 1024;
/// How much of the end of the server's stderr is shown when it exits.
const MAX_STDERR_BYTES: usize = 1500;

/// A server's process in its sandbox.
pub struct Local {
    sandbox: Arc<Sandbox>,
    process: Selector,
    /// The link to the guest, as of the latest wake.
    guest: watch::Sender<Guest>,
    /// Why the server can take no more calls, once that is so.
    end_reason: Arc<Mutex<Option<String>>>,
    pump: AbortHandle,
}

impl Local {
    /// Starts the server. Returns it with a lease that keeps its sandbox awake, and with a pipe
    /// to its stdin and stdout.
    pub async fn start(
        sandbox: Arc<Sandbox>,
        command: &[String],
    ) -> Result<(Self, Lease, DuplexStream), Error> {
        let lease = sandbox.wake().await?;
        // This ends any server that an earlier session has left. Usually there is none.
        let _ = lease.guest.signal(Selector::Tag(TAG.into()), SIGKILL).await;

        let id = new_id('p');
        let process = Selector::Id(id.clone());
        let spawn = Spawn {
            id,
            tag: Some(TAG.into()),
            argv: command
                .iter()
                .map(|word| ByteBuf::from(word.as_str()))
                .collect(),
            stdin: true,
            stderr: Stderr::Tail,
            mode: Mode::Resident,
            ..Spawn::default()
        };
        lease.spawn(spawn).await?;

        let (session_end, pump_end) = tokio::io::duplex(BUFFER_BYTES);
        let (guest, guests) = watch::channel(lease.guest.clone());
        let end_reason = Arc::new(Mutex::new(None));
        let task = tokio::spawn(pump(pump_end, guests, process.clone(), end_reason.clone()));

        let local = Self {
            sandbox,
            process,
            guest,
            end_reason,
            pump: task.abort_handle(),
        };
        Ok((local, lease, session_end))
    }

    pub async fn wake(&self) -> Result<Lease, Error> {
        let lease = self.sandbox.wake().await?;
        self.guest.send_replace(lease.guest.clone());
        Ok(lease)
    }

    /// Wakes the sandbox, and returns whether the server is still running.
    pub async fn resume(&self) -> bool {
        let Ok(lease) = self.wake().await else {
            return false;
        };
        if self.end_reason().is_some() {
            return false;
        }
        let Ok(processes) = lease.guest.processes().await else {
            return false;
        };
        processes
            .iter()
            .any(|process| process.running && self.process == Selector::Id(process.id.clone()))
    }

    pub fn end_reason(&self) -> Option<String> {
        self.end_reason.lock().clone()
    }

    /// Takes the server out of use. The start of the next session ends its process.
    pub fn retire(&self) {
        let mut end_reason = self.end_reason.lock();
        if end_reason.is_none() {
            *end_reason = Some("its server was restarted, since another call had hung".to_owned());
        }
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.pump.abort();
    }
}

/// Copies between the pipe and the process until the process ends, and then records why it did.
async fn pump(
    pipe: DuplexStream,
    guests: watch::Receiver<Guest>,
    process: Selector,
    end_reason: Arc<Mutex<Option<String>>>,
) {
    // The pipe outlives both copies, so the reason is there by the time the session sees it close.
    let (mut reader, mut writer) = tokio::io::split(pipe);
    tokio::select! {
        reason = copy_stdout(guests.clone(), &process, &mut writer) => {
            *end_reason.lock() = Some(reason);
        }
        () = copy_stdin(guests, &process, &mut reader) => {}
    }
}

/// Copies the server's stdout across any number of sleeps. Returns why the server has ended.
async fn copy_stdout(
    mut guests: watch::Receiver<Guest>,
    process: &Selector,
    pipe: &mut WriteHalf<DuplexStream>,
) -> String {
    let mut offset = 0;
    loop {
        let guest = guests.borrow_and_update().clone();
        let error = match copy_stdout_while_awake(&guest, process, &mut offset, pipe).await {
            Ok(exit) => return describe_exit(&exit),
            Err(error) => error,
        };
        let has_woken_again = guest.is_suspended() && guests.changed().await.is_ok();
        if !has_woken_again {
            return format!("its server is gone: {error}");
        }
    }
}

async fn copy_stdout_while_awake(
    guest: &Guest,
    process: &Selector,
    offset: &mut u64,
    pipe: &mut WriteHalf<DuplexStream>,
) -> Result<Exit, Error> {
    let mut output = guest.attach(process.clone(), Some(*offset)).await?;
    loop {
        match output.next().await? {
            Output::End(exit) => return Ok(exit),
            Output::Data { bytes, .. } => {
                // This fails only if the session has gone, which soon aborts this task.
                let _ = pipe.write_all(&bytes).await;
            }
            Output::Gap(_) => {}
        }
        *offset = output.offset;
        output.acknowledge(*offset).await;
    }
}

fn describe_exit(exit: &Exit) -> String {
    let stderr = tail(&exit.stderr_tail, MAX_STDERR_BYTES).trim();
    let text = format!("its server ended with {}: {stderr}", exit.status);
    text.trim_end_matches([':', ' ']).to_owned()
}

/// Copies to the server's stdin. This never returns, since only the server's end stops the pump.
async fn copy_stdin(
    guests: watch::Receiver<Guest>,
    process: &Selector,
    pipe: &mut ReadHalf<DuplexStream>,
) {
    let mut buffer: Vec<u8> = Vec::with_capacity(BUFFER_BYTES);
    while let Ok(1..) = pipe.read_buf(&mut buffer).await {
        let guest = guests.borrow().clone();
        // If the server has ended, that shows in its output.
        let _ = guest.input(process.clone(), None, &buffer, false).await;
        buffer.clear();
    }
    std::future::pending().await
}

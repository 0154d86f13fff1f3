//! One started process: gathers its output, feeds its input, and serves whoever attaches.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use dormouse_link::Stream;
use dormouse_link::message::{
    self, ByteBuf, Channel, Exit, Failure, FailureKind, Mode, Output, Reply, Selector, Status,
    Stderr, TerminalSize,
};
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, ReadHalf, WriteHalf};
use tokio::sync::watch;

use super::log::Log;
use super::pipes::{Input, Outputs};
use super::spawn::{self, Child};
use crate::fd;
use crate::workload::Workload;

/// How much of the end of stderr is kept under [`Stderr::Tail`].
const STDERR_TAIL: usize = 4096;
/// A description has at most this many words of the command, each of at most this many bytes.
const MAX_DESCRIBED_WORDS: usize = 8;
const MAX_DESCRIBED_WORD: usize = 256;
const UNKNOWN_STATUS: Status = Status::Code(-1);

pub struct Process {
    /// The description as of the start. [`Process::describe`] brings it up to date.
    description: message::Process,
    /// The pid as init sees it.
    pid: Pid,
    log: watch::Sender<Log>,
    input: tokio::sync::Mutex<Input>,
    terminal: Mutex<Option<OwnedFd>>,
}

/// What only the task that follows a process to its end needs.
struct Watcher {
    process: Arc<Process>,
    /// Becomes readable when the process has ended.
    pidfd: AsyncFd<OwnedFd>,
    outputs: Outputs,
    stderr: Stderr,
    timeout: Option<Duration>,
    workload: Arc<Workload>,
    job: Option<String>,
}

impl Process {
    /// Starts the task that gathers the child's output, and reaps it.
    pub fn watch(child: Child, workload: Arc<Workload>) -> io::Result<Arc<Self>> {
        let Child {
            spawn,
            pid,
            inner_pid,
            job,
            ends,
        } = child;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        let pidfd = fd::register(pidfd, Interest::READABLE)?;
        let outputs = Outputs::new(ends.outputs)?;
        let input = Input::new(ends.input)?;

        let description = message::Process {
            id: spawn.id,
            pid: inner_pid,
            tag: spawn.tag,
            argv: abbreviate(&spawn.argv),
            mode: spawn.mode,
            running: true,
            written: 0,
            note: spawn.note,
        };
        let process = Arc::new(Self {
            description,
            pid,
            log: watch::Sender::new(Log::new(spawn.mode)),
            input: tokio::sync::Mutex::new(input),
            terminal: Mutex::new(ends.terminal),
        });

        let watcher = Watcher {
            process: process.clone(),
            pidfd,
            outputs,
            stderr: spawn.stderr,
            timeout: spawn.timeout_ms.map(Duration::from_millis),
            workload,
            job,
        };
        tokio::spawn(watcher.run());
        Ok(process)
    }

    /// Logs output until the process itself has ended. Returns the end of stderr, if that was asked
    /// for.
    async fn gather_output(
        &self,
        outputs: &mut Outputs,
        pidfd: &AsyncFd<OwnedFd>,
        stderr: Stderr,
    ) -> String {
        let mut tail = Vec::new();
        let mut keep = |channel, bytes: &[u8]| {
            if channel == Channel::Stderr && stderr == Stderr::Tail {
                tail.extend_from_slice(bytes);
                tail.drain(..tail.len().saturating_sub(STDERR_TAIL));
            } else {
                self.log.send_modify(|log| log.push(channel, bytes));
            }
        };
        let copy = async {
            let mut log = self.log.subscribe();
            while log.wait_for(Log::has_room).await.is_ok()
                && let Some((channel, bytes)) = outputs.next().await
            {
                keep(channel, bytes);
            }
            // A process may close its outputs and run on.
            pending().await
        };
        tokio::select! {
            () = copy => {}
            _ = pidfd.readable() => {}
        }

        outputs.drain(keep);
        String::from_utf8_lossy(&tail).into_owned()
    }

    async fn kill_after(&self, timeout: Option<Duration>) -> Infallible {
        if let Some(timeout) = timeout {
            tokio::time::sleep(timeout).await;
            let _ = self.signal(libc::SIGKILL); // It may have just ended.
        }
        pending().await
    }

    /// Collects the status of a process that has ended.
    fn reap(&self) -> Status {
        let waited = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        let Ok(Some((_, status))) = waited else {
            return UNKNOWN_STATUS;
        };
        match status.terminating_signal() {
            Some(signal) => Status::Signal(signal),
            None => status.exit_status().map_or(UNKNOWN_STATUS, Status::Code),
        }
    }

    pub fn log(&self) -> watch::Ref<'_, Log> {
        self.log.borrow()
    }

    pub fn has_ended(&self) -> bool {
        self.log().exit.is_some()
    }

    /// Waits for the process to end.
    pub async fn ended(&self) -> Status {
        let mut log = self.log.subscribe();
        let Ok(log) = log.wait_for(|log| log.exit.is_some()).await else {
            return UNKNOWN_STATUS;
        };
        log.exit.as_ref().map_or(UNKNOWN_STATUS, |exit| exit.status)
    }

    pub fn describe(&self) -> message::Process {
        let log = self.log();
        message::Process {
            running: log.exit.is_none(),
            written: log.end(),
            mode: log.mode,
            ..self.description.clone()
        }
    }

    pub fn matches(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Id(id) => *id == self.description.id,
            Selector::Pid(pid) => *pid == self.description.pid,
            Selector::Tag(tag) => Some(tag) == self.description.tag.as_ref(),
        }
    }

    /// Lets an attached process run on with nobody reading its output.
    pub fn detach(&self) {
        self.log.send_modify(|log| {
            if log.mode == Mode::Attached {
                log.mode = Mode::Detached;
            }
        });
    }

    pub fn acknowledge(&self, offset: u64) {
        self.log.send_modify(|log| log.acknowledge(offset));
    }

    /// Sends the description, and then the output from `offset` on, until the host lets go of the
    /// stream.
    pub async fn attach(&self, mut stream: Stream, offset: Option<u64>) -> io::Result<()> {
        let description = self.describe();
        let end = description.written;
        let offset = offset.unwrap_or(end);
        if offset > end {
            let reason =
                format!("offset {offset} is past the {end} bytes that the command has written");
            let refusal = Reply::<()>::Err(Failure::new(FailureKind::Invalid, reason));
            return message::send(&mut stream, &refusal).await;
        }
        message::send(&mut stream, &Reply::Ok(description)).await?;

        self.log.send_modify(|log| {
            log.readers += 1;
            log.acknowledge(offset);
        });
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        // The stream stays open after the last output, for the last acknowledgement.
        let served = tokio::try_join!(
            self.send_output(&mut to_host, offset),
            self.receive_acknowledgements(&mut from_host),
        );
        self.log.send_modify(|log| log.readers -= 1);
        served?;
        Ok(())
    }

    async fn send_output(&self, host: &mut WriteHalf<Stream>, mut offset: u64) -> io::Result<()> {
        let mut log = self.log.subscribe();
        loop {
            let output = log.borrow_and_update().read(&mut offset);
            match output {
                Some(end @ Output::End(_)) => return message::send(host, &end).await,
                Some(output) => message::send(host, &output).await?,
                None => log.changed().await.map_err(io::Error::other)?,
            }
        }
    }

    /// Always ends with an error, so that sending stops too once the host has gone.
    async fn receive_acknowledgements(&self, host: &mut ReadHalf<Stream>) -> io::Result<()> {
        while let Ok(offset) = message::receive(host).await {
            self.acknowledge(offset);
        }
        Err(io::ErrorKind::ConnectionReset.into())
    }

    /// Writes the rest of `stream` to the process's input, and then ends that input if `close` is
    /// set.
    pub async fn input(&self, stream: &mut Stream, offset: Option<u64>, close: bool) -> Reply<()> {
        let written = tokio::select! {
            biased;
            written = self.write_input(stream, offset, close) => written,
            _ = self.ended() => Err(io::ErrorKind::BrokenPipe.into()),
        };
        written.map_err(|error| Failure::io("write to the command's input", &error))
    }

    async fn write_input(
        &self,
        stream: &mut Stream,
        offset: Option<u64>,
        close: bool,
    ) -> io::Result<()> {
        let mut input = self.input.lock().await;
        input.copy_from(stream, offset).await?;
        if !close {
            return Ok(());
        }

        let has_terminal = self.terminal.lock().is_some();
        if has_terminal {
            input.type_end_of_file().await?;
        } else {
            input.close();
        }
        Ok(())
    }

    /// Sends a signal to the process's group.
    pub fn signal(&self, number: i32) -> Reply<()> {
        let Some(signal) = Signal::from_named_raw(number) else {
            let reason = format!("{number} is not a signal");
            return Err(Failure::new(FailureKind::Invalid, reason));
        };
        // Once it has been reaped its number may be another's.
        if self.has_ended() {
            let reason = format!("process {} has ended", self.description.pid);
            return Err(Failure::new(FailureKind::NotFound, reason));
        }
        rustix::process::kill_process_group(self.pid, signal)
            .map_err(|error| Failure::io("send the signal", &error.into()))
    }

    pub fn resize(&self, size: TerminalSize) -> Reply<()> {
        let terminal = self.terminal.lock();
        let Some(terminal) = terminal.as_ref() else {
            return Err(Failure::new(
                FailureKind::Invalid,
                "the command has no terminal",
            ));
        };
        spawn::resize(terminal, size).map_err(|error| Failure::io("resize the terminal", &error))
    }
}

impl Watcher {
    async fn run(self) {
        let Self {
            process,
            pidfd,
            mut outputs,
            stderr,
            timeout,
            workload,
            job,
        } = self;

        let stderr_tail = tokio::select! {
            tail = process.gather_output(&mut outputs, &pidfd, stderr) => tail,
            never = process.kill_after(timeout) => match never {},
        };
        let exit = Exit {
            status: process.reap(),
            stderr_tail,
        };
        process.log.send_modify(|log| log.exit = Some(exit));

        // Whoever is waiting hears of the end before the tidying up.
        tokio::task::yield_now().await;
        workload.end_job(job);
        *process.terminal.lock() = None;
        process.input.lock().await.close();
        drop(process);
        drop(pidfd);

        // Children that it left behind may write on, and must not die of a closed pipe.
        while outputs.next().await.is_some() {}
    }
}

fn abbreviate(argv: &[ByteBuf]) -> Vec<String> {
    let mut words = Vec::new();
    for word in argv.iter().take(MAX_DESCRIBED_WORDS) {
        let start = &word[..word.len().min(MAX_DESCRIBED_WORD)];
        words.push(String::from_utf8_lossy(start).into_owned());
    }
    words
}

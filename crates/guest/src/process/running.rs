//! One started process: gathers its output, feeds its input, and serves whoever attaches.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use dormouse_link::Stream;
use dormouse_link::message::{
    self, Channel, Exit, Failure, FailureKind, Mode, Output, Reply, Selector, Status, Stderr,
    TerminalSize,
};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::sync::watch;

use super::lock;
use super::log::Log;
use super::spawn::{self, Child};
use crate::fd;
use crate::workload::Workload;

const READ: usize = 64 * 1024;
const STDERR_TAIL: usize = 4096;
/// What can be waiting in a pipe that an unprivileged process has enlarged.
const MAX_PIPE: usize = 1024 * 1024;

pub struct Process {
    about: message::Process,
    pid: Pid,
    log: watch::Sender<Log>,
    input: tokio::sync::Mutex<Input>,
    terminal: Mutex<Option<OwnedFd>>,
}

struct Input {
    pipe: Option<AsyncFd<OwnedFd>>,
    written: u64,
}

struct Outputs {
    pipes: Vec<(Channel, AsyncFd<OwnedFd>)>,
    buffer: Vec<u8>,
}

impl Outputs {
    /// The next bytes from any pipe, taking them in turn. `None` once all are closed.
    async fn next(&mut self) -> Option<(Channel, &[u8])> {
        let found = poll_fn(|cx| {
            let mut index = 0;
            while let Some((channel, pipe)) = self.pipes.get(index) {
                let read = match pipe.poll_read_ready(cx) {
                    Poll::Pending => {
                        index += 1;
                        continue;
                    }
                    Poll::Ready(Err(error)) => Ok(Err(error)),
                    Poll::Ready(Ok(mut ready)) => {
                        ready.try_io(|pipe| Ok(rustix::io::read(pipe, &mut self.buffer[..])?))
                    }
                };
                match read {
                    Err(_would_block) => {}
                    Ok(Ok(0) | Err(_)) => drop(self.pipes.remove(index)),
                    Ok(Ok(length)) => {
                        let channel = *channel;
                        self.pipes.rotate_left(index + 1);
                        return Poll::Ready(Some((channel, length)));
                    }
                }
            }
            if self.pipes.is_empty() {
                Poll::Ready(None)
            } else {
                Poll::Pending
            }
        });
        // A process that never stops writing must not keep init's one thread to itself.
        tokio::task::consume_budget().await;
        found
            .await
            .map(|(channel, length)| (channel, &self.buffer[..length]))
    }

    /// Reads what is in the pipes now, and no more: a child may be holding them open.
    fn drain(&mut self, mut keep: impl FnMut(Channel, &[u8])) {
        for (channel, pipe) in &self.pipes {
            // A terminal's count leaves out what is still on its way through the line discipline.
            let waiting = rustix::io::ioctl_fionread(pipe)
                .ok()
                .filter(|_| *channel != Channel::Terminal);
            let mut left = waiting
                .and_then(|bytes| usize::try_from(bytes).ok())
                .unwrap_or(MAX_PIPE);
            while let Ok(length @ 1..) = rustix::io::read(pipe, &mut self.buffer[..left.min(READ)])
            {
                keep(*channel, &self.buffer[..length]);
                left -= length;
            }
        }
    }
}

impl Process {
    pub fn watch(child: Child, workload: Arc<Workload>) -> io::Result<Arc<Self>> {
        let Child {
            spawn,
            pid,
            inner_pid,
            job,
            ends,
        } = child;
        let ended = fd::watch(
            rustix::process::pidfd_open(pid, PidfdFlags::empty())?,
            Interest::READABLE,
        )?;
        let pipes = ends
            .outputs
            .into_iter()
            .map(|(channel, fd)| Ok((channel, fd::watch(fd, Interest::READABLE)?)));
        let mut outputs = Outputs {
            pipes: pipes.collect::<io::Result<_>>()?,
            buffer: vec![0; READ],
        };
        let pipe = ends
            .input
            .map(|fd| fd::watch(fd, Interest::WRITABLE))
            .transpose()?;
        let argv = spawn
            .argv
            .iter()
            .take(8)
            .map(|word| String::from_utf8_lossy(&word[..word.len().min(256)]).into_owned())
            .collect();
        let process = Arc::new(Self {
            about: message::Process {
                id: spawn.id,
                pid: inner_pid,
                tag: spawn.tag,
                argv,
                mode: spawn.mode,
                running: true,
                written: 0,
                note: spawn.note.clone(),
            },
            pid,
            log: watch::Sender::new(Log::new(spawn.mode)),
            input: tokio::sync::Mutex::new(Input { pipe, written: 0 }),
            terminal: Mutex::new(ends.terminal),
        });

        let watched = process.clone();
        tokio::spawn(async move {
            let cut_short = async {
                if let Some(millis) = spawn.timeout_ms {
                    tokio::time::sleep(std::time::Duration::from_millis(millis)).await;
                    let _ = watched.signal(libc::SIGKILL); // It may have just ended.
                }
                std::future::pending().await
            };
            let stderr_tail = tokio::select! {
                tail = watched.gather(&mut outputs, &ended, spawn.stderr) => tail,
                never = cut_short => never,
            };
            let status = rustix::process::waitpid(Some(pid), WaitOptions::empty())
                .ok()
                .flatten();
            let status = status.map_or(Status::Code(-1), |(_, status)| {
                status.terminating_signal().map_or(
                    Status::Code(status.exit_status().unwrap_or(-1)),
                    Status::Signal,
                )
            });
            watched.log.send_modify(|log| {
                log.exit = Some(Exit {
                    status,
                    stderr_tail,
                })
            });
            // Whoever is waiting hears of the end before the tidying up.
            tokio::task::yield_now().await;
            workload.end_job(job);
            lock(&watched.terminal).take();
            watched.input.lock().await.pipe = None;
            drop((watched, ended));
            // Children that it left behind may write on, and must not die of a closed pipe.
            while outputs.next().await.is_some() {}
        });
        Ok(process)
    }

    /// Logs output until the process itself has ended. Returns the end of stderr, if that was asked for.
    async fn gather(
        &self,
        outputs: &mut Outputs,
        ended: &AsyncFd<OwnedFd>,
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
            std::future::pending().await
        };
        tokio::select! {
            () = copy => {}
            _ = ended.readable() => {}
        }
        outputs.drain(keep);
        String::from_utf8_lossy(&tail).into_owned()
    }

    pub fn log(&self) -> watch::Ref<'_, Log> {
        self.log.borrow()
    }

    pub async fn ended(&self) -> Status {
        let mut log = self.log.subscribe();
        let exit = log
            .wait_for(|log| log.exit.is_some())
            .await
            .ok()
            .and_then(|log| log.exit.clone());
        exit.map_or(Status::Code(-1), |exit| exit.status)
    }

    pub fn describe(&self) -> message::Process {
        let log = self.log();
        message::Process {
            running: log.exit.is_none(),
            written: log.end(),
            mode: log.mode,
            ..self.about.clone()
        }
    }

    pub fn matches(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Id(id) => *id == self.about.id,
            Selector::Pid(pid) => *pid == self.about.pid,
            Selector::Tag(tag) => Some(tag) == self.about.tag.as_ref(),
        }
    }

    pub fn detach(&self) {
        self.log.send_modify(|log| {
            log.mode = if log.mode == Mode::Attached {
                Mode::Detached
            } else {
                log.mode
            }
        });
    }

    pub fn acknowledge(&self, offset: u64) {
        self.log.send_modify(|log| log.acknowledge(offset));
    }

    pub async fn attach(&self, mut stream: Stream, offset: Option<u64>) -> io::Result<()> {
        let about = self.describe();
        let (end, mut offset) = (about.written, offset.unwrap_or(about.written));
        if offset > end {
            let message =
                format!("offset {offset} is past the {end} bytes that the command has written");
            return message::send(
                &mut stream,
                &Reply::<()>::Err(Failure::new(FailureKind::Invalid, message)),
            )
            .await;
        }
        message::send(&mut stream, &Reply::Ok(about)).await?;
        self.log.send_modify(|log| {
            log.readers += 1;
            log.acknowledge(offset);
        });
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        let send = async {
            let mut log = self.log.subscribe();
            loop {
                let output = log.borrow_and_update().read(&mut offset);
                match output {
                    // The stream stays open, for the last acknowledgement.
                    Some(end @ Output::End(_)) => return message::send(&mut to_host, &end).await,
                    Some(output) => message::send(&mut to_host, &output).await?,
                    None => log.changed().await.map_err(io::Error::other)?,
                }
            }
        };
        let listen = async {
            while let Ok(offset) = message::receive(&mut from_host).await {
                self.acknowledge(offset);
            }
            Err::<(), io::Error>(io::ErrorKind::ConnectionReset.into())
        };
        let done = tokio::try_join!(send, listen);
        self.log.send_modify(|log| log.readers -= 1);
        done.map(drop)
    }

    pub async fn input(&self, stream: &mut Stream, offset: Option<u64>, close: bool) -> Reply<()> {
        let mut log = self.log.subscribe();
        let ended = async { drop(log.wait_for(|log| log.exit.is_some()).await) };
        let fed = tokio::select! {
            biased;
            fed = async { self.feed(&mut *self.input.lock().await, stream, offset, close).await } => fed,
            () = ended => Err(io::ErrorKind::BrokenPipe.into()),
        };
        fed.map_err(|error| Failure::io("write to the command's input", &error))
    }

    async fn feed(
        &self,
        input: &mut Input,
        stream: &mut Stream,
        offset: Option<u64>,
        close: bool,
    ) -> io::Result<()> {
        let repeated = input.written.checked_sub(offset.unwrap_or(input.written));
        let repeated = repeated.ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, "the offset leaves a gap")
        })?;
        tokio::io::copy(&mut (&mut *stream).take(repeated), &mut tokio::io::sink()).await?;
        let mut buffer = Vec::with_capacity(READ);
        while stream.read_buf(&mut buffer).await? > 0 {
            while !buffer.is_empty() {
                let length = write(input.pipe.as_ref().ok_or(Errno::PIPE)?, &buffer).await?;
                input.written += length as u64;
                buffer.drain(..length);
            }
        }
        let terminal = lock(&self.terminal).is_some();
        match &input.pipe {
            Some(pipe) if close && terminal => drop(write(pipe, b"\x04").await?),
            _ if close => input.pipe = None,
            _ => {}
        }
        Ok(())
    }

    pub fn signal(&self, signal: i32) -> Reply<()> {
        let signal = Signal::from_named_raw(signal).ok_or_else(|| {
            Failure::new(FailureKind::Invalid, format!("{signal} is not a signal"))
        })?;
        // Once it has been reaped its number may be another's.
        if self.log().exit.is_some() {
            return Err(Failure::new(
                FailureKind::NotFound,
                format!("process {} has ended", self.about.pid),
            ));
        }
        rustix::process::kill_process_group(self.pid, signal)
            .map_err(|error| Failure::io("send the signal", &error.into()))
    }

    pub fn resize(&self, size: TerminalSize) -> Reply<()> {
        let terminal = lock(&self.terminal);
        let terminal = terminal
            .as_ref()
            .ok_or_else(|| Failure::new(FailureKind::Invalid, "the command has no terminal"))?;
        spawn::resize(terminal, size).map_err(|error| Failure::io("resize the terminal", &error))
    }
}

async fn write(pipe: &AsyncFd<OwnedFd>, bytes: &[u8]) -> io::Result<usize> {
    loop {
        let mut ready = pipe.writable().await?;
        // Tokio never clears a hang-up, so waiting again would spin.
        if ready.ready().is_write_closed() {
            return Err(Errno::PIPE.into());
        }
        if let Ok(written) = ready.try_io(|pipe| Ok(rustix::io::write(pipe, bytes)?)) {
            return written;
        }
    }
}

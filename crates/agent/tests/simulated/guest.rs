//! A guest that is a task of the test. It speaks the real link, and runs [`Script`]s.
//!
//! It answers only the requests that a boot, a shell turn and a halt need.

use std::io;
use std::sync::Arc;

use dormouse_link::message::{
    self, ByteBuf, Channel, Exit, Failure, FailureKind, Output, Process, Reply, Request, Selector,
    Spawn,
};
use dormouse_link::{Link, Stream};
use dormouse_sandbox::SIGKILL;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::DuplexStream;
use tokio::time::Instant;

use crate::script::{Job, Script};

/// What all of a test's guests have been asked to do, in order.
#[derive(Clone, Default)]
pub struct History {
    /// How many guests have booted, including the one from which the template's disk is made.
    pub boots: usize,
    /// The text of each shell command that was started.
    pub commands: Vec<String>,
    pub signals: Vec<Signal>,
    /// The requests that a guest did not understand. Any of these fails the test.
    pub refusals: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Signal {
    pub number: i32,
    pub at: Instant,
}

pub struct Guest {
    link: Link,
    boot_id: String,
    processes: Mutex<Vec<GuestProcess>>,
    history: Arc<Mutex<History>>,
}

#[derive(Clone)]
struct GuestProcess {
    spawn: Spawn,
    pid: u32,
    job: Job,
}

impl GuestProcess {
    fn describe(&self) -> Process {
        let progress = self.job.progress();
        Process {
            id: self.spawn.id.clone(),
            pid: self.pid,
            tag: self.spawn.tag.clone(),
            argv: arguments(&self.spawn),
            mode: self.spawn.mode,
            running: progress.status.is_none(),
            written: progress.output.len() as u64,
            note: self.spawn.note.clone(),
        }
    }
}

impl Guest {
    pub fn boot(history: Arc<Mutex<History>>) -> Arc<Self> {
        history.lock().boots += 1;
        Arc::new(Self {
            link: Link::guest(),
            boot_id: dormouse_base::new_id('b'),
            processes: Mutex::default(),
            history,
        })
    }

    /// Answers the host's requests until it drops its end of `pipe`.
    pub async fn serve(self: Arc<Self>, pipe: DuplexStream) {
        let accept = async {
            while let Some(stream) = self.link.accept().await {
                // An answer fails only if the host has stopped listening for it.
                tokio::spawn(self.clone().answer(stream));
            }
        };
        tokio::select! {
            _cut = self.link.run(pipe) => {}
            () = accept => {}
        }
    }

    async fn answer(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        let stream = &mut stream;
        let request: Request = message::receive(stream).await?;
        match request {
            Request::Ping => reply(stream, Ok(self.boot_id.clone())).await,
            Request::Configure(_) => reply(stream, Ok(Some(self.boot_id.clone()))).await,
            Request::Mount { .. } | Request::Sync => reply(stream, Ok(())).await,
            Request::Spawn(spawn) if spawn.attach => follow(stream, self.spawn(spawn), 0).await,
            Request::Spawn(spawn) => {
                let started = self.spawn(spawn).map(|process| process.describe());
                reply(stream, started).await
            }
            Request::Attach {
                process: Selector::Id(id),
                offset: Some(offset),
            } => follow(stream, self.find(&id), offset).await,
            Request::Signal {
                process: Selector::Id(id),
                signal,
            } => reply(stream, self.signal(&id, signal)).await,
            Request::List => reply(stream, Ok(self.list())).await,
            Request::Halt => {
                self.kill_all();
                reply(stream, Ok(())).await
            }
            // No process runs out of RAM here.
            Request::WatchKills => std::future::pending().await,
            unknown => {
                let failure = self.refuse(format!("{unknown:?}"));
                reply::<()>(stream, Err(failure)).await
            }
        }
    }

    /// Starts a process, unless one with its id has been started before.
    fn spawn(&self, spawn: Spawn) -> Reply<GuestProcess> {
        if let Ok(existing) = self.find(&spawn.id) {
            return Ok(existing);
        }
        let script = self.script_for(&spawn)?;

        let mut processes = self.processes.lock();
        let process = GuestProcess {
            spawn,
            pid: u32::try_from(processes.len()).unwrap() + 1,
            job: script.start(),
        };
        processes.push(process.clone());
        Ok(process)
    }

    /// Finds out what a process is to do, and records it if it is a shell turn's command.
    fn script_for(&self, spawn: &Spawn) -> Reply<Script> {
        let argv = arguments(spawn);
        let words: Vec<&str> = argv.iter().map(String::as_str).collect();
        let script = match words[..] {
            ["/bin/bash", "-c", command] => {
                self.history.lock().commands.push(command.to_owned());
                Script::parse(command)
            }
            // A template's first boot runs these to warm its caches.
            [.., "true" | "/bin/true"] => Some(Script::default()),
            _ => None,
        };
        script.ok_or_else(|| self.refuse(format!("the command {argv:?}")))
    }

    fn find(&self, id: &str) -> Reply<GuestProcess> {
        let processes = self.processes.lock();
        match processes.iter().find(|process| process.spawn.id == id) {
            Some(process) => Ok(process.clone()),
            None => Err(Failure::new(FailureKind::NotFound, "no such process")),
        }
    }

    fn list(&self) -> Vec<Process> {
        let processes = self.processes.lock();
        processes.iter().map(GuestProcess::describe).collect()
    }

    fn signal(&self, id: &str, number: i32) -> Reply<()> {
        let process = self.find(id)?;
        let at = Instant::now();
        self.history.lock().signals.push(Signal { number, at });
        process.job.signal(number);
        Ok(())
    }

    fn kill_all(&self) {
        for process in self.processes.lock().iter() {
            process.job.signal(SIGKILL);
        }
    }

    /// Records a refusal too, since the host passes over some failures in silence.
    fn refuse(&self, what: String) -> Failure {
        let message = format!("the simulated guest does not know {what}");
        eprintln!("{message}");
        self.history.lock().refusals.push(what);
        Failure::new(FailureKind::Invalid, message)
    }
}

fn arguments(spawn: &Spawn) -> Vec<String> {
    spawn
        .argv
        .iter()
        .map(|word| String::from_utf8_lossy(word).into_owned())
        .collect()
}

async fn reply<T: Serialize>(stream: &mut Stream, reply: Reply<T>) -> io::Result<()> {
    message::send(stream, &reply).await
}

/// Replies with the process, and then sends its output from `offset` to its end.
async fn follow(stream: &mut Stream, process: Reply<GuestProcess>, offset: u64) -> io::Result<()> {
    let process = match process {
        Ok(process) => process,
        Err(failure) => return reply::<()>(stream, Err(failure)).await,
    };
    reply(stream, Ok(process.describe())).await?;

    let mut changes = process.job.watch();
    let mut sent = usize::try_from(offset).unwrap();
    loop {
        let progress = process.job.progress();
        if progress.output.len() > sent {
            let data = Output::Data {
                channel: Channel::Stdout,
                bytes: ByteBuf::from(progress.output[sent..].to_vec()),
            };
            message::send(stream, &data).await?;
            sent = progress.output.len();
        }
        if let Some(status) = progress.status {
            let exit = Exit {
                status,
                stderr_tail: String::new(),
            };
            return message::send(stream, &Output::End(exit)).await;
        }
        changes.changed().await.unwrap();
    }
}

//! The simulated guest's processes, which run a tiny subset of the shell on tokio's clock.

use std::time::Duration;

use dormouse_link::message::Status;
use dormouse_sandbox::SIGTERM;
use tokio::sync::watch;

enum Step {
    Echo(String),
    Sleep(Duration),
    Exit(i32),
}

/// What a process does. The default does nothing, and succeeds.
#[derive(Default)]
pub struct Script {
    steps: Vec<Step>,
    ignores_sigterm: bool,
}

impl Script {
    /// Reads `echo TEXT`, `sleep SECONDS`, `exit CODE` and `trap '' TERM`, with `;` between them.
    ///
    /// Returns `None` for anything else.
    pub fn parse(text: &str) -> Option<Self> {
        let mut script = Self::default();
        for command in text.split(';') {
            match command.trim().split_once(' ')? {
                ("echo", words) => script.steps.push(Step::Echo(format!("{words}\n"))),
                ("sleep", seconds) => {
                    let duration = Duration::from_secs(seconds.parse().ok()?);
                    script.steps.push(Step::Sleep(duration));
                }
                ("exit", code) => script.steps.push(Step::Exit(code.parse().ok()?)),
                ("trap", "'' TERM") => script.ignores_sigterm = true,
                _ => return None,
            }
        }
        Some(script)
    }

    pub fn start(self) -> Job {
        let job = Job {
            progress: watch::Sender::default(),
            ignores_sigterm: self.ignores_sigterm,
        };
        tokio::spawn(job.clone().run(self.steps));
        job
    }
}

#[derive(Clone, Default)]
pub struct Progress {
    pub output: Vec<u8>,
    /// How the process has ended, or `None` while it runs.
    pub status: Option<Status>,
}

/// A handle on a script that has been started.
#[derive(Clone)]
pub struct Job {
    progress: watch::Sender<Progress>,
    ignores_sigterm: bool,
}

impl Job {
    pub fn progress(&self) -> Progress {
        self.progress.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    pub fn signal(&self, signal: i32) {
        if signal == SIGTERM && self.ignores_sigterm {
            return;
        }
        self.end(Status::Signal(signal));
    }

    async fn run(self, steps: Vec<Step>) {
        for step in steps {
            if self.progress().status.is_some() {
                return;
            }
            match step {
                Step::Echo(line) => self.write(&line),
                Step::Sleep(duration) => tokio::time::sleep(duration).await,
                Step::Exit(code) => self.end(Status::Code(code)),
            }
        }
        self.end(Status::Code(0));
    }

    fn write(&self, text: &str) {
        self.progress
            .send_modify(|progress| progress.output.extend_from_slice(text.as_bytes()));
    }

    /// Ends the process, unless it has ended already.
    fn end(&self, status: Status) {
        self.progress.send_modify(|progress| {
            progress.status.get_or_insert(status);
        });
    }
}

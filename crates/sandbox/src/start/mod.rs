//! What a template starts: systemd, services and a start command, in that order. They run before the template's snapshot
//! is taken, and again at each cold boot.

mod services;
mod systemd;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_gateway::{Gateway, Grant, Policy, Rule, Terms};
use dormouse_link::message::{ByteBuf, Failure, FailureKind, Mode, Output, Spawn, Status, Stderr};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::services::Service;
use crate::sandbox::variables_of;
use crate::{Attachment, Error, Guest, Image, Spec};

const PATIENCE: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(300);
const MAX_SHOWN: usize = 1500;
const TAG: &str = "start";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// Empty if there is only something to wait for.
    pub argv: Vec<String>,
    pub ready: Ready,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ready {
    /// It is run until it succeeds.
    Command(Vec<String>),
    Port(u16),
    Seconds(u64),
}

/// How much longer than others it may take to boot.
pub(crate) fn patience(spec: &Spec) -> Duration {
    spec.image
        .start
        .as_ref()
        .map_or(Duration::ZERO, |_| PATIENCE)
}

/// Returns once all is ready. A container cannot have systemd, and goes without.
pub(crate) async fn run(guest: &Guest, spec: &Spec, is_vm: bool) -> Result<(), Error> {
    let Some(start) = &spec.image.start else {
        return Ok(());
    };
    // The rest may not need it.
    let booted = if spec.image.systemd && is_vm {
        systemd::boot(guest).await
    } else {
        Ok(())
    };
    let begun = services::begin(guest, spec).await;
    tokio::select! {
        ready = run_command(guest, spec, start), if begun.is_ok() => ready?,
        failure = services::watch(guest, spec), if begun.is_ok() => return Err(failure),
        else => {}
    }
    booted.and(begun)?;
    services::settle(guest, spec).await
}

fn spawn_of(spec: &Spec, argv: &[String]) -> Spawn {
    Spawn {
        id: dormouse_base::new_id('p'),
        argv: argv
            .iter()
            .map(|word| ByteBuf::from(word.as_bytes()))
            .collect(),
        env: variables_of(&spec.image).collect(),
        user: spec.user.clone(),
        cwd: spec.image.workdir.clone(),
        mode: Mode::Detached,
        stderr: Stderr::Merged,
        ..Spawn::default()
    }
}

/// `what` completes "the template's …".
fn failure(what: &str, printed: &[u8]) -> Error {
    let said = String::from_utf8_lossy(printed)
        .trim()
        .replace(|letter: char| letter.is_control() && letter != '\n', "");
    Error::Guest(Failure::new(
        FailureKind::Invalid,
        format!("the template's {what}\n{said}").trim_end(),
    ))
}

/// A command that ends well may have left a server behind, so only one that fails is an error.
async fn run_command(
    guest: &Guest,
    spec: &Spec,
    Start { argv, ready }: &Start,
) -> Result<(), Error> {
    let spawn = |argv: &[String]| spawn_of(spec, argv);
    let (mut printed, mut checked) = (Vec::new(), Vec::new());
    let server = match argv.is_empty() {
        true => None,
        false => Some(
            guest
                .spawn_attached(Spawn {
                    tag: Some(TAG.into()),
                    ..spawn(argv)
                })
                .await?,
        ),
    };
    let fails = async {
        if let Some(server) = server
            && let status = finish(server, &mut printed).await?
            && status != Status::Code(0)
        {
            return Ok(status);
        }
        std::future::pending::<Result<_, Error>>().await
    };
    let is_ready = async {
        loop {
            checked.clear();
            match ready {
                Ready::Command(argv)
                    if finish(guest.spawn_attached(spawn(argv)).await?, &mut checked).await?
                        != Status::Code(0) => {}
                Ready::Port(port) if guest.connect(*port).await.is_err() => {}
                Ready::Seconds(seconds) => {
                    break tokio::time::sleep(Duration::from_secs(*seconds)).await;
                }
                _ => break,
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Ok(())
    };
    let why = tokio::select! {
        ready = is_ready => return ready,
        status = fails => format!("ended with {}", status?),
        () = tokio::time::sleep(PATIENCE) => format!("was not ready within {} minutes", PATIENCE.as_secs() / 60),
    };
    Err(failure(
        &format!("start command {why}"),
        &[printed, checked].concat(),
    ))
}

/// Keeps the end of its output in `printed`.
async fn finish(mut output: Attachment, printed: &mut Vec<u8>) -> Result<Status, Error> {
    loop {
        match output.next().await? {
            Output::End(exit) => return Ok(exit.status),
            Output::Data { bytes, .. } => printed.extend_from_slice(&bytes),
            Output::Gap(_) => {}
        }
        printed.drain(..printed.len().saturating_sub(MAX_SHOWN));
        output.acknowledge(output.offset).await;
    }
}

/// What a start command may reach before there is a sandbox: any public host, as its build could, with no secret.
pub(crate) struct Public {
    terms: Arc<Terms>,
    never: watch::Sender<()>,
}

impl Public {
    pub async fn new(gateway: &Gateway, image: &Image) -> Self {
        let policy = if image.offline {
            Policy::default()
        } else {
            Policy::open()
        };
        Self {
            terms: gateway.terms(&policy, Vec::new()).await.into(),
            never: watch::Sender::new(()),
        }
    }
}

#[async_trait]
impl Grant for Public {
    fn name(&self) -> &str {
        "template"
    }

    async fn terms(&self) -> Result<Arc<Terms>, dormouse_gateway::TermsUnavailable> {
        Ok(self.terms.clone())
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.never.subscribe()
    }

    fn report(&self, _: String) {}

    async fn wants(&self, _: Rule) {}

    fn used_once(&self, _: &Rule) {}
}

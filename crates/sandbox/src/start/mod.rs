//! Runs what a template starts: systemd, services and a start command, in that order.
//!
//! They run before the template's snapshot is taken, and again at each cold boot.

mod command;
mod grant;
mod services;
mod systemd;

use std::time::Duration;

use dormouse_link::message::{ByteBuf, Failure, FailureKind, Mode, Output, Spawn, Status, Stderr};

pub use self::grant::TemplateGrant;
use crate::environment;
use crate::error::Error;
use crate::guest::{Attachment, Guest};
use crate::spec::Spec;

/// How long a start command has to become ready.
const READY_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// How much of the end of a program's output goes into an error.
const MAX_OUTPUT_BYTES: usize = 1500;

/// How much longer than others a sandbox with this spec may take to boot.
pub fn extra_boot_time(spec: &Spec) -> Duration {
    if spec.image.start.is_some() {
        READY_TIMEOUT
    } else {
        Duration::ZERO
    }
}

/// Starts everything, and returns once it is ready. A container cannot have systemd, and goes
/// without.
pub async fn run(guest: &Guest, spec: &Spec, is_vm: bool) -> Result<(), Error> {
    let Some(start) = &spec.image.start else {
        return Ok(());
    };
    // A failure of systemd is reported only later, since the rest may not need it.
    let systemd_booted = if spec.image.systemd && is_vm {
        systemd::boot(guest).await
    } else {
        Ok(())
    };
    let services_started = services::start(guest, spec).await;
    if services_started.is_ok() {
        tokio::select! {
            ready = command::run_until_ready(guest, spec, start) => ready?,
            error = services::wait_for_failure(guest, spec) => return Err(error),
        }
    }
    systemd_booted?;
    services_started?;
    services::wait_until_stable(guest, spec).await
}

/// A process with the template's user, variables and working directory.
fn template_process(spec: &Spec, argv: &[String]) -> Spawn {
    Spawn {
        id: dormouse_base::new_id('p'),
        argv: argv
            .iter()
            .map(|word| ByteBuf::from(word.as_bytes()))
            .collect(),
        env: environment::of_image(&spec.image),
        user: spec.user.clone(),
        cwd: spec.image.workdir.clone(),
        mode: Mode::Detached,
        stderr: Stderr::Merged,
        ..Spawn::default()
    }
}

/// An error that shows a program's output. `problem` completes "the template's …".
fn template_error(problem: &str, output: &[u8]) -> Error {
    let output = String::from_utf8_lossy(output)
        .trim()
        .replace(|letter: char| letter.is_control() && letter != '\n', "");
    let message = format!("the template's {problem}\n{output}");
    Error::Guest(Failure::new(FailureKind::Invalid, message.trim_end()))
}

/// Waits until a process has ended, and keeps the end of its output in `tail`.
async fn wait_for_exit(mut process: Attachment, tail: &mut Vec<u8>) -> Result<Status, Error> {
    loop {
        match process.next().await? {
            Output::End(exit) => return Ok(exit.status),
            Output::Data { bytes, .. } => tail.extend_from_slice(&bytes),
            Output::Gap(_) => {}
        }
        let excess = tail.len().saturating_sub(MAX_OUTPUT_BYTES);
        tail.drain(..excess);
        process.acknowledge(process.offset).await;
    }
}

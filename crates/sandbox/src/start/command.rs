//! Runs a template's start command, and waits until it is ready.

use std::time::Duration;

use dormouse_link::message::Status;
use tokio::time::sleep;

use super::{POLL_INTERVAL, READY_TIMEOUT, template_error, template_process, wait_for_exit};
use crate::error::Error;
use crate::guest::{Attachment, Guest};
use crate::spec::{Ready, Spec, Start};

/// The start command's tag in the guest's list of processes.
const TAG: &str = "start";

pub async fn run_until_ready(guest: &Guest, spec: &Spec, start: &Start) -> Result<(), Error> {
    let command = if start.argv.is_empty() {
        None
    } else {
        let mut spawn = template_process(spec, &start.argv);
        spawn.tag = Some(TAG.into());
        Some(guest.spawn_attached(spawn).await?)
    };

    let mut command_output = Vec::new();
    let mut check_output = Vec::new();
    let minutes = READY_TIMEOUT.as_secs() / 60;
    let problem = tokio::select! {
        ready = wait_until_ready(guest, spec, &start.ready, &mut check_output) => return ready,
        status = wait_for_failure(command, &mut command_output) => {
            format!("start command ended with {}", status?)
        }
        () = sleep(READY_TIMEOUT) => {
            format!("start command was not ready within {minutes} minutes")
        }
    };
    let output = [command_output, check_output].concat();
    Err(template_error(&problem, &output))
}

/// Returns only if the command fails. One that ends well may have left a server behind.
async fn wait_for_failure(
    command: Option<Attachment>,
    output: &mut Vec<u8>,
) -> Result<Status, Error> {
    if let Some(command) = command {
        let status = wait_for_exit(command, output).await?;
        if status != Status::Code(0) {
            return Ok(status);
        }
    }
    std::future::pending().await
}

/// Repeats the readiness check until it passes. `output` holds what the latest check printed.
async fn wait_until_ready(
    guest: &Guest,
    spec: &Spec,
    ready: &Ready,
    output: &mut Vec<u8>,
) -> Result<(), Error> {
    loop {
        output.clear();
        let is_ready = match ready {
            Ready::Command(argv) => {
                let check = guest.spawn_attached(template_process(spec, argv)).await?;
                wait_for_exit(check, output).await? == Status::Code(0)
            }
            Ready::Port(port) => guest.connect(*port).await.is_ok(),
            Ready::Seconds(seconds) => {
                sleep(Duration::from_secs(*seconds)).await;
                true
            }
        };
        if is_ready {
            return Ok(());
        }
        sleep(POLL_INTERVAL).await;
    }
}

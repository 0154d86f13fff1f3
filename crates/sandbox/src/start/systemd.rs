//! Boots systemd, and waits until its units have started.

use std::time::Duration;

use dormouse_link::message::{ByteBuf, Mode, Spawn, Stderr};
use tokio::time::{sleep, timeout};

use super::{POLL_INTERVAL, template_error, wait_for_exit};
use crate::environment;
use crate::error::Error;
use crate::guest::Guest;
use crate::spec::Image;

const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const SHOW_STATE: &str = "systemctl is-system-running --wait";
const SHOW_WARNINGS: &str = "journalctl --boot --priority=warning --lines=15 --output=cat";
const SHOW_JOBS: &str = "systemctl list-jobs";

/// Starts systemd. A unit that fails is no error: it is the image's own affair, as on any machine.
pub async fn boot(guest: &Guest) -> Result<(), Error> {
    let env = environment::of_image(&Image::default());
    guest.start_systemd(env).await?;
    if let Ok(booted) = timeout(BOOT_TIMEOUT, wait_until_booted(guest)).await {
        return booted;
    }

    let minutes = BOOT_TIMEOUT.as_secs() / 60;
    let problem = format!("systemd had not finished starting within {minutes} minutes");
    let jobs = output_of(guest, SHOW_JOBS).await?;
    Err(template_error(&problem, &jobs))
}

async fn wait_until_booted(guest: &Guest) -> Result<(), Error> {
    loop {
        let state = output_of(guest, SHOW_STATE).await?;
        match state.trim_ascii() {
            b"running" | b"degraded" => return Ok(()),
            b"maintenance" => {
                let warnings = output_of(guest, SHOW_WARNINGS).await?;
                return Err(template_error(
                    "systemd has gone into rescue mode",
                    &warnings,
                ));
            }
            // Any other answer means that systemd does not listen yet.
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Runs `command` as root, and returns the end of its output, whatever its status.
async fn output_of(guest: &Guest, command: &str) -> Result<Vec<u8>, Error> {
    let spawn = Spawn {
        id: dormouse_base::new_id('p'),
        argv: command.split(' ').map(ByteBuf::from).collect(),
        user: "root".into(),
        mode: Mode::Detached,
        stderr: Stderr::Merged,
        ..Spawn::default()
    };
    let process = guest.spawn_attached(spawn).await?;
    let mut output = Vec::new();
    wait_for_exit(process, &mut output).await?;
    Ok(output)
}

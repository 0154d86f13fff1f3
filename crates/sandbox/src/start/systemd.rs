//! Boots systemd, and waits until its units have started.

use std::time::Duration;

use dormouse_link::message::{Mode, Spawn, Stderr};

use super::{LOOK_EVERY, failure, finish};
use crate::sandbox::variables_of;
use crate::{Error, Guest, Image};

const PATIENCE: Duration = Duration::from_secs(300);

async fn ask(guest: &Guest, command: &str) -> Result<Vec<u8>, Error> {
    let (id, argv) = (
        dormouse_base::new_id('p'),
        command
            .split(' ')
            .map(|word| word.as_bytes().to_vec().into()),
    );
    let spawn = Spawn {
        id,
        argv: argv.collect(),
        user: "root".into(),
        mode: Mode::Detached,
        stderr: Stderr::Merged,
        ..Spawn::default()
    };
    let mut printed = Vec::new();
    finish(guest.spawn_attached(spawn).await?, &mut printed)
        .await
        .map(|_| printed)
}

/// A unit that has failed is the image's own affair, as on any machine.
pub async fn boot(guest: &Guest) -> Result<(), Error> {
    guest
        .start_systemd(variables_of(&Image::default()).collect())
        .await?;
    let has_booted = async {
        loop {
            match ask(guest, "systemctl is-system-running --wait")
                .await?
                .trim_ascii()
            {
                b"running" | b"degraded" => return Ok(()),
                b"maintenance" => {
                    let why = ask(
                        guest,
                        "journalctl --boot --priority=warning --lines=15 --output=cat",
                    )
                    .await?;
                    return Err(failure("systemd has gone into rescue mode", &why));
                }
                // It does not listen yet.
                _ => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
    };
    match tokio::time::timeout(PATIENCE, has_booted).await {
        Ok(booted) => booted,
        Err(_) => {
            let what = format!(
                "systemd had not finished starting within {} minutes",
                PATIENCE.as_secs() / 60
            );
            Err(failure(&what, &ask(guest, "systemctl list-jobs").await?))
        }
    }
}

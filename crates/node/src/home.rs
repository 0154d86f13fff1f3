//! What can be done with a home folder without opening a node on it.

use std::fs::{Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, bail};
use dormouse_api::home::Home;
use fs_err as fs;

const UNUSABLE_HOME: &str = "cannot use the home folder (DORMOUSE_HOME)";
/// A client that looks for a server holds the lock for an instant, so one attempt is not enough.
const LOCK_ATTEMPTS: u32 = 25;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Locks a home, and first creates it if need be. No server starts on the home while the returned
/// file is open.
pub async fn lock(home: &Home) -> anyhow::Result<fs::File> {
    fs::create_dir_all(&home.root).context(UNUSABLE_HOME)?;
    // Nobody else may read the disks and the database. This fails on a folder that we may write in
    // but do not own, which then stays as it is.
    let _ = fs::set_permissions(&home.root, Permissions::from_mode(0o700));
    let file = fs::OpenOptions::new()
        .create(true)
        .append(true)
        .open(home.lock_file())
        .context(UNUSABLE_HOME)?;

    for _ in 0..LOCK_ATTEMPTS {
        match file.file().try_lock() {
            Ok(()) => {
                // A server that crashed has left its address behind.
                let _ = fs::remove_file(home.address_file());
                return Ok(file);
            }
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY_DELAY).await,
            Err(TryLockError::Error(error)) => {
                return Err(error).context("cannot lock the home folder");
            }
        }
    }

    let holder = match home.address()? {
        Some(address) => format!(" (pid {}, {})", address.pid, address.url),
        None => String::new(),
    };
    bail!(
        "another server is already running on {}{holder}; \
         stop it with `dormouse down`, or set DORMOUSE_HOME",
        home.root.display()
    )
}

/// The ids of the home's sandboxes whose machines are running, whether or not a server is.
pub fn running_sandboxes(home: &Home) -> Vec<String> {
    let Ok(folders) = std::fs::read_dir(home.root.join("sandboxes")) else {
        return Vec::new();
    };
    folders
        .flatten()
        .filter(|folder| dormouse_vmm::is_running(&folder.path()))
        .map(|folder| folder.file_name().to_string_lossy().into_owned())
        .collect()
}

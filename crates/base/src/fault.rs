//! Fault injection: the steps at which tests crash the server or make it fail.
//!
//! It works only in a debug build, and only if `DORMOUSE_FAULTS` names a folder. A file there
//! with a step's name is consumed when that step is reached. The file holds `crash`, `fail`, or
//! `wait` to stay at the step until the file is removed.

use std::io;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

/// Marks a step at which a test may inject a fault.
pub fn step(name: &str) -> io::Result<()> {
    if !cfg!(debug_assertions) {
        return Ok(());
    }
    let Some(folder) = std::env::var_os("DORMOUSE_FAULTS") else {
        return Ok(());
    };
    let file = Path::new(&folder).join(name);
    let Ok(fault) = std::fs::read_to_string(&file) else {
        return Ok(());
    };

    if fault == "wait" {
        std::fs::write(&file, "waiting")?;
        tokio::task::block_in_place(|| wait_for_removal(&file));
        return Ok(());
    }
    let _ = std::fs::remove_file(&file);
    if fault == "crash" {
        let _ = kill_process(getpid(), Signal::KILL);
    }
    Err(io::Error::other(format!("a fault was injected at {name}")))
}

fn wait_for_removal(file: &Path) {
    while file.exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

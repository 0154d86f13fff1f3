//! The steps at which tests crash the server or make it fail. A release build has none.
//!
//! If `DORMOUSE_FAULTS` names a folder, a file there with a step's name is taken, once, when that step is reached.
//! It holds `crash`, `fail`, or `wait` to stay there until the file is removed.

use std::io;

use rustix::process::{Signal, getpid, kill_process};

pub fn step(name: &str) -> io::Result<()> {
    let folder = std::env::var_os("DORMOUSE_FAULTS").filter(|_| cfg!(debug_assertions));
    let Some(file) = folder.map(|folder| std::path::Path::new(&folder).join(name)) else {
        return Ok(());
    };
    let Ok(fault) = std::fs::read_to_string(&file) else {
        return Ok(());
    };
    if fault == "wait" && std::fs::write(&file, "waiting").is_ok() {
        tokio::task::block_in_place(|| {
            while file.exists() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        return Ok(());
    }
    let _ = std::fs::remove_file(&file);
    if fault == "crash" {
        let _ = kill_process(getpid(), Signal::KILL);
    }
    Err(io::Error::other(format!("a fault was injected at {name}")))
}

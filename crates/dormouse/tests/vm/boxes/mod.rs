//! The other kinds of machine: with services or systemd, a desktop, a model, Docker, the lean
//! kernel, and arm64.

mod arm64;
mod desktop;
mod docker;
mod kernel;
mod model;
mod services;
mod systems;

use std::path::PathBuf;

use crate::support::daemon::tool;
use crate::support::host::Ran;
use crate::support::{Host, eventually};

/// Copies a file that `make test-full` has made to where the product's user can read it.
fn provide(host: &Host, made: &str, name: &str) -> PathBuf {
    let path = host.folder.join(name);
    if let Err(error) = std::fs::copy(tool(made), &path) {
        panic!("`make test-full` makes {made}: {error}");
    }
    path
}

/// Runs a script in `box` as root.
fn as_root(host: &Host, script: &str) -> Ran {
    host.run(&["exec", "-u", "root", "box", "--", "sh", "-c", script])
}

/// Runs a script in `box` again and again until it succeeds, and returns its output.
#[track_caller]
fn retry_script(host: &Host, script: &str) -> String {
    eventually(script, || {
        let ran = host.exec("box", &["sh", "-c", script]);
        if ran.code == 0 { Some(ran.ok()) } else { None }
    })
}

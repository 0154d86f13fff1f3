//! The other kinds of machine: with services or systemd, a desktop, a model, Docker, the lean kernel, and arm64.

mod arm64;
mod desktop;
mod docker;
mod kernel;
mod model;
mod services;
mod systems;

use crate::support::Host;
use crate::support::daemon::tool;

/// Puts a file that `make test-full` has made where the product's user can read it.
fn provide(host: &Host, made: &str, name: &str) -> std::path::PathBuf {
    let path = host.folder.join(name);
    std::fs::copy(tool(made), &path)
        .unwrap_or_else(|error| panic!("`make test-full` makes {made}: {error}"));
    path
}

/// Waits in `box` until a script succeeds, and returns what it printed.
#[track_caller]
fn until(host: &Host, script: &str) -> String {
    crate::support::eventually(script, || {
        let ran = host.run(&["exec", "box", "--", "sh", "-c", script]);
        (ran.code == 0).then(|| ran.ok())
    })
}

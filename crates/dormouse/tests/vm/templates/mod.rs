//! Templates from images and Dockerfiles, made with the CLI.

mod archives;
mod dockerfiles;
mod lending;
mod registries;

use crate::support::host::Ran;
use crate::support::images::Layer;
use crate::support::{Host, column};

/// Runs `dormouse template build`.
pub fn build(host: &Host, arguments: &[&str]) -> Ran {
    host.run(&[&["template", "build"], arguments].concat())
}

/// Makes the template `tiny`, which is only busybox, from the archive `tiny.tar`.
pub fn build_tiny(host: &Host) {
    host.write("tiny.tar", Layer::of_busybox().tar());
    build(host, &["tiny", "--from", "tiny.tar"]).ok();
}

/// A server that has the template `tiny`.
pub fn host_with_tiny() -> Host {
    let host = Host::start("");
    build_tiny(&host);
    host
}

/// Runs a script, which must succeed, in a throwaway sandbox of a template.
#[track_caller]
fn sh_in_template(host: &Host, template: &str, script: &str) -> String {
    host.run(&["run", "-t", template, "--", "sh", "-c", script])
        .ok()
}

/// The templates that a test has built. A host of VMs is seeded with `base`, which is left out.
fn template_names(host: &Host) -> Vec<String> {
    let mut names = column(&host.json(&["template", "ls"]), "templateID");
    names.retain(|name| name != "base");
    names
}

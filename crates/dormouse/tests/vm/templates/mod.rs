//! Templates from images and Dockerfiles, made with the CLI.

mod archives;
mod dockerfiles;
mod lending;
mod registries;

use crate::support::Host;
use crate::support::host::Ran;
use crate::support::images::Layer;

pub fn build(host: &Host, arguments: &[&str]) -> Ran {
    host.run(&[&["template", "build"], arguments].concat())
}

/// Makes the template `tiny`.
pub fn build_tiny(host: &Host) {
    host.write("tiny.tar", Layer::of_busybox().tar());
    build(host, &["tiny", "--from", "tiny.tar"]).ok();
}

#[track_caller]
fn sh(host: &Host, template: &str, script: &str) -> String {
    host.run(&["run", "-t", template, "--", "sh", "-c", script])
        .ok()
}

fn names(host: &Host) -> Vec<String> {
    let all = host.json(&["template", "ls"]);
    all.as_array()
        .unwrap()
        .iter()
        .map(|one| one["templateID"].as_str().unwrap().to_owned())
        .collect()
}

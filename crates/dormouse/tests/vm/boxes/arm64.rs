//! An arm64 guest on QEMU's `virt` machine, emulated on an x86-64 host.

use axum::response::IntoResponse;
use serde_json::json;
use tar::EntryType;

use super::provide;
use crate::support::daemon::tool;
use crate::support::host::Ran;
use crate::support::images::{Layer, Shelf};
use crate::support::origin::Origin;
use crate::support::{Host, only_in_vms, skip};
use crate::templates::build;

#[test]
#[ignore = "slow: it needs an init that is built for arm64"]
fn an_arm64_guest_boots_runs_commands_sleeps_and_forks() {
    only_in_vms!("other architecture");
    if !tool("arm64/init").exists() {
        return skip(
            "an init for arm64 takes `rustup target add aarch64-unknown-linux-gnu` or micromamba, on x86-64",
        );
    }
    let origin = Origin::start(|_| "from outside".into_response());
    let host = Host::stopped(&origin.serving(&["api.test"]));
    let init = provide(&host, "arm64/init", "init");
    Ran::of(
        host.command(&["up"])
            .env("DORMOUSE_FOREIGN_INIT", init)
            .spawn()
            .unwrap(),
    )
    .ok();

    let busybox = std::fs::read(tool("arm64/busybox")).unwrap();
    let layers = [
        Layer::of_busybox().tar(),
        Layer::new()
            .entry(EntryType::Regular, "bin/busybox", 0o755, 0, busybox)
            .tar(),
    ];
    let mut shelf = Shelf::default();
    let images = [
        shelf.image("amd64", &json!({}), &layers[..1]),
        shelf.image("arm64", &json!({}), &layers),
    ];
    let index = shelf.index(&images);
    host.write("both.tar", shelf.oci_archive(&index));
    build(&host, &["tiny", "--from", "both.tar"]).ok();

    host.run(&[
        "create", "box", "-t", "tiny", "--cpus", "2", "--allow", "api.test",
    ])
    .ok();
    let sh =
        |sandbox: &str, script: &str| host.run(&["exec", sandbox, "--", "sh", "-c", script]).ok();
    assert_eq!(
        sh("box", "echo kept >/file; busybox uname -m; busybox nproc"),
        "aarch64\n2"
    );
    assert_eq!(sh("box", "wget -qO- http://api.test/"), "from outside");
    let pid = host.run(&["exec", "-d", "box", "--", "sleep", "6000"]).ok();
    host.run(&["sleep", "box"]).ok();
    for sandbox in [&*host.run(&["fork", "box"]).ok(), "box"] {
        assert_eq!(
            sh(sandbox, &format!("cat /file /proc/{pid}/comm")),
            "kept\nsleep"
        );
    }
    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(sh("box", "cat /file"), "kept");
}

//! An arm64 guest on QEMU's `virt` machine, emulated on an x86-64 host.

use axum::response::IntoResponse;
use serde_json::json;
use tar::EntryType;

use super::provide;
use crate::support::daemon::tool;
use crate::support::host::Ran;
use crate::support::images::{BlobStore, Layer};
use crate::support::origin::Origin;
use crate::support::{Host, args, runs_in_vms, scenario, skip};
use crate::templates::build;

scenario!(
    #[ignore = "slow: it needs an init that is built for arm64"]
    an_arm64_guest if can_emulate_arm64: boot_guest =>
    runs_commands_on_two_arm_cpus,
    reaches_an_allowed_host,
    keeps_its_processes_in_a_fork_of_its_sleep,
    keeps_its_files_through_a_cold_boot,
);

struct Guest {
    host: Host,
    _origin: Origin,
}

impl Guest {
    /// Runs a script with busybox's shell, since the image has no bash.
    #[track_caller]
    fn sh(&self, sandbox: &str, script: &str) -> String {
        self.host.exec(sandbox, &["sh", "-c", script]).ok()
    }
}

fn can_emulate_arm64() -> bool {
    if !runs_in_vms() {
        return false;
    }
    let has_init = tool("arm64/init").exists();
    if !has_init {
        skip(
            "an init for arm64 takes `rustup target add aarch64-unknown-linux-gnu` or micromamba, \
             on x86-64",
        );
    }
    has_init
}

fn archive_for_both_architectures() -> Vec<u8> {
    let busybox = std::fs::read(tool("arm64/busybox")).unwrap();
    let arm64_layer = Layer::new().entry(EntryType::Regular, "bin/busybox", 0o755, 0, busybox);
    let layers = [Layer::of_busybox().tar(), arm64_layer.tar()];

    let mut blobs = BlobStore::default();
    let amd64 = blobs.image("amd64", &json!({}), &layers[..1]);
    let arm64 = blobs.image("arm64", &json!({}), &layers);
    let index = blobs.index(&[amd64, arm64]);
    blobs.oci_archive(&index)
}

fn boot_guest() -> Guest {
    let origin = Origin::start(|_| "from outside".into_response());
    let host = Host::stopped(&origin.serving(&["api.test"]));
    let init = provide(&host, "arm64/init", "init");
    Ran::of_command(host.command(&["up"]).env("DORMOUSE_FOREIGN_INIT", init)).ok();

    host.write("both.tar", archive_for_both_architectures());
    build(&host, &["tiny", "--from", "both.tar"]).ok();
    host.run(&args("create box -t tiny --cpus 2 --allow api.test"))
        .ok();
    Guest {
        host,
        _origin: origin,
    }
}

fn runs_commands_on_two_arm_cpus(guest: &Guest) {
    let machine = guest.sh("box", "busybox uname -m; busybox nproc");
    assert_eq!(machine, "aarch64\n2");
}

fn reaches_an_allowed_host(guest: &Guest) {
    let page = guest.sh("box", "wget -qO- http://api.test/");
    assert_eq!(page, "from outside");
}

fn keeps_its_processes_in_a_fork_of_its_sleep(guest: &Guest) {
    let host = &guest.host;
    guest.sh("box", "echo kept >/file");
    let pid = host.run(&["exec", "-d", "box", "--", "sleep", "6000"]).ok();
    host.run(&["sleep", "box"]).ok();

    let fork = host.run(&["fork", "box"]).ok();

    for sandbox in [fork.as_str(), "box"] {
        let found = guest.sh(sandbox, &format!("cat /file /proc/{pid}/comm"));
        assert_eq!(found, "kept\nsleep");
    }
}

fn keeps_its_files_through_a_cold_boot(guest: &Guest) {
    guest.host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(guest.sh("box", "cat /file"), "kept");
}

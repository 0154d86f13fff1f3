//! Going cold and booting again.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::support::host::{Ran, is_slow};
use crate::support::{Host, assert_has, at_rest, in_containers, is_running, kill, skip};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
fn a_file_that_was_never_synced_survives_every_way_of_going_cold() {
    let host = Host::start("[sandbox]\ncold_after = '1s'");
    host.run(&["create", "box", "--idle", "3s"]).ok();
    let ways: [(&str, &dyn Fn()); 3] = [
        ("request", &|| {
            drop(host.run(&["sleep", "--cold", "box"]).ok())
        }),
        ("idleness", &|| host.wait_for_state("box", "cold")),
        ("down", &|| {
            host.run(&["down"]).ok();
            host.up();
            host.wait_for_state("box", "cold");
        }),
    ];
    for (way, go_cold) in ways {
        let before = host.sh(&format!(
            "head -c 3000000 /dev/urandom >{way}; md5sum {way} >>sums; {BOOT_ID}"
        ));
        let vmm = host.sandbox("box")["vmm_pid"].as_u64();
        go_cold();
        assert_eq!(
            (
                &host.sandbox("box")["state"],
                &host.sandbox("box")["vmm_pid"]
            ),
            (&json!("cold"), &json!(null)),
            "{way}"
        );
        assert!(
            !vmm.is_some_and(|pid| is_running(pid.try_into().unwrap())),
            "{way}"
        );
        assert_ne!(
            host.sh(&format!("md5sum --quiet -c sums && {BOOT_ID}")),
            before,
            "{way}"
        );
    }
    assert_eq!(host.sh("wc -l <sums"), "3");
    let disk = host
        .home
        .join("sandboxes")
        .join(host.sandbox("box")["id"].as_str().unwrap())
        .join("disk.ext4");
    assert!(
        fs::metadata(disk).unwrap().blocks() * 512 < 64 << 20,
        "the disk is sparse"
    );
}

#[test]
fn a_sandbox_outlives_the_cache_and_its_template() {
    let mut host = Host::with_sandbox(&[]);
    host.sh("echo kept >file");
    host.run(&["down"]).ok();
    // An empty cache is a deleted one, and spares the other tests.
    host.cache = host.folder.join("new cache");
    host.up();
    assert_eq!(host.sh("cat file; echo more >>file"), "kept");

    if is_slow() {
        return skip("building `base` afresh, since the emulated machine has no network");
    }
    let digest = || host.json(&["template", "ls"])[0]["digest"].clone();
    let old = digest();
    host.run(&["template", "build", "base"]).ok();
    assert_ne!(digest(), old);
    assert_eq!(
        fs::read_dir(host.home.join("disks")).unwrap().count(),
        1,
        "the old disk has no name, so it goes"
    );
    host.run(&["template", "rm", "base"]).ok();
    host.run(&["sleep", "--cold", "box"]).ok();
    assert_eq!(host.sh("cat file; python3 -c 'print(1)'"), "kept\nmore\n1");
}

#[test]
fn silent_work_keeps_a_sandbox_awake_and_polling_does_not() {
    let host = Host::with_sandbox(&["--idle", "2s"]);
    assert_eq!(host.sh("sleep 10; echo finished"), "finished");
    host.run(&["exec", "-d", "box", "--", "sleep", "6000"]).ok();
    host.wait_for_state("box", at_rest());

    // Nor is a command cut short because its client has gone.
    let mut client = host.spawn(&[
        "exec",
        "box",
        "--",
        "sh",
        "-c",
        "echo; sleep 7; touch finished",
    ]);
    std::io::Read::read_exact(client.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    client.kill().unwrap();
    client.wait().unwrap();
    host.wait_for_state("box", at_rest());
    host.run(&["exec", "box", "--", "test", "-e", "finished"])
        .ok();
}

#[test]
fn sleep_waits_for_work_and_cuts_it_short_only_by_force() {
    let host = Host::with_sandbox(&[]);
    let work = host.spawn(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "trap 'echo tidy >ended; exit 1' TERM; touch started; sleep 6000 & wait",
    ]);
    host.sh("until [ -e started ]; do sleep 0.1; done");
    host.run(&["sleep", "box"]).fails("work in progress");
    host.run(&["sleep", "--force", "box"]).ok();
    assert_ne!(Ran::of(work).code, 0);
    host.run(&["sleep", "box"]).ok();
    assert_has(
        &host.run(&["wake", "box"]).stderr,
        if in_containers() {
            "booted in"
        } else {
            "woke in"
        },
    );
    assert_eq!(host.sh("cat ended; pgrep sleep || true"), "tidy");
}

#[test]
fn a_killed_vm_is_reported_and_boots_again_with_what_it_had_synced() {
    let host = Host::with_sandbox(&[]);
    let work = host.spawn(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "echo synced >file; sync file .; touch started; sleep 6000",
    ]);
    host.sh("until [ -e started ]; do sleep 0.1; done");
    kill(host.vmm_pid("box"));
    Ran::of(work).fails("its VM ended unexpectedly");
    assert_eq!(host.sandbox("box")["state"], "failed");
    assert_eq!(host.sh("cat file"), "synced");

    // The host's own crash takes the server and its VMs together.
    let vmm = host.vmm_pid("box");
    host.crash_server();
    kill(vmm);
    host.up();
    assert_eq!(host.sandbox("box")["state"], "cold");
    assert_eq!(host.sh("cat file"), "synced");
}

#[test]
fn deleting_ends_the_vm_and_frees_the_name_and_the_disk() {
    let host = Host::with_sandbox(&["--cpus", "2", "--ram", "1GiB"]);
    assert!(in_containers() || host.sh("nproc") == "2");
    host.run(&["create", "box"]).fails("exists already");
    for (option, cause) in [
        ("--ram=1M", "MiB of RAM"),
        ("--cpus=0", "CPUs"),
        ("--template=nope", "no template"),
        ("--secret=NOPE", "no secret"),
    ] {
        host.run(&["create", option]).fails(cause);
    }
    host.run(&["create", "../up"]).fails("cannot be a name");

    let vmm = host.vmm_pid("box");
    host.run(&["rm", "missing", "box"])
        .fails("`missing` was not found");
    assert!(!is_running(vmm));
    assert_eq!(
        fs::read_dir(host.home.join("sandboxes")).unwrap().count(),
        0
    );
    host.run(&["create", "box"]).ok();
}

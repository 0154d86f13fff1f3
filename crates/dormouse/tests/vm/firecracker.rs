//! What is particular to Firecracker: which releases are used, fetching one, and its own ways of saving and failing.
//!
//! The tests that need it running are for `make test-kvm`, which also runs the other groups on it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use rustix::process::Signal;

use crate::support::host::{Ran, driver, is_root, is_slow, under_the_jailer};
use crate::support::images::{Layer, gzip, sha256};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, signal, skip, wait_until};

const DOWNLOADS: &str = "/firecracker-microvm/firecracker/releases/download";
/// Where GitHub sends a download on to.
const ASSETS: &str = "release-assets.githubusercontent.com";
/// A checksum of some RAM, in RAM.
const REMEMBER: &str = "cd /dev/shm && head -c 1M /dev/urandom >>data && md5sum data >sum";
const RECALL: &str = "cd /dev/shm && md5sum --quiet -c sum";

macro_rules! only_on_firecracker {
    () => {
        if driver() != "firecracker" {
            return skip("this needs Firecracker on KVM, which `make test-kvm` runs");
        }
    };
}

#[test]
fn a_faulty_release_is_refused_with_its_fault() {
    let host = Host::stopped("[vmm]\ndriver = 'firecracker'\nfirecracker = '../firecracker'");
    host.run(&["up"]).fails("Firecracker is not installed");
    for (version, fault) in [
        ("1.13.1", "over 3 GiB"),
        ("1.15.0", "clock jump"),
        ("1.16.1", "lose the link"),
    ] {
        host.write_program(
            "firecracker",
            &format!("#!/bin/sh\necho Firecracker v{version}\n"),
        );
        host.run(&["up"]).fails(fault);
    }
    let doctor = host.run(&["doctor"]);
    assert_eq!(doctor.code, 1);
    assert_has(
        &doctor.stdout,
        "is Firecracker v1.16.1, which can lose the link",
    );
}

/// GitHub, with a release of every version whose programs only say that version. Its checksum files are true, but for
/// that of 1.17.1.
fn github() -> Origin {
    Origin::start(|request| {
        if request.headers.contains("host: github.com") {
            return match request.path.strip_prefix(DOWNLOADS) {
                Some(asset) => {
                    Redirect::temporary(&format!("https://{ASSETS}{asset}")).into_response()
                }
                None => StatusCode::NOT_FOUND.into_response(),
            };
        }
        let (tag, file) = request.path[1..].split_once('/').unwrap();
        let suffix = format!("{tag}-{}", std::env::consts::ARCH);
        let program = format!("#!/bin/sh\necho Firecracker {tag}\n");
        let archive = Layer::new()
            .file(
                &format!("release-{suffix}/firecracker-{suffix}.debug"),
                "symbols",
            )
            .file(&format!("release-{suffix}/firecracker-{suffix}"), &program)
            .file(&format!("release-{suffix}/jailer-{suffix}"), &program);
        let archive = gzip(&archive.tar());
        let checksum = sha256(if tag == "v1.17.1" {
            b"another"
        } else {
            &archive
        })
        .replace("sha256:", "");
        match file.strip_prefix(&format!("firecracker-{suffix}.tgz")) {
            Some("") => archive.into_response(),
            Some(".sha256.txt") => {
                format!("{checksum}  firecracker-{suffix}.tgz\n").into_response()
            }
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    })
}

#[test]
fn a_host_with_kvm_fetches_and_verifies_a_release_or_says_what_it_loses() {
    if dormouse_vmm::open_kvm().is_err() {
        return skip("fetching Firecracker needs a /dev/kvm that opens");
    }
    let github = github();
    let mut host = Host::stopped("");
    host.user = None;
    let up = |vmm: &str| {
        host.run(&["down"]).ok();
        host.configure(&format!(
            "{}[vmm]\nacceleration = 'kvm'\n{vmm}",
            github.serving(&["github.com", ASSETS])
        ));
        // This leaves out any Firecracker that the host has.
        Ran::of(
            host.command(&["up"])
                .env("PATH", "/usr/bin")
                .spawn()
                .unwrap(),
        )
    };
    let fetched = || {
        let all = fs::read_dir(host.home.join("boot")).into_iter().flatten();
        all.map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect::<Vec<_>>()
    };

    // The default release is pinned, so a checksum file that agrees with a forgery does not help it.
    up("driver = 'firecracker'")
        .fails("cannot fetch Firecracker 1.15.1: its archive has the SHA-256");
    up("driver = 'firecracker'\nfirecracker_release = '1.17.1'")
        .fails("its archive has the SHA-256");
    let without = up("driver = 'auto'");
    assert_eq!(
        without
            .stderr
            .matches("Firecracker is not used (cannot fetch")
            .count(),
        1,
        "{without:?}"
    );
    assert_has(&without.stderr, "so sandboxes run on QEMU, which is slower");
    assert_eq!(host.json(&["status"])["driver"], "qemu");
    assert!(fetched().is_empty());

    up("driver = 'firecracker'\nfirecracker_release = 'v1.17.0'").ok();
    assert_eq!(host.json(&["status"])["driver"], "firecracker");
    assert_eq!(fetched(), ["firecracker-1.17.0"]);
    assert!(host.home.join("boot/firecracker-1.17.0/jailer").exists());

    let requests = github.seen().len();
    up("driver = 'firecracker'\nfirecracker_release = '1.17.0'").ok();
    assert!(!up("driver = 'qemu'").stderr.contains("Firecracker"));
    assert_eq!(github.seen().len(), requests);
}

#[test]
fn a_user_who_may_not_open_kvm_is_told_to_join_its_group() {
    let host = Host::stopped("[vmm]\ndriver = 'auto'\nacceleration = 'auto'");
    let is_barred = !host
        .program("test")
        .args(["-w", "/dev/kvm"])
        .status()
        .unwrap()
        .success();
    if !(fs::exists("/dev/kvm").unwrap() && is_barred) {
        return skip("this needs a /dev/kvm that the product's user may not open");
    }
    for said in [host.run(&["up"]).stderr, host.run(&["doctor"]).stdout] {
        assert_has(&said, "sudo usermod --append --groups kvm");
        assert!(!said.contains("--driver container"), "{said}");
    }
}

#[test]
fn it_is_limited_to_32_cpus_and_names_the_signal_that_ends_it() {
    only_on_firecracker!();
    let host = Host::with_sandbox(&[]);
    host.run(&["create", "large", "--cpus", "33"])
        .fails("from 1 to 32 CPUs, not 33");
    host.run(&[
        "agent",
        "create",
        "large",
        "--harness",
        "shell",
        "--cpus",
        "33",
    ])
    .fails("from 1 to 32 CPUs");

    let vmm = host.vmm_pid("box");
    if under_the_jailer() {
        assert!(fs::metadata(format!("/proc/{vmm}")).unwrap().uid() >= 1 << 30);
        assert!(!fs::exists(format!("/proc/{vmm}/root/etc")).unwrap());
    }
    host.run(&["fork", "box"]).ok();
    host.crash_server();
    host.up();
    // This is the signal that its seccomp filter sends.
    signal(vmm, Signal::SYS);
    host.wait_for_state("box", "failed");
    let failure = host.sandbox("box")["failure"].to_string();
    assert_has(&failure, "(Shutting down VM after intercepting signal 31");
    assert!(
        !host
            .run(&["logs", "box"])
            .ok()
            .contains("memory backing file")
    );
}

#[test]
fn ram_on_both_sides_of_the_hole_for_devices_is_saved() {
    only_on_firecracker!();
    // A guest takes its RAM from the top, so it uses the part above the hole first, and init lies in the part below.
    let host = Host::with_sandbox(&["--ram", "4GiB"]);
    for _ in 0..2 {
        host.sh(REMEMBER);
        host.run(&["sleep", "box"]).ok();
        assert!(host.folder_of("box").join("ram/pages").exists());
        host.sh(RECALL);
    }
}

#[test]
fn ram_that_a_guest_has_freed_goes_back_to_the_host_and_is_not_saved() {
    // It writes over the same pages if the file is there.
    const FILL_RAM: &str = "head -c 200M /dev/zero | tr '\\0' x 1<>/dev/shm/large";
    only_on_firecracker!();
    let host = Host::with_sandbox(&["--ram", "512M"]);
    let own_mib = || dormouse_vmm::usage_of(host.vmm_pid("box")).unwrap().own_ram >> 20;
    let saved_mib = |file| {
        fs::metadata(host.folder_of("box").join(file))
            .unwrap()
            .blocks()
            >> 11
    };
    let use_and_free = || {
        host.run(&["hold", "box", "1h"]).ok();
        let before = own_mib();
        host.sh(FILL_RAM);
        assert!(own_mib() > 200);
        host.sh("rm /dev/shm/large");
        wait_until("the RAM to go back", || own_mib() < before + 30);
    };

    use_and_free();
    // This is too large for the free RAM that the guest has kept, so it goes into some that has been given back.
    host.sh(&format!(
        "head -c 16M /dev/urandom >/dev/shm/data && {REMEMBER}"
    ));
    // A later server finds the guest's RAM, though much of it is no longer a mapping of the base.
    host.crash_server();
    host.up();
    host.run(&["sleep", "box"]).ok();
    assert!(saved_mib("ram/pages") < 64);
    host.sh(RECALL);

    // After a boot it is Firecracker that writes the RAM.
    host.run(&["sleep", "--cold", "box"]).ok();
    host.sh(REMEMBER);
    use_and_free();
    host.run(&["sleep", "box"]).ok();
    assert!(saved_mib("ram/base.ram") < 200);
    host.sh(RECALL);

    // RAM that was in use at one sleep has gone into the base, and leaves it at the next once it is free.
    host.sh(FILL_RAM);
    host.run(&["sleep", "box"]).ok();
    assert!(saved_mib("ram/base.ram") > 200);
    use_and_free();
    host.run(&["sleep", "box"]).ok();
    assert!(saved_mib("ram/base.ram") < 200);
    host.sh(RECALL);
}

#[test]
fn a_sandbox_that_fell_asleep_on_qemu_keeps_its_processes_when_firecracker_arrives() {
    only_on_firecracker!();
    let host = Host::start("[vmm]\ndriver = 'qemu'");
    host.run(&["create", "box"]).ok();
    host.sh(REMEMBER);
    host.run(&["down"]).ok();

    host.configure("[vmm]\ndriver = 'auto'");
    host.up();
    assert_eq!(host.json(&["status"])["driver"], "firecracker");
    let vmm_of_box = || fs::read_to_string(format!("/proc/{}/comm", host.vmm_pid("box"))).unwrap();
    host.sh(RECALL);
    assert_has(&vmm_of_box(), "qemu");
    host.run(&["sleep", "--cold", "box"]).ok();
    host.run(&["wake", "box"]).ok();
    assert_has(&vmm_of_box(), "firecracker");
}

#[test]
fn a_host_that_comes_to_bar_ptrace_still_wakes_saves_and_forks() {
    const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";

    struct Restore(String);
    impl Drop for Restore {
        fn drop(&mut self) {
            fs::write(SCOPE, &self.0).unwrap();
        }
    }

    only_on_firecracker!();
    if !(is_slow() && is_root()) || under_the_jailer() {
        return skip(
            "this changes a setting of the host's kernel, so it runs only in the emulated machine, with no jailer",
        );
    }
    let host = Host::with_sandbox(&["--ram", "512M"]);
    host.sh(REMEMBER);
    host.run(&["sleep", "box"]).ok();
    let _restore = Restore(fs::read_to_string(SCOPE).unwrap());
    fs::write(SCOPE, "2").unwrap();
    for _ in 0..2 {
        host.sh(&format!("{RECALL} && {REMEMBER}"));
        host.sh_in(&host.run(&["fork", "box"]).ok(), RECALL);
        host.run(&["sleep", "box"]).ok();
        assert!(!host.folder_of("box").join("ram/pages").exists());
    }
}

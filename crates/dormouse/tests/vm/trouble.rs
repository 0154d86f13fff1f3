//! Trouble on the host, and guests that do not come up. Each gives a message that names the cause.

use std::fs;

use serde_json::json;

use crate::support::chat::Chat;
use crate::support::host::{driver, on_kvm};
use crate::support::{Host, assert_has, only_in_vms, signal, skip};

#[test]
fn a_server_that_cannot_start_says_why() {
    let host = Host::stopped("[vmm]\ndriver = 'qemu'\nqemu = 'no-such-qemu'");
    host.run(&["ls"]).fails("start one with `dormouse up`");
    host.run(&["up"]).fails("apt-get install qemu-system-x86");
    let doctor = host.run(&["doctor"]);
    assert_eq!(doctor.code, 1);
    assert_has(&doctor.stdout, "QEMU is not installed");

    host.configure("[sandbox]\nidel = '5m'");
    host.run(&["up"])
        .fails("unknown key `sandbox.idel`; did you mean `sandbox.idle`?");
    host.configure("[gateway.hosts]\n'api.test' = 'http://example.test'");
    host.run(&["up"])
        .fails("plain HTTP may go only to loopback");
    host.configure("[vmm]\ndriver = 'auto'");
    host.run(&["doctor"]).ok();
    if host.user != Some(0) {
        host.run(&["up", "--driver", "container"])
            .fails("the `container` driver needs root");
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    host.run(&["up", "--listen", &taken.local_addr().unwrap().to_string()])
        .fails("already in use");

    host.up();
    let pid = host.server_pid();
    host.run(&["serve"]).fails(&format!(
        "another server is already running on {} (pid {pid},",
        host.home.display()
    ));
    assert_has(&host.run(&["up"]).stderr, "already running");
    assert_eq!(host.server_pid(), pid);

    host.run(&["down"]).ok();
    fs::remove_file(host.home.join("master.key")).unwrap();
    host.run(&["up"]).fails("master.key is missing");
}

/// Ends a test that always runs QEMU, when the suite runs on Firecracker.
macro_rules! not_on_firecracker {
    () => {
        if driver() == "firecracker" {
            return skip("this test is of QEMU alone, and the set-up `qemu` runs it");
        }
    };
}

/// The VMM is real while a file named `healthy` exists, and is `sick` otherwise.
fn host_with_vmm(sick: &str, boot_timeout: &str) -> Host {
    let acceleration = if on_kvm() { "kvm" } else { "emulation" };
    let host = Host::stopped(&format!(
        "[vmm]\ndriver = 'qemu'\nqemu = '../vmm'\nacceleration = '{acceleration}'\n[sandbox]\nboot_timeout = '{boot_timeout}'"
    ));
    host.write_program("sick", sick);
    let choose = r#"[ "$1" = --version ] || [ -e "${0%/*}/healthy" ] || exec "${0%/*}/sick" "$@""#;
    host.write_program(
        "vmm",
        &format!("#!/bin/sh\n{choose}\nexec qemu-system-x86_64 \"$@\"\n"),
    );
    host.up();
    host
}

#[test]
fn a_guest_that_never_boots_is_given_up_on_and_the_chat_goes_on() {
    not_on_firecracker!();
    let host = host_with_vmm("#!/bin/sh\nexec qemu-system-x86_64 -S \"$@\"\n", "2s");
    host.run(&["create", "box"])
        .fails("the guest did not answer within 2 s");
    assert_eq!(host.json(&["ls"]), json!([]));
    let chat = Chat::new(&host, "shell");
    assert_has(chat.say("echo lost").error(), "did not boot");
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "failed");

    host.run(&["down"]).ok();
    host.configure("");
    host.up();
    assert_eq!(chat.say("echo found").answer(), "found");
}

#[test]
fn a_guest_that_falls_silent_is_ended_so_that_its_turn_can_be() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let turn = chat.send("echo started; sleep 6000");
    chat.wait_for(turn, "agent_text");
    // The short limit is for a server that has no booting to do.
    host.crash_server();
    host.configure("[sandbox]\nboot_timeout = '8s'");
    host.up();
    chat.sh("true");
    signal(host.vmm_pid(&chat.sandbox), rustix::process::Signal::STOP);
    assert_has(
        chat.finish(turn).error(),
        "the guest did not answer within 8 s",
    );
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "failed");
}

#[test]
fn a_guest_that_corrupts_the_link_harms_only_itself() {
    not_on_firecracker!();
    let host = host_with_vmm(include_str!("fixtures/hostile_vmm.py"), "5m");
    let healthy = host.write("healthy", "");
    host.run(&["create", "box"]).ok();
    let (server, vmm) = (host.server_pid(), host.vmm_pid("box"));
    assert_has(
        &host.json(&["status"])["notices"].to_string(),
        "not confined to their own files",
    );
    fs::remove_file(healthy).unwrap();
    host.run(&["create", "hostile", "--ram", "1GiB"])
        .fails("the link is corrupt");
    assert_eq!(
        (host.sh("echo fine"), host.server_pid(), host.vmm_pid("box")),
        ("fine".into(), server, vmm)
    );
}

#[test]
fn a_vmm_that_runs_away_is_ended_and_reported() {
    not_on_firecracker!();
    let host = host_with_vmm(
        "#!/usr/bin/python3\nimport time\nhoard = b'x' * (900 << 20)\ntime.sleep(6000)",
        "5m",
    );
    let healthy = host.write("healthy", "");
    host.run(&["create", "box", "--ram", "256M"]).ok();
    host.sh("echo kept >file");
    host.run(&["sleep", "--cold", "box"]).ok();
    fs::remove_file(healthy).unwrap();
    host.run(&["wake", "box"]).fails("its VMM ran away");
    assert_eq!(host.machines_in(""), [0; 0]);
    host.write("healthy", "");
    assert_eq!(host.sh("cat file"), "kept");
}

#[test]
fn a_guest_that_panics_says_so_and_the_chat_goes_on() {
    only_in_vms!("kernel of their own");
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    chat.say("echo kept >file").answer();
    assert_has(
        chat.say("sudo sh -c 'umount /proc/sysrq-trigger; echo c >/proc/sysrq-trigger'")
            .error(),
        "Kernel panic",
    );
    assert_has(
        &host.run(&["logs", &chat.sandbox]).ok(),
        "sysrq triggered crash",
    );
    assert_eq!(chat.say("cat file").answer(), "kept");
}

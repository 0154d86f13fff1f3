//! Trouble on the host, and guests that do not come up. Each gives a message that names the cause.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::json;

use crate::support::chat::Chat;
use crate::support::host::{driver, on_kvm};
use crate::support::set_ups::OneChat;
use crate::support::{Host, assert_has, runs_in_vms, scenario, signal, skip};

scenario!(a_server_that_cannot_start: host_without_qemu =>
    is_missed_by_the_cli,
    says_how_to_install_qemu,
    is_explained_by_the_doctor,
    suggests_the_key_that_was_meant,
    names_a_mapping_that_is_not_safe,
    passes_the_doctor_once_mended,
    says_that_containers_need_root,
    names_an_address_that_is_in_use,
    names_the_server_that_is_running,
    names_a_missing_master_key,
);

fn host_without_qemu() -> Host {
    Host::stopped("[vmm]\ndriver = 'qemu'\nqemu = 'no-such-qemu'")
}

fn is_missed_by_the_cli(host: &Host) {
    host.cli("ls").fails("start one with `dormouse up`");
}

fn says_how_to_install_qemu(host: &Host) {
    host.cli("up").fails("apt-get install qemu-system-x86");
}

fn is_explained_by_the_doctor(host: &Host) {
    let doctor = host.cli("doctor");
    assert_eq!(doctor.code, 1);
    assert_has(&doctor.stdout, "QEMU is not installed");
}

fn suggests_the_key_that_was_meant(host: &Host) {
    host.configure("[sandbox]\nidel = '5m'");
    host.cli("up")
        .fails("unknown key `sandbox.idel`; did you mean `sandbox.idle`?");
}

fn names_a_mapping_that_is_not_safe(host: &Host) {
    host.configure("[gateway.hosts]\n'api.test' = 'http://example.test'");
    host.cli("up").fails("plain HTTP may go only to loopback");
}

fn passes_the_doctor_once_mended(host: &Host) {
    host.configure("[vmm]\ndriver = 'auto'");
    host.cli("doctor").ok();
}

fn says_that_containers_need_root(host: &Host) {
    if host.user != Some(0) {
        host.cli("up --driver container")
            .fails("the `container` driver needs root");
    }
}

fn names_an_address_that_is_in_use(host: &Host) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    host.cli(&format!("up --listen {address}"))
        .fails("already in use");
}

fn names_the_server_that_is_running(host: &Host) {
    host.up();
    let pid = host.server_pid();
    let home = host.home.display();
    let refusal = format!("another server is already running on {home} (pid {pid},");
    host.cli("serve").fails(&refusal);
    assert_has(&host.cli("up").stderr, "already running");
    assert_eq!(host.server_pid(), pid);
}

fn names_a_missing_master_key(host: &Host) {
    host.cli("down").ok();
    fs::remove_file(host.home.join("master.key")).unwrap();
    host.cli("up").fails("master.key is missing");
}

/// The condition of a scenario that always runs QEMU, and so would only be repeated on Firecracker.
fn is_for_qemu() -> bool {
    let is_firecracker = driver() == "firecracker";
    if is_firecracker {
        skip("this test is of QEMU alone, and the set-up `qemu` runs it");
    }
    !is_firecracker
}

/// Runs QEMU while a file named `healthy` exists, and the program `sick` otherwise.
const VMM: &str = r#"#!/bin/sh
[ "$1" = --version ] || [ -e "${0%/*}/healthy" ] || exec "${0%/*}/sick" "$@"
exec qemu-system-x86_64 "$@"
"#;

/// Starts a server whose VMM is [`VMM`], with this script as the program `sick`.
fn host_with_sick_vmm(script: &str, boot_timeout: &str) -> Host {
    let acceleration = if on_kvm() { "kvm" } else { "emulation" };
    let host = Host::stopped(&format!(
        "[vmm]\ndriver = 'qemu'\nqemu = '../vmm'\nacceleration = '{acceleration}'\n\
         [sandbox]\nboot_timeout = '{boot_timeout}'"
    ));
    host.write_program("sick", script);
    host.write_program("vmm", VMM);
    host.up();
    host
}

fn make_vmm_healthy(host: &Host) {
    host.write("healthy", "");
}

fn make_vmm_sick(host: &Host) {
    fs::remove_file(host.folder.join("healthy")).unwrap();
}

scenario!(a_guest_that_never_boots if is_for_qemu: host_whose_guests_never_run =>
    is_given_up_on,
    fails_its_chats_turn,
    leaves_the_chat_usable_once_guests_boot,
);

fn host_whose_guests_never_run() -> Host {
    host_with_sick_vmm("#!/bin/sh\nexec qemu-system-x86_64 -S \"$@\"\n", "2s")
}

fn is_given_up_on(host: &Host) {
    host.cli("create box")
        .fails("the guest did not answer within 2 s");
    assert_eq!(host.json(&["ls"]), json!([]));
}

fn fails_its_chats_turn(host: &Host) {
    let chat = Chat::new(host, "shell");
    assert_has(chat.say("echo lost").error(), "did not boot");
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "failed");
}

fn leaves_the_chat_usable_once_guests_boot(host: &Host) {
    host.cli("down").ok();
    host.configure("");
    host.up();
    assert_eq!(Chat::latest(host).say("echo found").answer(), "found");
}

#[test]
fn a_guest_that_falls_silent_is_ended_so_that_its_turn_can_be() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let turn = chat.send("echo started; sleep 6000");
    chat.wait_for(turn, "agent_text");
    // The short limit is for a server that has no booting to do.
    host.crash_and_reconfigure("[sandbox]\nboot_timeout = '8s'");
    chat.sh("true");

    signal(host.vmm_pid(&chat.sandbox), Signal::STOP);

    let turn = chat.finish(turn);
    assert_has(turn.error(), "the guest did not answer within 8 s");
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "failed");
}

#[test]
fn a_guest_that_corrupts_the_link_harms_only_itself() {
    if !is_for_qemu() {
        return;
    }
    let host = host_with_sick_vmm(include_str!("fixtures/hostile_vmm.py"), "5m");
    make_vmm_healthy(&host);
    host.cli("create box").ok();
    let server = host.server_pid();
    let vmm = host.vmm_pid("box");
    assert_has(&host.server_notices(), "not confined to their own files");

    make_vmm_sick(&host);
    host.cli("create hostile --ram 1GiB")
        .fails("the link is corrupt");

    assert_eq!(host.sh("echo fine"), "fine");
    assert_eq!(host.server_pid(), server);
    assert_eq!(host.vmm_pid("box"), vmm);
}

/// A stand-in for a VMM, which takes far more RAM than its guest has.
const RUNAWAY_VMM: &str = "#!/usr/bin/python3
import time
hoard = b'x' * (900 << 20)
time.sleep(6000)";

scenario!(a_vmm_that_runs_away if is_for_qemu: cold_sandbox_with_a_runaway_vmm =>
    is_reported,
    is_ended,
    costs_no_file,
);

fn cold_sandbox_with_a_runaway_vmm() -> Host {
    let host = host_with_sick_vmm(RUNAWAY_VMM, "5m");
    make_vmm_healthy(&host);
    host.cli("create box --ram 256M").ok();
    host.sh("echo kept >file");
    host.cli("sleep --cold box").ok();
    make_vmm_sick(&host);
    host
}

fn is_reported(host: &Host) {
    host.cli("wake box").fails("its VMM ran away");
}

fn is_ended(host: &Host) {
    assert_eq!(host.machine_pids_in(""), [0; 0]);
}

fn costs_no_file(host: &Host) {
    make_vmm_healthy(host);
    assert_eq!(host.sh("cat file"), "kept");
}

scenario!(a_guest_that_panics if runs_in_vms: chat_with_a_file =>
    says_so_in_its_turn,
    has_the_cause_in_its_console,
    leaves_the_chat_usable,
);

fn chat_with_a_file() -> OneChat {
    let fixture = OneChat::with_shell();
    fixture.chat().say("echo kept >file").answer();
    fixture
}

fn says_so_in_its_turn(fixture: &OneChat) {
    let crash = "sudo sh -c 'umount /proc/sysrq-trigger; echo c >/proc/sysrq-trigger'";
    assert_has(fixture.chat().say(crash).error(), "Kernel panic");
}

fn has_the_cause_in_its_console(fixture: &OneChat) {
    let console = fixture.host.run(&["logs", &fixture.chat().sandbox]).ok();
    assert_has(&console, "sysrq triggered crash");
}

fn leaves_the_chat_usable(fixture: &OneChat) {
    assert_eq!(fixture.chat().say("cat file").answer(), "kept");
}

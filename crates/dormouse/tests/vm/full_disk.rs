//! The host's disk at zero bytes free.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde_json::json;

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::{Ran, driver, is_root};
use crate::support::{
    Host, assert_has, items, runs_in_vms, scenario, skip, string, wait_for_output, wait_until,
};

pub const DISK_MIB: u64 = 1200;
const DISK_IS_FULL: &str = "the host's disk is full";
const COPY_FILES: &str = "for n in $(seq 125); do cp /dev/shm/source $n || exit; done; sync -f 1";
const COUNT_WHOLE_FILES: &str = "md5sum [0-9]* | grep -c ^$(cat sum)";

/// The condition of a scenario that fills a disk. Only trying shows whether one can be mounted.
pub fn can_mount_a_small_disk() -> bool {
    Host::stopped("").on_small_disk(DISK_MIB).is_some()
}

/// Starts a server on a small disk, in a scenario that has checked [`can_mount_a_small_disk`].
pub fn start_on_a_small_disk(host: Host) -> Host {
    let host = host.on_small_disk(DISK_MIB).unwrap();
    host.up();
    host
}

/// Runs `work`, and meanwhile takes whatever room the server frees, as a guest that waits for room
/// would.
pub fn while_the_disk_stays_full<T>(host: &Host, work: impl FnOnce() -> T) -> T {
    const INTERVAL: Duration = Duration::from_millis(250);
    host.fill_disk();
    let (sender, receiver) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while receiver.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                host.fill_disk();
            }
        });
        // Dropping the sender ends the thread, even if the work panics.
        let _sender = sender;
        work()
    })
}

/// Starts a script in the sandbox `box`, and lets it run once the host's disk has been filled.
fn start_on_a_full_disk(host: &Host, script: &str) -> Child {
    let script = format!("echo; read go; {script}");
    let mut command = host.command(&["exec", "box", "--", "sh", "-c", &script]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    wait_for_output(&mut child, 1);
    host.fill_disk();
    drop(child.stdin.take());
    child
}

/// Creates the sandbox `box`, and returns a command in it that copies files to a full disk.
fn start_copying_files(host: &Host) -> Child {
    host.cli("create box --ram 256M").ok();
    host.sh("head -c 512K /dev/urandom >/dev/shm/source");
    host.sh("md5sum </dev/shm/source | cut -c -32 >sum; sync");
    start_on_a_full_disk(host, COPY_FILES)
}

fn wait_for_stall(writer: &mut Child) {
    let mut stderr = BufReader::new(writer.stderr.as_mut().unwrap());
    let mut notice = String::new();
    stderr.read_line(&mut notice).unwrap();
    assert_has(&notice, DISK_IS_FULL);
}

fn assert_copies_survive_a_cold_boot(host: &Host) {
    wait_until("the sandbox to go cold", || {
        host.cli("sleep --cold box").code == 0
    });
    let disk = host.folder_of("box").join("disk.ext4");
    let mut e2fsck = Command::new("/sbin/e2fsck");
    let checked = e2fsck.arg("-fn").arg(disk).output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
    assert_eq!(host.sh(COUNT_WHOLE_FILES), "125");
}

/// A command in the sandbox `box` that has met the end of the host's disk.
struct Writer {
    command: Child,
    host: Host,
}

impl Writer {
    fn start() -> Self {
        let host = start_on_a_small_disk(Host::stopped(""));
        let command = start_copying_files(&host);
        Self { command, host }
    }
}

scenario!(a_fast_writer if can_mount_a_small_disk: Writer::start =>
    is_told_that_it_waits,
    has_other_requests_refused_meanwhile,
    goes_on_when_there_is_room,
    loses_nothing,
    is_left_running_by_down,
    can_be_deleted_to_make_room,
);

fn is_told_that_it_waits(writer: &mut Writer) {
    wait_for_stall(&mut writer.command);
}

fn has_other_requests_refused_meanwhile(writer: &Writer) {
    writer.host.cli("exec box -- true").fails(DISK_IS_FULL);
    writer.host.cli("create").fails(DISK_IS_FULL);
}

fn goes_on_when_there_is_room(writer: &mut Writer) {
    writer.host.free_disk();
    assert!(writer.command.wait().unwrap().success());
}

fn loses_nothing(writer: &Writer) {
    assert_copies_survive_a_cold_boot(&writer.host);
}

fn is_left_running_by_down(writer: &mut Writer) {
    let host = &writer.host;
    let id = string(&host.sandbox("box")["id"]);
    let vmm = host.vmm_pid("box");
    writer.command = start_on_a_full_disk(host, "head -c 60M /dev/zero >more; sync -f more");
    wait_for_stall(&mut writer.command);

    host.cli("down").fails(&format!(
        "sandbox `box` ({id}) is left running, with nothing lost: {DISK_IS_FULL}"
    ));
    host.cli("down")
        .fails(&format!("left these sandboxes running: {id}"));
    host.up();
    assert_eq!(host.vmm_pid("box"), vmm);
}

fn can_be_deleted_to_make_room(writer: &mut Writer) {
    let host = &writer.host;
    host.cli("rm box").ok();
    assert!(!writer.command.wait().unwrap().success());
    wait_until("its room to be free", || host.free_bytes() > 50 << 20);
}

/// A QEMU that fails a write as Firecracker does, which cannot run on every host of the tests.
const QEMU_LIKE_FIRECRACKER: &str = r#"#!/bin/bash
set -- "${@/werror=enospc/werror=report}"
set -- "${@/quiet/dormouse.retry_writes quiet}"
exec qemu-system-x86_64 "$@"
"#;

#[test]
#[ignore = "slow: it boots a template of its own"]
fn a_guest_retries_the_writes_that_its_vmm_fails() {
    if driver() != "qemu" || !is_root() {
        return skip("this test needs the `qemu` driver, and root for an ext4");
    }
    let host = Host::stopped("[vmm]\nqemu = '../vmm'");
    host.write_program("vmm", QEMU_LIKE_FIRECRACKER);
    let Some(host) = host.on_small_disk(DISK_MIB) else {
        return;
    };
    host.up();

    let writer = start_copying_files(&host);
    wait_until("a write to fail", || {
        let kernel_log = host.cli("exec -u root box -- dmesg").stdout;
        kernel_log.contains("I/O error, dev vda")
    });
    host.free_disk();
    Ran::of(writer).ok();
    assert_copies_survive_a_cold_boot(&host);
}

/// The sandbox `box`, with some of its RAM in use.
struct Sleepless {
    host: Host,
    vmm: u32,
}

impl Sleepless {
    fn start() -> Self {
        let host = start_on_a_small_disk(Host::stopped_for_faults("[limits]\ndisk_reserve = 0"));
        host.cli("create box --ram 256M").ok();
        host.sh("head -c 30M /dev/urandom >/dev/shm/ram; md5sum /dev/shm/ram >sum");
        let vmm = host.vmm_pid("box");
        Self { host, vmm }
    }
}

fn runs_vms_on_a_small_disk() -> bool {
    runs_in_vms() && can_mount_a_small_disk()
}

scenario!(a_sandbox_whose_ram_does_not_fit if runs_vms_on_a_small_disk: Sleepless::start =>
    says_why_it_cannot_sleep,
    stays_awake_with_its_ram,
    leaves_no_half_of_an_image,
    sleeps_once_there_is_room,
);

/// There is room when the sleep begins, and none by the time that some RAM has been written.
fn says_why_it_cannot_sleep(sandbox: &Sleepless) {
    let host = &sandbox.host;
    let fault = host.write("faults/sleep.frozen", "wait");
    let sleep = host.spawn(&["sleep", "box"]);
    wait_until("the sleep to begin", || {
        fs::read(&fault).unwrap() == b"waiting"
    });

    let room = host.home.join("room");
    fs::write(&room, vec![1; 20 << 20]).unwrap();
    host.fill_disk();
    fs::remove_file(room).unwrap();
    fs::remove_file(fault).unwrap();
    Ran::of(sleep).fails("stays awake, since its RAM could not be saved: the host's disk is full");
}

fn stays_awake_with_its_ram(sandbox: &Sleepless) {
    assert_eq!(sandbox.host.sh("md5sum -c sum"), "/dev/shm/ram: OK");
    assert_eq!(sandbox.host.vmm_pid("box"), sandbox.vmm);
}

fn leaves_no_half_of_an_image(sandbox: &Sleepless) {
    let folder = sandbox.host.folder_of("box");
    assert!(!folder.join("ram").exists());
    assert!(!folder.join("ram.tmp").exists());
}

fn sleeps_once_there_is_room(sandbox: &Sleepless) {
    sandbox.host.free_disk();
    wait_until("the sandbox to sleep", || {
        sandbox.host.cli("sleep box").code == 0
    });
}

/// A server that has crashed with three chats, each of which is hard to delete in its own way.
struct Crashed {
    host: Host,
    /// A chat whose turn never ends.
    working: ChatIds,
    turn: u64,
    /// A chat with a long log, and no sandbox whose deletion would make room.
    talkative: ChatIds,
    /// A chat with a change to its memory that has not been saved.
    remembering: ChatIds,
}

impl Crashed {
    fn with_three_chats() -> Self {
        let host = start_on_a_small_disk(Host::stopped(""));
        let create = "agent create keeper --harness shell --memory --ram 256M";
        host.cli(create).ok();
        let working = Chat::new(&host, "shell");
        let talkative = Chat::new(&host, "shell");
        let remembering = Chat::new(&host, "keeper");

        remembering.say("echo saved >/memory/note.md").answer();
        remembering.sh("echo unsaved >/memory/other.md");
        for _ in 0..3 {
            let flood = "head -c 750000 /dev/urandom | base64";
            talkative.say(flood).answer();
        }
        host.run(&["rm", &talkative.sandbox]).ok();
        let turn = working.send("echo started; sleep 6000");
        working.wait_for(turn, "agent_text");

        // A write-ahead log that has grown would have room in it, so the next server gets none.
        host.crash_server();
        let truncate_log = "import sqlite3
sqlite3.connect('home/dormouse.db').execute('PRAGMA wal_checkpoint(TRUNCATE)')";
        Ran::of_command(host.program("python3").args(["-c", truncate_log])).ok();

        Self {
            working: working.ids(),
            turn,
            talkative: talkative.ids(),
            remembering: remembering.ids(),
            host,
        }
    }
}

scenario!(a_server_with_no_byte_free if can_mount_a_small_disk: Crashed::with_three_chats =>
    starts,
    reloads,
    lists_its_chats,
    refuses_a_message,
    cancels_a_turn,
    deletes_chats,
    restarts,
);

fn starts(Crashed { host, .. }: &Crashed) {
    while_the_disk_stays_full(host, || host.up());
}

fn reloads(Crashed { host, .. }: &Crashed) {
    while_the_disk_stays_full(host, || host.cli("reload").ok());
}

fn lists_its_chats(Crashed { host, .. }: &Crashed) {
    let chats = while_the_disk_stays_full(host, || host.json(&["chats", "ls"]));
    assert_eq!(items(&chats).len(), 3);
}

fn refuses_a_message(server: &Crashed) {
    let chat = server.talkative.on(&server.host);
    while_the_disk_stays_full(&server.host, || {
        assert_eq!(chat.post("/messages", json!({"text": "more"})).0, 507);
    });
}

fn cancels_a_turn(server: &Crashed) {
    let chat = server.working.on(&server.host);
    while_the_disk_stays_full(&server.host, || {
        assert_eq!(chat.post("/cancel", json!({})).0, 202);
        assert_eq!(chat.finish(server.turn).reason(), "cancelled");
    });
}

fn deletes_chats(server: &Crashed) {
    let host = &server.host;
    while_the_disk_stays_full(host, || {
        for chat in [&server.talkative, &server.remembering, &server.working] {
            host.run(&["chats", "rm", &chat.id]).ok();
        }
        assert_eq!(host.json(&["chats", "ls"]), json!([]));
    });
}

fn restarts(Crashed { host, .. }: &Crashed) {
    while_the_disk_stays_full(host, || {
        host.cli("down").ok();
        host.up();
    });
    host.free_disk();
}

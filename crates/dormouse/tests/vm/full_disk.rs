//! The host's disk at zero bytes free.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use serde_json::json;

use crate::support::chat::Chat;
use crate::support::host::{Ran, driver, is_root};
use crate::support::{Host, assert_has, eventually, only_in_vms, skip};

pub const DISK_MIB: u64 = 1200;
const COPY_FILES: &str = "for n in $(seq 125); do cp /dev/shm/source $n || exit; done; sync -f 1";
const COUNT_WHOLE_FILES: &str = "md5sum [0-9]* | grep -c ^$(cat sum)";

/// Starts a script in the sandbox `box` that does nothing until its stdin is closed.
fn held_back(host: &Host, script: &str) -> Child {
    let script = format!("echo; read go; {script}");
    let mut command = host.command(&["exec", "box", "--", "sh", "-c", &script]);
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap())
        .lines()
        .next();
    child
}

/// Returns a writer that has met the end of the host's disk.
fn start_writing_on_a_full_disk(host: &Host) -> Child {
    host.up();
    host.run(&["create", "box", "--ram", "256M"]).ok();
    host.sh("head -c 512K /dev/urandom >/dev/shm/source; md5sum </dev/shm/source | cut -c -32 >sum; sync");
    let mut writer = held_back(host, COPY_FILES);
    host.fill_disk();
    drop(writer.stdin.take());
    writer
}

fn wait_for_stall(writer: &mut Child) {
    let notice = BufReader::new(writer.stderr.as_mut().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    assert_has(&notice, "the host's disk is full");
}

fn check_files_after_a_cold_boot(host: &Host) {
    eventually("the sandbox to go cold", || {
        (host.run(&["sleep", "--cold", "box"]).code == 0).then_some(())
    });
    let disk = host.folder_of("box").join("disk.ext4");
    let checked = std::process::Command::new("/sbin/e2fsck")
        .arg("-fn")
        .arg(disk)
        .output()
        .unwrap();
    assert!(checked.status.success(), "{checked:?}");
    assert_eq!(host.sh(COUNT_WHOLE_FILES), "125");
}

#[test]
fn a_fast_writer_waits_for_room_and_loses_nothing() {
    let Some(host) = Host::stopped("").on_small_disk(DISK_MIB) else {
        return;
    };
    let mut writer = start_writing_on_a_full_disk(&host);
    wait_for_stall(&mut writer);
    host.run(&["exec", "box", "--", "true"])
        .fails("the host's disk is full");
    host.run(&["create"]).fails("the host's disk is full");
    host.free_disk();
    assert!(writer.wait().unwrap().success());
    check_files_after_a_cold_boot(&host);

    // `down` cannot stop a sandbox that waits for room, and says so each time.
    let id = host.sandbox("box")["id"].as_str().unwrap().to_owned();
    let vmm = host.vmm_pid("box");
    let mut writer = held_back(&host, "head -c 60M /dev/zero >more; sync -f more");
    host.fill_disk();
    drop(writer.stdin.take());
    wait_for_stall(&mut writer);
    host.run(&["down"]).fails(&format!(
        "sandbox `box` ({id}) is left running, with nothing lost: the host's disk is full"
    ));
    host.run(&["down"])
        .fails(&format!("left these sandboxes running: {id}"));
    host.up();
    assert_eq!(host.vmm_pid("box"), vmm);

    // It can be deleted, which is one way to make room.
    host.run(&["rm", "box"]).ok();
    assert!(!writer.wait().unwrap().success());
    eventually("its room to be free", || {
        (host.free_bytes() > 50 << 20).then_some(())
    });
}

/// Firecracker cannot run on every host that runs the tests. This QEMU fails a write as Firecracker does.
#[test]
#[ignore = "slow: it boots a template of its own"]
fn a_guest_retries_the_writes_that_its_vmm_fails() {
    if driver() != "qemu" || !is_root() {
        return skip("this test needs the `qemu` driver, and root for an ext4");
    }
    let host = Host::stopped("[vmm]\nqemu = '../vmm'");
    let like_firecracker = r#"set -- "${@/werror=enospc/werror=report}"; set -- "${@/quiet/dormouse.retry_writes quiet}""#;
    host.write_program(
        "vmm",
        &format!("#!/bin/bash\n{like_firecracker}\nexec qemu-system-x86_64 \"$@\"\n"),
    );
    let Some(host) = host.on_small_disk(DISK_MIB) else {
        return;
    };
    let writer = start_writing_on_a_full_disk(&host);
    eventually("a write to fail", || {
        let failures = host
            .run(&["exec", "-u", "root", "box", "--", "dmesg"])
            .stdout;
        failures.contains("I/O error, dev vda").then_some(())
    });
    host.free_disk();
    Ran::of(writer).ok();
    check_files_after_a_cold_boot(&host);
}

#[test]
fn a_sandbox_whose_ram_does_not_fit_stays_awake() {
    only_in_vms!("RAM to save");
    let Some(host) = Host::stopped_for_faults("[limits]\ndisk_reserve = 0").on_small_disk(DISK_MIB)
    else {
        return;
    };
    host.up();
    host.run(&["create", "box", "--ram", "256M"]).ok();
    host.sh("head -c 30M /dev/urandom >/dev/shm/ram; md5sum /dev/shm/ram >sum");
    let vmm = host.vmm_pid("box");
    let folder = host.folder_of("box");

    // There is room when the sleep begins, and none by the time that some of its RAM has been written.
    let hold_up = host.write("faults/sleep.frozen", "wait");
    let sleep = host.spawn(&["sleep", "box"]);
    eventually("the sleep to begin", || {
        (fs::read(&hold_up).unwrap() == b"waiting").then_some(())
    });
    let room = host.home.join("room");
    fs::write(&room, vec![1; 20 << 20]).unwrap();
    host.fill_disk();
    fs::remove_file(room).unwrap();
    fs::remove_file(hold_up).unwrap();
    Ran::of(sleep).fails("stays awake, since its RAM could not be saved: the host's disk is full");
    assert_eq!(host.sh("md5sum -c sum"), "/dev/shm/ram: OK");
    assert_eq!(host.vmm_pid("box"), vmm);
    assert!(!folder.join("ram").exists() && !folder.join("ram.tmp").exists());

    host.free_disk();
    eventually("the sandbox to sleep", || {
        (host.run(&["sleep", "box"]).code == 0).then_some(())
    });
}

/// Meanwhile takes whatever room the server frees, as a guest that waits for room would.
pub fn while_the_disk_stays_full<T>(host: &Host, work: impl FnOnce() -> T) -> T {
    host.fill_disk();
    let (working, done) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while done.recv_timeout(Duration::from_millis(250)) == Err(RecvTimeoutError::Timeout) {
                host.fill_disk();
            }
        });
        let _working = working;
        work()
    })
}

#[test]
fn with_no_byte_free_the_server_still_starts_reloads_lists_cancels_and_deletes() {
    let Some(host) = Host::stopped("").on_small_disk(DISK_MIB) else {
        return;
    };
    host.up();
    host.run(&[
        "agent",
        "create",
        "keeper",
        "--harness",
        "shell",
        "--memory",
        "--ram",
        "256M",
    ])
    .ok();
    let [working, talkative] = [(); 2].map(|()| Chat::new(&host, "shell"));
    let remembering = Chat::new(&host, "keeper");
    remembering.say("echo saved >/memory/note.md").answer();
    remembering.sh("echo unsaved >/memory/other.md");
    for _ in 0..3 {
        talkative
            .say("head -c 750000 /dev/urandom | base64")
            .answer();
    }
    host.run(&["rm", &talkative.sandbox]).ok();
    let turn = working.send("echo started; sleep 6000");
    working.wait_for(turn, "agent_text");
    // A write-ahead log that has grown would have room in it. This starts with none.
    host.crash_server();
    let fold_log = "import sqlite3; sqlite3.connect('home/dormouse.db').execute('PRAGMA wal_checkpoint(TRUNCATE)')";
    Ran::of(
        host.program("python3")
            .args(["-c", fold_log])
            .spawn()
            .unwrap(),
    )
    .ok();

    while_the_disk_stays_full(&host, || {
        host.up();
        host.run(&["reload"]).ok();
        assert_eq!(host.json(&["chats", "ls"]).as_array().unwrap().len(), 3);
        assert_eq!(talkative.post("/messages", json!({"text": "more"})).0, 507);

        assert_eq!(working.post("/cancel", json!({})).0, 202);
        assert_eq!(working.finish(turn).reason(), "cancelled");
        for chat in [&talkative, &remembering, &working] {
            host.run(&["chats", "rm", &chat.id]).ok();
        }
        assert_eq!(host.json(&["chats", "ls"]), json!([]));
        host.run(&["down"]).ok();
        host.up();
    });
    host.free_disk();
}

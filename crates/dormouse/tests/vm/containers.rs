//! What is particular to the `container` driver. `make test-full` also runs the whole suite on it.

use std::fs;

use serde_json::json;

use crate::support::chat::Chat;
use crate::support::host::{Ran, in_containers, is_root};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has, kill, skip};

const CONTAINERS: &str = "[vmm]\ndriver = 'container'";

/// A server that root runs. The template is built by the usual user, whose cache it is.
fn contained(config: &str) -> Option<Host> {
    contained_with(&["base"], config)
}

pub fn contained_with(templates: &[&str], config: &str) -> Option<Host> {
    if !is_root() {
        skip("the `container` driver needs root");
        return None;
    }
    let mut host = Host::start("[vmm]\ndriver = 'qemu'\nacceleration = 'emulation'");
    templates
        .iter()
        .for_each(|name| drop(host.run(&["template", "build", name]).ok()));
    assert_has(
        &host.json(&["status"])["notices"].to_string(),
        "`--driver container` runs at the host's own speed",
    );
    host.run(&["down"]).ok();
    host.user = Some(0);
    host.configure(&format!("{config}\n{CONTAINERS}"));
    assert_has(&host.run(&["up"]).stderr, "share this host's kernel");
    Some(host)
}

#[test]
fn a_container_has_its_own_namespaces_a_filter_and_limits() {
    let origin = Origin::start(|_| axum::response::IntoResponse::into_response("hello"));
    let Some(host) = contained(&origin.serving(&["api.test"])) else {
        return;
    };
    for name in ["box", "other"] {
        host.run(&["create", name, "--ram", "256M", "--cpus", "1"])
            .ok();
    }
    let of = |name, file: &str| format!("/proc/{}/{file}", host.vmm_pid(name));
    for kind in ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"] {
        let [inner, outer] = [
            of("box", &format!("ns/{kind}")),
            format!("/proc/self/ns/{kind}"),
        ]
        .map(fs::read_link);
        assert_ne!(inner.unwrap(), outer.unwrap(), "{kind}");
    }
    let ids = ["box", "other"].map(|name| fs::read_to_string(of(name, "uid_map")).unwrap());
    assert!(
        ids[0] != ids[1]
            && ids
                .iter()
                .all(|map| map.split_whitespace().nth(1) != Some("0")),
        "{ids:?}"
    );
    assert_eq!(
        host.sh("curl -sS https://api.test; sudo stat -c ' %U' /etc/shadow ."),
        "hello root\n user"
    );
    assert_has(
        &host.sh("sudo grep -e Seccomp: -e CapEff /proc/self/status"),
        "CapEff:\t00000000a00405fb\nSeccomp:\t2",
    );

    let as_root =
        |script: &str| host.run(&["exec", "-u", "root", "box", "--", "bash", "-c", script]);
    for (script, refusal) in [
        ("unshare --user true", "not implemented"),
        ("mount -t tmpfs none /mnt", "denied"),
        ("ip link add x type veth", "not permitted"),
        (
            "python3 -c 'from socket import *; socket(AF_ALG, SOCK_SEQPACKET)'",
            "not implemented",
        ),
        ("mknod /tmp/disk b 7 0", "not permitted"),
        ("echo 1 >/proc/sys/net/ipv4/ip_forward", "Read-only"),
        ("cd /sys/fs/cgroup; cd pids; mkdir mine", "Read-only"),
        (
            "ls /disk /proc/1/root/disk /proc/1/root/../disk 2>&1 | grep -c 'No such' >&2; false",
            "3",
        ),
        ("ls /sys/block/loop0/", "No such file"),
    ] {
        as_root(script).fails(refusal);
    }
    assert_eq!(
        as_root("exec python3 -c 'x = []\nwhile True: x.append(b\"x\" * 10**7)'").code,
        137
    );
    let quota = "cd /sys/fs/cgroup; cat cpu.max 2>/dev/null || echo $(cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us)";
    assert_eq!(host.sh(quota), "100000 100000");

    // Nothing of it is left on the host, however it ends.
    let joined = fs::read_to_string(of("box", "cgroup")).unwrap();
    kill(host.vmm_pid("box"));
    host.wait_for_state("box", "failed");
    let name = joined.trim().rsplit('/').next().unwrap();
    assert_eq!(
        Ran::of(
            host.program("find")
                .args(["/sys/fs/cgroup", "-name", name])
                .spawn()
                .unwrap()
        )
        .stdout,
        ""
    );
    let disk = host.folder_of("box").join("disk.ext4");
    assert_eq!(
        Ran::of(
            host.program("losetup")
                .arg("-j")
                .arg(&disk)
                .spawn()
                .unwrap()
        )
        .ok(),
        ""
    );
    Ran::of(host.program("e2fsck").arg("-fn").arg(disk).spawn().unwrap()).ok();
}

#[test]
fn a_container_sleeps_cold_outlives_its_server_and_is_copied_without_ram() {
    let Some(host) = contained("") else { return };
    host.add_scripted_harness();
    host.run(&[
        "agent",
        "create",
        "coder",
        "--harness",
        "scripted",
        "--idle",
        "1s",
    ])
    .ok();
    host.run(&["create", "box"]).ok();
    let job = host
        .run(&[
            "exec",
            "-d",
            "box",
            "--",
            "sh",
            "-c",
            "while date >>log; do :; done",
        ])
        .ok();
    host.crash_server();
    host.up();
    assert_eq!(host.sh("echo unsynced >file; pgrep -ox sh"), job);

    for command in [&["fork", "box"][..], &["snapshot", "create", "box"]] {
        host.run(command)
            .fails("the `container` driver has no RAM snapshots");
    }
    host.run(&["snapshot", "create", "box", "still", "--cold"])
        .ok();
    host.run(&["create", "copy", "-t", "still"]).ok();
    assert_eq!(host.sh_in("copy", "cat file; hostname"), "unsynced\ncopy");
    assert_eq!(host.sh("pgrep -ox sh"), job);
    host.run(&["sleep", "box"]).ok();
    assert_eq!(host.sandbox("box")["state"], "cold");
    assert_eq!(host.sh("cat file; ! pgrep -x sh"), "unsynced");

    // Going cold would end the turn, so an open approval keeps it awake past its idle time.
    let chat = Chat::new(&host, "coder");
    let turn = chat.send("ask");
    let asked = chat.wait_for(turn, "approval_requested");
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(host.sandbox(&chat.sandbox)["state"], "awake");
    chat.answer(&asked, "allow");
    chat.finish(turn).answer();
    host.wait_for_state(&chat.sandbox, "cold");
}

#[test]
fn a_vm_can_boot_a_containers_disk_and_no_container_mounts_it_afterwards() {
    if in_containers() {
        return skip("the usual suite tests this");
    }
    let Some(mut host) = contained("") else {
        return;
    };
    host.run(&["create", "box"]).ok();
    host.sh("echo kept >file; sudo rm -r /etc/apt && sudo mv /etc/ssh /etc/moved");
    host.run(&["down"]).ok();

    Ran::of(
        host.program("chown")
            .args(["-R", "--reference=.", "home"])
            .spawn()
            .unwrap(),
    )
    .ok();
    let usual = Host::stopped("").user;
    host.user = usual;
    host.configure("");
    host.up();
    assert_eq!(
        host.sh("test ! -e /etc/apt -a -e /etc/moved/ssh_config && cat file && stat -c %U file"),
        "kept\nuser"
    );
    host.run(&["snapshot", "create", "box", "touched", "--cold"])
        .ok();
    host.run(&["down"]).ok();

    host.user = Some(0);
    host.configure(CONTAINERS);
    host.up();
    for command in [&["wake", "box"][..], &["create", "-t", "touched"]] {
        host.run(command)
            .fails("a VM has written this sandbox's disk");
    }
    assert_eq!(
        host.sandbox("box")["state"],
        json!("asleep"),
        "its RAM is kept for a VM"
    );
}

//! What root in the workload cannot do to init.

use crate::support::chat::Chat;
use crate::support::{Host, eventually, only_in_vms};

fn as_root(host: &Host, script: &str) -> crate::support::host::Ran {
    host.run(&["exec", "-u", "root", "box", "--", "bash", "-c", script])
}

#[test]
fn root_cannot_see_read_or_kill_init() {
    only_in_vms!("kernel of their own");
    let host = Host::with_sandbox(&[]);
    let boot = host.sh("cat /proc/sys/kernel/random/boot_id");
    // Init is our parent, and has no number here. No process that has one holds the link.
    assert_eq!(
        as_root(
            &host,
            "echo $PPID; ls -l /proc/[0-9]*/fd | grep -c vport; true"
        )
        .ok(),
        "0\n0"
    );
    let locked = if crate::support::host::on_lean_kernel() {
        "No such file"
    } else {
        "not permitted"
    };
    for (script, refusal) in [
        ("head -c 1 /proc/kcore", locked),
        ("head -c 1 /dev/mem", locked),
        match &*crate::support::host::driver() {
            "qemu" => ("echo junk >$(ls /dev/vport*)", "busy"),
            _ => (
                "python3 -c 'from socket import *; socket(AF_VSOCK).bind((VMADDR_CID_ANY, 2024))'",
                "in use",
            ),
        },
        ("echo 1 >/sys/fs/cgroup/memory.max", "not permitted"),
    ] {
        as_root(&host, script).fails(refusal);
    }
    as_root(
        &host,
        "echo c >/proc/sysrq-trigger; kill -STOP 1; kill -KILL 1; kill -KILL -1; true",
    )
    .ok();
    assert_eq!(
        host.sh("echo kept >file; cat /proc/sys/kernel/random/boot_id"),
        boot
    );

    // Root can end the workload's own first process, by writing over its code. That costs it the workload, no more.
    let overwrite = "m = open('/proc/1/mem', 'r+b', 0); line = next(l for l in open('/proc/1/maps') if 'r-x' in l)
a, b = (int(n, 16) for n in line.split()[0].split('-')); m.seek(a); m.write(b'\\xcc' * (b - a))
import ctypes, os, time; ptrace = ctypes.CDLL(None).ptrace; ptrace(16, 1, 0, 0); os.waitpid(1, 0); ptrace(17, 1, 0, 0); time.sleep(600)";
    assert_eq!(
        host.run(&[
            "exec", "-u", "root", "box", "--", "python3", "-c", overwrite
        ])
        .code,
        137
    );
    assert_eq!(
        host.sh("cat file /proc/sys/kernel/random/boot_id"),
        format!("kept\n{boot}")
    );
}

#[test]
fn a_fork_bomb_leaves_the_sandbox_answering() {
    let host = Host::with_sandbox(&["--ram", "512M"]);
    let bomb = "import os\nwhile True:\n    try: os.fork()\n    except OSError: open('/tmp/full', 'w').close()";
    let pid = host
        .run(&[
            "exec", "-d", "-u", "root", "box", "--", "python3", "-c", bomb,
        ])
        .ok();
    assert_eq!(
        host.sh("until [ -e /tmp/full ]; do sleep 0.2; done; echo alive"),
        "alive"
    );
    host.run(&["kill", "-s", "KILL", "box", &pid]).ok();
    host.sh("while pgrep python3 >/dev/null; do sleep 0.2; done");
}

#[test]
fn running_out_of_memory_ends_only_the_glutton_and_the_chat_is_told() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let bystander = chat.say("sleep 6000 >/dev/null 2>&1 & echo $!").answer();
    // It takes the last of the RAM slowly, so the kernel always finds some page of a program to drop.
    let glutton = "import decimal, json
hoard = []
while True:
    hoard.append(b'x' * (10**7 if len(hoard) < 180 else 10**5))
    json.dumps([str(decimal.Decimal(1) / 3)])";
    let turn = chat.say(&format!("python3 -c \"{glutton}\"; echo $?"));
    assert!(turn.answer().ends_with("137"), "{turn:#?}");
    assert_eq!(chat.sh("pgrep -x sleep"), bystander);
    eventually("the chat to be told", || {
        let events = chat.events();
        events.into_iter().find(|event| {
            event["type"] == "notice" && event.to_string().contains("ran out of memory")
        })
    });
}

//! What root in the workload cannot do to init.

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::{driver, on_lean_kernel};
use crate::support::{Host, args, runs_in_vms, scenario, wait_until};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

/// The sandbox `box`, and the id of the boot that nothing here may end.
struct Sealed {
    host: Host,
    boot: String,
}

impl Sealed {
    fn start() -> Self {
        let host = Host::with_sandbox(&[]);
        let boot = host.sh(BOOT_ID);
        Self { host, boot }
    }
}

scenario!(root_in_the_workload if runs_in_vms: Sealed::start =>
    cannot_see_init,
    cannot_read_the_kernels_memory,
    cannot_open_the_link,
    cannot_change_its_own_limit,
    cannot_kill_init,
    can_end_no_more_than_the_workload,
);

/// Init is the command's parent, and has no number there. No process that has one holds the link.
fn cannot_see_init(sealed: &Sealed) {
    let script = "echo $PPID; ls -l /proc/[0-9]*/fd | grep -c vport; true";
    assert_eq!(sealed.host.sh_as_root(script).ok(), "0\n0");
}

fn cannot_read_the_kernels_memory(sealed: &Sealed) {
    let refusal = if on_lean_kernel() {
        "No such file"
    } else {
        "not permitted"
    };
    sealed
        .host
        .sh_as_root("head -c 1 /proc/kcore")
        .fails(refusal);
    sealed.host.sh_as_root("head -c 1 /dev/mem").fails(refusal);
}

fn cannot_open_the_link(sealed: &Sealed) {
    if driver() == "qemu" {
        sealed
            .host
            .sh_as_root("echo junk >$(ls /dev/vport*)")
            .fails("busy");
    } else {
        let bind =
            "python3 -c 'from socket import *; socket(AF_VSOCK).bind((VMADDR_CID_ANY, 2024))'";
        sealed.host.sh_as_root(bind).fails("in use");
    }
}

fn cannot_change_its_own_limit(sealed: &Sealed) {
    sealed
        .host
        .sh_as_root("echo 1 >/sys/fs/cgroup/memory.max")
        .fails("not permitted");
}

fn cannot_kill_init(sealed: &Sealed) {
    let script = "echo c >/proc/sysrq-trigger; kill -STOP 1; kill -KILL 1; kill -KILL -1; true";
    sealed.host.sh_as_root(script).ok();
    assert_eq!(sealed.host.sh(BOOT_ID), sealed.boot);
}

/// Ends the workload's own first process, by writing over its code.
const OVERWRITE_FIRST_PROCESS: &str = "m = open('/proc/1/mem', 'r+b', 0)
line = next(l for l in open('/proc/1/maps') if 'r-x' in l)
a, b = (int(n, 16) for n in line.split()[0].split('-')); m.seek(a); m.write(b'\\xcc' * (b - a))
import ctypes, os, time; ptrace = ctypes.CDLL(None).ptrace
ptrace(16, 1, 0, 0); os.waitpid(1, 0); ptrace(17, 1, 0, 0); time.sleep(600)";

fn can_end_no_more_than_the_workload(sealed: &Sealed) {
    let host = &sealed.host;
    host.sh("echo kept >file");
    let mut exec = args("exec -u root box -- python3 -c");
    exec.push(OVERWRITE_FIRST_PROCESS);
    assert_eq!(host.run(&exec).code, 137);

    assert_eq!(host.sh("cat file"), "kept");
    assert_eq!(host.sh(BOOT_ID), sealed.boot);
}

#[test]
fn a_fork_bomb_leaves_the_sandbox_answering() {
    let host = Host::with_sandbox(&["--ram", "512M"]);
    let bomb = "import os
while True:
    try: os.fork()
    except OSError: open('/tmp/full', 'w').close()";
    let mut exec = args("exec -d -u root box -- python3 -c");
    exec.push(bomb);
    let pid = host.run(&exec).ok();

    let answer = host.sh("until [ -e /tmp/full ]; do sleep 0.2; done; echo alive");
    assert_eq!(answer, "alive");
    host.run(&["kill", "-s", "KILL", "box", &pid]).ok();
    host.sh("while pgrep python3 >/dev/null; do sleep 0.2; done");
}

/// Takes the last of the RAM slowly, so the kernel always finds some page of a program to drop.
const GLUTTON: &str = "import decimal, json
hoard = []
while True:
    hoard.append(b'x' * (10**7 if len(hoard) < 180 else 10**5))
    json.dumps([str(decimal.Decimal(1) / 3)])";

/// A chat with a harmless process in the background of its sandbox.
struct Bystander {
    host: Host,
    chat: ChatIds,
    pid: String,
}

impl Bystander {
    fn start() -> Self {
        let host = Host::start("");
        let chat = Chat::new(&host, "shell");
        Self {
            pid: chat.say("sleep 6000 >/dev/null 2>&1 & echo $!").answer(),
            chat: chat.ids(),
            host,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }
}

scenario!(running_out_of_memory_in_a_chat: Bystander::start =>
    ends_the_glutton,
    spares_other_processes,
    is_reported_to_the_chat,
);

fn ends_the_glutton(bystander: &Bystander) {
    let script = format!("python3 -c \"{GLUTTON}\"; echo $?");
    let turn = bystander.chat().say(&script);
    assert!(turn.answer().ends_with("137"), "{turn:#?}");
}

fn spares_other_processes(bystander: &Bystander) {
    assert_eq!(bystander.chat().sh("pgrep -x sleep"), bystander.pid);
}

fn is_reported_to_the_chat(bystander: &Bystander) {
    wait_until("the chat to be told", || {
        bystander.chat().events().iter().any(|event| {
            event["type"] == "notice" && event.to_string().contains("ran out of memory")
        })
    });
}

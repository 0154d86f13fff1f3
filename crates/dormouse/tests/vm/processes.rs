//! Commands in a sandbox.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Child;

use rustix::process::Signal;
use rustix::pty::OpenptFlags;
use rustix::termios::{Winsize, tcsetwinsize};

use crate::support::host::Ran;
use crate::support::{Host, assert_has, eventually, peak_mib, signal};

/// Reads one line without reading ahead.
fn next_line(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    line.trim_end().to_owned()
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[test]
fn a_command_behaves_as_a_local_one() {
    let host = Host::with_sandbox(&["--env", "FROM_SANDBOX=1"]);
    assert_eq!(
        host.sh("echo $(id -un) $PWD $HOME $(hostname) $FROM_SANDBOX $HOST_ONLY"),
        "user /home/user /home/user box 1"
    );
    let chosen = [
        "exec",
        "-u",
        "root",
        "-w",
        "/etc",
        "-e",
        "A=b c",
        "box",
        "--",
        "sh",
        "-c",
        "echo $(id -u) $PWD $A",
    ];
    assert_eq!(host.run(&chosen).ok(), "0 /etc b c");

    let ran = host.run(&[
        "exec",
        "box",
        "--",
        "sh",
        "-c",
        "echo out; echo err >/dev/stderr; exit 7",
    ]);
    assert_eq!(
        (ran.code, &*ran.stdout, &*ran.stderr),
        (7, "out\n", "err\n")
    );
    assert_eq!(
        host.run(&["exec", "box", "--", "sh", "-c", "kill -9 $$"])
            .code,
        137
    );
    assert_eq!(
        host.run(&["exec", "box", "--", "no-such-program"]).code,
        127
    );
    host.run(&["exec", "-u", "ghost", "box", "--", "true"])
        .fails("no user named `ghost`");
    host.run(&["exec", "-w", "/nowhere", "box", "--", "true"])
        .fails("/nowhere does not exist");
    host.run(&["exec", "bocks", "--", "true"])
        .fails("`bocks` was not found");

    let input = numbers(600_000);
    assert!(
        host.pipe(&["exec", "box", "--", "cat"], input.as_bytes())
            .stdout
            == input
    );
    assert_eq!(
        host.pipe(&["exec", "box", "--", "head", "-n", "1"], input.as_bytes())
            .ok(),
        "1"
    );
}

#[test]
fn base_has_what_clients_expect() {
    let host = Host::with_sandbox(&[]);
    host.sh(
        "set -e; which python python3 git curl ss pgrep; test -x $(git --exec-path)/git-daemon; ! which mcp-gateway",
    );
    assert_eq!(host.sh("sudo -n id -u 2>&1"), "0");
    host.sh("touch /code/a /usr/local/bin/b && python -c 'import os; os.setxattr(\"/code/a\", \"user.k\", b\"v\")'");
    assert_eq!(
        std::fs::metadata(host.folder_of("box").join("disk.ext4"))
            .unwrap()
            .len(),
        256 << 30
    );
    let skew: i64 = host.sh("date +%s").parse::<i64>().unwrap()
        - std::time::UNIX_EPOCH
            .elapsed()
            .unwrap()
            .as_secs()
            .cast_signed();
    assert!(skew.abs() < 60, "the guest's clock is {skew} s out");
}

#[test]
fn a_child_left_behind_neither_holds_the_command_up_nor_dies() {
    let host = Host::with_sandbox(&[]);
    assert_eq!(
        host.sh("(until [ -e go ]; do sleep 0.1; done; seq 100000 && touch wrote) & sleep 6000 & echo ok"),
        "ok"
    );
    host.sh("touch go; until [ -e wrote ]; do sleep 0.1; done; pgrep -xf 'sleep 6000'");
    // Its parent has gone, and it must be reaped all the same.
    host.sh(
        "pid=$(pgrep -xf 'sleep 6000'); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done",
    );
}

#[test]
fn a_flood_of_binary_reaches_a_slow_reader_whole_in_flat_memory() {
    let host = Host::with_sandbox(&[]);
    host.sh("head -c 1000003 /dev/urandom >block");
    host.run(&["cp", "box:block", "block"]).ok();
    let block = std::fs::read(host.folder.join("block")).unwrap();
    let before = peak_mib(host.server_pid());

    let mut flood = host.spawn(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "set -- $(yes block | head -n 50); cat $@ & cat $@ >&2; wait",
    ]);
    let (stdout, stderr) = (flood.stdout.take().unwrap(), flood.stderr.take().unwrap());
    // Nothing has been read yet, so the flood is stuck, and must be in nobody's way.
    host.sh("until grep -qs sleeping /proc/$(pgrep -xn cat)/status; do sleep 0.2; done; sleep 2; pgrep -x cat");

    let hash = |stream: &mut dyn Read| {
        blake3::Hasher::new()
            .update_reader(stream)
            .unwrap()
            .finalize()
    };
    let (out, err) = std::thread::scope(|scope| {
        let err = scope.spawn(|| hash(&mut { stderr }));
        (hash(&mut { stdout }), err.join().unwrap())
    });
    assert_eq!([out, err], [blake3::hash(&block.repeat(50)); 2]);
    assert!(flood.wait().unwrap().success());
    assert!(
        peak_mib(host.server_pid()) < before + 24,
        "the server grew from {before} MiB"
    );
}

#[test]
fn a_dropped_client_attaches_again_with_no_gap_or_repeat() {
    let host = Host::with_sandbox(&[]);
    // It writes more than the guest keeps, so it has to wait for us.
    let mut client = host.spawn(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "echo $$; seq 400000; exit 3",
    ]);
    let pid = next_line(&mut client);
    let mut seen = vec![0; 700_000];
    client
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut seen)
        .unwrap();
    client.kill().unwrap();
    client
        .stdout
        .take()
        .unwrap()
        .read_to_end(&mut seen)
        .unwrap();
    client.wait().unwrap();

    let attach = |from: usize| {
        host.run(&[
            "attach",
            "box",
            &pid,
            "--from",
            &(pid.len() + 1 + from).to_string(),
        ])
    };
    let (rest, whole) = (attach(seen.len()), numbers(400_000));
    assert!(String::from_utf8(seen).unwrap() + &rest.stdout == whole);
    assert_eq!((rest.code, &*rest.stderr), (3, ""));
    let again = attach(whole.len() - 7);
    assert_eq!((again.code, &*again.stdout), (3, "400000\n"));
    attach(whole.len() + 1).fails("past the");
}

#[test]
fn a_command_and_its_client_outlive_the_server() {
    let host = Host::with_sandbox(&[]);
    let vmm = host.vmm_pid("box");
    let mut client = host
        .command(&[
            "exec",
            "box",
            "--",
            "bash",
            "-c",
            "echo started; cat; exit 5",
        ])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    assert_eq!(next_line(&mut client), "started");
    let (stdin, whole) = (client.stdin.take().unwrap(), numbers(900_000));
    let ran = std::thread::scope(|scope| {
        scope.spawn(|| { stdin }.write_all(whole.as_bytes()).unwrap());
        // Both directions are full of bytes at each crash.
        let mut seen = String::new();
        for _ in 0..2 {
            client
                .stdout
                .as_mut()
                .unwrap()
                .take(500_000)
                .read_to_string(&mut seen)
                .unwrap();
            host.crash_server();
            host.up();
        }
        let ran = Ran::of(client);
        Ran {
            stdout: seen + &ran.stdout,
            ..ran
        }
    });
    assert!(ran.stdout == whole, "{}", ran.stderr);
    assert_eq!((ran.code, host.vmm_pid("box")), (5, vmm));
}

#[test]
fn a_detached_command_never_blocks_and_its_lost_output_is_marked() {
    let host = Host::with_sandbox(&[]);
    let pid = host
        .run(&[
            "exec",
            "-d",
            "box",
            "--",
            "bash",
            "-c",
            "seq 400000; touch done; exec sleep 6000",
        ])
        .ok();
    host.sh("until [ -e done ]; do sleep 0.1; done");
    assert_eq!(host.json(&["ps", "box"])[0]["pid"].to_string(), pid);
    host.run(&["kill", "box", &pid]).ok();
    let ran = host.run(&["attach", "box", &pid]);
    let whole = numbers(400_000);
    assert!(whole.ends_with(&ran.stdout) && ran.stdout.len() > 900_000);
    assert_has(
        &ran.stderr,
        &format!(
            "{} bytes of output are no longer kept",
            whole.len() - ran.stdout.len()
        ),
    );
    assert_eq!(ran.code, 143);
}

#[test]
fn signals_reach_the_command() {
    let host = Host::with_sandbox(&[]);
    let mut client = host.spawn(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "trap 'echo caught; exit 9' INT; echo ready; while :; do sleep 0.1; done",
    ]);
    assert_eq!(next_line(&mut client), "ready");
    signal(client.id(), Signal::INT);
    let ran = Ran::of(client);
    assert_eq!((ran.code, &*ran.stdout), (9, "caught\n"));
}

#[test]
fn a_shell_has_a_terminal_that_follows_ours() {
    let host = Host::with_sandbox(&[]);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut near = File::from(rustix::pty::openpt(flags).unwrap());
    rustix::pty::unlockpt(&near).unwrap();
    let resize = |near: &File, ws_row, ws_col| {
        tcsetwinsize(
            near,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )
        .unwrap()
    };
    resize(&near, 30, 100);
    let far = rustix::pty::ioctl_tiocgptpeer(&near, flags).unwrap();
    let mut client = host
        .command(&["shell", "box"])
        .stdin(far.try_clone().unwrap())
        .stdout(far)
        .process_group(0)
        .spawn()
        .unwrap();

    rustix::io::ioctl_fionbio(&near, true).unwrap();
    let mut screen = Vec::new();
    let mut converse = |near: &mut File, typed: &str, expected: &str| {
        near.write_all(typed.as_bytes()).unwrap();
        eventually(expected, || {
            let _ = io::copy(near, &mut screen);
            crate::support::holds(&screen, expected).then(|| screen.clear())
        });
    };
    converse(&mut near, "", "$ ");
    converse(&mut near, "stty size\r", "30 100");
    resize(&near, 40, 120);
    signal(client.id(), Signal::WINCH);
    converse(
        &mut near,
        "until [ \"$(stty size)\" != '30 100' ]; do sleep 0.1; done; stty size\r",
        "40 120",
    );
    converse(
        &mut near,
        "sh -c 'echo $((6 * 7))nd; exec sleep 6000'\r",
        "42nd",
    );
    converse(&mut near, "\x03", "$ ");
    near.write_all(b"exit 4\r").unwrap();
    assert_eq!(client.wait().unwrap().code(), Some(4));
}

#[test]
fn run_starts_a_server_and_leaves_no_sandbox() {
    let host = Host::stopped("");
    let ran = host.pipe(
        &[
            "run",
            "--ram",
            "256M",
            "--",
            "sh",
            "-c",
            "tr a-z A-Z; exit 2",
        ],
        b"quiet",
    );
    assert_eq!((ran.code, &*ran.stdout), (2, "QUIET"), "{}", ran.stderr);
    assert_eq!(host.json(&["ls"]), serde_json::json!([]));
    assert_eq!(
        std::fs::read_dir(host.home.join("sandboxes"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_program_is_found_and_started_as_a_shell_would() {
    let host = Host::with_sandbox(&[]);
    host.sh("mkdir a b; touch a/tool a/locked; echo 'echo $0 $1' >b/tool; chmod +x b/tool");
    let run = |name| {
        host.run(&[
            "exec",
            "-e",
            "PATH=/nowhere:/etc/passwd:a:b",
            "box",
            "--",
            name,
            "word",
        ])
    };
    assert_eq!(run("tool").ok(), "b/tool word");
    run("locked").fails("Permission denied");
    assert_eq!([run("ls").code, run("").code], [127, 127]);
    assert_eq!(
        host.run(&[
            "exec",
            "box",
            "--",
            "grep",
            "-c",
            "Sig[IB]..:.0*$",
            "/proc/self/status"
        ])
        .ok(),
        "2"
    );
}

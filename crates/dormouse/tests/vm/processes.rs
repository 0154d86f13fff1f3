//! Commands in a sandbox.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::UNIX_EPOCH;

use rustix::process::Signal;
use rustix::pty::OpenptFlags;
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::json;

use crate::support::host::Ran;
use crate::support::set_ups::default_sandbox;
use crate::support::{
    Host, args, assert_has, contains_text, names_in, numbered_lines, peak_mib, scenario, signal,
    wait_until,
};

/// Returns a client that runs a Bash script in the sandbox `box`.
fn bash(host: &Host, script: &str) -> Command {
    host.command(&["exec", "box", "--", "bash", "-c", script])
}

/// Reads one line without reading ahead.
fn next_line(child: &mut Child) -> String {
    let mut stdout = BufReader::with_capacity(1, child.stdout.as_mut().unwrap());
    let mut line = String::new();
    stdout.read_line(&mut line).unwrap();
    line.trim_end().to_owned()
}

scenario!(a_command: sandbox_with_a_variable =>
    has_only_the_sandboxs_environment,
    runs_as_its_options_say,
    keeps_its_streams_apart,
    has_the_status_of_the_signal_that_ends_it,
    has_status_127_if_it_is_not_found,
    names_what_it_cannot_find,
    gets_all_of_a_large_input,
    may_leave_its_input_unread,
    is_looked_up_as_a_shell_would,
    starts_with_no_signal_blocked_or_ignored,
    gets_its_clients_signals,
    is_not_held_up_by_a_child_left_behind,
    leaves_that_child_able_to_write,
    has_that_child_reaped,
);

fn sandbox_with_a_variable() -> Host {
    Host::with_sandbox(&["--env", "FROM_SANDBOX=1"])
}

fn has_only_the_sandboxs_environment(host: &Host) {
    assert_eq!(
        host.sh("echo $(id -un) $PWD $HOME $(hostname) $FROM_SANDBOX $HOST_ONLY"),
        "user /home/user /home/user box 1"
    );
}

fn runs_as_its_options_say(host: &Host) {
    let mut exec = host.command(&["exec", "-u", "root", "-w", "/etc", "-e", "A=b c"]);
    exec.args(["box", "--", "sh", "-c", "echo $(id -u) $PWD $A"]);
    assert_eq!(Ran::of_command(&mut exec).ok(), "0 /etc b c");
}

fn keeps_its_streams_apart(host: &Host) {
    let script = "echo out; echo err >/dev/stderr; exit 7";
    let ran = host.run(&["exec", "box", "--", "sh", "-c", script]);
    assert_eq!(ran.stdout, "out\n");
    assert_eq!(ran.stderr, "err\n");
    assert_eq!(ran.code, 7);
}

fn has_the_status_of_the_signal_that_ends_it(host: &Host) {
    let ran = host.run(&["exec", "box", "--", "sh", "-c", "kill -9 $$"]);
    assert_eq!(ran.code, 137);
}

fn has_status_127_if_it_is_not_found(host: &Host) {
    assert_eq!(host.cli("exec box -- no-such-program").code, 127);
}

fn names_what_it_cannot_find(host: &Host) {
    host.cli("exec -u ghost box -- true")
        .fails("no user named `ghost`");
    host.cli("exec -w /nowhere box -- true")
        .fails("/nowhere does not exist");
    host.cli("exec bocks -- true")
        .fails("`bocks` was not found");
}

fn gets_all_of_a_large_input(host: &Host) {
    let input = numbered_lines(600_000);
    let ran = host.pipe(&args("exec box -- cat"), input.as_bytes());
    assert!(ran.stdout == input);
}

fn may_leave_its_input_unread(host: &Host) {
    let input = numbered_lines(600_000);
    let ran = host.pipe(&args("exec box -- head -n 1"), input.as_bytes());
    assert_eq!(ran.ok(), "1");
}

fn is_looked_up_as_a_shell_would(host: &Host) {
    host.sh("mkdir a b; touch a/tool a/locked; echo 'echo $0 $1' >b/tool; chmod +x b/tool");
    let path = "PATH=/nowhere:/etc/passwd:a:b";
    let exec = |name: &str| host.run(&["exec", "-e", path, "box", "--", name, "word"]);
    assert_eq!(exec("tool").ok(), "b/tool word");
    exec("locked").fails("Permission denied");
    assert_eq!(exec("ls").code, 127);
    assert_eq!(exec("").code, 127);
}

fn starts_with_no_signal_blocked_or_ignored(host: &Host) {
    let count_empty_masks = "exec box -- grep -c Sig[IB]..:.0*$ /proc/self/status";
    assert_eq!(host.cli(count_empty_masks).ok(), "2");
}

fn gets_its_clients_signals(host: &Host) {
    let script = "trap 'echo caught; exit 9' INT; echo ready; while :; do sleep 0.1; done";
    let mut client = bash(host, script).spawn().unwrap();
    assert_eq!(next_line(&mut client), "ready");
    signal(client.id(), Signal::INT);
    let ran = Ran::of(client);
    assert_eq!(ran.stdout, "caught\n");
    assert_eq!(ran.code, 9);
}

fn is_not_held_up_by_a_child_left_behind(host: &Host) {
    let writer = "(until [ -e go ]; do sleep 0.1; done; seq 100000 && touch wrote)";
    assert_eq!(host.sh(&format!("{writer} & sleep 6000 & echo ok")), "ok");
}

fn leaves_that_child_able_to_write(host: &Host) {
    host.sh("touch go; until [ -e wrote ]; do sleep 0.1; done; pgrep -xf 'sleep 6000'");
}

fn has_that_child_reaped(host: &Host) {
    let kill = "pid=$(pgrep -xf 'sleep 6000'); kill $pid";
    let wait = "while [ -e /proc/$pid ]; do sleep 0.1; done";
    host.sh(&format!("{kill}; {wait}"));
}

scenario!(the_base_template: default_sandbox =>
    has_the_programs_that_clients_expect,
    has_sudo_without_a_password,
    has_the_folders_that_clients_write_to,
    has_extended_attributes,
    has_a_large_disk,
    has_the_right_time,
);

fn has_the_programs_that_clients_expect(host: &Host) {
    host.sh("which python python3 git curl ss pgrep");
    host.sh("test -x $(git --exec-path)/git-daemon");
    host.sh("! which mcp-gateway");
}

fn has_sudo_without_a_password(host: &Host) {
    assert_eq!(host.sh("sudo -n id -u 2>&1"), "0");
}

fn has_the_folders_that_clients_write_to(host: &Host) {
    host.sh("touch /code/a /usr/local/bin/b");
}

fn has_extended_attributes(host: &Host) {
    host.sh(r#"python -c 'import os; os.setxattr("/code/a", "user.k", b"v")'"#);
}

fn has_a_large_disk(host: &Host) {
    let disk = host.folder_of("box").join("disk.ext4");
    assert_eq!(fs::metadata(disk).unwrap().len(), 256 << 30);
}

fn has_the_right_time(host: &Host) {
    let guests_time: u64 = host.sh("date +%s").parse().unwrap();
    let skew = guests_time.abs_diff(UNIX_EPOCH.elapsed().unwrap().as_secs());
    assert!(skew < 60, "the guest's clock is {skew} s out");
}

fn hash_stream(stream: impl Read) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(stream).unwrap();
    hasher.finalize()
}

/// A command that prints a block of random bytes 50 times on each stream, with no reader yet.
struct Flood {
    client: Child,
    host: Host,
    block: Vec<u8>,
    servers_peak_mib_before: u64,
}

impl Flood {
    fn start() -> Self {
        let host = Host::with_sandbox(&[]);
        host.sh("head -c 1000003 /dev/urandom >block");
        host.cli("cp box:block block").ok();
        let block = fs::read(host.folder.join("block")).unwrap();
        let servers_peak_mib_before = peak_mib(host.server_pid());

        let script = "set -- $(yes block | head -n 50); cat $@ & cat $@ >&2; wait";
        let client = bash(&host, script).spawn().unwrap();
        Self {
            client,
            host,
            block,
            servers_peak_mib_before,
        }
    }
}

scenario!(a_flood_of_binary: Flood::start =>
    is_in_nobodys_way_while_it_is_stuck,
    reaches_a_slow_reader_whole,
    costs_the_server_little_memory,
);

fn is_in_nobodys_way_while_it_is_stuck(flood: &Flood) {
    let stays_stuck = "until grep -qs sleeping /proc/$(pgrep -xn cat)/status; do sleep 0.2; done
        sleep 2
        pgrep -x cat";
    flood.host.sh(stays_stuck);
}

fn reaches_a_slow_reader_whole(flood: &mut Flood) {
    let stdout = flood.client.stdout.take().unwrap();
    let stderr = flood.client.stderr.take().unwrap();
    let stderr_reader = std::thread::spawn(move || hash_stream(stderr));

    let expected = blake3::hash(&flood.block.repeat(50));
    assert_eq!(hash_stream(stdout), expected);
    assert_eq!(stderr_reader.join().unwrap(), expected);
    assert!(flood.client.wait().unwrap().success());
}

fn costs_the_server_little_memory(flood: &Flood) {
    let before = flood.servers_peak_mib_before;
    let after = peak_mib(flood.host.server_pid());
    assert!(after < before + 24, "it grew from {before} to {after} MiB");
}

/// A command whose client was killed in the middle of its output.
struct Dropped {
    host: Host,
    pid: String,
    /// What the client printed, after the line with the process id.
    seen: String,
    /// All that the command prints after that line.
    whole: String,
}

impl Dropped {
    fn start() -> Self {
        let host = Host::with_sandbox(&[]);
        // The command writes more than the guest keeps, so it has to wait for us.
        let mut client = bash(&host, "echo $$; seq 400000; exit 3").spawn().unwrap();
        let pid = next_line(&mut client);
        let mut stdout = client.stdout.take().unwrap();
        let mut seen = vec![0; 700_000];
        stdout.read_exact(&mut seen).unwrap();
        client.kill().unwrap();
        stdout.read_to_end(&mut seen).unwrap();
        client.wait().unwrap();
        Self {
            host,
            pid,
            seen: String::from_utf8(seen).unwrap(),
            whole: numbered_lines(400_000),
        }
    }

    /// Attaches at an offset that does not count the line with the process id.
    fn attach(&self, offset: usize) -> Ran {
        let from = self.pid.len() + 1 + offset;
        self.host
            .cli(&format!("attach box {} --from {from}", self.pid))
    }
}

scenario!(a_dropped_client: Dropped::start =>
    attaches_again_with_no_gap_or_repeat,
    attaches_after_the_command_has_ended,
    cannot_attach_past_the_end,
);

fn attaches_again_with_no_gap_or_repeat(dropped: &Dropped) {
    let rest = dropped.attach(dropped.seen.len());
    assert!(format!("{}{}", dropped.seen, rest.stdout) == dropped.whole);
    assert_eq!(rest.stderr, "");
    assert_eq!(rest.code, 3);
}

fn attaches_after_the_command_has_ended(dropped: &Dropped) {
    let last_line = "400000\n";
    let again = dropped.attach(dropped.whole.len() - last_line.len());
    assert_eq!(again.stdout, last_line);
    assert_eq!(again.code, 3);
}

fn cannot_attach_past_the_end(dropped: &Dropped) {
    dropped.attach(dropped.whole.len() + 1).fails("past the");
}

#[test]
fn a_command_with_its_client_outlives_the_server() {
    let host = Host::with_sandbox(&[]);
    let vmm = host.vmm_pid("box");
    let mut command = bash(&host, "echo started; cat; exit 5");
    let mut client = command.stdin(Stdio::piped()).spawn().unwrap();
    assert_eq!(next_line(&mut client), "started");

    let whole = numbered_lines(900_000);
    let input = whole.clone();
    let mut stdin = client.stdin.take().unwrap();
    let writer = std::thread::spawn(move || stdin.write_all(input.as_bytes()));

    // Both directions are full of bytes at each crash.
    let mut seen = String::new();
    for _ in 0..2 {
        let stdout = client.stdout.as_mut().unwrap();
        stdout.take(500_000).read_to_string(&mut seen).unwrap();
        host.crash_and_restart();
    }
    let rest = Ran::of(client);
    seen += &rest.stdout;

    assert!(seen == whole, "{}", rest.stderr);
    writer.join().unwrap().unwrap();
    assert_eq!(rest.code, 5);
    assert_eq!(host.vmm_pid("box"), vmm);
}

/// A command in the background that prints more than the guest keeps.
struct Detached {
    host: Host,
    pid: String,
}

impl Detached {
    fn start() -> Self {
        let host = Host::with_sandbox(&[]);
        let pid = host.start_detached("bash", "seq 400000; touch done; exec sleep 6000");
        Self { host, pid }
    }
}

scenario!(a_detached_command: Detached::start =>
    never_blocks_on_its_output,
    is_listed,
    has_its_lost_output_marked_once_killed,
);

fn never_blocks_on_its_output(detached: &Detached) {
    detached.host.sh("until [ -e done ]; do sleep 0.1; done");
}

fn is_listed(detached: &Detached) {
    let processes = detached.host.json(&["ps", "box"]);
    assert_eq!(processes[0]["pid"].to_string(), detached.pid);
}

fn has_its_lost_output_marked_once_killed(detached: &Detached) {
    detached.host.run(&["kill", "box", &detached.pid]).ok();
    let ran = detached.host.run(&["attach", "box", &detached.pid]);
    assert_eq!(ran.code, 143);

    let whole = numbered_lines(400_000);
    assert!(whole.ends_with(&ran.stdout));
    assert!(ran.stdout.len() > 900_000);
    let lost = whole.len() - ran.stdout.len();
    let notice = format!("{lost} bytes of output are no longer kept");
    assert_has(&ran.stderr, &notice);
}

/// `dormouse shell`, on a terminal whose other end the test holds.
struct Shell {
    client: Child,
    terminal: File,
    _host: Host,
}

fn resize(terminal: &File, rows: u16, columns: u16) {
    let size = Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    tcsetwinsize(terminal, size).unwrap();
}

impl Shell {
    fn open() -> Self {
        let host = Host::with_sandbox(&[]);
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = File::from(rustix::pty::openpt(flags).unwrap());
        rustix::pty::unlockpt(&terminal).unwrap();
        resize(&terminal, 30, 100);

        let clients_end = rustix::pty::ioctl_tiocgptpeer(&terminal, flags).unwrap();
        let client = host
            .command(&["shell", "box"])
            .stdin(clients_end.try_clone().unwrap())
            .stdout(clients_end)
            .process_group(0)
            .spawn()
            .unwrap();
        rustix::io::ioctl_fionbio(&terminal, true).unwrap();
        Self {
            client,
            terminal,
            _host: host,
        }
    }

    fn type_in(&mut self, keys: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads from the terminal until it has shown `text`.
    fn wait_for(&mut self, text: &str) {
        let mut screen = Vec::new();
        wait_until(text, || {
            // The terminal does not block, so this ends with an error when there is no more.
            let _ = io::copy(&mut self.terminal, &mut screen);
            contains_text(&screen, text)
        });
    }
}

scenario!(a_shell: Shell::open =>
    has_a_terminal_of_our_size,
    follows_a_change_of_size,
    is_interrupted_by_control_c,
    passes_on_its_exit_status,
);

fn has_a_terminal_of_our_size(shell: &mut Shell) {
    shell.wait_for("$ ");
    shell.type_in("stty size\r");
    shell.wait_for("30 100");
}

fn follows_a_change_of_size(shell: &mut Shell) {
    resize(&shell.terminal, 40, 120);
    signal(shell.client.id(), Signal::WINCH);
    shell.type_in("until [ \"$(stty size)\" != '30 100' ]; do sleep 0.1; done; stty size\r");
    shell.wait_for("40 120");
}

fn is_interrupted_by_control_c(shell: &mut Shell) {
    // The sum tells the command's output from the echo of what was typed.
    shell.type_in("sh -c 'echo $((6 * 7))nd; exec sleep 6000'\r");
    shell.wait_for("42nd");
    shell.type_in("\x03");
    shell.wait_for("$ ");
}

fn passes_on_its_exit_status(shell: &mut Shell) {
    shell.type_in("exit 4\r");
    assert_eq!(shell.client.wait().unwrap().code(), Some(4));
}

scenario!(the_run_command: host_with_no_server =>
    starts_a_server_to_run_its_command,
    leaves_no_sandbox,
);

fn host_with_no_server() -> Host {
    Host::stopped("")
}

fn starts_a_server_to_run_its_command(host: &Host) {
    let mut command = args("run --ram 256M -- sh -c");
    command.push("tr a-z A-Z; exit 2");
    let ran = host.pipe(&command, b"quiet");
    assert_eq!(ran.stdout, "QUIET", "{}", ran.stderr);
    assert_eq!(ran.code, 2, "{}", ran.stderr);
}

fn leaves_no_sandbox(host: &Host) {
    assert_eq!(host.json(&["ls"]), json!([]));
    assert_eq!(names_in(&host.home.join("sandboxes")).len(), 0);
}

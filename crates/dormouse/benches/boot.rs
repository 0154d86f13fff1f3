//! Times cold boots through the CLI, beside bare QEMU booting the same kernel in the same run.
//! Prints a Markdown table.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use dormouse_image::{Cache, Kernel};
use dormouse_vmm::{Acceleration, MachineSpec, Qemu};

use self::support::Host;
use self::support::chat::Chat;

const ROUNDS: usize = 21;

/// The times of every round, for each row of the table.
#[derive(Default)]
struct Times {
    bare_started: Vec<Duration>,
    bare_loaded: Vec<Duration>,
    cold_command: Vec<Duration>,
    cold_message: Vec<Duration>,
    awake_command: Vec<Duration>,
    awake_message: Vec<Duration>,
}

fn main() {
    let host = Host::with_sandbox(&[]);
    let chat = Chat::new(&host, "shell");
    chat.say("true").answer();
    let accelerated = host.json(&["status"])["accelerated"] == true;
    let bare_arguments = bare_arguments(&host, accelerated);

    let mut times = Times::default();
    for _ in 0..ROUNDS {
        chat.go_cold();
        host.run(&["sleep", "--cold", "box"]).ok();

        let mut qemu = TimedProgram::start(Command::new(Qemu::program()).args(&bare_arguments));
        times.bare_started.push(qemu.time_to_line("started"));
        times.bare_loaded.push(qemu.time_to_line("loaded"));
        qemu.kill();

        times.cold_command.push(time_command(&host));
        times.awake_command.push(time_command(&host));
        host.run(&["sleep", "--cold", "box"]).ok();

        times.cold_message.push(time_message(&host));
        times.awake_message.push(time_message(&host));
    }

    let mode = if accelerated { "on KVM" } else { "emulated" };
    println!("{ROUNDS} rounds, {mode}\n");
    print_table(&times);
}

fn time_command(host: &Host) -> Duration {
    let started = Instant::now();
    host.run(&["exec", "box", "--", "/bin/true"]).ok();
    started.elapsed()
}

fn time_message(host: &Host) -> Duration {
    let mut chat = TimedProgram::start(&mut host.command(&["chat", "shell", "-m", "echo hello"]));
    let time = chat.time_to_line("hello");
    chat.wait();
    time
}

fn print_table(times: &Times) {
    let baseline = percentile(&times.bare_loaded, 50);
    let print_row = |name: &str, times: &[Duration]| {
        let median = percentile(times, 50);
        println!(
            "| {name} | {} ms | {} ms | {:.2} |",
            median.as_millis(),
            percentile(times, 95).as_millis(),
            median.div_duration_f64(baseline)
        );
    };

    println!("| What | Median | p95 | To the baseline |\n|---|--:|--:|--:|");
    print_row("Bare QEMU, to a trivial init", &times.bare_started);
    print_row(
        "Bare QEMU, and loading the same modules",
        &times.bare_loaded,
    );
    print_row(
        "Cold boot to the end of a first command",
        &times.cold_command,
    );
    print_row(
        "Message to a cold chat, to the first reply",
        &times.cold_message,
    );
    print_row("A command in an awake sandbox", &times.awake_command);
    print_row(
        "Message to an awake chat, to the first reply",
        &times.awake_message,
    );
}

/// A percentile by nearest rank.
fn percentile(times: &[Duration], percent: usize) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort();
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

/// QEMU's arguments for the machine, kernel and kernel arguments of a default sandbox, with a
/// console and no other device.
fn bare_arguments(host: &Host, accelerated: bool) -> Vec<OsString> {
    let init = compile_bare_init(host);
    let cache = Cache::new(&host.cache);
    let kernel = Kernel::ensure(&host.home.join("boot/kernel"), &cache, false).unwrap();
    let initramfs = dormouse_image::initramfs(&init, &kernel).unwrap();
    let spec = MachineSpec {
        folder: host.folder.clone(),
        kernel: kernel.image(),
        initramfs: host.write("initramfs", initramfs),
        cpus: dormouse_sandbox::default_cpus(accelerated),
        ram_mib: 2048,
        ..MachineSpec::default()
    };

    let acceleration = if accelerated {
        Acceleration::Kvm
    } else {
        Acceleration::Emulation
    };
    let qemu = Qemu::find(Path::new(Qemu::program())).unwrap();
    let mut arguments = qemu.with(acceleration).machine_arguments(&spec);
    arguments.extend(["-serial".into(), "stdio".into()]);
    arguments
}

/// Compiles the baseline's init, and returns the program's bytes.
fn compile_bare_init(host: &Host) -> Vec<u8> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/bare_init.c");
    let program = host.folder.join("init");
    let status = Command::new("cc")
        .args(["-static", "-O2", "-s", source, "-o"])
        .arg(&program)
        .status()
        .unwrap();
    assert!(status.success());
    std::fs::read(program).unwrap()
}

/// A running program, whose lines of output are timed from its start.
struct TimedProgram {
    started: Instant,
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl TimedProgram {
    fn start(command: &mut Command) -> Self {
        let started = Instant::now();
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self {
            started,
            child,
            lines,
        }
    }

    /// Waits until the program prints `wanted`, and returns the time since its start.
    fn time_to_line(&mut self, wanted: &str) -> Duration {
        let was_printed = self.lines.any(|line| line.unwrap().trim() == wanted);
        assert!(was_printed, "the program did not print `{wanted}`");
        self.started.elapsed()
    }

    fn kill(mut self) {
        self.child.kill().unwrap();
        self.wait();
    }

    fn wait(mut self) {
        self.child.wait().unwrap();
    }
}

//! Cold boots through the CLI, beside bare QEMU booting the same kernel in the same run. Prints a Markdown table.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dormouse_image::{Cache, Kernel};
use dormouse_vmm::{Acceleration, MachineSpec, Qemu};

use self::support::Host;
use self::support::chat::Chat;

const ROUNDS: usize = 21;
const ROWS: [&str; 6] = [
    "Bare QEMU, to a trivial init",
    "Bare QEMU, and loading the same modules",
    "Cold boot to the end of a first command",
    "Message to a cold chat, to the first reply",
    "A command in an awake sandbox",
    "Message to an awake chat, to the first reply",
];
const BASELINE: usize = 1;

fn main() {
    let host = Host::with_sandbox(&[]);
    let chat = Chat::new(&host, "shell");
    chat.say("true").answer();
    let accelerated = host.json(&["status"])["accelerated"] == true;
    let bare = bare_arguments(&host, accelerated);

    let mut times: [Vec<Duration>; 6] = Default::default();
    for _ in 0..ROUNDS {
        chat.go_cold();
        host.run(&["sleep", "--cold", "box"]).ok();
        let [started, loaded] = time_lines(
            Command::new(Qemu::program()).args(&bare),
            ["started", "loaded"],
            true,
        );
        let command = || {
            let start = Instant::now();
            host.run(&["exec", "box", "--", "/bin/true"]).ok();
            start.elapsed()
        };
        let message = || {
            time_lines(
                &mut host.command(&["chat", "shell", "-m", "echo hello"]),
                ["hello"],
                false,
            )[0]
        };
        let (cold_command, awake_command) = (command(), command());
        host.run(&["sleep", "--cold", "box"]).ok();
        let (cold_message, awake_message) = (message(), message());
        let round = [
            started,
            loaded,
            cold_command,
            cold_message,
            awake_command,
            awake_message,
        ];
        times
            .iter_mut()
            .zip(round)
            .for_each(|(all, time)| all.push(time));
    }

    times.iter_mut().for_each(|all| all.sort());
    println!(
        "{ROUNDS} rounds, {}\n",
        if accelerated { "on KVM" } else { "emulated" }
    );
    println!("| What | Median | p95 | To the baseline |\n|---|--:|--:|--:|");
    for (name, all) in ROWS.iter().zip(&times) {
        let (median, p95) = (all[ROUNDS / 2], all[(ROUNDS * 95).div_ceil(100) - 1]);
        let ratio = median.div_duration_f64(times[BASELINE][ROUNDS / 2]);
        println!(
            "| {name} | {} ms | {} ms | {ratio:.2} |",
            median.as_millis(),
            p95.as_millis()
        );
    }
}

/// The machine, kernel and kernel arguments of a default sandbox, with a console and no other device.
fn bare_arguments(host: &Host, accelerated: bool) -> Vec<OsString> {
    let init = host.folder.join("init");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/bare_init.c");
    assert!(
        Command::new("cc")
            .args(["-static", "-O2", "-s", source, "-o"])
            .arg(&init)
            .status()
            .unwrap()
            .success()
    );
    let kernel = Kernel::ensure(
        &host.home.join("boot/kernel"),
        &Cache::new(&host.cache),
        false,
    )
    .unwrap();
    let spec = MachineSpec {
        folder: host.folder.clone(),
        kernel: kernel.image(),
        initramfs: host.write(
            "initramfs",
            dormouse_image::initramfs(&std::fs::read(init).unwrap(), &kernel).unwrap(),
        ),
        cpus: dormouse_sandbox::default_cpus(accelerated),
        ram_mib: 2048,
        ..MachineSpec::default()
    };
    let qemu = Qemu::find(Path::new(Qemu::program())).unwrap();
    let mut arguments = qemu
        .with(if accelerated {
            Acceleration::Kvm
        } else {
            Acceleration::Emulation
        })
        .machine_arguments(&spec);
    arguments.extend(["-serial".into(), "stdio".into()]);
    arguments
}

/// How long after its start a program prints each of `lines`.
fn time_lines<const N: usize>(
    command: &mut Command,
    lines: [&str; N],
    then_kill: bool,
) -> [Duration; N] {
    let start = Instant::now();
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut printed = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let times = lines.map(|line| {
        printed
            .find(|seen| seen.trim() == line)
            .map(|_| start.elapsed())
            .expect(line)
    });
    if then_kill {
        child.kill().unwrap();
    }
    child.wait().unwrap();
    times
}

//! The main job on KVM: beside microsandbox, beside the bare VMM, and a new chat beside a woken one. `make bench-kvm`
//! runs it, and it prints Markdown tables. docs/reference/performance.md describes the method.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;

use self::support::chat::Chat;
use self::support::host::Ran;
use self::support::images::{Layer, docker_archive};
use self::support::origin::Origin;
use self::support::{Host, model};

const ROUNDS: usize = 7;
/// For the host to finish with the step before, which would otherwise be charged to the next.
const SETTLE: Duration = Duration::from_secs(1);
/// What is compared with the peer, and how many times as fast we aim to be.
const STEPS: [(&str, f64); 5] = [
    ("Create", 5.0),
    ("Snapshot with RAM", 5.0),
    ("Restore it", 5.0),
    ("Fork", 5.0),
    ("Exec", 3.0),
];
const NEW_CHAT_TARGET: f64 = 1.5;

/// The commands of one product, each as the words that follow its program's name.
struct Product<'a> {
    run: &'a dyn Fn(&str) -> String,
    /// Makes the sandbox `box`.
    create: &'a str,
    /// Takes the snapshot `ready` of `box`.
    snapshot: &'a str,
    /// Makes the sandbox `restored` from it.
    restore: &'a str,
    /// Forks `box`. The child is called `child`, unless the command prints its id.
    fork: &'a str,
    remove: &'a str,
    remove_snapshot: &'a str,
}

impl Product<'_> {
    /// The times of [`STEPS`].
    fn round(&self) -> [Duration; 5] {
        let run = self.run;
        let run_true = |sandbox: &str| run(&format!("exec {sandbox} -- /bin/true"));

        // The other product's round can overflow an emulated host's cache of translated code.
        // This refills it, so that the first step does not pay for that.
        run(self.create);
        run_true("box");
        run(&format!("{} box", self.remove));

        let mut child = String::new();
        let times = [
            time(|| {
                run(self.create);
                run_true("box");
            }),
            time(|| run(self.snapshot)),
            time(|| {
                run(self.restore);
                run_true("restored");
            }),
            time(|| {
                child = run(self.fork);
                if child.is_empty() {
                    child = "child".into();
                }
                run_true(&child);
            }),
            time(|| run_true("box")),
        ];
        run(&format!("{} {child} restored box", self.remove));
        run(self.remove_snapshot);
        times
    }
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    std::thread::sleep(SETTLE);
    let started = Instant::now();
    work();
    started.elapsed()
}

fn median_ms(times: impl Iterator<Item = Duration>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

fn beside_the_peer() {
    let host = Host::start("[sandbox]\nidle = '1d'");
    let peer = PathBuf::from(
        std::env::var_os("DORMOUSE_BENCH_PEER").expect("`make bench-kvm` installs microsandbox"),
    );
    // The product's user may have no way into the checkout, and the peer's sockets need a short path.
    let peer_home = tempfile::tempdir().unwrap();
    let copy = std::process::Command::new("cp")
        .arg("-a")
        .arg(peer.join("."))
        .arg(peer_home.path())
        .status();
    assert!(copy.unwrap().success());
    support::host::give(peer_home.path());

    let run_ours = |words: &str| host.run(&words.split(' ').collect::<Vec<_>>()).ok();
    let run_theirs = |words: &str| {
        let mut command = host.program(peer_home.path().join("bin/msb"));
        command
            .env("MSB_HOME", peer_home.path())
            .env("HOME", peer_home.path())
            .env("TMPDIR", peer_home.path());
        Ran::of(command.args(words.split(' ')).spawn().unwrap()).ok()
    };
    host.write(
        "image.tar",
        docker_archive(&json!({}), &[Layer::of_busybox().tar()]),
    );
    run_ours("template build app --from image.tar");
    run_theirs("load -i image.tar");
    let ours = Product {
        run: &run_ours,
        create: "create box -t app --cpus 1 --ram 512M",
        snapshot: "snapshot create box ready",
        restore: "create restored -t ready",
        fork: "fork box",
        remove: "rm",
        remove_snapshot: "snapshot rm ready",
    };
    let theirs = Product {
        run: &run_theirs,
        create: "create app:1 --quiet --name box --cpus 1 --memory 512M --pull never --no-net",
        snapshot: "snapshot create ready --quiet --sandbox box --full",
        restore: "restore box:ready --quiet --name restored --cow-mem",
        fork: "fork box --quiet --name child --dangerously-inherit-resources",
        remove: "rm --force",
        remove_snapshot: "snapshot rm --force box:ready",
    };

    // Each product prepares the image in its first round, which is not counted.
    let rounds: Vec<_> = (0..=ROUNDS)
        .map(|_| (ours.round(), theirs.round()))
        .collect();
    println!(
        "| What | Ours | {} | We are faster by | Target |",
        run_theirs("--version")
    );
    println!("|---|--:|--:|--:|---|");
    for (index, (name, target)) in STEPS.into_iter().enumerate() {
        let ours = median_ms(rounds[1..].iter().map(|(ours, _)| ours[index]));
        let theirs = median_ms(rounds[1..].iter().map(|(_, theirs)| theirs[index]));
        let ratio = theirs / ours;
        println!(
            "| {name} | {ours:.0} ms | {theirs:.0} ms | {ratio:.1} | {target}: {} |",
            verdict(ratio >= target)
        );
    }
}

fn beside_the_bare_vmm() {
    let host = Host::stopped("");
    println!(
        "{}",
        host.run(&["bench", "--only", "create,wake,woken"]).ok()
    );
}

fn new_chat_beside_a_woken_one() {
    let origin = Origin::start(model::answer);
    let host = Host::start(&origin.serving(&["api.anthropic.com"]));
    host.run(&["run", "--", "true"]).ok();
    host.run(&["harness", "install", "claude-code"]).ok();
    host.pipe(
        &[
            "secret",
            "set",
            "ANTHROPIC_API_KEY",
            "--host",
            "api.anthropic.com",
        ],
        b"sk-dummy-key",
    )
    .ok();
    host.run(&["agent", "create", "agent", "--harness", "claude-code"])
        .ok();
    let ask = |options: &[&str]| {
        assert_eq!(
            host.run(&[&["chat", "agent", "-m", "CUE-again"], options].concat())
                .ok(),
            "Still here."
        );
    };

    let (mut new, mut woken) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        host.wait_for_spare();
        new.push(time(|| ask(&["--new"])));
        // The next spare is made now, and would slow the woken chat.
        host.wait_for_spare();
        let chat = Chat::latest(&host);
        host.run(&["sleep", &chat.sandbox]).ok();
        woken.push(time(|| ask(&[])));
        host.run(&["chats", "rm", &chat.id]).ok();
    }
    let (new, woken) = (median_ms(new.into_iter()), median_ms(woken.into_iter()));
    let ratio = new / woken;
    println!("| What | A new chat | A woken chat | Ratio | Target |\n|---|--:|--:|--:|---|");
    let verdict = verdict(ratio <= NEW_CHAT_TARGET);
    println!(
        "| Claude Code's answer | {new:.0} ms | {woken:.0} ms | {ratio:.2} | {NEW_CHAT_TARGET}: {verdict} |"
    );
}

/// Its arguments choose parts by name. With none it runs all.
fn main() {
    let parts: [(&str, fn()); 3] = [
        ("peer", beside_the_peer),
        ("bare", beside_the_bare_vmm),
        ("chat", new_chat_beside_a_woken_one),
    ];
    let wanted: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    for (name, measure) in parts {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            measure();
            println!();
        }
    }
}

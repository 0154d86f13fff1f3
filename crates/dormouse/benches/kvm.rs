//! Times the product's main job on KVM: beside microsandbox, beside the bare VMM, and a new chat
//! beside a woken one.
//!
//! `make bench-kvm` runs it, and it prints Markdown tables. docs/reference/performance.md describes
//! the method.
#![allow(clippy::unwrap_used)]

#[path = "../tests/vm/support/mod.rs"]
#[allow(unused)]
mod support;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use self::support::chat::Chat;
use self::support::host::Ran;
use self::support::images::{Layer, docker_archive};
use self::support::origin::Origin;
use self::support::{Host, model};

const ROUNDS: usize = 7;
/// How long the host gets to finish with one step, whose work would else be charged to the next.
const SETTLE_TIME: Duration = Duration::from_secs(1);
/// Each step that is compared with the peer, and how many times as fast we aim to be at it.
const STEPS: [(&str, f64); 5] = [
    ("Create", 5.0),
    ("Snapshot with RAM", 5.0),
    ("Restore it", 5.0),
    ("Fork", 5.0),
    ("Exec", 3.0),
];
/// The most that a new chat's answer may take, as a multiple of a woken chat's.
const NEW_CHAT_TARGET: f64 = 1.5;
/// The host that the mock of the model's API stands in for.
const MODEL_HOST: &str = "api.anthropic.com";

/// The commands of one product, each as the words that follow its program's name.
struct Product<'a> {
    /// Runs one of these commands, and returns its output.
    run: &'a dyn Fn(&str) -> String,
    /// Makes the sandbox `box`.
    create: &'a str,
    /// Takes the snapshot `ready` of `box`.
    snapshot: &'a str,
    /// Makes the sandbox `restored` from the snapshot `ready`.
    restore: &'a str,
    /// Forks `box`. The child is called `child`, unless the command prints its id.
    fork: &'a str,
    /// Deletes the sandboxes whose names are added to it.
    remove: &'a str,
    /// Deletes the snapshot `ready`.
    remove_snapshot: &'a str,
}

impl Product<'_> {
    /// Takes each of the [`STEPS`] once, and returns their times.
    fn round(&self) -> [Duration; 5] {
        let run = self.run;
        let run_true = |sandbox: &str| run(&format!("exec {sandbox} -- /bin/true"));

        // The other product's round can overflow an emulated host's cache of translated code.
        // This refills it, so that the first step does not pay for that.
        run(self.create);
        run_true("box");
        run(&format!("{} box", self.remove));

        let create = time(|| {
            run(self.create);
            run_true("box");
        });
        let snapshot = time(|| run(self.snapshot));
        let restore = time(|| {
            run(self.restore);
            run_true("restored");
        });
        let mut child = String::new();
        let fork = time(|| {
            child = run(self.fork);
            if child.is_empty() {
                child = "child".into();
            }
            run_true(&child);
        });
        let exec = time(|| run_true("box"));

        run(&format!("{} {child} restored box", self.remove));
        run(self.remove_snapshot);
        [create, snapshot, restore, fork, exec]
    }
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    std::thread::sleep(SETTLE_TIME);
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

/// Copies microsandbox to a temporary folder. The user that the products run as may have no way
/// into the checkout, and microsandbox's sockets need a short path.
fn install_peer() -> TempDir {
    let installed = std::env::var_os("DORMOUSE_BENCH_PEER");
    let installed = PathBuf::from(installed.expect("`make bench-kvm` installs microsandbox"));
    let home = tempfile::tempdir().unwrap();
    let status = Command::new("cp")
        .arg("-a")
        .arg(installed.join("."))
        .arg(home.path())
        .status()
        .unwrap();
    assert!(status.success());
    support::host::chown_to_product_user(home.path());
    home
}

fn run_peer(host: &Host, home: &Path, words: &str) -> String {
    let child = host
        .program(home.join("bin/msb"))
        .args(words.split(' '))
        .env("MSB_HOME", home)
        .env("HOME", home)
        .env("TMPDIR", home)
        .spawn()
        .unwrap();
    Ran::of(child).ok()
}

fn beside_the_peer() {
    let host = Host::start("[sandbox]\nidle = '1d'");
    let peer_home = install_peer();
    let run_ours = |words: &str| host.run(&words.split(' ').collect::<Vec<_>>()).ok();
    let run_theirs = |words: &str| run_peer(&host, peer_home.path(), words);

    let image = docker_archive(&json!({}), &[Layer::of_busybox().tar()]);
    host.write("image.tar", image);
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
    ours.round();
    theirs.round();
    let mut our_rounds = Vec::new();
    let mut their_rounds = Vec::new();
    for _ in 0..ROUNDS {
        our_rounds.push(ours.round());
        their_rounds.push(theirs.round());
    }

    let peer_version = run_theirs("--version");
    println!("| What | Ours | {peer_version} | We are faster by | Target |");
    println!("|---|--:|--:|--:|---|");
    for (step, (name, target)) in STEPS.into_iter().enumerate() {
        let ours = median_ms(our_rounds.iter().map(|round| round[step]));
        let theirs = median_ms(their_rounds.iter().map(|round| round[step]));
        let ratio = theirs / ours;
        let verdict = verdict(ratio >= target);
        println!("| {name} | {ours:.0} ms | {theirs:.0} ms | {ratio:.1} | {target}: {verdict} |");
    }
}

fn beside_the_bare_vmm() {
    let host = Host::stopped("");
    let report = host.run(&["bench", "--only", "create,wake,woken"]).ok();
    println!("{report}");
}

/// Makes the agent `agent`, which runs Claude Code against the mock of its API.
fn add_claude_code_agent(host: &Host) {
    host.run(&["run", "--", "true"]).ok();
    host.run(&["harness", "install", "claude-code"]).ok();
    let set_key = ["secret", "set", "ANTHROPIC_API_KEY", "--host", MODEL_HOST];
    host.pipe(&set_key, b"sk-dummy-key").ok();
    let create = ["agent", "create", "agent", "--harness", "claude-code"];
    host.run(&create).ok();
}

/// Sends the agent a message with these further options, and checks its answer.
fn ask(host: &Host, options: &[&str]) {
    let mut arguments = vec!["chat", "agent", "-m", "CUE-again"];
    arguments.extend_from_slice(options);
    assert_eq!(host.run(&arguments).ok(), "Still here.");
}

fn new_chat_beside_a_woken_one() {
    let origin = Origin::start(model::answer);
    let host = Host::start(&origin.serving(&[MODEL_HOST]));
    add_claude_code_agent(&host);

    let mut new = Vec::new();
    let mut woken = Vec::new();
    for _ in 0..ROUNDS {
        host.wait_for_spare();
        new.push(time(|| ask(&host, &["--new"])));

        // The next spare is made now, and would slow the woken chat.
        host.wait_for_spare();
        let chat = Chat::latest(&host);
        host.run(&["sleep", &chat.sandbox]).ok();
        woken.push(time(|| ask(&host, &[])));
        host.run(&["chats", "rm", &chat.id]).ok();
    }

    let new = median_ms(new.into_iter());
    let woken = median_ms(woken.into_iter());
    let ratio = new / woken;
    let verdict = verdict(ratio <= NEW_CHAT_TARGET);
    println!("| What | A new chat | A woken chat | Ratio | Target |\n|---|--:|--:|--:|---|");
    println!(
        "| Claude Code's answer | {new:.0} ms | {woken:.0} ms | {ratio:.2} \
         | {NEW_CHAT_TARGET}: {verdict} |"
    );
}

/// Runs the parts that the program's arguments name, or all of them if there are no arguments.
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

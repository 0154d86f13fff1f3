//! Kills the server and machines at random, fills the disk, and backs up and restores, while clients work.
//!
//! `DORMOUSE_SOAK_SEED` and `DORMOUSE_SOAK_KILLS` change the run. The seed fixes what is done and in which order, but
//! not what the server is in the middle of at that moment.

mod checks;
mod clients;

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use self::clients::{Acknowledged, Clients};
use crate::support::chat::Chat;
use crate::support::host::all_pids;
use crate::support::{Host, eventually, in_containers};

const DISK_MIB: u64 = 6000;
const CHATS: usize = 3;
/// The disk is filled this many times in a run, and so many backups are restored.
const FILLS: u64 = 20;
const BACKUPS: u64 = 10;

struct Dice(blake3::OutputReader);

impl Dice {
    fn new(seed: u64, purpose: &str) -> Self {
        Self(
            blake3::Hasher::new()
                .update(&seed.to_le_bytes())
                .update(purpose.as_bytes())
                .finalize_xof(),
        )
    }

    /// From 0 to one less than `sides`.
    fn roll(&mut self, sides: usize) -> usize {
        let mut bytes = [0; size_of::<usize>()];
        self.0.fill(&mut bytes);
        usize::from_le_bytes(bytes) % sides
    }
}

#[derive(Debug, Default)]
struct Harm {
    server_kills: u64,
    machine_kills: u64,
    fills: u64,
    restores: u64,
}

/// Tells the clients to stop, even if the test is failing.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// The processes that serve the disks of this host's containers. Killing one is a power cut for its container.
fn disk_servers(host: &Host) -> Vec<u32> {
    let has_disk = |pid: &u32| {
        let input = fs::read_link(format!("/proc/{pid}/fd/0")).unwrap_or_default();
        let is_disk_server = fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.ends_with(b"disk-server\0"));
        is_disk_server && input.starts_with(&host.folder)
    };
    all_pids().filter(has_disk).collect()
}

fn kill_something(host: &Host, dice: &mut Dice, harm: &mut Harm) {
    let is_servers_turn = dice.roll(2) == 0;
    let choice = dice.roll(1000);
    let machines = [host.machines_in("sandboxes"), disk_servers(host)].concat();
    if is_servers_turn || machines.is_empty() {
        host.crash_server();
        host.up();
        harm.server_kills += 1;
        return;
    }
    let victim = Pid::from_raw(machines[choice % machines.len()].cast_signed()).unwrap();
    // It may have just ended by itself.
    if rustix::process::kill_process(victim, Signal::KILL).is_ok() {
        harm.machine_kills += 1;
    }
}

fn back_up_and_restore(host: &Host, acknowledged: &Acknowledged) {
    // A sandbox may still be waiting for the room that has just been freed.
    eventually("a backup", || {
        let ran = host.run(&["backup", "backup"]);
        assert!(
            ran.code == 0 || ran.stderr.contains("disk is full"),
            "{ran:?}"
        );
        (ran.code == 0).then_some(())
    });
    let other = Host::stopped("");
    other
        .run(&["restore", host.folder.join("backup").to_str().unwrap()])
        .ok();
    other.up();
    checks::nothing_is_lost_or_repeated(&other, acknowledged);
}

fn do_harm(host: &Host, clients: &Clients, seed: u64, kills: u64) -> Harm {
    let mut dice = Dice::new(seed, "harm");
    let mut harm = Harm::default();
    let longest_pause_ms = if in_containers() { 400 } else { 8000 };
    let pause = |dice: &mut Dice| {
        std::thread::sleep(Duration::from_millis(dice.roll(longest_pause_ms) as u64))
    };
    while harm.server_kills + harm.machine_kills < kills {
        let done = harm.server_kills + harm.machine_kills;
        pause(&mut dice);
        if done * FILLS / kills >= harm.fills && done > 0 {
            host.fill_disk();
            pause(&mut dice);
            kill_something(host, &mut dice, &mut harm);
            pause(&mut dice);
            host.free_disk();
            harm.fills += 1;
        } else if done * BACKUPS / kills >= harm.restores && done > 2 {
            back_up_and_restore(host, &clients.acknowledged());
            harm.restores += 1;
        } else {
            kill_something(host, &mut dice, &mut harm);
        }
    }
    harm
}

#[test]
#[ignore = "a soak: it takes many minutes"]
fn kills_a_full_disk_and_restores_lose_and_repeat_nothing() {
    let seed = setting("DORMOUSE_SOAK_SEED", 1);
    let kills = setting(
        "DORMOUSE_SOAK_KILLS",
        if in_containers() { 1000 } else { 100 },
    );
    let Some(host) = Host::stopped("").on_small_disk(DISK_MIB) else {
        return;
    };
    host.up();
    host.run(&[
        "agent",
        "create",
        "worker",
        "--harness",
        "shell",
        "--memory",
        "--ram",
        "256M",
    ])
    .ok();
    host.run(&["create", "box", "--ram", "256M"]).ok();
    let chats = [(); CHATS].map(|()| Chat::new(&host, "worker").id);

    let started = Instant::now();
    let clients = Clients::new(&host, &chats);
    let harm = std::thread::scope(|scope| {
        let clients = &clients;
        let _stop = StopOnDrop(&clients.is_over);
        for chat in &chats {
            scope.spawn(move || clients.send_messages(chat));
        }
        scope.spawn(|| clients.write_notes());
        scope.spawn(|| clients.write_files_and_cycle(Dice::new(seed, "life cycle")));
        do_harm(&host, clients, seed, kills)
    });

    let acknowledged = clients.acknowledged();
    let turns = checks::nothing_is_lost_or_repeated(&host, &acknowledged);
    // Only the end of its machine excuses a turn that has not run to its end.
    assert!(
        turns.errors.len() as u64 <= harm.machine_kills,
        "{harm:?}: {:#?}",
        turns.errors
    );
    checks::nothing_leaks(&host);
    assert!(turns.finished > 0 && acknowledged.notes > 0 && !acknowledged.files.is_empty());
    let report = format!(
        "soak with seed {seed}, in {} s: {harm:?}; {} turns finished, {} cut short; {} notes, {} files, {} life-cycle requests\n",
        started.elapsed().as_secs(),
        turns.finished,
        turns.errors.len(),
        acknowledged.notes,
        acknowledged.files.len(),
        acknowledged.life_cycle_requests,
    );
    // Written past the test runner's capture, to be seen.
    std::io::Write::write_all(&mut std::io::stderr(), report.as_bytes()).unwrap();
}

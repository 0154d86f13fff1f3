//! Kills the server and machines at random, fills the disk, and backs up and restores, while
//! clients work.
//!
//! `DORMOUSE_SOAK_SEED` and `DORMOUSE_SOAK_KILLS` change the run. The seed fixes what is done and
//! in which order, but not what the server is in the middle of at that moment.
//!
//! The soak is one plain test and not a scenario, since only its set-up finds out whether the host
//! can mount a small disk.

mod checks;
mod clients;
mod dice;
mod harm;

use std::fs;
use std::time::Instant;

use self::clients::Clients;
use self::dice::Dice;
use self::harm::do_harm;
use crate::support::chat::Chat;
use crate::support::host::all_pids;
use crate::support::{Host, args, in_containers, print_uncaptured};

const DISK_MIB: u64 = 6000;
const CHATS: usize = 3;

/// Tells the clients to stop, even if the test is failing.
struct StopOnDrop<'a>(&'a Clients<'a>);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

fn setting(name: &str, default: u64) -> u64 {
    match std::env::var(name) {
        Ok(text) => text.parse().unwrap(),
        Err(_) => default,
    }
}

/// The processes that serve the disks of this host's containers. Killing one is a power cut for
/// its container.
fn disk_servers(host: &Host) -> Vec<u32> {
    let serves_our_disk = |pid: &u32| {
        let command_line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let stdin = fs::read_link(format!("/proc/{pid}/fd/0")).unwrap_or_default();
        command_line.ends_with(b"disk-server\0") && stdin.starts_with(&host.folder)
    };
    all_pids().filter(serves_our_disk).collect()
}

#[test]
#[ignore = "a soak: it takes many minutes"]
fn acknowledged_work_is_kept_exactly_once_through_any_harm() {
    let seed = setting("DORMOUSE_SOAK_SEED", 1);
    let usual_kills = if in_containers() { 1000 } else { 100 };
    let kills = setting("DORMOUSE_SOAK_KILLS", usual_kills);
    let Some(host) = Host::stopped("").on_small_disk(DISK_MIB) else {
        return;
    };
    host.up();
    host.run(&args(
        "agent create worker --harness shell --memory --ram 256M",
    ))
    .ok();
    host.run(&["create", "box", "--ram", "256M"]).ok();
    let chats: Vec<String> = (0..CHATS).map(|_| Chat::new(&host, "worker").id).collect();

    let started = Instant::now();
    let clients = Clients::new(&host, &chats);
    let harm = std::thread::scope(|scope| {
        let clients = &clients;
        let _stop = StopOnDrop(clients);
        for chat in &chats {
            scope.spawn(move || clients.send_messages(chat));
        }
        scope.spawn(move || clients.write_notes());
        scope.spawn(move || clients.write_files_and_cycle(Dice::new(seed, "life cycle")));
        do_harm(&host, clients, seed, kills)
    });

    let acknowledged = clients.acknowledged();
    let turns = checks::nothing_is_lost_or_repeated(&host, &acknowledged);
    // Only the end of its machine excuses a turn that has not run to its end.
    let cut_short = turns.errors.len() as u64;
    assert!(
        cut_short <= harm.machine_kills,
        "{harm:?}: {:#?}",
        turns.errors
    );
    checks::nothing_leaks(&host);

    // The checks above prove nothing unless every kind of client has got work through.
    assert!(turns.finished > 0);
    assert!(acknowledged.notes > 0);
    assert!(!acknowledged.files.is_empty());
    print_uncaptured(&format!(
        "soak with seed {seed}, in {} s: {harm:?}; {} turns finished, {cut_short} cut short; \
         {} notes, {} files, {} life-cycle requests",
        started.elapsed().as_secs(),
        turns.finished,
        acknowledged.notes,
        acknowledged.files.len(),
        acknowledged.life_cycle_requests,
    ));
}

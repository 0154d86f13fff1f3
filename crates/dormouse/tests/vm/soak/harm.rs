//! What the soak does to a host while the clients work.

use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::clients::{Acknowledged, Clients};
use super::dice::Dice;
use super::{checks, disk_servers};
use crate::support::{Host, assert_has, in_containers, wait_until};

/// How often the disk is filled in a run.
const FILLS: u64 = 20;
/// How many backups are restored in a run.
const BACKUPS: u64 = 10;

/// How much harm of each kind has been done.
#[derive(Debug, Default)]
pub struct Harm {
    pub server_kills: u64,
    pub machine_kills: u64,
    pub fills: u64,
    pub restores: u64,
}

impl Harm {
    fn kills(&self) -> u64 {
        self.server_kills + self.machine_kills
    }
}

/// Kills so many processes, with the fills and the backups spread evenly among the kills.
pub fn do_harm(host: &Host, clients: &Clients, seed: u64, kills: u64) -> Harm {
    let mut dice = Dice::new(seed, "harm");
    let mut harm = Harm::default();
    while harm.kills() < kills {
        let done = harm.kills();
        let is_fill_due = done > 0 && done * FILLS / kills >= harm.fills;
        let is_backup_due = done > 2 && done * BACKUPS / kills >= harm.restores;

        pause(&mut dice);
        if is_fill_due {
            host.fill_disk();
            pause(&mut dice);
            kill_something(host, &mut dice, &mut harm);
            pause(&mut dice);
            host.free_disk();
            harm.fills += 1;
        } else if is_backup_due {
            back_up_and_restore(host, &clients.acknowledged());
            harm.restores += 1;
        } else {
            kill_something(host, &mut dice, &mut harm);
        }
    }
    harm
}

/// Lets the clients work for a random time.
fn pause(dice: &mut Dice) {
    let longest_ms = if in_containers() { 400 } else { 8000 };
    std::thread::sleep(Duration::from_millis(dice.roll(longest_ms) as u64));
}

/// Kills either the server, which is then started again, or a machine.
fn kill_something(host: &Host, dice: &mut Dice, harm: &mut Harm) {
    // Both rolls are always made, so that later ones do not depend on which machines are running.
    let picks_server = dice.roll(2) == 0;
    let choice = dice.roll(1000);
    let machines = [host.machine_pids_in("sandboxes"), disk_servers(host)].concat();
    if picks_server || machines.is_empty() {
        host.crash_server();
        host.up();
        harm.server_kills += 1;
        return;
    }

    let victim = machines[choice % machines.len()];
    let victim = Pid::from_raw(victim.cast_signed()).unwrap();
    // The machine may have just ended by itself.
    if rustix::process::kill_process(victim, Signal::KILL).is_ok() {
        harm.machine_kills += 1;
    }
}

/// Makes a backup, restores it on another host, and checks that one for all acknowledged work.
fn back_up_and_restore(host: &Host, acknowledged: &Acknowledged) {
    wait_until("a backup", || {
        let ran = host.run(&["backup", "backup"]);
        if ran.code != 0 {
            // A sandbox may still be waiting for the room that has just been freed.
            assert_has(&ran.stderr, "disk is full");
        }
        ran.code == 0
    });

    let backup = host.folder.join("backup");
    let other = Host::stopped("");
    other.run(&["restore", backup.to_str().unwrap()]).ok();
    other.up();
    checks::nothing_is_lost_or_repeated(&other, acknowledged);
}

//! The server is killed, or fails, in the middle of things; and requests come in any order.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::host::Ran;
use crate::support::{
    Host, RUNTIME, args, eventually, items, names_in, numbered_lines, only_in_vms, runs_in_vms,
    scenario, string, wait_for_output, wait_until,
};

/// A point at which a fault can be injected, and a command that reaches it.
#[derive(Debug, Clone, Copy)]
struct Step {
    name: &'static str,
    command: &'static str,
}

const fn step(name: &'static str, command: &'static str) -> Step {
    Step { name, command }
}

const SLEEP: &str = "sleep box";
const WAKE: &str = "wake box";
const FORK: &str = "fork box";
const SNAPSHOT: &str = "snapshot create box";
const DELETE: &str = "rm doomed";

const STEPS: [Step; 17] = [
    step("sleep.frozen", SLEEP),
    step("sleep.saved", SLEEP),
    step("sleep.published", SLEEP),
    step("sleep.killed", SLEEP),
    step("wake.loaded", WAKE),
    step("wake.retired", WAKE),
    step("wake.greeted", WAKE),
    step("copy.frozen", FORK),
    step("copy.saved", FORK),
    step("fork.copied", FORK),
    step("create.filled", FORK),
    step("wake.loaded", FORK),
    step("wake.retired", FORK),
    step("snapshot.stored", SNAPSHOT),
    step("delete.stored", DELETE),
    step("delete.killed", DELETE),
    step("delete.removed", DELETE),
];

/// Runs the step's command with the fault, `crash` or `fail`, waiting at that step.
fn provoke(host: &Host, step: Step, fault: &str) -> Ran {
    let preparation = match step.command {
        WAKE => SLEEP,
        DELETE => "create doomed",
        _ => WAKE,
    };
    host.cli(preparation).ok();

    let file = host.write(format!("faults/{}", step.name), fault);
    let ran = host.cli(step.command);
    assert!(!file.exists(), "{step:?} was never reached: {ran:?}");
    ran
}

/// Whether the home holds only the sandbox `box`, with this id and with no saved RAM.
fn has_only_box(host: &Host, id: &str) -> bool {
    let is_empty = |name: &str| match fs::read_dir(host.home.join(name)) {
        Ok(mut entries) => entries.next().is_none(),
        Err(_) => true,
    };
    let is_saved_ram = |name: &String| name.starts_with("ram");

    items(&host.json(&["ls"])).len() == 1
        && names_in(&host.home.join("sandboxes")) == [id]
        && is_empty("scratch")
        && is_empty("snapshots")
        && !names_in(&host.folder_of("box")).iter().any(is_saved_ram)
}

/// Waits until `box`, which is awake, is all that there is.
#[track_caller]
fn assert_alone(host: &Host, what: &str) {
    let id = string(&host.sandbox("box")["id"]);
    wait_until(&format!("the leftovers of {what} to go"), || {
        has_only_box(host, &id)
    });
    assert_eq!(host.machine_pids_in(""), [host.vmm_pid("box")], "{what}");
    assert_eq!(host.json(&["snapshot", "ls"]), json!([]), "{what}");
}

/// A server that crashes on demand.
struct Crashing {
    host: Host,
    /// The process id of a job in `box`, which is empty until that sandbox has been made.
    job: String,
    /// How many lines have been written to a file in `box`, each just before a crash.
    lines: usize,
}

impl Crashing {
    fn start() -> Self {
        Self {
            host: Host::stopped_for_faults("").started(),
            job: String::new(),
            lines: 0,
        }
    }

    /// Crashes at each step of `command`, and checks that nothing is lost or left behind.
    fn survive_each_step_of(&mut self, command: &str) {
        let host = &self.host;
        for step in STEPS.into_iter().filter(|step| step.command == command) {
            host.sh(&format!("echo {} >>unsynced", self.lines));
            self.lines += 1;

            assert_ne!(provoke(host, step, "crash").code, 0, "{step:?}");
            host.recover();

            let kept = host.sh("pgrep -x sleep; wc -l <unsynced; sync");
            assert_eq!(kept, format!("{}\n{}", self.job, self.lines), "{step:?}");
            assert_alone(host, &format!("{step:?}"));
        }
    }
}

scenario!(a_crash if runs_in_vms: Crashing::start =>
    in_the_first_create_is_undone,
    in_a_sleep_loses_nothing,
    in_a_wake_loses_nothing,
    in_a_fork_loses_nothing,
    in_a_snapshot_loses_nothing,
    in_a_delete_is_finished,
    in_going_cold_is_finished,
    in_a_create_from_the_pool_is_undone,
);

fn in_the_first_create_is_undone(server: &mut Crashing) {
    let host = &server.host;
    host.write("faults/shape.booted", "crash");
    assert_ne!(host.cli("create box").code, 0);
    host.recover();
    wait_until("the half-made sandbox to go", || {
        host.json(&["ls"]) == json!([])
    });

    host.cli("create box").ok();
    server.job = host.cli("exec -d box -- sleep 6000").ok();
}

fn in_a_sleep_loses_nothing(server: &mut Crashing) {
    server.survive_each_step_of(SLEEP);
}

fn in_a_wake_loses_nothing(server: &mut Crashing) {
    server.survive_each_step_of(WAKE);
}

fn in_a_fork_loses_nothing(server: &mut Crashing) {
    server.survive_each_step_of(FORK);
}

fn in_a_snapshot_loses_nothing(server: &mut Crashing) {
    server.survive_each_step_of(SNAPSHOT);
}

fn in_a_delete_is_finished(server: &mut Crashing) {
    server.survive_each_step_of(DELETE);
}

fn in_going_cold_is_finished(server: &Crashing) {
    let host = &server.host;
    host.sh("echo last >unsynced");
    let folder = host.folder_of("box");
    provoke(host, step("halt.stored", "sleep --cold box"), "crash");
    // The disk's reserve pauses a machine like this when its flush would eat into the reserve.
    RUNTIME.block_on(async {
        let machine = dormouse_vmm::adopt(&folder).await.unwrap().unwrap();
        machine.pause().await.unwrap();
    });

    // The pool is for the next behaviour, which saves it a restart.
    host.configure("[sandbox]\npool = 1");
    host.recover();
    host.wait_for_state("box", "cold");
    assert_eq!(host.sh("cat unsynced"), "last");
}

fn in_a_create_from_the_pool_is_undone(server: &Crashing) {
    let host = &server.host;
    wait_until("the pool to fill", || host.metric("dormouse_pooled") == 1.0);
    provoke(host, step("pool.taken", "create"), "crash");
    host.configure("");
    host.recover();
    assert_alone(host, "a create from the pool");
}

#[test]
fn five_busy_sandboxes_keep_their_processes_through_a_crash() {
    let host = Host::start("");
    // They wait on a pipe, since five guests that poll would starve the new server on a slow host.
    let script = "
        mkfifo go
        for n in $(seq 30); do
            echo $n | tee -a file
            sync
            if [ $n = 10 ]; then read <go; fi
        done";
    let first_line = "1\n";
    let names = ["a", "b", "c", "d", "e"];
    let mut commands = Vec::new();
    for name in names {
        host.run(&["create", name]).ok();
        let mut command = host.spawn(&["exec", name, "--", "bash", "-c", script]);
        wait_for_output(&mut command, first_line.len());
        commands.push(command);
    }

    let before = host.json(&["ls"]);
    host.crash_and_restart();
    assert_eq!(host.json(&["ls"]), before);

    for name in names {
        host.sh_in(name, "echo >go");
    }
    for command in commands {
        let rest = Ran::of(command).ok();
        assert_eq!(format!("{first_line}{rest}\n"), numbered_lines(30));
    }
}

/// A server that has been through many life cycles, with a failure in each.
struct AfterFailures {
    host: Host,
    server: u32,
    descriptors_before: usize,
    /// The process id of a job that was started in `box` beforehand.
    job: String,
}

impl AfterFailures {
    fn at_every_step() -> Self {
        Self::in_rounds(15)
    }

    fn by_the_hundred() -> Self {
        Self::in_rounds(200)
    }

    fn in_rounds(rounds: usize) -> Self {
        let host = Host::stopped_for_faults("").started();
        host.cli("create box").ok();
        let server = host.server_pid();
        // The clients' connections need a moment to close.
        std::thread::sleep(Duration::from_secs(1));
        let descriptors_before = count_descriptors(server);
        let job = host.cli("exec -d box -- sleep 6000").ok();

        // A machine that fails as it wakes takes its processes with it, and a cold boot is slow.
        let keeps_processes = |step: &Step| step.command != WAKE || step.name == "wake.loaded";
        let steps = STEPS.into_iter().filter(keeps_processes);
        for step in steps.cycle().take(rounds) {
            fail_at(&host, step);
            let child = host.cli(FORK).ok();
            for command in ["sleep", "wake", "rm"] {
                host.run(&[command, &child]).ok();
            }
        }
        Self {
            host,
            server,
            descriptors_before,
            job,
        }
    }
}

fn fail_at(host: &Host, step: Step) {
    let ran = provoke(host, step, "fail");
    if step.name == "sleep.killed" {
        ran.ok();
    } else {
        ran.fails("a fault was injected");
    }
    if step.command == DELETE {
        host.cli(DELETE).ok();
    }
}

/// Leaves out the database's, since it opens its connections as they are needed.
fn count_descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .flat_map(|descriptor| fs::read_link(descriptor?.path()))
        .filter(|target| !target.to_string_lossy().contains("dormouse.db"))
        .count()
}

scenario!(failures_at_every_step if runs_in_vms: AfterFailures::at_every_step =>
    cost_no_process,
    cost_no_file_even_late_in_a_wake,
    leak_no_machine_or_file,
    leak_no_descriptor,
);

scenario!(
    #[ignore = "it takes minutes"]
    hundreds_of_life_cycles_with_failures if runs_in_vms: AfterFailures::by_the_hundred =>
    cost_no_process,
    cost_no_file_even_late_in_a_wake,
    leak_no_machine_or_file,
    leak_no_descriptor,
);

fn cost_no_process(after: &AfterFailures) {
    assert_eq!(after.host.sh("pgrep -x sleep"), after.job);
}

fn cost_no_file_even_late_in_a_wake(after: &AfterFailures) {
    after.host.sh("echo kept >file");
    fail_at(&after.host, step("wake.greeted", WAKE));
    assert_eq!(after.host.sh("cat file"), "kept");
}

fn leak_no_machine_or_file(after: &AfterFailures) {
    assert_alone(&after.host, "failures");
}

fn leak_no_descriptor(after: &AfterFailures) {
    wait_until("the server's descriptors to be closed", || {
        count_descriptors(after.server) <= after.descriptors_before
    });
}

const FORCED_SLEEP: &str = "sleep --force box";
const EXEC: &str = "exec box -- true";
const DELETE_BOX: &str = "rm box";

/// Sends all the requests at once. Only a delete or a forced sleep may get in another's way.
fn race(host: &Host, requests: &[&str]) {
    let clients: Vec<_> = requests
        .iter()
        .map(|request| host.spawn(&args(request)))
        .collect();
    for (&request, client) in requests.iter().zip(clients) {
        let ran = Ran::of(client);
        let may_fail = match request {
            DELETE_BOX => false,
            EXEC if requests.contains(&FORCED_SLEEP) => true,
            _ => requests.contains(&DELETE_BOX),
        };
        if !may_fail {
            assert_eq!(ran.code, 0, "{request} among {requests:?}: {ran:?}");
        }
    }
}

/// Lists the sandboxes once none is starting. A client that has gone may have left a last request
/// on its way.
fn settled_sandboxes(host: &Host) -> Vec<Value> {
    eventually("every wake to end", || {
        let sandboxes = items(&host.json(&["ls"])).to_vec();
        if sandboxes.iter().any(|row| row["state"] == "starting") {
            return None;
        }
        Some(sandboxes)
    })
}

/// Checks the list of sandboxes against what runs after `requests`, and deletes the forks.
fn assert_list_is_true(host: &Host, requests: &[&str]) {
    let sandboxes = settled_sandboxes(host);
    let listed: BTreeSet<u64> = sandboxes
        .iter()
        .filter_map(|row| row["vmm_pid"].as_u64())
        .collect();
    let running: BTreeSet<u64> = host
        .machine_pids_in("")
        .into_iter()
        .map(u64::from)
        .collect();
    assert_eq!(listed, running, "{requests:?}");
    let was_deleted = requests.contains(&DELETE_BOX);
    assert_eq!(host.sandbox("box").is_null(), was_deleted);

    for row in sandboxes {
        if row["vmm_pid"].is_null() {
            assert_eq!(row["state"], "asleep");
        } else {
            assert_eq!(row["state"], "awake");
        }
        let id = string(&row["id"]);
        assert_eq!(host.sh_in(&id, "cat /dev/shm/file"), "kept");
        if row["name"].is_null() {
            host.run(&["rm", &id]).ok();
        }
    }
}

#[test]
fn racing_requests_leave_a_state_that_is_true() {
    only_in_vms!("saved RAM");
    const REQUESTS: [&str; 5] = [SLEEP, FORCED_SLEEP, WAKE, FORK, EXEC];
    const LAST_ROUND: usize = 3;
    let host = Host::start("");
    let mut random = blake3::Hasher::new().finalize_xof();
    let mut random_index = || {
        let mut byte = [0u8];
        random.fill(&mut byte);
        usize::from(byte[0]) % REQUESTS.len()
    };

    for _ in 0..3 {
        host.cli("create box").ok();
        host.sh("echo kept >/dev/shm/file");
        for round in 0..=LAST_ROUND {
            let mut requests: Vec<_> = (0..5).map(|_| REQUESTS[random_index()]).collect();
            if round == LAST_ROUND {
                requests.insert(random_index(), DELETE_BOX);
            }
            race(&host, &requests);
            assert_list_is_true(&host, &requests);
        }
    }
}

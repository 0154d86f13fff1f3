//! The server is killed, or fails, in the middle of things; and requests come in any order.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::host::Ran;
use crate::support::{Host, RUNTIME, eventually, only_in_vms};

/// Each step at which a fault can be injected, and the command that reaches it.
const STEPS: [(&str, &[&str]); 17] = [
    ("sleep.frozen", &["sleep", "box"]),
    ("sleep.saved", &["sleep", "box"]),
    ("sleep.published", &["sleep", "box"]),
    ("sleep.killed", &["sleep", "box"]),
    ("wake.loaded", &["wake", "box"]),
    ("wake.retired", &["wake", "box"]),
    ("wake.greeted", &["wake", "box"]),
    ("copy.frozen", &["fork", "box"]),
    ("copy.saved", &["fork", "box"]),
    ("fork.copied", &["fork", "box"]),
    ("create.filled", &["fork", "box"]),
    ("wake.loaded", &["fork", "box"]),
    ("wake.retired", &["fork", "box"]),
    ("snapshot.stored", &["snapshot", "create", "box"]),
    ("delete.stored", &["rm", "doomed"]),
    ("delete.killed", &["rm", "doomed"]),
    ("delete.removed", &["rm", "doomed"]),
];

/// Runs the command with the fault waiting at its step.
fn provoke(host: &Host, (step, command): (&str, &[&str]), fault: &str) -> Ran {
    match command[0] {
        "wake" => drop(host.run(&["sleep", "box"]).ok()),
        "rm" => drop(host.run(&["create", "doomed"]).ok()),
        _ => drop(host.run(&["wake", "box"]).ok()),
    }
    let file = host.write(format!("faults/{step}"), fault);
    let ran = host.run(command);
    assert!(!file.exists(), "{command:?} never reached {step}: {ran:?}");
    ran
}

fn files_under(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    entries
        .flat_map(|path| files_under(&path).into_iter().chain([path]))
        .collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

/// Waits until `box`, which is awake, is all that there is.
#[track_caller]
fn assert_alone(host: &Host, what: &str) {
    let id = host.sandbox("box")["id"].as_str().unwrap().to_owned();
    eventually(&format!("the leftovers of {what} to go"), || {
        let alone = host.json(&["ls"]).as_array().unwrap().len() == 1
            && names_in(&host.home.join("sandboxes")) == [id.clone()]
            && ["scratch", "snapshots"]
                .iter()
                .all(|name| files_under(&host.home.join(name)).is_empty())
            && !names_in(&host.folder_of("box"))
                .iter()
                .any(|name| name.starts_with("ram"));
        alone.then_some(())
    });
    assert_eq!(
        (host.machines_in(""), host.json(&["snapshot", "ls"])),
        (vec![host.vmm_pid("box")], json!([])),
        "{what}"
    );
}

#[test]
fn a_crash_at_any_step_is_finished_or_undone_with_nothing_lost_or_left() {
    only_in_vms!("saved RAM");
    let host = Host::stopped_for_faults("").started();
    host.write("faults/shape.booted", "crash");
    assert_ne!(host.run(&["create", "box"]).code, 0);
    host.recover();
    eventually("the half-made sandbox to go", || {
        (host.json(&["ls"]) == json!([])).then_some(())
    });
    host.run(&["create", "box"]).ok();
    let job = host.run(&["exec", "-d", "box", "--", "sleep", "6000"]).ok();

    for (count, step) in STEPS.into_iter().enumerate() {
        host.sh(&format!("echo {count} >>unsynced"));
        assert_ne!(provoke(&host, step, "crash").code, 0, "{step:?}");
        host.recover();
        assert_eq!(
            host.sh("pgrep -x sleep; wc -l <unsynced; sync"),
            format!("{job}\n{}", count + 1),
            "{step:?}"
        );
        assert_alone(&host, &format!("{step:?}"));
    }

    host.sh("echo last >unsynced");
    let folder = host.folder_of("box");
    provoke(&host, ("halt.stored", &["sleep", "--cold", "box"]), "crash");
    // As the reserve of disk does, when the flush would eat into it.
    RUNTIME.block_on(async {
        dormouse_vmm::adopt(&folder)
            .await
            .unwrap()
            .unwrap()
            .pause()
            .await
            .unwrap()
    });
    host.configure("[sandbox]\npool = 1");
    host.recover();
    host.wait_for_state("box", "cold");
    assert_eq!(host.sh("cat unsynced"), "last");

    eventually("the pool to fill", || {
        (host.metric("dormouse_pooled") == 1.0).then_some(())
    });
    provoke(&host, ("pool.taken", &["create"]), "crash");
    host.configure("");
    host.recover();
    assert_alone(&host, "a create from the pool");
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
    let names = ["a", "b", "c", "d", "e"];
    let commands = names.map(|name| {
        host.run(&["create", name]).ok();
        let mut command = host.spawn(&["exec", name, "--", "bash", "-c", script]);
        std::io::Read::read_exact(command.stdout.as_mut().unwrap(), &mut [0; 2]).unwrap();
        command
    });
    let before = host.json(&["ls"]);
    host.crash_server();
    host.up();
    assert_eq!(host.json(&["ls"]), before);
    for name in names {
        host.sh_in(name, "echo >go");
    }
    for command in commands {
        assert_eq!(
            Ran::of(command).ok(),
            (2..=30)
                .map(|number| number.to_string())
                .collect::<Vec<_>>()
                .join("\n")
        );
    }
}

fn life_cycles_with_failures(rounds: usize) {
    only_in_vms!("saved RAM");
    let host = Host::stopped_for_faults("").started();
    host.run(&["create", "box"]).ok();
    let server = host.server_pid();
    // The database opens its connections as they are needed, and clients' come and go.
    let descriptors = || {
        let targets = fs::read_dir(format!("/proc/{server}/fd"))
            .unwrap()
            .flat_map(|fd| fs::read_link(fd?.path()));
        targets
            .filter(|target| !target.to_string_lossy().contains("dormouse.db"))
            .count()
    };
    std::thread::sleep(std::time::Duration::from_secs(1));
    let before = descriptors();

    // A machine that fails as it wakes takes its processes with it, and a cold boot is slow.
    let gentle = STEPS
        .into_iter()
        .filter(|(step, command)| !(command[0] == "wake" && *step != "wake.loaded"));
    let job = host.run(&["exec", "-d", "box", "--", "sleep", "6000"]).ok();
    for step in gentle.cycle().take(rounds) {
        let ran = provoke(&host, step, "fail");
        match step {
            ("sleep.killed", _) => drop(ran.ok()),
            _ => ran.fails("a fault was injected"),
        }
        if step.1[0] == "rm" {
            host.run(step.1).ok();
        }
        let child = host.run(&["fork", "box"]).ok();
        for command in ["sleep", "wake", "rm"] {
            host.run(&[command, &child]).ok();
        }
    }
    assert_eq!(host.sh("pgrep -x sleep; echo kept >file"), job);
    provoke(&host, ("wake.greeted", &["wake", "box"]), "fail").fails("a fault was injected");
    assert_eq!(host.sh("cat file"), "kept");
    assert_alone(&host, "failures");
    eventually("the server's descriptors to be closed", || {
        (descriptors() <= before).then_some(())
    });
}

#[test]
fn a_failure_at_any_step_leaks_no_process_descriptor_or_file() {
    life_cycles_with_failures(15);
}

#[test]
#[ignore = "it takes minutes"]
fn hundreds_of_life_cycles_with_failures_leak_nothing() {
    life_cycles_with_failures(200);
}

#[test]
fn requests_at_random_and_at_once_leave_a_state_that_is_true() {
    only_in_vms!("saved RAM");
    let host = Host::start("");
    let mut dice = blake3::Hasher::new().finalize_xof();
    let mut roll = |sides: u8| {
        let mut byte = [0];
        dice.fill(&mut byte);
        usize::from(byte[0] % sides)
    };
    let requests: [&[&str]; 6] = [
        &["sleep", "box"],
        &["sleep", "--force", "box"],
        &["wake", "box"],
        &["fork", "box"],
        &["exec", "box", "--", "true"],
        &["rm", "box"],
    ];
    for _ in 0..3 {
        host.run(&["create", "box"]).ok();
        host.sh("echo kept >/dev/shm/file");
        for round in 0..4 {
            let mut chosen: Vec<_> = (0..5).map(|_| requests[roll(5)]).collect();
            if round == 3 {
                chosen.insert(roll(5), requests[5]);
            }
            let started: Vec<_> = chosen.iter().map(|request| host.spawn(request)).collect();
            for (request, ran) in chosen.iter().zip(started.into_iter().map(Ran::of)) {
                // Only a delete or a forced sleep may get in another's way.
                let excused = request[0] != "rm"
                    && (round == 3 || (request[0] == "exec" && chosen.contains(&requests[1])));
                assert!(
                    ran.code == 0 || excused,
                    "{request:?} among {chosen:?}: {ran:?}"
                );
            }
            // A client that has gone may have left a last request on its way.
            let settled = |all: &Value| {
                all.as_array()
                    .unwrap()
                    .iter()
                    .all(|row| row["state"] != "starting")
            };
            let all = eventually("every wake to end", || {
                Some(host.json(&["ls"])).filter(settled)
            });
            let pids = all
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|row| row["vmm_pid"].as_u64()?.try_into().ok());
            assert_eq!(
                BTreeSet::from_iter(pids),
                BTreeSet::from_iter(host.machines_in("")),
                "{chosen:?}"
            );
            assert_eq!(host.sandbox("box") == Value::Null, round == 3);
            for row in all.as_array().unwrap() {
                let id = row["id"].as_str().unwrap();
                assert_eq!(
                    row["state"],
                    if row["vmm_pid"].is_null() {
                        "asleep"
                    } else {
                        "awake"
                    }
                );
                assert_eq!(host.sh_in(id, "cat /dev/shm/file"), "kept");
                if row["name"].is_null() {
                    host.run(&["rm", id]).ok();
                }
            }
        }
    }
}

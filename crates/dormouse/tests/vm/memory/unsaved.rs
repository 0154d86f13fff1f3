//! Work in `/memory` that cannot be saved outlives its sandbox.

use serde_json::{Value, json};

use super::{column, is_anywhere, memory, note};
use crate::support::{Host, assert_has, eventually, kill};

const SMALL: &str = "[memory]\nmax_size = '2MiB'";
const TOO_MUCH: &str =
    "cd /memory; head -c 3M /dev/urandom >large; echo 'A plan with Quuxley' >plan.md";

fn unsaved(host: &Host) -> Vec<Value> {
    host.json(&["memory", "unsaved", "ls"])
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn what_a_throwaway_cannot_save_is_kept_forgotten_in_and_restored() {
    let host = Host::start(SMALL);
    let ran = host.run(&["run", "--memory", "--", "sh", "-c", TOO_MUCH]);
    assert_has(&ran.stderr, "could not be saved");
    let [work] = &unsaved(&host)[..] else {
        panic!("one piece of work")
    };
    let id = work["id"].as_str().unwrap();
    assert_eq!(column(&work["files"], "path"), ["large", "plan.md"]);
    assert_has(&memory(&host, &["status"]).stderr, id);

    memory(&host, &["forget", "--text", "Quuxley", "--yes"]).ok();
    assert_eq!(
        memory(&host, &["unsaved", "show", id, "plan.md"]).ok(),
        "A plan with [forgotten]"
    );
    assert!(!is_anywhere(&host.home.join("memory"), "Quuxley"));

    memory(&host, &["unsaved", "restore", id]).fails("limit of 2 MiB");
    memory(&host, &["unsaved", "restore", id, "plan.md"]).ok();
    assert_eq!(note(&host, "plan"), "A plan with [forgotten]\n");
    memory(&host, &["unsaved", "rm", id]).ok();
    assert!(unsaved(&host).is_empty());
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn what_cannot_be_saved_at_a_timeout_is_kept() {
    let host = Host::start(SMALL);
    let new =
        json!({"templateID": "base", "timeout": 600, "metadata": {"dormouse.memory": "true"}});
    let made = host.api("POST", "/sandboxes", new).1;
    let sandbox = made["sandboxID"].as_str().unwrap();
    host.sh_in(sandbox, TOO_MUCH);

    host.api(
        "POST",
        &format!("/sandboxes/{sandbox}/timeout"),
        json!({"timeout": 1}),
    );

    let work = eventually("the work to be kept", || unsaved(&host).pop());
    assert_eq!(column(&work["files"], "path"), ["large", "plan.md"]);
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn the_work_of_a_throwaway_that_died_with_its_server_is_recovered_from_its_disk() {
    let host = Host::start("");
    let new = json!({"templateID": "base", "dormouse": {"name": "box", "memory": true, "throwaway": true}});
    assert_eq!(host.api("POST", "/sandboxes", new).0, 201);
    host.sh("echo late >/memory/late.md; sync");
    let machine = host.vmm_pid("box");
    host.crash_server();
    kill(machine);

    host.up();

    eventually("the note to be saved", || {
        (memory(&host, &["show", "late"]).code == 0).then_some(())
    });
    eventually("the disk to go", || unsaved(&host).is_empty().then_some(()));
}

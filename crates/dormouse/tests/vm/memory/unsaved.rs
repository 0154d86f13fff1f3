//! Work in `/memory` that cannot be saved outlives its sandbox.

use serde_json::{Value, json};

use super::{is_anywhere, memory, note};
use crate::support::{Host, assert_has, column, eventually, kill, scenario, wait_until};

const SMALL_MEMORY: &str = "[memory]\nmax_size = '2MiB'";
const WRITE_TOO_MUCH: &str =
    "cd /memory; head -c 3M /dev/urandom >large; echo 'A plan with Quuxley' >plan.md";

/// The pieces of unsaved work that the server keeps.
fn unsaved(host: &Host) -> Vec<Value> {
    let listed = host.json(&["memory", "unsaved", "ls"]);
    listed.as_array().unwrap().clone()
}

/// The one piece of unsaved work.
#[track_caller]
fn only_work(host: &Host) -> Value {
    let mut all = unsaved(host);
    assert_eq!(all.len(), 1, "{all:?}");
    all.remove(0)
}

scenario!(
    what_a_throwaway_cannot_save: start_with_small_memory =>
    is_kept_when_it_ends,
    is_named_by_the_memorys_status,
    is_searched_when_a_text_is_forgotten,
    is_restored_only_as_far_as_it_fits,
    can_be_discarded,
);

struct Throwaway {
    host: Host,
    /// The id of its unsaved work, once it has ended.
    work_id: String,
}

fn start_with_small_memory() -> Throwaway {
    Throwaway {
        host: Host::start(SMALL_MEMORY),
        work_id: String::new(),
    }
}

fn is_kept_when_it_ends(throwaway: &mut Throwaway) {
    let host = &throwaway.host;
    let ran = host.run(&["run", "--memory", "--", "sh", "-c", WRITE_TOO_MUCH]);

    assert_has(&ran.stderr, "could not be saved");
    let work = only_work(host);
    assert_eq!(column(&work["files"], "path"), ["large", "plan.md"]);
    throwaway.work_id = work["id"].as_str().unwrap().to_owned();
}

fn is_named_by_the_memorys_status(Throwaway { host, work_id }: &Throwaway) {
    assert_has(&memory(host, &["status"]).stderr, work_id);
}

fn is_searched_when_a_text_is_forgotten(Throwaway { host, work_id }: &Throwaway) {
    memory(host, &["forget", "--text", "Quuxley", "--yes"]).ok();

    let plan = memory(host, &["unsaved", "show", work_id, "plan.md"]).ok();
    assert_eq!(plan, "A plan with [forgotten]");
    assert!(!is_anywhere(&host.home.join("memory"), "Quuxley"));
}

fn is_restored_only_as_far_as_it_fits(Throwaway { host, work_id }: &Throwaway) {
    memory(host, &["unsaved", "restore", work_id]).fails("limit of 2 MiB");

    memory(host, &["unsaved", "restore", work_id, "plan.md"]).ok();
    assert_eq!(note(host, "plan"), "A plan with [forgotten]\n");
}

fn can_be_discarded(Throwaway { host, work_id }: &Throwaway) {
    memory(host, &["unsaved", "rm", work_id]).ok();
    assert!(unsaved(host).is_empty());
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn what_cannot_be_saved_at_a_timeout_is_kept() {
    let host = Host::start(SMALL_MEMORY);
    let request =
        json!({"templateID": "base", "timeout": 600, "metadata": {"dormouse.memory": "true"}});
    let (_, created) = host.api("POST", "/sandboxes", request);
    let sandbox = created["sandboxID"].as_str().unwrap();
    host.sh_in(sandbox, WRITE_TOO_MUCH);

    let path = format!("/sandboxes/{sandbox}/timeout");
    host.api("POST", &path, json!({"timeout": 1}));

    let work = eventually("the work to be kept", || unsaved(&host).pop());
    assert_eq!(column(&work["files"], "path"), ["large", "plan.md"]);
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn the_work_of_a_throwaway_that_died_with_its_server_is_recovered_from_its_disk() {
    let host = Host::start("");
    let request = json!({
        "templateID": "base",
        "dormouse": {"name": "box", "memory": true, "throwaway": true},
    });
    assert_eq!(host.api("POST", "/sandboxes", request).0, 201);
    host.sh("echo late >/memory/late.md; sync");
    let machine = host.vmm_pid("box");
    host.crash_server();
    kill(machine);

    host.up();

    wait_until("the note to be saved", || {
        memory(&host, &["show", "late"]).code == 0
    });
    wait_until("the disk to go", || unsaved(&host).is_empty());
}

//! `/memory` in sandboxes and chats.

use std::collections::BTreeSet;

use serde_json::json;

use super::{add_note, memory, note, put_note, search, status};
use crate::support::chat::{Chat, ChatIds};
use crate::support::{Host, args, assert_has, assert_lacks, column, kill, scenario, wait_until};

/// Kills the machine of `box`, so that it has no chance to save its work.
fn cut_power(host: &Host) {
    kill(host.vmm_pid("box"));
    host.wait_for_state("box", "failed");
}

scenario!(
    a_sandboxs_clone: create_box_with_memory =>
    pushes_each_commit_under_the_sandboxs_name,
    is_merged_with_both_sides_when_it_sleeps,
    is_current_when_it_wakes,
    drops_what_was_forgotten_while_it_was_down,
    saves_the_rest_of_its_work_after_a_power_cut,
    saves_the_files_of_a_nested_repository,
    is_saved_with_its_stash_kept_when_it_is_deleted,
    is_missing_from_a_sandbox_without_memory,
);

fn create_box_with_memory() -> Host {
    let host = Host::start("[memory]\nmax_size = '2MiB'");
    add_note(&host, "drink.md", "tea\n");
    host.run(&args("create box --memory --allow nothing.test"))
        .ok();
    host
}

fn pushes_each_commit_under_the_sandboxs_name(host: &Host) {
    let commit_twice = "cd /memory
        grep tea drink.md
        echo a >a.md
        git add a.md
        git commit -qm 'By the agent'
        cd entities
        echo b >b.md
        git save 'Just b' b.md";
    host.sh(commit_twice);

    let log = host.json(&["memory", "log"]);
    assert_eq!(column(&log, "subject")[..2], ["Just b", "By the agent"]);
    assert_eq!(column(&log, "author")[..2], ["box", "box"]);
}

fn is_merged_with_both_sides_when_it_sleeps(host: &Host) {
    let base = status(host, "head");
    host.sh("echo coffee >/memory/drink.md");
    put_note(host, "drink.md", json!({"text": "juice\n", "base": base}));

    host.run(&["sleep", "box"]).ok();

    let merged = note(host, "drink");
    assert_has(&merged, "coffee");
    assert_has(&merged, "juice");
}

fn is_current_when_it_wakes(host: &Host) {
    add_note(host, "later.md", "A secret plan.\n");

    let found = host.sh("cd /memory; cat later.md; grep -c '^<<<<<<<' drink.md");

    assert_eq!(found, "A secret plan.\n1");
}

fn drops_what_was_forgotten_while_it_was_down(host: &Host) {
    let save_a_secret = "cd /memory
        echo secret >pushed.md
        git save Pushed pushed.md
        git init -q nested
        echo in >nested/inner.md";
    host.sh(save_a_secret);
    let leave_unsaved_work = "cd /memory
        echo 'More of the secret plan.' >>later.md
        echo own >own.md
        touch .git/index.lock
        sync";
    host.sh(leave_unsaved_work);
    cut_power(host);

    memory(host, &args("forget --path later.md --path pushed.md")).ok();

    let look_for_secrets = "cd /memory
        git cat-file --batch-all-objects --batch | grep -aci secret
        ls later.md 2>&-
        true";
    assert_eq!(host.sh(look_for_secrets), "0");
    assert!(search(host, "secret").is_empty());
}

fn saves_the_rest_of_its_work_after_a_power_cut(host: &Host) {
    assert_eq!(host.sh("cat /memory/own.md"), "own");
    assert_eq!(note(host, "own"), "own\n");
}

fn saves_the_files_of_a_nested_repository(host: &Host) {
    assert_eq!(note(host, "inner"), "in\n");
}

fn is_saved_with_its_stash_kept_when_it_is_deleted(host: &Host) {
    host.sh("cd /memory; echo draft >draft.md; git stash -qu; echo last >last.md");

    let removed = host.run(&["rm", "box"]);

    assert_has(&removed.stderr, "is kept");
    let unsaved = host.json(&["memory", "unsaved", "ls"]);
    assert_eq!(
        column(&unsaved[0]["files"], "path"),
        ["unsaved/stash@{0}/draft.md"]
    );
    assert_eq!(note(host, "last"), "last\n");
}

fn is_missing_from_a_sandbox_without_memory(host: &Host) {
    let script = "test ! -e /memory && ! git ls-remote http://memory.dormouse.internal/memory.git";
    host.run(&["run", "--", "sh", "-c", script]).ok();
}

scenario!(
    a_chat_with_a_memory: start_chat_with_memory =>
    is_briefed_on_what_its_first_message_is_about,
    is_told_only_of_conflicts_at_its_next_turn,
    has_its_clone_synced_at_each_turn,
    is_recorded_as_a_thread_without_its_secret,
    has_a_timeline_entry_for_each_turn,
    leaves_no_problem_in_its_records,
    is_observed_without_its_secret,
    is_forgotten_in_all_its_records,
);

struct Helper {
    host: Host,
    chat: ChatIds,
}

impl Helper {
    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// The names in a folder of the memory.
    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = self
            .host
            .get(&format!("/api/v1/memory/folder?path={folder}"));
        column(&entries, "name")
    }
}

/// Starts a chat with the scripted harness, which answers with all that it has been told.
fn start_chat_with_memory() -> Helper {
    let host = Host::start("");
    host.add_scripted_harness();
    host.set_secret("KEY", "api.test", "hunter2-hunter2");
    host.run(&args("agent create helper --harness scripted --memory"))
        .ok();

    let long_note = format!("Ada likes lemon cake.\n{}", "filler ".repeat(9000));
    add_note(
        &host,
        "knowledge/preferences/assistant/tone.md",
        "Be brief.\n",
    );
    add_note(&host, "entities/people/ada.md", &long_note);
    add_note(&host, "entities/people/bo.md", "Bo plays chess.\n");
    let chat = Chat::new(&host, "helper").ids();
    Helper { host, chat }
}

fn is_briefed_on_what_its_first_message_is_about(helper: &Helper) {
    let turn = helper
        .chat()
        .say("Which cake for Ada? My key is hunter2-hunter2");

    let briefing = turn.answer();
    for part in ["/memory", "Be brief.", "lemon cake"] {
        assert_has(&briefing, part);
    }
    assert_lacks(&briefing, "chess");
    assert!(briefing.len() < 16 << 10);
}

fn is_told_only_of_conflicts_at_its_next_turn(helper: &Helper) {
    let chat = helper.chat();
    add_note(
        &helper.host,
        "torn.md",
        "<<<<<<< one\na\n=======\nb\n>>>>>>> other\n",
    );
    chat.sh("echo uncommitted >/memory/left.md");

    let answer = chat.say("Next [[no link]]").answer();

    let latest = answer.rsplit("told").next().unwrap();
    assert_has(latest, "torn.md");
    assert_lacks(latest, "Be brief.");
}

fn has_its_clone_synced_at_each_turn(helper: &Helper) {
    assert_eq!(note(&helper.host, "left"), "uncommitted\n");
    assert_eq!(helper.chat().sh("ls /memory/torn.md"), "/memory/torn.md");
}

fn is_recorded_as_a_thread_without_its_secret(helper: &Helper) {
    // Deleting a chat waits until it is recorded.
    helper.host.run(&["chats", "rm", &helper.chat.id]).ok();

    let threads = helper.names_in("comms/chat");
    assert_eq!(threads.len(), 1, "{threads:?}");
    let thread = &threads[0];
    let title = "helper--which-cake-for-ada-my-key-is-secret-";
    assert!(thread.starts_with(title), "{thread}");
    assert_has(
        &note(&helper.host, thread),
        r"> Which cake for Ada? My key is \[secret]",
    );
}

fn has_a_timeline_entry_for_each_turn(helper: &Helper) {
    assert_eq!(helper.names_in("timeline/raw").len(), 2);
}

fn leaves_no_problem_in_its_records(helper: &Helper) {
    let report = helper.host.json(&["memory", "check"]);
    for path in column(&report["problems"], "path") {
        let is_record = path.starts_with("comms/") || path.starts_with("timeline/");
        assert!(!is_record, "{path}");
    }
}

fn is_observed_without_its_secret(Helper { host, .. }: &Helper) {
    for _observations in ["waiting to be sent", "in the storage"] {
        let found = host.json(&["memory", "observations", "KEY IS", "user_message"]);
        assert_eq!(
            column(&found, "text"),
            ["Which cake for Ada? My key is [secret]"]
        );
        assert_eq!(host.json(&["memory", "observations", "hunter2"]), json!([]));
        memory(host, &["mirror"]).ok();
    }
}

fn is_forgotten_in_all_its_records(Helper { host, .. }: &Helper) {
    memory(host, &["forget", "--text", "cake for Ada"]).ok();

    let observed = host.json(&["memory", "observations", "user_message", "cake"]);
    assert_eq!(observed, json!([]));
    assert!(search(host, "\"cake for ada\"").is_empty());
}

/// How many different commits of the test below have reached the server.
fn commits_arrived(host: &Host) -> usize {
    let subjects = column(&host.json(&["memory", "log", "-n", "1000"]), "subject");
    let ours = subjects
        .iter()
        .filter(|subject| subject.starts_with("Note "));
    ours.collect::<BTreeSet<_>>().len()
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn every_commit_of_eight_sandboxes_arrives_through_a_crash() {
    let host = Host::start("");
    let names: Vec<_> = (0..8).map(|number| format!("box{number}")).collect();
    for name in &names {
        host.run(&["create", name, "--memory", "--ram", "512M"])
            .ok();
    }
    // `$0` is the sandbox's name. Each commit changes its own note, and one that all change.
    let commit_20_times = r#"cd /memory
        for n in $(seq 20); do
            echo $n >>$0.md
            echo $0 $n >shared-$n.md
            git add .
            git commit -qm "Note $0 $n"
        done
        touch /tmp/done"#;
    for name in &names {
        host.run(&["exec", "-d", name, "--", "sh", "-c", commit_20_times, name])
            .ok();
    }

    wait_until("some commits", || commits_arrived(&host) >= 30);
    host.crash_server();
    host.up();
    assert!(commits_arrived(&host) < 160);
    for name in &names {
        host.sh_in(name, "until test -e /tmp/done; do sleep 1; done");
        host.run(&["rm", name]).ok();
    }

    assert_eq!(commits_arrived(&host), 160);
    for name in &names {
        assert_eq!(note(&host, name).lines().count(), 20);
        assert_has(&note(&host, "shared-20"), &format!("{name} 20"));
    }
}

#[test]
fn what_a_power_cut_leaves_of_a_merge_does_not_pass_for_edits() {
    let host = Host::start("");
    add_note(&host, "old.md", "first\n");
    host.run(&["create", "box", "--memory"]).ok();
    add_note(&host, "new.md", "second\n");
    // The merge had made both files afresh, and their content had not reached the disk.
    host.sh("cd /memory; git fetch -q; : >old.md; : >new.md; echo mine >own.md; sync");

    cut_power(&host);

    let in_the_clone = host.sh("cd /memory; cat old.md new.md own.md");
    assert_eq!(in_the_clone, "first\nsecond\nmine");
    let on_the_server = ["old", "new", "own"].map(|name| note(&host, name));
    assert_eq!(on_the_server, ["first\n", "second\n", "mine\n"]);
}

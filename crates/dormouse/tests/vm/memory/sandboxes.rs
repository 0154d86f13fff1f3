//! `/memory` in sandboxes and chats.

use serde_json::json;

use super::{column, found, memory, note, put};
use crate::support::chat::Chat;
use crate::support::{Host, assert_has, eventually, kill};

#[test]
fn a_clone_is_current_at_each_wake_and_saved_whenever_it_stops() {
    let host = Host::start("[memory]\nmax_size = '2MiB'");
    put(&host, "drink.md", "tea\n");
    host.run(&["create", "box", "--memory", "--allow", "nothing.test"])
        .ok();
    host.sh("cd /memory; grep tea drink.md; echo a >a.md; git add a.md; git commit -qm 'By the agent'; cd entities; echo b >b.md; git save 'Just b' b.md");
    let log = host.json(&["memory", "log"]);
    assert_eq!(
        [
            column(&log, "subject")[..2].join(","),
            column(&log, "author")[..2].join(",")
        ],
        ["Just b,By the agent", "box,box"]
    );

    host.sh("echo coffee >/memory/drink.md");
    host.api(
        "PUT",
        "/api/v1/memory/note?path=drink.md",
        json!({"text": "juice\n", "base": log[0]["id"]}),
    );
    host.run(&["sleep", "box"]).ok();
    assert!(
        ["coffee", "juice"]
            .iter()
            .all(|side| note(&host, "drink").contains(side))
    );
    put(&host, "later.md", "A secret plan.\n");
    assert_eq!(
        host.sh("cd /memory; cat later.md; grep -c '^<<<<<<<' drink.md"),
        "A secret plan.\n1"
    );

    // It stops with work that is not saved, and meanwhile something is forgotten.
    host.sh(
        "cd /memory; echo secret >pushed.md; git save Pushed pushed.md; git init -q nested; echo in >nested/inner.md",
    );
    host.sh("cd /memory; echo 'More of the secret plan.' >>later.md; echo own >own.md; touch .git/index.lock; sync");
    kill(host.vmm_pid("box"));
    host.wait_for_state("box", "failed");
    memory(
        &host,
        &["forget", "--path", "later.md", "--path", "pushed.md"],
    )
    .ok();
    assert_eq!(host.sh("cd /memory; cat own.md; git cat-file --batch-all-objects --batch | grep -aci secret; ls later.md 2>&-; true"), "own\n0");
    assert_eq!(
        (note(&host, "own"), found(&host, "secret")),
        ("own\n".into(), vec![])
    );

    assert_eq!(note(&host, "inner"), "in\n");
    host.sh("cd /memory; echo draft >draft.md; git stash -qu; echo last >last.md");
    assert_has(&host.run(&["rm", "box"]).stderr, "is kept");
    let unsaved = host.json(&["memory", "unsaved", "ls"]);
    assert_eq!(
        column(&unsaved[0]["files"], "path"),
        ["unsaved/stash@{0}/draft.md"]
    );
    assert_eq!(note(&host, "last"), "last\n");

    let plain = "test ! -e /memory && ! git ls-remote http://memory.dormouse.internal/memory.git";
    host.run(&["run", "--", "sh", "-c", plain]).ok();
}

#[test]
fn a_chat_is_briefed_and_recorded_without_its_secrets() {
    let host = Host::start("");
    host.add_scripted_harness();
    host.pipe(
        &["secret", "set", "KEY", "--host", "api.test"],
        b"hunter2-hunter2",
    )
    .ok();
    host.run(&[
        "agent",
        "create",
        "helper",
        "--harness",
        "scripted",
        "--memory",
    ])
    .ok();
    put(
        &host,
        "knowledge/preferences/assistant/tone.md",
        "Be brief.\n",
    );
    put(
        &host,
        "entities/people/ada.md",
        &format!("Ada likes lemon cake.\n{}", "filler ".repeat(9000)),
    );
    put(&host, "entities/people/bo.md", "Bo plays chess.\n");
    let chat = Chat::new(&host, "helper");
    let told = chat
        .say("Which cake for Ada? My key is hunter2-hunter2")
        .answer();
    assert_eq!(
        ["/memory", "Be brief.", "lemon cake", "chess"].map(|part| told.contains(part)),
        [true, true, true, false]
    );
    assert!(told.len() < 16 << 10);

    put(
        &host,
        "torn.md",
        "<<<<<<< one\na\n=======\nb\n>>>>>>> other\n",
    );
    host.sh_in(&chat.sandbox, "echo uncommitted >/memory/left.md");
    let next = chat.say("Next [[no link]]").answer();
    assert_eq!(
        ["torn.md", "Be brief."].map(|part| next.rsplit("told").next().unwrap().contains(part)),
        [true, false]
    );
    assert_eq!(
        (
            note(&host, "left"),
            host.sh_in(&chat.sandbox, "ls /memory/torn.md")
        ),
        ("uncommitted\n".into(), "/memory/torn.md".into())
    );

    let folder = |path: &str| {
        column(
            &host
                .api(
                    "GET",
                    &format!("/api/v1/memory/folder?path={path}"),
                    json!(null),
                )
                .1,
            "name",
        )
    };
    host.run(&["chats", "rm", &chat.id]).ok();
    let [thread] = &folder("comms/chat")[..] else {
        panic!("one thread")
    };
    assert!(
        thread.starts_with("helper--which-cake-for-ada-my-key-is-secret-"),
        "{thread}"
    );
    assert_has(
        &note(&host, thread),
        r"> Which cake for Ada? My key is \[secret]",
    );
    assert_eq!(folder("timeline/raw").len(), 2);
    assert!(
        column(&host.json(&["memory", "check"])["problems"], "path")
            .iter()
            .all(|path| !path.starts_with(['c', 't']) || path == "torn.md")
    );

    for _ in ["waiting", "sent"] {
        assert_eq!(
            column(
                &host.json(&["memory", "observations", "KEY IS", "user_message"]),
                "text"
            ),
            ["Which cake for Ada? My key is [secret]"]
        );
        assert_eq!(host.json(&["memory", "observations", "hunter2"]), json!([]));
        memory(&host, &["mirror"]).ok();
    }
    memory(&host, &["forget", "--text", "cake for Ada"]).ok();
    assert_eq!(
        (
            host.json(&["memory", "observations", "user_message", "cake"]),
            found(&host, "\"cake for ada\"")
        ),
        (json!([]), vec![])
    );
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn eight_sandboxes_commit_at_once_through_a_crash_and_every_commit_arrives() {
    let host = Host::start("");
    let names: Vec<_> = (0..8).map(|number| format!("box{number}")).collect();
    names.iter().for_each(|name| {
        drop(
            host.run(&["create", name, "--memory", "--ram", "512M"])
                .ok(),
        )
    });
    let script = "cd /memory; for n in $(seq 20); do echo $n >>$0.md; echo $0 $n >shared-$n.md; git add .; git commit -qm \"Note $0 $n\"; done; touch /tmp/done";
    names.iter().for_each(|name| {
        drop(
            host.run(&["exec", "-d", name, "--", "sh", "-c", script, name])
                .ok(),
        )
    });
    let arrived = || {
        column(&host.json(&["memory", "log", "-n", "1000"]), "subject")
            .into_iter()
            .filter(|subject| subject.starts_with("Note "))
            .collect::<std::collections::BTreeSet<_>>()
            .len()
    };
    eventually("some commits", || (arrived() >= 30).then_some(()));
    host.crash_server();
    host.up();
    assert!(arrived() < 160);
    for name in &names {
        host.sh_in(name, "until test -e /tmp/done; do sleep 1; done");
        host.run(&["rm", name]).ok();
    }
    assert_eq!(arrived(), 160);
    for name in &names {
        assert_eq!(note(&host, name).lines().count(), 20);
        assert_has(&note(&host, "shared-20"), &format!("{name} 20"));
    }
}

#[test]
fn what_a_power_cut_leaves_of_a_merge_does_not_pass_for_edits() {
    let host = Host::start("");
    put(&host, "old.md", "first\n");
    host.run(&["create", "box", "--memory"]).ok();
    put(&host, "new.md", "second\n");
    // The merge had made both files afresh, and their content had not reached the disk.
    host.sh("cd /memory; git fetch -q; : >old.md; : >new.md; echo mine >own.md; sync");
    kill(host.vmm_pid("box"));
    host.wait_for_state("box", "failed");

    assert_eq!(
        host.sh("cd /memory; cat old.md new.md own.md"),
        "first\nsecond\nmine"
    );
    assert_eq!(
        ["old", "new", "own"].map(|name| note(&host, name)),
        ["first\n", "second\n", "mine\n"]
    );
}

//! A new chat finds its harness running, in a sandbox that was made ahead for it alone.

use std::fs;

use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::{Host, assert_has, eventually, only_in_vms, wait_until};

fn with_agent(host: Host) -> Host {
    host.run(&["template", "build", "base"]).ok();
    host.add_scripted_harness_with(&["--start-ahead"]);
    host.pipe(
        &["secret", "set", "KEY", "--host", "api.test"],
        b"a-first-value",
    )
    .ok();
    host.run(&[
        "agent",
        "create",
        "agent",
        "--harness",
        "scripted",
        "--secret",
        "KEY",
    ])
    .ok();
    host
}

/// What the harness knows of itself: when it `started`, its `session`, and its `sandbox`.
fn introduce(chat: &Chat) -> Value {
    let turn = chat.say("introduce");
    assert_eq!(turn.notices(), "");
    serde_json::from_str(&turn.answer()).unwrap()
}

fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

#[test]
fn each_new_chat_gets_a_started_harness_that_no_other_chat_has_had() {
    only_in_vms!("saved RAM");
    let host = with_agent(Host::start(""));
    host.wait_for_spare();
    assert_eq!(host.json(&["ls"]), json!([]));
    assert_eq!(host.machines_in(""), [0; 0]);
    host.run(&["down"]).ok();
    host.up();

    let asked = now();
    let first = Chat::new(&host, "agent");
    assert_eq!(host.sandbox(&first.sandbox)["state"], "asleep");
    // The next spare does not wait for the end of a long turn.
    let long = first.send("wait");
    first.wait_for(long, "agent_text");
    host.wait_for_spare();
    first.post("/cancel", json!({}));
    first.finish(long);
    let about_first = introduce(&first);
    assert!(about_first["started"].as_f64().unwrap() < asked);
    assert_eq!(about_first["sandbox"], *first.sandbox);
    assert_eq!(first.say("key").answer(), first.sh("echo $KEY"));

    host.wait_for_spare();
    let asked = now();
    let second = Chat::new(&host, "agent");
    assert_has(&second.say("hello").answer(), "remembers []");
    let about_second = introduce(&second);
    assert!(about_second["started"].as_f64().unwrap() < asked);
    assert_ne!(about_second["session"], about_first["session"]);

    first.go_cold();
    assert_eq!(introduce(&first)["session"], about_first["session"]);

    // A harness that has missed a change to its sandbox is replaced.
    host.wait_for_spare();
    let asked = now();
    let third = Chat::new(&host, "agent");
    third.sh("echo changed >settings");
    assert!(introduce(&third)["started"].as_f64().unwrap() > asked);
    assert_eq!(third.sh("pgrep -cf 'harness[.]py'"), "1");
}

#[test]
fn a_spare_serves_only_the_user_and_the_recipe_that_it_was_made_for() {
    only_in_vms!("saved RAM");
    let host = with_agent(Host::stopped_for_faults("[limits]\nram = '2GiB'").started());
    host.wait_for_spare();
    let is_from_a_spare = |chat: &Value| {
        host.home
            .join("sandboxes")
            .join(chat["sandbox"].as_str().unwrap())
            .join("ram")
            .exists()
    };

    let key = host.run(&["user", "add", "other"]).ok();
    let post = |path: &str, body: Value| -> Value {
        let (status, text) =
            crate::support::host::send(host.request("POST", path).bearer_auth(&key).json(&body));
        assert_eq!(status, 201, "{text}");
        serde_json::from_str(&text).unwrap()
    };
    host.write("faults/sleep.frozen", "wait");
    post(
        "/api/v1/agents",
        json!({"name": "agent", "harness": "scripted"}),
    );
    assert!(!is_from_a_spare(&post(
        "/api/v1/agents/agent/chats",
        json!({})
    )));

    // The other user's spare is now being made, and a crash leaves nothing of it.
    let fault = host.folder.join("faults/sleep.frozen");
    let is_waiting = || fs::read_to_string(&fault).unwrap() == "waiting";
    wait_until("the spare to reach its sleep", is_waiting);
    host.crash_server();
    fs::remove_file(&fault).unwrap();
    host.up();
    wait_until("its machine to end", || host.machines_in("").is_empty());
    assert_eq!(host.metric("dormouse_spares"), 1.0);

    // A secret that is made anew has another placeholder, so the spare is replaced.
    host.write("faults/sleep.frozen", "wait");
    host.run(&["secret", "rm", "KEY"]).ok();
    host.pipe(
        &["secret", "set", "KEY", "--host", "api.test"],
        b"a-second-value",
    )
    .ok();
    assert!(!is_from_a_spare(
        &host.api("POST", "/api/v1/agents/agent/chats", json!({})).1
    ));
    wait_until("the new spare to reach its sleep", is_waiting);

    // One whose agent is deleted meanwhile is not kept.
    host.run(&["agent", "rm", "agent"]).ok();
    fs::remove_file(&fault).unwrap();
    let log = || fs::read_to_string(host.home.join("server.log")).unwrap();
    wait_until("the spare to be finished", || {
        log().matches("a spare sandbox is ready").count() == 2
    });
    wait_until("the spare to go", || host.metric("dormouse_spares") == 0.0);

    // There is RAM for one machine, and a sandbox comes before a spare.
    host.run(&["agent", "create", "next", "--harness", "scripted"])
        .ok();
    eventually("a spare to be started", || {
        host.machines_in("sandboxes").pop()
    });
    host.run(&["create", "box"]).ok();
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn a_new_server_replaces_a_spare_that_no_longer_fits() {
    only_in_vms!("saved RAM");
    let host = with_agent(Host::start("[vmm]\nsave_ram = 'full'"));
    host.wait_for_spare();
    let spare = || {
        Some(
            fs::read_dir(host.home.join("spares"))
                .unwrap()
                .next()?
                .unwrap()
                .file_name(),
        )
    };
    let outdated = spare().unwrap();
    host.run(&["down"]).ok();

    // This changes the platform's version, as an upgrade does.
    host.configure("[vmm]\nsave_ram = 'changed'");
    host.up();
    let renewed = eventually("a new spare", || spare().filter(|spare| *spare != outdated));
    assert_eq!(*Chat::new(&host, "agent").sandbox, *renewed);
}

#[test]
fn no_spare_is_made_that_its_owner_could_not_wake() {
    only_in_vms!("saved RAM");
    let host = Host::start("");
    host.run(&["template", "build", "base"]).ok();
    host.add_scripted_harness_with(&["--start-ahead"]);
    let key = host.run(&["user", "add", "ada"]).ok();
    host.run(&["user", "quota", "ada", "--ram", "1G"]).ok();
    let agent = json!({"name": "agent", "harness": "scripted"});
    let (status, _) = crate::support::host::send(
        host.request("POST", "/api/v1/agents")
            .bearer_auth(&key)
            .json(&agent),
    );
    assert_eq!(status, 201);

    let log = || fs::read_to_string(host.home.join("server.log")).unwrap();
    wait_until("the refusal", || {
        log().contains("larger than its owner's quota")
    });
    assert_eq!(host.metric("dormouse_spares"), 0.0);
}

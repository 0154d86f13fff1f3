//! The event log and the queue of turns, with the `shell` harness.

use serde_json::json;

use crate::support::chat::{Chat, Turn, parse_events};
use crate::support::host::send;
use crate::support::{Host, RUNTIME, assert_has, at_rest, in_containers, kill};

#[test]
fn the_cli_prints_the_answer_and_continues_the_latest_chat() {
    let host = Host::start("");
    let first = host.run(&["chat", "shell", "-m", "echo kept >file; id -un"]);
    assert_has(
        &first.stderr,
        if in_containers() {
            "booted in"
        } else {
            "woke in"
        },
    );
    assert_eq!(first.ok(), "user");
    assert_eq!(
        host.pipe(&["chat", "shell"], b"cat file\r\n\r\necho two\r\n")
            .ok(),
        "kept\ntwo"
    );
    let other = host.run(&["chat", "shell", "--new", "-m", "cat file"]);
    assert_has(&other.stdout, "No such file");
    assert_has(&other.stderr, "exit status 1");

    let oldest = &host.json(&["chats", "ls"])[1];
    let (id, sandbox) = (
        oldest["id"].as_str().unwrap(),
        oldest["sandbox"].as_str().unwrap(),
    );
    assert_eq!(
        (
            &host.sandbox(sandbox)["agent"],
            &host.sandbox(sandbox)["chat"]
        ),
        (&json!("shell"), &json!(id))
    );
    assert_eq!(
        host.run(&["chat", "shell", "--id", id, "-m", "cat file"])
            .ok(),
        "kept"
    );
    host.run(&["rm", sandbox]).ok();
    assert_has(
        &host.run(&["chat", "shell", "-m", "true"]).stderr,
        "new and empty",
    );
    host.run(&["chats", "rm", id]).ok();
    assert_eq!(host.json(&["ls"]).as_array().unwrap().len(), 1);
    host.run(&["chat", "nobody", "-m", "hi"])
        .fails("no agent named `nobody`");
}

#[test]
fn messages_sent_at_once_to_a_sleeping_chat_cause_one_wake_and_run_in_stored_order() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    chat.say("true").answer();
    chat.go_cold();
    let before = chat.events().len();

    let sent: Vec<_> = std::thread::scope(|scope| {
        let chat = &chat;
        let senders: Vec<_> = (0..20)
            .map(|number| scope.spawn(move || chat.send(&format!("echo {number}"))))
            .collect();
        senders
            .into_iter()
            .map(|sender| sender.join().unwrap())
            .collect()
    });
    chat.finish(*sent.iter().max().unwrap());
    let all = Turn(chat.events().split_off(before));
    assert_eq!(all.all("sandbox_state", "state"), ["starting", "awake"]);
    assert_eq!(all.all("turn_ended", "reason"), ["end_turn"; 20]);
    let asked: Vec<_> = all
        .all("user_message", "text")
        .iter()
        .map(|text| text.replace("echo ", ""))
        .collect();
    assert_eq!(all.text().lines().collect::<Vec<_>>(), asked);
}

#[test]
fn the_log_is_idempotent_resumable_and_read_without_waking() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let mut live = RUNTIME.block_on(async { chat.request("GET", "/events").send().await.unwrap() });
    let post = || {
        send(
            chat.request("POST", "/messages")
                .header("idempotency-key", "k")
                .json(&json!({"text": "echo once"})),
        )
    };
    assert_eq!(
        [post(), post()],
        [
            (202, r#"{"seq":1}"#.to_owned()),
            (202, r#"{"seq":1}"#.to_owned())
        ]
    );
    let mut heard = String::new();
    while !(heard.contains("turn_ended") && heard.ends_with("\n\n")) {
        heard += str::from_utf8(&RUNTIME.block_on(live.chunk()).unwrap().unwrap()).unwrap();
    }
    assert_eq!(parse_events(&heard), chat.events());

    host.run(&["down"]).ok();
    host.up();
    assert_eq!(post().0, 202);
    let events = chat.events();
    let kinds: Vec<_> = events
        .iter()
        .map(|event| event["state"].as_str().or(event["type"].as_str()).unwrap())
        .collect();
    assert_eq!(
        kinds,
        [
            "user_message",
            "turn_started",
            "starting",
            "awake",
            "agent_text",
            "turn_ended",
            at_rest()
        ]
    );
    assert_eq!(
        parse_events(
            &send(
                chat.request("GET", "/events?follow=false")
                    .header("last-event-id", 4)
            )
            .1
        ),
        events[4..]
    );
    assert_eq!(host.sandbox(&chat.sandbox)["state"], at_rest());

    for bad in [json!({"text": " "}), json!({"txt": "hi"}), json!(7)] {
        assert_eq!(chat.post("/messages", bad).0, 400);
    }
    assert_eq!(
        chat.post("/messages", json!({"text": "x".repeat(3_000_000)}))
            .0,
        413
    );
    assert_eq!(chat.events(), events);
}

#[test]
fn output_stays_text_and_stays_bounded() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    assert_eq!(
        chat.say(r"printf 'a\342\230'; sleep 1; printf '\203b\377c\n\ndata: x'")
            .answer(),
        "a☃b\u{FFFD}c\n\ndata: x"
    );
    let flood = chat.say("yes | head -c 8000000; touch finished");
    assert!((1_000_000..1_200_000).contains(&flood.answer().len()));
    assert_has(&flood.notices(), "left out");
    assert_has(chat.say("nul \0 byte").error(), "nul byte");
    assert_eq!(chat.say("ls").answer(), "finished");
}

#[test]
fn cancel_stops_the_current_turn_and_no_other() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let (stubborn, next) = (
        chat.send("trap '' TERM; echo started; sleep 6000"),
        chat.send("pgrep sleep || echo gone"),
    );
    chat.wait_for(stubborn, "agent_text");
    assert_eq!(
        chat.post("/cancel", json!({})),
        (202, json!({"seq": stubborn}))
    );
    assert_eq!(chat.finish(stubborn).reason(), "cancelled");
    assert_eq!(chat.finish(next).answer(), "gone");
    assert_eq!(chat.post("/cancel", json!({})), (202, json!({"seq": null})));
}

#[test]
fn a_turn_runs_once_however_the_server_or_the_vm_dies() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let script = "echo run >>runs; for n in $(seq 200); do echo $n; [ $n = 100 ] && until [ -e go ]; do sleep 0.1; done; sleep 0.01; done; true";
    let (long, queued) = (chat.send(script), chat.send("cat runs"));
    chat.wait_for(long, "sandbox_state");
    for moment in ["sandbox_state", "agent_text"] {
        chat.wait_for(long, moment);
        host.crash_server();
        host.up();
    }
    chat.sh("touch go");
    assert_eq!(
        chat.finish(long).text(),
        (1..=200)
            .map(|number| format!("{number}\n"))
            .collect::<String>()
    );
    assert_eq!(chat.finish(queued).answer(), "run");

    let doomed = chat.send("echo started; sleep 6000");
    chat.wait_for(doomed, "agent_text");
    kill(host.vmm_pid(&chat.sandbox));
    assert_has(chat.finish(doomed).error(), "its VM ended unexpectedly");
    let doomed = chat.send("echo started; sleep 6000");
    chat.wait_for(doomed, "agent_text");
    host.run(&["sleep", "--force", &chat.sandbox]).ok();
    assert_has(chat.finish(doomed).error(), "it was put to sleep");
    assert_eq!(chat.say("cat runs").answer(), "run");
}

//! What we do when a harness misbehaves, which real ones will not do on demand. `harnesses.rs` has the real ones.

use serde_json::json;

use crate::support::chat::{Chat, Turn};
use crate::support::{Host, assert_has, kill, only_in_vms, wait_until};

fn host() -> Host {
    let host = Host::start("");
    host.add_scripted_harness();
    host.run(&["agent", "create", "agent", "--harness", "scripted"])
        .ok();
    host
}

#[test]
fn an_approval_takes_exactly_one_answer() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.send("ask");
    let asked = chat.wait_for(turn, "approval_requested");
    assert_eq!(
        (&asked["title"], &asked["detail"]),
        (&json!("Write"), &json!("touch note"))
    );
    assert_eq!(
        host.json(&["chats", "ls"])[0]["approvals"][0]["approval"],
        asked["approval"]
    );
    assert_eq!(
        [
            chat.answer(&asked, "maybe").0,
            chat.answer(&asked, "nope").0,
            chat.answer(&asked, "sure").0
        ],
        [400, 204, 409]
    );
    let turn = chat.finish(turn);
    assert_eq!(
        (turn.answer(), turn.all("approval_resolved", "option")),
        ("nope".into(), vec!["nope"])
    );
    assert_eq!(
        (turn.all("tool_call", "id"), turn.all("tool_result", "id")),
        (vec!["t1"], vec!["t1"])
    );

    assert_eq!(
        host.pipe(&["chat", "agent", "-m", "ask"], b"what?\ny\n")
            .ok(),
        "sure"
    );
    chat.sh("test -r /opt/harness/harness.py && ! sudo touch /opt/harness/new");

    host.run(&[
        "agent",
        "create",
        "trusted",
        "--harness",
        "scripted",
        "--approve",
        "auto",
    ])
    .ok();
    let turn = Chat::new(&host, "trusted").say("ask");
    assert_eq!(
        (turn.answer(), turn.all("approval_resolved", "option")),
        ("sure".into(), vec!["sure"])
    );
}

#[test]
fn an_open_approval_outlives_the_server_and_expires_with_the_harness() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.send("ask");
    let asked = chat.wait_for(turn, "approval_requested");
    host.crash_server();
    host.up();
    assert_eq!(chat.answer(&asked, "allow_once").0, 204);
    let turn = chat.finish(turn);
    assert_eq!(
        (turn.answer(), turn.all("approval_requested", "title").len()),
        ("sure".into(), 1)
    );

    let turn = chat.send("ask");
    let asked = chat.wait_for(turn, "approval_requested");
    chat.sh("pkill -KILL python3");
    let turn = chat.finish(turn);
    assert_has(turn.error(), "scripted ended with signal 9");
    assert_eq!(turn.all("approval_resolved", "outcome"), ["expired"]);
    assert_has(
        chat.answer(&asked, "sure").1["message"].as_str().unwrap(),
        "expired",
    );
    assert_eq!(chat.say("hello").answer(), "remembers ['ask'], told ''");
}

#[test]
fn an_open_approval_lets_its_sandbox_sleep_and_its_answer_wakes_it() {
    only_in_vms!("saved RAM");
    let host = host();
    host.run(&[
        "agent",
        "create",
        "drowsy",
        "--harness",
        "scripted",
        "--idle",
        "1s",
    ])
    .ok();
    let chat = Chat::new(&host, "drowsy");
    let turn = chat.send("ask");
    let asked = chat.wait_for(turn, "approval_requested");
    host.wait_for_state(&chat.sandbox, "asleep");
    host.run(&["down"]).ok();
    host.up();
    assert_eq!(chat.answer(&asked, "allow_once").0, 204);
    let turn = chat.finish(turn);
    assert_eq!(
        (turn.answer(), turn.notices()),
        ("sure".into(), String::new())
    );
    assert_eq!(
        turn.all("sandbox_state", "state"),
        ["starting", "awake", "asleep", "starting", "awake"]
    );

    let turn = chat.send("ask");
    chat.wait_for(turn, "approval_requested");
    host.wait_for_state(&chat.sandbox, "asleep");
    chat.go_cold();
    assert_eq!(
        chat.finish(turn).all("approval_resolved", "outcome"),
        ["expired"]
    );
}

#[test]
fn an_answer_streams_through_a_server_crash_with_no_gap_or_repeat() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.send("count");
    for _ in 0..2 {
        chat.wait_for(turn, "agent_text");
        host.crash_server();
        host.up();
    }
    chat.sh("touch go");
    assert_eq!(
        chat.finish(turn).answer(),
        (0..200)
            .map(|number| format!("{number} "))
            .collect::<String>()
            + "done"
    );
    assert_eq!(chat.say("hello").answer(), "remembers ['count'], told ''");
}

#[test]
fn a_discarded_answer_is_left_out_of_the_history_for_a_new_session() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.send("stumble");
    wait_until("half an answer", || {
        chat.events().iter().any(|event| event["text"] == "half")
    });
    host.run(&["reload"]).ok();
    chat.sh("touch go");
    assert_eq!(chat.finish(turn).answer(), "kept whole");

    chat.sh("rm sessions/*");
    assert_has(&chat.say("hello").answer(), r"You: kept whole\n");
}

#[test]
fn an_answer_without_streaming_replaces_the_half_from_before_a_reload() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.send("fall back");
    wait_until("half an answer", || {
        chat.events().iter().any(|event| event["text"] == "half")
    });
    host.run(&["reload"]).ok();
    chat.sh("touch go");
    let turn = chat.finish(turn);
    assert_eq!(turn.answer(), "half and half!");
    assert!(
        turn.0
            .iter()
            .any(|event| event["type"] == "answer_discarded"),
        "{turn:#?}"
    );
}

#[test]
fn a_finished_message_stays_when_the_reply_breaks_off_after_it() {
    let host = host();
    assert_eq!(
        Chat::new(&host, "agent")
            .say("stumble between messages")
            .answer(),
        "kept whole"
    );
}

#[test]
fn a_turn_that_has_ended_survives_its_vm_being_killed() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    chat.say("write this").answer();
    kill(host.vmm_pid(&chat.sandbox));
    host.wait_for_state(&chat.sandbox, "failed");
    let turn = chat.say("hello");
    assert_eq!(
        (turn.answer(), turn.notices()),
        ("remembers ['write this'], told ''".into(), String::new())
    );
    assert_eq!(chat.sh("cat written"), "write this");
}

#[test]
fn a_resume_that_goes_wrong_falls_back_with_a_notice_and_repeats_nothing() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    chat.say("first").answer();
    chat.say("first").answer();
    let wake_in = |mode: &str| -> Turn {
        chat.sh(&format!("echo {mode} >mode"));
        chat.go_cold();
        chat.say(mode)
    };
    assert_eq!(
        wake_in("replays").answer(),
        "remembers ['first', 'first'], told ''"
    );

    let turn = wake_in("hangs");
    assert_eq!(
        turn.answer(),
        "remembers ['first', 'first', 'replays'], told ''"
    );
    assert_has(
        &turn.notices(),
        "did not answer `session/resume` within 20 s",
    );

    for mode in ["forgets", "forgets-later"] {
        let turn = wake_in(mode);
        assert_has(&turn.notices(), "forgotten");
        assert!(turn.answer().starts_with("remembers [], told"), "{turn:#?}");
        assert_has(&turn.answer(), r"User: first\nYou: remembers []");
    }
    assert_eq!(
        chat.say("hello").answer(),
        "remembers ['forgets-later'], told ''"
    );
}

#[test]
fn garbage_crashes_and_hangs_leave_the_chat_usable() {
    let host = host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.say("garbage");
    assert_eq!(turn.answer(), "-32601");
    assert_eq!(
        turn.notices(),
        "the harness printed something that is not ACP: Loading...\nthe harness printed a line of over 4 MiB, which is left out"
    );
    assert_eq!(chat.say("split").answer(), "☃!");
    assert_eq!(
        chat.say("crash").error(),
        "scripted ended with exit status 1: the harness fell over"
    );

    for (message, sign, notice) in [
        ("wait", "agent_text", ""),
        ("ask", "approval_requested", ""),
        (
            "hang",
            "agent_text",
            "the harness did not stop when it was asked to, so it was ended",
        ),
    ] {
        let turn = chat.send(message);
        chat.wait_for(turn, sign);
        host.run(&["chats", "cancel", &chat.id]).ok();
        let turn = chat.finish(turn);
        assert_eq!(turn.reason(), "cancelled");
        assert_eq!(
            turn.all("approval_resolved", "outcome"),
            if message == "ask" {
                vec!["cancelled"]
            } else {
                vec![]
            }
        );
        assert_eq!(turn.notices(), notice);
    }
    assert_has(chat.say("nag").error(), "does not read its input");
    assert_eq!(
        chat.say("hello").answer(),
        "remembers ['garbage', 'split', 'wait', 'ask'], told ''"
    );
    let long = chat.say("long");
    assert!(long.answer() == "é".repeat(100_000) && long.all("agent_text", "text").len() == 4);

    host.run(&[
        "harness",
        "add",
        "absent",
        "--dir",
        "files",
        "--",
        "no-such-program",
    ])
    .ok();
    host.run(&["agent", "create", "broken", "--harness", "absent"])
        .ok();
    host.run(&["chat", "broken", "-m", "hello"])
        .fails("`no-such-program`: command not found");
    host.run(&["agent", "create", "other", "--harness", "codex"])
        .fails("dormouse harness install codex");
}

#[test]
fn a_resting_harness_gets_a_secret_that_was_made_after_it_started() {
    let host = host();
    let set = || {
        host.pipe(&["secret", "set", "KEY", "--host", "api.test"], b"value")
            .ok();
        host.json(&["secret", "ls"])[0]["placeholder"].clone()
    };
    set();
    host.run(&[
        "agent",
        "create",
        "keyed",
        "--harness",
        "scripted",
        "--secret",
        "KEY",
    ])
    .ok();
    host.run(&["secret", "rm", "KEY"]).ok();
    let chat = Chat::new(&host, "keyed");
    assert_eq!(chat.say("key").answer(), "none");
    assert_eq!(set(), chat.say("key").answer());
    assert_eq!(chat.sh("pgrep -c python3"), "1");
}

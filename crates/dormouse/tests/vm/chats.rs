//! The event log and the queue of turns, with the `shell` harness.

use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds, Turn, parse_events};
use crate::support::host::send;
use crate::support::set_ups::{OneChat, default_server};
use crate::support::{
    Host, RUNTIME, assert_has, in_parallel, items, kill, numbered_lines, resting_state, scenario,
    string, wake_notice,
};

scenario!(the_chat_command: default_server =>
    prints_the_answer,
    continues_the_latest_chat_from_its_input,
    gives_a_new_chat_a_new_sandbox,
    labels_a_sandbox_with_its_chat,
    continues_a_chat_by_its_id,
    says_when_it_replaces_a_deleted_sandbox,
    has_that_sandbox_deleted_with_its_chat,
    names_an_agent_that_does_not_exist,
);

/// Returns the less recently used of two chats.
fn older_chat(host: &Host) -> Chat<'_> {
    Chat::find(host, &string(&host.json(&["chats", "ls"])[1]["id"]))
}

fn prints_the_answer(host: &Host) {
    let ran = host.run(&["chat", "shell", "-m", "echo kept >file; id -un"]);
    assert_has(&ran.stderr, wake_notice());
    assert_eq!(ran.ok(), "user");
}

fn continues_the_latest_chat_from_its_input(host: &Host) {
    let ran = host.pipe(&["chat", "shell"], b"cat file\r\n\r\necho two\r\n");
    assert_eq!(ran.ok(), "kept\ntwo");
}

fn gives_a_new_chat_a_new_sandbox(host: &Host) {
    let ran = host.run(&["chat", "shell", "--new", "-m", "cat file"]);
    assert_has(&ran.stdout, "No such file");
    assert_has(&ran.stderr, "exit status 1");
}

fn labels_a_sandbox_with_its_chat(host: &Host) {
    let chat = older_chat(host);
    let sandbox = host.sandbox(&chat.sandbox);
    assert_eq!(sandbox["agent"], "shell");
    assert_eq!(sandbox["chat"], chat.id);
}

fn continues_a_chat_by_its_id(host: &Host) {
    let chat = older_chat(host);
    let ran = host.run(&["chat", "shell", "--id", &chat.id, "-m", "cat file"]);
    assert_eq!(ran.ok(), "kept");
}

fn says_when_it_replaces_a_deleted_sandbox(host: &Host) {
    host.run(&["rm", &Chat::latest(host).sandbox]).ok();
    assert_has(&host.cli("chat shell -m true").stderr, "new and empty");
}

fn has_that_sandbox_deleted_with_its_chat(host: &Host) {
    host.run(&["chats", "rm", &Chat::latest(host).id]).ok();
    assert_eq!(items(&host.json(&["ls"])).len(), 1);
}

fn names_an_agent_that_does_not_exist(host: &Host) {
    host.cli("chat nobody -m hi")
        .fails("no agent named `nobody`");
}

scenario!(messages_sent_at_once_to_a_cold_chat: send_twenty_at_once =>
    cause_one_wake,
    all_succeed,
    run_in_stored_order,
);

/// Returns all that the messages caused, as if it were one turn.
fn send_twenty_at_once() -> Turn {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    chat.say("true").answer();
    chat.go_cold();
    let earlier_events = chat.events().len();

    let turns = in_parallel(0..20, |number| chat.send(&format!("echo {number}")));
    chat.finish(turns.into_iter().max().unwrap());
    Turn(chat.events().split_off(earlier_events))
}

fn cause_one_wake(log: &Turn) {
    assert_eq!(log.all("sandbox_state", "state"), ["starting", "awake"]);
}

fn all_succeed(log: &Turn) {
    assert_eq!(log.all("turn_ended", "reason"), ["end_turn"; 20]);
}

fn run_in_stored_order(log: &Turn) {
    let stored = log.all("user_message", "text").join("\n");
    assert_eq!(log.text().trim_end(), stored.replace("echo ", ""));
}

/// A chat with a client that has followed its log from the start.
struct Followed {
    stream: reqwest::Response,
    host: Host,
    chat: ChatIds,
}

impl Followed {
    fn start() -> Self {
        let host = Host::start("");
        let chat = Chat::new(&host, "shell");
        let request = chat.request("GET", "/events");
        let stream = RUNTIME.block_on(async { request.send().await.unwrap() });
        Self {
            stream,
            chat: chat.ids(),
            host,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Sends one message, always with the same idempotency key.
    fn send_the_message(&self) -> (u16, String) {
        let request = self
            .chat()
            .request("POST", "/messages")
            .header("idempotency-key", "k")
            .json(&json!({"text": "echo once"}));
        send(request)
    }
}

scenario!(the_event_log: Followed::start =>
    takes_a_repeated_message_once,
    is_streamed_as_it_is_stored,
    knows_a_repeated_message_after_a_restart,
    resumes_after_the_last_event_seen,
    is_read_without_waking_the_sandbox,
    has_no_trace_of_a_refused_message,
);

fn takes_a_repeated_message_once(log: &Followed) {
    for _ in 0..2 {
        assert_eq!(log.send_the_message(), (202, r#"{"seq":1}"#.to_owned()));
    }
}

fn is_streamed_as_it_is_stored(log: &mut Followed) {
    let mut heard = String::new();
    while !(heard.contains("turn_ended") && heard.ends_with("\n\n")) {
        let chunk = RUNTIME.block_on(log.stream.chunk()).unwrap().unwrap();
        heard += str::from_utf8(&chunk).unwrap();
    }
    assert_eq!(parse_events(&heard), log.chat().events());
}

/// Returns the state that an event reports, or else its type.
fn state_or_type(event: &Value) -> String {
    let state = event["state"].as_str();
    state.or(event["type"].as_str()).unwrap().to_owned()
}

fn knows_a_repeated_message_after_a_restart(log: &Followed) {
    log.host.restart();
    assert_eq!(log.send_the_message().0, 202);

    let kinds: Vec<_> = log.chat().events().iter().map(state_or_type).collect();
    let one_turn = [
        "user_message",
        "turn_started",
        "starting",
        "awake",
        "agent_text",
        "turn_ended",
        resting_state(),
    ];
    assert_eq!(kinds, one_turn);
}

fn resumes_after_the_last_event_seen(log: &Followed) {
    let chat = log.chat();
    let request = chat.request("GET", "/events?follow=false");
    let (_, rest) = send(request.header("last-event-id", 4));
    assert_eq!(parse_events(&rest), chat.events()[4..]);
}

fn is_read_without_waking_the_sandbox(log: &Followed) {
    assert_eq!(
        log.host.sandbox(&log.chat.sandbox)["state"],
        resting_state()
    );
}

fn has_no_trace_of_a_refused_message(log: &Followed) {
    let chat = log.chat();
    let before = chat.events();
    for malformed in [json!({"text": " "}), json!({"txt": "hi"}), json!(7)] {
        assert_eq!(chat.post("/messages", malformed).0, 400);
    }
    let huge = json!({"text": "x".repeat(3_000_000)});
    assert_eq!(chat.post("/messages", huge).0, 413);
    assert_eq!(chat.events(), before);
}

scenario!(a_shell_turn: OneChat::with_shell =>
    turns_any_bytes_into_text,
    leaves_out_most_of_a_flood,
    refuses_a_nul_byte,
    has_run_to_its_end_despite_the_flood,
);

fn turns_any_bytes_into_text(fixture: &OneChat) {
    let script = r"printf 'a\342\230'; sleep 1; printf '\203b\377c\n\ndata: x'";
    let turn = fixture.chat().say(script);
    assert_eq!(turn.answer(), "a☃b\u{FFFD}c\n\ndata: x");
}

fn leaves_out_most_of_a_flood(fixture: &OneChat) {
    let turn = fixture.chat().say("yes | head -c 8000000; touch finished");
    assert!((1_000_000..1_200_000).contains(&turn.answer().len()));
    assert_has(&turn.notices(), "left out");
}

fn refuses_a_nul_byte(fixture: &OneChat) {
    assert_has(fixture.chat().say("nul \0 byte").error(), "nul byte");
}

fn has_run_to_its_end_despite_the_flood(fixture: &OneChat) {
    assert_eq!(fixture.chat().say("ls").answer(), "finished");
}

#[test]
fn cancel_stops_the_current_turn_only() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    let stubborn = chat.send("trap '' TERM; echo started; sleep 6000");
    let next = chat.send("pgrep sleep || echo gone");
    chat.wait_for(stubborn, "agent_text");

    let cancel = || chat.post("/cancel", json!({}));
    assert_eq!(cancel(), (202, json!({"seq": stubborn})));
    assert_eq!(chat.finish(stubborn).reason(), "cancelled");
    assert_eq!(chat.finish(next).answer(), "gone");
    assert_eq!(cancel(), (202, json!({"seq": null})));
}

scenario!(an_interrupted_turn: OneChat::with_shell =>
    runs_once_through_crashes_of_the_server,
    fails_if_its_vm_is_killed,
    fails_if_its_sandbox_is_forced_to_sleep,
    leaves_the_chat_usable,
);

fn runs_once_through_crashes_of_the_server(fixture: &OneChat) {
    let chat = fixture.chat();
    let script = "echo run >>runs
        for n in $(seq 200); do
            echo $n
            [ $n = 100 ] && until [ -e go ]; do sleep 0.1; done
            sleep 0.01
        done
        true";
    let long = chat.send(script);
    let queued = chat.send("cat runs");
    for moment in ["sandbox_state", "agent_text"] {
        chat.wait_for(long, moment);
        fixture.host.crash_and_restart();
    }
    chat.sh("touch go");
    assert_eq!(chat.finish(long).text(), numbered_lines(200));
    assert_eq!(chat.finish(queued).answer(), "run");
}

fn start_endless_turn(chat: &Chat) -> u64 {
    let turn = chat.send("echo started; sleep 6000");
    chat.wait_for(turn, "agent_text");
    turn
}

fn fails_if_its_vm_is_killed(fixture: &OneChat) {
    let chat = fixture.chat();
    let turn = start_endless_turn(&chat);
    kill(fixture.host.vmm_pid(&chat.sandbox));
    assert_has(chat.finish(turn).error(), "its VM ended unexpectedly");
}

fn fails_if_its_sandbox_is_forced_to_sleep(fixture: &OneChat) {
    let chat = fixture.chat();
    let turn = start_endless_turn(&chat);
    fixture.host.run(&["sleep", "--force", &chat.sandbox]).ok();
    assert_has(chat.finish(turn).error(), "it was put to sleep");
}

fn leaves_the_chat_usable(fixture: &OneChat) {
    assert_eq!(fixture.chat().say("cat runs").answer(), "run");
}

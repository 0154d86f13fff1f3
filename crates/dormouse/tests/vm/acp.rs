//! What we do when a harness misbehaves, which real ones will not do on demand. `harnesses.rs` has
//! the real ones.

use serde_json::Value;

use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::set_ups::OneChat;
use crate::support::{Host, assert_has, kill, runs_in_vms, scenario, string, wait_until};

/// Starts a server with the agent `agent`, whose harness does what each message says.
fn scripted_host() -> Host {
    let host = Host::start("");
    host.add_scripted_harness();
    host.cli("agent create agent --harness scripted").ok();
    host
}

fn scripted_chat() -> OneChat {
    OneChat::new(scripted_host(), "agent")
}

/// A chat whose turn waits for an approval.
struct Asking {
    host: Host,
    chat: ChatIds,
    turn: u64,
    request: Value,
}

impl Asking {
    fn start() -> Self {
        Self::on(scripted_host(), "agent")
    }

    fn with_short_idle_time() -> Self {
        let host = scripted_host();
        host.cli("agent create drowsy --harness scripted --idle 1s")
            .ok();
        Self::on(host, "drowsy")
    }

    fn on(host: Host, agent: &str) -> Self {
        let chat = Chat::new(&host, agent);
        let turn = chat.send("ask");
        let request = chat.wait_for(turn, "approval_requested");
        Self {
            chat: chat.ids(),
            host,
            turn,
            request,
        }
    }

    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    fn ask_again(&mut self) {
        self.turn = self.chat().send("ask");
        self.request = self.chat().wait_for(self.turn, "approval_requested");
    }

    /// Returns the status and the body of the response.
    fn answer(&self, option: &str) -> (u16, Value) {
        self.chat().answer(&self.request, option)
    }

    fn finish(&self) -> Turn {
        self.chat().finish(self.turn)
    }
}

scenario!(an_approval: Asking::start =>
    says_what_is_asked,
    is_listed_with_its_chat,
    refuses_an_option_that_was_not_offered,
    takes_exactly_one_answer,
    passes_its_answer_to_the_harness,
    has_its_tool_call_in_the_log,
    is_answered_at_the_cli,
    comes_from_a_harness_whose_files_are_read_only,
    is_granted_at_once_to_a_trusted_agent,
);

fn says_what_is_asked(asking: &Asking) {
    assert_eq!(asking.request["title"], "Write");
    assert_eq!(asking.request["detail"], "touch note");
}

fn is_listed_with_its_chat(asking: &Asking) {
    let chats = asking.host.json(&["chats", "ls"]);
    let listed = &chats[0]["approvals"][0];
    assert_eq!(listed["approval"], asking.request["approval"]);
}

fn refuses_an_option_that_was_not_offered(asking: &Asking) {
    assert_eq!(asking.answer("maybe").0, 400);
}

fn takes_exactly_one_answer(asking: &Asking) {
    assert_eq!(asking.answer("nope").0, 204);
    assert_eq!(asking.answer("sure").0, 409);
}

fn passes_its_answer_to_the_harness(asking: &Asking) {
    let turn = asking.finish();
    assert_eq!(turn.answer(), "nope");
    assert_eq!(turn.all("approval_resolved", "option"), ["nope"]);
}

fn has_its_tool_call_in_the_log(asking: &Asking) {
    let turn = asking.finish();
    assert_eq!(turn.all("tool_call", "id"), ["t1"]);
    assert_eq!(turn.all("tool_result", "id"), ["t1"]);
}

fn is_answered_at_the_cli(asking: &Asking) {
    let typed = b"what?\ny\n";
    let ran = asking.host.pipe(&["chat", "agent", "-m", "ask"], typed);
    assert_eq!(ran.ok(), "sure");
}

fn comes_from_a_harness_whose_files_are_read_only(asking: &Asking) {
    let chat = asking.chat();
    chat.sh("test -r /opt/harness/harness.py && ! sudo touch /opt/harness/new");
}

fn is_granted_at_once_to_a_trusted_agent(asking: &Asking) {
    let host = &asking.host;
    let create = "agent create trusted --harness scripted --approve auto";
    host.cli(create).ok();
    let turn = Chat::new(host, "trusted").say("ask");
    assert_eq!(turn.answer(), "sure");
    assert_eq!(turn.all("approval_resolved", "option"), ["sure"]);
}

scenario!(an_open_approval: Asking::start =>
    outlives_the_server,
    expires_with_the_harness,
    takes_no_answer_once_expired,
    leaves_the_session_usable_once_expired,
);

fn outlives_the_server(asking: &Asking) {
    asking.host.crash_and_restart();
    assert_eq!(asking.answer("allow_once").0, 204);
    let turn = asking.finish();
    assert_eq!(turn.answer(), "sure");
    assert_eq!(turn.all("approval_requested", "title").len(), 1);
}

fn expires_with_the_harness(asking: &mut Asking) {
    asking.ask_again();
    asking.chat().sh("pkill -KILL python3");
    let turn = asking.finish();
    assert_has(turn.error(), "scripted ended with signal 9");
    assert_eq!(turn.all("approval_resolved", "outcome"), ["expired"]);
}

fn takes_no_answer_once_expired(asking: &Asking) {
    let (_, refusal) = asking.answer("sure");
    assert_has(&string(&refusal["message"]), "expired");
}

fn leaves_the_session_usable_once_expired(asking: &Asking) {
    let turn = asking.chat().say("hello");
    assert_eq!(turn.answer(), "remembers ['ask'], told ''");
}

scenario!(an_approval_that_waits_long if runs_in_vms: Asking::with_short_idle_time =>
    lets_its_sandbox_sleep,
    wakes_its_sandbox_when_answered,
    expires_when_its_sandbox_goes_cold,
);

fn lets_its_sandbox_sleep(asking: &Asking) {
    asking.host.wait_for_state(&asking.chat.sandbox, "asleep");
}

fn wakes_its_sandbox_when_answered(asking: &Asking) {
    asking.host.restart();
    assert_eq!(asking.answer("allow_once").0, 204);
    let turn = asking.finish();
    assert_eq!(turn.answer(), "sure");
    assert_eq!(turn.notices(), "");
    assert_eq!(
        turn.all("sandbox_state", "state"),
        ["starting", "awake", "asleep", "starting", "awake"]
    );
}

fn expires_when_its_sandbox_goes_cold(asking: &mut Asking) {
    asking.ask_again();
    asking.host.wait_for_state(&asking.chat.sandbox, "asleep");
    asking.chat().go_cold();
    let turn = asking.finish();
    assert_eq!(turn.all("approval_resolved", "outcome"), ["expired"]);
}

#[test]
fn an_answer_streams_through_a_server_crash_with_no_gap_or_repeat() {
    let host = scripted_host();
    let chat = Chat::new(&host, "agent");
    let turn = chat.send("count");
    for _ in 0..2 {
        chat.wait_for(turn, "agent_text");
        host.crash_and_restart();
    }
    chat.sh("touch go");

    let numbers: String = (0..200).map(|number| format!("{number} ")).collect();
    assert_eq!(chat.finish(turn).answer(), format!("{numbers}done"));
    assert_eq!(chat.say("hello").answer(), "remembers ['count'], told ''");
}

/// Sends `message`, reloads the server once half of the answer has come, and lets the turn end.
fn say_across_a_reload(chat: &Chat, message: &str) -> Turn {
    let turn = chat.send(message);
    wait_until("half an answer", || {
        chat.events().iter().any(|event| event["text"] == "half")
    });
    chat.host.run(&["reload"]).ok();
    chat.sh("touch go");
    chat.finish(turn)
}

#[test]
fn a_discarded_answer_is_left_out_of_the_history_for_a_new_session() {
    let host = scripted_host();
    let chat = Chat::new(&host, "agent");
    assert_eq!(say_across_a_reload(&chat, "stumble").answer(), "kept whole");

    chat.sh("rm sessions/*");
    assert_has(&chat.say("hello").answer(), r"You: kept whole\n");
}

#[test]
fn an_answer_without_streaming_replaces_the_half_from_before_a_reload() {
    let host = scripted_host();
    let turn = say_across_a_reload(&Chat::new(&host, "agent"), "fall back");
    assert_eq!(turn.answer(), "half and half!");
    let discards = turn.all("answer_discarded", "type");
    assert!(!discards.is_empty(), "{turn:#?}");
}

#[test]
fn a_finished_message_stays_when_the_reply_breaks_off_after_it() {
    let host = scripted_host();
    let turn = Chat::new(&host, "agent").say("stumble between messages");
    assert_eq!(turn.answer(), "kept whole");
}

#[test]
fn a_turn_that_has_ended_survives_its_vm_being_killed() {
    let host = scripted_host();
    let chat = Chat::new(&host, "agent");
    chat.say("write this").answer();
    kill(host.vmm_pid(&chat.sandbox));
    host.wait_for_state(&chat.sandbox, "failed");

    let turn = chat.say("hello");
    assert_eq!(turn.answer(), "remembers ['write this'], told ''");
    assert_eq!(turn.notices(), "");
    assert_eq!(chat.sh("cat written"), "write this");
}

scenario!(a_resume_that_goes_wrong: chat_with_two_turns =>
    repeats_nothing_that_the_harness_replays,
    falls_back_with_a_notice_if_the_harness_hangs,
    retells_the_history_if_the_harness_has_forgotten,
    retells_the_history_only_once,
);

fn chat_with_two_turns() -> OneChat {
    let fixture = scripted_chat();
    for _ in 0..2 {
        fixture.chat().say("first").answer();
    }
    fixture
}

/// Runs a turn after a cold boot, with the harness going wrong in the way that `mode` names.
fn resume_in_mode(chat: &Chat, mode: &str) -> Turn {
    chat.sh(&format!("echo {mode} >mode"));
    chat.go_cold();
    chat.say(mode)
}

fn repeats_nothing_that_the_harness_replays(fixture: &OneChat) {
    let turn = resume_in_mode(&fixture.chat(), "replays");
    assert_eq!(turn.answer(), "remembers ['first', 'first'], told ''");
}

fn falls_back_with_a_notice_if_the_harness_hangs(fixture: &OneChat) {
    let turn = resume_in_mode(&fixture.chat(), "hangs");
    assert_eq!(
        turn.answer(),
        "remembers ['first', 'first', 'replays'], told ''"
    );
    assert_has(
        &turn.notices(),
        "did not answer `session/resume` within 20 s",
    );
}

fn retells_the_history_if_the_harness_has_forgotten(fixture: &OneChat) {
    for mode in ["forgets", "forgets-later"] {
        let turn = resume_in_mode(&fixture.chat(), mode);
        assert_has(&turn.notices(), "forgotten");
        assert!(turn.answer().starts_with("remembers [], told"), "{turn:#?}");
        assert_has(&turn.answer(), r"User: first\nYou: remembers []");
    }
}

fn retells_the_history_only_once(fixture: &OneChat) {
    let turn = fixture.chat().say("hello");
    assert_eq!(turn.answer(), "remembers ['forgets-later'], told ''");
}

scenario!(an_unruly_harness: scripted_chat =>
    has_its_garbage_reported,
    may_split_a_character_between_writes,
    has_its_crash_reported,
    is_cancelled_while_it_works,
    is_cancelled_while_it_asks,
    is_ended_if_it_ignores_a_cancel,
    is_ended_if_it_does_not_read_its_input,
    keeps_its_session_through_all_that,
    has_a_long_answer_cut_into_events,
    is_reported_if_its_program_is_missing,
    is_refused_if_it_is_not_installed,
);

fn has_its_garbage_reported(fixture: &OneChat) {
    let turn = fixture.chat().say("garbage");
    assert_eq!(turn.answer(), "-32601");
    assert_eq!(
        turn.notices(),
        "the harness printed something that is not ACP: Loading...\n\
         the harness printed a line of over 4 MiB, which is left out"
    );
}

fn may_split_a_character_between_writes(fixture: &OneChat) {
    assert_eq!(fixture.chat().say("split").answer(), "☃!");
}

fn has_its_crash_reported(fixture: &OneChat) {
    assert_eq!(
        fixture.chat().say("crash").error(),
        "scripted ended with exit status 1: the harness fell over"
    );
}

/// Sends `message`, and cancels its turn at the first event of this kind.
#[track_caller]
fn cancel_at(chat: &Chat, message: &str, kind: &str) -> Turn {
    let turn = chat.send(message);
    chat.wait_for(turn, kind);
    chat.host.run(&["chats", "cancel", &chat.id]).ok();
    let turn = chat.finish(turn);
    assert_eq!(turn.reason(), "cancelled");
    turn
}

fn is_cancelled_while_it_works(fixture: &OneChat) {
    let turn = cancel_at(&fixture.chat(), "wait", "agent_text");
    assert!(turn.all("approval_resolved", "outcome").is_empty());
    assert_eq!(turn.notices(), "");
}

fn is_cancelled_while_it_asks(fixture: &OneChat) {
    let turn = cancel_at(&fixture.chat(), "ask", "approval_requested");
    assert_eq!(turn.all("approval_resolved", "outcome"), ["cancelled"]);
    assert_eq!(turn.notices(), "");
}

fn is_ended_if_it_ignores_a_cancel(fixture: &OneChat) {
    let turn = cancel_at(&fixture.chat(), "hang", "agent_text");
    assert!(turn.all("approval_resolved", "outcome").is_empty());
    assert_eq!(
        turn.notices(),
        "the harness did not stop when it was asked to, so it was ended"
    );
}

fn is_ended_if_it_does_not_read_its_input(fixture: &OneChat) {
    assert_has(fixture.chat().say("nag").error(), "does not read its input");
}

fn keeps_its_session_through_all_that(fixture: &OneChat) {
    assert_eq!(
        fixture.chat().say("hello").answer(),
        "remembers ['garbage', 'split', 'wait', 'ask'], told ''"
    );
}

fn has_a_long_answer_cut_into_events(fixture: &OneChat) {
    let turn = fixture.chat().say("long");
    assert!(turn.answer() == "é".repeat(100_000));
    assert_eq!(turn.all("agent_text", "text").len(), 4);
}

fn is_reported_if_its_program_is_missing(fixture: &OneChat) {
    let host = &fixture.host;
    host.cli("harness add absent --dir files -- no-such-program")
        .ok();
    host.cli("agent create broken --harness absent").ok();
    host.cli("chat broken -m hello")
        .fails("`no-such-program`: command not found");
}

fn is_refused_if_it_is_not_installed(fixture: &OneChat) {
    let ran = fixture.host.cli("agent create other --harness codex");
    ran.fails("dormouse harness install codex");
}

#[test]
fn a_resting_harness_gets_a_secret_that_was_made_after_it_started() {
    let host = scripted_host();
    host.set_secret("KEY", "api.test", "value");
    host.cli("agent create keyed --harness scripted --secret KEY")
        .ok();
    host.cli("secret rm KEY").ok();
    let chat = Chat::new(&host, "keyed");
    assert_eq!(chat.say("key").answer(), "none");

    host.set_secret("KEY", "api.test", "value");
    let placeholder = string(&host.json(&["secret", "ls"])[0]["placeholder"]);
    assert_eq!(chat.say("key").answer(), placeholder);
    assert_eq!(chat.sh("pgrep -c python3"), "1");
}

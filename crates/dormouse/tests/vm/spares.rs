//! A new chat finds its harness running, in a sandbox that was made ahead for it alone.

use std::fs;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds};
use crate::support::host::send;
use crate::support::{
    Host, assert_has, eventually, names_in, only_in_vms, parse_json, runs_in_vms, scenario, string,
    wait_until,
};

fn add_harness_that_starts_ahead(host: &Host) {
    host.cli("template build base").ok();
    host.add_scripted_harness_with(&["--start-ahead"]);
}

/// Adds the agent `agent`, which has the secret `KEY`, and waits for its first spare.
fn with_spare(host: Host) -> Host {
    add_harness_that_starts_ahead(&host);
    host.set_secret("KEY", "api.test", "a-first-value");
    host.cli("agent create agent --harness scripted --secret KEY")
        .ok();
    host.wait_for_spare();
    host
}

/// Returns what the harness knows of itself: when it `started`, its `session`, and its `sandbox`.
fn introduce(chat: &Chat) -> Value {
    let turn = chat.say("introduce");
    assert_eq!(turn.notices(), "");
    parse_json(&turn.answer())
}

/// A chat with the agent `agent`.
struct NewChat {
    ids: ChatIds,
    /// When the chat was asked for, in seconds since the epoch.
    asked_at: f64,
}

impl NewChat {
    fn open(host: &Host) -> Self {
        let asked_at = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let ids = Chat::new(host, "agent").ids();
        Self { ids, asked_at }
    }

    /// Whether the harness that gave this introduction was running before the chat was asked for.
    fn was_started_ahead(&self, introduction: &Value) -> bool {
        introduction["started"].as_f64().unwrap() < self.asked_at
    }
}

/// A server that keeps a spare, and what the scenario has learned of its first chat so far.
struct Spares {
    host: Host,
    first: Option<NewChat>,
    first_session: Value,
}

impl Spares {
    fn start() -> Self {
        Self {
            host: with_spare(Host::start("")),
            first: None,
            first_session: Value::Null,
        }
    }

    fn first(&self) -> &NewChat {
        self.first.as_ref().unwrap()
    }

    fn first_chat(&self) -> Chat<'_> {
        self.first().ids.on(&self.host)
    }
}

scenario!(a_spare if runs_in_vms: Spares::start =>
    is_not_listed,
    has_no_machine,
    goes_to_a_new_chat_even_after_a_restart,
    is_replaced_during_a_long_turn,
    has_its_harness_started_ahead,
    has_the_agents_secrets,
    has_had_no_other_chat,
    keeps_its_session_through_a_cold_boot,
    has_its_harness_replaced_if_that_missed_a_change,
);

fn is_not_listed(spares: &Spares) {
    assert_eq!(spares.host.json(&["ls"]), json!([]));
}

fn has_no_machine(spares: &Spares) {
    assert_eq!(spares.host.machine_pids_in(""), [0; 0]);
}

fn goes_to_a_new_chat_even_after_a_restart(spares: &mut Spares) {
    spares.host.restart();
    let chat = NewChat::open(&spares.host);
    assert_eq!(spares.host.sandbox(&chat.ids.sandbox)["state"], "asleep");
    spares.first = Some(chat);
}

fn is_replaced_during_a_long_turn(spares: &Spares) {
    let chat = spares.first_chat();
    let turn = chat.send("wait");
    chat.wait_for(turn, "agent_text");
    spares.host.wait_for_spare();
    chat.post("/cancel", json!({}));
    chat.finish(turn);
}

fn has_its_harness_started_ahead(spares: &mut Spares) {
    let introduction = introduce(&spares.first_chat());
    assert!(spares.first().was_started_ahead(&introduction));
    assert_eq!(introduction["sandbox"], spares.first().ids.sandbox);
    spares.first_session = introduction["session"].clone();
}

fn has_the_agents_secrets(spares: &Spares) {
    let chat = spares.first_chat();
    assert_eq!(chat.say("key").answer(), chat.sh("echo $KEY"));
}

fn has_had_no_other_chat(spares: &Spares) {
    spares.host.wait_for_spare();
    let second = NewChat::open(&spares.host);
    let chat = second.ids.on(&spares.host);
    assert_has(&chat.say("hello").answer(), "remembers []");

    let introduction = introduce(&chat);
    assert!(second.was_started_ahead(&introduction));
    assert_ne!(introduction["session"], spares.first_session);
}

fn keeps_its_session_through_a_cold_boot(spares: &Spares) {
    let chat = spares.first_chat();
    chat.go_cold();
    assert_eq!(introduce(&chat)["session"], spares.first_session);
}

fn has_its_harness_replaced_if_that_missed_a_change(spares: &Spares) {
    spares.host.wait_for_spare();
    let third = NewChat::open(&spares.host);
    let chat = third.ids.on(&spares.host);
    chat.sh("echo changed >settings");
    assert!(!third.was_started_ahead(&introduce(&chat)));
    assert_eq!(chat.sh("pgrep -cf 'harness[.]py'"), "1");
}

/// The fault that holds up the making of a spare, at its sleep.
const FAULT: &str = "faults/sleep.frozen";

scenario!(the_making_of_a_spare if runs_in_vms: spare_with_ram_for_one_machine =>
    serves_no_other_user,
    leaves_nothing_if_the_server_crashes,
    starts_again_when_a_secret_is_made_anew,
    is_thrown_away_if_its_agent_is_deleted,
    gives_way_to_a_sandbox,
);

fn spare_with_ram_for_one_machine() -> Host {
    with_spare(Host::stopped_for_faults("[limits]\nram = '2GiB'").started())
}

/// Makes a request with a user's key, which must create something.
#[track_caller]
fn create_as(host: &Host, key: &str, path: &str, body: Value) -> Value {
    let (status, text) = send(host.request("POST", path).bearer_auth(key).json(&body));
    assert_eq!(status, 201, "{text}");
    parse_json(&text)
}

fn create_agent_as(host: &Host, key: &str) {
    let agent = json!({"name": "agent", "harness": "scripted"});
    create_as(host, key, "/api/v1/agents", agent);
}

/// Opens a chat with the user's agent, and says whether its sandbox came from a spare.
fn new_chat_gets_a_spare(host: &Host, key: &str) -> bool {
    let chat = create_as(host, key, "/api/v1/agents/agent/chats", json!({}));
    let folder = host.home.join("sandboxes").join(string(&chat["sandbox"]));
    folder.join("ram").exists()
}

fn wait_for_the_fault(host: &Host) {
    wait_until("a spare to reach its sleep", || {
        fs::read_to_string(host.folder.join(FAULT)).unwrap() == "waiting"
    });
}

fn serves_no_other_user(host: &Host) {
    let key = host.cli("user add other").ok();
    host.write(FAULT, "wait");
    create_agent_as(host, &key);
    assert!(!new_chat_gets_a_spare(host, &key));
}

/// It is the other user's spare that is being made.
fn leaves_nothing_if_the_server_crashes(host: &Host) {
    wait_for_the_fault(host);
    host.crash_server();
    fs::remove_file(host.folder.join(FAULT)).unwrap();
    host.up();
    wait_until("its machine to end", || host.machine_pids_in("").is_empty());
    assert_eq!(host.metric("dormouse_spares"), 1.0);
}

/// The new secret has another placeholder than the one that the spare has.
fn starts_again_when_a_secret_is_made_anew(host: &Host) {
    host.write(FAULT, "wait");
    host.cli("secret rm KEY").ok();
    host.set_secret("KEY", "api.test", "a-second-value");
    assert!(!new_chat_gets_a_spare(host, &host.key()));
    wait_for_the_fault(host);
}

fn is_thrown_away_if_its_agent_is_deleted(host: &Host) {
    host.cli("agent rm agent").ok();
    fs::remove_file(host.folder.join(FAULT)).unwrap();
    wait_until("the spare to be finished", || {
        host.server_log()
            .matches("a spare sandbox is ready")
            .count()
            == 2
    });
    wait_until("the spare to go", || host.metric("dormouse_spares") == 0.0);
}

fn gives_way_to_a_sandbox(host: &Host) {
    host.cli("agent create next --harness scripted").ok();
    wait_until("a spare to be started", || {
        !host.machine_pids_in("sandboxes").is_empty()
    });
    host.cli("create box").ok();
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn a_new_server_replaces_a_spare_that_no_longer_fits() {
    only_in_vms!("saved RAM");
    let host = with_spare(Host::start("[vmm]\nsave_ram = 'full'"));
    let current_spare = || names_in(&host.home.join("spares")).into_iter().next();
    let outdated = current_spare().unwrap();
    host.cli("down").ok();

    // This changes the platform's version, as an upgrade does.
    host.configure("[vmm]\nsave_ram = 'changed'");
    host.up();
    let renewed = eventually("a new spare", || {
        current_spare().filter(|spare| *spare != outdated)
    });
    assert_eq!(Chat::new(&host, "agent").sandbox, renewed);
}

#[test]
fn no_spare_is_made_that_its_owner_could_not_wake() {
    only_in_vms!("saved RAM");
    let host = Host::start("");
    add_harness_that_starts_ahead(&host);
    let key = host.cli("user add ada").ok();
    host.cli("user quota ada --ram 1G").ok();
    create_agent_as(&host, &key);

    wait_until("the refusal", || {
        host.server_log().contains("larger than its owner's quota")
    });
    assert_eq!(host.metric("dormouse_spares"), 0.0);
}

//! Leases on a profile, and what a profile keeps through releases, crashes and restarts.

use serde_json::{Value, json};

use super::agent::{Agent, SCHEDULER};
use super::{Browsing, browser_sandboxes, can_run_containers};
use crate::support::host::Ran;
use crate::support::{Host, args, assert_has, scenario, wait_until};
use crate::tools::{call, spawn_tools};

const SITES: [&str; 2] = ["shop.test", "id.test"];

fn id(lease: &Value) -> &str {
    lease["lease_id"].as_str().unwrap()
}

/// Opens a site's page that reports its cookie, local storage and IndexedDB, and returns its text.
/// Unless `name` is empty, the page first logs in by storing that name in each.
fn read_storage(agent: &Agent, lease: &Value, site: &str, name: &str) -> String {
    let browse = |words: &[&str]| {
        agent
            .browse(&[words, &["--lease", id(lease)]].concat())
            .ok()
    };
    // A change of the fragment alone would not load the page again.
    browse(&["navigate", &format!("{site}/second")]);
    browse(&["navigate", &format!("{site}/state#{name}")]);
    browse(&["wait", "--text", "Found:"]);
    browse(&["read"])
}

fn storage_of(name: &str) -> String {
    format!("Found: who={name} {name} {name} secret.")
}

#[track_caller]
fn log_in(agent: &Agent, lease: &Value, site: &str, name: &str) {
    assert_has(&read_storage(agent, lease, site, name), &storage_of(name));
}

#[track_caller]
fn assert_logged_in(agent: &Agent, lease: &Value, site: &str, name: &str) {
    assert_has(&read_storage(agent, lease, site, ""), &storage_of(name));
}

#[track_caller]
fn assert_logged_out(agent: &Agent, lease: &Value, site: &str) {
    let empty = "Found: undefined undefined undefined.";
    assert_has(&read_storage(agent, lease, site, ""), empty);
}

fn wait_for_no_lease(host: &Host) {
    wait_until("every lease to end", || {
        host.json(&["browser", "ls"]) == json!([])
    });
}

scenario!(
    five_leases_on_a_profile if can_run_containers: acquire_five_leases =>
    have_one_writer,
    each_have_a_sandbox,
    leave_no_room_for_a_sixth,
    must_be_told_apart_by_id,
    are_of_no_use_to_another_agent,
    keep_the_profile_from_being_removed,
    are_extended_within_a_limit,
    do_not_see_each_others_logins,
    pass_to_those_who_wait_in_order,
    pass_on_only_the_writers_logins,
    end_with_their_chat,
);

struct FiveLeases {
    browsing: Browsing,
    writer: Value,
    readers: [Value; 4],
    /// The lease that follows `writer`, once that has been released.
    next_writer: Value,
    /// The handle of an acquisition that is still waiting then.
    last_in_line: String,
}

impl FiveLeases {
    fn agent(&self) -> Agent<'_> {
        self.browsing.agent()
    }

    /// Asks for a lease without waiting for it, and returns the call's handle.
    fn join_queue(&self, mode: &str) -> String {
        let Browsing { host, chat, .. } = &self.browsing;
        let words = [
            SCHEDULER, "acquire", "--mode", mode, "--wait", "1", "--json",
        ];
        let printed = Ran::of(spawn_tools(host, &chat.sandbox, &words)).stdout;
        let pending: Value = serde_json::from_str(&printed).unwrap();
        pending["handle"].as_str().unwrap().to_owned()
    }

    fn release(&self, lease: &Value) -> Value {
        self.agent()
            .json(&[SCHEDULER, "release", "--lease", id(lease)])
    }
}

fn acquire_five_leases() -> FiveLeases {
    let browsing = Browsing::trusted();
    let writer = browsing.agent().json(&[SCHEDULER, "list"])["leases"][0].clone();
    let readers = std::array::from_fn(|_| browsing.agent().acquire(&["--profile", "Default"]));
    FiveLeases {
        browsing,
        writer,
        readers,
        next_writer: Value::Null,
        last_in_line: String::new(),
    }
}

fn have_one_writer(leases: &FiveLeases) {
    assert_eq!(leases.writer["writable"], true);
    for reader in &leases.readers {
        assert_eq!(*reader, json!({"lease_id": id(reader), "writable": false}));
    }
}

fn each_have_a_sandbox(leases: &FiveLeases) {
    assert_eq!(browser_sandboxes(&leases.browsing.host).len(), 5);
}

fn leave_no_room_for_a_sixth(leases: &FiveLeases) {
    let sixth = leases
        .agent()
        .run(&[SCHEDULER, "acquire", "--timeout", "0"]);
    sixth.fails("it takes 5 leases");
}

fn must_be_told_apart_by_id(leases: &FiveLeases) {
    leases.agent().browse(&["read"]).fails("you have 5 leases");
}

fn are_of_no_use_to_another_agent(leases: &FiveLeases) {
    let other = Agent::create(&leases.browsing.host, "other", &[]);
    let writer = id(&leases.writer);

    other
        .browse(&["read", "--lease", writer])
        .fails("you have no lease");
    other
        .run(&[SCHEDULER, "release", "--lease", writer])
        .fails("you have no lease");
}

fn keep_the_profile_from_being_removed(leases: &FiveLeases) {
    leases
        .browsing
        .host
        .run(&["browser", "rm", "default"])
        .fails("is in use");
}

fn are_extended_within_a_limit(leases: &FiveLeases) {
    let agent = leases.agent();
    let extend = format!("{SCHEDULER} extend --lease {}", id(&leases.writer));

    let too_long = agent.run(&args(&format!("{extend} --minutes 999")));
    too_long.fails("from 1 to 120 minutes");

    let extended = agent.json(&args(&format!("{extend} --minutes 60")));
    assert!(extended["expires_at"].as_str() > leases.writer["expires_at"].as_str());
}

fn do_not_see_each_others_logins(leases: &FiveLeases) {
    let agent = leases.agent();
    for site in SITES {
        log_in(&agent, &leases.writer, site, "ada");
    }

    assert_logged_out(&agent, &leases.readers[0], "shop.test");
    log_in(&agent, &leases.readers[0], "shop.test", "mallory");
}

fn pass_to_those_who_wait_in_order(leases: &mut FiveLeases) {
    let agent = leases.agent();
    let wants_to_write = leases.join_queue("write");
    let second = leases.join_queue("any");
    let third = leases.join_queue("any");

    // A reader's place is of no use to the first in line, so the second gets it.
    assert_eq!(leases.release(&leases.readers[0])["saved"], false);
    assert_eq!(agent.json(&["async", "wait", &second])["writable"], false);

    assert_eq!(leases.release(&leases.writer)["saved"], true);
    let next_writer = agent.json(&["async", "wait", &wants_to_write]);
    assert_eq!(next_writer["writable"], true);

    let still_waiting = agent.run(&["async", "wait", &third, "--timeout", "0"]);
    assert_eq!(still_waiting.code, 75);
    leases.next_writer = next_writer;
    leases.last_in_line = third;
}

fn pass_on_only_the_writers_logins(leases: &FiveLeases) {
    let agent = leases.agent();
    for site in SITES {
        assert_logged_in(&agent, &leases.next_writer, site, "ada");
    }

    let with_old_lease = agent.browse(&["read", "--lease", id(&leases.writer)]);
    with_old_lease.fails("it was released, and its profile is saved");
    let profiles = leases.browsing.host.json(&["browser", "profiles"]);
    assert_eq!(profiles[0]["sites"], json!(["id.test", "shop.test"]));
}

fn end_with_their_chat(leases: &FiveLeases) {
    let Browsing { host, chat, .. } = &leases.browsing;
    leases.release(&leases.readers[1]);
    leases
        .agent()
        .json(&["async", "wait", &leases.last_in_line]);

    host.run(&["chats", "rm", &chat.id]).ok();

    wait_for_no_lease(host);
    assert!(browser_sandboxes(host).is_empty());
    host.run(&["browser", "rm", "default"]).ok();
    assert_eq!(host.json(&["browser", "profiles"]), json!([]));
}

scenario!(
    a_profile if can_run_containers: log_in_as_ada =>
    is_saved_when_the_server_stops,
    stays_as_it_was_when_its_browser_is_lost,
    stays_as_it_was_after_a_crash_while_it_is_saved,
    shares_no_login_with_another_profile,
);

/// A trusted agent whose lease has logged in to `shop.test`.
fn log_in_as_ada() -> Browsing {
    let browsing = Browsing::trusted();
    let leases = browsing.host.json(&["browser", "ls"]);
    log_in(&browsing.agent(), &leases[0], "shop.test", "ada");
    browsing
}

/// Acquires a lease, asserts that the profile has Ada's login, and replaces that with Bob's.
#[track_caller]
fn find_ada_then_log_in_as_bob(agent: &Agent) {
    let lease = agent.acquire(&[]);
    assert_logged_in(agent, &lease, "shop.test", "ada");
    log_in(agent, &lease, "shop.test", "bob");
}

fn is_saved_when_the_server_stops(browsing: &Browsing) {
    browsing.host.restart();
    find_ada_then_log_in_as_bob(&browsing.agent());
}

fn stays_as_it_was_when_its_browser_is_lost(browsing: &Browsing) {
    let host = &browsing.host;
    let agent = browsing.agent();
    let leases = host.json(&["browser", "ls"]);

    host.run(&["rm", &browser_sandboxes(host)[0]]).ok();

    wait_for_no_lease(host);
    let with_lost_lease = agent.browse(&["read", "--lease", id(&leases[0])]);
    with_lost_lease.fails("the profile stays as it was before this lease");
    let events = json!(agent.chat.events()).to_string();
    assert_has(
        &events,
        "on `default` has ended, and the profile stays as it was",
    );
    find_ada_then_log_in_as_bob(&agent);
}

fn stays_as_it_was_after_a_crash_while_it_is_saved(browsing: &Browsing) {
    let host = &browsing.host;
    host.write("faults/browser.saving", "crash");

    assert_ne!(call(host, &[SCHEDULER, "release"]).code, 0);

    host.recover();
    wait_until("the sandbox's end", || browser_sandboxes(host).is_empty());
    find_ada_then_log_in_as_bob(&browsing.agent());
}

fn shares_no_login_with_another_profile(browsing: &Browsing) {
    let agent = browsing.agent();
    let lease = agent.acquire(&["--profile", "work"]);
    assert_logged_out(&agent, &lease, "shop.test");
}

#[test]
#[ignore = "it waits a minute"]
fn a_lease_that_expires_saves_its_profile_for_the_next_in_line() {
    if !can_run_containers() {
        return;
    }
    let browsing = log_in_as_ada();
    let agent = browsing.agent();
    let expiring = agent.json(&[SCHEDULER, "extend", "--minutes", "1"]);

    let next = agent.acquire(&["--mode", "write"]);

    assert_logged_in(&agent, &next, "shop.test", "ada");
    let with_old_lease = agent.browse(&["read", "--lease", id(&expiring)]);
    with_old_lease.fails("it has expired, and its profile is saved");
}

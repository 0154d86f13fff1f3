//! What forgetting changes, and what it leaves.

use serde_json::{Value, json};

use super::{add_note, as_person, end_user_status, is_anywhere, memory, note, search, status};
use crate::support::chat::{Chat, ChatIds};
use crate::support::host::send;
use crate::support::{Host, args, assert_has, assert_lacks, column, scenario};
use crate::tools::{agent, call, with_model};

/// Forgets a text without being asked to confirm, and returns the report.
fn forget(host: &Host, text: &str) -> Value {
    host.json(&["memory", "forget", "--text", text, "--yes"])
}

scenario!(
    forgetting_several_texts: forget_names_and_numbers =>
    replaces_only_whole_words,
    replaces_a_text_that_was_cut_short,
    updates_the_search_index,
    leaves_a_binary_file_as_it_is,
    counts_the_places,
    names_the_file_that_it_cannot_change,
);

const PICTURE: &[u8] = b"\xff\xd8\xff\xe0\0\x10JFIF Tom \xff\xd9";

struct Forgotten {
    host: Host,
    report: Value,
}

fn forget_names_and_numbers() -> Forgotten {
    let host = Host::start("");
    host.make_folder("notes");
    host.write("notes/picture.jpg", PICTURE);
    host.write(
        "notes/lunch.md",
        "Tom had a tomato at 12 Baker\nStreet with Иван Петров.\n",
    );
    memory(&host, &["import", "notes"]).ok();
    add_note(
        &host,
        "timeline/raw/cut.md",
        "Tim pays with 4111 1111 1111 123…\n",
    );

    let texts = [
        "Tom",
        "Tim",
        "12 Baker Street",
        "иван петров",
        "4111 1111 1111 1234",
    ];
    let (_, report) = host.api("POST", "/api/v1/memory/forget", json!({"texts": texts}));
    Forgotten { host, report }
}

fn replaces_only_whole_words(forgotten: &Forgotten) {
    let expected = "[forgotten] had a tomato at [forgotten]\n[forgotten] with [forgotten].\n";
    assert_eq!(note(&forgotten.host, "lunch"), expected);
}

fn replaces_a_text_that_was_cut_short(forgotten: &Forgotten) {
    let text = note(&forgotten.host, "timeline/raw/cut.md");
    assert_eq!(text, "[forgotten] pays with [forgotten]…\n");
}

fn updates_the_search_index(forgotten: &Forgotten) {
    assert!(search(&forgotten.host, "baker").is_empty());
}

fn leaves_a_binary_file_as_it_is(forgotten: &Forgotten) {
    let compare = "./dormouse memory clone after; cmp notes/picture.jpg after/picture.jpg";
    as_person(&forgotten.host, compare).ok();
}

fn counts_the_places(forgotten: &Forgotten) {
    assert_eq!(forgotten.report["places"], 5);
}

fn names_the_file_that_it_cannot_change(forgotten: &Forgotten) {
    assert_has(&forgotten.report["beyond_reach"].to_string(), "picture.jpg");
}

scenario!(
    before_it_is_confirmed: remember_lunch =>
    a_dry_run_only_shows_the_places,
    a_no_on_a_terminal_changes_nothing,
    a_yes_on_a_terminal_forgets,
);

fn remember_lunch() -> Host {
    let host = Host::start("");
    add_note(&host, "lunch.md", "Lunch with Tom.\n");
    host
}

/// Runs `memory forget` on a terminal, gives `reply` to its question, and returns what it prints.
fn forget_on_a_terminal(host: &Host, reply: &str) -> String {
    let forget = "./dormouse memory forget --text Tom";
    let script = format!("echo {reply} | SHELL=/bin/sh script -qc '{forget}' /dev/null");
    as_person(host, &script).stdout
}

fn a_dry_run_only_shows_the_places(host: &Host) {
    let head = status(host, "head");

    let preview = host.json(&["memory", "forget", "--text", "tom", "--dry-run"]);

    let expected =
        json!([{"kind": "note", "name": "lunch.md", "places": 1, "sample": "Lunch with Tom."}]);
    assert_eq!(preview["changes"], expected);
    assert_eq!(status(host, "head"), head);
}

fn a_no_on_a_terminal_changes_nothing(host: &Host) {
    assert_has(&forget_on_a_terminal(host, "n"), "1 place would change");
    assert_eq!(note(host, "lunch"), "Lunch with Tom.\n");
}

fn a_yes_on_a_terminal_forgets(host: &Host) {
    assert_has(&forget_on_a_terminal(host, "y"), "1 place changed");
    assert_eq!(note(host, "lunch"), "Lunch with [forgotten].\n");
}

/// Gives a memory two batches of observations: a short one about Tom, and one of 65 MiB.
fn add_large_observation(host: &Host, memory_id: &str) {
    let script = format!(
        "mkdir -p home/storage/observations/{memory_id}
        cd home/storage/observations/{memory_id}
        truncate -s 65M large.bin
        echo 'Tom ate' >a.txt"
    );
    as_person(host, &script).ok();
}

#[test]
fn a_search_of_observations_says_when_it_has_left_some_unread() {
    let host = Host::start("");
    add_large_observation(&host, &status(&host, "id"));

    let found = host.json(&["memory", "observations", "tom"]);

    assert_eq!(found[0]["text"], "Tom ate");
    assert_eq!(found[1]["type"], "search_incomplete");
    assert_eq!(found[1]["unread_batches"], 1);
}

#[test]
fn forgetting_in_observations_leaves_a_large_one_whole_for_export() {
    let host = Host::start("");
    add_large_observation(&host, &end_user_status(&host, "ada", "id"));

    memory(&host, &args("--end-user ada forget --text Tom --yes")).ok();

    let script = "./dormouse end-user export ada ada.tar
        tar -xOf ada.tar observations/large.bin | wc -c
        tar -xOf ada.tar observations/a.txt";
    let expected = format!("{}\n[forgotten] ate", 65 << 20);
    assert_eq!(as_person(&host, script).ok(), expected);
}

scenario!(
    a_text_that_a_chat_has_spread: spread_then_forget =>
    is_reported_in_every_kind_of_place,
    leaves_the_home,
    leaves_the_chats_log,
    is_forgotten_with_the_sandbox_left_asleep,
    leaves_the_sandboxs_clone,
    is_replaced_in_what_the_agent_reads,
);

struct Spread {
    host: Host,
    chat: ChatIds,
    /// The state of the chat's sandbox just before the text was forgotten.
    state_before: Value,
    report: Value,
}

fn spread_then_forget() -> Spread {
    let host = Host::start("");
    let chat = agent(&host, "helper", &["--harness", "shell", "--memory"]);
    let script =
        "echo Quuxley | tee /memory/a.md; cd /memory; git add a.md; git commit -qm 'Meet Quuxley'";
    chat.say(script).answer();
    call(&host, &["memory", "search", "Quuxley"]).ok();
    host.run(&["sleep", &chat.sandbox]).ok();

    let chat = chat.ids();
    let state_before = host.sandbox(&chat.sandbox)["state"].clone();
    let report = forget(&host, "quuxley");
    Spread {
        host,
        chat,
        state_before,
        report,
    }
}

fn is_reported_in_every_kind_of_place(spread: &Spread) {
    let kinds = column(&spread.report["changes"], "kind");
    for kind in ["calls", "chat", "clone", "commits", "note"] {
        let is_reported = kinds.iter().any(|changed| changed == kind);
        assert!(is_reported, "{kind} in {kinds:?}");
    }
}

fn leaves_the_home(spread: &Spread) {
    for name in ["dormouse.db", "dormouse.db-wal", "memory", "storage"] {
        assert!(
            !is_anywhere(&spread.host.home.join(name), "Quuxley"),
            "{name}"
        );
    }
}

fn leaves_the_chats_log(spread: &Spread) {
    let events = spread.chat.on(&spread.host).events();
    assert_has(&json!(events).to_string(), "echo [forgotten] | tee");
}

fn is_forgotten_with_the_sandbox_left_asleep(spread: &Spread) {
    let sandbox = spread.host.sandbox(&spread.chat.sandbox);
    assert_eq!(sandbox["state"], spread.state_before);
}

fn leaves_the_sandboxs_clone(spread: &Spread) {
    let look_everywhere = "cd /memory
        grep -rli quuxley .
        git cat-file --batch-all-objects --batch | grep -ai quuxley
        true";
    assert_eq!(spread.chat.on(&spread.host).sh(look_everywhere), "");
}

fn is_replaced_in_what_the_agent_reads(spread: &Spread) {
    let turn = spread.chat.on(&spread.host).say("cat /memory/a.md");
    assert_eq!(turn.answer().trim(), "[forgotten]");
}

#[test]
fn a_word_that_resembles_a_name_is_only_reported() {
    let host = Host::start("");
    add_note(&host, "trip.md", "Julie comes in July.\n");

    let report = forget(&host, "Julie");

    assert_eq!(note(&host, "trip"), "[forgotten] comes in July.\n");
    assert_has(
        &report["beyond_reach"].to_string(),
        "the similar word `july`",
    );
}

#[test]
fn the_model_is_told_nothing_of_a_forgotten_text() {
    let (host, model) = with_model("", "");
    let options = ["--harness", "builtin", "--instructions", "Serve Quuxley."];
    let chat = agent(&host, "helper", &options);
    chat.say("My neighbour is Quuxley.").answer();
    Chat::of_end_user(&host, "helper", "ada");

    let report = forget(&host, "quuxley");

    assert_has(&column(&report["changes"], "kind").join(" "), "model_steps");
    chat.say("Who is my neighbour?").answer();
    let request = model.last().body;
    assert_has(&request, "My neighbour is [forgotten].");
    assert_has(&request, "Serve [forgotten].");
    assert_lacks(&request, "Quuxley");
    // This also covers the agent, and the copy of its instructions in the end user's chat.
    assert!(!is_anywhere(&host.home.join("dormouse.db"), "Quuxley"));
}

#[test]
fn forgetting_for_an_end_user_leaves_the_owners_instructions() {
    let host = Host::start("");
    let mut create = args("agent create helper --harness shell");
    create.extend(["--instructions", "Give no refund."]);
    host.run(&create).ok();
    Chat::of_end_user(&host, "helper", "ada");

    let report = host.json(&args("memory --end-user ada forget --text refund --yes"));

    assert_eq!(report["changes"], json!([]));
}

scenario!(
    a_text_outside_any_note: store_elsewhere_then_forget =>
    leaves_browser_guidance,
    leaves_a_replayed_response,
);

struct StoredElsewhere {
    host: Host,
    chat_id: String,
    /// The response to the first request that added the schedule.
    schedule: Value,
}

/// Adds a schedule, always with the same idempotency key.
fn add_schedule(host: &Host, chat_id: &str) -> Value {
    let request = host
        .operator_request("POST", &format!("/api/v1/chats/{chat_id}/schedules"))
        .header("idempotency-key", "once")
        .json(&json!({"cron": "0 0 29 2 *", "text": "echo Quuxley"}));
    let (_, body) = send(request);
    serde_json::from_str(&body).unwrap()
}

fn store_elsewhere_then_forget() -> StoredElsewhere {
    let host = Host::start("");
    let record = [
        "browser_guidance",
        "record",
        "shop.test",
        "--note",
        "Ship to Quuxley",
    ];
    call(&host, &record).ok();
    let chat_id = Chat::new(&host, "shell").id;
    let schedule = add_schedule(&host, &chat_id);

    memory(&host, &["forget", "--text", "Quuxley", "--yes"]).ok();
    StoredElsewhere {
        host,
        chat_id,
        schedule,
    }
}

fn leaves_browser_guidance(stored: &StoredElsewhere) {
    let guidance = stored.host.run(&["browser", "guidance"]).ok();
    assert_has(&guidance, "Ship to [forgotten]");
}

fn leaves_a_replayed_response(stored: &StoredElsewhere) {
    let replayed = add_schedule(&stored.host, &stored.chat_id);
    assert_eq!(replayed["id"], stored.schedule["id"]);
    assert_eq!(replayed["text"], "echo [forgotten]");
}

/// The id of the scripted harness's session.
fn session_of(chat: &Chat) -> Value {
    let introduction: Value = serde_json::from_str(&chat.say("introduce").answer()).unwrap();
    introduction["session"].clone()
}

#[test]
fn a_harness_that_was_only_briefed_on_a_text_starts_a_new_session() {
    let host = Host::start("");
    host.add_scripted_harness();
    host.run(&args("agent create helper --harness scripted --memory"))
        .ok();
    add_note(
        &host,
        "knowledge/preferences/assistant/name.md",
        "Call me Quuxley.\n",
    );
    let chat = Chat::new(&host, "helper");
    let briefed = session_of(&chat);

    memory(&host, &["forget", "--text", "Quuxley", "--yes"]).ok();

    assert_ne!(session_of(&chat), briefed);
}

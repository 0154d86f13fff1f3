//! What forgetting changes, and what it leaves.

use serde_json::{Value, json};

use super::{column, found, is_anywhere, memory, note, person, put, status};
use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{Host, assert_has};
use crate::tools::with_model;

const PICTURE: &[u8] = b"\xff\xd8\xff\xe0\0\x10JFIF Tom \xff\xd9";

#[test]
fn only_whole_words_in_text_files_are_forgotten() {
    let host = Host::start("");
    host.make_folder("notes");
    host.write("notes/picture.jpg", PICTURE);
    host.write(
        "notes/lunch.md",
        "Tom had a tomato at 12 Baker\nStreet with Иван Петров.\n",
    );
    memory(&host, &["import", "notes"]).ok();
    put(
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

    assert_eq!(
        note(&host, "lunch"),
        "[forgotten] had a tomato at [forgotten]\n[forgotten] with [forgotten].\n"
    );
    assert_eq!(
        note(&host, "timeline/raw/cut.md"),
        "[forgotten] pays with [forgotten]…\n"
    );
    assert!(found(&host, "baker").is_empty());
    person(
        &host,
        "./dormouse memory clone after; cmp notes/picture.jpg after/picture.jpg",
    )
    .ok();
    assert_eq!(report["places"], 5);
    assert_has(&report["beyond_reach"].to_string(), "picture.jpg");
}

#[test]
fn a_dry_run_shows_the_places_and_changes_nothing() {
    let host = Host::start("");
    put(&host, "lunch.md", "Lunch with Tom.\n");
    let head = status(&host, "head");

    let preview = host.json(&["memory", "forget", "--text", "tom", "--dry-run"]);

    let expected =
        json!([{"kind": "note", "name": "lunch.md", "places": 1, "sample": "Lunch with Tom."}]);
    assert_eq!(preview["changes"], expected);
    assert_eq!(status(&host, "head"), head);
}

#[test]
fn on_a_terminal_nothing_is_forgotten_without_a_yes() {
    let host = Host::start("");
    put(&host, "lunch.md", "Lunch with Tom.\n");
    let answer = |reply: &str| {
        person(
            &host,
            &format!("echo {reply} | SHELL=/bin/sh script -qc './dormouse memory forget --text Tom' /dev/null"),
        )
        .stdout
    };

    assert_has(&answer("n"), "1 place would change");
    assert_eq!(note(&host, "lunch"), "Lunch with Tom.\n");
    assert_has(&answer("y"), "1 place changed");
    assert_eq!(note(&host, "lunch"), "Lunch with [forgotten].\n");
}

#[test]
fn a_search_of_observations_says_when_it_has_left_some_unread() {
    let host = Host::start("");
    let id = host.json(&["memory", "status"])["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let folder = format!("home/storage/observations/{id}");
    person(
        &host,
        &format!(
            "mkdir -p {folder}; truncate -s 65M {folder}/large.bin; echo 'Tom ate' >{folder}/a.txt"
        ),
    )
    .ok();

    let found = host.json(&["memory", "observations", "tom"]);

    assert_eq!(found[0]["text"], "Tom ate");
    assert_eq!(found[1]["type"], "search_incomplete");
    assert_eq!(found[1]["unread_batches"], 1);
}

#[test]
fn a_large_observation_is_exported_and_forgotten_in() {
    let host = Host::start("");
    let id = host.json(&["memory", "--end-user", "ada", "status"])["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let folder = format!("home/storage/observations/{id}");
    person(
        &host,
        &format!(
            "mkdir -p {folder}; truncate -s 65M {folder}/large.bin; echo 'Tom ate' >{folder}/a.txt"
        ),
    )
    .ok();

    memory(
        &host,
        &["--end-user", "ada", "forget", "--text", "Tom", "--yes"],
    )
    .ok();

    let script = "./dormouse end-user export ada ada.tar; tar -xOf ada.tar observations/large.bin | wc -c; \
                  tar -xOf ada.tar observations/a.txt";
    assert_eq!(
        person(&host, script).ok(),
        format!("{}\n[forgotten] ate", 65 << 20)
    );
}

#[test]
fn a_text_leaves_chats_calls_the_database_and_a_sleeping_clone() {
    let host = Host::start("");
    host.run(&[
        "agent",
        "create",
        "helper",
        "--harness",
        "shell",
        "--memory",
    ])
    .ok();
    let chat = Chat::new(&host, "helper");
    chat.say(
        "echo Quuxley | tee /memory/a.md; cd /memory; git add a.md; git commit -qm 'Meet Quuxley'",
    )
    .answer();
    host.run(&["tool", "call", "memory", "search", "Quuxley"])
        .ok();
    host.run(&["sleep", &chat.sandbox]).ok();
    let state = host.sandbox(&chat.sandbox)["state"].clone();

    let report = host.json(&["memory", "forget", "--text", "quuxley", "--yes"]);

    let kinds = column(&report["changes"], "kind");
    for kind in ["calls", "chat", "clone", "commits", "note"] {
        assert!(
            kinds.iter().any(|changed| changed == kind),
            "{kind} in {kinds:?}"
        );
    }
    for file in ["dormouse.db", "dormouse.db-wal", "memory", "storage"] {
        assert!(!is_anywhere(&host.home.join(file), "Quuxley"), "{file}");
    }
    assert_has(&json!(chat.events()).to_string(), "echo [forgotten] | tee");
    assert_eq!(host.sandbox(&chat.sandbox)["state"], state);
    let search = "cd /memory; grep -rli quuxley .; git cat-file --batch-all-objects --batch | grep -ai quuxley; true";
    assert_eq!(host.sh_in(&chat.sandbox, search), "");
    assert_eq!(chat.say("cat /memory/a.md").answer().trim(), "[forgotten]");
}

#[test]
fn a_name_leaves_similar_words_and_the_report_names_them() {
    let host = Host::start("");
    put(&host, "trip.md", "Julie comes in July.\n");

    let report = host.json(&["memory", "forget", "--text", "Julie", "--yes"]);

    assert_eq!(note(&host, "trip"), "[forgotten] comes in July.\n");
    assert_has(
        &report["beyond_reach"].to_string(),
        "the similar word `july`",
    );
}

#[test]
fn the_model_is_told_nothing_of_a_forgotten_text() {
    let (host, model) = with_model("", "");
    host.run(&[
        "agent",
        "create",
        "helper",
        "--harness",
        "builtin",
        "--instructions",
        "Serve Quuxley.",
    ])
    .ok();
    let chat = Chat::new(&host, "helper");
    chat.say("My neighbour is Quuxley.").answer();
    Chat::of_end_user(&host, "helper", "ada");

    let report = host.json(&["memory", "forget", "--text", "quuxley", "--yes"]);

    assert_has(&column(&report["changes"], "kind").join(" "), "model_steps");
    chat.say("Who is my neighbour?").answer();
    let request = model.last().body;
    assert_has(&request, "My neighbour is [forgotten].");
    assert_has(&request, "Serve [forgotten].");
    assert!(!request.contains("Quuxley"));
    // This also covers the agent, and the copy of its instructions in the end user's chat.
    assert!(!is_anywhere(&host.home.join("dormouse.db"), "Quuxley"));
}

#[test]
fn forgetting_for_an_end_user_leaves_the_owners_instructions() {
    let host = Host::start("");
    host.run(&[
        "agent",
        "create",
        "helper",
        "--harness",
        "shell",
        "--instructions",
        "Give no refund.",
    ])
    .ok();
    Chat::of_end_user(&host, "helper", "ada");

    let report = host.json(&[
        "memory",
        "--end-user",
        "ada",
        "forget",
        "--text",
        "refund",
        "--yes",
    ]);

    assert_eq!(report["changes"], json!([]));
}

#[test]
fn a_text_leaves_browser_guidance_and_replayed_responses() {
    let host = Host::start("");
    host.run(&[
        "tool",
        "call",
        "browser_guidance",
        "record",
        "shop.test",
        "--note",
        "Ship to Quuxley",
    ])
    .ok();
    let schedules = format!("/api/v1/chats/{}/schedules", Chat::new(&host, "shell").id);
    let post = || {
        let request = host
            .request("POST", &schedules)
            .bearer_auth(host.key())
            .header("idempotency-key", "once");
        let (_, body) = send(request.json(&json!({"cron": "0 0 29 2 *", "text": "echo Quuxley"})));
        serde_json::from_str::<Value>(&body).unwrap()
    };
    let first = post();

    memory(&host, &["forget", "--text", "Quuxley", "--yes"]).ok();

    assert_has(
        &host.run(&["browser", "guidance"]).ok(),
        "Ship to [forgotten]",
    );
    let replayed = post();
    assert_eq!(replayed["id"], first["id"]);
    assert_eq!(replayed["text"], "echo [forgotten]");
}

#[test]
fn a_harness_that_was_only_briefed_on_a_text_starts_a_new_session() {
    let host = Host::start("");
    host.add_scripted_harness();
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
        "knowledge/preferences/assistant/name.md",
        "Call me Quuxley.\n",
    );
    let chat = Chat::new(&host, "helper");
    let session = || {
        serde_json::from_str::<Value>(&chat.say("introduce").answer()).unwrap()["session"].clone()
    };
    let briefed = session();

    memory(&host, &["forget", "--text", "Quuxley", "--yes"]).ok();

    assert_ne!(session(), briefed);
}

//! What must hold of a home after any amount of harm.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::clients::{Acknowledged, message, note};
use super::disk_servers;
use crate::support::chat::Chat;
use crate::support::{Host, eventually};

#[derive(Debug, Default)]
pub struct Turns {
    pub finished: usize,
    /// The errors of the others, each of which has run once at most.
    pub errors: Vec<String>,
}

/// Checks that the lines of `text` are rising numbers, and that all of `finished` are among them.
#[track_caller]
fn assert_once_and_in_order(what: &str, text: &str, finished: &[u64]) {
    // A power cut may leave zeros where a line that was not synced would have been, and the CLI prints those as
    // replacement characters.
    let lines = text.replace(['\0', char::REPLACEMENT_CHARACTER], "");
    let numbers: Vec<u64> = lines
        .lines()
        .map(|line| line.parse().unwrap_or_else(|_| panic!("{what}: {text:?}")))
        .collect();
    assert!(numbers.is_sorted_by(|a, b| a < b), "{what}: {numbers:?}");
    let missing: Vec<_> = finished
        .iter()
        .filter(|number| numbers.binary_search(number).is_err())
        .collect();
    assert!(missing.is_empty(), "{what} lacks {missing:?}");
}

fn check_chat(host: &Host, id: &str, acknowledged: u64, turns: &mut Turns) {
    let chat = Chat::find(host, id);
    eventually("a chat to be idle", || {
        (host
            .api("GET", &format!("/api/v1/chats/{id}"), Value::Null)
            .1["waiting"]
            == 0)
            .then_some(())
    });
    let events = chat.events();
    let of_kind = |kind: &'static str| events.iter().filter(move |event| event["type"] == kind);
    let messages: Vec<_> = of_kind("user_message").collect();
    let ends: Vec<_> = of_kind("turn_ended").collect();
    assert!(messages.len() as u64 >= acknowledged);
    assert_eq!(messages.len(), ends.len());

    let mut finished = Vec::new();
    for (number, (sent, end)) in (1..).zip(messages.into_iter().zip(ends)) {
        assert_eq!(sent["text"], message(id, number));
        assert_eq!(sent["seq"], end["turn"]);
        if end["reason"] == "end_turn" {
            assert_eq!(end["exit_code"], 0, "{end}");
            finished.push(number);
        } else {
            turns
                .errors
                .push(end["message"].as_str().unwrap().to_owned());
        }
    }
    turns.finished += finished.len();

    // This turn also saves whatever is left in the clone.
    let last = chat.say("touch turns; cat turns");
    assert_eq!(last.notices(), "");
    assert_once_and_in_order("its file", &last.answer(), &finished);
    let remembered = host.run(&["memory", "show", &format!("{id}.md")]).stdout;
    assert_once_and_in_order("its note", &remembered, &finished);
}

pub fn nothing_is_lost_or_repeated(host: &Host, acknowledged: &Acknowledged) -> Turns {
    let mut turns = Turns::default();
    for (chat, &messages) in &acknowledged.messages {
        check_chat(host, chat, messages, &mut turns);
    }
    if !acknowledged.files.is_empty() {
        host.pipe(
            &["exec", "box", "--", "md5sum", "--check", "--quiet"],
            acknowledged.files.concat().as_bytes(),
        )
        .ok();
    }
    let clone = host.folder.join("clone");
    host.run(&["memory", "clone", clone.to_str().unwrap()]).ok();
    for number in 1..=acknowledged.notes {
        assert_eq!(
            fs::read_to_string(clone.join(format!("notes/{number}.md"))).unwrap(),
            note(number)
        );
    }
    turns
}

fn ids(host: &Host, list: &[&str], field: &str) -> Vec<String> {
    host.json(list)
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].as_str().unwrap().to_owned())
        .collect()
}

/// Checks each disk's file system, deletes everything, and looks for what is left.
pub fn nothing_leaks(host: &Host) {
    for sandbox in ids(host, &["ls"], "id") {
        // A boot replays the journal of one that was killed.
        host.run(&["wake", &sandbox]).ok();
        host.run(&["sleep", "--cold", &sandbox]).ok();
        let checked = Command::new("/sbin/e2fsck")
            .arg("-fn")
            .arg(host.folder_of(&sandbox).join("disk.ext4"))
            .output();
        assert!(checked.as_ref().unwrap().status.success(), "{checked:?}");
    }
    for chat in ids(host, &["chats", "ls"], "id") {
        host.run(&["chats", "rm", &chat]).ok();
    }
    for sandbox in ids(host, &["ls"], "id") {
        host.run(&["rm", &sandbox]).ok();
    }
    host.run(&["snapshot", "rm", "kept"]);
    assert_eq!(host.json(&["snapshot", "ls"]), Value::Array(Vec::new()));

    for folder in ["sandboxes", "snapshots", "scratch", "audit"] {
        eventually(&format!("`{folder}` to be empty"), || {
            fs::read_dir(host.home.join(folder))
                .into_iter()
                .flatten()
                .next()
                .is_none()
                .then_some(())
        });
    }
    assert_eq!(host.machines_in(""), [0; 0]);
    assert_eq!(disk_servers(host), [0; 0]);
}

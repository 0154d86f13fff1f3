//! What must hold of a home after any amount of harm.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::clients::{Acknowledged, message, note};
use super::disk_servers;
use crate::support::chat::{Chat, Turn};
use crate::support::{Host, args, column, wait_until};

/// How the turns of all chats have ended.
#[derive(Debug, Default)]
pub struct Turns {
    pub finished: usize,
    /// The errors of the turns that have not finished. Each of those has run once at most.
    pub errors: Vec<String>,
}

/// Checks that every acknowledged message, file and note is there exactly once.
pub fn nothing_is_lost_or_repeated(host: &Host, acknowledged: &Acknowledged) -> Turns {
    let mut turns = Turns::default();
    for (chat, &messages) in &acknowledged.messages {
        check_chat(&Chat::find(host, chat), messages, &mut turns);
    }
    check_files(host, &acknowledged.files);
    check_notes(host, acknowledged.notes);
    turns
}

fn check_chat(chat: &Chat, acknowledged: u64, turns: &mut Turns) {
    wait_until("a chat to be idle", || chat.describe()["waiting"] == 0);
    let log = Turn(chat.events());
    let messages = log.events_of("user_message");
    let ends = log.events_of("turn_ended");
    assert!(messages.len() as u64 >= acknowledged);
    assert_eq!(messages.len(), ends.len());

    let mut finished = Vec::new();
    for (number, (sent, end)) in (1..).zip(messages.into_iter().zip(ends)) {
        assert_eq!(sent["text"], message(&chat.id, number));
        assert_eq!(sent["seq"], end["turn"]);
        if end["reason"] == "end_turn" {
            assert_eq!(end["exit_code"], 0, "{end}");
            finished.push(number);
        } else {
            let error = end["message"].as_str().unwrap();
            turns.errors.push(error.to_owned());
        }
    }
    turns.finished += finished.len();

    // This turn also saves whatever is left in the clone.
    let last = chat.say("touch turns; cat turns");
    assert_eq!(last.notices(), "");
    assert_once_and_in_order("its file", &last.answer(), &finished);
    let remembered = chat
        .host
        .run(&["memory", "show", &format!("{}.md", chat.id)]);
    assert_once_and_in_order("its note", &remembered.stdout, &finished);
}

/// Checks that the lines of `text` are rising numbers, and that all of `finished` are among them.
#[track_caller]
fn assert_once_and_in_order(what: &str, text: &str, finished: &[u64]) {
    // A power cut may leave zeros where a line that was not synced would have been, and the CLI
    // prints those as replacement characters.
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

/// Checks the files in `box` against the lines that `md5sum` printed when they were written.
fn check_files(host: &Host, sums: &[String]) {
    if sums.is_empty() {
        return;
    }
    let check = args("exec box -- md5sum --check --quiet");
    host.pipe(&check, sums.concat().as_bytes()).ok();
}

fn check_notes(host: &Host, acknowledged: u64) {
    let clone = host.folder.join("clone");
    host.run(&["memory", "clone", clone.to_str().unwrap()]).ok();
    for number in 1..=acknowledged {
        let text = fs::read_to_string(clone.join(format!("notes/{number}.md"))).unwrap();
        assert_eq!(text, note(number));
    }
}

/// Checks each disk's file system, deletes everything, and looks for what is left.
pub fn nothing_leaks(host: &Host) {
    for sandbox in sandbox_ids(host) {
        check_file_system(host, &sandbox);
    }
    delete_everything(host);

    for folder in ["sandboxes", "snapshots", "scratch", "audit"] {
        let what = format!("`{folder}` to be empty");
        wait_until(&what, || is_empty_or_missing(&host.home.join(folder)));
    }
    let machines = host.machine_pids_in("");
    assert!(machines.is_empty(), "{machines:?}");
    let disk_servers = disk_servers(host);
    assert!(disk_servers.is_empty(), "{disk_servers:?}");
}

fn sandbox_ids(host: &Host) -> Vec<String> {
    column(&host.json(&["ls"]), "id")
}

fn check_file_system(host: &Host, sandbox: &str) {
    // A boot replays the journal of a machine that was killed.
    host.run(&["wake", sandbox]).ok();
    host.run(&["sleep", "--cold", sandbox]).ok();

    let mut fsck = Command::new("/sbin/e2fsck");
    fsck.arg("-fn")
        .arg(host.folder_of(sandbox).join("disk.ext4"));
    let checked = fsck.output().unwrap();
    assert!(checked.status.success(), "{checked:?}");
}

fn delete_everything(host: &Host) {
    for chat in column(&host.json(&["chats", "ls"]), "id") {
        host.run(&["chats", "rm", &chat]).ok();
    }
    for sandbox in sandbox_ids(host) {
        host.run(&["rm", &sandbox]).ok();
    }
    // The clients may or may not have left this snapshot.
    host.run(&["snapshot", "rm", "kept"]);
    assert_eq!(host.json(&["snapshot", "ls"]), json!([]));
}

fn is_empty_or_missing(folder: &Path) -> bool {
    match fs::read_dir(folder) {
        Ok(mut entries) => entries.next().is_none(),
        Err(_) => true,
    }
}

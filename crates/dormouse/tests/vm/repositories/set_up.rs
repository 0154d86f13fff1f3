//! Connecting a forge and setting a repository up. Each failure says what to do.

use serde_json::{Value, json};

use super::{GIT_NAME, connected_host, start_chat};
use crate::support::chat::Chat;
use crate::support::forge::{Forge, has_forge};
use crate::support::{Host, assert_has, items, scenario};

const CONNECT: [&str; 3] = ["forge", "connect", "git.test"];

/// A server that is connected to a forge. Each text is empty until the scenario has got that far.
struct Connected {
    host: Host,
    forge: Forge,
    /// The id of the chat in which the set-up script ran.
    first_chat: String,
    /// The id of a chat that started from the script's result.
    second_chat: String,
    /// The random text that the set-up script wrote.
    built: String,
}

impl Connected {
    fn start() -> Self {
        let forge = Forge::start();
        Self {
            host: connected_host(&forge, "git.test", ""),
            forge,
            first_chat: String::new(),
            second_chat: String::new(),
            built: String::new(),
        }
    }

    fn second_chat(&self) -> Chat<'_> {
        Chat::find(&self.host, &self.second_chat)
    }
}

scenario!(a_connected_forge if has_forge: Connected::start =>
    refuses_a_wrong_token,
    lists_its_repositories,
    names_a_missing_repository,
    names_a_missing_branch,
    makes_no_chat_for_either,
    reports_a_set_up_script_that_fails,
    runs_a_mended_script_in_the_same_chat,
    starts_a_later_chat_from_the_scripts_work,
    runs_the_script_only_once,
    keeps_the_snapshot_of_that_work,
    reports_a_revoked_token,
    gives_running_chats_a_new_token,
    opens_no_pull_request_without_changes,
    is_closed_to_running_chats_once_removed,
);

fn refuses_a_wrong_token(connected: &Connected) {
    let ran = connected.host.pipe(&CONNECT, b"0123");
    ran.fails("wrong, expired or revoked; make a new one");
}

fn lists_its_repositories(connected: &Connected) {
    assert_eq!(items(&connected.host.json(&["repo", "ls"])).len(), 2);
}

fn names_a_missing_repository(connected: &Connected) {
    connected
        .host
        .cli("chat shell --repo ada/gone -m true")
        .fails("no repository `ada/gone` that this token can see");
}

fn names_a_missing_branch(connected: &Connected) {
    let command = "chat shell --repo ada/app --branch nope -m true";
    connected
        .host
        .cli(command)
        .fails("no branch `nope`; choose one that it has, such as `main`");
}

fn makes_no_chat_for_either(connected: &Connected) {
    assert_eq!(connected.host.json(&["chats", "ls"]), json!([]));
}

fn reports_a_set_up_script_that_fails(connected: &Connected) {
    let host = &connected.host;
    let script = b"echo no such package\nfalse\necho after";
    let store_script = ["repo", "setup", "https://git.test/ada/app.git", "-"];
    host.pipe(&store_script, script).ok();

    host.cli("chat shell --repo ada/app -m true")
        .fails("set-up script ended with exit status 1 (no such package); change it");
    assert_eq!(host.json(&["snapshot", "ls"]), json!([]));
}

fn runs_a_mended_script_in_the_same_chat(connected: &mut Connected) {
    let host = &connected.host;
    // The script comes as from a file that was saved on Windows.
    let script = b"\xEF\xBB\xBF#!/bin/sh\r\ncat /proc/sys/kernel/random/uuid >built\r\n";
    host.pipe(&["repo", "setup", "ada/app", "-"], script).ok();

    let chat = Chat::latest(host);
    connected.built = chat.say("cat built; echo mine >private").answer();
    assert_eq!(connected.built.len(), 36);
    connected.first_chat = chat.id;
}

/// The later chat also has today's commits, and nothing of the first chat's.
fn starts_a_later_chat_from_the_scripts_work(connected: &mut Connected) {
    connected.forge.commit("later", "newer");
    let script = "cat built later; test ! -e private && git status --short && git config user.name";
    let (chat, answer) = start_chat(&connected.host, script);
    assert_eq!(answer, format!("{}\nnewer{GIT_NAME}", connected.built));
    connected.second_chat = chat.id;
}

fn runs_the_script_only_once(connected: &Connected) {
    for event in connected.second_chat().events() {
        assert_ne!(event["title"], "Run the set-up script");
    }
}

fn keeps_the_snapshot_of_that_work(connected: &Connected) {
    let snapshots = connected.host.json(&["snapshot", "ls"]);
    assert_eq!(snapshots[0]["repository"], "git.test/ada/app");
    assert_eq!(connected.host.json(&["clean"])["repository_snapshots"], 0);
}

fn reports_a_revoked_token(connected: &Connected) {
    let token = "/users/ada/tokens/first";
    connected.forge.api("DELETE", token, Value::Null);
    assert_has(&connected.second_chat().say("git fetch").notices(), "401");
    let ran = connected.host.run(&["chats", "pr", &connected.first_chat]);
    ran.fails("wrong, expired or revoked");
}

fn gives_running_chats_a_new_token(connected: &Connected) {
    let token = connected.forge.new_token("second");
    connected.host.pipe(&CONNECT, token.as_bytes()).ok();
    connected.second_chat().sh("git -C app fetch");
}

fn opens_no_pull_request_without_changes(connected: &Connected) {
    let ran = connected.host.run(&["chats", "pr", &connected.second_chat]);
    ran.fails("nothing has been changed yet");
}

fn is_closed_to_running_chats_once_removed(connected: &Connected) {
    connected.host.cli("forge rm git.test").ok();
    let turn = connected.second_chat().say("git fetch -q || echo refused");
    assert_has(&turn.text(), "refused");
}

//! The CLI and its MCP server enter an end user's things only when told to, and label them in
//! lists.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::chat::{Chat, ChatIds};
use crate::support::{EVERY_LEAP_DAY, Host, args, assert_has, parse_json, scenario, string};

/// A chat of the operator's own, and later ones of their end users `ada` and `bo`.
struct ThreeChats {
    host: Host,
    own: String,
    adas: String,
    bos: String,
}

impl ThreeChats {
    fn open() -> Self {
        let host = Host::start("");
        Self {
            own: Chat::new(&host, "shell").id,
            adas: Chat::of_end_user(&host, "shell", "ada").id,
            bos: Chat::of_end_user(&host, "shell", "bo").id,
            host,
        }
    }

    /// Runs a `chat` command with no input, which opens a chat and leaves it. Returns its stderr.
    fn enter(&self, command: &str) -> String {
        self.host.pipe(&args(command), b"").stderr
    }
}

scenario!(the_chat_command: ThreeChats::open =>
    continues_the_users_own_chat,
    continues_an_end_users_chat_when_told_to,
    says_which_end_user_a_chat_belongs_to,
    hides_one_end_users_chat_from_another,
);

fn continues_the_users_own_chat(chats: &ThreeChats) {
    assert_has(&chats.enter("chat shell"), &chats.own);
}

fn continues_an_end_users_chat_when_told_to(chats: &ThreeChats) {
    assert_has(&chats.enter("chat shell --end-user ada"), &chats.adas);
}

fn says_which_end_user_a_chat_belongs_to(chats: &ThreeChats) {
    let stderr = chats.enter(&format!("chat shell --id {}", chats.bos));
    assert_has(&stderr, "belongs to the end user bo");
}

fn hides_one_end_users_chat_from_another(chats: &ThreeChats) {
    let stderr = chats.enter(&format!("chat shell --end-user ada --id {}", chats.bos));
    assert_has(&stderr, "there is no chat");
}

const LISTS: [&str; 4] = ["ls", "chats ls", "schedule ls", "webhook ls"];

scenario!(every_list: give_an_end_user_one_of_each =>
    says_whose_each_thing_is,
    can_be_narrowed_to_one_end_user,
);

fn give_an_end_user_one_of_each() -> Host {
    let host = Host::start("");
    let chat = Chat::of_end_user(&host, "shell", "ada@shop.test").id;
    let add_schedule = ["schedule", "add", &chat, EVERY_LEAP_DAY, "-m", "true"];
    host.run(&add_schedule).ok();
    host.run(&["webhook", "add", &chat, "-m", "true"]).ok();
    host
}

fn says_whose_each_thing_is(host: &Host) {
    for list in LISTS {
        let table = host.cli(list).ok();
        assert_has(&table, "END USER");
        assert_has(&table, "ada@shop.test");
        let rows = host.json(&args(list));
        assert_eq!(rows[0]["end_user"], "ada@shop.test", "{list}");
    }
}

fn can_be_narrowed_to_one_end_user(host: &Host) {
    for list in LISTS {
        let rows = host.json(&args(&format!("{list} --end-user bo")));
        assert_eq!(rows, json!([]), "{list}");
    }
}

/// Starts the MCP server with this command, calls one tool, and returns the text of its result.
fn call_mcp(host: &Host, command: &str, tool: &str, input: Value) -> String {
    let mut server = host
        .command(&args(command))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut requests = server.stdin.take().unwrap();
    let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut send = |message: Value| writeln!(requests, "{message}").unwrap();

    let client = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    send(json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}));
    replies.next().unwrap().unwrap();
    send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));

    let call = json!({"name": tool, "arguments": input});
    send(json!({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call}));
    let reply = parse_json(&replies.next().unwrap().unwrap());

    drop(requests);
    server.wait().unwrap();
    string(&reply["result"]["content"][0]["text"])
}

/// A chat of the end user `ada`, with its sandbox.
struct AdasChat {
    host: Host,
    ids: ChatIds,
}

impl AdasChat {
    fn open() -> Self {
        let host = Host::start("");
        let ids = Chat::of_end_user(&host, "shell", "ada").ids();
        Self { host, ids }
    }
}

scenario!(the_mcp_server: AdasChat::open =>
    lists_no_end_users_sandbox,
    deletes_no_end_users_sandbox,
    reaches_that_sandbox_when_started_for_its_end_user,
);

fn lists_no_end_users_sandbox(chat: &AdasChat) {
    let listed = call_mcp(&chat.host, "mcp --all", "list_sandboxes", json!({}));
    assert_eq!(listed, "[]");
}

fn deletes_no_end_users_sandbox(chat: &AdasChat) {
    let input = json!({"sandbox": chat.ids.sandbox});
    let refusal = call_mcp(&chat.host, "mcp --all", "delete_sandbox", input);
    assert_has(&refusal, "--end-user");
}

fn reaches_that_sandbox_when_started_for_its_end_user(chat: &AdasChat) {
    let command = "mcp --all --end-user ada";
    let listed = call_mcp(&chat.host, command, "list_sandboxes", json!({}));
    assert_has(&listed, &chat.ids.sandbox);
}

scenario!(a_name_that_two_end_users_use: give_both_the_same_names =>
    means_each_ones_own_sandbox,
    is_taken_only_once_by_each,
    means_nothing_to_their_user,
    removes_only_ones_own_snapshot,
);

fn give_both_the_same_names() -> Host {
    let host = Host::start("");
    for end_user in ["ada", "bo"] {
        for command in ["create box", "snapshot create --cold box warm"] {
            host.cli(&format!("--end-user {end_user} {command}")).ok();
        }
    }
    host
}

fn means_each_ones_own_sandbox(host: &Host) {
    for end_user in ["ada", "bo"] {
        let (_, found) = host.api_for(end_user, "GET", "/sandboxes/box", Value::Null);
        assert_eq!(found["dormouse"]["endUser"], end_user);
    }
}

fn is_taken_only_once_by_each(host: &Host) {
    host.cli("--end-user ada create box")
        .fails("exists already");
}

fn means_nothing_to_their_user(host: &Host) {
    host.cli("rm box").fails("an end user has one of that name");
    host.cli("snapshot rm warm").fails("there is no snapshot");
}

fn removes_only_ones_own_snapshot(host: &Host) {
    host.cli("--end-user ada snapshot rm warm").ok();
    assert_eq!(host.json(&["snapshot", "ls"])[0]["end_user"], "bo");
}

//! The CLI and its MCP server enter an end user's things only when told to, and label them in lists.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::{Host, assert_has};

/// Runs `dormouse chat shell` with no input, which opens a chat and leaves it. Returns what it says on stderr.
fn open_chat(host: &Host, options: &[&str]) -> String {
    host.pipe(&[&["chat", "shell"][..], options].concat(), b"")
        .stderr
}

/// Starts the MCP server with these arguments, calls one tool, and returns the text of its result.
fn call_mcp(host: &Host, arguments: &[&str], tool: &str, input: Value) -> String {
    let mut server = host
        .command(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut requests = server.stdin.take().unwrap();
    let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();

    let client = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    writeln!(
        requests,
        "{}",
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    )
    .unwrap();
    replies.next().unwrap().unwrap();
    writeln!(
        requests,
        "{}",
        json!({"jsonrpc": "2.0", "method": "notifications/initialized"})
    )
    .unwrap();
    let call = json!({"name": tool, "arguments": input});
    writeln!(
        requests,
        "{}",
        json!({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call})
    )
    .unwrap();
    let reply: Value = serde_json::from_str(&replies.next().unwrap().unwrap()).unwrap();

    drop(requests);
    server.wait().unwrap();
    reply["result"]["content"][0]["text"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn chat_continues_an_end_users_chat_only_when_told_to() {
    let host = Host::start("");
    let own = Chat::new(&host, "shell");
    let [adas, bos] = ["ada", "bo"].map(|end_user| Chat::of_end_user(&host, "shell", end_user));

    assert_has(&open_chat(&host, &[]), &own.id);
    assert_has(&open_chat(&host, &["--end-user", "ada"]), &adas.id);
    assert_has(
        &open_chat(&host, &["--id", &bos.id]),
        "belongs to the end user bo",
    );
    assert_has(
        &open_chat(&host, &["--end-user", "ada", "--id", &bos.id]),
        "there is no chat",
    );
}

#[test]
fn lists_say_whose_each_thing_is() {
    let host = Host::start("");
    let adas = Chat::of_end_user(&host, "shell", "ada@shop.test");
    host.run(&["schedule", "add", &adas.id, "0 0 29 2 *", "-m", "true"])
        .ok();
    host.run(&["webhook", "add", &adas.id, "-m", "true"]).ok();

    for list in [
        &["ls"][..],
        &["chats", "ls"],
        &["schedule", "ls"],
        &["webhook", "ls"],
    ] {
        let table = host.run(list).ok();
        assert_has(&table, "END USER");
        assert_has(&table, "ada@shop.test");
        assert_eq!(host.json(list)[0]["end_user"], "ada@shop.test", "{list:?}");
        assert_eq!(
            host.json(&[list, &["--end-user", "bo"][..]].concat()),
            json!([]),
            "{list:?}"
        );
    }
}

#[test]
fn mcp_reaches_an_end_users_sandbox_only_when_started_for_them() {
    let host = Host::start("");
    let adas = Chat::of_end_user(&host, "shell", "ada");

    assert_eq!(
        call_mcp(&host, &["mcp", "--all"], "list_sandboxes", json!({})),
        "[]"
    );
    assert_has(
        &call_mcp(
            &host,
            &["mcp", "--all"],
            "delete_sandbox",
            json!({"sandbox": adas.sandbox}),
        ),
        "--end-user",
    );
    assert_has(
        &call_mcp(
            &host,
            &["mcp", "--all", "--end-user", "ada"],
            "list_sandboxes",
            json!({}),
        ),
        &adas.sandbox,
    );
}

#[test]
fn each_end_user_has_names_of_their_own() {
    let host = Host::start("");
    for end_user in ["ada", "bo"] {
        host.run(&["--end-user", end_user, "create", "box"]).ok();
        host.run(&[
            "--end-user",
            end_user,
            "snapshot",
            "create",
            "--cold",
            "box",
            "warm",
        ])
        .ok();
        let (_, found) = host.api_for(end_user, "GET", "/sandboxes/box", Value::Null);
        assert_eq!(found["dormouse"]["endUser"], end_user);
    }
    host.run(&["--end-user", "ada", "create", "box"])
        .fails("exists already");

    host.run(&["rm", "box"])
        .fails("an end user has one of that name");
    host.run(&["snapshot", "rm", "warm"])
        .fails("there is no snapshot");
    host.run(&["--end-user", "ada", "snapshot", "rm", "warm"])
        .ok();
    assert_eq!(host.json(&["snapshot", "ls"])[0]["end_user"], "bo");
}

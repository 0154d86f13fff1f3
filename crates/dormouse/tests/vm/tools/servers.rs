//! MCP servers, remote and local.

use serde_json::{Value, json};

use super::{agent, call, open_approval, remote_server};
use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::{Host, RUNTIME, assert_has, holds, in_containers};

#[test]
fn a_remote_server_is_signed_in_to_and_its_token_is_renewed_and_never_shown() {
    let (_server, port, mapped) = remote_server("oauth");
    let host = Host::start(&format!("[gateway.hosts]\n{mapped}"));
    let http = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap();
    let there = |url: &str| url.replace("https://mcp.test", &format!("http://127.0.0.1:{port}"));
    let sign_in = |link: String| {
        let answer = RUNTIME
            .block_on(http.get(there(&link)).header("host", "mcp.test").send())
            .unwrap();
        let back = answer.headers()["location"].to_str().unwrap().to_owned();
        assert_has(&send(http.get(&back)).1, " is connected");
        assert_eq!(send(http.get(&back)).0, 404);
    };
    sign_in(
        host.run(&[
            "tool",
            "add",
            "notes",
            "--url",
            "https://mcp.test/mcp",
            "--timeout",
            "3s",
        ])
        .ok(),
    );
    assert_has(&call(&host, &["notes", "whoami"]).ok(), "[secret]");

    send(http.post(there("https://mcp.test/test/expire")));
    call(
        &host,
        &["notes", "send_note", "--to", "Ada", "--text", "once"],
    )
    .ok();
    call(&host, &["notes", "get_stuck"]).fails("no answer in 3 s");
    host.crash_server();
    host.up();
    assert_eq!(
        call(&host, &["notes", "list_notes"])
            .ok()
            .matches("once")
            .count(),
        1
    );

    let other = host.run(&["user", "add", "other"]).ok();
    Ran::of(
        host.command(&["tool", "call", "notes", "whoami"])
            .env("DORMOUSE_KEY", other)
            .spawn()
            .unwrap(),
    )
    .fails("no namespace");
    let for_end_user = host
        .request("POST", "/api/v1/graphql")
        .bearer_auth(host.key())
        .header("dormouse-user", "ada");
    assert_has(
        &send(
            for_end_user
                .json(&json!({"query": "mutation{toolExecute(path:\"notes.whoami\"){status}}"})),
        )
        .1,
        "no namespace",
    );

    send(http.post(there("https://mcp.test/test/revoke")));
    call(&host, &["notes", "whoami"]).fails("must connect `notes` again");
    host.run(&["tool", "allow", "shell", "notes.send_note"])
        .ok();
    sign_in(host.run(&["tool", "connect", "notes"]).ok());
    let rules = host.json(&["agent", "ls"])[0]["tools"].clone();
    assert_eq!(
        rules["notes.send_note"],
        Value::Null,
        "the second sign-in may have been to another account"
    );
    call(&host, &["notes", "whoami"]).ok();

    host.pipe(
        &[
            "tool",
            "add",
            "keyed",
            "--url",
            "https://nowhere.test/mcp",
            "--key",
        ],
        b"key-in-the-clear",
    )
    .fails("mapped_only");
    assert!(["dormouse.db", "dormouse.db-wal"].iter().all(|file| !holds(
        &std::fs::read(host.home.join(file)).unwrap(),
        "key-in-the-clear"
    )));
    host.run(&["tool", "add", "plain", "--url", "http://mcp.test/mcp"])
        .fails("not an https URL");
    host.run(&["tool", "add", "web", "--url", "https://mcp.test/mcp"])
        .fails("built in");
    call(&host, &["desktop", "windows"]).fails("`desktop` template");
    sign_in(
        host.run(&["tool", "add", "desktop", "--url", "https://mcp.test/mcp"])
            .ok(),
    );
    call(&host, &["desktop", "whoami"]).ok();
    host.run(&["tool", "add", "slack"])
        .fails("needs a client's id");
}

#[test]
fn no_permission_or_open_approval_outlives_its_connection() {
    let (_server, _, mapped) = remote_server("key");
    let host = Host::start(&format!("[gateway.hosts]\n{mapped}"));
    let connect = || {
        host.pipe(
            &[
                "tool",
                "add",
                "notes",
                "--url",
                "https://mcp.test/mcp",
                "--key",
            ],
            b"mcp-key-123456\n",
        )
        .ok();
    };
    let send_note = |sandbox: &str, text: &str| {
        host.spawn(&[
            "exec",
            sandbox,
            "--",
            "tools",
            "notes",
            "send_note",
            "--to",
            "Bo",
            "--text",
            text,
        ])
    };
    connect();
    let chat = agent(
        &host,
        "clerk",
        &["--harness", "shell", "--tool", "notes.whoami=deny"],
    );
    host.run(&["create", "plain", "--tool", "notes=allow"]).ok();
    Ran::of(send_note("plain", "by a rule")).ok();
    let first = send_note(&chat.sandbox, "approved");
    chat.answer(&open_approval(&chat), "allow_always");
    Ran::of(first).ok();

    host.run(&["tool", "rm", "notes"]).ok();
    connect();
    assert_eq!(
        host.api("GET", "/api/v1/agents/clerk", Value::Null).1["tools"],
        json!({"notes.whoami": "deny"})
    );
    Ran::of(send_note("plain", "unasked")).fails("no namespace");

    let second = send_note(&chat.sandbox, "unasked");
    let asked = open_approval(&chat);
    connect();
    assert_eq!(chat.answer(&asked, "allow_always").0, 409);
    Ran::of(second).fails("disconnected or replaced");
    assert!(
        !call(&host, &["notes", "list_notes"])
            .ok()
            .contains("unasked")
    );

    // The same result is withheld only when it comes from a server for mail, and never from the owner.
    call(
        &host,
        &[
            "notes",
            "send_note",
            "--to",
            "Bo",
            "--text",
            "Your verification code is 902114",
        ],
    )
    .ok();
    host.pipe(
        &[
            "tool",
            "add",
            "gmail",
            "--url",
            "https://mcp.test/mcp",
            "--key",
        ],
        b"mcp-key-123456\n",
    )
    .ok();
    let list_notes = |namespace: &str| {
        host.spawn(&[
            "exec",
            &chat.sandbox,
            "--",
            "tools",
            namespace,
            "list_notes",
        ])
    };
    assert_has(&Ran::of(list_notes("notes")).ok(), "902114");
    assert_has(&call(&host, &["gmail", "list_notes"]).ok(), "902114");
    let reading = list_notes("gmail");
    let withheld = open_approval(&chat);
    assert_has(withheld["detail"].as_str().unwrap(), "list_notes");
    chat.answer(&withheld, "reject");
    Ran::of(reading).fails("has not allowed");

    // In a shared sandbox each call is its own chat's, and the stricter agent's rules bind both.
    host.run(&[
        "agent",
        "create",
        "intern",
        "--harness",
        "shell",
        "--tool",
        "notes=deny",
    ])
    .ok();
    let (_, moved_in) = host.api(
        "POST",
        "/api/v1/agents/intern/chats",
        json!({"sandbox": chat.sandbox}),
    );
    let intern = Chat::find(&host, moved_in["id"].as_str().unwrap());
    let interns_turn =
        intern.send("until [ -e go ]; do sleep 0.1; done; tools account show; touch shown");
    let clerks =
        chat.say("touch go; until [ -e shown ]; do sleep 0.1; done; tools account show; tools notes list_notes");
    assert_has(&intern.finish(interns_turn).text(), &intern.id);
    assert_has(&clerks.text(), &chat.id);
    assert_has(&clerks.text(), "another chat that shares this sandbox");
}

#[test]
fn a_local_server_lives_through_sleep_and_is_replaced_when_it_hangs_or_crashes() {
    let host = Host::start("");
    host.make_folder("files");
    host.write("files/main.py", include_str!("../fixtures/fragile_mcp.py"));
    host.run(&["tool", "add", "broken", "--", "no-such-program"])
        .fails("command not found");
    let removed = host.run(&["tool", "rm", "broken"]);
    assert_has(&removed.stderr, "kept in the snapshot `tool-broken-");
    removed.ok();
    host.run(&[
        "tool",
        "add",
        "fragile",
        "--timeout",
        "10s",
        "--dir",
        "files",
        "--",
        "python3",
        "server/main.py",
    ])
    .ok();
    let count = || call(&host, &["fragile", "count"]).ok();
    assert_eq!([count(), count()], ["1", "2"]);
    host.run(&["sleep", "tool-fragile"]).ok();
    assert_eq!(count(), if in_containers() { "1" } else { "3" });

    for (action, cause) in [
        ("crash", "exit status 1: it fell over"),
        ("hang", "no answer in 10 s"),
    ] {
        let ran = call(&host, &["fragile", action]);
        assert!(ran.code == 70 && ran.stderr.contains(cause), "{ran:?}");
        assert_eq!(count(), "1");
    }
    assert_eq!(host.sh_in("tool-fragile", "pgrep -c python3"), "1");

    // The new server never runs, and the old one's files are kept all the same.
    host.sh_in("tool-fragile", "echo rows >server/data");
    assert_eq!(
        host.api(
            "PUT",
            "/api/v1/connections/fragile",
            json!({"command": ["true"]})
        )
        .0,
        201
    );
    host.run(&["tool", "rm", "fragile"]).ok();
    assert_eq!(host.json(&["ls"]), json!([]));
    let snapshots = host.json(&["snapshot", "ls"]);
    let mut names = snapshots
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|snapshot| snapshot["name"].as_str());
    let kept = names
        .find(|name| name.starts_with("tool-fragile-"))
        .unwrap();
    host.run(&["create", "old", "-t", kept]).ok();
    assert_eq!(host.sh_in("old", "cat server/data"), "rows");
}

//! The app in Chromium, at a phone's size, and the routes that are there for it. The browser's part is in web/e2e.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::browser::{MODEL_KEY, play};
use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::origin::Origin;
use crate::support::{Host, PATIENCE, RUNTIME, assert_has, model, only_in_vms};

/// Runs one file of web/e2e against a server that sends `site` to `origin`.
fn browse(spec: &str, origin: &Origin, site: &str, prepare: impl FnOnce(&Host)) {
    // The system hands out none of these ports while the push service is not listening. Each file has its own.
    let first = 10_000 + 100 * u16::from(spec.as_bytes()[0] % 32);
    let push = (first..first + 100)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap();
    let host = Host::start(&format!(
        "{}'push.test' = 'http://127.0.0.1:{push}'",
        origin.serving(&[site])
    ));
    prepare(&host);
    play(spec, &host, &[("PUSH_PORT", &push.to_string())]);
}

fn browse_scripted(spec: &str) {
    browse(
        spec,
        &Origin::start(|_| "hello".into_response()),
        "api.test",
        |host| {
            host.add_scripted_harness();
            host.run(&["agent", "create", "coder", "--harness", "scripted"])
                .ok();
        },
    );
}

#[test]
fn a_new_owner_goes_from_pairing_to_an_approved_tool_call_to_a_reply_after_sleep() {
    only_in_vms!("saved RAM");
    let origin = Origin::start(model::answer);
    browse("journey", &origin, "api.openai.com", |_| {});
    assert_has(&origin.last().headers, MODEL_KEY);
}

#[test]
fn chats_hold_up_through_bad_networks_and_hostile_text() {
    only_in_vms!("saved RAM");
    browse_scripted("chats");
}

#[test]
fn the_box_and_the_settings_work() {
    only_in_vms!("saved RAM");
    browse_scripted("box");
}

#[test]
fn the_memory_is_read_and_changed() {
    play("memory", &Host::start(""), &[]);
}

#[test]
fn a_signed_out_device_keeps_nothing() {
    play("signing-out", &Host::start(""), &[]);
}

#[test]
#[ignore = "a benchmark: run it with `make bench-app`"]
fn opening_a_long_chat() {
    browse_scripted("opening");
}

/// Returns the cookie.
fn pair(host: &Host, token: &str, origin: &str) -> Result<String, u16> {
    let request = host
        .request("POST", "/api/v1/devices")
        .header("origin", origin)
        .json(&json!({"token": token, "name": "Phone\u{1b}"}));
    let response = RUNTIME.block_on(request.send()).unwrap();
    response
        .headers()
        .get("set-cookie")
        .map(|cookie| cookie.to_str().unwrap().into())
        .ok_or(response.status().as_u16())
}

#[test]
fn a_cookie_counts_only_from_the_apps_own_pages_and_until_it_is_signed_out() {
    let host = Host::stopped("");
    let config = std::fs::read_to_string(host.home.join("config.toml")).unwrap();
    host.write(
        "home/config.toml",
        config.replace("[server]\n", "[server]\npublic_url = 'https://app.test/'\n"),
    );
    let up = host.run(&["up"]);
    let token = up
        .stderr
        .split_once("https://app.test/#/pair/")
        .unwrap()
        .1
        .trim()
        .to_owned();
    assert!(up.stderr.contains('▀') && up.ok() == host.url());
    assert_eq!(pair(&host, &token, "https://evil.test"), Err(403));
    let set = pair(&host, &token, "https://app.test").unwrap();
    assert!(
        set.starts_with("__Host-") && set.ends_with("HttpOnly; SameSite=Strict; Secure"),
        "{set}"
    );
    assert_eq!(pair(&host, &token, "https://app.test"), Err(401));
    let cookie = set.split(';').next().unwrap();
    for file in ["server.log", "dormouse.db", "dormouse.db-wal"] {
        let stored = std::fs::read(host.home.join(file)).unwrap();
        assert!(
            ![&token, &cookie[cookie.len() - 64..]]
                .iter()
                .any(|secret| crate::support::holds(&stored, secret)),
            "{file}"
        );
    }

    let chat = Chat::new(&host, "shell");
    let crowd = format!("{}{cookie}", "__Host-dormouse_device=junk; ".repeat(8));
    assert_eq!(
        send(host.request("GET", "/api/v1/chats").header("cookie", crowd)).0,
        401
    );
    let terminal = format!("/api/v1/sandboxes/{}/terminal", chat.sandbox);
    for (method, path, headers, status) in [
        ("GET", "/api/v1/chats", &[][..], 200),
        (
            "GET",
            "/api/v1/chats",
            &[("sec-fetch-site", "same-site")],
            403,
        ),
        (
            "POST",
            "/api/v1/pairings",
            &[("origin", "https://app.test")],
            201,
        ),
        (
            "POST",
            "/api/v1/pairings",
            &[("origin", "https://3000-box.app.test")],
            403,
        ),
        ("POST", "/api/v1/pairings", &[("origin", "null")], 403),
        ("POST", "/api/v1/pairings", &[], 403),
        (
            "GET",
            &terminal,
            &[
                ("upgrade", "websocket"),
                ("origin", "https://app.test:7500"),
            ],
            403,
        ),
        ("GET", &terminal, &[("upgrade", "websocket")], 403),
        ("GET", "/", &[("sec-fetch-site", "cross-site")], 200),
    ] {
        let request = host
            .request(method, path)
            .header("cookie", format!("dormouse_device=tossed; {cookie}"));
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        assert_eq!(send(request).0, status, "{method} {path} {headers:?}");
    }
    for (endpoint, status) in [("http://push.test/", 400), ("https://127.0.0.1:1/", 204)] {
        // The key of a point on the curve: the server's own will do.
        let keys = json!({"p256dh": host.api("GET", "/api/v1/session", Value::Null).1["push_key"], "auth": "A".repeat(22)});
        let push = |method| {
            host.request(method, "/api/v1/session/push")
                .header("cookie", cookie)
                .header("origin", host.url())
        };
        assert_eq!(
            send(push("PUT").json(&json!({"endpoint": endpoint, "keys": keys}))).0,
            status
        );
        assert_has(
            &send(push("POST")).1,
            if status == 204 {
                "mapped_only"
            } else {
                "no subscription"
            },
        );
    }

    let stream = RUNTIME
        .block_on(
            host.request("GET", "/api/v1/inbox")
                .header("cookie", cookie)
                .send(),
        )
        .unwrap();
    let devices = host.json(&["device", "ls"]);
    assert_eq!(devices[0]["name"], "Phone");
    host.run(&["device", "rm", devices[0]["id"].as_str().unwrap()])
        .ok();
    RUNTIME.block_on(stream.text()).unwrap();
    assert_eq!(
        send(
            host.request("GET", "/api/v1/chats")
                .header("cookie", cookie)
        )
        .0,
        401
    );
    assert!((0..12).any(|_| pair(&host, "AAAA-AAAA", "https://app.test") == Err(429)));
}

#[test]
fn a_client_that_sends_all_before_it_reads_still_hears_why_it_was_refused() {
    let host = Host::start("");
    // More than the sockets' buffers hold.
    let body = vec![b'x'; 32 << 20];
    for (route, key, status) in [
        ("/v2/sandboxes", host.key(), "413"),
        ("/api/v1/memory/import", "wrong".into(), "401"),
    ] {
        let mut socket = TcpStream::connect(host.url().trim_start_matches("http://")).unwrap();
        write!(
            socket,
            "POST {route} HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        )
        .unwrap();
        socket.write_all(&body).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut line = [0; 12];
        socket.read_exact(&mut line).unwrap();
        assert_has(&String::from_utf8_lossy(&line), status);
    }
}

#[test]
fn what_is_too_large_is_refused_unread_and_a_sandbox_goes_with_its_last_chat() {
    let host = Host::start("");
    let chat = Chat::new(&host, "shell");
    for route in ["files", "messages"] {
        let mut socket = TcpStream::connect(host.url().trim_start_matches("http://")).unwrap();
        let head = format!(
            "POST /api/v1/chats/{}/{route} HTTP/1.1\r\nHost: a\r\nX-API-Key: {}",
            chat.id,
            host.key()
        );
        write!(socket, "{head}\r\nContent-Length: 30000000\r\n\r\n").unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut status = [0; 12];
        socket.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
    assert_eq!(
        chat.post("/messages", json!({"text": "x".repeat(300_000)}))
            .0,
        413
    );
    assert_eq!(
        chat.post(
            "/messages",
            json!({"text": "x", "files": [{"id": "../../master.key", "name": "a"}]})
        )
        .0,
        404
    );

    let file: Value = serde_json::from_str(
        &send(
            chat.request("POST", "/files?name=..%2F$(a) b.svg")
                .body("<svg/>"),
        )
        .1,
    )
    .unwrap();
    let turn = chat
        .post(
            "/messages",
            json!({"text": "cat \"$1\"; basename \"$1\"", "files": [file]}),
        )
        .1["seq"]
        .as_u64()
        .unwrap();
    assert_eq!(chat.finish(turn).answer(), "<svg/>$(a) b.svg");

    // `script` gives the CLI a terminal.
    let chat_view = r#"./dormouse chat shell -m 'printf "\033]52;c;eA==\007shown"'"#;
    let shown = Ran::of(
        host.program("script")
            .env("SHELL", "/bin/sh")
            .args(["-qec", chat_view, "/dev/null"])
            .spawn()
            .unwrap(),
    )
    .ok();
    assert!(
        shown.contains("shown") && !shown.contains(['\x1b', '\x07']),
        "{shown:?}"
    );

    host.add_scripted_harness();
    host.run(&["agent", "create", "coder", "--harness", "scripted"])
        .ok();
    host.run(&["chat", "coder", "--sandbox", &chat.sandbox, "-m", "hello"])
        .fails("was not made with the harness");
    assert_eq!(
        host.run(&[
            "chat",
            "shell",
            "--sandbox",
            &chat.sandbox,
            "-m",
            "cat uploads/*/*"
        ])
        .ok(),
        "<svg/>"
    );
    host.run(&["chats", "rm", &chat.id]).ok();
    assert!(!host.home.join("files").join(&chat.id).exists());
    assert_eq!(
        host.run(&["chat", "shell", "-m", "cat uploads/*/*"]).ok(),
        "<svg/>"
    );
    host.run(&[
        "chats",
        "rm",
        host.json(&["chats", "ls"])[0]["id"].as_str().unwrap(),
    ])
    .ok();
    assert_eq!(host.json(&["ls"]), json!([]));
}

//! The app in Chromium, at a phone's size, and the routes that are there for it. The browser's part
//! is in web/e2e.

use std::fs;
use std::io::Write;
use std::net::TcpListener;

use axum::response::IntoResponse;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::browser::{MODEL_KEY, run_playwright};
use crate::support::chat::Chat;
use crate::support::host::{Ran, read_status, send};
use crate::support::origin::Origin;
use crate::support::set_ups::OneChat;
use crate::support::{
    Host, RUNTIME, assert_has, contains_text, model, only_in_vms, parse_json, scenario, string,
};

/// Runs one file of web/e2e against a server that sends `site` to `origin`.
fn browse(spec: &str, origin: &Origin, site: &str, prepare: impl FnOnce(&Host)) {
    // The system hands out none of these ports while the push service is not listening. Each file
    // has a range of its own.
    let first_port = 10_000 + 100 * u16::from(spec.as_bytes()[0] % 32);
    let push_port = (first_port..first_port + 100)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap();

    let sites = origin.serving(&[site]);
    let config = format!("{sites}'push.test' = 'http://127.0.0.1:{push_port}'");
    let host = Host::start(&config);
    prepare(&host);
    run_playwright(spec, &host, &[("PUSH_PORT", &push_port.to_string())]);
}

fn add_scripted_agent(host: &Host) {
    host.add_scripted_harness();
    host.cli("agent create coder --harness scripted").ok();
}

fn browse_scripted(spec: &str) {
    let origin = Origin::start(|_| "hello".into_response());
    browse(spec, &origin, "api.test", add_scripted_agent);
}

#[test]
fn a_new_owner_goes_from_pairing_to_an_approved_tool_call_to_a_reply_after_sleep() {
    only_in_vms!("saved RAM");
    let origin = Origin::start(model::answer);
    browse("journey", &origin, "api.openai.com", |_| {});
    assert_has(&origin.last().headers, MODEL_KEY);
}

#[test]
fn the_chats_spec_passes() {
    only_in_vms!("saved RAM");
    browse_scripted("chats");
}

#[test]
fn the_box_spec_passes() {
    only_in_vms!("saved RAM");
    browse_scripted("box");
}

#[test]
fn the_memory_spec_passes() {
    run_playwright("memory", &Host::start(""), &[]);
}

#[test]
fn a_signed_out_device_keeps_nothing() {
    run_playwright("signing-out", &Host::start(""), &[]);
}

#[test]
#[ignore = "a benchmark: run it with `make bench-app`"]
fn opening_a_long_chat() {
    browse_scripted("opening");
}

const APP: &str = "https://app.test";

/// A phone that pairs with a server whose public address is [`APP`].
struct Phone {
    host: Host,
    /// What `dormouse up` printed.
    up: Ran,
    /// The token in the pairing link.
    token: String,
    /// The cookie as `NAME=VALUE`, which is empty until the phone has paired.
    cookie: String,
}

impl Phone {
    fn unpaired() -> Self {
        let host = Host::stopped("");
        host.configure_server("public_url = 'https://app.test/'", "");
        let up = host.run(&["up"]);
        let (_, token) = up.stderr.split_once("https://app.test/#/pair/").unwrap();
        let token = token.trim().to_owned();
        Self {
            host,
            up,
            token,
            cookie: String::new(),
        }
    }

    /// Returns the `Set-Cookie` header, or the status of the refusal.
    fn pair(&self, token: &str, origin: &str) -> Result<String, u16> {
        let request = self
            .host
            .request("POST", "/api/v1/devices")
            .header("origin", origin)
            .json(&json!({"token": token, "name": "Phone\u{1b}"}));
        let response = RUNTIME.block_on(request.send()).unwrap();
        match response.headers().get("set-cookie") {
            Some(cookie) => Ok(cookie.to_str().unwrap().to_owned()),
            None => Err(response.status().as_u16()),
        }
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self.host.request(method, path);
        request.header("cookie", &self.cookie)
    }

    /// Returns the status of a request that also carries a cookie which another site has planted.
    fn status_of(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> u16 {
        let cookies = format!("dormouse_device=tossed; {}", self.cookie);
        let mut request = self.host.request(method, path).header("cookie", cookies);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        send(request).0
    }

    fn push_request(&self, method: &str) -> RequestBuilder {
        self.request(method, "/api/v1/session/push")
            .header("origin", self.host.url())
    }

    /// Returns the status of the response.
    fn subscribe(&self, endpoint: &str) -> u16 {
        // The key must be a point on the curve, and the server's own will do.
        let (_, session) = self.host.api("GET", "/api/v1/session", Value::Null);
        let keys = json!({"p256dh": session["push_key"], "auth": "A".repeat(22)});
        let subscription = json!({"endpoint": endpoint, "keys": keys});
        send(self.push_request("PUT").json(&subscription)).0
    }

    /// Returns the body of the response.
    fn send_test_push(&self) -> String {
        send(self.push_request("POST")).1
    }
}

scenario!(a_phone: Phone::unpaired =>
    is_offered_a_qr_code_by_up,
    cannot_pair_from_another_site,
    pairs_for_a_strict_cookie,
    cannot_use_its_pairing_link_twice,
    has_no_secret_stored_in_the_clear,
    is_refused_if_its_cookie_is_in_a_crowd,
    reads_only_from_the_apps_pages,
    writes_only_from_the_apps_pages,
    opens_a_terminal_only_from_the_apps_pages,
    may_follow_a_link_to_the_app,
    cannot_subscribe_to_pushes_without_tls,
    gets_pushes_only_through_the_gateway,
    is_named_without_control_characters,
    loses_all_access_when_signed_out,
    is_slowed_down_if_it_guesses_codes,
);

fn is_offered_a_qr_code_by_up(phone: &Phone) {
    assert_eq!(phone.up.code, 0, "{:#?}", phone.up);
    assert_has(&phone.up.stderr, "▀");
    assert_eq!(phone.up.stdout.trim_end(), phone.host.url());
}

fn cannot_pair_from_another_site(phone: &Phone) {
    assert_eq!(phone.pair(&phone.token, "https://evil.test"), Err(403));
}

fn pairs_for_a_strict_cookie(phone: &mut Phone) {
    let header = phone.pair(&phone.token, APP).unwrap();
    assert!(header.starts_with("__Host-"), "{header}");
    let attributes = "HttpOnly; SameSite=Strict; Secure";
    assert!(header.ends_with(attributes), "{header}");
    phone.cookie = header.split(';').next().unwrap().to_owned();
}

fn cannot_use_its_pairing_link_twice(phone: &Phone) {
    assert_eq!(phone.pair(&phone.token, APP), Err(401));
}

fn has_no_secret_stored_in_the_clear(phone: &Phone) {
    let cookie_secret = &phone.cookie[phone.cookie.len() - 64..];
    for file in ["server.log", "dormouse.db", "dormouse.db-wal"] {
        let stored = fs::read(phone.host.home.join(file)).unwrap();
        assert!(!contains_text(&stored, &phone.token), "{file}");
        assert!(!contains_text(&stored, cookie_secret), "{file}");
    }
}

fn is_refused_if_its_cookie_is_in_a_crowd(phone: &Phone) {
    let crowd = "__Host-dormouse_device=junk; ".repeat(8) + &phone.cookie;
    let request = phone.host.request("GET", "/api/v1/chats");
    assert_eq!(send(request.header("cookie", crowd)).0, 401);
}

fn reads_only_from_the_apps_pages(phone: &Phone) {
    let from_a_sibling = [("sec-fetch-site", "same-site")];
    let path = "/api/v1/chats";
    assert_eq!(phone.status_of("GET", path, &[]), 200);
    assert_eq!(phone.status_of("GET", path, &from_a_sibling), 403);
}

fn writes_only_from_the_apps_pages(phone: &Phone) {
    let path = "/api/v1/pairings";
    assert_eq!(phone.status_of("POST", path, &[("origin", APP)]), 201);
    for origin in ["https://3000-box.app.test", "null"] {
        let status = phone.status_of("POST", path, &[("origin", origin)]);
        assert_eq!(status, 403, "{origin}");
    }
    assert_eq!(phone.status_of("POST", path, &[]), 403);
}

fn opens_a_terminal_only_from_the_apps_pages(phone: &Phone) {
    let chat = Chat::new(&phone.host, "shell");
    let path = format!("/api/v1/sandboxes/{}/terminal", chat.sandbox);
    let upgrade = ("upgrade", "websocket");
    let another_port = ("origin", "https://app.test:7500");
    assert_eq!(phone.status_of("GET", &path, &[upgrade, another_port]), 403);
    assert_eq!(phone.status_of("GET", &path, &[upgrade]), 403);
}

fn may_follow_a_link_to_the_app(phone: &Phone) {
    let from_another_site = [("sec-fetch-site", "cross-site")];
    assert_eq!(phone.status_of("GET", "/", &from_another_site), 200);
}

fn cannot_subscribe_to_pushes_without_tls(phone: &Phone) {
    assert_eq!(phone.subscribe("http://push.test/"), 400);
    assert_has(&phone.send_test_push(), "no subscription");
}

fn gets_pushes_only_through_the_gateway(phone: &Phone) {
    assert_eq!(phone.subscribe("https://127.0.0.1:1/"), 204);
    assert_has(&phone.send_test_push(), "mapped_only");
}

fn is_named_without_control_characters(phone: &Phone) {
    assert_eq!(phone.host.json(&["device", "ls"])[0]["name"], "Phone");
}

fn loses_all_access_when_signed_out(phone: &Phone) {
    let inbox = phone.request("GET", "/api/v1/inbox");
    let stream = RUNTIME.block_on(inbox.send()).unwrap();

    let device = string(&phone.host.json(&["device", "ls"])[0]["id"]);
    phone.host.run(&["device", "rm", &device]).ok();

    // This returns only once the server has ended the stream.
    RUNTIME.block_on(stream.text()).unwrap();
    assert_eq!(send(phone.request("GET", "/api/v1/chats")).0, 401);
}

fn is_slowed_down_if_it_guesses_codes(phone: &Phone) {
    assert!((0..12).any(|_| phone.pair("AAAA-AAAA", APP) == Err(429)));
}

fn request_head(path: &str, key: &str, length: usize) -> String {
    format!(
        "POST {path} HTTP/1.1\r\nHost: a\r\nX-API-Key: {key}\r\nContent-Length: {length}\r\n\r\n"
    )
}

#[test]
fn a_client_that_sends_all_before_it_reads_still_hears_why_it_was_refused() {
    let host = Host::start("");
    // This is more than the sockets' buffers hold.
    let body = vec![b'x'; 32 << 20];
    for (path, key, status) in [
        ("/v2/sandboxes", host.key(), "413"),
        ("/api/v1/memory/import", "wrong".into(), "401"),
    ] {
        let mut socket = host.connect();
        let head = request_head(path, &key, body.len());
        socket.write_all(head.as_bytes()).unwrap();
        socket.write_all(&body).unwrap();
        assert_has(&read_status(&mut socket), status);
    }
}

scenario!(a_chat_with_attachments: OneChat::with_shell =>
    refuses_a_huge_body_unread,
    refuses_a_message_that_is_too_long,
    refuses_a_path_as_a_files_id,
    takes_a_file_with_a_hostile_name,
    sends_no_escape_sequence_to_a_terminal,
    does_not_share_its_sandbox_with_another_harness,
    shares_its_sandbox_with_a_second_chat,
    is_deleted_with_its_files,
    leaves_its_sandbox_to_the_second_chat,
    has_its_sandbox_deleted_with_the_last_chat,
);

fn refuses_a_huge_body_unread(fixture: &OneChat) {
    let chat = fixture.chat();
    for route in ["files", "messages"] {
        let path = format!("/api/v1/chats/{}/{route}", chat.id);
        let head = request_head(&path, &chat.host.key(), 30_000_000);
        let mut socket = chat.host.connect();
        socket.write_all(head.as_bytes()).unwrap();
        assert_eq!(read_status(&mut socket), "HTTP/1.1 413");
    }
}

fn refuses_a_message_that_is_too_long(fixture: &OneChat) {
    let message = json!({"text": "x".repeat(300_000)});
    assert_eq!(fixture.chat().post("/messages", message).0, 413);
}

fn refuses_a_path_as_a_files_id(fixture: &OneChat) {
    let message = json!({"text": "x", "files": [{"id": "../../master.key", "name": "a"}]});
    assert_eq!(fixture.chat().post("/messages", message).0, 404);
}

fn takes_a_file_with_a_hostile_name(fixture: &OneChat) {
    let chat = fixture.chat();
    let upload = chat.request("POST", "/files?name=..%2F$(a) b.svg");
    let file = parse_json(&send(upload.body("<svg/>")).1);

    let message = json!({"text": r#"cat "$1"; basename "$1""#, "files": [file]});
    let (_, accepted) = chat.post("/messages", message);
    let turn = chat.finish(accepted["seq"].as_u64().unwrap());
    assert_eq!(turn.answer(), "<svg/>$(a) b.svg");
}

fn sends_no_escape_sequence_to_a_terminal(fixture: &OneChat) {
    let chat = r#"./dormouse chat shell -m 'printf "\033]52;c;eA==\007shown"'"#;
    // `script` gives the CLI a terminal.
    let mut script = fixture.host.program("script");
    script.env("SHELL", "/bin/sh");
    let shown = Ran::of_command(script.args(["-qec", chat, "/dev/null"])).ok();
    assert_has(&shown, "shown");
    assert!(!shown.contains(['\x1b', '\x07']), "{shown:?}");
}

fn does_not_share_its_sandbox_with_another_harness(fixture: &OneChat) {
    let host = &fixture.host;
    add_scripted_agent(host);
    let sandbox = fixture.chat().sandbox;
    host.run(&["chat", "coder", "--sandbox", &sandbox, "-m", "hello"])
        .fails("was not made with the harness");
}

const SHOW_UPLOADS: &str = "cat uploads/*/*";

fn shares_its_sandbox_with_a_second_chat(fixture: &OneChat) {
    let sandbox = fixture.chat().sandbox;
    let second_chat = ["chat", "shell", "--sandbox", &sandbox, "-m", SHOW_UPLOADS];
    assert_eq!(fixture.host.run(&second_chat).ok(), "<svg/>");
}

fn is_deleted_with_its_files(fixture: &OneChat) {
    let id = fixture.chat().id;
    fixture.host.run(&["chats", "rm", &id]).ok();
    assert!(!fixture.host.home.join("files").join(&id).exists());
}

fn leaves_its_sandbox_to_the_second_chat(fixture: &OneChat) {
    let ran = fixture.host.run(&["chat", "shell", "-m", SHOW_UPLOADS]);
    assert_eq!(ran.ok(), "<svg/>");
}

fn has_its_sandbox_deleted_with_the_last_chat(fixture: &OneChat) {
    let host = &fixture.host;
    let last_chat = string(&host.json(&["chats", "ls"])[0]["id"]);
    host.run(&["chats", "rm", &last_chat]).ok();
    assert_eq!(host.json(&["ls"]), json!([]));
}

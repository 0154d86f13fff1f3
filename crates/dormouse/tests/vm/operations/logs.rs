//! What the server writes in `server.log`, and what it keeps out of it.

use axum::response::IntoResponse;
use reqwest::RequestBuilder;
use serde_json::Value;

use crate::support::chat::Chat;
use crate::support::origin::Origin;
use crate::support::{
    Host, RUNTIME, assert_has, assert_lacks, items, parse_json, scenario, string, wait_until,
};

const SECRET: &str = "sk-canary-7d20c4e1b6";
const MESSAGE: &str = "message-canary-93f5a8";

// The behaviours that read the whole log come last, when there is most in it.
scenario!(a_json_debug_log: JsonLog::start =>
    finds_a_request_by_its_responses_id,
    finds_a_failed_request_by_its_responses_id,
    names_no_user_for_a_request_with_no_key,
    names_the_chat_and_number_of_a_failed_turn,
    lacks_the_value_of_a_secret,
    lacks_the_text_of_a_message,
    is_json_on_every_line,
);

/// A server that logs in JSON at the level `debug`, and has the secret `KEY` for `api.test`.
struct JsonLog {
    host: Host,
    origin: Origin,
    operator_id: String,
    /// The length of what an earlier server has left in the file.
    start: usize,
}

impl JsonLog {
    fn start() -> Self {
        let origin = Origin::start(|_| "hello".into_response());
        let host = Host::start(&origin.serving(&["api.test"]));
        host.cli("down").ok();
        let start = host.server_log().len();
        host.cli("up --log-format json --log-level debug").ok();

        host.set_secret("KEY", "api.test", SECRET);
        let operator_id = string(&host.json(&["user", "ls"])[0]["id"]);
        Self {
            host,
            origin,
            operator_id,
            start,
        }
    }

    /// The whole lines that this server has written so far.
    fn text(&self) -> String {
        let log = self.host.server_log();
        let (whole_lines, _) = log[self.start..].rsplit_once('\n').unwrap();
        whole_lines.to_owned()
    }

    /// The entries that have this message.
    fn entries(&self, message: &str) -> Vec<Value> {
        let text = self.text();
        text.lines()
            .filter(|line| line.starts_with('{'))
            .map(parse_json)
            .filter(|entry| entry["message"] == message)
            .collect()
    }

    /// Sends a request, which must get `status`, and returns the span that has its response's id.
    #[track_caller]
    fn span_of_request(&self, request: RequestBuilder, status: u16) -> Value {
        let id = request_id(request, status);
        let entries = self.entries("request ended");
        let found = entries
            .iter()
            .find(|entry| span(entry, "request")["id"] == id);

        let entry = found.expect("the log has the response's id");
        assert_eq!(entry["status"], status);
        span(entry, "request").clone()
    }
}

/// Sends a request, which must get `status`, and returns its response's `X-Request-Id`.
#[track_caller]
fn request_id(request: RequestBuilder, status: u16) -> String {
    let response = RUNTIME.block_on(async { request.send().await.unwrap() });
    assert_eq!(response.status().as_u16(), status);
    let id = &response.headers()["x-request-id"];
    id.to_str().unwrap().to_owned()
}

/// The span of this name in which an entry was written.
#[track_caller]
fn span<'a>(entry: &'a Value, name: &str) -> &'a Value {
    let spans = items(&entry["spans"]);
    spans.iter().find(|span| span["name"] == name).expect(name)
}

fn finds_a_request_by_its_responses_id(log: &JsonLog) {
    let request = log.host.operator_request("GET", "/api/v1/chats");

    let span = log.span_of_request(request, 200);

    assert_eq!(span["route"], "/api/v1/chats");
    assert_eq!(span["user"], log.operator_id);
}

fn finds_a_failed_request_by_its_responses_id(log: &JsonLog) {
    let request = log.host.operator_request("GET", "/api/v1/chats/missing");

    let span = log.span_of_request(request, 404);

    assert_eq!(span["route"], "/api/v1/chats/{id}");
    assert_eq!(span["user"], log.operator_id);
}

fn names_no_user_for_a_request_with_no_key(log: &JsonLog) {
    let request = log.host.request("GET", "/api/v1/chats");

    let span = log.span_of_request(request, 401);

    assert_eq!(span["user"], Value::Null);
}

fn names_the_chat_and_number_of_a_failed_turn(log: &JsonLog) {
    let create = "agent create keyless --harness builtin --model claude-x";
    log.host.cli(create).ok();
    let chat = Chat::new(&log.host, "keyless");

    let turn = chat.send(MESSAGE);
    assert_has(chat.finish(turn).error(), "ANTHROPIC_API_KEY");

    // The ending is logged only once it is stored, so a client may see it first.
    wait_until("the log entry", || !log.entries("turn failed").is_empty());
    let failures = log.entries("turn failed");
    assert_eq!(failures.len(), 1, "{failures:#?}");
    let span = span(&failures[0], "turn");
    assert_eq!(span["chat"], chat.id);
    assert_eq!(span["turn"], turn);
}

fn lacks_the_value_of_a_secret(log: &JsonLog) {
    let create = "agent create keyed --harness shell --secret KEY --allow api.test";
    log.host.cli(create).ok();
    let chat = Chat::new(&log.host, "keyed");

    let turn = chat.say(r#"curl -sS -H "X-Key: $KEY" https://api.test/"#);

    assert_eq!(turn.answer(), "hello");
    assert_has(&log.origin.last().headers, SECRET);
    assert_lacks(&log.text(), SECRET);
}

/// The turn that failed earlier had this text too.
fn lacks_the_text_of_a_message(log: &JsonLog) {
    let chat = Chat::new(&log.host, "keyed");

    let turn = chat.say(&format!("echo {MESSAGE}"));

    assert_eq!(turn.answer(), MESSAGE);
    assert_lacks(&log.text(), MESSAGE);
}

fn is_json_on_every_line(log: &JsonLog) {
    for line in log.text().lines() {
        let entry = parse_json(line);
        for field in ["timestamp", "level", "message"] {
            assert!(entry[field].is_string(), "no `{field}` in {line}");
        }
    }
}

#[test]
fn a_request_leaves_no_line_at_the_default_level() {
    let host = Host::start("");

    let id = request_id(host.operator_request("GET", "/api/v1/chats"), 200);

    let log = host.server_log();
    assert_lacks(&log, &id);
    assert_lacks(&log, "request ended");
}

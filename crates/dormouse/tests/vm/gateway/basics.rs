//! Hosts that the operator has mapped to a plain HTTP server on loopback.

use axum::response::IntoResponse;

use crate::support::origin::Origin;
use crate::support::{Host, args, assert_has, assert_lacks, scenario};

const SECRET: &str = "sk-canary-4b1e0c7d9a";

// The refusals come first, since they check that the origin has had no request yet.
scenario!(
    a_sandbox_with_a_secret: create_sandbox =>
    is_told_why_a_request_is_refused,
    is_told_why_a_plain_connection_is_refused,
    cannot_send_udp,
    has_sent_nothing_in_the_refused_requests,
    holds_only_a_placeholder,
    sends_the_value_to_the_secrets_own_host,
    sends_the_placeholder_to_another_host,
    sends_the_placeholder_over_plain_http,
    makes_a_hundred_requests_at_once,
    has_a_secret_whose_value_is_never_listed,
    sends_a_rotated_value_at_once,
    sends_a_value_with_its_no_break_space,
    sends_the_placeholder_once_the_secret_is_removed,
    cannot_be_given_a_malformed_secret,
    cannot_be_given_a_secret_in_latin_1,
);

struct Sandbox {
    host: Host,
    origin: Origin,
    /// What the guest has in `$KEY`.
    placeholder: String,
}

impl Sandbox {
    /// Requests `url` with the placeholder as a bearer token, and returns the headers that arrive.
    #[track_caller]
    fn headers_sent_to(&self, url: &str) -> String {
        let header = format!("Authorization: Bearer {}", self.placeholder);
        let reply = self.host.exec("box", &["curl", "-sS", "-H", &header, url]);
        assert_eq!(reply.ok(), "hello");
        self.origin.last().headers
    }
}

fn create_sandbox() -> Sandbox {
    let origin = Origin::start(|_| "hello".into_response());
    let host = Host::start(&origin.serving(&["api.test", "other.test", "denied.test"]));
    // The value comes as from a file that was saved on Windows.
    host.set_secret("KEY", "api.test", &format!("\u{FEFF}{SECRET}\r\n"));
    let create = args("create box --secret KEY --allow api.test --allow other.test,unmapped.test");
    host.run(&create).ok();

    let placeholder = host.sh("echo $KEY");
    Sandbox {
        host,
        origin,
        placeholder,
    }
}

fn is_told_why_a_request_is_refused(sandbox: &Sandbox) {
    for (request, reason) in [
        ("https://denied.test/", "--allow denied.test"),
        ("http://denied.test:8080/", "--allow denied.test"),
        ("https://unmapped.test/", "mapped_only"),
        (
            "-H 'Host: other.test' https://api.test/",
            "names another host",
        ),
    ] {
        let reply = sandbox
            .host
            .sh(&format!("curl -sS -w %{{http_code}} {request}"));
        assert!(reply.contains(reason), "{request}: {reply}");
        assert!(reply.ends_with("403"), "{request}: {reply}");
    }
}

fn is_told_why_a_plain_connection_is_refused(sandbox: &Sandbox) {
    let reply = sandbox.host.sh("exec 3<>/dev/tcp/denied.test/22; cat <&3");
    assert_has(&reply, "may not reach denied.test");
}

fn cannot_send_udp(sandbox: &Sandbox) {
    let send = ["bash", "-c", "echo >/dev/udp/denied.test/123"];
    sandbox.host.exec("box", &send).fails("unreachable");
}

fn has_sent_nothing_in_the_refused_requests(sandbox: &Sandbox) {
    assert!(sandbox.origin.requests().is_empty());
}

fn holds_only_a_placeholder(sandbox: &Sandbox) {
    assert_has(&sandbox.placeholder, "placeholder");
}

fn sends_the_value_to_the_secrets_own_host(sandbox: &Sandbox) {
    let headers = sandbox.headers_sent_to("https://api.test/");
    assert_has(&headers, &format!("authorization: Bearer {SECRET}\n"));
}

fn sends_the_placeholder_to_another_host(sandbox: &Sandbox) {
    let headers = sandbox.headers_sent_to("https://other.test/");
    assert_has(&headers, &sandbox.placeholder);
}

fn sends_the_placeholder_over_plain_http(sandbox: &Sandbox) {
    let headers = sandbox.headers_sent_to("http://api.test/");
    assert_has(&headers, &sandbox.placeholder);
}

fn makes_a_hundred_requests_at_once(sandbox: &Sandbox) {
    let curl = "curl -sS -Z --parallel-immediate 'http://api.test/[1-100]' 2>/dev/null";
    assert_eq!(sandbox.host.sh(curl), "hello".repeat(100));
}

fn has_a_secret_whose_value_is_never_listed(sandbox: &Sandbox) {
    assert_lacks(&sandbox.host.json(&["secret", "ls"]).to_string(), SECRET);
}

fn sends_a_rotated_value_at_once(sandbox: &Sandbox) {
    sandbox
        .host
        .pipe(&["secret", "set", "KEY"], b"rotated")
        .ok();

    let headers = sandbox.headers_sent_to("https://api.test/");
    assert_has(&headers, "Bearer rotated\n");
}

fn sends_a_value_with_its_no_break_space(sandbox: &Sandbox) {
    let host = &sandbox.host;
    host.set_secret("KEY", "api.test", "open\u{A0}sesame");

    host.sh("curl -sS --user me:$KEY https://api.test/");

    // This is the base64 of `me:` and the value.
    assert_has(
        &sandbox.origin.last().headers,
        "Basic bWU6b3BlbsKgc2VzYW1l\n",
    );
}

fn sends_the_placeholder_once_the_secret_is_removed(sandbox: &Sandbox) {
    sandbox.host.run(&["secret", "rm", "KEY"]).ok();

    let headers = sandbox.headers_sent_to("https://api.test/");
    assert_has(&headers, &sandbox.placeholder);
}

fn cannot_be_given_a_malformed_secret(sandbox: &Sandbox) {
    for (value, recipient, cause) in [
        ("a\nb", "api.test", "one line"),
        ("", "api.test", "empty"),
        ("x", "*", "anyone"),
        ("sk-ant-oat01-abc", "api.test", "subscription"),
        ("x", "https://a", "no scheme"),
    ] {
        let set = ["secret", "set", "BAD", "--host", recipient];
        sandbox.host.pipe(&set, value.as_bytes()).fails(cause);
    }
}

fn cannot_be_given_a_secret_in_latin_1(sandbox: &Sandbox) {
    let set = args("secret set BAD --host api.test");

    let ran = sandbox.host.pipe(&set, b"p\xE4ssword\n");

    assert_has(&ran.stderr, "convert it to UTF-8");
    ran.fails("the value is not UTF-8 text");
}

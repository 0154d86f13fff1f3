//! Hosts that the operator has mapped to a plain HTTP server on loopback.

use axum::response::IntoResponse;

use crate::support::origin::Origin;
use crate::support::{Host, assert_has};

const SECRET: &str = "sk-canary-4b1e0c7d9a";

fn host_with_secret(origin: &Origin) -> Host {
    let host = Host::start(&origin.serving(&["api.test", "other.test", "denied.test"]));
    host.pipe(
        &["secret", "set", "KEY", "--host", "api.test"],
        format!("\u{FEFF}{SECRET}\r\n").as_bytes(),
    )
    .ok();
    host.run(&[
        "create",
        "box",
        "--secret",
        "KEY",
        "--allow",
        "api.test",
        "--allow",
        "other.test,unmapped.test",
    ])
    .ok();
    host
}

#[test]
fn a_guest_holds_a_placeholder_and_only_the_secrets_own_host_gets_the_value() {
    let origin = Origin::start(|_| "hello".into_response());
    let host = host_with_secret(&origin);
    let placeholder = host.sh("echo $KEY");
    assert_has(&placeholder, "placeholder");
    let sent = |sandbox: &str, url: &str| {
        let header = format!("Authorization: Bearer {placeholder}");
        assert_eq!(
            host.run(&["exec", sandbox, "--", "curl", "-sS", "-H", &header, url])
                .ok(),
            "hello"
        );
        origin.last().headers
    };
    assert_has(
        &sent("box", "https://api.test/"),
        &format!("authorization: Bearer {SECRET}\n"),
    );
    assert_has(&sent("box", "https://other.test/"), &placeholder);
    assert_has(&sent("box", "http://api.test/"), &placeholder);
    assert_eq!(
        host.sh("curl -sS -Z --parallel-immediate 'http://api.test/[1-100]' 2>/dev/null"),
        "hello".repeat(100)
    );
    assert!(!host.json(&["secret", "ls"]).to_string().contains(SECRET));

    host.pipe(&["secret", "set", "KEY"], b"rotated").ok();
    assert_has(&sent("box", "https://api.test/"), "Bearer rotated\n");
    host.run(&["secret", "rm", "KEY"]).ok();
    assert_has(&sent("box", "https://api.test/"), &placeholder);
}

#[test]
fn everything_else_is_refused_with_a_reason() {
    let origin = Origin::start(|_| "hello".into_response());
    let host = host_with_secret(&origin);
    for (url, reason) in [
        ("https://denied.test/", "--allow denied.test"),
        ("http://denied.test:8080/", "--allow denied.test"),
        ("https://unmapped.test/", "mapped_only"),
        (
            "-H 'Host: other.test' https://api.test/",
            "names another host",
        ),
    ] {
        let reply = host.sh(&format!("curl -sS -w %{{http_code}} {url}"));
        assert!(
            reply.contains(reason) && reply.ends_with("403"),
            "{url}: {reply}"
        );
    }
    assert_has(
        &host.sh("exec 3<>/dev/tcp/denied.test/22; cat <&3"),
        "may not reach denied.test",
    );
    host.run(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "echo >/dev/udp/denied.test/123",
    ])
    .fails("unreachable");
    assert!(origin.seen().is_empty());

    for (value, host_name, cause) in [
        ("a\nb", "api.test", "one line"),
        ("", "api.test", "empty"),
        ("x", "*", "anyone"),
        ("sk-ant-oat01-abc", "api.test", "subscription"),
        ("x", "https://a", "no scheme"),
    ] {
        host.pipe(
            &["secret", "set", "BAD", "--host", host_name],
            value.as_bytes(),
        )
        .fails(cause);
    }
}

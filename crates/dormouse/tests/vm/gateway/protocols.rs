//! Streams of every kind, to a host that has a secret, where the gateway does the most to them.

use super::outside::{Outside, SECRET, inspected_box};
use super::tools::python_client;
use crate::support::{assert_has, peak_mib};

#[test]
fn grpc_events_websockets_and_plain_tcp_hold_nothing_back() {
    let outside = Outside::start();
    let host = outside.host("", "");
    inspected_box(&host, &["--allow", "api.test,raw.test"]);
    let key = host.sh("echo Bearer $KEY");

    let called = python_client(&host, "grpc_chat");
    let masked = &key[.."Bearer ".len() + SECRET.len()];
    assert!(
        called.starts_with(&format!(
            "OK\n{masked}\n{key}\nNOT_FOUND no such thing\nPERMISSION_DENIED"
        )),
        "{called}"
    );
    assert_has(&called, "--allow denied.test");
    assert_has(&outside.heads("api.test")[0], SECRET);

    for version in ["--http1.1", "--http2"] {
        let events = format!("curl -sSN {version} https://api.test/events");
        let script =
            format!("{events} | {{ read a; curl -sS https://api.test/go-on; echo $a $(cat); }}");
        assert_eq!(host.sh(&script), "data: first data: second");
    }
    assert_eq!(python_client(&host, "websocket"), format!("{key}\n1000"));
    assert_has(&outside.last("api.test"), SECRET);
    assert_eq!(python_client(&host, "half_close"), "hello\n1000000");
}

#[test]
fn large_bodies_pass_whole_in_both_versions() {
    let outside = Outside::start();
    let host = outside.host("", "");
    inspected_box(&host, &[]);
    let sum = host.sh(
        "seq 3000000 >up; python3 -c \"import zlib; print(zlib.crc32(open('up', 'rb').read()))\"",
    );
    for (flag, version) in [("--http1.1", "HTTP/1.1"), ("--http2", "HTTP/2.0")] {
        assert_eq!(
            host.sh(&format!("curl -sS {flag} -T - https://api.test/digest <up")),
            sum
        );
        assert_eq!(
            host.sh(&format!(
                "curl -sS {flag} 'https://api.test/zeros?24' | wc -c"
            )),
            (24 << 20).to_string()
        );
        assert_has(&outside.last("api.test"), version);
        // The gateway refuses this before it has read any of it.
        assert_has(
            &host.sh(&format!(
                "curl -sS {flag} -H Expect: --data-binary @up https://unmapped.test/"
            )),
            "mapped_only",
        );
    }
}

#[test]
fn a_sandbox_that_hoards_connections_is_stopped_at_its_limit_and_its_neighbour_is_served() {
    let outside = Outside::start();
    let host = outside.host("connections = 40", "");
    inspected_box(&host, &[]);
    host.run(&["create", "neighbour", "--secret", "KEY"]).ok();
    python_client(&host, "half_close");
    let (server, before) = (host.server_pid(), peak_mib(host.server_pid()));

    assert_eq!(python_client(&host, "hoard 50"), "10");
    assert_eq!(
        host.sh_in("neighbour", "curl -sS 'https://api.test/zeros?8' | wc -c"),
        (8 << 20).to_string()
    );
    assert!(
        peak_mib(server) - before < 40,
        "{before} MiB became {}",
        peak_mib(server)
    );
    assert_has(
        &host.run(&["egress", "box", "--refused"]).ok(),
        "40 connections open at once",
    );
}

#[test]
#[ignore = "it waits six minutes"]
fn a_websocket_outlasts_a_long_silence() {
    let outside = Outside::start();
    let host = outside.host("", "");
    inspected_box(&host, &[]);
    assert!(python_client(&host, "websocket 330").ends_with("\n1000"));
}

//! Streams of every kind, to a host that has a secret, where the gateway does the most to them.

use super::outside::{Outside, SECRET, World};
use super::tools::python_client;
use crate::support::{assert_has, peak_mib, scenario};

/// Curl's option for each version of HTTP, and the name by which a site records that version.
const VERSIONS: [(&str, &str); 2] = [("--http1.1", "HTTP/1.1"), ("--http2", "HTTP/2.0")];

scenario!(
    a_stream: allow_two_hosts =>
    carries_grpc_both_ways_with_its_key_scrubbed,
    delivers_each_event_before_the_next_is_sent,
    carries_a_websocket_with_its_key_scrubbed,
    carries_plain_tcp_through_a_half_close,
);

fn allow_two_hosts() -> World {
    World::start().with_inspected_box(&["--allow", "api.test,raw.test"])
}

fn carries_grpc_both_ways_with_its_key_scrubbed(World { host, outside }: &World) {
    let key = host.sh("echo Bearer $KEY");
    // A gRPC message cannot change its length, so in one the placeholder is cut to the secret's.
    let cut_key = &key[.."Bearer ".len() + SECRET.len()];

    let printed = python_client(host, "grpc_chat");

    let expected = format!("OK\n{cut_key}\n{key}\nNOT_FOUND no such thing\nPERMISSION_DENIED");
    assert!(printed.starts_with(&expected), "{printed}");
    assert_has(&printed, "--allow denied.test");
    assert_has(&outside.heads("api.test")[0], SECRET);
}

fn delivers_each_event_before_the_next_is_sent(World { host, .. }: &World) {
    for (option, _) in VERSIONS {
        let script = format!(
            "curl -sSN {option} https://api.test/events | \
             {{ read a; curl -sS https://api.test/go-on; echo $a $(cat); }}"
        );
        assert_eq!(host.sh(&script), "data: first data: second");
    }
}

fn carries_a_websocket_with_its_key_scrubbed(World { host, outside }: &World) {
    let key = host.sh("echo Bearer $KEY");
    assert_eq!(python_client(host, "websocket"), format!("{key}\n1000"));
    assert_has(&outside.last("api.test"), SECRET);
}

fn carries_plain_tcp_through_a_half_close(World { host, .. }: &World) {
    assert_eq!(python_client(host, "half_close"), "hello\n1000000");
}

scenario!(
    a_large_body: write_large_file =>
    is_uploaded_whole,
    is_downloaded_whole,
    can_be_refused_before_it_is_read,
);

fn write_large_file() -> World {
    let world = World::start().with_inspected_box(&[]);
    world.host.sh("seq 3000000 >up");
    world
}

fn is_uploaded_whole(World { host, .. }: &World) {
    let sum = host.sh("python3 -c \"import zlib; print(zlib.crc32(open('up', 'rb').read()))\"");
    for (option, _) in VERSIONS {
        let upload = format!("curl -sS {option} -T - https://api.test/digest <up");
        assert_eq!(host.sh(&upload), sum);
    }
}

fn is_downloaded_whole(World { host, outside }: &World) {
    for (option, version) in VERSIONS {
        let download = format!("curl -sS {option} 'https://api.test/zeros?24' | wc -c");
        assert_eq!(host.sh(&download), (24 << 20).to_string());
        assert_has(&outside.last("api.test"), version);
    }
}

fn can_be_refused_before_it_is_read(World { host, .. }: &World) {
    for (option, _) in VERSIONS {
        let upload =
            format!("curl -sS {option} -H Expect: --data-binary @up https://unmapped.test/");
        assert_has(&host.sh(&upload), "mapped_only");
    }
}

scenario!(
    a_sandbox_that_hoards_connections: limit_to_40_connections =>
    is_stopped_at_its_limit,
    does_not_starve_its_neighbour,
    costs_the_server_little_ram,
    finds_the_limit_in_its_audit_log,
);

struct Hoarder {
    world: World,
    server: u32,
    peak_mib_before: u64,
}

fn limit_to_40_connections() -> Hoarder {
    let world = Outside::start()
        .with_server("connections = 40", "")
        .with_inspected_box(&[]);
    world
        .host
        .run(&["create", "neighbour", "--secret", "KEY"])
        .ok();
    // This copies the clients in, which must not count towards the RAM that is measured.
    python_client(&world.host, "half_close");

    let server = world.host.server_pid();
    Hoarder {
        world,
        server,
        peak_mib_before: peak_mib(server),
    }
}

fn is_stopped_at_its_limit(hoarder: &Hoarder) {
    let refused = python_client(&hoarder.world.host, "hoard 50");
    assert_eq!(refused, "10");
}

fn does_not_starve_its_neighbour(hoarder: &Hoarder) {
    let download = "curl -sS 'https://api.test/zeros?8' | wc -c";
    let received = hoarder.world.host.sh_in("neighbour", download);
    assert_eq!(received, (8 << 20).to_string());
}

fn costs_the_server_little_ram(hoarder: &Hoarder) {
    let before = hoarder.peak_mib_before;
    let after = peak_mib(hoarder.server);
    assert!(after - before < 40, "{before} MiB became {after}");
}

fn finds_the_limit_in_its_audit_log(hoarder: &Hoarder) {
    let refusals = hoarder.world.host.run(&["egress", "box", "--refused"]).ok();
    assert_has(&refusals, "40 connections open at once");
}

#[test]
#[ignore = "it waits six minutes"]
fn a_websocket_outlasts_a_long_silence() {
    let world = World::start().with_inspected_box(&[]);
    assert!(python_client(&world.host, "websocket 330").ends_with("\n1000"));
}

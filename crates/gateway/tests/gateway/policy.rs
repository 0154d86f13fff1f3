//! What a policy refuses, what it has inspected, and what a change does to open connections.

use dormouse_gateway::{Policy, Ports};
use http_body_util::BodyExt;
use hyper::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{
    PUBLIC, Sni, Socket, Version, World, allowing, assert_has, assert_served, exchange, full,
    inspecting, rules,
};

/// Only `allowed.test` may be reached, and only on port 443.
async fn with_one_allowed_host() -> World {
    World::new(Policy {
        ports: vec![Ports::only(443)],
        ..allowing("allowed.test")
    })
    .await
}

/// Sends a request to `host` over TLS that names `api.test`.
async fn get_api_through(world: &World, host: &str) -> String {
    let socket = world
        .secure(world.connect(host, 443), "api.test", &[], Sni::Sent)
        .await;
    exchange(Box::new(socket), "GET / HTTP/1.1").await
}

/// For each socket, whether a byte that is sent on it comes back.
async fn which_echo(sockets: &mut [Socket]) -> Vec<bool> {
    let mut echoes = Vec::new();
    for socket in sockets {
        echoes.push(socket.write_u8(0).await.is_ok() && socket.read_u8().await.is_ok());
    }
    echoes
}

#[tokio::test]
async fn a_host_that_is_not_allowed_is_refused_with_the_rule_that_it_needs() {
    let world = with_one_allowed_host().await;
    for (host, port, rule) in [
        ("denied.test", 443, "denied.test"),
        ("allowed.test", 80, "allowed.test:80"),
        ("api.test", 443, "api.test"),
    ] {
        let reply = world.get(host, port).await;
        assert!(reply.starts_with("HTTP/1.1 403"), "{reply}");
        assert_has(&reply, &format!("`dormouse policy box --allow {rule}`"));
        assert_eq!(world.reports().pop().unwrap(), format!("wants {rule}"));
    }
    assert!(world.network_log().is_empty());
}

#[tokio::test]
async fn a_client_that_does_not_speak_http_is_refused_in_text() {
    let world = with_one_allowed_host().await;
    let reply = world.send("denied.test", 22, "SSH-2.0-client").await;
    assert!(reply.starts_with("dormouse: this sandbox may not reach"));
    assert!(world.network_log().is_empty());
}

#[tokio::test]
async fn a_grpc_client_is_refused_in_its_own_headers() {
    let world = with_one_allowed_host().await;
    let mut guest = world.http2("denied.test", 443).await;
    let call = Request::post("https://denied.test/a.B/C")
        .header("content-type", "application/grpc")
        .body(full(""))
        .unwrap();

    let reply = guest.send_request(call).await.unwrap();

    assert_eq!(reply.status(), 403);
    assert_eq!(reply.headers()["grpc-status"], "7");
    assert_has(
        reply.headers()["grpc-message"].to_str().unwrap(),
        "--allow denied.test",
    );
    assert!(world.network_log().is_empty());
}

#[tokio::test]
async fn a_refusal_is_in_the_audit_log() {
    let world = with_one_allowed_host().await;
    world.get("denied.test", 443).await;
    let entry = world
        .entry(|entry| entry.host == "denied.test" && entry.received > 0)
        .await;
    assert_eq!(entry.port, 443);
    assert_eq!(entry.verdict, "refused");
}

#[tokio::test]
async fn each_request_is_judged_by_the_rules_for_requests() {
    let world = World::new(Policy {
        deny: rules("mapped.test/repos/private"),
        ..allowing("GET mapped.test/repos")
    })
    .await;
    for (head, expected) in [
        ("GET /repos/a?x=/../ HTTP/1.1", "origin"),
        (
            "POST /repos/a HTTP/1.1",
            "--allow 'POST mapped.test/repos/a'",
        ),
        (
            "GET /repos/a HTTP/1.1\r\nX-HTTP-Method-Override: delete",
            "may not send DELETE",
        ),
        ("trace /repos/a HTTP/1.1", "405"),
        ("put /repos/a HTTP/1.1", "may not send PUT"),
        (
            "GET /repos/PRIVATE HTTP/1.1",
            "the rule `mapped.test/repos/private` denies",
        ),
        ("GET /repos/%2e%2e/admin HTTP/1.1", "403"),
        (
            "GET /repos HTTP/1.1\r\nUpgrade: h2c\r\nConnection: upgrade",
            "origin",
        ),
    ] {
        assert_has(&world.send("mapped.test", 443, head).await, expected);
    }
    assert_eq!(world.origins_saw().matches(" HTTP/1.1").count(), 2);
    assert!(!world.origins_saw().contains("h2c"));
}

#[tokio::test]
async fn a_rule_about_requests_lets_no_other_protocol_pass() {
    let world = World::new(allowing("GET raw.test")).await;
    let reply = world.send("raw.test", 22, "SSH-2.0-client").await;
    assert_has(&reply, "only HTTP may go to raw.test");
    assert!(world.network_log().is_empty());
}

#[tokio::test]
async fn tls_is_inspected_only_where_the_policy_asks_for_it_or_needs_it() {
    let denying_posts = Policy {
        deny: rules("POST other.test"),
        ..Policy::open()
    };
    let exempting = Policy {
        exempt: rules("other.test"),
        ..inspecting()
    };
    for (policy, exempt_by_operator, is_inspected) in [
        (Policy::open(), "", false),
        (allowing("*.test"), "", false),
        (denying_posts, "", true),
        (inspecting(), "", true),
        (exempting, "", false),
        (inspecting(), "*.test", false),
    ] {
        let world = World::with(policy, |settings| {
            settings.exempt = rules(exempt_by_operator)
        })
        .await;
        // The origin's certificate is for another name, so the guest accepts only the gateway's.
        let socket = world.connect("other.test", 443);
        let handshake =
            tokio::spawn(async move { world.secure(socket, "other.test", &[], Sni::Sent).await });
        assert_eq!(handshake.await.is_ok(), is_inspected);
    }
}

#[tokio::test]
async fn an_allowed_host_is_no_door_to_another_on_the_same_server() {
    let world = World::new(allowing("front.test")).await;
    let over_tls = get_api_through(&world, "front.test").await;
    assert_has(&over_tls, "its TLS names another host, api.test");

    let head = "GET / HTTP/1.1\r\nHost: back.test";
    assert_has(
        &world.send("front.test", 80, head).await,
        "names another host",
    );
    assert_eq!(world.origins_saw(), "");
}

#[tokio::test]
async fn an_allowed_address_may_be_reached_under_any_name_but_gets_no_secret() {
    let world = World::new(allowing(PUBLIC)).await;
    assert_served(&get_api_through(&world, PUBLIC).await);
    assert_has(&world.origins_saw(), "Bearer stand-in");
}

#[tokio::test]
async fn a_change_cuts_only_the_tunnels_that_it_no_longer_allows() {
    let world = World::new(Policy {
        once: rules("once.test"),
        ..allowing("*.kept.test,gone.test,ruled.test,8-8-8-8.at.test")
    })
    .await;
    world.scripted(async |socket| {
        let (mut from, mut to) = tokio::io::split(socket);
        tokio::io::copy(&mut from, &mut to).await?;
        Ok(())
    });
    let hosts = [
        "a.kept.test",
        "gone.test",
        "ruled.test",
        "8-8-8-8.at.test",
        "once.test",
    ];
    let mut sockets = hosts.map(|host| world.connect(host, 7));
    assert_eq!(which_echo(&mut sockets).await, [true; 5]);
    assert_eq!(world.reports(), ["used once.test"]);

    let narrower = Policy {
        deny: rules("8.8.8.8"),
        ..allowing("*.kept.test,GET ruled.test,*.at.test")
    };
    world.set_policy(narrower).await;

    for &host in &hosts[1..] {
        world
            .entry(|entry| entry.host == host && entry.verdict == "cut")
            .await;
    }
    assert_eq!(
        which_echo(&mut sockets).await,
        [true, false, false, false, false]
    );
}

#[tokio::test]
async fn a_change_applies_to_the_next_request_on_an_inspected_connection() {
    let world = World::new(allowing("api.test")).await;
    world.serving(Version::Http1, async |_| {
        hyper::Response::new(full("origin"))
    });
    let mut guest = world.http1("api.test").await;

    world.set_policy(allowing("GET api.test")).await;

    for (method, status) in [("GET", 200), ("PUT", 403)] {
        let request = Request::builder().method(method).body(full("")).unwrap();
        guest.ready().await.unwrap();
        let reply = guest.send_request(request).await.unwrap();
        assert_eq!(reply.status(), status);
        reply.collect().await.unwrap();
    }
}

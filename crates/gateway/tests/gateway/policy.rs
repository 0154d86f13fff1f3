//! What a policy refuses, what it has inspected, and what a change of it does to open connections.

use dormouse_gateway::{Policy, Ports};
use http_body_util::BodyExt;
use hyper::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{PUBLIC, World, allowing, assert_has, exchange, full, rules};

#[tokio::test]
async fn a_host_that_is_not_allowed_gets_a_reason_and_no_look_up() {
    let world = World::new(Policy {
        ports: vec![Ports::only(443)],
        ..allowing("allowed.test")
    })
    .await;
    for (host, port, rule) in [
        ("denied.test", 443, "denied.test"),
        ("allowed.test", 80, "allowed.test:80"),
        ("api.test", 443, "api.test"),
    ] {
        let reply = world.get(host, port).await;
        assert!(
            reply.starts_with("HTTP/1.1 403")
                && reply.contains(&format!("`dormouse policy box --allow {rule}`")),
            "{reply}"
        );
        assert_eq!(world.told().pop().unwrap(), format!("wants {rule}"));
    }
    assert!(
        world
            .send("denied.test", 22, "SSH-2.0-client")
            .await
            .starts_with("dormouse: this sandbox may not reach")
    );

    let mut guest = world.http2("denied.test", 443).await;
    let call = || {
        Request::post("https://denied.test/a.B/C")
            .header("content-type", "application/grpc")
            .body(full(""))
            .unwrap()
    };
    let reply = guest.send_request(call()).await.unwrap();
    assert_eq!(
        (
            reply.status().as_u16(),
            reply.headers()["grpc-status"].to_str().unwrap()
        ),
        (403, "7")
    );
    assert_has(
        reply.headers()["grpc-message"].to_str().unwrap(),
        "--allow denied.test",
    );
    let entry = world
        .entry(|entry| (&*entry.host, entry.port) == ("denied.test", 443) && entry.received > 0)
        .await;
    assert_eq!(entry.verdict, "refused");
    assert!(world.log().is_empty());
}

#[tokio::test]
async fn methods_and_paths_are_judged_and_nothing_else_passes_beside_them() {
    let world = World::new(Policy {
        deny: rules("mapped.test/repos/private"),
        ..allowing("GET mapped.test/repos,GET raw.test")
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
    assert_has(
        &world.send("raw.test", 22, "SSH-2.0-client").await,
        "only HTTP may go to raw.test",
    );
    assert!(!world.log().concat().contains("raw.test"));
}

#[tokio::test]
async fn tls_is_inspected_for_an_agent_and_else_only_where_it_must_be() {
    let agent = Policy {
        inspect: true,
        ..Policy::open()
    };
    for (policy, operators, inspected) in [
        (Policy::open(), "", false),
        (allowing("*.test"), "", false),
        (
            Policy {
                deny: rules("POST other.test"),
                ..Policy::open()
            },
            "",
            true,
        ),
        (agent.clone(), "", true),
        (
            Policy {
                exempt: rules("other.test"),
                ..agent.clone()
            },
            "",
            false,
        ),
        (agent, "*.test", false),
    ] {
        let world = World::with(policy, |settings| settings.exempt = rules(operators)).await;
        // The origin's certificate is for another name, so the guest would accept only ours.
        let socket = world.connect("other.test", 443);
        let shown =
            tokio::spawn(async move { world.secure(socket, "other.test", &[], true).await }).await;
        assert_eq!(shown.is_ok(), inspected);
    }
}

#[tokio::test]
async fn an_allowed_host_is_no_door_to_another_on_the_same_server() {
    let world = World::new(allowing(&format!("front.test,{PUBLIC}"))).await;
    let through = async |host| {
        exchange(
            Box::new(
                world
                    .secure(world.connect(host, 443), "api.test", &[], true)
                    .await,
            ),
            "GET / HTTP/1.1",
        )
        .await
    };
    assert_has(
        &through("front.test").await,
        "its TLS names another host, api.test",
    );
    assert_has(
        &world
            .send("front.test", 80, "GET / HTTP/1.1\r\nHost: back.test")
            .await,
        "names another host",
    );
    assert_eq!(world.origins_saw(), "");
    assert!(through(PUBLIC).await.ends_with("origin"));
    assert_has(&world.origins_saw(), "Bearer stand-in");
}

#[tokio::test]
async fn a_change_cuts_what_it_no_longer_allows_and_nothing_else() {
    let world = World::new(Policy {
        once: rules("once.test"),
        ..allowing("*.kept.test,gone.test,ruled.test,8-8-8-8.at.test,api.test")
    })
    .await;
    world.scripted(async |socket| {
        let (mut from, mut to) = tokio::io::split(socket);
        tokio::io::copy(&mut from, &mut to).await.map(drop)
    });
    let mut sockets = [
        "a.kept.test",
        "gone.test",
        "ruled.test",
        "8-8-8-8.at.test",
        "once.test",
    ]
    .map(|host| world.connect(host, 7));
    let mut echoes = async || {
        let mut alive = Vec::new();
        for socket in &mut sockets {
            alive.push(socket.write_u8(0).await.is_ok() && socket.read_u8().await.is_ok());
        }
        alive
    };
    assert_eq!(echoes().await, [true; 5]);
    assert_eq!(world.told(), ["used once.test"]);
    world.serving(false, async |_| hyper::Response::new(full("origin")));
    let mut guest = world.http1("api.test").await;

    world
        .set_policy(Policy {
            deny: rules("8.8.8.8"),
            ..allowing("*.kept.test,GET ruled.test,*.at.test,GET api.test")
        })
        .await;
    for host in ["gone.test", "ruled.test", "8-8-8-8.at.test", "once.test"] {
        world
            .entry(|entry| entry.host == host && entry.verdict == "cut")
            .await;
    }
    assert_eq!(echoes().await, [true, false, false, false, false]);
    for (method, status) in [("GET", 200), ("PUT", 403)] {
        guest.ready().await.unwrap();
        let reply = guest
            .send_request(Request::builder().method(method).body(full("")).unwrap())
            .await
            .unwrap();
        assert_eq!(reply.status(), status);
        reply.collect().await.unwrap();
    }
}

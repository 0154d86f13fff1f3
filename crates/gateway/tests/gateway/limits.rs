//! A greedy sandbox beside a modest one.

use dormouse_gateway::{Limits, Policy};
use hyper::Request;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;

use crate::world::{World, assert_has, full};

#[tokio::test(start_paused = true)]
async fn a_sandbox_past_a_limit_is_told_which_and_its_neighbour_goes_on() {
    let greedy = World::with(Policy::open(), |settings| {
        settings.limits = Limits {
            connections: 3,
            rate: 10,
        }
    })
    .await;
    let modest = greedy.neighbour(Policy::open()).await;
    let is_served =
        async |world: &World| assert!(world.get("api.test", 443).await.ends_with("origin"));
    let rest = || tokio::time::sleep(std::time::Duration::from_secs(1));

    let held = [
        greedy.http1("api.test").await,
        greedy.http1("api.test").await,
        greedy.http1("api.test").await,
    ];
    let reply = greedy.get("api.test", 443).await;
    assert!(
        reply.starts_with("HTTP/1.1 429") && reply.contains("retry-after: 1"),
        "{reply}"
    );
    assert_has(&reply, "3 connections open at once");
    is_served(&modest).await;
    drop(held);
    rest().await;
    is_served(&greedy).await;
    rest().await;

    let (mut guest, mut statuses) = (greedy.http2("api.test", 443).await, Vec::new());
    let get = || Request::get("https://api.test/").body(full("")).unwrap();
    while statuses.last() != Some(&429) {
        statuses.push(guest.send_request(get()).await.unwrap().status().as_u16());
    }
    assert_eq!(statuses.len(), 11);
    is_served(&modest).await;
    rest().await;

    greedy.scripted(|socket| async move {
        std::future::pending::<()>().await;
        drop(socket);
        Ok(())
    });
    let guest = greedy.http2("api.test", 443).await;
    let (first, ..) = futures_util::future::select_all(
        (0..4).map(|_| Box::pin(guest.clone().send_request(get()))),
    )
    .await;
    assert_eq!(first.unwrap().status(), 429);
}

#[tokio::test]
async fn replies_that_a_guest_will_not_take_count_as_under_way_and_those_that_it_takes_do_not() {
    let world = World::with(Policy::open(), |settings| settings.limits.connections = 3).await;
    world.serving(true, async |request| {
        let body = full(request.uri().path()[1..].to_owned());
        hyper::Response::builder()
            .header("x-any", "thing")
            .body(body)
            .unwrap()
    });
    let mut client = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    let socket = TokioIo::new(world.open("api.test", 443, &["h2"]).await);
    let (mut guest, connection) = client
        .initial_stream_window_size(1)
        .handshake(socket)
        .await
        .unwrap();
    tokio::spawn(connection);
    let mut replies = Vec::new();
    for path in [""; 10].into_iter().chain(["unread"; 4]) {
        let request = Request::get(format!("https://api.test/{path}"))
            .body(full(""))
            .unwrap();
        replies.push(guest.send_request(request).await.unwrap());
    }
    assert_eq!(
        replies.iter().position(|reply| reply.status() == 429),
        Some(13)
    );
}

#[tokio::test]
async fn an_endless_head_is_refused_at_the_limit() {
    let world = World::new(Policy::open()).await;
    let head = |size| format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(size));
    assert!(
        world
            .send("api.test", 443, &head(60_000))
            .await
            .ends_with("origin")
    );
    let mut guest = world.open("api.test", 443, &[]).await;
    assert!(guest.write_all(head(1 << 20).as_bytes()).await.is_err());
    assert_has(
        &world
            .entry(|entry| entry.verdict == "refused")
            .await
            .reason
            .unwrap(),
        "64 KiB",
    );
    assert!(
        world
            .send(
                "api.test",
                443,
                &format!("GET / HTTP/1.1{}", "\r\nX: y".repeat(101))
            )
            .await
            .starts_with("HTTP/1.1 431")
    );
}

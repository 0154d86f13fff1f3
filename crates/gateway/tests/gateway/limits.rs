//! A greedy sandbox beside a modest one.

use std::time::Duration;

use dormouse_gateway::{Limits, Policy};
use futures_util::future::select_all;
use hyper::Request;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;

use crate::world::{Body, Version, World, assert_has, assert_served, full};

async fn with_low_limits() -> World {
    let limits = Limits {
        connections: 3,
        rate: 10,
    };
    World::with(Policy::open(), |settings| settings.limits = limits).await
}

fn get() -> Request<Body> {
    Request::get("https://api.test/").body(full("")).unwrap()
}

/// Opens as many connections as the limit allows, which last until the result is dropped.
async fn use_up_connections(world: &World) -> impl Sized {
    let mut connections = Vec::new();
    for _ in 0..3 {
        connections.push(world.http1("api.test").await);
    }
    connections
}

/// Sends requests until one is refused, and returns how many were served.
async fn use_up_rate(world: &World) -> usize {
    let mut guest = world.http2("api.test", 443).await;
    let mut served = 0;
    while guest.send_request(get()).await.unwrap().status() != 429 {
        served += 1;
    }
    served
}

fn head_with_header_of(size: usize) -> String {
    format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(size))
}

#[tokio::test(start_paused = true)]
async fn a_connection_past_the_limit_is_told_why() {
    let greedy = with_low_limits().await;
    let _connections = use_up_connections(&greedy).await;

    let reply = greedy.get("api.test", 443).await;

    assert!(reply.starts_with("HTTP/1.1 429"), "{reply}");
    assert_has(&reply, "retry-after: 1");
    assert_has(&reply, "3 connections open at once");
}

#[tokio::test(start_paused = true)]
async fn closed_connections_make_room_for_others() {
    let greedy = with_low_limits().await;
    drop(use_up_connections(&greedy).await);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_served(&greedy.get("api.test", 443).await);
}

#[tokio::test(start_paused = true)]
async fn a_request_past_the_rate_is_refused() {
    let greedy = with_low_limits().await;
    assert_eq!(use_up_rate(&greedy).await, 10);
}

#[tokio::test(start_paused = true)]
async fn one_sandboxs_limits_do_not_touch_its_neighbour() {
    let greedy = with_low_limits().await;
    let modest = greedy.neighbour(Policy::open()).await;

    use_up_rate(&greedy).await;
    assert_served(&modest.get("api.test", 443).await);

    tokio::time::sleep(Duration::from_secs(1)).await;
    let _connections = use_up_connections(&greedy).await;
    assert_served(&modest.get("api.test", 443).await);
}

#[tokio::test(start_paused = true)]
async fn a_request_past_the_limit_of_those_under_way_is_refused() {
    let greedy = with_low_limits().await;
    greedy.scripted(|socket| async move {
        std::future::pending::<()>().await;
        drop(socket);
        Ok(())
    });
    let guest = greedy.http2("api.test", 443).await;

    let requests = (0..4).map(|_| Box::pin(guest.clone().send_request(get())));
    let (first_reply, ..) = select_all(requests).await;

    assert_eq!(first_reply.unwrap().status(), 429);
}

#[tokio::test]
async fn only_replies_that_a_guest_will_not_take_count_as_under_way() {
    let world = World::with(Policy::open(), |settings| settings.limits.connections = 3).await;
    world.serving(Version::Http2, async |request| {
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
async fn a_head_within_the_limit_is_served() {
    let world = World::new(Policy::open()).await;
    let head = head_with_header_of(60_000);
    assert_served(&world.send("api.test", 443, &head).await);
}

#[tokio::test]
async fn an_endless_head_is_refused_at_the_limit() {
    let world = World::new(Policy::open()).await;
    let mut guest = world.open("api.test", 443, &[]).await;
    let head = head_with_header_of(1 << 20);
    assert!(guest.write_all(head.as_bytes()).await.is_err());

    let entry = world.entry(|entry| entry.verdict == "refused").await;
    assert_has(&entry.reason.unwrap(), "64 KiB");
}

#[tokio::test]
async fn a_head_with_too_many_headers_is_refused() {
    let world = World::new(Policy::open()).await;
    let head = format!("GET / HTTP/1.1{}", "\r\nX: y".repeat(101));
    let reply = world.send("api.test", 443, &head).await;
    assert!(reply.starts_with("HTTP/1.1 431"), "{reply}");
}

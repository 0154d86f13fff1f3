//! The server's own requests: their pool of connections, and redirects.

use std::time::Duration;

use dormouse_gateway::{FinalReply, Policy, RedirectError, RequestError, follow_redirects};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, AUTHORIZATION, HeaderValue};
use hyper::{HeaderMap, Request, Response, StatusCode};
use tokio::io::AsyncWriteExt;

use crate::world::{Version, World, assert_has, full, read_head};

const MAX_REDIRECTS: usize = 3;

fn request(method: &str, url: &str) -> Request<Vec<u8>> {
    Request::builder()
        .method(method)
        .uri(url)
        .body(Vec::new())
        .unwrap()
}

/// Lets every other task run. The clock is paused, so this takes no time.
async fn settle() {
    tokio::time::sleep(Duration::from_millis(10)).await;
}

/// Sends a request, and waits until its connection is back in the pool or has closed.
async fn send(world: &World, method: &str) -> Result<StatusCode, RequestError> {
    let reply = world
        .gateway
        .send(request(method, "https://api.test/"))
        .await?;
    settle().await;
    Ok(reply.status())
}

async fn with_keep_alive_origin() -> World {
    let world = World::new(Policy::open()).await;
    world.serving(Version::Http1, async |_| Response::new(full("origin")));
    world
}

/// The origin answers one request on each connection, and hangs up once it has read the next.
async fn with_origin_that_drops_second_requests() -> World {
    let world = World::new(Policy::open()).await;
    world.scripted(async |mut socket| {
        read_head(&mut socket).await?;
        socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await?;
        read_head(&mut socket).await?;
        Ok(())
    });
    world
}

/// The origin redirects `/away` to `location`, and answers any other path.
async fn with_redirect_to(location: &'static str) -> World {
    let world = World::new(Policy::open()).await;
    world.replying(move |head| {
        let start = if head.starts_with("GET /away ") {
            format!("HTTP/1.1 302 Found\r\nlocation: {location}")
        } else {
            "HTTP/1.1 200 OK".to_owned()
        };
        let reply = format!("{start}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        vec![reply.into()]
    });
    world
}

/// Gets `/away` with a token, following redirects.
async fn follow(world: &World) -> anyhow::Result<FinalReply<Incoming>> {
    let mut headers = HeaderMap::new();
    headers.insert(AUTHORIZATION, HeaderValue::from_static("Bearer the-token"));
    headers.insert(ACCEPT, HeaderValue::from_static("text/plain"));
    let send =
        |request| async move { anyhow::Ok(world.gateway.open_allowing_http(request).await?) };
    follow_redirects(
        "https://api.test/away".parse()?,
        headers,
        MAX_REDIRECTS,
        send,
    )
    .await
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_used_again() {
    let world = with_keep_alive_origin().await;
    for method in ["POST", "GET", "POST"] {
        assert_eq!(send(&world, method).await, Ok(StatusCode::OK));
    }
    assert_eq!(world.dial_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_the_server_has_closed_fails_no_request() {
    // This origin closes each connection after one reply, without saying that it will.
    let world = World::new(Policy::open()).await;
    for _ in 0..2 {
        assert_eq!(send(&world, "POST").await, Ok(StatusCode::OK));
    }
    assert_eq!(world.dial_count(), 2);
    assert_eq!(world.origins_saw().matches("POST /").count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_get_that_crosses_the_servers_close_is_sent_again() {
    let world = with_origin_that_drops_second_requests().await;
    for _ in 0..2 {
        assert_eq!(send(&world, "GET").await, Ok(StatusCode::NO_CONTENT));
    }
    assert_eq!(world.dial_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_post_that_the_server_may_have_read_is_not_sent_again() {
    let world = with_origin_that_drops_second_requests().await;
    send(&world, "POST").await.unwrap();

    let error = send(&world, "POST").await.unwrap_err();

    assert!(error.may_have_been_sent(), "{error:?}");
    assert_eq!(world.dial_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_failure_on_a_new_connection_is_final() {
    let world = World::new(Policy::open()).await;
    world.replying(|_| Vec::new());
    assert!(send(&world, "GET").await.is_err());
    assert_eq!(world.dial_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_needs_tls_gets_no_plain_connection_from_the_pool() {
    let world = with_keep_alive_origin().await;
    let get = || request("GET", "http://api.test:8080/");
    let reply = world.gateway.open_allowing_http(get()).await.unwrap();
    http_body_util::BodyExt::collect(reply).await.unwrap();
    settle().await;

    let error = world.gateway.open(get()).await.unwrap_err();

    assert!(matches!(error, RequestError::Tls(_)), "{error:?}");
    assert_eq!(world.dial_count(), 2);
}

#[tokio::test]
async fn a_host_that_the_operator_has_mapped_to_plain_http_is_asked_in_the_clear() {
    let world = World::new(Policy::open()).await;
    let reply = world
        .gateway
        .send(request("GET", "https://mapped.test/a?b"))
        .await
        .unwrap();
    assert_eq!(reply.into_body(), "origin");
    assert_eq!(world.network_log(), ["dial 127.0.0.1:4000"]);
    assert_has(
        &world.origins_saw(),
        "GET /a?b HTTP/1.1\r\nhost: mapped.test\r\n",
    );
}

#[tokio::test]
async fn the_guard_applies_to_the_servers_own_requests() {
    let world = World::new(Policy::open()).await;
    let sent = world
        .gateway
        .send(request("GET", "https://10-0-0-1.at.test/"))
        .await;
    assert!(matches!(sent, Err(RequestError::Refused(_))), "{sent:?}");
    assert_eq!(world.dial_count(), 0);
}

#[tokio::test]
async fn credentials_follow_a_redirect_within_their_origin() {
    let world = with_redirect_to("/here").await;
    let followed = follow(&world).await.unwrap();
    assert_eq!(followed.url.as_str(), "https://api.test/here");
    assert_eq!(followed.reply.status(), 200);
    assert_eq!(world.origins_saw().matches("the-token").count(), 2);
}

#[tokio::test]
async fn credentials_follow_no_redirect_to_another_origin() {
    for location in [
        "http://other.test/",
        "http://api.test/",
        "https://api.test:8443/",
    ] {
        let world = with_redirect_to(location).await;
        assert_eq!(follow(&world).await.unwrap().url.as_str(), location);
        assert_eq!(world.origins_saw().matches("the-token").count(), 1);
        assert_eq!(world.origins_saw().matches("text/plain").count(), 2);
    }
}

#[tokio::test]
async fn a_loop_of_redirects_ends_at_the_limit() {
    let world = with_redirect_to("/away").await;
    let error = follow(&world).await.err().unwrap();
    assert!(matches!(
        error.downcast_ref::<RedirectError>(),
        Some(RedirectError::TooMany(MAX_REDIRECTS))
    ));
    assert_eq!(
        world.origins_saw().matches("GET /away").count(),
        1 + MAX_REDIRECTS
    );
}

#[tokio::test]
async fn a_redirect_does_not_lead_past_the_guard() {
    let world = with_redirect_to("http://10.0.0.1/").await;
    let error = follow(&world).await.err().unwrap();
    assert_has(&error.to_string(), "private address");
    assert_eq!(world.dial_count(), 1);
}

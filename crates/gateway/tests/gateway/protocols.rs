//! Each version of HTTP on each side, and what is not HTTP.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::SendRequest;
use hyper::{HeaderMap, Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::Version::{Http1, Http2};
use crate::world::{Body, KEY, World, allowing, assert_has, full, inspecting, read_head};

/// Sends the body back as it comes, with its trailers.
async fn mirror(request: Request<Incoming>) -> Response<Body> {
    let cookies = request.headers().get_all("cookie").iter().count();
    let reply = Response::builder()
        .header("seen", format!("{:?} {cookies}", request.version()))
        .header("trailer", "sum");
    reply
        .body(request.into_body().map_err(std::io::Error::other).boxed())
        .unwrap()
}

#[tokio::test]
async fn bodies_stream_both_ways_with_their_trailers_between_any_two_versions() {
    for (guest_version, origin_version, port) in [
        (Http1, Http1, 443),
        (Http1, Http2, 443),
        (Http2, Http1, 443),
        (Http2, Http2, 443),
        (Http2, Http2, 50051),
    ] {
        let world = World::new(inspecting()).await;
        world.serving(origin_version, mirror);
        if port != 443 {
            // The origin would speak first, and so pass for a protocol of its own.
            world.set_policy(allowing("POST api.test")).await;
        }
        let (frames, mut queue) = tokio::sync::mpsc::channel(1);
        let body =
            StreamBody::new(futures_util::stream::poll_fn(move |cx| queue.poll_recv(cx))).boxed();
        let request = Request::post("https://api.test/")
            .header("te", "trailers")
            .header("trailer", "sum")
            .header("cookie", "a=1")
            .header("cookie", "b=2")
            .body(body)
            .unwrap();

        let sent = match guest_version {
            Http1 => world.http1("api.test").await.send_request(request).await,
            Http2 => {
                world
                    .http2("api.test", port)
                    .await
                    .send_request(request)
                    .await
            }
        };
        let mut reply = sent.unwrap();
        // The origin's version, and how many cookie headers it saw.
        let expected = match (guest_version, origin_version) {
            (Http1, Http1) => "HTTP/1.1 2",
            (Http2, Http1) => "HTTP/1.1 1",
            (_, Http2) => "HTTP/2.0 2",
        };
        assert_eq!(reply.headers()["seen"], expected);

        for piece in ["data: one\n\n", "data: two\n\n"] {
            frames
                .send(Ok(Frame::data(Bytes::from(piece))))
                .await
                .unwrap();
            assert_eq!(
                reply.frame().await.unwrap().unwrap().into_data().unwrap(),
                piece
            );
        }
        let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
        frames
            .send(Ok(Frame::trailers(trailers.clone())))
            .await
            .unwrap();
        drop(frames);
        assert_eq!(reply.collect().await.unwrap().trailers(), Some(&trailers));
    }
}

/// The origin speaks HTTP/2, and sends as many bytes as the path says.
async fn with_origin_of_sized_bodies() -> World {
    let world = World::new(inspecting()).await;
    world.serving(Http2, async |request| {
        let size = request.uri().path()[1..].parse().unwrap();
        Response::new(full(vec![b' '; size]))
    });
    world
}

async fn request_bytes(mut guest: SendRequest<Body>, size: usize) -> Response<Incoming> {
    let request = Request::get(format!("https://api.test/{size}"))
        .body(full(""))
        .unwrap();
    guest.send_request(request).await.unwrap()
}

async fn length_of(reply: Response<Incoming>) -> usize {
    reply.collect().await.unwrap().to_bytes().len()
}

#[tokio::test]
async fn streams_share_one_upstream_connection() {
    let world = with_origin_of_sized_bodies().await;
    let guest = world.http2("api.test", 443).await;

    let replies = join_all((0..50).map(|_| request_bytes(guest.clone(), 10_000))).await;

    for reply in replies {
        assert_eq!(length_of(reply).await, 10_000);
    }
    assert_eq!(world.dial_count(), 1);
}

#[tokio::test]
async fn a_stream_that_stalls_holds_up_no_other() {
    let world = with_origin_of_sized_bodies().await;
    let guest = world.http2("api.test", 443).await;
    let _unread = request_bytes(guest.clone(), 32 << 20).await;

    let reply = request_bytes(guest.clone(), 4 << 20).await;

    assert_eq!(length_of(reply).await, 4 << 20);
}

#[tokio::test]
async fn a_connection_that_the_origin_drops_as_it_is_used_again_costs_no_safe_request() {
    let world = World::new(inspecting()).await;
    world.scripted(async |mut socket| {
        read_head(&mut socket).await?;
        socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await?;
        read_head(&mut socket).await?;
        Ok(())
    });
    let mut guest = world.http1("api.test").await;
    for (method, status) in [("GET", 204), ("GET", 204), ("POST", 502)] {
        guest.ready().await.unwrap();
        let reply = guest
            .send_request(Request::builder().method(method).body(full("")).unwrap())
            .await
            .unwrap();
        assert_eq!(reply.status(), status, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_closes_its_half_gets_its_reply_unless_that_stands_still() {
    for (port, delay, answered) in [(80, 20, true), (443, 20, true), (443, 40, false)] {
        let world = World::new(inspecting()).await;
        world.scripted(move |mut socket| async move {
            read_head(&mut socket).await?;
            for piece in ["HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n", "1.", "2."] {
                tokio::time::sleep(Duration::from_secs(delay)).await;
                socket.write_all(piece.as_bytes()).await?;
            }
            std::future::pending().await
        });
        let mut guest = world.open("api.test", port, &[]).await;
        guest.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        guest.shutdown().await.unwrap();
        let mut reply = String::new();
        let _ = guest.read_to_string(&mut reply).await;
        assert_eq!(
            reply.contains("1.") && reply.contains("2."),
            answered,
            "{reply}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn other_protocols_pass_unchanged_whoever_speaks_first() {
    for (port, protocols, greeting) in [
        (25, &[][..], "220 hi"),
        (5432, &[], ""),
        (8443, &[], "* OK"),
        (443, &["postgresql"], ""),
    ] {
        let world = World::new(inspecting()).await;
        *world.network.protocols.lock() = protocols.into();
        world.scripted(move |mut socket| async move {
            socket.write_all(greeting.as_bytes()).await?;
            let mut heard = Vec::new();
            socket.read_to_end(&mut heard).await?;
            tokio::time::sleep(Duration::from_secs(3600)).await;
            socket.write_all(&heard).await?;
            socket.shutdown().await
        });
        let mut guest = world.open("api.test", port, protocols).await;
        let started = tokio::time::Instant::now();
        guest
            .read_exact(&mut vec![0; greeting.len()])
            .await
            .unwrap();
        assert_eq!(started.elapsed(), Duration::ZERO);
        tokio::time::sleep(Duration::from_secs(3600)).await;
        guest.write_all(b"\0stand-in").await.unwrap();
        guest.shutdown().await.unwrap();
        let mut reply = String::new();
        guest.read_to_string(&mut reply).await.unwrap();
        assert_eq!(reply, "\0stand-in");
        let entry = world.entry(|entry| !entry.open).await;
        assert_eq!(entry.verdict, "allowed");
        assert!(entry.sent >= 9 && entry.received >= 9);
        assert!(entry.address.is_some());
    }
}

#[tokio::test]
async fn http_inside_tls_is_found_on_any_port() {
    let world = World::new(inspecting()).await;
    world.get("api.test", 8443).await;
    assert_has(&world.origins_saw(), KEY);
}

#[tokio::test]
async fn a_cut_reply_stays_cut() {
    let world = World::new(inspecting()).await;
    world.replying(|_| {
        vec![b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nhalf.\r\n".into()]
    });

    let reply = world.get("api.test", 8443).await;

    assert!(reply.ends_with("half.\r\n"), "{reply}");
    let entry = world.entry(|entry| entry.verdict == "failed").await;
    assert_has(&entry.reason.unwrap(), "cut off");
}

//! Origins that repeat a secret.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use dormouse_gateway::Policy;
use flate2::write::GzEncoder;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{HeaderMap, Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{KEY, PLACEHOLDER, Version, World, assert_has, full, read_head};

const GZIP: &str = "content-encoding: gzip\r\n";

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// The pieces of a reply that states its length.
fn sized(headers: &str, body: &[u8]) -> Vec<Vec<u8>> {
    let length = body.len();
    let head = format!("HTTP/1.1 200 OK\r\n{headers}content-length: {length}\r\n\r\n");
    vec![head.into(), body.into()]
}

/// The pieces of a reply that comes in chunks of `size` bytes.
fn chunked(headers: &str, body: &[u8], size: usize) -> Vec<Vec<u8>> {
    let head = format!("HTTP/1.1 200 OK\r\n{headers}transfer-encoding: chunked\r\n\r\n");
    let mut pieces = vec![head.into_bytes()];
    for chunk in body.chunks(size) {
        let length = format!("{:x}\r\n", chunk.len());
        pieces.push([length.as_bytes(), chunk, b"\r\n"].concat());
    }
    pieces.push(b"0\r\n\r\n".to_vec());
    pieces
}

/// What a guest that accepts any compression gets of `reply`.
async fn fetch(world: &World, reply: Vec<Vec<u8>>) -> hyper::Result<(HeaderMap, Bytes)> {
    world.replying(move |_| reply.clone());
    let request = Request::get("/")
        .header("accept-encoding", "br, gzip, zstd")
        .body(full(""))
        .unwrap();
    let mut guest = world.http1("api.test").await;
    let (head, body) = guest.send_request(request).await?.into_parts();
    Ok((head.headers, body.collect().await?.to_bytes()))
}

fn grpc_message(compressed_flag: u8, content: &[u8]) -> Vec<u8> {
    let length = u32::try_from(content.len()).unwrap();
    [&[compressed_flag][..], &length.to_be_bytes(), content].concat()
}

fn websocket_frame(first_byte: u8, text: &str) -> Vec<u8> {
    let length = u8::try_from(text.len()).unwrap();
    [&[first_byte, length][..], text.as_bytes()].concat()
}

/// An HTTP/2 frame that ends the connection for a protocol error, with `debug_data`.
fn go_away_frame(debug_data: &str) -> Vec<u8> {
    let length = 8 + u8::try_from(debug_data.len()).unwrap();
    let header = [0, 0, length, 7, 0, 0, 0, 0, 0];
    let last_stream = 0_u32.to_be_bytes();
    let error_code = 1_u32.to_be_bytes();
    [
        &header[..],
        &last_stream,
        &error_code,
        debug_data.as_bytes(),
    ]
    .concat()
}

#[tokio::test]
async fn an_echo_in_a_head_becomes_the_placeholder() {
    let world = World::new(Policy::open()).await;
    world.replying(|head| {
        let basic = head
            .lines()
            .find_map(|line| line.strip_prefix("Authorization: "))
            .unwrap();
        let reply = format!(
            "HTTP/1.1 302 bad {KEY}\r\nLocation: /?k={KEY}&q=a%26b+c%3D1234\r\n\
             Seen: {basic}\r\n\r\n{basic}"
        );
        vec![reply.into()]
    });
    let basic = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("u:{PLACEHOLDER}"))
    );
    let head = format!("GET / HTTP/1.1\r\nAuthorization: {basic}");

    let reply = world.send("api.test", 443, &head).await;

    let expected = format!(
        "HTTP/1.1 302 Found\r\nLocation: /?k={PLACEHOLDER}&q=for-query\r\nSeen: {basic}\r\n"
    );
    assert!(reply.starts_with(&expected), "{reply}");
    let without_padding = &basic[..basic.len() - 4];
    assert_eq!(reply.matches(without_padding).count(), 2, "{reply}");
}

#[tokio::test]
async fn an_echo_in_a_body_becomes_the_placeholder_however_it_is_cut_or_packed() {
    let world = World::new(Policy::open()).await;
    for filler in [0, 3 << 20] {
        let text = |key: &str| format!("{}key={key};{key}", "x ".repeat(filler / 2));
        let body = text(KEY).into_bytes();
        let size = 1 + filler / 100;
        let (front, back) = body.split_at(body.len() - 9);
        for reply in [
            sized("", &body),
            chunked("", &body, size),
            sized(GZIP, &gzip(&body)),
            chunked(GZIP, &[gzip(front), gzip(back)].concat(), size),
            vec![b"HTTP/1.0 200 OK\r\n\r\n".into(), body.clone()],
        ] {
            let (headers, body) = fetch(&world, reply).await.unwrap();
            assert!(body == text(PLACEHOLDER), "{headers:?}");
            assert!(!headers.contains_key("content-encoding"));
        }
    }
}

#[tokio::test]
async fn a_server_is_offered_only_compression_that_can_be_undone() {
    let world = World::new(Policy::open()).await;
    fetch(&world, sized("", b"text")).await.unwrap();
    assert_has(&world.origins_saw(), "accept-encoding: gzip\r\n");
}

#[tokio::test]
async fn a_small_body_with_no_echo_stays_compressed() {
    let world = World::new(Policy::open()).await;
    let innocent = gzip(b"nothing of the kind");
    let (_, body) = fetch(&world, sized(GZIP, &innocent)).await.unwrap();
    assert_eq!(body, innocent);
}

#[tokio::test]
async fn a_download_with_an_echo_keeps_its_length() {
    let world = World::new(Policy::open()).await;
    let download = [&[0; 100_000], KEY.as_bytes()].concat();
    let reply = sized("content-type: application/zip\r\n", &download);

    let (headers, body) = fetch(&world, reply).await.unwrap();

    assert_eq!(headers["content-length"], download.len().to_string());
    assert!(body[100_000..].starts_with(PLACEHOLDER.as_bytes()));
}

#[tokio::test]
async fn an_unknown_compression_is_not_passed_on() {
    let world = World::new(Policy::open()).await;
    let reply = sized("content-encoding: br\r\n", KEY.as_bytes());
    let (_, body) = fetch(&world, reply).await.unwrap();
    assert_has(
        &String::from_utf8_lossy(&body),
        "cannot be checked for secrets",
    );
}

#[tokio::test]
async fn broken_gzip_is_not_passed_on() {
    let world = World::new(Policy::open()).await;
    let packed = gzip(KEY.as_bytes());
    for broken in [
        KEY.as_bytes(),
        &packed[..packed.len() - 9],
        &[&packed, KEY.as_bytes()].concat(),
    ] {
        assert!(fetch(&world, sized(GZIP, broken)).await.is_err());
    }
}

#[tokio::test]
async fn a_file_that_is_gzipped_unasked_arrives_byte_for_byte_or_not_at_all() {
    let world = World::new(Policy::open()).await;
    let text: String = (0..100_000).map(|number| format!("{number} the")).collect();
    for (coding, file, is_clean) in [
        ("gzip", gzip(text.as_bytes()), true),
        ("UTF-8", text.clone().into(), true),
        ("gzip", gzip(format!("{text}{KEY}").as_bytes()), false),
    ] {
        let reply = sized(&format!("content-encoding: {coding}\r\n"), &file);
        world.replying(move |_| reply.clone());
        let mut guest = world.http1("api.test").await;
        let reply = guest.send_request(Request::new(full(""))).await.unwrap();
        match reply.collect().await {
            Ok(body) => assert!(is_clean && body.to_bytes() == file, "{coding}"),
            Err(error) => assert!(!is_clean, "{coding}: {error}"),
        }
    }
}

#[tokio::test]
async fn a_servers_last_words_are_not_repeated() {
    let world = World::new(Policy::open()).await;
    *world.network.protocols.lock() = vec!["h2"];
    world.scripted(async |mut socket| {
        let empty_settings: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let frames = [empty_settings.to_vec(), go_away_frame(KEY)].concat();
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        socket.write_all(&frames).await?;
        socket.read_to_end(&mut Vec::new()).await?;
        Ok(())
    });
    let request = Request::post("https://api.test/")
        .header("x-key", PLACEHOLDER)
        .body(full(""))
        .unwrap();
    let reply = world
        .http2("api.test", 443)
        .await
        .send_request(request)
        .await
        .unwrap();
    assert_eq!(reply.status(), 502);
    let body = reply.collect().await.unwrap().to_bytes();
    let shown = format!("{body:?} {:?}", world.reports());
    assert!(!shown.contains(KEY), "{shown}");
}

#[tokio::test]
async fn text_that_only_looks_like_the_start_of_a_secret_is_not_held_for_good() {
    let world = World::new(Policy::open()).await;
    world.scripted(async |mut socket| {
        read_head(&mut socket).await?;
        socket
            .write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nwith\r\n")
            .await?;
        std::future::pending().await
    });
    let mut body = world
        .http1("api.test")
        .await
        .send_request(Request::new(full("")))
        .await
        .unwrap();
    let mut seen = Vec::new();
    while seen.len() < 4 {
        seen.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
    }
    assert_eq!(seen, b"with");
}

#[tokio::test]
async fn grpc_messages_keep_their_framing() {
    let world = World::new(Policy::open()).await;
    let wire = [
        grpc_message(0, KEY.as_bytes()),
        grpc_message(0, b""),
        grpc_message(1, &gzip(KEY.as_bytes())),
        grpc_message(0, b"the/real"),
    ]
    .concat();
    world.serving(Version::Http2, move |_| {
        let trailers =
            HeaderMap::from_iter([("grpc-message".parse().unwrap(), KEY.parse().unwrap())]);
        let frames: Vec<_> = wire
            .chunks(3)
            .map(|piece| Frame::data(Bytes::copy_from_slice(piece)))
            .chain([Frame::trailers(trailers)])
            .map(Ok)
            .collect();
        let reply = Response::builder()
            .header("content-type", "application/grpc")
            .header("grpc-encoding", "gzip");
        std::future::ready(
            reply
                .body(StreamBody::new(futures_util::stream::iter(frames)).boxed())
                .unwrap(),
        )
    });
    let request = Request::post("https://api.test/a.B/C")
        .body(full(""))
        .unwrap();
    let reply = world
        .http2("api.test", 443)
        .await
        .send_request(request)
        .await
        .unwrap()
        .collect()
        .await
        .unwrap();
    assert_eq!(reply.trailers().unwrap()["grpc-message"], PLACEHOLDER);
    let masked = grpc_message(0, &PLACEHOLDER.repeat(3).as_bytes()[..KEY.len()]);
    assert_eq!(
        reply.to_bytes(),
        [
            masked.clone(),
            grpc_message(0, b""),
            masked,
            grpc_message(0, b"the/real")
        ]
        .concat()
    );
}

#[tokio::test]
async fn a_websocket_is_scrubbed_across_its_fragments() {
    let world = World::new(Policy::open()).await;
    let head =
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
            .to_vec();
    world.replying(move |_| {
        vec![
            head.clone(),
            websocket_frame(0x01, &format!("a {}", &KEY[..9])),
            websocket_frame(0x89, KEY),
            websocket_frame(0x80, &KEY[9..]),
        ]
    });
    let mut guest = world.open("api.test", 443, &[]).await;
    let request = "GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                   Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n";
    guest.write_all(request.as_bytes()).await.unwrap();
    assert_has(&read_head(&mut guest).await.unwrap(), "101");
    let mut frames = Vec::new();
    guest.read_to_end(&mut frames).await.unwrap();
    assert_eq!(
        frames,
        [
            websocket_frame(0x01, "a "),
            websocket_frame(0x89, &PLACEHOLDER.repeat(3)[..KEY.len()]),
            websocket_frame(0x80, PLACEHOLDER)
        ]
        .concat()
    );
    assert!(!world.origins_saw().contains("deflate"));
}

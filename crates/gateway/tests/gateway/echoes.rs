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

use crate::world::{KEY, STAND_IN, World, assert_has, full, read_head};

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder
        .write_all(plain)
        .and_then(|()| encoder.finish())
        .unwrap()
}

fn sized(headers: &str, body: &[u8]) -> Vec<Vec<u8>> {
    vec![
        format!(
            "HTTP/1.1 200 OK\r\n{headers}content-length: {}\r\n\r\n",
            body.len()
        )
        .into(),
        body.into(),
    ]
}

fn chunked(headers: &str, body: &[u8], size: usize) -> Vec<Vec<u8>> {
    let chunks = body
        .chunks(size)
        .chain([&[][..]])
        .map(|chunk| [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    [format!("HTTP/1.1 200 OK\r\n{headers}transfer-encoding: chunked\r\n\r\n").into()]
        .into_iter()
        .chain(chunks)
        .collect()
}

async fn fetch(world: &World, reply: Vec<Vec<u8>>) -> hyper::Result<(HeaderMap, Bytes)> {
    world.replying(move |_| reply.clone());
    let request = Request::get("/")
        .header("accept-encoding", "br, gzip, zstd")
        .body(full(""))
        .unwrap();
    let (head, body) = world
        .http1("api.test")
        .await
        .send_request(request)
        .await?
        .into_parts();
    Ok((head.headers, body.collect().await?.to_bytes()))
}

#[tokio::test]
async fn an_echo_in_a_head_becomes_the_placeholder() {
    let world = World::new(Policy::open()).await;
    world.replying(|head| {
        let basic = head.lines().find_map(|line| line.strip_prefix("Authorization: ")).unwrap();
        vec![
            format!("HTTP/1.1 302 bad {KEY}\r\nLocation: /?k={KEY}&q=a%26b+c%3D1234\r\nSeen: {basic}\r\n\r\n{basic}")
                .into(),
        ]
    });
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("u:{STAND_IN}")));
    let reply = world
        .send(
            "api.test",
            443,
            &format!("GET / HTTP/1.1\r\nAuthorization: {basic}"),
        )
        .await;
    assert!(
        reply.starts_with(&format!(
            "HTTP/1.1 302 Found\r\nLocation: /?k={STAND_IN}&q=for-query\r\nSeen: {basic}\r\n"
        )),
        "{reply}"
    );
    assert_eq!(
        reply.matches(&basic[..basic.len() - 4]).count(),
        2,
        "{reply}"
    );
}

#[tokio::test]
async fn an_echo_in_a_body_becomes_the_placeholder_however_it_is_cut_or_packed() {
    const GZIP: &str = "content-encoding: gzip\r\n";
    let world = World::new(Policy::open()).await;
    for filler in [0, 3 << 20] {
        let text = |key: &str| format!("{}key={key};{key}", "x ".repeat(filler / 2));
        let (body, size) = (text(KEY).into_bytes(), 1 + filler / 100);
        let (front, back) = body.split_at(body.len() - 9);
        for reply in [
            sized("", &body),
            chunked("", &body, size),
            sized(GZIP, &gzip(&body)),
            chunked(GZIP, &[gzip(front), gzip(back)].concat(), size),
            vec![b"HTTP/1.0 200 OK\r\n\r\n".into(), body.clone()],
        ] {
            let (headers, body) = fetch(&world, reply).await.unwrap();
            assert!(
                body == text(STAND_IN) && !headers.contains_key("content-encoding"),
                "{headers:?}"
            );
        }
    }
    assert_has(&world.origins_saw(), "accept-encoding: gzip\r\n");

    let innocent = gzip(b"nothing of the kind");
    assert_eq!(
        fetch(&world, sized(GZIP, &innocent)).await.unwrap().1,
        innocent
    );
    let download = [&[0; 100_000], KEY.as_bytes()].concat();
    let (headers, body) = fetch(
        &world,
        sized("content-type: application/zip\r\n", &download),
    )
    .await
    .unwrap();
    assert!(
        headers["content-length"] == download.len().to_string()
            && body[100_000..].starts_with(STAND_IN.as_bytes())
    );
}

#[tokio::test]
async fn what_cannot_be_looked_into_is_not_passed_on() {
    let world = World::new(Policy::open()).await;
    let (_, body) = fetch(&world, sized("content-encoding: br\r\n", KEY.as_bytes()))
        .await
        .unwrap();
    assert_has(
        &String::from_utf8_lossy(&body),
        "cannot be checked for secrets",
    );
    let packed = gzip(KEY.as_bytes());
    for broken in [
        KEY.as_bytes(),
        &packed[..packed.len() - 9],
        &[&packed, KEY.as_bytes()].concat(),
    ] {
        assert!(
            fetch(&world, sized("content-encoding: gzip\r\n", broken))
                .await
                .is_err()
        );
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
        let body = world
            .http1("api.test")
            .await
            .send_request(Request::new(full("")))
            .await
            .unwrap()
            .collect()
            .await;
        assert!(
            body.ok().map(|body| body.to_bytes()) == is_clean.then_some(file.into()),
            "{coding}"
        );
    }
}

#[tokio::test]
async fn a_servers_last_words_are_not_repeated() {
    let world = World::new(Policy::open()).await;
    *world.net.protocols.lock().unwrap() = vec!["h2"];
    world.scripted(async |mut socket| {
        let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let go_away = [
            0,
            0,
            8 + u8::try_from(KEY.len()).unwrap(),
            7,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
            1,
        ];
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        socket
            .write_all(&[&settings, &go_away[..], KEY.as_bytes()].concat())
            .await?;
        socket.read_to_end(&mut Vec::new()).await.map(drop)
    });
    let request = Request::post("https://api.test/")
        .header("x-key", STAND_IN)
        .body(full(""))
        .unwrap();
    let reply = world
        .http2("api.test", 443)
        .await
        .send_request(request)
        .await
        .unwrap();
    assert_eq!(reply.status(), 502);
    let told = format!(
        "{:?} {:?}",
        reply.collect().await.unwrap().to_bytes(),
        world.told()
    );
    assert!(!told.contains(KEY), "{told}");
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
    let message = |flag: u8, body: &[u8]| {
        [
            &[flag][..],
            &u32::try_from(body.len()).unwrap().to_be_bytes(),
            body,
        ]
        .concat()
    };
    let world = World::new(Policy::open()).await;
    let wire = [
        message(0, KEY.as_bytes()),
        message(0, b""),
        message(1, &gzip(KEY.as_bytes())),
        message(0, b"the/real"),
    ]
    .concat();
    world.serving(true, move |_| {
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
    assert_eq!(reply.trailers().unwrap()["grpc-message"], STAND_IN);
    let masked = message(0, &STAND_IN.repeat(3).as_bytes()[..KEY.len()]);
    assert_eq!(
        reply.to_bytes(),
        [
            masked.clone(),
            message(0, b""),
            masked,
            message(0, b"the/real")
        ]
        .concat()
    );
}

#[tokio::test]
async fn a_websocket_is_scrubbed_across_its_fragments() {
    let frame = |first: u8, text: &str| {
        [&[first, text.len().try_into().unwrap()], text.as_bytes()].concat()
    };
    let world = World::new(Policy::open()).await;
    let head =
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
            .to_vec();
    world.replying(move |_| {
        vec![
            head.clone(),
            frame(0x01, &format!("a {}", &KEY[..9])),
            frame(0x89, KEY),
            frame(0x80, &KEY[9..]),
        ]
    });
    let mut guest = world.open("api.test", 443, &[]).await;
    let request = "GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n";
    guest.write_all(request.as_bytes()).await.unwrap();
    assert_has(&read_head(&mut guest).await.unwrap(), "101");
    let mut frames = Vec::new();
    guest.read_to_end(&mut frames).await.unwrap();
    assert_eq!(
        frames,
        [
            frame(0x01, "a "),
            frame(0x89, &STAND_IN.repeat(3)[..KEY.len()]),
            frame(0x80, STAND_IN)
        ]
        .concat()
    );
    assert!(!world.origins_saw().contains("deflate"));
}

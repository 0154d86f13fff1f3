//! The operator's upstream proxy.

use std::io;
use std::sync::{Arc, Mutex};

use dormouse_gateway::{Policy, Proxy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{KEY, PUBLIC, Socket, World, accept_tls, assert_has, read_head, rules};

/// Returns what it was asked, for either kind of proxy, and then is the origin.
async fn be_proxy(mut socket: Socket, socks: bool) -> io::Result<(String, Socket)> {
    if !socks {
        let asked = read_head(&mut socket).await?;
        let status = if asked.contains("denied") {
            "407 Proxy Authentication Required"
        } else {
            "200 OK"
        };
        return socket
            .write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes())
            .await
            .map(|()| (asked, socket));
    }
    let mut asked = Vec::new();
    for answer in [&[5, 2][..], &[1, 0], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
        socket.read_buf(&mut asked).await?;
        asked.reserve(512);
        socket.write_all(answer).await?;
    }
    Ok((asked.escape_ascii().to_string(), socket))
}

async fn behind(url: &str) -> (World, Arc<Mutex<String>>) {
    let mut proxy: Proxy = url.parse().unwrap();
    (proxy.resolves, proxy.bypass) = (
        proxy.resolves || url.starts_with("https"),
        rules("direct.test"),
    );
    let world = World::with(Policy::open(), |settings| {
        settings.routes.proxy = Some(proxy)
    })
    .await;
    let (heard, socks) = (Arc::<Mutex<String>>::default(), url.starts_with("socks"));
    let hearing = heard.clone();
    world.scripted(move |socket| {
        let heard = hearing.clone();
        async move {
            let (asked, socket) = be_proxy(socket, socks).await?;
            let mut socket = accept_tls(socket, &[]).await?;
            let request = read_head(&mut socket).await?;
            *heard.lock().unwrap() = format!("{asked}|{request}");
            socket
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\norigin")
                .await?;
            socket.shutdown().await
        }
    });
    (world, heard)
}

#[tokio::test]
async fn a_proxy_is_given_the_checked_address_or_the_name_and_never_a_secret() {
    for (url, dialled, asked) in [
        (
            "http://me:p%40ss@10.0.0.1:3128",
            "10.0.0.1:3128",
            &format!("CONNECT {PUBLIC}:443 HTTP/1.1")[..],
        ),
        (
            "http://me:p%40ss@10.0.0.1:3128",
            "10.0.0.1:3128",
            "proxy-authorization: Basic bWU6cEBzcw==",
        ),
        (
            "https://api.test:8443",
            &format!("{PUBLIC}:8443"),
            "CONNECT api.test:443",
        ),
        (
            "socks5://me:pw@10.0.0.1",
            "10.0.0.1:1080",
            r#"\x02me\x02pw\x05\x01\x00\x01]\xb8\xd8\"\x01\xbb"#,
        ),
        (
            "socks5h://me:pw@10.0.0.1",
            "10.0.0.1:1080",
            r"\x03\x08api.test\x01\xbb",
        ),
    ] {
        let (world, heard) = behind(url).await;
        assert_has(&world.get("api.test", 443).await, "origin");
        let heard = heard.lock().unwrap().clone();
        let (by_proxy, by_origin) = heard.split_once('|').unwrap();
        assert!(
            by_proxy.contains(asked) && !by_proxy.contains(KEY) && by_origin.contains(KEY),
            "{url}: {heard}"
        );
        assert_eq!(world.dialled(), [dialled.to_owned()].into());
    }
}

#[tokio::test]
async fn the_guard_stands_before_the_proxy_and_its_refusal_is_passed_on() {
    let (world, _) = behind("http://10.0.0.1:3128").await;
    assert_has(&world.get("10-0-0-2.at.test", 80).await, "private address");
    assert!(world.dialled().is_empty());

    let (world, _) = behind("https://api.test:8443").await;
    for host in ["localhost", "metadata.google.internal", "169.254.169.254"] {
        assert_has(&world.get(host, 80).await, "403");
    }
    assert!(world.log().is_empty());
    assert_has(
        &world.get("denied.test", 80).await,
        "the operator's proxy failed: it answered 407",
    );
    world.replying(|_| Vec::new());
    world.get("direct.test", 80).await;
    assert!(world.dialled().contains(&format!("{PUBLIC}:80")));
}

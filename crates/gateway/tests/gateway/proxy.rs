//! The operator's upstream proxy.

use std::io;
use std::sync::Arc;

use dormouse_gateway::{Policy, Proxy};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::world::{KEY, PUBLIC, Socket, World, accept_tls, assert_has, read_head, rules};

/// What each party has been sent.
#[derive(Debug, Clone, Default)]
struct Heard {
    by_proxy: String,
    by_origin: String,
}

/// Plays an HTTP proxy until its tunnel is open, and returns what it was asked.
async fn accept_connect(socket: &mut Socket) -> io::Result<String> {
    let asked = read_head(socket).await?;
    let status = if asked.contains("denied") {
        "407 Proxy Authentication Required"
    } else {
        "200 OK"
    };
    socket
        .write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes())
        .await?;
    Ok(asked)
}

/// Plays a SOCKS5 proxy until its tunnel is open, and returns what it was asked.
async fn accept_socks(socket: &mut Socket) -> io::Result<String> {
    const USE_PASSWORD: &[u8] = &[5, 2];
    const LOGGED_IN: &[u8] = &[1, 0];
    const CONNECTED: &[u8] = &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let mut asked = Vec::with_capacity(512);
    for answer in [USE_PASSWORD, LOGGED_IN, CONNECTED] {
        socket.read_buf(&mut asked).await?;
        socket.write_all(answer).await?;
    }
    Ok(asked.escape_ascii().to_string())
}

/// A gateway behind the proxy at `url`. The HTTPS proxy resolves names itself.
async fn behind(url: &str) -> (World, Arc<Mutex<Heard>>) {
    let mut proxy: Proxy = url.parse().unwrap();
    proxy.resolves |= url.starts_with("https");
    proxy.bypass = rules("direct.test");
    let world = World::with(Policy::open(), |settings| {
        settings.routes.proxy = Some(proxy)
    })
    .await;

    let is_socks = url.starts_with("socks");
    let heard = Arc::<Mutex<Heard>>::default();
    let shared = heard.clone();
    world.scripted(move |mut socket| {
        let heard = shared.clone();
        async move {
            let by_proxy = if is_socks {
                accept_socks(&mut socket).await?
            } else {
                accept_connect(&mut socket).await?
            };
            let mut socket = accept_tls(socket, &[]).await?;
            let by_origin = read_head(&mut socket).await?;
            *heard.lock() = Heard {
                by_proxy,
                by_origin,
            };
            socket
                .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\norigin")
                .await?;
            socket.shutdown().await
        }
    });
    (world, heard)
}

#[tokio::test]
async fn a_proxy_is_given_the_checked_address_or_the_name_but_no_secret() {
    for (url, dialed, asked) in [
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
        let heard = heard.lock().clone();
        assert_has(&heard.by_proxy, asked);
        assert!(!heard.by_proxy.contains(KEY), "{url}: {heard:?}");
        assert_has(&heard.by_origin, KEY);
        assert_eq!(world.dialed(), [dialed.to_owned()].into());
    }
}

#[tokio::test]
async fn the_guard_stands_before_the_proxy() {
    let (world, _) = behind("http://10.0.0.1:3128").await;
    assert_has(&world.get("10-0-0-2.at.test", 80).await, "private address");
    assert!(world.dialed().is_empty());
}

#[tokio::test]
async fn a_proxy_that_resolves_names_is_given_no_local_one() {
    let (world, _) = behind("https://api.test:8443").await;
    for host in ["localhost", "metadata.google.internal", "169.254.169.254"] {
        assert_has(&world.get(host, 80).await, "403");
    }
    assert!(world.network_log().is_empty());
}

#[tokio::test]
async fn the_proxys_refusal_is_passed_on() {
    let (world, _) = behind("https://api.test:8443").await;
    assert_has(
        &world.get("denied.test", 80).await,
        "the operator's proxy failed: it answered 407",
    );
}

#[tokio::test]
async fn a_bypassed_host_is_dialed_directly() {
    let (world, _) = behind("https://api.test:8443").await;
    world.replying(|_| Vec::new());
    world.get("direct.test", 80).await;
    assert!(world.dialed().contains(&format!("{PUBLIC}:80")));
}

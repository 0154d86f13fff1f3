//! Where a placeholder becomes a secret, and where it does not.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_gateway::Policy;

use crate::world::{KEY, STAND_IN, World, assert_has, exchange, full};

#[tokio::test]
async fn a_secret_goes_to_its_own_verified_host_and_nowhere_else() {
    let world = World::new(Policy::open()).await;
    assert!(world.get("mapped.test", 443).await.ends_with("origin"));
    assert!(world.get("api.test", 80).await.ends_with("origin"));
    let with_name = async |host, name, named| {
        exchange(
            Box::new(
                world
                    .secure(world.connect(host, 443), name, &[], named)
                    .await,
            ),
            "GET / HTTP/1.1",
        )
        .await
    };
    assert!(
        with_name("api.test", "api.test", false)
            .await
            .ends_with("origin")
    );
    assert!(
        with_name("other.test", "api.test", true)
            .await
            .ends_with("origin")
    );
    assert_has(
        &with_name("api.test", "other.test", true).await,
        "names another host",
    );
    assert_has(&world.get("impostor.test", 443).await, "certificate");
    for head in [
        "GET / HTTP/1.1\r\nHost: other.test",
        "GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test",
        "GET / HTTP/1.1\r\nHost: api.test:x@other.test",
        "GET / HTTP/1.1\r\nHost: api.test:other.test",
        "GET https://other.test/ HTTP/1.1\r\nHost: api.test",
        &format!("GET / HTTP/1.1\r\nX: {}", STAND_IN.repeat(16)),
        "TRACE / HTTP/1.1\r\nHost: api.test",
        "CONNECT api.test:443 HTTP/1.1\r\nHost: api.test",
    ] {
        assert!(
            world
                .send("api.test", 443, head)
                .await
                .starts_with("HTTP/1.1 40"),
            "{head}"
        );
    }
    for (uri, host) in [
        ("https://other.test/", "api.test"),
        ("https://api.test/", "other.test"),
    ] {
        let request = hyper::Request::get(uri)
            .header("host", host)
            .header("x-key", STAND_IN)
            .body(full(""))
            .unwrap();
        let reply = world
            .http2("api.test", 443)
            .await
            .send_request(request)
            .await;
        assert!(reply.is_ok_and(|reply| reply.status() == 403), "{uri}");
    }
    assert_eq!(world.origins_saw().matches("Bearer stand-in").count(), 4);
    assert!(!world.origins_saw().contains(KEY));

    assert!(
        world
            .send("api.test", 443, "GET / HTTP/1.1\r\nHost: API.test.:443")
            .await
            .ends_with("origin")
    );
    assert_has(&world.origins_saw(), &format!("X-Key: Bearer {KEY}"));
}

#[tokio::test]
async fn it_is_swapped_in_basic_credentials_and_by_choice_in_the_query_and_never_logged() {
    let world = World::new(Policy::open()).await;
    let basic = |password: &str| {
        format!(
            "Authorization: basic {}",
            BASE64_STANDARD.encode(format!("git:{password}"))
        )
    };
    world
        .send(
            "api.test",
            443,
            &format!(
                "GET /for-query?a=for-query&b={STAND_IN} HTTP/1.1\r\n{}",
                basic(STAND_IN)
            ),
        )
        .await;
    assert_has(
        &world.origins_saw(),
        &format!(
            "GET /for-query?a=a%26b%20c%3D1234&b={STAND_IN} HTTP/1.1\r\n{}\r\n",
            basic(KEY)
        ),
    );

    let entry = world.entry(|entry| entry.kind == "request").await;
    assert_eq!(
        (entry.path.as_deref(), entry.status, entry.received),
        (Some("/for-query"), Some(200), 6)
    );
    assert_eq!(entry.secrets, ["KEY", "QUERY"]);
}

#[tokio::test]
async fn a_users_own_sign_in_passes_untouched() {
    let world = World::new(Policy {
        inspect: true,
        ..Policy::open()
    })
    .await;
    let reply = "HTTP/1.1 200 OK\r\nSet-Cookie: id=1\r\ncontent-length: 28\r\n\r\n{\"token\":\"sk-ant-oat01-new\"}";
    world.replying(|_| vec![reply.into()]);
    let head = "POST /oauth?code=c HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer sk-ant-oat01-own\r\nCookie: id=0";
    assert_eq!(
        world
            .send("api.test", 443, head)
            .await
            .replace("connection: close\r\n", ""),
        reply
    );
    assert!(world.origins_saw().starts_with(head));
    assert!(
        !format!("{:?}", world.entry(|entry| entry.kind == "request").await).contains("sk-ant")
    );
}

#[tokio::test]
async fn a_rejected_secret_is_reported_by_name() {
    let world = World::new(Policy::open()).await;
    world.replying(|_| vec![b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\n\r\n".into()]);
    assert!(world.get("api.test", 443).await.starts_with("HTTP/1.1 401"));
    assert_eq!(
        world.told(),
        ["api.test answered 401 Unauthorized: it does not accept the secret KEY"]
    );
}

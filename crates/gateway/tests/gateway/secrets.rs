//! Where a placeholder becomes a secret, and where it does not.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dormouse_gateway::Policy;

use crate::world::{
    KEY, PLACEHOLDER, Sni, World, assert_has, assert_served, exchange, full, inspecting,
};

/// Connects to `host`, expects a certificate for `server_name`, and sends one request.
async fn get_as(world: &World, host: &str, server_name: &str, sni: Sni) -> String {
    let socket = world
        .secure(world.connect(host, 443), server_name, &[], sni)
        .await;
    exchange(Box::new(socket), "GET / HTTP/1.1").await
}

#[track_caller]
fn assert_only_placeholder_arrived(world: &World) {
    assert_has(&world.origins_saw(), &format!("Bearer {PLACEHOLDER}"));
    assert!(!world.origins_saw().contains(KEY));
}

fn basic_header(password: &str) -> String {
    let token = BASE64_STANDARD.encode(format!("git:{password}"));
    format!("Authorization: basic {token}")
}

#[tokio::test]
async fn a_secret_goes_to_its_own_host_however_that_is_spelt() {
    let world = World::new(Policy::open()).await;
    let head = "GET / HTTP/1.1\r\nHost: API.test.:443";
    assert_served(&world.send("api.test", 443, head).await);
    assert_has(&world.origins_saw(), &format!("X-Key: Bearer {KEY}"));
}

#[tokio::test]
async fn another_host_gets_only_the_placeholder() {
    let world = World::new(Policy::open()).await;
    assert_served(&world.get("mapped.test", 443).await);
    assert_only_placeholder_arrived(&world);
}

#[tokio::test]
async fn a_request_in_the_clear_gets_no_secret() {
    let world = World::new(Policy::open()).await;
    assert_served(&world.get("api.test", 80).await);
    assert_only_placeholder_arrived(&world);
}

#[tokio::test]
async fn tls_that_names_no_server_gets_no_secret() {
    let world = World::new(Policy::open()).await;
    assert_served(&get_as(&world, "api.test", "api.test", Sni::Omitted).await);
    assert_only_placeholder_arrived(&world);
}

#[tokio::test]
async fn naming_the_secrets_host_on_a_connection_to_another_gets_no_secret() {
    let world = World::new(Policy::open()).await;
    assert_served(&get_as(&world, "other.test", "api.test", Sni::Sent).await);
    assert_only_placeholder_arrived(&world);
}

#[tokio::test]
async fn tls_that_names_another_host_is_refused() {
    let world = World::new(Policy::open()).await;
    let reply = get_as(&world, "api.test", "other.test", Sni::Sent).await;
    assert_has(&reply, "names another host");
    assert_eq!(world.origins_saw(), "");
}

#[tokio::test]
async fn a_host_with_the_wrong_certificate_is_sent_nothing() {
    let world = World::new(Policy::open()).await;
    assert_has(&world.get("impostor.test", 443).await, "certificate");
    assert_eq!(world.origins_saw(), "");
}

#[tokio::test]
async fn a_request_that_could_carry_a_secret_elsewhere_is_refused() {
    let world = World::new(Policy::open()).await;
    for head in [
        "GET / HTTP/1.1\r\nHost: other.test",
        "GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test",
        "GET / HTTP/1.1\r\nHost: api.test:x@other.test",
        "GET / HTTP/1.1\r\nHost: api.test:other.test",
        "GET https://other.test/ HTTP/1.1\r\nHost: api.test",
        "TRACE / HTTP/1.1\r\nHost: api.test",
        "CONNECT api.test:443 HTTP/1.1\r\nHost: api.test",
    ] {
        let reply = world.send("api.test", 443, head).await;
        assert!(reply.starts_with("HTTP/1.1 40"), "{head}");
    }
    assert_eq!(world.origins_saw(), "");
}

#[tokio::test]
async fn an_http2_request_that_names_another_host_is_refused() {
    let world = World::new(Policy::open()).await;
    for (uri, host) in [
        ("https://other.test/", "api.test"),
        ("https://api.test/", "other.test"),
    ] {
        let request = hyper::Request::get(uri)
            .header("host", host)
            .header("x-key", PLACEHOLDER)
            .body(full(""))
            .unwrap();
        let mut guest = world.http2("api.test", 443).await;
        let reply = guest.send_request(request).await.unwrap();
        assert_eq!(reply.status(), 403, "{uri}");
    }
    assert_eq!(world.origins_saw(), "");
}

#[tokio::test]
async fn a_request_with_too_many_placeholders_is_refused() {
    let world = World::new(Policy::open()).await;
    let head = format!("GET / HTTP/1.1\r\nX: {}", PLACEHOLDER.repeat(16));
    let reply = world.send("api.test", 443, &head).await;
    assert!(reply.starts_with("HTTP/1.1 403"), "{reply}");
    assert_eq!(world.origins_saw(), "");
}

#[tokio::test]
async fn a_placeholder_is_swapped_in_basic_credentials() {
    let world = World::new(Policy::open()).await;
    let head = format!("GET / HTTP/1.1\r\n{}", basic_header(PLACEHOLDER));
    world.send("api.test", 443, &head).await;
    assert_has(&world.origins_saw(), &format!("{}\r\n", basic_header(KEY)));
}

#[tokio::test]
async fn a_placeholder_is_swapped_in_the_query_only_by_choice() {
    let world = World::new(Policy::open()).await;
    let head = format!("GET /for-query?a=for-query&b={PLACEHOLDER} HTTP/1.1");
    world.send("api.test", 443, &head).await;
    let expected = format!("GET /for-query?a=a%26b%20c%3D1234&b={PLACEHOLDER} HTTP/1.1\r\n");
    assert_has(&world.origins_saw(), &expected);
}

#[tokio::test]
async fn the_audit_log_names_a_requests_secrets_without_its_query() {
    let world = World::new(Policy::open()).await;
    world
        .send("api.test", 443, "GET /for-query?a=for-query HTTP/1.1")
        .await;

    let entry = world.entry(|entry| entry.kind == "request").await;
    assert_eq!(entry.path.as_deref(), Some("/for-query"));
    assert_eq!(entry.status, Some(200));
    assert_eq!(entry.received, 6);
    assert_eq!(entry.secrets, ["KEY", "QUERY"]);
}

#[tokio::test]
async fn a_users_own_sign_in_passes_untouched() {
    const HEAD: &str = "POST /oauth?code=c HTTP/1.1\r\nHost: api.test\r\n\
                        Authorization: Bearer sk-ant-oat01-own\r\nCookie: id=0";
    const REPLY: &str = "HTTP/1.1 200 OK\r\nSet-Cookie: id=1\r\ncontent-length: 28\r\n\r\n\
                         {\"token\":\"sk-ant-oat01-new\"}";
    let world = World::new(inspecting()).await;
    world.replying(|_| vec![REPLY.into()]);

    let reply = world.send("api.test", 443, HEAD).await;

    assert_eq!(reply.replace("connection: close\r\n", ""), REPLY);
    assert!(world.origins_saw().starts_with(HEAD));
    let entry = world.entry(|entry| entry.kind == "request").await;
    assert!(!format!("{entry:?}").contains("sk-ant"));
}

#[tokio::test]
async fn a_rejected_secret_is_reported_by_name() {
    let world = World::new(Policy::open()).await;
    world.replying(|_| vec![b"HTTP/1.1 401 Unauthorized\r\ncontent-length: 0\r\n\r\n".into()]);
    assert!(world.get("api.test", 443).await.starts_with("HTTP/1.1 401"));
    assert_eq!(
        world.reports(),
        ["api.test answered 401 Unauthorized: it does not accept the secret KEY"]
    );
}

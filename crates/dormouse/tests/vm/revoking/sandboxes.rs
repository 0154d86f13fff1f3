//! Access to a sandbox ends with whatever granted it.

use std::io::{Read, Write};
use std::net::TcpStream;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use reqwest::RequestBuilder;
use serde_json::json;

use super::Client;
use crate::ports::serve_in;
use crate::support::host::{read_status, send};
use crate::support::{Host, RUNTIME, items, scenario, string};

const PREVIEWS: &str = "/api/v1/sandboxes/box/previews";
/// Nothing listens on this port, so a request that is let in gets 502.
const CLOSED_PORT: u16 = 3002;

/// The status of a request with each of a client's tokens.
#[derive(Debug, PartialEq)]
struct Statuses {
    access_token: u16,
    signed_url: u16,
    traffic_token: u16,
    link: u16,
    links_cookie: u16,
}

const ALL_WORK: Statuses = Statuses {
    access_token: 200,
    signed_url: 200,
    traffic_token: 502,
    link: 502,
    links_cookie: 502,
};
const NONE_WORKS: Statuses = Statuses {
    access_token: 401,
    signed_url: 401,
    traffic_token: 403,
    link: 403,
    links_cookie: 403,
};

/// Everything that a client can fetch in order to reach a sandbox without showing its key or
/// cookie again.
struct Tokens {
    sandbox: String,
    access: String,
    traffic: String,
    link: String,
}

impl Tokens {
    fn fetched_by(client: &Client) -> Self {
        let about = client.get("/sandboxes/box");
        let preview = client.post(PREVIEWS, json!({"port": CLOSED_PORT}));
        Self {
            sandbox: string(&about["sandboxID"]),
            access: string(&about["envdAccessToken"]),
            traffic: string(&about["trafficAccessToken"]),
            link: string(&preview["token"]),
        }
    }

    fn read_file(&self, host: &Host, path: &str) -> RequestBuilder {
        host.request("GET", &format!("/files?path={path}"))
            .header("e2b-sandbox-id", &self.sandbox)
            .header("x-access-token", &self.access)
    }

    fn try_each(&self, host: &Host) -> Statuses {
        let signed_text = format!("/etc/passwd:read::{}", self.access);
        let signature = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, signed_text.as_bytes()));
        let signed_url = format!("/files?path=/etc/passwd&signature=v1_{signature}");

        let Self { sandbox, link, .. } = self;
        let preview_host = format!("{CLOSED_PORT}-{sandbox}.localhost");
        let preview = |path: &str| host.request("GET", path).header("host", &preview_host);
        let cookie = format!("dormouse_preview_{CLOSED_PORT}_{sandbox}={link}");
        Statuses {
            access_token: send(self.read_file(host, "/etc/passwd")).0,
            signed_url: send(host.request("GET", &signed_url)).0,
            traffic_token: send(preview("/").header("e2b-traffic-access-token", &self.traffic)).0,
            link: send(preview(&format!("/?dormouse_token={link}"))).0,
            links_cookie: send(preview("/").header("cookie", cookie)).0,
        }
    }
}

/// Sends a GET with these lines of headers, and returns the connection once it has been upgraded.
fn upgrade(host: &Host, path: &str, headers: &[&str]) -> TcpStream {
    let headers = headers.join("\r\n");
    let head = format!("GET {path} HTTP/1.1\r\nConnection: upgrade\r\n{headers}\r\n\r\n");
    let mut socket = host.connect();
    socket.write_all(head.as_bytes()).unwrap();
    assert_eq!(read_status(&mut socket), "HTTP/1.1 101");
    socket
}

/// Opens a WebSocket to the guest's web server, which then waits for a line that never comes.
fn open_preview_socket(host: &Host, sandbox: &str, token: &str) -> TcpStream {
    let path = format!("/?dormouse_token={token}");
    let preview_host = format!("Host: 3000-{sandbox}.localhost");
    upgrade(host, &path, &[&preview_host, "Upgrade: websocket"])
}

#[track_caller]
fn assert_closed(mut socket: TcpStream) {
    let rest = socket.read_to_end(&mut Vec::new());
    rest.expect("the connection is still open");
}

scenario!(access_to_a_sandbox: serve_in_a_sandbox =>
    by_an_open_connection_ends_with_its_device,
    by_a_withdrawn_link_ends_alone,
    by_any_link_ends_when_its_port_is_closed,
    by_a_webhook_ends_with_its_device,
    by_a_token_outlives_a_restart_but_not_its_device,
);

/// Returns a client with the operator's key.
fn serve_in_a_sandbox() -> Client {
    let host = Host::with_sandbox(&[]);
    serve_in(&host, "box");
    Client::operator_of(host)
}

fn by_an_open_connection_ends_with_its_device(key: &Client) {
    let host = &key.host;
    let phone = key.pair_another();
    let tokens = Tokens::fetched_by(&phone);
    let link = phone.post(PREVIEWS, json!({"port": 3000}));
    let cookie = format!("Cookie: {}", phone.secret);
    let tunnel_headers = [
        "Host: a",
        &cookie,
        "Sec-Fetch-Site: same-origin",
        "Upgrade: tcp",
    ];
    let tunnel = upgrade(host, "/api/v1/sandboxes/box/ports/3001", &tunnel_headers);
    let preview = open_preview_socket(host, &tokens.sandbox, &string(&link["token"]));
    // The file is far larger than the buffers on the way, so its download stays open until it is
    // read.
    host.sh("truncate -s 256M /tmp/large");
    let request = tokens.read_file(host, "/tmp/large");
    let download = RUNTIME.block_on(request.send()).unwrap();
    assert_eq!(download.status(), 200);

    key.sign_out(&phone);

    assert_closed(tunnel);
    assert_closed(preview);
    assert!(RUNTIME.block_on(download.bytes()).is_err());
}

fn by_a_withdrawn_link_ends_alone(key: &Client) {
    let host = &key.host;
    let kept = Tokens::fetched_by(key);
    let withdrawn = Tokens::fetched_by(key);
    let in_use = host.json(&["preview", "box", "3000"]);
    let socket = open_preview_socket(host, &kept.sandbox, &string(&in_use["token"]));
    let listed = host.json(&["preview", "box", "--list"]);
    assert_eq!(items(&listed).len(), 3);
    assert!(!listed.to_string().contains(&kept.link));

    let withdraw = |id: &str| host.run(&["preview", "box", "--withdraw", id]);
    // A link's token starts with its id.
    let (withdrawn_id, _) = withdrawn.link.split_once('.').unwrap();
    withdraw(withdrawn_id).ok();
    withdraw(&string(&in_use["id"])).ok();

    assert_closed(socket);
    let statuses = withdrawn.try_each(host);
    assert_eq!(statuses.link, 403);
    assert_eq!(statuses.links_cookie, 403);
    assert_eq!(kept.try_each(host), ALL_WORK);
    withdraw(&string(&in_use["id"])).fails("has no preview link");
}

fn by_any_link_ends_when_its_port_is_closed(key: &Client) {
    key.host
        .cli(&format!("preview box {CLOSED_PORT} --close"))
        .ok();
    assert_eq!(key.host.json(&["preview", "box", "--list"]), json!([]));
}

fn by_a_webhook_ends_with_its_device(key: &Client) {
    let phone = key.pair_another();
    let (sandbox, _) = key.host.access("box");
    let chat = key.post("/api/v1/agents/shell/chats", json!({"sandbox": sandbox}));
    let webhooks = format!("/api/v1/chats/{}/webhooks", string(&chat["id"]));
    phone.post(&webhooks, json!({"text": "true"}));
    let keys_webhook = key.post(&webhooks, json!({"text": "true"}));

    key.sign_out(&phone);

    let remaining = key.host.json(&["webhook", "ls"]);
    assert_eq!(items(&remaining).len(), 1);
    assert_eq!(remaining[0]["id"], keys_webhook["id"]);
}

fn by_a_token_outlives_a_restart_but_not_its_device(key: &Client) {
    let host = &key.host;
    let phone = key.pair_another();
    let laptop = key.pair_another();
    let phones = Tokens::fetched_by(&phone);
    let laptops = Tokens::fetched_by(&laptop);
    let keys = Tokens::fetched_by(key);
    assert_eq!(phones.try_each(host), ALL_WORK);

    key.sign_out(&phone);
    assert_eq!(phones.try_each(host), NONE_WORKS);

    host.crash_and_restart();
    assert_eq!(phones.try_each(host), NONE_WORKS);
    assert_eq!(laptops.try_each(host), ALL_WORK);

    key.sign_out(&laptop);
    assert_eq!(laptops.try_each(host), NONE_WORKS);
    assert_eq!(keys.try_each(host), ALL_WORK);
}

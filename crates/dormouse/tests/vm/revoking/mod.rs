//! Whatever a key or a device obtained ends with it. The app's side is in web/e2e/signing-out.spec.js.

use std::io::{Read, Write};
use std::net::TcpStream;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::support::chat::Chat;
use crate::support::host::{Ran, send};
use crate::support::{Host, PATIENCE, RUNTIME, assert_has};

/// A client that holds a key or a device's cookie.
struct Client<'a> {
    host: &'a Host,
    header: &'static str,
    secret: String,
}

impl<'a> Client<'a> {
    fn with_key(host: &'a Host, key: String) -> Self {
        Self {
            host,
            header: "x-api-key",
            secret: key,
        }
    }

    /// Returns the new device, or the status of the refusal.
    fn redeem(host: &'a Host, token: &str) -> Result<Self, u16> {
        let request = host
            .request("POST", "/api/v1/devices")
            .json(&json!({"token": token, "name": "Phone"}));
        let response = RUNTIME.block_on(request.send()).unwrap();
        let cookie = response
            .headers()
            .get("set-cookie")
            .ok_or(response.status().as_u16())?;
        let secret = cookie
            .to_str()
            .unwrap()
            .split(';')
            .next()
            .unwrap()
            .to_owned();
        Ok(Self {
            host,
            header: "cookie",
            secret,
        })
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self
            .host
            .request(method, path)
            .header(self.header, &self.secret);
        request.header("sec-fetch-site", "same-origin")
    }

    #[track_caller]
    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, text) = send(self.request(method, path).json(&body));
        assert!(status < 300, "{method} {path}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn pairing_code(&self) -> String {
        text(&self.call("POST", "/api/v1/pairings", Value::Null)["code"])
    }

    fn pair_another(&self) -> Self {
        Self::redeem(self.host, &self.pairing_code()).unwrap()
    }

    fn device_id(&self) -> String {
        text(&self.call("GET", "/api/v1/session", Value::Null)["device"])
    }

    fn is_signed_in(&self) -> bool {
        send(self.request("GET", "/api/v1/session")).0 == 200
    }

    fn sign_out(&self, device: &Client) {
        self.call(
            "DELETE",
            &format!("/api/v1/devices/{}", device.device_id()),
            Value::Null,
        );
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

#[test]
fn a_new_key_signs_out_every_device_and_ends_their_streams_and_codes() {
    let host = Host::start("");
    let operators_phone = Client::with_key(&host, host.key()).pair_another();
    let key = Client::with_key(&host, host.run(&["user", "add", "ada"]).ok());
    let phone = key.pair_another();
    let tablet = phone.pair_another();
    let codes = [key.pairing_code(), tablet.pairing_code()];
    let streams = [&key, &tablet].map(|client| {
        RUNTIME
            .block_on(client.request("GET", "/api/v1/inbox").send())
            .unwrap()
    });

    let new_key = Client::with_key(&host, host.run(&["user", "rekey", "ada"]).ok());

    for stream in streams {
        let rest = RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, stream.text()).await });
        rest.expect("the stream is still open").unwrap();
    }
    for code in codes {
        assert_eq!(Client::redeem(&host, &code).err(), Some(401));
    }
    assert_eq!(
        [&phone, &tablet, &operators_phone].map(Client::is_signed_in),
        [false, false, true]
    );
    assert_eq!(
        new_key.call("GET", "/api/v1/devices", Value::Null),
        json!([])
    );
}

#[test]
fn a_signed_out_device_keeps_no_way_back_in() {
    let host = Host::start("");
    let key = Client::with_key(&host, host.key());
    let pairing = key.call("POST", "/api/v1/pairings", Value::Null);
    let link = text(&pairing["url"]);
    let phone = Client::redeem(&host, link.rsplit('/').next().unwrap()).unwrap();
    let paired_by_phone = phone.pair_another();
    let laptop = key.pair_another();
    let new_user = phone
        .request("POST", "/api/v1/users")
        .json(&json!({"name": "mallory"}));
    assert_eq!(send(new_user).0, 403);

    phone.sign_out(&phone);

    assert_eq!(
        Client::redeem(&host, &text(&pairing["code"])).err(),
        Some(401)
    );
    assert_eq!(
        [&phone, &paired_by_phone, &laptop].map(Client::is_signed_in),
        [false, false, true]
    );
}

#[test]
fn a_response_is_replayed_only_to_the_credential_that_it_was_issued_to() {
    let host = Host::start("");
    let key = Client::with_key(&host, host.key());
    let [phone, laptop] = [key.pair_another(), key.pair_another()];
    let webhooks = format!("/api/v1/chats/{}/webhooks", Chat::new(&host, "shell").id);
    let secret_for = |client: &Client| {
        let request = client
            .request("POST", &webhooks)
            .header("idempotency-key", "1")
            .json(&json!({"text": "true"}));
        let webhook: Value = serde_json::from_str(&send(request).1).unwrap();
        text(&webhook["secret"])
    };

    let [keys, phones, laptops] = [&key, &phone, &laptop].map(secret_for);

    assert_ne!(phones, keys);
    assert_ne!(laptops, phones);
    assert_eq!(secret_for(&phone), phones);
}

/// Asks for a link at which to enter a card, and returns the path of its route.
fn open_vault_link(client: &Client) -> String {
    let query = json!({"query": r#"mutation{toolExecute(argv:["vault","request","--kind","card"]){stdout}}"#});
    let said =
        text(&client.call("POST", "/api/v1/graphql", query)["data"]["toolExecute"]["stdout"]);
    format!(
        "/api/v1/vault/links/{}",
        said.split_once("/#/vault/").unwrap().1.trim()
    )
}

#[test]
fn open_vault_links_end_with_a_device_or_key_of_their_user() {
    let host = Host::start("");
    let status_of = |link: &str| send(host.request("GET", link)).0;
    let operators_link = open_vault_link(&Client::with_key(&host, host.key()));
    let key = Client::with_key(&host, host.run(&["user", "add", "ada"]).ok());
    let phone = key.pair_another();

    let phones_link = open_vault_link(&phone);
    key.sign_out(&phone);
    assert_eq!(status_of(&phones_link), 404);

    let keys_link = open_vault_link(&key);
    host.run(&["user", "rekey", "ada"]).ok();
    assert_eq!(status_of(&keys_link), 404);
    assert_eq!(status_of(&operators_link), 200);
}

#[test]
fn a_sign_in_ends_with_the_device_that_began_it() {
    let host = Host::start("");
    let key = Client::with_key(&host, host.key());
    let phone = key.pair_another();
    let account = json!({
        "mail": {"address": "ada@mail.test", "imap": "mail.test", "smtp": "mail.test"},
        "oauth": {"client_id": "c", "authorization_url": "https://id.test/auth", "token_url": "https://id.test/token"},
    });
    key.call("PUT", "/api/v1/connections/mail", account);
    let link =
        text(&phone.call("POST", "/api/v1/connections/mail/connect", Value::Null)["sign_in"]);
    let state = link
        .split_once("state=")
        .unwrap()
        .1
        .split('&')
        .next()
        .unwrap();

    key.sign_out(&phone);

    let (status, said) =
        send(host.request("GET", &format!("/oauth/callback?state={state}&code=c")));
    assert_eq!(status, 404, "{said}");
}

#[test]
fn the_cli_says_how_many_devices_webhooks_and_schedules_have_ended() {
    let host = Host::start("");
    let key = Client::with_key(&host, host.run(&["user", "add", "ada"]).ok());
    let [phone, laptop] = [key.pair_another(), key.pair_another()];
    phone.pair_another();
    let chat = key.call("POST", "/api/v1/agents/shell/chats", json!({}));
    for client in [&key, &phone, &laptop] {
        client.call(
            "POST",
            &format!("/api/v1/chats/{}/webhooks", text(&chat["id"])),
            json!({"text": "true"}),
        );
        let schedule = json!({"cron": "0 0 29 2 *", "text": "true"});
        client.call(
            "POST",
            &format!("/api/v1/chats/{}/schedules", text(&chat["id"])),
            schedule,
        );
    }

    let removal = host
        .command(&["device", "rm", &phone.device_id()])
        .env("DORMOUSE_KEY", &key.secret)
        .spawn();
    assert_has(
        &Ran::of(removal.unwrap()).stderr,
        "devices signed out: 2; webhooks deleted: 1; schedules paused: 1",
    );
    let rekeyed = host.run(&["user", "rekey", "ada"]);
    assert_has(
        &rekeyed.stderr,
        "devices signed out: 1; webhooks deleted: 2; schedules paused: 2",
    );

    let new_key = rekeyed.ok();
    let as_ada = |words: &[&str]| {
        Ran::of(
            host.command(words)
                .env("DORMOUSE_KEY", &new_key)
                .spawn()
                .unwrap(),
        )
    };
    assert_eq!(
        as_ada(&["schedule", "ls"])
            .stderr
            .matches("is paused, because")
            .count(),
        3
    );
    assert_has(
        &as_ada(&["schedule", "resume", "--all"]).stderr,
        "schedules resumed: 3",
    );
    assert!(!as_ada(&["schedule", "ls"]).ok().contains("paused"));
}

#[test]
fn a_schedule_from_a_sandbox_is_paused_with_the_device_whose_command_or_message_added_it() {
    let host = Host::start("");
    let key = Client::with_key(&host, host.key());
    let phone = key.pair_another();
    let chat = Chat::new(&host, "shell");
    let add = |text: &str| format!("tools schedule add --cron '0 0 29 2 *' --text {text}");
    chat.say(&add("before"));

    let about = phone.call("GET", &format!("/sandboxes/{}", chat.sandbox), Value::Null);
    let start = json!({"process": {"cmd": "/bin/sh", "args": ["-c", add("planted")]}}).to_string();
    let frame = [
        &[0][..],
        &u32::try_from(start.len()).unwrap().to_be_bytes(),
        start.as_bytes(),
    ]
    .concat();
    let request = host
        .request("POST", "/process.Process/Start")
        .header("content-type", "application/connect+json")
        .header("e2b-sandbox-id", &chat.sandbox)
        .header("x-access-token", text(&about["envdAccessToken"]));
    assert_eq!(send(request.body(frame)).0, 200);
    chat.say(&add("after"));
    // The owner's command does not make a schedule theirs alone.
    let gated = format!(
        "until [ -e /tmp/go ]; do sleep 0.1; done; {}",
        add("ordered")
    );
    let turn = phone.call(
        "POST",
        &format!("/api/v1/chats/{}/messages", chat.id),
        json!({"text": gated}),
    );
    chat.sh("touch /tmp/go");
    chat.finish(turn["seq"].as_u64().unwrap());
    key.sign_out(&phone);

    let schedules = key.call("GET", "/api/v1/schedules", Value::Null);
    let all = schedules.as_array().unwrap().iter();
    let states: Vec<_> = all
        .map(|one| (text(&one["text"]), one["paused"].is_string()))
        .collect();
    let expected = [
        ("before", false),
        ("planted", true),
        ("after", false),
        ("ordered", true),
    ];
    assert_eq!(
        states,
        expected.map(|(text, is_paused)| (text.to_owned(), is_paused))
    );
}

/// Everything that a client can fetch in order to reach a sandbox without showing its key or cookie again.
struct Tokens {
    sandbox: String,
    access: String,
    traffic: String,
    link: String,
}

/// Nothing listens on this port, so a request that is let in gets 502.
const CLOSED_PORT: u16 = 3002;
/// The statuses that [`Tokens::try_each`] returns.
const ALL_WORK: [u16; 5] = [200, 200, 502, 502, 502];
const NONE_WORKS: [u16; 5] = [401, 401, 403, 403, 403];

impl Tokens {
    fn fetched_by(client: &Client) -> Self {
        let about = client.call("GET", "/sandboxes/box", Value::Null);
        let preview = client.call(
            "POST",
            "/api/v1/sandboxes/box/previews",
            json!({"port": CLOSED_PORT}),
        );
        Self {
            sandbox: text(&about["sandboxID"]),
            access: text(&about["envdAccessToken"]),
            traffic: text(&about["trafficAccessToken"]),
            link: text(&preview["token"]),
        }
    }

    fn read_file(&self, host: &Host, path: &str) -> RequestBuilder {
        let request = host.request("GET", &format!("/files?path={path}"));
        request
            .header("e2b-sandbox-id", &self.sandbox)
            .header("x-access-token", &self.access)
    }

    fn try_each(&self, host: &Host) -> [u16; 5] {
        let signed_text = format!("/etc/passwd:read::{}", self.access);
        let signature = BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, signed_text.as_bytes()));
        let preview_host = format!("{CLOSED_PORT}-{}.localhost", self.sandbox);
        let preview = |path: &str| host.request("GET", path).header("host", &preview_host);
        let cookie = format!(
            "dormouse_preview_{CLOSED_PORT}_{}={}",
            self.sandbox, self.link
        );
        [
            self.read_file(host, "/etc/passwd"),
            host.request(
                "GET",
                &format!("/files?path=/etc/passwd&signature=v1_{signature}"),
            ),
            preview("/").header("e2b-traffic-access-token", &self.traffic),
            preview(&format!("/?dormouse_token={}", self.link)),
            preview("/").header("cookie", cookie),
        ]
        .map(|request| send(request).0)
    }
}

/// Sends a GET with these lines of headers, and returns the connection once it has been upgraded.
fn upgrade(host: &Host, path: &str, headers: &[&str]) -> TcpStream {
    let mut socket = TcpStream::connect(host.url().trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    write!(
        socket,
        "GET {path} HTTP/1.1\r\nConnection: upgrade\r\n{}\r\n\r\n",
        headers.join("\r\n")
    )
    .unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 101");
    socket
}

/// Opens a WebSocket to the guest's web server, which then waits for a line that never comes.
fn open_preview_socket(host: &Host, sandbox: &str, token: &str) -> TcpStream {
    let preview_host = format!("Host: 3000-{sandbox}.localhost");
    upgrade(
        host,
        &format!("/?dormouse_token={token}"),
        &[&preview_host, "Upgrade: websocket"],
    )
}

#[track_caller]
fn assert_closed(mut socket: TcpStream) {
    socket
        .read_to_end(&mut Vec::new())
        .expect("the connection is still open");
}

/// The cases share one sandbox, since booting it takes most of the time.
#[test]
fn access_to_a_sandbox_ends_with_whatever_granted_it() {
    let host = Host::with_sandbox(&[]);
    crate::ports::serve_in(&host, "box");
    let key = Client::with_key(&host, host.key());
    open_connections_end_with_their_device(&host, &key);
    a_withdrawn_link_ends_alone(&host, &key);
    tokens_outlive_a_restart_but_not_their_device(&host, &key);
}

fn open_connections_end_with_their_device(host: &Host, key: &Client) {
    let phone = key.pair_another();
    let tokens = Tokens::fetched_by(&phone);
    let link = phone.call(
        "POST",
        "/api/v1/sandboxes/box/previews",
        json!({"port": 3000}),
    );
    let cookie = format!("Cookie: {}", phone.secret);
    let tunnel_headers = [
        "Host: a",
        &cookie,
        "Sec-Fetch-Site: same-origin",
        "Upgrade: tcp",
    ];
    let tunnel = upgrade(host, "/api/v1/sandboxes/box/ports/3001", &tunnel_headers);
    let preview = open_preview_socket(host, &tokens.sandbox, &text(&link["token"]));
    // The file is far larger than the buffers on the way, so its download stays open until it is read.
    host.sh("truncate -s 256M /tmp/large");
    let download = RUNTIME
        .block_on(tokens.read_file(host, "/tmp/large").send())
        .unwrap();
    assert_eq!(download.status(), 200);

    key.sign_out(&phone);

    assert_closed(tunnel);
    assert_closed(preview);
    assert!(RUNTIME.block_on(download.bytes()).is_err());
}

fn a_withdrawn_link_ends_alone(host: &Host, key: &Client) {
    let [kept, withdrawn] = [Tokens::fetched_by(key), Tokens::fetched_by(key)];
    let in_use = host.json(&["preview", "box", "3000"]);
    let socket = open_preview_socket(host, &kept.sandbox, &text(&in_use["token"]));
    let listed = host.json(&["preview", "box", "--list"]);
    assert_eq!(listed.as_array().unwrap().len(), 3);
    assert!(!listed.to_string().contains(&kept.link));

    // A link's token starts with its id.
    let (withdrawn_id, _) = withdrawn.link.split_once('.').unwrap();
    for id in [withdrawn_id, in_use["id"].as_str().unwrap()] {
        host.run(&["preview", "box", "--withdraw", id]).ok();
    }

    assert_closed(socket);
    assert_eq!(withdrawn.try_each(host)[3..], [403, 403]);
    assert_eq!(kept.try_each(host), ALL_WORK);
    host.run(&["preview", "box", "--withdraw", &text(&in_use["id"])])
        .fails("has no preview link");
    host.run(&["preview", "box", &CLOSED_PORT.to_string(), "--close"])
        .ok();
    assert_eq!(host.json(&["preview", "box", "--list"]), json!([]));
}

fn tokens_outlive_a_restart_but_not_their_device(host: &Host, key: &Client) {
    let [phone, laptop] = [key.pair_another(), key.pair_another()];
    let [phones, laptops, keys] = [&phone, &laptop, key].map(Tokens::fetched_by);
    let chat = key.call(
        "POST",
        "/api/v1/agents/shell/chats",
        json!({"sandbox": keys.sandbox}),
    );
    let webhooks = format!("/api/v1/chats/{}/webhooks", text(&chat["id"]));
    phone.call("POST", &webhooks, json!({"text": "true"}));
    let keys_webhook = key.call("POST", &webhooks, json!({"text": "true"}));
    assert_eq!(phones.try_each(host), ALL_WORK);

    key.sign_out(&phone);
    assert_eq!(phones.try_each(host), NONE_WORKS);
    let left = host.json(&["webhook", "ls"]);
    assert_eq!(
        (left.as_array().unwrap().len(), &left[0]["id"]),
        (1, &keys_webhook["id"])
    );

    host.crash_server();
    host.up();
    assert_eq!(phones.try_each(host), NONE_WORKS);
    assert_eq!(laptops.try_each(host), ALL_WORK);
    key.sign_out(&laptop);
    assert_eq!(laptops.try_each(host), NONE_WORKS);
    assert_eq!(keys.try_each(host), ALL_WORK);
}

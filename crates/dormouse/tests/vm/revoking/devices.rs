//! The devices, streams, codes and links that end with a key or a device.

use serde_json::{Value, json};
use tokio::time::timeout;

use super::Client;
use crate::support::chat::Chat;
use crate::support::host::send;
use crate::support::{RUNTIME, WAIT_TIMEOUT, parse_json, scenario, string};

/// All that the user `ada` had obtained before her key was replaced.
struct Rekeyed {
    streams: Vec<reqwest::Response>,
    codes: [String; 2],
    phone: Client,
    /// A device that her phone had paired.
    tablet: Client,
    operators_phone: Client,
    new_key: Client,
}

impl Rekeyed {
    fn start() -> Self {
        let operator = Client::operator();
        let operators_phone = operator.pair_another();
        let key = operator.add_ada();
        let phone = key.pair_another();
        let tablet = phone.pair_another();
        let codes = [key.pairing_code(), tablet.pairing_code()];
        let streams = vec![open_inbox(&key), open_inbox(&tablet)];
        Self {
            streams,
            codes,
            phone,
            tablet,
            operators_phone,
            new_key: operator.rekey_ada(),
        }
    }
}

fn open_inbox(client: &Client) -> reqwest::Response {
    let request = client.request("GET", "/api/v1/inbox");
    RUNTIME.block_on(request.send()).unwrap()
}

scenario!(a_new_key: Rekeyed::start =>
    ends_its_users_streams,
    voids_its_users_pairing_codes,
    signs_out_every_device_of_its_user,
    signs_out_nobody_elses_device,
);

fn ends_its_users_streams(rekeyed: &mut Rekeyed) {
    for stream in rekeyed.streams.drain(..) {
        let rest = RUNTIME.block_on(async { timeout(WAIT_TIMEOUT, stream.text()).await });
        rest.expect("the stream is still open").unwrap();
    }
}

fn voids_its_users_pairing_codes(rekeyed: &Rekeyed) {
    for code in &rekeyed.codes {
        assert_eq!(rekeyed.new_key.redeem(code).err(), Some(401));
    }
}

fn signs_out_every_device_of_its_user(rekeyed: &Rekeyed) {
    assert!(!rekeyed.phone.is_signed_in());
    assert!(!rekeyed.tablet.is_signed_in());
    assert_eq!(rekeyed.new_key.get("/api/v1/devices"), json!([]));
}

fn signs_out_nobody_elses_device(rekeyed: &Rekeyed) {
    assert!(rekeyed.operators_phone.is_signed_in());
}

#[test]
fn a_signed_out_device_keeps_no_way_back_in() {
    let key = Client::operator();
    let pairing = key.post("/api/v1/pairings", Value::Null);
    let link = string(&pairing["url"]);
    let phone = key.redeem(link.rsplit('/').next().unwrap()).unwrap();
    let paired_by_phone = phone.pair_another();
    let laptop = key.pair_another();
    let new_user = phone.request("POST", "/api/v1/users");
    assert_eq!(send(new_user.json(&json!({"name": "mallory"}))).0, 403);

    phone.sign_out(&phone);

    assert_eq!(key.redeem(&string(&pairing["code"])).err(), Some(401));
    assert!(!phone.is_signed_in());
    assert!(!paired_by_phone.is_signed_in());
    assert!(laptop.is_signed_in());
}

#[test]
fn a_response_is_replayed_only_to_the_credential_that_it_was_issued_to() {
    let key = Client::operator();
    let phone = key.pair_another();
    let laptop = key.pair_another();
    let chat = Chat::new(&key.host, "shell");
    let add_webhook = |client: &Client| {
        let request = client
            .request("POST", &format!("/api/v1/chats/{}/webhooks", chat.id))
            .header("idempotency-key", "1")
            .json(&json!({"text": "true"}));
        string(&parse_json(&send(request).1)["secret"])
    };

    let keys_secret = add_webhook(&key);
    let phones_secret = add_webhook(&phone);
    let laptops_secret = add_webhook(&laptop);

    assert_ne!(phones_secret, keys_secret);
    assert_ne!(laptops_secret, phones_secret);
    assert_eq!(add_webhook(&phone), phones_secret);
}

/// Asks for a link at which to enter a card, and returns the path of its route.
fn open_vault_link(client: &Client) -> String {
    let query = r#"mutation{toolExecute(argv:["vault","request","--kind","card"]){stdout}}"#;
    let reply = client.post("/api/v1/graphql", json!({"query": query}));
    let printed = string(&reply["data"]["toolExecute"]["stdout"]);
    let (_, token) = printed.split_once("/#/vault/").unwrap();
    format!("/api/v1/vault/links/{}", token.trim())
}

/// The user `ada`, on a server whose operator has a vault link open.
struct VaultLinks {
    ada: Client,
    operators_link: String,
}

impl VaultLinks {
    fn start() -> Self {
        let operator = Client::operator();
        Self {
            operators_link: open_vault_link(&operator),
            ada: operator.add_ada(),
        }
    }

    fn status_of(&self, link: &str) -> u16 {
        send(self.ada.host.request("GET", link)).0
    }
}

scenario!(an_open_vault_link: VaultLinks::start =>
    ends_with_its_device,
    ends_with_its_key,
    outlives_another_users_credentials,
);

fn ends_with_its_device(links: &VaultLinks) {
    let phone = links.ada.pair_another();
    let link = open_vault_link(&phone);
    links.ada.sign_out(&phone);
    assert_eq!(links.status_of(&link), 404);
}

fn ends_with_its_key(links: &VaultLinks) {
    let link = open_vault_link(&links.ada);
    links.ada.rekey_ada();
    assert_eq!(links.status_of(&link), 404);
}

fn outlives_another_users_credentials(links: &VaultLinks) {
    assert_eq!(links.status_of(&links.operators_link), 200);
}

#[test]
fn a_sign_in_ends_with_the_device_that_began_it() {
    let key = Client::operator();
    let phone = key.pair_another();
    let account = json!({
        "mail": {"address": "ada@mail.test", "imap": "mail.test", "smtp": "mail.test"},
        "oauth": {
            "client_id": "c",
            "authorization_url": "https://id.test/auth",
            "token_url": "https://id.test/token",
        },
    });
    key.call("PUT", "/api/v1/connections/mail", account);
    let connection = phone.post("/api/v1/connections/mail/connect", Value::Null);
    let link = string(&connection["sign_in"]);
    let (_, from_state) = link.split_once("state=").unwrap();
    let state = from_state.split('&').next().unwrap();

    key.sign_out(&phone);

    let callback = format!("/oauth/callback?state={state}&code=c");
    let (status, body) = send(key.host.request("GET", &callback));
    assert_eq!(status, 404, "{body}");
}

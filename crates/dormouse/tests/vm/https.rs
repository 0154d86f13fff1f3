//! HTTPS from Pebble, from the operator's files, and from Caddy in front.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::acme::{Ca, client, self_signed};
use crate::support::browser::run_playwright;
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::{Ran, send};
use crate::support::{
    Host, RUNTIME, assert_has, eventually, parse_json, scenario, string, wait_until,
};

const APP: &str = "https://app.test";

/// Returns the certificate that is served for app.test on `port`, if `root` vouches for it.
fn trusted_certificate(root: &str, port: u16) -> Option<Vec<u8>> {
    let request = client(root, "app.test", port).get(format!("{APP}/health"));
    let response = RUNTIME.block_on(request.send()).ok()?;
    let tls = response.extensions().get::<reqwest::tls::TlsInfo>()?;
    Some(tls.peer_certificate()?.to_vec())
}

fn up_with_domain(host: &Host, domain: &str, port: u16) -> Ran {
    let command = format!("up --domain {domain} --https-listen 127.0.0.1:{port}");
    host.cli(&command)
}

fn https_problem(host: &Host) -> Value {
    host.json(&["status"])["https"]["problem"].clone()
}

/// A server that orders its certificate from a CA.
struct Order {
    /// The CA, until the scenario stops it.
    ca: Option<Ca>,
    host: Host,
    root: String,
    /// The port on which the CA checks a name.
    right_port: u16,
    wrong_port: u16,
}

impl Order {
    /// The domain as an operator might paste it.
    const DOMAIN: &'static str = "https://App.Test/";

    fn prepare() -> Self {
        let host = Host::stopped("");
        let ca = Ca::start(&host, 90 * 24 * 3600);
        ca.serve(&host, "");
        Self {
            root: ca.root.clone(),
            right_port: ca.checks_on,
            wrong_port: free_port(),
            ca: Some(ca),
            host,
        }
    }
}

scenario!(an_order_of_a_certificate: Order::prepare =>
    says_what_to_do_if_it_fails,
    leaves_nothing_trusted_if_it_fails,
    is_explained_in_the_app_if_it_fails,
    succeeds_on_the_right_port,
    is_not_repeated_at_the_next_start,
);

fn says_what_to_do_if_it_fails(order: &Order) {
    let up = up_with_domain(&order.host, Order::DOMAIN, order.wrong_port);
    for part in [
        "the order of a certificate for app.test failed",
        "Failed to connect",
        "port 443 is open",
        "dormouse reload",
    ] {
        assert_has(&up.stderr, part);
    }
}

fn leaves_nothing_trusted_if_it_fails(order: &Order) {
    assert_eq!(trusted_certificate(&order.root, order.wrong_port), None);
}

fn is_explained_in_the_app_if_it_fails(order: &Order) {
    let port = order.wrong_port.to_string();
    let variables = [("SECURE_URL", APP), ("SECURE_PORT", port.as_str())];
    run_playwright("certificate", &order.host, &variables);
}

fn succeeds_on_the_right_port(order: &Order) {
    order.host.cli("down").ok();
    let up = up_with_domain(&order.host, Order::DOMAIN, order.right_port);
    assert_has(&up.stderr, "https://app.test/#/pair/");
    assert!(trusted_certificate(&order.root, order.right_port).is_some());
    assert_eq!(https_problem(&order.host), Value::Null);
}

fn is_not_repeated_at_the_next_start(order: &mut Order) {
    let first = trusted_certificate(&order.root, order.right_port).unwrap();
    drop(order.ca.take());
    order.host.cli("reload").ok();
    let second = trusted_certificate(&order.root, order.right_port);
    assert_eq!(second, Some(first));
}

#[test]
fn a_certificate_is_renewed_while_the_server_runs() {
    let host = Host::stopped("");
    let life_seconds = 9;
    let ca = Ca::start(&host, life_seconds);
    ca.serve(&host, "");
    up_with_domain(&host, "app.test", ca.checks_on).ok();

    let served = || trusted_certificate(&ca.root, ca.checks_on);
    let first = eventually("a certificate", served);
    wait_until("another", || served().is_some_and(|next| next != first));
}

/// A self-signed certificate and its key, both in PEM.
struct KeyPair {
    certificate: String,
    key: String,
}

impl KeyPair {
    fn for_name(name: &str) -> Self {
        let (certificate, key) = self_signed(&[name]);
        Self { certificate, key }
    }
}

/// A server that is configured to read its certificate from files, which do not exist yet.
struct OwnFiles {
    host: Host,
    port: u16,
    first: KeyPair,
    second: KeyPair,
}

impl OwnFiles {
    fn configure() -> Self {
        let host = Host::stopped("");
        let port = free_port();
        let tls = format!(
            "certificate = 'chain.pem'\nprivate_key = 'key.pem'\nhttps_listen = '127.0.0.1:{port}'"
        );
        host.configure_server(&tls, "");
        Self {
            host,
            port,
            first: KeyPair::for_name("app.test"),
            second: KeyPair::for_name("app.test"),
        }
    }

    /// Writes the chain as an editor on Windows might, with a line of text before it.
    fn install(&self, certificate: &str, key: &str) {
        let certificate = certificate.replace('\n', "\r\n");
        let chain = format!("\u{FEFF}Issued today\r\n{certificate}");
        self.host.write("home/key.pem", key);
        self.host.write("home/chain.pem", chain);
    }

    fn serves(&self, pair: &KeyPair) -> bool {
        trusted_certificate(&pair.certificate, self.port).is_some()
    }
}

scenario!(the_operators_own_certificate: OwnFiles::configure =>
    must_exist,
    must_match_its_key,
    must_be_for_the_domain,
    gives_the_pairing_link_its_address,
    serves_a_preview,
    stays_in_use_if_its_files_break,
    is_read_again_when_it_changes,
);

fn must_exist(files: &OwnFiles) {
    files.host.cli("up").fails("No such file");
}

fn must_match_its_key(files: &OwnFiles) {
    files.install(&files.first.certificate, &files.second.key);
    files
        .host
        .cli("up")
        .fails("the private key is not the certificate's");
}

fn must_be_for_the_domain(files: &OwnFiles) {
    let foreign = KeyPair::for_name("other.test");
    files.install(&foreign.certificate, &foreign.key);
    files
        .host
        .cli("up --domain app.test")
        .fails("it is not for app.test, but for: other.test");
}

fn gives_the_pairing_link_its_address(files: &OwnFiles) {
    files.install(&files.first.certificate, &files.first.key);
    let link = format!("{APP}:{}/#/pair/", files.port);
    assert_has(&files.host.cli("up").stderr, &link);
}

fn serves_a_preview(files: &OwnFiles) {
    let host = &files.host;
    host.cli("create box").ok();
    host.sh("echo served >page");
    host.cli("exec -d box -- python3 -m http.server 8000").ok();

    let phone = client(&files.first.certificate, "app.test", files.port);
    let request = phone
        .post(format!("{APP}/api/v1/sandboxes/box/previews"))
        .bearer_auth(host.key())
        .json(&json!({"port": 8000}));
    let preview = parse_json(&send(request).1);
    let link = string(&preview["url"]).replace("/?", "/page?");
    assert!(link.starts_with("https://app.test:"), "{link}");
    wait_until("the preview", || send(phone.get(&link)).1 == "served\n");
}

fn stays_in_use_if_its_files_break(files: &OwnFiles) {
    files.install("", "");
    wait_until("the problem", || https_problem(&files.host).is_string());
    assert!(files.serves(&files.first));
}

fn is_read_again_when_it_changes(files: &OwnFiles) {
    files.install(&files.second.certificate, &files.second.key);
    wait_until("the new one", || files.serves(&files.second));
}

#[test]
fn the_app_works_behind_caddy() {
    let host = Host::stopped("");
    host.configure_server("public_url = 'https://app.test'", "");
    host.up();

    let pair = KeyPair::for_name("app.test");
    let root = host.write("proxy.pem", pair.certificate);
    host.write("proxy.key", pair.key);
    let port = free_port();
    let server = host.url();
    let caddyfile = format!(
        "{{
            admin off
            auto_https disable_redirects
            ocsp_stapling off
        }}
        app.test:{port} {{
            bind 127.0.0.1
            tls proxy.pem proxy.key
            reverse_proxy {server}
        }}"
    );
    host.write("Caddyfile", caddyfile);
    let mut caddy = Command::new(tool("caddy/usr/bin/caddy"));
    caddy
        .arg("run")
        .env_clear()
        .env("HOME", &host.folder)
        .current_dir(&host.folder);
    let _caddy = Daemon::start(&mut caddy, port);

    let port = port.to_string();
    let variables = [
        ("SECURE_URL", APP),
        ("SECURE_PORT", port.as_str()),
        ("TRUSTED_ROOT", root.to_str().unwrap()),
    ];
    run_playwright("proxy", &host, &variables);
}

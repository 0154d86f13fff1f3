//! Pebble, Let's Encrypt's CA for tests, with a name server that sends every name to loopback.

use std::process::Command;

use serde_json::json;

use super::daemon::{Daemon, free_port, is_listening};
use super::host::send;
use super::{Host, wait_until};

/// A certificate that signs itself, and its key, both in PEM.
pub fn self_signed(names: &[&str]) -> (String, String) {
    let names: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
    let made = rcgen::generate_simple_self_signed(names).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

/// A client that trusts only `root`, and finds `name` at this port of loopback.
pub fn client(root: &str, name: &str, port: u16) -> reqwest::Client {
    let root = reqwest::Certificate::from_pem(root.as_bytes()).unwrap();
    reqwest::Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .tls_info(true)
        .tls_certs_only([root])
        .resolve(name, ([127, 0, 0, 1], port).into())
        .build()
        .unwrap()
}

pub struct Ca {
    /// The port at which the CA validates a name, in the place of 443.
    pub checks_on: u16,
    /// The root of the certificates that the CA issues, in PEM.
    pub root: String,
    port: u16,
    _running: [Daemon; 2],
}

impl Ca {
    /// Starts a CA whose certificates are valid for `life_seconds`.
    pub fn start(host: &Host, life_seconds: u64) -> Self {
        let port = free_port();
        let management_port = free_port();
        let checks_on = free_port();
        let dns_port = free_port();
        let name_server = start_name_server(dns_port);

        let (certificate, key) = self_signed(&["acme.test"]);
        let config = json!({"pebble": {
            "listenAddress": loopback(port),
            "managementListenAddress": loopback(management_port),
            "certificate": host.write("acme.pem", &certificate),
            "privateKey": host.write("acme.key", key),
            "tlsPort": checks_on,
            "certificateValidityPeriod": life_seconds,
        }});
        let mut command = Command::new("pebble");
        command
            .args(["-strict", "-dnsserver", &loopback(dns_port), "-config"])
            .arg(host.write("pebble.json", config.to_string()));
        // By default Pebble sleeps, refuses nonces and reuses proofs, all at random.
        command
            .env("PEBBLE_VA_NOSLEEP", "1")
            .env("PEBBLE_WFE_NONCEREJECT", "0")
            .env("PEBBLE_AUTHZREUSE", "0");
        let pebble = Daemon::start(&mut command, management_port);
        wait_until("the CA", || is_listening(port));

        let management = client(&certificate, "acme.test", management_port);
        let (_, root) = send(management.get("https://acme.test/roots/0"));
        Self {
            checks_on,
            root,
            port,
            _running: [pebble, name_server],
        }
    }

    /// Configures `host` to use this CA. `hosts` are further lines of `[gateway.hosts]`.
    pub fn serve(&self, host: &Host, hosts: &str) {
        let address = loopback(self.port);
        let gateway = format!(
            "extra_ca = ['../acme.pem']\n[gateway.hosts]\n'acme.test' = 'tcp://{address}'\n{hosts}"
        );
        host.configure_server("acme_directory = 'https://acme.test/dir'", &gateway);
    }
}

fn start_name_server(port: u16) -> Daemon {
    let mut command = Command::new("pebble-challtestsrv");
    command
        .args(["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="])
        .args(["-dns01", &loopback(port)])
        .args(["-management", &loopback(free_port())]);
    Daemon::start(&mut command, port)
}

fn loopback(port: u16) -> String {
    format!("127.0.0.1:{port}")
}

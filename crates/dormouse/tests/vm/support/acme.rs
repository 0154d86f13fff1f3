//! Pebble, Let's Encrypt's CA for tests, with a name server of its own that sends every name to loopback.

use std::process::Command;

use serde_json::json;

use super::Host;
use super::daemon::{Daemon, free_port};
use super::host::send;

/// A certificate that signs itself, and its key.
pub fn self_signed(names: &[&str]) -> (String, String) {
    let made = rcgen::generate_simple_self_signed(
        names
            .iter()
            .map(|&name| name.to_owned())
            .collect::<Vec<_>>(),
    )
    .unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

/// It trusts only `root`, and finds every name at this port of loopback.
pub fn client(root: &str, name: &str, port: u16) -> reqwest::Client {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .tls_info(true);
    let builder =
        builder.tls_certs_only([reqwest::Certificate::from_pem(root.as_bytes()).unwrap()]);
    builder
        .resolve(name, ([127, 0, 0, 1], port).into())
        .build()
        .unwrap()
}

pub struct Ca {
    /// Where it checks a name, in the place of 443.
    pub checks_on: u16,
    pub root: String,
    port: u16,
    _running: [Daemon; 2],
}

impl Ca {
    pub fn start(host: &Host, life_seconds: u64) -> Self {
        let [port, management, checks_on, names, names_management] = [(); 5].map(|()| free_port());
        let at = |port| format!("127.0.0.1:{port}");
        let mut name_server = Command::new("pebble-challtestsrv");
        name_server.args([
            "-http01=",
            "-https01=",
            "-tlsalpn01=",
            "-defaultIPv6=",
            "-dns01",
            &at(names),
            "-management",
            &at(names_management),
        ]);
        let name_server = Daemon::start(&mut name_server, names);

        let (certificate, key) = self_signed(&["acme.test"]);
        let config = json!({"pebble": {
            "listenAddress": at(port),
            "managementListenAddress": at(management),
            "certificate": host.write("acme.pem", &certificate),
            "privateKey": host.write("acme.key", key),
            "tlsPort": checks_on,
            "certificateValidityPeriod": life_seconds,
        }});
        let mut pebble = Command::new("pebble");
        pebble
            .args(["-strict", "-dnsserver", &at(names), "-config"])
            .arg(host.write("pebble.json", config.to_string()));
        // By default it refuses nonces and reuses proofs at random.
        pebble.envs([
            ("PEBBLE_VA_NOSLEEP", "1"),
            ("PEBBLE_WFE_NONCEREJECT", "0"),
            ("PEBBLE_AUTHZREUSE", "0"),
        ]);
        let pebble = Daemon::start(&mut pebble, management);
        super::eventually("the CA", || std::net::TcpStream::connect(at(port)).ok());
        let root =
            send(client(&certificate, "acme.test", management).get("https://acme.test/roots/0")).1;
        Self {
            checks_on,
            root,
            port,
            _running: [pebble, name_server],
        }
    }

    /// `hosts` are further lines of `[gateway.hosts]`.
    pub fn serve(&self, host: &Host, hosts: &str) {
        host.configure_server(
            "acme_directory = 'https://acme.test/dir'",
            &format!(
                "extra_ca = ['../acme.pem']\n[gateway.hosts]\n'acme.test' = 'tcp://127.0.0.1:{}'\n{hosts}",
                self.port
            ),
        );
    }
}

//! HTTPS from Pebble, from the operator's files, and from Caddy in front.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::acme::{Ca, client, self_signed};
use crate::support::browser::play;
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::send;
use crate::support::{Host, RUNTIME, assert_has, eventually};

/// `None` if the client does not trust it.
fn certificate_of(client: &reqwest::Client, name: &str) -> Option<Vec<u8>> {
    let response = RUNTIME
        .block_on(client.get(format!("https://{name}/health")).send())
        .ok()?;
    Some(
        response
            .extensions()
            .get::<reqwest::tls::TlsInfo>()?
            .peer_certificate()?
            .into(),
    )
}

#[test]
fn a_certificate_is_ordered_and_kept_and_a_failed_order_says_what_to_do() {
    let host = Host::stopped("");
    let ca = Ca::start(&host, 90 * 24 * 3600);
    ca.serve(&host, "");
    let up = |port: u16| {
        host.run(&[
            "up",
            "--domain",
            "https://App.Test/",
            "--https-listen",
            &format!("127.0.0.1:{port}"),
        ])
    };
    let elsewhere = free_port();
    let said = up(elsewhere).stderr;
    for part in [
        "the order of a certificate for app.test failed",
        "Failed to connect",
        "port 443 is open",
        "dormouse reload",
    ] {
        assert_has(&said, part);
    }
    assert_eq!(
        certificate_of(&client(&ca.root, "app.test", elsewhere), "app.test"),
        None
    );
    play(
        "certificate",
        &host,
        &[
            ("SECURE_URL", "https://app.test"),
            ("SECURE_PORT", &elsewhere.to_string()),
        ],
    );
    host.run(&["down"]).ok();

    assert_has(&up(ca.checks_on).stderr, "https://app.test/#/pair/");
    let phone = client(&ca.root, "app.test", ca.checks_on);
    let first = certificate_of(&phone, "app.test").unwrap();
    assert_eq!(host.json(&["status"])["https"]["problem"], Value::Null);
    // The next start needs no CA.
    drop(ca);
    host.run(&["reload"]).ok();
    assert_eq!(certificate_of(&phone, "app.test"), Some(first));
}

#[test]
fn a_certificate_is_renewed_while_the_server_runs() {
    let host = Host::stopped("");
    let ca = Ca::start(&host, 9);
    ca.serve(&host, "");
    host.run(&[
        "up",
        "--domain",
        "app.test",
        "--https-listen",
        &format!("127.0.0.1:{}", ca.checks_on),
    ])
    .ok();
    let trusted = || certificate_of(&client(&ca.root, "app.test", ca.checks_on), "app.test");
    let first = eventually("a certificate", trusted);
    eventually("another", || trusted().filter(|next| *next != first));
}

#[test]
fn the_operators_own_certificate_serves_the_api_and_previews_and_is_read_again() {
    let (host, port) = (Host::stopped(""), free_port());
    let [first, second, foreign] =
        [&["app.test"], &["app.test"], &["other.test"]].map(|names| self_signed(names));
    let install = |certificate: &str, key: &str| {
        host.write("home/key.pem", key);
        host.write(
            "home/chain.pem",
            format!(
                "\u{FEFF}Issued today\r\n{}",
                certificate.replace('\n', "\r\n")
            ),
        );
    };
    host.configure_server(
        &format!(
            "certificate = 'chain.pem'\nprivate_key = 'key.pem'\nhttps_listen = '127.0.0.1:{port}'"
        ),
        "",
    );
    host.run(&["up"]).fails("No such file");
    install(&first.0, &second.1);
    host.run(&["up"])
        .fails("the private key is not the certificate's");
    install(&foreign.0, &foreign.1);
    host.run(&["up", "--domain", "app.test"])
        .fails("it is not for app.test, but for: other.test");
    install(&first.0, &first.1);
    assert_has(
        &host.run(&["up"]).stderr,
        &format!("https://app.test:{port}/#/pair/"),
    );

    host.run(&["create", "box"]).ok();
    host.sh("echo served >page");
    host.run(&[
        "exec",
        "-d",
        "box",
        "--",
        "python3",
        "-m",
        "http.server",
        "8000",
    ])
    .ok();
    let phone = client(&first.0, "app.test", port);
    let request = phone
        .post("https://app.test/api/v1/sandboxes/box/previews")
        .bearer_auth(host.key());
    let preview: Value =
        serde_json::from_str(&send(request.json(&json!({"port": 8000}))).1).unwrap();
    let link = preview["url"].as_str().unwrap().replace("/?", "/page?");
    assert!(link.starts_with("https://app.test:"), "{link}");
    eventually("the preview", || {
        (send(phone.get(&link)).1 == "served\n").then_some(())
    });

    install("", "");
    eventually("the problem", || {
        host.json(&["status"])["https"]["problem"]
            .as_str()
            .map(drop)
    });
    assert!(certificate_of(&phone, "app.test").is_some());
    install(&second.0, &second.1);
    eventually("the new one", || {
        certificate_of(&client(&second.0, "app.test", port), "app.test")
    });
}

#[test]
fn the_app_works_behind_caddy() {
    let (host, port) = (Host::stopped(""), free_port());
    host.configure_server("public_url = 'https://app.test'", "");
    host.up();
    let (certificate, key) = self_signed(&["app.test"]);
    let [root, _] =
        [("proxy.pem", certificate), ("proxy.key", key)].map(|(name, text)| host.write(name, text));
    let site = format!(
        "app.test:{port} {{\nbind 127.0.0.1\ntls proxy.pem proxy.key\nreverse_proxy {}\n}}",
        host.url()
    );
    host.write(
        "Caddyfile",
        format!("{{\nadmin off\nauto_https disable_redirects\nocsp_stapling off\n}}\n{site}"),
    );
    let mut caddy = Command::new(tool("caddy/usr/bin/caddy"));
    let _caddy = Daemon::start(
        caddy
            .arg("run")
            .env_clear()
            .env("HOME", &host.folder)
            .current_dir(&host.folder),
        port,
    );
    play(
        "proxy",
        &host,
        &[
            ("SECURE_URL", "https://app.test"),
            ("SECURE_PORT", &port.to_string()),
            ("TRUSTED_ROOT", root.to_str().unwrap()),
        ],
    );
}

//! The ways in to a sandbox's ports.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::json;

use crate::support::host::{Ran, send};
use crate::support::{Host, assert_has, eventually, only_in_vms};

pub fn serve_in(host: &Host, sandbox: &str) {
    host.run(&[
        "exec",
        "-d",
        sandbox,
        "--",
        "python3",
        "-c",
        include_str!("fixtures/web.py"),
    ])
    .ok();
    host.sh_in(sandbox, "until curl -s localhost:3000; do sleep 0.2; done");
}

/// Whatever the URL's host is, the request goes to that port on loopback.
fn open(url: &str, headers: &str) -> TcpStream {
    let (authority, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let mut socket = TcpStream::connect((
        "127.0.0.1",
        authority.rsplit_once(':').unwrap().1.parse().unwrap(),
    ))
    .unwrap();
    write!(
        socket,
        "GET /{path} HTTP/1.1\r\nHost: {authority}\r\n{headers}\r\n"
    )
    .unwrap();
    socket
}

fn get(url: &str, headers: &str) -> String {
    std::io::read_to_string(open(url, &format!("{headers}Connection: close\r\n"))).unwrap()
}

#[test]
fn a_preview_needs_its_token_wakes_its_sandbox_and_shares_nothing_with_the_app() {
    only_in_vms!("saved RAM");
    // The system hands out none of these ports to others while the server is down.
    let host = Host::stopped("");
    let config = std::fs::read_to_string(host.home.join("config.toml")).unwrap();
    host.write(
        "home/config.toml",
        config.replace("[server]\n", "[server]\npreview_ports = '20000-29999'\n"),
    );
    host.up();
    host.run(&["create", "box"]).ok();
    serve_in(&host, "box");
    let (id, access_token) = host.access("box");
    let preview = |words: &[&str]| host.run(&[&["preview", "box"], words].concat()).ok();
    let (brief, named, own) = (
        preview(&["3000", "--for", "1s"]),
        preview(&["3000"]),
        preview(&["3000", "--own-port"]),
    );
    assert!(
        named.starts_with(&format!("http://3000-{id}.localhost:"))
            && !own.starts_with(&format!("{}/", host.url()))
    );
    let another_ports = preview(&["3001"]);

    for link in [&named, &own] {
        let (root, token) = link.split_once("/?").unwrap();
        host.run(&["sleep", "box"]).ok();
        let key = format!(
            "Authorization: Bearer {0}\r\nX-API-Key: {0}\r\n",
            host.key()
        );
        for (rest, headers) in [
            ("", ""),
            ("api/v1/status", &key),
            (&another_ports[another_ports.find('?').unwrap()..], ""),
        ] {
            assert_has(&get(&format!("{root}/{rest}"), headers), "403 Forbidden");
        }
        assert_eq!(host.sandbox("box")["state"], "asleep");

        let sent_back = get(
            &format!("{root}//page?a=1&{token}"),
            "Accept: text/html\r\n",
        );
        assert!(
            sent_back.contains("303 See Other\r\nlocation: /page?a=1\r\n")
                && sent_back.contains("HttpOnly"),
            "{sent_back}"
        );
        let cookie = sent_back
            .split_once("set-cookie: ")
            .unwrap()
            .1
            .split_once(';')
            .unwrap()
            .0;
        let cookies = format!(
            "Cookie: dormouse_device=private; {cookie}; theirs=1; __Host-dormouse=private\r\n"
        );
        let page = get(
            &format!("{root}/api/v1/status"),
            &format!("{cookies}{key}X-Access-Token: {access_token}\r\n"),
        );
        assert!(
            page.contains("guest /api/v1/status") && page.contains("cookie: theirs=1\n"),
            "{page}"
        );
        assert_has(&page, "set-cookie: mine=1; Path=/\r\n");
        assert_has(&page, "cross-origin-resource-policy: same-origin");
        // Only on a port of its own does the guest's cookie get a record, which says whose it is.
        assert_eq!(
            page.matches("set-cookie: dormouse_g").count(),
            usize::from(link == &own),
            "{page}"
        );
        let page = page.replace("set-cookie: dormouse_g", "");
        for ours in ["dormouse", "clear-site-data", &host.key(), &access_token] {
            assert!(!page.contains(ours), "{ours} is in {page}");
        }
        assert_has(
            &get(link, "Authorization: Bearer theirs\r\n"),
            "guest /\nhost: ",
        );
        assert_has(
            &get(link, "Authorization: Bearer theirs\r\n"),
            "Bearer theirs",
        );
        assert_has(
            &get(
                &format!("{root}/"),
                &format!("{cookies}Origin: {}\r\n", host.url()),
            ),
            "other origins",
        );

        let upgrade =
            format!("{cookies}Origin: {root}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n");
        let mut socket = BufReader::new(open(&format!("{root}/"), &upgrade));
        assert_has(
            &socket
                .by_ref()
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect::<String>(),
            "101",
        );
        socket.get_mut().write_all(b"both ways\n").unwrap();
        assert_eq!(std::io::read_to_string(socket).unwrap(), "BOTH WAYS\n");
    }
    eventually("a token to expire", || {
        get(&brief, "").contains("403 Forbidden").then_some(())
    });
    assert_has(&get(&preview(&["3002"]), ""), "the port is not open");

    host.run(&["down"]).ok();
    host.up();
    assert_has(&get(&own, ""), "guest /");
    let is_closed = |link: &str| {
        let address = link
            .trim_start_matches("http://")
            .split('/')
            .next()
            .unwrap()
            .to_owned();
        eventually("a preview's port to close", || {
            TcpStream::connect(&address).err()
        });
    };
    preview(&["3000", "--close"]);
    is_closed(&own);
    let again = preview(&["3000", "--own-port"]);
    host.run(&["rm", "box"]).ok();
    is_closed(&again);
}

#[test]
fn ports_are_public_only_for_an_e2b_sdk_that_leaves_them_so() {
    let host = Host::start("");
    for (agent, network, public) in [
        ("e2b-python-sdk/2.0", json!(null), true),
        (
            "e2b-js-sdk/2.0",
            json!({"allowPublicTraffic": false}),
            false,
        ),
        ("curl/8", json!(null), false),
    ] {
        let request = host
            .request("POST", "/v2/sandboxes")
            .bearer_auth(host.key())
            .header("user-agent", agent);
        let made: serde_json::Value =
            serde_json::from_str(&send(request.json(&json!({"network": network}))).1).unwrap();
        let url = host.url().replace(
            "127.0.0.1",
            &format!("3000-{}.previews.test", made["sandboxID"].as_str().unwrap()),
        ) + "/";
        assert_has(
            &get(&url, ""),
            if public {
                "the port is not open"
            } else {
                "403 Forbidden"
            },
        );
        assert_eq!(made["trafficAccessToken"].is_null(), public);
        if let Some(token) = made["trafficAccessToken"].as_str() {
            assert_has(
                &get(&url, &format!("E2B-Traffic-Access-Token: {token}\r\n")),
                "the port is not open",
            );
        }
    }
}

#[test]
fn forward_carries_plain_tcp_with_half_close_and_wakes_the_sandbox() {
    only_in_vms!("saved RAM");
    let host = Host::with_sandbox(&[]);
    serve_in(&host, "box");
    let mut forward = host.spawn(&["forward", "box", "0:3001", "0:3002"]);
    let addresses: Vec<_> = BufReader::new(forward.stdout.take().unwrap())
        .lines()
        .take(2)
        .map(Result::unwrap)
        .collect();
    host.run(&["sleep", "box"]).ok();

    let (mut socket, mut greeting) = (TcpStream::connect(&addresses[0]).unwrap(), [0; 6]);
    socket.read_exact(&mut greeting).unwrap();
    socket
        .write_all(&vec![7; 5_000_000])
        .and_then(|()| socket.shutdown(Shutdown::Write))
        .unwrap();
    assert_eq!(
        (&greeting, &*std::io::read_to_string(socket).unwrap()),
        (b"hello\n", "5000000")
    );
    assert_eq!(
        TcpStream::connect(&addresses[1])
            .unwrap()
            .read(&mut greeting)
            .unwrap(),
        0
    );
    let mut notes = BufReader::new(forward.stderr.take().unwrap()).lines();
    assert_has(&notes.nth(1).unwrap().unwrap(), "nothing listens on 3002");
    host.run(&[
        "forward",
        "box",
        &format!("{}:1", addresses[0].split_once(':').unwrap().1),
    ])
    .fails("picks a free one");
    forward.kill().unwrap();
    Ran::of(forward);
}

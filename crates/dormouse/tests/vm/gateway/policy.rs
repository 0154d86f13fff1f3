//! Policies that change, the audit log, and what the host's resolver hears.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, ResourceRecord};

use super::outside::{Outside, inspected_box};
use crate::support::host::Ran;
use crate::support::{Host, assert_has, at_rest};

/// A name server for which everything is on loopback. Returns its address and the names that it has been asked for.
fn resolver() -> (String, Arc<Mutex<Vec<String>>>) {
    let (socket, asked) = (
        UdpSocket::bind("127.0.0.1:0").unwrap(),
        Arc::<Mutex<Vec<String>>>::default(),
    );
    let found = (socket.local_addr().unwrap().to_string(), asked.clone());
    std::thread::spawn(move || {
        let mut bytes = [0; 512];
        while let Ok((length, asker)) = socket.recv_from(&mut bytes) {
            let query = Packet::parse(&bytes[..length]).unwrap();
            let (name, mut reply) = (
                query.questions[0].qname.clone(),
                Packet::new_reply(query.id()),
            );
            asked.lock().unwrap().push(name.to_string());
            reply.answers.push(ResourceRecord::new(
                name,
                CLASS::IN,
                0,
                RData::A(Ipv4Addr::LOCALHOST.into()),
            ));
            socket
                .send_to(&reply.build_bytes_vec().unwrap(), asker)
                .unwrap();
        }
    });
    found
}

#[test]
fn a_refused_name_is_never_looked_up_and_a_change_counts_at_once_and_for_good() {
    let (outside, (name_server, asked)) = (Outside::start(), resolver());
    let mapped = format!(
        "'data.denied.test' = 'tcp://data.denied.test:{}'",
        outside.greeter
    );
    let host = outside.host(&format!("name_servers = ['{name_server}']"), &mapped);
    inspected_box(
        &host,
        &[
            "--allow",
            "*.test",
            "--deny",
            "*.denied.test,POST api.test/echo",
        ],
    );
    let policy = |words: &[&str]| host.run(&[&["policy", "box"], words].concat());
    let greet = |sandbox: &str| host.sh_in(sandbox, "head -n 1 </dev/tcp/data.denied.test/2525");

    host.sh(
        "getent hosts data.denied.test 736563726574.denied.test; ! echo >/dev/udp/192.0.2.53/123",
    );
    assert_has(&greet("box"), "the rule `*.denied.test` denies");
    assert_has(
        &host.sh("curl -sS -d x https://api.test/echo"),
        "the rule `POST api.test/echo` denies",
    );
    assert_eq!(*asked.lock().unwrap(), [""; 0]);
    policy(&["--remove", "*.denied.test"]).ok();
    assert_eq!(greet("box"), "hello");
    assert_has(&asked.lock().unwrap().concat(), "data.denied.test");

    let mut open = host.spawn(&[
        "exec",
        "box",
        "--",
        "bash",
        "-c",
        "cat </dev/tcp/data.denied.test/2525",
    ]);
    BufReader::new(open.stdout.as_mut().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    policy(&["--ports", "443"]).ok();
    Ran::of(open).fails("reset by peer");

    host.crash_server();
    host.up();
    for sandbox in ["box".to_owned(), host.copy_of("box")] {
        assert_has(&greet(&sandbox), "--allow data.denied.test:2525");
    }
    let before = host.json(&["policy", "box"]);
    for (words, cause) in [
        (["--allow", "https://a.test"], "no scheme"),
        (["--allow", "@nothing"], "there is no group `nothing`"),
        (["--exempt", "a.test/path"], "only hosts"),
        (["--ports", "http"], "not a port"),
        (["--remove", "other.test"], "has no rule"),
        (
            [
                "--deny",
                &(0..1000)
                    .map(|number| format!("h{number}"))
                    .collect::<Vec<_>>()
                    .join(","),
            ],
            "up to 1000 rules",
        ),
    ] {
        policy(&words).fails(cause);
    }
    assert_eq!(host.json(&["policy", "box"]), before);

    let e2b = |body: Value| assert_eq!(host.api("PUT", "/sandboxes/box/network", body).0, 204);
    e2b(json!({"denyOut": ["*.test"], "allowOut": ["api.test"]}));
    let both = "curl -sS https://api.test/ https://other.test/";
    assert_has(&host.sh(both), "hellodormouse: the rule `*.test` denies");
    e2b(json!({}));
    assert_eq!(host.sh(both), "hellohello");
}

#[test]
fn the_audit_log_is_shown_and_followed_and_goes_with_its_sandbox() {
    let outside = Outside::start();
    let host = outside.host("", "");
    inspected_box(&host, &["--allow", "api.test,raw.test"]);
    let mut follower = host.spawn(&["egress", "box", "--follow", "--json"]);
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut next = |key: &str, value: &str| {
        followed
            .by_ref()
            .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap())
            .find(|entry| entry[key] == value)
            .unwrap()
    };

    host.sh("curl -sS -d 12345 -H \"X: $KEY\" 'https://api.test/digest?private=1'");
    let request = next("kind", "request");
    let expected = json!({"host": "api.test", "port": 443, "method": "POST", "path": "/digest", "status": 200, "verdict": "allowed",
        "sent": 5, "received": 10, "secrets": ["KEY"], "protocol": "h2"});
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&request[key], value, "{key}"));
    host.run(&["down"]).ok();
    host.up();
    host.sh("curl -sS https://denied.test/; head -n 1 </dev/tcp/raw.test/25");
    assert_has(
        next("host", "denied.test")["reason"].as_str().unwrap(),
        "--allow denied.test",
    );
    assert_eq!(
        next("protocol", "tcp")["received"]
            .as_u64()
            .map(|bytes| bytes >= 6),
        Some(true)
    );

    host.run(&["sleep", "box"]).ok();
    let shown = host.run(&["egress", "box"]).ok();
    assert!(
        shown.contains("api.test:443/digest  200") && !shown.contains("private"),
        "{shown}"
    );
    assert!(
        host.json(&["egress", "box", "--refused"])
            .as_array()
            .unwrap()
            .iter()
            .all(|entry| entry["host"] == "denied.test")
    );
    assert_eq!(host.sandbox("box")["state"], at_rest());
    host.run(&["rm", "box"]).ok();
    Ran::of(follower).ok();
    assert_eq!(
        std::fs::read_dir(host.home.join("audit")).unwrap().count(),
        0
    );
}

#[test]
fn the_packages_group_has_the_hosts_own_mirrors_and_none_of_their_passwords() {
    let host = Host::stopped("[gateway.groups]\npackages = ['extra.test']");
    host.write(
        "mirrors",
        "# http://old.test\nhttp://a-mirror.test/debian\tpriority:1\n",
    );
    let listed = format!("mirror+file:{}/mirrors", host.folder.display()).replace(' ', "%20");
    let sources = host.write(
        "sources.list",
        format!("deb http://apt.test:3142/debian bookworm main\ndeb {listed} bookworm main\n"),
    );
    let apt = format!(
        "Dir::Etc::SourceList \"{}\";\nDir::Etc::SourceParts \"/dev/null\";\n",
        sources.display()
    );
    let pip = "\u{FEFF}[global]\r\n# index-url = https://old.test\r\nindex_url = https://me:hunter2@pip.test/simple\r\n\
        extra-index-url =\r\n    https://more.test/simple\r\n    http://most.test:8080\r\ntimeout = 5\r\n";
    host.make_folder("cargo");
    host.write(
        "cargo/config.toml",
        "[source.mirror]\nregistry = 'sparse+https://cargo.test/index/'\n",
    );
    let mut up = host.command(&["up"]);
    up.env("APT_CONFIG", host.write("apt.conf", apt))
        .env("PIP_CONFIG_FILE", host.write("pip.conf", pip));
    up.env("CARGO_HOME", host.folder.join("cargo"))
        .env("npm_config_registry", "https://npm.test:4873/");
    Ran::of(
        up.env_remove("PIP_INDEX_URL")
            .env_remove("PIP_EXTRA_INDEX_URL")
            .env_remove("NPM_CONFIG_REGISTRY")
            .spawn()
            .unwrap(),
    )
    .ok();

    let groups = host.json(&["groups"]);
    let ours: Vec<_> = groups[0]["hosts"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str)
        .filter(|host| host.contains(".test"))
        .collect();
    assert_eq!(
        ours.join(" "),
        "a-mirror.test:80 apt.test:3142 cargo.test:443 more.test:443 most.test:8080 npm.test:4873 pip.test:443 extra.test"
    );
    host.run(&[
        "agent",
        "create",
        "builder",
        "--harness",
        "shell",
        "--allow",
        "packages",
    ])
    .ok();
    assert_eq!(
        host.api("GET", "/api/v1/agents/builder", json!(null)).1["allow"],
        json!(["@packages"])
    );
}

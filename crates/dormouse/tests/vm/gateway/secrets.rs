//! A secret that is used in every way, and is nowhere afterwards.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::outside::{Outside, SECRET, World};
use super::tools::{on_host, python_client};
use crate::support::origin::Origin;
use crate::support::{args, assert_has, files_below, found_on_disk, in_containers, scenario};

scenario!(
    a_canary: create_box_with_canary =>
    is_swapped_both_ways_wherever_a_request_has_it,
    is_echoed_in_base64_at_every_offset,
    is_scrubbed_from_streams,
    serves_as_a_git_password,
    is_named_in_the_audit_log,
    is_not_on_the_guests_disk,
    is_not_in_the_guests_saved_ram,
    is_nowhere_in_the_home,
    would_be_found_by_those_scans,
);

/// Keeps what the guest is shown both on its disk and in its RAM, where the scans find any leak.
const KEEP: &str = "tee -a seen /dev/shm/seen";

struct Canary {
    world: World,
    /// What the guest has in `$KEY`.
    placeholder: String,
}

/// What a scan has found in some files.
#[derive(Debug, Default, PartialEq)]
struct Found {
    placeholder: bool,
    /// The secret, in any of its encodings.
    secret: bool,
}

const ONLY_THE_PLACEHOLDER: Found = Found {
    placeholder: true,
    secret: false,
};

impl Canary {
    /// Searches a file, or all the files below a folder.
    fn scan(&self, path: &Path) -> Found {
        let in_query = secret_in_query();
        // In base64 a text has three spellings, by where it starts in a group of three bytes.
        let [a, b, c] = [0, 1, 2].map(|skip| BASE64_STANDARD.encode(&SECRET[skip..][..21]));
        let texts: [&str; 6] = [&self.placeholder, SECRET, &in_query, &a, &b, &c];

        let mut found = Found::default();
        for file in files_below(path) {
            let [placeholder, encodings @ ..] = found_on_disk(&file, texts);
            found.placeholder |= placeholder;
            found.secret |= encodings.contains(&true);
        }
        found
    }
}

fn secret_in_query() -> String {
    SECRET.replace('/', "%2F").replace('+', "%2B")
}

/// The credentials of HTTP's basic authentication for the user `me`.
fn basic(password: &str) -> String {
    BASE64_STANDARD.encode(format!("me:{password}"))
}

fn create_box_with_canary() -> Canary {
    let world = World::start().with_inspected_box(&["--allow", "api.test,git.test"]);
    let placeholder = world.host.sh("echo $KEY");
    Canary { world, placeholder }
}

fn is_swapped_both_ways_wherever_a_request_has_it(canary: &Canary) {
    let World { host, outside } = &canary.world;
    let placeholder = canary.placeholder.as_str();
    // Each case has curl's options, what the site must get, and what the guest must get back.
    let cases: [(&str, &str, &str); 4] = [
        (
            "--http1.1 -H \"Authorization: Bearer $KEY\"",
            SECRET,
            placeholder,
        ),
        ("--http2 -H \"X-Api-Key: $KEY\"", SECRET, placeholder),
        ("-u me:$KEY", &basic(SECRET), &basic(placeholder)),
        ("-G -d key=$KEY", &secret_in_query(), placeholder),
    ];
    for (options, sent, shown) in cases {
        for path in ["/echo", "/echo/split", "/echo/gzip"] {
            let curl = format!("curl -isS --compressed {options} https://api.test{path} | {KEEP}");
            assert_has(&host.sh(&curl), shown);
            assert_has(&outside.last("api.test"), sent);
        }
    }
}

/// The scans below show that these replies were scrubbed.
fn is_echoed_in_base64_at_every_offset(canary: &Canary) {
    let curl = "curl -sS -H \"X: $pad$KEY\" https://api.test/echo/base64";
    canary
        .world
        .host
        .sh(&format!("for pad in a aa aaa; do {curl}; done | {KEEP}"));
}

fn is_scrubbed_from_streams(canary: &Canary) {
    for client in ["grpc_chat", "websocket"] {
        let printed = python_client(&canary.world.host, &format!("{client} | {KEEP}"));
        assert_has(&printed, &canary.placeholder);
    }
}

fn serves_as_a_git_password(canary: &Canary) {
    let World { host, outside } = &canary.world;
    on_host(
        r#"git init -q --bare -b main "$1/work.git""#,
        &[outside.folder()],
    );

    let push_and_clone = "set -e
        git clone -q https://me:$KEY@git.test/work.git
        cd work
        git checkout -qb main
        head -c 3M /dev/urandom >large
        git add .
        git -c user.name=me -c user.email=me@example.com commit -qm pushed
        git push -q origin main
        git clone -q https://me:$KEY@git.test/work.git ../again
        cmp large ../again/large";
    host.sh(push_and_clone);

    let subjects = on_host(
        r#"git -C "$1/work.git" log --format=%s"#,
        &[outside.folder()],
    );
    assert_eq!(subjects, "pushed");
}

fn is_named_in_the_audit_log(canary: &Canary) {
    assert_has(&canary.world.host.run(&["egress", "box"]).ok(), "with KEY");
}

fn is_not_on_the_guests_disk(canary: &Canary) {
    let host = &canary.world.host;
    host.run(&["sleep", "box"]).ok();

    let disk = host.folder_of("box").join("disk.ext4");
    assert_eq!(canary.scan(&disk), ONLY_THE_PLACEHOLDER);
}

fn is_not_in_the_guests_saved_ram(canary: &Canary) {
    // A container's RAM is not saved.
    if in_containers() {
        return;
    }
    let ram = canary.world.host.folder_of("box").join("ram");
    assert_eq!(canary.scan(&ram), ONLY_THE_PLACEHOLDER);
}

fn is_nowhere_in_the_home(canary: &Canary) {
    let stored = files_below(&canary.world.host.home);
    for part in ["/audit/", "server.log", ".db"] {
        let is_scanned = stored
            .iter()
            .any(|file| file.to_string_lossy().contains(part));
        assert!(is_scanned, "{part} is not among {stored:#?}");
    }

    for file in &stored {
        let is_read_only_disk = file.extension().is_some_and(|kind| kind == "sqfs");
        if !is_read_only_disk {
            assert!(!canary.scan(file).secret, "{}", file.display());
        }
    }
}

fn would_be_found_by_those_scans(canary: &Canary) {
    let shifted = BASE64_STANDARD.encode(format!("x{SECRET}"));
    for encoding in [SECRET.to_owned(), basic(SECRET), shifted] {
        let planted = canary.world.host.write("planted", &encoding);
        assert!(canary.scan(&planted).secret, "{encoding}");
    }
}

scenario!(
    a_key: create_box_with_key =>
    is_not_sent_when_a_request_names_two_hosts,
    is_not_sent_over_plain_http,
    does_not_follow_a_redirect_to_another_host,
    leaves_a_sandbox_without_it_uninspected,
    is_not_sent_for_a_sandbox_that_only_knows_its_placeholder,
    is_sent_for_a_copy_of_its_sandbox,
);

struct Key {
    world: World,
    /// The server at port 80 of `api.test`.
    plain_http: Origin,
    /// What `box` has in `$KEY`.
    placeholder: String,
}

impl Key {
    /// Runs curl in a sandbox, with the placeholder in a header.
    #[track_caller]
    fn curl(&self, sandbox: &str, arguments: &str) -> String {
        let script = format!("curl -sS -H 'X-Key: {}' {arguments}", self.placeholder);
        self.world.host.sh_in(sandbox, &script)
    }
}

fn create_box_with_key() -> Key {
    let plain_http = Origin::start(|_| Default::default());
    let hosts = format!(
        "'api.test:80' = '{}'",
        plain_http.url.replace("http:", "tcp:")
    );
    let world = Outside::start()
        .with_server("", &hosts)
        .with_inspected_box(&[]);
    let placeholder = world.host.sh("echo $KEY");
    Key {
        world,
        plain_http,
        placeholder,
    }
}

fn is_not_sent_when_a_request_names_two_hosts(key: &Key) {
    for arguments in [
        "-H 'Host: other.test' --http1.1 https://api.test/",
        "-H 'Host: other.test' --http2 https://api.test/",
        "-H 'Host: api.test' https://other.test/",
        "--connect-to ::other.test: https://api.test/",
        "--connect-to ::api.test: https://other.test/",
    ] {
        assert_has(&key.curl("box", arguments), "names another host");
    }
    assert!(key.world.outside.heads("").is_empty());
}

fn is_not_sent_over_plain_http(key: &Key) {
    key.curl("box", "http://api.test/");
    assert_has(&key.plain_http.last().headers, &key.placeholder);
}

fn does_not_follow_a_redirect_to_another_host(key: &Key) {
    key.curl("box", "-L https://api.test/away");

    assert_has(&key.world.outside.last("api.test"), SECRET);
    assert_has(&key.world.outside.last("other.test"), &key.placeholder);
}

fn leaves_a_sandbox_without_it_uninspected(key: &Key) {
    let host = &key.world.host;
    host.run(&["create", "stranger"]).ok();

    // The guest is shown the site's own certificate, whose CA it does not know.
    host.exec("stranger", &args("curl -sS https://api.test/"))
        .fails("certificate");
}

fn is_not_sent_for_a_sandbox_that_only_knows_its_placeholder(key: &Key) {
    key.world
        .host
        .run(&["policy", "stranger", "--inspect"])
        .ok();

    key.curl("stranger", "https://api.test/");

    assert_has(&key.world.outside.last("api.test"), &key.placeholder);
}

fn is_sent_for_a_copy_of_its_sandbox(key: &Key) {
    let copy = key.world.host.copy_of("box");

    key.curl(&copy, "https://api.test/");

    assert_has(&key.world.outside.last("api.test"), SECRET);
}

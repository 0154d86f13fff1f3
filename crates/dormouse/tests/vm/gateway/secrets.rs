//! A secret that is used in every way, and is nowhere afterwards.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::outside::{Outside, SECRET, inspected_box};
use super::tools::{on_host, python_client};
use crate::support::origin::Origin;
use crate::support::{assert_has, found_on_disk, in_containers};

fn files_below(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(inside) => inside
            .flat_map(|entry| files_below(&entry.unwrap().path()))
            .collect(),
        Err(_) => path
            .is_file()
            .then(|| path.to_owned())
            .into_iter()
            .collect(),
    }
}

#[test]
fn a_canary_that_is_used_in_every_way_is_left_nowhere() {
    let outside = Outside::start();
    let host = outside.host("", "");
    inspected_box(&host, &["--allow", "api.test,git.test"]);
    let placeholder = host.sh("echo $KEY");
    let basic = |password: &str| BASE64_STANDARD.encode(format!("me:{password}"));
    let in_query = SECRET.replace('/', "%2F").replace('+', "%2B");

    // What the guest is shown is kept in its RAM and on its disk, so that the scan would find a leak in either.
    let keep = "tee -a seen /dev/shm/seen";
    for (options, sent, shown) in [
        (
            "--http1.1 -H \"Authorization: Bearer $KEY\"",
            SECRET,
            &placeholder,
        ),
        ("--http2 -H \"X-Api-Key: $KEY\"", SECRET, &placeholder),
        ("-u me:$KEY", &basic(SECRET), &basic(&placeholder)),
        ("-G -d key=$KEY", &in_query, &placeholder),
    ] {
        for path in ["", "/split", "/gzip"] {
            assert_has(
                &host.sh(&format!(
                    "curl -isS --compressed {options} https://api.test/echo{path} | {keep}"
                )),
                shown,
            );
            assert_has(&outside.last("api.test"), sent);
        }
    }
    host.sh(&format!(
        "for pad in a aa aaa; do curl -sS -H \"X: $pad$KEY\" https://api.test/echo/base64; done | {keep}"
    ));
    for client in ["grpc_chat", "websocket"] {
        assert_has(
            &python_client(&host, &format!("{client} | {keep}")),
            &placeholder,
        );
    }

    on_host(
        r#"git init -q --bare -b main "$1/work.git""#,
        &[outside.folder()],
    );
    host.sh("set -e; git clone -q https://me:$KEY@git.test/work.git; cd work; git checkout -qb main
        head -c 3M /dev/urandom >large; git add .; git -c user.name=me -c user.email=me@example.com commit -qm pushed
        git push -q origin main; git clone -q https://me:$KEY@git.test/work.git ../again; cmp large ../again/large");
    assert_eq!(
        on_host(
            r#"git -C "$1/work.git" log --format=%s"#,
            &[outside.folder()]
        ),
        "pushed"
    );
    assert_has(&host.run(&["egress", "box"]).ok(), "with KEY");
    let folder = host.folder_of("box");
    host.run(&["sleep", "box"]).ok();

    // In base64 a text has three spellings, by where it starts in a group.
    let [a, b, c] = [0, 1, 2].map(|skip| BASE64_STANDARD.encode(&SECRET[skip..][..21]));
    let scan = |path: &Path| {
        let found = files_below(path)
            .into_iter()
            .map(|file| found_on_disk(&file, [&placeholder, SECRET, &in_query, &a, &b, &c]));
        found.fold((false, false), |(stand_in, real), found| {
            (stand_in || found[0], real || found[1..].contains(&true))
        })
    };
    for place in ["disk.ext4"]
        .into_iter()
        .chain((!in_containers()).then_some("ram"))
    {
        assert_eq!(scan(&folder.join(place)), (true, false), "{place}");
    }
    let stored = files_below(&host.home);
    for part in ["/audit/", "server.log", ".db"] {
        assert!(
            stored
                .iter()
                .any(|file| file.to_string_lossy().contains(part)),
            "{part} is not among {stored:#?}"
        );
    }
    for file in stored
        .iter()
        .filter(|file| file.extension().is_none_or(|kind| kind != "sqfs"))
    {
        assert!(!scan(file).1, "{}", file.display());
    }
    for planted in [
        SECRET.to_owned(),
        basic(SECRET),
        BASE64_STANDARD.encode(format!("x{SECRET}")),
    ] {
        assert!(
            scan(&host.write("planted", planted)).1,
            "the scan can find it"
        );
    }
}

#[test]
fn no_other_host_and_no_other_sandbox_gets_the_key_but_a_fork_does() {
    let (outside, plain) = (Outside::start(), Origin::start(|_| Default::default()));
    let host = outside.host(
        "",
        &format!("'api.test:80' = '{}'", plain.url.replace("http:", "tcp:")),
    );
    inspected_box(&host, &[]);
    let placeholder = host.sh("echo $KEY");
    let curl = |sandbox: &str, rest: &str| {
        host.sh_in(
            sandbox,
            &format!("curl -sS -H 'X-Key: {placeholder}' {rest}"),
        )
    };

    for disagreeing in [
        "-H 'Host: other.test' --http1.1 https://api.test/",
        "-H 'Host: other.test' --http2 https://api.test/",
        "-H 'Host: api.test' https://other.test/",
        "--connect-to ::other.test: https://api.test/",
        "--connect-to ::api.test: https://other.test/",
    ] {
        assert_has(&curl("box", disagreeing), "names another host");
    }
    assert!(outside.heads("").is_empty());
    curl("box", "http://api.test/");
    assert_has(&plain.last().headers, &placeholder);
    curl("box", "-L https://api.test/away");
    assert_has(&outside.last("api.test"), SECRET);
    assert_has(&outside.last("other.test"), &placeholder);

    host.run(&["create", "stranger"]).ok();
    // Nothing calls for inspection, so it is shown the origin's own certificate.
    host.run(&["exec", "stranger", "--", "curl", "-sS", "https://api.test/"])
        .fails("certificate");
    host.run(&["policy", "stranger", "--inspect"]).ok();
    curl("stranger", "https://api.test/");
    assert_has(&outside.last("api.test"), &placeholder);
    curl(&host.copy_of("box"), "https://api.test/");
    assert_has(&outside.last("api.test"), SECRET);
}

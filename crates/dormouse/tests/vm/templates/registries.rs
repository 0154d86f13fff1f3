//! Pulls from a real registry.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use super::{build, names, sh};
use crate::support::host::Ran;
use crate::support::images::{Layer, Shelf};
use crate::support::registry::{PASSWORD, PRIVATE, PUBLIC, Registry, USER};
use crate::support::{Host, assert_has};

/// For two platforms, of which ours is the second.
fn push(registry: &Registry, repository: &str, says: &str) -> (Shelf, Value) {
    let mut shelf = Shelf::default();
    let images = [("arm64", "the wrong one"), ("amd64", says)].map(|(architecture, says)| {
        shelf.image(
            architecture,
            &json!({}),
            &[
                Layer::of_busybox().tar(),
                Layer::new().file("says", says).tar(),
            ],
        )
    });
    let index = shelf.index(&images);
    registry.push(repository, "latest", &shelf, &index);
    (shelf, index)
}

#[test]
fn an_image_is_pulled_with_a_token_by_its_tag_or_its_digest() {
    let registry = Registry::start(Some("https://auth.test/token"));
    let (_, first) = push(&registry, PUBLIC, "first");
    push(&registry, PRIVATE, "private");
    let mapped = ["registry-1.docker.io", "registry.test"]
        .map(|name| format!("'{name}' = 'http://{}'\n", registry.address));
    let host = Host::start(&(registry.tokens.serving(&["auth.test"]) + &mapped.concat()));

    assert_has(
        &build(&host, &["app", "--from", "tiny"]).stderr,
        "downloading",
    );
    assert_eq!(sh(&host, "app", "cat /says"), "first");
    push(&registry, PUBLIC, "second");
    let again = build(&host, &["app", "--from", "docker.io/library/tiny:latest"]).stderr;
    assert_eq!(
        [
            again.matches("cached").count(),
            again.matches("downloading").count()
        ],
        [1, 1],
        "{again}"
    );
    assert_eq!(sh(&host, "app", "cat /says"), "second");
    build(
        &host,
        &[
            "app:old",
            "--from",
            &format!("tiny@{}", first["digest"].as_str().unwrap()),
        ],
    )
    .ok();
    assert_eq!(sh(&host, "app:old", "cat /says"), "first");

    let private = format!("registry.test/{PRIVATE}");
    let signed_in = |password: &str| {
        host.pipe(
            &[
                "template", "build", "own", "--from", &private, "--login", USER,
            ],
            password.as_bytes(),
        )
    };
    build(&host, &["own", "--from", "tiny:absent"]).fails("check the image's name and tag");
    build(&host, &["own", "--from", &private]).fails("give a user and password");
    signed_in("wrong").fails("check the user and password");
    signed_in(&format!("{PASSWORD}\r\n")).ok();
    assert_eq!(sh(&host, "own", "cat /says"), "private");
    for file in ["dormouse.db", "dormouse.db-wal", "server.log"] {
        assert!(
            !crate::support::holds(&std::fs::read(host.home.join(file)).unwrap(), PASSWORD),
            "{file}"
        );
    }

    // What one user has pulled is no way in for another, and nor are the host's own ports.
    let key = host.run(&["user", "add", "other"]).ok();
    let as_other = |image: &str| {
        Ran::of(
            host.remote(&key, &["template", "build", "theirs", "--from", image])
                .spawn()
                .unwrap(),
        )
    };
    as_other(&private).fails("give a user and password");
    as_other(&format!("{}/{PUBLIC}", registry.address)).fails("cannot reach 127.0.0.1");
}

/// Passes on so many bytes of each connection's answer, and then closes it.
fn flaky_relay(to: String, allowed: Arc<AtomicUsize>, cuts: Arc<AtomicUsize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (mut server, limit) = (
                TcpStream::connect(&to).unwrap(),
                allowed.load(Ordering::SeqCst) as u64,
            );
            let (mut from, mut onward, cuts) = (
                client.try_clone().unwrap(),
                server.try_clone().unwrap(),
                cuts.clone(),
            );
            std::thread::spawn(move || {
                std::io::copy(&mut from, &mut onward).and_then(|_| onward.shutdown(Shutdown::Write))
            });
            std::thread::spawn(move || {
                let passed =
                    std::io::copy(&mut (&mut server).take(limit), &mut client).unwrap_or_default();
                cuts.fetch_add(usize::from(passed == limit), Ordering::SeqCst);
                client
                    .flush()
                    .and_then(|()| client.shutdown(Shutdown::Both))
            });
        }
    });
    address
}

#[test]
fn a_broken_pull_resumes_and_a_wrong_digest_is_never_used() {
    let (registry, host) = (Registry::start(None), Host::start(""));
    let (shelf, _) = push(&registry, PUBLIC, "whole");
    let (allowed, cuts) = (Arc::new(AtomicUsize::new(400_000)), Arc::default());
    let image = format!(
        "{}/{PUBLIC}",
        flaky_relay(registry.address.clone(), allowed, Arc::clone(&cuts))
    );
    let (digest, layer) = shelf.0.iter().max_by_key(|(_, bytes)| bytes.len()).unwrap();

    let mut damaged = layer.clone();
    damaged[layer.len() / 2] ^= 1;
    for (stored, cause) in [
        (&damaged[..], "its digest should be"),
        (&layer[..layer.len() / 2], "its download stopped at"),
    ] {
        std::fs::write(registry.file_of(digest), stored).unwrap();
        build(&host, &["app", "--from", &image]).fails(cause);
        assert!(names(&host).is_empty());
    }
    std::fs::write(registry.file_of(digest), layer).unwrap();
    cuts.store(0, Ordering::SeqCst);
    build(&host, &["app", "--from", &image]).ok();
    assert_eq!(cuts.load(Ordering::SeqCst), layer.len() / 400_000);
    assert_eq!(sh(&host, "app", "cat /says"), "whole");
}

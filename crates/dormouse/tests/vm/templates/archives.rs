//! Layers and archives.

use std::io::Read;

use serde_json::json;
use tar::EntryType;

use super::{build, names, sh};
use crate::support::host::{Ran, give};
use crate::support::images::{Layer, Shelf, busybox, docker_archive, gzip};
use crate::support::{Host, assert_has, eventually};

/// Version 2 of the attribute, with three capabilities permitted and effective. One byte of it is a line break.
const CAPABILITIES: [u8; 20] = [
    1, 0, 0, 2, 0x0A, 0x04, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
];

#[test]
fn layers_give_the_tree_that_docker_would_with_every_owner_and_mode() {
    let first = Layer::of_busybox()
        .file("t/gone", "1")
        .file("t/opaque/old", "1")
        .file("t/folder/inside", "1")
        .file("t/linked", "old")
        .file("t/file", "1")
        .entry(EntryType::Directory, "run/postgresql", 0o2775, 999, "")
        .folder("real")
        .link(EntryType::Symlink, "via", "real")
        .entry(EntryType::Directory, "odd/closed", 0, 4321, "")
        .entry(EntryType::Regular, "odd/closed/none", 0, 70_000, "secret")
        .entry(EntryType::Regular, "odd/setuid", 0o4755, 1234, "")
        .entry(EntryType::Fifo, "odd/pipe", 0o600, 0, "")
        .attribute("security.capability", &CAPABILITIES)
        .entry(EntryType::Regular, "odd/cat", 0o755, 0, busybox());
    let second = Layer::new()
        .file("t/.wh.gone", "")
        .file("t/opaque/new", "2")
        .file("t/opaque/.wh..wh..opq", "")
        .file("t/folder", "now a file")
        .file("t/target", "new")
        .link(EntryType::Link, "t/linked", "t/target")
        .folder("t/file")
        .file("t/file/inside", "2")
        .file("via/through", "2");
    let (layers, config) = (
        [first.tar(), second.tar()],
        json!({"Env": ["GREETING=hello there"], "WorkingDir": "/t"}),
    );
    let (host, mut shelf) = (Host::start(""), Shelf::default());
    let top = shelf.image("amd64", &config, &layers);
    host.write("oci.tar", shelf.oci_archive(&top));
    host.write("saved.tar.gz", gzip(&docker_archive(&config, &layers)));

    for (name, file) in [("oci", "oci.tar"), ("saved", "saved.tar.gz")] {
        build(&host, &[name, "--from", file]).ok();
        host.run(&["create", name, "-t", name]).ok();
        let sh = |script| host.run(&["exec", name, "--", "sh", "-c", script]).ok();
        assert_eq!(
            sh("echo $(find . /real | sort)"),
            ". ./file ./file/inside ./folder ./linked ./opaque ./opaque/new ./target /real /real/through"
        );
        assert_eq!(
            sh("cat folder linked; stat -c ' %h' linked; echo $GREETING"),
            "now a filenew 2\nhello there"
        );
        // A container has 65,536 ids.
        let high = if crate::support::in_containers() {
            65_534
        } else {
            70_000
        };
        assert_eq!(
            sh("cd /odd; echo $(stat -c %A:%u:%g closed closed/none setuid pipe)"),
            format!(
                "d---------:4321:4321 ----------:{high}:{high} -rwsr-xr-x:1234:1234 prw-------:0:0"
            )
        );
        assert_eq!(
            sh("stat -c %a:%u /run/postgresql; stat -fc %T /run"),
            "2775:999\ntmpfs"
        );
        assert_has(
            &host
                .run(&[
                    "exec",
                    "-u",
                    "1234",
                    name,
                    "--",
                    "/odd/cat",
                    "/proc/self/status",
                ])
                .ok(),
            "CapEff:\t000000000000040a",
        );
    }
}

#[test]
fn an_image_with_no_shell_and_no_users_boots() {
    let host = Host::start("");
    host.write(
        "root.tar.zst",
        zstd::encode_all(
            &Layer::new()
                .entry(EntryType::Regular, "./echo", 0o755, 0, busybox())
                .tar()[..],
            1,
        )
        .unwrap(),
    );
    build(&host, &["bare", "--from", "root.tar.zst"]).ok();
    host.run(&["create", "box", "-t", "bare"]).ok();
    assert_eq!(
        host.run(&["exec", "box", "--", "/echo", "alone"]).ok(),
        "alone"
    );
    assert_eq!(host.run(&["exec", "box", "--", "sh"]).code, 127);
    host.write("note", "kept");
    host.run(&["cp", "note", "box:/tmp/note"]).ok();
    host.run(&["sleep", "box"]).ok();
    host.run(&["cp", "box:/tmp/note", "back"]).ok();
    assert_eq!(std::fs::read(host.folder.join("back")).unwrap(), b"kept");
}

#[test]
fn a_bad_archive_is_refused_and_the_earlier_version_stays() {
    let host = Host::start("[templates]\nmax_size = '64MiB'");
    host.write(
        "good.tar",
        Layer::of_busybox().file("version", "first").tar(),
    );
    build(
        &host,
        &[
            "app",
            "--from",
            "good.tar",
            "--alias",
            "rki5dems9wqfm4r03t7g",
        ],
    )
    .ok();

    let as_image = |layer: Vec<u8>, architecture: &str, change: fn(&mut Vec<u8>)| {
        let mut shelf = Shelf::default();
        let top = shelf.image(architecture, &json!({}), &[layer]);
        shelf
            .0
            .values_mut()
            .filter(|blob| blob.starts_with(&[0x1F, 0x8B]))
            .for_each(change);
        shelf.oci_archive(&top)
    };
    let (plain, huge) = (
        || Layer::new().file("a", "b".repeat(2000)).tar(),
        Layer::new().file("zeros", vec![0; 65 << 20]).tar(),
    );
    for (bytes, cause) in [
        (Layer::new().file("a/../../outside", "x").tar(), "outside"),
        (
            as_image(Layer::new().file("../outside", "x").tar(), "amd64", |_| ()),
            "outside",
        ),
        (
            Layer::new()
                .link(EntryType::Link, "shadow", "../../etc/shadow")
                .tar(),
            "shadow",
        ),
        (gzip(&huge), "past the limit of 64 MiB"),
        (as_image(huge, "amd64", |_| ()), "past the limit of 64 MiB"),
        (
            as_image(plain(), "amd64", |blob| blob[4] ^= 1),
            "its digest should be",
        ),
        (as_image(plain(), "arm64", |_| ()), "arm64"),
        (plain()[..1500].to_vec(), "cut"),
        (b"<html>Not found</html>".repeat(100), "tar"),
        (Layer::new().tar(), "empty"),
    ] {
        host.write("bad.tar", bytes);
        build(&host, &["app", "--from", "bad.tar"]).fails(cause);
    }
    build(&host, &["app", "--from", "absent.tar"]).fails("absent.tar");
    build(&host, &["new", "--from", "bad.tar"]).fails("empty");
    assert_eq!(names(&host), ["app"]);
    assert_eq!(sh(&host, "rki5dems9wqfm4r03t7g", "cat /version"), "first");

    // A link that leads out of the root leads to the image's own.
    let outside = host.folder.join("elsewhere");
    host.write(
        "link.tar",
        Layer::new()
            .link(EntryType::Symlink, "out", outside.to_str().unwrap())
            .file("out/file", "x")
            .tar(),
    );
    build(&host, &["link", "--from", "link.tar"]).ok();
    assert!(!outside.join("file").exists());
}

#[test]
fn a_users_own_tag_hides_no_other_and_their_quota_bounds_their_builds() {
    let host = Host::start("");
    super::build_tiny(&host);
    let key = host.run(&["user", "add", "other"]).ok();
    let as_other = |words: &[&str]| Ran::of(host.remote(&key, words).spawn().unwrap());
    host.write("own.tar", Layer::of_busybox().file("own", "").tar());
    as_other(&["template", "build", "tiny:dev", "--from", "own.tar"]).ok();
    assert_eq!(
        ["tiny", "tiny:dev"]
            .map(|name| as_other(&["run", "-t", name, "--", "test", "-e", "/own"]).code),
        [1, 0]
    );
    host.run(&["create", "-t", "tiny:dev"]).fails("no template");
    as_other(&["template", "rm", "acme/tiny"]).fails("cannot have a `/`");
    as_other(&["template", "rm", "tiny"]).ok();
    as_other(&["template", "rm", "tiny"]).fails("the operator's");

    host.run(&["user", "quota", "other", "--disk", "64M"]).ok();
    host.write(
        "large.tar.gz",
        gzip(&Layer::new().file("zeros", vec![0; 65 << 20]).tar()),
    );
    as_other(&["template", "build", "large", "--from", "large.tar.gz"]).fails("quota");

    // The cache of layers has only the room that the user's own things leave.
    let mut noise = vec![0; 5 << 20];
    std::fs::File::open("/dev/urandom")
        .unwrap()
        .read_exact(&mut noise)
        .unwrap();
    host.write("dense.tar", Layer::new().file("noise", noise).tar());
    as_other(&["template", "build", "dense", "--from", "dense.tar"]).ok();
    let layers = host.cache.join("layers");
    let cache = layers.join(host.json(&["user", "ls"])[1]["id"].as_str().unwrap());
    std::fs::create_dir_all(&cache).unwrap();
    give(&layers);
    give(&cache);
    let large = host.write(cache.join("large"), vec![1u8; 5 << 20]);
    let small = host.write(cache.join("small"), vec![1u8; 1 << 20]);
    host.run(&["user", "quota", "other", "--disk", "9M"]).ok();
    eventually("the layer that does not fit to go", || {
        (!large.exists()).then_some(())
    });
    assert!(small.exists());
    assert_eq!(
        host.json(&["user", "ls"])[1]["quota"]["used"]["disk_mib"],
        5
    );
}

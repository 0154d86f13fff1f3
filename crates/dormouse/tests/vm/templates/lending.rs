//! Archives that a server on the same machine reads where they are.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Child, Command};

use serde_json::{Value, json};

use super::{build, sh};
use crate::support::host::Ran;
use crate::support::images::Layer;
use crate::support::{Host, assert_has, eventually, skip};

fn image(version: &str) -> Vec<u8> {
    Layer::of_busybox().file("version", version).tar()
}

/// Returns once the server has the build's files and its recipe.
fn begin(host: &Host, mut client: Command, name: &str, options: &[&str]) -> Child {
    let building = client
        .args(["template", "build", name])
        .args(options)
        .spawn()
        .unwrap();
    let route = format!("/templates/{name}/builds?statuses=building");
    eventually("the build to start", || {
        host.api("GET", &route, Value::Null).1.get(0).cloned()
    });
    building
}

#[test]
fn an_archive_may_be_removed_during_its_build_but_not_written_to() {
    let (host, silent) = (Host::start(""), TcpListener::bind("127.0.0.1:0").unwrap());
    host.write("written.tar", image("first"));
    build(&host, &["written", "--from", "written.tar"]).ok();
    let local = || host.command(&[]);

    // These two take both turns, so the others wait.
    let stuck = ["one", "two"].map(|name| {
        let building = begin(
            &host,
            local(),
            name,
            &["--from", &format!("{}/app", silent.local_addr().unwrap())],
        );
        (name, building, silent.accept().unwrap())
    });
    let remote = host.remote(&host.key(), &[]);
    let [written, removed, uploaded] = [
        ("written", local()),
        ("removed", local()),
        ("uploaded", remote),
    ]
    .map(|(name, client)| {
        let path = host.write(format!("{name}.tar"), image("second"));
        let building = begin(&host, client, name, &["--from", path.to_str().unwrap()]);
        eventually("the link to go", || {
            (path.metadata().unwrap().nlink() == 1).then_some(())
        });
        building
    });
    host.write("steady.tar", image("steady"));
    host.write("weights.gguf", "GGUF first");
    let weighted = begin(
        &host,
        local(),
        "weighted",
        &["--from", "steady.tar", "--weights", "weights.gguf"],
    );

    // Each is still whole, and as long as before.
    host.write("weights.gguf", "GGUF later");
    ["written.tar", "uploaded.tar"]
        .iter()
        .for_each(|name| drop(host.write(name, image("latest"))));
    fs::remove_file(host.folder.join("removed.tar")).unwrap();
    for (name, building, _connection) in stuck {
        host.run(&["template", "cancel", name]).ok();
        Ran::of(building).fails("cancelled");
    }

    Ran::of(written).fails("written to during the build");
    Ran::of(weighted).fails("written to during the build");
    Ran::of(removed).ok();
    Ran::of(uploaded).ok();
    let versions = ["written", "removed", "uploaded"].map(|name| sh(&host, name, "cat /version"));
    assert_eq!(versions, ["first", "second", "second"]);
}

#[test]
fn an_archive_that_the_server_may_not_read_is_uploaded() {
    let mut host = Host::start("");
    if host.user.is_none_or(|server| server == 0) {
        return skip("it takes root, and a server that is not root");
    }
    let archive = host.folder.join("roots.tar");
    fs::write(&archive, image("root's")).unwrap();
    fs::set_permissions(&archive, PermissionsExt::from_mode(0o600)).unwrap();
    let server = host.user.take();
    build(&host, &["roots", "--from", "roots.tar"]).ok();
    host.user = server;
    assert_eq!(sh(&host, "roots", "cat /version"), "root's");
    let about = archive.metadata().unwrap();
    assert_eq!(
        (about.nlink(), about.uid(), about.mode() & 0o777),
        (1, 0, 0o600)
    );
}

#[test]
fn a_link_serves_only_its_own_build_and_one_that_is_left_goes() {
    let mut host = Host::start("");
    let archive = host.write("private.tar", image("private"));
    let [own, other, climbing] = [(); 3].map(|()| {
        host.api("POST", "/v3/templates", json!({"name": "app"})).1["buildID"]
            .as_str()
            .unwrap()
            .to_owned()
    });
    let outcome = |id: &str, files: &str| {
        let build = format!("/templates/app/builds/{id}");
        assert_eq!(
            host.api(
                "POST",
                &format!("/v2{build}"),
                json!({"dormouse": {"files": files}})
            )
            .0,
            202
        );
        eventually("the build to end", || {
            Some(host.api("GET", &format!("{build}/status"), Value::Null).1)
                .filter(|one| one["status"] != "building")
        })
    };
    let [lent, folder] = [&own, &climbing].map(|id| id.replace('-', ""));
    let link = host.home.join(format!("scratch/lent-{lent}"));
    fs::hard_link(&archive, &link).unwrap();
    host.make_folder(format!("home/scratch/lent-{folder}"));
    for (id, files) in [
        (&other, &lent),
        (&climbing, &format!("{folder}/../../../private.tar")),
    ] {
        assert_has(
            &outcome(id, files)["reason"].to_string(),
            "have not been uploaded",
        );
    }
    assert_eq!(outcome(&own, &lent)["status"], "ready");

    // Other tests are using the usual cache.
    host.run(&["down"]).ok();
    host.cache = host.make_folder("cache");
    host.up();
    fs::hard_link(&archive, &link).unwrap();
    host.run(&["clean"]).ok();
    assert!(link.exists());
    host.run(&["clean", "--unused-for", "0s"]).ok();
    assert!(!link.exists());
    assert_eq!(fs::read(archive).unwrap(), image("private"));
}

//! Copying in and out.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::support::host::{Ran, send};
use crate::support::{Host, RUNTIME, peak_mib};

#[test]
fn a_folder_with_awkward_names_goes_in_and_comes_out_the_same() {
    let host = Host::with_sandbox(&[]);
    let long = [b'n'; 255];
    let names = [
        &b"with space"[..],
        b"new\nline",
        b"not-utf8-\xff\xfe",
        "é ☃".as_bytes(),
        b"-rf",
        b"a:b&c=%41+",
        &long,
    ];
    let tree = host.make_folder("tree");
    host.make_folder("tree/empty");
    for name in names {
        host.write(tree.join(OsStr::from_bytes(name)), name);
    }
    host.write_program("tree/run", "#!/bin/sh\necho ran");
    std::os::unix::fs::symlink("/etc/nowhere", tree.join("link")).unwrap();

    host.run(&["cp", "tree", "box:made/on/the/way"]).ok();
    assert_eq!(
        host.sh("cd made/on/the/way; ./run; stat -c %U . run; readlink link"),
        "ran\nuser\nuser\n/etc/nowhere"
    );
    host.run(&["cp", "box:~/made/on/the/way", "back"]).ok();
    let back = host.folder.join("back");
    assert_eq!(fs::read_dir(&back).unwrap().count(), names.len() + 3);
    assert_eq!(
        fs::metadata(back.join("run")).unwrap().permissions().mode() & 0o777,
        0o755
    );
    for name in names {
        assert_eq!(fs::read(back.join(OsStr::from_bytes(name))).unwrap(), name);
        // The same name as a path of its own, and as a command's argument.
        let path = [b"made/on/the/way/", name].concat();
        let copy = host
            .command(&["cp"])
            .arg(OsStr::from_bytes(&[b"box:", &path[..]].concat()))
            .arg("one")
            .spawn();
        Ran::of(copy.unwrap()).ok();
        assert_eq!(fs::read(host.folder.join("one")).unwrap(), name);
        assert_eq!(
            host.command(&["exec", "box", "--", "cat"])
                .arg(OsStr::from_bytes(&path))
                .output()
                .unwrap()
                .stdout,
            name
        );
    }

    host.run(&["cp", "box:/proc/version", "."]).ok();
    assert!(
        fs::read_to_string(host.folder.join("version"))
            .unwrap()
            .starts_with("Linux")
    );
    host.run(&["cp", "box:missing", "."])
        .fails("/home/user/missing");
    host.run(&["cp", "missing", "box:"]).fails("missing");
    host.run(&["cp", "one", "two"]).fails("SANDBOX:PATH");
}

#[test]
fn a_large_file_streams_both_ways() {
    let host = Host::with_sandbox(&[]);
    let mut content = vec![0; 48 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut content);
    host.write("large", &content);
    let before = peak_mib(host.server_pid());
    host.run(&["cp", "large", "box:"]).ok();
    host.run(&["cp", "box:large", "again"]).ok();
    assert!(fs::read(host.folder.join("again")).unwrap() == content);
    assert!(
        peak_mib(host.server_pid()) < before + 16,
        "the server grew from {before} MiB"
    );
}

#[test]
fn an_upload_that_fails_leaves_the_old_file() {
    let host = Host::with_sandbox(&["--disk", "64M"]);
    let (_, sandbox) = host.api("GET", "/sandboxes/box", json!(null));
    let files = |method| {
        let request = host
            .request(method, "/files?path=notes/kept")
            .header("e2b-sandbox-id", sandbox["sandboxID"].as_str().unwrap());
        request.header(
            "x-access-token",
            sandbox["envdAccessToken"].as_str().unwrap(),
        )
    };
    assert_eq!(send(files("GET")).0, 404);
    assert_eq!(
        send(files("POST").body("old")),
        (
            200,
            r#"[{"name":"kept","type":"file","path":"/home/user/notes/kept"}]"#.into()
        )
    );

    let cut = stream::repeat_with(|| Ok(vec![b'x'; 65_536]))
        .take(200)
        .chain(stream::iter([Err(std::io::Error::other("cut"))]));
    assert!(
        RUNTIME
            .block_on(async {
                files("POST")
                    .body(reqwest::Body::wrap_stream(cut))
                    .send()
                    .await
            })
            .is_err()
    );
    host.sh("until [ \"$(ls -A notes)\" = kept ]; do sleep 0.1; done");
    assert_eq!(send(files("GET")), (200, "old".into()));

    host.write("large", vec![1; 70 << 20]);
    host.run(&["cp", "large", "box:notes/kept"])
        .fails("No space left on device");
    assert_eq!(host.sh("cat notes/*; ls -A notes"), "oldkept");
}

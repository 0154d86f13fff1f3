//! Copying in and out.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};

use futures_util::{StreamExt, stream};
use reqwest::{Body, RequestBuilder};

use crate::support::host::{Ran, send};
use crate::support::{Host, RUNTIME, noise, peak_mib, scenario};

/// Each of these files has its own name as its content.
const AWKWARD_NAMES: [&[u8]; 7] = [
    b"with space",
    b"new\nline",
    b"not-utf8-\xff\xfe",
    "é ☃".as_bytes(),
    b"-rf",
    b"a:b&c=%41+",
    &[b'n'; 255],
];

scenario!(the_cp_command: make_an_awkward_folder =>
    copies_a_folder_in,
    copies_that_folder_out_unchanged,
    takes_an_awkward_name_as_its_source,
    leaves_awkward_names_for_commands_to_take,
    copies_a_file_of_unknown_size,
    names_a_missing_file_in_the_sandbox,
    names_a_missing_file_on_the_host,
    needs_a_sandbox_on_one_side,
);

fn make_an_awkward_folder() -> Host {
    let host = Host::with_sandbox(&[]);
    let tree = host.make_folder("tree");
    for name in AWKWARD_NAMES {
        host.write(tree.join(OsStr::from_bytes(name)), name);
    }
    host.make_folder("tree/empty");
    host.write_program("tree/run", "#!/bin/sh\necho ran");
    symlink("/etc/nowhere", tree.join("link")).unwrap();
    host
}

fn copies_a_folder_in(host: &Host) {
    host.cli("cp tree box:made/on/the/way").ok();
    assert_eq!(
        host.sh("cd made/on/the/way; ./run; stat -c %U . run; readlink link"),
        "ran\nuser\nuser\n/etc/nowhere"
    );
}

fn copies_that_folder_out_unchanged(host: &Host) {
    host.cli("cp box:~/made/on/the/way back").ok();
    let back = host.folder.join("back");
    let entries = fs::read_dir(&back).unwrap().count();
    assert_eq!(entries, AWKWARD_NAMES.len() + 3);
    let mode = fs::metadata(back.join("run")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o755);
    for name in AWKWARD_NAMES {
        assert_eq!(fs::read(back.join(OsStr::from_bytes(name))).unwrap(), name);
    }
}

fn takes_an_awkward_name_as_its_source(host: &Host) {
    for name in AWKWARD_NAMES {
        let source = ["box:made/on/the/way/".as_bytes(), name].concat();
        let mut copy = host.command(&["cp"]);
        Ran::of_command(copy.arg(OsStr::from_bytes(&source)).arg("one")).ok();
        assert_eq!(fs::read(host.folder.join("one")).unwrap(), name);
    }
}

fn leaves_awkward_names_for_commands_to_take(host: &Host) {
    for name in AWKWARD_NAMES {
        let path = ["made/on/the/way/".as_bytes(), name].concat();
        let mut cat = host.command(&["exec", "box", "--", "cat"]);
        let output = cat.arg(OsStr::from_bytes(&path)).output().unwrap();
        assert_eq!(output.stdout, name);
    }
}

fn copies_a_file_of_unknown_size(host: &Host) {
    host.cli("cp box:/proc/version .").ok();
    let version = fs::read_to_string(host.folder.join("version")).unwrap();
    assert!(version.starts_with("Linux"), "{version}");
}

fn names_a_missing_file_in_the_sandbox(host: &Host) {
    host.cli("cp box:missing .").fails("/home/user/missing");
}

fn names_a_missing_file_on_the_host(host: &Host) {
    host.cli("cp missing box:").fails("missing");
}

fn needs_a_sandbox_on_one_side(host: &Host) {
    host.cli("cp one two").fails("SANDBOX:PATH");
}

#[test]
fn a_large_file_streams_both_ways() {
    let host = Host::with_sandbox(&[]);
    let content = noise(48 << 20);
    host.write("large", &content);
    let before = peak_mib(host.server_pid());

    host.cli("cp large box:").ok();
    host.cli("cp box:large again").ok();

    assert!(fs::read(host.folder.join("again")).unwrap() == content);
    let after = peak_mib(host.server_pid());
    assert!(after < before + 16, "it grew from {before} to {after} MiB");
}

scenario!(an_upload: sandbox_with_little_room =>
    creates_a_file_that_was_missing,
    leaves_the_old_file_if_it_is_cut_off,
    leaves_the_old_file_if_it_does_not_fit,
);

fn sandbox_with_little_room() -> Host {
    Host::with_sandbox(&["--disk", "64M"])
}

fn file_request(host: &Host, method: &str) -> RequestBuilder {
    host.sandbox_request("box", method, "/files?path=notes/kept")
}

fn creates_a_file_that_was_missing(host: &Host) {
    assert_eq!(send(file_request(host, "GET")).0, 404);
    let (status, written) = send(file_request(host, "POST").body("old"));
    assert_eq!(status, 200);
    assert_eq!(
        written,
        r#"[{"name":"kept","type":"file","path":"/home/user/notes/kept"}]"#
    );
}

fn leaves_the_old_file_if_it_is_cut_off(host: &Host) {
    let pieces = stream::repeat_with(|| Ok(vec![b'x'; 65_536])).take(200);
    let cut = stream::iter([Err(std::io::Error::other("cut"))]);
    let upload = file_request(host, "POST").body(Body::wrap_stream(pieces.chain(cut)));
    assert!(RUNTIME.block_on(async { upload.send().await }).is_err());

    host.sh(r#"until [ "$(ls -A notes)" = kept ]; do sleep 0.1; done"#);
    assert_eq!(send(file_request(host, "GET")), (200, "old".into()));
}

fn leaves_the_old_file_if_it_does_not_fit(host: &Host) {
    host.write("large", vec![1; 70 << 20]);
    host.cli("cp large box:notes/kept")
        .fails("No space left on device");
    assert_eq!(host.sh("cat notes/*; ls -A notes"), "oldkept");
}

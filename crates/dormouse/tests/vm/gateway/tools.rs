//! Brings real clients from this machine into a guest, whose template has few.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::Host;

/// Runs a script on this machine, with these arguments.
#[track_caller]
pub fn on_host(script: &str, arguments: &[&Path]) -> String {
    let ran = Command::new("bash")
        .args(["-euo", "pipefail", "-c", script, "bash"])
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        ran.status.success(),
        "{script}: {}; `make test-full` installs what tests need",
        String::from_utf8_lossy(&ran.stderr)
    );
    String::from_utf8(ran.stdout).unwrap().trim_end().to_owned()
}

/// Copies files and folders into `box`, each to its own path below /opt/host.
pub fn carry(host: &Host, paths: &[&Path]) {
    let archive = host.folder.join("carried.tar");
    on_host(
        r#"tar -chf "$1" --ignore-failed-read --mode=a+rX "${@:2}"; chmod a+r "$1""#,
        &[&[&*archive], paths].concat(),
    );
    host.run(&["cp", "carried.tar", "box:/tmp/"]).ok();
    host.sh("sudo mkdir -p /opt/host && sudo tar -xf /tmp/carried.tar -C /opt/host");
}

/// The same for a program and its libraries, the C library too. It is then on the guest's path.
pub fn carry_program(host: &Host, program: &Path, extras: &[&Path]) {
    let libraries: Vec<_> = on_host(r#"ldd "$1" | grep -o '/[^ ]*'"#, &[program])
        .lines()
        .map(PathBuf::from)
        .collect();
    carry(
        host,
        &[
            &libraries.iter().map(PathBuf::as_path).collect::<Vec<_>>()[..],
            &[program],
            extras,
        ]
        .concat(),
    );
    let folders: Vec<_> = libraries
        .iter()
        .map(|library| format!("/opt/host{}", library.parent().unwrap().display()))
        .collect();
    let start = format!(
        "/opt/host/lib64/ld-linux-x86-64.so.2 --library-path {} /opt/host{}",
        folders.join(":"),
        program.display()
    );
    let name = program.file_name().unwrap().display();
    host.sh(&format!(
        r#"cd /usr/local/bin; printf '#!/bin/sh\nexec {start} "$@"\n' >{name}; chmod +x {name}"#
    ));
}

/// Runs one part of fixtures/clients.py in `box`, with grpcio and websockets.
pub fn python_client(host: &Host, arguments: &str) -> String {
    let packages = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("guest-python");
    assert!(
        packages.join("grpc").exists(),
        "`make test` puts Python packages for guests in {}",
        packages.display()
    );
    if !host.folder.join("clients.py").exists() {
        carry(host, &[&packages]);
        host.write("clients.py", include_str!("../fixtures/clients.py"));
        host.run(&["cp", "clients.py", "box:/tmp/"]).ok();
    }
    host.sh(&format!(
        "PYTHONPATH='/opt/host{}' python3 /tmp/clients.py {arguments}",
        packages.display()
    ))
}

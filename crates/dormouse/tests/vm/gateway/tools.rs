//! Copies real clients from this machine into the sandbox `box`, whose template has few.

use std::path::Path;
use std::process::Command;

use crate::support::Host;
use crate::support::daemon::tool;

/// Runs a bash script with these arguments on this machine, and returns its output.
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

/// Where [`copy_in`] puts a file in the guest.
pub fn in_guest(path: &Path) -> String {
    format!("/opt/host{}", path.display())
}

/// Copies files and folders into `box`, each to its own path below /opt/host.
pub fn copy_in(host: &Host, paths: &[&Path]) {
    let archive = host.folder.join("carried.tar");
    let pack = r#"tar -chf "$1" --ignore-failed-read --mode=a+rX "${@:2}"; chmod a+r "$1""#;
    on_host(pack, &[&[archive.as_path()], paths].concat());

    host.run(&["cp", "carried.tar", "box:/tmp/"]).ok();
    host.sh("sudo mkdir -p /opt/host && sudo tar -xf /tmp/carried.tar -C /opt/host");
}

/// Copies in a program, all its libraries and `extras`, and puts the program on the guest's path.
pub fn install_program(host: &Host, program: &Path, extras: &[&Path]) {
    let listed = on_host(r#"ldd "$1" | grep -o '/[^ ]*'"#, &[program]);
    let libraries: Vec<&Path> = listed.lines().map(Path::new).collect();
    copy_in(host, &[libraries.as_slice(), &[program], extras].concat());

    // The program needs this machine's C library, and so this machine's loader.
    let library_folders: Vec<String> = libraries
        .iter()
        .map(|library| in_guest(library.parent().unwrap()))
        .collect();
    let start = format!(
        "/opt/host/lib64/ld-linux-x86-64.so.2 --library-path {} {}",
        library_folders.join(":"),
        in_guest(program)
    );
    let name = program.file_name().unwrap().display();
    host.sh(&format!(
        r#"cd /usr/local/bin; printf '#!/bin/sh\nexec {start} "$@"\n' >{name}; chmod +x {name}"#
    ));
}

/// Runs one part of fixtures/clients.py in `box`, with grpcio and websockets.
pub fn python_client(host: &Host, arguments: &str) -> String {
    let packages = tool("guest-python");
    assert!(
        packages.join("grpc").exists(),
        "`make test` puts Python packages for guests in {}",
        packages.display()
    );
    let is_installed = host.folder.join("clients.py").exists();
    if !is_installed {
        copy_in(host, &[&packages]);
        host.write("clients.py", include_str!("../fixtures/clients.py"));
        host.run(&["cp", "clients.py", "box:/tmp/"]).ok();
    }

    let python_path = in_guest(&packages);
    host.sh(&format!(
        "PYTHONPATH='{python_path}' python3 /tmp/clients.py {arguments}"
    ))
}

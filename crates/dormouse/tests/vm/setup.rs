//! `scripts/setup.sh` on a machine that has Docker. Stand-ins take the place of the programs that
//! would change it.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use crate::support::assert_has;

/// Every package is installed but those in `$MISSING`, and only qemu-utils is a backport.
const DPKG_QUERY: &str = r#"for package; do :; done
case " $MISSING " in *" $package "*) exit 1 ;; esac
case "$*" in
*Version*qemu-utils) echo '1:10.0.2+ds-2+deb13u1~bpo12+1' ;;
*Version*) echo 1.0 ;;
*) echo installed ;;
esac"#;

/// Only QEMU from the backports conflicts with nothing. For all else it removes Docker, unless it
/// is told not to.
const APT_GET: &str = r#"case " $* " in
*" update "*) ;;
*" --simulate "*) echo 'Remv docker-ce [5:27]' ;;
*" --no-remove "*"-backports qemu-system-"*) touch "$0.has-qemu" ;;
*" --no-remove "*" qemu-system-"*) test -e "$0.has-qemu" ;;
*" --no-remove "*) exit 100 ;;
*) echo 'Removing docker-ce' >&2 ;;
esac"#;

/// Runs the script on a machine that lacks the packages in `missing`.
fn run_script(missing: &str) -> Output {
    let programs = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for (name, script) in [
        ("apt-get", APT_GET),
        ("apt-cache", "true"),
        ("dpkg-query", DPKG_QUERY),
        ("sudo", r#"exec "$@""#),
        ("rustc", "echo rustc 99.0.0"),
        ("cargo", "true"),
    ] {
        let path = programs.path().join(name);
        std::fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }

    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/setup.sh");
    let search_path = format!("{}:/usr/bin:/bin", programs.path().display());
    Command::new(script)
        .arg("test")
        .env("PATH", search_path)
        .env("MISSING", missing)
        .output()
        .unwrap()
}

#[test]
fn dockers_runc_is_used_in_the_place_of_debians() {
    let ran = run_script("runc");
    assert!(ran.status.success(), "{ran:?}");
    assert!(ran.stderr.is_empty(), "{ran:?}");
}

#[test]
fn the_script_names_the_package_that_apt_would_remove() {
    let ran = run_script("pebble");
    assert!(!ran.status.success(), "{ran:?}");
    assert_has(
        &String::from_utf8_lossy(&ran.stderr),
        "apt could go on only by removing: docker-ce",
    );
}

#[test]
fn qemu_comes_from_the_backports_where_its_utilities_did() {
    let ran = run_script("qemu-system-x86 qemu-system-arm");
    assert!(ran.status.success(), "{ran:?}");
}

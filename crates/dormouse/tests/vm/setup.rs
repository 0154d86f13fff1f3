//! `scripts/setup.sh` on a machine that has Docker. Stand-ins take the place of the programs that would change it.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use crate::support::assert_has;

/// Every package is installed but those in `$MISSING`.
const DPKG_QUERY: &str = r#"for package; do :; done
case " $MISSING " in *" $package "*) exit 1 ;; esac
echo installed"#;

/// It can install something only by removing Docker, and does so unless it is told not to.
const APT_GET: &str = r#"case " $* " in
*" update "*) ;;
*" --simulate "*) echo 'Remv docker-ce [5:27]' ;;
*" --no-remove "*) exit 100 ;;
*) echo 'Removing docker-ce' >&2 ;;
esac"#;

fn set_up(missing: &str) -> Output {
    let programs = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for (name, script) in [
        ("apt-get", APT_GET),
        ("dpkg-query", DPKG_QUERY),
        ("sudo", r#"exec "$@""#),
        ("rustc", "echo rustc 99.0.0"),
        ("cargo", "true"),
    ] {
        let path = programs.path().join(name);
        std::fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/setup.sh"))
        .arg("test")
        .env("PATH", format!("{}:/usr/bin:/bin", programs.path().display()))
        .env("MISSING", missing)
        .output()
        .unwrap()
}

#[test]
fn dockers_runc_is_used_in_the_place_of_debians() {
    let ran = set_up("runc");
    assert!(ran.status.success() && ran.stderr.is_empty(), "{ran:?}");
}

#[test]
fn set_up_stops_and_names_the_package_that_apt_would_remove() {
    let ran = set_up("pebble");
    assert!(!ran.status.success(), "{ran:?}");
    assert_has(
        &String::from_utf8_lossy(&ran.stderr),
        "nothing was installed, because apt would have removed: docker-ce",
    );
}

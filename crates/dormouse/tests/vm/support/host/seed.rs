//! A home with a booted snapshot of `base`, from which VM tests copy theirs.
//!
//! The first sandbox in a new home costs a cold boot, which is the slowest step of most tests. A
//! snapshot works only with the certificate authority that it was booted with, so the database
//! and the master key are copied along with it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::Host;
use super::settings::{SHARED_FOLDER, chown_to_product_user};

/// Each home needs its own copy of these, since its server writes to them.
const COPIED: [&str; 2] = ["dormouse.db", "master.key"];
/// The files in these never change, so homes share them by hard link.
const LINKED: [&str; 2] = ["disks", "shapes"];

static SEED: LazyLock<PathBuf> = LazyLock::new(make_seed);

fn make_seed() -> PathBuf {
    let seed = SHARED_FOLDER.join("seed");
    let _ = fs::remove_dir_all(&seed); // An earlier run's may be of another build.
    fs::create_dir(&seed).unwrap();

    let host = Host::start_empty("");
    // A snapshot is of one size of machine, and these are the two that tests use most.
    host.run(&["create", "usual"]).ok();
    host.run(&["create", "small", "--ram", "256M"]).ok();
    host.delete_sandboxes();
    host.run(&["down"]).ok();
    copy_home(&host.home, &seed);
    seed
}

fn copy_home(from: &Path, to: &Path) {
    for name in COPIED {
        fs::copy(from.join(name), to.join(name)).unwrap();
        chown_to_product_user(&to.join(name));
    }
    let mut link = Command::new("cp");
    link.args(["--archive", "--link"]);
    link.args(LINKED.map(|name| from.join(name))).arg(to);
    assert!(link.status().unwrap().success());
}

/// Fills the empty home of a stopped host.
pub fn fill(host: &Host) {
    copy_home(&SEED, &host.home);
}

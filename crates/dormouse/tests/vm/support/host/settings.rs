//! How the suite is being run: the `DORMOUSE_TEST_` variables, and which user runs the product.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const ROOT: u32 = 0;
/// The user who runs the product when root runs the tests.
const NOBODY: u32 = 65534;

/// The folder that holds every test's own folder, and the cache that they share.
pub(super) static SHARED_FOLDER: LazyLock<PathBuf> = LazyLock::new(prepare_shared_folder);

fn prepare_shared_folder() -> PathBuf {
    if let Some(folder) = std::env::var_os("DORMOUSE_TEST_FOLDER") {
        let owner = product_user().unwrap_or(rustix::process::geteuid().as_raw());
        let mut chown = Command::new("chown");
        chown.arg("-R").arg(owner.to_string()).arg(&folder);
        assert!(chown.status().unwrap().success());
        return folder.into();
    }
    let Some(user) = product_user() else {
        return PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    };

    // Root's checkout may be closed to other users.
    let folder = PathBuf::from(format!("/tmp/dormouse-tests-{user}"));
    if fs::create_dir(&folder).is_ok() {
        chown_to_product_user(&folder);
    }
    let owner = fs::symlink_metadata(&folder).unwrap().uid();
    assert_eq!(owner, user, "{} is someone else's", folder.display());
    folder
}

pub(super) fn setting(variable: &str, default: &str) -> String {
    std::env::var(variable).unwrap_or(default.into())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The user to switch to for running the product, or `None` if the tests cannot switch users.
pub(super) fn product_user() -> Option<u32> {
    if !is_root() {
        return None;
    }
    // The `container` driver and Firecracker's jailer need root.
    let needs_root = in_containers() || std::env::var_os("DORMOUSE_TEST_AS_ROOT").is_some();
    Some(if needs_root { ROOT } else { NOBODY })
}

/// Makes the user who runs the product the owner of `path`.
pub fn chown_to_product_user(path: &Path) {
    lchown(path, product_user(), product_user()).unwrap();
}

pub fn driver() -> String {
    setting("DORMOUSE_TEST_DRIVER", "qemu")
}

pub(super) fn acceleration() -> String {
    setting("DORMOUSE_TEST_ACCELERATION", "auto")
}

pub fn in_containers() -> bool {
    driver() == "container"
}

pub fn under_the_jailer() -> bool {
    driver() == "firecracker" && product_user() == Some(ROOT)
}

/// Whether guests must run on KVM. Otherwise they do only if the product's user may, and it works.
pub fn on_kvm() -> bool {
    acceleration() == "kvm"
}

pub fn on_lean_kernel() -> bool {
    setting("DORMOUSE_TEST_KERNEL", "debian") == "lean"
}

/// Whether the host is itself emulated, so that everything takes many times as long.
pub fn is_slow() -> bool {
    std::env::var_os("DORMOUSE_TEST_SLOW_HOST").is_some()
}

/// The options that give a sandbox as many CPUs as most users' sandboxes have.
///
/// The emulated machine on which KVM is tested has one CPU, so by default its guests would too.
pub fn usual_cpus() -> &'static [&'static str] {
    if on_kvm() { &["--cpus", "2"] } else { &[] }
}

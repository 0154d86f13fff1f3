//! Builds the guest's init as a static program, for `lib.rs` to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    for input in [
        "../guest",
        "../link",
        "../archive",
        "../../Cargo.toml",
        "../../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed=DORMOUSE_GUEST_INIT");
    let init = env::var_os("DORMOUSE_GUEST_INIT").map_or_else(build, PathBuf::from);
    println!("cargo::rustc-env=GUEST_INIT={}", init.display());
}

fn build() -> PathBuf {
    let target = env::var("TARGET").expect("cargo sets TARGET");
    // Sharing the outer build's folder would deadlock on its lock.
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("guest");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args([
            "build",
            "--locked",
            "--package",
            "dormouse-guest-init",
            "--example",
            "init",
            "--profile",
            "guest",
        ])
        // Naming the target keeps the flags below away from build scripts and macros, which
        // cannot be static.
        .args(["--target", &target, "--target-dir"])
        .arg(&folder)
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static",
        )
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be run");
    assert!(
        status.success(),
        "cannot build the guest's init; linking it needs libc.a (Debian: libc6-dev)"
    );
    folder.join(target).join("guest/examples/init")
}

//! The `code-interpreter-v1` template: Jupyter kernels, behind the server that E2B's code interpreter SDK talks to.

use std::path::Path;

use dormouse_arch::Arch;
use dormouse_image::tool;
use dormouse_sandbox::{Image, Ready, Start};
use fs_err as fs;

use crate::debian::{BASE, Recipe};
use crate::packages::{npm_install, own_settings};

pub const NAME: &str = "code-interpreter-v1";
const PORT: u16 = 49999;
const REQUIREMENTS: &str = include_str!("../../../recipes/code-interpreter/requirements.txt");
/// Deno has a Jupyter kernel for JavaScript and TypeScript built in.
const DENO: &str = "@deno/linux-@NPM_ARCH@-glibc@2.9.6";
/// The version is Debian's, and the platforms are those that its C library serves.
const WHEELS: &str = "--only-binary :all: --implementation cp --python-version 3.11 --platform manylinux2014_@ARCH@ \
    --platform manylinux_2_24_@ARCH@ --platform manylinux_2_27_@ARCH@ --platform manylinux_2_28_@ARCH@";

pub const RECIPE: Recipe = Recipe {
    name: NAME,
    setup: include_str!("../../../recipes/code-interpreter/setup.sh"),
    files: &[
        (
            "opt/interpreter/server.py",
            include_str!("../../../recipes/code-interpreter/server.py"),
        ),
        (
            "opt/interpreter/contexts.py",
            include_str!("../../../recipes/code-interpreter/contexts.py"),
        ),
        (
            "opt/interpreter/languages.py",
            include_str!("../../../recipes/code-interpreter/languages.py"),
        ),
        (
            "usr/local/lib/python3.11/dist-packages/dormouse_formats.py",
            include_str!("../../../recipes/code-interpreter/dormouse_formats.py"),
        ),
    ],
    fetch,
    about: &[REQUIREMENTS, DENO, WHEELS],
    image,
    ..BASE
};

fn image() -> Image {
    let start = Start {
        argv: vec!["python3".into(), "/opt/interpreter/server.py".into()],
        ready: Ready::Port(PORT),
    };
    Image {
        start: Some(start),
        ..Image::default()
    }
}

/// Wheels are only unpacked, so none of their code runs on the host.
fn fetch(scratch: &Path, root: &Path) -> anyhow::Result<()> {
    fs::write(scratch.join("requirements.txt"), REQUIREMENTS)?;
    let (packages, programs) = (
        root.join("usr/local/lib/python3.11/dist-packages"),
        root.join("usr/local/bin"),
    );
    let mut pip = tool::command("pip3", scratch)?;
    pip.envs(
        [".config/pip/pip.conf", ".pip/pip.conf"]
            .into_iter()
            .find_map(own_settings)
            .map(|path| ("PIP_CONFIG_FILE", path)),
    );
    pip.args([
        "install",
        "--quiet",
        "--no-cache-dir",
        "--no-compile",
        "--disable-pip-version-check",
    ]);
    tool::run(
        pip.args(Arch::guest().fill(WHEELS).split_whitespace())
            .args(["--requirement", "requirements.txt", "--target"])
            .arg(&packages),
    )?;
    // They name the host's Python.
    fs::remove_dir_all(packages.join("bin"))?;

    npm_install(scratch, &scratch.join("deno"), &[DENO])?;
    fs::create_dir_all(&programs)?;
    Ok(fs::rename(
        scratch.join(Arch::guest().fill("deno/node_modules/@deno/linux-@NPM_ARCH@-glibc/deno")),
        programs.join("deno"),
    )?)
}

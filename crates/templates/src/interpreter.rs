//! The `code-interpreter-v1` template: Jupyter kernels, behind the server that E2B's code
//! interpreter SDK talks to.

use std::path::Path;

use dormouse_arch::Arch;
use dormouse_image::tool;
use dormouse_sandbox::{Image, Ready, Start};
use fs_err as fs;

use crate::debian::{BASE, Recipe};
use crate::packages::{npm_install, operator_settings};

pub const NAME: &str = "code-interpreter-v1";
const PORT: u16 = 49999;
const REQUIREMENTS: &str = include_str!("../../../recipes/code-interpreter/requirements.txt");
/// Deno has a Jupyter kernel for JavaScript and TypeScript built in.
const DENO: &str = "@deno/linux-@NPM_ARCH@-glibc@2.9.6";
/// Has pip choose wheels for Debian's Python, and for the platforms that its C library serves.
const WHEEL_OPTIONS: &str = "--only-binary :all: --implementation cp --python-version 3.11 \
    --platform manylinux2014_@ARCH@ --platform manylinux_2_24_@ARCH@ \
    --platform manylinux_2_27_@ARCH@ --platform manylinux_2_28_@ARCH@";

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
    fetch_inputs: &[REQUIREMENTS, DENO, WHEEL_OPTIONS],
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

fn fetch(scratch: &Path, root: &Path) -> anyhow::Result<()> {
    install_wheels(
        scratch,
        &root.join("usr/local/lib/python3.11/dist-packages"),
    )?;
    install_deno(scratch, &root.join("usr/local/bin"))
}

/// Wheels are only unpacked, so none of their code runs on the host.
fn install_wheels(scratch: &Path, target: &Path) -> anyhow::Result<()> {
    fs::write(scratch.join("requirements.txt"), REQUIREMENTS)?;

    let mut pip = tool::command("pip3", scratch)?;
    let settings = [".config/pip/pip.conf", ".pip/pip.conf"]
        .into_iter()
        .find_map(operator_settings);
    if let Some(settings) = settings {
        pip.env("PIP_CONFIG_FILE", settings);
    }
    pip.args(["install", "--quiet", "--no-cache-dir", "--no-compile"]);
    pip.arg("--disable-pip-version-check");
    pip.args(Arch::guest().fill(WHEEL_OPTIONS).split_whitespace());
    pip.args(["--requirement", "requirements.txt"]);
    pip.arg("--target").arg(target);
    tool::run(&mut pip)?;

    // The packages' scripts name the host's Python.
    fs::remove_dir_all(target.join("bin"))?;
    Ok(())
}

fn install_deno(scratch: &Path, bin: &Path) -> anyhow::Result<()> {
    npm_install(scratch, &scratch.join("deno"), &[DENO])?;
    let program = Arch::guest().fill("deno/node_modules/@deno/linux-@NPM_ARCH@-glibc/deno");
    fs::create_dir_all(bin)?;
    fs::rename(scratch.join(program), bin.join("deno"))?;
    Ok(())
}

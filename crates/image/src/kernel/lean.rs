//! Compiles a kernel that has only what guests need, from Debian's source package and
//! `recipes/kernel`.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use dormouse_arch::Arch;
use fs_err as fs;

use super::{KernelFile, download_package, pack};
use crate::{Progress, SUITE, tool};

/// The file beside the kernel that says what it was built from.
pub const RECIPE_FILE: &str = "recipe";
/// The name of the source package, and of the folder that it unpacks to.
const SOURCE: &str = "linux-source-6.12";
const COMMON_CONFIG: &str = include_str!("../../../../recipes/kernel/common.config");
/// About how many files are compiled, for the progress.
const EXPECTED_FILES: f32 = 1400.0;

/// What differs between architectures.
struct Target {
    /// The architecture's own part of the configuration.
    config: &'static str,
    /// Linux's name for the architecture.
    arch: &'static str,
    make_goal: &'static str,
    /// The file in the source tree that the goal makes.
    image: &'static str,
}

impl Target {
    fn for_guests() -> Self {
        match Arch::guest() {
            Arch::X86_64 => Self {
                config: include_str!("../../../../recipes/kernel/x86_64.config"),
                arch: "x86_64",
                make_goal: "vmlinux",
                image: "vmlinux",
            },
            Arch::Arm64 => Self {
                config: include_str!("../../../../recipes/kernel/aarch64.config"),
                arch: "arm64",
                make_goal: "Image",
                image: "arch/arm64/boot/Image",
            },
        }
    }
}

/// The `CONFIG_` lines that the kernel is to have.
fn wanted_options() -> Vec<&'static str> {
    COMMON_CONFIG
        .lines()
        .chain(Target::for_guests().config.lines())
        .filter(|line| line.starts_with("CONFIG_"))
        .collect()
}

/// The text by which the cache, and a home, know this kernel.
pub fn recipe() -> String {
    format!("{SUITE} {SOURCE} {:?}", wanted_options())
}

/// Compiles the kernel, and packs it into the file `out`.
pub fn build(scratch: &Path, out: &Path, progress: Progress) -> anyhow::Result<()> {
    check_tools(scratch)?;
    ensure!(
        !scratch.to_string_lossy().contains([' ', ':']),
        "Linux cannot be compiled in a path with a space or a colon; \
         set DORMOUSE_CACHE to another folder"
    );

    progress(0.0, "downloading Debian's source of Linux");
    download_package(scratch, SOURCE)?;

    progress(0.03, "unpacking it");
    let tarball = format!("package/usr/src/{SOURCE}.tar.xz");
    let mut tar = tool::command("tar", scratch)?;
    tool::run(tar.args(["--no-same-owner", "-xf"]).arg(tarball))?;

    progress(0.08, "configuring it");
    configure(scratch)?;
    compile(scratch, progress)?;

    let image = scratch.join(SOURCE).join(Target::for_guests().image);
    let image = fs::read(image).context("no kernel has come of it")?;
    let recipe_file = KernelFile {
        name: RECIPE_FILE.to_owned(),
        content: recipe().into_bytes(),
    };
    pack(out, image, vec![recipe_file])
}

fn check_tools(scratch: &Path) -> anyhow::Result<()> {
    let mut missing = Vec::new();
    for program in ["bc", "bison", "flex", "gcc", "make"] {
        if tool::find(program).is_err() {
            missing.push(program);
        }
    }
    if tool::find("xz").is_err() {
        missing.push("xz-utils");
    }
    if Arch::guest() == Arch::X86_64 && !has_libelf(scratch) {
        missing.push("libelf-dev");
    }
    ensure!(
        missing.is_empty(),
        "compiling it needs more packages; run `sudo apt-get install {}`",
        missing.join(" ")
    );
    Ok(())
}

fn has_libelf(scratch: &Path) -> bool {
    let Ok(mut gcc) = tool::command("gcc", scratch) else {
        return false;
    };
    tool::run(gcc.args(["-E", "-include", "gelf.h", "-"])).is_ok()
}

/// A `make` in the source tree.
fn make_command(scratch: &Path) -> anyhow::Result<Command> {
    let mut make = tool::command("make", scratch)?;
    make.current_dir(scratch.join(SOURCE))
        .env("KBUILD_BUILD_USER", "dormouse")
        .env("KBUILD_BUILD_HOST", "dormouse")
        .arg(format!("ARCH={}", Target::for_guests().arch));
    if Arch::guest() != Arch::HOST {
        make.arg(format!("CROSS_COMPILE={}-linux-gnu-", Arch::guest().name()));
    }
    Ok(make)
}

/// Turns on the wanted options and no others. Linux silently drops one that it does not know or
/// whose dependencies are off, so the result is checked.
fn configure(scratch: &Path) -> anyhow::Result<()> {
    let tree = scratch.join(SOURCE);
    let wanted = wanted_options();
    fs::write(tree.join("wanted.config"), wanted.join("\n") + "\n")?;
    let mut make = make_command(scratch)?;
    tool::run(make.args(["KCONFIG_ALLCONFIG=wanted.config", "allnoconfig"]))?;

    let config = fs::read_to_string(tree.join(".config"))?;
    let dropped: Vec<&str> = wanted
        .into_iter()
        .filter(|option| !config.lines().any(|line| line == *option))
        .collect();
    ensure!(
        dropped.is_empty(),
        "this version of Linux does not take {}",
        dropped.join(", ")
    );
    Ok(())
}

fn compile(scratch: &Path, progress: Progress) -> anyhow::Result<()> {
    let jobs = std::thread::available_parallelism().map_or(1, usize::from);
    let mut make = make_command(scratch)?;
    make.arg(format!("-j{jobs}"))
        .arg(Target::for_guests().make_goal);

    let mut compiled_files: f32 = 0.0;
    tool::run_watching_all(&mut make, |line| {
        if line.starts_with("CC ") {
            compiled_files += 1.0;
        }
        let done = (compiled_files / EXPECTED_FILES).min(1.0);
        progress(0.1 + 0.88 * done, "compiling it");
    })
}

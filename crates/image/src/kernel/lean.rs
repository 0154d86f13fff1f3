//! Compiles a kernel that has only what guests need, from Debian's source package and `recipes/kernel`.

use std::path::Path;

use anyhow::{Context, ensure};
use dormouse_arch::Arch;
use fs_err as fs;

use crate::{Progress, SUITE, tool};

const SOURCE: &str = "linux-source-6.12";
/// A file beside the kernel, which says what it was built from.
pub const RECIPE: &str = "recipe";
const COMMON: &str = include_str!("../../../../recipes/kernel/common.config");
/// About so many files are compiled.
const FILES: f32 = 1400.0;

/// Its part of the configuration, Linux's name for it, the target for `make`, and the file that that makes.
fn architecture() -> [&'static str; 4] {
    match Arch::guest() {
        Arch::X86_64 => [
            include_str!("../../../../recipes/kernel/x86_64.config"),
            "x86_64",
            "vmlinux",
            "vmlinux",
        ],
        Arch::Arm64 => [
            include_str!("../../../../recipes/kernel/aarch64.config"),
            "arm64",
            "Image",
            "arch/arm64/boot/Image",
        ],
    }
}

fn wanted() -> Vec<&'static str> {
    COMMON
        .lines()
        .chain(architecture()[0].lines())
        .filter(|line| line.starts_with("CONFIG_"))
        .collect()
}

pub fn recipe() -> String {
    format!("{SUITE} {SOURCE} {:?}", wanted())
}

fn check_tools(scratch: &Path) -> anyhow::Result<()> {
    let mut missing: Vec<_> = ["bc", "bison", "flex", "gcc", "make"]
        .into_iter()
        .filter(|program| tool::find(program).is_err())
        .collect();
    missing.extend(tool::find("xz").is_err().then_some("xz-utils"));
    let elf = || tool::run(tool::command("gcc", scratch)?.args(["-E", "-include", "gelf.h", "-"]));
    missing.extend((Arch::guest() == Arch::X86_64 && elf().is_err()).then_some("libelf-dev"));
    ensure!(
        missing.is_empty(),
        "compiling it needs more packages; run `sudo apt-get install {}`",
        missing.join(" ")
    );
    Ok(())
}

pub fn build(scratch: &Path, out: &Path, progress: Progress) -> anyhow::Result<()> {
    check_tools(scratch)?;
    ensure!(
        !scratch.to_string_lossy().contains([' ', ':']),
        "Linux cannot be compiled in a path with a space or a colon; set DORMOUSE_CACHE to another folder"
    );
    progress(0.0, "downloading Debian's source of Linux");
    super::download(scratch, SOURCE)?;
    progress(0.03, "unpacking it");
    tool::run(tool::command("tar", scratch)?.args([
        "--no-same-owner",
        "-xf",
        &format!("package/usr/src/{SOURCE}.tar.xz"),
    ]))?;

    let ([_, arch, target, image], tree) = (architecture(), scratch.join(SOURCE));
    let make = || {
        let mut make = tool::command("make", scratch)?;
        make.current_dir(&tree).arg(format!("ARCH={arch}"));
        make.envs([
            ("KBUILD_BUILD_USER", "dormouse"),
            ("KBUILD_BUILD_HOST", "dormouse"),
        ]);
        make.args(
            (Arch::guest() != Arch::HOST)
                .then(|| format!("CROSS_COMPILE={}-linux-gnu-", Arch::guest().name())),
        );
        anyhow::Ok(make)
    };
    progress(0.08, "configuring it");
    fs::write(tree.join("wanted.config"), wanted().join("\n") + "\n")?;
    tool::run(make()?.args(["KCONFIG_ALLCONFIG=wanted.config", "allnoconfig"]))?;
    let taken = fs::read_to_string(tree.join(".config"))?;
    let lost: Vec<_> = wanted()
        .into_iter()
        .filter(|line| !taken.lines().any(|other| other == *line))
        .collect();
    ensure!(
        lost.is_empty(),
        "this version of Linux does not take {}",
        lost.join(", ")
    );

    let (jobs, mut compiled) = (
        std::thread::available_parallelism().map_or(1, usize::from),
        0f32,
    );
    let mut make = make()?;
    make.arg(format!("-j{jobs}")).arg(target);
    tool::run_watching_all(&mut make, |line| {
        compiled += f32::from(line.starts_with("CC "));
        progress(0.1 + 0.88 * (compiled / FILES).min(1.0), "compiling it");
    })?;
    super::pack(
        out,
        fs::read(tree.join(image)).context("no kernel has come of it")?,
        vec![(RECIPE.into(), recipe().into())],
    )
}

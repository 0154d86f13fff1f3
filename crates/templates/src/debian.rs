//! Builds the built-in templates from Debian's packages, without root.
//!
//! mmdebstrap writes the new root as a tar, which is streamed into the template's disk.

use std::path::Path;
use std::process::Command;

use dormouse_arch::Arch;
use dormouse_image::{BuiltFile, Cache, Progress, SUITE, squash, tool};
use dormouse_sandbox::Image;

use crate::bootstrap;

pub const BASE_PACKAGES: &str = include_str!("../../../recipes/base/packages");
const BASE_SETUP: &str = include_str!("../../../recipes/base/setup.sh");
const SUDOERS: &str = include_str!("../../../recipes/base/sudoers");

/// What one built-in template has, beyond what all of them have.
pub struct Recipe {
    pub name: &'static str,
    /// All the packages to install, in lists that are separated by white space.
    pub packages: &'static [&'static str],
    /// The packages whose files are wanted without their dependencies or their scripts.
    pub unpacked: &'static str,
    /// A script that runs last, as root in the new root.
    pub setup: &'static str,
    /// The path and the content of each file to add.
    pub files: &'static [(&'static str, &'static str)],
    /// Downloads further files into a folder that stands for the new root.
    pub fetch: fn(scratch: &Path, root: &Path) -> anyhow::Result<()>,
    /// Everything that `fetch` depends on, for the cache's key.
    pub fetch_inputs: &'static [&'static str],
    /// Says how the template's sandboxes start.
    pub image: fn() -> Image,
}

pub const BASE: Recipe = Recipe {
    name: crate::BASE,
    packages: &[BASE_PACKAGES],
    unpacked: "",
    setup: "",
    files: &[],
    fetch: |_, _| Ok(()),
    fetch_inputs: &[],
    image: Image::default,
};

pub const BROWSER: Recipe = Recipe {
    name: crate::BROWSER,
    packages: &[include_str!("../../../recipes/browser/packages")],
    // Without a font cache, every start would scan the fonts.
    setup: "fc-cache --really-force --system-only\n",
    ..BASE
};

// In these hooks, `$HOME` is the scratch folder and `$1` is the new root.
const UNPACK_PACKAGES_HOOK: &str = concat!(
    r#"--customize-hook=cd "$HOME" && for package in $(cat unpacked); do"#,
    "\n        ",
    r#"APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get -q download "$package" && "#,
    r#"dpkg-deb -x "$package"_*.deb files || exit; done"#,
);
/// Merging `/usr` early saves the `usrmerge` package's slow conversion, which also fails in a path
/// that has a space.
const MERGE_USR_HOOK: &str = concat!(
    r#"--extract-hook=cd "$1" && for d in bin sbin lib lib64; do"#,
    "\n        ",
    "[ -L $d ] || { mkdir -p $d usr/$d && cp -al $d/. usr/$d/ && rm -r $d && ln -s usr/$d $d; } ",
    "|| exit; done",
);
const COPY_FILES_HOOK: &str = concat!(
    r#"--customize-hook=umask 022 && tar -C "$HOME/files" --mode=go=u,go-w -c . | "#,
    r#"tar -C "$1" -x --no-same-owner --no-overwrite-dir"#,
);
const RUN_SETUP_HOOK: &str = r#"--customize-hook=chroot "$1" /bin/sh <"$HOME/setup.sh""#;

/// mmdebstrap's options. They are part of the cache's key, down to their white space.
const OPTIONS: [&str; 11] = [
    "--variant=apt",
    "--format=tar",
    UNPACK_PACKAGES_HOOK,
    MERGE_USR_HOOK,
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/LC_*",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    COPY_FILES_HOOK,
    RUN_SETUP_HOOK,
];

/// A phase of mmdebstrap's work.
struct Phase {
    /// The start of the line with which mmdebstrap announces the phase.
    announcement: &'static str,
    /// The share of the whole time that has passed by then.
    done: f32,
    description: &'static str,
}

const DONE_AFTER_PACKAGES: f32 = 0.92;
/// Each package that is unpacked or set up closes this much of the gap to `DONE_AFTER_PACKAGES`.
const SHARE_PER_PACKAGE: f32 = 1.0 / 250.0;
const PHASES: [Phase; 6] = [
    Phase {
        announcement: "I: running apt-get update",
        done: 0.02,
        description: "reading Debian's package lists",
    },
    Phase {
        announcement: "I: downloading packages",
        done: 0.09,
        description: "downloading packages",
    },
    Phase {
        announcement: "I: extracting archives",
        done: 0.15,
        description: "extracting packages",
    },
    Phase {
        announcement: "I: installing essential",
        done: 0.33,
        description: "installing essential packages",
    },
    Phase {
        announcement: "I: installing remaining",
        done: 0.62,
        description: "installing the other packages",
    },
    Phase {
        announcement: "I: creating tarball",
        done: DONE_AFTER_PACKAGES,
        description: "writing the disk",
    },
];

/// Estimates progress from mmdebstrap's output.
struct ProgressEstimator<'a> {
    report: Progress<'a>,
    done: f32,
    description: &'static str,
}

impl Recipe {
    /// Builds the template's disk, or takes it from the cache unless `fresh` is set.
    pub fn build(
        &self,
        cache: &Cache,
        fresh: bool,
        progress: Progress,
    ) -> anyhow::Result<BuiltFile> {
        progress(0.0, "preparing");
        let mut is_cached = true;
        let built = cache.get(self.name, &self.cache_key(), fresh, |scratch, disk| {
            is_cached = false;
            self.make_disk(scratch, disk, progress)
        })?;
        if is_cached {
            tracing::info!("disk taken from the cache");
        }
        Ok(built)
    }

    fn cache_key(&self) -> String {
        let architecture = architecture_option();
        let packages = self.packages.concat();
        let unpacked = self.unpacked;
        let setup = self.setup_script();
        let files = self.all_files();
        let fetched = self.fetch_inputs;
        format!(
            "{SUITE} {architecture} {OPTIONS:?} {packages} {unpacked} {setup} {files:?} {fetched:?}"
        )
    }

    fn setup_script(&self) -> String {
        format!("{BASE_SETUP}{}", self.setup)
    }

    fn all_files(&self) -> Vec<(&'static str, &'static str)> {
        let mut files = vec![("etc/sudoers.d/user", SUDOERS)];
        files.extend_from_slice(self.files);
        files
    }

    fn make_disk(&self, scratch: &Path, disk: &Path, progress: Progress) -> anyhow::Result<()> {
        self.write_hook_inputs(scratch)?;
        let mut command = self.mmdebstrap(scratch)?;
        let mut estimator = ProgressEstimator {
            report: progress,
            done: 0.0,
            description: "",
        };
        squash(disk, |pipe| {
            command.stdout(pipe);
            tool::run_watching(&mut command, |line| estimator.observe(line))
        })
    }

    /// Puts what mmdebstrap's hooks read into the scratch folder.
    fn write_hook_inputs(&self, scratch: &Path) -> anyhow::Result<()> {
        fs_err::write(scratch.join("setup.sh"), self.setup_script())?;
        fs_err::write(scratch.join("unpacked"), self.unpacked)?;

        let root = scratch.join("files");
        for (path, content) in self.all_files() {
            let path = root.join(path);
            if let Some(folder) = path.parent() {
                fs_err::create_dir_all(folder)?;
            }
            fs_err::write(path, content)?;
        }
        (self.fetch)(scratch, &root)
    }

    fn mmdebstrap(&self, scratch: &Path) -> anyhow::Result<Command> {
        let lists = self.packages.concat();
        let packages: Vec<&str> = lists.split_whitespace().collect();

        let mut command = bootstrap::mmdebstrap(scratch)?;
        command
            .args(OPTIONS)
            .arg(architecture_option())
            .arg(format!("--include={}", packages.join(",")))
            .args(["--verbose", SUITE, "-"]);
        Ok(command)
    }
}

fn architecture_option() -> String {
    format!("--architectures={}", Arch::guest().debian())
}

impl ProgressEstimator<'_> {
    fn observe(&mut self, line: &str) {
        if let Some(phase) = PHASES
            .iter()
            .find(|phase| line.starts_with(phase.announcement))
        {
            self.done = self.done.max(phase.done);
            self.description = phase.description;
        } else if line.starts_with("Unpacking ") || line.starts_with("Setting up ") {
            self.done += SHARE_PER_PACKAGE * (DONE_AFTER_PACKAGES - self.done).max(0.0);
        } else {
            return;
        }
        (self.report)(self.done, self.description);
    }
}

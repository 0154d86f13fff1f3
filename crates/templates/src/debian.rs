//! Builds the built-in templates from Debian's packages, without root. The root is streamed into its disk.

use std::path::Path;

use dormouse_arch::Arch;
use dormouse_image::{Built, Cache, Progress, SUITE, squash, tool};
use dormouse_sandbox::Image;

use crate::bootstrap;

pub const PACKAGES: &str = include_str!("../../../recipes/base/packages");
const SETUP: &str = include_str!("../../../recipes/base/setup.sh");
const SUDOERS: &str = include_str!("../../../recipes/base/sudoers");

/// What a template has beyond what all of them do.
pub struct Recipe {
    pub name: &'static str,
    /// All of them, in lists.
    pub packages: &'static [&'static str],
    /// Those whose files are wanted without what they depend on, or their scripts.
    pub unpacked: &'static str,
    /// Runs as root in the new root, last.
    pub setup: &'static str,
    /// By path.
    pub files: &'static [(&'static str, &'static str)],
    /// Given a scratch folder and a folder that stands for the root, puts more in that. `about` names all that it does.
    pub fetch: fn(&Path, &Path) -> anyhow::Result<()>,
    pub about: &'static [&'static str],
    pub image: fn() -> Image,
}

pub const BASE: Recipe = Recipe {
    name: crate::BASE,
    packages: &[PACKAGES],
    unpacked: "",
    setup: "",
    files: &[],
    fetch: |_, _| Ok(()),
    about: &[],
    image: Image::default,
};

pub const BROWSER: Recipe = Recipe {
    name: crate::BROWSER,
    packages: &[include_str!("../../../recipes/browser/packages")],
    // Else every start would scan the fonts.
    setup: "fc-cache --really-force --system-only\n",
    ..BASE
};

const OPTIONS: [&str; 11] = [
    "--variant=apt",
    "--format=tar",
    r#"--customize-hook=cd "$HOME" && for package in $(cat unpacked); do
        APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" apt-get -q download "$package" && dpkg-deb -x "$package"_*.deb files || exit; done"#,
    // Merging /usr here saves the `usrmerge` package's slow conversion, which also fails in a path with a space.
    r#"--extract-hook=cd "$1" && for d in bin sbin lib lib64; do
        [ -L $d ] || { mkdir -p $d usr/$d && cp -al $d/. usr/$d/ && rm -r $d && ln -s usr/$d $d; } || exit; done"#,
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/info/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/LC_*",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    r#"--customize-hook=umask 022 && tar -C "$HOME/files" --mode=go=u,go-w -c . | tar -C "$1" -x --no-same-owner --no-overwrite-dir"#,
    r#"--customize-hook=chroot "$1" /bin/sh <"$HOME/setup.sh""#,
];

/// mmdebstrap's announcements, and the share of the time that has passed at each.
const STAGES: [(&str, f32, &str); 6] = [
    (
        "I: running apt-get update",
        0.02,
        "reading Debian's package lists",
    ),
    ("I: downloading packages", 0.09, "downloading packages"),
    ("I: extracting archives", 0.15, "extracting packages"),
    (
        "I: installing essential",
        0.33,
        "installing essential packages",
    ),
    (
        "I: installing remaining",
        0.62,
        "installing the other packages",
    ),
    ("I: creating tarball", 0.92, "writing the disk"),
];
/// Packages are unpacked and set up between the fourth stage and the last. Each takes this much of what is left.
const STEP: f32 = 1.0 / 250.0;

impl Recipe {
    pub fn build(&self, cache: &Cache, fresh: bool, progress: Progress) -> anyhow::Result<Built> {
        progress(0.0, "preparing");
        let (packages, setup) = (self.packages.concat(), format!("{SETUP}{}", self.setup));
        let arch = format!("--architectures={}", Arch::guest().debian());
        let files = [&[("etc/sudoers.d/user", SUDOERS)], self.files].concat();
        cache.get(
            self.name,
            &format!(
                "{SUITE} {arch} {OPTIONS:?} {packages} {} {setup} {files:?} {:?}",
                self.unpacked, self.about
            ),
            fresh,
            |scratch, disk| {
                fs_err::write(scratch.join("setup.sh"), &setup)?;
                fs_err::write(scratch.join("unpacked"), self.unpacked)?;
                for (path, text) in files
                    .iter()
                    .map(|(path, text)| (scratch.join("files").join(path), text))
                {
                    path.parent().map(fs_err::create_dir_all).transpose()?;
                    fs_err::write(path, text)?;
                }
                (self.fetch)(scratch, &scratch.join("files"))?;
                let mut command = bootstrap::mmdebstrap(scratch)?;
                let packages = packages.split_whitespace().collect::<Vec<_>>().join(",");
                command
                    .args(OPTIONS)
                    .arg(&arch)
                    .arg(format!("--include={packages}"))
                    .args(["--verbose", SUITE, "-"]);
                let (mut done, mut doing) = (0f32, "");
                squash(disk, |pipe| {
                    tool::run_watching(command.stdout(pipe), |line| {
                        if let Some(&(_, share, name)) =
                            STAGES.iter().find(|(start, ..)| line.starts_with(start))
                        {
                            (done, doing) = (done.max(share), name);
                        } else if line.starts_with("Unpacking ") || line.starts_with("Setting up ")
                        {
                            done += STEP * (0.92 - done).max(0.0);
                        } else {
                            return;
                        }
                        progress(done, doing);
                    })
                })
            },
        )
    }
}

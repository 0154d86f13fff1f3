//! Installs the harnesses that we know from their makers' packages, with the operator's own `npm`.
//!
//! We ship none of them. Versions are pinned, and no package's install script is run on the host.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use dormouse_arch::Arch;
use dormouse_image::{Cache, Disks, Progress, squash, tool};
pub use dormouse_store::specs::{HarnessSpec, ModelApi};
use fs_err as fs;

use crate::folder;
use crate::packages::{CondaProgram, npm_install};

/// Where a sandbox sees its harness's disk.
pub const HARNESS_MOUNT: &str = "/opt/harness";

/// Under emulation on a busy host, the harnesses that we install take minutes to start.
const TIMEOUT_SECONDS: u64 = 300;
const NODE_FROM_CONDA: &str = "nodejs=22.22";
const NODE_FROM_NPM: &str = "node-linux-@NPM_ARCH@@22.24.0";
/// What conda-forge's `node` links against, beside the C library.
const NODE_LIBRARIES: [&str; 8] = [
    "libnode",
    "libz.",
    "libuv",
    "libcrypto",
    "libssl",
    "libicu",
    "libstdc++",
    "libgcc_s",
];

/// How to install one harness.
///
/// The `Debug` form is the cache's key, so renaming a field installs every harness again.
#[derive(Debug)]
pub struct Recipe {
    name: &'static str,
    /// The npm packages. The first is the harness, and the rest pin what it would leave open.
    packages: &'static [&'static str],
    needs_node: bool,
    /// The folders under `node_modules` that are large and of no use in a sandbox.
    unused: &'static [&'static str],
    /// The script that starts the harness.
    launcher: &'static str,
    /// Further files of ours that the launcher needs, each as its name and content.
    files: &'static [(&'static str, &'static str)],
    /// The host of the default model API, and the variable for its key.
    api: (&'static str, &'static str),
    /// The ACP session mode that asks before acting, and the one that does not.
    modes: Option<(&'static str, &'static str)>,
    needs_title: bool,
}

const ANTHROPIC: (&str, &str) = ("api.anthropic.com", "ANTHROPIC_API_KEY");

static RECIPES: [Recipe; 3] = [
    Recipe {
        name: "claude-code",
        packages: &["@agentclientprotocol/claude-agent-acp@0.101.0"],
        needs_node: true,
        unused: &["@anthropic-ai/claude-agent-sdk-linux-@NPM_ARCH@-musl"],
        launcher: include_str!("../../../recipes/harnesses/claude-code.sh"),
        files: &[],
        api: ANTHROPIC,
        modes: Some(("default", "bypassPermissions")),
        needs_title: false,
    },
    Recipe {
        name: "codex",
        packages: &[
            "@agentclientprotocol/codex-acp@2.13.0",
            "@openai/codex@0.172.0",
        ],
        needs_node: true,
        unused: &[
            "@openai/codex-linux-@NPM_ARCH@/vendor/@ARCH@-unknown-linux-musl/codex-resources/voice",
        ],
        launcher: include_str!("../../../recipes/harnesses/codex.sh"),
        files: &[(
            "preload.mjs",
            include_str!("../../../recipes/harnesses/codex-preload.mjs"),
        )],
        api: ("api.openai.com", "OPENAI_API_KEY"),
        modes: Some(("read-only", "agent-full-access")),
        needs_title: true,
    },
    Recipe {
        name: "opencode",
        packages: &["opencode-linux-@NPM_ARCH@@1.19.5"],
        needs_node: false,
        unused: &[],
        launcher: include_str!("../../../recipes/harnesses/opencode.sh"),
        files: &[(
            "preload.js",
            include_str!("../../../recipes/harnesses/opencode-preload.js"),
        )],
        api: ANTHROPIC,
        modes: None,
        needs_title: false,
    },
];

pub fn find_recipe(name: &str) -> Option<&'static Recipe> {
    RECIPES.iter().find(|recipe| recipe.name == name)
}

/// The model API of a harness that dormouse can install.
pub fn model_api(name: &str) -> Option<ModelApi> {
    let (host, secret) = find_recipe(name)?.api;
    Some(ModelApi {
        host: host.into(),
        secret: secret.into(),
    })
}

/// The names of the harnesses that dormouse can install.
pub fn installable() -> Vec<&'static str> {
    RECIPES.iter().map(|recipe| recipe.name).collect()
}

/// Fills in the placeholders for the guests' kind of processor, such as `@ARCH@`.
fn for_guest(text: &str) -> String {
    Arch::guest().fill(text)
}

impl Recipe {
    /// Makes the harness's disk, or takes it from the cache.
    pub fn install(
        &self,
        cache: &Cache,
        disks: &Disks,
        progress: Progress,
    ) -> anyhow::Result<HarnessSpec> {
        let key = for_guest(&format!(
            "{self:?} {NODE_FROM_CONDA} {NODE_FROM_NPM} {HARNESS_MOUNT}"
        ));
        let mut is_cached = true;
        let built = cache.get(self.name, &key, false, |scratch, disk| {
            is_cached = false;
            self.make_disk(scratch, disk, progress)
        })?;
        if is_cached {
            tracing::info!("disk taken from the cache");
        }

        let (ask_mode, auto_mode) = self.modes.unzip();
        Ok(HarnessSpec {
            bytes: disks.import(&built)?,
            digest: built.digest,
            command: vec![format!("{HARNESS_MOUNT}/launch")],
            timeout_seconds: TIMEOUT_SECONDS,
            package: Some(self.main_package()),
            api: model_api(self.name),
            ask_mode: ask_mode.map(str::to_owned),
            auto_mode: auto_mode.map(str::to_owned),
            needs_title: self.needs_title,
            ..HarnessSpec::default()
        })
    }

    fn main_package(&self) -> String {
        for_guest(self.packages[0])
    }

    fn make_disk(&self, scratch: &Path, disk: &Path, progress: Progress) -> anyhow::Result<()> {
        let root = scratch.join("root");
        progress(0.05, &format!("installing {}", self.main_package()));
        npm_install(scratch, &root, self.packages)?;
        for unused in self.unused {
            // Not every version of npm installs the folder.
            let _ = fs::remove_dir_all(root.join("node_modules").join(for_guest(unused)));
        }

        if self.needs_node {
            progress(0.55, "installing Node.js");
            install_node(scratch, &root).context("cannot get Node.js")?;
        }

        let launcher = root.join("launch");
        fs::write(&launcher, for_guest(self.launcher))?;
        fs::set_permissions(&launcher, Permissions::from_mode(0o755))?;
        for (name, content) in self.files {
            fs::write(root.join(name), content)?;
        }

        progress(0.85, "writing the disk");
        squash(disk, |pipe| Ok(folder::pack(&root, pipe)?))
    }
}

/// Installs Node.js into `root/bin`, since Debian's is too old for the harnesses' adapters.
///
/// This takes conda-forge's build where `micromamba` is installed, and otherwise the npm package
/// that republishes the official one.
fn install_node(scratch: &Path, root: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(root.join("bin"))?;
    if tool::find("micromamba").is_ok() {
        let node = CondaProgram {
            package: NODE_FROM_CONDA,
            program: "node",
            mount: HARNESS_MOUNT,
            needs_library: is_node_library,
        };
        return node.install(scratch, root);
    }

    let prefix = scratch.join("node");
    npm_install(scratch, &prefix, &[NODE_FROM_NPM])?;
    let node = prefix.join(for_guest("node_modules/node-linux-@NPM_ARCH@/bin/node"));
    fs::rename(node, root.join("bin/node"))?;
    Ok(())
}

fn is_node_library(name: &str) -> bool {
    NODE_LIBRARIES.iter().any(|start| name.starts_with(start))
}

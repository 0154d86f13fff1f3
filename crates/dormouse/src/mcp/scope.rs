//! Decides which sandboxes and which local files the MCP client may touch.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use dormouse_api::sandbox::Sandbox;

/// The key in a sandbox's metadata that marks it as made through MCP.
pub const CREATED_BY_MCP: &str = "dormouse.mcp";

pub struct Scope {
    /// The local folder that files may be copied from and to, as a canonical path.
    pub shared_folder: Option<PathBuf>,
    /// Whether the client may also use sandboxes that were not made through MCP.
    pub includes_all_sandboxes: bool,
    /// The end user that the client acts for. With none, it reaches no end user's sandbox.
    pub end_user: Option<String>,
}

impl Scope {
    /// Fails unless the client may use this sandbox.
    pub fn check_sandbox(&self, sandbox: &Sandbox) -> anyhow::Result<()> {
        ensure!(
            sandbox.dormouse.end_user == self.end_user,
            "that sandbox is an end user's, and these tools were not started with `--end-user`"
        );
        ensure!(
            self.includes_all_sandboxes || sandbox.metadata.contains_key(CREATED_BY_MCP),
            "these tools did not make that sandbox, and were not started with `--all`"
        );
        Ok(())
    }

    /// Resolves a path from the client, and fails unless it stays inside the shared folder.
    pub fn local_path(&self, given: &Path) -> anyhow::Result<PathBuf> {
        let folder = self.shared_folder.as_ref();
        let folder = folder.context("no local folder is shared")?;
        let path = folder.join(given);

        // A symbolic link that an earlier download has left must not lead out either.
        let resolves_inside =
            resolve_existing_part(&path).is_some_and(|real| real.starts_with(folder));
        let climbs_up = path.components().any(|part| part == Component::ParentDir);
        ensure!(
            resolves_inside && !climbs_up,
            "`local_path` must stay inside {}",
            folder.display()
        );
        Ok(path)
    }
}

/// The real path of the longest start of `path` that exists, or `None` if that is a broken link.
fn resolve_existing_part(path: &Path) -> Option<PathBuf> {
    let mut ancestors = path.ancestors();
    let existing = ancestors.find(|part| part.symlink_metadata().is_ok())?;
    existing.canonicalize().ok()
}

//! The `RUN` instruction.
//!
//! A mount or a script is put into the image's files before the command runs. Afterwards, whatever
//! was at its path before is put back.

use anyhow::ensure;
use dormouse_dockerfile::{Command, Mount, Variables};
use dormouse_oci::{Image, Inode, Kind, Tree};

use super::{Builder, SCRIPT_PATH, argv_of};
use crate::build::accounts;
use crate::build::draft::Draft;
use crate::build::run::Run;
use crate::build::shell::absolute;

impl Builder<'_> {
    /// `mount_sources` has, for each of the instruction's mounts, the files that it reads.
    pub(super) fn run(
        &self,
        draft: &mut Draft,
        instruction: &dormouse_dockerfile::Run,
        mount_sources: &[&Tree],
        env: Variables,
    ) -> anyhow::Result<()> {
        let user = draft.user().to_owned();
        let cwd = draft.workdir().unwrap_or("/").to_owned();
        let argv = argv_of(draft, &instruction.command);
        let image = &mut draft.image;
        image.tree.make_folder(cwd.as_bytes(), accounts::ROOT)?;

        let before = image.tree.clone();
        let mut temporary_paths: Vec<Vec<u8>> = Vec::new();
        if let Command::Script(script) = &instruction.command {
            image.tree.write_file(SCRIPT_PATH, script.as_str(), 0o755)?;
            image.record_change(script);
            temporary_paths.push(SCRIPT_PATH.into());
        }
        for (mount, source) in instruction.mounts.iter().zip(mount_sources) {
            temporary_paths.push(add_mount(image, mount, source, &cwd, &env)?);
        }

        let run = Run {
            argv,
            env,
            user: &user,
            cwd: Some(&cwd),
            offline: instruction.offline,
        };
        self.work.run_step(image, &run)?;

        for path in &temporary_paths {
            image.tree.replace_subtree(path, &before, path)?;
        }
        Ok(())
    }
}

/// Puts a mount's files, or else an empty folder, at its target, and returns the target's path.
fn add_mount(
    image: &mut Image,
    mount: &Mount,
    source_tree: &Tree,
    cwd: &str,
    env: &Variables,
) -> anyhow::Result<Vec<u8>> {
    let target = absolute(&mount.target.expand(env)?, cwd);
    let target = image.tree.resolve(target)?;
    ensure!(
        !target.is_empty(),
        "a mount cannot cover the root; set a WORKDIR first"
    );

    image.tree.remove(&target);
    image
        .tree
        .put(&target, Inode::new(Kind::Folder, 0o1777).into())?;
    image.record_change(&format!("mount {target:?}"));

    if let Some(source) = &mount.source {
        let source = source_tree.resolve(source.expand(env)?)?;
        image.record_change(&source_tree.source(&source)?.fingerprint()?);
        image.tree.replace_subtree(&target, source_tree, &source)?;
    }
    Ok(target)
}

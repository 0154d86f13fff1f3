//! `memory import`: sends a local folder to the memory, as a tar.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use dormouse_api::memory::Imported;
use reqwest::Method;

use super::MEMORY;
use crate::client::{Client, upload};
use crate::output::{note, notice};

/// How many of the replaced files are named.
const MAX_REPLACED_SHOWN: usize = 20;

pub async fn run(client: &Client, folder: PathBuf) -> anyhow::Result<()> {
    ensure!(
        fs_err::metadata(&folder)?.is_dir(),
        "{} is not a folder",
        folder.display()
    );
    let request = client.request(Method::POST, &format!("{MEMORY}/import"));
    let response = upload::send_written(client, request, move |out| pack(&folder, out)).await?;
    let Imported { files, replaced } = response.json().await?;

    for path in replaced.iter().take(MAX_REPLACED_SHOWN) {
        notice(format_args!(
            "{path} has been replaced; its old text is in history"
        ));
    }
    note(format_args!(
        "files imported: {files}, of which replaced others: {}",
        replaced.len()
    ));
    Ok(())
}

fn pack(folder: &Path, out: &mut dyn Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(out);
    tar.follow_symlinks(false);
    tar.sparse(false);
    append_folder(&mut tar, folder, Path::new(""))?;
    tar.finish()
}

/// Appends the files in the folder `relative` of `root`, at any depth. A symbolic link is kept as a
/// link. What git cannot hold is left out: special files, and anything named `.git`.
fn append_folder(
    tar: &mut tar::Builder<impl Write>,
    root: &Path,
    relative: &Path,
) -> io::Result<()> {
    for entry in fs_err::read_dir(root.join(relative))? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let path = relative.join(entry.file_name());
        let name = path.display();

        let is_special = !(kind.is_dir() || kind.is_file() || kind.is_symlink());
        if is_special || entry.file_name().eq_ignore_ascii_case(".git") {
            notice(format_args!("{name} is left out, since git cannot hold it"));
            continue;
        }
        if kind.is_dir() {
            append_folder(tar, root, &path)?;
            continue;
        }

        if kind.is_symlink() {
            notice(format_args!(
                "{name} is a link, and what it leads to is not imported"
            ));
        }
        tar.append_path_with_name(entry.path(), &path)
            .map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))?;
    }
    Ok(())
}

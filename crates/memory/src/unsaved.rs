//! Work that a sandbox could not push, as it is captured from a clone and kept on the disk.
//!
//! Each piece of work is a folder, with a list and one file for each content, named by its id in
//! git. No path that a guest has chosen is ever a path on the host.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::Path;

use dormouse_base::{SandboxId, UnsavedId};
use fs_err as fs;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::erase::{FileVersion, Found, Pass, Plan, Survey};
use crate::error::{Error, Result};
use crate::repository::{MAX_FILES, SYMLINK_MODE, file_mode};
use crate::tarball::{HeaderLimit, read_end_marker};
use crate::text;

const LIST_FILE: &str = "list.json";
const MAX_KEPT_BYTES: u64 = 1 << 30;
const MAX_CLONE_BYTES: u64 = 16 << 30;
/// The clone's note of the last commit that it took from the server.
const BASE_REF: &str = ".git/refs/remotes/origin/main";
/// The clone's script copies the work of other branches and of stashes into folders below this one.
const SET_ASIDE_FOLDER: &str = ".git/unsaved/";

/// One piece of unsaved work. A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Unsaved {
    pub id: UnsavedId,
    pub sandbox: SandboxId,
    /// Why the work could not be saved.
    pub reason: String,
    /// When the work was captured, in Unix milliseconds.
    pub time: i64,
    pub files: Vec<UnsavedFile>,
    /// The commit that the work was written on, if the clone said.
    pub(crate) base: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UnsavedFile {
    pub path: String,
    pub size: u64,
    /// Git's mode for the file.
    pub(crate) mode: String,
    /// Git's id for the content, which is also the name of the file that holds it.
    pub(crate) blob: String,
}

impl Default for Unsaved {
    fn default() -> Self {
        Self {
            id: UnsavedId::from(""),
            sandbox: SandboxId::from(""),
            reason: String::new(),
            time: 0,
            files: Vec::new(),
            base: String::new(),
        }
    }
}

impl Unsaved {
    pub(crate) fn new(sandbox: &SandboxId, reason: &str) -> Self {
        Self {
            id: UnsavedId::generate(),
            sandbox: sandbox.clone(),
            reason: text::printable(reason),
            time: dormouse_base::now(),
            ..Self::default()
        }
    }

    /// What the memory's owner is told of this work.
    pub fn notice(&self) -> String {
        format!(
            "work in /memory of sandbox {} could not be saved, and is kept as unsaved work {}",
            self.sandbox, self.id
        )
    }

    pub(crate) fn file(&self, path: &str) -> Result<&UnsavedFile> {
        let file = self.files.iter().find(|file| file.path == path);
        file.ok_or_else(|| {
            let path = text::printable(path);
            Error::Missing(format!("that unsaved work has no `{path}`"))
        })
    }

    /// Reads the work in `folder`, or returns `None` if it is being removed.
    pub(crate) fn load(folder: &Path) -> Result<Option<Self>> {
        match fs::read(folder.join(LIST_FILE)) {
            Ok(list) => Ok(Some(serde_json::from_slice(&list)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Stores the list, and then removes every content that it does not name. With no files left,
    /// the whole folder goes.
    pub(crate) fn store(&self, folder: &Path) -> Result<()> {
        if self.files.is_empty() {
            fs::remove_dir_all(folder)?;
            return Ok(());
        }
        dormouse_base::write_private(&folder.join(LIST_FILE), &serde_json::to_vec(self)?)?;

        let mut needed: HashSet<&str> = self.files.iter().map(|file| file.blob.as_str()).collect();
        needed.insert(LIST_FILE);
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if !needed.contains(name.as_str()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// Copies into `folder` each file of an archived clone that is not a `known` version, and adds
    /// it to the list.
    pub(crate) fn capture(
        &mut self,
        clone: impl Read,
        known: &HashSet<FileVersion>,
        folder: &Path,
    ) -> Result<()> {
        let header_limit = HeaderLimit::new();
        let mut archive = header_limit.open(clone.take(MAX_CLONE_BYTES));
        let mut bytes_left = MAX_KEPT_BYTES;
        for entry in archive.entries()? {
            let mut entry = entry?;
            header_limit.allow_entry(entry.size());
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let Some((_top_folder, in_clone)) = name.split_once('/') else {
                continue;
            };
            if in_clone == BASE_REF {
                entry.by_ref().take(40).read_to_string(&mut self.base)?;
            }
            let Some(path) = kept_path(in_clone) else {
                continue;
            };

            let is_over_limit = entry.size() > bytes_left || self.files.len() >= MAX_FILES;
            if is_over_limit && entry.header().entry_type().is_file() {
                let gib = MAX_KEPT_BYTES >> 30;
                let reason = format!("it is over {gib} GiB or {MAX_FILES} files");
                return Err(Error::TooLarge(reason));
            }
            let Some((mode, staged)) = stage_entry(&mut entry, folder)? else {
                continue;
            };
            if known.contains(&(path.clone(), staged.id.clone())) {
                continue;
            }

            let size = staged.size;
            bytes_left = bytes_left.saturating_sub(size);
            self.files.push(UnsavedFile {
                path,
                size,
                mode: mode.to_owned(),
                blob: staged.persist(folder)?,
            });
        }
        read_end_marker(archive)?;
        self.files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(())
    }

    /// Forgets in this work, which is in `folder`, and adds what it finds to `survey`.
    pub(crate) fn erase(
        mut self,
        folder: &Path,
        plan: &Plan,
        pass: Pass,
        survey: &mut Survey,
    ) -> Result<()> {
        let in_reason = plan.in_messages.erase_text(&mut self.reason);
        survey.add("unsaved", &self.id, in_reason);

        for mut file in std::mem::take(&mut self.files) {
            let name = format!("{}/{}", self.id, file.path);
            if plan.removes(file.path.as_bytes(), &file.blob) {
                survey.add("unsaved", &name, Found::whole());
                continue;
            }
            survey.add("unsaved", &name, file.erase(folder, plan, pass)?);
            self.files.push(file);
        }
        if pass == Pass::Apply {
            self.store(folder)?;
        }
        Ok(())
    }
}

impl UnsavedFile {
    /// Forgets in the file's content and in its path.
    fn erase(&mut self, folder: &Path, plan: &Plan, pass: Pass) -> Result<Found> {
        let mut content = fs::read(folder.join(&self.blob))?;
        let mut found = plan.in_notes.erase_file(&self.path, &mut content);
        if found.places > 0 && pass == Pass::Apply {
            self.size = content.len() as u64;
            self.blob = StagedBlob::new(folder, self.size, content.as_slice())?.persist(folder)?;
        }

        let mut path = self.path.clone().into_bytes();
        found += plan.in_notes.erase_path(&mut path);
        self.path = String::from_utf8_lossy(&path).into_owned();
        Ok(found)
    }
}

/// The path under which a file of the clone is kept. Git's own files have none.
fn kept_path(in_clone: &str) -> Option<String> {
    if let Some(set_aside) = in_clone.strip_prefix(SET_ASIDE_FOLDER) {
        let (_folder, path) = set_aside.split_once('/')?;
        return Some(format!("unsaved/{path}"));
    }
    if in_clone.split('/').any(|name| name == ".git") {
        return None;
    }
    Some(in_clone.to_owned())
}

/// Stages a file or a symbolic link, and returns its mode too. Other entries are not kept.
fn stage_entry(
    entry: &mut tar::Entry<'_, impl Read>,
    folder: &Path,
) -> io::Result<Option<(&'static str, StagedBlob)>> {
    let kind = entry.header().entry_type();
    if kind.is_symlink() {
        let target = entry.link_name_bytes().unwrap_or_default();
        let staged = StagedBlob::new(folder, target.len() as u64, &target[..])?;
        return Ok(Some((SYMLINK_MODE, staged)));
    }
    if kind.is_file() {
        let mode = file_mode(entry.header());
        let size = entry.size();
        return Ok(Some((mode, StagedBlob::new(folder, size, entry)?)));
    }
    Ok(None)
}

/// A content that has been copied into a folder, and is removed again unless it is persisted.
struct StagedBlob {
    file: NamedTempFile,
    /// Git's id for the content.
    id: String,
    size: u64,
}

impl StagedBlob {
    fn new(folder: &Path, size: u64, mut content: impl Read) -> io::Result<Self> {
        let mut file = NamedTempFile::new_in(folder)?;
        let mut hash = sha1_smol::Sha1::new();
        hash.update(format!("blob {size}\0").as_bytes());
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = content.read(&mut buffer)?;
            if length == 0 {
                let id = hash.digest().to_string();
                return Ok(Self { file, id, size });
            }
            hash.update(&buffer[..length]);
            file.write_all(&buffer[..length])?;
        }
    }

    /// Gives the content its id as its name, durably, and returns that id.
    fn persist(self, folder: &Path) -> io::Result<String> {
        self.file.as_file().sync_all()?;
        self.file.persist(folder.join(&self.id))?;
        Ok(self.id)
    }
}

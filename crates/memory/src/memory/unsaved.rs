//! Work that a sandbox could not push, kept beside the repository until its owner restores or discards it.
//!
//! Each piece of work is a folder, with a list and one file for each content, named by its id in git. No path that a
//! guest has chosen is ever a path on the host.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::forget::Plan;
use crate::import::Limited;
use crate::repository::{MAIN, MAX_FILE, MAX_FILES, check_path, read_changes};
use crate::{Author, Error, Found, Memory, Pass, Result, Survey, blocking, text};

const FOLDER: &str = "unsaved";
const LIST: &str = "list.json";
/// The most that one piece of work may take, and that a whole clone may, in bytes.
const MAX_KEPT: u64 = 1 << 30;
const MAX_CLONE: u64 = 16 << 30;
const MAX_HEADER: u64 = 1 << 20;
/// The clone's note of the last commit that it took from the server.
const BASE: &str = ".git/refs/remotes/origin/main";
/// The clone's script copies the work of other branches and of stashes into folders below this one.
const SET_ASIDE: &str = ".git/unsaved/";

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Unsaved {
    pub id: String,
    pub sandbox: String,
    /// Why it could not be saved.
    pub reason: String,
    /// In Unix milliseconds.
    pub time: i64,
    pub files: Vec<UnsavedFile>,
    /// The commit that it was written on, if the clone said.
    base: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UnsavedFile {
    pub path: String,
    pub size: u64,
    mode: String,
    blob: String,
}

impl Unsaved {
    /// What its owner is told.
    pub fn notice(&self) -> String {
        format!(
            "work in /memory of sandbox {} could not be saved, and is kept as unsaved work {}",
            self.sandbox, self.id
        )
    }

    fn file(&self, path: &str) -> Result<&UnsavedFile> {
        let missing =
            || Error::Missing(format!("that unsaved work has no `{}`", text::shown(path)));
        self.files
            .iter()
            .find(|file| file.path == path)
            .ok_or_else(missing)
    }

    /// Stores the list, and then removes every content that it does not name. With no files left, all of it goes.
    fn store(&self, folder: &Path) -> Result<()> {
        if self.files.is_empty() {
            return Ok(fs::remove_dir_all(folder)?);
        }
        dormouse_base::write_private(&folder.join(LIST), &serde_json::to_vec(self)?)?;
        let named: HashSet<&str> = self
            .files
            .iter()
            .map(|file| file.blob.as_str())
            .chain([LIST])
            .collect();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if !named.contains(&*entry.file_name().to_string_lossy()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

/// A content that has been copied into a folder, and has no name there yet.
struct Staged {
    file: tempfile::NamedTempFile,
    blob: String,
}

impl Staged {
    fn new(folder: &Path, size: u64, mut content: impl Read) -> io::Result<Self> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        let mut hash = sha1_smol::Sha1::new();
        hash.update(format!("blob {size}\0").as_bytes());
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = content.read(&mut buffer)?;
            if length == 0 {
                return Ok(Self {
                    file,
                    blob: hash.digest().to_string(),
                });
            }
            hash.update(&buffer[..length]);
            file.write_all(&buffer[..length])?;
        }
    }

    /// Returns its name.
    fn keep(self, folder: &Path) -> io::Result<String> {
        self.file.as_file().sync_all()?;
        self.file.persist(folder.join(&self.blob))?;
        Ok(self.blob)
    }
}

/// The path under which a file of the clone is kept. Git's own files have none.
fn kept_path(in_clone: &str) -> Option<String> {
    if let Some(aside) = in_clone.strip_prefix(SET_ASIDE) {
        return Some(format!("unsaved/{}", aside.split_once('/')?.1));
    }
    in_clone
        .split('/')
        .all(|name| name != ".git")
        .then(|| in_clone.to_owned())
}

/// Copies into `folder` each file of the archived clone whose path and content are not `known` together.
fn read_clone(
    archive: impl Read,
    known: &HashSet<(String, String)>,
    folder: &Path,
    work: &mut Unsaved,
) -> Result<()> {
    // The `tar` crate reads a name whole, whatever size it claims.
    let left = Cell::new(MAX_HEADER);
    let mut archive = tar::Archive::new(Limited(archive.take(MAX_CLONE), &left));
    let mut kept_bytes = 0;
    for entry in archive.entries()? {
        let mut entry = entry?;
        left.set(entry.size().saturating_add(MAX_HEADER));
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let Some((_top, in_clone)) = name.split_once('/') else {
            continue;
        };
        if in_clone == BASE {
            entry.by_ref().take(40).read_to_string(&mut work.base)?;
        }
        let Some(path) = kept_path(in_clone) else {
            continue;
        };

        let kind = entry.header().entry_type();
        let (mode, size, staged) = if kind.is_symlink() {
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            let size = target.len() as u64;
            (
                "120000",
                size,
                Staged::new(folder, size, target.as_slice())?,
            )
        } else if kind.is_file() {
            let size = entry.size();
            if size > MAX_KEPT - kept_bytes || work.files.len() >= MAX_FILES {
                return Err(Error::TooLarge(format!(
                    "it is over {} GiB or {MAX_FILES} files",
                    MAX_KEPT >> 30
                )));
            }
            let is_program = entry.header().mode().unwrap_or_default() & 0o100 != 0;
            (
                if is_program { "100755" } else { "100644" },
                size,
                Staged::new(folder, size, &mut entry)?,
            )
        } else {
            continue;
        };
        if !known.contains(&(path.clone(), staged.blob.clone())) {
            kept_bytes = MAX_KEPT.min(kept_bytes + size);
            work.files.push(UnsavedFile {
                path,
                size,
                mode: mode.into(),
                blob: staged.keep(folder)?,
            });
        }
    }
    // An archive that was cut between two files fails here.
    archive.into_inner().read_exact(&mut [0; 512])?;
    work.files
        .sort_by(|first, second| first.path.cmp(&second.path));
    Ok(())
}

/// Forgets in one file's content and name.
fn erase_in_file(plan: &Plan, pass: Pass, folder: &Path, file: &mut UnsavedFile) -> Result<Found> {
    let mut content = fs::read(folder.join(&file.blob))?;
    let mut found = plan.in_notes.file(&file.path, &mut content);
    if found.places > 0 && pass == Pass::Change {
        file.size = content.len() as u64;
        file.blob = Staged::new(folder, file.size, content.as_slice())?.keep(folder)?;
    }
    let mut path = file.path.clone().into_bytes();
    found += plan.in_notes.path(&mut path);
    file.path = String::from_utf8_lossy(&path).into_owned();
    Ok(found)
}

impl Memory {
    fn unsaved_folder(&self) -> PathBuf {
        self.folder.join(FOLDER)
    }

    /// Oldest first.
    pub fn unsaved(&self) -> Result<Vec<Unsaved>> {
        let mut all: Vec<Unsaved> = Vec::new();
        for entry in std::fs::read_dir(self.unsaved_folder())
            .into_iter()
            .flatten()
        {
            match fs::read(entry?.path().join(LIST)) {
                Ok(list) => all.push(serde_json::from_slice(&list)?),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {} // It is being removed.
                Err(error) => return Err(error.into()),
            }
        }
        all.sort_by_key(|work| work.time);
        Ok(all)
    }

    /// The work, and the folder that has it.
    fn find_unsaved(&self, id: &str) -> Result<(Unsaved, PathBuf)> {
        let missing = || Error::Missing(format!("there is no unsaved work `{}`", text::shown(id)));
        let work = self
            .unsaved()?
            .into_iter()
            .find(|work| work.id == id)
            .ok_or_else(missing)?;
        let folder = self.unsaved_folder().join(&work.id);
        Ok((work, folder))
    }

    /// Every version of every file that is safe already, as a path and a blob.
    async fn known_versions(&self) -> Result<HashSet<(String, String)>> {
        let log = [
            "log",
            "--raw",
            "-z",
            "--no-abbrev",
            "--no-renames",
            "--diff-merges=first-parent",
            "--format=",
            MAIN,
        ];
        let listed = self.repository.git(&log).bytes().await?;
        let mut known = HashSet::new();
        for change in read_changes(&listed) {
            known.extend(
                change
                    .blob
                    .map(|blob| (String::from_utf8_lossy(&change.path).into_owned(), blob)),
            );
        }
        for work in self.unsaved()? {
            known.extend(work.files.into_iter().map(|file| (file.path, file.blob)));
        }
        Ok(known)
    }

    /// Keeps what only this clone has, durably. `clone` is a tar of its folder, and is read on a thread that may block.
    /// Returns `None` if it has nothing new.
    pub async fn keep_unsaved(
        &self,
        sandbox: &str,
        reason: &str,
        clone: impl Read + Send + 'static,
    ) -> Result<Option<Unsaved>> {
        let _deriving = self.deriving.lock().await;
        let known = self.known_versions().await?;
        // What a crash leaves under this name is removed at the next start.
        let staging = tempfile::Builder::new()
            .prefix("incoming-")
            .tempdir_in(&self.repository.path)?;
        let folder = self.unsaved_folder();
        let mut work = Unsaved {
            id: dormouse_base::new_id('w'),
            sandbox: sandbox.into(),
            reason: text::shown(reason),
            time: dormouse_base::now(),
            ..Unsaved::default()
        };
        blocking(move || {
            read_clone(clone, &known, staging.path(), &mut work)?;
            if work.files.is_empty() {
                return Ok(None);
            }
            work.store(staging.path())?;
            if !folder.exists() {
                fs::create_dir(&folder)?;
            }
            fs::rename(staging.path(), folder.join(&work.id))?;
            for changed in folder.ancestors().take(2) {
                fs::File::open(changed)?.sync_all()?;
            }
            Ok(Some(work))
        })
        .await
    }

    pub fn open_unsaved(&self, id: &str, path: &str) -> Result<File> {
        let (work, folder) = self.find_unsaved(id)?;
        Ok(File::open(folder.join(&work.file(path)?.blob))?)
    }

    /// Calls `each` with the name and content of every file of all unsaved work.
    pub async fn export_unsaved(
        &self,
        mut each: impl FnMut(&str, File) -> io::Result<()>,
    ) -> Result<()> {
        let _deriving = self.deriving.lock().await;
        for work in self.unsaved()? {
            let folder = self.unsaved_folder().join(&work.id);
            for file in &work.files {
                // A guest chose the path, and it must not lead out of the folder where the export is unpacked.
                let name = if check_path(file.path.as_bytes()).is_ok() {
                    &file.path
                } else {
                    &file.blob
                };
                each(
                    &format!("{}/{name}", work.id),
                    File::open(folder.join(&file.blob))?,
                )?;
            }
        }
        Ok(())
    }

    /// Merges the named files, or with none all of them, into the memory. Returns the paths that conflict.
    pub async fn restore_unsaved(
        &self,
        by: &str,
        id: &str,
        paths: &[String],
    ) -> Result<Vec<String>> {
        let _deriving = self.deriving.lock().await;
        let (mut work, folder) = self.find_unsaved(id)?;
        for path in paths {
            work.file(path)?;
        }
        let (chosen, left): (Vec<_>, Vec<_>) = std::mem::take(&mut work.files)
            .into_iter()
            .partition(|file| paths.is_empty() || paths.contains(&file.path));
        work.files = left;
        if let Some(large) = chosen.iter().find(|file| file.size > MAX_FILE) {
            return Err(Error::TooLarge(format!(
                "`{}` is over the limit of {} MiB for a file; download it, and restore the others by name",
                text::shown(&large.path),
                MAX_FILE >> 20
            )));
        }
        let _room = self
            .take_room(chosen.iter().map(|file| file.size).sum())
            .await?;

        let mut changes = self.repository.changes()?;
        let contents = folder.clone();
        let changes = blocking(move || {
            for file in chosen {
                changes.copy(
                    file.path.as_bytes(),
                    &file.mode,
                    file.size,
                    File::open(contents.join(&file.blob))?,
                )?;
            }
            Ok(changes)
        })
        .await?;
        // On the first commit every file is new, so both sides are kept wherever the memory has something else.
        let base = if self.repository.has(&work.base).await? {
            work.base.clone()
        } else {
            self.repository
                .git(&["rev-list", "--max-parents=0", "--max-count=1", MAIN])
                .text()
                .await?
        };
        let message = format!("Restore unsaved work of sandbox {}", work.sandbox);
        let conflicts = self
            .repository
            .change(&base, Author::Person(by), &message, changes)
            .await?;

        let _no_backup = self.repository.writer().await;
        work.store(&folder)?;
        Ok(conflicts)
    }

    pub async fn discard_unsaved(&self, id: &str) -> Result<()> {
        let _deriving = self.deriving.lock().await;
        let (_, folder) = self.find_unsaved(id)?;
        let _no_backup = self.repository.writer().await;
        blocking(move || Ok(fs::remove_dir_all(folder)?)).await
    }

    /// The caller holds the lock for deriving.
    pub(crate) async fn erase_in_unsaved(&self, plan: &Arc<Plan>, pass: Pass) -> Result<Survey> {
        let plan = plan.clone();
        let all = self.unsaved()?;
        let top = self.unsaved_folder();
        blocking(move || {
            let mut survey = Survey::default();
            for mut work in all {
                let folder = top.join(&work.id);
                survey.add("unsaved", &work.id, plan.in_messages.text(&mut work.reason));
                for mut file in std::mem::take(&mut work.files) {
                    let name = format!("{}/{}", work.id, file.path);
                    if plan.removes(file.path.as_bytes(), &file.blob) {
                        survey.add("unsaved", &name, Found::whole());
                    } else {
                        survey.add(
                            "unsaved",
                            &name,
                            erase_in_file(&plan, pass, &folder, &mut file)?,
                        );
                        work.files.push(file);
                    }
                }
                if pass == Pass::Change {
                    work.store(&folder)?;
                }
            }
            Ok(survey)
        })
        .await
    }
}

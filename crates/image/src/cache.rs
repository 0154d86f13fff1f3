//! Files that can be made again, shared between homes.
//!
//! An entry is a folder with one file, named by its digest. It is checked at each use, and made
//! again if it is damaged.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use fs_err as fs;

// The parts of an entry's folder.
const RESULT_FOLDER: &str = "entry";
const SCRATCH_FOLDER: &str = "scratch";
/// This file is locked while the entry is in use, and its time says when it last was.
const LOCK_FILE: &str = "lock";

#[derive(Debug, Clone)]
pub struct Cache {
    folder: PathBuf,
}

/// A file that has been built, and the digest of its content.
#[derive(Debug)]
pub struct BuiltFile {
    pub path: PathBuf,
    pub digest: String,
}

impl BuiltFile {
    /// Computes the digest of the file at `path`.
    pub fn measure(path: PathBuf) -> anyhow::Result<Self> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(fs::File::open(&path)?)?;
        let digest = hasher.finalize().to_string();
        Ok(Self { path, digest })
    }
}

impl Cache {
    pub fn new(root: &Path) -> Self {
        Self {
            folder: root.join("v1"),
        }
    }

    /// Where the entry for `recipe` lives. Any change to the recipe's text gives another.
    fn path_of(&self, name: &str, recipe: &str) -> PathBuf {
        let hash = blake3::hash(recipe.as_bytes()).to_hex();
        self.folder.join(format!("{name}-{}", &hash[..16]))
    }

    /// Returns an entry. If it is missing or damaged, or `fresh` is set, it is first made by
    /// `build(scratch_folder, output_file)`. Servers that share the cache wait for one another.
    pub fn get(
        &self,
        name: &str,
        recipe: &str,
        fresh: bool,
        build: impl FnOnce(&Path, &Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<BuiltFile> {
        let folder = self.path_of(name, recipe);
        let results = folder.join(RESULT_FOLDER);
        fs::create_dir_all(&results).context("cannot use the cache folder (DORMOUSE_CACHE)")?;
        // Creating the lock's file anew also marks the entry as used.
        let lock = fs::File::create(folder.join(LOCK_FILE))?;
        lock.file().lock()?;

        let old_files = list_folder(&results)?;
        if !fresh && let Some(built) = find_intact(&old_files) {
            return Ok(built);
        }

        let scratch_root = folder.join(SCRATCH_FOLDER);
        // Only a build that was killed leaves anything there.
        let _ = fs::remove_dir_all(&scratch_root);
        fs::create_dir_all(&scratch_root)?;
        let scratch = tempfile::tempdir_in(&scratch_root)?;
        let output = scratch.path().join("result");
        build(scratch.path(), &output)?;
        let built = BuiltFile::measure(output)?;

        for file in old_files {
            fs::remove_file(file)?;
        }
        let path = results.join(&built.digest);
        fs::rename(&built.path, &path)?;
        Ok(BuiltFile { path, ..built })
    }

    /// Empties the entries that nobody has asked for in `unused_for`, and returns how many. Homes
    /// have their own links to the files that they use.
    pub fn sweep(&self, unused_for: Duration) -> usize {
        let mut emptied = 0;
        for folder in list_folder(&self.folder).unwrap_or_default() {
            if let Some(_lock) = lock_if_unused(&folder, unused_for)
                && empty_entry(&folder)
            {
                emptied += 1;
            }
        }
        emptied
    }

    /// Reads a small finding about this host, such as a trial's result.
    pub fn recall(&self, name: &str, about: &str) -> Option<String> {
        fs::read_to_string(self.path_of(name, about)).ok()
    }

    /// Stores a finding for [`Cache::recall`].
    pub fn remember(&self, name: &str, about: &str, finding: &str) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let file = tempfile::NamedTempFile::new_in(&self.folder)?;
        fs::write(file.path(), finding)?;
        file.persist(self.path_of(name, about))?;
        Ok(())
    }
}

fn list_folder(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.flatten();
    Ok(entries.map(|entry| entry.path()).collect())
}

/// The first of `files` whose name is the digest of its content.
fn find_intact(files: &[PathBuf]) -> Option<BuiltFile> {
    files
        .iter()
        .filter_map(|path| BuiltFile::measure(path.clone()).ok())
        .find(|built| built.path.ends_with(&built.digest))
}

/// Locks an entry, unless someone is using it or has within `unused_for`.
fn lock_if_unused(folder: &Path, unused_for: Duration) -> Option<File> {
    let lock = File::open(folder.join(LOCK_FILE)).ok()?;
    lock.try_lock().ok()?;
    let last_used = lock.metadata().ok()?.modified().ok()?;
    if last_used.elapsed().ok()? < unused_for {
        return None;
    }
    Some(lock)
}

/// Removes the files of a locked entry. Returns whether it had a result.
fn empty_entry(folder: &Path) -> bool {
    // Only a build that was killed leaves anything there.
    let _ = fs::remove_dir_all(folder.join(SCRATCH_FOLDER));
    let mut has_removed = false;
    for file in list_folder(&folder.join(RESULT_FOLDER)).unwrap_or_default() {
        has_removed |= fs::remove_file(file).is_ok();
    }
    has_removed
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gets the entry, which holds `content` if it has to be built.
    fn get(cache: &Cache, content: &str) -> PathBuf {
        let build = |_: &Path, file: &Path| -> anyhow::Result<()> { Ok(fs::write(file, content)?) };
        cache.get("thing", "recipe", false, build).unwrap().path
    }

    fn read(path: PathBuf) -> String {
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn an_entry_is_made_once() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path());
        get(&cache, "first");
        assert_eq!(read(get(&cache, "second")), "first");
    }

    #[test]
    fn a_failed_rebuild_leaves_the_entry() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path());
        get(&cache, "first");
        let rebuilt = cache.get("thing", "recipe", true, |_, _| anyhow::bail!("no network"));
        assert!(rebuilt.is_err());
        assert_eq!(read(get(&cache, "second")), "first");
    }

    #[test]
    fn a_damaged_entry_is_made_again() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path());
        fs::write(get(&cache, "first"), "fir").unwrap();
        assert_eq!(read(get(&cache, "second")), "second");
    }
}

//! Files that can be made again, shared between homes.
//!
//! An entry is a folder with one file, named by its digest. It is checked at each use, and made again if it is damaged.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use fs_err as fs;

#[derive(Debug, Clone)]
pub struct Cache(PathBuf);

#[derive(Debug)]
pub struct Built {
    pub path: PathBuf,
    pub digest: String,
}

impl Built {
    pub fn measure(path: PathBuf) -> anyhow::Result<Self> {
        let digest = blake3::Hasher::new()
            .update_reader(fs::File::open(&path)?)?
            .finalize()
            .to_string();
        Ok(Self { path, digest })
    }
}

impl Cache {
    pub fn new(root: &Path) -> Self {
        Self(root.join("v1"))
    }

    /// Where the entry for `recipe` lives. Any change to the recipe's text gives another.
    fn folder(&self, name: &str, recipe: &str) -> PathBuf {
        self.0.join(format!(
            "{name}-{}",
            &blake3::hash(recipe.as_bytes()).to_hex()[..16]
        ))
    }

    /// The entry, made by `build(scratch, file)` if it is missing or `fresh` is set. Servers that share the cache wait
    /// for one another.
    pub fn get(
        &self,
        name: &str,
        recipe: &str,
        fresh: bool,
        build: impl FnOnce(&Path, &Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<Built> {
        let folder = self.folder(name, recipe);
        let (entry, scratch) = (folder.join("entry"), folder.join("scratch"));
        fs::create_dir_all(&entry).context("cannot use the cache folder (DORMOUSE_CACHE)")?;
        // This also marks it as used.
        let lock = fs::File::create(folder.join("lock"))?;
        lock.file().lock()?;

        let old: Vec<_> = fs::read_dir(&entry)?
            .flatten()
            .map(|file| file.path())
            .collect();
        let whole = |built: &Built| built.path.ends_with(&built.digest);
        if !fresh
            && let Some(built) = old
                .iter()
                .filter_map(|path| Built::measure(path.clone()).ok())
                .find(whole)
        {
            return Ok(built);
        }

        let _ = fs::remove_dir_all(&scratch); // Left by a build that was killed.
        fs::create_dir_all(&scratch)?;
        let scratch = tempfile::tempdir_in(&scratch)?;
        let file = scratch.path().join("result");
        build(scratch.path(), &file)?;
        let Built { digest, .. } = Built::measure(file.clone())?;
        old.iter().try_for_each(fs::remove_file)?;
        fs::rename(file, entry.join(&digest))?;
        Ok(Built {
            path: entry.join(&digest),
            digest,
        })
    }

    /// Empties the entries that nobody has asked for in this long, and returns how many. Homes have their own links.
    pub fn sweep(&self, unused_for: Duration) -> usize {
        let sweep = |folder: PathBuf| {
            let lock = std::fs::File::open(folder.join("lock")).ok()?;
            lock.try_lock().ok()?;
            lock.metadata()
                .ok()?
                .modified()
                .ok()?
                .elapsed()
                .ok()
                .filter(|&unused| unused >= unused_for)?;
            let _ = fs::remove_dir_all(folder.join("scratch")); // Only a build that was killed leaves anything there.
            let files = fs::read_dir(folder.join("entry")).ok()?.flatten();
            files
                .flat_map(|file| fs::remove_file(file.path()))
                .reduce(|(), ()| ())
        };
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| sweep(entry.path()))
            .count()
    }

    /// A small finding about this host, such as a trial's result.
    pub fn recall(&self, name: &str, about: &str) -> Option<String> {
        fs::read_to_string(self.folder(name, about)).ok()
    }

    pub fn remember(&self, name: &str, about: &str, finding: &str) -> std::io::Result<()> {
        fs::create_dir_all(&self.0)?;
        let file = tempfile::NamedTempFile::new_in(&self.0)?;
        fs::write(file.path(), finding)?;
        Ok(file.persist(self.folder(name, about)).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_made_once_and_again_if_it_is_damaged() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path());
        let get = |content: &str| {
            let built = cache
                .get("thing", "recipe", false, |_, file| {
                    Ok(fs::write(file, content)?)
                })
                .unwrap();
            (fs::read_to_string(&built.path).unwrap(), built.path)
        };
        let (_, path) = get("first");
        assert!(
            cache
                .get("thing", "recipe", true, |_, _| anyhow::bail!("no network"))
                .is_err()
        );
        assert_eq!(get("second").0, "first");
        fs::write(path, "fir").unwrap();
        assert_eq!(get("third").0, "third");
    }
}

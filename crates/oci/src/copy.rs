//! Copies files from one tree into another, by Docker's rules.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use anyhow::{Context, ensure};

use crate::layer::{Data, Inode, Kind, clean};
use crate::tree::{Tree, join, split};
use crate::{Image, shown};

/// A file, a link or a folder to copy.
pub struct Source<'a> {
    tree: &'a Tree,
    place: Vec<u8>,
    name: Vec<u8>,
}

/// `None` keeps the source's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ownership {
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
}

impl Source<'_> {
    pub fn data(&self) -> Option<&Data> {
        self.tree.file(&self.place)
    }

    fn is_folder(&self) -> bool {
        self.tree
            .entry(&self.place)
            .is_none_or(|inode| inode.is_folder())
    }

    /// Its top, with an empty path, and all that is in it.
    fn entries(&self) -> impl Iterator<Item = (&[u8], &Arc<Inode>)> {
        self.tree
            .entry(&self.place)
            .map(|top| (&b""[..], top))
            .into_iter()
            .chain(self.tree.within(&self.place))
    }

    /// Of all but times, which differ between checkouts of the same files.
    pub fn fingerprint(&self) -> std::io::Result<String> {
        let mut hasher = blake3::Hasher::new();
        for (path, inode) in self.entries() {
            let kind = match &inode.kind {
                Kind::File(data) => data.checksum()?.to_string(),
                other => format!("{other:?}"),
            };
            hasher.update(
                format!(
                    "{:?}",
                    (path, kind, inode.mode, inode.owner, &inode.attributes)
                )
                .as_bytes(),
            );
        }
        Ok(hasher.update(&self.name).finalize().to_string())
    }
}

impl Tree {
    /// What a path with `*`, `?` and `[…]` in it names. Links that it names are followed.
    pub fn find(&self, pattern: &str) -> anyhow::Result<Vec<Source<'_>>> {
        // Docker drops what would lead above the context.
        let pattern = clean(pattern.trim_start_matches("../").as_bytes())?;
        let literal = self.source(&pattern, true);
        if literal.is_ok() || !pattern.iter().any(|byte| b"*?[".contains(byte)) {
            return Ok(vec![literal?]);
        }
        let mut paths = vec![Vec::new()];
        for part in pattern.split(|&byte| byte == b'/') {
            let glob = globset::Glob::new(
                &String::from_utf8_lossy(part)
                    .replace('{', "[{]")
                    .replace('}', "[}]"),
            )?
            .compile_matcher();
            let matches = |folder: &Vec<u8>| {
                let inside = self
                    .resolve(folder)
                    .into_iter()
                    .flat_map(|place| self.within(&place))
                    .map(|(name, _)| name);
                let named = inside
                    .filter(|name| !name.contains(&b'/') && glob.is_match(OsStr::from_bytes(name)));
                named.map(|name| join(folder, name)).collect::<Vec<_>>()
            };
            paths = paths
                .iter()
                .flat_map(matches)
                .take(crate::layer::MAX_ENTRIES)
                .collect();
        }
        paths
            .iter()
            .map(|path| {
                self.source(path, true)
                    .or_else(|_| self.source(path, false))
            })
            .collect()
    }

    pub fn source(&self, path: &[u8], follow: bool) -> anyhow::Result<Source<'_>> {
        let place = if follow {
            self.resolve(path)?
        } else {
            self.place(path)?
        };
        ensure!(
            place.is_empty() || self.entry(&place).is_some(),
            "there is no `{}`",
            shown(path)
        );
        Ok(Source {
            tree: self,
            place,
            name: split(path).1.into(),
        })
    }
}

impl Image {
    /// Of a folder, it copies what that holds. A file goes into `to` if that is a folder or ends in a slash.
    pub fn copy(
        &mut self,
        sources: &[Source],
        to: &str,
        Ownership { owner, mode }: Ownership,
    ) -> anyhow::Result<()> {
        let into = to.ends_with('/') || to.ends_with("/.") || self.tree.is_folder(to);
        ensure!(
            into || sources.len() == 1 || sources.iter().any(Source::is_folder),
            "several files need a folder to go to; end `{to}` with a slash"
        );
        for source in sources {
            self.advance(&format!(
                "copy {} {to:?} {owner:?} {mode:?}",
                source.fingerprint()?
            ));
            let tree = &mut self.tree;
            let top = match source.is_folder() {
                true => tree.resolve(to)?,
                false if into || sources.len() > 1 => join(tree.resolve(to)?, &source.name),
                false => tree.place(to.as_bytes())?,
            };
            tree.make_folder(
                if source.is_folder() {
                    &top
                } else {
                    split(&top).0
                },
                owner.unwrap_or_default(),
            )?;
            let mut copies = HashMap::new();
            for (path, inode) in source
                .entries()
                .filter(|(path, inode)| !(path.is_empty() && inode.is_folder()))
            {
                let target = join(&top, path);
                // A link to a folder, such as /lib, stays one.
                if inode.is_folder()
                    && tree.is_folder(&target)
                    && tree.resolve(&target)? != tree.place(&target)?
                {
                    continue;
                }
                let mode = mode
                    .filter(|_| !matches!(inode.kind, Kind::Symlink(_)))
                    .unwrap_or(inode.mode);
                let copy = || {
                    Arc::new(Inode {
                        owner: owner.unwrap_or(inode.owner),
                        mode,
                        ..Inode::clone(inode)
                    })
                };
                let copy = copies
                    .entry(Arc::as_ptr(inode))
                    .or_insert_with(copy)
                    .clone();
                tree.put(&target, copy)
                    .with_context(|| format!("cannot write `/{}`", shown(&target)))?;
            }
        }
        Ok(())
    }
}

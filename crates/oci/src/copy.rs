//! Copies files from one tree into another, by Docker's rules.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use globset::{Glob, GlobMatcher};

use crate::inode::{Inode, Kind};
use crate::layer::Data;
use crate::path::{join, names, normalise, parent, split};
use crate::tar_reader::MAX_ENTRIES;
use crate::tree::Tree;
use crate::{Image, shown};

/// A file, a link or a folder to copy.
pub struct Source<'a> {
    tree: &'a Tree,
    /// The source's resolved path in `tree`.
    path: Vec<u8>,
    /// The last name of the path by which the source was asked for.
    name: Vec<u8>,
}

/// The owner and mode that copies get. Where one is `None`, a copy keeps its source's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ownership {
    /// The ids of a user and a group.
    pub owner: Option<(u32, u32)>,
    pub mode: Option<u32>,
}

impl Ownership {
    fn apply_to(self, original: &Inode) -> Inode {
        let mut copy = original.clone();
        if let Some(owner) = self.owner {
            copy.owner = owner;
        }
        if let Some(mode) = self.mode
            && copy.link_target().is_none()
        {
            copy.mode = mode;
        }
        copy
    }
}

impl Source<'_> {
    /// The source's content, if it is a plain file.
    pub fn data(&self) -> Option<&Data> {
        self.tree.file(&self.path)
    }

    fn is_folder(&self) -> bool {
        // Only the root has no entry.
        let top = self.tree.entry(&self.path);
        top.is_none_or(|inode| inode.is_folder())
    }

    /// The source itself, with an empty path, and all that is in it.
    fn entries(&self) -> impl Iterator<Item = (&[u8], &Arc<Inode>)> {
        let top = self.tree.entry(&self.path).map(|top| (b"".as_slice(), top));
        top.into_iter().chain(self.tree.descendants(&self.path))
    }

    /// A hash of everything but times, which differ between checkouts of the same files.
    pub fn fingerprint(&self) -> io::Result<String> {
        let mut hasher = blake3::Hasher::new();
        for (path, inode) in self.entries() {
            let kind = match &inode.kind {
                Kind::File(data) => data.checksum()?.to_string(),
                other => format!("{other:?}"),
            };
            let fields = (path, kind, inode.mode, inode.owner, &inode.attributes);
            hasher.update(format!("{fields:?}").as_bytes());
        }
        hasher.update(&self.name);
        Ok(hasher.finalize().to_string())
    }
}

impl Tree {
    /// What a path that may have `*`, `?` and `[…]` in it names. Links that it names are followed.
    pub fn find(&self, pattern: &str) -> anyhow::Result<Vec<Source<'_>>> {
        // Docker drops what would lead above the context.
        let pattern = normalise(pattern.trim_start_matches("../").as_bytes())?;
        let has_wildcards = pattern.iter().any(|byte| b"*?[".contains(byte));
        let literal = self.followed_source(&pattern);
        if literal.is_ok() || !has_wildcards {
            return Ok(vec![literal?]);
        }

        let mut sources = Vec::new();
        for path in self.expand_wildcards(&pattern)? {
            // A link that leads nowhere is copied as a link.
            let source = self.followed_source(&path).or_else(|_| self.source(&path));
            sources.push(source?);
        }
        Ok(sources)
    }

    fn expand_wildcards(&self, pattern: &[u8]) -> anyhow::Result<Vec<Vec<u8>>> {
        let mut paths: Vec<Vec<u8>> = vec![Vec::new()];
        for name in names(pattern) {
            let glob = compile_glob(name)?;
            paths = paths
                .iter()
                .flat_map(|folder| self.matching_children(folder, &glob))
                .take(MAX_ENTRIES)
                .collect();
        }
        Ok(paths)
    }

    fn matching_children(&self, folder: &[u8], glob: &GlobMatcher) -> Vec<Vec<u8>> {
        let Ok(resolved) = self.resolve(folder) else {
            return Vec::new();
        };
        let mut children = Vec::new();
        for (path, _) in self.descendants(&resolved) {
            let is_child = !path.contains(&b'/');
            if is_child && glob.is_match(OsStr::from_bytes(path)) {
                children.push(join(folder, path));
            }
        }
        children
    }

    /// What is at `path`. A link at its end is the source itself.
    pub fn source(&self, path: &[u8]) -> anyhow::Result<Source<'_>> {
        self.source_at(path, self.resolve_parent(path)?)
    }

    /// What `path` leads to, through a link at its end too.
    pub fn followed_source(&self, path: &[u8]) -> anyhow::Result<Source<'_>> {
        self.source_at(path, self.resolve(path)?)
    }

    fn source_at(&self, given: &[u8], resolved: Vec<u8>) -> anyhow::Result<Source<'_>> {
        let exists = resolved.is_empty() || self.entry(&resolved).is_some();
        ensure!(exists, "there is no `{}`", shown(given));
        let (_folder, name) = split(given);
        Ok(Source {
            tree: self,
            path: resolved,
            name: name.to_vec(),
        })
    }

    /// Copies `source` and all that is in it to the resolved path `top`.
    fn copy_to(&mut self, source: &Source, top: &[u8], ownership: Ownership) -> anyhow::Result<()> {
        let folder = if source.is_folder() { top } else { parent(top) };
        self.make_folder(folder, ownership.owner.unwrap_or_default())?;

        // Names that share an original share its copy, and so stay hard links.
        let mut copies = HashMap::new();
        for (path, inode) in source.entries() {
            let target = join(top, path);
            // The folder that is copied into stays as it is, and so does a link such as /lib.
            if inode.is_folder() && (path.is_empty() || self.is_link_to_folder(&target)?) {
                continue;
            }
            let copy = copies
                .entry(Arc::as_ptr(inode))
                .or_insert_with(|| Arc::new(ownership.apply_to(inode)));
            self.put(&target, Arc::clone(copy))
                .with_context(|| format!("cannot write `/{}`", shown(&target)))?;
        }
        Ok(())
    }

    fn is_link_to_folder(&self, path: &[u8]) -> anyhow::Result<bool> {
        Ok(self.is_folder(path) && self.resolve(path)? != self.resolve_parent(path)?)
    }
}

/// Compiles one name of a pattern. Docker's patterns have no `{a,b}`, so braces are plain.
fn compile_glob(name: &[u8]) -> anyhow::Result<GlobMatcher> {
    let name = String::from_utf8_lossy(name);
    let escaped = name.replace('{', "[{]").replace('}', "[}]");
    Ok(Glob::new(&escaped)?.compile_matcher())
}

impl Image {
    /// Copies as Docker's `COPY` does. Of a folder, it copies what that holds. A file goes into
    /// `to` if that is a folder or ends in a slash, and otherwise becomes `to`.
    pub fn copy(
        &mut self,
        sources: &[Source],
        to: &str,
        ownership: Ownership,
    ) -> anyhow::Result<()> {
        let is_to_folder = to.ends_with('/') || to.ends_with("/.") || self.tree.is_folder(to);
        ensure!(
            is_to_folder || sources.len() == 1 || sources.iter().any(Source::is_folder),
            "several files need a folder to go to; end `{to}` with a slash"
        );

        let Ownership { owner, mode } = ownership;
        for source in sources {
            let fingerprint = source.fingerprint()?;
            self.record_change(&format!("copy {fingerprint} {to:?} {owner:?} {mode:?}"));

            let top = if source.is_folder() {
                self.tree.resolve(to)?
            } else if is_to_folder || sources.len() > 1 {
                join(self.tree.resolve(to)?, &source.name)
            } else {
                self.tree.resolve_parent(to.as_bytes())?
            };
            self.tree.copy_to(source, &top, ownership)?;
        }
        Ok(())
    }
}

//! The files that layers add up to.
//!
//! Invariant: every entry's parent is a folder in the tree. Links are followed as if the tree were
//! the root, so no path leads out of it.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, PipeWriter};
use std::sync::Arc;

use anyhow::{bail, ensure};

use crate::inode::{Inode, Kind};
use crate::layer::Data;
use crate::path::{MAX_PATH, join, names, normalise, parent, split};
use crate::shown;
use crate::tar_reader::{Content, EndMarker, Entry, MAX_ENTRIES, MAX_METADATA_BYTES, read_entries};
use crate::tar_writer::TarWriter;

/// A layer's file `.wh.NAME` removes `NAME`.
const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// A layer's file of this name empties its folder.
const OPAQUE_WHITEOUT: &[u8] = b".wh..wh..opq";
const MAX_LINKS: usize = 40;
const ROOT_USER: (u32, u32) = (0, 0);

/// The files of an image. A *resolved* path is one with no link among its folders, no `.` or `..`,
/// and no slash at either end. The root's is empty.
#[derive(Clone, Default)]
pub struct Tree {
    /// The files by their resolved paths. The root is not among them.
    entries: BTreeMap<Vec<u8>, Arc<Inode>>,
    /// The size of all names and attributes that have been added, even if they are gone again.
    metadata_bytes: usize,
}

impl Tree {
    /// The files of a plain tar, in which no name is special.
    pub fn of(tar: &Data) -> anyhow::Result<Self> {
        let mut tree = Self::default();
        tree.add_entries(read_entries(tar, EndMarker::Required)?)?;
        Ok(tree)
    }

    /// Adds a layer. Its whiteouts hide only what earlier layers have, wherever in it they stand.
    pub fn apply(&mut self, layer: &Data) -> anyhow::Result<()> {
        let mut files = Vec::new();
        for entry in read_entries(layer, EndMarker::Optional)? {
            if names(&entry.path).any(|name| name.starts_with(WHITEOUT_PREFIX)) {
                self.apply_whiteout(&entry.path);
            } else {
                files.push(entry);
            }
        }
        self.add_entries(files)
    }

    fn apply_whiteout(&mut self, path: &[u8]) {
        let (folder, name) = split(path);
        if name == OPAQUE_WHITEOUT {
            self.empty_folder(folder);
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT_PREFIX)
            && !hidden.is_empty()
        {
            self.remove(&join(folder, hidden));
        }
    }

    fn add_entries(&mut self, entries: Vec<Entry>) -> anyhow::Result<()> {
        for Entry { path, content } in entries {
            if path.is_empty() {
                continue;
            }
            let inode = match content {
                Content::Inode(inode) => inode,
                Content::HardLink(target) => self.linked_inode(&path, &target)?,
            };
            self.put(&path, inode)?;
        }
        Ok(())
    }

    fn linked_inode(&self, link: &[u8], target: &[u8]) -> anyhow::Result<Arc<Inode>> {
        match self.entry(&self.resolve_parent(target)?) {
            Some(inode) if !inode.is_folder() => Ok(inode.clone()),
            _ => bail!(
                "`{}` is a hard link to `{}`, which is no file",
                shown(link),
                shown(target)
            ),
        }
    }

    /// The resolved path that `path` leads to, whether or not anything is there.
    pub fn resolve(&self, path: impl AsRef<[u8]>) -> anyhow::Result<Vec<u8>> {
        let path = path.as_ref();
        if self.has_folder_at(path) {
            return Ok(path.to_vec());
        }

        // The names that are still to be followed, with the next one last.
        let mut pending: Vec<&[u8]> = names(path).rev().collect();
        let mut resolved = Vec::new();
        let mut links_followed = 0;
        while let Some(name) = pending.pop() {
            let next = match name {
                b"" | b"." => continue,
                b".." => parent(&resolved).to_vec(),
                _ => join(&resolved, name),
            };
            let Some(target) = self.entry(&next).and_then(|inode| inode.link_target()) else {
                ensure!(
                    next.len() <= MAX_PATH,
                    "`{}` leads to a path of over {MAX_PATH} bytes",
                    shown(path)
                );
                resolved = next;
                continue;
            };

            links_followed += 1;
            ensure!(
                links_followed <= MAX_LINKS,
                "`{}` leads through over {MAX_LINKS} links",
                shown(path)
            );
            if target.starts_with(b"/") {
                resolved.clear();
            }
            pending.extend(names(target).rev());
        }
        Ok(resolved)
    }

    /// Like [`Tree::resolve`], but a link at the end of `path` is not followed.
    pub fn resolve_parent(&self, path: &[u8]) -> anyhow::Result<Vec<u8>> {
        match split(path) {
            (_, b"" | b"." | b"..") => self.resolve(path),
            (folder, name) => Ok(join(self.resolve(folder)?, name)),
        }
    }

    /// What is at a resolved path. No link is followed.
    pub(crate) fn entry(&self, resolved: &[u8]) -> Option<&Arc<Inode>> {
        self.entries.get(resolved)
    }

    fn has_folder_at(&self, resolved: &[u8]) -> bool {
        self.entry(resolved).is_some_and(|inode| inode.is_folder())
    }

    /// What `path` leads to, through any links.
    pub fn get(&self, path: impl AsRef<[u8]>) -> Option<&Arc<Inode>> {
        self.entry(&self.resolve(path).ok()?)
    }

    pub fn is_folder(&self, path: impl AsRef<[u8]>) -> bool {
        self.resolve(path)
            .is_ok_and(|resolved| resolved.is_empty() || self.has_folder_at(&resolved))
    }

    /// The content of the plain file that `path` leads to.
    pub fn file(&self, path: impl AsRef<[u8]>) -> Option<&Data> {
        self.get(path)?.data()
    }

    /// The text of a small file. It is empty if there is no such file.
    pub fn text(&self, path: &str) -> String {
        let Some(data) = self.file(path) else {
            return String::new();
        };
        let bytes = data.to_vec().unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// All that is at any depth in the folder with this resolved path, each by its path from there.
    /// A folder comes before what it holds.
    pub fn descendants<'a>(
        &'a self,
        folder: &[u8],
    ) -> impl Iterator<Item = (&'a [u8], &'a Arc<Inode>)> + use<'a> {
        let mut prefix = folder.to_vec();
        if !prefix.is_empty() {
            prefix.push(b'/');
        }
        self.entries
            .range(prefix.clone()..)
            .map_while(move |(path, inode)| Some((path.strip_prefix(prefix.as_slice())?, inode)))
    }

    /// Puts a file at `path`, in place of what is there. A folder that is put in place of a folder
    /// keeps what that holds.
    pub fn put(&mut self, path: &[u8], inode: Arc<Inode>) -> anyhow::Result<()> {
        let resolved = normalise(&self.resolve_parent(path)?)?;
        ensure!(!resolved.is_empty(), "the root cannot be replaced");
        self.make_folder(parent(&resolved), ROOT_USER)?;
        self.insert(resolved, inode)
    }

    fn insert(&mut self, resolved: Vec<u8>, inode: Arc<Inode>) -> anyhow::Result<()> {
        self.metadata_bytes += resolved.len() + inode.metadata_bytes();
        ensure!(
            self.entries.len() < MAX_ENTRIES && self.metadata_bytes <= MAX_METADATA_BYTES,
            "it would have over {MAX_ENTRIES} files, or {} MiB of names",
            MAX_METADATA_BYTES >> 20
        );
        if !inode.is_folder() && self.has_folder_at(&resolved) {
            self.empty_folder(&resolved);
        }
        self.entries.insert(resolved, inode);
        Ok(())
    }

    /// Makes a folder and its parents, where they are missing. `owner` is a user and a group.
    pub fn make_folder(&mut self, path: &[u8], owner: (u32, u32)) -> anyhow::Result<()> {
        let resolved = normalise(&self.resolve(path)?)?;
        let mut missing = Vec::new();
        let mut ancestor = resolved.as_slice();
        while !ancestor.is_empty() && !self.has_folder_at(ancestor) {
            missing.push(ancestor);
            ancestor = parent(ancestor);
        }

        for folder in missing.into_iter().rev() {
            ensure!(
                self.entry(folder).is_none(),
                "`/{}` is not a folder",
                shown(folder)
            );
            let mut inode = Inode::new(Kind::Folder, 0o755);
            inode.owner = owner;
            self.insert(folder.to_vec(), Arc::new(inode))?;
        }
        Ok(())
    }

    /// Writes a small file. One that is there keeps its owner and mode.
    pub fn write_file(
        &mut self,
        path: &str,
        content: impl Into<Vec<u8>>,
        mode: u32,
    ) -> anyhow::Result<()> {
        let resolved = self.resolve(path)?;
        let content: Vec<u8> = content.into();
        let kind = Kind::File(Data::from(content));
        let inode = match self.entry(&resolved) {
            Some(old) => Inode {
                kind,
                ..Inode::clone(old)
            },
            None => Inode::new(kind, mode),
        };
        self.put(&resolved, Arc::new(inode))
    }

    fn empty_folder(&mut self, resolved: &[u8]) {
        let paths: Vec<Vec<u8>> = self
            .descendants(resolved)
            .map(|(path, _)| join(resolved, path))
            .collect();
        for path in paths {
            self.entries.remove(&path);
        }
    }

    /// Removes what is at a resolved path, with all that it holds.
    pub fn remove(&mut self, resolved: &[u8]) {
        self.empty_folder(resolved);
        self.entries.remove(resolved);
    }

    /// Makes `target` just what `source` is in `other`, or nothing if that is nothing. Both paths
    /// are resolved.
    pub fn replace_subtree(
        &mut self,
        target: &[u8],
        other: &Self,
        source: &[u8],
    ) -> anyhow::Result<()> {
        self.remove(target);
        if let Some(top) = other.entry(source) {
            self.put(target, top.clone())?;
        }
        for (path, inode) in other.descendants(source) {
            self.put(&join(target, path), inode.clone())?;
        }
        Ok(())
    }

    /// The size of all files' content. A file with several names counts once.
    pub fn bytes(&self) -> u64 {
        let mut counted = HashSet::new();
        let mut bytes = 0;
        for inode in self.entries.values() {
            let is_first_name = Arc::strong_count(inode) == 1 || counted.insert(Arc::as_ptr(inode));
            if is_first_name && let Some(data) = inode.data() {
                bytes += data.size;
            }
        }
        bytes
    }

    /// Writes the tree as one tar, with each path once.
    pub fn write(&self, pipe: PipeWriter) -> io::Result<()> {
        let mut tar = TarWriter::new(pipe);
        for (path, inode) in &self.entries {
            tar.append(path, inode)?;
        }
        tar.finish()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tar::{EntryType, Header};

    use super::*;

    const RANDOM_ENTRY: &str =
        r"([ab]/){0,2}([ab](/|=[0-9]|>/?(\.\./)?[ab]|:[ab])|\.wh\.([ab]|\.wh\.\.opq))";

    /// Makes a layer of words that are `folder/`, `file=content`, `link>target` or `hard:target`.
    fn layer(words: &str) -> Data {
        let mut tar = tar::Builder::new(Vec::new());
        for word in words.split_whitespace() {
            let (name, rest) = word.split_once(['=', '>', ':']).unwrap_or((word, ""));
            let (kind, content) = match word.as_bytes().get(name.len()) {
                Some(b'>') => (EntryType::Symlink, ""),
                Some(b':') => (EntryType::Link, ""),
                _ => (EntryType::Regular, rest),
            };

            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_link_name_literal(rest).unwrap();
            header.set_size(content.len() as u64);
            header.set_cksum();
            tar.append(&header, content.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap().into()
    }

    fn to_tar(tree: &Tree) -> Data {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut bytes = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| tree.write(writer).unwrap());
            reader.read_to_end(&mut bytes).unwrap();
        });
        bytes.into()
    }

    /// Lists a tree in the words that [`layer`] takes.
    fn list(tree: &Tree) -> String {
        let mut words = Vec::new();
        for (path, inode) in tree.descendants(b"") {
            let path = shown(path);
            words.push(match &inode.kind {
                Kind::File(data) => format!("{path}={}", shown(data.to_vec().unwrap())),
                Kind::Symlink(target) => format!("{path}>{}", shown(target)),
                _ => format!("{path}/"),
            });
        }
        words.join(" ")
    }

    /// The listing of what these layers add up to, or the error.
    fn stack(layers: &[&str]) -> String {
        let mut tree = Tree::default();
        for words in layers {
            if let Err(error) = tree.apply(&layer(words)) {
                return error.to_string();
            }
        }
        list(&tree)
    }

    #[test]
    fn a_whiteout_hides_only_what_earlier_layers_have() {
        assert_eq!(stack(&["a/b=1 a-b=2", ".wh.a"]), "a-b=2");
        assert_eq!(stack(&["d/old=1", "d/new=2 d/.wh..wh..opq"]), "d/ d/new=2");
        assert_eq!(stack(&["f=1", "f=2 .wh.f"]), "f=2");
    }

    #[test]
    fn a_later_layer_may_change_what_kind_of_file_a_path_is() {
        assert_eq!(stack(&["d/x=1", "d=file"]), "d=file");
        assert_eq!(stack(&["d=file", "d/ d/x=1"]), "d/ d/x=1");
    }

    #[test]
    fn a_hard_link_keeps_the_content_that_it_was_made_with() {
        assert_eq!(stack(&["a=1 b=2", "b:a"]), "a=1 b=1");
        assert_eq!(stack(&["a=1 b:a", "a=2"]), "a=2 b=1");
        assert_eq!(stack(&["a=1 b:a", ".wh.a"]), "b=1");
    }

    #[test]
    fn a_file_is_written_through_a_link_to_its_folder() {
        assert_eq!(
            stack(&["usr/lib/ lib>usr/lib", "lib/x=1"]),
            "lib>usr/lib usr/ usr/lib/ usr/lib/x=1"
        );
    }

    #[test]
    fn a_whiteout_follows_no_link() {
        assert_eq!(
            stack(&["real/x=1 d>real", "d/ d/.wh..wh..opq"]),
            "d/ real/ real/x=1"
        );
    }

    #[test]
    fn no_path_leads_out_of_the_root() {
        assert_eq!(
            stack(&["out>../../etc out/passwd=1 /abs=2 ./"]),
            "abs=2 etc/ etc/passwd=1 out>../../etc"
        );
        assert_eq!(stack(&["a/../../x=1"]), "`a/../../x` leaves its root");
        assert_eq!(stack(&["b:../a"]), "cannot take `b`");
    }

    #[test]
    fn an_entry_that_has_no_place_is_refused() {
        assert_eq!(
            stack(&["b:a"]),
            "`b` is a hard link to `a`, which is no file"
        );
        assert_eq!(stack(&["a>a a/x=1"]), "`a` leads through over 40 links");
        assert_eq!(stack(&["f=1 f/x=2"]), "`/f` is not a folder");
    }

    #[test]
    fn a_tar_that_is_cut_anywhere_is_refused() {
        let whole = layer("a=1 b=2").to_vec().unwrap();
        for length in [0, 100, 512, 513, 1024, 2048] {
            let cut = Data::from(whole[..length].to_vec());
            assert!(Tree::of(&cut).is_err(), "{length}");
        }
    }

    /// Applies the entries as layers of two. A layer that is refused may leave a part behind.
    fn tree_of(entries: &[String]) -> Tree {
        let mut tree = Tree::default();
        for pair in entries.chunks(2) {
            let _ = tree.apply(&layer(&pair.join(" ")));
        }
        tree
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_entry_is_in_a_folder(entries in prop::collection::vec(RANDOM_ENTRY, 0..24)) {
            let tree = tree_of(&entries);
            for (path, _) in tree.descendants(b"") {
                let folder = parent(path);
                prop_assert!(folder.is_empty() || tree.has_folder_at(folder));
            }
        }

        #[test]
        fn any_tree_reads_back_the_same(entries in prop::collection::vec(RANDOM_ENTRY, 0..24)) {
            let tree = tree_of(&entries);
            let read_back = Tree::of(&to_tar(&tree)).unwrap();
            prop_assert_eq!(list(&read_back), list(&tree));
        }
    }
}

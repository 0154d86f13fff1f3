//! The files that layers add up to.
//!
//! Invariant: every entry's parent is a folder in the tree. Links are followed as if the tree were the root, so no
//! path leads out of it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, BufWriter, PipeWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use tar::{EntryType, Header};

use crate::layer::{self, Data, Entry, Inode, Kind, MAX_ENTRIES, MAX_NAMES, MAX_PATH};
use crate::shown;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_LINKS: usize = 40;

/// By path, as [`layer::clean`] writes one. The root is not an entry.
#[derive(Clone, Default)]
pub struct Tree {
    entries: BTreeMap<Vec<u8>, Arc<Inode>>,
    /// What has been put in it, whether or not that is still there.
    weight: usize,
}

pub fn join(folder: impl AsRef<[u8]>, name: impl AsRef<[u8]>) -> Vec<u8> {
    let (folder, name) = (folder.as_ref(), name.as_ref());
    [
        folder,
        if folder.is_empty() || name.is_empty() {
            b""
        } else {
            b"/"
        },
        name,
    ]
    .concat()
}

pub(crate) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter()
        .rposition(|&byte| byte == b'/')
        .map_or((b"", path), |slash| (&path[..slash], &path[slash + 1..]))
}

impl Tree {
    /// The files of a plain tar, in which no name is special.
    pub fn of(tar: &Data) -> anyhow::Result<Self> {
        let mut tree = Self::default();
        tree.add(layer::index(tar, true)?).map(|()| tree)
    }

    /// Whiteouts hide only what earlier layers have, wherever in this one they stand.
    pub fn apply(&mut self, layer: &Data) -> anyhow::Result<()> {
        let is_mark = |path: &[u8]| {
            path.split(|&byte| byte == b'/')
                .any(|name| name.starts_with(WHITEOUT))
        };
        let (marks, entries): (Vec<_>, _) = layer::index(layer, false)?
            .into_iter()
            .partition(|(path, _)| is_mark(path));
        for (folder, name) in marks.iter().map(|(path, _)| split(path)) {
            match name.strip_prefix(WHITEOUT) {
                _ if name == OPAQUE => self.clear(folder),
                Some(hidden) if !hidden.is_empty() => self.remove(&join(folder, hidden)),
                _ => {}
            }
        }
        self.add(entries)
    }

    fn add(&mut self, entries: Vec<(Vec<u8>, Entry)>) -> anyhow::Result<()> {
        for (path, entry) in entries.into_iter().filter(|(path, _)| !path.is_empty()) {
            let inode = match entry {
                Entry::New(inode) => inode,
                Entry::LinkTo(target) => {
                    let found = self
                        .entries
                        .get(&self.place(&target)?)
                        .filter(|inode| !inode.is_folder())
                        .cloned();
                    found.with_context(|| {
                        format!(
                            "`{}` is a hard link to `{}`, which is no file",
                            shown(&path),
                            shown(target)
                        )
                    })?
                }
            };
            self.put(&path, inode)?;
        }
        Ok(())
    }

    /// Where a path leads, whether or not anything is there.
    pub fn resolve(&self, path: impl AsRef<[u8]>) -> anyhow::Result<Vec<u8>> {
        let path = path.as_ref();
        if self
            .entries
            .get(path)
            .is_some_and(|inode| inode.is_folder())
        {
            return Ok(path.into());
        }
        let (mut pending, mut here, mut links): (Vec<_>, _, _) =
            (path.rsplit(|&byte| byte == b'/').collect(), Vec::new(), 0);
        while let Some(name) = pending.pop() {
            let next = match name {
                b"" | b"." => continue,
                b".." => split(&here).0.into(),
                _ => join(&here, name),
            };
            let Some(Kind::Symlink(target)) = self.entries.get(&next).map(|inode| &inode.kind)
            else {
                ensure!(
                    next.len() <= MAX_PATH,
                    "`{}` leads to a path of over {MAX_PATH} bytes",
                    shown(path)
                );
                here = next;
                continue;
            };
            links += 1;
            ensure!(
                links <= MAX_LINKS,
                "`{}` leads through over {MAX_LINKS} links",
                shown(path)
            );
            here.retain(|_| !target.starts_with(b"/"));
            pending.extend(target.rsplit(|&byte| byte == b'/'));
        }
        Ok(here)
    }

    /// The same, but a link at its end is not followed.
    pub fn place(&self, path: &[u8]) -> anyhow::Result<Vec<u8>> {
        match split(path) {
            (_, b"" | b"." | b"..") => self.resolve(path),
            (folder, name) => Ok(join(self.resolve(folder)?, name)),
        }
    }

    pub(crate) fn entry(&self, place: &[u8]) -> Option<&Arc<Inode>> {
        self.entries.get(place)
    }

    pub fn get(&self, path: impl AsRef<[u8]>) -> Option<&Arc<Inode>> {
        self.entries.get(&self.resolve(path).ok()?)
    }

    pub fn is_folder(&self, path: impl AsRef<[u8]>) -> bool {
        self.resolve(path).is_ok_and(|place| {
            place.is_empty()
                || self
                    .entries
                    .get(&place)
                    .is_some_and(|inode| inode.is_folder())
        })
    }

    pub fn file(&self, path: impl AsRef<[u8]>) -> Option<&Data> {
        if let Kind::File(data) = &self.get(path)?.kind {
            Some(data)
        } else {
            None
        }
    }

    /// Empty if there is no such small file.
    pub fn text(&self, path: &str) -> String {
        String::from_utf8_lossy(
            &self
                .file(path)
                .and_then(|data| data.to_vec().ok())
                .unwrap_or_default(),
        )
        .into()
    }

    /// All that is in a folder at any depth, by its path from there. A folder comes before what it holds.
    pub fn within<'a>(
        &'a self,
        folder: &[u8],
    ) -> impl Iterator<Item = (&'a [u8], &'a Arc<Inode>)> + use<'a> {
        let start = if folder.is_empty() {
            Vec::new()
        } else {
            [folder, b"/"].concat()
        };
        self.entries
            .range(start.clone()..)
            .map_while(move |(path, inode)| Some((path.strip_prefix(&*start)?, inode)))
    }

    /// Replaces what is there, but a folder keeps what it holds.
    pub fn put(&mut self, path: &[u8], inode: Arc<Inode>) -> anyhow::Result<()> {
        let place = layer::clean(&self.place(path)?)?;
        ensure!(!place.is_empty(), "the root cannot be replaced");
        self.make_folder(split(&place).0, (0, 0))?;
        self.insert(place, inode)
    }

    fn insert(&mut self, place: Vec<u8>, inode: Arc<Inode>) -> anyhow::Result<()> {
        self.weight += place.len() + inode.weight();
        ensure!(
            self.entries.len() < MAX_ENTRIES && self.weight <= MAX_NAMES,
            "it would have over {MAX_ENTRIES} files, or {} MiB of names",
            MAX_NAMES >> 20
        );
        if !inode.is_folder() && self.entries.get(&place).is_some_and(|old| old.is_folder()) {
            self.clear(&place);
        }
        self.entries.insert(place, inode);
        Ok(())
    }

    /// Makes it and its parents where they are missing.
    pub fn make_folder(&mut self, path: &[u8], owner: (u32, u32)) -> anyhow::Result<()> {
        let place = layer::clean(&self.resolve(path)?)?;
        let parents = std::iter::successors(Some(&*place), |path| Some(split(path).0))
            .take_while(|path| !path.is_empty());
        let missing: Vec<_> = parents
            .take_while(|path| {
                !self
                    .entries
                    .get(*path)
                    .is_some_and(|inode| inode.is_folder())
            })
            .collect();
        for folder in missing.into_iter().rev() {
            ensure!(
                !self.entries.contains_key(folder),
                "`/{}` is not a folder",
                shown(folder)
            );
            self.insert(
                folder.into(),
                Inode {
                    owner,
                    ..Inode::new(Kind::Folder, 0o755)
                }
                .into(),
            )?;
        }
        Ok(())
    }

    /// A file that is there keeps its owner and mode.
    pub fn write_file(
        &mut self,
        path: &str,
        content: impl Into<Vec<u8>>,
        mode: u32,
    ) -> anyhow::Result<()> {
        let (place, kind) = (self.resolve(path)?, Kind::File(content.into().into()));
        let old = self.entries.get(&place).map(|old| Inode {
            kind: kind.clone(),
            ..Inode::clone(old)
        });
        self.put(&place, old.unwrap_or_else(|| Inode::new(kind, mode)).into())
    }

    fn clear(&mut self, folder: &[u8]) {
        let inside: Vec<_> = self
            .within(folder)
            .map(|(path, _)| join(folder, path))
            .collect();
        inside
            .iter()
            .for_each(|path| drop(self.entries.remove(path)));
    }

    pub fn remove(&mut self, place: &[u8]) {
        self.clear(place);
        self.entries.remove(place);
    }

    /// Makes `place` just what `from` is in `other`, or nothing if that is nothing.
    pub fn graft(&mut self, place: &[u8], other: &Self, from: &[u8]) -> anyhow::Result<()> {
        self.remove(place);
        other
            .entries
            .get(from)
            .map(|top| self.put(place, top.clone()))
            .transpose()?;
        other
            .within(from)
            .try_for_each(|(path, inode)| self.put(&join(place, path), inode.clone()))
    }

    pub fn bytes(&self) -> u64 {
        let mut seen = std::collections::HashSet::new();
        let distinct = self
            .entries
            .values()
            .filter(|inode| Arc::strong_count(inode) == 1 || seen.insert(Arc::as_ptr(inode)));
        distinct
            .map(|inode| {
                if let Kind::File(data) = &inode.kind {
                    data.size
                } else {
                    0
                }
            })
            .sum()
    }

    /// Writes it as one tar, with each path once.
    pub fn write(&self, pipe: PipeWriter) -> io::Result<()> {
        const PIPE: usize = 1 << 20;
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, PIPE); // The usual size is only slower.
        let (mut tar, mut firsts) = (
            tar::Builder::new(BufWriter::with_capacity(PIPE / 4, pipe)),
            HashMap::new(),
        );
        for (path, inode) in &self.entries {
            let (name, mut header) = (OsStr::from_bytes(path), Header::new_gnu());
            header.set_mode(inode.mode);
            header.set_uid(inode.owner.0.into());
            header.set_gid(inode.owner.1.into());
            header.set_mtime(inode.modified);
            header.set_size(0);
            let is_shared = Arc::strong_count(inode) > 1 && matches!(inode.kind, Kind::File(_));
            if is_shared
                && let first = *firsts.entry(Arc::as_ptr(inode)).or_insert(name)
                && first != name
            {
                header.set_entry_type(EntryType::Link);
                tar.append_link(&mut header, name, first)?;
                continue;
            }
            let attributes: Vec<_> = inode
                .attributes
                .iter()
                .map(|(name, value)| (format!("SCHILY.xattr.{name}"), &**value))
                .collect();
            let mut extensions: Vec<_> = attributes
                .iter()
                .map(|(name, value)| (&**name, *value))
                .collect();
            match &inode.kind {
                Kind::File(data) => header.set_size(data.size),
                Kind::Folder => header.set_entry_type(EntryType::Directory),
                // The crate would tidy the target.
                Kind::Symlink(target) => {
                    header.set_entry_type(EntryType::Symlink);
                    extensions.extend(
                        header
                            .set_link_name_literal(target)
                            .err()
                            .map(|_| ("linkpath", &**target)),
                    );
                }
                &Kind::Special(kind, major, minor) => {
                    header.set_entry_type(kind);
                    header
                        .set_device_major(major)
                        .and(header.set_device_minor(minor))?;
                }
            }
            tar.append_pax_extensions(extensions)?;
            tar.append_data(&mut header, name, io::empty())?;
            if let Kind::File(data) = &inode.kind {
                data.send(tar.get_mut())?;
                tar.get_mut()
                    .write_all(&[0; 512][..(data.size.wrapping_neg() % 512) as usize])?;
            }
        }
        tar.into_inner()?.flush()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Words are `folder/`, `file=content`, `link>target` and `hard:target`.
    fn layer(words: &str) -> Data {
        let mut tar = tar::Builder::new(Vec::new());
        for word in words.split_whitespace() {
            let at = word.find(['=', '>', ':']).unwrap_or(word.len());
            let (name, rest, mut header) = (
                &word[..at],
                word.get(at + 1..).unwrap_or_default(),
                Header::new_gnu(),
            );
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            let (kind, content) = match word.as_bytes().get(at) {
                Some(b'>') => (EntryType::Symlink, ""),
                Some(b':') => (EntryType::Link, ""),
                _ => (EntryType::Regular, rest),
            };
            header.set_entry_type(kind);
            header.set_link_name_literal(rest).unwrap();
            header.set_size(content.len() as u64);
            header.set_cksum();
            tar.append(&header, content.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap().into()
    }

    fn written(tree: &Tree) -> Data {
        let ((mut reader, writer), mut bytes) = (io::pipe().unwrap(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| tree.write(writer).unwrap());
            io::Read::read_to_end(&mut reader, &mut bytes).unwrap();
        });
        bytes.into()
    }

    fn listed(tree: &Tree) -> String {
        let word = |(path, inode): (&[u8], &Arc<Inode>)| match &inode.kind {
            Kind::File(data) => format!("{}={}", shown(path), shown(data.to_vec().unwrap())),
            Kind::Symlink(target) => format!("{}>{}", shown(path), shown(target)),
            _ => format!("{}/", shown(path)),
        };
        tree.within(b"").map(word).collect::<Vec<_>>().join(" ")
    }

    fn stacked(layers: &[&str]) -> String {
        let mut tree = Tree::default();
        layers
            .iter()
            .try_for_each(|words| tree.apply(&layer(words)))
            .map_or_else(|error| error.to_string(), |()| listed(&tree))
    }

    #[test]
    fn layers_add_up_as_in_docker() {
        for (layers, expected) in [
            (&["a/b=1 a-b=2", ".wh.a"][..], "a-b=2"),
            (&["d/old=1", "d/new=2 d/.wh..wh..opq"], "d/ d/new=2"),
            (&["f=1", "f=2 .wh.f"], "f=2"),
            (&["d/x=1", "d=file"], "d=file"),
            (&["d=file", "d/ d/x=1"], "d/ d/x=1"),
            (&["a=1 b=2", "b:a"], "a=1 b=1"),
            (&["a=1 b:a", "a=2"], "a=2 b=1"),
            (&["a=1 b:a", ".wh.a"], "b=1"),
            (
                &["usr/lib/ lib>usr/lib", "lib/x=1"],
                "lib>usr/lib usr/ usr/lib/ usr/lib/x=1",
            ),
            (
                &["real/x=1 d>real", "d/ d/.wh..wh..opq"],
                "d/ real/ real/x=1",
            ),
            (
                &["out>../../etc out/passwd=1 /abs=2 ./"],
                "abs=2 etc/ etc/passwd=1 out>../../etc",
            ),
            (&["a/../../x=1"], "`a/../../x` leaves its root"),
            (&["b:../a"], "cannot take `b`"),
            (&["b:a"], "`b` is a hard link to `a`, which is no file"),
            (&["a>a a/x=1"], "`a` leads through over 40 links"),
            (&["f=1 f/x=2"], "`/f` is not a folder"),
        ] {
            assert_eq!(stacked(layers), expected, "{layers:?}");
        }
    }

    #[test]
    fn a_tar_that_is_cut_anywhere_is_refused() {
        let whole = layer("a=1 b=2").to_vec().unwrap();
        for length in [0, 100, 512, 513, 1024, 2048] {
            assert!(
                Tree::of(&whole[..length].to_vec().into()).is_err(),
                "{length}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn whatever_the_layers_a_tree_is_whole_and_reads_back_the_same(
            words in prop::collection::vec(r"([ab]/){0,2}([ab](/|=[0-9]|>/?(\.\./)?[ab]|:[ab])|\.wh\.([ab]|\.wh\.\.opq))", 0..24),
        ) {
            let mut tree = Tree::default();
            words.chunks(2).for_each(|some| drop(tree.apply(&layer(&some.join(" ")))));
            for (path, _) in tree.within(b"") {
                let folder = split(path).0;
                prop_assert!(folder.is_empty() || tree.entry(folder).unwrap().is_folder());
            }
            prop_assert_eq!(listed(&Tree::of(&written(&tree)).unwrap()), listed(&tree));
        }
    }
}

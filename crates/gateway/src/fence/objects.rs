//! Git's objects, read out of packs into memory.
//!
//! A pack is hostile. An object is only ever found by the hash of its content, so a pack can
//! withhold an object but cannot pass one off as another.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use aws_lc_rs::digest;
use bytes::Bytes;

use super::pack::{self, EntryHeader, PackError};

const MAX_ENTRIES: u32 = 500_000;
/// The most bytes of objects that are kept in memory.
const MAX_KEPT: usize = 128 << 20;
/// The most bytes that are inflated, whether or not they are kept.
const MAX_INFLATED: usize = 2 << 30;
const MAX_SMALL_FILE: usize = 64 * 1024;

// The type codes of a pack's entries.
const COMMIT: u8 = 1;
const TREE: u8 = 2;
const BLOB: u8 = 3;
const TAG: u8 = 4;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;

const FILE_TYPE_BITS: u32 = 0o170_000;
const TREE_MODE: u32 = 0o040_000;

/// An object's hash, in lower-case hexadecimal.
pub type Id = String;

pub fn is_id(text: &str) -> bool {
    Format::of(text).is_some()
}

/// Each message is about a push, and completes "the push cannot be checked, because …".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ObjectError {
    #[error("it has a malformed {0}")]
    Malformed(&'static str),
    #[error("it has too many {0}; push it in smaller steps")]
    TooMany(&'static str),
    #[error("the object {0} is neither in it nor at the forge; try `git push --no-thin`")]
    Missing(Id),
}

impl From<PackError> for ObjectError {
    fn from(error: PackError) -> Self {
        match error {
            PackError::Malformed => Self::Malformed("pack"),
            PackError::TooLarge => Self::TooMany("bytes once it is unpacked"),
        }
    }
}

/// The hash function of a repository.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Sha1,
    Sha256,
}

impl Format {
    /// The format that `id` belongs to, if it is an object's id at all.
    pub fn of(id: &str) -> Option<Self> {
        if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        match id.len() {
            40 => Some(Self::Sha1),
            64 => Some(Self::Sha256),
            _ => None,
        }
    }

    fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &digest::SHA256,
        }
    }

    fn hash_length(self) -> usize {
        self.algorithm().output_len()
    }
}

/// Which of a pack's objects stay in memory.
#[derive(Debug, Clone, Copy)]
pub enum KeptObjects {
    CommitsAndTrees,
    SmallFiles,
}

/// What a name in a tree stands for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub mode: u32,
    pub id: Id,
}

impl Entry {
    pub fn is_tree(&self) -> bool {
        self.mode & FILE_TYPE_BITS == TREE_MODE
    }
}

pub type Tree = BTreeMap<Vec<u8>, Entry>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Commit,
    Tree,
    Blob,
    Tag,
}

impl Kind {
    /// The word that is hashed into an object's id.
    fn name(self) -> &'static str {
        match self {
            Self::Commit => "commit",
            Self::Tree => "tree",
            Self::Blob => "blob",
            Self::Tag => "tag",
        }
    }
}

#[derive(Clone)]
struct Object {
    kind: Kind,
    data: Bytes,
}

/// The two ways in which a delta can name its base.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Address {
    Id(Id),
    Offset { pack: usize, offset: usize },
}

struct Delta {
    /// Where the delta itself is, since the object that it makes may be another's base.
    address: Address,
    compressed: Bytes,
    /// The size of the delta once it is inflated.
    size: usize,
}

/// The objects of any number of packs.
pub struct Objects {
    format: Format,
    keep: KeptObjects,
    known: HashMap<Id, Object>,
    /// Deltas by the base that they wait for. In a thin pack, that may come in a later pack.
    waiting: HashMap<Address, Vec<Delta>>,
    packs: usize,
    /// What is left of [`MAX_KEPT`].
    memory_budget: usize,
    /// What is left of [`MAX_INFLATED`].
    inflate_budget: usize,
}

impl Objects {
    pub fn new(format: Format, keep: KeptObjects) -> Self {
        Self {
            format,
            keep,
            known: HashMap::new(),
            waiting: HashMap::new(),
            packs: 0,
            memory_budget: MAX_KEPT,
            inflate_budget: MAX_INFLATED,
        }
    }

    pub fn add_pack(&mut self, bytes: &Bytes) -> Result<(), ObjectError> {
        self.packs += 1;
        let mut rest: &[u8] = bytes;
        let count = pack::read_header(&mut rest)?;
        if count > MAX_ENTRIES {
            return Err(ObjectError::TooMany("objects"));
        }

        let mut objects = Vec::new();
        for _ in 0..count {
            let offset = bytes.len() - rest.len();
            let header = pack::read_entry_header(&mut rest)?;
            pack::spend(&mut self.inflate_budget, header.size)?;
            if matches!(header.type_code, OFFSET_DELTA | REF_DELTA) {
                self.read_delta(bytes, offset, &header, &mut rest)?;
            } else if let Some(object) = self.read_object(&header, &mut rest)? {
                objects.push((self.address_at(offset), object));
            }
        }
        // Only the checksum may follow, which the forge verifies.
        if rest.len() != self.format.hash_length() {
            return Err(PackError::Malformed.into());
        }
        Ok(self.resolve(objects)?)
    }

    /// The address of the entry at `offset` in the pack that is being read.
    fn address_at(&self, offset: usize) -> Address {
        Address::Offset {
            pack: self.packs,
            offset,
        }
    }

    /// Reads an entry that is no delta. Returns its object if that is of a kind to be kept.
    fn read_object(
        &mut self,
        header: &EntryHeader,
        rest: &mut &[u8],
    ) -> Result<Option<Object>, PackError> {
        let kind = match header.type_code {
            COMMIT => Kind::Commit,
            TREE => Kind::Tree,
            BLOB => Kind::Blob,
            TAG => Kind::Tag,
            _ => return Err(PackError::Malformed),
        };
        let is_kept = match self.keep {
            KeptObjects::CommitsAndTrees => matches!(kind, Kind::Commit | Kind::Tree),
            KeptObjects::SmallFiles => kind == Kind::Blob && header.size <= MAX_SMALL_FILE,
        };
        if !is_kept {
            pack::inflate(rest, header.size, &mut io::sink())?;
            return Ok(None);
        }

        pack::spend(&mut self.memory_budget, header.size)?;
        let mut data = Vec::with_capacity(header.size);
        pack::inflate(rest, header.size, &mut data)?;
        Ok(Some(Object {
            kind,
            data: data.into(),
        }))
    }

    /// Reads the delta whose entry starts at `offset` in `bytes`, and sets it aside for its base.
    fn read_delta(
        &mut self,
        bytes: &Bytes,
        offset: usize,
        header: &EntryHeader,
        rest: &mut &[u8],
    ) -> Result<(), PackError> {
        let base = if header.type_code == REF_DELTA {
            let id = pack::take(rest, self.format.hash_length())?;
            Address::Id(hex::encode(id))
        } else {
            let distance = pack::read_distance(rest)?;
            self.address_at(offset.checked_sub(distance).ok_or(PackError::Malformed)?)
        };

        // Only inflating the delta shows where it ends.
        let start = bytes.len() - rest.len();
        pack::inflate(rest, header.size, &mut io::sink())?;
        let end = bytes.len() - rest.len();

        let delta = Delta {
            address: self.address_at(offset),
            compressed: bytes.slice(start..end),
            size: header.size,
        };
        self.waiting.entry(base).or_default().push(delta);
        Ok(())
    }

    /// Records the `ready` objects, and applies every delta whose base is now known.
    fn resolve(&mut self, mut ready: Vec<(Address, Object)>) -> Result<(), PackError> {
        for base in self.waiting.keys() {
            if let Address::Id(id) = base
                && let Some(object) = self.known.get(id)
            {
                ready.push((base.clone(), object.clone()));
            }
        }

        while let Some((address, object)) = ready.pop() {
            let id = self.id_of(&object);
            for base in [address, Address::Id(id.clone())] {
                let deltas = self.waiting.remove(&base).unwrap_or_default();
                for delta in deltas {
                    let built = self.apply(&delta, &object)?;
                    ready.push((delta.address, built));
                }
            }
            self.known.insert(id, object);
        }
        Ok(())
    }

    fn apply(&mut self, delta: &Delta, base: &Object) -> Result<Object, PackError> {
        pack::spend(&mut self.memory_budget, delta.size)?;
        let mut instructions = Vec::with_capacity(delta.size);
        pack::inflate(&mut &delta.compressed[..], delta.size, &mut instructions)?;
        let data = pack::apply_delta(&base.data, &instructions, &mut self.memory_budget)?;
        Ok(Object {
            kind: base.kind,
            data: data.into(),
        })
    }

    fn id_of(&self, object: &Object) -> Id {
        let mut hash = digest::Context::new(self.format.algorithm());
        hash.update(format!("{} {}\0", object.kind.name(), object.data.len()).as_bytes());
        hash.update(&object.data);
        hex::encode(hash.finish())
    }

    pub fn has(&self, id: &str) -> bool {
        self.known.contains_key(id)
    }

    fn get(&self, id: &str, kind: Kind) -> Result<&[u8], ObjectError> {
        let object = self
            .known
            .get(id)
            .ok_or_else(|| ObjectError::Missing(id.to_owned()))?;
        if object.kind != kind {
            return Err(ObjectError::Malformed(kind.name()));
        }
        Ok(&object.data[..])
    }

    /// The content of a file, if it is short text.
    pub fn text(&self, id: &str) -> Option<String> {
        let data = self.get(id, Kind::Blob).ok()?;
        if data.len() > MAX_SMALL_FILE {
            return None;
        }
        String::from_utf8(data.to_vec()).ok()
    }

    /// The commits that known ones build on, and that are not known themselves.
    pub fn missing_parents(&self) -> BTreeSet<Id> {
        let commits = self
            .known
            .values()
            .filter(|object| object.kind == Kind::Commit);
        let parents = commits.flat_map(|commit| headers(&commit.data, "parent"));
        parents
            .filter(|id| Format::of(id) == Some(self.format) && !self.has(id))
            .collect()
    }

    /// The top folder of a commit.
    pub fn root(&self, commit: &str) -> Result<Entry, ObjectError> {
        let trees = headers(self.get(commit, Kind::Commit)?, "tree");
        // Of two `tree` headers git would take the first, and a forge's parser may take the last.
        match &trees[..] {
            [id] if Format::of(id) == Some(self.format) => Ok(Entry {
                mode: TREE_MODE,
                id: id.clone(),
            }),
            _ => Err(ObjectError::Malformed("commit")),
        }
    }

    /// Reads a tree. It refuses one in which two programs could find different files at one path.
    pub fn tree(&self, id: &str) -> Result<Tree, ObjectError> {
        let mut rest = self.get(id, Kind::Tree)?;
        let mut tree = Tree::new();
        while !rest.is_empty() {
            let (name, entry) =
                read_tree_entry(&mut rest, self.format).ok_or(ObjectError::Malformed("tree"))?;
            let is_plain_name = !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/');
            if !is_plain_name || tree.insert(name, entry).is_some() {
                return Err(ObjectError::Malformed("tree"));
            }
        }
        Ok(tree)
    }
}

/// The values of all of a commit's headers that have this name, in lower case.
fn headers(commit: &[u8], name: &str) -> Vec<String> {
    let mut values = Vec::new();
    for line in commit
        .split(|&byte| byte == b'\n')
        .take_while(|line| !line.is_empty())
    {
        // This is more lenient about spaces than git is, to see whatever another parser might.
        let line = String::from_utf8_lossy(line);
        let mut words = line.split_whitespace();
        if words.next() == Some(name) {
            values.push(words.next().unwrap_or_default().to_ascii_lowercase());
        }
    }
    values
}

fn read_tree_entry(rest: &mut &[u8], format: Format) -> Option<(Vec<u8>, Entry)> {
    let mode = str::from_utf8(take_until(rest, b' ')?).ok()?;
    let mode = u32::from_str_radix(mode, 8).ok()?;
    let name = take_until(rest, 0)?.to_vec();
    let id = hex::encode(pack::take(rest, format.hash_length()).ok()?);
    Some((name, Entry { mode, id }))
}

/// Returns what comes before `delimiter`, and moves `rest` past both.
fn take_until<'a>(rest: &mut &'a [u8], delimiter: u8) -> Option<&'a [u8]> {
    let length = memchr::memchr(delimiter, rest)?;
    let (taken, after) = rest.split_at(length);
    *rest = &after[1..];
    Some(taken)
}

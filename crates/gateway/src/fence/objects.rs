//! Reads git's objects out of packs, in memory. gitformat-pack(5) has the format.
//!
//! A pack is hostile. An object is only ever found by the hash of its content, so a pack can withhold an object but
//! cannot pass one off as another. Every size that a pack states is checked against a budget before it is believed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Read, Write};

use aws_lc_rs::digest;
use bytes::Bytes;
use flate2::bufread::ZlibDecoder;

const MAX_ENTRIES: u32 = 500_000;
/// The most bytes of objects that are kept, and the most that are decompressed.
const MAX_KEPT: usize = 128 << 20;
const MAX_INFLATED: usize = 2 << 30;
const MAX_SMALL_FILE: usize = 64 * 1024;

const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;
const FILE_TYPE_BITS: u32 = 0o170_000;
const TREE_MODE: u32 = 0o040_000;

/// An object's hash, in lower-case hexadecimal.
pub type Id = String;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ObjectError {
    #[error("it has a malformed {0}")]
    Malformed(&'static str),
    #[error("it has too many {0}; push it in smaller steps")]
    TooMany(&'static str),
    #[error("the object {0} is neither in it nor at the forge; try `git push --no-thin`")]
    Missing(Id),
}

const BAD_PACK: ObjectError = ObjectError::Malformed("pack");
const TOO_LARGE: ObjectError = ObjectError::TooMany("bytes once it is unpacked");

/// The hash function of a repository.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Sha1,
    Sha256,
}

impl Format {
    pub fn of(id: &str) -> Option<Self> {
        match id.len() {
            _ if !id.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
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
pub enum Keep {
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

#[derive(Clone)]
struct Object {
    /// `commit`, `tree`, `blob` or `tag`.
    kind: &'static str,
    data: Bytes,
}

/// The two ways in which a delta can name its base.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Address {
    Id(Id),
    Offset { pack: usize, offset: usize },
}

struct Delta {
    address: Address,
    compressed: Bytes,
    size: usize,
}

pub struct Objects {
    format: Format,
    keep: Keep,
    known: HashMap<Id, Object>,
    /// Deltas whose base has not been seen. The base of a thin pack's delta may come in a later pack.
    waiting: HashMap<Address, Vec<Delta>>,
    packs: usize,
    room: usize,
    left_to_inflate: usize,
}

impl Objects {
    pub fn new(format: Format, keep: Keep) -> Self {
        Self {
            format,
            keep,
            known: HashMap::new(),
            waiting: HashMap::new(),
            packs: 0,
            room: MAX_KEPT,
            left_to_inflate: MAX_INFLATED,
        }
    }

    pub fn add_pack(&mut self, pack: &Bytes) -> Result<(), ObjectError> {
        self.packs += 1;
        let mut rest: &[u8] = pack;
        if take(&mut rest, 8)? != b"PACK\0\0\0\x02" {
            return Err(BAD_PACK);
        }
        let count = take(&mut rest, 4)?
            .iter()
            .fold(0, |sum: u32, &byte| (sum << 8) | u32::from(byte));
        if count > MAX_ENTRIES {
            return Err(ObjectError::TooMany("objects"));
        }
        let mut whole = Vec::new();
        for _ in 0..count {
            whole.extend(self.read_entry(pack, &mut rest)?);
        }
        // Only the checksum may follow, which the forge verifies.
        if rest.len() != self.format.hash_length() {
            return Err(BAD_PACK);
        }
        self.resolve(whole)
    }

    /// Reads the entry at the start of `rest`. Returns its object if that is kept and is no delta.
    fn read_entry(
        &mut self,
        pack: &Bytes,
        rest: &mut &[u8],
    ) -> Result<Option<(Address, Object)>, ObjectError> {
        let offset = pack.len() - rest.len();
        let address = Address::Offset {
            pack: self.packs,
            offset,
        };
        let first = take_byte(rest)?;
        let code = (first >> 4) & 0b111;
        let high_bits = if first & 0x80 == 0 {
            0
        } else {
            read_size(rest)?
        };
        let size = (high_bits << 4) | usize::from(first & 0x0f);
        spend(&mut self.left_to_inflate, size)?;

        let kind = match code {
            1 => "commit",
            2 => "tree",
            3 => "blob",
            4 => "tag",
            OFFSET_DELTA | REF_DELTA => {
                let base = if code == REF_DELTA {
                    Address::Id(hex::encode(take(rest, self.format.hash_length())?))
                } else {
                    let offset = offset.checked_sub(read_distance(rest)?).ok_or(BAD_PACK)?;
                    Address::Offset {
                        pack: self.packs,
                        offset,
                    }
                };
                let start = pack.len() - rest.len();
                inflate(rest, size, &mut io::sink())?;
                let compressed = pack.slice(start..pack.len() - rest.len());
                self.waiting.entry(base).or_default().push(Delta {
                    address,
                    compressed,
                    size,
                });
                return Ok(None);
            }
            _ => return Err(BAD_PACK),
        };
        let is_kept = match self.keep {
            Keep::CommitsAndTrees => matches!(kind, "commit" | "tree"),
            Keep::SmallFiles => kind == "blob" && size <= MAX_SMALL_FILE,
        };
        if !is_kept {
            inflate(rest, size, &mut io::sink())?;
            return Ok(None);
        }
        spend(&mut self.room, size)?;
        let mut data = Vec::with_capacity(size);
        inflate(rest, size, &mut data)?;
        Ok(Some((
            address,
            Object {
                kind,
                data: data.into(),
            },
        )))
    }

    /// Records these objects, and applies every delta whose base is now known.
    fn resolve(&mut self, mut ready: Vec<(Address, Object)>) -> Result<(), ObjectError> {
        for base in self.waiting.keys() {
            if let Address::Id(id) = base
                && let Some(object) = self.known.get(id)
            {
                ready.push((base.clone(), object.clone()));
            }
        }
        while let Some((address, object)) = ready.pop() {
            let id = self.id_of(&object);
            let mut deltas = self.waiting.remove(&address).unwrap_or_default();
            deltas.extend(
                self.waiting
                    .remove(&Address::Id(id.clone()))
                    .unwrap_or_default(),
            );
            for delta in deltas {
                spend(&mut self.room, delta.size)?;
                let mut instructions = Vec::with_capacity(delta.size);
                inflate(&mut &delta.compressed[..], delta.size, &mut instructions)?;
                let data = apply_delta(&object.data, &instructions, &mut self.room)?;
                ready.push((
                    delta.address,
                    Object {
                        kind: object.kind,
                        data: data.into(),
                    },
                ));
            }
            self.known.insert(id, object);
        }
        Ok(())
    }

    fn id_of(&self, object: &Object) -> Id {
        let mut hash = digest::Context::new(self.format.algorithm());
        hash.update(format!("{} {}\0", object.kind, object.data.len()).as_bytes());
        hash.update(&object.data);
        hex::encode(hash.finish())
    }

    pub fn has(&self, id: &str) -> bool {
        self.known.contains_key(id)
    }

    fn get(&self, id: &str, kind: &'static str) -> Result<&[u8], ObjectError> {
        let object = self
            .known
            .get(id)
            .ok_or_else(|| ObjectError::Missing(id.to_owned()))?;
        if object.kind != kind {
            return Err(ObjectError::Malformed(kind));
        }
        Ok(&object.data[..])
    }

    /// The content of a file, if it is short text.
    pub fn text(&self, id: &str) -> Option<String> {
        let data = self
            .get(id, "blob")
            .ok()
            .filter(|data| data.len() <= MAX_SMALL_FILE)?;
        String::from_utf8(data.to_vec()).ok()
    }

    /// The commits that known ones build on, and that are not known themselves.
    pub fn missing_parents(&self) -> BTreeSet<Id> {
        let commits = self.known.values().filter(|object| object.kind == "commit");
        let parents = commits.flat_map(|commit| headers(&commit.data, "parent"));
        parents
            .filter(|id| Format::of(id) == Some(self.format) && !self.has(id))
            .collect()
    }

    /// The top folder of a commit.
    pub fn root(&self, commit: &str) -> Result<Entry, ObjectError> {
        // Of two `tree` headers git would take the first, and a forge's own parser may take the last.
        match &headers(self.get(commit, "commit")?, "tree")[..] {
            [id] if Format::of(id) == Some(self.format) => Ok(Entry {
                mode: TREE_MODE,
                id: id.clone(),
            }),
            _ => Err(ObjectError::Malformed("commit")),
        }
    }

    /// Refuses a tree in which two programs could find different files at one path.
    pub fn tree(&self, id: &str) -> Result<Tree, ObjectError> {
        let mut rest = self.get(id, "tree")?;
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
        // This is more lenient about spaces than git is, so that it sees whatever another parser might.
        let line = String::from_utf8_lossy(line);
        let mut words = line.split_whitespace();
        if words.next() == Some(name) {
            values.push(words.next().unwrap_or_default().to_ascii_lowercase());
        }
    }
    values
}

fn read_tree_entry(rest: &mut &[u8], format: Format) -> Option<(Vec<u8>, Entry)> {
    let mode_length = memchr::memchr(b' ', rest)?;
    let mode = &take(rest, mode_length + 1).ok()?[..mode_length];
    let mode = u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?;
    let name_length = memchr::memchr(0, rest)?;
    let name = take(rest, name_length + 1).ok()?[..name_length].to_vec();
    let id = hex::encode(take(rest, format.hash_length()).ok()?);
    Some((name, Entry { mode, id }))
}

fn spend(budget: &mut usize, amount: usize) -> Result<(), ObjectError> {
    *budget = budget.checked_sub(amount).ok_or(TOO_LARGE)?;
    Ok(())
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], ObjectError> {
    let (taken, after) = rest.split_at_checked(length).ok_or(BAD_PACK)?;
    *rest = after;
    Ok(taken)
}

fn take_byte(rest: &mut &[u8]) -> Result<u8, ObjectError> {
    Ok(take(rest, 1)?[0])
}

/// Reads a number that has seven bits in each byte, with the lowest first.
fn read_size(rest: &mut &[u8]) -> Result<usize, ObjectError> {
    let mut size = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = take_byte(rest)?;
        size |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Ok(size);
        }
    }
    Err(TOO_LARGE)
}

/// Reads how far before a delta its base starts.
fn read_distance(rest: &mut &[u8]) -> Result<usize, ObjectError> {
    let mut distance = 0;
    for _ in 0..5 {
        let byte = take_byte(rest)?;
        distance = (distance << 7) | usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Ok(distance);
        }
        distance += 1;
    }
    Err(BAD_PACK)
}

/// Decompresses the zlib stream at the start of `rest`, which must hold exactly `size` bytes.
fn inflate(rest: &mut &[u8], size: usize, to: &mut impl Write) -> Result<(), ObjectError> {
    let size = size as u64;
    match io::copy(&mut ZlibDecoder::new(rest).take(size + 1), to) {
        Ok(copied) if copied == size => Ok(()),
        _ => Err(BAD_PACK),
    }
}

/// Reads an operand of a delta's copy instruction. Each bit of `present` says whether that byte of it is stored.
fn read_operand(rest: &mut &[u8], present: u8) -> Result<usize, ObjectError> {
    let mut value = 0;
    for index in 0..4 {
        if present & (1 << index) != 0 {
            value |= usize::from(take_byte(rest)?) << (8 * index);
        }
    }
    Ok(value)
}

fn apply_delta(base: &[u8], mut rest: &[u8], room: &mut usize) -> Result<Vec<u8>, ObjectError> {
    if read_size(&mut rest)? != base.len() {
        return Err(BAD_PACK);
    }
    let size = read_size(&mut rest)?;
    spend(room, size)?;
    let mut result = Vec::with_capacity(size);
    while !rest.is_empty() {
        let piece = match take_byte(&mut rest)? {
            0 => return Err(BAD_PACK),
            length @ 1..0x80 => take(&mut rest, usize::from(length))?,
            copy => {
                let start = read_operand(&mut rest, copy & 0x0f)?;
                let length = match read_operand(&mut rest, (copy >> 4) & 0b111)? {
                    0 => 0x10000,
                    length => length,
                };
                base.get(start..start + length).ok_or(BAD_PACK)?
            }
        };
        if result.len() + piece.len() > size {
            return Err(BAD_PACK);
        }
        result.extend_from_slice(piece);
    }
    if result.len() != size {
        return Err(BAD_PACK);
    }
    Ok(result)
}

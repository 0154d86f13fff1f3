//! Searches files and a guest's RAM from the host, for text that must or must not be there.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::skip;

/// Firecracker maps a guest's RAM in pieces of at least this size.
const SMALLEST_RAM_MAPPING: u64 = 2 << 20;
/// RAM is read in chunks of this size.
const CHUNK: u64 = 16 << 20;
/// Chunks overlap by this many bytes, so that a text which spans two is found.
const OVERLAP: u64 = 256;

/// Whether `bytes` contain `text`.
pub fn contains_text(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// The regular files at any depth below `path`, or `path` itself if it is one.
pub fn files_below(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.to_owned()];
    }
    let Ok(entries) = std::fs::read_dir(path) else {
        return Vec::new();
    };
    entries
        .flatten()
        .flat_map(|entry| files_below(&entry.path()))
        .collect()
}

/// Which of `texts` are in the allocated parts of a sparse file.
pub fn found_on_disk<const N: usize>(path: &Path, texts: [&str; N]) -> [bool; N] {
    use rustix::fs::SeekFrom::{Data, Hole};

    let file = File::open(path).unwrap();
    let mut found = [false; N];
    let mut end = 0;
    while let Ok(start) = rustix::fs::seek(&file, Data(end)) {
        end = rustix::fs::seek(&file, Hole(start)).unwrap();
        let mut bytes = vec![0; (end - start).try_into().unwrap()];
        file.read_exact_at(&mut bytes, start).unwrap();
        mark_found(&mut found, &bytes, &texts);
    }
    found
}

/// Which of two texts are in the RAM of the guest that the process `vmm` runs.
///
/// The first text is one that is expected there, and the second one that is not. Where the host
/// forbids the search, it is skipped and gives that expected result.
pub fn found_in_ram(vmm: u32, texts: [&str; 2]) -> [bool; 2] {
    let Ok(mut memory) = File::open(format!("/proc/{vmm}/mem")) else {
        skip("the scan of the guest's RAM; kernel.yama.ptrace_scope forbids it");
        return [true, false];
    };
    let maps = std::fs::read_to_string(format!("/proc/{vmm}/maps")).unwrap();

    let mut found = [false; 2];
    let mut bytes = Vec::new();
    for Range { start, end } in maps.lines().filter_map(writable_mapping) {
        if end - start < SMALLEST_RAM_MAPPING {
            continue;
        }
        for offset in (start..end).step_by(CHUNK.try_into().unwrap()) {
            let length = (CHUNK + OVERLAP).min(end - offset);
            bytes.clear();
            memory.seek(SeekFrom::Start(offset)).unwrap();
            (&memory).take(length).read_to_end(&mut bytes).unwrap();
            mark_found(&mut found, &bytes, &texts);
        }
    }
    found
}

/// The addresses in a line of `/proc/PID/maps`, if the mapping is private and writable.
fn writable_mapping(line: &str) -> Option<Range<u64>> {
    let (addresses, _) = line.split_once(" rw-p")?;
    let (start, end) = addresses.split_once('-')?;
    let start = u64::from_str_radix(start, 16).ok()?;
    let end = u64::from_str_radix(end, 16).ok()?;
    Some(start..end)
}

/// Sets the flag of each text that `bytes` contain.
fn mark_found(found: &mut [bool], bytes: &[u8], texts: &[&str]) {
    for (is_found, text) in found.iter_mut().zip(texts) {
        *is_found = *is_found || contains_text(bytes, text);
    }
}

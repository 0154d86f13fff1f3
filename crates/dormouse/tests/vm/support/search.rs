//! Searches a guest's RAM from the host.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use super::{holds, skip};

/// Searches each of `ranges` in `file`.
fn found_in(file: &mut File, ranges: Vec<(u64, u64)>, texts: [&str; 2]) -> [bool; 2] {
    const STEP: u64 = 16 << 20;
    let (mut found, mut bytes) = ([false; 2], Vec::new());
    for (start, end) in ranges {
        for at in (start..end).step_by(STEP.try_into().unwrap()) {
            bytes.clear();
            file.seek(SeekFrom::Start(at)).unwrap();
            file.take((STEP + 256).min(end - at))
                .read_to_end(&mut bytes)
                .unwrap();
            found = [0, 1].map(|index| found[index] || holds(&bytes, texts[index]));
        }
    }
    found
}

/// Firecracker maps the guest's RAM in pieces of 2 MiB or more, so every writable mapping that large is searched.
pub fn found_in_ram(vmm: u32, texts: [&str; 2]) -> [bool; 2] {
    let Ok(mut memory) = File::open(format!("/proc/{vmm}/mem")) else {
        skip("the scan of the guest's RAM; kernel.yama.ptrace_scope forbids it");
        return [true, false];
    };
    let maps = std::fs::read_to_string(format!("/proc/{vmm}/maps")).unwrap();
    let range = |line: &str| {
        let (start, end) = line.split_once(" rw-p")?.0.split_once('-')?;
        Some((
            u64::from_str_radix(start, 16).ok()?,
            u64::from_str_radix(end, 16).ok()?,
        ))
        .filter(|(start, end)| end - start >= 2 << 20)
    };
    found_in(&mut memory, maps.lines().filter_map(range).collect(), texts)
}

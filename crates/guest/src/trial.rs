//! RAM and a disk whose content the host can check, to see whether a VMM's snapshots are whole.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::Advice;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const WORDS: usize = 512 * 1024;
const DISK: &str = "/dev/vda";
const WORDS_ON_DISK: usize = 8 * 1024;

static RAM: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Changes every word of the RAM and the disk by `number`, so 0 changes none. Returns the checksum
/// of them all.
///
/// It blocks. The disk is written raw, so no file system may be mounted on it.
pub fn stir(number: u64) -> io::Result<u64> {
    let mut ram = RAM.lock();
    ram.resize(WORDS, 0);
    let disk = File::options().read(true).write(true).open(DISK)?;
    if number != 0 {
        for (position, word) in (1u64..).zip(ram.iter_mut()) {
            *word = word.wrapping_add(number.wrapping_mul(position));
        }
        let bytes: Vec<u8> = ram[..WORDS_ON_DISK]
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect();
        disk.write_all_at(&bytes, 0)?;
        disk.sync_all()?;
    }

    let mut hasher = DefaultHasher::new();
    ram.hash(&mut hasher);
    read_past_the_cache(&disk)?.hash(&mut hasher);
    visit_every_cpu()?.hash(&mut hasher);
    Ok(hasher.finish())
}

fn read_past_the_cache(disk: &File) -> io::Result<Vec<u8>> {
    rustix::fs::fadvise(disk, 0, None, Advice::DontNeed)?;
    let mut bytes = vec![0; WORDS_ON_DISK * size_of::<u64>()];
    disk.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// Runs this thread on each CPU, and returns how many there are.
fn visit_every_cpu() -> io::Result<u32> {
    let all = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| all.is_set(cpu)) {
        let mut one = CpuSet::new();
        one.set(cpu);
        sched_setaffinity(None, &one)?;
    }
    sched_setaffinity(None, &all)?;
    Ok(all.count())
}

//! RAM whose content the host can check, to see whether a VMM's snapshots are whole.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, PoisonError};

const WORDS: usize = 512 * 1024;

static RAM: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// Changes every word by `number`, so 0 changes none. Returns the checksum of them all.
pub fn stir(number: u64) -> u64 {
    let mut ram = RAM.lock().unwrap_or_else(PoisonError::into_inner);
    ram.resize(WORDS, 0);
    for (place, word) in (1u64..).zip(ram.iter_mut()).filter(|_| number != 0) {
        *word = word.wrapping_add(number.wrapping_mul(place));
    }
    let mut hasher = DefaultHasher::new();
    ram.hash(&mut hasher);
    hasher.finish()
}

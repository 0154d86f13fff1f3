//! A flag on disk that is set while a log has entries only in RAM. A server that starts and finds
//! it set knows that some were lost.
//!
//! The flag is one byte that is overwritten in place, so it needs no room on a full disk, and never
//! vanishes under a backup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

const FILE: &str = "busy";

pub fn is_set(folder: &Path) -> bool {
    fs::read(folder.join(FILE)).is_ok_and(|content| content == b"1")
}

pub fn set(folder: &Path) -> io::Result<()> {
    store(folder, b"1")
}

pub fn clear(folder: &Path) -> io::Result<()> {
    store(folder, b"0")
}

fn store(folder: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .open(folder.join(FILE))?;
    file.write_all_at(content, 0)
}

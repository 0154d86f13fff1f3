//! A flag on disk that is set while a log has entries only in RAM. A server that finds it set knows that some were lost.
//!
//! It is one byte that is overwritten in place, so it needs no room on a full disk, and never vanishes under a backup.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

const FILE: &str = "busy";

pub fn is_set(folder: &Path) -> bool {
    fs::read(folder.join(FILE)).is_ok_and(|content| content == b"1")
}

pub fn store(folder: &Path, is_busy: bool) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .open(folder.join(FILE))?;
    file.write_all_at(if is_busy { b"1" } else { b"0" }, 0)
}

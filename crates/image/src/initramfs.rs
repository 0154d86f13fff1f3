//! The initramfs: an init and the kernel's modules.
//!
//! It is made at each start, so a cold boot always gets the running release's init.

use std::io::{self, Cursor};

use cpio::NewcBuilder;

use crate::Kernel;
use crate::kernel::{MODULES, OPTIONAL};

/// The guest's init: `embedded`, unless a test has named one for another kind of processor.
pub fn guest_init(embedded: &[u8]) -> io::Result<Vec<u8>> {
    match dormouse_arch::foreign_init() {
        Some(path) => fs_err::read(path),
        None => Ok(embedded.to_vec()),
    }
}

/// Not compressed: unpacking would cost more at every boot than reading it does.
pub fn initramfs(init: &[u8], kernel: &Kernel) -> io::Result<Vec<u8>> {
    let mut entries = vec![("init".to_owned(), 0o100_755, init.to_vec())];
    for folder in [MODULES, OPTIONAL] {
        entries.push((folder.to_owned(), 0o040_755, Vec::new()));
        for path in kernel.files(folder).unwrap_or_default() {
            let name = format!(
                "{folder}/{}",
                path.file_name().unwrap_or_default().display()
            );
            entries.push((name, 0o100_644, fs_err::read(path)?));
        }
    }
    let entries = entries
        .into_iter()
        .map(|(name, mode, bytes)| (NewcBuilder::new(&name).mode(mode), Cursor::new(bytes)));
    cpio::write_cpio(entries, Vec::new())
}

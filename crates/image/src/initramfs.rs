//! The initramfs: an init and the kernel's modules. It is made at each start, so a cold boot always gets today's init.

use std::io::{self, Cursor};

use cpio::NewcBuilder;

use crate::Kernel;
use crate::kernel::{MODULES, OPTIONAL};

/// Our PID 1, built by `build.rs`.
const GUEST_INIT: &[u8] = include_bytes!(env!("GUEST_INIT"));

pub fn guest_init() -> io::Result<Vec<u8>> {
    dormouse_arch::foreign_init().map_or_else(|| Ok(GUEST_INIT.into()), fs_err::read)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn init_needs_no_dynamic_loader() {
        const PT_LOAD: u8 = 1;
        const PT_INTERP: u8 = 3;
        let field =
            |at: usize| usize::from(u16::from_le_bytes([GUEST_INIT[at], GUEST_INIT[at + 1]]));
        let kinds: Vec<_> = (0..field(0x38))
            .map(|index| GUEST_INIT[field(0x20) + index * field(0x36)])
            .collect();
        assert!(
            kinds.contains(&PT_LOAD) && !kinds.contains(&PT_INTERP),
            "{kinds:?}"
        );
    }
}

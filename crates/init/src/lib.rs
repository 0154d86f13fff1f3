//! The guest's init, as bytes. Only the binary depends on this crate, and hands them down.

/// The static program that `build.rs` builds from `crates/guest`.
pub static GUEST_INIT: &[u8] = include_bytes!(env!("GUEST_INIT"));

#[cfg(test)]
mod tests {
    use super::*;

    // Offsets in an ELF header, of the fields that describe the table of segments.
    const TABLE_OFFSET: usize = 0x20;
    const ENTRY_SIZE: usize = 0x36;
    const ENTRY_COUNT: usize = 0x38;

    const PT_LOAD: u8 = 1;
    const PT_INTERP: u8 = 3;

    fn field(offset: usize) -> usize {
        u16::from_le_bytes([GUEST_INIT[offset], GUEST_INIT[offset + 1]]).into()
    }

    #[test]
    fn init_needs_no_dynamic_loader() {
        let kinds: Vec<u8> = (0..field(ENTRY_COUNT))
            .map(|index| GUEST_INIT[field(TABLE_OFFSET) + index * field(ENTRY_SIZE)])
            .collect();
        assert!(kinds.contains(&PT_LOAD), "{kinds:?}");
        assert!(!kinds.contains(&PT_INTERP), "{kinds:?}");
    }
}

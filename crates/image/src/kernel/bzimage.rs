//! Takes the ELF kernel out of an x86 bzImage. Booting that directly skips the firmware and the
//! decompressor.

use anyhow::{Context, ensure};

// Offsets in the header of the x86 boot protocol.
const SETUP_SECTORS: usize = 0x1F1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24C;

const SECTOR_BYTES: usize = 512;
const LZ4_LEGACY_MAGIC: &[u8] = &[0x02, 0x21, 0x4C, 0x18];
const LZ4_BLOCK_BYTES: usize = 8 << 20;

pub fn extract_elf(image: &[u8]) -> anyhow::Result<Vec<u8>> {
    let payload = find_payload(image).context("the kernel is not a bzImage")?;
    let mut rest = payload
        .strip_prefix(LZ4_LEGACY_MAGIC)
        .context("the kernel is not compressed with LZ4")?;

    // Each block starts with its length, and the last four bytes are the unpacked size.
    let mut elf = Vec::new();
    while rest.len() > 4 {
        let block = read_u32(rest, 0)
            .and_then(|length| rest.get(4..4 + length))
            .context("the kernel is cut short")?;
        elf.extend(lz4_flex::block::decompress(block, LZ4_BLOCK_BYTES)?);
        rest = &rest[4 + block.len()..];
    }
    ensure!(
        elf.starts_with(b"\x7fELF") && read_u32(rest, 0) == Some(elf.len()),
        "the kernel is damaged"
    );
    Ok(elf)
}

fn find_payload(image: &[u8]) -> Option<&[u8]> {
    if !image.get(SIGNATURE..)?.starts_with(b"HdrS") {
        return None;
    }
    // The payload's offset counts from the end of the boot sector and the set-up sectors.
    let sectors = 1 + usize::from(*image.get(SETUP_SECTORS)?);
    let start = sectors * SECTOR_BYTES + read_u32(image, PAYLOAD_OFFSET)?;
    let length = read_u32(image, PAYLOAD_LENGTH)?;
    image.get(start..start + length)
}

/// The little-endian number at `offset`.
fn read_u32(bytes: &[u8], offset: usize) -> Option<usize> {
    let number = bytes.get(offset..)?.first_chunk::<4>()?;
    Some(u32::from_le_bytes(*number) as usize)
}

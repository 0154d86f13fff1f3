//! The numbers, zlib streams and deltas of which a git pack is made. gitformat-pack(5) has the
//! format.
//!
//! A pack is hostile, so every size that it states is charged to a budget before it is believed.
//! Each function that takes `rest` reads from its start, and moves it past what was read.

use std::io::{self, Read, Write};

use flate2::bufread::ZlibDecoder;

/// In a number of several bytes, this bit says that another byte follows.
const MORE: u8 = 0x80;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum PackError {
    #[error("the pack is malformed")]
    Malformed,
    #[error("the pack is too large once it is unpacked")]
    TooLarge,
}

/// What precedes each object or delta in a pack.
pub struct EntryHeader {
    pub type_code: u8,
    /// The size of the object or delta once it is inflated.
    pub size: usize,
}

/// Reads a pack's header, and returns how many entries it claims to have.
pub fn read_header(rest: &mut &[u8]) -> Result<u32, PackError> {
    if take(rest, 8)? != b"PACK\0\0\0\x02" {
        return Err(PackError::Malformed);
    }
    let count: [u8; 4] = take(rest, 4)?
        .try_into()
        .map_err(|_| PackError::Malformed)?;
    Ok(u32::from_be_bytes(count))
}

pub fn read_entry_header(rest: &mut &[u8]) -> Result<EntryHeader, PackError> {
    let first = take_byte(rest)?;
    let mut size = usize::from(first & 0x0f);
    if first & MORE != 0 {
        size |= read_size(rest)? << 4;
    }
    let type_code = (first >> 4) & 0b111;
    Ok(EntryHeader { type_code, size })
}

/// Takes `amount` from `budget`, or fails if it has too little.
pub fn spend(budget: &mut usize, amount: usize) -> Result<(), PackError> {
    *budget = budget.checked_sub(amount).ok_or(PackError::TooLarge)?;
    Ok(())
}

pub fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], PackError> {
    let (taken, after) = rest.split_at_checked(length).ok_or(PackError::Malformed)?;
    *rest = after;
    Ok(taken)
}

fn take_byte(rest: &mut &[u8]) -> Result<u8, PackError> {
    Ok(take(rest, 1)?[0])
}

/// Reads a number that has seven bits in each byte, with the lowest first.
fn read_size(rest: &mut &[u8]) -> Result<usize, PackError> {
    let mut size = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = take_byte(rest)?;
        size |= usize::from(byte & 0x7f) << shift;
        if byte & MORE == 0 {
            return Ok(size);
        }
    }
    Err(PackError::TooLarge)
}

/// Reads how far before a delta its base starts.
pub fn read_distance(rest: &mut &[u8]) -> Result<usize, PackError> {
    let mut distance = 0;
    for _ in 0..5 {
        let byte = take_byte(rest)?;
        distance = (distance << 7) | usize::from(byte & 0x7f);
        if byte & MORE == 0 {
            return Ok(distance);
        }
        distance += 1;
    }
    Err(PackError::Malformed)
}

/// Decompresses the zlib stream at the start of `rest`, which must hold exactly `size` bytes.
pub fn inflate(rest: &mut &[u8], size: usize, to: &mut impl Write) -> Result<(), PackError> {
    let size = size as u64;
    // One byte more is asked for, to find out whether the stream is longer than it claims.
    let mut decoder = ZlibDecoder::new(rest).take(size + 1);
    match io::copy(&mut decoder, to) {
        Ok(copied) if copied == size => Ok(()),
        _ => Err(PackError::Malformed),
    }
}

/// Reads an operand of a delta's copy instruction. Each bit of `present` says whether that byte of
/// the operand is stored.
fn read_operand(rest: &mut &[u8], present: u8) -> Result<usize, PackError> {
    let mut value = 0;
    for index in 0..4 {
        if present & (1 << index) != 0 {
            value |= usize::from(take_byte(rest)?) << (8 * index);
        }
    }
    Ok(value)
}

/// Builds an object from `base` and the delta in `rest`. Its size is charged to `budget`.
pub fn apply_delta<'a>(
    base: &'a [u8],
    mut rest: &'a [u8],
    budget: &mut usize,
) -> Result<Vec<u8>, PackError> {
    if read_size(&mut rest)? != base.len() {
        return Err(PackError::Malformed);
    }
    let size = read_size(&mut rest)?;
    spend(budget, size)?;
    let mut result = Vec::with_capacity(size);
    while !rest.is_empty() {
        let piece = read_instruction(base, &mut rest)?;
        if result.len() + piece.len() > size {
            return Err(PackError::Malformed);
        }
        result.extend_from_slice(piece);
    }
    if result.len() != size {
        return Err(PackError::Malformed);
    }
    Ok(result)
}

/// Reads one instruction of a delta, and returns the bytes that it adds.
fn read_instruction<'a>(base: &'a [u8], rest: &mut &'a [u8]) -> Result<&'a [u8], PackError> {
    match take_byte(rest)? {
        0 => Err(PackError::Malformed),
        insert_length @ 1..0x80 => take(rest, usize::from(insert_length)),
        copy => {
            let start = read_operand(rest, copy & 0x0f)?;
            let length = match read_operand(rest, (copy >> 4) & 0b111)? {
                0 => 0x10000,
                length => length,
            };
            base.get(start..start + length).ok_or(PackError::Malformed)
        }
    }
}

//! Git's pkt-line framing. gitprotocol-common(5) has the format.

/// The packet that ends a list.
pub const FLUSH: &[u8] = b"0000";
/// The packet between two sections.
pub const DELIMITER: &[u8] = b"0001";
/// A packet starts with its length in this many hexadecimal digits, which it counts too.
pub const HEADER_LENGTH: usize = 4;

// With side bands, the first byte of a packet's content says what the rest is.
pub const DATA_BAND: u8 = 1;
pub const PROGRESS_BAND: u8 = 2;

pub fn encode(content: &[u8]) -> Vec<u8> {
    let header = format!("{:04x}", content.len() + HEADER_LENGTH);
    [header.as_bytes(), content].concat()
}

/// The length of the packet that has this `header`, unless that is not hexadecimal.
pub fn length(header: &[u8; HEADER_LENGTH]) -> Option<usize> {
    let mut length = 0;
    for &digit in header {
        length = 16 * length + char::from(digit).to_digit(16)? as usize;
    }
    Some(length)
}

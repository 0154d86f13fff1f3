//! The requests and replies with which the host reads refs and objects from a forge.
//! gitprotocol-v2(5) has the format.

use std::collections::BTreeMap;

use super::objects::{Format, Id, is_id};
use super::packet::{self, DATA_BAND, DELIMITER, FLUSH, HEADER_LENGTH, PROGRESS_BAND};

/// Which files a pack is to have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Files {
    /// The pack has only the files whose ids are asked for.
    OnlyNamed,
    /// The pack has the files that are asked for by id, and every file in the commits and trees
    /// that are asked for.
    All,
}

fn request(command: &str, format: Format, arguments: &[String]) -> Vec<u8> {
    let mut body = packet::encode(format!("command={command}\n").as_bytes());
    if format == Format::Sha256 {
        body.extend(packet::encode(b"object-format=sha256\n"));
    }
    body.extend_from_slice(DELIMITER);
    for argument in arguments {
        body.extend(packet::encode(format!("{argument}\n").as_bytes()));
    }
    body.extend_from_slice(FLUSH);
    body
}

pub fn refs_request(format: Format, prefixes: &[&str]) -> Vec<u8> {
    let arguments: Vec<_> = prefixes
        .iter()
        .map(|prefix| format!("ref-prefix {prefix}"))
        .collect();
    request("ls-refs", format, &arguments)
}

/// Asks for the `wanted` objects, without their history.
pub fn objects_request(format: Format, wanted: &[Id], files: Files) -> Vec<u8> {
    let mut arguments = Vec::from(["no-progress", "ofs-delta", "deepen 1"].map(String::from));
    if files == Files::OnlyNamed {
        arguments.push("filter blob:none".into());
    }
    arguments.extend(wanted.iter().map(|id| format!("want {id}")));
    arguments.push("done".into());
    request("fetch", format, &arguments)
}

/// The contents of a reply's packets. Returns `None` unless the reply is whole, since one that is
/// cut short would seem to lack refs.
fn packets(mut reply: &[u8]) -> Option<Vec<&[u8]>> {
    let mut all = Vec::new();
    while !reply.starts_with(FLUSH) {
        if let Some(rest) = reply.strip_prefix(DELIMITER) {
            reply = rest;
            continue;
        }
        let length = packet::length(reply.first_chunk()?)?;
        let (whole, rest) = reply.split_at_checked(length)?;
        all.push(whole.get(HEADER_LENGTH..)?);
        reply = rest;
    }
    Some(all)
}

/// Returns each ref's commit, by the ref's full name.
pub fn read_refs(reply: &[u8]) -> Option<BTreeMap<String, Id>> {
    let mut refs = BTreeMap::new();
    for line in packets(reply)? {
        let line = String::from_utf8_lossy(line);
        let mut words = line.trim_end_matches('\n').split(' ');
        let id = words.next()?;
        let name = words.next()?;
        if !is_id(id) {
            return None;
        }
        refs.insert(name.to_owned(), id.to_ascii_lowercase());
    }
    Some(refs)
}

/// Returns the pack in the reply to an [`objects_request`].
pub fn read_pack(reply: &[u8]) -> Option<Vec<u8>> {
    let packets = packets(reply)?;
    let heading = packets
        .iter()
        .position(|line| line.trim_ascii_end() == b"packfile")?;
    let mut pack = Vec::new();
    for line in &packets[heading + 1..] {
        match line.split_first()? {
            (&DATA_BAND, data) => pack.extend_from_slice(data),
            (&PROGRESS_BAND, _) => {}
            _ => return None,
        }
    }
    Some(pack)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_refs_is_read_only_if_it_is_whole() {
        let id = "a".repeat(40);
        let mut reply = packet::encode(format!("{id} refs/heads/main\n").as_bytes());
        reply.extend_from_slice(FLUSH);
        assert_eq!(read_refs(&reply).unwrap()["refs/heads/main"], id);
        for cut in 0..reply.len() {
            assert_eq!(read_refs(&reply[..cut]), None);
        }
    }
}

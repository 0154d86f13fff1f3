//! A folder of an IMAP account: its name, and whether it has a special use. Pure.

use async_imap::imap_proto::NameAttribute;
use async_imap::types::Name;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;

pub const INBOX: &str = "INBOX";

pub struct Folder {
    /// The name as the server spells it.
    pub raw_name: String,
    pub name: String,
    pub kind: Option<FolderKind>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FolderKind {
    Sent,
    Trash,
    Junk,
}

impl Folder {
    pub fn inbox() -> Self {
        Self {
            raw_name: INBOX.to_owned(),
            name: INBOX.to_owned(),
            kind: None,
        }
    }

    /// Reads an entry of the server's list of folders.
    pub fn from_listing(listed: Name) -> Self {
        let name = decode_name(listed.name());
        let last_part = name
            .rsplit(['/', '.'])
            .next()
            .unwrap_or_default()
            .to_lowercase();
        let kind = FolderKind::ALL.into_iter().find(|kind| {
            let is_marked = listed.attributes().contains(&kind.attribute());
            is_marked || kind.usual_names().iter().any(|usual| *usual == last_part)
        });
        Self {
            raw_name: listed.name().to_owned(),
            name,
            kind,
        }
    }
}

impl FolderKind {
    const ALL: [Self; 3] = [Self::Sent, Self::Trash, Self::Junk];

    /// The word by which such a folder is listed, and can be asked for in any language.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sent => "sent",
            Self::Trash => "trash",
            Self::Junk => "junk",
        }
    }

    fn attribute(self) -> NameAttribute<'static> {
        match self {
            Self::Sent => NameAttribute::Sent,
            Self::Trash => NameAttribute::Trash,
            Self::Junk => NameAttribute::Junk,
        }
    }

    /// The names by which such a folder is known on a server that sets no attribute.
    fn usual_names(self) -> [&'static str; 3] {
        match self {
            Self::Sent => ["sent", "sent items", "sent messages"],
            Self::Trash => ["trash", "deleted items", "deleted messages"],
            Self::Junk => ["junk", "spam", "bulk"],
        }
    }
}

/// Decodes IMAP's modified UTF-7. What is malformed stays as it is.
fn decode_name(raw: &str) -> String {
    let mut parts = raw.split('&');
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        if let Some((encoded, rest)) = part.split_once('-')
            && let Some(decoded) = decode_run(encoded)
        {
            name += &decoded;
            name += rest;
        } else {
            name.push('&');
            name += part;
        }
    }
    name
}

/// Decodes what stands between `&` and `-`, which is UTF-16 as base64.
fn decode_run(encoded: &str) -> Option<String> {
    if encoded.is_empty() {
        return Some("&".to_owned());
    }
    let base64 = encoded.replace(',', "/");
    let bytes = BASE64_STANDARD_NO_PAD.decode(base64).ok()?;
    let (pairs, _odd_byte) = bytes.as_chunks::<2>();
    let units: Vec<u16> = pairs.iter().copied().map(u16::from_be_bytes).collect();
    Some(String::from_utf16_lossy(&units))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_decoded_from_modified_utf_7() {
        assert_eq!(decode_name("Entw&APw-rfe"), "Entwürfe");
        assert_eq!(decode_name("&U,BTFw-/R&-D"), "台北/R&D");
    }

    #[test]
    fn a_malformed_name_stays_as_it_is() {
        assert_eq!(decode_name("a&b"), "a&b");
    }
}

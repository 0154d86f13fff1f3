//! Tells from a guest's first bytes what it is speaking.

use std::io;
use std::time::Duration;

use tokio::time::timeout;

use crate::tap::Peekable;
use crate::{Host, Io};

pub const HANDSHAKE: Duration = Duration::from_secs(60);
/// A guest that has said too little to tell by may be waiting for the server.
const HESITATION: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 32 * 1024;
const MAX_READS: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Speech {
    Tls(Hello),
    /// TLS whose server name cannot be told.
    OddTls,
    Http1,
    Http2,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hello {
    pub name: Option<Host>,
    pub protocols: Vec<Vec<u8>>,
}

pub async fn sniff(guest: &mut Peekable<impl Io>, port: u16) -> io::Result<Speech> {
    for _ in 0..MAX_READS {
        if let Some(speech) = recognise(guest.seen(), port) {
            return Ok(speech);
        }
        let patience = if matches!(port, 80 | 443) || is_tls(guest.seen(), port) {
            HANDSHAKE
        } else {
            HESITATION
        };
        if guest.seen().len() > MAX_BYTES
            || timeout(patience, guest.peek()).await.unwrap_or(Ok(0))? == 0
        {
            break;
        }
    }
    Ok(match guest.seen() {
        seen if is_tls(seen, port) => Speech::OddTls,
        seen if port == 80 || seen.len() > MAX_BYTES => Speech::Http1,
        _ => Speech::Other,
    })
}

/// Servers let any kind of record come first, pass over its version, and still take the hello of SSL 2. Away from 443,
/// so loose a test would catch other protocols.
fn is_tls(bytes: &[u8], port: u16) -> bool {
    matches!(
        (bytes, port),
        ([0x14..=0x17, ..], 443)
            | (
                [0x14..=0x17] | [0x14..=0x17, 3, ..] | [0x80..=0xff, _, 1, 3, ..],
                _
            )
    )
}

/// `None` if it takes more bytes to tell.
fn recognise(bytes: &[u8], port: u16) -> Option<Speech> {
    const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
    match bytes {
        _ if is_tls(bytes, port) => hello(bytes),
        [0x80..=0xff, ..] if port == 443 && bytes.len() < 4 => None,
        _ if bytes.starts_with(PREFACE) => Some(Speech::Http2),
        _ if bytes.starts_with(b"SSH-") => Some(Speech::Other),
        _ if PREFACE.starts_with(bytes) || b"SSH-".starts_with(bytes) => None,
        // Web servers take requests that are far from well formed, and none may slip by as something else.
        _ if port == 80 => Some(Speech::Http1),
        _ => request_line(bytes).map(|is| if is { Speech::Http1 } else { Speech::Other }),
    }
}

fn request_line(bytes: &[u8]) -> Option<bool> {
    let line = bytes.trim_ascii_start();
    if let Some(end) = memchr::memchr(b'\n', line) {
        return Some(matches!(
            line[..end].trim_ascii_end(),
            [.., b' ', b'H', b'T', b'T', b'P', b'/', b'1', b'.', _]
        ));
    }
    let method = line
        .iter()
        .take_while(|byte| byte.is_ascii_uppercase())
        .count();
    let could_be =
        matches!(line[method..], [] | [b' '] | [b' ', b'/' | b'*' | b'h', ..]) && method <= 16;
    (!could_be).then_some(false)
}

fn hello(mut bytes: &[u8]) -> Option<Speech> {
    let mut acceptor = rustls::server::Acceptor::default();
    while !bytes.is_empty() {
        let accepted = match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => continue,
            Ok(Ok(Some(accepted))) => accepted,
            Ok(Err(_)) | Err(_) => return Some(Speech::OddTls),
        };
        let hello = accepted.client_hello();
        let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
        let name = hello.server_name().map(str::parse).transpose();
        return Some(name.map_or(Speech::OddTls, |name| {
            Speech::Tls(Hello { name, protocols })
        }));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_start_of_a_greeting_is_taken_for_another() {
        let config = rustls::ClientConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions();
        let config = config
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        let mut tls = Vec::new();
        rustls::ClientConnection::new(config.into(), "A.test".try_into().unwrap())
            .unwrap()
            .write_tls(&mut tls)
            .unwrap();
        let hello = Speech::Tls(Hello {
            name: "a.test".parse().ok(),
            protocols: Vec::new(),
        });

        for (bytes, port, expected) in [
            (&tls[..], 8443, hello),
            (
                b"\x15\x03\x01\x00\x02\x01\x00\x16\x03\x01\x00\x04\x02\0\0\0",
                443,
                Speech::OddTls,
            ),
            (b"\x16\x02\x01\x00\x04\x01\0\0\0", 443, Speech::OddTls),
            (b"\x16\x01\0\0\x07\0\0\0", 27017, Speech::Other),
            (b"\x80\x2e\x01\x03\x03\x00\x15", 443, Speech::OddTls),
            (b"\r\nPROPFIND /a HTTP/1.1\r\n", 8080, Speech::Http1),
            (b"get\t/", 80, Speech::Http1),
            (b"PRI * HTTP/2.0\r\n\r\nSM", 80, Speech::Http2),
            (b"SSH-2.0-OpenSSH", 80, Speech::Other),
            (b"GET /key\r\n", 6379, Speech::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", 5432, Speech::Other),
        ] {
            assert_eq!(recognise(bytes, port), Some(expected.clone()));
            assert!((0..bytes.len()).all(|end| recognise(&bytes[..end], port).is_none_or(|found| found == expected)));
        }
    }
}

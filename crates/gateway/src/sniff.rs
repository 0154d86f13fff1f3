//! Tells from a guest's first bytes which protocol it speaks.

use std::io;
use std::time::Duration;

use tokio::time::timeout;

use crate::tap::Peekable;
use crate::tls::HTTP_PROTOCOLS;
use crate::{Host, Io};

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// The wait for more bytes from a guest that may itself be waiting for the server.
const UNKNOWN_PROTOCOL_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BYTES: usize = 32 * 1024;
const MAX_READS: usize = 256;
const MAX_METHOD_LENGTH: usize = 16;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
const SSH_BANNER: &[u8] = b"SSH-";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Protocol {
    Tls(ClientHello),
    /// TLS whose server name cannot be told.
    UnreadableTls,
    Http(HttpVersion),
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HttpVersion {
    Http1,
    Http2,
}

impl HttpVersion {
    pub fn from_alpn(protocol: Option<&[u8]>) -> Self {
        if protocol == Some(b"h2") {
            Self::Http2
        } else {
            Self::Http1
        }
    }

    /// The version's name in ALPN and in the audit log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Http1 => "http/1.1",
            Self::Http2 => "h2",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClientHello {
    pub server_name: Option<Host>,
    /// The protocols that the client offers by ALPN.
    pub protocols: Vec<Vec<u8>>,
}

impl ClientHello {
    pub fn offers_http(&self) -> bool {
        self.protocols
            .iter()
            .any(|offered| HTTP_PROTOCOLS.contains(&offered.as_slice()))
    }
}

/// Peeks at what the guest sends until its protocol is known. No byte is consumed.
pub async fn sniff(guest: &mut Peekable<impl Io>, port: u16) -> io::Result<Protocol> {
    for _ in 0..MAX_READS {
        if let Some(protocol) = recognise(guest.peeked(), port) {
            return Ok(protocol);
        }
        if guest.peeked().len() > MAX_BYTES {
            break;
        }

        let client_goes_on = matches!(port, 80 | 443) || is_tls(guest.peeked(), port);
        let limit = if client_goes_on {
            HANDSHAKE_TIMEOUT
        } else {
            UNKNOWN_PROTOCOL_TIMEOUT
        };
        let Ok(read) = timeout(limit, guest.peek()).await else {
            break;
        };
        if read? == 0 {
            break;
        }
    }
    Ok(best_guess(guest.peeked(), port))
}

/// The protocol of a guest whose bytes never became clear.
fn best_guess(bytes: &[u8], port: u16) -> Protocol {
    if is_tls(bytes, port) {
        Protocol::UnreadableTls
    } else if port == 80 || bytes.len() > MAX_BYTES {
        Protocol::Http(HttpVersion::Http1)
    } else {
        Protocol::Other
    }
}

/// Whether a server could take `bytes` for TLS.
///
/// Servers let any kind of record come first, ignore its version, and still take the hello of
/// SSL 2. Away from port 443 the version is checked, since other protocols would be caught too.
fn is_tls(bytes: &[u8], port: u16) -> bool {
    match bytes {
        [0x14..=0x17] | [0x14..=0x17, 3, ..] => true,
        [0x14..=0x17, ..] => port == 443,
        // The hello of SSL 2.
        [0x80..=0xff, _, 1, 3, ..] => true,
        _ => false,
    }
}

/// Returns `None` if it takes more bytes to tell.
fn recognise(bytes: &[u8], port: u16) -> Option<Protocol> {
    if is_tls(bytes, port) {
        return read_client_hello(bytes);
    }
    if bytes.starts_with(HTTP2_PREFACE) {
        return Some(Protocol::Http(HttpVersion::Http2));
    }
    if bytes.starts_with(SSH_BANNER) {
        return Some(Protocol::Other);
    }

    let may_become_ssl2 = port == 443 && bytes.len() < 4 && matches!(bytes, [0x80..=0xff, ..]);
    if may_become_ssl2 || HTTP2_PREFACE.starts_with(bytes) || SSH_BANNER.starts_with(bytes) {
        return None;
    }
    // Web servers take requests that are far from well formed, and none may slip by as something
    // else.
    if port == 80 {
        return Some(Protocol::Http(HttpVersion::Http1));
    }
    recognise_request_line(bytes)
}

/// Tells HTTP/1 from anything else by the first line. Returns `None` if that takes more bytes.
fn recognise_request_line(bytes: &[u8]) -> Option<Protocol> {
    let bytes = bytes.trim_ascii_start();
    if let Some(end) = memchr::memchr(b'\n', bytes) {
        return match bytes[..end].trim_ascii_end().split_last() {
            Some((_minor_version, line)) if line.ends_with(b" HTTP/1.") => {
                Some(Protocol::Http(HttpVersion::Http1))
            }
            _ => Some(Protocol::Other),
        };
    }

    let method_length = bytes
        .iter()
        .take_while(|byte| byte.is_ascii_uppercase())
        .count();
    let may_be_target = matches!(
        bytes[method_length..],
        [] | [b' '] | [b' ', b'/' | b'*' | b'h', ..]
    );
    if may_be_target && method_length <= MAX_METHOD_LENGTH {
        return None;
    }
    Some(Protocol::Other)
}

/// Returns `None` if the hello goes on past the end of `bytes`.
fn read_client_hello(mut bytes: &[u8]) -> Option<Protocol> {
    let mut acceptor = rustls::server::Acceptor::default();
    while !bytes.is_empty() {
        if acceptor.read_tls(&mut bytes).is_err() {
            return Some(Protocol::UnreadableTls);
        }
        let accepted = match acceptor.accept() {
            Ok(Some(accepted)) => accepted,
            Ok(None) => continue,
            Err(_) => return Some(Protocol::UnreadableTls),
        };

        let hello = accepted.client_hello();
        let Ok(server_name) = hello.server_name().map(str::parse::<Host>).transpose() else {
            return Some(Protocol::UnreadableTls);
        };
        let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
        return Some(Protocol::Tls(ClientHello {
            server_name,
            protocols,
        }));
    }
    None
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    const HTTP1: Protocol = Protocol::Http(HttpVersion::Http1);
    const HTTP2: Protocol = Protocol::Http(HttpVersion::Http2);

    fn client_hello(name: &'static str) -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
        let mut client = ClientConnection::new(config.into(), name.try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        hello
    }

    #[test]
    fn no_start_of_a_greeting_is_taken_for_another() {
        let hello = client_hello("A.test");
        let tls = Protocol::Tls(ClientHello {
            server_name: "a.test".parse().ok(),
            protocols: Vec::new(),
        });

        for (bytes, port, expected) in [
            (&hello[..], 8443, tls),
            (
                b"\x15\x03\x01\x00\x02\x01\x00\x16\x03\x01\x00\x04\x02\0\0\0",
                443,
                Protocol::UnreadableTls,
            ),
            (
                b"\x16\x02\x01\x00\x04\x01\0\0\0",
                443,
                Protocol::UnreadableTls,
            ),
            (b"\x16\x01\0\0\x07\0\0\0", 27017, Protocol::Other),
            (
                b"\x80\x2e\x01\x03\x03\x00\x15",
                443,
                Protocol::UnreadableTls,
            ),
            (b"\r\nPROPFIND /a HTTP/1.1\r\n", 8080, HTTP1),
            (b"get\t/", 80, HTTP1),
            (b"PRI * HTTP/2.0\r\n\r\nSM", 80, HTTP2),
            (b"SSH-2.0-OpenSSH", 80, Protocol::Other),
            (b"GET /key\r\n", 6379, Protocol::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", 5432, Protocol::Other),
        ] {
            assert_eq!(recognise(bytes, port), Some(expected.clone()));
            for end in 0..bytes.len() {
                let found = recognise(&bytes[..end], port);
                assert!(found.is_none_or(|found| found == expected));
            }
        }
    }
}

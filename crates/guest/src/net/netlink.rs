//! Just enough netlink to send a few fixed messages; a general library would be larger than the rest of init.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const REQUEST: u16 = 0x1;
const ACK: u16 = 0x4;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;
const NESTED: u16 = 0x8000;

pub fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    let length = u16::try_from(4 + value.len()).expect("our attributes are short");
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, attributes.concat())
}

#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    answers: usize,
}

impl Batch {
    /// Adds a message that makes or changes something, and that the kernel must confirm.
    pub fn create(&mut self, kind: u16, header: &[u8], attributes: &[Vec<u8>]) {
        self.answers += 1;
        self.push(
            kind,
            ACK | CREATE | APPEND,
            &[header, &attributes.concat()].concat(),
        );
    }

    pub fn push(&mut self, kind: u16, flags: u16, body: &[u8]) {
        let length = u32::try_from(16 + body.len()).expect("our messages are short");
        let header = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &(REQUEST | flags).to_ne_bytes(),
            &[0; 8],
        ];
        self.bytes.extend(header.concat());
        self.bytes.extend(body);
    }

    pub fn send(self, protocol: Option<Protocol>) -> io::Result<OwnedFd> {
        let socket = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        rustix::net::send(&socket, &self.bytes, SendFlags::empty())?;
        for index in 0..self.answers {
            let mut answer = [0; 20];
            rustix::net::recv(&socket, &mut answer, RecvFlags::DONTWAIT)?;
            let [.., a, b, c, d] = answer;
            if let code @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
                return Err(io::Error::other(format!(
                    "netlink message {index}: {}",
                    io::Error::from_raw_os_error(-code)
                )));
            }
        }
        Ok(socket)
    }
}

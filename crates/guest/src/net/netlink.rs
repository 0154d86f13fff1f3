//! Just enough netlink to send a few fixed messages; a general library would be larger than the
//! rest of init.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const REQUEST: u16 = 0x1;
const ACK: u16 = 0x4;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;
const NESTED: u16 = 0x8000;
/// The size of a `struct nlattr`.
const ATTRIBUTE_HEADER: usize = 4;
/// The size of a `struct nlmsghdr`.
const MESSAGE_HEADER: usize = 16;

pub fn attribute(kind: u16, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    let length = u16::try_from(ATTRIBUTE_HEADER + value.len()).expect("our attributes are short");
    let mut bytes = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, attributes.concat())
}

/// Messages that go to the kernel in one write.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    expected_acks: usize,
}

impl Batch {
    /// Adds a message that makes or changes something, and that the kernel must confirm.
    pub fn create(&mut self, kind: u16, header: &[u8], attributes: &[Vec<u8>]) {
        let body = [header, &attributes.concat()].concat();
        self.push(kind, ACK | CREATE | APPEND, &body);
        self.expected_acks += 1;
    }

    pub fn push(&mut self, kind: u16, flags: u16, body: &[u8]) {
        let length = u32::try_from(MESSAGE_HEADER + body.len()).expect("our messages are short");
        let sequence_and_port = [0u8; 8];
        self.bytes.extend(length.to_ne_bytes());
        self.bytes.extend(kind.to_ne_bytes());
        self.bytes.extend((REQUEST | flags).to_ne_bytes());
        self.bytes.extend(sequence_and_port);
        self.bytes.extend(body);
    }

    /// Sends messages about devices, addresses and routes.
    pub fn send_to_routing(self) -> io::Result<()> {
        self.send(None)?;
        Ok(())
    }

    /// Sends messages about the firewall, and returns the socket that they went through.
    pub fn send_to_netfilter(self) -> io::Result<OwnedFd> {
        self.send(Some(rustix::net::netlink::NETFILTER))
    }

    fn send(self, protocol: Option<Protocol>) -> io::Result<OwnedFd> {
        let socket = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        rustix::net::send(&socket, &self.bytes, SendFlags::empty())?;

        for index in 0..self.expected_acks {
            // An acknowledgement starts with a header, and then 0 or a negated error number.
            let mut ack = [0; MESSAGE_HEADER + 4];
            rustix::net::recv(&socket, &mut ack, RecvFlags::DONTWAIT)?;
            let [.., a, b, c, d] = ack;
            let code = i32::from_ne_bytes([a, b, c, d]);
            if code < 0 {
                let error = io::Error::from_raw_os_error(-code);
                return Err(io::Error::other(format!(
                    "netlink message {index}: {error}"
                )));
            }
        }
        Ok(socket)
    }
}

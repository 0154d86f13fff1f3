//! Tells public addresses from the others, and which of those the operator has opened. No I/O.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// What an address is, if it is not public.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddressKind {
    CloudMetadata,
    Loopback,
    LinkLocal,
    Private,
    Reserved,
    /// An address of the host itself, or a name that only its own network knows.
    Local,
}

impl fmt::Display for AddressKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CloudMetadata => "cloud metadata",
            Self::Loopback => "loopback",
            Self::LinkLocal => "link-local",
            Self::Private => "private",
            Self::Reserved => "reserved",
            Self::Local => "local",
        })
    }
}

/// Whether the operator's `allow_private` opens `address`.
///
/// A metadata service hands out the host's own credentials, so only its exact address opens it,
/// and no wider range does.
pub fn is_opened(address: IpAddr, kind: AddressKind, allow_private: &[IpNet]) -> bool {
    let address = address.to_canonical();
    if kind == AddressKind::CloudMetadata {
        return allow_private.contains(&IpNet::from(address));
    }
    allow_private.iter().any(|range| range.contains(&address))
}

/// Whether `name` can only be a local one. This is all that can be checked of a name that the
/// operator's proxy resolves.
pub fn is_local_name(name: &str) -> bool {
    match name.rsplit_once('.') {
        Some((_, top_level)) => matches!(top_level, "localhost" | "local" | "internal"),
        None => true,
    }
}

/// Returns `None` for a public address.
pub fn non_public_kind(address: IpAddr) -> Option<AddressKind> {
    match address.to_canonical() {
        IpAddr::V4(address) => kind_of_v4(address),
        IpAddr::V6(address) => kind_of_v6(address),
    }
}

fn kind_of_v4(address: Ipv4Addr) -> Option<AddressKind> {
    match address.octets() {
        [169, 254, 169, 254]
        | [169, 254, 170, 2 | 23]
        | [168, 63, 129, 16]
        | [100, 100, 100, 200] => Some(AddressKind::CloudMetadata),
        [127, ..] => Some(AddressKind::Loopback),
        [169, 254, ..] => Some(AddressKind::LinkLocal),
        [10, ..] | [172, 16..32, ..] | [192, 168, ..] | [100, 64..128, ..] => {
            Some(AddressKind::Private)
        }
        [0 | 224.., ..] | [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 18 | 19, ..] => {
            Some(AddressKind::Reserved)
        }
        _ if address.is_documentation() => Some(AddressKind::Reserved),
        _ => None,
    }
}

fn kind_of_v6(address: Ipv6Addr) -> Option<AddressKind> {
    match address.segments() {
        [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23 | 0x254] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254] => {
            Some(AddressKind::CloudMetadata)
        }
        _ if address.is_loopback() => Some(AddressKind::Loopback),
        _ if address.is_unicast_link_local() => Some(AddressKind::LinkLocal),
        _ if address.is_unique_local() => Some(AddressKind::Private),
        // NAT64 is how a host with only IPv6 reaches the rest. It leads to the IPv4 address in its
        // last 32 bits.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] => {
            let embedded = (u32::from(high) << 16) | u32::from(low);
            kind_of_v4(embedded.into())
        }
        // Only 2000::/3 is global, less its examples and its tunnels, which embed any IPv4 address.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => Some(AddressKind::Reserved),
        [0x2000..0x4000, ..] => None,
        _ => Some(AddressKind::Reserved),
    }
}

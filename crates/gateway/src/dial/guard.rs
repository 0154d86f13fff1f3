//! Which addresses are public, and which of the others the operator has opened. No I/O.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

const METADATA: &str = "cloud metadata";

/// Why `address` may not be dialled, if it may not. A metadata service hands out the host's own credentials, so only
/// its exact address opens it, and no range does.
pub fn closed_as(address: IpAddr, is_own: bool, opened: &[IpNet]) -> Option<&'static str> {
    let address = address.to_canonical();
    let kind = kind(address).or(is_own.then_some("local"))?;
    let opens = |range: &IpNet| {
        range.contains(&address) && (kind != METADATA || *range == IpNet::from(address))
    };
    (!opened.iter().any(opens)).then_some(kind)
}

/// What kind of address this is, unless it is a public one.
fn kind(address: IpAddr) -> Option<&'static str> {
    match address {
        IpAddr::V4(address) => kind_v4(address),
        IpAddr::V6(address) => match address.segments() {
            [0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23 | 0x254] | [0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254] => {
                Some(METADATA)
            }
            _ if address.is_loopback() => Some("loopback"),
            _ if address.is_unicast_link_local() => Some("link-local"),
            _ if address.is_unique_local() => Some("private"),
            // NAT64 is how a host with only IPv6 reaches the rest, and it leads wherever the last 32 bits do.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] => {
                kind_v4((u32::from(high) << 16 | u32::from(low)).into())
            }
            // Only 2000::/3 is global, less its tunnels (which embed any IPv4 address) and its examples.
            [0x2001, 0..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => Some("reserved"),
            [0x2000..0x4000, ..] => None,
            _ => Some("reserved"),
        },
    }
}

fn kind_v4(address: Ipv4Addr) -> Option<&'static str> {
    match address.octets() {
        [169, 254, 169, 254]
        | [169, 254, 170, 2 | 23]
        | [168, 63, 129, 16]
        | [100, 100, 100, 200] => Some(METADATA),
        [127, ..] => Some("loopback"),
        [169, 254, ..] => Some("link-local"),
        [10, ..] | [172, 16..32, ..] | [192, 168, ..] | [100, 64..128, ..] => Some("private"),
        [0 | 224.., ..] | [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 18 | 19, ..] => {
            Some("reserved")
        }
        _ if address.is_documentation() => Some("reserved"),
        _ => None,
    }
}

//! The device, routes and firewall rules. Each message stands under the command that would send it; the numbers are
//! those of the kernel's `rtnetlink.h`, `fib_rules.h` and `nf_tables.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use libc::{RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE, RTM_NEWRULE};

use super::netlink::{Batch, attribute, nested};

const DEVICE: u32 = 100;
const INET: u8 = 2;
const MAIN_TABLE: u8 = 254;
const TCP: u8 = 6;
const UDP: u8 = 17;
const DNS_PORT: u16 = 53;

/// A locally administered address. Neither end of `eth0` uses ARP, so each sends to its own, and both have this one.
const HARDWARE_ADDRESS: [u8; 6] = [0x02, 0, 198, 18, 0, 1];
const VETH_PEER: u16 = 1;

/// A `struct ifinfomsg` that sets these flags of a device.
fn device_header(index: u32, flags: i32) -> Vec<u8> {
    let flags = flags.cast_unsigned();
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// Makes an `eth0` that leads nowhere, for a container.
pub fn add_dead_end() -> io::Result<()> {
    // ip link add eth0 type KIND
    let add_device = |kind: &str| {
        let kind = nested(
            libc::IFLA_LINKINFO,
            &[attribute(libc::IFLA_INFO_KIND, kind)],
        );
        let mut batch = Batch::default();
        batch.create(
            RTM_NEWLINK,
            &device_header(DEVICE, 0),
            &[attribute(libc::IFLA_IFNAME, "eth0\0"), kind],
        );
        batch.send(None)
    };
    // The host's kernel may lack the first. The other end of the second stays here, and down.
    add_device("dummy\0")
        .or_else(|_| add_device("veth\0"))
        .map(drop)
}

/// Makes an `eth0` here, and another in `peers_namespace` that is joined to it.
pub fn add_pair(peers_namespace: BorrowedFd) -> io::Result<()> {
    // ip link add eth0 address ADDRESS arp off type veth peer eth0 address ADDRESS arp off netns NAMESPACE
    let header = device_header(DEVICE, libc::IFF_NOARP);
    let name = attribute(libc::IFLA_IFNAME, "eth0\0");
    let address = attribute(libc::IFLA_ADDRESS, HARDWARE_ADDRESS);
    let namespace = attribute(
        libc::IFLA_NET_NS_FD,
        peers_namespace.as_raw_fd().to_ne_bytes(),
    );
    let peer = attribute(
        VETH_PEER,
        [&header[..], &name, &address, &namespace].concat(),
    );
    let kind = [
        attribute(libc::IFLA_INFO_KIND, "veth\0"),
        nested(libc::IFLA_INFO_DATA, &[peer]),
    ];

    let mut batch = Batch::default();
    batch.create(
        RTM_NEWLINK,
        &header,
        &[name, address, nested(libc::IFLA_LINKINFO, &kind)],
    );
    batch.send(None).map(drop)
}

/// Gives `eth0` the address `own`, and the default route.
pub fn route(own: Ipv4Addr) -> io::Result<()> {
    let mut batch = Batch::default();
    // ip link set lo up
    batch.create(RTM_NEWLINK, &device_header(1, libc::IFF_UP), &[]);
    // ip link set eth0 up
    batch.create(RTM_NEWLINK, &device_header(DEVICE, libc::IFF_UP), &[]);
    // ip address add OWN/32 dev eth0
    let header = [[INET, 32, 0, 0], DEVICE.to_ne_bytes()].concat();
    batch.create(
        RTM_NEWADDR,
        &header,
        &[attribute(libc::IFA_LOCAL, own.octets())],
    );
    // ip route add default dev eth0
    let header = [
        INET,
        0,
        0,
        0,
        MAIN_TABLE,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_LINK,
        libc::RTN_UNICAST,
        0,
        0,
        0,
        0,
    ];
    batch.create(
        RTM_NEWROUTE,
        &header,
        &[attribute(libc::RTA_OIF, DEVICE.to_ne_bytes())],
    );
    batch.send(None).map(drop)
}

/// Lets only TCP and DNS take the default route. Anything else fails at once rather than time out.
pub fn refuse_other_protocols() -> io::Result<()> {
    let mut batch = Batch::default();
    let (lookup, unreachable) = ((MAIN_TABLE, 1), (0, 7));
    let protocol = |number: u8| attribute(22, [number]);
    let rules = [
        // ip rule add lookup main suppress_prefixlength 0
        (lookup, vec![attribute(14, 0u32.to_ne_bytes())]),
        // ip rule add ipproto tcp lookup main
        (lookup, vec![protocol(TCP)]),
        // ip rule add ipproto udp dport 53 lookup main
        (
            lookup,
            vec![
                protocol(UDP),
                attribute(24, [DNS_PORT.to_ne_bytes(); 2].concat()),
            ],
        ),
        // ip rule add ipproto udp dport 1-65534 unreachable, which is the widest range. `ip route get` asks with
        // no port, and must get the route.
        (
            unreachable,
            vec![
                protocol(UDP),
                attribute(24, [1, u16::MAX - 1].map(u16::to_ne_bytes).concat()),
            ],
        ),
        // ip rule add ipproto icmp unreachable
        (unreachable, vec![protocol(1)]),
    ];
    for (priority, ((table, action), mut attributes)) in (100u32..).zip(rules) {
        attributes.push(attribute(6, priority.to_ne_bytes()));
        batch.create(
            RTM_NEWRULE,
            &[INET, 0, 0, 0, table, 0, 0, action, 0, 0, 0, 0],
            &attributes,
        );
    }
    batch.send(None).map(drop)
}

/// Which packets a chain of the firewall sees.
#[derive(Clone, Copy)]
pub enum Origin {
    Own,
    /// Those that the workload has forwarded, as they arrive at the other end of its `eth0`.
    Forwarded,
}

/// The rules last as long as the socket that is returned, and `nft flush ruleset` leaves them alone.
pub fn redirect(origin: Origin, tcp_port: u16, dns_port: u16) -> io::Result<OwnedFd> {
    const SUBSYSTEM: u8 = 10;
    let kind = |message: u8| u16::from_be_bytes([SUBSYSTEM, message]);
    let (header, bounds) = ([INET, 0, 0, 0], [0, 0, 0, SUBSYSTEM]);
    let (incoming_device, outgoing_device) = (4, 5);
    let (chain, hook, device) = match origin {
        Origin::Own => ("output\0", 3, outgoing_device),
        Origin::Forwarded => ("prerouting\0", 0, incoming_device),
    };
    let table = "dormouse\0";
    let mut batch = Batch::default();
    batch.push(16, 0, &bounds);

    // nft add table ip TABLE '{ flags owner; }'
    batch.create(kind(0), &header, &[attribute(1, table), number(2, 2)]);
    // nft add chain ip TABLE HOOK '{ type nat hook HOOK priority 0; }'
    let hook = nested(4, &[number(1, hook), number(2, 0)]);
    batch.create(
        kind(3),
        &header,
        &[
            attribute(1, table),
            attribute(3, chain),
            hook,
            attribute(7, "nat\0"),
        ],
    );
    // nft add rule ip TABLE HOOK DEVICE eth0 meta l4proto PROTOCOL redirect to :PORT
    for (protocol, port) in [(TCP, tcp_port), (UDP, dns_port)] {
        let transport = 16;
        let mut steps = vec![
            expression("meta\0", &[number(1, 1), number(2, device)]),
            expression(
                "cmp\0",
                &[number(1, 1), number(2, 0), data(3, &DEVICE.to_ne_bytes())],
            ),
            expression("meta\0", &[number(1, 1), number(2, transport)]),
            expression("cmp\0", &[number(1, 1), number(2, 0), data(3, &[protocol])]),
        ];
        if protocol == UDP {
            // udp dport 53
            steps.push(expression(
                "payload\0",
                &[number(1, 1), number(2, 2), number(3, 2), number(4, 2)],
            ));
            steps.push(expression(
                "cmp\0",
                &[number(1, 1), number(2, 0), data(3, &DNS_PORT.to_be_bytes())],
            ));
        }
        steps.push(expression(
            "immediate\0",
            &[number(1, 1), data(2, &port.to_be_bytes())],
        ));
        steps.push(expression("redir\0", &[number(1, 1)]));
        batch.create(
            kind(6),
            &header,
            &[attribute(1, table), attribute(2, chain), nested(4, &steps)],
        );
    }

    batch.push(17, 0, &bounds);
    batch.send(Some(rustix::net::netlink::NETFILTER))
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, name), nested(2, attributes)])
}

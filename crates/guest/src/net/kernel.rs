//! The device, routes and firewall rules. Each message stands under the command that would send it; the numbers are
//! those of the kernel's `rtnetlink.h`, `fib_rules.h` and `nf_tables.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use super::netlink::{Batch, attribute, nested};

const DEVICE: u32 = 100;
const INET: u8 = 2;
const MAIN_TABLE: u8 = 254;
const TCP: u8 = 6;
const UDP: u8 = 17;
const DNS_PORT: u16 = 53;

pub fn route(own: Ipv4Addr) -> io::Result<()> {
    use libc::{RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE, RTM_NEWRULE};
    let up = |index: u32| [0, index, 1, 1].map(u32::to_ne_bytes).concat();
    // ip link add eth0 up type KIND
    let add_device = |kind: &str| {
        let (mut batch, kind) =
            (Batch::default(), nested(libc::IFLA_LINKINFO, &[attribute(libc::IFLA_INFO_KIND, kind)]));
        batch.create(RTM_NEWLINK, &up(DEVICE), &[attribute(libc::IFLA_IFNAME, "eth0\0"), kind]);
        batch.send(None)
    };
    // A container has the host's kernel, which may lack the first. The other end of the second stays here, and down.
    add_device("dummy\0").or_else(|_| add_device("veth\0"))?;

    let mut batch = Batch::default();
    // ip link set lo up
    batch.create(RTM_NEWLINK, &up(1), &[]);
    // ip address add OWN/32 dev eth0
    let header = [[INET, 32, 0, 0], DEVICE.to_ne_bytes()].concat();
    batch.create(RTM_NEWADDR, &header, &[attribute(libc::IFA_LOCAL, own.octets())]);
    // ip route add default dev eth0
    let header = [INET, 0, 0, 0, MAIN_TABLE, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST, 0, 0, 0, 0];
    batch.create(RTM_NEWROUTE, &header, &[attribute(libc::RTA_OIF, DEVICE.to_ne_bytes())]);

    // Only TCP and DNS may take the default route. Anything else fails at once rather than time out.
    let (lookup, unreachable) = ((MAIN_TABLE, 1), (0, 7));
    let protocol = |number: u8| attribute(22, [number]);
    let rules = [
        // ip rule add lookup main suppress_prefixlength 0
        (lookup, vec![attribute(14, 0u32.to_ne_bytes())]),
        // ip rule add ipproto tcp lookup main
        (lookup, vec![protocol(TCP)]),
        // ip rule add ipproto udp dport 53 lookup main
        (lookup, vec![protocol(UDP), attribute(24, [DNS_PORT.to_ne_bytes(); 2].concat())]),
        // ip rule add ipproto udp dport 1-65534 unreachable, which is the widest range. The firewall's `fib` asks with
        // no port, and must get the route.
        (unreachable, vec![protocol(UDP), attribute(24, [1, u16::MAX - 1].map(u16::to_ne_bytes).concat())]),
        // ip rule add ipproto icmp unreachable
        (unreachable, vec![protocol(1)]),
    ];
    for (priority, ((table, action), mut attributes)) in (100u32..).zip(rules) {
        attributes.push(attribute(6, priority.to_ne_bytes()));
        batch.create(RTM_NEWRULE, &[INET, 0, 0, 0, table, 0, 0, action, 0, 0, 0, 0], &attributes);
    }
    batch.send(None).map(drop)
}

/// Which packets a chain of the firewall sees.
#[derive(Clone, Copy)]
pub enum Origin {
    Own,
    /// Those of containers in the guest, which come over a bridge.
    Forwarded,
}

/// The rules last as long as the socket that is returned, and `nft flush ruleset` leaves them alone.
pub fn redirect(origin: Origin, tcp_port: u16, dns_port: u16) -> io::Result<OwnedFd> {
    const SUBSYSTEM: u8 = 10;
    let kind = |message: u8| u16::from_be_bytes([SUBSYSTEM, message]);
    let (header, bounds) = ([INET, 0, 0, 0], [0, 0, 0, SUBSYSTEM]);
    let (table, chain, hook, outgoing_device) = match origin {
        // oif
        Origin::Own => ("dormouse\0", "output\0", 3, expression("meta\0", &[number(1, 1), number(2, 5)])),
        // fib daddr oif
        Origin::Forwarded => (
            "dormouse-containers\0",
            "prerouting\0",
            0,
            expression("fib\0", &[number(1, 1), number(2, 1), number(3, 2)]),
        ),
    };
    let mut batch = Batch::default();
    batch.push(16, 0, &bounds);

    // nft add table ip TABLE '{ flags owner; }'
    batch.create(kind(0), &header, &[attribute(1, table), number(2, 2)]);
    // nft add chain ip TABLE HOOK '{ type nat hook HOOK priority 0; }'
    let hook = nested(4, &[number(1, hook), number(2, 0)]);
    batch.create(kind(3), &header, &[attribute(1, table), attribute(3, chain), hook, attribute(7, "nat\0")]);
    // nft add rule ip TABLE HOOK OUTGOING_DEVICE eth0 meta l4proto PROTOCOL redirect to :PORT
    for (protocol, port) in [(TCP, tcp_port), (UDP, dns_port)] {
        let transport = 16;
        let mut steps = vec![
            outgoing_device.clone(),
            expression("cmp\0", &[number(1, 1), number(2, 0), data(3, &DEVICE.to_ne_bytes())]),
            expression("meta\0", &[number(1, 1), number(2, transport)]),
            expression("cmp\0", &[number(1, 1), number(2, 0), data(3, &[protocol])]),
        ];
        if protocol == UDP {
            // udp dport 53
            steps.push(expression("payload\0", &[number(1, 1), number(2, 2), number(3, 2), number(4, 2)]));
            steps.push(expression("cmp\0", &[number(1, 1), number(2, 0), data(3, &DNS_PORT.to_be_bytes())]));
        }
        steps.push(expression("immediate\0", &[number(1, 1), data(2, &port.to_be_bytes())]));
        steps.push(expression("redir\0", &[number(1, 1)]));
        batch.create(kind(6), &header, &[attribute(1, table), attribute(2, chain), nested(4, &steps)]);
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

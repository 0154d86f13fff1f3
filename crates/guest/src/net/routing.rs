//! The network device, its route, and the rules for who may take that route.
//!
//! Each message stands under the command that would send it. The numbers are those of the kernel's
//! `rtnetlink.h` and `fib_rules.h`.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE, RTM_NEWRULE};

use super::netlink::{Batch, attribute, nested};

/// The index that `eth0` is given.
pub const ETH0: u32 = 100;
const LOOPBACK: u32 = 1;

pub const INET: u8 = 2;
const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const DNS_PORT: u16 = 53;

const NO_TABLE: u8 = 0;
const MAIN_TABLE: u8 = 254;
const VETH_INFO_PEER: u16 = 1;
const FRA_PRIORITY: u16 = 6;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_UNREACHABLE: u8 = 7;

const FIRST_RULE_PRIORITY: u32 = 100;
/// A locally administered address. Neither end of `eth0` uses ARP, so each sends to its own, and
/// both have this one.
const HARDWARE_ADDRESS: [u8; 6] = [0x02, 0, 198, 18, 0, 1];

/// A `struct ifinfomsg` that sets these flags of a device.
fn device_header(index: u32, flags: i32) -> Vec<u8> {
    let flags = flags.cast_unsigned();
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// Makes an `eth0` that leads nowhere, for a container.
pub fn add_dummy_device() -> io::Result<()> {
    // The host's kernel may lack the first kind. The other end of the second stays here, and down.
    add_device("dummy\0").or_else(|_| add_device("veth\0"))
}

fn add_device(kind: &str) -> io::Result<()> {
    // ip link add eth0 type KIND
    let name = attribute(libc::IFLA_IFNAME, "eth0\0");
    let kind = attribute(libc::IFLA_INFO_KIND, kind);
    let link_info = nested(libc::IFLA_LINKINFO, &[kind]);

    let mut batch = Batch::default();
    batch.create(RTM_NEWLINK, &device_header(ETH0, 0), &[name, link_info]);
    batch.send_to_routing()
}

/// Makes an `eth0` here, and another in `peers_namespace` that is joined to it.
pub fn add_veth_pair(peers_namespace: BorrowedFd) -> io::Result<()> {
    // ip link add eth0 address ADDRESS arp off type veth
    //     peer eth0 address ADDRESS arp off netns NAMESPACE
    let header = device_header(ETH0, libc::IFF_NOARP);
    let name = attribute(libc::IFLA_IFNAME, "eth0\0");
    let address = attribute(libc::IFLA_ADDRESS, HARDWARE_ADDRESS);
    let namespace = attribute(
        libc::IFLA_NET_NS_FD,
        peers_namespace.as_raw_fd().to_ne_bytes(),
    );
    let peer = attribute(
        VETH_INFO_PEER,
        [&header[..], &name, &address, &namespace].concat(),
    );
    let kind = attribute(libc::IFLA_INFO_KIND, "veth\0");
    let data = nested(libc::IFLA_INFO_DATA, &[peer]);
    let link_info = nested(libc::IFLA_LINKINFO, &[kind, data]);

    let mut batch = Batch::default();
    batch.create(RTM_NEWLINK, &header, &[name, address, link_info]);
    batch.send_to_routing()
}

/// Brings the devices up, and gives `eth0` an address and the default route.
pub fn bring_up(address: Ipv4Addr) -> io::Result<()> {
    let mut batch = Batch::default();
    // ip link set lo up
    batch.create(RTM_NEWLINK, &device_header(LOOPBACK, libc::IFF_UP), &[]);
    // ip link set eth0 up
    batch.create(RTM_NEWLINK, &device_header(ETH0, libc::IFF_UP), &[]);

    // ip address add ADDRESS/32 dev eth0
    let ifaddrmsg = [[INET, 32, 0, 0], ETH0.to_ne_bytes()].concat();
    let local = attribute(libc::IFA_LOCAL, address.octets());
    batch.create(RTM_NEWADDR, &ifaddrmsg, &[local]);

    // ip route add default dev eth0
    let any_destination = [INET, 0, 0, 0];
    let kind = [
        MAIN_TABLE,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_LINK,
        libc::RTN_UNICAST,
    ];
    let no_flags = [0; 4];
    let rtmsg = [any_destination, kind, no_flags].concat();
    let device = attribute(libc::RTA_OIF, ETH0.to_ne_bytes());
    batch.create(RTM_NEWROUTE, &rtmsg, &[device]);

    batch.send_to_routing()
}

/// Lets only TCP and DNS take the default route. Anything else fails at once rather than time out.
pub fn refuse_other_protocols() -> io::Result<()> {
    let lookup_main = rule_header(MAIN_TABLE, FR_ACT_TO_TBL);
    let unreachable = rule_header(NO_TABLE, FR_ACT_UNREACHABLE);
    let not_by_default_route = attribute(FRA_SUPPRESS_PREFIXLEN, 0u32.to_ne_bytes());
    let rules = [
        // ip rule add lookup main suppress_prefixlength 0
        (lookup_main, vec![not_by_default_route]),
        // ip rule add ipproto tcp lookup main
        (lookup_main, vec![protocol(TCP)]),
        // ip rule add ipproto udp dport 53 lookup main
        (lookup_main, vec![protocol(UDP), ports(DNS_PORT, DNS_PORT)]),
        // ip rule add ipproto udp dport 1-65534 unreachable
        //
        // That is the widest range. `ip route get` asks with no port, and must get the route.
        (unreachable, vec![protocol(UDP), ports(1, u16::MAX - 1)]),
        // ip rule add ipproto icmp unreachable
        (unreachable, vec![protocol(ICMP)]),
    ];

    let mut batch = Batch::default();
    for (priority, (header, mut attributes)) in (FIRST_RULE_PRIORITY..).zip(rules) {
        attributes.push(attribute(FRA_PRIORITY, priority.to_ne_bytes()));
        batch.create(RTM_NEWRULE, &header, &attributes);
    }
    batch.send_to_routing()
}

/// A `struct fib_rule_hdr`.
fn rule_header(table: u8, action: u8) -> [u8; 12] {
    [INET, 0, 0, 0, table, 0, 0, action, 0, 0, 0, 0]
}

fn protocol(number: u8) -> Vec<u8> {
    attribute(FRA_IP_PROTO, [number])
}

fn ports(first: u16, last: u16) -> Vec<u8> {
    attribute(
        FRA_DPORT_RANGE,
        [first, last].map(u16::to_ne_bytes).concat(),
    )
}

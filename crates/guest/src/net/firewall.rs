//! The nftables rules that redirect TCP connections and DNS queries to init.
//!
//! Each message stands under the command that would send it. The numbers are those of the kernel's
//! `nfnetlink.h` and `nf_tables.h`.

use std::io;
use std::os::fd::OwnedFd;

use super::netlink::{Batch, attribute, nested};
use super::routing::{DNS_PORT, ETH0, INET, TCP, UDP};

const TABLE: &str = "dormouse\0";

const NFNL_SUBSYS_NFTABLES: u8 = 10;
const NFNL_MSG_BATCH_BEGIN: u16 = 16;
const NFNL_MSG_BATCH_END: u16 = 17;
/// The `struct nfgenmsg` of the two messages that enclose a batch.
const BATCH_HEADER: [u8; 4] = [0, 0, 0, NFNL_SUBSYS_NFTABLES];

const NFT_MSG_NEWTABLE: u8 = 0;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_OWNER: u32 = 2;

const NFT_MSG_NEWCHAIN: u8 = 3;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NF_INET_PRE_ROUTING: u32 = 0;
const NF_INET_LOCAL_OUT: u32 = 3;

const NFT_MSG_NEWRULE: u8 = 6;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFT_META_IIF: u32 = 4;
const NFT_META_OIF: u32 = 5;
const NFT_META_L4PROTO: u32 = 16;
/// The one register that all our expressions use.
const NFT_REG_1: u32 = 1;

/// Which packets a chain of the firewall sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Packets that the workload's own processes send.
    Own,
    /// Packets that the workload has forwarded, as they arrive at the other end of its `eth0`.
    Forwarded,
}

struct Chain {
    name: &'static str,
    hook: u32,
    /// The fact about a packet that must be `eth0`: the device that it leaves by, or came in by.
    device_key: u32,
}

impl Origin {
    fn chain(self) -> Chain {
        match self {
            Self::Own => Chain {
                name: "output\0",
                hook: NF_INET_LOCAL_OUT,
                device_key: NFT_META_OIF,
            },
            Self::Forwarded => Chain {
                name: "prerouting\0",
                hook: NF_INET_PRE_ROUTING,
                device_key: NFT_META_IIF,
            },
        }
    }
}

/// Redirects connections to `tcp_port`, and queries to `dns_port`.
///
/// The rules last as long as the socket that is returned, and `nft flush ruleset` leaves them
/// alone.
pub fn redirect(origin: Origin, tcp_port: u16, dns_port: u16) -> io::Result<OwnedFd> {
    let chain = origin.chain();
    let mut batch = Batch::default();
    batch.push(NFNL_MSG_BATCH_BEGIN, 0, &BATCH_HEADER);
    add_table(&mut batch);
    add_chain(&mut batch, &chain);
    add_rule(&mut batch, &chain, TCP, tcp_port);
    add_rule(&mut batch, &chain, UDP, dns_port);
    batch.push(NFNL_MSG_BATCH_END, 0, &BATCH_HEADER);
    batch.send_to_netfilter()
}

fn add_table(batch: &mut Batch) {
    // nft add table ip TABLE '{ flags owner; }'
    let attributes = [
        attribute(NFTA_TABLE_NAME, TABLE),
        number(NFTA_TABLE_FLAGS, NFT_TABLE_F_OWNER),
    ];
    add_message(batch, NFT_MSG_NEWTABLE, &attributes);
}

fn add_chain(batch: &mut Batch, chain: &Chain) {
    // nft add chain ip TABLE CHAIN '{ type nat hook HOOK priority 0; }'
    let hook = [
        number(NFTA_HOOK_HOOKNUM, chain.hook),
        number(NFTA_HOOK_PRIORITY, 0),
    ];
    let attributes = [
        attribute(NFTA_CHAIN_TABLE, TABLE),
        attribute(NFTA_CHAIN_NAME, chain.name),
        nested(NFTA_CHAIN_HOOK, &hook),
        attribute(NFTA_CHAIN_TYPE, "nat\0"),
    ];
    add_message(batch, NFT_MSG_NEWCHAIN, &attributes);
}

fn add_rule(batch: &mut Batch, chain: &Chain, protocol: u8, to_port: u16) {
    // nft add rule ip TABLE CHAIN DEVICE eth0 meta l4proto PROTOCOL redirect to :PORT
    let mut expressions = vec![
        load_meta(chain.device_key),
        require_equal(&ETH0.to_ne_bytes()),
        load_meta(NFT_META_L4PROTO),
        require_equal(&[protocol]),
    ];
    if protocol == UDP {
        // udp dport 53
        expressions.push(load_destination_port());
        expressions.push(require_equal(&DNS_PORT.to_be_bytes()));
    }
    expressions.push(load_value(&to_port.to_be_bytes()));
    expressions.push(redirect_to_loaded_port());

    let attributes = [
        attribute(NFTA_RULE_TABLE, TABLE),
        attribute(NFTA_RULE_CHAIN, chain.name),
        nested(NFTA_RULE_EXPRESSIONS, &expressions),
    ];
    add_message(batch, NFT_MSG_NEWRULE, &attributes);
}

fn add_message(batch: &mut Batch, message: u8, attributes: &[Vec<u8>]) {
    let kind = u16::from_be_bytes([NFNL_SUBSYS_NFTABLES, message]);
    let nfgenmsg = [INET, 0, 0, 0];
    batch.create(kind, &nfgenmsg, attributes);
}

fn load_meta(key: u32) -> Vec<u8> {
    const NFTA_META_DREG: u16 = 1;
    const NFTA_META_KEY: u16 = 2;
    let attributes = [
        number(NFTA_META_DREG, NFT_REG_1),
        number(NFTA_META_KEY, key),
    ];
    expression("meta\0", &attributes)
}

fn load_destination_port() -> Vec<u8> {
    const NFTA_PAYLOAD_DREG: u16 = 1;
    const NFTA_PAYLOAD_BASE: u16 = 2;
    const NFTA_PAYLOAD_OFFSET: u16 = 3;
    const NFTA_PAYLOAD_LEN: u16 = 4;
    const NFT_PAYLOAD_TRANSPORT_HEADER: u32 = 2;
    let attributes = [
        number(NFTA_PAYLOAD_DREG, NFT_REG_1),
        number(NFTA_PAYLOAD_BASE, NFT_PAYLOAD_TRANSPORT_HEADER),
        number(NFTA_PAYLOAD_OFFSET, 2),
        number(NFTA_PAYLOAD_LEN, 2),
    ];
    expression("payload\0", &attributes)
}

fn load_value(value: &[u8]) -> Vec<u8> {
    const NFTA_IMMEDIATE_DREG: u16 = 1;
    const NFTA_IMMEDIATE_DATA: u16 = 2;
    let attributes = [
        number(NFTA_IMMEDIATE_DREG, NFT_REG_1),
        data(NFTA_IMMEDIATE_DATA, value),
    ];
    expression("immediate\0", &attributes)
}

/// Ends the rule unless what was loaded last is `value`.
fn require_equal(value: &[u8]) -> Vec<u8> {
    const NFTA_CMP_SREG: u16 = 1;
    const NFTA_CMP_OP: u16 = 2;
    const NFTA_CMP_DATA: u16 = 3;
    const NFT_CMP_EQ: u32 = 0;
    let attributes = [
        number(NFTA_CMP_SREG, NFT_REG_1),
        number(NFTA_CMP_OP, NFT_CMP_EQ),
        data(NFTA_CMP_DATA, value),
    ];
    expression("cmp\0", &attributes)
}

fn redirect_to_loaded_port() -> Vec<u8> {
    const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
    expression("redir\0", &[number(NFTA_REDIR_REG_PROTO_MIN, NFT_REG_1)])
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    const NFTA_LIST_ELEM: u16 = 1;
    const NFTA_EXPR_NAME: u16 = 1;
    const NFTA_EXPR_DATA: u16 = 2;
    let parts = [
        attribute(NFTA_EXPR_NAME, name),
        nested(NFTA_EXPR_DATA, attributes),
    ];
    nested(NFTA_LIST_ELEM, &parts)
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, value.to_be_bytes())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    const NFTA_DATA_VALUE: u16 = 1;
    nested(kind, &[attribute(NFTA_DATA_VALUE, value)])
}

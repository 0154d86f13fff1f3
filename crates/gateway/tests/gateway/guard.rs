//! Which addresses reach the dialer.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use dormouse_gateway::{Network, Policy, SystemNetwork};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UdpSocket};

use crate::world::{OWN, PUBLIC, World, allowing, assert_has, assert_served, full, rules};

#[tokio::test]
async fn no_forbidden_address_reaches_the_dialer() {
    let world = World::new(Policy::open()).await;
    for (hosts, kind) in [
        (
            "127.0.0.1 127.1 2130706433 0x7f000001 0177.0.0.1 127.0.0.1. \
             ①②⑦.0.0.1 127-8-8-8.at.test",
            "loopback",
        ),
        (
            "::1 [::1] 0:0:0:0:0:0:0:1 ::ffff:127.0.0.1 ::ffff:7f00:1 64:ff9b::7f00:1",
            "loopback",
        ),
        (
            "10.0.0.1 172.31.255.255 192-168-1-1.at.test 100.64.0.1 fd12::1 64:ff9b::a00:1",
            "private",
        ),
        ("169.254.1.1 fe80::1", "link-local"),
        (
            "169.254.169.254 0xa9fea9fe 169.254.170.2 168-63-129-16.at.test fd00:ec2::254",
            "cloud metadata",
        ),
        (
            "0.0.0.0 0 :: 255.255.255.255 224.0.0.1 ff02::1 ::7f00:1 \
             2002:7f00:1:: 2001::1 fec0::1",
            "reserved",
        ),
        (OWN, "local"),
    ] {
        for host in hosts.split(' ') {
            let reply = world.get(host, 80).await;
            assert!(reply.starts_with("HTTP/1.1 403"), "{host}: {reply}");
            assert_has(&reply, &format!("a {kind} address"));
        }
    }
    assert_has(&world.get("fe80::1%eth0", 80).await, "not a host name");
    assert!(world.dialed().is_empty());
}

/// The addresses that get dialed when a guest tries `hosts`, with some private ranges opened.
async fn dialed_with_opened_ranges(hosts: &[&str]) -> HashSet<String> {
    let opened = ["10.1.0.0/16", "169.254.0.0/16", "169.254.170.2/32"];
    let world = World::with(allowing("*.at.test,10.0.0.0/8"), |settings| {
        settings.routes.allow_private = opened.map(|range| range.parse().unwrap()).into();
    })
    .await;
    for host in hosts {
        world.get(host, 80).await;
    }
    world.dialed()
}

#[tokio::test]
async fn the_operator_can_open_private_ranges() {
    let hosts = ["10.1.2.3", "10.2.0.1", "169-254-1-1.at.test", "169.254.1.2"];
    let expected = ["10.1.2.3:80", "169.254.1.1:80"].map(String::from);
    assert_eq!(dialed_with_opened_ranges(&hosts).await, expected.into());
}

#[tokio::test]
async fn a_metadata_service_is_opened_only_by_its_exact_address() {
    let hosts = ["169-254-169-254.at.test", "169-254-170-2.at.test"];
    let expected = ["169.254.170.2:80".to_owned()];
    assert_eq!(dialed_with_opened_ranges(&hosts).await, expected.into());
}

#[tokio::test]
async fn of_several_addresses_only_permitted_ones_are_dialed_until_one_answers() {
    let world = World::new(Policy {
        deny: rules("8.8.0.0/16"),
        ..Policy::open()
    })
    .await;
    let host = "10-0-0-1_8-8-8-8_93-184-216-254_93-184-216-34.at.test";
    assert_served(&world.get(host, 80).await);
    let expected = ["93.184.216.254:80".to_owned(), format!("{PUBLIC}:80")];
    assert_eq!(world.dialed(), expected.into());
}

#[tokio::test]
async fn a_name_whose_only_address_is_denied_is_refused_with_the_rule() {
    let world = World::new(Policy {
        deny: rules("8.8.0.0/16"),
        ..Policy::open()
    })
    .await;
    let reply = world.get("8-8-4-4.at.test", 80).await;
    assert_has(&reply, "the rule `8.8.0.0/16` denies");
    assert!(world.dialed().is_empty());
}

/// A name server's reply: `addresses` for IPv4, and loopback for IPv6.
fn answer(query: &[u8], addresses: &[Ipv4Addr], flags: PacketFlag) -> Vec<u8> {
    let query = Packet::parse(query).unwrap();
    let question = query.questions[0].clone();
    let mut reply = Packet::new_reply(query.id());
    let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, 0, data);
    match question.qtype {
        QTYPE::TYPE(TYPE::A) => reply.answers.extend(
            addresses
                .iter()
                .map(|&address| record(RData::A(address.into()))),
        ),
        _ => reply
            .answers
            .push(record(RData::AAAA(Ipv6Addr::LOCALHOST.into()))),
    }
    reply.set_flags(flags);
    reply.questions.push(question.clone());
    reply.build_bytes_vec().unwrap()
}

#[tokio::test]
async fn a_name_that_turns_to_a_forbidden_address_is_dialed_only_where_it_was_checked() {
    let world = World::new(Policy::open()).await;
    let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    *world.network.name_server.lock() = server.local_addr().ok();
    let (address, current) = tokio::sync::watch::channel(PUBLIC.parse().unwrap());
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, asker)) = server.recv_from(&mut query).await {
            let reply = answer(&query[..length], &[*current.borrow()], PacketFlag::empty());
            server.send_to(&reply, asker).await.unwrap();
        }
    });
    // The origin closes after each reply, so the guest's one connection needs a second dial.
    let mut guest = world.http1("api.test").await;
    for (next, status) in [
        (Ipv4Addr::new(169, 254, 169, 254), 200),
        (Ipv4Addr::LOCALHOST, 403),
    ] {
        guest.ready().await.unwrap();
        let reply = guest
            .send_request(hyper::Request::new(full("")))
            .await
            .unwrap();
        assert_eq!(reply.status(), status);
        address.send_replace(next);
    }
    assert_eq!(
        world.network_log(),
        [
            "resolve api.test",
            &format!("dial {PUBLIC}:443"),
            "resolve api.test"
        ]
    );
}

#[tokio::test]
async fn a_long_answer_is_fetched_again_over_tcp() {
    let (udp, tcp) = loop {
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
        if let Ok(udp) = UdpSocket::bind(tcp.local_addr().unwrap()).await {
            break (udp, tcp);
        }
    };
    let network = SystemNetwork {
        name_servers: vec![udp.local_addr().unwrap()],
    };
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, asker)) = udp.recv_from(&mut query).await {
            udp.send_to(
                &answer(&query[..length], &[], PacketFlag::TRUNCATION),
                asker,
            )
            .await
            .unwrap();
            let mut socket = tcp.accept().await.unwrap().0;
            let length = socket.read_u16().await.unwrap().into();
            socket.read_exact(&mut query[..length]).await.unwrap();
            let reply = answer(
                &query[..length],
                &[Ipv4Addr::LOCALHOST; 50],
                PacketFlag::empty(),
            );
            socket
                .write_u16(reply.len().try_into().unwrap())
                .await
                .unwrap();
            socket.write_all(&reply).await.unwrap();
        }
    });
    assert_eq!(network.resolve("many.test").await.unwrap().len(), 51);
}

#[test]
fn loopback_is_one_of_the_hosts_own_addresses() {
    assert!(SystemNetwork::default().is_own(Ipv4Addr::LOCALHOST.into()));
}

#[tokio::test]
async fn mapped_only_reaches_nothing_but_the_map() {
    let world = World::with(Policy::open(), |settings| {
        settings.routes.mapped_only = true;
        settings.routes.hosts.insert(
            "api.test:443".parse().unwrap(),
            "tcp://10.0.0.7:8443".parse().unwrap(),
        );
    })
    .await;
    for (host, port) in [("public.test", 443), ("api.test", 8443), (PUBLIC, 443)] {
        assert_has(&world.get(host, port).await, "mapped_only");
    }
    assert_served(&world.get("mapped.test", 443).await);
    assert_served(&world.get("api.test", 443).await);
    assert_eq!(
        world.network_log(),
        ["dial 127.0.0.1:4000", "dial 10.0.0.7:8443"]
    );
}

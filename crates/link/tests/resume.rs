//! Two real ends of the link, over a pipe that behaves like virtio-serial: the guest never sees a
//! cut.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use dormouse_link::{Link, LinkError};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

/// Starts a guest that echoes every stream, and returns the far end of its pipe.
fn echoing_guest() -> DuplexStream {
    let (port, wire) = duplex(4096);
    let guest = Link::guest();
    let pump = guest.clone();
    tokio::spawn(async move { pump.run(port).await });
    tokio::spawn(async move {
        while let Some(stream) = guest.accept().await {
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(stream);
                tokio::io::copy(&mut from, &mut to).await?;
                to.shutdown().await
            });
        }
    });
    wire
}

/// Connects the host until `bytes` have gone one way or the other; what is then in flight is lost.
async fn connect_for(host: &Link, wire: &mut DuplexStream, bytes: u64) {
    let (near, far) = duplex(4096);
    let (from_host, mut to_host) = tokio::io::split(far);
    let (from_guest, mut to_guest) = tokio::io::split(wire);
    let mut from_host = from_host.take(bytes);
    let mut from_guest = from_guest.take(bytes);
    tokio::select! {
        biased;
        error = host.run(near) => panic!("{error}"),
        _ = tokio::io::copy(&mut from_host, &mut to_guest) => {}
        _ = tokio::io::copy(&mut from_guest, &mut to_host) => {}
    }
}

async fn echo(host: &Link, data: &[u8]) -> Vec<u8> {
    let (mut from, mut to) = tokio::io::split(host.open());
    let mut back = Vec::new();
    let send = async {
        to.write_all(data).await?;
        to.shutdown().await
    };
    tokio::try_join!(send, from.read_to_end(&mut back)).unwrap();
    back
}

fn pattern(length: usize, step: usize) -> Vec<u8> {
    (0..length)
        .map(|n| (n * step + n / 251).to_le_bytes()[0])
        .collect()
}

/// Echoes two streams at once, while the pipe is cut after each of `cuts` bytes in turn.
async fn echo_across_cuts(cuts: Vec<u64>, one: &[u8], two: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let host = Link::host(42);
    let mut wire = echoing_guest();
    let pipes = async {
        for bytes in cuts.into_iter().chain([u64::MAX]) {
            connect_for(&host, &mut wire, bytes).await;
        }
    };
    tokio::select! {
        () = pipes => unreachable!(),
        () = tokio::time::sleep(Duration::from_secs(600)) => panic!("the link is stuck"),
        back = async { tokio::join!(echo(&host, one), echo(&host, two)) } => back,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn streams_arrive_exactly_once_across_cuts(
        cuts in prop::collection::vec(prop_oneof![1..80u64, 1..90_000u64], 0..20),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let one = pattern(400_000, 7);
        let two = pattern(150_000, 13);
        let back = runtime.block_on(echo_across_cuts(cuts, &one, &two));
        prop_assert!(back == (one, two));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_nobody_reads_blocks_only_itself() {
    let host = Link::host(1);
    let wire = echoing_guest();
    let pump = host.clone();
    tokio::spawn(async move { pump.run(wire).await });
    let mut unread = host.open();
    let flood = vec![0; 4 << 20];
    let written = tokio::time::timeout(Duration::from_secs(5), unread.write_all(&flood)).await;
    assert!(written.is_err());
    assert_eq!(echo(&host, b"still here").await, b"still here");
}

#[tokio::test(start_paused = true)]
async fn a_new_host_starts_clean_among_stale_bytes() {
    let mut wire = echoing_guest();
    let old = Link::host(1);
    let data = pattern(300_000, 3);
    tokio::select! {
        _ = echo(&old, &data) => panic!("the cut should come first"),
        () = connect_for(&old, &mut wire, 100_000) => {}
    }
    let new = Link::host(1000);
    tokio::select! {
        back = echo(&new, b"fresh") => assert_eq!(back, b"fresh"),
        () = connect_for(&new, &mut wire, u64::MAX) => unreachable!(),
    }
}

#[tokio::test(start_paused = true)]
async fn garbage_in_mid_session_ends_the_link() {
    let host = Link::host(1);
    let mut wire = echoing_guest();
    let (near, mut far) = duplex(4096);
    let guest = async {
        tokio::select! {
            _ = echo(&host, b"hello") => {}
            _ = tokio::io::copy_bidirectional(&mut far, &mut wire) => unreachable!(),
        }
        far.write_all(b"not a frame").await.unwrap();
    };
    let (error, ()) = tokio::join!(host.run(near), guest);
    assert!(matches!(error, LinkError::Corrupt(_)), "{error}");
    host.end();
    assert!(host.open().write_all(b"x").await.is_err());
}

//! Times copying a file in and out, beside the raw channel between host and guest.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use dormouse_api::sandbox::Sandbox;
use dormouse_sandbox::bare::BareMachine;
use futures_util::stream;
use reqwest::{Body, Method};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::api::send;
use crate::process_ram;
use crate::report::{Figure, Row, Samples};
use crate::rig::Rig;

const MIB: usize = 1 << 20;
const MAX_ROUNDS: usize = 3;
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The guest's end of a raw copy. It opens the spare port and leaves it to `dd`. It sends a byte to
/// say that it is ready, takes everything in, sends another byte, and sends everything out.
const RAW_COPY: &str = r#"
import glob, os, socket, sys
if ports := glob.glob("/dev/vport*p2"):
    fd = os.open(ports[0], os.O_RDWR)
else:
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, int(sys.argv[2])))
    listener.listen()
    fd = listener.accept()[0].detach()
os.dup2(fd, 0), os.dup2(fd, 1)
dd = f"dd bs=1M count={sys.argv[1]} iflag=fullblock status=none"
os.execlp("sh", "sh", "-c", f"echo; {dd} of=/dev/null; echo; {dd} if=/dev/zero")
"#;

#[derive(Default)]
struct CopyTimes {
    inward: Samples,
    outward: Samples,
}

pub async fn in_and_out(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let mib = rig.scale.copied_mib;
    let block = random_block();
    let sandbox = rig.api.create().await?;
    let snapshot = rig.template_snapshot_of(&sandbox)?;
    let bare = rig.prepare_bare(&snapshot, &sandbox).await?.boot().await?;

    let server = rig.server_pid();
    process_ram::reset_peak(server)?;
    let ram_before = process_ram::resident(server)?;

    let mut ours = CopyTimes::default();
    let mut raw = CopyTimes::default();
    for _ in 0..rig.scale.slow_rounds.min(MAX_ROUNDS) {
        time_raw_copy(&bare, &block, mib, &mut raw).await?;
        ours.inward.time(upload(rig, &sandbox, &block, mib)).await?;
        ours.outward.time(download(rig, &sandbox, mib)).await?;
        let clean_up = ["/bin/sh", "-c", "rm file; sync"];
        rig.api.run(&sandbox, &clean_up).await?;
    }
    bare.end().await?;

    let growth = process_ram::peak(server)? - ram_before;
    let growth = Figure::single("The server's growth meanwhile, at its peak", growth);
    Ok(vec![
        compare(format!("Copying {mib} MiB in"), &ours.inward, &raw.inward),
        compare(
            format!("Copying {mib} MiB out"),
            &ours.outward,
            &raw.outward,
        ),
        Row::new(growth, "MB", None, None),
    ])
}

fn compare(name: String, ours: &Samples, raw: &Samples) -> Row {
    Row::of_times(ours.summarize(name), raw.summarize("The raw channel"), 2.0)
}

/// One MiB that cannot be compressed, and is the same in every run.
fn random_block() -> Bytes {
    let mut block = vec![0; MIB];
    blake3::Hasher::new().finalize_xof().fill(&mut block);
    Bytes::from(block)
}

async fn upload(rig: &Rig, sandbox: &Sandbox, block: &Bytes, mib: usize) -> anyhow::Result<()> {
    let blocks = std::iter::repeat_n(block.clone(), mib).map(Ok::<_, Infallible>);
    let request = rig
        .api
        .sandbox_request(sandbox, Method::POST, "/files?path=file")
        .body(Body::wrap_stream(stream::iter(blocks)));
    send(request).await?;
    Ok(())
}

async fn download(rig: &Rig, sandbox: &Sandbox, mib: usize) -> anyhow::Result<()> {
    let mut response = rig.api.download(sandbox, "file").await?;
    let mut bytes = 0;
    while let Some(chunk) = response.chunk().await? {
        bytes += chunk.len();
    }
    ensure!(bytes == mib * MIB, "the download has {bytes} bytes");
    Ok(())
}

/// Copies `mib` blocks into a bare machine and as many out, over its spare port.
async fn time_raw_copy(
    bare: &BareMachine,
    block: &[u8],
    mib: usize,
    times: &mut CopyTimes,
) -> anyhow::Result<()> {
    let host_end = async {
        let mut pipe = loop {
            match bare.spare_port().await {
                Ok(pipe) => break pipe,
                Err(_) => tokio::time::sleep(CONNECT_RETRY_DELAY).await,
            }
        };
        pipe.read_u8().await?;

        let started = Instant::now();
        for _ in 0..mib {
            pipe.write_all(block).await?;
        }
        pipe.read_u8().await?;
        times.inward.push_time(started.elapsed());

        let started = Instant::now();
        let mut buffer = vec![0; MIB];
        for _ in 0..mib {
            pipe.read_exact(&mut buffer).await?;
        }
        times.outward.push_time(started.elapsed());

        // The pipe is returned so that the port stays open until the guest's end has closed.
        anyhow::Ok(pipe)
    };

    let size = mib.to_string();
    let port = dormouse_vmm::SPARE_VSOCK_PORT.to_string();
    let guest_end = async {
        bare.run(&["python3", "-c", RAW_COPY, &size, &port]).await?;
        anyhow::Ok(())
    };
    tokio::try_join!(host_end, guest_end)?;
    Ok(())
}

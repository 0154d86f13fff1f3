//! Commands, copies and harnesses in one sandbox.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use dormouse_api::chat::Chat;
use dormouse_api::host::{Harness, Progress};
use dormouse_api::sandbox::Sandbox;
use dormouse_sandbox::bare::Bare;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Row;
use crate::api::send;
use crate::report::Samples;
use crate::rig::{Rig, megabytes};

const MIB: usize = 1 << 20;
/// Runs its arguments a few times, and prints the microseconds that the last run took.
const TIME_INSIDE: &str = r#"for _ in 1 2 3; do from=${EPOCHREALTIME/./}; "$@"; to=${EPOCHREALTIME/./}; done; echo $((to - from))"#;
/// Opens the spare port, and leaves it to `dd`: a byte to say that it is ready, everything in, a byte, everything out.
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

pub async fn exec(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (sandbox, mut rows) = (rig.api.create(None).await?, Vec::new());
    // The second is what E2B's SDKs run.
    for command in [&["/bin/true"][..], &["/bin/bash", "-lc", "true"]] {
        let (mut ours, mut inside) = (Samples::default(), Samples::default());
        for _ in 0..rig.scale.rounds {
            let timed = [&["/bin/bash", "-c", TIME_INSIDE, "time"], command].concat();
            inside.add(Duration::from_micros(
                rig.api.run(&sandbox, &timed).await?.trim().parse()?,
            ));
            for _ in 0..2 {
                rig.api.run(&sandbox, command).await?;
            }
            ours.time(rig.api.run(&sandbox, command)).await?;
        }
        rows.push(Row::times(
            ours.named(format!("Exec of `{}`", command.join(" "))),
            inside.named("Spawned by a shell inside"),
            1.25,
        ));
    }
    Ok(rows)
}

/// A whole call, from an agent's sandbox: its role, its rules, its schema and its audit record.
pub async fn tools(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let chat: Chat = rig
        .api
        .post("/api/v1/agents/shell/chats", json!({}))
        .await?
        .json()
        .await?;
    let sandbox: Sandbox = rig
        .api
        .post(&format!("/sandboxes/{}/connect", chat.sandbox), json!({}))
        .await?
        .json()
        .await?;
    let (commands, mut times) = (
        [&["tools", "account", "show"][..], &["true"]],
        [Samples::default(), Samples::default()],
    );
    for _ in 0..rig.scale.rounds {
        for (command, times) in commands.iter().zip(&mut times) {
            for _ in 0..2 {
                rig.api.run(&sandbox, command).await?;
            }
            times.time(rig.api.run(&sandbox, command)).await?;
        }
    }
    Ok(vec![Row::times(
        times[0].named("Exec of `tools account show`"),
        times[1].named("Exec of `true`"),
        1.5,
    )])
}

async fn raw_copy(
    bare: &Bare,
    block: &[u8],
    mib: usize,
    times: &mut [Samples; 2],
) -> anyhow::Result<()> {
    let host = async {
        let mut pipe = loop {
            match bare.spare_port().await {
                Ok(pipe) => break pipe,
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        };
        pipe.read_u8().await?;
        let started = Instant::now();
        for _ in 0..mib {
            pipe.write_all(block).await?;
        }
        pipe.read_u8().await?;
        times[0].add(started.elapsed());
        let (started, mut buffer) = (Instant::now(), vec![0; MIB]);
        for _ in 0..mib {
            pipe.read_exact(&mut buffer).await?;
        }
        times[1].add(started.elapsed());
        // The port stays open until the guest's end has been closed.
        anyhow::Ok(pipe)
    };
    let (size, port) = (mib.to_string(), dormouse_vmm::SPARE_VSOCK_PORT.to_string());
    let guest = async { Ok(bare.run(&["python3", "-c", RAW_COPY, &size, &port]).await?) };
    tokio::try_join!(host, guest).map(drop)
}

pub async fn copy(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (sandbox, mib, server) = (
        rig.api.create(None).await?,
        rig.scale.copied_mib,
        rig.server_pid(),
    );
    let mut block = vec![0; MIB];
    blake3::Hasher::new().finalize_xof().fill(&mut block);
    let block = Bytes::from(block);
    let bare = rig
        .bare(&rig.shape_of(&sandbox)?, &sandbox)
        .await?
        .boot()
        .await?;
    let (mut ours, mut raw) = <([Samples; 2], [Samples; 2])>::default();
    // This starts the count of the server's peak afresh.
    fs_err::write(format!("/proc/{server}/clear_refs"), "5")?;
    let before = megabytes(server, "status", "VmRSS:")?;
    for _ in 0..rig.scale.slow_rounds.min(3) {
        raw_copy(&bare, &block, mib, &mut raw).await?;
        let blocks = futures_util::stream::iter(
            std::iter::repeat_n(block.clone(), mib).map(Ok::<_, Infallible>),
        );
        let upload = rig.api.inside(&sandbox, Method::POST, "/files?path=file");
        ours[0]
            .time(send(upload.body(reqwest::Body::wrap_stream(blocks))))
            .await?;
        let download = async {
            let (mut response, mut bytes) = (
                send(rig.api.inside(&sandbox, Method::GET, "/files?path=file")).await?,
                0,
            );
            while let Some(chunk) = response.chunk().await? {
                bytes += chunk.len();
            }
            ensure!(bytes == mib * MIB, "the download has {bytes} bytes");
            Ok(())
        };
        ours[1].time(download).await?;
        rig.api
            .run(&sandbox, &["/bin/sh", "-c", "rm file; sync"])
            .await?;
    }
    bare.end().await?;
    let grown = Samples(vec![megabytes(server, "status", "VmHWM:")? - before]);
    let ways = ["in", "out"].into_iter().zip(ours.iter().zip(&raw));
    let rows = ways.map(|(way, (ours, raw))| {
        Row::times(
            ours.named(format!("Copying {mib} MiB {way}")),
            raw.named("The raw channel"),
            2.0,
        )
    });
    Ok(rows
        .chain([Row::new(
            grown.named("The server's growth meanwhile, at its peak"),
            "MB",
            None,
            None,
        )])
        .collect())
}

/// Ready means that it has answered ACP's `initialize`.
pub async fn harness(rig: &Rig, name: &str) -> anyhow::Result<Row> {
    let progress = rig
        .api
        .post(&format!("/api/v1/harnesses/{name}/install"), Value::Null)
        .await?
        .text()
        .await?;
    if let Progress::Failed { message } =
        serde_json::from_str(progress.lines().last().unwrap_or_default())?
    {
        bail!(message);
    }
    let installed: Vec<Harness> = rig.api.get("/api/v1/harnesses").await?.json().await?;
    let command = &installed
        .first()
        .context("no harness is installed")?
        .command;
    rig.api
        .post("/api/v1/agents", json!({"name": "timed", "harness": name}))
        .await?;
    let chat: Chat = rig
        .api
        .post("/api/v1/agents/timed/chats", json!({}))
        .await?
        .json()
        .await?;
    let sandbox: Sandbox = rig
        .api
        .post(&format!("/sandboxes/{}/connect", chat.sandbox), json!({}))
        .await?
        .json()
        .await?;

    let hello =
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 1}}).to_string();
    let feed = [
        "/bin/sh",
        "-c",
        r#"{ echo "$0"; sleep 600; } | "$@""#,
        &hello,
    ];
    let argv: Vec<_> = feed
        .into_iter()
        .chain(command.iter().map(String::as_str))
        .collect();
    let mut times = Samples::default();
    for _ in 0..rig.scale.slow_rounds {
        rig.api.sleep(&sandbox, false).await?;
        let said = times
            .time(
                rig.api
                    .run_until(&sandbox, &argv, |said| said.contains("\"jsonrpc\"")),
            )
            .await?;
        ensure!(said.contains("\"result\""), "{name} did not start: {said}");
    }
    Ok(Row::new(
        times.named(format!("Cold boot to a ready {name}")),
        "ms",
        None,
        None,
    ))
}

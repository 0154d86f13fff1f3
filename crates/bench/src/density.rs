//! What many sandboxes cost, idle and asleep.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::Row;
use crate::report::Samples;
use crate::rig::{Rig, megabytes};

const SETTLE: Duration = Duration::from_secs(3);

fn share(pid: u32) -> anyhow::Result<f64> {
    megabytes(pid, "smaps_rollup", "Pss:")
}

pub async fn idle(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let count = rig.scale.idle;
    let server_before = share(rig.server_pid())?;
    for _ in 0..count {
        rig.api.create(None).await?;
    }
    let name = format!("Host RAM (PSS) of each of {count} idle sandboxes");
    Ok(vec![compare_ram(rig, server_before, name).await?])
}

/// What sandboxes take of the disk while they sleep, and of RAM once they have been woken.
pub async fn woken(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let count = rig.scale.woken;
    let server_before = share(rig.server_pid())?;
    let mut disk = Samples::default();
    for _ in 0..count {
        let sandbox = rig.api.create(None).await?;
        rig.api.sleep(&sandbox, true).await?;
        disk.0
            .push(unshared_bytes(&rig.folder_of(&sandbox))? as f64 / 1e6);
    }
    for sandbox in rig.api.list().await? {
        let sandbox = rig
            .api
            .post(&format!("/sandboxes/{}/connect", sandbox.id), json!({}))
            .await?
            .json()
            .await?;
        rig.api.run_true(&sandbox).await?;
    }
    let name = format!("Host RAM (PSS) of each of {count} idle woken sandboxes");
    Ok(vec![
        Row::new(
            disk.named("Disk for an idle sleeper"),
            "MB",
            None,
            Some(10.0),
        ),
        compare_ram(rig, server_before, name).await?,
    ])
}

/// The room that deleting a folder would free.
fn unshared_bytes(path: &Path) -> std::io::Result<u64> {
    let about = fs_err::symlink_metadata(path)?;
    if !about.is_dir() {
        return Ok(if about.nlink() == 1 {
            about.blocks() * 512
        } else {
            0
        });
    }
    let mut bytes = about.blocks() * 512;
    for entry in fs_err::read_dir(path)? {
        bytes += unshared_bytes(&entry?.path())?;
    }
    Ok(bytes)
}

/// Measures the sandboxes that are running and deletes them. Then does the same with as many bare machines.
async fn compare_ram(rig: &Rig, server_before: f64, name: String) -> anyhow::Result<Row> {
    tokio::time::sleep(SETTLE).await;
    let all = rig.api.list().await?;
    let servers_part = (share(rig.server_pid())? - server_before).max(0.0) / all.len() as f64;
    let mut ours = Samples::default();
    for sandbox in &all {
        ours.0.push(
            share(
                sandbox
                    .dormouse
                    .vmm_pid
                    .context("a sandbox is not running")?,
            )? + servers_part,
        );
    }
    rig.api.delete_all().await?;

    let shape = rig
        .flatten(&rig.shape_of(all.first().context("there is no sandbox")?)?)
        .await?;
    let mut machines = Vec::new();
    for like in &all {
        machines.push(rig.bare(&shape, like).await?.restore().await?);
    }
    tokio::time::sleep(SETTLE).await;
    let bare = Samples(
        machines
            .iter()
            .map(|machine| share(machine.pid()))
            .collect::<anyhow::Result<_>>()?,
    );
    for machine in machines {
        machine.end().await?;
    }
    Ok(Row::new(
        ours.named(name),
        "MB",
        Some(bare.named("Bare restored VMMs")),
        Some(1.2),
    ))
}

pub async fn sleepers(rig: &mut Rig) -> anyhow::Result<Vec<Row>> {
    let (many, mut made, mut ram) = (rig.scale.sleepers, 0, 0.0f64);
    let (mut lists, mut starts) = (Vec::new(), Vec::new());
    for count in [many / 10, many] {
        let api = &rig.api;
        let add = async |_| api.sleep(&api.create(None).await?, true).await;
        stream::iter(std::mem::replace(&mut made, count)..count)
            .map(Ok)
            .try_for_each_concurrent(3, add)
            .await?;
        ram = megabytes(rig.server_pid(), "status", "VmRSS:")?;
        let (mut list, mut start) = (Samples::default(), Samples::default());
        for _ in 0..rig.scale.slow_rounds {
            rig.stop().await?;
            start.time(rig.start(0)).await?;
        }
        for _ in 0..rig.scale.rounds {
            list.time(rig.api.list()).await?;
        }
        ram = ram.max(megabytes(rig.server_pid(), "status", "VmRSS:")?);
        lists.push(list.named(format!("`ls` of {count}")));
        starts.push(start.named(format!("Start-up with {count}")));
    }
    let is_ours = |process: &fs_err::DirEntry| {
        std::fs::read_link(process.path().join("cwd"))
            .is_ok_and(|cwd| cwd.starts_with(rig.home.root.join("sandboxes")))
    };
    let processes = fs_err::read_dir("/proc")?.flatten().filter(is_ours).count();
    let alone = |name: String, value, unit, most| {
        Row::new(Samples(vec![value]).named(name), unit, None, Some(most))
    };
    Ok(vec![
        alone(
            format!("Processes of {many} sleeping sandboxes"),
            processes as f64,
            "",
            0.0,
        ),
        alone(format!("The server's RAM with {many}"), ram, "MB", 100.0),
        Row::times(lists[1].clone(), lists[0].clone(), 10.0),
        Row::times(starts[1].clone(), starts[0].clone(), 10.0),
    ])
}

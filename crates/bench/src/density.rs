//! Measures what many sandboxes cost, both idle and asleep.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use dormouse_api::sandbox::Sandbox;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::api::Api;
use crate::process_ram;
use crate::report::{Figure, Row, Samples};
use crate::rig::Rig;

/// How long machines are left alone before their RAM is measured.
const QUIET_TIME: Duration = Duration::from_secs(3);
const CONCURRENT_CREATES: usize = 3;
/// The unit in which `stat` counts a file's blocks.
const BLOCK_BYTES: u64 = 512;

/// Measures the RAM of new sandboxes that are idle.
pub async fn idle(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let count = rig.scale.idle;
    let server_ram_before = process_ram::proportional(rig.server_pid())?;
    for _ in 0..count {
        rig.api.create().await?;
    }
    let name = format!("Host RAM (PSS) of each of {count} idle sandboxes");
    Ok(vec![compare_ram(rig, server_ram_before, name).await?])
}

/// Measures what sandboxes take of the disk while they sleep, and of RAM once they are woken.
pub async fn woken(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let count = rig.scale.woken;
    let server_ram_before = process_ram::proportional(rig.server_pid())?;

    let mut disk = Samples::default();
    for _ in 0..count {
        let sandbox = create_asleep(&rig.api).await?;
        let bytes = unshared_bytes(&rig.folder_of(&sandbox))?;
        disk.push(bytes as f64 / 1e6);
    }
    for listed in rig.api.list().await? {
        let sandbox = rig.api.connect(&listed.id).await?;
        rig.api.run_true(&sandbox).await?;
    }

    let disk = disk.summarize("Disk for an idle sleeper");
    let name = format!("Host RAM (PSS) of each of {count} idle woken sandboxes");
    Ok(vec![
        Row::new(disk, "MB", None, Some(10.0)),
        compare_ram(rig, server_ram_before, name).await?,
    ])
}

async fn create_asleep(api: &Api) -> anyhow::Result<Sandbox> {
    let sandbox = api.create().await?;
    api.sleep(&sandbox).await?;
    Ok(sandbox)
}

/// The space that deleting a file or folder would free. A file with other hard links frees none.
fn unshared_bytes(path: &Path) -> io::Result<u64> {
    let metadata = fs_err::symlink_metadata(path)?;
    let mut bytes = metadata.blocks() * BLOCK_BYTES;
    if !metadata.is_dir() {
        let is_shared = metadata.nlink() != 1;
        return Ok(if is_shared { 0 } else { bytes });
    }
    for entry in fs_err::read_dir(path)? {
        bytes += unshared_bytes(&entry?.path())?;
    }
    Ok(bytes)
}

/// Measures the running sandboxes and deletes them, and then measures as many bare machines.
async fn compare_ram(rig: &Rig, server_ram_before: f64, name: String) -> anyhow::Result<Row> {
    tokio::time::sleep(QUIET_TIME).await;
    let sandboxes = rig.api.list().await?;

    // Each sandbox is also charged an equal share of what the server has grown by.
    let server_growth = process_ram::proportional(rig.server_pid())? - server_ram_before;
    let server_share = server_growth.max(0.0) / sandboxes.len() as f64;
    let mut ours = Samples::default();
    for sandbox in &sandboxes {
        let vmm_pid = sandbox.dormouse.vmm_pid;
        let vmm_pid = vmm_pid.context("a sandbox is not running")?;
        ours.push(process_ram::proportional(vmm_pid)? + server_share);
    }
    rig.api.delete_all().await?;

    let bare = measure_bare_ram(rig, &sandboxes).await?;
    let bare = bare.summarize("Bare restored VMMs");
    Ok(Row::new(ours.summarize(name), "MB", Some(bare), Some(1.2)))
}

/// Measures the RAM of one bare machine for each of these sandboxes, with all running at once.
async fn measure_bare_ram(rig: &Rig, sandboxes: &[Sandbox]) -> anyhow::Result<Samples> {
    let first = sandboxes.first().context("there is no sandbox")?;
    let snapshot = rig.flatten(&rig.template_snapshot_of(first)?).await?;
    let mut machines = Vec::new();
    for like in sandboxes {
        let prepared = rig.prepare_bare(&snapshot, like).await?;
        machines.push(prepared.restore().await?);
    }

    tokio::time::sleep(QUIET_TIME).await;
    let mut ram = Samples::default();
    for machine in &machines {
        ram.push(process_ram::proportional(machine.pid())?);
    }
    for machine in machines {
        machine.end().await?;
    }
    Ok(ram)
}

/// Measures the server with many sleeping sandboxes, beside the same server with a tenth as many.
pub async fn sleepers(rig: &mut Rig) -> anyhow::Result<Vec<Row>> {
    let count = rig.scale.sleepers;
    let tenth = count / 10;
    add_sleepers(&rig.api, tenth).await?;
    let few = measure_server(rig, tenth).await?;
    add_sleepers(&rig.api, count - tenth).await?;
    let many = measure_server(rig, count).await?;

    let processes = count_sandbox_processes(rig)? as f64;
    let processes = Figure::single(
        format!("Processes of {count} sleeping sandboxes"),
        processes,
    );
    let ram = Figure::single(format!("The server's RAM with {count}"), many.ram_mb);
    Ok(vec![
        Row::new(processes, "", None, Some(0.0)),
        Row::new(ram, "MB", None, Some(100.0)),
        Row::of_times(many.list, few.list, 10.0),
        Row::of_times(many.start_up, few.start_up, 10.0),
    ])
}

async fn add_sleepers(api: &Api, count: usize) -> anyhow::Result<()> {
    stream::iter(0..count)
        .map(|_| create_asleep(api))
        .buffer_unordered(CONCURRENT_CREATES)
        .try_collect::<Vec<Sandbox>>()
        .await?;
    Ok(())
}

/// What a server costs with a certain number of sleeping sandboxes.
struct ServerCosts {
    list: Figure,
    start_up: Figure,
    /// The larger of the server's RAM after making the sandboxes and after restarting with them.
    ram_mb: f64,
}

async fn measure_server(rig: &mut Rig, sleepers: usize) -> anyhow::Result<ServerCosts> {
    let ram_before_restart = process_ram::resident(rig.server_pid())?;

    let mut starts = Samples::default();
    for _ in 0..rig.scale.slow_rounds {
        rig.stop_server().await?;
        starts.time(rig.start_server(0)).await?;
    }
    let mut lists = Samples::default();
    for _ in 0..rig.scale.rounds {
        lists.time(rig.api.list()).await?;
    }

    let ram_after_restart = process_ram::resident(rig.server_pid())?;
    Ok(ServerCosts {
        list: lists.summarize(format!("`ls` of {sleepers}")),
        start_up: starts.summarize(format!("Start-up with {sleepers}")),
        ram_mb: ram_before_restart.max(ram_after_restart),
    })
}

/// Counts the processes whose working folder is that of one of the rig's sandboxes.
fn count_sandbox_processes(rig: &Rig) -> io::Result<usize> {
    let sandboxes = rig.home.root.join("sandboxes");
    let processes = fs_err::read_dir("/proc")?.flatten();
    let folders = processes.filter_map(|entry| std::fs::read_link(entry.path().join("cwd")).ok());
    Ok(folders.filter(|cwd| cwd.starts_with(&sandboxes)).count())
}

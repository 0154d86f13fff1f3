//! What many sandboxes cost, idle and asleep.

use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::Row;
use crate::report::Samples;
use crate::rig::{Rig, megabytes};

const SETTLE: Duration = Duration::from_secs(3);

fn share(pid: u32) -> anyhow::Result<f64> {
    megabytes(pid, "smaps_rollup", "Pss:")
}

pub async fn idle(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (count, before) = (rig.scale.idle, share(rig.server_pid())?);
    for _ in 0..count {
        rig.api.create(None).await?;
    }
    tokio::time::sleep(SETTLE).await;
    let (all, server) = (rig.api.list().await?, (share(rig.server_pid())? - before).max(0.0) / count as f64);
    let ours =
        all.iter().map(|sandbox| Ok(share(sandbox.dormouse.vmm_pid.context("a sandbox is not running")?)? + server));
    let ours = Samples(ours.collect::<anyhow::Result<_>>()?);
    rig.api.delete_all().await?;

    let mut machines = Vec::new();
    for like in &all {
        machines.push(rig.bare(&rig.shape_of(like)?, like).await?.restore().await?);
    }
    tokio::time::sleep(SETTLE).await;
    let bare = Samples(machines.iter().map(|machine| share(machine.pid())).collect::<anyhow::Result<_>>()?);
    for machine in machines {
        machine.end().await?;
    }
    let ours = ours.named(format!("Host RAM (PSS) of each of {count} idle sandboxes"));
    Ok(vec![Row::new(ours, "MB", Some(bare.named("Bare restored VMMs")), Some(1.2))])
}

pub async fn sleepers(rig: &mut Rig) -> anyhow::Result<Vec<Row>> {
    let (many, mut made, mut ram) = (rig.scale.sleepers, 0, 0.0f64);
    let (mut lists, mut starts) = (Vec::new(), Vec::new());
    for count in [many / 10, many] {
        let api = &rig.api;
        let add = async |_| api.sleep(&api.create(None).await?, true).await;
        stream::iter(std::mem::replace(&mut made, count)..count).map(Ok).try_for_each_concurrent(3, add).await?;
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
        std::fs::read_link(process.path().join("cwd")).is_ok_and(|cwd| cwd.starts_with(rig.home.root.join("sandboxes")))
    };
    let processes = fs_err::read_dir("/proc")?.flatten().filter(is_ours).count();
    let alone = |name: String, value, unit, most| Row::new(Samples(vec![value]).named(name), unit, None, Some(most));
    Ok(vec![
        alone(format!("Processes of {many} sleeping sandboxes"), processes as f64, "", 0.0),
        alone(format!("The server's RAM with {many}"), ram, "MB", 100.0),
        Row::times(lists[1].clone(), lists[0].clone(), 10.0),
        Row::times(starts[1].clone(), starts[0].clone(), 10.0),
    ])
}

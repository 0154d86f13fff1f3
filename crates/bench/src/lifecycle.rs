//! Times creating, waking, sleeping and forking.
//!
//! Each round measures ours and then its baseline, or the reverse, so both meet the same noise.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dormouse_api::sandbox::Sandbox;
use dormouse_api::snapshot::{Forked, Snapshot};
use dormouse_vmm::SaveRam;
use futures_util::future::try_join_all;
use serde_json::json;

use crate::report::{Row, Samples};
use crate::rig::{Rig, settle};

const BARE_RESTORE: &str = "Bare restore";
const POOL_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POOL_POLLS: usize = 600;

/// Restores a bare machine of the size of `like` from the folder `from`, and adds the time.
async fn time_bare_restore(
    rig: &Rig,
    from: &Path,
    like: &Sandbox,
    times: &mut Samples,
) -> anyhow::Result<()> {
    let prepared = rig.prepare_bare(from, like).await?;
    settle().await;
    let machine = times.time(prepared.restore()).await?;
    machine.end().await?;
    settle().await;
    Ok(())
}

async fn wait_for_pool(rig: &Rig) -> anyhow::Result<()> {
    for _ in 0..MAX_POOL_POLLS {
        let metrics = rig.api.get("/metrics").await?.text().await?;
        if metrics.contains("\ndormouse_pooled 1\n") {
            return Ok(());
        }
        tokio::time::sleep(POOL_POLL_INTERVAL).await;
    }
    bail!("the pool did not fill")
}

pub async fn create(rig: &mut Rig) -> anyhow::Result<Vec<Row>> {
    let like = rig.api.create().await?;
    rig.api.delete(&like).await?;
    let snapshot = rig.flatten(&rig.template_snapshot_of(&like)?).await?;

    // The pool is measured first, so that the server is left without one for the other groups.
    let cases = [
        (1, "Create, from the pool", 0.6),
        (0, "Create, with no pool", 1.25),
    ];
    let mut rows = Vec::new();
    for (pool_size, name, target) in cases {
        rig.stop_server().await?;
        rig.start_server(pool_size).await?;

        let mut ours = Samples::default();
        let mut bare = Samples::default();
        for _ in 0..rig.scale.rounds {
            if pool_size > 0 {
                wait_for_pool(rig).await?;
            }
            time_bare_restore(rig, &snapshot, &like, &mut bare).await?;
            let sandbox = ours.time(rig.api.create()).await?;
            rig.api.delete(&sandbox).await?;
        }
        let baseline = bare.summarize(BARE_RESTORE);
        rows.push(Row::of_times(ours.summarize(name), baseline, target));
    }
    rows.reverse();
    Ok(rows)
}

pub async fn wake(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let sandbox = rig.api.create().await?;
    let folder = rig.folder_of(&sandbox);
    rig.api.sleep(&sandbox).await?;
    let saved = rig.flatten(&folder).await?;
    rig.api.run_true(&sandbox).await?;

    let mut wakes = Samples::default();
    let mut bare_restores = Samples::default();
    for _ in 0..rig.scale.rounds {
        rig.api.sleep(&sandbox).await?;
        time_bare_restore(rig, &saved, &sandbox, &mut bare_restores).await?;
        wakes.time(rig.api.run_true(&sandbox)).await?;
    }

    let mut cold_boots = Samples::default();
    let mut bare_boots = Samples::default();
    for _ in 0..rig.scale.slow_rounds {
        rig.api.make_cold(&sandbox).await?;
        let prepared = rig.prepare_bare(&folder, &sandbox).await?;
        let machine = bare_boots.time(prepared.boot()).await?;
        machine.end().await?;
        cold_boots.time(rig.api.run_true(&sandbox)).await?;
    }

    let wake = wakes.summarize("Wake");
    let bare_boot = bare_boots.summarize("Cold boot to init's first answer");
    Ok(vec![
        Row::of_times(wake.clone(), bare_restores.summarize(BARE_RESTORE), 1.25),
        Row::of_times(wake, cold_boots.summarize("Our cold boot"), 0.1),
        Row::new(bare_boot, "ms", None, None),
    ])
}

pub async fn sleep(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let sandbox = rig.api.create_with(json!({"memoryMB": 4096})).await?;
    let folder = rig.folder_of(&sandbox);

    let mut ours = Samples::default();
    let mut full_snapshots = Samples::default();
    for round in 0..rig.scale.rounds {
        settle().await;
        ours.time(rig.api.sleep(&sandbox)).await?;
        if round < rig.scale.slow_rounds {
            let prepared = rig.prepare_bare(&folder, &sandbox).await?;
            let mut machine = prepared.saving(SaveRam::Full).restore().await?;
            full_snapshots.push_time(machine.time_snapshot().await?);
            machine.end().await?;
        }
        rig.api.run_true(&sandbox).await?;
    }
    Ok(vec![Row::of_times(
        ours.summarize("Sleep of an idle 4 GiB sandbox"),
        full_snapshots.summarize("The VMM's full snapshot"),
        0.2,
    )])
}

struct Fork {
    children: Vec<Sandbox>,
    /// How long the parent's processes were paused.
    paused_ms: f64,
}

impl Fork {
    /// Forks a sandbox, and returns once a first command has exited in every child.
    async fn make(rig: &Rig, parent: &Sandbox, count: u32) -> anyhow::Result<Self> {
        let path = format!("/sandboxes/{}/fork", parent.id);
        let body = json!({"count": count});
        let results: Vec<Forked> = rig.api.post_and_read(&path, body).await?;
        let first = results.first().context("the fork made nothing")?;
        let paused_ms = first.dormouse.paused_ms;

        let children: Vec<Sandbox> = results
            .into_iter()
            .filter_map(|result| result.sandbox)
            .collect();
        ensure!(
            u32::try_from(children.len()) == Ok(count),
            "only {} of {count} forks could be made",
            children.len()
        );
        try_join_all(children.iter().map(|child| rig.api.run_true(child))).await?;
        Ok(Self {
            children,
            paused_ms,
        })
    }

    async fn delete(self, rig: &Rig) -> anyhow::Result<()> {
        try_join_all(self.children.iter().map(|child| rig.api.delete(child))).await?;
        Ok(())
    }
}

pub async fn fork(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let count = rig.scale.forks;
    let parent = rig.api.create().await?;
    let path = format!("/sandboxes/{}/snapshots", parent.id);
    let snapshot: Snapshot = rig.api.post_and_read(&path, json!({})).await?;
    let snapshot_folder = rig.home.root.join("snapshots").join(&snapshot.id);
    let saved = rig.flatten(&snapshot_folder).await?;

    let mut ours = Samples::default();
    let mut bare = Samples::default();
    for _ in 0..rig.scale.slow_rounds {
        let mut restores = Samples::default();
        for _ in 0..count {
            time_bare_restore(rig, &saved, &parent, &mut restores).await?;
        }
        bare.push(restores.sum());

        let fork = ours.time(Fork::make(rig, &parent, count)).await?;
        fork.delete(rig).await?;
    }
    Ok(vec![Row::of_times(
        ours.summarize(format!("Fork {count}")),
        bare.summarize(format!("{count} bare restores in turn")),
        1.0,
    )])
}

/// Measures how the parent's pause in a fork grows with what is on its disk. Only a file system
/// with reflinks can keep that pause short, so only there is it given a target.
pub async fn pause(rig: &Rig, has_reflinks: bool) -> anyhow::Result<Vec<Row>> {
    let mib = rig.scale.written_mib;
    let empty_parent = rig.api.create().await?;
    let full_parent = rig.api.create().await?;
    // The write bypasses the guest's cache, so the parents differ in their disks and not their RAM.
    let write =
        format!("dd if=/dev/zero of=file bs=1M count={mib} oflag=direct conv=fsync status=none");
    let argv = ["/bin/sh", "-c", &write];
    rig.api.run(&full_parent, &argv).await?;

    let rounds = if has_reflinks {
        rig.scale.rounds
    } else {
        rig.scale.slow_rounds
    };
    let mut empty = Samples::default();
    let mut full = Samples::default();
    for _ in 0..rounds {
        empty.push(pause_ms(rig, &empty_parent).await?);
        full.push(pause_ms(rig, &full_parent).await?);
    }

    let name = format!("The parent's pause in a fork, with {mib} MiB on its disk");
    let baseline = empty.summarize("With an empty disk");
    let target = has_reflinks.then_some(2.0);
    let row = Row::new(full.summarize(name), "ms", Some(baseline), target);
    Ok(vec![row])
}

/// Forks a sandbox once, and returns how long it was paused.
async fn pause_ms(rig: &Rig, parent: &Sandbox) -> anyhow::Result<f64> {
    let fork = Fork::make(rig, parent, 1).await?;
    let paused_ms = fork.paused_ms;
    fork.delete(rig).await?;

    // Freeing a large copy keeps the file system busy, and the next pause would wait for that.
    rustix::fs::syncfs(fs_err::File::open(&rig.home.root)?)?;
    settle().await;
    Ok(paused_ms)
}

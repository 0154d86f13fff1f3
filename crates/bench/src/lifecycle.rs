//! Create, wake, sleep and fork. Each round takes ours and its baseline in turn, so both meet the same noise.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_api::sandbox::Sandbox;
use dormouse_api::snapshot::{Forked, Snapshot};
use dormouse_vmm::SaveRam;
use futures_util::future::try_join_all;
use serde_json::json;

use crate::Row;
use crate::report::Samples;
use crate::rig::Rig;

const BARE_RESTORE: &str = "Bare restore";
/// For the host to finish with the machine before, which would otherwise be charged to the next.
const SETTLE: Duration = Duration::from_millis(200);
const POOL_PATIENCE: usize = 600;

async fn bare_restore(
    rig: &Rig,
    from: &Path,
    like: &Sandbox,
    times: &mut Samples,
) -> anyhow::Result<()> {
    let prepared = rig.bare(from, like).await?;
    tokio::time::sleep(SETTLE).await;
    times.time(prepared.restore()).await?.end().await?;
    tokio::time::sleep(SETTLE).await;
    Ok(())
}

async fn wait_for_pool(rig: &Rig) -> anyhow::Result<()> {
    for _ in 0..POOL_PATIENCE {
        if rig
            .api
            .get("/metrics")
            .await?
            .text()
            .await?
            .contains("\ndormouse_pooled 1\n")
        {
            return Ok(());
        }
        tokio::time::sleep(SETTLE).await;
    }
    anyhow::bail!("the pool did not fill")
}

pub async fn create(rig: &mut Rig) -> anyhow::Result<Vec<Row>> {
    let like = rig.api.create(None).await?;
    rig.api.delete(&like).await?;
    let shape = rig.flatten(&rig.shape_of(&like)?).await?;
    let mut rows = Vec::new();
    for (pool, name, target) in [
        (1, "Create, from the pool", 0.6),
        (0, "Create, with no pool", 1.25),
    ] {
        rig.stop().await?;
        rig.start(pool).await?;
        let (mut ours, mut bare) = (Samples::default(), Samples::default());
        for _ in 0..rig.scale.rounds {
            if pool > 0 {
                wait_for_pool(rig).await?;
            }
            bare_restore(rig, &shape, &like, &mut bare).await?;
            rig.api
                .delete(&ours.time(rig.api.create(None)).await?)
                .await?;
        }
        rows.insert(
            0,
            Row::times(ours.named(name), bare.named(BARE_RESTORE), target),
        );
    }
    Ok(rows)
}

pub async fn wake(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let [mut ours, mut bare, mut cold, mut init] = <[Samples; 4]>::default();
    let sandbox = rig.api.create(None).await?;
    rig.api.sleep(&sandbox, true).await?;
    let sleeper = rig.flatten(&rig.folder_of(&sandbox)).await?;
    rig.api.run_true(&sandbox).await?;
    for _ in 0..rig.scale.rounds {
        rig.api.sleep(&sandbox, true).await?;
        bare_restore(rig, &sleeper, &sandbox, &mut bare).await?;
        ours.time(rig.api.run_true(&sandbox)).await?;
    }
    for _ in 0..rig.scale.slow_rounds {
        rig.api.sleep(&sandbox, false).await?;
        let prepared = rig.bare(&rig.folder_of(&sandbox), &sandbox).await?;
        init.time(prepared.boot()).await?.end().await?;
        cold.time(rig.api.run_true(&sandbox)).await?;
    }
    Ok(vec![
        Row::times(ours.named("Wake"), bare.named(BARE_RESTORE), 1.25),
        Row::times(ours.named("Wake"), cold.named("Our cold boot"), 0.1),
        Row::new(
            init.named("Cold boot to init's first answer"),
            "ms",
            None,
            None,
        ),
    ])
}

pub async fn sleep(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (mut ours, mut full) = (Samples::default(), Samples::default());
    let sandbox = rig.api.create(Some(4096)).await?;
    for round in 0..rig.scale.rounds {
        tokio::time::sleep(SETTLE).await;
        ours.time(rig.api.sleep(&sandbox, true)).await?;
        if round < rig.scale.slow_rounds {
            let prepared = rig.bare(&rig.folder_of(&sandbox), &sandbox).await?;
            let mut bare = prepared.saving(SaveRam::Full).restore().await?;
            full.add(bare.time_snapshot().await?);
            bare.end().await?;
        }
        rig.api.run_true(&sandbox).await?;
    }
    Ok(vec![Row::times(
        ours.named("Sleep of an idle 4 GiB sandbox"),
        full.named("The VMM's full snapshot"),
        0.2,
    )])
}

/// The children, and how long the parent stood still in milliseconds.
async fn fork_of(rig: &Rig, parent: &Sandbox, count: u32) -> anyhow::Result<(Vec<Sandbox>, f64)> {
    let path = format!("/sandboxes/{}/fork", parent.id);
    let forked: Vec<Forked> = rig
        .api
        .post(&path, json!({"count": count}))
        .await?
        .json()
        .await?;
    let paused = forked
        .first()
        .context("the fork made nothing")?
        .dormouse
        .paused_ms;
    let children: Vec<_> = forked
        .into_iter()
        .filter_map(|forked| forked.sandbox)
        .collect();
    ensure!(
        u32::try_from(children.len()) == Ok(count),
        "only {} of {count} forks could be made",
        children.len()
    );
    try_join_all(children.iter().map(|child| rig.api.run_true(child))).await?;
    Ok((children, paused))
}

pub async fn fork(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (mut ours, mut bare, count) = (Samples::default(), Samples::default(), rig.scale.forks);
    let parent = rig.api.create(None).await?;
    let snapshot: Snapshot = rig
        .api
        .post(&format!("/sandboxes/{}/snapshots", parent.id), json!({}))
        .await?
        .json()
        .await?;
    let snapshot = rig
        .flatten(&rig.home.root.join("snapshots").join(&snapshot.id))
        .await?;
    for _ in 0..rig.scale.slow_rounds {
        let mut each = Samples::default();
        for _ in 0..count {
            bare_restore(rig, &snapshot, &parent, &mut each).await?;
        }
        bare.0.push(each.0.iter().sum());
        let (children, _) = ours.time(fork_of(rig, &parent, count)).await?;
        try_join_all(children.iter().map(|child| rig.api.delete(child))).await?;
    }
    Ok(vec![Row::times(
        ours.named(format!("Fork {count}")),
        bare.named(format!("{count} bare restores in turn")),
        1.0,
    )])
}

pub async fn pause(rig: &Rig, reflinks: bool) -> anyhow::Result<Vec<Row>> {
    let (parents, mib) = (
        [rig.api.create(None).await?, rig.api.create(None).await?],
        rig.scale.written_mib,
    );
    // It passes the guest's cache by, so that the two differ in their disks and not in their RAM.
    let write =
        format!("dd if=/dev/zero of=file bs=1M count={mib} oflag=direct conv=fsync status=none");
    rig.api.run(&parents[1], &["/bin/sh", "-c", &write]).await?;
    let mut times = <[Samples; 2]>::default();
    for _ in 0..if reflinks {
        rig.scale.rounds
    } else {
        rig.scale.slow_rounds
    } {
        for (parent, times) in parents.iter().zip(&mut times) {
            let (children, paused) = fork_of(rig, parent, 1).await?;
            times.0.push(paused);
            try_join_all(children.iter().map(|child| rig.api.delete(child))).await?;
            // Freeing a large copy keeps the file system busy, and the next pause would wait for that.
            rustix::fs::syncfs(fs_err::File::open(&rig.home.root)?)?;
            tokio::time::sleep(SETTLE).await;
        }
    }
    let ours = times[1].named(format!(
        "The parent's pause in a fork, with {mib} MiB on its disk"
    ));
    Ok(vec![Row::new(
        ours,
        "ms",
        Some(times[0].named("With an empty disk")),
        reflinks.then_some(2.0),
    )])
}

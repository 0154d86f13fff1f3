//! Measures the `container` driver, in place of the groups that need saved RAM.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::ensure;

use crate::report::{Row, Samples};
use crate::rig::{Rig, settle};

const FACTOR: &str = "/usr/bin/factor";
/// The product of two primes of 15 digits, which takes a moment to factor.
const NUMBER: &str = "1000000000000128000000000003367";

pub async fn create(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let runtime = dormouse_server::container_runtime(&rig.home)?;
    let like = rig.api.create().await?;
    let snapshot = rig.template_snapshot_of(&like)?;

    let mut bare = Samples::default();
    let mut creates = Samples::default();
    let mut boots = Samples::default();
    for _ in 0..rig.scale.rounds {
        let prepared = rig.prepare_bare(&snapshot, &like).await?;
        bare.push_time(prepared.time_runc(&runtime).await?);
        settle().await;

        let sandbox = creates.time(rig.api.create()).await?;
        rig.api.make_cold(&sandbox).await?;
        settle().await;

        boots.time(rig.api.run_true(&sandbox)).await?;
        rig.api.delete(&sandbox).await?;
        settle().await;
    }

    let bare = bare.summarize("A bare `runc run`");
    let create = creates.summarize("Create to a first command");
    let boot = boots.summarize("Cold to a first command");
    Ok(vec![
        Row::of_times(create, bare.clone(), 2.0),
        Row::new(boot, "ms", Some(bare), None),
    ])
}

pub async fn compute(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let sandbox = rig.api.create().await?;

    // The host runs the guest's own copy of the program, so that only the place differs.
    let program = rig.api.download(&sandbox, FACTOR).await?.bytes().await?;
    let host_copy = rig.home.root.join("factor");
    fs_err::write(&host_copy, program)?;
    fs_err::set_permissions(&host_copy, Permissions::from_mode(0o700))?;

    let argv = [FACTOR, NUMBER];
    let mut inside = Samples::default();
    let mut on_host = Samples::default();
    for _ in 0..rig.scale.rounds {
        inside.time(rig.api.run(&sandbox, &argv)).await?;

        let started = Instant::now();
        let status = Command::new(&host_copy)
            .arg(NUMBER)
            .stdout(Stdio::null())
            .status()?;
        ensure!(status.success(), "`factor` failed");
        on_host.push_time(started.elapsed());
    }
    Ok(vec![Row::of_times(
        inside.summarize("A CPU-bound command"),
        on_host.summarize("The same program on the host"),
        1.1,
    )])
}

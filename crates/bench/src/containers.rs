//! What is measured of the `container` driver in place of the groups that need saved RAM.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::ensure;

use crate::Row;
use crate::report::Samples;
use crate::rig::Rig;

/// The guest's own copy of the program is run on both sides, so that only the place differs.
const PROGRAM: &str = "/usr/bin/factor";
/// Primes of 15 digits, whose product takes a moment to take apart.
const NUMBER: &str = "1000000000000128000000000003367";

pub async fn create(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (runtime, first) = (
        dormouse_server::container_runtime(&rig.home)?,
        rig.api.create(None).await?,
    );
    let [mut created, mut woken, mut bare] = <[Samples; 3]>::default();
    for _ in 0..rig.scale.rounds {
        bare.add(
            rig.bare(&rig.shape_of(&first)?, &first)
                .await?
                .time_runc(&runtime)
                .await?,
        );
        rig.settle().await;
        let sandbox = created.time(rig.api.create(None)).await?;
        rig.api.sleep(&sandbox, false).await?;
        rig.settle().await;
        woken.time(rig.api.run_true(&sandbox)).await?;
        rig.api.delete(&sandbox).await?;
        rig.settle().await;
    }
    let bare = bare.named("A bare `runc run`");
    Ok(vec![
        Row::times(
            created.named("Create to a first command"),
            bare.clone(),
            2.0,
        ),
        Row::new(
            woken.named("Cold to a first command"),
            "ms",
            Some(bare),
            None,
        ),
    ])
}

pub async fn compute(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (sandbox, copy) = (rig.api.create(None).await?, rig.home.root.join("factor"));
    let download = crate::api::send(rig.api.inside(
        &sandbox,
        reqwest::Method::GET,
        &format!("/files?path={PROGRAM}"),
    ));
    fs_err::write(&copy, download.await?.bytes().await?)?;
    fs_err::set_permissions(&copy, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
    let [mut inside, mut outside] = <[Samples; 2]>::default();
    let argv = [PROGRAM, NUMBER];
    for _ in 0..rig.scale.rounds {
        inside.time(rig.api.run(&sandbox, &argv)).await?;
        let started = Instant::now();
        ensure!(
            Command::new(&copy)
                .args(&argv[1..])
                .stdout(Stdio::null())
                .status()?
                .success(),
            "`factor` failed"
        );
        outside.add(started.elapsed());
    }
    Ok(vec![Row::times(
        inside.named("A CPU-bound command"),
        outside.named("The same program on the host"),
        1.1,
    )])
}

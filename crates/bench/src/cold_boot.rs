//! What is measured against a cold boot: a desktop's first screenshot, and the lean kernel.

use anyhow::ensure;
use dormouse_api::sandbox::Sandbox;
use reqwest::Method;
use serde_json::{Value, json};

use crate::Row;
use crate::api::send;
use crate::report::Samples;
use crate::rig::Rig;

/// As E2B's SDK takes one.
async fn screenshot(rig: &Rig, sandbox: &Sandbox) -> anyhow::Result<()> {
    rig.api
        .run(
            sandbox,
            &[
                "/bin/bash",
                "-l",
                "-c",
                "scrot --pointer --overwrite /tmp/screen.png",
            ],
        )
        .await?;
    let png = send(
        rig.api
            .inside(sandbox, Method::GET, "/files?path=/tmp/screen.png"),
    )
    .await?
    .bytes()
    .await?;
    ensure!(png.starts_with(b"\x89PNG"), "the screenshot is no picture");
    Ok(())
}

pub async fn desktop(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let create = async || {
        let sandbox: Sandbox = rig
            .api
            .post("/v2/sandboxes", json!({"templateID": "desktop"}))
            .await?
            .json()
            .await?;
        screenshot(rig, &sandbox).await.map(|()| sandbox)
    };
    // This builds the template and its snapshot.
    rig.api.delete(&create().await?).await?;
    let [mut created, mut booted] = <[Samples; 2]>::default();
    for _ in 0..rig.scale.slow_rounds {
        let sandbox = created.time(create()).await?;
        rig.api.sleep(&sandbox, false).await?;
        booted.time(screenshot(rig, &sandbox)).await?;
        rig.api.delete(&sandbox).await?;
    }
    Ok(vec![Row::times(
        created.named("Create to a desktop's first screenshot"),
        booted.named("Its cold boot to the same"),
        0.1,
    )])
}

pub async fn kernels(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let (sandbox, [mut lean, mut debians]) =
        (rig.api.create(None).await?, <[Samples; 2]>::default());
    let boot = async |samples: &mut Samples| {
        rig.api.sleep(&sandbox, false).await?;
        rig.settle().await;
        samples.time(rig.api.run_true(&sandbox)).await
    };
    for _ in 0..rig.scale.rounds {
        let said = rig
            .api
            .post("/api/v1/kernel/build", Value::Null)
            .await?
            .text()
            .await?;
        let kernel: Value = rig.api.get("/api/v1/kernel").await?.json().await?;
        ensure!(
            kernel["kind"] == "lean",
            "cannot build the kernel: {}",
            said.lines().last().unwrap_or_default()
        );
        boot(&mut lean).await?;
        rig.api
            .call(Method::DELETE, "/api/v1/kernel", Value::Null)
            .await?;
        boot(&mut debians).await?;
    }
    Ok(vec![Row::times(
        lean.named("Cold boot to a first command, on the lean kernel"),
        debians.named("On Debian's"),
        0.4,
    )])
}

//! Times what starts with a cold boot: a desktop, the lean kernel, and a harness.

use anyhow::{Context, bail, ensure};
use dormouse_api::host::{Harness, Kernel, KernelKind, Progress};
use dormouse_api::sandbox::Sandbox;
use serde_json::{Value, json};

use crate::report::{Row, Samples};
use crate::rig::{Rig, settle};

const KERNEL: &str = "/api/v1/kernel";

pub async fn desktop(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    // The first one builds the template and its snapshot, so it is not timed.
    let first = create_desktop(rig).await?;
    rig.api.delete(&first).await?;

    let mut creates = Samples::default();
    let mut boots = Samples::default();
    for _ in 0..rig.scale.slow_rounds {
        let sandbox = creates.time(create_desktop(rig)).await?;
        rig.api.make_cold(&sandbox).await?;
        boots.time(take_screenshot(rig, &sandbox)).await?;
        rig.api.delete(&sandbox).await?;
    }
    Ok(vec![Row::of_times(
        creates.summarize("Create to a desktop's first screenshot"),
        boots.summarize("Its cold boot to the same"),
        0.1,
    )])
}

/// Makes a desktop, and returns once it has given its first screenshot.
async fn create_desktop(rig: &Rig) -> anyhow::Result<Sandbox> {
    let settings = json!({"templateID": "desktop"});
    let sandbox: Sandbox = rig.api.post_and_read("/v2/sandboxes", settings).await?;
    take_screenshot(rig, &sandbox).await?;
    Ok(sandbox)
}

/// Takes a screenshot in the way that E2B's SDK does.
async fn take_screenshot(rig: &Rig, sandbox: &Sandbox) -> anyhow::Result<()> {
    let script = "scrot --pointer --overwrite /tmp/screen.png";
    let argv = ["/bin/bash", "-l", "-c", script];
    rig.api.run(sandbox, &argv).await?;

    let response = rig.api.download(sandbox, "/tmp/screen.png").await?;
    let png = response.bytes().await?;
    ensure!(png.starts_with(b"\x89PNG"), "the screenshot is no picture");
    Ok(())
}

pub async fn kernels(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let sandbox = rig.api.create().await?;
    let mut lean = Samples::default();
    let mut debian = Samples::default();
    for _ in 0..rig.scale.rounds {
        use_lean_kernel(rig).await?;
        time_cold_boot(rig, &sandbox, &mut lean).await?;
        rig.api.delete_path(KERNEL).await?;
        time_cold_boot(rig, &sandbox, &mut debian).await?;
    }
    Ok(vec![Row::of_times(
        lean.summarize("Cold boot to a first command, on the lean kernel"),
        debian.summarize("On Debian's"),
        0.4,
    )])
}

async fn use_lean_kernel(rig: &Rig) -> anyhow::Result<()> {
    let last_progress = await_build(rig, &format!("{KERNEL}/build")).await?;
    let kernel: Kernel = rig.api.get_and_read(KERNEL).await?;
    ensure!(
        kernel.kind == KernelKind::Lean,
        "cannot build the kernel: {last_progress}"
    );
    Ok(())
}

async fn time_cold_boot(rig: &Rig, sandbox: &Sandbox, times: &mut Samples) -> anyhow::Result<()> {
    rig.api.make_cold(sandbox).await?;
    settle().await;
    times.time(rig.api.run_true(sandbox)).await
}

/// Starts a build or an installation, waits for its end, and returns its last line of progress.
async fn await_build(rig: &Rig, path: &str) -> anyhow::Result<String> {
    let progress = rig.api.post(path, Value::Null).await?.text().await?;
    Ok(progress.lines().last().unwrap_or_default().to_owned())
}

/// Times a cold boot up to the point where a harness has answered ACP's `initialize`.
pub async fn harness(rig: &Rig, name: &str) -> anyhow::Result<Row> {
    let harness = install_harness(rig, name).await?;
    let agent = json!({"name": "timed", "harness": name});
    rig.api.post("/api/v1/agents", agent).await?;
    let sandbox = rig.api.create_for_agent("timed").await?;

    let initialize = json!({
        "jsonrpc": "2.0",
        "id": 1,
        "method": "initialize",
        "params": {"protocolVersion": 1},
    });
    let initialize = initialize.to_string();
    // The script sends the request to the harness, and then holds the harness's stdin open.
    let script = r#"{ echo "$0"; sleep 600; } | "$@""#;
    let mut argv = vec!["/bin/sh", "-c", script, initialize.as_str()];
    argv.extend(harness.command.iter().map(String::as_str));

    let mut times = Samples::default();
    for _ in 0..rig.scale.slow_rounds {
        rig.api.make_cold(&sandbox).await?;
        let start = rig.api.run_until(&sandbox, &argv, has_answered);
        let output = times.time(start).await?;
        ensure!(
            output.contains("\"result\""),
            "{name} did not start: {output}"
        );
    }
    let figure = times.summarize(format!("Cold boot to a ready {name}"));
    Ok(Row::new(figure, "ms", None, None))
}

fn has_answered(output: &str) -> bool {
    output.contains("\"jsonrpc\"")
}

async fn install_harness(rig: &Rig, name: &str) -> anyhow::Result<Harness> {
    let last_progress = await_build(rig, &format!("/api/v1/harnesses/{name}/install")).await?;
    if let Progress::Failed { message } = serde_json::from_str(&last_progress)? {
        bail!(message);
    }
    let installed: Vec<Harness> = rig.api.get_and_read("/api/v1/harnesses").await?;
    let first = installed.into_iter().next();
    first.context("no harness is installed")
}

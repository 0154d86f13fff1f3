//! Times commands and tool calls in a sandbox that is awake.

use std::time::Duration;

use dormouse_api::sandbox::Sandbox;

use crate::report::{Row, Samples};
use crate::rig::Rig;

/// A bash script that runs its arguments a few times, and prints the microseconds of the last run.
const TIME_INSIDE: &str = "for _ in 1 2 3; do \
    from=${EPOCHREALTIME/./}; \"$@\"; to=${EPOCHREALTIME/./}; \
    done; echo $((to - from))";
const WARM_UP_RUNS: usize = 2;

/// Runs a command a few times through the API, and adds the time of the last run.
async fn time_warm(
    rig: &Rig,
    sandbox: &Sandbox,
    command: &[&str],
    times: &mut Samples,
) -> anyhow::Result<()> {
    for _ in 0..WARM_UP_RUNS {
        rig.api.run(sandbox, command).await?;
    }
    times.time(rig.api.run(sandbox, command)).await?;
    Ok(())
}

pub async fn exec(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let sandbox = rig.api.create().await?;
    Ok(vec![
        compare_with_shell(rig, &sandbox, &["/bin/true"]).await?,
        // This is how E2B's SDKs run a command.
        compare_with_shell(rig, &sandbox, &["/bin/bash", "-lc", "true"]).await?,
    ])
}

/// Times a command through the API, beside the same command from a shell in the sandbox.
async fn compare_with_shell(rig: &Rig, sandbox: &Sandbox, command: &[&str]) -> anyhow::Result<Row> {
    let mut timed_inside = vec!["/bin/bash", "-c", TIME_INSIDE, "time"];
    timed_inside.extend_from_slice(command);

    let mut ours = Samples::default();
    let mut inside = Samples::default();
    for _ in 0..rig.scale.rounds {
        let micros = rig.api.run(sandbox, &timed_inside).await?;
        inside.push_time(Duration::from_micros(micros.trim().parse()?));
        time_warm(rig, sandbox, command, &mut ours).await?;
    }
    Ok(Row::of_times(
        ours.summarize(format!("Exec of `{}`", command.join(" "))),
        inside.summarize("Spawned by a shell inside"),
        1.25,
    ))
}

/// Times a whole tool call from an agent's sandbox, with the checks of its role, rules and schema,
/// and its audit record.
pub async fn tools(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let sandbox = rig.api.create_for_agent("shell").await?;
    let mut calls = Samples::default();
    let mut baseline = Samples::default();
    for _ in 0..rig.scale.rounds {
        time_warm(rig, &sandbox, &["tools", "account", "show"], &mut calls).await?;
        time_warm(rig, &sandbox, &["true"], &mut baseline).await?;
    }
    Ok(vec![Row::of_times(
        calls.summarize("Exec of `tools account show`"),
        baseline.summarize("Exec of `true`"),
        1.5,
    )])
}

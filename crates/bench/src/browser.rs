//! Times from asking for a browser to its first page, beside Chromium alone in a running sandbox.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::page::{self, TITLE};
use crate::report::{Row, Samples};
use crate::rig::{Rig, settle};

/// A script that runs its arguments as Chromium. As in a lease, Chromium has its own sandbox where
/// the driver allows one.
const RUN_CHROMIUM: &str = "unshare --user true 2>/dev/null || set -- \"$@\" --no-sandbox; \
    exec \"$@\" --user-data-dir=/dev/shm/profile";
const MUTATION: &str = "mutation($argv:[String!]){toolExecute(argv:$argv){stdout stderr}}";

pub async fn first_page(rig: &Rig) -> anyhow::Result<Vec<Row>> {
    let url = format!("http://{}/", page::HOST);
    let mut leased = Samples::default();
    let mut bare = Samples::default();
    for _ in 0..=rig.scale.slow_rounds * 2 {
        leased.time(acquire_and_navigate(rig, &url)).await?;
        call_tool(rig, &["cloud_browser_scheduler", "release"], "saved").await?;
        time_bare_chromium(rig, &url, &mut bare).await?;
    }

    // The first round has built the template and its snapshots.
    leased.discard_first();
    bare.discard_first();
    Ok(vec![Row::of_times(
        leased.summarize("Acquire to a first page"),
        bare.summarize("A bare Chromium to the same page"),
        1.5,
    )])
}

async fn acquire_and_navigate(rig: &Rig, url: &str) -> anyhow::Result<()> {
    let acquire = ["cloud_browser_scheduler", "acquire"];
    call_tool(rig, &acquire, "You have lease").await?;
    call_tool(rig, &["cloud_browser", "navigate", url], TITLE).await
}

/// Calls a tool as the owner, and fails unless its output contains `expected`.
async fn call_tool(rig: &Rig, words: &[&str], expected: &str) -> anyhow::Result<()> {
    let mut argv = words.to_vec();
    argv.extend(["--wait", "3600"]);
    let request = json!({"query": MUTATION, "variables": {"argv": argv}});
    let answer: Value = rig.api.post_and_read("/api/v1/graphql", request).await?;

    let stdout = answer["data"]["toolExecute"]["stdout"].as_str();
    ensure!(
        stdout.is_some_and(|stdout| stdout.contains(expected)),
        "{argv:?} gave {answer}"
    );
    Ok(())
}

async fn time_bare_chromium(rig: &Rig, url: &str, times: &mut Samples) -> anyhow::Result<()> {
    let mut argv = vec!["/bin/sh", "-c", RUN_CHROMIUM, "bare"];
    argv.extend_from_slice(&dormouse_browser::CHROMIUM);
    argv.extend(["--dump-dom", url]);

    let settings = json!({"templateID": "browser", "timeout": 600});
    let sandbox = rig.api.create_with(settings).await?;
    settle().await;

    let load = rig.api.run_until(&sandbox, &argv, shows_page);
    let output = times.time(load).await?;
    ensure!(shows_page(&output), "Chromium has shown no page: {output}");
    rig.api.delete(&sandbox).await?;
    settle().await;
    Ok(())
}

fn shows_page(output: &str) -> bool {
    output.contains(TITLE)
}

//! `dormouse bench`: measures a server of its own through the public API.
//!
//! Each figure stands beside a baseline from the same run. docs/reference/performance.md describes
//! the method.

// The groups of measurements.
mod browser;
mod cold_boot;
mod commands;
mod containers;
mod copy;
mod density;
mod lifecycle;

// What the measurements are made with.
mod api;
mod group;
mod page;
mod process_ram;
mod report;
mod rig;
mod scale;

use anyhow::bail;
use dormouse_api::home::Home;

pub use self::group::Group;
pub use self::report::{Report, Row};
use self::rig::Rig;
use self::scale::Scale;

pub struct Options {
    /// The names of the groups to measure. An empty list means the usual ones.
    pub groups: Vec<String>,
    /// Whether to use small sizes and few rounds, only to see that the benchmark runs. Such figures
    /// are not comparable with a full run's.
    pub quick: bool,
    /// A harness to install, and to time from a cold boot.
    pub harness: Option<String>,
    /// The program that is PID 1 in the bare machines.
    pub guest_init: &'static [u8],
}

/// Runs the benchmark in a folder of `home`, with that home's `[vmm]` settings, and leaves nothing
/// behind. `progress` is called with the name of each step as it starts.
pub async fn run(home: &Home, options: Options, progress: impl Fn(&str)) -> anyhow::Result<Report> {
    let scale = if options.quick {
        Scale::QUICK
    } else {
        Scale::FULL
    };
    let mut rig = Rig::new(home, scale, options.guest_init).await?;
    let measured = tokio::select! {
        measured = measure_all(&mut rig, &options, progress) => measured,
        interrupted = fail_at_ctrl_c() => interrupted,
    };

    let cleared = rig.clear().await;
    let report = measured?;
    cleared?;
    Ok(report)
}

async fn fail_at_ctrl_c() -> anyhow::Result<Report> {
    tokio::signal::ctrl_c().await?;
    bail!("it was interrupted")
}

async fn measure_all(
    rig: &mut Rig,
    options: &Options,
    progress: impl Fn(&str),
) -> anyhow::Result<Report> {
    progress("preparing");
    let mut report = rig.prepare().await?;

    for group in Group::ALL {
        if !is_wanted(group, options, rig) || !group.applies_to(&report.driver) {
            continue;
        }
        progress(group.name());
        let rows = measure(rig, group, &report).await?;
        report.rows.extend(rows);
        rig.api.delete_all().await?;
    }

    if let Some(harness) = &options.harness {
        progress(harness);
        report.rows.push(cold_boot::harness(rig, harness).await?);
    }
    Ok(report)
}

fn is_wanted(group: Group, options: &Options, rig: &Rig) -> bool {
    if options.groups.is_empty() {
        // Compiling a kernel takes a quarter of an hour, so that is done only on request.
        return group != Group::Kernel || rig.has_lean_kernel;
    }
    options.groups.iter().any(|name| name == group.name())
}

async fn measure(rig: &mut Rig, group: Group, report: &Report) -> anyhow::Result<Vec<Row>> {
    match group {
        Group::Create if report.driver == "container" => containers::create(rig).await,
        Group::Create => lifecycle::create(rig).await,
        Group::Wake => lifecycle::wake(rig).await,
        Group::Sleep => lifecycle::sleep(rig).await,
        Group::Fork => lifecycle::fork(rig).await,
        Group::Pause => lifecycle::pause(rig, report.reflinks).await,
        Group::Exec => commands::exec(rig).await,
        Group::Tools => commands::tools(rig).await,
        Group::Browser => browser::first_page(rig).await,
        Group::Desktop => cold_boot::desktop(rig).await,
        Group::Compute => containers::compute(rig).await,
        Group::Copy => copy::in_and_out(rig).await,
        Group::Idle => density::idle(rig).await,
        Group::Woken => density::woken(rig).await,
        Group::Sleepers => density::sleepers(rig).await,
        Group::Kernel => cold_boot::kernels(rig).await,
    }
}

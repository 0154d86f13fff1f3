//! `dormouse bench`: measures a server of its own through the public API, each figure beside a baseline from the same
//! run. docs/reference/performance.md describes the method.

mod api;
mod browser;
mod cold_boot;
mod commands;
mod containers;
mod density;
mod lifecycle;
mod report;
mod rig;

use anyhow::bail;
use dormouse_api::home::Home;

pub use self::report::{Report, Row};
use self::rig::Rig;

/// In the order in which they run.
pub const GROUPS: [&str; 15] = [
    "create", "wake", "sleep", "fork", "pause", "exec", "tools", "browser", "desktop", "compute",
    "copy", "idle", "woken", "sleepers", "kernel",
];

pub struct Options {
    /// All of them if it is empty.
    pub groups: Vec<String>,
    /// Small sizes and few rounds, to see that it runs. Such figures are not comparable with a full run's.
    pub quick: bool,
    /// A harness to install, and to time from a cold boot.
    pub harness: Option<String>,
}

#[derive(Clone, Copy)]
struct Scale {
    /// For what takes under a second, and for what takes longer.
    rounds: usize,
    slow_rounds: usize,
    forks: u32,
    written_mib: u64,
    copied_mib: usize,
    idle: usize,
    woken: usize,
    sleepers: usize,
}

const FULL: Scale = Scale {
    rounds: 21,
    slow_rounds: 5,
    forks: 10,
    written_mib: 2048,
    copied_mib: 256,
    idle: 50,
    woken: 20,
    sleepers: 1000,
};
const QUICK: Scale = Scale {
    rounds: 2,
    slow_rounds: 1,
    forks: 2,
    written_mib: 16,
    copied_mib: 4,
    idle: 2,
    woken: 2,
    sleepers: 10,
};

/// Works in a folder of `home`, with its `[vmm]` settings, and leaves nothing behind. `progress` is told each group.
pub async fn run(home: &Home, options: Options, progress: impl Fn(&str)) -> anyhow::Result<Report> {
    let mut rig = Rig::new(home, if options.quick { QUICK } else { FULL }).await?;
    let measure = async {
        progress("preparing");
        let mut report = rig.prepare().await?;
        // Compiling a kernel takes a quarter of an hour.
        let is_usual = |group: &str| group != "kernel" || rig.has_lean_kernel;
        let usual = GROUPS
            .into_iter()
            .filter(|group| options.groups.is_empty() && is_usual(group))
            .collect::<Vec<_>>();
        let wanted = |group: &&str| {
            usual.contains(group) || options.groups.iter().any(|named| named == group)
        };
        let contained = report.driver == "container";
        let applies = |group: &&str| {
            if contained {
                ["create", "exec", "tools", "browser", "compute"].contains(group)
            } else {
                *group != "compute"
            }
        };
        for group in GROUPS.into_iter().filter(wanted).filter(applies) {
            progress(group);
            report.rows.extend(match group {
                "create" if contained => containers::create(&rig).await?,
                "compute" => containers::compute(&rig).await?,
                "create" => lifecycle::create(&mut rig).await?,
                "wake" => lifecycle::wake(&rig).await?,
                "sleep" => lifecycle::sleep(&rig).await?,
                "fork" => lifecycle::fork(&rig).await?,
                "pause" => lifecycle::pause(&rig, report.reflinks).await?,
                "exec" => commands::exec(&rig).await?,
                "tools" => commands::tools(&rig).await?,
                "browser" => browser::first_page(&rig).await?,
                "desktop" => cold_boot::desktop(&rig).await?,
                "kernel" => cold_boot::kernels(&rig).await?,
                "copy" => commands::copy(&rig).await?,
                "idle" => density::idle(&rig).await?,
                "woken" => density::woken(&rig).await?,
                _ => density::sleepers(&mut rig).await?,
            });
            rig.api.delete_all().await?;
        }
        if let Some(harness) = &options.harness {
            progress(harness);
            report.rows.push(commands::harness(&rig, harness).await?);
        }
        Ok(report)
    };
    let interrupted = async {
        tokio::signal::ctrl_c().await?;
        bail!("it was interrupted")
    };
    let report = tokio::select! {
        report = measure => report,
        report = interrupted => report,
    };
    let cleared = rig.clear().await;
    report.and_then(|report| cleared.map(|()| report))
}

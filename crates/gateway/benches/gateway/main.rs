//! The gateway alone beside mitmproxy, each with TLS on both sides and one secret. docs/reference/performance.md has the method.

mod load;
mod proxies;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_gateway::{Authority, Limits};

use crate::load::{Target, Work};

const ROUNDS: usize = 5;
const SPELL: Duration = Duration::from_secs(2);
const SECRET: &str = "sk-bench-4b1e0c7d9a4b1e0c7d9a4b1e0c7d9a4b1e0c7d9a";
const PLACEHOLDER: &str = "dormouse-placeholder-00112233445566778899aabbccddeeff";
const HOST: &str = "localhost";

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    // One thread for the load and one for each proxy, which is all that mitmproxy uses.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    match &arguments[1..] {
        [role, folder, port, origin, rate] if role == "gateway" => {
            runtime.block_on(proxies::be_gateway(
                folder.as_ref(),
                port.parse()?,
                origin.parse()?,
                rate.parse()?,
            ))
        }
        _ => runtime.block_on(compare()),
    }
}

async fn compare() -> anyhow::Result<()> {
    let (folder, ca) = (
        tempfile::tempdir()?,
        Authority::load(&Authority::generate()?)?,
    );
    std::fs::write(folder.path().join(proxies::ORIGIN_CA), ca.certificate_pem())?;
    let origin = load::start_origin(&ca).await?;
    let (gateway, _running) = proxies::gateway(folder.path(), origin, 1_000_000).await?;
    let (mitmproxy, _running) = proxies::mitmproxy(folder.path(), origin).await?;
    let targets = [
        gateway,
        mitmproxy,
        Target::new(origin, ca.certificate_pem(), SECRET)?,
    ];

    println!(
        "| What | Gateway | mitmproxy | Ratio | Target | No proxy |\n|---|--:|--:|--:|---|--:|"
    );
    for (name, work, goal) in [
        ("Requests a second", Work::Requests, 10.0),
        ("Download, MB/s", Work::Download, 5.0),
        ("Upload, MB/s", Work::Upload, 5.0),
    ] {
        for (version, h2) in [("HTTP/1.1", false), ("HTTP/2", true)] {
            let mut rates = [const { Vec::new() }; 3];
            for _ in 0..ROUNDS {
                for (rates, target) in rates.iter_mut().zip(&targets) {
                    rates.push(target.rate(work, h2).await?);
                }
            }
            let [ours, theirs, direct] = rates.map(|rates| rank(&rates, 50));
            ensure!(theirs > 0.0, "mitmproxy got nothing done");
            let (ratio, verdict) = (
                ours / theirs,
                if ours / theirs >= goal {
                    "met"
                } else {
                    "**missed**"
                },
            );
            println!(
                "| {name}, {version} | {ours:.0} | {theirs:.0} | {ratio:.1} | {goal}: {verdict} | {direct:.0} |"
            );
        }
    }
    greed(folder.path(), origin).await
}

/// With the default limits, and a new gateway for each row.
async fn greed(folder: &Path, origin: u16) -> anyhow::Result<()> {
    let (limits, greedy) = (Limits::default(), |modest: &Target| {
        modest.clone().coming_from([127, 0, 0, 2].into())
    });
    println!(
        "\n| Beside a sandbox that | A request's median | Alone | Ratio | p99 | Alone | The gateway grows by |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (what, hoards) in [
        ("Floods it", None),
        ("Hoards HTTP/1.1", Some(false)),
        ("Hoards HTTP/2", Some(true)),
    ] {
        let (modest, running) = proxies::gateway(folder, origin, limits.rate).await?;
        let (alone, before, greedy) = (modest.delays().await?, peak_mb(&running)?, greedy(&modest));
        let beside = match hoards {
            Some(h2) => {
                let _held = greedy.hoard(limits.connections, h2).await?;
                modest.delays().await?
            }
            None => {
                // It has a thread of its own, as a guest would.
                let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()?;
                let flood = async move {
                    tokio::select! { () = greedy.flood() => false, _ = stopped => true }
                };
                let flooding = std::thread::spawn(move || runtime.block_on(flood));
                tokio::time::sleep(SPELL).await;
                let delays = modest.delays().await?;
                drop(stop);
                ensure!(
                    flooding.join().is_ok_and(|to_the_end| to_the_end),
                    "the flood stopped early"
                );
                delays
            }
        };
        let [[median, p99], [usual, usual_p99]] =
            [beside, alone].map(|delays| [50, 99].map(|percent| rank(&delays, percent)));
        let (ratio, growth) = (median / usual, peak_mb(&running)? - before);
        println!(
            "| {what} | {median:.2} ms | {usual:.2} ms | {ratio:.2} | {p99:.2} ms | {usual_p99:.2} ms | {growth:.0} MB |"
        );
    }
    Ok(())
}

fn rank(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() * percent / 100]
}

fn peak_mb(process: &tokio::process::Child) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string(format!(
        "/proc/{}/status",
        process.id().context("it has ended")?
    ))?;
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?
            .split_whitespace()
            .next()?
            .parse::<f64>()
            .ok()
    });
    Ok(peak.context("the kernel gives no peak")? * 1024.0 / 1e6)
}

//! The gateway alone beside mitmproxy, each with TLS on both sides and one secret.
//! docs/reference/performance.md has the method.

mod load;
mod proxies;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use dormouse_gateway::{Authority, Limits};
use tokio::runtime::Runtime;

use crate::load::{Target, Version, Work};

const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_secs(2);
const SECRET: &str = "sk-bench-4b1e0c7d9a4b1e0c7d9a4b1e0c7d9a4b1e0c7d9a";
const PLACEHOLDER: &str = "dormouse-placeholder-00112233445566778899aabbccddeeff";
const HOST: &str = "localhost";

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    // One thread for the load and one for each proxy, which is all that mitmproxy uses.
    let runtime = single_thread()?;
    match &arguments[1..] {
        [role, folder, port, origin, rate] if role == "gateway" => {
            runtime.block_on(proxies::run_gateway(
                folder.as_ref(),
                port.parse()?,
                origin.parse()?,
                rate.parse()?,
            ))
        }
        _ => runtime.block_on(compare()),
    }
}

fn single_thread() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

async fn compare() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let ca = Authority::load(&Authority::generate()?)?;
    std::fs::write(folder.path().join(proxies::ORIGIN_CA), ca.certificate_pem())?;
    let origin = load::start_origin(&ca).await?;

    let (gateway, _gateway_process) = proxies::gateway(folder.path(), origin, 1_000_000).await?;
    let (mitmproxy, _mitmproxy_process) = proxies::mitmproxy(folder.path(), origin).await?;
    let direct = Target::new(origin, ca.certificate_pem(), SECRET)?;
    print_throughput(&[gateway, mitmproxy, direct]).await?;
    print_isolation(folder.path(), origin).await
}

/// `targets` are the gateway, mitmproxy and the origin itself.
async fn print_throughput(targets: &[Target; 3]) -> anyhow::Result<()> {
    println!("| What | Gateway | mitmproxy | Ratio | Target | No proxy |");
    println!("|---|--:|--:|--:|---|--:|");
    for (name, work, goal) in [
        ("Requests a second", Work::Requests, 10.0),
        ("Download, MB/s", Work::Download, 5.0),
        ("Upload, MB/s", Work::Upload, 5.0),
    ] {
        for (version_name, version) in [("HTTP/1.1", Version::Http1), ("HTTP/2", Version::Http2)] {
            let [ours, theirs, direct] = median_rates(targets, work, version).await?;
            ensure!(theirs > 0.0, "mitmproxy got nothing done");
            let ratio = ours / theirs;
            let verdict = if ratio >= goal { "met" } else { "**missed**" };
            println!(
                "| {name}, {version_name} | {ours:.0} | {theirs:.0} | {ratio:.1} \
                 | {goal}: {verdict} | {direct:.0} |"
            );
        }
    }
    Ok(())
}

/// The targets alternate, so that noise on the machine falls on all of them alike.
async fn median_rates(
    targets: &[Target; 3],
    work: Work,
    version: Version,
) -> anyhow::Result<[f64; 3]> {
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (rates, target) in samples.iter_mut().zip(targets) {
            rates.push(target.rate(work, version).await?);
        }
    }
    Ok(samples.map(|rates| percentile(&rates, 50)))
}

/// What a greedy sandbox does to the gateway.
#[derive(Clone, Copy)]
enum Greed {
    Flood,
    Hoard(Version),
}

/// Measures a modest sandbox beside a greedy one, with the default limits and a new gateway for
/// each row.
async fn print_isolation(folder: &Path, origin: u16) -> anyhow::Result<()> {
    let limits = Limits::default();
    println!(
        "\n| Beside a sandbox that | A request's median | Alone | Ratio | p99 | Alone \
         | The gateway grows by |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (name, greed) in [
        ("Floods it", Greed::Flood),
        ("Hoards HTTP/1.1", Greed::Hoard(Version::Http1)),
        ("Hoards HTTP/2", Greed::Hoard(Version::Http2)),
    ] {
        let (modest, process) = proxies::gateway(folder, origin, limits.rate).await?;
        let greedy = modest.clone().coming_from([127, 0, 0, 2].into());
        let alone = modest.delays().await?;
        let peak_before = peak_mb(&process)?;
        let beside = match greed {
            Greed::Flood => delays_during_flood(&modest, greedy).await?,
            Greed::Hoard(version) => {
                let _downloads = greedy.hoard(limits.connections, version).await?;
                modest.delays().await?
            }
        };

        let median = percentile(&beside, 50);
        let median_alone = percentile(&alone, 50);
        let ratio = median / median_alone;
        let p99 = percentile(&beside, 99);
        let p99_alone = percentile(&alone, 99);
        let growth = peak_mb(&process)? - peak_before;
        println!(
            "| {name} | {median:.2} ms | {median_alone:.2} ms | {ratio:.2} \
             | {p99:.2} ms | {p99_alone:.2} ms | {growth:.0} MB |"
        );
    }
    Ok(())
}

/// The flood has a thread of its own, as a guest would.
async fn delays_during_flood(modest: &Target, greedy: Target) -> anyhow::Result<Vec<f64>> {
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let runtime = single_thread()?;
    let flood = async move {
        tokio::select! {
            () = greedy.flood() => false,
            _ = stopped => true,
        }
    };
    let flooding = std::thread::spawn(move || runtime.block_on(flood));

    tokio::time::sleep(ROUND_TIME).await;
    let delays = modest.delays().await?;
    drop(stop);
    let lasted_to_the_end = flooding.join().unwrap_or(false);
    ensure!(lasted_to_the_end, "the flood stopped early");
    Ok(delays)
}

fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() * percent / 100]
}

/// The most memory that `process` has had resident so far.
fn peak_mb(process: &tokio::process::Child) -> anyhow::Result<f64> {
    let pid = process.id().context("it has ended")?;
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak = peak.context("the kernel gives no peak")?;
    let kibibytes: f64 = peak.trim_end_matches("kB").trim().parse()?;
    Ok(kibibytes * 1024.0 / 1e6)
}

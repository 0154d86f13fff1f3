//! `bench`: runs the benchmark and prints its report.

use clap::Args;
use dormouse_api::home::Home;
use dormouse_bench::{Group, Options};

use crate::output::{self, Format, line, note};

#[derive(Args)]
pub struct BenchArgs {
    /// Measure only these groups. Separate them with commas.
    #[arg(long, value_delimiter = ',', value_parser = Group::ALL.map(Group::name))]
    only: Vec<String>,
    /// Use small sizes and few rounds, which only shows that the benchmark runs.
    #[arg(long)]
    quick: bool,
    /// Also install this harness, and time it from a cold boot.
    #[arg(long, value_name = "NAME")]
    harness: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: BenchArgs) -> anyhow::Result<()> {
    let options = Options {
        groups: args.only,
        quick: args.quick,
        harness: args.harness,
        guest_init: dormouse_init::GUEST_INIT,
    };
    let show_progress = |step: &str| note(format_args!("bench: {step}"));
    let report = dormouse_bench::run(&Home::from_env()?, options, show_progress).await?;
    if args.format.json {
        output::json(&report);
    } else {
        line(report);
    }
    Ok(())
}

//! Shows the progress that the server streams while it builds or installs something.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::bail;
use dormouse_api::host::Progress;
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::Response;

use crate::client::Lines;
use crate::output::note;

const BAR_LAYOUT: &str = "{prefix} [{bar:30}] {percent:>3}% {elapsed:>3}  {wide_msg}";
const BAR_STEPS: u16 = 1000;
const REDRAW_INTERVAL: Duration = Duration::from_millis(250);

/// Follows `response` to its end. A terminal gets a bar, and anything else a line for each step.
pub async fn watch(title: &str, response: Response) -> anyhow::Result<()> {
    let style = ProgressStyle::with_template(BAR_LAYOUT)?.progress_chars("=> ");
    let bar = ProgressBar::new(BAR_STEPS.into())
        .with_style(style)
        .with_prefix(title.to_owned());
    bar.enable_steady_tick(REDRAW_INTERVAL);

    let outcome = follow(title, Lines::new(response), &bar).await;
    bar.finish_and_clear();
    outcome?;

    let seconds = bar.elapsed().as_secs();
    note(format_args!("{title}: done in {seconds} s"));
    Ok(())
}

async fn follow(title: &str, mut lines: Lines, bar: &ProgressBar) -> anyhow::Result<()> {
    while let Ok(Some(line)) = lines.next().await {
        match serde_json::from_slice::<Progress>(&line)? {
            Progress::Working { fraction, step } => show_step(title, bar, fraction, step),
            Progress::Done => return Ok(()),
            Progress::Failed { message } => bail!(message),
        }
    }
    bail!("the server stopped before it had finished")
}

fn show_step(title: &str, bar: &ProgressBar, fraction: f32, step: String) {
    #[expect(clippy::cast_possible_truncation, reason = "it is at most BAR_STEPS")]
    bar.set_position((fraction * f32::from(BAR_STEPS)) as u64);
    if !io::stderr().is_terminal() && bar.message() != step {
        note(format_args!("{title}: {:.0}% {step}", fraction * 100.0));
    }
    bar.set_message(step);
}

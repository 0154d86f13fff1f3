//! The figures of a run, and the Markdown table of them.

use std::fmt;
use std::time::{Duration, Instant};

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Report {
    pub driver: String,
    pub accelerated: bool,
    /// How guests ran, in words for the table's heading.
    #[serde(skip)]
    pub execution_mode: &'static str,
    /// Whether the home's file system clones files without copying them.
    pub reflinks: bool,
    pub rows: Vec<Row>,
}

/// One of our figures, with its baseline and its target if it has them.
#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub ours: Figure,
    pub unit: &'static str,
    pub baseline: Option<Figure>,
    /// Our median divided by the baseline's.
    pub ratio: Option<f64>,
    /// The most that the ratio may be, or with no baseline the most that our median may be.
    pub target: Option<f64>,
    /// Whether the target is met.
    pub met: Option<bool>,
}

/// The summary of some samples. The median and the 95th percentile are by nearest rank.
#[derive(Debug, Clone, Serialize)]
pub struct Figure {
    pub name: String,
    pub median: f64,
    pub p95: f64,
    /// The number of samples.
    pub samples: usize,
}

impl Figure {
    /// The figure for something that is measured only once.
    pub fn single(name: impl Into<String>, value: f64) -> Self {
        let mut samples = Samples::default();
        samples.push(value);
        samples.summarize(name)
    }
}

/// Repeated measurements of one thing. Times are in milliseconds.
#[derive(Default)]
pub struct Samples {
    values: Vec<f64>,
}

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.values.push(value);
    }

    pub fn push_time(&mut self, time: Duration) {
        self.push(time.as_secs_f64() * 1000.0);
    }

    /// Awaits `work`, and adds the time that it took if it has succeeded.
    pub async fn time<T, E>(&mut self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let started = Instant::now();
        let result = work.await?;
        self.push_time(started.elapsed());
        Ok(result)
    }

    /// Drops the first sample, for a round that only warmed things up.
    pub fn discard_first(&mut self) {
        self.values.remove(0);
    }

    pub fn sum(&self) -> f64 {
        self.values.iter().sum()
    }

    pub fn summarize(&self, name: impl Into<String>) -> Figure {
        let mut sorted = self.values.clone();
        sorted.sort_by(f64::total_cmp);
        Figure {
            name: name.into(),
            median: percentile(&sorted, 50),
            p95: percentile(&sorted, 95),
            samples: sorted.len(),
        }
    }
}

/// A percentile by nearest rank, or NaN if there are no values.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    let rank = (sorted.len() * percent).div_ceil(100);
    let value = sorted.get(rank.saturating_sub(1));
    value.copied().unwrap_or(f64::NAN)
}

impl Row {
    pub fn new(
        ours: Figure,
        unit: &'static str,
        baseline: Option<Figure>,
        target: Option<f64>,
    ) -> Self {
        let ratio = baseline
            .as_ref()
            .map(|baseline| ours.median / baseline.median);
        let met = target.map(|target| ratio.unwrap_or(ours.median) <= target);
        Self {
            ours,
            unit,
            baseline,
            ratio,
            target,
            met,
        }
    }

    /// A row that compares two times. `target` is the most that their ratio may be.
    pub fn of_times(ours: Figure, baseline: Figure, target: f64) -> Self {
        Self::new(ours, "ms", Some(baseline), Some(target))
    }

    /// Writes a value with this row's unit. Only a small value gets a decimal.
    fn amount(&self, value: f64) -> String {
        let has_decimal = value < 100.0 && value.fract() != 0.0;
        let decimals = usize::from(has_decimal);
        let text = format!("{value:.decimals$} {}", self.unit);
        text.trim_end().to_owned()
    }

    /// The three cells of a figure: its name, its median and its 95th percentile.
    fn figure_cells(&self, figure: &Figure) -> String {
        let median = self.amount(figure.median);
        let p95 = if figure.samples > 1 {
            self.amount(figure.p95)
        } else {
            String::new()
        };
        format!("{} | {median} | {p95}", figure.name)
    }

    fn target_cell(&self) -> String {
        let Some(target) = self.target else {
            return String::new();
        };
        let limit = match self.ratio {
            Some(_) => target.to_string(),
            None => self.amount(target),
        };
        if self.met == Some(true) {
            format!("{limit}: met")
        } else {
            format!("{limit}: **missed**")
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ours = self.figure_cells(&self.ours);
        let baseline = match &self.baseline {
            Some(figure) => self.figure_cells(figure),
            None => " |  | ".to_owned(),
        };
        let ratio = match self.ratio {
            Some(ratio) => format!("{ratio:.2}"),
            None => String::new(),
        };
        let target = self.target_cell();
        write!(f, "| {ours} | {baseline} | {ratio} | {target} |")
    }
}

const TABLE_HEADER: &str = "\
    | What | Median | p95 | Baseline | Median | p95 | Ratio | Target |\n\
    |---|--:|--:|---|--:|--:|--:|---|";

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let with = if self.reflinks { "with" } else { "without" };
        writeln!(
            f,
            "{}, {}, {with} reflinks",
            self.driver, self.execution_mode
        )?;
        write!(f, "\n{TABLE_HEADER}")?;
        for row in &self.rows {
            write!(f, "\n{row}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_is_shown_as_a_miss() {
        let ours = Samples {
            values: (1..=21).rev().map(f64::from).collect(),
        };
        let bare = Figure::single("Bare", 8.0);
        let report = Report {
            driver: "qemu".into(),
            accelerated: false,
            execution_mode: "emulated",
            reflinks: false,
            rows: vec![Row::of_times(ours.summarize("Ours"), bare, 1.25)],
        };

        let table = report.to_string();
        let last_row = "| Ours | 11 ms | 20 ms | Bare | 8 ms |  | 1.38 | 1.25: **missed** |";
        assert!(table.ends_with(last_row), "{table}");
    }
}

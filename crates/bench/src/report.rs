//! The figures of a run, and the Markdown table of them.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Report {
    pub driver: String,
    pub accelerated: bool,
    #[serde(skip)]
    pub how: &'static str,
    /// Whether the home's file system clones files without copying them.
    pub reflinks: bool,
    pub rows: Vec<Row>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub ours: Figure,
    pub unit: &'static str,
    pub baseline: Option<Figure>,
    /// Of the medians.
    pub ratio: Option<f64>,
    /// The most that the ratio may be; or with no baseline, the median.
    pub target: Option<f64>,
    pub met: Option<bool>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Figure {
    pub name: String,
    pub median: f64,
    pub p95: f64,
    pub samples: usize,
}

#[derive(Default, Clone)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    /// In milliseconds.
    pub fn add(&mut self, time: Duration) {
        self.0.push(time.as_secs_f64() * 1000.0);
    }

    pub async fn time<T, E>(&mut self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let started = std::time::Instant::now();
        work.await.inspect(|_| self.add(started.elapsed()))
    }

    /// Both are by nearest rank.
    pub fn named(&self, name: impl Into<String>) -> Figure {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let rank = |percent: usize| {
            sorted
                .get((sorted.len() * percent).div_ceil(100).saturating_sub(1))
                .copied()
        };
        let [median, p95] = [50, 95].map(|percent| rank(percent).unwrap_or(f64::NAN));
        Figure {
            name: name.into(),
            median,
            p95,
            samples: sorted.len(),
        }
    }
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

    pub fn times(ours: Figure, baseline: Figure, target: f64) -> Self {
        Self::new(ours, "ms", Some(baseline), Some(target))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let how = self.how;
        writeln!(
            f,
            "{}, {how}, {} reflinks\n",
            self.driver,
            if self.reflinks { "with" } else { "without" }
        )?;
        write!(
            f,
            "| What | Median | p95 | Baseline | Median | p95 | Ratio | Target |\n|---|--:|--:|---|--:|--:|--:|---|"
        )?;
        for row in &self.rows {
            let amount = |value: f64| {
                let decimals = usize::from(value < 100.0 && value.fract() != 0.0);
                format!("{value:.decimals$} {}", row.unit)
                    .trim_end()
                    .to_owned()
            };
            let cells = |figure: &Figure| {
                let p95 = if figure.samples > 1 {
                    amount(figure.p95)
                } else {
                    String::new()
                };
                format!("{} | {} | {p95}", figure.name, amount(figure.median))
            };
            let target = row.target.map_or(String::new(), |target| {
                let most = if row.ratio.is_some() {
                    target.to_string()
                } else {
                    amount(target)
                };
                format!(
                    "{most}: {}",
                    if row.met == Some(true) {
                        "met"
                    } else {
                        "**missed**"
                    }
                )
            });
            let ratio = row
                .ratio
                .map_or(String::new(), |ratio| format!("{ratio:.2}"));
            let baseline = row.baseline.as_ref().map_or(" |  | ".into(), cells);
            write!(
                f,
                "\n| {} | {baseline} | {ratio} | {target} |",
                cells(&row.ours)
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_is_shown_as_a_miss() {
        let (ours, bare) = (
            Samples((1..=21).rev().map(f64::from).collect()),
            Samples(vec![8.0]),
        );
        let rows = vec![Row::times(ours.named("Ours"), bare.named("Bare"), 1.25)];
        let table = Report {
            driver: "qemu".into(),
            accelerated: false,
            how: "emulated",
            reflinks: false,
            rows,
        }
        .to_string();
        assert!(
            table.ends_with("| Ours | 11 ms | 20 ms | Bare | 8 ms |  | 1.38 | 1.25: **missed** |"),
            "{table}"
        );
    }
}

//! The calendar of the timeline: which note covers which time. It does no I/O.
//!
//! A note's folder and name say which time it is of, in the memory's time zone.

use jiff::ToSpan;
use jiff::civil::{Date, DateTime, ISOWeekDate, Weekday};

/// How long after its start an entry or an hour moves into an hourly note.
const HOURLY_AFTER_HOURS: i64 = 7;
// How many whole days must have passed since the end of a period before it gets its own note.
const DAILY_AFTER_DAYS: i64 = 2;
const WEEKLY_AFTER_DAYS: i64 = 14;
const MONTHLY_AFTER_DAYS: i64 = 60;

/// How much time a note covers, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Raw,
    Hourly,
    Daily,
    Weekly,
    Monthly,
}

impl Level {
    const ALL: [Self; 5] = [
        Self::Raw,
        Self::Hourly,
        Self::Daily,
        Self::Weekly,
        Self::Monthly,
    ];

    fn folder(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Hourly => "hourly",
            Self::Daily => "daily",
            Self::Weekly => "weekly",
            Self::Monthly => "monthly",
        }
    }
}

/// An hour, a day, a week or a month.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period {
    pub level: Level,
    /// The name of the period's note, such as `2026-W07`.
    pub name: String,
}

impl Period {
    /// The period in whose note what happened at `time` belongs by `now`, or `None` while it stays
    /// a raw entry. A week goes to the month of its Thursday.
    pub fn holding(time: DateTime, now: DateTime) -> Option<Self> {
        let today = now.date();
        let week = time.date().iso_week_date();
        let thursday = day_of_week(week, Weekday::Thursday)?;

        let (level, name) = if is_past(thursday.last_of_month(), MONTHLY_AFTER_DAYS, today) {
            (Level::Monthly, thursday.strftime("%Y-%m").to_string())
        } else if is_past(
            day_of_week(week, Weekday::Sunday)?,
            WEEKLY_AFTER_DAYS,
            today,
        ) {
            (
                Level::Weekly,
                format!("{:04}-W{:02}", week.year(), week.week()),
            )
        } else if is_past(time.date(), DAILY_AFTER_DAYS, today) {
            (Level::Daily, time.date().to_string())
        } else if now >= time.checked_add(HOURLY_AFTER_HOURS.hours()).ok()? {
            (Level::Hourly, time.strftime("%Y-%m-%dT%H").to_string())
        } else {
            return None;
        };
        Some(Self { level, name })
    }

    /// The path of the period's note.
    pub fn path(&self) -> String {
        format!("timeline/{}/{}.md", self.level.folder(), self.name)
    }
}

fn day_of_week(week: ISOWeekDate, weekday: Weekday) -> Option<Date> {
    let day = ISOWeekDate::new(week.year(), week.week(), weekday).ok()?;
    Some(day.date())
}

/// Whether `today` is more than `days` after `last_day`.
fn is_past(last_day: Date, days: i64, today: Date) -> bool {
    last_day
        .checked_add(days.days())
        .is_ok_and(|end| today > end)
}

/// The level of a note, and when the time that it covers starts.
#[derive(Debug, Clone, Copy)]
pub struct Start {
    pub level: Level,
    pub time: DateTime,
}

impl Start {
    /// Returns `None` for a note that is never compacted: a month's, or one with another name.
    pub fn of_note(path: &str) -> Option<Self> {
        let (folder, rest) = path.strip_prefix("timeline/")?.split_once('/')?;
        let level = Level::ALL
            .into_iter()
            .find(|level| level.folder() == folder)?;
        let name = rest.rsplit('/').next()?.strip_suffix(".md")?;

        let time = match level {
            Level::Raw | Level::Hourly => parse_date(name)?.at(parse_hour(name), 0, 0, 0),
            Level::Daily => parse_date(name)?.at(0, 0, 0, 0),
            Level::Weekly => parse_monday(name)?.at(0, 0, 0, 0),
            Level::Monthly => return None,
        };
        Some(Self { level, time })
    }
}

/// The date in a name that starts like `2026-02-14`.
fn parse_date(name: &str) -> Option<Date> {
    name.get(..10)?.parse().ok()
}

/// The hour in a name that starts like `2026-02-14T09`, and else midnight.
fn parse_hour(name: &str) -> i8 {
    match name.get(11..13).map(str::parse::<i8>) {
        Some(Ok(hour @ 0..24)) => hour,
        _ => 0,
    }
}

/// The first day of a week that is named like `2026-W07`.
fn parse_monday(name: &str) -> Option<Date> {
    let year = name.get(..4)?.parse().ok()?;
    let week = name.get(4..)?.strip_prefix("-W")?.parse().ok()?;
    let monday = ISOWeekDate::new(year, week, Weekday::Monday).ok()?;
    Some(monday.date())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn hours_into_2024(hours: i64) -> DateTime {
        jiff::civil::date(2024, 1, 1).at(0, 0, 0, 0) + hours.hours()
    }

    /// The period that holds `time` by `now`, unless there is none or it is never compacted.
    fn compactable_period(time: DateTime, now: DateTime) -> Option<Period> {
        Period::holding(time, now).filter(|period| period.level < Level::Monthly)
    }

    proptest! {
        #![proptest_config(crate::repeatable_cases())]

        #[test]
        fn a_summary_stays_where_it_is_put(hour in 0i64..30_000, age in 0i64..3000) {
            let now = hours_into_2024(hour + age);
            if let Some(period) = compactable_period(hours_into_2024(hour), now) {
                let start = Start::of_note(&period.path()).unwrap();
                prop_assert_eq!(start.level, period.level);
                prop_assert_eq!(Period::holding(start.time, now), Some(period));
            }
        }

        #[test]
        fn a_summary_ends_where_its_entries_would(
            hour in 0i64..30_000,
            age in 0i64..3000,
            wait in 0i64..3000,
        ) {
            let time = hours_into_2024(hour);
            let later = hours_into_2024(hour + age + wait);
            if let Some(period) = compactable_period(time, hours_into_2024(hour + age)) {
                let start = Start::of_note(&period.path()).unwrap();
                prop_assert_eq!(Period::holding(start.time, later), Period::holding(time, later));
            }
        }
    }
}

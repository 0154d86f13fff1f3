//! Schedules, which send a chat a message at the times of a cron pattern.
//!
//! However many of those times pass while the server is down or the schedule is paused, only one
//! message is sent for them.

use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use dormouse_api::automation as api;
use dormouse_api::event::{Event, Sender};
use dormouse_api::units::timestamp;
use dormouse_base::{ChatId, CredentialId, TriggerId, clip, now};
use dormouse_store::{Store, Trigger, TriggerSpec};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::log::Log;
use crate::message::{Message, check_message};
use crate::queue::Queue;
use crate::records::{Chat, Latest, LatestKind};
use crate::triggers::Triggers;

const MAX_PATTERN: usize = 200;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Schedule {
    pub cron: String,
    /// The time zone in which the pattern is read.
    pub zone: String,
    /// The message to send.
    pub text: String,
    /// Whether the schedule is removed after its first message.
    #[serde(default)]
    pub once: bool,
    /// The number of the last message that the schedule has sent.
    #[serde(default)]
    last: Option<i64>,
}

impl TriggerSpec for Schedule {
    const KIND: &str = dormouse_store::SCHEDULE;
}

impl Schedule {
    /// The only reason for which a schedule is paused.
    pub const WHY_PAUSED: &str =
        "the device that it came from was signed out, or the key was replaced";

    pub fn new(cron: &str, zone: &str, text: String, once: bool) -> Self {
        let fields: Vec<&str> = cron.split_whitespace().collect();
        Self {
            cron: fields.join(" "),
            zone: zone.trim().to_owned(),
            text,
            once,
            last: None,
        }
    }

    /// Describes the pattern in English.
    pub fn in_words(&self) -> String {
        self.pattern()
            .map(|pattern| pattern.describe())
            .unwrap_or_default()
    }

    fn pattern(&self) -> Result<croner::Cron, Error> {
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            // As in Vixie's cron, a fixed time that summer time skips or repeats runs once.
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        parser
            .parse(&clip(&self.cron, MAX_PATTERN))
            .map_err(|error| {
                Error::Invalid(format!(
                    "`{}` is not a cron pattern ({error}); it has five fields, \
                 such as `0 9 * * MON-FRI`",
                    clip(&self.cron, 80)
                ))
            })
    }

    fn time_zone(&self) -> Result<TimeZone, Error> {
        TimeZone::get(&self.zone).map_err(|_| {
            Error::Invalid(format!(
                "`{}` is not a time zone; write it like `Europe/Paris`",
                clip(&self.zone, 80)
            ))
        })
    }

    /// The schedule's first time after `time`. Both are in milliseconds since 1970.
    fn next_after(&self, time: i64) -> Result<i64, Error> {
        let second = Timestamp::from_second(time.div_euclid(1000)).unwrap_or_default();
        let from = ZonedDateTime::new(second, self.time_zone()?);
        match self.pattern()?.find_next_occurrence(&from, false) {
            Ok(next) => Ok(next.timestamp().as_millisecond()),
            Err(_) => Err(Error::Invalid(format!(
                "the time `{}` never comes",
                self.cron
            ))),
        }
    }
}

/// A schedule as the API and the `schedule` tools show it.
pub fn describe_schedule(trigger: Trigger<Schedule>) -> api::Schedule {
    let mut described = api::Schedule {
        id: trigger.id.into(),
        chat: trigger.chat.into(),
        end_user: None,
        description: trigger.spec.in_words(),
        cron: trigger.spec.cron,
        time_zone: trigger.spec.zone,
        text: trigger.spec.text,
        next_at: trigger.due_at.map(timestamp),
        paused: None,
    };
    if trigger.paused {
        described.next_at = None;
        described.paused = Some(Schedule::WHY_PAUSED.to_owned());
    }
    described
}

#[derive(Clone)]
pub struct Schedules {
    store: Store,
    triggers: Triggers,
    log: Log,
    queue: Queue,
}

impl Schedules {
    pub(crate) fn new(store: Store, triggers: Triggers, log: Log, queue: Queue) -> Self {
        Self {
            store,
            triggers,
            log,
            queue,
        }
    }

    /// Adds a schedule. Revoking the credential `visitor` pauses it.
    pub async fn add(
        &self,
        chat: &Chat,
        schedule: Schedule,
        visitor: Option<&CredentialId>,
    ) -> Result<Trigger<Schedule>, Error> {
        check_message(&schedule.text, 0)?;
        let due_at = schedule.next_after(now())?;
        let added = self
            .triggers
            .add(chat, schedule, Some(due_at), visitor)
            .await?;
        // The store pauses a schedule at once if its issuer has been revoked.
        let stored = self.store.trigger(&added.id).await?;
        Ok(stored.unwrap_or(added))
    }

    /// Every user's schedules whose time has come, the earliest first.
    pub async fn due(&self) -> Result<Vec<Trigger<Schedule>>, Error> {
        Ok(self.store.triggers_due(now()).await?)
    }

    /// Sends a due schedule's message, and stores its next time.
    pub async fn fire(&self, mut trigger: Trigger<Schedule>) -> Result<(), Error> {
        // Messages would pile up behind a turn that waits for a person, or outlasts the interval.
        let waiting = self.queue.waiting(&trigger.chat).await?;
        if waiting
            .iter()
            .any(|message| Some(message.seq) == trigger.spec.last)
        {
            return self
                .skip(trigger, "its last message is still waiting")
                .await;
        }

        // With this key, a crash before the next time is stored sends nothing twice.
        let key = format!(
            "schedule {} {}",
            trigger.id,
            trigger.due_at.unwrap_or_default()
        );
        let message = Message::automatic(Sender::Schedule, key, trigger.spec.text.clone());
        let turn = match self.queue.push(&trigger.chat, message).await {
            Err(Error::QueueFull(_)) => {
                return self.skip(trigger, "the chat's queue is full").await;
            }
            pushed => pushed?,
        };
        tracing::info!(chat = %trigger.chat, trigger = %trigger.id, turn, "schedule fired");
        trigger.spec.last = Some(turn);
        self.advance(trigger).await
    }

    /// Passes over a due schedule's time without a message.
    pub async fn skip(&self, trigger: Trigger<Schedule>, reason: &str) -> Result<(), Error> {
        tracing::info!(chat = %trigger.chat, trigger = %trigger.id, reason, "schedule skipped");
        self.advance(trigger).await
    }

    async fn advance(&self, mut trigger: Trigger<Schedule>) -> Result<(), Error> {
        if trigger.spec.once && trigger.spec.last.is_some() {
            self.store
                .remove_trigger::<Schedule>(&trigger.owner, &trigger.id)
                .await?;
            return Ok(());
        }
        trigger.due_at = trigger.spec.next_after(now()).ok();
        let mut tx = self.store.begin().await?;
        tx.update_trigger(&trigger).await?;
        Ok(tx.commit().await?)
    }

    /// Notifies the owners of the schedules that have been paused since the last call.
    pub async fn announce_pauses(&self) -> Result<(), Error> {
        for (id, chat) in self.store.unannounced_pauses().await? {
            if let Err(error) = self.announce_pause(&id, &chat).await {
                tracing::warn!(%chat, trigger = %id, %error, "cannot announce a paused schedule");
            }
        }
        Ok(())
    }

    async fn announce_pause(&self, id: &TriggerId, chat: &ChatId) -> Result<(), Error> {
        let text = format!(
            "A schedule is paused, because {}. If you know it, resume it under this chat's \
             schedules, or with `dormouse schedule resume {id}`.",
            Schedule::WHY_PAUSED
        );
        let latest = Latest::new(LatestKind::Notified, &text);
        let mut tx = self.store.begin().await?;
        if tx.mark_pause_announced(id).await? {
            tx.append_event(chat, &Event::Notice { text }).await?;
            Log::set_latest(&mut tx, chat, &latest).await?;
        }
        self.log.commit_and_notify(tx, chat).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The schedule's next three times after `from`, in UTC.
    fn next_times(cron: &str, zone: &str, from: &str) -> Result<Vec<String>, Error> {
        let schedule = Schedule::new(cron, zone, String::new(), false);
        let mut time = from.parse::<Timestamp>().unwrap().as_millisecond();
        let mut times = Vec::new();
        for _ in 0..3 {
            time = schedule.next_after(time + 1)?;
            let timestamp = Timestamp::from_millisecond(time).unwrap();
            times.push(timestamp.strftime("%m-%d %H:%M").to_string());
        }
        Ok(times)
    }

    #[test]
    fn a_time_that_summer_time_skips_comes_once() {
        let times = next_times("30 2 * * *", "Europe/Paris", "2027-03-26T12:00Z").unwrap();
        assert_eq!(times, ["03-27 01:30", "03-28 01:00", "03-29 00:30"]);
    }

    #[test]
    fn a_time_that_winter_time_repeats_comes_once() {
        let times = next_times("30 2 * * *", "Europe/Paris", "2027-10-29T12:00Z").unwrap();
        assert_eq!(times, ["10-30 00:30", "10-31 00:30", "11-01 01:30"]);
    }

    #[test]
    fn weekdays_are_those_of_the_schedules_zone() {
        let times = next_times("0 9 * * mon-fri", "asia/kolkata", "2027-01-01T03:30Z").unwrap();
        assert_eq!(times, ["01-04 03:30", "01-05 03:30", "01-06 03:30"]);
    }

    #[test]
    fn a_daily_schedule_includes_a_leap_day() {
        let times = next_times("@daily", "UTC", "2028-02-28T00:00Z").unwrap();
        assert_eq!(times, ["02-29 00:00", "03-01 00:00", "03-02 00:00"]);
    }

    #[test]
    fn a_bad_schedule_is_refused_with_its_cause() {
        for (cron, zone, cause) in [
            ("* * * * * *", "UTC", "five fields"),
            ("61 * * * *", "UTC", "not a cron pattern"),
            ("0 0 30 2 *", "UTC", "never comes"),
            ("0 0 * * *", "../../etc/passwd", "not a time zone"),
        ] {
            let error = next_times(cron, zone, "2027-01-01T00:00Z").unwrap_err();
            assert!(error.to_string().contains(cause), "{cron}: {error}");
        }
    }
}

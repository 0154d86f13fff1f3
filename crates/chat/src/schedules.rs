//! Messages that are sent at times given by a cron pattern. However many of those pass while the server is down, one
//! message is sent for them. The same goes for times that pass while a schedule is paused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use dormouse_base::now;
use dormouse_store::{Trigger, TriggerSpec};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::chats::{Message, check_message};
use crate::{Chat, ChatSpec, Chats, Error, Event, Latest, LatestKind, clip};

/// The clock may be set, and the host may be suspended, so no wait is worked out from it.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Of each kind. A user and each of their end users are counted apart.
const MAX_TRIGGERS: usize = 200;
const MAX_PATTERN: usize = 200;

/// A stored format: add fields with defaults, and change none.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Schedule {
    pub cron: String,
    pub zone: String,
    pub text: String,
    /// Whether it is removed after its first time.
    #[serde(default)]
    pub once: bool,
    /// The number of the last message that it has sent.
    #[serde(default)]
    last: Option<i64>,
}

impl TriggerSpec for Schedule {
    const KIND: &str = dormouse_store::SCHEDULE;
}

impl Schedule {
    /// The only cause for which a schedule is paused.
    pub const WHY_PAUSED: &str =
        "the device that it came from was signed out, or the key was replaced";

    fn pattern(&self) -> Result<croner::Cron, Error> {
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed);
        // As in Vixie's cron: a fixed time that summer time skips or repeats runs once.
        let parsed = parser
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build()
            .parse(&clip(&self.cron, MAX_PATTERN));
        parsed.map_err(|error| {
            let (given, example) = (
                clip(&self.cron, 80),
                "five fields, such as `0 9 * * MON-FRI`",
            );
            Error::Invalid(format!(
                "`{given}` is not a cron pattern ({error}); it has {example}"
            ))
        })
    }

    pub fn in_words(&self) -> String {
        self.pattern()
            .map(|pattern| pattern.describe())
            .unwrap_or_default()
    }

    /// Both are in milliseconds since 1970.
    fn next_after(&self, time: i64) -> Result<i64, Error> {
        let unknown = |_| {
            Error::Invalid(format!(
                "`{}` is not a time zone; write it like `Europe/Paris`",
                clip(&self.zone, 80)
            ))
        };
        let zone = TimeZone::get(&self.zone).map_err(unknown)?;
        let from = jiff::ZonedDateTime::new(
            Timestamp::from_second(time.div_euclid(1000)).unwrap_or_default(),
            zone,
        );
        let next = self.pattern()?.find_next_occurrence(&from, false);
        Ok(next
            .map_err(|_| Error::Invalid(format!("the time `{}` never comes", self.cron)))?
            .timestamp()
            .as_millisecond())
    }
}

fn no_such_trigger<T: TriggerSpec>(id: &str) -> Error {
    Error::Missing(format!("there is no {} `{}`", T::KIND, clip(id, 40)))
}

impl Chats {
    /// Its user's.
    pub fn zone(&self, chat: &Chat) -> TimeZone {
        self.recall.zone(chat)
    }

    pub async fn add_schedule(
        &self,
        chat: &Chat,
        cron: &str,
        zone: &str,
        text: String,
        once: bool,
    ) -> Result<Trigger<Schedule>, Error> {
        check_message(&text, 0)?;
        let cron = cron.split_whitespace().collect::<Vec<_>>().join(" ");
        let schedule = Schedule {
            cron,
            zone: zone.trim().into(),
            text,
            once,
            last: None,
        };
        let added = self
            .add_trigger(chat, Some(schedule.next_after(now())?), schedule)
            .await?;
        // The store may have paused it at once.
        let stored = self.store.trigger::<Schedule>(&added.id).await?;
        Ok(stored.unwrap_or(added))
    }

    pub(crate) async fn add_trigger<T: TriggerSpec>(
        &self,
        chat: &Chat,
        due_at: Option<i64>,
        spec: T,
    ) -> Result<Trigger<T>, Error> {
        let mut tx = self.store.begin().await?;
        let existing = self.triggers_with_end_users::<T>(&chat.owner).await?;
        let count = existing
            .iter()
            .filter(|(_, end_user)| *end_user == chat.spec.end_user)
            .count();
        if count >= MAX_TRIGGERS {
            let who = if chat.spec.end_user.is_some() {
                "an end user"
            } else {
                "a user"
            };
            return Err(Error::Conflict(format!(
                "{who} may have {MAX_TRIGGERS} {}s; remove one",
                T::KIND
            )));
        }
        let (id, owner) = (dormouse_base::new_id('g'), chat.owner.clone());
        let row = Trigger {
            id,
            owner,
            chat: chat.id.clone(),
            spec,
            due_at,
            paused: false,
            created_at: now(),
        };
        tx.add_trigger(&row).await?;
        // A terminal or a command may be adding it, and not the chat's last message.
        if let Some(visitor) = self
            .sandboxes
            .get(&chat.sandbox)
            .ok()
            .and_then(|sandbox| sandbox.last_visitor())
        {
            tx.set_schedule_visitor(&row.id, &visitor).await?;
        }
        Ok(tx.commit().await.map(|()| row)?)
    }

    /// Schedules or webhooks, oldest first.
    pub async fn triggers<T: TriggerSpec>(&self, owner: &str) -> Result<Vec<Trigger<T>>, Error> {
        Ok(self.store.triggers(owner).await?)
    }

    /// The same as [`Self::triggers`], each with the end user whose chat it belongs to.
    pub async fn triggers_with_end_users<T: TriggerSpec>(
        &self,
        owner: &str,
    ) -> Result<Vec<(Trigger<T>, Option<String>)>, Error> {
        let chats: Vec<(String, ChatSpec)> = self.store.chats_with_triggers(owner, T::KIND).await?;
        let end_users: HashMap<_, _> = chats
            .into_iter()
            .map(|(id, spec)| (id, spec.end_user))
            .collect();
        let mut labelled = Vec::new();
        for trigger in self.triggers::<T>(owner).await? {
            // A trigger that was added between the two queries may have no entry, and is left out.
            if let Some(end_user) = end_users.get(&trigger.chat) {
                labelled.push((trigger, end_user.clone()));
            }
        }
        Ok(labelled)
    }

    pub async fn remove_trigger<T: TriggerSpec>(&self, owner: &str, id: &str) -> Result<(), Error> {
        self.store
            .remove_trigger::<T>(owner, id)
            .await?
            .then_some(())
            .ok_or_else(|| no_such_trigger::<T>(id))
    }

    /// Removes a trigger only if it is in one of that end user's chats. Any other is not found.
    pub async fn remove_trigger_of_end_user<T: TriggerSpec>(
        &self,
        owner: &str,
        end_user: &str,
        id: &str,
    ) -> Result<(), Error> {
        let chat_id = self
            .store
            .trigger::<T>(id)
            .await?
            .ok_or_else(|| no_such_trigger::<T>(id))?
            .chat;
        if self.by_id(&chat_id).await?.spec.end_user.as_deref() != Some(end_user) {
            return Err(no_such_trigger::<T>(id));
        }
        self.remove_trigger::<T>(owner, id).await
    }

    /// Runs for as long as the server does.
    pub async fn keep_time(self: Arc<Self>) {
        loop {
            for row in self.store.triggers_due(now()).await.unwrap_or_default() {
                let id = row.id.clone();
                if let Err(error) = self.fire(row).await {
                    tracing::warn!("schedule {id} is held up: {}", error.chain());
                }
            }
            for (id, chat) in self.store.unannounced_pauses().await.unwrap_or_default() {
                if let Err(error) = self.announce_pause(&id, &chat).await {
                    tracing::warn!(
                        "cannot announce that schedule {id} is paused: {}",
                        error.chain()
                    );
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Puts a notice in the schedule's chat, which is news for its owner.
    async fn announce_pause(&self, id: &str, chat: &str) -> Result<(), Error> {
        let text = format!(
            "A schedule is paused, because {}. If you know it, resume it under this chat's schedules, or with \
             `dormouse schedule resume {id}`.",
            Schedule::WHY_PAUSED
        );
        let latest = Latest::new(LatestKind::Notified, &text);
        let mut tx = self.store.begin().await?;
        if tx.mark_pause_announced(id).await? {
            tx.append_event(chat, &Event::Notice { text }).await?;
            latest.store(&mut tx, chat).await?;
        }
        tx.commit().await?;
        self.log.announce(chat);
        Ok(())
    }

    async fn fire(self: &Arc<Self>, mut row: Trigger<Schedule>) -> Result<(), Error> {
        // Messages would pile up behind a turn that waits for a person, or takes longer than the interval.
        let waiting = self.store.waiting_messages(&row.chat).await?;
        let is_behind = waiting
            .iter()
            .any(|message| Some(message.seq) == row.spec.last);
        let room = self
            .sandboxes
            .take_room(&row.owner, row.spec.text.len() as u64)
            .await;
        // A schedule that is due only once stores nothing that its owner had not stored already.
        if !is_behind && (room.is_ok() || row.spec.once) {
            // With this key a crash before the next time is stored sends nothing twice.
            let key = format!("schedule {} {}", row.id, row.due_at.unwrap_or_default());
            let message = Message {
                text: row.spec.text.clone(),
                files: Vec::new(),
                key: Some(&key),
                from: Some(Schedule::KIND),
            };
            match self.enqueue(&row.chat, message).await {
                Err(Error::QueueFull(_)) => {}
                sent => row.spec.last = Some(sent?),
            }
        }
        if row.spec.once && row.spec.last.is_some() {
            return Ok(self
                .store
                .remove_trigger::<Schedule>(&row.owner, &row.id)
                .await
                .map(drop)?);
        }
        row.due_at = row.spec.next_after(now()).ok();
        let mut tx = self.store.begin().await?;
        tx.update_trigger(&row).await?;
        Ok(tx.commit().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(cron: &str, zone: &str, from: &str) -> Result<Vec<String>, Error> {
        let schedule = Schedule {
            cron: cron.into(),
            zone: zone.into(),
            text: String::new(),
            once: false,
            last: None,
        };
        let mut time = from.parse::<Timestamp>().unwrap().as_millisecond();
        let next = |_| {
            time = schedule.next_after(time + 1)?;
            Ok(Timestamp::from_millisecond(time)
                .unwrap()
                .strftime("%m-%d %H:%M")
                .to_string())
        };
        (0..3).map(next).collect()
    }

    #[test]
    fn a_time_is_its_zones_and_comes_once_when_the_clocks_change() {
        for (cron, zone, from, in_utc) in [
            (
                "30 2 * * *",
                "Europe/Paris",
                "2027-03-26T12:00Z",
                ["03-27 01:30", "03-28 01:00", "03-29 00:30"],
            ),
            (
                "30 2 * * *",
                "Europe/Paris",
                "2027-10-29T12:00Z",
                ["10-30 00:30", "10-31 00:30", "11-01 01:30"],
            ),
            (
                "0 9 * * mon-fri",
                "asia/kolkata",
                "2027-01-01T03:30Z",
                ["01-04 03:30", "01-05 03:30", "01-06 03:30"],
            ),
            (
                "@daily",
                "UTC",
                "2028-02-28T00:00Z",
                ["02-29 00:00", "03-01 00:00", "03-02 00:00"],
            ),
        ] {
            assert_eq!(
                times(cron, zone, from).unwrap(),
                in_utc,
                "{cron} from {from}"
            );
        }
    }

    #[test]
    fn what_is_wrong_is_named() {
        for (cron, zone, cause) in [
            ("* * * * * *", "UTC", "five fields"),
            ("61 * * * *", "UTC", "not a cron pattern"),
            ("0 0 30 2 *", "UTC", "never comes"),
            ("0 0 * * *", "../../etc/passwd", "not a time zone"),
        ] {
            assert!(
                times(cron, zone, "2027-01-01T00:00Z")
                    .unwrap_err()
                    .to_string()
                    .contains(cause),
                "{cron}"
            );
        }
    }
}

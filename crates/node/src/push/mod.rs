//! Push notifications to paired devices, and which devices are showing the app.
//!
//! This module knows nothing of pairing or of cookies.

mod notify;
mod subscriptions;
pub mod web_push;

use std::collections::HashMap;
use std::time::Duration;

use dormouse_base::DeviceId;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::notify::{send_notice, send_notifications, send_test};
pub use self::subscriptions::{subscribe, unsubscribe};
use self::web_push::Sender;

/// How long a device counts as visible after it has said so. The app says so every 10 s, and a
/// phone that is locked may never get to say that it is hidden.
const VISIBLE_FOR: Duration = Duration::from_secs(25);

pub struct Push {
    pub sender: Sender,
    presence: Mutex<HashMap<DeviceId, watch::Sender<Presence>>>,
}

/// A device's latest report of whether it shows the app.
#[derive(Clone, Copy)]
struct Presence {
    /// The device's own clock at the report. It orders reports that overtake one another.
    clock: u64,
    visible_until: Instant,
}

impl Push {
    pub fn new(sender: Sender) -> Self {
        Self {
            sender,
            presence: Mutex::default(),
        }
    }

    /// Records a device's report of whether it shows the app. `clock` is the device's own.
    pub fn set_visible(&self, device: &DeviceId, visible: bool, clock: u64) {
        let now = Instant::now();
        let visible_until = if visible { now + VISIBLE_FOR } else { now };

        self.presence_of(device).send_if_modified(|last| {
            // A device's clock may be set back, so an old report outranks a new one only briefly.
            let has_lapsed = last.visible_until + VISIBLE_FOR < now;
            let is_newer = clock >= last.clock || has_lapsed;
            if is_newer {
                *last = Presence {
                    clock,
                    visible_until,
                };
            }
            is_newer
        });
    }

    fn is_visible(&self, device: &DeviceId) -> bool {
        let visible_until = self.presence_of(device).borrow().visible_until;
        visible_until > Instant::now()
    }

    async fn wait_until_hidden(&self, device: &DeviceId) {
        let mut presence = self.presence_of(device).subscribe();
        loop {
            let deadline = presence.borrow_and_update().visible_until;
            let report = tokio::time::timeout_at(deadline, presence.changed()).await;
            let has_reported_again = matches!(report, Ok(Ok(())));
            if !has_reported_again {
                return;
            }
        }
    }

    /// The channel with a device's presence. A device that has never reported is hidden.
    fn presence_of(&self, device: &DeviceId) -> watch::Sender<Presence> {
        let mut by_device = self.presence.lock();
        let presence = by_device.entry(device.clone()).or_insert_with(|| {
            watch::Sender::new(Presence {
                clock: 0,
                visible_until: Instant::now(),
            })
        });
        presence.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push() -> Push {
        let key = Sender::generate().unwrap();
        Push::new(Sender::new(&key, "mailto:ada@example.com".into()).unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_device_that_falls_silent_counts_as_hidden() {
        let push = push();
        let phone = DeviceId::from("phone");
        push.set_visible(&phone, true, 1);
        assert!(push.is_visible(&phone));

        push.wait_until_hidden(&phone).await;
        assert!(!push.is_visible(&phone));
    }

    #[tokio::test(start_paused = true)]
    async fn a_report_that_was_overtaken_is_ignored() {
        let push = push();
        let phone = DeviceId::from("phone");
        push.set_visible(&phone, false, 2);
        push.set_visible(&phone, true, 1);
        assert!(!push.is_visible(&phone));
    }
}

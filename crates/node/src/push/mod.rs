//! Paired devices: how one gets in, how its cookie is checked, and how it is told of news.

mod cookie;
mod pairing;
mod push;
pub mod web_push;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::devices::web_push::Sender;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::cookie::{Paired, clear_cookie, is_own_origin, recognise, set_cookie};
pub use self::pairing::Pairings;
pub use self::push::{keep_telling, send_notice, send_test};

/// The app says every 10 s that it is still visible. A phone that is locked may never get to say that it is not.
const VISIBLE_FOR: Duration = Duration::from_secs(25);

pub struct Devices {
    pub pairings: Pairings,
    pub sender: Sender,
    live: Mutex<HashMap<String, Live>>,
}

struct Live {
    /// The device's clock at its last word, and until when that said it is visible.
    visible: watch::Sender<(u64, Instant)>,
}

impl Devices {
    pub fn new(sender: Sender) -> Self {
        Self {
            pairings: Pairings::default(),
            sender,
            live: Mutex::default(),
        }
    }

    fn live(&self) -> MutexGuard<'_, HashMap<String, Live>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, device: &str, look: impl FnOnce(&Live) -> T) -> T {
        let new = || Live {
            visible: watch::Sender::new((0, Instant::now())),
        };
        look(self.live().entry(device.to_owned()).or_insert_with(new))
    }

    pub fn set_visible(&self, device: &str, visible: bool, clock: u64) {
        let until = Instant::now() + if visible { VISIBLE_FOR } else { Duration::ZERO };
        self.with(device, |live| {
            // A device's clock may be set back, so an old word outranks a new one only while it lasts.
            let (last, last_until) = *live.visible.borrow();
            if clock >= last || last_until + VISIBLE_FOR < Instant::now() {
                live.visible.send_replace((clock, until));
            }
        });
    }

    fn is_visible(&self, device: &str) -> bool {
        self.with(device, |live| live.visible.borrow().1 > Instant::now())
    }

    async fn hidden(&self, device: &str) {
        let mut visible = self.with(device, |live| live.visible.subscribe());
        loop {
            let (_, until) = *visible.borrow_and_update();
            if !matches!(
                tokio::time::timeout_at(until, visible.changed()).await,
                Ok(Ok(()))
            ) {
                return;
            }
        }
    }
}

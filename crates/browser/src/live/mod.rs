//! The user's view of a lease, and taking it over. No grant or policy applies to them, and the agent waits meanwhile.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dormouse_base::now;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::chromium::{Chromium, State};
use crate::lease::{AFTERWARDS_MS, Control};
use crate::page::{Key, Tab};
use crate::{Client, Error, Lease, Outcome, Result, clip, site};

const PLEA: Duration = Duration::from_secs(15 * 60);
const RECHECK: Duration = Duration::from_millis(300);
const KEYS_ARRIVE: Duration = Duration::from_millis(100);
const SIDES: std::ops::RangeInclusive<u16> = 200..=2000;

/// Places and distances are shares of the picture's width and height.
#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub enum Gesture {
    TakeOver {
        width: u16,
        height: u16,
    },
    HandBack,
    Down {
        x: f64,
        y: f64,
    },
    Move {
        x: f64,
        y: f64,
    },
    Up {
        x: f64,
        y: f64,
    },
    Scroll {
        x: f64,
        y: f64,
        right: f64,
        down: f64,
    },
    Text {
        text: String,
    },
    Key {
        key: String,
    },
    Go {
        url: String,
    },
    Back,
    Reload,
    Tab {
        number: u64,
    },
    Dialog {
        accept: bool,
        text: Option<String>,
    },
}

pub enum Sight {
    /// A JPEG.
    Picture(Vec<u8>),
    Scene(Value),
    Ended(String),
}

pub struct Viewer {
    lease: Arc<Lease>,
    states: watch::Receiver<State>,
    controls: watch::Receiver<Control>,
    pictures: watch::Receiver<(Vec<u8>, [f64; 2])>,
    /// The session whose pictures have been asked for, and the size that it has been given.
    shown: (String, Option<[u16; 2]>),
    scene: Value,
    picture: Vec<u8>,
    /// When to ask for one more picture. Chromium drops those that come too fast, and a page's last may be among them.
    recheck: Option<Instant>,
}

impl Lease {
    pub fn watch(self: &Arc<Self>) -> Viewer {
        self.control.send_modify(|control| control.viewers += 1);
        let (states, pictures) = (
            self.chromium.state.subscribe(),
            self.chromium.picture.subscribe(),
        );
        Viewer {
            lease: self.clone(),
            states,
            controls: self.control.subscribe(),
            pictures,
            shown: Default::default(),
            scene: Value::Null,
            picture: Vec::new(),
            recheck: None,
        }
    }

    fn send_to_tabs(&self, method: &str) {
        self.chromium
            .state
            .borrow()
            .tabs
            .iter()
            .for_each(|tab| self.chromium.send(&tab.session, method, json!({})));
    }

    async fn take_over(self: Arc<Self>, size: [u16; 2]) {
        let size = size.map(|side| side.clamp(*SIDES.start(), *SIDES.end()));
        self.control
            .send_modify(|control| control.taken = Some(size));
        // A step that is under way is finished first.
        let mut context = self.context.lock().await;
        context.acts += 1;
        let is_taken = self.control.borrow().taken.is_some();
        self.chromium.change(|state| state.is_users = is_taken);
    }

    /// What the user types in a password field is a secret too, even if they then have the page show it.
    async fn learn_secrets(self: Arc<Self>) {
        let mut context = self.context.lock().await;
        // Keys reach the page by another way than questions do.
        tokio::time::sleep(KEYS_ARRIVE).await;
        self.is_learning.store(false, Ordering::SeqCst);
        let number = self.chromium.state.borrow().current;
        let Ok(tab) = Tab::numbered(&self.chromium, number, self.chromium.patience()) else {
            return;
        };
        if let Ok(survey) = tab.briefly().survey().await {
            context.learn(&survey);
        }
    }

    pub(crate) fn hand_back(&self) {
        if self.control.borrow().taken.is_none() {
            return;
        }
        self.chromium
            .change(|state| (state.is_users, state.trouble) = (false, None));
        self.send_to_tabs("Emulation.clearDeviceMetricsOverride");
        self.control.send_modify(|control| {
            (control.taken, control.plea, control.hand_backs) =
                (None, None, control.hand_backs + 1);
            control.expires_at = control.expires_at.max(now() + AFTERWARDS_MS);
        });
    }

    /// Asks the user to take over, and returns once they have handed it back.
    pub(crate) async fn hand_over(&self, client: &dyn Client, reason: &str) -> Result<Outcome> {
        let before = self.control.borrow().hand_backs;
        client
            .send_link("Take over the browser", &format!("live/{}", self.id))
            .await?;
        self.control.send_modify(|control| {
            control.plea = Some(clip(reason, 300));
            control.expires_at = control
                .expires_at
                .max(now() + PLEA.as_secs().cast_signed() * 1000 + AFTERWARDS_MS);
        });
        let is_over = |control: &Control| control.hand_backs > before || control.ending.is_some();
        if tokio::time::timeout(
            PLEA,
            self.until(|control| control.taken.is_some() || is_over(control)),
        )
        .await
        .is_err()
        {
            self.control.send_modify(|control| control.plea = None);
            return Err(Error::Conflict(
                "the user has not taken over in 15 minutes".into(),
            ));
        }
        self.until(is_over).await.check(&self.id)?;
        Ok(Outcome::new(
            "The user has handed the browser back. Look at the page again.",
            json!({}),
        ))
    }

    /// Only a take-over waits for anything, so a page that hangs holds up no later gesture.
    pub async fn obey(self: &Arc<Self>, gesture: Gesture) -> Result<()> {
        let (chromium, [width, height]) = (&self.chromium, self.chromium.picture.borrow().1);
        let (session, is_users) = {
            let state = chromium.state.borrow();
            (
                state.tab(state.current).map(|tab| tab.session.clone()),
                state.is_users,
            )
        };
        let send = |method, params| {
            session
                .iter()
                .for_each(|session| chromium.send(session, method, Value::clone(&params)))
        };
        let mouse = |kind, x: f64, y: f64, held: u8| json!({"type": kind, "x": x * width, "y": y * height, "button": "left", "buttons": held, "clickCount": 1});
        match gesture {
            // It must be seen through, whatever becomes of the viewer.
            Gesture::TakeOver { width, height } => {
                drop(tokio::spawn(self.clone().take_over([width, height])).await)
            }
            Gesture::HandBack => self.hand_back(),
            _ if !is_users => return Err(Error::Conflict("take over first".into())),
            Gesture::Down { x, y } => {
                send(
                    "Input.dispatchMouseEvent",
                    json!({"type": "mouseMoved", "x": x * width, "y": y * height}),
                );
                send("Input.dispatchMouseEvent", mouse("mousePressed", x, y, 1));
            }
            Gesture::Move { x, y } => {
                send("Input.dispatchMouseEvent", mouse("mouseMoved", x, y, 1))
            }
            Gesture::Up { x, y } => {
                send("Input.dispatchMouseEvent", mouse("mouseReleased", x, y, 0))
            }
            Gesture::Scroll { x, y, right, down } => send(
                "Input.dispatchMouseEvent",
                json!({"type": "mouseWheel", "x": x * width, "y": y * height, "deltaX": right * width, "deltaY": down * height}),
            ),
            // Pages that watch keys see these as a keyboard's.
            Gesture::Text { text } => {
                text.chars()
                    .take(2000)
                    .flat_map(|letter| Key::of(letter).events())
                    .for_each(|event| send("Input.dispatchKeyEvent", event));
                if !self.is_learning.swap(true, Ordering::SeqCst) {
                    tokio::spawn(self.clone().learn_secrets());
                }
            }
            Gesture::Key { key } => key
                .parse::<Key>()?
                .events()
                .into_iter()
                .for_each(|event| send("Input.dispatchKeyEvent", event)),
            Gesture::Go { url } if session.is_none() => chromium.send(
                "",
                "Target.createTarget",
                json!({"url": site::web_url(&url)?.as_str()}),
            ),
            Gesture::Go { url } => send(
                "Page.navigate",
                json!({"url": site::web_url(&url)?.as_str()}),
            ),
            Gesture::Back => send("Runtime.evaluate", json!({"expression": "history.back()"})),
            Gesture::Reload => send("Page.reload", json!({})),
            Gesture::Tab { number } => {
                Tab::numbered(chromium, number, chromium.patience())?.choose()
            }
            Gesture::Dialog { accept, text } => {
                send(
                    "Page.handleJavaScriptDialog",
                    json!({"accept": accept, "promptText": text.unwrap_or_default()}),
                );
            }
        }
        Ok(())
    }
}

/// The first comes at once, even of a page that is still.
fn start_pictures(chromium: &Chromium, session: &str) {
    chromium.send(session, "Page.stopScreencast", json!({}));
    chromium.send(
        session,
        "Page.startScreencast",
        json!({"format": "jpeg", "quality": 80}),
    );
}

impl Viewer {
    /// Follows the current tab, and returns all that the app shows around its picture.
    fn look(&mut self) -> Value {
        let control = self.controls.borrow_and_update().clone();
        let (chromium, state) = (&self.lease.chromium, self.states.borrow_and_update());
        let (tab, size) = (
            state.tab(state.current),
            control.taken.filter(|_| state.is_users),
        );
        if let Some(session) = tab
            .map(|tab| &tab.session)
            .filter(|&session| (session, size) != (&self.shown.0, self.shown.1))
        {
            if !self.shown.0.is_empty() {
                chromium.send(&self.shown.0, "Page.stopScreencast", json!({}));
            }
            if let Some([width, height]) = size {
                let metrics = json!({"width": width, "height": height, "deviceScaleFactor": 0, "mobile": false});
                chromium.send(session, "Emulation.setDeviceMetricsOverride", metrics);
            }
            self.shown = (session.clone(), size);
            start_pictures(chromium, session);
        }
        let tabs: Vec<_> = state
            .tabs
            .iter()
            .map(|tab| json!({"number": tab.number, "url": tab.url}))
            .collect();
        let dialog = tab
            .and_then(|tab| tab.dialog.as_ref())
            .map(|(kind, message)| json!({"kind": kind, "message": message}));
        let mut scene = json!({"tabs": tabs, "tab": state.current, "is_yours": size.is_some(), "plea": control.plea, "dialog": dialog});
        scene["has_crashed"] = tab.is_some_and(|tab| tab.has_crashed).into();
        drop(state);
        scene["lease"] = json!(self.lease.describe());
        scene
    }

    /// Cancelling it loses nothing. A slow viewer misses pictures, and holds up nobody.
    pub async fn next(&mut self) -> Sight {
        loop {
            let scene = self.look();
            if let Control {
                ending: Some(why),
                released: Some(released),
                ..
            } = &*self.controls.borrow()
            {
                let saved = released
                    .problem
                    .as_deref()
                    .or(released.saved.then_some("its profile is saved"));
                return Sight::Ended(
                    saved.map_or(why.clone(), |saved| format!("{why}, and {saved}")),
                );
            }
            if scene != self.scene {
                self.scene = scene.clone();
                return Sight::Scene(scene);
            }
            tokio::select! {
                _ = self.states.changed() => {}
                _ = self.controls.changed() => {}
                _ = self.pictures.changed() => {
                    let picture = self.pictures.borrow_and_update().0.clone();
                    if picture != self.picture {
                        (self.picture, self.recheck) = (picture.clone(), Some(Instant::now() + RECHECK));
                        return Sight::Picture(picture);
                    }
                }
                () = sleep_until(self.recheck.unwrap_or_else(Instant::now)), if self.recheck.is_some() => {
                    self.recheck = None;
                    start_pictures(&self.lease.chromium, &self.shown.0);
                }
            }
        }
    }
}

impl Drop for Viewer {
    fn drop(&mut self) {
        self.lease
            .control
            .send_modify(|control| control.viewers -= 1);
        if self.lease.control.borrow().viewers == 0 {
            self.lease.send_to_tabs("Page.stopScreencast");
        }
    }
}

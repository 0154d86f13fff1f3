//! Turns what the user does in the live view into commands for the browser.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::chromium::BROWSER_SESSION;
use crate::lease::{Lease, Viewport};
use crate::page::{Key, Tab};
use crate::{Error, Result, site};

/// The limits on the window's width and height, in CSS pixels.
const MIN_SIDE: u16 = 200;
const MAX_SIDE: u16 = 2000;
const MAX_TEXT_CHARS: usize = 2000;
/// How long typed keys get to reach the page. They travel by another path than other commands.
const KEY_DELIVERY_DELAY: Duration = Duration::from_millis(100);

/// One input of the user's. Positions and distances are fractions of the picture's size.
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

#[derive(Clone, Copy)]
enum ButtonState {
    Held,
    Released,
}

impl Lease {
    /// Applies one gesture.
    ///
    /// Only a takeover waits for anything, so a page that hangs holds up no later gesture.
    pub async fn apply_gesture(self: &Arc<Self>, gesture: Gesture) -> Result<()> {
        let is_taken_over = self.chromium.state.borrow().is_taken_over;
        match gesture {
            Gesture::TakeOver { width, height } => self.begin_takeover(width, height).await,
            Gesture::HandBack => self.hand_back(),
            _ if !is_taken_over => return Err(Error::Conflict("take over first".into())),
            Gesture::Down { x, y } => {
                self.send_mouse_event(self.mouse_event("mouseMoved", x, y));
                self.send_left_button("mousePressed", x, y, ButtonState::Held);
            }
            Gesture::Move { x, y } => self.send_left_button("mouseMoved", x, y, ButtonState::Held),
            Gesture::Up { x, y } => {
                self.send_left_button("mouseReleased", x, y, ButtonState::Released);
            }
            Gesture::Scroll { x, y, right, down } => self.send_scroll(x, y, right, down),
            Gesture::Text { text } => self.type_text(&text),
            Gesture::Key { key } => self.send_key(&key.parse::<Key>()?),
            Gesture::Go { url } => self.go_to(&url)?,
            Gesture::Back => {
                self.send_to_current_tab(
                    "Runtime.evaluate",
                    json!({"expression": "history.back()"}),
                );
            }
            Gesture::Reload => self.send_to_current_tab("Page.reload", json!({})),
            Gesture::Tab { number } => self.tab(number)?.activate(),
            Gesture::Dialog { accept, text } => {
                let answer = json!({"accept": accept, "promptText": text.unwrap_or_default()});
                self.send_to_current_tab("Page.handleJavaScriptDialog", answer);
            }
        }
        Ok(())
    }

    async fn begin_takeover(self: &Arc<Self>, width: u16, height: u16) {
        let viewport = Viewport {
            width: width.clamp(MIN_SIDE, MAX_SIDE),
            height: height.clamp(MIN_SIDE, MAX_SIDE),
        };
        // A task of its own finishes the takeover even if the viewer disconnects meanwhile.
        let lease = self.clone();
        let _ = tokio::spawn(async move { lease.take_over(viewport).await }).await;
    }

    fn tab(&self, number: u64) -> Result<Tab> {
        Tab::by_number(&self.chromium, number, self.chromium.default_timeout())
    }

    fn current_tab(&self) -> Option<Tab> {
        let number = self.chromium.state.borrow().current_tab;
        self.tab(number).ok()
    }

    fn send_to_current_tab(&self, method: &str, params: Value) {
        if let Some(tab) = self.current_tab() {
            self.chromium.send(&tab.session, method, params);
        }
    }

    /// Converts fractions of the picture's width and height to CSS pixels.
    fn to_pixels(&self, across: f64, down: f64) -> (f64, f64) {
        let picture = self.chromium.screencast.borrow();
        (across * picture.width, down * picture.height)
    }

    fn mouse_event(&self, kind: &str, x: f64, y: f64) -> Value {
        let (x, y) = self.to_pixels(x, y);
        json!({"type": kind, "x": x, "y": y})
    }

    fn send_mouse_event(&self, event: Value) {
        self.send_to_current_tab("Input.dispatchMouseEvent", event);
    }

    fn send_left_button(&self, kind: &str, x: f64, y: f64, state: ButtonState) {
        let mut event = self.mouse_event(kind, x, y);
        event["button"] = json!("left");
        event["buttons"] = match state {
            ButtonState::Held => json!(1),
            ButtonState::Released => json!(0),
        };
        event["clickCount"] = json!(1);
        self.send_mouse_event(event);
    }

    fn send_scroll(&self, x: f64, y: f64, right: f64, down: f64) {
        let (right, down) = self.to_pixels(right, down);
        let mut event = self.mouse_event("mouseWheel", x, y);
        event["deltaX"] = json!(right);
        event["deltaY"] = json!(down);
        self.send_mouse_event(event);
    }

    fn send_key(&self, key: &Key) {
        for event in key.events() {
            self.send_to_current_tab("Input.dispatchKeyEvent", event);
        }
    }

    /// Types key by key, so that pages which watch keys see a keyboard.
    fn type_text(self: &Arc<Self>, text: &str) {
        for letter in text.chars().take(MAX_TEXT_CHARS) {
            self.send_key(&Key::from_char(letter));
        }
        let was_scheduled = self.is_scan_scheduled.swap(true, Ordering::SeqCst);
        if !was_scheduled {
            tokio::spawn(self.clone().scan_for_secrets());
        }
    }

    /// Learns what the user has typed into password fields, so that it stays hidden from the agent
    /// even if they then have the page show it.
    async fn scan_for_secrets(self: Arc<Self>) {
        let mut context = self.context.lock().await;
        tokio::time::sleep(KEY_DELIVERY_DELAY).await;
        self.is_scan_scheduled.store(false, Ordering::SeqCst);

        let Some(tab) = self.current_tab() else {
            return;
        };
        let tab = tab.with_short_timeout();
        match tab.snapshot_dom().await {
            Ok(snapshot) => context.learn_secrets(&snapshot),
            // The error may quote the page, so it is not logged.
            Err(_) => tracing::warn!(lease = %self.id, "cannot scan a page for typed secrets"),
        }
    }

    /// Navigates the current tab, or opens one if none is left.
    fn go_to(&self, url: &str) -> Result<()> {
        let url = site::web_url(url)?;
        let params = json!({"url": url.as_str()});
        match self.current_tab() {
            Some(tab) => self.chromium.send(&tab.session, "Page.navigate", params),
            None => self
                .chromium
                .send(BROWSER_SESSION, "Target.createTarget", params),
        }
        Ok(())
    }
}

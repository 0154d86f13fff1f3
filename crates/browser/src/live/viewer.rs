//! Streams pictures of a lease's current tab, and the state that the app shows around them.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::chromium::{Chromium, Picture, State};
use crate::lease::{Control, Lease, Viewport};

/// How long after a picture one more is asked for. Chromium drops pictures that come too fast, and
/// the last one of an animation may be among them.
const REFRESH_DELAY: Duration = Duration::from_millis(300);

pub enum ViewUpdate {
    /// A JPEG of the current tab.
    Picture(Vec<u8>),
    /// Everything that the app shows around the picture: tabs, dialog, and who is in control.
    Scene(Value),
    /// Why the lease has ended. This is the last update.
    Ended(String),
}

/// One open live view.
pub struct Viewer {
    lease: Arc<Lease>,
    states: watch::Receiver<State>,
    controls: watch::Receiver<Control>,
    pictures: watch::Receiver<Picture>,
    screencast: Option<Screencast>,
    last_scene: Value,
    last_picture: Vec<u8>,
    /// When to ask for one more picture.
    refresh_at: Option<Instant>,
}

/// The tab whose pictures have been asked for, and the size that it has been given.
#[derive(PartialEq, Eq)]
struct Screencast {
    session: String,
    viewport: Option<Viewport>,
}

impl Lease {
    /// Opens a live view.
    pub fn watch(self: &Arc<Self>) -> Viewer {
        self.control.send_modify(|control| control.viewers += 1);
        Viewer {
            lease: self.clone(),
            states: self.chromium.state.subscribe(),
            controls: self.control.subscribe(),
            pictures: self.chromium.screencast.subscribe(),
            screencast: None,
            last_scene: Value::Null,
            last_picture: Vec::new(),
            refresh_at: None,
        }
    }
}

impl Viewer {
    /// Waits for the next update.
    ///
    /// Cancelling this loses nothing. A slow viewer misses pictures, and holds up nobody.
    pub async fn next(&mut self) -> ViewUpdate {
        loop {
            let scene = self.follow_current_tab();
            if let Some(end) = self.describe_end() {
                return ViewUpdate::Ended(end);
            }
            if scene != self.last_scene {
                self.last_scene = scene.clone();
                return ViewUpdate::Scene(scene);
            }

            let refresh = sleep_until(self.refresh_at.unwrap_or_else(Instant::now));
            tokio::select! {
                _ = self.states.changed() => {}
                _ = self.controls.changed() => {}
                _ = self.pictures.changed() => {
                    if let Some(picture) = self.take_new_picture() {
                        return ViewUpdate::Picture(picture);
                    }
                }
                () = refresh, if self.refresh_at.is_some() => self.refresh(),
            }
        }
    }

    /// Moves the screencast to the current tab if need be, and returns the scene.
    fn follow_current_tab(&mut self) -> Value {
        let control = self.controls.borrow_and_update().clone();
        let state = self.states.borrow_and_update();
        // A takeover takes effect only once the agent's last step has finished.
        let viewport = if state.is_taken_over {
            control.takeover
        } else {
            None
        };

        if let Some(tab) = state.tab(state.current_tab) {
            let wanted = Screencast {
                session: tab.session.clone(),
                viewport,
            };
            if self.screencast.as_ref() != Some(&wanted) {
                wanted.start(&self.lease.chromium, self.screencast.as_ref());
                self.screencast = Some(wanted);
            }
        }
        let mut scene = describe_scene(&state, &control);
        drop(state);

        scene["lease"] = json!(self.lease.describe());
        scene
    }

    /// Says why the lease has ended, once it is also known what has become of its profile.
    fn describe_end(&self) -> Option<String> {
        let control = self.controls.borrow();
        match control.released {
            Some(_) => control.describe_end(),
            None => None,
        }
    }

    fn take_new_picture(&mut self) -> Option<Vec<u8>> {
        let jpeg = self.pictures.borrow_and_update().jpeg.clone();
        if jpeg == self.last_picture {
            return None;
        }
        self.last_picture = jpeg.clone();
        self.refresh_at = Some(Instant::now() + REFRESH_DELAY);
        Some(jpeg)
    }

    fn refresh(&mut self) {
        self.refresh_at = None;
        if let Some(screencast) = &self.screencast {
            screencast.restart(&self.lease.chromium);
        }
    }
}

impl Drop for Viewer {
    fn drop(&mut self) {
        self.lease
            .control
            .send_modify(|control| control.viewers -= 1);
        if self.lease.control.borrow().viewers == 0 {
            self.lease.send_to_all_tabs("Page.stopScreencast");
        }
    }
}

impl Screencast {
    fn start(&self, chromium: &Chromium, previous: Option<&Self>) {
        if let Some(previous) = previous {
            chromium.send(&previous.session, "Page.stopScreencast", json!({}));
        }
        if let Some(Viewport { width, height }) = self.viewport {
            let metrics = json!({
                "width": width,
                "height": height,
                "deviceScaleFactor": 0,
                "mobile": false,
            });
            chromium.send(&self.session, "Emulation.setDeviceMetricsOverride", metrics);
        }
        self.restart(chromium);
    }

    /// Makes Chromium send a picture at once, even of a page that is still.
    fn restart(&self, chromium: &Chromium) {
        let format = json!({"format": "jpeg", "quality": 80});
        chromium.send(&self.session, "Page.stopScreencast", json!({}));
        chromium.send(&self.session, "Page.startScreencast", format);
    }
}

fn describe_scene(state: &State, control: &Control) -> Value {
    let mut tabs = Vec::new();
    for tab in &state.tabs {
        tabs.push(json!({"number": tab.number, "url": tab.url}));
    }
    let current = state.tab(state.current_tab);
    let dialog = current
        .and_then(|tab| tab.dialog.as_ref())
        .map(|dialog| json!({"kind": dialog.kind, "message": dialog.message}));
    json!({
        "tabs": tabs,
        "tab": state.current_tab,
        "is_yours": state.is_taken_over && control.takeover.is_some(),
        "plea": control.takeover_request,
        "dialog": dialog,
        "has_crashed": current.is_some_and(|tab| tab.has_crashed),
    })
}

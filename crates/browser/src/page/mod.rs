//! One tab: commands that no page can hold up for long, navigation, and waiting for a page to load.
//!
//! Nothing here knows of grants or of the vault.

mod dom;
mod element;
mod frames;
mod keys;
mod outline;
mod pointer;
mod snapshot;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time;
use url::Url;

pub use self::dom::{Document, Node, Redactions};
pub use self::element::{Element, Typing};
pub use self::frames::{Frame, NodeHandle};
pub use self::keys::Key;
pub use self::outline::Outline;
pub use self::pointer::{Click, Point, PointerIntent, ScrollDistance};
pub use self::snapshot::DomSnapshot;
use crate::chromium::{BROWSER_SESSION, Chromium, MAX_TABS, State, TabState};
use crate::{Error, Result, site, text};

/// The timeout for frames other than the main one, and for what a page goes on loading once it can
/// be read.
const SHORT_TIMEOUT: Duration = Duration::from_secs(4);
/// How many loads in a row, each set off by the one before, are waited for after an action.
const MAX_SETTLING_ROUNDS: usize = 3;
/// A promise that resolves after two animation frames, or after 200 ms if none is drawn.
const AFTER_PAINT: &str = "new Promise((done) => { setTimeout(done, 200); \
    requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done, 20))) })";

#[derive(Clone)]
pub struct Tab {
    pub chromium: Arc<Chromium>,
    pub number: u64,
    pub session: String,
    target: String,
    /// The limit on each wait for the page.
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum HistoryDirection {
    Back,
    Forward,
}

pub struct HistoryEntry {
    pub id: Value,
    pub url: String,
}

impl Tab {
    fn new(chromium: &Arc<Chromium>, state: &TabState, timeout: Duration) -> Self {
        Self {
            chromium: chromium.clone(),
            number: state.number,
            session: state.session.clone(),
            target: state.target.clone(),
            timeout,
        }
    }

    pub fn by_number(chromium: &Arc<Chromium>, number: u64, timeout: Duration) -> Result<Self> {
        let state = chromium.state.borrow();
        match state.tab(number) {
            Some(tab) => Ok(Self::new(chromium, tab, timeout)),
            None => Err(Error::Missing(format!(
                "there is no tab {number}; `cloud_browser tabs` lists them"
            ))),
        }
    }

    /// The current tab, or a new one if none is left.
    pub async fn current(chromium: &Arc<Chromium>, timeout: Duration) -> Result<Self> {
        let number = chromium.state.borrow().current_tab;
        match Self::by_number(chromium, number, timeout) {
            Ok(tab) => Ok(tab),
            Err(_) => Self::open(chromium, timeout).await,
        }
    }

    /// Opens a blank tab, and makes it the current one.
    pub async fn open(chromium: &Arc<Chromium>, timeout: Duration) -> Result<Self> {
        if chromium.state.borrow().tabs.len() >= MAX_TABS {
            return Err(too_many_tabs());
        }
        let params = json!({"url": "about:blank"});
        let created = chromium.call_browser("Target.createTarget", params).await?;

        let attached = chromium.wait_for(|state| {
            let tab = state
                .tabs
                .iter()
                .find(|tab| created["targetId"] == *tab.target)?;
            Some(Self::new(chromium, tab, timeout))
        });
        // The tab never attaches if a pop-up has taken the last place meanwhile.
        let Ok(attached) = time::timeout(chromium.default_timeout(), attached).await else {
            return Err(too_many_tabs());
        };
        let tab = attached?;
        tab.activate();
        Ok(tab)
    }

    /// Makes this tab the current one.
    pub fn activate(&self) {
        self.chromium
            .update(|state| state.current_tab = self.number);
        self.send("Page.bringToFront", json!({}));
    }

    pub async fn close(&self) -> Result<()> {
        let params = json!({"targetId": self.target});
        self.chromium
            .send(BROWSER_SESSION, "Target.closeTarget", params);

        let closed = self
            .chromium
            .wait_until(|state| state.tab(self.number).is_none());
        match time::timeout(self.chromium.default_timeout(), closed).await {
            Ok(result) => result,
            Err(_) => Err(Error::Page("the tab does not close".into())),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.chromium.state.borrow().tab(self.number).is_none()
    }

    /// A copy of the tab's state, which is blank once the tab has closed.
    pub fn state(&self) -> TabState {
        let state = self.chromium.state.borrow();
        state.tab(self.number).cloned().unwrap_or_default()
    }

    /// Changes the tab's state, unless the tab has closed.
    pub fn update(&self, change: impl FnOnce(&mut TabState)) {
        self.chromium.update(|state| {
            if let Some(tab) = state.tab_mut(self.number) {
                change(tab);
            }
        });
    }

    /// The page's title, or an empty string if the browser does not give it.
    pub async fn title(&self) -> String {
        let params = json!({"targetId": self.target});
        match self
            .chromium
            .call_browser("Target.getTargetInfo", params)
            .await
        {
            Ok(reply) => text(&reply["targetInfo"]["title"]).into(),
            Err(_) => String::new(),
        }
    }

    /// The timeout for something that the step can do without.
    pub fn short_timeout(&self) -> Duration {
        self.timeout.min(SHORT_TIMEOUT * self.chromium.slowdown)
    }

    pub fn with_short_timeout(&self) -> Self {
        Self {
            timeout: self.short_timeout(),
            ..self.clone()
        }
    }

    fn send(&self, method: &str, params: Value) {
        self.chromium.send(&self.session, method, params);
    }

    /// Sends a command to the tab, and waits for its reply.
    pub async fn call(&self, method: &str, params: Value) -> Result<Value> {
        self.call_in(&self.session, method, params).await
    }

    /// Sends a command to the tab, and waits until it has been carried out.
    pub async fn execute(&self, method: &str, params: Value) -> Result<()> {
        self.call(method, params).await?;
        Ok(())
    }

    /// Sends a command to the session of one of the tab's frames, and waits for its reply.
    pub async fn call_in(&self, session: &str, method: &str, params: Value) -> Result<Value> {
        self.while_responsive(self.chromium.call(session, method, params))
            .await
    }

    /// Runs `work`, and gives up if the tab closes, crashes, opens a dialog or hangs.
    async fn while_responsive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // A step's short timeout for something on the page is no reason to call the page hung.
        let limit = self.timeout.max(SHORT_TIMEOUT * self.chromium.slowdown);
        let interrupted = self.chromium.wait_for(|state| self.interruption(state));
        let finished = tokio::select! {
            biased;
            error = interrupted => return Err(error?),
            finished = time::timeout(limit, work) => finished,
        };
        match finished {
            Ok(result) => result,
            Err(_) => {
                self.update(|tab| tab.is_stuck = true);
                Err(self.timeout_error(limit))
            }
        }
    }

    /// Why the tab cannot answer commands, if it cannot.
    fn interruption(&self, state: &State) -> Option<Error> {
        let Some(tab) = state.tab(self.number) else {
            return Some(Error::Page("the tab has closed".into()));
        };
        if tab.has_crashed {
            return Some(Error::Page(
                "the tab has crashed; `cloud_browser reload` or `navigate` replaces it".into(),
            ));
        }
        let dialog = tab.dialog.as_ref()?;
        Some(Error::Dialog(dialog.to_string()))
    }

    fn timeout_error(&self, limit: Duration) -> Error {
        let seconds = limit.as_secs();
        let symptom = if self.state().is_loading {
            "has not loaded in"
        } else {
            "hangs: it has given no answer in"
        };
        Error::Page(format!(
            "the page {symptom} {seconds} s; try again, or `cloud_browser reload` or `navigate`"
        ))
    }

    /// Returns the id of our own JavaScript context in a frame, which the page's scripts can
    /// neither see nor change.
    async fn isolated_world(&self, session: &str, frame_id: &str) -> Result<Value> {
        let params = json!({"frameId": frame_id, "worldName": "dormouse"});
        let reply = self
            .call_in(session, "Page.createIsolatedWorld", params)
            .await?;
        Ok(reply["executionContextId"].clone())
    }

    async fn wait_for_paint(&self, session: &str, frame_id: &str) -> Result<()> {
        let world = self.isolated_world(session, frame_id).await?;
        let params = json!({"expression": AFTER_PAINT, "contextId": world, "awaitPromise": true});
        self.call_in(session, "Runtime.evaluate", params).await?;
        Ok(())
    }

    /// Lets the page paint, and start whatever it is about to.
    pub async fn yield_to_page(&self) {
        let painted = self.wait_for_paint(&self.session, &self.target);
        // Whatever keeps the page from painting will fail the next command.
        let _ = time::timeout(self.short_timeout() / 2, painted).await;
    }

    /// Waits until `condition` holds or the tab has closed, with no timeout.
    async fn wait_until(&self, condition: fn(&TabState) -> bool) -> Result<()> {
        self.chromium
            .wait_until(|state| state.tab(self.number).is_none_or(condition))
            .await
    }

    /// The URL that grants are checked against. A new tab is first given time to report it.
    pub async fn effective_url(&self) -> Result<Option<Url>> {
        if !self.state().is_url_known {
            let known = self.wait_until(|tab| tab.is_url_known);
            match self.while_responsive(known).await {
                // A dialog can still be answered, and nothing else can be done until then.
                Ok(()) | Err(Error::Dialog(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self.state().effective_url)
    }

    /// Waits until the page can be read, and a little longer for the rest of it.
    ///
    /// Returns whether a load was under way and has finished.
    async fn wait_for_load(&self) -> Result<bool> {
        let was_idle = self.state().is_idle();
        let readable =
            self.wait_until(|tab| tab.is_url_known && (tab.is_parsed || !tab.is_loading));
        self.while_responsive(readable).await?;

        let idle = self.while_responsive(self.wait_until(TabState::is_idle));
        let Ok(result) = time::timeout(self.short_timeout() * 3 / 4, idle).await else {
            // The page polls or streams, so it will never be idle.
            self.update(|tab| tab.pending_loads.clear());
            return Ok(false);
        };
        result?;
        Ok(!was_idle)
    }

    /// Waits for the loads that an action has set off, each of which may set off another.
    pub async fn settle(&self) -> Result<()> {
        for _ in 0..MAX_SETTLING_ROUNDS {
            self.yield_to_page().await;
            if !self.wait_for_load().await? {
                break;
            }
        }
        Ok(())
    }

    /// Makes the tab fit to navigate. If it has crashed or hangs, a new tab is opened in its place.
    pub async fn recover(self) -> Result<Self> {
        if self.state().dialog.is_some() {
            self.send("Page.handleJavaScriptDialog", json!({"accept": false}));
            let dismissed = self.wait_until(|tab| tab.dialog.is_none());
            // If the dialog stays open, the next command reports it.
            let _ = time::timeout(self.timeout, dismissed).await;
        }

        let state = self.state();
        if state.is_stuck {
            self.send("Page.stopLoading", json!({}));
        }
        let is_suspect = state.has_crashed || state.is_stuck;
        if is_suspect && !self.answers().await {
            self.close().await?;
            return Self::open(&self.chromium, self.timeout).await;
        }
        self.update(|tab| tab.is_stuck = false);
        Ok(self)
    }

    async fn answers(&self) -> bool {
        let tab = self.with_short_timeout();
        tab.call("Page.getFrameTree", json!({})).await.is_ok()
    }

    pub async fn navigate(&self, url: &Url) -> Result<()> {
        // A new tab's process may crash if it navigates while it is still being set up.
        self.effective_url().await?;

        let reply = self
            .call("Page.navigate", json!({"url": url.as_str()}))
            .await?;
        match text(&reply["errorText"]) {
            // An HTTP error has a page too.
            "" | "net::ERR_HTTP_RESPONSE_CODE_FAILURE" => {
                self.wait_for_load().await?;
                Ok(())
            }
            // This is a download, a reply with no content, or a refusal by the agent's policy,
            // which is reported on its own.
            "net::ERR_ABORTED" => Ok(()),
            error => Err(Error::Page(format!(
                "cannot open {}: {error}",
                site::origin(url)
            ))),
        }
    }

    /// The entry next to the current one in the tab's history.
    pub async fn history_entry(&self, direction: HistoryDirection) -> Result<HistoryEntry> {
        let history = self.call("Page.getNavigationHistory", json!({})).await?;
        let (offset, word) = match direction {
            HistoryDirection::Back => (-1, "back"),
            HistoryDirection::Forward => (1, "forward"),
        };
        let Some(entry) = entry_at_offset(&history, offset) else {
            return Err(Error::Invalid(format!(
                "this tab has no page to go {word} to"
            )));
        };
        Ok(HistoryEntry {
            id: entry["id"].clone(),
            url: text(&entry["url"]).into(),
        })
    }
}

fn entry_at_offset(history: &Value, offset: i64) -> Option<&Value> {
    let index = history["currentIndex"].as_i64()?.checked_add(offset)?;
    history["entries"].get(usize::try_from(index).ok()?)
}

fn too_many_tabs() -> Error {
    Error::TooMany(format!(
        "a lease may have {MAX_TABS} tabs; close one with `cloud_browser tabs --close`"
    ))
}

//! One tab: commands that no page can hold up for long, its frames, going places, and waiting for it to come to rest.
//!
//! Nothing here knows of grants or of the vault.

mod dom;
mod element;
mod keys;
mod outline;
mod pointer;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;
use url::Url;

pub use self::dom::{Document, Node, Survey};
pub use self::element::Element;
pub use self::keys::Key;
pub use self::outline::Outline;
use crate::chromium::{Chromium, MAX_TABS, TabState};
use crate::{Error, Result, items, text};

const MAX_FRAMES: usize = 100;
/// For a frame that is not the main one, and for what a page goes on loading once it can be read.
const SHORT_PATIENCE: Duration = Duration::from_secs(4);
const TWO_FRAMES: &str = "new Promise((done) => { setTimeout(done, 200); requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done, 20))) })";

#[derive(Clone)]
pub struct Tab {
    pub chromium: Arc<Chromium>,
    pub number: u64,
    pub session: String,
    target: String,
    pub patience: Duration,
}

#[derive(Clone)]
pub struct Frame {
    pub id: String,
    pub parent: Option<String>,
    pub session: String,
    /// It stands for one document.
    pub loader: String,
    pub url: String,
}

/// An element or a text, for as long as its document lasts.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Handle {
    pub loader: String,
    pub node: i64,
}

impl Frame {
    pub fn handle(&self, node: i64) -> Handle {
        Handle {
            loader: self.loader.clone(),
            node,
        }
    }
}

impl Tab {
    fn of(chromium: &Arc<Chromium>, state: &TabState, patience: Duration) -> Self {
        let (session, target) = (state.session.clone(), state.target.clone());
        Self {
            chromium: chromium.clone(),
            number: state.number,
            session,
            target,
            patience,
        }
    }

    pub fn numbered(chromium: &Arc<Chromium>, number: u64, patience: Duration) -> Result<Self> {
        let missing = || {
            Error::Missing(format!(
                "there is no tab {number}; `cloud_browser tabs` lists them"
            ))
        };
        chromium
            .state
            .borrow()
            .tab(number)
            .map(|state| Self::of(chromium, state, patience))
            .ok_or_else(missing)
    }

    /// A new one, if none is left.
    pub async fn current(chromium: &Arc<Chromium>, patience: Duration) -> Result<Self> {
        let number = chromium.state.borrow().current;
        match Self::numbered(chromium, number, patience) {
            Ok(tab) => Ok(tab),
            Err(_) => Self::open(chromium, patience).await,
        }
    }

    pub async fn open(chromium: &Arc<Chromium>, patience: Duration) -> Result<Self> {
        let full = || {
            Error::TooMany(format!(
                "a lease may have {MAX_TABS} tabs; close one with `cloud_browser tabs --close`"
            ))
        };
        if chromium.state.borrow().tabs.len() >= MAX_TABS {
            return Err(full());
        }
        let made = chromium
            .ask("Target.createTarget", json!({"url": "about:blank"}))
            .await?;
        let attached = chromium.until(|state| {
            state
                .tabs
                .iter()
                .find(|tab| made["targetId"] == *tab.target)
                .map(|tab| Self::of(chromium, tab, patience))
        });
        timeout(chromium.patience(), attached)
            .await
            .map_err(|_| full())?
            .inspect(Self::choose)
    }

    pub fn choose(&self) {
        self.chromium.change(|state| state.current = self.number);
        self.chromium
            .send(&self.session, "Page.bringToFront", json!({}));
    }

    pub async fn close(&self) -> Result<()> {
        self.chromium
            .send("", "Target.closeTarget", json!({"targetId": self.target}));
        let closed = self
            .chromium
            .until(|state| state.tab(self.number).is_none().then_some(()));
        timeout(self.chromium.patience(), closed)
            .await
            .map_err(|_| Error::Page("the tab does not close".into()))?
    }

    /// Blank once it has closed.
    pub fn state(&self) -> TabState {
        self.chromium
            .state
            .borrow()
            .tab(self.number)
            .cloned()
            .unwrap_or_default()
    }

    pub fn change(&self, change: impl FnOnce(&mut TabState)) {
        self.chromium
            .change(|state| state.tab_mut(self.number).map(change));
    }

    pub async fn title(&self) -> String {
        let about = self
            .chromium
            .ask("Target.getTargetInfo", json!({"targetId": self.target}))
            .await;
        text(&about.unwrap_or_default()["targetInfo"]["title"]).into()
    }

    pub fn briefly(&self) -> Self {
        Self {
            patience: self.patience.min(SHORT_PATIENCE * self.chromium.slowness),
            ..self.clone()
        }
    }

    /// Gives up on `work` once the tab is in no state to finish it.
    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // A short wait for something on the page is no reason to call it hung.
        let patience = self.patience.max(SHORT_PATIENCE * self.chromium.slowness);
        let stopped = self.chromium.until(|state| match state.tab(self.number) {
            None => Some(Error::Page("the tab has closed".into())),
            Some(TabState {
                has_crashed: true, ..
            }) => Some(Error::Page(
                "the tab has crashed; `cloud_browser reload` or `navigate` replaces it".into(),
            )),
            Some(tab) => tab
                .dialog
                .as_ref()
                .map(|(kind, message)| Error::Dialog(format!("{kind} {message:?}"))),
        });
        let done = tokio::select! {
            biased;
            stopped = stopped => return Err(stopped?),
            done = timeout(patience, work) => done,
        };
        done.map_err(|_| {
            self.change(|tab| tab.is_stuck = true);
            let (seconds, is_loading) = (patience.as_secs(), self.state().is_loading);
            let what = if is_loading {
                "has not loaded in"
            } else {
                "hangs: it has given no answer in"
            };
            Error::Page(format!(
                "the page {what} {seconds} s; try again, or `cloud_browser reload` or `navigate`"
            ))
        })?
    }

    pub async fn call_in(&self, session: &str, method: &str, params: Value) -> Result<Value> {
        self.unless_stopped(self.chromium.call(session, method, params))
            .await
    }

    pub async fn call(&self, method: &str, params: Value) -> Result<Value> {
        self.call_in(&self.session, method, params).await
    }

    /// The main one comes first. One in another process that does not answer is left out.
    pub async fn frames(&self) -> Result<Vec<Frame>> {
        let (sessions, brief) = (self.state().sessions, self.briefly());
        let main = self.call("Page.getFrameTree", json!({})).await?;
        let others = sessions
            .iter()
            .map(|session| brief.call_in(session, "Page.getFrameTree", json!({})));
        let others = futures_util::future::join_all(others)
            .await
            .into_iter()
            .map(Result::unwrap_or_default);
        let mut frames = Vec::new();
        for (session, tree) in [&self.session]
            .into_iter()
            .chain(&sessions)
            .zip([main].into_iter().chain(others))
        {
            let mut trees: Vec<_> = tree.get("frameTree").into_iter().collect();
            while let Some(tree) = trees.pop().filter(|_| frames.len() < MAX_FRAMES) {
                let [id, parent, loader, url] = ["id", "parentId", "loaderId", "url"]
                    .map(|key| text(&tree["frame"][key]).to_owned());
                frames.push(Frame {
                    id,
                    parent: Some(parent).filter(|id| !id.is_empty()),
                    session: session.clone(),
                    loader,
                    url,
                });
                trees.extend(items(&tree["childFrames"]).iter().rev());
            }
        }
        frames
            .first()
            .map(drop)
            .ok_or_else(|| Error::Page("the tab has no page".into()))
            .map(|()| frames)
    }

    /// Our own JavaScript world in a frame, which the page's scripts can neither see nor change.
    async fn world(&self, session: &str, frame: &str) -> Result<Value> {
        let made = self.call_in(
            session,
            "Page.createIsolatedWorld",
            json!({"frameId": frame, "worldName": "dormouse"}),
        );
        Ok(made.await?["executionContextId"].clone())
    }

    async fn draw(&self, session: &str, frame: &str) -> Result<()> {
        let params = json!({"expression": TWO_FRAMES, "contextId": self.world(session, frame).await?, "awaitPromise": true});
        self.call_in(session, "Runtime.evaluate", params)
            .await
            .map(drop)
    }

    /// Lets the page draw, and start what it is about to. Whatever keeps it from that shows at the next command.
    pub async fn breathe(&self) {
        let _ = timeout(
            self.briefly().patience / 2,
            self.draw(&self.session, &self.target),
        )
        .await;
    }

    async fn until(&self, is_it: impl Fn(&TabState) -> bool) -> Result<()> {
        self.chromium
            .until(|state| state.tab(self.number).is_none_or(&is_it).then_some(()))
            .await
    }

    /// The address by which grants go.
    pub async fn place(&self) -> Result<Option<Url>> {
        if !self.state().is_known {
            match self.unless_stopped(self.until(|tab| tab.is_known)).await {
                // It can be answered, and nothing else can be done until then.
                Ok(()) | Err(Error::Dialog(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self.state().place)
    }

    /// Waits until the page can be read, and a little for the rest of it. Returns whether there was anything to wait for.
    pub async fn load(&self) -> Result<bool> {
        let is_quiet = |tab: &TabState| !tab.is_loading && tab.busy.is_empty();
        let was_quiet = is_quiet(&self.state());
        self.unless_stopped(self.until(|tab| tab.is_known && (tab.is_parsed || !tab.is_loading)))
            .await?;
        if let Ok(waited) = timeout(
            self.briefly().patience * 3 / 4,
            self.unless_stopped(self.until(is_quiet)),
        )
        .await
        {
            return waited.map(|()| !was_quiet);
        }
        // It polls, or streams.
        self.change(|tab| tab.busy.clear());
        Ok(false)
    }

    /// After an action: one thing that it starts may start another.
    pub async fn settle(&self) -> Result<()> {
        for _ in 0..3 {
            self.breathe().await;
            if !self.load().await? {
                break;
            }
        }
        Ok(())
    }

    /// The same tab, or a new one in its place if it has crashed or hangs.
    pub async fn revived(self) -> Result<Self> {
        if self.state().dialog.is_some() {
            self.chromium.send(
                &self.session,
                "Page.handleJavaScriptDialog",
                json!({"accept": false}),
            );
            let _ = timeout(self.patience, self.until(|tab| tab.dialog.is_none())).await; // The next command tells.
        }
        let state = self.state();
        if state.is_stuck {
            self.chromium
                .send(&self.session, "Page.stopLoading", json!({}));
        }
        if !(state.has_crashed || state.is_stuck)
            || self
                .briefly()
                .call("Page.getFrameTree", json!({}))
                .await
                .is_ok()
        {
            self.change(|tab| tab.is_stuck = false);
            return Ok(self);
        }
        self.close().await?;
        Self::open(&self.chromium, self.patience).await
    }

    pub async fn navigate(&self, url: &Url) -> Result<()> {
        // A new tab's process may crash if it is sent on while it is still being prepared.
        self.place().await?;
        let went = self
            .call("Page.navigate", json!({"url": url.as_str()}))
            .await?;
        match went["errorText"].as_str().filter(|error| !error.is_empty()) {
            // A download, an answer with no content, or the policy, which has left its own word.
            Some("net::ERR_ABORTED") => Ok(()),
            Some(error) if error != "net::ERR_HTTP_RESPONSE_CODE_FAILURE" => Err(Error::Page(
                format!("cannot open {}: {error}", crate::site::origin(url)),
            )),
            _ => self.load().await.map(drop),
        }
    }

    /// The id and the URL of the entry that is `by` steps from the current one.
    pub async fn history(&self, by: i64) -> Result<(Value, String)> {
        let history = self.call("Page.getNavigationHistory", json!({})).await?;
        let at = history["currentIndex"]
            .as_i64()
            .and_then(|at| usize::try_from(at.checked_add(by)?).ok());
        let none = || {
            Error::Invalid(format!(
                "this tab has no page to go {} to",
                if by < 0 { "back" } else { "forward" }
            ))
        };
        let entry = at
            .and_then(|at| history["entries"].get(at))
            .ok_or_else(none)?;
        Ok((entry["id"].clone(), text(&entry["url"]).into()))
    }
}

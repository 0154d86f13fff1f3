//! Follows what Chromium announces, and answers what cannot wait for a command: new tabs, requests, alerts.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use url::Url;

use super::{Chromium, MAX_DOWNLOAD};
use crate::{clip, site, text};

pub const MAX_TABS: usize = 10;
/// After this many pop-ups past that, their opener is closed.
const MAX_BLOCKED: u32 = 20;
/// Of each thing that a page can make more of.
const MAX_KEPT: usize = 200;
const MAX_NEWS: usize = 10;
const MAX_DOWNLOADS: usize = 20;
const MAX_TEXT: usize = 16 * 1024;
const BETWEEN_PICTURES: Duration = Duration::from_millis(80);

#[derive(Default)]
pub struct State {
    pub tabs: Vec<TabState>,
    /// The number of the tab that commands are for.
    pub current: u64,
    /// How many there have been.
    pub opened: u64,
    /// Those that nobody has collected.
    pub downloads: Vec<Download>,
    /// For the agent's next result. `trouble` makes that an error.
    pub news: Vec<String>,
    pub trouble: Option<String>,
    /// The session and the element that have last asked for a file.
    pub chooser: Option<(String, i64)>,
    /// What is being dragged.
    pub dragged: Option<Value>,
    /// While the user has taken over, tabs may go wherever the agent's policy does not deny.
    pub is_users: bool,
    pub ended: Option<String>,
    pub has_exited_well: bool,
}

#[derive(Clone, Default)]
pub struct TabState {
    pub number: u64,
    /// Also the id of its main frame.
    pub target: String,
    pub session: String,
    /// Those of its frames that run in other processes.
    pub sessions: Vec<String>,
    pub url: String,
    /// Its latest http(s) address, or else its opener's: a blank page holds what they have written there.
    pub place: Option<Url>,
    /// Until it is set, `url` and `place` may be out of date.
    pub is_known: bool,
    pub status: Option<u64>,
    pub was_posted: bool,
    pub is_loading: bool,
    pub is_parsed: bool,
    /// Frames that are loading, and requests that scripts wait for.
    pub busy: HashSet<String>,
    /// Its type and its message.
    pub dialog: Option<(String, String)>,
    /// The address of the frame that opened the latest dialog.
    pub dialog_place: Option<Url>,
    pub has_crashed: bool,
    pub is_stuck: bool,
    blocked: u32,
}

pub struct Download {
    pub id: String,
    pub name: String,
    /// Where it comes from, after any redirects.
    pub place: Option<Url>,
    /// Whether all of it has come, once it has ended.
    pub is_whole: Option<bool>,
}

impl State {
    pub fn tab(&self, number: u64) -> Option<&TabState> {
        self.tabs.iter().find(|tab| tab.number == number)
    }

    pub fn tab_mut(&mut self, number: u64) -> Option<&mut TabState> {
        self.tabs.iter_mut().find(|tab| tab.number == number)
    }

    fn tab_of(&mut self, session: &str) -> Option<&mut TabState> {
        self.tabs
            .iter_mut()
            .find(|tab| tab.session == session || tab.sessions.iter().any(|other| other == session))
    }

    fn tell(&mut self, news: String) {
        self.news
            .extend((self.news.len() < MAX_NEWS).then_some(news));
    }

    fn close(&mut self, is_it: impl Fn(&TabState) -> bool) {
        self.tabs.retain(|tab| !is_it(tab));
        if self.tab(self.current).is_none() {
            self.current = self.tabs.last().map_or(0, |tab| tab.number);
        }
    }
}

fn kept(value: &Value) -> String {
    clip(text(value), MAX_TEXT)
}

impl TabState {
    fn went_to(&mut self, url: String) {
        self.place = site::place(&url).or(self.place.take());
        self.url = url;
    }

    fn arrived(&mut self, frame: &Value) {
        self.went_to(
            kept(frame.get("unreachableUrl").unwrap_or(&frame["url"]))
                + &kept(&frame["urlFragment"]),
        );
        self.is_known = true;
    }

    fn hear(&mut self, is_own: bool, method: &str, params: &Value) {
        let (is_main, frame) = (params["frameId"] == *self.target, &params["frame"]);
        let is_page = is_main && params["type"] == "Document";
        let waits = |id: &Value, busy: &mut HashSet<_>| {
            busy.extend((busy.len() < MAX_KEPT).then(|| kept(id)))
        };
        match method {
            "Page.frameStartedLoading" if is_main => {
                (self.is_loading, self.is_parsed) = (true, false)
            }
            "Page.frameStoppedLoading" if is_main => self.is_loading = false,
            "Page.frameStartedLoading" => waits(&params["frameId"], &mut self.busy),
            "Page.frameDetached" if params["reason"] == "swap" => {}
            "Page.frameStoppedLoading" | "Page.frameDetached" => {
                drop(self.busy.remove(text(&params["frameId"])))
            }
            "Page.domContentEventFired" if is_own => self.is_parsed = true,
            "Page.frameNavigated" if is_own && frame["id"] == *self.target => {
                self.arrived(frame);
                (self.has_crashed, self.is_stuck) = (false, false);
                self.busy.clear();
            }
            "Page.navigatedWithinDocument" if is_own && is_main => {
                self.went_to(kept(&params["url"]))
            }
            "Page.javascriptDialogClosed" => self.dialog = None,
            "Inspector.targetCrashed" if is_own => self.has_crashed = true,
            "Network.requestWillBeSent" if is_page => {
                (self.was_posted, self.status) = (params["request"]["method"] != "GET", None);
            }
            "Network.requestWillBeSent" if ["XHR", "Fetch"].contains(&text(&params["type"])) => {
                waits(&params["requestId"], &mut self.busy);
            }
            "Network.responseReceived" if is_page => {
                self.status = params["response"]["status"].as_u64()
            }
            "Network.loadingFinished" | "Network.loadingFailed" => {
                drop(self.busy.remove(text(&params["requestId"])))
            }
            _ => {}
        }
    }
}

/// Each new target of this kind waits until it has been prepared.
pub fn attaching(kind: &str) -> Value {
    json!({"autoAttach": true, "waitForDebuggerOnStart": true, "flatten": true, "filter": [{"type": kind}]})
}

impl Chromium {
    pub(super) fn hear(
        self: &Arc<Self>,
        session: &str,
        method: &str,
        params: &Value,
        tasks: &mut JoinSet<()>,
    ) {
        match method {
            "Fetch.requestPaused" if tasks.len() < MAX_KEPT => {
                drop(tasks.spawn(self.clone().judge(params.clone())))
            }
            "Fetch.requestPaused" => self.cancel(params),
            "Page.screencastFrame" => {
                let size = ["deviceWidth", "deviceHeight"]
                    .map(|side| params["metadata"][side].as_f64().unwrap_or_default());
                self.picture.send_replace((
                    BASE64_STANDARD
                        .decode(text(&params["data"]))
                        .unwrap_or_default(),
                    size,
                ));
                let (chromium, session, seen) = (
                    self.clone(),
                    session.to_owned(),
                    json!({"sessionId": params["sessionId"]}),
                );
                if tasks.len() < MAX_KEPT {
                    tasks.spawn(async move {
                        tokio::time::sleep(BETWEEN_PICTURES).await;
                        chromium.send(&session, "Page.screencastFrameAck", seen);
                    });
                }
            }
            "Target.attachedToTarget" => {
                let new = text(&params["sessionId"]);
                if self.change(|state| self.attach(state, session, new, &params["targetInfo"]))
                    && session.is_empty()
                {
                    tasks.spawn(self.clone().get_to_know(new.into()));
                }
            }
            _ => self.change(|state| self.note(state, session, method, params)),
        }
    }

    /// A new tab may reach its first page before it has begun to announce such things.
    async fn get_to_know(self: Arc<Self>, session: String) {
        let tree = tokio::select! {
            Ok(tree) = self.call(&session, "Page.getFrameTree", json!({})) => tree,
            _ = self.until(|state| state.tabs.iter().all(|tab| tab.session != session).then_some(())) => return,
        };
        self.change(|state| {
            let tab = state.tab_of(&session).filter(|tab| !tab.is_known);
            tab.into_iter()
                .for_each(|tab| tab.arrived(&tree["frameTree"]["frame"]));
        });
    }

    fn note(&self, state: &mut State, session: &str, method: &str, params: &Value) {
        match method {
            "Target.detachedFromTarget" => {
                let gone = text(&params["sessionId"]);
                state
                    .tabs
                    .iter_mut()
                    .for_each(|tab| tab.sessions.retain(|session| session != gone));
                state.close(|tab| tab.session == gone);
            }
            "Page.javascriptDialogOpening" => {
                let (kind, message) = (kept(&params["type"]), kept(&params["message"]));
                let is_question =
                    kind == "confirm" || kind == "prompt" || (kind == "alert" && state.is_users);
                if let Some(tab) = state.tab_of(session).filter(|_| is_question) {
                    tab.dialog_place = site::place(&kept(&params["url"]));
                    return tab.dialog = Some((kind, message));
                }
                self.send(
                    session,
                    "Page.handleJavaScriptDialog",
                    json!({"accept": true}),
                );
                if kind == "alert" {
                    state.tell(format!("The page has shown an alert: {message:?}"));
                }
            }
            "Page.fileChooserOpened" => {
                state.chooser = params["backendNodeId"]
                    .as_i64()
                    .map(|node| (session.into(), node));
            }
            "Input.dragIntercepted" => state.dragged = Some(params["data"].clone()),
            "Browser.downloadWillBegin"
                if state.downloads.len() < MAX_DOWNLOADS && !state.is_users =>
            {
                let (id, name) = (kept(&params["guid"]), kept(&params["suggestedFilename"]));
                state.downloads.push(Download {
                    id,
                    name,
                    place: site::place(&kept(&params["url"])),
                    is_whole: None,
                });
            }
            "Browser.downloadWillBegin" | "Browser.downloadProgress" => {
                let download = state
                    .downloads
                    .iter_mut()
                    .find(|download| params["guid"] == *download.id);
                let fits = ["receivedBytes", "totalBytes"]
                    .iter()
                    .all(|size| params[size].as_f64() <= Some(MAX_DOWNLOAD as f64));
                match (download, text(&params["state"])) {
                    (Some(download), how @ ("completed" | "canceled")) => {
                        download.is_whole = Some(how == "completed")
                    }
                    (Some(_), _) if fits => {}
                    _ => self.send(
                        "",
                        "Browser.cancelDownload",
                        json!({"guid": params["guid"]}),
                    ),
                }
            }
            _ => state
                .tab_of(session)
                .into_iter()
                .for_each(|tab| tab.hear(tab.session == session, method, params)),
        }
    }

    /// Whether it is kept.
    fn attach(&self, state: &mut State, parent: &str, session: &str, about: &Value) -> bool {
        let (target, close) = (kept(&about["targetId"]), |id: &str| {
            self.send("", "Target.closeTarget", json!({"targetId": id}))
        });
        let (is_full, opener) = (
            state.tabs.len() >= MAX_TABS,
            state
                .tabs
                .iter_mut()
                .find(|tab| about["openerId"] == *tab.target),
        );
        if !parent.is_empty() {
            let tab = state
                .tab_of(parent)
                .filter(|tab| tab.sessions.len() < MAX_KEPT);
            tab.into_iter()
                .for_each(|tab| tab.sessions.push(session.into()));
        } else if is_full {
            self.send(session, "Runtime.runIfWaitingForDebugger", json!({}));
            close(&target);
            let full = format!(
                "the page opens pop-ups past the limit of {MAX_TABS} tabs; close some with `cloud_browser tabs --close`"
            );
            let endless = opener.and_then(|opener| {
                opener.blocked += 1;
                (opener.blocked == MAX_BLOCKED)
                    .then(|| close(&opener.target))
                    .map(|()| opener.number)
            });
            let endless = endless.map(|tab| {
                format!("the page in tab {tab} opens pop-ups without end, so it has been closed")
            });
            state.trouble = endless.or(state.trouble.take()).or(Some(full));
            return false;
        } else {
            let (place, url) = (
                opener.and_then(|opener| opener.place.clone()),
                "about:blank".into(),
            );
            state.opened += 1;
            state.tabs.push(TabState {
                number: state.opened,
                target,
                session: session.into(),
                url,
                place,
                ..TabState::default()
            });
            if state.is_users || state.tabs.len() == 1 {
                state.current = state.opened;
            }
        }
        for (method, params) in [
            ("Page.enable", json!({})),
            (
                "Network.enable",
                json!({"maxTotalBufferSize": 0, "maxResourceBufferSize": 0, "maxPostDataSize": 1}),
            ),
            (
                "Page.setInterceptFileChooserDialog",
                json!({"enabled": true}),
            ),
            (
                "Emulation.setFocusEmulationEnabled",
                json!({"enabled": true}),
            ),
            ("Target.setAutoAttach", attaching("iframe")),
            ("Runtime.runIfWaitingForDebugger", json!({})),
        ] {
            self.send(session, method, params);
        }
        true
    }

    /// The tab stays on the page that it shows.
    fn cancel(&self, paused: &Value) {
        self.send(
            "",
            "Fetch.failRequest",
            json!({"requestId": paused["requestId"], "errorReason": "Aborted"}),
        );
    }

    /// Wherever a tab goes, by a link or a redirect too, the agent's policy must allow. Frames are their page's business.
    async fn judge(self: Arc<Self>, paused: Value) {
        let is_users = self.state.borrow().is_users;
        let refusal = async {
            let outlet = self.outlet.as_ref().filter(|_| !is_users)?;
            let about = self
                .call(
                    "",
                    "Target.getTargetInfo",
                    json!({"targetId": paused["frameId"]}),
                )
                .await
                .ok()?;
            let url = Url::parse(text(&paused["request"]["url"]))
                .ok()
                .filter(site::is_web);
            let url = url.filter(|_| about["targetInfo"]["type"] != "iframe")?;
            let method = Some(text(&paused["request"]["method"]));
            outlet
                .admits(
                    site::host(&url),
                    url.port_or_known_default()?,
                    method,
                    url.path(),
                )
                .await
                .err()
        };
        match refusal.await {
            Some(why) => {
                self.change(|state| state.trouble = Some(why));
                self.cancel(&paused);
            }
            None => self.send(
                "",
                "Fetch.continueRequest",
                json!({"requestId": paused["requestId"]}),
            ),
        }
    }
}

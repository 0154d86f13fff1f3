//! What is known of a running Chromium: its tabs, its downloads and its exit. No I/O.

use std::collections::HashSet;
use std::fmt;

use dormouse_base::clip;
use dormouse_link::message::Status;
use serde_json::Value;
use url::Url;

use crate::{site, text};

pub const MAX_TABS: usize = 10;
/// The limit on each thing that a page can make more of, such as frames and requests.
pub const MAX_TRACKED: usize = 200;
const MAX_NOTICES: usize = 10;
const MAX_TEXT_BYTES: usize = 16 * 1024;

/// A DevTools event.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub session: &'a str,
    pub method: &'a str,
    pub params: &'a Value,
}

#[derive(Default)]
pub struct State {
    pub tabs: Vec<TabState>,
    /// The number of the tab that commands go to.
    pub current_tab: u64,
    /// The number of the tab that was opened last. Numbers are never used again.
    pub newest_tab: u64,
    /// The downloads that nobody has collected, oldest first.
    pub downloads: Vec<Download>,
    /// What has happened by itself, to be told with the agent's next result.
    pub notices: Vec<String>,
    /// What has gone wrong by itself. It turns the agent's next result into an error.
    pub problem: Option<String>,
    /// The input that has last asked for a file.
    pub file_chooser: Option<FileInput>,
    /// The data of the HTML drag that is under way.
    pub drag_data: Option<Value>,
    /// Whether the user has taken over. Tabs may then go anywhere that the agent's policy does
    /// not deny.
    pub is_taken_over: bool,
    pub exit: Option<Exit>,
}

#[derive(Clone, Default)]
pub struct TabState {
    pub number: u64,
    /// The tab's DevTools target, which is also the id of its main frame.
    pub target: String,
    pub session: String,
    /// The sessions of the tab's frames that run in other processes.
    pub frame_sessions: Vec<String>,
    pub url: String,
    /// The URL that grants are checked against: the tab's latest http(s) URL, or else its
    /// opener's, since a blank page holds whatever those pages have written into it.
    pub effective_url: Option<Url>,
    /// Until this is set, `url` and `effective_url` may be out of date.
    pub is_url_known: bool,
    pub http_status: Option<u64>,
    /// Whether the page was requested with another method than GET.
    pub was_posted: bool,
    pub is_loading: bool,
    pub is_parsed: bool,
    /// The ids of the frames that are loading, and of the requests that scripts wait for.
    pub pending_loads: HashSet<String>,
    pub dialog: Option<Dialog>,
    pub has_crashed: bool,
    /// Whether a command has timed out since the page was loaded.
    pub is_stuck: bool,
    /// How many of the tab's pop-ups were closed because there were too many tabs.
    pub blocked_popups: u32,
}

/// An open JavaScript dialog.
#[derive(Clone)]
pub struct Dialog {
    /// `alert`, `confirm` or `prompt`.
    pub kind: String,
    pub message: String,
    /// The URL of the frame that has opened the dialog.
    pub url: Option<Url>,
}

/// An `<input type="file">`, as DevTools names it.
#[derive(Clone)]
pub struct FileInput {
    pub session: String,
    pub node: i64,
}

pub struct Download {
    pub id: String,
    pub name: String,
    /// Where the file comes from, after any redirects.
    pub url: Option<Url>,
    pub status: DownloadStatus,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DownloadStatus {
    InProgress,
    Completed,
    Canceled,
}

/// How Chromium has ended.
#[derive(Debug, thiserror::Error)]
pub enum Exit {
    #[error("the browser has closed")]
    Clean,
    #[error("the browser has ended with {0}")]
    Failed(Status),
    #[error("the browser's sandbox is gone: {0}")]
    SandboxGone(dormouse_sandbox::Error),
    #[error("some of what the browser said is lost")]
    OutputLost,
}

/// Copies a string out of an event, cut to a length that is safe to keep.
pub fn bounded_text(value: &Value) -> String {
    clip(text(value), MAX_TEXT_BYTES)
}

impl fmt::Display for Dialog {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {:?}", self.kind, self.message)
    }
}

impl State {
    pub fn tab(&self, number: u64) -> Option<&TabState> {
        self.tabs.iter().find(|tab| tab.number == number)
    }

    pub fn tab_mut(&mut self, number: u64) -> Option<&mut TabState> {
        self.tabs.iter_mut().find(|tab| tab.number == number)
    }

    /// The tab that has this session, or has a frame with it.
    pub(super) fn tab_of_session(&mut self, session: &str) -> Option<&mut TabState> {
        self.tabs.iter_mut().find(|tab| {
            tab.session == session || tab.frame_sessions.iter().any(|other| other == session)
        })
    }

    /// The tab that has opened the target which `info` describes.
    pub(super) fn opener_of(&mut self, info: &Value) -> Option<&mut TabState> {
        self.tabs
            .iter_mut()
            .find(|tab| info["openerId"] == *tab.target)
    }

    pub(super) fn add_tab(&mut self, session: &str, info: &Value) {
        let opener = self.opener_of(info);
        let effective_url = opener.and_then(|opener| opener.effective_url.clone());

        self.newest_tab += 1;
        self.tabs.push(TabState {
            number: self.newest_tab,
            target: bounded_text(&info["targetId"]),
            session: session.into(),
            url: "about:blank".into(),
            effective_url,
            ..TabState::default()
        });
        if self.is_taken_over || self.tabs.len() == 1 {
            self.current_tab = self.newest_tab;
        }
    }

    pub(super) fn add_frame_session(&mut self, parent_session: &str, session: &str) {
        if let Some(tab) = self.tab_of_session(parent_session)
            && tab.frame_sessions.len() < MAX_TRACKED
        {
            tab.frame_sessions.push(session.into());
        }
    }

    /// Forgets the tab or the frame that had this session.
    pub(super) fn remove_session(&mut self, session: &str) {
        for tab in &mut self.tabs {
            tab.frame_sessions.retain(|other| other != session);
        }
        self.tabs.retain(|tab| tab.session != session);
        if self.tab(self.current_tab).is_none() {
            self.current_tab = self.tabs.last().map_or(0, |tab| tab.number);
        }
    }

    pub(super) fn add_notice(&mut self, notice: String) {
        if self.notices.len() < MAX_NOTICES {
            self.notices.push(notice);
        }
    }
}

impl TabState {
    /// Whether the page has loaded, and nothing in it is still loading.
    pub fn is_idle(&self) -> bool {
        !self.is_loading && self.pending_loads.is_empty()
    }

    /// Records the document that the main frame shows, given DevTools' description of the frame.
    pub(super) fn set_main_frame(&mut self, frame: &Value) {
        let url = bounded_text(frame.get("unreachableUrl").unwrap_or(&frame["url"]));
        let fragment = bounded_text(&frame["urlFragment"]);
        self.set_url(url + &fragment);
        self.is_url_known = true;
    }

    fn set_url(&mut self, url: String) {
        if let Some(web_url) = site::document_url(&url) {
            self.effective_url = Some(web_url);
        }
        self.url = url;
    }

    fn start_load(&mut self, id: &Value) {
        if self.pending_loads.len() < MAX_TRACKED {
            self.pending_loads.insert(bounded_text(id));
        }
    }

    fn finish_load(&mut self, id: &Value) {
        self.pending_loads.remove(text(id));
    }

    /// Applies an event from the tab's own session, or from that of one of its frames.
    pub(super) fn apply(&mut self, event: Event<'_>) {
        let params = event.params;
        let is_own_session = self.session == event.session;
        let is_main_frame = params["frameId"] == *self.target;
        let is_main_document = is_main_frame && params["type"] == "Document";

        match event.method {
            "Page.frameStartedLoading" if is_main_frame => {
                self.is_loading = true;
                self.is_parsed = false;
            }
            "Page.frameStartedLoading" => self.start_load(&params["frameId"]),
            "Page.frameStoppedLoading" if is_main_frame => self.is_loading = false,
            // The frame goes on loading in another process.
            "Page.frameDetached" if params["reason"] == "swap" => {}
            "Page.frameStoppedLoading" | "Page.frameDetached" => {
                self.finish_load(&params["frameId"]);
            }
            "Page.domContentEventFired" if is_own_session => self.is_parsed = true,
            "Page.frameNavigated" if is_own_session && params["frame"]["id"] == *self.target => {
                self.set_main_frame(&params["frame"]);
                self.has_crashed = false;
                self.is_stuck = false;
                self.pending_loads.clear();
            }
            "Page.navigatedWithinDocument" if is_own_session && is_main_frame => {
                self.set_url(bounded_text(&params["url"]));
            }
            "Page.javascriptDialogClosed" => self.dialog = None,
            "Inspector.targetCrashed" if is_own_session => self.has_crashed = true,
            "Network.requestWillBeSent" if is_main_document => {
                self.was_posted = params["request"]["method"] != "GET";
                self.http_status = None;
            }
            "Network.requestWillBeSent" if matches!(text(&params["type"]), "XHR" | "Fetch") => {
                self.start_load(&params["requestId"]);
            }
            "Network.responseReceived" if is_main_document => {
                self.http_status = params["response"]["status"].as_u64();
            }
            "Network.loadingFinished" | "Network.loadingFailed" => {
                self.finish_load(&params["requestId"]);
            }
            _ => {}
        }
    }
}

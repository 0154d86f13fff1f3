//! Handles Chromium's events: keeps the state up to date, and answers what cannot wait for the
//! next step, such as new tabs, requests for pages, and alerts.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tracing::Instrument;
use url::Url;

use super::pipe::BROWSER_SESSION;
use super::state::{
    Dialog, Download, DownloadStatus, Event, FileInput, MAX_TABS, MAX_TRACKED, State, bounded_text,
};
use super::{Chromium, MAX_DOWNLOAD_BYTES, Picture};
use crate::{site, text};

/// A tab is closed once this many of its pop-ups have been blocked.
const MAX_BLOCKED_POPUPS: u32 = 20;
const MAX_DOWNLOADS: usize = 20;
const PICTURE_INTERVAL: Duration = Duration::from_millis(80);

/// The parameters that attach to each new target of a kind, and pause it until it is set up.
pub fn auto_attach(kind: &str) -> Value {
    json!({
        "autoAttach": true,
        "waitForDebuggerOnStart": true,
        "flatten": true,
        "filter": [{"type": kind}],
    })
}

/// Handles one event. Whatever has to wait is spawned into `tasks`, so that reading goes on.
pub fn handle(chromium: &Arc<Chromium>, event: Event<'_>, tasks: &mut JoinSet<()>) {
    match event.method {
        "Fetch.requestPaused" if tasks.len() < MAX_TRACKED => {
            let judging = judge_request(chromium.clone(), event.params.clone());
            tasks.spawn(judging.in_current_span());
        }
        "Fetch.requestPaused" => abort_request(chromium, event.params),
        "Page.screencastFrame" => on_picture(chromium, event, tasks),
        "Target.attachedToTarget" => on_new_target(chromium, event, tasks),
        _ => chromium.update(|state| record(chromium, state, event)),
    }
}

fn record(chromium: &Chromium, state: &mut State, event: Event<'_>) {
    let params = event.params;
    match event.method {
        "Target.detachedFromTarget" => state.remove_session(text(&params["sessionId"])),
        "Page.javascriptDialogOpening" => on_dialog(chromium, state, event),
        "Page.fileChooserOpened" => {
            state.file_chooser = params["backendNodeId"].as_i64().map(|node| FileInput {
                session: event.session.into(),
                node,
            });
        }
        "Input.dragIntercepted" => state.drag_data = Some(params["data"].clone()),
        "Browser.downloadWillBegin"
            if state.downloads.len() < MAX_DOWNLOADS && !state.is_taken_over =>
        {
            state.downloads.push(Download {
                id: bounded_text(&params["guid"]),
                name: bounded_text(&params["suggestedFilename"]),
                url: site::document_url(&bounded_text(&params["url"])),
                status: DownloadStatus::InProgress,
            });
        }
        "Browser.downloadWillBegin" | "Browser.downloadProgress" => {
            on_download_progress(chromium, state, params);
        }
        _ => {
            if let Some(tab) = state.tab_of_session(event.session) {
                tab.apply(event);
            }
        }
    }
}

fn on_picture(chromium: &Arc<Chromium>, event: Event<'_>, tasks: &mut JoinSet<()>) {
    let params = event.params;
    let metadata = &params["metadata"];
    chromium.screencast.send_replace(Picture {
        jpeg: BASE64_STANDARD
            .decode(text(&params["data"]))
            .unwrap_or_default(),
        width: metadata["deviceWidth"].as_f64().unwrap_or_default(),
        height: metadata["deviceHeight"].as_f64().unwrap_or_default(),
    });
    if tasks.len() >= MAX_TRACKED {
        return;
    }

    // Delaying the acknowledgement limits the rate of pictures.
    let chromium = chromium.clone();
    let session = event.session.to_owned();
    let acknowledgement = json!({"sessionId": params["sessionId"]});
    tasks.spawn(async move {
        tokio::time::sleep(PICTURE_INTERVAL).await;
        chromium.send(&session, "Page.screencastFrameAck", acknowledgement);
    });
}

/// Keeps a dialog open if somebody has to answer it, and accepts any other.
fn on_dialog(chromium: &Chromium, state: &mut State, event: Event<'_>) {
    let kind = bounded_text(&event.params["type"]);
    let message = bounded_text(&event.params["message"]);
    let needs_answer = match kind.as_str() {
        "confirm" | "prompt" => true,
        "alert" => state.is_taken_over,
        _ => false,
    };
    if needs_answer && let Some(tab) = state.tab_of_session(event.session) {
        let url = site::document_url(&bounded_text(&event.params["url"]));
        tab.dialog = Some(Dialog { kind, message, url });
        return;
    }

    chromium.send(
        event.session,
        "Page.handleJavaScriptDialog",
        json!({"accept": true}),
    );
    if kind == "alert" {
        state.add_notice(format!("The page has shown an alert: {message:?}"));
    }
}

/// Records the end of a download, and cancels one that is not tracked or is too large.
fn on_download_progress(chromium: &Chromium, state: &mut State, params: &Value) {
    let guid = &params["guid"];
    let download = state
        .downloads
        .iter_mut()
        .find(|download| *guid == *download.id);
    let limit = Some(MAX_DOWNLOAD_BYTES as f64);
    let fits = params["receivedBytes"].as_f64() <= limit && params["totalBytes"].as_f64() <= limit;

    match (download, text(&params["state"])) {
        (Some(download), "completed") => download.status = DownloadStatus::Completed,
        (Some(download), "canceled") => download.status = DownloadStatus::Canceled,
        (Some(_), _) if fits => {}
        _ => chromium.send(
            BROWSER_SESSION,
            "Browser.cancelDownload",
            json!({"guid": guid}),
        ),
    }
}

/// Sets up a new tab, or a new frame that runs in a process of its own.
fn on_new_target(chromium: &Arc<Chromium>, event: Event<'_>, tasks: &mut JoinSet<()>) {
    let session = text(&event.params["sessionId"]);
    let info = &event.params["targetInfo"];

    // Each target is set up inside the update, so those commands precede any from a step.
    if event.session != BROWSER_SESSION {
        chromium.update(|state| {
            state.add_frame_session(event.session, session);
            set_up_target(chromium, session);
        });
        return;
    }
    let is_kept = chromium.update(|state| {
        if state.tabs.len() >= MAX_TABS {
            block_popup(chromium, state, session, info);
            return false;
        }
        state.add_tab(session, info);
        set_up_target(chromium, session);
        true
    });
    if is_kept {
        tasks.spawn(fetch_first_url(chromium.clone(), session.into()));
    }
}

/// Subscribes to a paused target's events, and lets it run.
fn set_up_target(chromium: &Chromium, session: &str) {
    let send = |method: &str, params: Value| chromium.send(session, method, params);
    let no_buffers = json!({
        "maxTotalBufferSize": 0,
        "maxResourceBufferSize": 0,
        "maxPostDataSize": 1,
    });
    send("Page.enable", json!({}));
    send("Network.enable", no_buffers);
    send(
        "Page.setInterceptFileChooserDialog",
        json!({"enabled": true}),
    );
    send(
        "Emulation.setFocusEmulationEnabled",
        json!({"enabled": true}),
    );
    send("Target.setAutoAttach", auto_attach("iframe"));
    send("Runtime.runIfWaitingForDebugger", json!({}));
}

/// Closes a tab that is one too many, and its opener too if that keeps opening more.
fn block_popup(chromium: &Chromium, state: &mut State, session: &str, info: &Value) {
    chromium.send(session, "Runtime.runIfWaitingForDebugger", json!({}));
    close_target(chromium, &bounded_text(&info["targetId"]));

    if let Some(opener) = state.opener_of(info) {
        opener.blocked_popups += 1;
        if opener.blocked_popups == MAX_BLOCKED_POPUPS {
            close_target(chromium, &opener.target);
            let tab = opener.number;
            tracing::info!(tab, "tab closed for opening pop-ups without end");
            state.problem = Some(format!(
                "the page in tab {tab} opens pop-ups without end, so it has been closed"
            ));
        }
    }
    if state.problem.is_none() {
        state.problem = Some(format!(
            "the page opens pop-ups past the limit of {MAX_TABS} tabs; close some with \
             `cloud_browser tabs --close`"
        ));
    }
}

fn close_target(chromium: &Chromium, target: &str) {
    chromium.send(
        BROWSER_SESSION,
        "Target.closeTarget",
        json!({"targetId": target}),
    );
}

/// Asks a new tab for its URL, since it may reach its first page before it sends any events.
async fn fetch_first_url(chromium: Arc<Chromium>, session: String) {
    let closed = chromium.wait_until(|state| state.tabs.iter().all(|tab| tab.session != session));
    let reply = tokio::select! {
        Ok(reply) = chromium.call(&session, "Page.getFrameTree", json!({})) => reply,
        _ = closed => return,
    };
    chromium.update(|state| {
        if let Some(tab) = state.tab_of_session(&session)
            && !tab.is_url_known
        {
            tab.set_main_frame(&reply["frameTree"]["frame"]);
        }
    });
}

/// Lets a paused request for a document go on, unless the agent's policy refuses it.
async fn judge_request(chromium: Arc<Chromium>, paused: Value) {
    match policy_refusal(&chromium, &paused).await {
        Some(refusal) => {
            chromium.update(|state| state.problem = Some(refusal));
            abort_request(&chromium, &paused);
        }
        None => {
            let params = json!({"requestId": paused["requestId"]});
            chromium.send(BROWSER_SESSION, "Fetch.continueRequest", params);
        }
    }
}

/// Why the agent's policy refuses a paused request, if it does.
///
/// The policy must allow every page that a tab goes to, by a link or a redirect too. It is not
/// asked about frames, which the page chooses.
async fn policy_refusal(chromium: &Chromium, paused: &Value) -> Option<String> {
    if chromium.state.borrow().is_taken_over {
        return None;
    }
    let egress = chromium.egress.as_ref()?;

    let params = json!({"targetId": paused["frameId"]});
    let target = chromium
        .call(BROWSER_SESSION, "Target.getTargetInfo", params)
        .await
        .ok()?;
    let url = Url::parse(text(&paused["request"]["url"])).ok()?;
    if !site::is_web(&url) || target["targetInfo"]["type"] == "iframe" {
        return None;
    }

    let host = site::host(&url);
    let port = url.port_or_known_default()?;
    let method = text(&paused["request"]["method"]);
    let refusal = egress
        .admits(host, port, Some(method), url.path())
        .await
        .err()?;
    tracing::info!(host, port, "navigation refused by the agent's policy");
    Some(refusal.to_string())
}

/// Aborts a paused request in such a way that the tab stays on the page that it shows.
fn abort_request(chromium: &Chromium, paused: &Value) {
    let params = json!({"requestId": paused["requestId"], "errorReason": "Aborted"});
    chromium.send(BROWSER_SESSION, "Fetch.failRequest", params);
}

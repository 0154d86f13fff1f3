//! The frames of a tab, and handles for the nodes in them.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::Tab;
use crate::{Error, Result, items, text};

const MAX_FRAMES: usize = 100;

#[derive(Clone, Default)]
pub struct Frame {
    pub id: String,
    /// The id of the frame around this one. The main frame has none.
    pub parent: Option<String>,
    pub session: String,
    /// Identifies the document that the frame shows now.
    pub loader: String,
    pub url: String,
}

/// Identifies an element or a text for as long as its document lasts.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct NodeHandle {
    pub loader: String,
    pub node: i64,
}

/// The error for something that has left the page.
pub fn stale(name: &str) -> Error {
    Error::Missing(format!(
        "{name} is no longer on the page; take a new snapshot"
    ))
}

impl Frame {
    fn parse(frame: &Value, session: &str) -> Self {
        let parent = match text(&frame["parentId"]) {
            "" => None,
            id => Some(id.to_owned()),
        };
        Self {
            id: text(&frame["id"]).into(),
            parent,
            session: session.into(),
            loader: text(&frame["loaderId"]).into(),
            url: text(&frame["url"]).into(),
        }
    }

    pub fn is_main(&self) -> bool {
        self.parent.is_none()
    }

    pub fn find_parent<'a>(&self, frames: &'a [Frame]) -> Option<&'a Frame> {
        let parent = self.parent.as_ref()?;
        frames.iter().find(|frame| frame.id == *parent)
    }

    pub fn handle(&self, node: i64) -> NodeHandle {
        NodeHandle {
            loader: self.loader.clone(),
            node,
        }
    }
}

impl Tab {
    /// Lists the tab's frames, the main one first.
    ///
    /// A frame in another process is left out if it does not answer.
    pub async fn frames(&self) -> Result<Vec<Frame>> {
        let sessions = self.state().frame_sessions;
        let main_tree = self.call("Page.getFrameTree", json!({})).await?;

        let impatient = self.with_short_timeout();
        let mut calls = Vec::new();
        for session in &sessions {
            calls.push(impatient.call_in(session, "Page.getFrameTree", json!({})));
        }
        let other_trees = join_all(calls).await;

        let mut frames = Vec::new();
        add_frames(&mut frames, &main_tree, &self.session);
        for (session, tree) in sessions.iter().zip(&other_trees) {
            if let Ok(tree) = tree {
                add_frames(&mut frames, tree, session);
            }
        }
        if frames.is_empty() {
            return Err(Error::Page("the tab has no page".into()));
        }
        Ok(frames)
    }

    /// The element that shows `frame` in its parent, such as an `<iframe>`.
    pub async fn frame_owner(&self, frames: &[Frame], frame: &Frame) -> Result<Option<NodeHandle>> {
        if frame.is_main() {
            return Ok(None);
        }
        let parent = frame
            .find_parent(frames)
            .ok_or_else(|| stale("its frame"))?;
        let params = json!({"frameId": frame.id});
        let owner = self
            .call_in(&parent.session, "DOM.getFrameOwner", params)
            .await?;
        let node = owner["backendNodeId"].as_i64().unwrap_or_default();
        Ok(Some(parent.handle(node)))
    }
}

/// Adds the frames in a reply to `Page.getFrameTree`, each before its children.
fn add_frames(frames: &mut Vec<Frame>, reply: &Value, session: &str) {
    let mut stack = Vec::from_iter(reply.get("frameTree"));
    while frames.len() < MAX_FRAMES
        && let Some(tree) = stack.pop()
    {
        frames.push(Frame::parse(&tree["frame"], session));
        stack.extend(items(&tree["childFrames"]).iter().rev());
    }
}

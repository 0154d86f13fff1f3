//! An element of a page, and what can be done to it from within. `element.js` is the other half.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Frame, Handle, Tab};
use crate::{Error, Result, text};

const SCRIPT: &str = include_str!("element.js");

pub struct Element {
    pub(super) tab: Tab,
    pub frame: Frame,
    pub handle: Handle,
    /// What messages call it.
    pub name: String,
    object: Value,
}

pub fn stale(name: &str) -> Error {
    Error::Missing(format!(
        "{name} is no longer on the page; take a new snapshot"
    ))
}

impl Tab {
    pub async fn element(&self, frames: &[Frame], handle: &Handle, name: &str) -> Result<Element> {
        let frame = frames
            .iter()
            .find(|frame| frame.loader == handle.loader)
            .ok_or_else(|| stale(name))?;
        let resolve = async {
            let world = self.world(&frame.session, &frame.id).await?;
            let params = json!({"backendNodeId": handle.node, "executionContextId": world});
            self.call_in(&frame.session, "DOM.resolveNode", params)
                .await
        };
        let found = resolve.await.map_err(|error| {
            if matches!(error, Error::Refused(_)) {
                stale(name)
            } else {
                error
            }
        })?;
        let object = found["object"]["objectId"].clone();
        Ok(Element {
            tab: self.clone(),
            frame: frame.clone(),
            handle: handle.clone(),
            name: name.into(),
            object,
        })
    }

    /// Runs one of the script's questions on a node. One that has left the page answers no.
    pub async fn ask_node(
        &self,
        frames: &[Frame],
        handle: &Handle,
        question: &str,
        values: &[Value],
    ) -> Result<bool> {
        let answer = match self.element(frames, handle, "an element").await {
            Ok(element) => element.run(question, values).await,
            Err(error) => Err(error),
        };
        match answer {
            Ok(answer) => Ok(answer["is"] == true),
            Err(Error::Missing(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The element that shows `frame` in its parent.
    pub async fn owner(&self, frames: &[Frame], frame: &Frame) -> Result<Option<Handle>> {
        let Some(parent) = &frame.parent else {
            return Ok(None);
        };
        let parent = frames
            .iter()
            .find(|other| other.id == *parent)
            .ok_or_else(|| stale("its frame"))?;
        let owner = self
            .call_in(
                &parent.session,
                "DOM.getFrameOwner",
                json!({"frameId": frame.id}),
            )
            .await?;
        Ok(Some(parent.handle(
            owner["backendNodeId"].as_i64().unwrap_or_default(),
        )))
    }
}

impl Element {
    /// Once. The result may say `not`.
    pub async fn run(&self, what: &str, values: &[Value]) -> Result<Value> {
        let arguments: Vec<_> = [&json!(what)]
            .into_iter()
            .chain(values)
            .map(|value| json!({"value": value}))
            .collect();
        let params = json!({"objectId": self.object, "functionDeclaration": SCRIPT, "arguments": arguments, "returnByValue": true});
        let ran = match self
            .tab
            .call_in(&self.frame.session, "Runtime.callFunctionOn", params)
            .await
        {
            Err(Error::Refused(_)) => return Err(stale(&self.name)),
            ran => ran?,
        };
        match &ran["result"]["value"] {
            _ if ran.get("exceptionDetails").is_some() => {
                Err(self.cannot("it is not an element of the usual kind"))
            }
            result if result["gone"] == true => Err(stale(&self.name)),
            result if result["never"].is_string() => Err(self.cannot(text(&result["never"]))),
            result => Ok(result.clone()),
        }
    }

    /// Waits for its frame to draw.
    pub async fn draw(&self) -> Result<()> {
        self.tab.draw(&self.frame.session, &self.frame.id).await
    }

    pub fn cannot(&self, why: &str) -> Error {
        Error::Page(format!("that cannot be done with {}: {why}", self.name))
    }

    pub(super) fn late(&self, why: &str) -> Error {
        self.cannot(&format!("after {} s, {why}", self.tab.patience.as_secs()))
    }

    /// Again and again, until the element is ready for it.
    pub async fn insist(&self, what: &str, values: &[Value]) -> Result<Value> {
        let deadline = Instant::now() + self.tab.patience;
        loop {
            let result = self.run(what, values).await?;
            match result["not"].as_str() {
                None => return Ok(result),
                Some(why) if Instant::now() > deadline => return Err(self.late(why)),
                Some(_) => self.tab.breathe().await,
            }
        }
    }

    /// One that no longer takes the focus counts as gone: pages disable a form while they send it.
    pub async fn focus_for_enter(&self) -> Result<()> {
        let has_it = self.run("take_focus", &[]).await?["is"] == true;
        has_it.then_some(()).ok_or_else(|| stale(&self.name))
    }

    /// Replaces its text.
    pub async fn write(&self, text: &str, key_by_key: bool) -> Result<()> {
        if self.insist("focus", &[]).await?["isPicker"] == true {
            return self.run("set", &[text.into()]).await.map(drop);
        }
        if text.is_empty() {
            self.tab.press(&"Delete".parse()?).await?;
        } else if !key_by_key {
            self.tab
                .call("Input.insertText", json!({"text": text}))
                .await?;
        }
        for letter in text.chars().filter(|_| key_by_key) {
            self.tab.press(&super::Key::of(letter)).await?;
        }
        Ok(())
    }
}
